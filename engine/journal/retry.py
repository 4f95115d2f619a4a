"""Taking a prompt that failed on a model error back to just before that failure.

A `retry` record says how many of the prompt's records still stand. The run is restored from those,
and sends again the requests that were then under way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from haltwise.engine.effects import Cut, Raised
from haltwise.engine.journal import labels
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.outcomes import StoredValue
from haltwise.engine.journal.records import (
    Begin,
    Charged,
    Record,
    Shared,
    StoredStep,
    dump_charge,
    reading,
)
from haltwise.engine.journal.thread import StoredPrompt
from haltwise.providers.errors import ModelError
from haltwise.providers.llm import LLMResponse
from haltwise.states.errors import ThreadConflict, ToolRetry


class Retry(NamedTuple):
    """How a prompt is retried.

    Attributes:
        records: Those to add to its thread.
        finished: The results of the calls that were under way at the failure, and went on to end.
    """

    records: list[Json]
    finished: list[StoredStep]


def retry(prompt: StoredPrompt) -> Retry:
    """Raises `ThreadConflict` if the prompt cannot be retried."""
    causes = prompt.errors[: len(prompt.errors) - prompt.handled]
    if prompt.status != "failed" or not causes or not isinstance(causes[0], ModelError):
        how = f"failed with {type(causes[0]).__name__}" if causes else f"is {prompt.status}"
        raise ThreadConflict(
            f"Only a prompt that failed on a model error can be retried, and the last {how}."
        )
    records = prompt.read()
    failures = _failures(records)[-sum(isinstance(each, ModelError) for each in causes) :]
    later = records[failures[0] :] if failures else []
    if not later or any(isinstance(each, Begin) and each.input is not None for each in later):
        raise ThreadConflict(
            "The prompt cannot be taken back to its failure, since other calls began after that. "
            "Send a new prompt."
        )
    failure = later[0]
    assert isinstance(failure, StoredStep)
    with reading():
        ends = [at for at, each in enumerate(prompt.records) if each["t"] == "step"]
        keep = next(at for at in reversed(ends) if prompt.records[at]["id"] == failure.id)
    # A judge may have been asked as the run was stopping, and what that cost stands.
    begun = {each.id for each in later if isinstance(each, Begin)}
    spent = [each for each in later if isinstance(each, Charged) and each.id in begun]
    charges = [dump_charge("ahead", "0", each.charge, Shared()) for each in spent]
    finished = [each for each in later if isinstance(each, StoredStep) and _is_result(each)]
    return Retry([{"t": "retry", "keep": keep}, *charges], finished)


def _failures(records: Sequence[Record]) -> list[int]:
    """The places of the steps in which a request failed, and was not sent again."""
    requests = {each.id: each.path for each in records if isinstance(each, Begin) and each.reserved}
    found = []
    for at, step in enumerate(records):
        if isinstance(step, StoredStep) and step.kind == "step" and step.id in requests:
            ended = step.outcome
            is_lost = labels.LOST in step.decided
            failed = isinstance(ended, Raised) or ended is Cut.TIMED_OUT or is_lost
            failed |= isinstance(ended, LLMResponse) and ended.stop in ("length", "refusal")
            own = {move.event for move in step.moves if move.path == requests[step.id]}
            if failed and "retry" not in own:
                found.append(at)
    return found


def _is_result(step: StoredStep) -> bool:
    hint = isinstance(step.outcome, Raised) and isinstance(step.outcome.error, ToolRetry)
    ended = hint or isinstance(step.outcome, StoredValue) or step.outcome is Cut.SKIPPED
    return step.kind == "step" and not step.withheld and ended
