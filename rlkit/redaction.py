"""Keeps passwords and keys out of what is meant to be shared: reports, trackers and model cards."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote_plus, unquote

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie"
    r"|(^|_)(pass|pwd?|auth|bearer|sig|signature|jwt|pat|webhook(_url)?)$"
    r"|(api|access|auth|private)_?(key|token)s?(_(?!env$|file$|path$)|$)|(^|_)key(_\d+)?$|token(_\d+)?$"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)((answer|prompt|question|column|text|input|output|sort)_key|(eos|bos|pad|unk|stop|start|end|max|min|per)_token)$"
)
_SECRETS_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s/:]*:(?!\d+/)(?P<secret>\S+)@",  # user:password@host, where the user may be an e-mail address
        r"^[\w.-]+:(?!//)(?P<secret>\S+)@(?!sha256:)[\w(]",  # The same without a scheme, as MySQL's drivers take it.
        r"(?<!\S)(-u|--user)[ =]['\"]?[^\s:]+:(?P<secret>[^\s'\"]+)",  # curl's
        r"://(?P<secret>[^\s/:@]+)@",  # token@host
        r"(hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<secret>[\w/-]+)",
        r"\bBearer (?P<secret>[\w.~+/=-]{8,})",
        r"\b(?P<secret>(sk-|AIza|hf_|gh[pousr]_|github_pat_|xox[abp]-)(?=[\w-]*[A-Z\d])[\w-]{20,})",
        # In a URL's query, a connection string, a command line, a header, JSON or YAML.
        r"(?<![\w-])(?P<name>[\w-]+)=(?P<secret>\"[^\"]*\"|'[^']*'|[^\s&;]+)",
        r"(?<![\w-])--(?P<name>[\w-]+) +(?P<secret>[^\s-]\S*)",
        r"(?P<quote>['\"])(?P<name>[\w-]+)(?P=quote): *(?P=quote)(?P<secret>.+?)(?P=quote)",
        r"(?<![\w-])(?P<name>[\w-]+): +((Basic|Bearer|Token) )?(?P<secret>(?=[a-zA-Z]*[\d_+/=-])[\w.~+/=-]{8,})",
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
    """A function that hides secrets in other nested data, such as an env's error message.

    They are those of ``config`` and of this process's environment variables, also as a URL would spell them.
    """
    found: set[str] = set()
    _redacted([config, {name: x for name, x in os.environ.items() if name != "PWD" and not x.isalpha()}], found)
    found |= {spell(secret, errors="replace") for secret in found for spell in (quote_plus, unquote)}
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
        # As in Kubernetes, a variable may be {name: API_KEY, value: ...}.
        named = {key: _is_secret(value.get("name") if key == "value" else key) for key in value}
        return {  # The names in ``columns`` are those of the data, and its values are names too.
            key: item if key == "columns" and not secret else _redacted(item, found, secret or named[key])
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        name = r"[\w-]+" if len(value) == 2 else r"--[\w-]+"  # A header's pair, or a command's words.
        flags = [isinstance(item, str) and bool(re.fullmatch(name, item)) and _is_secret(item) for item in value]
        return [_redacted(item, found, secret or flag) for item, flag in zip(value, [False, *flags], strict=False)]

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
