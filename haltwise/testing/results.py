"""What must be true of a result, given what the world did to the run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from haltwise.budgets.errors import MaxTurnsExceeded
from haltwise.engine.items import ToolCallItem, ToolResultItem
from haltwise.engine.result import RunResult
from haltwise.providers.history import history_problem
from haltwise.providers.items import AssistantMessage, Message
from haltwise.states.errors import CodeError
from haltwise.testing.subject import Subject
from haltwise.testing.watch import FULL_RESULT, HALTS, Broken


def check_history(messages: Sequence[Any], earlier: set[str]) -> None:
    """`earlier` has the ids of the calls before these messages, and gains theirs."""
    whole: list[Message] = [each for each in messages if isinstance(each, Message)]
    ids = [call.id for each in whole if isinstance(each, AssistantMessage) for call in each.calls]
    problem = history_problem(whole)
    expected = len(earlier) + len(ids)
    earlier.update(ids)
    if problem or len(earlier) < expected:
        problem = problem or "two calls have one id"
        raise Broken(FULL_RESULT, f"No provider would accept the history: {problem}.")


def check_limits(result: RunResult[Any], subject: Subject, seconds: float, repeated: bool) -> None:
    """After a crash or a call in doubt, work may be `repeated`, so only steps are bounded."""
    turns, bound = result.usage.turns, subject.bound
    early = subject.one_turn_limit and turns < (subject.max_turns or 0)
    if early and isinstance(result.error, MaxTurnsExceeded):
        raise Broken(HALTS, f"The run gave up after {turns} turns, with more left.")
    # The ledger's estimate of a request can be above what an account let it use.
    loose = result.usage.estimated and any(each.accounts for each in result.ledger)
    for measure in bound.passed_by(result.usage, seconds) if bound else ():
        if loose and measure in ("tokens", "cost"):
            continue
        if measure in ("turns", "tool_calls") or not repeated:
            most = getattr(bound, measure)
            raise Broken("The checker's bound", f"The run passed {measure}={most}.")


def check_items(result: RunResult[Any], returned: Iterable[str]) -> None:
    """`returned` names each call that gave a result, outside any agent used as a tool."""
    check_history(result.to_input_list(), set())
    if result.status != "completed" and result.final_output is not None:
        raise Broken(FULL_RESULT, f"A {result.status} run has an output.")
    calls = [item.call for item in result.new_items if isinstance(item, ToolCallItem)]
    results = [item for item in result.new_items if isinstance(item, ToolResultItem)]
    # Not by their arguments, which an approver may have changed.
    if Counter(call.id for call in calls) != Counter(item.call.id for item in results):
        raise Broken(FULL_RESULT, f"There are {len(calls)} calls and {len(results)} results.")
    kept = Counter(item.name for item in results if item.status in ("ok", "blocked", "denied"))
    for name in Counter(returned) - kept:
        # A result with no JSON form cannot be kept, and an error says so.
        if not any(isinstance(e, CodeError) and name in str(e) for e in result.errors):
            raise Broken(FULL_RESULT, f"{name} returned, and the result does not have that.")


def require_same(promise: str, first: RunResult[Any], second: RunResult[Any]) -> None:
    for what, read in _COMPARED.items():
        if (one := read(first)) != (other := read(second)):
            raise Broken(promise, f"The {what} was {one!r} one way, and {other!r} the other.")


_COMPARED: dict[str, Callable[[RunResult[Any]], object]] = {
    "status": lambda result: result.status,
    "error": lambda result: [type(error).__name__ for error in result.errors],
    "state": lambda result: result.state,
    "usage": lambda result: result.usage,
    "path": lambda result: [(each.path, each.event, each.to) for each in result.transitions],
}
