"""Puts the runs, the scripts and the styles into one HTML file."""

from __future__ import annotations

import base64
import hashlib
import json
import logging
import os
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from rlkit.errors import InputError, import_extra
from rlkit.report.folder import read_run
from rlkit.report.logs import Record

logger = logging.getLogger(__name__)

_EPISODE_BYTES = 8_000_000
_SCRIPTS = ("elements.js", "view.js", "plots.js", "charts.js", "episodes.js", "rollouts.js", "page.js")

Folder = str | os.PathLike[str]


def write_report(folders: Folder | Sequence[Folder], output: Folder | None = None) -> Path:
    """Write the page of a run, live or finished, or of several compared. Returns its path.

    Args:
        folders: The ``output_dir`` of each run.
        output: An ``.html`` file. By default, ``report.html`` in the first folder.
    """
    given = [folders] if isinstance(folders, str | os.PathLike) else folders
    paths = list(dict.fromkeys(Path(os.path.abspath(os.path.expanduser(folder))) for folder in given))
    if not paths:
        raise InputError("A report needs the folder of at least one run.")
    output = Path(output or paths[0] / "report.html")
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output must be a file that ends in .html, not {output}.")
    plotly = import_extra("plotly.offline", "report").get_plotlyjs()
    try:
        runs = [read_run(path, _EPISODE_BYTES // len(paths)) | {"name": _name(path, paths)} for path in paths]
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(_page(runs, plotly).encode())
    except OSError as error:
        raise InputError(f"{error.filename or output}: {error.strerror}. Check the folders and --output.") from error
    for run in runs:
        for damage in run["damaged"]:
            logger.warning("%s/%s", run["name"], damage)
    return output


def _name(path: Path, paths: Sequence[Path]) -> str:
    """The shortest end of the path that tells it from the others."""
    others = [other.parts for other in paths if other != path]
    size = 1
    while any(parts[-size:] == path.parts[-size:] for parts in others):
        size += 1
    return "/".join(path.parts[-size:])


def _page(runs: list[Record], plotly: str) -> str:
    data = json.dumps({"runs": runs, "made": time.strftime("%Y-%m-%d %H:%M")}, separators=(",", ":"), allow_nan=False)
    scripts = [plotly, "\n".join(map(_asset, _SCRIPTS))]
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        # With no "<" in it, no text can end the script element or open a comment.
        data=data.replace("<", "\\u003c"),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
        hashes=" ".join(f"'sha256-{digest}'" for digest in hashes),
    )


def _asset(name: str) -> str:
    return (resources.files("rlkit.report") / "assets" / name).read_text("utf-8")
