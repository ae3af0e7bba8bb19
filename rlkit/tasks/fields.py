"""Which columns of a dataset make a task's prompt, and the names under which rewards get the others."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rlkit.errors import InputError
from rlkit.tasks import layouts
from rlkit.tasks.columns import (
    COMPLETION_COLUMNS,
    CONVERSATION_COLUMNS,
    INPUT_COLUMNS,
    PROMPT_COLUMNS,
    SYSTEM_COLUMNS,
    first_match,
    folded,
    listed,
    match,
    nested,
)
from rlkit.tasks.literals import parsed
from rlkit.tasks.messages import prompt_fault
from rlkit.tasks.row_pictures import PICTURE_COLUMNS, Read, names_pictures, read_cell, read_inside
from rlkit.tasks.rows import Row, Rows, StreamedRows

_VERL_ANSWER = "reward_model.ground_truth"


class Fields:
    """Turns a row of data into the fields of a ``Task``.

    Args:
        rows: The data, for its columns.
        columns: New names, by column or dotted path.
        prompt_column: The user's choice, if any.
        wanted: The columns that rewards name.
        needs_prompt: Whether every row must have a prompt.
        has_env: An env may read any column in its own way, so one that only has a usual name is never refused.

    Attributes:
        names: Each column's name for rewards: as the user maps it, else as a reward spells it, else its own.
        prompt_column: One of those names, or ``None``.
        picture_columns: Those that hold the pictures of the prompt.
    """

    def __init__(
        self,
        rows: Rows | StreamedRows,
        columns: Mapping[str, str],
        prompt_column: str | None,
        wanted: Collection[str],
        needs_prompt: bool,
        has_env: bool,
    ) -> None:
        self._rows, self._wanted, self._needs_prompt, self._has_env = rows, wanted, needs_prompt, has_env
        self._derived: dict[str, Callable[[Row], Any]] = {}
        self.names = {column: column for column in rows.columns}
        self._rename(columns)
        self._guessed = False
        self._prompt: str | None = None
        self._prompt = self._find_prompt(prompt_column)
        self.prompt_column = None if self._prompt is None else self.names[self._prompt]
        self._is_alpaca = folded(self._prompt) == "instruction"
        self._input, self._history = self._source(*INPUT_COLUMNS), self._source("history")
        self._system, self._tools = self._source(*SYSTEM_COLUMNS), self._source("tools")
        self.picture_columns = [column for name in PICTURE_COLUMNS if (column := self._source(name))]
        if isinstance(rows, Rows):
            self.picture_columns = [
                column
                for column in self.picture_columns
                if any(names_pictures(self._value(row, column), rows.folder(i)) for i, row in enumerate(rows))
            ]
        first = parsed(self._value(rows[0], self._prompt))
        self._ends_in_reply = layouts.is_conversation(first) and (self._guessed or layouts.is_sharegpt(first[0]))
        self._find_answer()
        # Where a prompt is optional, whoever reads the row may have another use for a column that was only guessed.
        self.keeps_prompt = self.prompt_column in wanted or (self._guessed and not needs_prompt)

    def row(self, values: Row, read: Read, pictures: Row) -> Row:
        """The columns for rewards and envs. A copy, since envs may edit it and the row comes round again."""
        values = values | {path: derive(values) for path, derive in self._derived.items()}
        values = dict.fromkeys(self.names) | values | pictures
        if not self.keeps_prompt:
            values.pop(self._prompt, None)  # type: ignore[arg-type]
        return {self.names.get(column, column): copy.deepcopy(read_inside(x, read)) for column, x in values.items()}

    def pictures(self, values: Row, read: Read) -> Row:
        """The cells of the picture columns, read. A stream's column is judged cell by cell."""
        cells = {column: self._value(values, column) for column in self.picture_columns}
        known = isinstance(self._rows, Rows)
        return {column: read_cell(cell, read) for column, cell in cells.items() if known or names_pictures(cell, "")}

    def prompt(self, values: Row) -> tuple[Any, str | None, list[dict[str, Any]] | None]:
        """What the model reads, checked: the prompt, the row's system prompt, and its tools."""
        prompt = system = tools = None
        if self._prompt is not None:
            prompt = self._attempt(self._guessed and self._has_env, self._read_prompt, values)
        if self._system is not None:
            lenient = self._has_env or self.names[self._system] in self._wanted
            system = self._attempt(lenient, layouts.system_text, self._value(values, self._system), prompt)
        if self._tools is not None:
            lenient = self._has_env or self.names[self._tools] in self._wanted
            tools = self._attempt(lenient, layouts.tool_schemas, self._value(values, self._tools))
        return prompt, system, tools

    @staticmethod
    def _attempt(lenient: bool, read: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return read(*arguments)
        except InputError:
            if lenient:
                return None
            raise

    def _read_prompt(self, values: Row) -> Any:
        prompt = self._value(values, self._prompt)
        if isinstance(prompt, str) and prompt.startswith("[") and layouts.is_conversation(messages := parsed(prompt)):
            prompt = messages
        if self._is_alpaca:
            prompt = layouts.alpaca_prompt(prompt, self._value(values, self._input), self._value(values, self._history))
        prompt = layouts.split_last_reply(prompt)[0] if self._ends_in_reply else layouts.standard(prompt)
        if (fault := prompt_fault(prompt)) and (self._needs_prompt or prompt not in (None, "")):
            raise InputError(f'"{self.prompt_column}" {fault}.')
        return prompt

    def _value(self, values: Row, column: str | None) -> Any:
        return self._derived[column](values) if column in self._derived else values.get(column)  # type: ignore[arg-type]

    def _source(self, *names: str) -> str | None:
        """The column that has one of these names after renaming, other than the prompt's."""
        sources = {name: column for column, name in self.names.items() if column != self._prompt}
        return sources.get(first_match(names, list(sources)))  # type: ignore[arg-type]

    def _column(self, name: str) -> str | None:
        """The column of that name. A dotted path that leads to a value in some row becomes a column."""
        if (column := match(name, list(self.names))) is not None:
            return column
        if (derive := self._path(name)) is None:
            return None
        self._derived[name], self.names[name] = derive, name
        return name

    def _path(self, name: str) -> Callable[[Row], Any] | None:
        head, *path = str(name).split(".")
        if not path or (column := match(head, self._rows.columns)) is None:
            return None
        derive = functools.partial(nested, column, path)
        rows = self._rows if isinstance(self._rows, Rows) else [self._rows[0]]
        return derive if any(derive(row) is not None for row in rows) else None

    def _found(self) -> str:
        """The columns, and the keys one level down, for an error message."""
        inside = [(column, parsed(value)) for column, value in self._rows[0].items()]
        paths = [f"{column}.{key}" for column, value in inside if isinstance(value, dict) for key in value]
        return listed([*(self.names[column] for column in self._rows.columns), *paths])

    def _rename(self, columns: Mapping[str, str]) -> None:
        sources = [self._column(old) for old in columns]
        if None in sources:
            raise InputError(f'no "{list(columns)[sources.index(None)]}" column to rename (found: {self._found()}).')
        self.names |= dict(zip(sources, columns.values(), strict=True))  # type: ignore[arg-type]
        for argument in sorted(self._wanted):
            if (name := match(argument, list(self.names.values()))) is not None and name not in self._wanted:
                self.names = {old: argument if new == name else new for old, new in self.names.items()}
        if twice := [name for name in columns.values() if list(self.names.values()).count(name) > 1]:
            raise InputError(f'two columns would be named "{twice[0]}". Rename the other one too.')

    def _find_prompt(self, given: str | None) -> str | None:
        if given:
            column = self._source(given) or (self._column(given) if "." in given else None)
        elif (column := self._source(*PROMPT_COLUMNS)) is None:
            # Stored conversations, whose prompt is optional, are read whole by their own reader.
            conversations = CONVERSATION_COLUMNS if self._needs_prompt or self._has_env else ()
            column, self._guessed = self._source(*conversations, "instruction"), True
        if column is None and (given or self._needs_prompt):
            raise InputError(
                f'no "{given or "prompt"}" column (found: {self._found()}). Pass --prompt_column with one of them.'
            )
        return column

    def _find_answer(self) -> None:
        """Where a reward wants an answer and no column has that name, the layout says where it is."""
        missing = [
            name for name in ("answer", "ground_truth") if name in self._wanted and name not in self.names.values()
        ]
        if not missing:
            return
        derive = self._path(_VERL_ANSWER)
        if column := self._source(_VERL_ANSWER, *(COMPLETION_COLUMNS if self._is_alpaca else ())):
            derive = functools.partial(self._value, column=column)
        elif derive is None and self._ends_in_reply and self._last_reply(self._rows[0]) is not None:
            derive = self._last_reply
        for name in missing:
            if derive is not None and name not in self.names:
                self._derived[name], self.names[name] = derive, name

    def _last_reply(self, values: Row) -> Any:
        return layouts.split_last_reply(self._value(values, self._prompt))[1]
