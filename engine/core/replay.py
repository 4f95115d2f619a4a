"""Resuming: stored outcomes are fed to a new core, which ends up where the old one was."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic import ValidationError

from haltwise.engine.core.call import Call
from haltwise.engine.core.episode import Episode
from haltwise.engine.core.frame import Frame
from haltwise.engine.core.machine import Machine
from haltwise.engine.core.model_step import ModelStep
from haltwise.engine.effects import (
    Ask,
    CallModel,
    Cut,
    Effect,
    Outcome,
    Raised,
    RunCode,
    RunTool,
    UserReply,
)
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.items import ToolResultItem
from haltwise.engine.journal.outcomes import StoredValue, outcome_of
from haltwise.engine.journal.records import (
    Begin,
    Charged,
    Record,
    StoredStep,
    Summary,
    lost_requests,
)
from haltwise.engine.journal.writer import Misfit
from haltwise.providers.llm import LLMResponse
from haltwise.states.errors import CallbackError, CheckpointError


def replay(episode: Episode, records: list[Record]) -> None:
    """It empties `records` as it goes, so that a long prompt is not in memory twice."""
    core, now = episode.core, episode.core.now
    assert core.journal
    # The scopes above a nested run have had its spending already, from the journal.
    above = (episode.scope.turns, episode.scope.tool_calls) if episode.scope else (0, 0)
    try:
        records.reverse()
        while records:
            record = records.pop()
            if type(record) is StoredStep:
                core.expect(record)
                episode.ready.clear()  # Or it would keep every effect alive, and all their frames.
            try:
                _apply(episode, record)
            except Misfit as misfit:
                raise changed(f"{misfit}. {_contrast(episode, [record, *records[-1:]])}") from None
    finally:
        core.expect(None)
        core.tick(now)
        if scope := episode.scope:
            scope.spend(above[0] - scope.turns, above[1] - scope.tool_calls)
    episode.requeue()
    for frame in episode.machine.under_way():
        frame.rejoin_record()
    for effect in list(episode.pending.values()):
        if isinstance(effect, ModelStep):
            try:
                effect.restore()
            except CallbackError as error:
                episode.fail(error)
            if effect.frame.lacks_instructions and not effect.started:
                core.post(partial(core.step, effect, Cut.SKIPPED, core.now))


def recover(episode: Episode, records: Sequence[Record] = ()) -> None:
    """Whoever was performing the effects under way is gone. Charge them, and say that they are."""
    core = episode.core
    for lost in lost_requests(records, core.now):
        assert core.journal
        core.journal.charged(lost.id, lost.charge)
        _apply(episode, lost)
    for effect in [each for each in episode.pending.values() if each.started]:
        retried = core.retrying and isinstance(effect, CallModel)
        core.step(effect, Cut.RETRIED if retried else Cut.LOST, core.now)
    for effect in [each for each in episode.pending.values() if isinstance(each, RunTool)]:
        call = effect.frame
        is_new = call.entries == 1
        # A fork may have gone ahead since it was told. Code that waited for an answer goes on.
        if (core.forks and (is_new or not call.hosting)) or (is_new and not call.may_begin()):
            core.step(effect, Cut.SKIPPED, core.now)
    core.catch_up()


def feed_again(episode: Episode, steps: Sequence[StoredStep]) -> None:
    """Give each call that is under way the result that one of `steps` has for it."""
    for step in steps:
        effect = episode.pending.get(step.id)
        if step.outcome is Cut.SKIPPED:
            if isinstance(effect, CallModel):  # It was never sent, so nothing is owed for it.
                episode.core.step(effect, Cut.SKIPPED, step.at)
        elif isinstance(effect, RunCode) and effect.started and not effect.secret:
            episode.core.step(effect, _outcome(effect, step, withheld=False), step.at)


def _apply(episode: Episode, record: Record) -> None:
    if type(record) is Summary:
        return
    own = record.id.removeprefix(episode.key)
    if "." in own:
        host, name, *_ = own.split(".")
        _set_aside(episode, _call(episode, episode.key + host), name, record)
    elif type(record) is Begin:
        _begin(episode, record)
    elif type(record) is Charged:
        _charge(episode, record)
    elif record.kind == "stop":
        frame: Frame = episode.machine
        if own != "0":
            frame = list(_call(episode, record.id).lineage())[record.up]
        error: Any = record.outcome.error if isinstance(record.outcome, Raised) else None
        if error is None and frame is episode.machine:
            episode.cancel(hard=record.hard)
        else:
            episode.core.stop(frame, error, hard=record.hard)
    elif own == "0":
        episode.start()
    else:
        _step(episode, record)


def _begin(episode: Episode, record: Begin) -> None:
    effect = episode.pending.get(record.id)
    if record.reserved:
        is_same = isinstance(effect, CallModel)
    else:
        is_same = isinstance(effect, RunCode) and effect.name == record.name
    if not (effect and is_same):
        raise _other_than(effect)
    episode.begin(effect)


def _step(episode: Episode, record: StoredStep) -> None:
    effect = episode.pending.get(record.id)
    if effect is None or record.asked != (effect.interrupt.id if type(effect) is Ask else None):
        raise _other_than(effect)
    if record.reply and isinstance(effect, Ask):
        effect.decide_by(UserReply(record.reply))
    episode.core.step(effect, _outcome(effect, record, withheld=record.withheld), record.at)


def _charge(episode: Episode, record: Charged) -> None:
    charge = record.charge
    if record.alone:
        around = [f for f in episode.machine.under_way() if charge.path[: len(f.path)] == f.path]
        around[-1].scope.record(charge, below=episode.scope)
        return
    request = episode.pending.get(record.id)
    if not isinstance(request, ModelStep):
        raise _other_than(request)
    episode.core.tick(charge.at)
    request.settle_as(charge)


def prompt_in(start: StoredStep, kind: Any) -> Any:
    """What a run began with, or only its shape if a guardrail has kept that out."""
    if start.withheld:
        return start.shape
    assert isinstance(start.outcome, StoredValue)
    try:
        return start.outcome.load(kind)
    except ValidationError as error:
        raise _mistyped("the input", error) from None


def _outcome(effect: Effect, step: StoredStep, *, withheld: bool) -> Outcome:
    try:
        return outcome_of(effect, step.outcome, withheld)
    except ValidationError as error:
        raise _mistyped(f"the result of {effect.name}", error) from None


def _set_aside(episode: Episode, call: Call, name: str, record: Record) -> None:
    call.guests.set_aside(name, record)
    if isinstance(record, Charged):
        call.guest_scope().record(record.charge, below=episode.scope)
    elif isinstance(record, StoredStep) and record.spent:
        call.guest_scope().spend(*record.spent)


def _call(episode: Episode, key: str) -> Call:
    if key not in episode.calls:
        raise Misfit("a tool or node that started a run of its own is no longer called there")
    call: Call = episode.calls[key]
    return call


def _other_than(pending: Effect | None) -> Misfit:
    """The error for a record that is not about `pending`, the effect that now has its id."""
    if isinstance(pending, Ask):
        return Misfit(f"it would now wait for {listed([pending.interrupt])}, unlike before")
    return Misfit("its next step is a different one")


def _contrast(episode: Episode, records: Sequence[Record]) -> str:
    machines = (each for each in episode.machine.under_way() if isinstance(each, Machine))
    results = (i for each in machines for i in each.snapshot() if isinstance(i, ToolResultItem))
    lacks = dict.fromkeys(each.call.name for each in results if each.status == "unavailable")
    replies = (each.outcome for each in records if isinstance(each, StoredStep))
    was = [call.name for each in replies if isinstance(each, LLMResponse) for call in each.calls]
    was += [each.name for each in records if isinstance(each, Begin)]
    now = [effect.name for effect in episode.pending.values() if effect.name]
    was_text, now_text = (", ".join(dict.fromkeys(names)) or "nothing" for names in (was, now))
    lacking = f", which does not offer {', '.join(lacks)}," if lacks else ""
    return f"There the journal goes on to {was_text}, and the definition{lacking} to {now_text}"


def listed(interrupts: Sequence[Interrupt]) -> str:
    asked = (each.question or f"{each.tool}({each.arguments})" for each in interrupts)
    return ", ".join(asked) or "nothing"


def changed(problem: str) -> CheckpointError:
    return CheckpointError(
        f"The thread no longer fits its definition: {problem}. Nothing was changed. Resume it "
        "with the definition that it began with, or end its prompt with store.abandon(thread_id)."
    )


def _mistyped(what: str, error: ValidationError) -> CheckpointError:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return changed(f"{what} is no longer a valid {error.title} ({place}: {problem['msg']})")
