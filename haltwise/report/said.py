"""The words of a step: what an outcome was, why a call never ran, and what a pause is for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from haltwise.budgets import display
from haltwise.budgets.errors import describe
from haltwise.engine.effects import Cut, Raised, Suspended
from haltwise.engine.events import ToolDeniedEvent
from haltwise.engine.interrupts import Answer, Approve, Interrupt, Reject
from haltwise.engine.items import ToolResultItem
from haltwise.engine.journal.outcomes import NoVerdict, StoredOutcome, StoredValue
from haltwise.engine.journal.records import StoredMove
from haltwise.engine.json_form import json_text
from haltwise.providers.llm import LLMResponse
from haltwise.report import wording
from haltwise.states.errors import ToolRetry
from haltwise.states.guardrail import Verdict
from haltwise.states.run_table import split

Parts = Sequence[tuple[str, str]]

NEVER_RAN = {
    "invalid": ("bad", "did not run: its arguments are invalid"),
    "unavailable": ("bad", "did not run: no such tool is on offer"),
    "not_run": ("pause", "did not run: the run stopped or moved on first"),
}
"""The colour and the words for each status of a call that never began."""

_STOPS = {"length": "was cut short at its output cap", "refusal": "declined to answer"}
_CUTS = {
    Cut.TIMED_OUT: ("bad", "timed out"),
    Cut.LOST: ("bad", "was lost when its process died"),
    Cut.RETRIED: ("denied", "had no reply, and the prompt was retried"),
    Cut.INTERRUPTED: ("pause", "was cut off, as the run was stopping"),
    Cut.SKIPPED: ("quiet", "was not started, as the run was stopping"),
}
_WAITS = {
    "approval": "waits for approval",
    "question": "waits for an answer",
    "unknown": "may or may not have run, and waits for a decision",
}


class Said(NamedTuple):
    """The words of one step. `kind` picks its colour, and each part is a heading and a text."""

    kind: str
    title: str
    parts: Parts = ()


def of_request(outcome: StoredOutcome, agent: str, *, is_summary: bool) -> Said:
    match outcome:
        case None:
            return Said("guard", f"{agent} replied")
        case LLMResponse(stop="end", text=text) if not isinstance(text, str):  # A judge's.
            return Said("quiet", f"{agent} replied")
        case LLMResponse(stop="end", text=text) if is_summary:
            return Said("model", f"{agent} summarised earlier messages", [("Summary", text)])
        case LLMResponse(stop="end", text=text, calls=calls):
            parts = [("Text", text)] if text else []
            parts += [(call.name, call.arguments) for call in calls]
            names = ", ".join(dict.fromkeys(call.name for call in calls))
            return Said("model", f"{agent} called {names}" if names else f"{agent} replied", parts)
        case LLMResponse(stop=stop):
            return Said("bad", f"{agent} {_STOPS[stop]}")
        case Raised(error):
            return Said("bad", f"The request of {agent} failed", [("Error", describe(error))])
    return of_code(outcome, f"The request of {agent}")


def of_code(outcome: StoredOutcome, name: str) -> Said:
    """Of a tool, node, guardrail, hook or handler."""
    match outcome:
        case NoVerdict() | Verdict():
            return of_verdict(outcome, f"Guardrail {name}")
        case Raised(ToolRetry() as hint):
            return Said("denied", f"{name} asked the model to try again", [("Hint", str(hint))])
        case Raised(error):
            return Said("bad", f"{name} raised", [("Error", describe(error))])
        case Cut():
            kind, how = _CUTS[outcome]
            return Said(kind, f"{name} {how}")
        case Suspended():
            return Said("pause", f"{name} stopped to ask a human")
        case StoredValue():
            return Said("tool", f"{name} returned", [("Result", shown(outcome))])
    return Said("tool", f"{name} finished")


def of_verdict(verdict: Verdict | NoVerdict | None, who: str) -> Said:
    if not isinstance(verdict, Verdict):
        return Said("bad", f"{who} gave no verdict")
    if verdict.allowed:
        return Said("guard", f"{who} allowed it", _reason(verdict.reason))
    kind, did = ("denied", "denied it") if verdict.denies else ("bad", "tripped")
    return Said(kind, f"{who} {did}", _reason(verdict.reason))


def of_decision(decision: StoredOutcome, asked: Interrupt, *, in_chat: bool) -> Said:
    """`in_chat` is whether a message from the user decided it."""
    name, in_doubt = subject(asked), asked.kind == "unknown"
    who = "The user's message" if in_chat else "A human"
    parts: Parts = ()
    match decision:
        case Approve() if in_doubt:
            did = f"had {name} run again"
        case Approve(arguments=None):
            did = f"{'confirmed' if in_chat else 'approved'} {name}"
        case Approve(arguments):
            did = f"corrected and approved {name}"
            parts = [("New arguments", json_text(arguments))]
        case Reject(reason):
            did = f"said that {name} had no effect" if in_doubt else f"rejected {name}"
            parts = _reason(reason)
        case Answer(value):
            did = f"gave the result of {name}" if in_doubt else f"answered {name}"
            parts = [("Answer", shown(value))]
        case _:
            did = f"answered {name}"
    return Said("user", f"{who} {did}", parts)


def of_pause(asked: Interrupt) -> Said:
    waits = "waits for the user to confirm it" if asked.by_user else _WAITS[asked.kind]
    return Said("pause", f"{subject(asked)} {waits}")


def of_refusal(item: ToolResultItem) -> Said:
    kind, why = NEVER_RAN[item.status]
    return Said(kind, f"{item.name} {why}", [("The model was told", item.result.content)])


def of_denial(denial: ToolDeniedEvent, reason: str | None) -> Said:
    what = f"The result of {denial.tool}" if denial.ran else denial.tool
    by = display.denial(denial.policy, denial.argument)
    return Said("denied", f"{what} was denied by {by}", _reason(reason))


def of_detour(move: StoredMove) -> Iterator[Said]:
    """Of a move that only trouble leads to, and that the run goes on from."""
    state, phase = split(move.source)
    if move.event == "handled":
        yield Said("bad", f"{move.machine} failed, and its error handler gave the answer")
    if move.event in ("failed", "exhausted") and phase == "handoff":
        yield Said("bad", f"The handoff of {move.machine} failed")
    if move.event == "exhausted":
        yield Said("denied", f"{move.machine} used up the turns of {state}")


def subject(asked: Interrupt) -> str:
    """The tool or node that an interrupt is about."""
    return asked.tool or "/".join(asked.path[1:] or asked.path)


def shown(value: StoredValue) -> str:
    return wording.value(value.data["value"] if "value" in value.data else value.load())


def _reason(reason: str | None) -> Parts:
    return [("Reason", str(reason))] if reason else []
