"""Each kind of model passes the doctor's checks on a GPU: a real one, or one that ``simulated.py`` plays."""

import contextlib

import pytest
import torch
from models.test_families import FAMILIES
from shrunken import shrunken_model
from simulated import Refused, kernels_of, simulated, unsimulated
from tiny import FAST, PLAIN, tiny_model, tiny_tokenizer
from tiny_vision import picture_batch, picture_prompts, tiny_vision_model

import rlkit
from rlkit import LocalEngine, LoRA, Policy
from rlkit.data import from_rows
from rlkit.doctor import checks
from rlkit.doctor.patients import Patient
from rlkit.engines import Request, Sampling
from rlkit.engines.local import decode_step, room, tree_decoder
from rlkit.models.forward import kernels
from rlkit.models.machine import choose_device, choose_dtype

KINDS = list(dict.fromkeys([*FAMILIES, *FAST, *PLAIN]))
NEW = ["qwen3", "gpt_oss", "qwen3_5_text"]
REAL = pytest.param("real", marks=pytest.mark.gpu)


@contextlib.contextmanager
def on(card, model):
    """Yields the format that a run would take there."""
    if card == "real":
        yield choose_dtype("auto", model.cuda().device)
        return
    with simulated(card) as gpu, kernels_of(gpu) if card == "mps" else contextlib.nullcontext():
        yield choose_dtype("auto", gpu.device)


@pytest.fixture(autouse=True)
def short_rows_and_a_plain_oracle(monkeypatch):
    monkeypatch.setattr(room, "PAGE", 4)
    monkeypatch.setattr(tree_decoder, "_STEPS_PER_WAIT", 3)
    for name, length in {"_SYSTEM": 9, "_QUESTION": 3, "_TOKENS": 4}.items():
        monkeypatch.setattr(checks, name, length)
    for name in ("log_prob_gap", "gradient_gap"):
        monkeypatch.setattr(checks.Oracle, name, unsimulated()(getattr(checks.Oracle, name)))


NOISY = ("glm_moe_dsa", "deepseek_v32", "deepseek_v4", "qwen3_5_moe_text", "qwen3_next")
"""At this size, rounding changes which keys or experts they pick, so only float32 can tell a fault from noise."""


def assert_healthy(card, model, in_float32=False):
    with on(card, model) as dtype:
        findings = list(checks.examine(Patient("", lambda: Policy(model, dtype="float32" if in_float32 else dtype))))
    assert not [str(finding) for finding in findings if finding.passed is False], "\n".join(map(str, findings))
    return findings[0].text


def make(kind):
    return tiny_model(kind, initializer_range=0.1) if kind in FAST | PLAIN else shrunken_model(kind)


@pytest.mark.slow
@pytest.mark.parametrize("card", ["h100", REAL])
@pytest.mark.parametrize("kind", KINDS)
def test_every_tested_architecture(kind, card):
    paths = assert_healthy(card, make(kind), in_float32=kind in NOISY)
    assert ("prefix tree" in paths) == (kind not in PLAIN)
    if card == "h100" and kind in NEW:
        assert "CUDA graphs" in paths and "flash attention" in paths


@pytest.mark.slow
@pytest.mark.parametrize("card", ["t4", "mps"])
@pytest.mark.parametrize("kind", [*NEW, "bloom"])
def test_gpus_without_the_flash_kernel(kind, card):
    paths = assert_healthy(card, make(kind))
    assert "flash" not in paths and ("loss scaling" in paths) == (card == "t4")


@pytest.mark.slow
@pytest.mark.parametrize("card", ["rtx4090", "mps", REAL])
def test_a_grpo_step_with_lora_a_reference_and_a_cut(card):
    model = LoRA(2).add_to(tiny_model("qwen3"))
    tasks = rlkit.Tasks([{"prompt": "a"}, {"prompt": "bc"}], [lambda completion_ids: [x[0] for x in completion_ids]])
    with on(card, model) as dtype:
        policy = Policy(model, tiny_tokenizer(), dtype)
        settings = {"num_generations": 3, "max_completion_length": 3, "raw_prompts": True, "top_p": 0.9, "top_k": 50}
        batch = next(rlkit.Collector(tasks, LocalEngine(policy), 2, **settings))
        batch = rlkit.GroupAdvantage()(rlkit.ReferenceLogProb(rlkit.Reference(policy))(batch))
        metrics = rlkit.Learner(rlkit.GRPOLoss(policy, beta=0.1), epochs=2).step(batch)
    assert metrics["grad_norm"] > 0 and metrics["sampling/sampling_logp_difference/mean"] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("card", ["h100", REAL])
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_pictures(kind, card):
    model, processor = tiny_vision_model(kind)
    exact = Policy(model, processor)
    expected, prompts = exact.log_probs(picture_batch(exact)), picture_prompts(exact)[1:3]
    with on(card, model) as dtype:
        policy = Policy(model, processor, dtype)
        batch, rows = picture_batch(policy), []
        got = policy.log_probs(batch)[batch["tokens", "sampled"]].tolist()
        drawn = LocalEngine(policy).generate([Request(x, 4, 0, Sampling(ignore_eos=True), media=m) for x, m in prompts])
        assert rlkit.Learner(rlkit.SFTLoss(policy), 0.0).step(batch)["grad_norm"] > 0
    assert (torch.tensor(got) - expected[batch["tokens", "sampled"]]).abs().mean() < 0.1
    for (ids, media), one in zip(prompts, drawn, strict=True):
        tokens = {"id": ids + one.ids, "sampled": [False] * len(ids) + [True] * 4}
        rows.append({"tokens": tokens, "input_media": media})
    expected = Policy(model.cpu(), processor).log_probs(batch := from_rows(rows))[batch["tokens", "sampled"]]
    assert (torch.tensor([x for one in drawn for x in one.log_probs]) - expected).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("card", "fault", "refusal"),
    [
        ("h100", lambda x: x + torch.zeros(x.shape), "two devices"),
        ("h100", lambda x: x * bool(x.isfinite().all()), "waits for the host"),
        ("h100", lambda x: x + torch.tensor([0.0], device=x.device), "waits for the host"),
        ("mps", lambda x: x.double().float(), "no float64"),
        ("mps", lambda x: kernels.flash_cpu(*[x[None, None]] * 3, 1.0)[0][0, 0], "no kernel for MPS"),
    ],
)
def test_the_simulation_refuses_what_the_gpu_would(card, fault, refusal, monkeypatch):
    model, draw = tiny_model(num_hidden_layers=1), decode_step.draw
    monkeypatch.setattr(decode_step, "draw", lambda logits, *rest: draw(fault(logits), *rest))
    with on(card, model) as dtype, pytest.raises(Refused, match=refusal):
        LocalEngine(Policy(model, dtype=dtype)).generate([Request([3, 4], 2)])


def test_apples_gpu_is_chosen_and_draws_the_tokens_that_a_cpu_draws(monkeypatch):
    model, asked = tiny_model(), [Request([3, 4], 5, seed, Sampling(0.8, 0.9)) for seed in range(3)]
    expected = LocalEngine(Policy(model)).generate(asked)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with simulated("mps"):
        assert choose_device().type == "mps"
        assert [x.ids for x in LocalEngine(Policy(model)).generate(asked)] == [x.ids for x in expected]
