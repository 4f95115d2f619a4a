"""Which calls and answers can be denied, and which calls can be put to a human."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import MethodType
from typing import Any

from haltwise.states.guardrail import Guardrail, Verdict
from haltwise.states.hints import layers
from haltwise.states.policy.sources import ANYTHING, HUMAN
from haltwise.states.tool import Tool

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_HARMLESS = ("allowed", "reason")


def asks_human(tool: Tool) -> bool:
    needs = tool.policy.needs if tool.policy else ()
    return bool(tool.requires_approval) or any(need.human_may_waive for need in needs)


def denied_before_start(tool: Tool) -> bool:
    """Whether its policy or an input guardrail can deny a call."""
    policy = tool.policy
    strict = policy and any(
        {HUMAN, ANYTHING}.isdisjoint(n.source.alternatives) for n in policy.needs
    )
    return bool(strict or (policy and policy.has_claims)) or can_deny(tool.guardrails.input)


def can_deny(guardrails: Iterable[Guardrail]) -> bool:
    """False only if the source of each shows that all it returns is an allow or a trip."""
    return not all(_never_denies(each.callback.fn, ()) for each in guardrails)


def _never_denies(fn: Any, callers: tuple[Any, ...]) -> bool:
    inner = next((each for each in layers(fn) if not isinstance(each, partial | MethodType)), None)
    function = inner if inspect.isfunction(inner) else type(inner).__call__
    if not inspect.isfunction(function):
        return False
    if function in callers:
        return True
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    definitions = _definitions(text).get((code.co_firstlineno, code.co_name))
    return bool(definitions) and all(
        _is_harmless(value, each, function, (*callers, function))
        for each in definitions or ()
        for value in _returned(each)
    )


@lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[int, str], list[Any]]:
    """A file's functions, by their first line and name. One line may hold several lambdas."""
    found: dict[tuple[int, str], list[Any]] = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, _FUNCTIONS):
                line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                found.setdefault((line, getattr(node, "name", "<lambda>")), []).append(node)
    return found


def _returned(node: ast.AST) -> Iterator[ast.expr | None]:
    if isinstance(node, ast.Lambda):
        yield node.body
        return
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return):
            yield child.value
        elif not isinstance(child, _FUNCTIONS):
            yield from _returned(child)


def _is_harmless(value: ast.expr | None, body: ast.AST, fn: Any, callers: tuple[Any, ...]) -> bool:
    """Whether this expression in the function is surely no denial."""
    parts: list[ast.expr] = []
    match value:
        case None | ast.Constant():
            return True
        case ast.Call(func, given, named):
            called = _look_up(func, fn)
            if called is Verdict:
                plain = not any(isinstance(each, ast.Starred) for each in given)
                return plain and len(given) < 3 and all(e.arg in _HARMLESS for e in named)
            return called in (Verdict.allow, Verdict.trip) or _never_denies(called, callers)
        case ast.Name() if isinstance(constant := _look_up(value, fn), Verdict):
            return not constant.denies
        case ast.Name(name) if (fn, name) not in callers:
            parts, callers = _assigned(name, body, fn), (*callers, (fn, name))
        case ast.Await(inner):
            parts = [inner]
        case ast.IfExp(_, either, other):
            parts = [either, other]
    return bool(parts) and all(_is_harmless(each, body, fn, callers) for each in parts)


def _assigned(name: str, body: ast.AST, fn: Any) -> list[ast.expr]:
    """The values of a local variable, if nothing but `name = value` sets it."""
    values, bindings = [], 0
    for node in ast.walk(body):
        match node:
            case ast.Assign([ast.Name(target)], value) if target == name:
                values.append(value)
            case ast.Name(target, ast.Store()) | ast.arg(target) | ast.MatchAs(_, target):
                bindings += target == name
    return values if len(values) == bindings and name in fn.__code__.co_varnames else []


def _look_up(name: ast.expr, fn: Any) -> Any:
    """What a global or enclosed name stands for, or an attribute of a module or of `Verdict`."""
    if isinstance(name, ast.Attribute):
        owner = _look_up(name.value, fn)
        return (
            getattr(owner, name.attr, None) if owner is Verdict or inspect.ismodule(owner) else None
        )
    code = fn.__code__
    if not isinstance(name, ast.Name) or name.id in (*code.co_varnames, *code.co_cellvars):
        return None
    if name.id not in code.co_freevars:
        return fn.__globals__.get(name.id)
    with suppress(ValueError):  # The cell is empty.
        return fn.__closure__[code.co_freevars.index(name.id)].cell_contents
