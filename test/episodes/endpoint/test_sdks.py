"""The real SDKs against each wire format."""

import json

import pytest
from sdk_agents import ADD, CALL, QUESTION, play, prompts, qwen, thinking, trained_texts

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")
pytestmark = pytest.mark.slow

USER = [{"role": "user", "content": QUESTION}]
CHAT_TOOLS = [{"type": "function", "function": ADD}]
RESPONSES_TOOLS = [{"type": "function", **ADD}]
CLAUDE_TOOLS = [{"name": "add", "description": ADD["description"], "input_schema": ADD["parameters"]}]
BOTH_TURNS = [thinking("I should add.", CALL), thinking("Done.", "It is 5.")]


def gpt(endpoint):
    """Strict, so that every answer and event is checked against the SDK's own types."""
    return openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, _strict_response_validation=True)


def claude(endpoint):
    return anthropic.Anthropic(base_url=endpoint.base_url, api_key=endpoint.api_key, _strict_response_validation=True)


def chat(endpoint, stream=False, **options):
    completions = gpt(endpoint).chat.completions
    options = {"model": endpoint.model, "messages": USER} | options
    if not stream:
        return completions.create(**options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(**options, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def respond(endpoint, stream=False, **options):
    options = {"model": endpoint.model, "input": QUESTION} | options
    if not stream:
        return gpt(endpoint).responses.create(**options)
    with gpt(endpoint).responses.stream(**options) as events:
        seen = list(events)
    final, deltas = seen[-1].response, [event.delta for event in seen if event.type.endswith(".delta")]
    assert deltas == [item.arguments if item.type == "function_call" else item.content[0].text for item in final.output]
    return final


def message(endpoint, stream=False, **options):
    options = {"model": endpoint.model, "messages": USER, "max_tokens": 500} | options
    if not stream:
        return claude(endpoint).messages.create(**options)
    with claude(endpoint).messages.stream(**options) as events:
        return events.get_final_message()


def with_chat(endpoint, stream, keep):
    reply = chat(endpoint, stream, tools=CHAT_TOOLS).choices[0]
    assert (reply.finish_reason, reply.message.reasoning_content) == ("tool_calls", "I should add.")
    (call,) = reply.message.tool_calls
    arguments = json.loads(call.function.arguments)
    said = reply.message.model_dump(exclude=None if keep else {"reasoning_content"})
    said["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments, indent=1)
    result = {"role": "tool", "tool_call_id": call.id, "content": str(sum(arguments.values()))}
    last = chat(endpoint, stream, tools=CHAT_TOOLS, messages=[*USER, said, result])
    return last.choices[0].message.content, last.usage.prompt_tokens, last.usage.completion_tokens


def with_responses(endpoint, stream, keep):
    first = respond(endpoint, stream, tools=RESPONSES_TOOLS, instructions="Be brief.")
    thought, call = first.output
    assert thought.content[0].text == "I should add."
    output = str(sum(json.loads(call.arguments).values()))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    history = {
        True: {"input": [*USER, thought, call, result]},
        False: {"input": [*USER, call, result]},
        "stored": {"input": [result], "previous_response_id": first.id},
        "references": {"input": [*USER, *({"type": "item_reference", "id": x.id} for x in first.output), result]},
    }[keep]
    last = respond(endpoint, stream, tools=RESPONSES_TOOLS, instructions="Be brief.", **history)
    return last.output_text, last.usage.input_tokens, last.usage.output_tokens


def with_messages(endpoint, stream, keep):
    options = {"tools": CLAUDE_TOOLS, "system": [{"type": "text", "text": "Be brief."}]}
    options |= {"thinking": {"type": "enabled", "budget_tokens": 100}} if keep else {}
    first = message(endpoint, stream, **options)
    *thoughts, call = first.content
    assert (first.stop_reason, [block.thinking for block in thoughts]) == ("tool_use", ["I should add."] * keep)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": str(sum(call.input.values()))}
    history = [*USER, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    counted = claude(endpoint).messages.count_tokens(model=endpoint.model, messages=history, **options)
    last = message(endpoint, stream, messages=history, **options)
    assert counted.input_tokens == last.usage.input_tokens
    return last.content[-1].text, last.usage.input_tokens, last.usage.output_tokens


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize(
    ("client", "keep"),
    [(client, keep) for client in (with_chat, with_responses, with_messages) for keep in (True, False)]
    + [(with_responses, "stored"), (with_responses, "references")],
)
def test_a_tool_loop_is_one_row_of_the_sampled_tokens_whatever_the_client_keeps(client, keep, stream):
    engine, seen = qwen(), []

    def agent(task, endpoint):
        seen.extend(client(endpoint, stream, keep))
        return 1.0

    batch = play(agent, engine)
    request, generation = engine.answered[-1]
    assert seen == ["It is 5.", len(request.prompt), len(generation.ids)]
    assert len(batch) == 1 and trained_texts(batch) == BOTH_TURNS and batch["reward"].tolist() == [1]
    assert ("Be brief." in prompts(engine)[0]) == (client is not with_chat)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_stop_n_and_max_tokens_apply_and_sampling_settings_do_not(stream):
    engine = qwen(lambda prompt: "one, two; three")

    def agent(task, endpoint):
        both = chat(endpoint, stream, n=2, stop="; ", temperature=0, top_p=0.1, seed=1)
        assert [(c.index, c.message.content, c.finish_reason) for c in both.choices] == [
            (index, "one, two", "stop") for index in (0, 1)
        ]
        cut = chat(endpoint, stream, max_completion_tokens=3).choices[0]
        assert (cut.message.content, cut.finish_reason) == ("one", "length")
        cut = respond(endpoint, stream, max_output_tokens=3, temperature=0)
        assert (cut.output_text, cut.status, cut.incomplete_details.reason) == (
            "one",
            "incomplete",
            "max_output_tokens",
        )
        assert message(endpoint, stream, max_tokens=3).stop_reason == "max_tokens"
        ended = message(endpoint, stream, stop_sequences=["four", "; "])
        assert (ended.content[0].text, ended.stop_reason, ended.stop_sequence) == ("one, two", "stop_sequence", "; ")
        return 1.0

    batch = play(agent, engine, temperature=0.7)
    assert {(r.sampling.temperature, r.sampling.top_p) for r, _ in engine.answered} == {(0.7, 1.0)}
    assert len({request.seed for request, _ in engine.answered}) == len(batch) == 6


FORCED = {
    "chat": lambda endpoint: chat(endpoint, tools=CHAT_TOOLS, tool_choice="required").choices[0].message.tool_calls,
    "named": lambda endpoint: chat(endpoint, tools=CHAT_TOOLS, tool_choice=CHAT_TOOLS[0]).choices[0].message.tool_calls,
    "responses": lambda endpoint: respond(endpoint, tools=RESPONSES_TOOLS, tool_choice="required").output,
    "messages": lambda endpoint: message(endpoint, tools=CLAUDE_TOOLS, tool_choice={"type": "any"}).content,
}


@pytest.mark.parametrize("name", FORCED)
def test_a_required_call_is_begun_for_the_model_and_only_its_rest_is_trained(name):
    opening, rest = '<tool_call>\n{"name": "add", "arguments": {', '"a": 2, "b": 3}}\n</tool_call>'
    engine = qwen(lambda prompt: rest if prompt.endswith(opening) else "No.")

    def agent(task, endpoint):
        (call,) = FORCED[name](endpoint)
        assert getattr(call, "function", call).name == "add"
        return 1.0

    assert trained_texts(play(agent, engine)) == [rest]


def test_a_conversation_goes_on_in_one_row_after_a_required_call():
    engine = qwen(lambda prompt: '"a":2,  "b":3}}\n</tool_call>' if prompt.endswith("{") else "It is 5.")

    def agent(task, endpoint):
        said = chat(endpoint, tools=CHAT_TOOLS, tool_choice="required").choices[0].message
        result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "5"}
        chat(endpoint, tools=CHAT_TOOLS, messages=[*USER, said, result])
        return 1.0

    batch = play(agent, engine)
    assert len(trained_texts(batch)) == 2
    assert prompts(engine)[1].count('"name": "add", "arguments"') == 1


def test_tool_choice_none_and_a_response_format_reach_the_model():
    engine, schema = qwen(lambda prompt: "{}"), {"type": "object", "title": "Verdict"}

    def agent(task, endpoint):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        chat(endpoint, tools=CHAT_TOOLS, tool_choice="none", response_format=form)
        text = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
        respond(endpoint, tools=RESPONSES_TOOLS, tool_choice="none", text=text)
        output = {"format": {"type": "json_schema", "schema": schema}}
        message(endpoint, tools=CLAUDE_TOOLS, tool_choice={"type": "none"}, extra_body={"output_config": output})
        return 1.0

    play(agent, engine)
    first, *others = prompts(engine)
    assert others == [first, first] and json.dumps(schema) in first and ADD["description"] not in first


def test_results_of_parallel_calls_are_shown_in_the_order_of_the_calls():
    engine = qwen(lambda prompt: "Done." if "<tool_response>" in prompt else f"{CALL}\n{CALL}")

    def agent(task, endpoint):
        assert len(chat(endpoint, tools=CHAT_TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        said = chat(endpoint, True, tools=CHAT_TOOLS).choices[0].message
        results = [{"role": "tool", "tool_call_id": c.id, "content": f"R{i}"} for i, c in enumerate(said.tool_calls)]
        chat(endpoint, tools=CHAT_TOOLS, messages=[*USER, said.model_dump(), *reversed(results)])
        return 1.0

    play(agent, engine)
    assert prompts(engine)[-1].index("R0") < prompts(engine)[-1].index("R1")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_a_full_context_and_a_limit_raise_what_each_sdk_expects_and_the_episode_goes_on(stream):
    long = [{"role": "user", "content": "x" * 300}]

    def agent(task, endpoint):
        for send in (lambda: chat(endpoint, stream, messages=long), lambda: respond(endpoint, stream, input=long)):
            with pytest.raises(openai.BadRequestError, match="maximum context length is") as error:
                send()
            assert error.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 3\d\d tokens > \d+ maximum"):
            message(endpoint, stream, messages=long)
        chat(endpoint, stream)
        with pytest.raises(openai.BadRequestError) as error:
            chat(endpoint, stream)
        assert error.value.code == "episode_limit_reached"
        assert error.value.response.request.headers["x-stainless-retry-count"] == "0"
        return 1.0

    batch = play(agent, qwen(lambda prompt: "5", context=200), max_turns=1)
    assert trained_texts(batch) == ["5"] and batch["reward"].tolist() == [1]


def test_both_sdks_list_the_model():
    def agent(task, endpoint):
        assert [model.id for model in gpt(endpoint).models.list()] == [endpoint.model]
        assert gpt(endpoint).models.retrieve(endpoint.model).id == endpoint.model
        assert [model.id for model in claude(endpoint).models.list()] == [endpoint.model]
        return float(chat(endpoint).model == endpoint.model)

    assert play(agent)["reward"].tolist() == [1]
