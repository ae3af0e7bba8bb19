"""A checkpoint keeps its class, its untrained parts and its processor."""

import copy
import json

import pytest
import torch
import transformers as tf
from engines.test_local import requests, worst_gap
from safetensors.torch import load_file, save_file
from tiny import VOCABULARY, plain_scores, ragged_batch, tiny_model, tiny_tokenizer

from rlkit import InputError, Learner, LocalEngine, LoRA, Policy, ScalarModel, SFTLoss
from rlkit.data import from_rows

TEXT = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
VISION = {"hidden_size": 16, "intermediate_size": 16}
PROCESSOR = b'{"image_processor_type": "Any"}'


def qwen():
    linear = {f"linear_{x}_head_dim": 8 for x in ("key", "value")} | {
        f"linear_num_{x}_heads": 2 for x in ("key", "value")
    }
    text = TEXT | linear | {"layer_types": ["linear_attention", "full_attention"]}
    vision = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    return tf.Qwen3_5ForConditionalGeneration(tf.Qwen3_5Config(text_config=text, vision_config=vision))


def gemma():
    vision = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = tf.Gemma3Config(text_config=TEXT, vision_config=vision, mm_tokens_per_image=4)
    return tf.Gemma3ForConditionalGeneration(config)


def checkpoint(make, folder):
    torch.manual_seed(0)
    make().bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_bytes(PROCESSOR)
    if make is qwen:
        weights = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(3, 3).bfloat16()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def stored(folder):
    return {name: x for path in folder.glob("model*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.parametrize("lora", [None, LoRA(r=2)])
@pytest.mark.parametrize("make", [qwen, gemma])
def test_a_multimodal_checkpoint_comes_out_whole_with_only_its_text_model_changed(make, lora, tmp_path):
    start, batch = checkpoint(make, tmp_path / "start"), ragged_batch(groups=1)
    policy = Policy.from_pretrained(start, dtype="float32", device="cpu", lora=lora)
    assert all("language_model" in x or "lm_head" in x for x, w in policy.named_parameters() if w.requires_grad)
    Learner(SFTLoss(policy), 0.01, weight_decay=0.1).step(batch)
    assert worst_gap(LocalEngine(policy), requests()[:2]) < 1e-3
    policy.save_pretrained(end := tmp_path / "end", merge=True)
    before, after = stored(start), stored(end)
    assert before.keys() == after.keys()
    changed = [name for name in before if not torch.equal(before[name].float(), after[name].float())]
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert (end / "preprocessor_config.json").read_bytes() == PROCESSOR
    assert json.loads((end / "config.json").read_text())["architectures"] == [type(make()).__name__]
    models = [tf.AutoModelForImageTextToText.from_pretrained(end)]
    if lora:
        policy.save_pretrained(tmp_path / "adapter")
        original = tf.AutoModelForImageTextToText.from_pretrained(start, dtype="float32")
        models.append(pytest.importorskip("peft").PeftModel.from_pretrained(original, tmp_path / "adapter"))
    for model in models:
        torch.testing.assert_close(plain_scores(model, batch)[0], policy.log_probs(batch), atol=1e-4, rtol=0)


def test_an_adapter_that_was_made_on_the_text_model_alone_still_applies(tmp_path):
    start, batch = checkpoint(qwen, tmp_path / "start"), ragged_batch(groups=1)
    first = Policy(LoRA(r=2).add_to(tf.AutoModelForCausalLM.from_pretrained(start, dtype="float32")))
    Learner(SFTLoss(first), 0.01).step(batch)
    first.save_pretrained(tmp_path / "adapter")
    again = Policy.from_pretrained(tmp_path / "adapter", dtype="float32", device="cpu")
    torch.testing.assert_close(again.log_probs(batch), first.log_probs(batch))


@pytest.mark.parametrize("lora", [None, LoRA(r=2)])
@pytest.mark.parametrize("make", [qwen, gemma])
def test_a_learner_state_of_the_first_release_still_loads(make, lora, tmp_path):
    """That took the class of ``AutoModelForCausalLM``, and trained all of it."""
    start, batch = checkpoint(make, tmp_path), ragged_batch(groups=1)
    model = tf.AutoModelForCausalLM.from_pretrained(start, dtype="float32")
    if lora:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=2, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    policies = Policy(model), Policy.from_pretrained(start, dtype="float32", device="cpu", lora=lora)
    old, new = (Learner(SFTLoss(policy), 0.001) for policy in policies)
    old.step(batch)
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert [new.step(batch)["loss"] for _ in range(2)] == pytest.approx([old.step(batch)["loss"] for _ in range(2)])
    with pytest.raises(InputError, match="another model"):
        new.load_state_dict(Learner(SFTLoss(Policy(tiny_model()))).state_dict())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reward_model_whose_pad_was_its_end_token_scores_the_same_in_transformers(dtype, tmp_path):
    tokenizer = tiny_tokenizer("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    classifier = tiny_model(auto=tf.AutoModelForSequenceClassification, num_labels=1, pad_token_id=0)
    model, texts = ScalarModel(classifier, tokenizer, dtype), ["a<|im_end|>", "a longer one<|im_end|>"]
    expected = model(
        from_rows([{"tokens": {"id": x, "sampled": [False] * len(x)}} for x in tokenizer(texts).input_ids])
    )
    model.save_pretrained(tmp_path)
    padded = tf.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    got = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path)(**padded).logits[:, 0]
    torch.testing.assert_close(got.float(), expected, atol=1e-4 if dtype == "float32" else 0.1, rtol=0)
    assert (tokenizer.pad_token_id, classifier.config.pad_token_id) == (0, 0)
