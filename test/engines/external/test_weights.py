import pytest
import torch
from safetensors.torch import load_file
from tiny import tiny_model, tiny_policy

from rlkit import Policy
from rlkit.engines.external.weights import model_weights, write_model


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_neox", "gpt_oss"])
def test_an_update_has_the_names_and_shapes_of_a_checkpoint(kind, tmp_path):
    policy = tiny_policy(kind)
    policy.model.save_pretrained(tmp_path / "saved")
    write_model(policy, model_weights(policy), tmp_path / "sent")
    (saved,), (sent,) = ((tmp_path / name).glob("*.safetensors") for name in ("saved", "sent"))
    torch.testing.assert_close(load_file(sent), load_file(saved), rtol=0, atol=0)


def test_an_engine_gets_the_buffers_that_a_checkpoint_has(tmp_path):
    model = tiny_model("qwen2")
    model.model.layers[1].register_buffer("layer_scalar", torch.tensor([0.5]))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(dict(model_weights(Policy(model))), load_file(tmp_path / "model.safetensors"))
