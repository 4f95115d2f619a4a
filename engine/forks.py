"""Forks of a thread, and the log through which they share one set of claims and doubts.

The log is a thread of the store that no listing shows. Each of its lines is the latest word on one
call. Before a call starts, its thread takes the log, reads what is new, and adds that call. So two
forks can never both start what only one may, and deleting a thread gives none of its claims back.
"""

from __future__ import annotations

import json
import os
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import anyio

from haltwise.budgets.errors import UsageError
from haltwise.engine.content import digest
from haltwise.engine.core.call import Call
from haltwise.engine.core.step import Core
from haltwise.engine.doubts import Doubt
from haltwise.engine.journal.calls import Calls
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.entries import FORKS, Entry, Stored
from haltwise.engine.journal.records import SCREENING, encode, reading
from haltwise.engine.journal.thread import ENDED, FORK_LOG, Thread
from haltwise.states.errors import CheckpointError, ThreadConflict

# The contract of a store imports this module, so its types cannot be named here.
Checkpointer: TypeAlias = Any
Claim: TypeAlias = Any

_UNDER_WAY = ("running", "repeating")
_PATIENCE = 30
"""Seconds to wait for the log. Whoever has it makes one read and one write."""


async def fork(store: Checkpointer, thread_id: str, to: str, prompts: int | None) -> None:
    """See `Checkpointer.fork`. After a crash between its three writes, it can be called again."""
    if to == thread_id:
        raise ThreadConflict(f"There is a thread {to!r} already. Fork to a new id.")
    async with _claimed(store, thread_id) as source, _claimed(store, to) as copy:
        thread = Thread(source.records)
        if not source.records:
            raise CheckpointError(f"There is no thread {thread_id!r}.")
        if copy.records:
            raise ThreadConflict(f"There is a thread {to!r} already. Fork to a new id.")
        kept = thread.prompts[: _count(thread, prompts)]
        if thread.fork:
            holder = thread.fork["holder"]
        else:
            holder = f"{thread.prompts[0].run_id}-{thread_id}"
            mark = _mark(holder)
            with reading():
                lines = [encode(_line(mark, thread_id, *each)) for each in _calls_of(thread)]
            async with _claimed(store, _log_id(holder), wait=True) as log:
                await log.append(len(log.records), lines or [encode({})], "completed")
            status = thread.prompts[-1].status
            status = "running" if status == "interrupted" else status
            await source.append(len(source.records), [encode(mark)], status)
        end = thread.prompts[len(kept)].line if len(kept) < len(thread.prompts) else None
        lines = [each for each in source.records[:end] if each != SCREENING]
        copied: Json = {"copied": len(kept)}
        latest = thread.forked_under or thread.outline
        if not kept or kept[-1].outline != latest:
            copied["outline"] = latest
        await copy.append(
            0,
            [*lines, encode(_mark(holder) | copied)],
            kept[-1].status if kept else "completed",
        )


async def share_doubts(store: Checkpointer, thread_id: str, thread: Thread, doubts: Any) -> None:
    """Abandoning the thread's prompt is about to leave these, as stored."""
    if not (thread.fork and doubts):
        return
    mark, shared = thread.fork, {each.key: each.shared for each in thread.entries()}
    async with _claimed(store, _log_id(mark["holder"]), wait=True) as log:
        with reading():
            said = filter(None, map(json.loads, log.records))
            last_by = {each["call"]["key"]: each["by"][0] for each in said}
        lines = [
            encode(_line(mark, thread_id, call, "doubted", shared.get(call.key, ())))
            for call in map(Doubt.load, doubts)
            if last_by.get(call.key, mark["member"]) == mark["member"]  # A fork knows better.
        ]
        if lines:
            await log.append(len(log.records), lines, "completed")


def _count(thread: Thread, prompts: int | None) -> int:
    every = len(thread.prompts)
    ended = sum(each.status in ENDED for each in thread.prompts)
    if prompts is None:
        return ended
    if type(prompts) is not int or not 0 <= (every + prompts if prompts < 0 else prompts) <= ended:
        raise UsageError(
            f"prompts={prompts!r} cannot be copied: {ended} of the thread's {every} have ended."
        )
    return every + prompts if prompts < 0 else prompts


def _mark(holder: str) -> Json:
    """A thread's id may be used again after a delete, so the log knows it as a random `member`."""
    return {"t": "fork", "holder": holder, "member": os.urandom(8).hex()}


def _log_id(holder: str) -> str:
    return FORK_LOG + digest(holder) + holder[:16]


def _calls_of(thread: Thread) -> Iterator[tuple[Doubt, str, Sequence[Any]]]:
    doubts, last = dict(thread.carry().doubts), thread.prompts[-1]
    if last.status not in ENDED:
        calls = Calls(last.read(), last.run_id, doubts)
        doubts = calls.doubts | {each.key: each for each in calls.open.values()}
    for entry in thread.entries():
        if entry.key in doubts:
            yield doubts.pop(entry.key), "doubted", entry.shared
        elif entry.key and entry.agent is not None:
            call = Doubt(entry.key, entry.name, entry.path, entry.given.text, agent=entry.agent)
            yield call, "ended", entry.shared
    yield from ((each, "doubted", ()) for each in doubts.values())


def _line(mark: Json, thread_id: str, call: Doubt, status: str | None, shared: Any) -> Json:
    """`status` is "running", "doubted", "repeating" (both), "ended", or None for no effect."""
    by, call = [mark["member"], thread_id], replace(call, place=None)  # It moved no other's table.
    return {"by": by, "status": status, "call": call.dump(), "shared": shared}


def _is_doubt(line: Json) -> bool:
    return line["status"] in ("doubted", "repeating")


@asynccontextmanager
async def _claimed(store: Checkpointer, name: str, *, wait: bool = False) -> AsyncIterator[Claim]:
    deadline, nap = anyio.current_time() + _PATIENCE, 0.001
    while True:
        try:
            claim = await store.claim(name)
            break
        except ThreadConflict:
            if not wait or anyio.current_time() > deadline:
                raise
        await anyio.sleep(nap := min(2 * nap, 0.05))
    try:
        yield claim
    finally:
        with anyio.move_on_after(1, shield=True):
            await claim.release()


class ForkLog:
    """One run's view of its thread's log.

    Attributes:
        holder: What holds the keys with `scope="store"`, for the thread and all of its forks.
        for_rows: The doubts that a fork has settled, and that stand only for this thread's table.
        position: How many of the log's lines it has read.
    """

    def __init__(self, store: Checkpointer, thread_id: str, mark: Json, core: Core) -> None:
        self._store, self._thread_id, self._mark, self._core = store, thread_id, mark, core
        self.holder, self.position = mark["holder"], 0
        self._entries = {each.key: each for each in core.record.earlier}
        self._calls: dict[str, Call] = {}
        self.for_rows: set[str] = set()
        self._heard_at: dict[str, int] = {}
        """Where the log last has a fork's word that each call may have had its effect."""
        self._unsettled: dict[str, Json] = {}
        """The last line of each call of which there may be more to say."""

    async def read(self) -> None:
        lines = await self._store.records(_log_id(self.holder))
        if not lines:
            raise CheckpointError(
                "The store has lost the log that this thread and its forks share."
            )
        # The log lacks a call only if it was found to have had no effect before the first fork.
        for key in self._core.doubts.keys() - await self._take(lines):
            self._learn(Doubt(key, "", ()), None, ())

    async def announce(self, call: Call) -> bool:
        """Add a call that is about to start, unless what is new in the log forbids it."""
        async with _claimed(self._store, _log_id(self.holder), wait=True) as log:
            await self._take(log.records)
            if call.would_repeat() or not call.may_begin():
                return False
            lines, self._calls[call.idempotency_key] = self._changes(), call
            status = "repeating" if call.repeats or call.key else "running"
            await self._write(log, [*lines, self._line(call.as_doubt(), status, call.entry)])
        return True

    @property
    def has_untold_doubts(self) -> bool:
        said = (self._unsettled.get(key) for key in self._core.doubts if key in self._calls)
        return any(line and line["status"] == "running" for line in said)

    async def tell(self) -> None:
        """Say what has become of this run's calls. Until then, they count as having had effects."""
        if self._changes():
            async with _claimed(self._store, _log_id(self.holder), wait=True) as log:
                await self._take(log.records)
                await self._write(log, self._changes())

    def has_tried(self, key: str, *, since: int) -> bool:
        """Whether a fork is making that call, has ended it, or has tried since that `position`."""
        is_known = key in self.for_rows or self._heard_at.get(key, -1) >= since
        return is_known or self._is_a_forks(self._unsettled.get(key))

    # Reading.

    def _is_own(self, line: Json) -> bool:
        return bool(line["by"][0] == self._mark["member"])

    def _is_a_forks(self, line: Json | None) -> bool:
        """Whether it is about an attempt that a fork has under way."""
        return line is not None and line["status"] in _UNDER_WAY and not self._is_own(line)

    async def _take(self, lines: Sequence[str]) -> Collection[str]:
        """Gives the keys of the calls that the new lines are about."""
        with reading():
            latest: dict[str, Json] = {}
            for at, line in enumerate(map(json.loads, lines[self.position :]), self.position):
                if line:
                    latest[line["call"]["key"]] = line
                    if line["status"] and not self._is_own(line):
                        self._heard_at[line["call"]["key"]] = at
            self.position = len(lines)
            for key, line in latest.items():
                self._note(key, line)
                if not self._is_own(line) or _is_doubt(line) or key not in self._entries:
                    self._learn_from(line)
        for line in list(self._unsettled.values()):
            if self._is_a_forks(line) and not await self._is_running(line["by"][1]):
                line["status"] = "doubted"
                self._learn_from(line)
        return latest.keys()

    def _note(self, key: str, line: Json) -> None:
        self._unsettled.pop(key, None)
        # A human may have told a fork that a call never ran, while this run was repeating it.
        if line["status"] != "ended" and (line["status"] or key in self._calls):
            self._unsettled[key] = line

    async def _is_running(self, thread_id: str) -> bool:
        try:
            async with _claimed(self._store, thread_id):
                return False
        except ThreadConflict:
            return thread_id != self._thread_id

    def _learn_from(self, line: Json) -> None:
        """Of its own calls, this thread's journal knows whether one that was to start did."""
        call, status = Doubt.load(line["call"]), "doubted" if _is_doubt(line) else line["status"]
        entry = self._entries.get(call.key)
        known = call.key in self._core.doubts or (entry and entry.status == "ok")
        if not self._is_own(line) or status == "ended" or (status == "doubted" and not known):
            self._learn(call, status, line["shared"])

    def _learn(self, call: Doubt, status: str | None, shared: Any) -> None:
        core, entry = self._core, self._entries.get(call.key)
        doubt = core.doubts.get(call.key)
        if doubt and doubt.place and status == "ended":  # This thread's rows have yet to hear.
            self.for_rows.add(call.key)
        elif status != "doubted" or not doubt:
            core.learn(call.key, call if status == "doubted" else None)
        if status is None:
            if entry and entry.status not in ("running", "ok"):
                core.record.drop(entry)
            return
        if call.arguments is not None and not (entry and entry.status):
            entry = Entry(call.name, call.agent or "", Stored(text=call.arguments), FORKS)
            entry.start(call.key)
            entry.share(shared)
            self._entries[call.key] = entry
            core.record.added.append(entry)
        if entry and (entry.owner == FORKS or entry.status == "unknown"):
            entry.end("withheld" if status == "ended" else "unknown")

    # Writing.

    def _changes(self) -> list[Json]:
        core, lines = self._core, []
        for key in {**self._unsettled, **core.doubts}:
            said, entry = self._unsettled.get(key), core.record.find(key)
            if self._is_a_forks(said) or (key in self.for_rows and not said):
                continue
            status = self._status_of(key, entry)
            if not said or said["status"] != status:
                call = core.doubts.get(key) or Doubt.load(self._unsettled[key]["call"])
                lines.append(self._line(call, status, entry))
        return lines

    def _status_of(self, key: str, entry: Entry | None) -> str | None:
        call = self._calls.get(key)
        if key in self._core.doubts:
            return "repeating" if call and call.announced and not call.finished else "doubted"
        if (call and not call.finished) or (entry and entry.status == "running"):
            return "running"
        return "ended" if entry else None

    def _line(self, call: Doubt, status: str | None, entry: Entry | None) -> Json:
        if entry:
            self._entries[call.key] = entry
        return _line(self._mark, self._thread_id, call, status, entry.shared if entry else ())

    async def _write(self, log: Claim, lines: Sequence[Json]) -> None:
        if lines:
            await log.append(self.position, [*map(encode, lines)], "completed")
            self.position += len(lines)
        for line in lines:
            self._note(line["call"]["key"], line)
