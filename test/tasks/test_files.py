import bz2
import gzip
import json
import lzma

import numpy as np
import pytest

from rlkit.envs import gsm8k
from rlkit.errors import InputError
from rlkit.tasks import Tasks, held_out_split, read_rows

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")
datasets = pytest.importorskip("datasets")

ROWS = [{"prompt": f"q{i}", "answer": str(i)} for i in range(6)]


def write(folder, files):
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.mark.parametrize(("suffix", "module"), [("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(tmp_path, suffix, module, monkeypatch):
    frame = pd.DataFrame(ROWS)
    for name, text in ("a.csv", frame.to_csv()), ("a.jsonl", frame.to_json(orient="records", lines=True)):
        (path := tmp_path / f"{name}.{suffix}").write_bytes(module.compress(text.encode()))
        assert list(read_rows(path)) == ROWS
    monkeypatch.setattr("rlkit.tasks.formats.MAX_UNPACKED_BYTES", 10)
    with pytest.raises(InputError, match="more than the limit"):
        read_rows(path)
    path.write_bytes(path.read_bytes()[:-12])
    monkeypatch.undo()
    with pytest.raises(InputError, match="not a whole"):
        read_rows(path)


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files(tmp_path, writer):
    table = pa.Table.from_pylist(ROWS)
    with writer(str(tmp_path / "a.arrow"), table.schema) as file:
        file.write_table(table)
    assert list(read_rows(tmp_path / "a.arrow")) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"data": ROWS}),
        json.dumps({"version": 1, "authors": [{"name": "x"}], "examples": ROWS}, indent=1),
        json.dumps({"test": ROWS[:1], "train": ROWS}),
        json.dumps(pd.DataFrame(ROWS).to_dict("list")),
        pd.DataFrame(ROWS).to_json(),
        pd.DataFrame(ROWS).to_json(orient="split"),
        pd.DataFrame(ROWS).to_json(orient="table", index=False),
    ],
    ids=["data", "metadata", "splits", "lists", "pandas", "pandas split", "pandas table"],
)
def test_rows_inside_one_json_object(tmp_path, text, monkeypatch):
    monkeypatch.setattr("rlkit.tasks.json_rows.MAX_ROW_CHARACTERS", 50)
    (tmp_path / "a.json").write_text(text)
    assert list(read_rows(tmp_path / "a.json")) == ROWS


@pytest.mark.parametrize(
    "row", [{"prompt": "q", "data": ROWS}, {"messages": [{"role": "user", "content": "q"}]}, {"walls": [{"x": 1}]}]
)
def test_a_file_of_one_row_is_that_row(tmp_path, row):
    assert list(read_rows(write(tmp_path, {"a.jsonl": [row]}) / "a.jsonl")) == [row]


def test_several_files_a_glob_and_a_folder_are_one_dataset(tmp_path):
    write(tmp_path, {"b.jsonl": ROWS[2:], "a.jsonl": ROWS[:2], ".cache/c.jsonl": ROWS, "README.md": ROWS})
    files = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for source in files, list(map(str, files)), f"{tmp_path}/*.jsonl", tmp_path / "*", tmp_path, [tmp_path]:
        rows = read_rows(source)
        assert list(rows) == ROWS and rows.fingerprint == read_rows(ROWS).fingerprint
        assert [rows.origin(i) for i in (1, 2)] == [f"{files[0]}, line 2", f"{files[1]}, line 1"]
    assert read_rows(["Open a.jsonl", "Close b.jsonl"])[0] == {"prompt": "Open a.jsonl"}
    for missing, why in ([str(files[0]), "c.jsonl"], "No such file"), (f"{tmp_path}/*.csv", "matches no data file"):
        with pytest.raises(InputError, match=why):
            read_rows(missing)


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/test-00000-of-00001.jsonl"],
        ["train/0.jsonl", "train/1.jsonl", "validation/0.jsonl"],
        ["latest_train_a.jsonl", "latest_train_b.jsonl", "latest_dev.jsonl"],
    ],
)
def test_a_folder_keeps_its_splits_apart(tmp_path, names):
    write(tmp_path, dict(zip(names, [ROWS[:2], ROWS[2:4], ROWS[4:]], strict=True)))
    assert list(read_rows(tmp_path)) == ROWS[:4] and list(read_rows(tmp_path, held_out_split(tmp_path))) == ROWS[4:]
    assert [task.prompt for task in gsm8k("test", data=tmp_path, eval_data=tmp_path)] == ["q4", "q5"]


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"a.txt": ROWS}, "no data files"),
        ({"test.jsonl": ROWS, "rest.jsonl": ROWS}, "rest.jsonl names no split"),
        ({"main/train.jsonl": ROWS, "socratic/train.jsonl": ROWS}, "may not be one dataset"),
        ({"a.jsonl": ROWS, "a.json": ROWS}, "may not be one dataset"),
        ({"a.jsonl": ROWS, "b.jsonl": [{"prompt": "q", "gold": 1}]}, "b.jsonl has the columns prompt, gold"),
    ],
)
def test_a_folder_that_is_not_one_dataset_is_refused(tmp_path, files, why):
    with pytest.raises(InputError, match=why):
        read_rows(write(tmp_path, files))


def test_save_to_disk_folders(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(test=dataset.select([5]), train=dataset).save_to_disk(tmp_path / "two")
    assert list(read_rows(tmp_path / "one")) == list(read_rows(str(tmp_path / "two"))) == ROWS
    assert held_out_split(tmp_path / "one") is None
    assert held_out_split([tmp_path / "two"]) == held_out_split(tmp_path / "tw*") == held_out_split(tmp_path / "two")
    assert list(read_rows(tmp_path / "two", held_out_split(tmp_path / "two"))) == ROWS[5:]


def call(name, **arguments):
    function = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
    reply = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    messages = [{"role": "user", "content": "Go"}, reply]
    return {"messages": messages, "tools": [{"type": "function", "function": function}], "info": {"a": 1, "b": None}}


def test_the_nulls_that_arrow_pads_messages_and_schemas_with_are_gone(tmp_path):
    rows = [call("sky", city="x"), call("price", ticker="y")]
    pq.write_table(table := pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    assert table.to_pylist() != rows
    dataset = datasets.Dataset(table)
    for source in path, dataset, dataset.to_iterable_dataset(), pd.read_parquet(path):
        assert list(read_rows(source)) == rows


def test_real_nulls_stay(tmp_path):
    rows = [call("sky", city=None, day=1), call("price", ticker="y")]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in write(tmp_path, {"a.jsonl": rows}) / "a.jsonl", dataset, tmp_path / "a.parquet":
        assert list(read_rows(source)) == rows


def stored_by_the_first_release(folder):
    # Keys in the alphabet's order, which is the one that older versions of pyarrow give them.
    padded = [{"prompt": f"q{i}", "tools": [{"name": "f", "parameters": {f"k{i}": "x"}}]} for i in range(6)]
    pq.write_table(pa.Table.from_pylist(padded), folder / "a.parquet")
    (folder / "a.csv").write_text("prompt;answer;nums\n" + "".join(f"q{i};{i},5;[1, 2]\n" for i in range(6)))
    frame = pd.DataFrame({"prompt": [f"q{i}" for i in range(6)], "nums": [np.arange(2)] * 6})
    return {"parquet": folder / "a.parquet", "csv": folder / "a.csv", "frame": frame}


@pytest.mark.parametrize(
    ("kind", "fingerprint"),
    [("parquet", "2fe1220a6b6fe02d"), ("csv", "97472f31cbf2dc3f"), ("frame", "ea72e90c5e4b0a50")],
)
def test_a_position_saved_by_the_first_release_loads(tmp_path, kind, fingerprint):
    tasks = Tasks(stored_by_the_first_release(tmp_path)[kind])
    tasks.load_state_dict({"draws": 4, "rows": 6, "data": fingerprint, "seed": 0, "shuffle": True})
    assert [tasks.draw().prompt for _ in range(4)] == ["q0", "q1", "q1", "q4"]
