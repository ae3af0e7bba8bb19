"""Turns results.json into the tables and the charts of docs/performance.md."""

from __future__ import annotations

import json
import re
import statistics
from pathlib import Path
from typing import Any

from workloads import WORKLOADS

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parent.parent / "docs"
_CHARTED = ("short", "multi-turn", "few-shot", "gpu-0.5b", "gpu-7b")


def step_time(side: dict[str, Any], key: str = "steps") -> float:
    return statistics.median(side[key])


def describe(side: dict[str, Any]) -> str:
    return f"{_spread(side)} s" + f", {_memory(side)} GB" * bool(side["memory"])


def merge(path: Path, machine: str, workload: str, result: dict[str, Any]) -> None:
    results = json.loads(path.read_text()) if path.exists() else {}
    results.setdefault(machine, {})[workload] = json.loads(json.dumps(result), parse_float=lambda x: round(float(x), 3))
    path.write_text(json.dumps(results, indent=1) + "\n")


def write_docs() -> None:
    results = json.loads(RESULTS.read_text())
    page = DOCS / "performance.md"
    tables = "\n".join(table(machine, rows) for machine, rows in results.items())
    page.write_text(
        re.sub(r"(?s)(<!-- tables -->\n).*(<!-- end -->)", lambda m: m[1] + tables + m[2], page.read_text())
    )
    chart(results)
    if run := next((rows["to-target"] for rows in results.values() if "to-target" in rows), None):
        learning_curves(run)


def table(machine: str, rows: dict[str, Any]) -> str:
    lines = [
        f"### {machine}\n",
        f"{'; '.join(sorted({row['versions'] for row in rows.values()}))}.\n",
        "| work | rlkit, s | peer, s | ratio | rlkit, GB | peer, GB | peer's settings | of the limit: step, update |",
        "| --- | --- | --- | --- | --- | --- | --- | --- |",
    ]
    for name in filter(rows.__contains__, WORKLOADS):
        ours, peer = rows[name]["rlkit"], rows[name].get("peer")
        cells = [WORKLOADS[name].description, _spread(ours), "", "", _memory(ours), "", "", ""]
        if peer:
            cells[2:4] = _spread(peer), f"**{step_time(peer) / step_time(ours):.1f}x**"
            cells[5:7] = _memory(peer), peer.get("versions") or f"{peer['dtype']}, {peer['micro_batch']} at a time"
            if "curves" in ours:
                taken = (", ".join(str(len(rewards)) for _, rewards in side["curves"]) for side in (ours, peer))
                cells[0] += " ({} steps; the peer {})".format(*taken)
        if "limit" in ours:
            cells[7] = f"{ours['limit'] / step_time(ours):.0%}, {ours['update_limit'] / step_time(ours, 'updates'):.0%}"
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _spread(side: dict[str, Any]) -> str:
    times, digits = side["steps"], 2 if step_time(side) < 2 else 1
    return f"{step_time(side):.{digits}f}" + f" ({min(times):.{digits}f}–{max(times):.{digits}f})" * (len(times) > 1)


def _memory(side: dict[str, Any]) -> str:
    return f"{side['memory']:.1f}" if side["memory"] else ""


def chart(results: dict[str, Any]) -> None:
    from matplotlib import pyplot as plt

    bars = [(machine, name) for machine, rows in results.items() for name in _CHARTED if name in rows]
    figure, axes = plt.subplots(figsize=(8, 1.5 + 0.3 * len(bars)), layout="constrained")
    for machine, rows in results.items():
        names = [name for name in _CHARTED if name in rows]
        ratios = [step_time(rows[name]["peer"]) / step_time(rows[name]["rlkit"]) for name in names]
        axes.bar_label(axes.barh([bars.index((machine, name)) for name in names], ratios, label=machine), fmt=" %.1fx")
    axes.set_yticks(range(len(bars)), [WORKLOADS[name].description for _, name in bars])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("GRPO steps a second, as a multiple of the peer's")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)
    plt.close(figure)


def learning_curves(run: dict[str, Any]) -> None:
    from matplotlib import pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for side, label, colour in (("rlkit", "rlkit", "C0"), ("peer", "TRL", "C1")):
        for seed, (seconds, rewards) in enumerate(run[side]["curves"]):
            axes.plot(
                seconds, rewards, ".-", color=colour, linewidth=1, label=None if seed else f"{label}, three seeds"
            )
    axes.set(xlabel="seconds of training on two-digit sums", ylabel="share of samples that are right", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(DOCS / "images" / "learning.png", dpi=110)
    plt.close(figure)


if __name__ == "__main__":
    write_docs()
