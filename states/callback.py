"""The user's functions, inspected once when they are declared."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.states.context import RunContext
from haltwise.states.hints import alternatives, signature_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_CONTEXT_BY_NAME = r"""(?:['"]|None \| |\w+\.|Optional\[|Annotated\[)*RunContext\b"""
_CONTEXTS_OF_PEERS = {("agents", "RunContextWrapper"), ("pydantic_ai", "RunContext")}


@dataclass(frozen=True, slots=True)
class Callback:
    """A function that takes `arity` values, after a `RunContext` if `takes_ctx`."""

    fn: Callable[..., Any]
    name: str
    takes_ctx: bool
    arity: int
    is_async: bool

    @classmethod
    def of(cls, fn: Callable[..., Any], role: str, *, pure: bool = False) -> Callback:
        """Wrap a function of at most one value. The step function calls `pure` ones itself."""
        if not callable(fn):
            raise UsageError(f"{role} must be a function, not {fn!r}.")
        name = name_of(fn)
        if pure and is_async(fn):
            raise UsageError(
                f"{role} {name} is async. It must be a plain function that decides at once; "
                "do the waiting in a tool or node."
            )
        parameters = list(signature_of(fn).parameters.values())
        slots = [each for each in parameters if each.kind in _POSITIONAL]
        required = sum(each.default is each.empty for each in slots)
        takes_ctx = bool(slots) and (is_context(slots[0]) or required == 2)
        if required > 2 or any(
            each.kind is each.KEYWORD_ONLY and each.default is each.empty for each in parameters
        ):
            raise UsageError(f"{role} {name} must take (value) or (ctx, value).")
        variadic = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        return cls(fn, name, takes_ctx, int(variadic or len(slots) > takes_ctx), is_async(fn))

    @classmethod
    def of_context(cls, fn: Callable[..., Any], role: str, *, pure: bool = True) -> Callback:
        """Wrap a function of the `RunContext`, whatever it calls its parameter."""
        made = cls.of(fn, role, pure=pure)
        if made.takes_ctx and made.arity:
            raise UsageError(f"{role} {made.name} must take only (ctx).")
        return replace(made, takes_ctx=made.takes_ctx or bool(made.arity), arity=0)

    def arguments(self, context: Callable[[], object], value: object) -> tuple[object, ...]:
        values = (value,) if self.arity else ()
        return (context(), *values) if self.takes_ctx else values


def is_context(parameter: inspect.Parameter) -> bool:
    """Whether a parameter from `signature_of` asks for the `RunContext`."""
    hint = parameter.annotation
    if hint is parameter.empty:
        return parameter.name == "ctx"
    return any(map(_is_context_type, alternatives(hint)))


def _is_context_type(kind: Any) -> bool:
    kind = getattr(kind, "__forward_arg__", kind)
    if isinstance(kind, str):  # Imported only for type checkers.
        return re.match(_CONTEXT_BY_NAME, kind) is not None
    if not isinstance(kind, type):
        return False
    if (kind.__module__.partition(".")[0], kind.__name__) in _CONTEXTS_OF_PEERS:
        raise UsageError(
            f"{kind.__module__}.{kind.__name__} is another library's. "
            "Use haltwise.RunContext, which has your object as ctx.context."
        )
    return issubclass(kind, RunContext)


def is_async(fn: Callable[..., Any]) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def return_type(fn: Callable[..., Any]) -> Any:
    return fn if isinstance(fn, type) else _known(signature_of(fn).return_annotation)


def value_type(callback: Callback) -> Any:
    """The type that a function declares for the one value that it takes."""
    if not callback.arity or isinstance(callback.fn, type):
        return Any
    return _known([*signature_of(callback.fn).parameters.values()][callback.takes_ctx].annotation)


def _known(hint: Any) -> Any:
    return Any if isinstance(hint, str) or hint is inspect.Signature.empty else hint
