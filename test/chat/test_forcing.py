import pytest
from published import published_tokenizer

from rlkit.chat import Renderer
from rlkit.chat.forcing import call_opening

PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": PARAMETERS}}
    for name in ("write", "add")
]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "gemma4", "gptoss", "glm5", "phi3"])
def test_the_opening_of_a_call_leads_to_every_allowed_tool_and_to_no_prose(name):
    renderer = Renderer(published_tokenizer(name))
    context = renderer.render("Go.", TOOLS)
    either, named = (call_opening(renderer, context, names) for names in (["write", "add"], ["write"]))

    def follows(opening, tool):
        calls = [{"function": {"name": tool, "arguments": {"text": "x"}}}] if tool else []
        ids = renderer.write(context, {"role": "assistant", "content": "" if tool else "Hello.", "tool_calls": calls})
        return ids[: len(opening)] == opening

    assert [follows(either, tool) for tool in ("write", "add", None)] == [True, True, False]
    assert [follows(named, tool) for tool in ("write", "add", None)] == [True, False, False]
