import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from run_folders import episode, tool_turns, write_lines, write_run

from rlkit.errors import InputError
from rlkit.report.folder import read_run
from rlkit.report.thinning import spread

BUDGET = 10**6


def completions(run, split="training"):
    return [(group["step"], [x["turns"][-1]["text"] for x in group["episodes"]]) for group in run["groups"][split]]


def test_a_live_run_cut_at_any_byte_shows_its_whole_lines_and_no_damage(tmp_path):
    write_run(tmp_path, [{"step": 1, "reward": 0.5}], [episode(1, 0, 1, "one")])
    last = json.dumps({"step": 2, "reward": 1, "completion": "é"}, ensure_ascii=False).encode()
    whole = {path: path.read_bytes() for path in tmp_path.glob("*.jsonl")}
    for cut in range(len(last)):
        for path, content in whole.items():
            path.write_bytes(content + last[:cut])
        run = read_run(tmp_path, BUDGET)
        assert (run["step"], completions(run), run["damaged"], run["thinned"]) == (1, [(1, ["one"])], [], [])


def test_damaged_lines_are_named_and_the_rest_is_shown(tmp_path):
    write_run(tmp_path)
    (tmp_path / "metrics.jsonl").write_bytes(
        b'\xef\xbb\xbf{"step": 1, "a": 2}\r\n\n[1]\n{"a": 1}\n\xff\n{"a": 3, "step": 2}'
    )
    (tmp_path / "rollouts.jsonl").write_text('{"step": 1, "comp\n{"completion": "x", "step": 1}\n')
    run = read_run(tmp_path, BUDGET)
    assert run["curves"] == {"a": {"step": [1, 2], "value": [2, 3]}} and completions(run) == [(1, ["x"])]
    metrics, rollouts = run["damaged"]
    assert metrics.startswith("metrics.jsonl: left out 3 line") and metrics.endswith("line 3.")
    assert rollouts.startswith("rollouts.jsonl: left out 1 line") and rollouts.endswith("line 1.")


def test_lines_that_end_in_carriage_returns_are_not_taken_for_one_torn_line(tmp_path):
    (write_run(tmp_path) / "metrics.jsonl").write_bytes(b'{"step": 1}\r{"step": 2}')
    assert len(read_run(tmp_path, BUDGET)["damaged"]) == 1


def test_a_step_that_was_done_again_shows_its_later_try(tmp_path):
    tries = [(1, 0.1), (2, 0.2), (3, 0.3), (2, 0.4), (3, 0.5)]
    write_run(tmp_path, [{"step": s, "reward": x} for s, x in tries], [episode(s, 0, x, str(x)) for s, x in tries])
    run = read_run(tmp_path, BUDGET)
    assert run["curves"]["reward"]["value"] == [0.1, 0.4, 0.5]
    assert completions(run) == [(1, ["0.1"]), (2, ["0.4"]), (3, ["0.5"])]


def test_what_is_not_a_finite_number_is_a_gap(tmp_path):
    values = [1, None, float("nan"), float("inf"), 10**400, 2]
    write_run(tmp_path, [{"step": step, "a": value, "never": None} for step, value in enumerate(values)])
    assert read_run(tmp_path, BUDGET)["curves"] == {"a": {"step": [*range(6)], "value": [1, None, None, None, None, 2]}}


def test_a_point_of_a_long_curve_has_the_mean_and_range_of_its_steps(tmp_path):
    metrics = [{"step": step, "a": step} for step in range(1, 1002)]
    run = read_run(write_run(tmp_path, metrics, evaluations=metrics), BUDGET)
    points = list(zip(*(run["curves"]["a"][key] for key in ("step", "value", "low", "high")), strict=True))
    assert points == [(x, x - 1, x - 2, x) for x in range(3, 1000, 3)] + [(1001, 1000.5, 1000, 1001)]
    held = run["evaluation"]["a"]
    assert held["step"] == held["value"] and (held["step"][0], held["step"][-1], len(held["step"])) == (1, 1001, 500)
    assert "up to 3 steps" in run["thinned"][0] and "500 of 1,001 evaluations" in run["thinned"][1]


def test_an_interval_joins_its_metric(tmp_path):
    write_run(tmp_path, evaluations=[{"step": 0, "reward": 2, "reward_low": 1, "reward_high": 4, "clip_low": 5}])
    assert read_run(tmp_path, BUDGET)["evaluation"] == {
        "reward": {"step": [0], "value": [2], "low": [1], "high": [4]},
        "clip_low": {"step": [0], "value": [5]},
    }


def test_the_parts_of_a_step_add_up_to_its_time(tmp_path):
    step = {"step_time": 10, "time/collect": 6, "time/collect/decode": 5, "time/learner_idle": 6, "time/update": 2}
    write_run(tmp_path, [{"step": 1} | step, {"step": 2, "time/save": 1} | step])
    means = {part["name"]: part["mean"] for part in read_run(tmp_path, BUDGET)["time"]}
    assert means == {"collect": 6, "update": 2, "save": 0.5, "other": 1.5}


def test_episodes_keep_to_the_budget_in_whole_steps_from_all_over_the_run(tmp_path):
    write_run(tmp_path, rollouts=[episode(step, 0, i, "x") for step in range(100, 201) for i in (0, 1)])
    write_lines(tmp_path / "eval/step-0.jsonl", [episode(0, 0, 0, "x" * 9999), episode(0, 1, 0, "short")])
    step_bytes = (tmp_path / "rollouts.jsonl").stat().st_size // 101
    run = read_run(tmp_path, step_bytes * 7)
    assert completions(run) == [(step, ["x", "x"]) for step in (100, 125, 150, 175, 200)]
    assert completions(run, "held out") == [(0, ["short"])]
    assert "10 of 202 episodes, from 5 of 101 steps" in run["thinned"][0] and "1 of 2 episodes" in run["thinned"][1]


@given(st.integers(0, 300))
def test_spread_gives_each_step_once(count):
    assert sorted(spread(range(count))) == list(range(count))


def test_groups_go_by_id_and_an_episode_keeps_a_prompt_of_its_own(tmp_path):
    played = [(2**60, "A"), (2**60 + 1, "A"), (2**60, "B")]
    write_run(tmp_path, rollouts=[episode(1, n, 1, "", prompt=x, turns=tool_turns("1", "1")) for n, x in played])
    first, second = read_run(tmp_path, BUDGET)["groups"]["training"]
    assert [[message["text"] for message in x["prompt"]] for x in first["episodes"]] == [[], ["B"]]
    assert [turn["role"] for turn in second["episodes"][0]["turns"]] == ["assistant", "tool calculator", "assistant"]


NAMES = "prompt completion turns reward rewards columns tokens log_probs group task role content tool_calls function"
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=4),
)


@given(st.fixed_dictionaries(dict.fromkeys(NAMES.split(), ANYTHING)))
def test_a_record_of_any_shape_gives_strict_json_with_text_for_text(tmp_path_factory, record):
    records = [{"step": 1} | record]
    run = read_run(write_run(tmp_path_factory.mktemp("run"), records, records, records), BUDGET)
    [group] = json.loads(json.dumps(run, allow_nan=False))["groups"]["training"]
    for message in group["prompt"] + group["episodes"][0]["turns"]:
        assert all(isinstance(x, str) for x in [message["role"], message["text"], *dict(message["extras"]).values()])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run.json", '{"version": 2, "recipe": "grpo"}', "run format 2"),
        ("run.json", "{", "run.json is damaged"),
        ("config.yaml", "a: [", "config.yaml cannot be read"),
        ("config.yaml", "- a", "must map names"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(tmp_path, name, content, cause):
    (write_run(tmp_path) / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        read_run(tmp_path, BUDGET)


def test_a_stop_reason_that_a_step_does_not_name_is_zero(tmp_path):
    steps = [{"step": 1, "stop_reason/length": 0.88, "stop_reason/stop": 0.12}, {"step": 2, "stop_reason/stop": 1}]
    run = read_run(write_run(tmp_path, steps, evaluations=steps), BUDGET)
    for source in ("curves", "evaluation"):
        assert run[source]["stop_reason/length"]["value"] == [0.88, 0]
        assert run["last"][source]["stop_reason/length"] == {"step": 2, "value": 0}


@pytest.mark.parametrize("steps", [30, 30_000])
def test_the_last_value_is_the_last_steps_even_if_it_is_not_finite(steps, tmp_path):
    metrics = [{"step": i, "a": i, "b": i if i <= steps - 10 else None, "loss": None} for i in range(1, steps + 1)]
    run = read_run(write_run(tmp_path, metrics), BUDGET)
    assert [tuple(run["last"]["curves"][name].values()) for name in run["curves"]] == [
        *((steps, steps), (steps - 9, None), (1, None))
    ]


def test_a_secret_is_hidden_in_the_rendered_prompt_and_across_tokens(tmp_path):
    call = {"turn": 1, "input": "<s>The key is swordfish99.", "listed": 3}
    rollouts = [episode(1, 0, 1, "swordfish99", tokens=["sword", "fish", "99"], calls=[call])]
    run = read_run(write_run(tmp_path, rollouts=rollouts, config="api_key: swordfish99"), BUDGET)
    [group] = run["groups"]["training"]
    assert "sword" not in json.dumps(run) and group["rendered"] == "<s>The key is ***."
    assert group["episodes"][0]["calls"][0]["output"] == "***"
