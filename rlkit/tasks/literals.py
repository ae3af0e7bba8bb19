"""Lists and objects that were saved as text: by ``json``, or by the ``repr`` that pandas writes to a CSV file."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import warnings
from typing import Any

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S""", re.DOTALL)


def parsed(value: Any) -> Any:
    """The list or dict that a text spells, or that an array holds. Anything else comes back as it is."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    text = value.strip()
    if text[:1] + text[-1:] in ("[]", "{}"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):  # Of escapes such as \s, which stay as they are.
                tree = ast.parse(_with_commas(text), mode="eval")
            if isinstance(tree.body, ast.List | ast.Dict):
                return ast.literal_eval(_WithoutNumpy().visit(tree))
    return value


def _with_commas(text: str) -> str:
    """NumPy prints ``['a' 'b']``, which Python would read as ``['ab']``."""
    tokens = _TOKEN.findall(text)
    return "".join(
        f",{token}" if before not in "[{(,:=" and token not in "]})(,:=" else token
        for before, token in zip(["[", *tokens], tokens, strict=False)
    )


class _WithoutNumpy(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_numpy = re.fullmatch(r"array|np\.\w+", ast.unparse(node.func)) and len(node.args) == 1
        return self.visit(node.args[0]) if is_numpy else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(None) if node.id == "nan" else node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value is ...:
            raise ValueError("NumPy has left out some of the items.")
        return node
