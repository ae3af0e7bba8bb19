import pytest
import torch
from safetensors.torch import load_file
from tiny import tiny_policy

from rlkit.engines.external.weights import write_model


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_neox", "gpt_oss"])
def test_an_update_has_the_names_and_shapes_of_a_checkpoint(kind, tmp_path):
    policy = tiny_policy(kind)
    policy.model.save_pretrained(tmp_path / "saved")
    write_model(policy, True, tmp_path / "sent")
    (saved,), (sent,) = ((tmp_path / name).glob("*.safetensors") for name in ("saved", "sent"))
    torch.testing.assert_close(load_file(sent), load_file(saved), rtol=0, atol=0)
