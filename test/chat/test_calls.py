import json
import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlkit import InputError, background
from rlkit.chat import MALFORMED, Renderer, as_messages
from rlkit.engines import Generation
from rlkit.envs import TOOLS, ToolEnv
from rlkit.episodes import RolloutSettings, Session, Trace
from rlkit.tasks import Task

GENERATE = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}" + GENERATE
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + PLAIN
)
NATIVE = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}</s>{% endfor %}" + GENERATE
)
ONE_CALL = NATIVE.replace("{% for c", "{{ raise_exception('One call') if m.tool_calls | length > 1 }}{% for c")
RESULTS_NEED_CALLS = (
    "{% for m in messages %}"
    "{% if m.role == 'tool' and not (loop.previtem.tool_calls or loop.previtem.role == 'tool') %}"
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


def chat_of(template, special=(), response_template=None):
    bytewise = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens(["<s>", "</s>", *special])
    return Renderer(
        PreTrainedTokenizerFast(
            tokenizer_object=bytewise, eos_token="</s>", chat_template=template, response_template=response_template
        )
    )


def say(chat, said, prompt=(USER,)):
    """The ids and the messages after the turn."""
    context, ids = chat.render(list(prompt), ENV.tools), chat.encode(said + chat.tokenizer.eos_token)
    return SimpleNamespace(ids=context.ids + ids, turns=[chat.parse(context, ids)])


def parse(chat, said):
    return say(chat, said).turns[0]


def play(chat, said, prompt=(USER,)):
    """The same after the env's answer, through a session."""
    ids, requests = chat.encode(said + chat.tokenizer.eos_token), []

    async def generate(request):
        requests.append(request)
        return Generation(ids)

    async def episode():
        session = Session(trace, chat, RolloutSettings(max_completion_length=10**6), generate=generate)
        reply = await session.chat(list(prompt), ENV.tools)
        if messages := (await ENV.step(reply)).messages:
            await session.chat([*prompt, reply, *as_messages(messages)], ENV.tools)
            trace.turns.pop()

    trace = Trace(Task(0, None))
    background.run_async(episode()).result()
    return SimpleNamespace(ids=requests[-1].prompt, turns=trace.turns)


def assert_next_turn_extends_this_one(chat, prompt=(USER,), start="  Let me see."):
    odd = start + '<tool_call>{"arguments":{"expression":"6*7"},  "name":"calculator"}</tool_call> ' + HERMES
    before, after = (chat.tokenizer.decode(make(chat, odd, prompt).ids) for make in (say, play))
    assert "calculator" in before.partition(odd)[0]
    assert after.startswith(before)
    assert after[len(before) :].count("42") == 2


@pytest.mark.parametrize("template", [PLAIN, ALTERNATING, NATIVE, RESULTS_NEED_CALLS], ids=range(4))
def test_the_next_turn_shows_the_call_as_sampled_and_every_result(template):
    assert_next_turn_extends_this_one(chat_of(template))


def test_the_words_with_which_a_prompt_began_the_turn_stay_after_a_call():
    assert_next_turn_extends_this_one(chat_of(PLAIN), [USER, {"role": "assistant", "content": "Well,"}])


def test_a_special_token_beside_a_call_stays_in_the_context():
    assert_next_turn_extends_this_one(chat_of(PLAIN, ["<odd>"]), start="Let me <odd>see.")


@pytest.mark.parametrize("special", [["<tool_call>", "</tool_call>"], ["<tool_call>", "</tool_call>", "</think>"]])
def test_a_call_inside_reasoning_is_a_thought_where_the_tags_are_special_tokens(special):
    chat = chat_of(PLAIN + "<think>", special)
    assert "tool_calls" not in parse(chat, HERMES)
    assert parse(chat, f"{HERMES}</think>{HERMES}")["tool_calls"] == [CALL]


@pytest.mark.slow
def test_smollm2_which_ignores_tools_is_told_of_them():
    from transformers import AutoTokenizer

    chat = Renderer(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert_next_turn_extends_this_one(chat)


def test_a_template_that_renders_tools_gets_them_and_the_messages_as_they_are():
    stored = [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "42"}]
    chat = chat_of(NATIVE)
    assert chat.text(stored, ENV.tools) == chat.tokenizer.apply_chat_template(stored, ENV.tools, tokenize=False)


def test_stored_calls_are_written_as_they_are_read_and_the_system_prompt_stays():
    chat = chat_of(PLAIN)
    stored = [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "tool_calls": [CALL]}]
    system, _, assistant, _ = chat.render([*stored, USER], ENV.tools).text.split("</s>", 3)
    assert system.startswith("<s>system\nBe brief.\n\nTools:")
    assert parse(chat, assistant.removeprefix("<s>assistant\n"))["tool_calls"] == [CALL]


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
    assert parse(chat_of(NATIVE, ["<|python_tag|>", *tags]), said)["tool_calls"] == [CALL]


@pytest.mark.parametrize("said", ["", "42", '{"name": "Ada"}', f"<think>{HERMES}", f"{HERMES}</think>42"])
def test_answers_and_thoughts_are_not_calls(said):
    assert parse(chat_of(PLAIN), said) == {"role": "assistant", "content": said}


def test_arguments_may_contain_the_tags():
    function = {"name": "echo", "arguments": {"text": "</tool_call><tool_call>"}}
    message = parse(chat_of(PLAIN), f"<tool_call>{json.dumps(function)}</tool_call>")
    assert [call["function"] for call in message["tool_calls"]] == [function]


@pytest.mark.parametrize(
    "body",
    ["", "{", "[1]", '{"name": 3}', '{"name": "f", "arguments": [1]}', '{"name": "\\ud800"}', "[" * 5000],
    ids=range(7),
)
def test_a_malformed_call_is_answered_with_an_error(body):
    own = chat_of(RESULTS_NEED_CALLS, response_template=RESPONSE_TEMPLATE)
    for chat, said in [(chat_of(PLAIN), f"<tool_call>{body}</tool_call>"), (own, f"<call>{body}</call>")]:
        shown = chat.tokenizer.decode(play(chat, said).ids)
        assert said in shown and "Error: Malformed tool call." in shown


def test_the_format_of_calls_is_learnt_from_the_template():
    chat = chat_of(ONE_CALL, ["<call>", "</call>"])
    assert parse(chat, OWN) == {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert parse(chat, "42") == {"role": "assistant", "content": "42"}
    shown = chat.tokenizer.decode(play(chat, OWN).ids)
    assert shown.startswith(f"{chat.render([USER], ENV.tools).text}{OWN}</s><s>tool\n42")
    assert "one call at a time" in parse(chat, OWN * 2)[MALFORMED]


def test_a_template_that_lists_tools_and_writes_no_calls_needs_the_tokenizers_own_parser():
    template = "{{ tools | tojson if tools }}" + PLAIN
    with pytest.raises(InputError, match="never shows how a call is written"):
        say(chat_of(template), OWN)
    chat = chat_of(template, ["<call>", "</call>"], RESPONSE_TEMPLATE)
    assert parse(chat, OWN) == {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert f"{OWN}</s><s>tool\n42" in chat.tokenizer.decode(play(chat, OWN).ids)


def test_a_template_whose_calls_cannot_be_read_back_is_refused_before_any_is_sampled():
    chat = chat_of(NATIVE.replace("c.function | tojson", "c.function.name ~ c.function.arguments.values() | join"))
    chat.render([USER])
    for _ in range(2):
        with pytest.raises(InputError, match="a tool call cannot be read back"):
            chat.render([USER], ENV.tools)


@pytest.mark.parametrize("said, response_template", [(HERMES, None), (OWN, RESPONSE_TEMPLATE)], ids=["json", "own"])
def test_no_damage_to_a_call_stops_the_episode(said, response_template):
    chat, rng = chat_of(RESULTS_NEED_CALLS, response_template=response_template), random.Random(0)
    outcomes = set()
    for _ in range(150):
        at = rng.randrange(len(said))
        turns = play(chat, said[:at] + rng.choice(["", *'{}[]",:\\<1']) + said[at + rng.randrange(4) :]).turns
        outcomes.add((MALFORMED in turns[0], "tool_calls" in turns[0], len(turns)))
    assert outcomes == {(True, False, 2), (False, True, 2), (False, False, 1)}
