"""Every published template, against ``apply_chat_template`` and each model's known end tokens."""

import json
import random
import re

import pytest
from published import TEMPLATES, ends, published_tokenizer

from rlkit import ConversationCollector, Conversations, InputError
from rlkit.chat import MALFORMED, Renderer, end_tokens, split_reasoning
from rlkit.rewards import exact_match

DISTINCT = sorted({text: name for name, text in reversed(TEMPLATES.items())}.values())
QUICK = {"qwen3", "qwen3_5_think", "llama3_1", "gemma4", "gptoss", "glm5", "mistral_nemo", "olmo3_instruct"}
NO_CALL_FORMAT = {"lfm2", "lfm2_v3"}
"""They list tools and never write a call, so they are refused where there are tools."""
THINKING = {"enable_thinking": True, "thinking": True}

every_template = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in DISTINCT]
)
both_vocabularies = pytest.mark.parametrize("all_special", [False, True], ids=["tags", "special"])


def tool(name, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)[:1]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def call(name, id, **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def user(text):
    return {"role": "user", "content": text}


def says(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def answers(call, text):
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}


TOOLS = [
    tool("forecast", zip="string", days="integer", hourly="boolean", limit="number"),
    tool("write_file", text="string", lines="array", options="object"),
]
CALLS = [
    call("forecast", "abcDEF123", zip="75001", days=3, hourly=False, limit=-1.5),
    call(
        "write_file", "xyzXYZ789", text='  if a < b:\n    print("é")\nf(1, x=2)', lines=[1, "a, b"], options={"n": None}
    ),
]


def parts(message):
    thought, _, answer = message["content"].removeprefix("<think>").rpartition("</think>")
    return message.get("reasoning_content", thought), answer


def oracle(tokenizer, messages, prompt=True, **options):
    """``apply_chat_template``, given messages in the form that the model's card asks for."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if "reasoning_content" in message and "reasoning_content" not in tokenizer.chat_template:
            message["thinking"] = message.pop("reasoning_content")
        if tokenizer.chat_template in [TEMPLATES[n] for n in TEMPLATES if re.match("idefics|llava|smolvlm$", n)]:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, **options)["input_ids"]


def trained_turns(tokenizer, row, **options):
    """For each run of trained tokens in SFT: the ids before it, and its own."""
    batch = ConversationCollector(Conversations([row]), tokenizer, chat_template_kwargs=options).once()
    for ids, sampled in zip(batch["tokens", "id"].tolist(), batch["tokens", "sampled"].tolist(), strict=True):
        for run in re.finditer("1+", "".join(str(int(x)) for x in sampled)):
            yield ids[: run.start()], ids[run.start() : run.end()]


def assert_conversation_is_right(name, all_special, messages, tools=None, **options):
    """In SFT, and turn by turn as in an episode."""
    tokenizer = published_tokenizer(name, all_special)
    renderer = Renderer(tokenizer, template_kwargs=options)
    places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    turns = trained_turns(tokenizer, {"messages": messages, "tools": tools}, **options)
    context = renderer.render(messages[: places[0]], tools)
    for at, following, (before, ids) in zip(places, [*places[1:], None], turns, strict=True):
        message, text = messages[at], tokenizer.decode(ids)
        assert context.ids == before
        if not tools or (renderer.template.shows_tools and renderer.template.shows_calls):
            assert tokenizer.decode(before) == tokenizer.decode(
                oracle(tokenizer, messages[:at], tools=tools, **options)
            )
        end = ends(name)["tool_calls" in message]
        assert text.endswith(end) and text.count(end) == 1 and ids[-1] in end_tokens(tokenizer)
        assert not set(ids[:-1]) & set(end_tokens(tokenizer))
        read = renderer.parse(context, ids)
        thought, answer = split_reasoning(read)
        assert ((thought or "").strip(), answer.strip()) == parts(message)
        assert [c["function"] for c in read.get("tool_calls", ())] == [
            c["function"] for c in message.get("tool_calls", ())
        ]
        if following:
            # Where the template opens a thought, a stored reply without one is read as having an empty one.
            context = renderer.extend(context, ids, message if thought == "" else read, messages[at + 1 : following])
            assert context.extends == (context.ids[: len(before) + len(ids)] == before + ids)
            assert all(m["content"] in tokenizer.decode(context.ids) for m in messages[at + 1 : following])


@every_template
@both_vocabularies
def test_plain_turns(name, all_special):
    assert_conversation_is_right(
        name, all_special, [user("Capital of Peru?"), says("Lima."), user("Chad?"), says("42")]
    )


@every_template
@both_vocabularies
def test_reasoning(name, all_special):
    first, second = says("Lima.", reasoning_content="Andes."), says("42", reasoning_content="6 * 7\nis 42.")
    if not re.search("reasoning_content|[.'\"]thinking|<channel", TEMPLATES[name]):  # It has no field for reasoning.
        first = says("<think>Andes.</think>Lima.")
    messages = [user("Capital of Peru?"), first, user("6 * 7?"), second]
    assert_conversation_is_right(name, all_special, messages, **THINKING)


@every_template
@both_vocabularies
def test_parallel_calls_with_results(name, all_special):
    if name in NO_CALL_FORMAT:
        with pytest.raises(InputError, match="never shows how a call is written"):
            Renderer(published_tokenizer(name, all_special)).render("Hi", TOOLS)
        return
    results = [answers(CALLS[0], "snow"), answers(CALLS[1], "written")]
    parallel = [user("Go."), says("", tool_calls=CALLS), *results, says("Done.")]
    if not re.match("gptoss|llama3_[12]$", name):
        return assert_conversation_is_right(name, all_special, parallel, TOOLS)
    # These take one call at a time, so stored parallel calls are trained as turns.
    serial = [user("Go."), says("", tool_calls=CALLS[:1]), results[0], says("", tool_calls=CALLS[1:]), *parallel[-2:]]
    assert_conversation_is_right(name, all_special, serial, TOOLS)
    tokenizer = published_tokenizer(name, all_special)
    got, expected = (list(trained_turns(tokenizer, {"messages": m, "tools": TOOLS})) for m in (parallel, serial))
    assert got == expected


@every_template
def test_a_system_prompt_stays_in_the_context_of_every_turn(name):
    tokenizer, tools = published_tokenizer(name), None if name in NO_CALL_FORMAT else TOOLS
    calls = [says("", tool_calls=CALLS[:1]), answers(CALLS[0], "snow")] if tools else []
    messages = [{"role": "system", "content": "Be brief."}, user("Go."), *calls, says("A"), user("On."), says("B")]
    contexts = [tokenizer.decode(ids) for ids, _ in trained_turns(tokenizer, {"messages": messages, "tools": tools})]
    assert [context.count("Be brief.") for context in contexts] == [1] * (3 if tools else 2)


@every_template
def test_a_trained_turn_is_the_templates_own_text(name):
    tokenizer = published_tokenizer(name)
    messages = [user("Capital of Peru?"), says("Lima.")]
    ((before, ids),) = trained_turns(tokenizer, {"messages": messages})
    whole, context = tokenizer.decode(oracle(tokenizer, messages, prompt=False)), tokenizer.decode(before)
    turn = tokenizer.decode(ids).removesuffix(ends(name)[0])
    if whole.startswith(context):
        assert whole.startswith(context + turn)
    else:  # The prompt opens a thought, or has an empty one, which a stored turn lacks.
        assert turn == ("Lima." if context.rstrip().endswith(("</think>", "<channel|>")) else "</think>Lima.")


@every_template
def test_only_a_finished_answer_is_rewarded_wherever_the_turn_is_cut(name):
    renderer = Renderer(published_tokenizer(name), template_kwargs=THINKING)
    context = renderer.render("6 * 7?")
    ids = renderer.write(context, says("42", reasoning_content="42"))
    scores = [exact_match([renderer.parse(context, ids[:n])["content"]], ["42"])[0] for n in range(len(ids) + 1)]
    answered = [renderer.tokenizer.decode(ids[:n]).count("42") == 2 for n in range(len(ids) + 1)]
    assert scores[-1] == 1 and not any(score and not done for score, done in zip(scores, answered, strict=True))


@every_template
def test_no_damage_to_a_turn_stops_an_episode_or_changes_its_tokens(name):
    renderer, rng = Renderer(published_tokenizer(name), template_kwargs=THINKING), random.Random(0)
    context = renderer.render("Go.", None if name in NO_CALL_FORMAT else TOOLS)
    message = says("So.", reasoning_content="Hm.", **{"tool_calls": CALLS[1:]} if context.tools else {})
    whole = renderer.write(context, message)
    assert renderer.parse(context, whole).get("tool_calls", CALLS[1:])[0]["function"] == CALLS[1]["function"]
    assert MALFORMED not in renderer.parse(context, whole)
    for attempt in range(25):
        at, junk = rng.randrange(len(whole)), rng.choices(range(200, len(renderer.tokenizer)), k=rng.randrange(3))
        ids = [*whole[:at], *junk, *whole[at + rng.choice([0, 2, 999]) :]] if attempt else whole[-1:]
        reply = renderer.parse(context, ids)
        count = len(reply.get("tool_calls", ())) or MALFORMED in reply
        new = [{"role": "tool", "name": "f", "content": "snow"}] * count or [user("snow")]
        after = renderer.extend(context, ids, reply, new)
        assert "snow" in renderer.tokenizer.decode(after.ids)
        assert not after.extends or after.ids[: len(context.ids) + len(ids)] == context.ids + ids
