"""The tool that runs model-written Python."""

from __future__ import annotations

from collections.abc import Callable

from rlkit.background import threadsafe
from rlkit.envs.tools.sandbox import Sandbox
from rlkit.envs.tools.tool import ToolError

# Like a notebook cell, it shows the value of a last expression: models often leave out the print.
_CELL = """\
import ast, sys, traceback
try:
    tree, names = ast.parse(sys.stdin.read(), "<code>"), {"__name__": "__main__"}
    last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
    exec(compile(tree, "<code>", "exec"), names)
    exec(compile(ast.Interactive(last), "<code>", "single"), names)
except Exception as error:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<code>"]
    sys.exit("".join([f"Line {n}: " for n in lines[-1:]] + traceback.format_exception_only(error)).rstrip())
"""


def python_tool(sandbox: Sandbox) -> Callable[[str], str]:
    """The ``python`` tool, with the limits of ``sandbox``."""

    @threadsafe
    def python(code: str) -> str:
        """Run a Python program and return what it prints. Only the standard library; nothing is kept between calls.

        Args:
            code: The program.
        """
        outcome = sandbox.run(_CELL, stdin=code)
        if outcome.failure:
            raise ToolError(f"{outcome.failure}\n{outcome.output}".rstrip())
        return outcome.output.rstrip("\n") or "(no output)"

    python.check_ready = sandbox.check_ready  # type: ignore[attr-defined]
    return python


python = python_tool(Sandbox())
