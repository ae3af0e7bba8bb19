"""Agent frameworks, written as their own docs write them. Only the client's address and key are the endpoint's."""

import pytest
from sdk_agents import CALL, QUESTION, play, qwen, thinking, trained_texts

pytestmark = pytest.mark.slow
BOTH_TURNS = [thinking("I should add.", CALL), thinking("Done.", "It is 5.")]


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


@pytest.mark.parametrize("mode", ["responses", "stream", "stored", "chat"])
def test_the_openai_agents_sdk_plays_a_tool_task_in_one_row(mode):
    agents, openai = pytest.importorskip("agents"), pytest.importorskip("openai")
    agents.set_tracing_disabled(True)

    async def solve(task, endpoint):
        client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
        model = (agents.OpenAIChatCompletionsModel if mode == "chat" else agents.OpenAIResponsesModel)("policy", client)
        agent = agents.Agent("Adder", instructions="Use the tool.", model=model, tools=[agents.function_tool(add)])
        if mode == "stream":
            result = agents.Runner.run_streamed(agent, task.prompt)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, task.prompt, auto_previous_response_id=mode == "stored")
        return float(result.final_output == "It is 5.")

    batch = play(solve)
    assert batch["reward"].tolist() == [1] and trained_texts(batch) == BOTH_TURNS


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_smolagents_plays_a_tool_task_although_it_requires_calls_and_rewrites_its_history(stream):
    smolagents = pytest.importorskip("smolagents")
    turns = [
        'add", "arguments": {"a":2,  "b":3}}\n</tool_call>',
        'final_answer", "arguments": {"answer": "5"}}\n</tool_call>',
    ]

    def reply(prompt):
        assert prompt.endswith('<tool_call>\n{"name": "')
        return turns["Observation:\n5" in prompt]

    def solve(task, endpoint):
        model = smolagents.OpenAIModel(endpoint.model, api_base=endpoint.base_url, api_key=endpoint.api_key)
        agent = smolagents.ToolCallingAgent([smolagents.tool(add)], model, stream_outputs=stream, verbosity_level=-1)
        return float(agent.run(QUESTION) == "5")

    batch = play(solve, qwen(reply, context=8192))
    assert batch["reward"].tolist() == [1, 1] and trained_texts(batch) == turns
