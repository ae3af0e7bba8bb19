"""The ``rlkit`` command. Nothing here imports torch."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from types import ModuleType

from rlkit.cli.config.base import BaseConfig
from rlkit.cli.parsing import parse_config
from rlkit.cli.plugins import import_file
from rlkit.cli.recipes import find_commands, summary
from rlkit.errors import InputError, RunError
from rlkit.process import tune_process


def main(argv: Sequence[str] | None = None) -> None:
    commands = find_commands()
    parser = argparse.ArgumentParser(
        prog="rlkit",
        usage="rlkit COMMAND [flags]",
        description="Reinforcement learning on language models.\n\ncommands:\n"
        + "\n".join(f"  {name:18}{summary(path)}" for name, path in commands.items()),
        epilog="rlkit COMMAND --help lists the flags of a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=commands, help=argparse.SUPPRESS)
    argv = sys.argv[1:] if argv is None else argv
    name = parser.parse_args(argv[:1] or ["--help"]).command
    run_script(import_file(commands[name]), argv[1:])


def run_script(script: ModuleType, argv: Sequence[str] | None = None) -> None:
    """Call a script's ``main`` with its ``Config``, filled from the command line. Users' mistakes get no traceback."""
    logging.basicConfig(format="%(message)s")
    tune_process()
    try:
        config = parse_config(script, sys.argv[1:] if argv is None else argv)
        if isinstance(config, BaseConfig):
            config.check_place()
        script.main(config)
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, RunError) as error:
        print(f"rlkit: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
