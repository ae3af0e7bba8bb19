import asyncio
import math

import pytest
import torch
from scripted import ScriptedEngine
from tiny import CHATML, PLAIN, tiny_model, tiny_policy, tiny_tokenizer
from tokenizers import processors

from rlkit import Collector, GroupAdvantage, GRPOLoss, InputError, Learner, LocalEngine, Policy, RunError, Tasks
from rlkit.data import column


def length(completion_ids, **_):
    return [float(len(set(ids))) for ids in completion_ids]


def collector(prompts=("a", "bb", "ccc"), rewards=(length,), policy=None, reply=None, **settings):
    policy = policy or tiny_policy()
    engine = LocalEngine(policy) if reply is None else ScriptedEngine(policy, reply)
    settings = {"prompts_per_step": 2, "num_generations": 3, "max_completion_length": 12} | settings
    return Collector(Tasks(list(prompts), rewards, shuffle=False), engine, **settings)


def prompt_ids(batch, row=0):
    return batch["tokens", "id"][row, : batch["tokens", "sampled"][row].int().argmax()].tolist()


@pytest.mark.parametrize("kind", ["llama", "gemma2", "jamba", "mamba"])
def test_before_any_update_every_ratio_is_one_at_any_temperature(kind, device):
    policy = Policy(tiny_model(kind).to(device), tiny_tokenizer())
    batch = next(collector(policy=policy, temperature=0.7))
    torch.testing.assert_close(policy.log_probs(batch), batch["tokens", "engine_log_prob"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["jamba", "mamba"])
def test_a_model_on_the_plain_path_learns(kind):
    assert kind in PLAIN
    policy = tiny_policy(kind, initializer_range=0.05)

    def high(completion_ids):
        return [sum(token > 200 for token in ids) / 4 for ids in completion_ids]

    batches = collector(["a"], [high], policy, prompts_per_step=1, num_generations=32, max_completion_length=4)
    learner, rewards = Learner(GRPOLoss(policy), 2e-2), []
    for _, batch in zip(range(40), batches, strict=False):
        learner.step(GroupAdvantage()(batch))
        rewards.append(float(batch["reward"].mean()))
    assert rewards[0] < 0.4 < 0.7 < rewards[-1]


def test_a_cut_distribution_is_stored_as_it_was_sampled():
    batches = collector(top_k=3)
    batch = next(batches)
    sampled, full = batch["tokens", "sampled"], batches.engine.policy.log_probs(batch.exclude("sampling"))
    assert full.isfinite().all()
    assert (batch["tokens", "engine_log_prob"] > full)[sampled].all()


def test_same_seed_same_run_and_no_two_rows_share_a_stream():
    def run(seed):
        batches = collector(["same"], seed=seed, ignore_eos=True)
        return [tuple(row) for _ in range(3) for row in next(batches)["tokens", "id"].tolist()]

    assert run(0) == run(0)
    assert len({*run(0), *run(1)}) == 36


def test_rows_with_the_same_text_stay_two_groups_and_ids_never_repeat():
    batches = collector(["same", "same"])
    first, second = next(batches), next(batches)
    assert first["group"].tolist() + second["group"].tolist() == [g for g in range(4) for _ in range(3)]
    assert first["episode"].tolist() + second["episode"].tolist() == list(range(12))


def with_bos(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 2)]
    )
    return tokenizer


def test_prompt_ids_are_those_of_the_models_own_template_with_its_arguments():
    tokenizer = with_bos("<|endoftext|>" + CHATML + "{% if enable_thinking is false %}plainly:{% endif %}")
    policy, options = Policy(tiny_model(), tokenizer), {"enable_thinking": False}
    ids = prompt_ids(next(collector(["hi"], policy=policy, chat_template_kwargs=options)))
    messages = [{"role": "user", "content": "hi"}]
    assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]
    assert ids.count(2) == 1
    assert tokenizer.decode(ids).endswith("plainly:")


@pytest.mark.parametrize(("template", "raw"), [(CHATML, True), (None, False)])
def test_a_raw_prompt_gets_the_tokenizers_own_start_token(template, raw):
    policy = Policy(tiny_model(), with_bos(template))
    assert (
        policy.tokenizer.decode(prompt_ids(next(collector(["hi"], policy=policy, raw_prompts=raw))))
        == "<|endoftext|>hi"
    )


def test_a_prompt_that_ends_in_the_assistants_words_is_continued():
    batches = collector([[{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Well"}]])
    assert batches.engine.policy.tokenizer.decode(prompt_ids(next(batches))).endswith("assistant\nWell")


def test_the_sampled_ids_are_trained_on_with_the_stop_token_although_it_is_the_pad_token():
    tokenizer = tiny_tokenizer()
    spelt_out = [*tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.pad_token_id]
    assert len(tokenizer.encode("ab")) == 1
    batch = next(collector(reply=lambda _: spelt_out))
    assert batch["tokens", "id"][batch["tokens", "sampled"]].tolist() == spelt_out * 6
    assert column(batch, "completion") == ["ab"] * 6


@pytest.mark.parametrize("as_messages", [False, True])
def test_a_reward_sees_the_completion_alone_in_the_form_of_its_prompt(as_messages):
    seen = []

    def reward(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **others):
        seen.append((prompts[0], completions[0], completion_ids[0][-1], answer, trainer_state.global_step, others))
        log_metric("custom", 2)
        log_extra("verdict", ["x", "y", "z"])
        return [1, None, 0]

    prompt = [{"role": "user", "content": "q"}] if as_messages else "q"
    batches = collector([{"prompt": prompt, "answer": "007", "length": "own"}], [reward], reply=lambda _: "hi")
    next(batches)
    batch = next(batches)
    completion = [{"role": "assistant", "content": "hi"}] if as_messages else "hi"
    assert seen[-1] == (prompt, completion, 0, ["007"] * 3, 1, {"length": ["own"] * 3})
    assert [None if math.isnan(x) else x for x in column(batch, "reward")] == [1, None, 0] * 2
    assert (column(batch, "verdict"), column(batch, "task_length")) == (list("xyzxyz"), ["own"] * 6)
    assert batch["metrics", "custom"].tolist() == [2] * 6
    last = batch["tokens", "reward"][range(6), batch["length"] - 1]
    assert last.tolist() == batch["tokens", "reward"].sum(1).tolist() == [1, 0, 0] * 2


def test_reasoning_that_the_template_opened_is_still_reasoning_to_a_reward():
    policy = Policy(tiny_model(), tiny_tokenizer(CHATML + "<think> "))
    assert column(next(collector(policy=policy, reply=lambda _: "maybe 4")), "completion")[0] == "<think> maybe 4"


def test_reasoning_tags_reach_a_reward_even_where_they_are_special_tokens():
    seen, tokenizer = [], tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    assert tokenizer.decode(tokenizer.encode("<think>3</think>4"), skip_special_tokens=True) == "34"

    def reward(completions):
        seen.extend(completions)
        return [0] * len(completions)

    next(collector(rewards=[reward], policy=Policy(tiny_model(), tokenizer), reply=lambda _: "<think>3</think>4"))
    assert seen == ["<think>3</think>4"] * 6


def test_a_reward_that_always_fails_stops_the_run_with_its_traceback():
    def broken(completions):
        return [{}["oops"]]

    with pytest.raises(RunError, match=r"(?s)rewards/broken.*in broken.*KeyError: 'oops'"):
        next(collector(rewards=[broken]))


def test_a_reward_that_fails_now_and_then_is_counted_and_does_not_score_zero():
    async def picky(prompts):
        await asyncio.sleep(0)
        return [1 / (len(prompt) - 1) for prompt in prompts]

    batches = collector(rewards=[picky, length])
    assert next(batches)["reward"].isnan().tolist() == [True] * 3 + [False] * 3
    assert batches.metrics["rewards/picky/failures"] == 1


def test_cut_off_and_empty_rows_get_their_stop_reasons():
    batch = next(collector(reply=lambda prompt: "x" * 50 if "bb" in prompt else ""))
    assert column(batch, "stop_reason") == ["stop"] * 3 + ["length"] * 3
    assert batch["tokens", "sampled"].sum(1).tolist() == [1] * 3 + [12] * 3


def test_an_over_long_prompt_is_skipped_and_counted_and_the_context_is_never_passed():
    batches = collector(["x" * 99, "a", "y" * 15], policy=tiny_policy(max_position_embeddings=40), ignore_eos=True)
    batch = next(batches)
    assert column(batch, "prompt")[::3] == ["a", "y" * 15]
    assert (batches.metrics["prompts/skipped"], int(batch["length"].max())) == (1, 40)
    with pytest.raises(InputError, match="too long"):
        next(collector(max_prompt_length=3, prompts_per_step=50))


@pytest.mark.parametrize(("refills", "prompts"), [(0, ["f", "s"]), (1, ["f", "s"]), (2, ["s", "t"])])
def test_dynamic_sampling_replaces_whole_flat_groups_within_its_tries(refills, prompts):
    def spread(prompts):
        return [float(i) * (prompts[0] in "st") for i in range(3)]

    batch = next(collector(["f", "s", "g", "t"], [spread], refills=refills))
    assert column(batch, "prompt") == [prompt for prompt in prompts for _ in range(3)]


def test_collecting_works_inside_a_running_event_loop():
    async def as_in_a_notebook():
        return next(collector())

    assert len(asyncio.run(as_in_a_notebook())) == 6


def test_an_unknown_setting_is_refused():
    with pytest.raises(InputError, match="temprature"):
        collector(temprature=0.5)
