"""One call to `Runner`, from claiming its thread to its result."""

from __future__ import annotations

import asyncio
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
import anyio.from_thread

from haltwise.budgets.errors import UsageError, describe
from haltwise.budgets.ledger import TIME_LIMITS
from haltwise.engine.beginning import host_of
from haltwise.engine.checkpointer import Checkpointer, Claim
from haltwise.engine.driver.launch import Launch
from haltwise.engine.driver.listeners import OBSERVERS, Feed, Immediate, Listener
from haltwise.engine.driver.loop import Driver
from haltwise.engine.driver.opening import Opening, in_memory, on_thread
from haltwise.engine.driver.storage import GRACE, Storage
from haltwise.engine.driver.tasks import task_group
from haltwise.engine.interrupts import Paused
from haltwise.engine.parent import Parent
from haltwise.engine.result import RunResult
from haltwise.engine.run import Run
from haltwise.providers.llm import user_code
from haltwise.states.callback import is_async
from haltwise.states.errors import CallbackError, CheckpointError, RunCancelled


async def execute(call: Launch) -> RunResult[Any]:
    call.find_parent_again()
    if parent := call.parent:
        if elsewhere := parent.forward(call):
            return call.deliver(await elsewhere)
        if parent.thread not in (None, threading.get_ident()):  # A thread with a loop of its own.
            return await anyio.to_thread.run_sync(block, call)
    execution = Execution(call)
    await execution.open()
    result = await execution.drive()
    if not execution.run.host:
        execution.driver.discard()
    return execution.finish(result)


def block(call: Launch) -> RunResult[Any]:
    """As `execute`, from sync code."""
    parent = call.parent
    ending: list[RunResult[Any] | Paused] = []

    async def attempt() -> None:
        try:
            ending.append(await execute(call))
        except Paused as pause:  # It is for the tool's own thread to raise.
            ending.append(pause)

    if parent and parent.thread == threading.get_ident():
        raise UsageError(
            f"{parent.name} is async, so a blocking run there would stop the run around it. "
            "Use `await Runner.arun(...)`."
        )
    if parent and parent.driver:
        host_of(parent.effect)  # Once the call has ended, its event loop may have too.
        anyio.from_thread.run(attempt, token=parent.driver.token)
    elif loop_is_running():
        with anyio.from_thread.start_blocking_portal() as portal:
            portal.call(attempt)
    else:
        asyncio.run(attempt())
    if isinstance(ending[0], Paused):
        raise ending[0]
    return ending[0]


def loop_is_running() -> bool:
    # anyio sees a loop only from inside a task, and a callback or a greenlet is in none.
    for probe in (asyncio.get_running_loop, anyio.lowlevel.current_token):
        with suppress(RuntimeError):
            probe()
            return True
    return False


def _guest_driver(root: Run[Any]) -> Driver:
    """Under a driver of the user's own. Runs may wait for each other, so a loop has only one."""
    token = anyio.lowlevel.current_token()
    return next((d for d in root.guest_drivers.values() if d.token == token), None) or Driver(root)


class Execution:
    """A `Run`, its driver and its listeners. What is wrong with the call is raised by `open`."""

    run: Run[Any]
    driver: Driver
    _pump: Feed | None = None

    def __init__(self, launch: Launch, feed: Feed | None = None) -> None:
        self.launch, self._streaming = launch, feed is not None
        self._listeners: list[Listener] = [feed] if feed else []
        if launch.on_event and is_async(launch.on_event):
            self._pump = Feed()
            self._listeners.append(self._pump)
        elif launch.on_event:
            self._listeners.append(Immediate(launch.on_event, self._listener_failed))

    async def open(self) -> None:
        launch = self.launch
        if launch.parent:
            self._join(launch.parent)
        elif launch.checkpointer and launch.thread_id:
            await self._open_thread(launch.checkpointer, launch.thread_id)
        else:
            self._begin(in_memory(launch), None)
        if self._listeners:
            self.driver.listen(self.run, self._listeners)

    async def _claim(self, store: Checkpointer, thread_id: str) -> Claim:
        budget = self.launch.options.budget
        seconds = budget.time_budget if budget else None
        with anyio.move_on_after(seconds and max(seconds, GRACE)):
            return await store.claim(thread_id)
        raise CheckpointError(
            f"The store did not answer within time_budget={seconds}. Nothing ran."
        )

    async def _open_thread(self, store: Checkpointer, thread_id: str) -> None:
        claim, closer = await self._claim(store, thread_id), None
        try:
            opening = await on_thread(self.launch, store, thread_id, claim.records)
            if opening.closes:
                closer = Execution(replace(self.launch, given=self.launch.quiet()))
            (closer or self)._begin(opening, claim)
        except BaseException:
            with anyio.move_on_after(GRACE, shield=True):
                await claim.release()
            raise
        if closer:  # The message has rejected all that the paused prompt was waiting for.
            closer.driver.listen(closer.run, closer._listeners)
            ended = await closer.drive()
            if isinstance(ended.error, CheckpointError):
                raise ended.error
            await self._open_thread(store, thread_id)

    def _begin(self, opening: Opening, claim: Claim | None) -> None:
        run = opening.run
        observers = []
        for make in OBSERVERS:
            if observer := make(run):
                observers.append(observer)
                self._listeners.append(Immediate(observer.on_event, self._listener_failed))
        self.run, self.driver = run, Driver(run, claim, observers)
        if self._listeners or run.sinks:
            run.listen(tuple(each.events for each in self._listeners), self._streaming)
        opening.first_step()

    def _join(self, parent: Parent) -> None:
        launch = self.launch
        if type(parent) is not Parent or parent.thread not in (None, threading.get_ident()):
            raise UsageError(
                f"A run inside {parent.name} cannot be streamed, away from the event loop of the "
                "run around it. Use Runner.arun or Runner.run."
            )
        host = host_of(parent.effect)
        if launch.checkpointer or launch.answers is not None:
            raise UsageError(
                f"A run inside {host.name} is part of the run around it, and is stored and resumed "
                "with that. Give it no checkpointer and do not resume it by itself, or make it "
                "separate work with parent=None."
            )
        root: Any = host.core.root
        self.driver = driver = parent.driver or _guest_driver(root)
        driver.require_open()
        driver.tick()
        sinks = tuple(each.events for each in self._listeners)
        try:
            self.run = Run.join(
                parent.effect, launch.target, launch.prompt, launch.options, sinks, self._streaming
            )
        except CheckpointError as misfit:
            (driver.storage.give_up if driver.storage else driver.fail)(misfit)
            raise
        finally:
            driver.react()
        if not parent.driver:
            root.note_guest(self.run, driver)

    async def drive(self) -> RunResult[Any]:
        run, driver = self.run, self.driver
        storage = None if run.host else driver.storage
        outside = user_code.get() and user_code.set(None)
        watching = driver.watch(lambda each: each.around_run(run)) if driver.observers else None
        try:
            try:
                for listener in self._listeners if run.host else ():
                    listener.deliver()  # What it had before they were known to the driver.
                await (self._drive_and_pump(self._pump) if self._pump else driver.drive(run))
                if run.host:
                    await self._wait_for_siblings()
                elif run.closing:
                    run.kill()
                    driver.react()
                result = run.result_as(None)
                if storage:
                    run.summarise(result)
                    if run.core.forks:
                        await self._tell_forks(result)
            except BaseException:
                if storage:  # Like a crash, this leaves the thread to be resumed.
                    await storage.close("running", cancelled=True)
                raise
            return self._resumable(await self._stored(storage, result) if storage else result)
        finally:
            if watching:
                watching.close()
            if outside:
                user_code.reset(outside)
            driver.leave(run)

    async def _tell_forks(self, result: RunResult[Any]) -> None:
        """If this fails, the forks take the calls that it would have told of to be in doubt."""
        hurried = self.run.cancelled or getattr(result.error, "budget", None) in TIME_LIMITS
        with anyio.move_on_after(GRACE if hurried else 10 * GRACE), suppress(CheckpointError):
            await self.run.core.forks.tell()

    async def _stored(self, storage: Storage, result: RunResult[Any]) -> RunResult[Any]:
        run, driver = self.run, self.driver
        if getattr(result.error, "budget", None) in TIME_LIMITS:
            driver.hurry()
        if not await storage.close(result.status) and result.status in ("completed", "paused"):
            driver.fail(
                CheckpointError(
                    "The store had not confirmed the run's last step when the run was cancelled or "
                    "its time_budget ran out. Resume the thread once the store answers."
                )
            )
        if run.machine.error is result.error:
            return result
        await driver.drive(run)  # A paused run has a stop to see to.
        return run.result_as(None)

    def _resumable(self, result: RunResult[Any]) -> RunResult[Any]:
        goes_on = result.status == "paused" or (result.error and self.launch.checkpointer)
        if goes_on and not self.run.host:
            result._go_on_from(self.launch.to_go_on(self.run))
        return result

    def cancel(self) -> None:
        if self.run.busy:
            self.driver.tick()
            self.run.cancel()
            self.driver.react()
        elif not self.run.host:  # It has paused or ended, and is only being stored.
            self.driver.hurry()

    async def _drive_and_pump(self, feed: Feed) -> None:
        call: Any = self.launch.on_event

        async def pump() -> None:
            try:
                while event := await feed.next():
                    await call(event)
            except Exception as error:
                feed.discard()
                self._listener_failed(error)

        async with task_group() as group:
            group.start_soon(pump)
            await self.driver.drive(self.run)
            feed.close()
        await self.driver.drive(self.run)  # If the callback failed late, there is a stop to see to.

    async def _wait_for_siblings(self) -> None:
        """The code unwinds for a pause only when none of the runs that it started can go on."""
        machine, guests = self.run.machine, self.run.host.guests
        if not machine.finished:
            await anyio.lowlevel.checkpoint()  # Those started beside it may not have joined yet.
        while not machine.finished and guests.any_busy():
            await self.driver.changed.wait()
            self.driver.require_open()

    def finish(self, result: RunResult[Any]) -> RunResult[Any]:
        """What the caller gets. Code inside a run cannot go on from a pause or an outer stop."""
        host = self.run.host
        if host and result.status == "paused":
            raise Paused
        if host and host.stopping and result.status == "cancelled":
            raise RunCancelled(f"The run around {host.name} is stopping.")
        return self.launch.deliver(result)

    def _listener_failed(self, raised: Exception) -> None:
        self.run.fail(CallbackError(f"on_event raised {describe(raised)}").caused_by(raised))
        self.driver.react()
