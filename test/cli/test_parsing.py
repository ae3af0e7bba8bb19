import re
import subprocess
import sys
from pathlib import Path

import pytest

from rlkit.cli.config import RunConfig
from rlkit.cli.main import main
from rlkit.cli.parsing import parse_config
from rlkit.cli.plugins import import_file, resolve
from rlkit.cli.recipes import find_commands
from rlkit.data import from_rows
from rlkit.errors import InputError

SCRIPTS = {name: import_file(path) for name, path in find_commands().items()}
RECIPES = [name for name, script in SCRIPTS.items() if issubclass(script.Config, RunConfig)]
CLEAN = "learning_rate: 0.00001\nsystem_prompt: Réponds\nreward:\n  - math_answer\n"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(*argv, recipe="grpo"):
    return parse_config(SCRIPTS[recipe], argv)


def parse_file(content, *argv, recipe="grpo"):
    Path("own.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse(*argv, "--config", "own.yaml", recipe=recipe)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff# A comment\r\n\r\n" + CLEAN.replace("\n", "\r\n\r\n"),
        *(CLEAN.replace("0.00001", number) for number in ("1e-5", "1E-05", "1.0e-5")),
    ],
)
def test_yaml_as_people_save_it_gives_the_same_config(text):
    config = parse_file(text)
    assert (config.learning_rate, config.system_prompt, config.reward) == (1e-5, "Réponds", ["math_answer"])
    assert config == parse_file(CLEAN)


def test_flags_win_over_a_file_which_wins_over_the_recipes_own():
    config = parse_file("max_steps: 7\nseed: 3\n", "--seed", "4")
    assert (config.max_steps, config.seed, config.learning_rate) == (7, 4, parse().learning_rate)
    assert config.learning_rate != SCRIPTS["grpo"].Config.learning_rate


@pytest.mark.parametrize("argv", ["--reward a --reward b", "--reward a b", "--reward=a --seed 1 --reward=b"])
def test_a_list_takes_every_value(argv):
    assert parse(*argv.split()).reward == ["a", "b"]


@pytest.mark.parametrize("text", ["Answer: briefly", "no", "12", "[x]", "# Rules", "a\nb", "{a: 1}", "1e-5"])
def test_text_stays_text_on_the_command_line_and_in_the_saved_config(text):
    config = parse("--system_prompt", text, "--stop", text)
    assert (config.system_prompt, config.stop) == (text, [text])
    assert parse_file(config.as_yaml()) == config


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_saved_config_gives_the_same_config(recipe):
    config = parse("--lora_r", "4", recipe=recipe)
    assert parse_file(config.as_yaml(), recipe=recipe) == config


def test_a_saved_config_works_from_another_folder(tmp_path):
    Path("train.jsonl").touch()
    Path("mine.py").touch()
    flags = [
        "--data",
        "train.jsonl",
        "--reward",
        "mine.py:score",
        "math_answer",
        "--output_dir",
        "x",
        "--resume",
        "true",
    ]
    config = parse_file(parse(*flags).as_yaml())
    assert (config.data, config.reward) == (f"{tmp_path}/train.jsonl", [f"{tmp_path}/mine.py:score", "math_answer"])
    assert not config.resume


def test_a_name_is_saved_as_a_name_beside_a_folder_that_is_so_called(tmp_path):
    for name in ("code", "python", "exact_match", "easy", "model"):
        Path(name).mkdir()
    Path("rows.csv").touch()
    flags = ["--env", "code", "--tools", "python", "--reward", "exact_match", "--model", "model"]
    config = parse_file(parse(*flags, "--env_options", "{level: easy, a: rows.csv, b: ./easy}").as_yaml())
    assert (config.env, config.tools, config.reward) == ("code", ["python"], ["exact_match"])
    assert config.env_options == {"level": "easy", "a": f"{tmp_path}/rows.csv", "b": f"{tmp_path}/easy"}
    assert config.model == f"{tmp_path}/model"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("seed: 1\nlerning_rate: 1\n", "own.yaml, line 2.*lerning_rate.*learning_rate"),
        ("seed: 1\nmax_steps: 5\nseed: 2\n", "own.yaml, line 3.*seed.*twice"),
        ("seed: 1\nmax_steps: many\n", "own.yaml.*max_steps"),
        ("seed: 1\nmax_steps:\n", "own.yaml, line 2: max_steps has no value"),
        ("seed: 1\n  max_steps: 2\n", "own.yaml.*line 2"),
        ("- seed\n", "own.yaml.*name: value"),
        ("system_prompt: é\n".encode("latin-1"), "own.yaml"),
        ("seed: " + "[" * 5000, "own.yaml"),
    ],
    ids=range(8),
)
def test_a_wrong_file_is_refused_with_its_place(content, words):
    with pytest.raises(InputError, match=f"(?s){words}"):
        parse_file(content)


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--lerning_rate 1", "lerning_rate"),
        ("--learning_rate nan", "--learning_rate must be"),
        ("--lora_alpha 8", "only with --lora_r"),
        ("--num_generations 1", "--num_generations must be at least 2"),
        ("--save_steps 0 --save_total_limit 5", "--save_total_limit applies only"),
        ("--resume true", "only with --output_dir"),
        ("--config nowhere.yaml", "nowhere.yaml"),
        ("--reward nowhere.py:f", "there is no file"),
        ("--report_to nowhere", "--report_to takes"),
        ("--model ./nowhere", "Cannot load the model"),
    ],
)
def test_a_wrong_flag_ends_with_its_cause_and_no_traceback(argv, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["grpo", "--model", "./nowhere", *argv.split()])  # A flag that slips through starts no real run.
    said = capsys.readouterr().err
    assert words in said
    assert "Traceback" not in said


def test_what_cannot_run_under_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(InputError, match="Under torchrun"):
        parse("--ray_workers", "2")


def test_help_wrong_flags_and_a_used_folder_do_not_wait_for_torch():
    Path("run.json").write_text('{"version": 1, "recipe": "grpo"}')
    Path("metrics.jsonl").write_text('{"step": 1}\n')
    commands = [
        ["--help"],
        ["grpo", "--help"],
        ["grpo", "--seed", "-1"],
        ["grpo", "--output_dir", "."],
        ["resume", "x"],
    ]
    code = (
        "import sys\nfrom rlkit.cli.main import main\n"
        f"for argv in {commands}:\n"
        "    try: main(argv)\n"
        "    except SystemExit as stop: print('code', stop.code, 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert [x for x in done.stdout.splitlines() if x.startswith("code")] == ["code 0 False"] * 2 + ["code 2 False"] * 3
    assert "rlkit resume" in done.stderr


def test_a_users_file_is_run_once_and_its_names_are_offered():
    Path("json.py").write_text("import json\ncalls = []\ndef score(): return json.dumps(1)\n")
    assert resolve("json.py:score", {}, "--reward")() == "1"
    assert resolve("json.py:calls", {}, "--reward") is resolve("./json.py:calls", {}, "--env")
    with pytest.raises(InputError, match=r'no "scor" \(it defines: score\)'):
        resolve("json.py:scor", {}, "--reward")


@pytest.mark.parametrize(
    ("name", "value"),
    [("report_to", "none"), ("stop", '"."'), ("stop", '"a: b\\n"'), ("reward_weights", "1e-1"), ("stop_token_ids", 7)],
)
def test_one_value_in_a_file_is_a_list_of_one(name, value):
    config = parse_file(f"reward: math_answer\n{name}: {value}\n")
    assert config == parse_file(f"reward: [math_answer]\n{name}: [{value}]\n")
    assert (config.reward, len(getattr(config, name))) == (["math_answer"], 1)


def test_a_recipes_own_file_is_read_like_any_other():
    Path("mine.py").write_text("from rlkit.cli.config import PolicyGradientConfig as Config")
    Path("config.yaml").write_text("reward: math_answer\nstop:\nenv: countdown\nenv_options: {stop: x}\n")
    config = parse_config(import_file(Path("mine.py").absolute()), [])
    assert (config.reward, config.stop, config.env_options) == (["math_answer"], [], {"stop": "x"})


def test_a_file_may_unset_what_is_optional():
    assert parse_file("max_grad_norm:").max_grad_norm is None


def test_a_switch_needs_no_value_and_a_warm_up_may_be_a_share():
    config = parse("--gradient_checkpointing", "--warmup_steps", "0.1", "--ignore_eos", "false", "--raw_prompts")
    assert (config.gradient_checkpointing, config.ignore_eos, config.raw_prompts) == (True, False, True)
    assert config.warmup_steps == 0.1


@pytest.mark.parametrize(
    ("name", "instead"),
    [("model_name_or_path", "--model"), ("per_device_train_batch_size", "--prompts_per_step"), ("bf16", "--dtype")],
)
def test_a_flag_of_trl_points_to_its_replacement(name, instead):
    for argv in ([f"--{name}"], [f"--{name}=1"], [f"--{name}", "1"]):
        with pytest.raises(InputError, match=f"no flag --{name}.*{instead}"):
            parse(*argv)
    with pytest.raises(InputError, match=f"line 1.*{name}.*{instead}"):
        parse_file(f"{name}: 1")


@pytest.mark.parametrize(
    ("argv", "rate"),
    [
        ("", 2e-5),
        ("--model owner/large", 1e-6),
        ("--model owner/large --config dapo", 1e-6),
        ("--config gpu dapo", 1e-6),
        ("--model owner/large --lora_r 8", 1e-5),
        ("--learning_rate 3e-6 --lora_r 8", 3e-6),
    ],
)
def test_the_small_models_learning_rate_is_for_it_alone(argv, rate):
    assert parse(*argv.split()).learning_rate == rate


@pytest.mark.parametrize(("argv", "limit", "soft"), [("dapo", 20, 4), ("dapo gpu", 512, 102)])
def test_dapos_penalty_is_the_papers_at_any_length_limit(argv, limit, soft):
    """The paper's rewards are 2 r - 1, and a right answer that reaches the limit there gets 1 - 1."""
    (penalty,) = parse("--config", *argv.split()).build_transforms(None)
    sizes = [limit - soft, limit - soft // 2, limit]
    batch = from_rows(
        [{"tokens": {"id": [1] * (n + 1), "sampled": [False] + [True] * n}, "reward": 1.0} for n in sizes]
    )
    assert (2 * penalty(batch)["reward"] - 1).tolist() == [1.0, 0.5, 0.0]


OPEN_R1 = {
    "model_name_or_path": "a/b",
    "attn_implementation": "flash_attention_2",
    "dataset_prompt_column": "problem",
    "do_eval": "false",
    "gradient_checkpointing_kwargs": "{use_reentrant: false}",
    "hub_strategy": "every_save",
    "log_level": "info",
    "logging_first_step": "true",
    "lr_scheduler_kwargs": "{min_lr_rate: 0.1}",
    "overwrite_output_dir": "true",
    "per_device_eval_batch_size": "16",
    "reward_funcs": "[accuracy]",
}


def test_all_the_faults_of_a_foreign_config_are_named_at_once_with_what_to_do():
    text = "".join(f"{name}: {value}\n" for name, value in OPEN_R1.items())
    with pytest.raises(InputError, match="13 settings") as in_file:
        parse_file(text + "num_train_epochs: 1\nlr_scheduler_type: cosine_with_min_lr")
    with pytest.raises(InputError, match="12 settings") as as_flags:
        parse(*(word for name, value in OPEN_R1.items() for word in (f"--{name}", value)))
    for error in (in_file, as_flags):
        for name, line in zip(OPEN_R1, str(error.value).splitlines()[1:], strict=False):
            assert re.search(rf"{name}'?\. .*(--|Remove it)", line)
    assert str(in_file.value).endswith("line 14: lr_scheduler_type must be one of constant, linear, cosine.")


@pytest.mark.parametrize("recipe", ["grpo", "sft"])
@pytest.mark.parametrize(
    ("text", "argv", "steps"),
    [
        ("max_steps: -1\nnum_train_epochs: 1.5", "", 4),
        ("max_steps: 9", "--num_train_epochs 2", 5),
        ("num_train_epochs: 2", "--max_steps 7", 7),
    ],
)
def test_the_later_of_epochs_and_steps_sets_the_length_and_steps_are_saved(recipe, text, argv, steps):
    Path("rows.jsonl").write_text('{"prompt": "a", "completion": "b", "answer": "b"}\n' * 10)
    flags = "--data rows.jsonl --prompts_per_step 4" + " --reward exact_match" * (recipe == "grpo")
    config = parse_file(text, *flags.split(), *argv.split(), recipe=recipe)
    config.build_tasks() if recipe == "grpo" else config.build_conversations()
    assert config.max_steps == parse_file(config.as_yaml(), recipe=recipe).max_steps == steps


def test_epochs_are_refused_beside_steps_and_without_rows():
    with pytest.raises(InputError, match="both set"):
        parse("--num_train_epochs", "1", "--max_steps", "5")
    Path("game.py").write_text("class Game:\n    def reset(self, task): pass")
    with pytest.raises(InputError, match="known number of rows"):
        parse("--num_train_epochs", "1", "--env", "game.py:Game").build_tasks()


@pytest.mark.parametrize(
    ("argv", "named"),
    [("--epsilon 0.1 --delta 3", "--epsilon and --delta"), ("--trust_region cispo", "--trust_region"), ("", None)],
)
def test_a_trust_region_that_cannot_act_is_named_at_the_start(argv, named, caplog):
    parse(*argv.split(), "--mini_batches", "2")
    assert not caplog.text
    parse(*argv.split())
    assert f"so {named} will have no effect" in caplog.text if named else not caplog.text


def test_a_module_of_the_working_folder_is_saved_and_watched_as_its_file(tmp_path):
    Path("mine").mkdir()
    for name in ("__init__", "scores"):
        Path(f"mine/{name}.py").touch()
    config = parse("--reward", "mine.scores:right", "os.path:join", "--env", "mine:Game")
    saved = parse_file(config.as_yaml())
    assert saved.reward == [f"{tmp_path}/mine/scores.py:right", "os.path:join"]
    assert config.code_files() == saved.code_files() == [f"{tmp_path}/mine/{x}.py" for x in ("scores", "__init__")]
