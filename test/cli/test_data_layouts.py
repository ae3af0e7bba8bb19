"""Other trainers' files, from the command line to the tokens that the learner gets."""

import gzip
import json

import pytest
from tiny import tiny_tokenizer

from rlkit.cli.main import main
from rlkit.training import Learner

pd = pytest.importorskip("pandas")

TOOL = {"name": "sky", "description": "The weather.", "parameters": {"type": "object", "properties": {}}}
HUMAN = {"from": "human", "value": "Add.\n\n1+1"}
GOOD, BAD = {"from": "gpt", "value": "2"}, {"from": "gpt", "value": "3"}
ALPACA = {"instruction": "Add.", "input": "1+1"}
VERL = {"prompt": [{"role": "user", "content": HUMAN["value"]}], "reward_model": {"ground_truth": "2"}}
ASKED = "<|im_start|>user\nAdd.\n\n1+1<|im_end|>\n<|im_start|>assistant\n"
GRPO = "grpo --reward math_answer --max_completion_length 2 --num_generations 2"


def csv_file(rows):
    pd.DataFrame(rows).to_csv("a.csv")
    return "a.csv"


def workbook(rows):
    pd.DataFrame(rows).to_excel("a.xlsx")
    return "a.xlsx"


def two_files(rows):
    pd.DataFrame(rows[:1]).to_parquet("a.parquet")
    pd.DataFrame(rows[1:]).to_parquet("b.parquet")
    return "a.parquet b.parquet"


def compressed_glob(rows):
    for i, row in enumerate(rows):
        with gzip.open(f"{i}.jsonl.gz", "wt") as file:
            json.dump(row, file)
    return "*.gz"


def saved_folder(rows):
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk("saved")
    return "saved"


@pytest.mark.parametrize(
    ("command", "row", "save", "replies"),
    [
        (GRPO, VERL, two_files, None),
        (GRPO, ALPACA | {"output": "2"}, workbook, None),
        (GRPO, {"conversations": [HUMAN, GOOD]}, csv_file, None),
        ("sft", ALPACA | {"output": "2"}, compressed_glob, "2"),
        ("sft", {"conversations": [HUMAN, GOOD]}, saved_folder, "2"),
        ("dpo", ALPACA | {"chosen": "2", "rejected": "3"}, two_files, "23"),
        ("dpo", {"conversations": [HUMAN], "chosen": GOOD, "rejected": BAD}, csv_file, "23"),
    ],
)
def test_each_column_reaches_the_model(model_folder, tmp_path, monkeypatch, command, row, save, replies):
    monkeypatch.chdir(tmp_path)
    batches, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda self, batch: batches.append(batch) or step(self, batch))
    data = save([row | {"system": "Be brief.", "tools": json.dumps([TOOL])}] * 2)
    main(f"{command} --model {model_folder} --data {data} --prompts_per_step 2 --max_steps 1 --output_dir run".split())

    (batch,) = batches
    decode, trained = tiny_tokenizer().decode, set()
    for ids, sampled in zip(batch["tokens", "id"], batch["tokens", "sampled"], strict=True):
        context = decode(ids[: sampled.int().argmax()])
        assert context.startswith("<|im_start|>system\nBe brief.") and context.endswith(ASKED)
        assert "The weather." in context
        trained.add(decode(ids[sampled]))
    if replies:
        assert trained == {f"{reply}<|im_end|>" for reply in replies}
    else:
        assert list(batch["answer"]) == ["2"] * 4
