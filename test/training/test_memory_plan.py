"""The plan against the tensors that a step holds on a simulated GPU, and on the models of the shipped configs."""

import random
import re
import shlex

import pytest
import torch
import transformers
from shrunken import shrunken_model
from simulated import Meter, simulated
from tiny import ragged_batch, tiny_policy, tiny_tokenizer

import rlkit
from rlkit.cli.config import memory
from rlkit.cli.parsing import parse_config
from rlkit.cli.plugins import import_file
from rlkit.cli.recipes import find_commands
from rlkit.data import from_rows
from rlkit.engines import Request
from rlkit.engines.local import tree_decoder
from rlkit.errors import InputError, RunError
from rlkit.models.skeleton import Skeleton
from rlkit.training.memory_plan import Setup, plan

GB = 10**9
_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads tie_word_embeddings"
PUBLISHED = {  # With the count of parameters on the model's card, in billions.
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2, True), 1.54),
    "Qwen/Qwen3-4B": ("qwen3", (2560, 9728, 36, 32, 8, True), 4.0),
    "Qwen/Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8, False), 8.2),
}


def config_of(kind, sizes, **settings):
    settings = {"vocab_size": 151936, "head_dim": 128} | dict(zip(_NAMES.split(), sizes, strict=True)) | settings
    return transformers.AutoConfig.for_model(kind, **settings)


@pytest.fixture
def configured(tmp_path, monkeypatch):
    """A recipe's config on a card of so many GB. The model's folder has no weights."""

    def parse(recipe, flags, gigabytes):
        monkeypatch.setattr(memory, "choose_device", lambda _: torch.device("cuda"))
        monkeypatch.setattr(memory, "total_memory", lambda _: gigabytes * GB)
        config = parse_config(import_file(find_commands()[recipe]), ["--dtype", "bfloat16", *shlex.split(flags)])
        config_of(*PUBLISHED[config.model][:2]).save_pretrained(tmp_path)
        config.model = str(tmp_path)
        return config

    return parse


def planned(config):
    return plan(memory.setup_of(config.model, config.model_settings(), config.memory_settings()))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_gives_the_published_count_of_parameters(name):
    counts = Skeleton(config_of(*PUBLISHED[name][:2])).counts(None, torch.bfloat16)
    assert counts.trained / GB == pytest.approx(PUBLISHED[name][2], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "gigabytes"), [("16gb --dtype float16", 15), ("24gb", 24), ("80gb", 80)])
def test_the_shipped_configs_fit_their_cards(flags, gigabytes, configured):
    config = configured("grpo", f"--config {flags}", gigabytes)
    print(result := planned(config))
    assert result.fits and result.tokens >= 2048


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["grpo", "dpo"])
def test_a_run_that_cannot_fit_is_refused_before_loading_with_flags_that_fit(recipe, configured):
    with pytest.raises(InputError, match="does not fit") as refusal:
        configured(recipe, "--config gpu", 24).build_policy()
    print(refusal.value)
    options = re.findall(r"^  (--.*)", str(refusal.value), re.M)
    assert options
    for flags in options:
        assert planned(configured(recipe, f"--config gpu {flags}", 24)).fits
    configured(recipe, "--config gpu --check_memory false", 24).plan_memory()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4_text", "qwen3_5_text", "gpt_oss"])
def test_the_kv_cache_is_that_of_the_loaded_model(kind):
    model = shrunken_model(kind)
    cached = Skeleton(model.config).counts(None, torch.float32).cached
    assert cached == rlkit.Policy(model).backbone.cache_shape.numbers


def test_a_second_model_and_more_ranks_change_the_plan():
    model = Skeleton(config_of("qwen2", (64, 128, 2, 4, 2, False), vocab_size=100))
    counts = model.counts(None, torch.bfloat16)

    def part(name, **settings):
        return plan(Setup(model, "cuda", GB, torch.bfloat16, **settings)).phases["update"][name]

    assert part("weights", teacher=model) == 6 * counts.trained
    assert part("optimiser", critic=model) == 16 * counts.trained
    assert part("optimiser", ranks=4) == 8 * (counts.trained - counts.sharded * 3 // 4)


def test_adams_moments_are_there_before_the_first_pass_or_the_error_says_what_to_do(monkeypatch):
    learner, seen = rlkit.Learner(rlkit.SFTLoss(policy := tiny_policy())), []
    policy.register_forward_pre_hook(lambda *_: seen.append(len(learner.optimizer.state)))
    learner.step(batch := ragged_batch(groups=1))
    assert seen[0] == len(list(policy.parameters()))

    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "zeros_like", full)
    with pytest.raises(RunError, match="adamw_8bit"):
        rlkit.Learner(rlkit.SFTLoss(policy)).step(batch)


_QLORA = {"lora_r": 8, "load_in_4bit": True, "gradient_checkpointing": True}
CASES = {
    "all weights": ("h100", {"token_budget": 160}),
    "mostly activations": ("h100", {"lora_r": 8, "token_budget": 320}),
    "mostly logits": ("h100", {"lora_r": 8, "gradient_checkpointing": True, "memory": GB}),
    "mostly the KV cache": ("h100", {"lora_r": 8, "rows_per_prompt": 64, "token_budget": 96, "memory": GB}),
    "8-bit moments and a reference": ("h100", {"optim": "adamw_8bit", "reference": True, "token_budget": 240}),
    "QLoRA without flash": ("t4", _QLORA),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_plan_is_within_15_percent_of_the_peak(case, tmp_path, monkeypatch):
    """Qwen3's proportions at a twentieth of its width, with the card's memory in proportion."""
    monkeypatch.setattr(tree_decoder, "_STEPS_PER_WAIT", 1)
    (card, flags), rng = CASES[case], random.Random(0)
    config = config_of("qwen3", (128, 512, 4, 4, 1, False), vocab_size=2048, head_dim=48)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    settings = {"memory": 60 * 10**6, "dtype": torch.float16 if card == "t4" else torch.bfloat16, "engine": "local"}
    settings |= {"prompts": 3, "rows_per_prompt": 2, "prompt_length": 32, "completion_length": 64}
    expected = plan(setup := Setup(Skeleton(config), "cuda", **settings | flags))

    how = {name: getattr(setup, name) for name in ("dtype", "load_in_4bit", "gradient_checkpointing")}
    policy = rlkit.Policy.from_pretrained(tmp_path, device="cpu", lora=setup.lora_r and rlkit.LoRA(8), **how)
    prompts = [rng.choices(range(2048), k=32) for _ in range(3)]
    rows = [{"id": x + rng.choices(range(2048), k=64), "sampled": [False] * 32 + [True] * 64} for x in prompts * 2]
    with simulated(card, setup.memory):
        with Meter():  # The rounding's noise is 34 MB for a model of any size, and is left out.
            policy.weights.value(torch.zeros(1, device=policy.device), "", changed=True)
        with Meter() as meter:
            meter.count(policy.parameters())
            reference = setup.reference and rlkit.Reference(policy)
            (engine := rlkit.LocalEngine(policy)).sync()
            learner = rlkit.Learner(rlkit.SFTLoss(policy), optim=setup.optim, token_budget=expected.tokens)
            learner.step(from_rows([{"tokens": tokens} for tokens in rows]))
            for seed, prompt in enumerate(prompts * setup.rows_per_prompt):
                engine.add(Request(prompt, 64, seed))
            engine.step()
    del reference
    print(f"{case}: planned {expected.peak / 1e6:.1f} MB, measured {meter.peak / 1e6:.1f} MB")
    assert expected.peak == pytest.approx(meter.peak, rel=0.15), expected.phases
