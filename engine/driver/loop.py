"""The anyio driver: it performs effects and reports their outcomes, and decides nothing.

A worker performs one effect after another. While a run has one effect at a time, the caller's own
task is the worker. A task group opens only when effects really overlap.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from itertools import count
from typing import Any

import anyio
from anyio.lowlevel import current_token

from haltwise.engine.checkpointer import Claim
from haltwise.engine.driver.accounts import Reservation, cut_off
from haltwise.engine.driver.lane import Lane
from haltwise.engine.driver.listeners import BUFFER, Listener, Observer
from haltwise.engine.driver.perform import perform
from haltwise.engine.driver.storage import GRACE, Notice, Storage
from haltwise.engine.driver.tasks import task_group, within
from haltwise.engine.effects import (
    CallModel,
    Cut,
    Deadline,
    Effect,
    Outcome,
    Raised,
    Returned,
    RunCode,
    Wait,
)
from haltwise.engine.parent import Parent, follow_threads
from haltwise.engine.run import Run
from haltwise.providers.deltas import Delta, OnDelta
from haltwise.states.errors import CheckpointError, RunCancelled

_SKIPPED = Cut.SKIPPED

_YIELD_EVERY = 128
"""Effects. A run whose model and tools never wait still lets other tasks run, and be cancelled."""


class Driver:
    """What serves one tree of runs, on one event loop.

    Attributes:
        changed: It is sent after each step, and when a listener has made room.
        _listeners: Those of the outermost run.
        _nested_listeners: Those of each nested run that has any.
        _reservations: Those that were asked for ahead of requests that are about to be sent.
    """

    def __init__(
        self, root: Run[Any], claim: Claim | None = None, observers: Sequence[Observer] = ()
    ) -> None:
        follow_threads()
        self.root, self.core = root, root.core
        self.token, self.thread = current_token(), threading.get_ident()
        self._listeners: list[Listener] = []
        self._nested_listeners: dict[Run[Any], Sequence[Listener]] = {}
        self.observers = observers
        self.changed, self._performed = Notice(), count()
        self._backend: Any = self.token.backend_class
        native: Any = self.token.native_token
        self._on_asyncio = isinstance(native, asyncio.AbstractEventLoop)
        self._clock: Callable[[], float] = native.time if self._on_asyncio else anyio.current_time
        self._epoch = self._clock() - self.core.now
        self._running: dict[Effect, anyio.CancelScope] = {}
        self._reservations: dict[Effect, Reservation] = {}
        self._lanes: dict[Run[Any], Lane] = {}
        self._dropped: list[Run[Any]] = []
        self._closed = False
        self.storage: Storage | None = None
        if claim and self.core.journal:
            self.storage = Storage(claim, self.core.journal, self.fail, self.changed, self._unblock)

    def listen(self, run: Run[Any], listeners: Sequence[Listener]) -> None:
        if run.host:
            self._nested_listeners[run] = listeners
        else:
            self._listeners += listeners
        for listener in listeners:
            listener.tell_of_room(self.changed.send)

    def leave(self, run: Run[Any]) -> None:
        """Its caller has its result, or has gone."""
        if run.host:
            self._nested_listeners.pop(run, None)
            self.root.forget_guest(run)
        else:
            self._listeners.clear()

    async def drive(self, run: Run[Any]) -> None:
        """Perform the run's effects until it has ended or paused."""
        lane = Lane(run)
        if self.storage and run is self.root:
            self.storage.hurry(self._epoch + run.machine.scope.deadline)
        try:
            self.react()
            await self._work(lane)
            if run.busy:
                await self._drive_concurrently(lane)
            self.require_open()
        except BaseException:
            self.tick()
            run.drop()
            if run.host is None:
                self._close()
            elif not self._closed:
                if self.storage:
                    self._dropped.append(run)
                self.core.catch_up()
                self.react()
            raise

    async def _unblock(self) -> bool:
        """End the runs that tools have cancelled, whose guardrails will give no verdict.

        This is not done at once: if the whole tree is being cancelled, a resume goes on with them.
        """
        if not self._dropped:
            return False
        await self._backend.checkpoint()
        self.tick()
        while self._dropped and not self._closed:
            self._dropped.pop(0).kill()
        self._dropped.clear()
        self.react()
        return True

    def _close(self) -> None:
        """The caller has gone. Runs that tools started in other tasks must not go on without it."""
        self._closed = True
        for scope in self._running.values():
            scope.cancel()
        for lane in self._lanes.values():
            lane.idle.set()
        self.changed.send()

    def discard(self) -> None:
        """The run has its result. With no cycles it is freed at once, which is quicker."""
        if self.storage is None or self.storage.is_closed:
            self.storage = None
            self.root.discard()

    def require_open(self) -> None:
        if self._closed:
            raise RunCancelled("The run around this one has been cancelled.")

    async def _drive_concurrently(self, lane: Lane) -> None:
        self._lanes[lane.run] = lane
        try:
            async with task_group() as group:
                lane.open(group)
                lane.hire(self._work)
                await lane.idle.wait()
                if self.storage:
                    await self.storage.rest()
                group.cancel_scope.cancel()  # Only deadlines can be left.
        finally:
            del self._lanes[lane.run]
        lane.run.requeue()

    # After each step.

    def tick(self) -> None:
        """Bring the core's clock up to date, for a step that no outcome brings about."""
        self.core.tick(self._clock() - self._epoch)

    def hurry(self) -> None:
        if self.storage:
            self.storage.hurry(self._clock())

    def fail(self, error: CheckpointError) -> None:
        self.root.fail(error)
        self.react()

    def react(self, own: Lane | None = None) -> None:
        """Carry out what the core has just asked for. `own` has a worker that is about to look."""
        core = self.core
        while core.to_cancel:
            if scope := self._running.get(core.to_cancel.pop()):
                scope.cancel()
        for listener in self._listeners:
            listener.deliver()
        if self._lanes:
            self._wake(self.root, own)
        while core.stepped:
            run = core.stepped.popitem()[0]
            self._deliver_nested(run)
            self._wake(run, own)
        if self.storage and self.root.cancelled:
            self.hurry()
        if self.changed.awaited:
            self.changed.send()

    def look_again(self) -> None:
        """From any thread: another driver has taken steps, which may have stopped or freed runs."""

        def catch_up() -> None:
            self.core.to_cancel.extend(each for each in self._running if each.cancelled)
            self.core.stepped.update(dict.fromkeys((*self._lanes, *self._nested_listeners)))

        self.announce(catch_up, self.root)

    def _deliver_nested(self, run: Any) -> None:
        """Its events go to the runs around it too."""
        while run.host and self._nested_listeners:
            for listener in self._nested_listeners.get(run, ()):
                listener.deliver()
            run = run.host.episode

    def _wake(self, run: Run[Any], own: Lane | None) -> None:
        lane = self._lanes.get(run)
        if lane and not run.busy:
            lane.idle.set()
        elif lane and lane is not own and run.ready:
            lane.hire(self._work)

    # Workers.

    def _take(self, lane: Lane) -> Effect | None:
        run = lane.run
        if self._closed:
            self.require_open()
        while run.ready and run.busy and (lane.group or len(run.pending) == 1):
            effect = run.ready.pop(0)
            if not effect.cancelled:
                if run.ready:
                    lane.hire(self._work)
                return effect
        return None

    async def _work(self, lane: Lane) -> None:
        task = asyncio.current_task() if self._on_asyncio else None
        cancelling = task.cancelling() if task else 0
        run = lane.run
        effect = self._take(lane)
        while effect is not None:
            outcome: Outcome | None
            # One scope serves effect after effect, until one of them is cancelled or raises.
            with self._backend.create_cancel_scope() as scope:
                while effect is not None:
                    self._running[effect] = scope
                    outcome = _SKIPPED
                    if not next(self._performed) % _YIELD_EVERY:
                        await self._backend.checkpoint()
                    frame = effect.frame
                    if self.storage or frame.sinks or frame.stopping:
                        admitted = await self._admit(run, effect)
                    else:
                        admitted = run.begin(effect)
                    if admitted:
                        outcome = None
                        outcome = await self._perform(effect, scope, task)
                    if type(outcome) is Raised or scope.cancel_called:
                        break
                    if task is not None and task.cancelling() > cancelling:
                        break
                    self._report(lane, effect, outcome)
                    effect = self._take(lane)
            if effect is None:
                break
            if isinstance(outcome, Returned):
                self._report(lane, effect, outcome)
            # Cancellation from outside goes on, even if the user's code swallowed it.
            await self._backend.checkpoint_if_cancelled()
            self.require_open()
            if task and task.cancelling() > cancelling:
                raise asyncio.CancelledError
            if outcome is None or (scope.cancel_called and isinstance(outcome, Raised)):
                outcome = cut_off(effect, Cut.INTERRUPTED if effect.cancelled else Cut.TIMED_OUT)
            self._report(lane, effect, outcome)
            effect = self._take(lane)
        if self.storage and lane.group and lane.run.busy:
            await self.storage.flush()

    def _report(self, lane: Lane, effect: Effect, outcome: Outcome) -> None:
        self._running.pop(effect, None)
        self.core.step(effect, outcome, self._clock() - self._epoch)
        for observer in self.observers:
            observer.on_outcome(effect, outcome)
        self.react(lane)

    async def _admit(self, run: Run[Any], effect: Effect) -> bool:
        """Wait for the consumer and the store. False if the effect must not begin after all."""
        if self.core.forks and self.core.forks.has_untold_doubts:
            # If this fails, they are told later.
            with anyio.move_on_after(GRACE), suppress(CheckpointError):
                await self.core.forks.tell()
        if effect.gated and effect.frame.sinks:
            await self._room(effect)
        if not run.begin(effect):
            return False
        if self.storage and isinstance(effect, CallModel):
            if effect.gated and effect.frame.core.journal.holds_back:
                # It reserves on accounts only afterwards, as the judge may need that room.
                effect.wait_for("verdict")
                admitted = await self._store_journal(effect)
                effect.wait_for(None)
                return admitted
            if effect.frame.scope.accounts:
                reservation = Reservation(effect)
                if admitted := await reservation.ask_during(partial(self._store_journal, effect)):
                    self._reservations[effect] = reservation
                return admitted
        return await self._store_journal(effect)

    async def _store_journal(self, effect: Effect) -> bool:
        if self.storage and not isinstance(effect, Deadline):
            if not effect.gated:
                await self.storage.flush()
            elif not await self.storage.catch_up():
                return False
            await self._backend.checkpoint_if_cancelled()
        return not (effect.frame.stopping and effect.unwanted)

    async def _room(self, effect: Effect) -> None:
        while not effect.cancelled and max(map(len, effect.frame.sinks)) >= BUFFER:
            if self.storage:
                await self.storage.flush()
            if not effect.cancelled and max(map(len, effect.frame.sinks)) >= BUFFER:
                await self.changed.wait()

    def _perform(self, effect: Any, scope: anyio.CancelScope, task: object) -> Awaitable[Outcome]:
        work: Any
        if isinstance(effect, RunCode):
            work = perform(effect, Parent(effect, self, self.thread), None, task)
        elif isinstance(effect, CallModel):
            on_delta = OnDelta(partial(self._on_delta, effect)) if effect.stream else None
            work = perform(effect, None, on_delta, None, self._reservations.pop(effect, None))
        else:
            work = self._sleep(effect)
        if effect.timeout:
            work = within(work, scope, self._clock() + effect.timeout, effect.gated)
        return self._watched(effect, work) if self.observers else work

    async def _watched(self, effect: Effect, work: Awaitable[Outcome]) -> Outcome:
        with closing(self.watch(lambda each: each.around(effect))):
            return await work

    async def _sleep(self, wait: Wait) -> Outcome:
        await anyio.sleep_until(self._epoch + wait.until)
        self.core.tick(wait.until)
        return Returned()

    def watch(self, enter: Callable[[Observer], AbstractContextManager[object]]) -> ExitStack:
        stack = ExitStack()
        for observer in self.observers:
            stack.enter_context(enter(observer))
        return stack

    def announce(self, emit: Callable[[], None], run: Any) -> None:
        """From any thread: call `emit` on the event loop, and deliver its events. Never waits."""

        def on_loop() -> None:
            emit()
            self._deliver_nested(run)
            self.react()

        native: Any = self.token.native_token
        if threading.get_ident() == self.thread:
            on_loop()
            return
        with suppress(RuntimeError):  # The event loop has closed.
            (native.call_soon_threadsafe if self._on_asyncio else native.run_sync_soon)(on_loop)

    async def _on_delta(self, effect: CallModel, delta: Delta) -> None:
        effect.on_text(delta)
        for observer in self.observers:
            observer.on_chunk(effect)
        for listener in self._listeners:
            listener.deliver()
        self._deliver_nested(effect.frame.episode)
        for sink in effect.frame.text_sinks:
            if len(sink) >= BUFFER:
                await self._room(effect)
