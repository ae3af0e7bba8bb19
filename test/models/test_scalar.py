import pytest
import torch
from tiny import gradient, ragged_batch, relative_error, tiny_model
from transformers import AutoModelForSequenceClassification

from rlkit import InputError
from rlkit.models import LoRA, ScalarModel


def plain_score(model, ids):
    return model(input_ids=ids[None].to(model.device), use_cache=False).logits[0, 0]


def plain_last_scores(model, batch):
    return torch.stack(
        [plain_score(model, ids[:n]) for ids, n in zip(batch["tokens", "id"], batch["length"], strict=True)]
    )


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "bloom"])
def test_scores_and_gradient_equal_those_of_transformers(kind, device):
    model = tiny_model(kind, auto=AutoModelForSequenceClassification, num_labels=1).to(device)
    batch = ragged_batch(groups=2)
    got, expected = ScalarModel(model)(batch), plain_last_scores(model, batch)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert relative_error(gradient(model, got.square().sum()), gradient(model, expected.square().sum())) < 1e-4


def test_a_value_is_the_score_of_what_comes_before_its_token(device):
    model = tiny_model(auto=AutoModelForSequenceClassification, num_labels=1).to(device)
    batch = ragged_batch(groups=1)
    expected = torch.zeros(batch["tokens", "id"].shape, device=device)
    for row, position in batch["tokens", "sampled"].nonzero():
        expected[row, position] = plain_score(model, batch["tokens", "id"][row, :position])
    torch.testing.assert_close(ScalarModel(model).values(batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("lora", "merge"), [(None, False), (LoRA(4), False), (LoRA(4), True)])
def test_the_export_gives_the_trained_scores(model_folder, tmp_path, lora, merge):
    model, batch = ScalarModel.from_pretrained(model_folder, dtype="float32", lora=lora), ragged_batch(groups=1)
    before = model(batch)
    before.sum().backward()
    assert any(weight.grad is not None for weight in model.head.parameters())
    torch.optim.Adam(model.parameters(), lr=0.01).step()
    model.save_pretrained(tmp_path, merge=merge)
    loaded = ScalarModel.from_pretrained(tmp_path, dtype="float32")
    assert not torch.allclose(model(batch), before, atol=0.01)
    torch.testing.assert_close(loaded(batch), model(batch), atol=1e-4, rtol=1e-4)


def test_lora_on_a_bfloat16_base_scores_in_float32(model_folder):
    model = ScalarModel.from_pretrained(model_folder, dtype="bfloat16", lora=LoRA(4))
    assert model.backbone.fast
    assert model(ragged_batch()).dtype == model.values(ragged_batch()).dtype == torch.float32


def test_a_classifier_with_two_labels_is_refused():
    with pytest.raises(InputError, match="one output"):
        ScalarModel(tiny_model(auto=AutoModelForSequenceClassification, num_labels=2))
