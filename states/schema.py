"""From type hints to JSON schemas, and from a model's JSON back to typed values."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType
from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticUndefined, from_json
from typing_extensions import TypedDict

from haltwise.budgets.errors import UsageError
from haltwise.providers.llm import Schema
from haltwise.states.callback import Callback, is_context, name_of

_MAX_PROBLEMS = 5


class Invalid(ValueError):
    """JSON from a model does not fit. The message is for the model."""


@dataclass(frozen=True, slots=True)
class Shape:
    """A schema to send, and the parser of what comes back. `parse` raises `Invalid`."""

    schema: Schema
    parse: Callable[[str], Any]


class _Untitled(GenerateJsonSchema):
    """Leaves out the titles that pydantic makes up, which would be tokens that nobody wrote."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: Any, mode: Any = "validation") -> dict[str, Any]:
        made = super().generate(schema, mode)
        for part in (made, *made.get("$defs", {}).values()):
            part.pop("title", None)
            if "properties" in part:  # Others would be dropped, and strict modes need it said.
                part.setdefault("additionalProperties", False)
        return made


def hints_of(fn: Callable[..., Any]) -> dict[str, Any]:
    """The resolved type hints of any callable. Those that do not resolve stay strings."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    source = inspect.unwrap(fn if inspect.isroutine(fn) else type(fn).__call__)
    hints = {}
    for name, hint in getattr(source, "__annotations__", {}).items():
        holder = type("Hint", (), {"__annotations__": {name: hint}})
        try:
            names = getattr(source, "__globals__", {})
            hints[name] = typing.get_type_hints(holder, names, names, include_extras=True)[name]
        except NameError:
            hints[name] = hint
    return hints


def return_type(fn: Callable[..., Any]) -> Any:
    hint = fn if isinstance(fn, type) else hints_of(fn).get("return", Any)
    return Any if isinstance(hint, str) else hint


def parameters_shape(fn: Callable[..., Any], name: str, description: str | None) -> Shape:
    """The shape of a tool's arguments. With no `description`, its docstring describes it."""
    notes: dict[str, str | None] = {}
    if description is None:
        description, notes = _read_docstring(fn)
    hints = hints_of(fn)
    bound = fn.keywords if isinstance(fn, functools.partial) else {}
    fields = {}
    for at, parameter in enumerate(inspect.signature(fn).parameters.values()):
        if not (at == 0 and is_context(parameter)) and parameter.name not in bound:
            where = f"The parameter {parameter.name!r} of the tool {name!r}"
            fields[parameter.name] = _field(where, parameter, hints, notes.get(parameter.name))
    hint = f"Give {name_of(fn)} parameters of JSON types, dataclasses or pydantic models."
    adapter, schema = _adapt(_record(name, fields), f"The tool {name!r}", hint)
    return Shape(Schema(name, schema, description or None), _parser(adapter))


def defaults_of(parameters: Mapping[str, inspect.Parameter], schema: Schema) -> dict[str, Any]:
    """What a tool gets for each argument that may be left out, unless a factory makes it."""
    defaults = {}
    for name in schema.schema.get("properties", {}).keys() & parameters.keys():
        default = parameters[name].default
        default = default.default if isinstance(default, FieldInfo) else default
        if default is not inspect.Parameter.empty and default is not PydanticUndefined:
            defaults[name] = default
    return {name: defaults[name] for name in parameters if name in defaults}


def output_shape(output_type: Any, name: str) -> Shape:
    """Providers want an object, so any other type travels as `{"value": ...}`."""
    what, hint = f"The output type {output_type!r}", "Use a pydantic model or a dataclass."
    adapter, schema = _adapt(output_type, what, hint)
    if schema.get("type") == "object":
        return Shape(Schema(name, schema), _parser(adapter))
    adapter, schema = _adapt(_record(name, {"value": output_type}), what, hint)
    parse = _parser(adapter)
    return Shape(Schema(name, schema), lambda text: parse(text)["value"])


def _field(where: str, parameter: inspect.Parameter, hints: Any, note: str | None) -> Any:
    hint, default = hints.get(parameter.name), parameter.default
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise UsageError(f"{where} has no name that a model could use. Make it a named parameter.")
    if is_context(parameter):
        raise UsageError(f"{where} is a RunContext, which must come first.")
    if hint is None:
        raise UsageError(f"{where} has no type hint. Add one, such as `{parameter.name}: str`.")
    if isinstance(hint, str):
        raise UsageError(f"{where} has the type {hint}, which its module does not define.")
    if note:
        hint = Annotated[hint, Field(description=note)]
    if isinstance(default, FieldInfo):
        return Annotated[hint, default]
    if default is parameter.empty:
        return hint
    if type(default) in (str, int, float, bool):
        hint = Annotated[hint, Field(json_schema_extra={"default": default})]
    return NotRequired[hint]


def _record(name: str, fields: dict[str, Any]) -> Any:
    record = typing.cast(Any, TypedDict)(name, fields)
    record.__pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)
    return record


def _adapt(kind: Any, what: str, hint: str) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    try:
        adapter = TypeAdapter(kind)
        return adapter, adapter.json_schema(schema_generator=_Untitled)
    except (PydanticUserError, NameError) as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        raise UsageError(f"{what} has no JSON schema ({cause}). {hint}") from None


def _parser(adapter: TypeAdapter[Any]) -> Callable[[str], Any]:
    validate = adapter.validator.validate_json

    def parse(text: str) -> Any:
        try:
            if "NaN" in text or "Infinity" in text:
                from_json(text, allow_inf_nan=False)
            return validate(text)
        except ValidationError as error:
            problems = error.errors(include_url=False)[:_MAX_PROBLEMS]
            lines = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}".lstrip(": ") for p in problems)
            raise Invalid("; ".join(lines)) from None
        except ValueError as error:
            raise Invalid(f"Invalid JSON: {error}") from None

    return parse


def _read_docstring(fn: Callable[..., Any]) -> tuple[str, dict[str, str | None]]:
    """The description, and the note on each parameter."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    text = inspect.cleandoc(fn.__doc__ or "")
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {each.arg_name: each.description for each in parsed.params}
    if not notes:
        return text, {}
    parsed.meta = [each for each in parsed.meta if each not in parsed.params]
    return docstring_parser.compose(parsed).strip(), notes


def value_type(callback: Callback) -> Any:
    """The type that a function declares for the one value that it takes."""
    if not callback.arity or isinstance(callback.fn, type | BuiltinFunctionType):
        return Any
    name = list(inspect.signature(callback.fn).parameters)[callback.takes_ctx]
    hint = hints_of(callback.fn).get(name, Any)
    return Any if isinstance(hint, str) else hint
