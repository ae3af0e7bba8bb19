"""The page in a real Chromium."""

import json
import shutil

import pytest
from run_folders import HOSTILE, episode, tool_turns, write_lines, write_long_run, write_run

from rlkit.report import write_report

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("plotly")
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens the report of some folders. No test may end with an error, or with a request for anything else."""
    page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.endswith("/report.html") or faults.append(request.url))

    def visit(*folders):
        page.goto(write_report(folders).as_uri())
        return page

    yield visit
    page.close()
    assert faults == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def drawn(page, title):
    """The chart with this title, and its traces."""
    chart = page.locator("figure").nth(texts(page, "figcaption").index(title))
    chart.scroll_into_view_if_needed()
    chart.locator(".scatterlayer .trace").first.wait_for(state="attached")
    return chart, chart.locator(".plot").evaluate("plot => plot.data")


@pytest.fixture
def run(tmp_path):
    times = {"step_time": 4, "time/collect": 3, "time/update": 1}
    metrics = [{"step": i, "reward": x, "kl/mean": 2e-5} | times for i, x in [(1, 0.25), (2, None), (3, 0.75)]]
    rollouts = [
        episode(1, 0, 0.0, "I do not know (yet) at all", stop_reason="length"),
        episode(1, 0, 1.0, "It is 4"),
        episode(2, 1, 0.5, "It is 42.", turns=tool_turns("6*7", "42")),
        episode(2, 1, None, "", stop_reason="error"),
        *(episode(3, group, 0.75 if group == 6 else 0.5, "Same") for group in range(2, 7)),
    ]
    evaluations = [{"step": 3, "reward": 0.5, "reward_low": 0.25, "reward_high": 0.625}]
    write_lines(tmp_path / "a/eval/step-3.jsonl", [episode(3, 9, 1.0, "Held out", tokens=[])])
    return write_run(tmp_path / "a", metrics, rollouts, evaluations, "max_steps: 100\nseed: 1\n")


def test_charts_show_the_logged_values(visit, run):
    page = visit(run)
    assert "step 3 of 100" in page.inner_text("#runs") and not texts(page, ".note")
    [line] = drawn(page, "Training reward")[1]
    assert (line["x"], line["y"], line["mode"]) == ([1, 2, 3], [0.25, None, 0.75], "lines+markers")
    [held] = drawn(page, "Held-out reward, with its 95% interval")[1]
    assert (held["error_y"]["arrayminus"], held["error_y"]["array"]) == ([0.25], [0.125])
    assert "collect 75%update 25%" in drawn(page, "Seconds a step: 4 on average")[0].text_content()
    assert texts(page, "h3") == ["training", "kl/", "time/", "held out"]
    page.fill("#metric", "KL")
    assert texts(page, "#curves figcaption:visible") == ["kl/mean"]
    assert drawn(page, "kl/mean")[0].locator(".plot").evaluate("plot => plot.layout.yaxis.range") == [0, 4e-5]


@pytest.mark.parametrize(
    ("control", "value", "groups"),
    [
        ("order", "Earliest first", [0, 1, 2, 3, 4]),
        ("order", "Highest reward", [0, 6, 1, 2, 3]),
        ("show", "Rewards differ in the group", [0]),
        ("show", "Not scored", [1]),
        ("show", "With tool calls", [1]),
        ("stop", "length", [0]),
        ("split", "held out", [9]),
        ("search", "KNOW (y", [0]),
        ("search", "6*7", [1]),
        ("search", ".*", []),
        ("to", "2", [1, 0]),
    ],
)
def test_filters_find_their_groups(visit, run, control, value, groups):
    page = visit(run)
    (page.fill if control in ("search", "to") else page.select_option)(f"#{control}", value)
    assert texts(page, ".group > .prompt") == [f"Question {group}" for group in groups]


def test_an_episode_shows_its_reward_turns_and_shaded_tokens(visit, run):
    page = visit(run)
    page.click("#next")
    assert page.inner_text("#count") == "Prompts 6–7 of 7" and page.is_disabled("#next")
    assert texts(page, ".reward") == ["reward 0.5", "not scored", "reward 0", "reward 1"]
    assert texts(page.locator(".episode").first, ".text:visible") == [
        *("A sum.", "Let me see.", 'calculator({"expression": "6*7"})', "42", "It is 42.")
    ]
    shades = page.locator(".above .token").evaluate_all("all => all.map(x => getComputedStyle(x).backgroundColor)")
    assert shades == [f"rgba(240, 130, 30, {alpha})" for alpha in (0, 0.15, 0.3)]
    page.uncheck("#shade")
    assert not texts(page, ".token") and texts(page, ".above .text") == ["It is 4"]
    page.fill("#search", "yet")
    assert (texts(page, "mark"), texts(page, ".unmatched .text")) == (["yet"], ["It is 4"])


def test_compared_runs_share_charts_and_their_differences_come_first(visit, run, tmp_path):
    metrics = [{"step": 1, "reward": 0.5, "constructor": 1, "__proto__": 2}]
    page = visit(run, write_run(tmp_path / "b", metrics, [episode(1, 8, 1, "B")], config="max_steps: 100\nseed: 2"))
    assert [trace["name"] for trace in drawn(page, "Training reward")[1]] == ["a", "b"]
    assert [drawn(page, name)[1][0]["y"] for name in ("constructor", "__proto__")] == [[1], [2]]
    assert texts(page, "#settings tr") == ["settingab", "seed12", "max_steps100100"]
    page.select_option("#run", "b")
    assert texts(page, ".group > .prompt") == ["Question 8"]


def test_text_stays_text_wherever_it_comes_from(visit, tmp_path):
    name = '<a href="x">run<b>%{x} &amp;'
    fields = dict.fromkeys(["prompt", "stop_reason", "task"], HOSTILE)
    fields |= {"rewards": {HOSTILE: 1}, "columns": {HOSTILE: HOSTILE}}
    rollouts = [episode(1, 0, 1, HOSTILE, **fields), episode(1, 0, 0, "\ud83d", turns=tool_turns(HOSTILE, HOSTILE))]
    metrics = [{"step": step, HOSTILE: step, "time/<b>x": 1, "step_time": 2} for step in (1, 2, 3)]
    other = write_run(tmp_path / "b", metrics)
    page = visit(write_run(tmp_path / name, metrics, rollouts, config=json.dumps({HOSTILE: HOSTILE})), other)
    assert texts(page, ".group > .prompt") == texts(page, ".above .turns") == [HOSTILE]
    assert texts(page, "#settings td")[:2] == [HOSTILE, HOSTILE] and page.title().startswith(name)
    for title, label in ((HOSTILE, name), ("Seconds a step in b: 2 on average", "<b>x")):
        chart = drawn(page, title)[0]
        chart.locator(".nsewdrag").hover(force=True)
        chart.locator(".hoverlayer .legendtext").first.wait_for()
        assert label in [text.rpartition(" : ")[0] for text in texts(chart, ".hoverlayer .legendtext")]
    assert page.evaluate("window.hit") is None and page.locator("main img, main a, main script").count() == 0


def test_a_run_with_no_step_yet_says_so(visit, tmp_path):
    shown = visit(write_run(tmp_path, config="")).inner_text("main")
    assert "No step has been logged yet." in shown and "No rollout has been logged." in shown


def test_a_long_run_is_bounded_says_so_and_keeps_its_spike(visit, tmp_path):
    page = visit(write_long_run(tmp_path))
    assert (tmp_path / "rollouts.jsonl").stat().st_size > 25e6 and (tmp_path / "report.html").stat().st_size < 15e6
    assert "mean of up to 20 steps" in page.inner_text(".thinned") and "of 40,000 episodes" in page.inner_text(
        ".thinned"
    )
    assert "step 10000" in page.inner_text(".group")
    _, high, line = drawn(page, "grad_norm")[1]
    assert (max(high["y"]), len(line["y"])) == (99, 500)
    assert page.locator(".js-plotly-plot").count() < page.locator(".plot").count() / 2


def test_the_page_shows_what_is_not_finite_or_not_scored_and_each_accuracy(visit, tmp_path):
    metrics = [{"step": i, "reward": i if i <= 20 else None, "rewards/judge/missing": 0.875} for i in range(1, 31)]
    metrics[4]["rare"] = 7
    evaluation = {"step": 30, "reward": 1, "rewards/right/accuracy": 0.3, "unscored": 28, "episodes": 40}
    page = visit(write_run(tmp_path, metrics, evaluations=[evaluation]))
    chart = drawn(page, "Training reward")[0]
    assert texts(chart, ".legend") == ["last: not finite since step 21"]
    assert chart.locator(".plot").evaluate("plot => plot.layout.xaxis.range")[1] >= 30
    assert texts(drawn(page, "Held-out accuracy: right")[0], ".legend") == ["last: 0.3"]
    assert texts(drawn(page, "rare")[0], ".legend") == ["last: 7 at step 5"]
    judge, held_out = texts(page, ".unscored")
    assert '"judge" gave no score to 88%' in judge and "28 of 40 episodes were not scored" in held_out
