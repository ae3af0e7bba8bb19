import csv
import io
import itertools
import json
import random

import pytest

from rlkit.errors import InputError, RunError
from rlkit.tasks.rows import MAX_ROW_CHARACTERS
from rlkit.tasks.sources import held_out_split, read_rows

ROWS = [
    {"prompt": "What is 2, plus 2?", "answer": "007"},
    {"prompt": 'Say "café";\ntwice\u2028over', "answer": "NA"},
    {"prompt": r"Find |x| in \frac{1}{2}", "answer": "2024-01-02"},
]


def table(rows, delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows([rows[0], *map(dict.values, rows)])
    return out.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(tmp_path / name)

    return read


FILES = {
    "a.jsonl": lines(ROWS),
    "blank.JSONL": "\n" + lines(ROWS).replace("\n", "\n \n"),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": lines(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "a.csv": table(ROWS),
    "semicolons.CSV": table(ROWS, ";"),
    "tabs.csv": table(ROWS, "\t"),
    "a.tsv": table(ROWS, "\t"),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "title.csv": "Week 3;\n;\n" + table(ROWS, ";") + ";\n\n",
    "comma in title.csv": "Week 3, day 2\n" + table(ROWS, ";"),
    "hint.csv": "sep=;\n" + table(ROWS, ";"),
    "fenced.csv": "```csv\n" + table(ROWS) + "```\n",
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_same_rows(read, name):
    for encoding, ending in itertools.product(["utf-8", "utf-8-sig", "utf-16"], ["\n", "\r\n", "\r"]):
        rows = read(name, FILES[name].replace("\n", ending).encode(encoding))
        assert list(rows) == ROWS
        assert rows.fingerprint == read_rows(ROWS).fingerprint


def test_any_table_that_the_csv_module_writes_is_read_back(read):
    rng = random.Random(0)
    words = ["one", "two,", "a;b", "|x|", '"q"', "it's", r"\frac{1}{2}", "1,000", "3.5", "\n", "\t", "é", "#", "\\"]
    for _ in range(300):
        columns = ["prompt", "answer", "level", "source"][: rng.randint(1, 4)]
        rows = [
            {column: " ".join(["w", *rng.choices(words, k=rng.randint(0, 6))]) for column in columns}
            for _ in range(rng.choice([1, 2, 5, 20]))
        ]
        text = table(rows, rng.choice(",;\t"))
        assert list(read("t.csv", text)) == rows, text


def test_json_values_keep_their_types_and_gaps_are_none(read):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [{"id": 1}]}]
    rows = read("a.jsonl", lines([{"a": 1, "b": chat}, {"a": "1"}, {"a": 1.0, "c": 2**70}]))
    assert json.dumps(list(rows)) == json.dumps(
        [{"a": 1, "b": chat, "c": None}, {"a": "1", "b": None, "c": None}, {"a": 1.0, "b": None, "c": 2**70}]
    )


def test_table_edges(read):
    assert list(read("a.csv", ",a,b,\n0,1\n1,,2,\n")) == [{"a": "1", "b": None}, {"a": "", "b": "2"}]
    assert list(read("a.csv", 'a, b\n1, "x, y"\n')) == [{"a": "1", "b": "x, y"}]
    assert list(read("a.csv", "Prompt\nHi, you\nBye, you\n")) == [{"Prompt": "Hi, you"}, {"Prompt": "Bye, you"}]


@pytest.mark.parametrize(("name", "last"), [("blank.JSONL", 6), ("array.json", 10), ("a.csv", 5), ("title.csv", 7)])
def test_origin_is_the_line_on_which_a_row_starts(read, name, last):
    assert read(name, FILES[name]).origin(2).endswith(f"{name}, line {last}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", " \n", "no rows"),
        ("a.json", "[]", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", "a,b\n", "no rows"),
        ("a.jsonl", '{"a": 1}\n{"a": \n{"a": 3}', "line 2: the row is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n7', "line 2: a row must be an object"),
        ("a.json", '[{"a": 1},', "no closing"),
        ("a.csv", "a,b\n1,2\n1,2,3\n4,5\n", "line 3: 3 cells"),
        ("a.csv", 'a,b\n1,2\n"open,2\n3,4\n', "line 3: a quoted cell"),
        ("a.csv", "a,a\n1,2\n", "two columns"),
        ("a.csv", "a,b\n1,2\0\n", "line 2: a NUL"),
        ("a.csv", "a,b\n1,café\n".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("a.docx", "PK", "unknown format"),
        ("a.xlsx", "PK", "not a whole Excel workbook"),
        ("a.jsonl.gz", "{}", "not a whole .gz file"),
        ("a.arrow", "ARROW1", "not a whole Arrow file"),
        pytest.param("a.jsonl", '{"a":' * 65 + "1" + "}" * 65, "line 1: .* deeper", id="deep"),
        pytest.param("a.jsonl", '"a"\n' + '{"a":' * 100_000, "line 2: .* deeper", id="very deep"),
        pytest.param("a.jsonl", lines({str(i): 1} for i in range(5000)), "columns", id="wide"),
    ],
)
def test_a_bad_file_is_refused_with_place_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, content)


def test_long_rows_are_read_up_to_the_limit(read):
    for name, write in [("a.csv", table), ("a.jsonl", lines)]:
        assert len(read(name, write([{"a": "x" * 1_000_000, "b": "1"}]))[0]["a"]) == 1_000_000
        with pytest.raises(InputError, match=r"line \d: the row is longer"):
            read(name, write([{"a": "x" * (MAX_ROW_CHARACTERS + 1), "b": "1"}]))


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(InputError, match="No such file"):
        read_rows("data/absent.jsonl")


def test_parquet_datasets_and_frames(tmp_path, read):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in tmp_path / "a.parquet", dataset, dataset.to_pandas(), dataset.to_iterable_dataset():
        assert list(read_rows(source)) == ROWS
    assert list(read_rows(dataset.select([2, 0]))) == [ROWS[2], ROWS[0]]
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([1]))
    assert list(read_rows(splits, "test")) == [ROWS[1]]
    with pytest.raises(InputError, match="found: train, test"):
        read_rows(splits, "dev")
    with pytest.raises(InputError, match="cannot apply"):
        read_rows(tmp_path / "a.parquet", "test")
    with pytest.raises(InputError, match="not a whole Parquet"):
        read("cut.parquet", (tmp_path / "a.parquet").read_bytes()[:-9])


def test_a_hub_id_carries_its_config_and_split(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "test.jsonl").write_text(lines(ROWS[:2]), "utf-8")
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n"
    card += "".join(f"  - split: {split}\n    path: {split}.jsonl\n" for split in ("train", "test")) + "---\n"
    (tmp_path / "train.jsonl").write_text(lines(ROWS[:1]), "utf-8")
    (tmp_path / "README.md").write_text(card)
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, *a, **k: load({"owner/sums": str(tmp_path)}[name], *a, cache_dir=str(tmp_path / ".cache"), **k),
    )
    assert list(read_rows("owner/sums:main", held_out_split("owner/sums:main"))) == ROWS[:2]
    with pytest.raises(InputError, match="did not load from the hub"):
        read_rows("owner/sums:other", "test")


def test_an_iterator_too_long_to_keep_says_how_to_repeat_it(monkeypatch):
    monkeypatch.setattr("rlkit.tasks.rows.MAX_REPLAYED_ROWS", 2)
    stream = read_rows(iter("abc"))
    assert [stream[i]["prompt"] for i in range(3)] == ["a", "b", "c"]
    with pytest.raises(RunError, match="generator function"):
        stream[3]
