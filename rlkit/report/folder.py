"""All that the page shows of one run."""

from __future__ import annotations

import re
import statistics
from pathlib import Path

import yaml

from rlkit.errors import InputError
from rlkit.redaction import secret_remover, without_secrets
from rlkit.report import curves
from rlkit.report.logs import Log, Record, as_text, is_number, number_or_none
from rlkit.report.rollouts import index_evaluations, index_training, read_groups
from rlkit.report.thumbnails import read_thumbnails
from rlkit.run_folder import RunFolder

_RECENT_STEPS, _OFTEN = 10, 0.1


def read_run(folder: Path, budget: int) -> Record:
    """Plain data. ``thinned`` says what was left out to keep the episodes to ``budget`` bytes and the curves short.

    ``damaged`` names the lines that could not be read, and ``unscored`` the rewards that often gave no score.
    """
    if not any((folder / name).is_file() for name in ("run.json", "metrics.jsonl", "eval.jsonl")):
        inside = sorted(str(path.parent) for path in folder.glob("*/run.json"))
        remedy = f"Name the runs inside it, such as {inside[-1]}." if inside else "Name the --output_dir of a run."
        raise InputError(f"{folder} is not the folder of a run: it has no run.json. {remedy}")
    recipe, config = RunFolder(folder).saved_recipe(), _config(folder / "config.yaml")
    metrics_log, eval_log, rollouts_log = (Log(folder / f"{name}.jsonl") for name in ("metrics", "eval", "rollouts"))
    held_out_logs = {
        int(match[1]): Log(path)
        for path in folder.glob("eval/*")
        if (match := re.fullmatch(r"step-(\d+)\.jsonl", path.name))
    }
    metrics, evaluations = (curves.with_zero_shares(log.steps()) for log in (metrics_log, eval_log))
    hide = secret_remover(config)
    training, training_kept = read_groups(index_training(rollouts_log), budget * 3 // 4, hide)
    held_out, held_out_kept = read_groups(index_evaluations(held_out_logs), budget // 4, hide)

    thumbnails, lacking = read_thumbnails(folder, [*reversed(training), *reversed(held_out)], budget // 2)

    thinned = [f"{lacking:,} of {lacking + len(thumbnails):,} thumbnails are left out."] if lacking else []
    if (size := curves.steps_per_point(metrics)) > 1:
        thinned.append(f"A point of a training curve is the mean of up to {size} steps, and its band is their range.")
    if len(evaluations) > curves.MOST_POINTS:
        thinned.append(f"{curves.MOST_POINTS} of {len(evaluations):,} evaluations are drawn.")
    thinned += [
        f"The {name} rollouts here are {kept}; search covers only these."
        for name, kept in (("training", training_kept), ("held-out", held_out_kept))
        if kept
    ]
    return {
        "recipe": recipe or "",
        "config": {as_text(name): as_text(value) for name, value in without_secrets(config).items()},
        "step": metrics[-1]["step"] if metrics else 0,
        "max_steps": number_or_none(config.get("max_steps")),
        "curves": curves.training_curves(metrics),
        "evaluation": curves.evaluation_curves(evaluations),
        "time": curves.time_parts(metrics),
        "groups": {"training": training, "held out": held_out},
        "thumbnails": thumbnails,
        "last": {"curves": curves.last_values(metrics), "evaluation": curves.last_values(evaluations)},
        "unscored": _unscored(metrics, evaluations),
        "thinned": thinned,
        "damaged": [
            f"{log.path.relative_to(folder).as_posix()}: left out {len(log.damaged):,} line(s) that are not one JSON "
            f"record of a step, in UTF-8. The first is line {min(log.damaged)}."
            for log in (metrics_log, eval_log, rollouts_log, *held_out_logs.values())
            if log.damaged
        ],
    }


def _unscored(metrics: list[Record], evaluations: list[Record]) -> list[str]:
    notes, recent = [], metrics[-_RECENT_STEPS:]
    for key in dict.fromkeys(key for record in recent for key in record):
        if match := re.fullmatch("rewards/(.+)/missing", key):
            shares = [record[key] for record in recent if is_number(record.get(key))]
            if shares and (share := statistics.fmean(shares)) > _OFTEN:
                steps = f"the last {len(recent)} steps" if len(recent) > 1 else "the last step"
                notes.append(f'In {steps}, the reward "{match[1]}" gave no score to {share:.0%} of the completions.')
    last = evaluations[-1] if evaluations else {}
    if last.get("unscored"):
        count = f"{last['unscored']} of {last.get('episodes')} episodes"
        notes.append(f"In the last evaluation, {count} were not scored, and count as failed.")
    elif number_or_none(last.get("frac_reward_missing")) and "reward_low" in last:  # As version 0.1.0 logged it.
        share = last["frac_reward_missing"]
        notes.append(f"In the last evaluation, {share:.0%} of the episodes were not scored, and its reward omits them.")
    return notes


def _config(path: Path) -> Record:
    try:
        value = (yaml.safe_load(path.read_bytes()) if path.exists() else None) or {}
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read. Mend it, or move it away.\n{error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must map names to values. Mend it, or move it away.")
    return value
