import pytest
import torch

from rlkit.cli.main import main
from rlkit.doctor import checks, patients
from rlkit.engines.local import decode_step, room, tails, tree_decoder
from rlkit.models.forward import operations, trunk


@pytest.fixture
def short_pages(monkeypatch):
    monkeypatch.setattr(room, "PAGE", 16)


@pytest.mark.slow
def test_without_a_model_it_tries_every_kind(short_pages, device, capsys, monkeypatch):
    paused, remove = [], tree_decoder.TreeDecoder._remove
    monkeypatch.setattr(
        tree_decoder.TreeDecoder, "_remove", lambda self, rows: paused.extend(self._paused) or remove(self, rows)
    )
    main(["doctor", "--device", device, "--dtype", "bfloat16"])
    shown = capsys.readouterr().out
    assert all(x in shown for x in (f"torch {torch.__version__}", "recurrent states", "plain transformers", "passed"))
    assert paused


def test_a_models_fault_is_named_and_fails_the_command(model_folder, short_pages, capsys, monkeypatch):
    main(arguments := ["doctor", str(model_folder), "--device", "cpu", "--dtype", "float32"])
    monkeypatch.setattr(decode_step, "merge", lambda *_: None)
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    failures = capsys.readouterr().err
    assert stop.value.code == 1 and ": sampling" in failures and ": gradient" not in failures


def _first_page_only(monkeypatch):
    start = tails.TailAttention.__init__

    def faulty(self, *args):
        start(self, *args)
        if self._owners is not None:
            self._unused[:, 1:] = True

    monkeypatch.setattr(tails.TailAttention, "__init__", faulty)


FAULTS = {
    "paged KV cache": _first_page_only,
    "gradient with trunks": lambda patch: patch.setattr(trunk.Trunk, "backward", lambda _: None),
    "scoring": lambda patch: patch.setattr(operations, "_gated", lambda gate, up, _: gate.relu() * up),
    "gradient": lambda patch: patch.setattr(operations._Turn, "backward", lambda _, grad: (grad, None, None, None)),
    "sampling": lambda patch: patch.setattr(decode_step, "draw", None),
}


@pytest.mark.slow
@pytest.mark.parametrize("check", FAULTS)
def test_a_planted_fault_shows_through_the_noise_of_bfloat16(check, monkeypatch):
    if check != "paged KV cache":
        monkeypatch.setattr(room, "PAGE", 4)
    FAULTS[check](monkeypatch)
    findings = checks.examine(patients.built_in(torch.device("cpu"), torch.bfloat16)[0])
    assert next(finding for finding in findings if finding.name == check).passed is False
