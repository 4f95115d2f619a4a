"""What a deploy would do to each stored thread, found without changing any."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from haltwise.engine.core.conversations import require_fits
from haltwise.engine.core.step import Core
from haltwise.engine.deploy.placing import place_thread, require_claims
from haltwise.engine.forks import ForkLog
from haltwise.engine.journal.carry import former_paths
from haltwise.engine.journal.records import reading
from haltwise.engine.journal.thread import ENDED, Thread
from haltwise.engine.options import Options
from haltwise.engine.policy.record import CallRecord
from haltwise.engine.run import Run
from haltwise.states.definition import Definition
from haltwise.states.errors import CheckpointError
from haltwise.states.outline import outline


@dataclass(frozen=True, slots=True)
class Forecast:
    """What would become of one thread.

    Attributes:
        states: For each agent that would be moved, the state that it is in and the new one. In a
            graph, the path of its node comes before its name, as in "chat/desk".
        agent: The one that would get the thread back, if a handoff is undone.
    """

    thread_id: str
    outcome: Literal["stays", "moved", "refused"]
    why: str = ""
    states: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    agent: str | None = None


async def forecasts(target: Definition, options: Options) -> list[Forecast]:
    """One for each thread of `target`, and for each that is too damaged to tell whose it is."""
    found = []
    for info in await options.store.threads():
        if info.target not in (target.name, None):
            continue
        try:
            thread = Thread(await options.store.records(info.thread_id))
            if _owner(thread) == target.name:
                found.append(await _forecast(target, thread, info.thread_id, options))
        except CheckpointError as error:
            found.append(Forecast(info.thread_id, "refused", str(error)))
    return found


def _owner(thread: Thread) -> str | None:
    """The name of its target. A fork that copied no prompts has it only in an outline."""
    if thread.prompts:
        return thread.prompts[-1].target
    with reading():
        return thread.forked_under["machines"][0]["name"] if thread.forked_under else None


async def _forecast(
    target: Definition, thread: Thread, thread_id: str, options: Options
) -> Forecast:
    record = CallRecord(thread)
    if thread.fork:  # The log adds the calls of the other forks to the record.
        core = Core("", None, True, thread.carry().doubts, {}, record)
        await ForkLog(options.store, thread_id, thread.fork, core).read()
    if thread.prompts and thread.prompts[-1].status not in ENDED and not thread.unheard:
        Run.restore(target, options, thread, True, thread_id)
    if thread.forked_under:
        require_claims(target, thread.forked_under, lambda: record.added)
    if not thread.has_other_outline(outline(target)):
        return Forecast(thread_id, "stays")
    carry = thread.carry()
    note, _, walks = place_thread(target, thread, carry, options, thread_id, record.added)
    require_fits(target, carry.placed(note))
    states, agent, moves = {}, None, []
    for walk in walks:
        for name, new in walk.states.items():
            if (old := walk.history.states[name]) != new:
                states[label := walk.holder.label(name)] = old, new
                moves.append(f"{label}: {old or 'no state'} -> {new or 'no state'}")
        if walk.held_by:
            moves.append(f"back to {(agent := walk.holder.label(walk.held_by))}")
    renamed = former_paths(note).items()
    moves += (f"{'/'.join(was)} is now {'/'.join(path)}" for path, was in renamed)
    return Forecast(thread_id, "moved" if moves else "stays", ", ".join(moves), states, agent)
