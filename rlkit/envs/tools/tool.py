"""A Python function as a tool: its schema, and the check of a model's arguments."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlkit.errors import InputError


class ToolError(Exception):
    """Raise this in a tool to tell the model what went wrong, in your own words."""


@dataclass(frozen=True)
class Tool:
    """A function and the JSON schema that the model sees. Make one yourself to write the schema by hand.

    Attributes:
        name: What the model calls it.
        description: What it is for.
        parameters: The JSON schema of its arguments.
        function: Plain or async; called with the arguments by keyword.
        convert: Checks the model's arguments and gives those of ``function``.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    function: Callable[..., Any]
    convert: Callable[[Mapping[str, Any]], dict[str, Any]] = dict

    @property
    def schema(self) -> dict[str, Any]:
        """The tool as ``apply_chat_template`` takes it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> Tool:
        """Take the schema from the signature, and descriptions from a Google-style docstring if there is one."""
        import pydantic
        from transformers.utils.chat_template_utils import parse_google_format_docstring

        if not callable(function):
            raise InputError(f"A tool must be a function, not {function!r}.")
        inner, bound = (function.func, function.keywords) if isinstance(function, functools.partial) else (function, {})
        name = getattr(inner, "__name__", type(inner).__name__)
        if not name.isidentifier():
            raise InputError(f"A tool needs a name for the model to call, and {name} is none. Define it with def.")
        description, notes, _ = parse_google_format_docstring(inspect.getdoc(inner) or "")
        try:
            hints = typing.get_type_hints(inner if inspect.isroutine(inner) else type(inner).__call__, None, None, True)
            fields: dict[str, Any] = {}
            for key, parameter in inspect.signature(function).parameters.items():
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    raise TypeError(f"{key} cannot be passed by keyword")
                if key not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    default = ... if parameter.default is parameter.empty else parameter.default
                    note = {"description": notes[key]} if key in notes else {}
                    # An alias, because pydantic keeps names such as "json" and "_id" for itself.
                    fields[f"field_{key}"] = (hints.get(key, Any), pydantic.Field(default, alias=key, **note))
            config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            model = pydantic.create_model(name, __config__=config, **fields)
            schema = model.model_json_schema()
        except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"The tool {name} has no JSON schema: {cause}. Give it named parameters of JSON types."
            ) from error
        for entry in schema["properties"].values():
            entry.pop("title", None)
        parameters = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}

        def convert(arguments: Mapping[str, Any]) -> dict[str, Any]:
            try:
                values = model.model_validate(arguments)
            except pydantic.ValidationError as error:
                faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
                raise ToolError(f"Bad arguments for {name}. {faults}") from None
            return {key: getattr(values, f"field_{key}") for key in arguments}

        return cls(name, description or "", parameters, function, convert)
