import copy
import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlkit import background
from rlkit.collectors.tool_calls import ToolFormat
from rlkit.envs import TOOLS, ToolEnv
from rlkit.envs.tools.tool_env import MALFORMED

GENERATE = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}" + GENERATE
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
)
NATIVE = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}"
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}</s>{% endfor %}" + GENERATE
)
RESULTS_NEED_CALLS = (
    "{% for m in messages %}{% if m.role == 'tool' and not loop.previtem.tool_calls %}"
    "{{ raise_exception('No call') }}{% endif %}{% endfor %}" + NATIVE
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<s>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "</s>", "content": "text"},
    },
}
ENV = ToolEnv([TOOLS["calculator"]])
USER = {"role": "user", "content": "What is 6 * 7?"}
FUNCTION = {"name": "calculator", "arguments": {"expression": "6*7"}}
CALL = {"type": "function", "function": FUNCTION}
HERMES = f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"
OWN = f"<call>{json.dumps(FUNCTION)}</call>"


def tool_format(template, special=(), response_template=None):
    bytewise = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens(["<s>", "</s>", *special])
    return ToolFormat(
        PreTrainedTokenizerFast(
            tokenizer_object=bytewise, eos_token="</s>", chat_template=template, response_template=response_template
        )
    )


def render(form, messages):
    shown, kwargs = form.present(messages, ENV.tools)
    return form.tokenizer.apply_chat_template(shown, tokenize=False, add_generation_prompt=True, **kwargs)


def parse(form, said):
    tokenizer = form.tokenizer
    ids = tokenizer.encode(said + tokenizer.eos_token, add_special_tokens=False)
    prompt = tokenizer.encode(render(form, [USER]), add_special_tokens=False)
    return form.parse(ids, tokenizer.decode(ids, skip_special_tokens=True), prompt)


def play(form, said):
    message = parse(form, said)
    return [USER, message, *background.run_async(ENV.step(message)).result().messages]


def assert_next_turn_extends_this_one(form):
    odd = '  Let me see.<tool_call>{"arguments":{"expression":"6*7"},  "name":"calculator"}</tool_call> ' + HERMES
    messages = play(form, odd)
    before = copy.deepcopy(messages)
    sampled = render(form, [USER]) + odd + form.tokenizer.eos_token
    assert "calculator" in render(form, [USER])
    assert render(form, messages).startswith(sampled)
    assert render(form, messages)[len(sampled) :].count("42") == 2
    assert messages == before


@pytest.mark.parametrize("template", [PLAIN, ALTERNATING, NATIVE, RESULTS_NEED_CALLS], ids=range(4))
def test_the_next_turn_shows_the_call_as_sampled_and_every_result(template):
    assert_next_turn_extends_this_one(tool_format(template))


@pytest.mark.slow
def test_smollm2_which_ignores_tools_is_told_of_them():
    from transformers import AutoTokenizer

    form = ToolFormat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert not form.native
    assert_next_turn_extends_this_one(form)


def test_a_template_that_renders_tools_gets_them_and_the_messages_as_they_are():
    stored = [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "42"}]
    assert tool_format(NATIVE).present(stored, ENV.tools) == (stored, {"tools": ENV.tools})


def test_stored_calls_are_written_as_they_are_read_and_the_system_prompt_stays():
    form = tool_format(PLAIN)
    stored = [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "tool_calls": [CALL]}]
    (system, _, assistant), kwargs = form.present(stored, ENV.tools)
    assert system["content"].startswith("Be brief.\n\nTools:") and kwargs == {}
    assert parse(form, assistant["content"])["tool_calls"] == [CALL]


@pytest.mark.parametrize(
    "said",
    [
        HERMES,
        f"<think>{HERMES}</think>{HERMES}",
        '<|python_tag|>{"name": "calculator", "parameters": {"expression": "6*7"}}',
        '{"type": "function", "name": "calculator", "parameters": {"expression": "6*7"}}',
        r'<tool_call>{"name": "calculator", "arguments": "{\"expression\": \"6*7\"}"}</tool_call>',
    ],
)
@pytest.mark.parametrize("tags", [(), ("<tool_call>", "</tool_call>")])
def test_hermes_and_llama_calls_are_read(said, tags):
    assert parse(tool_format(NATIVE, ["<|python_tag|>", *tags]), said)["tool_calls"] == [CALL]


@pytest.mark.parametrize("said", ["", "42", '{"name": "Ada"}', f"<think>{HERMES}", f"{HERMES}</think>42"])
def test_answers_and_thoughts_are_not_calls(said):
    assert parse(tool_format(PLAIN), said) == {"role": "assistant", "content": said}


def test_arguments_may_contain_the_tags():
    function = {"name": "echo", "arguments": {"text": "</tool_call><tool_call>"}}
    message = parse(tool_format(PLAIN), f"<tool_call>{json.dumps(function)}</tool_call>")
    assert [call["function"] for call in message["tool_calls"]] == [function]


@pytest.mark.parametrize(
    "body",
    ["", "{", "[1]", '{"name": 3}', '{"name": "f", "arguments": [1]}', '{"name": "\\ud800"}', "[" * 5000],
    ids=range(7),
)
def test_a_malformed_call_is_answered_with_an_error(body):
    own = tool_format(RESULTS_NEED_CALLS, response_template=RESPONSE_TEMPLATE)
    for form, said in [(tool_format(PLAIN), f"<tool_call>{body}</tool_call>"), (own, f"<call>{body}</call>")]:
        shown = render(form, play(form, said))
        assert said in shown and "Error: Malformed tool call." in shown


def test_the_tokenizers_own_parser_is_used_where_it_has_one():
    form = tool_format(NATIVE, ["<call>", "</call>"], RESPONSE_TEMPLATE)
    assert parse(form, OWN) == {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert parse(form, "42") == {"role": "assistant", "content": "42"}
    assert render(form, play(form, OWN)).startswith(f"{render(form, [USER])}{OWN}</s><s>tool\n42")
    assert "One call at a time" in parse(form, OWN * 2)[MALFORMED]


@pytest.mark.parametrize("said, response_template", [(HERMES, None), (OWN, RESPONSE_TEMPLATE)], ids=["json", "own"])
def test_no_damage_to_a_call_stops_the_episode(said, response_template):
    form, rng = tool_format(RESULTS_NEED_CALLS, response_template=response_template), random.Random(0)
    outcomes = set()
    for _ in range(150):
        at = rng.randrange(len(said))
        messages = play(form, said[:at] + rng.choice(["", *'{}[]",:\\<1']) + said[at + rng.randrange(4) :])
        assert form.tokenizer.encode(render(form, messages))
        outcomes.add((MALFORMED in messages[1], "tool_calls" in messages[1], len(messages)))
    assert outcomes == {(True, False, 3), (False, True, 3), (False, False, 2)}
