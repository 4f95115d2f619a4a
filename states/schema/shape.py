"""From types to JSON schemas, and from a model's JSON back to typed values."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from pydantic import ConfigDict, PydanticUserError, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import from_json
from typing_extensions import TypedDict

from haltwise.budgets.errors import UsageError
from haltwise.providers.llm import Schema
from haltwise.states.hints import adapter_of
from haltwise.states.schema.notes import field_notes, joined
from haltwise.states.schema.partial import PartialReader
from haltwise.states.schema.unwrap import can_mistake, unwrapped, without_stray_keys

_MAX_PROBLEMS = 5
_CLOSED = ConfigDict(extra="forbid", allow_inf_nan=False)
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


class Invalid(ValueError):
    """The error for a model's JSON that does not fit. The message is for the model."""

    @classmethod
    def of(cls, problems: Iterable[tuple[Iterable[object], str]]) -> Invalid:
        """From the place and the text of each problem. It tells of the first few."""
        lines = (f"{'.'.join(map(str, place))}: {text}".lstrip(": ") for place, text in problems)
        return cls("; ".join(islice(lines, _MAX_PROBLEMS)))


class Mistaken(Invalid):
    """The error for JSON that is valid only because the keys that make it malformed are ignored."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Shape:
    """A schema to send, and how to read the JSON text that comes back.

    Attributes:
        validate: Gives the value, or raises `Invalid`.
        vet: Raises `Mistaken` for valid text. Most types leave no room for that.
        partial: Reads the start of the text, and raises while that has nothing to show.
    """

    schema: Schema
    validate: Callable[[str], Any]
    vet: Callable[[str], None] | None = None
    partial: Callable[[str], Any] | None = None

    def read(self, text: str) -> tuple[Any, str]:
        """The value, and its JSON: `text` itself if that is valid, and else `text` unwrapped."""
        try:
            return (self._vetted if self.vet else self.validate)(text), text
        except Invalid as problem:
            if (bare := unwrapped(text, self.schema.schema)) is None:
                raise
            refusal = type(problem)
        try:
            return self._vetted(bare), bare
        except Invalid as problem:
            raise refusal(*problem.args) from None

    def _vetted(self, text: str) -> Any:
        value = self.validate(text)
        if self.vet:
            self.vet(text)
        return value

    def parse(self, text: str) -> Any:
        return self.read(text)[0]


class _AsWritten(GenerateJsonSchema):
    """A schema generator that keeps every note of the user's, and makes up no titles."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> dict[str, Any]:
        made, kind = super().model_schema(schema), schema["cls"]
        if generic := kind.__pydantic_generic_metadata__["origin"]:  # `Page[int]` has no docstring.
            made = described(made, inspect.cleandoc(generic.__doc__ or ""))
        return _with_notes(made, kind)

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _with_notes(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        made, kind = super().typed_dict_schema(schema), schema.get("cls", dict)
        return made if _is_record(kind) else _with_notes(made, kind)

    def named_tuple_schema(self, schema: Any) -> dict[str, Any]:
        """It travels as a list, in which only these words say what each entry is."""
        made, kind = super().named_tuple_schema(schema), schema["cls"]
        for at, name in enumerate(kind._fields):
            made["prefixItems"][at] = described(
                made["prefixItems"][at], name, field_notes(kind).get(name)
            )
        text = inspect.cleandoc(kind.__doc__ or "")
        return described(made, None if text.startswith(f"{kind.__name__}(") else text)

    def enum_schema(self, schema: Any) -> dict[str, Any]:
        made, notes = super().enum_schema(schema), field_notes(schema["cls"])
        members = (each for each in schema["members"] if each.name in notes)
        return described(made, *(f"{each.value}: {notes[each.name]}" for each in members))

    def generate(self, schema: Any, mode: Any = "validation") -> dict[str, Any]:
        made = super().generate(schema, mode)
        for part in (made, *made.get("$defs", {}).values()):
            part.pop("title", None)
            if "properties" in part:  # Others would be dropped, and strict modes need it said.
                part.setdefault("additionalProperties", False)
        return made


def _with_notes(schema: dict[str, Any], kind: type) -> dict[str, Any]:
    properties = schema.get("properties", {})
    for name, note in field_notes(kind).items():
        field = getattr(kind, "__pydantic_fields__", {}).get(name)
        key = name if name in properties else getattr(field, "validation_alias", None)
        if isinstance(key, str) and key in properties:
            properties[key] = described(properties[key], note)
    return schema


def described(schema: dict[str, Any], *notes: str | None) -> dict[str, Any]:
    text = joined([schema.get("description"), *notes])
    return {**schema, "description": text} if text else schema


def output_shape(output_type: Any, name: str) -> Shape:
    """Providers want an object, so any other type travels as `{"value": ...}`."""
    what, hint = f"The output type {output_type!r}", "Use a pydantic model or a dataclass."
    if isinstance(output_type, list | tuple):
        hint = "Write a choice of types as A | B."
    shape = shape_of(output_type, name, what, hint)
    if shape.schema.schema.get("type") == "object":
        return shape
    shape = shape_of(record(name, {"value": output_type}), name, what, hint)
    return replace(shape, validate=_unboxed(shape.validate), partial=_unboxed(shape.partial))


def _unboxed(read: Any) -> Callable[[str], Any]:
    return lambda text: read(text)["value"]


def record(name: str, fields: Mapping[str, Any]) -> Any:
    """The type of a JSON object with these fields and no others."""
    made = typing.cast(Any, TypedDict)(name, fields)
    made.__pydantic_config__ = _CLOSED
    return made


def _is_record(kind: Any) -> bool:
    return getattr(kind, "__pydantic_config__", None) is _CLOSED


def shape_of(kind: Any, name: str, what: str, hint: str) -> Shape:
    """`what` and `hint` begin and end the error for a type that has no schema."""
    try:
        adapter = adapter_of(kind)
        schema = adapter.json_schema(schema_generator=_AsWritten)
    except (PydanticUserError, NameError) as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        raise UsageError(f"{what} has no JSON schema ({cause}). {hint}") from None
    validate_json = adapter.validator.validate_json

    def validate(text: str) -> Any:
        if "NaN" in text or "Infinity" in text:
            strict_json(text)
        try:
            return validate_json(text)
        except ValidationError as error:
            raise Invalid.of(_problems(error)) from None
        except ValueError as error:
            raise Invalid(f"Invalid JSON: {error}") from None

    def vet(text: str) -> None:
        """pydantic ignores unknown keys, so a malformed object passes as one with fewer fields."""
        try:
            validate_json(without_stray_keys(text, schema), extra="forbid")
        except ValidationError as error:
            if any(each["type"] in _UNKNOWN_KEY for each in error.errors()):
                raise Mistaken.of(_problems(error)) from None

    doubtful = can_mistake(schema, closed=_is_record(kind))
    return Shape(Schema(name, schema), validate, vet if doubtful else None, PartialReader(adapter))


def strict_json(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise Invalid(f"Invalid JSON: {error}") from None


def _problems(error: ValidationError) -> Iterable[tuple[Iterable[object], str]]:
    return ((each["loc"], each["msg"]) for each in error.errors(include_url=False))
