"""Checking a JSON body against the official SDKs' request types, with no unknown field allowed."""

from collections.abc import Mapping
from functools import cache
from types import UnionType
from typing import Any, Literal, Required, Union, get_args, get_origin

from anthropic.types import message_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

REQUESTS = {
    "chat": completion_create_params.CompletionCreateParams,
    "responses": response_create_params.ResponseCreateParams,
    "messages": message_create_params.MessageCreateParams,
}


@cache
def _fields(kind):
    marked = get_type_hints(kind, include_extras=True)
    return get_type_hints(kind), {name for name in marked if get_origin(marked[name]) is Required}


def conforms(value, kind):
    origin, inner = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return True
    if origin in (Union, UnionType):
        return any(conforms(value, option) for option in inner)
    if origin is Literal:
        return value in inner
    if is_typeddict(kind):
        fields, required = _fields(kind)
        if not isinstance(value, dict) or not required <= value.keys() <= fields.keys():
            return False
        return all(conforms(value[name], fields[name]) for name in value)
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(conforms(v, inner[1]) for v in value.values())
    if origin:
        return isinstance(value, list) and all(conforms(item, inner[0]) for item in value)
    return isinstance(value, int | float if kind is float else kind)
