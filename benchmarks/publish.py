"""Turns results.json into the tables and the chart of docs/performance.md."""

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
    """The median, without the warm-up."""
    return statistics.median(side[key][1:] or side[key])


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


def table(machine: str, rows: dict[str, Any]) -> str:
    lines = [
        f"### {machine}\n",
        f"{'; '.join(sorted({row['versions'] for row in rows.values()}))}.\n",
        "| work | rlkit, s | peer, s | ratio | rlkit, GB | peer, GB | peer's settings | of the limit: step, update |",
        "| --- | --- | --- | --- | --- | --- | --- | --- |",
    ]
    for name in filter(rows.__contains__, WORKLOADS):
        ours, peer = rows[name]["rlkit"], rows[name].get("peer")
        cells = [WORKLOADS[name].description, _spread(ours), "", "", f"{ours['memory']:.1f}", "", "", ""]
        if peer:
            cells[2:4] = _spread(peer), f"**{step_time(peer) / step_time(ours):.1f}x**"
            cells[5:7] = f"{peer['memory']:.1f}", f"{peer['dtype']}, {peer['micro_batch']} at a time"
            if WORKLOADS[name].ragged:
                cells[0] += f" ({ours['sampled']:.0f} and {peer['sampled']:.0f} tokens in the last step)"
        if "limit" in ours and not WORKLOADS[name].ragged:
            cells[7] = f"{ours['limit'] / step_time(ours):.0%}, {ours['update_limit'] / step_time(ours, 'updates'):.0%}"
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _spread(side: dict[str, Any]) -> str:
    timed = side["steps"][1:]
    return f"{step_time(side):.1f}" + (f" ({min(timed):.1f}–{max(timed):.1f})" if len(timed) > 1 else "")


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


if __name__ == "__main__":
    write_docs()
