"""An effect's outcome as JSON, and back."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from haltwise.engine.copies import copied
from haltwise.engine.effects import (
    WITHHELD,
    Ask,
    CallModel,
    Cut,
    Effect,
    Outcome,
    Raised,
    Returned,
    RunCode,
    RunGuardrail,
    Suspended,
)
from haltwise.engine.interrupts import Answer, Approve, Decision, Interrupt, Reject
from haltwise.engine.journal.codec import (
    Json,
    dump_error,
    dump_message,
    dump_value,
    load_error,
    load_reply,
    load_value,
)
from haltwise.providers.items import AssistantMessage
from haltwise.providers.llm import ImpureCode, LLMResponse
from haltwise.states.guardrail import Verdict


@dataclass(slots=True)
class StoredValue:
    """A function's result, a prompt or an answer, which only its declared type can load."""

    data: Json

    def load(self, kind: Any = Any) -> Any:
        return copied(load_value(self.data, kind))  # The record may be read again.


@dataclass(frozen=True, slots=True)
class NoVerdict:
    """A guardrail returned something else."""


StoredOutcome = (
    Cut | Suspended | Raised | LLMResponse | Verdict | NoVerdict | Decision | StoredValue | None
)
"""An outcome as far as it can be read with no definition. None if there is none, or it is withheld.

An `Answer` holds a `StoredValue`.
"""


def dump_outcome(effect: Effect, outcome: Outcome) -> Json:
    """Raises `Unstorable`."""
    if isinstance(outcome, Cut):
        return {"cut": outcome.value}
    if isinstance(outcome, Suspended):
        return {"suspended": [asdict(each) for each in outcome.interrupts]}
    if isinstance(outcome, Raised):
        error = dump_error(outcome.error)
        if isinstance(effect, RunGuardrail) and not isinstance(outcome.error, ImpureCode):
            error = {"type": error["type"], "message": ""}  # It may quote what was being checked.
        return {"raised": error}
    value = outcome.value
    if isinstance(effect, CallModel):
        if value.stop in ("length", "refusal"):
            return {"stop": value.stop}
        reply = {"reply": dump_message(AssistantMessage(value.text, value.calls, value.native))}
        return {**reply, "reasoning": value.reasoning} if value.reasoning else reply
    if isinstance(effect, RunGuardrail):
        if not isinstance(value, Verdict):
            return {"verdict": None}
        said = [value.allowed is True, value.reason and str(value.reason)]
        return {"verdict": [*said, True] if value.denies else said}
    if isinstance(effect, Ask):
        if isinstance(value, Answer):
            return {"answer": dump_value(value.value, effect.returns, True)}
        if isinstance(value, Reject):
            return {"rejected": str(value.reason)}
        return {"approved": True} | ({} if value.arguments is None else {"with": value.arguments})
    if isinstance(effect, RunCode) and effect.keeps_value:
        return dump_value(value, effect.returns, effect.exact)
    return {}


def without_text(outcome: Json, effect: Effect) -> Json:
    """What is stored of a secret effect's outcome: how it ended, and nothing that it said."""
    if "reply" in outcome:
        return {"stop": "end"}
    if "raised" in outcome and isinstance(effect, CallModel):  # A provider may quote the request.
        return {"raised": {**outcome["raised"], "message": ""}}
    return {"value": None} if outcome.keys() & {"value", "item", "items"} else outcome


def read_outcome(data: Json) -> StoredOutcome:
    if "value" in data or "item" in data or "items" in data:
        return StoredValue(data)
    if "reply" in data:
        text, calls, native = load_reply(data["reply"])
        return LLMResponse(text, calls, None, "end", native, data.get("reasoning", ""))
    match data:
        case {"cut": how}:
            return Cut(how)
        case {"suspended": interrupts}:
            return Suspended(tuple(map(load_interrupt, interrupts)))
        case {"raised": dict(error)} | {"t": "stop", "error": dict(error)}:
            return Raised(load_error(error))
        case {"stop": stop}:
            return LLMResponse(WITHHELD, stop=stop)
        case {"verdict": verdict}:
            return Verdict(*verdict) if verdict else NoVerdict()
        case {"approved": _}:
            return Approve(data.get("with"))
        case {"rejected": reason}:
            return Reject(reason)
        case {"answer": answer}:
            return Answer(StoredValue(answer))
        case {"prompt": prompt}:
            return StoredValue(prompt)
    return None


def outcome_of(effect: Effect, stored: StoredOutcome, withheld: bool = False) -> Outcome:
    """A stored outcome as `effect` takes it. One of the wrong kind raises, as damage does."""
    if isinstance(stored, (Cut, Suspended, Raised)):
        return stored
    found: Any = stored
    if isinstance(effect, CallModel):
        if not (withheld or isinstance(stored, LLMResponse)):
            raise TypeError("the outcome of a request is not a reply")
        return Returned(LLMResponse(WITHHELD) if withheld else stored)
    if isinstance(effect, RunGuardrail):
        return Returned(
            None
            if isinstance(found, NoVerdict)
            else Verdict(found.allowed, found.reason, found.denies)
        )
    if isinstance(effect, Ask):
        if isinstance(found, Approve | Reject):
            return Returned(found)
        return Returned(Answer(WITHHELD if withheld else found.value.load(effect.returns)))
    if isinstance(effect, RunCode) and effect.keeps_value:
        return Returned(WITHHELD if withheld else found.load(effect.returns))
    return Returned()


def load_interrupt(data: Json) -> Interrupt:
    return Interrupt(**{**data, "path": tuple(data["path"])})
