"""Keeps passwords and keys out of what is meant to be shared: reports, trackers and model cards."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie"
    r"|(^|_)(pass|pwd|auth|bearer|sig|signature|jwt|pat|webhook(_url)?)$|(api|access|auth)(key|token)s?$"
    r"|(^|_)api_(keys|tokens)$|(^|_)(key|token)(_\d+)?$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)((answer|prompt|question|column|text|input|output|sort)_key|(eos|bos|pad|unk|stop|start|end|max|min|per)_token)$"
)
_SECRETS_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s/:@]*:(?!\d+/)(?P<secret>\S+)@",  # user:password@host
        r"://(?P<secret>[^\s/:@]+)@",  # token@host
        r"\bBearer (?P<secret>[\w.~+/=-]{8,})",
        r"\b(?P<secret>(sk-|hf_|gh[pousr]_|github_pat_|xox[abp]-)(?=[\w-]*[A-Z\d])[\w-]{20,})",
        # In a URL's query, a connection string, a command line or JSON.
        r"(?<![\w-])(?P<name>[\w-]+)=(?P<secret>\"[^\"]*\"|'[^']*'|[^\s&;]+)",
        r"(?<![\w-])--(?P<name>[\w-]+) +(?P<secret>[^\s-]\S*)",
        r"\"(?P<name>[\w-]+)\": *\"(?P<secret>[^\"]+)",
    )
]
_SHORTEST_SOUGHT = 6
"""A shorter secret would match ordinary text."""


def without_secrets(config: Any) -> Any:
    """A copy of nested dicts and lists, with ``***`` for each secret.

    A secret is a value under a name such as ``api_key``, ``password`` or ``hf_token``, a URL's password, or such a
    name's value inside a text.
    """
    return _redacted(config, set())


def secret_remover(config: Any) -> Callable[[Any], Any]:
    """A function that hides the secrets of ``config`` in other nested data, such as an env's error message."""
    found: set[str] = set()
    _redacted(config, found)
    sought = sorted((secret for secret in found if len(secret) >= _SHORTEST_SOUGHT), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, sought)))

    def remove(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: remove(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [remove(item) for item in value]
        return pattern.sub(HIDDEN, value) if isinstance(value, str) else value

    return remove if sought else lambda value: value


def _redacted(value: Any, found: set[str], secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {  # The names in ``columns`` are those of the data, and its values are names too.
            key: item if key == "columns" and not secret else _redacted(item, found, secret or _is_secret(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        flags = [isinstance(item, str) and bool(re.fullmatch(r"--[\w-]+", item)) and _is_secret(item) for item in value]
        return [_redacted(item, found, secret or named) for item, named in zip(value, [False, *flags], strict=False)]

    def hide(match: re.Match[str]) -> str:
        start, end = (i - match.start() for i in match.span("secret"))
        if "name" in match.groupdict() and not _is_secret(match["name"]):
            return match[0][:start] + _redacted(match["secret"], found) + match[0][end:]
        found.add(match["secret"].strip("\"'"))
        return match[0][:start] + HIDDEN + match[0][end:]

    shown = value
    if isinstance(value, str):
        for pattern in _SECRETS_IN_TEXT:
            shown = pattern.sub(hide, shown)
    if secret and value not in (None, "") and not isinstance(value, bool):
        found.add(str(value))
        return HIDDEN
    return shown


def _is_secret(name: object) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", str(name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)
