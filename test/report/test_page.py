"""The page in a real Chromium."""

import json
import shutil

import pytest
from PIL import Image
from run_folders import HOSTILE, agent_episode, episode, tool_turns, write_lines, write_long_run, write_run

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
    page.on("request", lambda request: "/report.html" in request.url or faults.append(request.url))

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
    page.click("footer button:text('Next')")
    assert texts(page, ".pager .quiet") == ["Prompts 6–7 of 7"] * 2 and page.is_disabled("header button:text('Next')")
    assert texts(page, ".reward") == ["reward 0.5", "not scored", "reward 0", "reward 1"]
    assert texts(page.locator(".episode").first, ".text:visible") == [
        *("A sum.", "Let me see.", 'calculator({"expression": "6*7"})', "42", "It is 42.")
    ]
    shades = page.locator(".above .token").evaluate_all("all => all.map(x => getComputedStyle(x).backgroundColor)")
    assert shades == [f"rgba(240, 130, 30, {alpha})" for alpha in (0, 0.15, 0.3)]
    page.select_option("#as", "messages")
    assert not texts(page, ".token") and texts(page, ".above .text") == ["It is 4"]
    page.fill("#search", "yet")
    assert (texts(page, "mark"), texts(page, ".unmatched .text")) == (["yet"], ["It is 4"])


def test_compared_runs_share_charts(visit, run, tmp_path):
    metrics = [{"step": 1, "reward": 0.5, "constructor": 1, "__proto__": 2}]
    page = visit(run, write_run(tmp_path / "b", metrics, [episode(1, 8, 1, "B")], config="max_steps: 50"))
    assert [trace["name"] for trace in drawn(page, "Training reward")[1]] == ["a", "b"]
    assert [drawn(page, name)[1][0]["y"] for name in ("constructor", "__proto__")] == [[1], [2]]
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
    assert texts(page, "#settings .partial > *")[:2] == [HOSTILE, HOSTILE] and page.title().startswith(name)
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
    band, line = drawn(page, "grad_norm")[1]
    assert (max(band["y"]), len(line["y"])) == (99, 500)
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


@pytest.fixture
def agent_run(tmp_path):
    metrics = [{"step": i, "reward": i / 20, "loss": 1 / i, "stop_reason/length": (i < 12) / 4} for i in range(1, 21)]
    columns = {"columns": {"notes": "filler " * 140 + "108"}}
    rollouts = [
        agent_episode(step, step, won, first=not won, **(columns if step == 4 else {}))
        for step in range(1, 21)
        for won in (0, 1)
    ]
    held = [{"step": s, "reward": x, "reward_low": x - 0.05, "reward_high": x + 0.1} for s, x in [(0, 0.1), (20, 0.7)]]
    return write_run(tmp_path / "agent", metrics, rollouts, held)


def in_sight(locator):
    """Whether it is what a click at its place would hit."""
    return locator.evaluate("""node => {
        const box = node.getClientRects()[0];
        return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }""")


def test_the_overview_has_the_first_and_last_held_out_values_with_their_intervals(visit, agent_run):
    chart, [line] = drawn(visit(agent_run), "Held-out reward, with its 95% interval")
    assert texts(chart, ".legend") == ["first: 0.1 (0.05 to 0.2) → last: 0.7 (0.65 to 0.8)"]
    assert line["text"] == ["0.1 (0.05 to 0.2)", "0.7 (0.65 to 0.8)"]


def test_calls_are_a_tree_with_roles_and_the_rendered_prompt(visit, agent_run):
    group = visit(agent_run).locator(".group").first
    assert texts(group, ".rendered .text")[0].endswith("<|im_start|>user\nQuestion 20<|im_end|>\n")
    lost, won = group.locator(".episode").all()
    assert texts(lost, ".call") == texts(won, ".call")
    assert texts(won, ".score.above b") == ["solver: reward 1"] and texts(won, ".score.below b") == ["judge: reward 0"]
    assert [texts(context, ".output") for context in won.locator(".context").all()] == [
        ['<tool_call>{"name": "look"}</tool_call><|im_end|>', "Left it is", "Right 😀"],
        ["Summed up"],
        ["Fine."],
    ]
    assert texts(won, ".branch .output") == ["Left it is", "Right 😀"]
    assert texts(won, ".untrained .tag") == ["judge", "not trained"]
    won.locator("summary").click()
    assert won.locator("details .text").text_content() == "<|im_start|>system\nUse tools.<|im_end|>\n"


def test_the_page_says_that_it_holds_a_sample_and_uses_trainings_baseline(visit, agent_run, tmp_path):
    page = visit(agent_run)
    assert "holds 2 of a step's 64 episodes" in page.inner_text("#sample")
    assert all(x in page.inner_text(".group > .legend") for x in ("of solver 0.25", "2 of its 16 episodes"))
    page.select_option("#stop", "length")
    assert "first occurs at step 1 and last at step 11" in page.inner_text("#sample") and not texts(page, ".group")
    shaped = {"reward": -1, "advantage": -2, "group_size": 9, "group_mean": 0.5, "group_min": -1, "group_max": 1}
    page = visit(write_run(tmp_path / "b", rollouts=[episode(1, 0, 1, "Cut", training=shaped)]))
    assert texts(page, ".below .score") == ["reward 1 shaped to -1 advantage -2"]


def test_the_view_is_in_the_url_and_survives_leaving(visit, run):
    page = visit(run)
    page.fill("#search", "it is")
    page.select_option("#order", "Earliest first")
    page.click("nav a:text('Curves')")
    assert page.url.endswith("#search=it+is&order=Earliest+first")
    for come_back in (page.go_back, lambda url=page.url: page.goto(url)):
        page.goto("about:blank")
        come_back()
        assert page.input_value("#search") == "it is" and texts(page, ".group > .prompt") == [
            "Question 0",
            "Question 1",
        ]
    page.goto(page.url.partition("#")[0] + "#show=nonsense&page=99&from=x")
    assert texts(page, ".pager .quiet")[0] == "Prompts 6–7 of 7"


def test_the_keyboard_reads_charts_and_tokens_and_one_range_serves_all(visit, agent_run):
    page = visit(agent_run)
    for keys in ["Tab"] * 5 + ["5", "Tab", "9", "Tab", "ArrowRight"]:
        page.keyboard.press(keys)
    assert texts(page, ".readout:visible") == ["step 6: agent 0.3"]
    assert [drawn(page, title)[1][0]["x"] for title in ("Training reward", "loss")] == [[5, 6, 7, 8, 9]] * 2
    assert texts(page, ".group > .prompt") == [f"Question {step}" for step in (9, 8, 7, 6, 5)]
    page.focus("summary")
    for keys in ("Tab", "ArrowRight"):
        page.keyboard.press(keys)
    assert texts(page, ".readout:visible") == ['"_call>": log-prob -1, probability 0.368']


def test_dragging_in_a_chart_sets_the_range(visit, agent_run):
    page = visit(agent_run)
    box = drawn(page, "Training reward")[0].locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 50, steps=3)
    page.mouse.up()
    page.wait_for_url("**#from=10&to=15")
    assert drawn(page, "loss")[1][0]["x"] == [*range(10, 16)]


@pytest.mark.parametrize(("text", "groups"), [("<tool_call>", 20), ("tools.<|im_end|>", 20), ("108", 1), ("t 😀", 20)])
def test_search_finds_what_is_shown_and_brings_it_into_sight(visit, agent_run, text, groups):
    page = visit(agent_run)
    page.fill("#search", text)
    assert texts(page, ".pager .quiet")[0].endswith(f" of {groups}") and "".join(texts(page, "mark")).startswith(text)
    page.press("#search", "Enter")
    assert in_sight(page.locator("mark").first)
    page.check("#sampled")
    assert bool(texts(page, ".group")) == (text in ("<tool_call>", "t 😀"))


@pytest.fixture
def many(tmp_path):
    """Three seeds of one config, eight other configs, and an SFT run."""
    runs = []
    for i in range(11):
        config = f"seed: {i}\nbeta: {max(0, i - 2)}\nmodel: {'owner/' * 12}\nnum_generations: 8\n"
        metrics = [{"step": step, "reward": i * i + step, "loss": 0} for step in (1, 2)]
        runs.append(write_run(tmp_path / f"r{i}", metrics, [agent_episode(1, 0, 1, True)], config=config))
    config = f"seed: 0\nmax_length: 9\nmodel: {'owner/' * 12}"
    return [*runs, write_run(tmp_path / "sft", [{"step": 1, "loss": 2}], config=config)]


def test_each_run_shows_in_a_colour_of_its_own_and_seeds_give_a_mean_and_a_band(visit, many):
    page = visit(*many)
    band, seeds, *others = drawn(page, "Training reward")[1]
    assert (seeds["name"], seeds["y"], band["y"]) == ("r* (3 seeds)", pytest.approx([8 / 3, 11 / 3]), [1, 2, 6, 5])
    assert len(others) == 8 and [trace["name"] for trace in drawn(page, "Training loss")[1]] == ["sft"]
    page.uncheck("#average")
    assert len(set(page.locator("#runs .dot").evaluate_all("all => all.map(x => x.style.background)"))) == 12
    page.uncheck("#runs input >> nth=1")
    page.reload()
    assert [trace["name"] for trace in drawn(page, "Training reward")[1]] == [f"r{i}" for i in range(11) if i != 1]


def test_real_differences_of_config_come_first_under_the_runs_names(visit, many):
    rows = [texts(row, "> *") for row in visit(many[0], many[5], many[-1]).locator("#settings tr").all()]
    assert rows[:3] == [
        ["Different", "r0", "r5", "sft"],
        ["beta", "0", "3", "no such setting"],
        ["seed", "0", "5", "0"],
    ]
    assert [row[0] for row in rows[3:]] == [
        *("The same in every run", "model", "Only in some of the runs", "num_generations", "max_length")
    ]


def test_a_narrow_window_needs_no_sideways_scrolling(visit, many):
    page = visit(*many)
    drawn(page, "Training reward")
    page.set_viewport_size({"width": 480, "height": 900})
    overflows = "nodes => nodes.map(x => x.scrollWidth - x.clientWidth)"
    assert set(page.locator("html, #table, .turns").evaluate_all(overflows)) == {0}


def test_a_thumbnail_is_in_the_page_once_and_no_other_file_is(visit, tmp_path):
    (tmp_path / "thumbnails").mkdir()
    for name in ("thumbnails/ab.webp", "other.webp"):
        Image.new("RGB", (40, 30), "red").save(tmp_path / name)
    parts = [{"type": "image", "image": name} for name in ("thumbnails/ab.webp", "thumbnails/../other.webp")]
    prompt = [{"role": "user", "content": [*parts, {"type": "text", "text": "Which?"}]}]
    page = visit(write_run(tmp_path, rollouts=[episode(1, group, 1, "Red", prompt=prompt) for group in (0, 1)]))
    assert page.locator("main img").evaluate_all("all => all.map(x => x.naturalWidth)") == [40, 40]
    assert texts(page, ".group > .prompt") == ["a pictureWhich?"] * 2
    assert (tmp_path / "report.html").read_text().count("data:image/webp;base64,U") == 1
