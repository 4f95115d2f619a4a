"""Values, messages and errors as JSON and back. Loading imports nothing and runs nothing."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import MISSING, asdict, astuple, fields, is_dataclass
from enum import Enum
from functools import lru_cache
from itertools import chain, count, repeat
from typing import Any

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from haltwise.budgets.errors import RunError, UsageError, scrubbed
from haltwise.budgets.usage import TokenUsage
from haltwise.engine.content import content_items
from haltwise.engine.json_form import JsonForm, JsonPath, NoJsonForm, filled, located
from haltwise.engine.resolver import RANKS
from haltwise.providers.items import (
    AssistantMessage,
    Document,
    Image,
    LLMInputContentItem,
    Message,
    Native,
    Part,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
)
from haltwise.states.errors import RunCancelled, ThreadConflict, ToolRetry
from haltwise.states.hints import completed

Json = dict[str, Any]

_LOSSLESS = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")
_SCALARS = (str, int, bool, type(None))
_MAX_INT_BITS = 14_000
_PARTS: dict[str, Callable[..., Part]] = {
    "text": Text,
    "image": Image,
    "document": Document,
}
_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (*RANKS, ThreadConflict, RunCancelled, ToolRetry)
}
_ERROR_FIELDS = (
    *("budget", "account", "renewal", "guardrail", "reason", "tool", "node"),
    *("kind", "retryable", "status", "retry_after", "billed", "setting", "about_reply"),
)


class Unstorable(ValueError):
    """The error for a value that a store cannot keep. Its message says why."""


class StoredError(Exception):
    """A stand-in for an exception of the user's own that came back from the store."""

    def __init__(self, message: str, stored_type: str = "Exception") -> None:
        super().__init__(message)
        self.stored_type = stored_type


# Values.


def adapter(kind: Any) -> TypeAdapter[Any]:
    try:
        return _adapter(kind)
    except TypeError:  # An unhashable annotation.
        return _adapter.__wrapped__(kind)


@lru_cache(maxsize=512)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # A type that has a config of its own refuses ours.
    for config in (_LOSSLESS, None):
        with suppress(PydanticUserError):
            return completed(TypeAdapter(kind, config=config), kind)
    return TypeAdapter(Any)


def dump_value(value: Any, kind: Any, exact: bool) -> Json:
    """`kind` is the declared type. An `exact` value must come back equal, or it is refused.

    The record says "lossy" if the user's code could tell what comes back from `value`.
    """
    if type(value) in _SCALARS:
        if isinstance(value, int) and value.bit_length() > _MAX_INT_BITS:
            raise Unstorable("the number has more digits than Python will convert")
        return {"value": value}
    if isinstance(value, str) and not isinstance(kind, type):
        return {"value": str.__str__(value), "lossy": True}
    if items := content_items(value):
        parts = dump_messages(items)
        return {"items": parts} if isinstance(value, list | tuple) else {"item": parts[0]}
    if kind is not Any and (record := _dump_typed(value, kind, exact)):
        return record
    try:
        form = JsonForm(value)
    except NoJsonForm as problem:
        raise Unstorable(f"{problem}; use text or JSON values") from None
    record = {"value": form.data}
    if form.media or (exact and form.non_finite):
        media = [[list(place), dump_part(each)] for place, each in form.media.items()]
        numbers = [[list(place), repr(each)] for place, each in form.non_finite.items()]
        record = {"item": {"json": form.data, "media": media, "numbers": numbers}}
    if exact and (change := _change(load_value(record, Any), value)):
        raise Unstorable(_would_change(*change))
    if form.is_simplified or (form.non_finite and "value" in record):
        record["lossy"] = True
    return record


def _would_change(part: Any, place: JsonPath) -> str:
    way_out = 'convert it to lists and dicts, as tolist(), to_dict("records") or dict(row) do'
    if isinstance(part, dict | BaseModel) or is_dataclass(part):
        way_out = "annotate the return type, down to each key and field, or use JSON values"
    elif _dump_typed(part, type(part), True):
        way_out = "name its type in the return type, or use JSON values"
    return f"{located(part, place)} would not come back from JSON as it is; {way_out}"


def _dump_typed(value: Any, kind: Any, exact: bool) -> Json | None:
    """None unless it comes back equal, and reads to a model as it did."""
    with suppress(ValueError, TypeError, RecursionError):
        data = adapter(kind).dump_python(value, mode="json", by_alias=True, warnings="error")
        record = {"value": data, "typed": True}
        loaded = load_value(record, kind)
        unsent = exact or isinstance(value, BaseModel)
        if _change(loaded, value, strict=True):
            if _change(loaded, value):
                return None
            record["lossy"] = True
        if unsent or JsonForm(loaded).data == JsonForm(value).data:
            return record
    return None


def _change(
    loaded: Any, value: Any, place: JsonPath = (), strict: bool = False
) -> tuple[Any, JsonPath] | None:
    """The first part of `value` that `loaded` does not equal, and its place.

    Here NaN equals NaN, and no list equals an array. If `strict`, an enum equals only itself.
    """
    parts: Iterable[tuple[Any, Any, Any]]
    if isinstance(loaded, dict):
        if not isinstance(value, dict) or loaded.keys() != value.keys():
            return value, place
        parts = ((key, each, value[key]) for key, each in loaded.items())
    elif isinstance(loaded, list | tuple):
        if not isinstance(value, type(loaded)) or len(loaded) != len(value):
            return value, place
        parts = zip(count(), loaded, value)
    elif type(loaded) is type(value) and is_dataclass(value) and not _equal(loaded, value):
        parts = ((f.name, getattr(loaded, f.name), getattr(value, f.name)) for f in fields(value))
    elif strict and type(loaded) is not type(value) and isinstance(value, Enum):
        return value, place
    else:
        return None if _equal(loaded, value) else (value, place)
    changes = (_change(was, now, (*place, key), strict) for key, was, now in parts)
    return next(filter(None, changes), None)


def _equal(loaded: Any, value: Any) -> bool:
    if isinstance(loaded, float) and math.isnan(loaded):
        return isinstance(value, float) and math.isnan(value)
    with suppress(ValueError, TypeError):  # An array's `==` gives another array.
        return bool(loaded == value)
    return False


def load_value(record: Json, kind: Any) -> Any:
    if "item" in record:
        item = record["item"]
        if "json" not in item:
            return _load_item(item)
        media = [(place, _load_item(part)) for place, part in item["media"]]
        return filled(item["json"], [*media, *((at, float(text)) for at, text in item["numbers"])])
    if "items" in record:
        return [_load_item(each) for each in record["items"]]
    if record.get("typed"):
        return adapter(kind).validate_json(json.dumps(record["value"]))
    return record["value"]


def plain_copy(value: Any) -> Any:
    """A copy of `value` if it is made only of JSON's own types, and otherwise None."""
    try:
        copy = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None
    return copy if repr(copy) == repr(value) else None


def stable(value: Any, given: Any, convert: Callable[[Any], Any] | None = None) -> Any:
    """For a person to read: JSON values that are the same in every process.

    So a field that a factory filled, because the JSON `given` had none, is left out.
    Each part goes through `convert` first.
    """
    value = convert(value) if convert else value
    sent = given if isinstance(given, dict) else {}
    if isinstance(value, BaseModel):
        made = {name for name, each in type(value).model_fields.items() if each.default_factory}
        value = {name: each for name, each in value if name not in made - value.model_fields_set}
    elif is_dataclass(value) and not isinstance(value, type):
        kept = [f.name for f in fields(value) if f.default_factory is MISSING or f.name in sent]
        value = {name: getattr(value, name) for name in kept}
    if isinstance(value, dict):
        return {str(key): stable(each, sent.get(key), convert) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((stable(each, None, convert) for each in value), key=repr)
    if isinstance(value, list | tuple):
        entries = chain(given if isinstance(given, list) else (), repeat(None))
        return list(map(stable, value, entries, repeat(convert)))
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda each: type(each).__name__)


def validated(value: Any, kind: Any, what: str, storable: bool) -> Any:
    try:
        value = adapter(kind).validate_python(value)
        if storable:
            dump_value(value, kind, True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"{what} is not a valid {error.title}: {problem['msg']}.") from None
    except Unstorable as error:
        raise UsageError(f"{what} cannot be stored: {error}.") from None
    return value


# Messages.


def dump_messages(messages: Iterable[LLMInputContentItem | str]) -> list[Json]:
    """Messages and parts, such as `to_input_list()`, as JSON values. A string is a `Text`."""
    items = (Text(each) if isinstance(each, str) else each for each in messages)
    return [dump_part(each) if isinstance(each, Part) else dump_message(each) for each in items]


def load_messages(data: Iterable[Json]) -> list[LLMInputContentItem]:
    """The inverse of `dump_messages`."""
    if isinstance(data, str | bytes | dict):
        raise UsageError("load_messages takes a list. For JSON text, call json.loads first.")
    messages = []
    for at, each in enumerate(data):
        try:
            messages.append(_load_item(each))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = (
                "it lacks the fields that dump_messages writes"
                if isinstance(error, KeyError)
                else error
            )
            raise UsageError(f"Entry {at} is not a message: {problem}.") from None
    return messages


def dump_part(part: Part) -> Json:
    given = {name: value for name, value in asdict(part).items() if value is not None}
    return {"part": type(part).__name__.lower(), **given}


def _load_item(data: Json) -> Any:
    return _load_part(data) if "part" in data else load_message(data)


def _load_part(data: Json) -> Any:
    given = {
        name: _text(each) for name, each in data.items() if name != "part" and each is not None
    }
    return _PARTS[data["part"]](**given)


def dump_message(message: Message) -> Json:
    if isinstance(message, UserMessage):
        content = message.content
        return {"user": content if isinstance(content, str) else [dump_part(p) for p in content]}
    if isinstance(message, AssistantMessage):
        data: Json = {"assistant": message.text}
        if message.calls:
            data["calls"] = [[call.id, call.name, call.arguments] for call in message.calls]
        if message.native:
            data["native"] = [message.native.origin, message.native.data]
        return data
    if not isinstance(message, ToolResult):
        raise TypeError(f"{type(message).__name__} is not a message")
    data = {"result": message.call_id, "content": message.content}
    if message.is_error:
        data["error"] = True
    if message.media:
        data["media"] = [dump_part(part) for part in message.media]
    return data


def load_message(data: Json) -> Message:
    if "user" in data:
        content = data["user"]
        return UserMessage(content if isinstance(content, str) else tuple(map(_load_part, content)))
    if "assistant" in data:
        return AssistantMessage(*load_reply(data))
    return load_result(data["result"], data["content"], data.get("error"), data.get("media", ()))


def load_result(call_id: object, content: object, error: object, media: Any) -> ToolResult:
    return ToolResult(_text(call_id), _text(content), bool(error), (*map(_load_part, media),))


def load_reply(data: Json) -> tuple[str, tuple[ToolCall, ...], Native | None]:
    calls = tuple([ToolCall(*map(_text, call)) for call in data.get("calls", ())])
    return _text(data["assistant"]), calls, Native(*data["native"]) if "native" in data else None


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"found {type(value).__name__} where text belongs")
    return value


# Errors.


def dump_error(error: BaseException) -> Json:
    data: Json = {
        "type": getattr(error, "stored_type", type(error).__name__),
        "message": str(error) if isinstance(error, ToolRetry) else scrubbed(str(error)),
    }
    known = next((kind for kind in type(error).__mro__ if _ERRORS.get(kind.__name__) is kind), None)
    if known:
        data.update({name: vars(error)[name] for name in _ERROR_FIELDS if name in vars(error)})
        data.update(type=known.__name__, ours=True)
        if usage := vars(error).get("usage"):
            data["usage"] = astuple(usage)
    return data


def load_error(data: Json) -> Exception:
    if not data.get("ours"):
        return StoredError(data["message"], _text(data["type"]))
    kind = _ERRORS[data["type"]]
    error: Exception = Exception.__new__(kind, data["message"])
    if isinstance(error, RunError):
        vars(error).update({name: data[name] for name in _ERROR_FIELDS if name in data})
    if "kind" in data:
        vars(error)["usage"] = TokenUsage(*data["usage"]) if "usage" in data else None
    return error
