import base64
import contextlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch
import yaml
from safetensors.torch import load_file
from tiny import CHATML, plain_scores, ragged_batch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlkit import Policy
from rlkit.cli.main import main

STORED = Path(__file__).parents[2] / "stored" / "0.1.0"


def train(folder, model, *flags, recipe="sft"):
    rows = [{"prompt": f"{i}", "completion": "ab", "chosen": "ab", "rejected": "c"} for i in range(4)]
    keys = ("prompt", "completion") if recipe == "sft" else ("prompt", "chosen", "rejected")
    (data := folder / "rows.jsonl").write_text("".join(json.dumps({k: x[k] for k in keys}) + "\n" for x in rows))
    words = ["--model", model, "--data", data, "--eval_data", data, "--output_dir", folder / "run", "--device", "cpu"]
    main([recipe, *map(str, words), "--max_steps", "2", "--prompts_per_step", "2", "--learning_rate", "0.01", *flags])
    return folder / "run"


def export(source, output, *flags):
    main(["export", str(source), "--output", str(output), *map(str, flags)])
    return output


def test_a_bfloat16_runs_model_is_exported_as_it_is_with_a_card(model_folder, tmp_path):
    prompt = "``` <b>api_key=hunter2hunter2</b>"
    run = train(tmp_path, model_folder, "--dtype", "bfloat16", "--system_prompt", prompt)
    output = export(run, tmp_path / "out")
    torch.testing.assert_close(*(load_file(x / "model.safetensors") for x in (output, run / "final")), atol=0, rtol=0)
    card, loss = (
        huggingface_hub.ModelCard.load(output / "README.md"),
        json.loads(run.joinpath("eval.jsonl").read_text().splitlines()[-1])["loss"],
    )
    assert (card.data.tags, card.data.base_model) == (["rlkit", "sft"], None)
    assert f"loss: {float(f'{loss:.4g}')}" in card.text.partition("step 2:")[2]
    config = yaml.safe_load(card.text.partition("````yaml\n")[2].rpartition("````")[0])
    assert (config["learning_rate"], config["model"]) == (0.01, model_folder.name)
    assert "hunter2" not in card.content and str(tmp_path) not in card.content


@pytest.mark.parametrize("quantised", [False, True])
def test_an_adapter_is_merged_into_the_model_that_it_was_trained_on(quantised, model_folder, tmp_path):
    pytest.importorskip("bitsandbytes" if quantised else "peft")
    run = train(tmp_path, model_folder, "--dtype", "float32", "--lora_r", "2", "--load_in_4bit", str(quantised))
    batch, policy = ragged_batch(groups=1), Policy.from_pretrained(run / "final", dtype="float32", device="cpu")
    merged = AutoModelForCausalLM.from_pretrained(export(run, tmp_path / "merged", "--merge"))
    torch.testing.assert_close(plain_scores(merged, batch)[0], policy.log_probs(batch), atol=1e-4, rtol=0)
    small = export(run / "final", tmp_path / "small", "--merge", "--dtype", "bfloat16")
    assert AutoModelForCausalLM.from_pretrained(small).dtype == torch.bfloat16
    adapter = export(run, tmp_path / "adapter")
    assert torch.equal(Policy.from_pretrained(adapter, dtype="float32").log_probs(batch), policy.log_probs(batch))


def test_a_reward_model_stays_one(model_folder, tmp_path):
    run = train(tmp_path, model_folder, recipe="reward-model")
    models = [
        AutoModelForSequenceClassification.from_pretrained(x) for x in (run / "final", export(run, tmp_path / "o"))
    ]
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)


def test_a_run_of_the_first_release_is_exported_with_its_result(tmp_path):
    card = (export(shutil.copytree(STORED / "grpo", tmp_path / "run"), tmp_path / "out") / "README.md").read_text()
    assert "step 0:" in card and "step 2:" in card


def test_a_chat_template_is_trained_with_and_saved(model_folder, tmp_path):
    (file := tmp_path / "own.jinja").write_text(template := CHATML.replace("<|im_start|>", "<|im_start|>#"))
    run = train(tmp_path, model_folder, "--chat_template", str(file))
    assert AutoTokenizer.from_pretrained(run / "final").chat_template == template
    back = export(run, tmp_path / "out", "--chat_template", model_folder)
    assert AutoTokenizer.from_pretrained(back).chat_template == CHATML


def test_a_models_own_code_runs_only_when_it_is_trusted(model_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(model_folder, tmp_path / "own")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit):
        export(folder, tmp_path / "out")
    assert "trust_remote_code" in capsys.readouterr().err
    assert (export(folder, tmp_path / "out", "--trust_remote_code") / "own.py").exists()


@pytest.mark.parametrize(
    ("output", "words"), [(".", "not an empty folder"), ("~", "not an empty folder"), ("out", "Cannot load the model")]
)
def test_nothing_is_overwritten_or_left_behind(output, words, tmp_path, capsys, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SystemExit):
        export(tmp_path / "empty", output)
    assert words in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


@contextlib.contextmanager
def hub(monkeypatch, status=200):
    """The hub's routes for a new repository and a commit. Yields the body of each call, by its route's last words."""
    calls = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            calls[self.path.split("?")[0].removeprefix("/api/").removeprefix("models/me/model/")] = body
            files = json.loads(body)["files"] if "preupload" in self.path else []
            reply = {"url": f"{url}/me/model", "commitUrl": f"{url}/me/model/commit/0", "commitOid": "0"}
            reply["files"] = [{"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in files]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "none")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield calls
        server.shutdown()


def test_the_upload_is_the_folder_in_a_private_repository(model_folder, tmp_path, monkeypatch):
    with hub(monkeypatch) as calls:
        output = export(model_folder, tmp_path / "out", "--push_to_hub", "me/model")
    created = json.loads(calls["repos/create"])
    assert created.get("private") or created["visibility"] == "private"
    files = [line["value"] for line in map(json.loads, calls["commit/main"].splitlines()) if line["key"] == "file"]
    assert {x["path"]: base64.b64decode(x["content"]) for x in files} == {
        x.name: x.read_bytes() for x in output.iterdir()
    }


def test_a_refused_token_is_explained_before_any_work(model_folder, tmp_path, monkeypatch, capsys):
    with hub(monkeypatch, 401), pytest.raises(SystemExit):
        export(model_folder, tmp_path / "out", "--push_to_hub", "me/model")
    assert "hf auth login" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
