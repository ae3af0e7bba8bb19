"""Write one HTML page of a run's curves, evaluations and rollouts, or compare several runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from rlkit.report import write_report


@dataclass(kw_only=True)
class Config:
    folders: list[str] = field(metadata={"positional": True})
    """The --output_dir of each run, live or finished."""
    output: str | None = None
    """The page; report.html in the first folder by default."""


def main(config: Config) -> None:
    print(f"The report is in {write_report(config.folders, config.output)}")
