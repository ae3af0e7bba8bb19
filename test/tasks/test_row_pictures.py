import json
import pickle
import tracemalloc

import pytest
from PIL import Image
from tiny_vision import noise

from rlkit import Conversations, InputError, Picture, Tasks
from rlkit.chat import pictures_in

A, B = noise(0), noise(1)
SLOT = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def outline(prompt):
    """Each message's texts and pictures."""
    contents = [[text(m["content"])] if isinstance(m["content"], str) else m["content"] for m in prompt]
    return [[part[part["type"]] for part in content] for content in contents]


@pytest.fixture
def jsonl(tmp_path):
    """Writes rows beside the folder of their pictures, away from the working directory."""
    (tmp_path / "data/pictures").mkdir(parents=True)
    for name, picture in {"a.png": A, "b.PNG": B}.items():
        (tmp_path / "data/pictures" / name).write_bytes(picture.data)

    def write(*rows):
        (path := tmp_path / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


BOTH = ["pictures/a.png", "pictures/b.PNG"]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"prompt": "Q", "image": BOTH[0]}, [[A, "Q"]]),
        ({"prompt": "Q", "image": f" {BOTH[0]} "}, [[A, "Q"]]),
        ({"prompt": "Q", "Images": BOTH}, [[A, B, "Q"]]),
        ({"prompt": "Q", "images": json.dumps(BOTH)}, [[A, B, "Q"]]),
        ({"prompt": "Q", "image": BOTH[0], "images": BOTH[:1]}, [[A, "Q"]]),
        ({"problem": "Is <image> like <image>?", "images": BOTH}, [["Is ", A, " like ", B, "?"]]),
        ({"prompt": [{"role": "system", "content": "S"}, user(text("Q"))], "image": BOTH[1]}, [["S"], [B, "Q"]]),
        ({"prompt": [user(text("Q"), SLOT), user(SLOT)], "images": BOTH}, [["Q", A], [B]]),
        ({"prompt": [user({"type": "image", "path": BOTH[1]}, SLOT)], "image": BOTH[0]}, [[B, A]]),
        ({"prompt": [user({"type": "image_url", "image_url": {"url": BOTH[0]}})]}, [[A]]),
        ({"prompt": [{"role": "user", "content": "Q", "images": BOTH[:1]}]}, [[A, "Q"]]),
        ({"conversations": [{"from": "human", "value": "<image>\nQ"}], "image": BOTH[0]}, [[A, "\nQ"]]),
    ],
)
def test_pictures_take_their_places(row, wanted, jsonl):
    assert outline(Tasks(jsonl(row)).draw().prompt) == wanted


def test_rows_without_pictures_stay_text(jsonl):
    rows = [{"prompt": "<image>", "image": cell} for cell in (None, "", [], A.data_url())]
    *without, last = (task.prompt for task in Tasks(jsonl(*rows)))
    assert without == ["<image>"] * 3 and pictures_in(last)[0].image() == A.image()


def test_a_column_of_container_names_is_not_pictures():
    rows = [{"prompt": "Fix it.", "image": "owner/python:3.12"}]
    for source in (rows, lambda: iter(rows)):
        task = Tasks(source).draw()
        assert (task.prompt, task.row) == ("Fix it.", {"image": "owner/python:3.12"})


def test_pictures_under_another_name_are_pointed_out_and_can_be_renamed(jsonl, caplog):
    path = jsonl({"prompt": "Q", "photo": BOTH[0]})
    assert Tasks(path, columns={"photo": "image"}).draw().pictures == (A,) and not caplog.text
    assert not Tasks(path).draw().pictures and "--columns '{photo: image}'" in caplog.text


def test_each_shard_has_its_own_folder(tmp_path):
    for name, picture in {"one": A, "two": B}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.png").write_bytes(picture.data)
        (tmp_path / name / "rows.csv").write_text("prompt,image\nQ,x.png\n")
    assert [task.pictures for task in Tasks(str(tmp_path / "*/rows.csv"))] == [(A,), (B,)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "image": "pictures/gone"}, "gone does not exist"),
        ({"prompt": [user({"type": "image", "image": "gone.png"})]}, "gone.png does not exist"),
        ({"prompt": "Q", "image": "https://example.invalid/a.png"}, "is a URL"),
        ({"prompt": "<image>", "images": BOTH}, "places for 1 pictures, and the row has 2"),
        ({"prompt": [user(SLOT)]}, "places for 1 pictures, and the row has 0"),
    ],
)
def test_a_wrong_row_is_named_at_the_start(row, cause, jsonl):
    with pytest.raises(InputError, match=rf"train.jsonl, line 2: .*{cause}"):
        Tasks(jsonl({"prompt": "Q", "image": BOTH[0]}, row))


def test_a_file_is_not_decoded_until_its_row_is_drawn(jsonl):
    path = jsonl(*({"prompt": "Q", "completion": "A", "image": name} for name in BOTH))
    (path.parent / BOTH[1]).write_bytes(B.data[:200])
    for source in (Tasks(path, shuffle=False), Conversations(path, shuffle=False)):
        source.draw()
        with pytest.raises(InputError, match=r"line 2: .*b.PNG: a picture is damaged"):
            source.draw()


@pytest.mark.parametrize("form", ["dataset", "stream", "parquet", "feather", "saved", "frame"])
def test_arrow_data_gives_each_row_its_pictures(form, tmp_path):
    datasets = pytest.importorskip("datasets")
    pictures = [[noise(i), noise(i + 9)][: i % 3] for i in range(7)]
    mask = Image.new("L", (3, 3), 7)
    rows = [{"prompt": "Q", "images": [x.pil() for x in own], "mask": mask} for own in pictures]
    features = {"prompt": datasets.Value("string"), "images": datasets.List(datasets.Image()), "mask": datasets.Image()}
    source = data = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    if form == "parquet":
        data.to_parquet(source := tmp_path / "a.parquet", batch_size=3)
    elif form == "feather":
        data.to_pandas().to_feather(source := tmp_path / "a.feather")
    elif form == "saved":
        data.save_to_disk(source := tmp_path / "saved")
    elif form != "dataset":
        source = data.to_iterable_dataset() if form == "stream" else data.to_pandas()
    tasks = Tasks(source)
    for each in (tasks, pickle.loads(pickle.dumps(tasks))) if form == "parquet" else (tasks,):
        for task in (each.draw() for _ in pictures):
            assert [x.image() for x in pictures_in(task.prompt)] == [x.image() for x in pictures[int(task.key)]]
            assert task.row["mask"].pil().tobytes() == mask.tobytes()
    assert isinstance(data[1]["images"][0], Image.Image)


def test_the_pictures_of_a_parquet_file_are_not_held_and_count_in_its_identity(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def tasks_of(name, files):
        parquet.write_table(arrow.table({"prompt": ["Q"] * len(files), "image": files}), tmp_path / name)
        return Tasks(tmp_path / name)

    position = tasks_of("one.parquet", [A.data]).state_dict()
    with pytest.raises(InputError, match="has changed"):
        tasks_of("two.parquet", [B.data]).load_state_dict(position)
    files = [noise(0, 128, 128).data] * 400
    tracemalloc.start()
    tasks = tasks_of("many.parquet", files)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(map(len, files)) / 4
    assert tasks.draw().pictures == (Picture(files[0]),)


REPLY = {"role": "assistant", "content": "Yes."}
OTHER = {"role": "assistant", "content": [text("No.")]}


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"messages": [user(SLOT), REPLY, user(text("Q"), SLOT), REPLY]}, [[A], ["Yes."], ["Q", B], ["Yes."]]),
        ({"prompt": "Q", "completion": "Yes."}, [[A, B, "Q"]]),
        ({"prompt": [user(SLOT, SLOT)], "chosen": [REPLY], "rejected": [OTHER]}, [[A, B], ["Yes."]]),
        ({"chosen": [user(text("Q")), REPLY], "rejected": [user(text("Q")), OTHER]}, [[A, B, "Q"], ["Yes."]]),
    ],
)
def test_stored_conversations_have_their_pictures(row, wanted, jsonl):
    one = Conversations(jsonl(row | {"images": BOTH}), pairs="chosen" in row).draw()
    completion = one.completions[0]
    assert outline(one.prompt + ([] if isinstance(completion, str) else completion)) == wanted


def test_pictures_beside_bare_texts_are_refused(jsonl):
    with pytest.raises(InputError, match="line 1: the row has pictures, and no message"):
        Conversations(jsonl({"chosen": "Q: yes", "rejected": "Q: no", "images": BOTH}), pairs=True)
