"""Calling the Python API with a file's values."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar, get_origin

import haltwise
from haltwise.budgets.errors import UsageError
from haltwise.providers.llm import LLM
from haltwise.providers.names import resolve_llm
from haltwise.spec.document import Value, read_bytes
from haltwise.spec.forms import option_types, options
from haltwise.spec.references import References, blame
from haltwise.states.guardrail import Guardrail, Judge

T = TypeVar("T")
Reader = Callable[[Value], Any]

_ADAPTERS: dict[str, Callable[..., LLM]] = {
    "openai_chat": haltwise.OpenAIChat,
    "openai_responses": haltwise.OpenAIResponses,
    "anthropic_messages": haltwise.AnthropicMessages,
}


def each(read: Reader) -> Reader:
    return lambda value: tuple(map(read, value.data))


class Maker:
    """The maker of objects from mappings. It reads a key by its reader, or else by its type.

    `readers` are for the keys that name other parts of the file.
    """

    def __init__(self, find: References, **readers: Reader) -> None:
        self._find = find
        self._readers = readers | {
            "instructions": self.text,
            "llm": self._llm,
            "input_guardrails": each(self._guardrail),
            "output_guardrails": each(self._guardrail),
            "input_type": find.type,
            "output_type": find.type,
            "requires_approval": self._approval,
            "policy": self._or_function,
            "path": self._or_function,
            "accounts": each(lambda account: self(haltwise.Account, account)),
            "tiers": each(self._tier),
            "cache_dir": lambda path: find.folder / os.path.expanduser(path.data),
        }

    def __call__(self, api: Callable[..., T], value: Value, /, *args: Any, **ready: Any) -> T:
        """Call `api` with `args`, `ready`, and those other keys of `value` that are its options."""
        arguments = self.arguments(api, value, *ready) | ready
        with blame(value):
            return api(*args, **arguments)

    def arguments(self, api: Callable[..., Any], value: Value, *skipped: str) -> dict[str, Any]:
        keys = [key for key in value.fields if key in options(api) and key not in skipped]
        return {key: self._read(api, key, value.data[key]) for key in keys}

    def text(self, value: Value) -> Any:
        if file := value.fields.get("file"):
            with blame(file):
                content = read_bytes(self._find.folder / file.data)
                try:
                    return "\n".join(content.decode("utf-8-sig").splitlines()).strip()
                except UnicodeDecodeError:
                    raise UsageError(f"{file.data} is not UTF-8. Save it as UTF-8.") from None
        return self._or_function(value)

    def _read(self, api: Callable[..., Any], key: str, value: Value) -> Any:
        if key in self._readers:
            return self._readers[key](value)
        kind = option_types(api, key)[0]
        if isinstance(kind, type) and is_dataclass(kind):
            return self(kind, value)
        if get_origin(kind) is Callable:
            return self._find.function(value)
        return tuple(value.plain()) if isinstance(value.data, list) else value.plain()

    def _or_function(self, value: Value) -> Any:
        """`{function: ...}`, or else the value as it is written."""
        return self._find.function(value.data["function"]) if value.fields else value.data

    def _approval(self, value: Value) -> Any:
        return haltwise.USER if isinstance(value.data, str) else self._or_function(value)

    def _guardrail(self, value: Value) -> Guardrail:
        if agent := value.fields.get("judge"):
            return Guardrail.of(self(Judge, value, self._readers["judge"](agent)))
        found = self._find(value.fields.get("function", value))
        with blame(value):
            return replace(Guardrail.of(found), **self.arguments(Guardrail, value))

    def _llm(self, value: Value) -> LLM:
        match value.data:
            case str(name):
                provider, _, model = name.partition(":")
                if provider == "local" and model:
                    name = f"local:{self._nearby(model)}"
                return self(resolve_llm, value, name)
            case {"object": reference}:
                found: LLM = self._find.checked(reference, "an LLM", lambda x: isinstance(x, LLM))
                return found
            case {"fallback": models}:
                return self(haltwise.FallbackLLM, value, *map(self._llm, models.data))
            case {"local": model}:
                return self(haltwise.LocalLLM, value, model.data and self._nearby(model.data))
        protocol = next(key for key in _ADAPTERS if key in value.data)
        # Unset, it gives no key and not the vendor's usual one. So `check` needs no secrets.
        variable = value.data.get("api_key_env")
        api_key = variable and os.environ.get(variable.data, "")
        return self(_ADAPTERS[protocol], value, value.data[protocol].data, api_key=api_key)

    def _nearby(self, model: str) -> str:
        """A model's file is found from the spec file. Any other name is a hub's."""
        return str(path) if os.path.exists(path := self._find.folder / model) else model

    def _tier(self, value: Value) -> tuple[int, haltwise.Price]:
        return value.data["above"].data, self(haltwise.Price, value.data["price"])
