import datetime
import random

import numpy as np
import pytest

from rlkit.errors import InputError
from rlkit.rewards import math_answer
from rlkit.tasks import Tasks, held_out_split, read_rows

pd = pytest.importorskip("pandas")
openpyxl = pytest.importorskip("openpyxl")


@pytest.fixture
def file(tmp_path):
    def file(text, name="a.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return file


@pytest.mark.parametrize("through_parquet", [False, True], ids=["lists", "arrays"])
@pytest.mark.parametrize("sep", ",;\t")
def test_lists_and_objects_that_pandas_wrote_come_back(tmp_path, through_parquet, sep):
    rng = random.Random(0)
    words = ["it's", '"q"', r"\frac{1}{2}", "a, b", "\n", "]", "é", "nan", "array(", "x" * 80]

    def text():
        return " ".join(rng.choices(words, k=3))

    rows = [
        {
            "prompt": [{"role": role, "content": text()} for role in ("system", "user")[i % 2 :]],
            "answer": [text() for _ in range(1 + i % 3)],
            "nums": [i, -2, 30],
            "reward_model": {"ground_truth": [text(), text()], "weight": 0.5},
        }
        for i in range(20)
    ]
    frame = pd.DataFrame(rows)
    if through_parquet:
        frame.to_parquet(tmp_path / "a.parquet")
        frame = pd.read_parquet(tmp_path / "a.parquet")
        assert isinstance(frame["prompt"][0], np.ndarray) and list(read_rows(frame)) == rows
    frame.to_csv(tmp_path / "a.csv", sep=sep)
    assert list(read_rows(tmp_path / "a.csv")) == rows


def test_text_that_only_looks_like_a_list_stays_text(file):
    rows = [
        {"prompt": "['b', 'a']", "completion": '{"a": 1}', "answer": "[1, 2]", "spec": '{"a": 1}', "set": "{1, 2}"},
        {"prompt": "[x]", "completion": "['a']", "answer": "7", "spec": '{"b": 2}', "set": "[__import__('os')]"},
    ]
    path = file(pd.DataFrame(rows).to_csv(index=False))
    assert list(read_rows(path)) == rows
    assert Tasks(path, [math_answer], shuffle=False).draw().row["answer"] == "[1, 2]"


@pytest.mark.parametrize("column", ["prompt", "query"])
@pytest.mark.parametrize("index", [True, False])
def test_pandas_csv_of_one_column(file, column, index):
    prompts = ["Hi", "What is 2, plus 2?", "a; b"]
    rows = read_rows(file(pd.DataFrame({column: prompts}).to_csv(index=index)))
    assert list(rows) == [{column: prompt} for prompt in prompts]


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Hello', "b", 'c is 5"', "d"],
        ['"a', 'b"', '"c', 'd"'],
        ['"Hello" she said', "b", "c", "d"],
        ["a", '"never closed', "c", "d"],
    ],
)
def test_stray_quotes_in_a_tsv_are_text(file, prompts):
    path = file("prompt\tanswer\n" + "".join(f"{prompt}\t{i}\n" for i, prompt in enumerate(prompts)), "a.tsv")
    assert list(read_rows(path)) == [{"prompt": prompt, "answer": str(i)} for i, prompt in enumerate(prompts)]


@pytest.mark.parametrize("cell", ['say "hi"', "two\nlines", "def f():\n\treturn 1", "a\tb"])
def test_a_tsv_that_pandas_quoted_is_read_back(file, cell):
    for rows in [{"prompt": cell, "answer": "1"}], [{"prompt": "q", "answer": cell}]:
        assert list(read_rows(file(pd.DataFrame(rows).to_csv(sep="\t", index=False), "a.tsv"))) == rows


@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        (["3,5", "7"], ["3.5", "7"]),
        (["-0,125", "1,250", "1.250", "1.250,5", "12,5%"], ["-0.125", "1.250", "1250", "1250.5", "12.5%"]),
        (["1,250", "0.5"], ["1,250", "0.5"]),
        (["3, 5", "(3,5)"], ["3, 5", "(3,5)"]),
    ],
)
def test_decimal_commas_in_a_semicolon_file(file, cells, answers):
    tasks = Tasks(file("prompt;answer\n" + "".join(f"2,5;{cell}\n" for cell in cells)), [math_answer])
    assert [(task.prompt, task.row["answer"]) for task in tasks] == [("2,5", answer) for answer in answers]


@pytest.mark.parametrize(
    ("cells", "why"),
    [
        (["1,250", "7"], "thousands separator"),
        (["3,5", "2.5"], "a decimal or a list"),
        (["3,5", "1,2,3"], "a decimal or a list"),
        (["(7)", "2.5"], "negative number"),
        (["7-", "2"], "negative number"),
        (["#N/A", "x"], "an error of a spreadsheet"),
        (["[1, 2]", "[3, 4]"], "several accepted answers or one"),
        (["['a', 'b']", "c"], "a list or plain text"),
    ],
)
def test_an_answer_that_can_be_read_in_two_ways_is_refused_with_the_reason(file, cells, why):
    path = file("prompt;gold\n" + "".join(f"q;{cell}\n" for cell in cells))
    assert len(Tasks(path)) == 2
    with pytest.raises(InputError, match=f'a.csv, line 2, column "gold": .*{why}'):
        Tasks([path, file("prompt;gold\nq;1\n", "b.csv")], [math_answer], columns={"gold": "answer"})


def test_a_comma_in_a_column_of_numbers_is_in_doubt_without_semicolons(file):
    with pytest.raises(InputError, match="a decimal or a list"):
        Tasks(file("prompt\tanswer\nq\t3,5\nq\t-7\nq\t1\u00a0250\n", "a.tsv"), [math_answer])
    for cells in ["3,5", "x^2"], ["1,250", "7"], ["1.250", "7"]:
        tasks = Tasks(file("prompt\tanswer\nq\t{}\nq\t{}\n".format(*cells), "a.tsv"), [math_answer])
        assert [task.row["answer"] for task in tasks] == cells


def test_a_row_of_totals_is_refused(file):
    assert len(Tasks(file("prompt,answer\na,1\nb,2\nTotal,5\n"), [math_answer])) == 3
    with pytest.raises(InputError, match=r"line 4.* the total"):
        Tasks(file("prompt,answer\na,1\nb,2\nTotal,3\n"), [math_answer])


@pytest.mark.parametrize("again", ["prompt,answer", "\ufeffprompt,answer", '"Prompt","Answer"'])
def test_a_repeated_header_is_no_row(file, again):
    rows = read_rows(file(f"prompt,answer\na,1\n{again}\nprompt,2\n"))
    assert list(rows) == [{"prompt": "a", "answer": "1"}, {"prompt": "prompt", "answer": "2"}]
    assert rows.origin(1).endswith("line 4")


def test_files_that_were_joined_may_have_their_columns_in_other_orders(file):
    rows = read_rows(file(",prompt,answer\n0,a,1\n,Answer,prompt\n0,2,b\n"))
    assert list(rows) == [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2"}]


def test_a_decimal_comma_may_stand_before_a_unit(file):
    rows = read_rows(file("prompt;answer\na;3,5 cm\nb;1.250,5 €\nc;1.250 kg\n"))
    assert rows.column("answer") == ["3.5 cm", "1250.5 €", "1250 kg"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                value, format = value if isinstance(value, tuple) else (value, None)
                cell = sheet.cell(number, column, value)
                cell.number_format = format or cell.number_format
    book.save(path)
    return path


def test_a_workbook_gives_the_text_that_its_cells_show(tmp_path):
    values = [7, 7.0, 0.1 + 0.2, (0.25, "0%"), (7, "000"), "007", datetime.date(2024, 1, 2)]
    values += [(datetime.time(4, 30), "h:mm"), None]
    table = [["Week 3"], [], ["Prompt", "Answer"], *(["q", value] for value in values)]
    rows = read_rows(workbook(tmp_path / "a.xlsx", notes=[["Read me"], ["first"]], sums=table, empty=[]))
    assert [row["Answer"] or "" for row in rows] == ["7", "7", "0.3", "25%", "007", "007", "2024-01-02", "4:30", ""]
    assert rows.origin(0).endswith("a.xlsx, sheet sums, line 4")


def test_sheets_are_splits(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Test=[["prompt"], ["b"]], Train=[["prompt"], ["a"]])
    assert [read_rows(path, split)[0]["prompt"] for split in (None, held_out_split(path))] == ["a", "b"]
    with pytest.raises(InputError, match="found: one, two"):
        read_rows(workbook(path, one=[["prompt"], ["a"]], two=[["prompt"], ["b"]]))


@pytest.mark.parametrize(
    ("value", "why"),
    [("=1+1", "no stored value"), ("#DIV/0!", "an error"), ((datetime.date(2024, 1, 2), "d-mmm"), "makes of 1/2")],
)
def test_a_cell_that_lost_its_answer_is_refused(tmp_path, value, why):
    with pytest.raises(InputError, match=why):
        Tasks(workbook(tmp_path / "a.xlsx", sums=[["prompt", "answer"], ["q", value]]), [math_answer])
