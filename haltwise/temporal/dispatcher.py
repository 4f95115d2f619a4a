"""The driver in workflow code: effects become activities and timers, and outcomes the tape.

Temporal never retries these activities. An attempt is one effect, and the core decides on another.
"""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from datetime import timedelta
from typing import Any

from temporalio import exceptions, workflow
from temporalio.common import RawValue, RetryPolicy

from haltwise.budgets.errors import RunError
from haltwise.engine.core.call import Call
from haltwise.engine.effects import CallModel, Cut, Effect, Wait
from haltwise.engine.journal.codec import Json, dump_error
from haltwise.engine.journal.records import encode
from haltwise.states.errors import CheckpointError
from haltwise.temporal.registry import Registry
from haltwise.temporal.replica import Replica, signature
from haltwise.temporal.wire import EFFECT, pack, unpack

_PIECE = 400_000
"""Characters. A page has less than two pieces, and so fits a payload even with all escaped."""

_AT_ONCE = 1000
"""Temporal refuses a workflow more than 2,000 pending activities."""

_LOST, _SKIPPED = {"cut": Cut.LOST.value}, {"cut": Cut.SKIPPED.value}


class Dispatcher:
    """The driver of one run in a workflow.

    Attributes:
        activities: Those under way, by the number of their effect.
        changed: Something has happened since the last `settle`.
    """

    def __init__(self, registry: Registry, start: Json) -> None:
        self._id, self._limits = start["run"], registry.limits
        self._tape: list[str] = []
        self.replica = Replica(registry, self._append(start))
        self.activities: dict[int, asyncio.Future[Any]] = {}
        self._timers: dict[int, asyncio.Future[Any]] = {}
        self._finished: list[tuple[int, asyncio.Future[Any]]] = []
        self._lost: list[int] = []
        self._losses: Counter[object] = Counter()
        self._cancelled: set[int] = set()
        self._elapsed, self._since = self.replica.run.now, workflow.time()
        self.changed = True

    def note_change(self) -> None:
        self.changed = True

    # The tape.

    def write(self, kind: str, **fields: Any) -> None:
        self.replica.apply(self._append({"t": kind, "at": self._now(), **fields}))
        self.changed = True

    def _append(self, entry: Json) -> Json:
        """Gives the entry as other replicas will read it."""
        line = f"{encode(entry)}\n"
        self._tape += (line[at : at + _PIECE] for at in range(0, len(line), _PIECE))
        read: Json = json.loads(line)
        return read

    def page(self, position: int) -> Json:
        end, size = position, 0
        while end < len(self._tape) and size < _PIECE:
            size += len(self._tape[end])
            end += 1
        text = "".join(self._tape[position:end])
        return {"text": text, "next": end, "more": end < len(self._tape)}

    def nested(self, entry: Json) -> None:
        """An activity's code has started a run, or has stopped waiting for one."""
        if entry["effect"] in self.activities:
            self.write(entry.pop("t"), **entry)

    def fail(self, error: RunError) -> None:
        self.write("fail", error=dump_error(error))

    def _now(self) -> float:
        """The run's clock, which stands still while it is paused."""
        if self.replica.run.running:
            self._elapsed += workflow.time() - self._since
        self._since = workflow.time()
        return self._elapsed

    # Outcomes.

    def settle(self) -> None:
        """Take in what has ended, and end what the core no longer wants."""
        replica = self.replica
        while self._finished:
            number, done = self._finished.pop(0)
            if self.activities.pop(number, None):
                self._take_ending(number, done)
            elif self._timers.get(number) is done:
                del self._timers[number]
                self._end(number, {})
        while ending := self._next_to_end():
            self._end(*ending)
        for number in [n for n in self._timers if n not in replica.open or not replica.run.running]:
            self._timers.pop(number).cancel()
        for number, handle in self.activities.items():
            if replica.open[number].cancelled and number not in self._cancelled:
                self._cancelled.add(number)
                handle.cancel()
        self.changed = False

    def _next_to_end(self) -> tuple[int, Json] | None:
        """An effect that ends with no word from a worker."""
        for number, effect in self.replica.open.items():
            if number in self._lost:
                # Its runs go on first, so that the code finds them whole if it is entered again.
                if not any(child.running for child in self.replica.runs_of(number)):
                    self._lost.remove(number)
                    return number, self._loss(effect)
            elif isinstance(effect, Wait):
                if effect.cancelled:
                    return number, _SKIPPED
            elif number not in self.activities and effect.unwanted:
                return number, _SKIPPED
        return None

    def _end(self, number: int, record: Json) -> None:
        self.write("outcome", effect=number, **record)

    def _take_ending(self, number: int, done: asyncio.Future[RawValue]) -> None:
        """An activity has ended. If it never began, its effect stays open and is sent again."""
        effect = self.replica.open[number]
        self._cancelled.discard(number)
        if not (done.cancelled() or done.exception()):
            self._take_record(number, effect, unpack(done.result()))
        elif effect.cancelled:
            self._end(number, {"cut": Cut.INTERRUPTED.value})
        elif not _never_started(done):
            self._lost.append(number)
        elif any(self.replica.open[n].frame is effect.frame.episode.host for n in self.activities):
            message = (
                f"{effect.name} found no free activity slot in {self._limits.slot_wait} s, while "
                "the code that started its run holds one. Raise max_concurrent_activities."
            )
            self.fail(CheckpointError(message))
            self._end(number, _SKIPPED)

    def _take_record(self, number: int, effect: Effect, record: Json) -> None:
        if "refused" in record:
            self.fail(CheckpointError(record["refused"]))
            self._end(number, _SKIPPED)
        elif self.replica.ask_again(number, record.get("asked", ())) < record.get("unanswered", 0):
            self._lost.append(number)  # An answer came while the code was unwinding to wait for it.
        elif record != _SKIPPED:
            self._losses.pop((effect.frame, effect.name), None)
            self._end(number, record)

    def _loss(self, effect: Effect) -> Json:
        """The core repeats what is safe to repeat, so code that kills its worker needs a bound."""
        key = (effect.frame, effect.name)
        self._losses[key] += 1
        frame = effect.frame
        put_to_a_human = isinstance(frame, Call) and frame.effect is effect and not frame.idempotent
        if put_to_a_human or self._losses[key] < self._limits.losses:
            return _LOST
        error = RuntimeError(f"Its worker was lost {self._losses.pop(key)} times in a row.")
        return {"raised": dump_error(error)}

    # Effects.

    def dispatch(self, *, drain: bool) -> None:
        """With `drain`, start only what must end before the run can be dumped."""
        for number, effect in self.replica.open.items():
            if number in self.activities or number in self._timers or number in self._lost:
                continue
            if isinstance(effect, Wait):
                if self.replica.run.running:
                    timer = workflow.sleep(max(effect.until - self._now(), 0.001))
                    self._timers[number] = self._track(number, asyncio.create_task(timer))
                continue
            nested = effect.frame.episode.host is not None
            # No dump has async instructions, so the request that they were got for goes with them.
            instructed = isinstance(effect, CallModel) and effect.frame.stage.awaited_instructions
            can_wait = drain and effect.gated and not instructed
            if nested or not (can_wait or len(self.activities) >= _AT_ONCE):
                self.activities[number] = self._track(number, self._start(number, effect, nested))

    def _start(self, number: int, effect: Effect, nested: bool) -> asyncio.Future[Any]:
        ticket = {"run": self._id, "effect": number, "is": signature(effect)}
        if isinstance(effect, CallModel):
            ticket["cap"] = effect.request.max_output_tokens
        return workflow.start_activity(
            EFFECT,
            pack(ticket),
            result_type=RawValue,
            summary=effect.name[:80],
            retry_policy=RetryPolicy(maximum_attempts=1),
            heartbeat_timeout=timedelta(seconds=self._limits.heartbeat),
            schedule_to_start_timeout=timedelta(seconds=self._limits.slot_wait) if nested else None,
            # Temporal wants one. The effect's own is kept by the worker, from when the code begins.
            start_to_close_timeout=timedelta(days=365),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )

    def _track(self, number: int, future: asyncio.Future[Any]) -> asyncio.Future[Any]:
        def finished(done: asyncio.Future[Any]) -> None:
            self._finished.append((number, done))
            self.changed = True

        future.add_done_callback(finished)
        return future


def _never_started(done: asyncio.Future[Any]) -> bool:
    cause = None if done.cancelled() else getattr(done.exception(), "cause", None)
    unclaimed = exceptions.TimeoutType.SCHEDULE_TO_START
    return isinstance(cause, exceptions.TimeoutError) and cause.type == unclaimed
