"""The thread that does a store's I/O, for any number of event loops.

Jobs run in the order in which they were submitted, and always to their end: cancelling the task
that awaits one only stops the waiting. So a release that follows a cancelled append or claim still
comes after it.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

import anyio
from anyio.lowlevel import current_token

from haltwise.engine.event_loops import asyncio_loop

_EXIT_TIMEOUT = 5
"""Seconds that the interpreter's exit waits for a store's jobs."""
_LINGER = 0.02
"""Seconds for which jobs that can wait do so, for one to share their commit with."""


class Job:
    """A task for the worker, and then its `value` or `error`."""

    __slots__ = ("can_wait", "done", "error", "notify", "task", "value")

    def __init__(
        self, task: Any, notify: Callable[[], object] | None = None, *, can_wait: bool = False
    ) -> None:
        self.task, self.notify, self.can_wait, self.done = task, notify, can_wait, False
        self.value: Any = None
        self.error: Exception | None = None

    def succeed(self, value: Any) -> None:
        self.value, self.error = value, None

    def fail(self, error: Exception) -> None:
        self.error = error

    def put_off(self) -> None:
        """That is done only once."""
        self.can_wait = False

    def finish(self) -> None:
        self.done = True
        if self.notify:
            with suppress(RuntimeError):  # Its event loop has closed.
                self.notify()


class Worker(ABC):
    """A queue of jobs, and the thread that does them, which starts with the first.

    The abstract methods never run concurrently.

    Attributes:
        _wake: True has the thread do the waiting jobs. False has it start `_lingering`.
        _lingering: It will look for jobs within `_LINGER`, so one that can wait need not wake it.
    """

    def __init__(self) -> None:
        self._reset()
        with _registry:
            _workers.add(self)

    def _reset(self) -> None:
        self._jobs: deque[Job] = deque()
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._lingering = False
        self._busy, self._unstarted = threading.Lock(), threading.Lock()
        self._stopping, self._stopped = False, threading.Event()

    @abstractmethod
    def perform(self, jobs: Sequence[Job]) -> None:
        """Give each of the waiting jobs its value or error, in order."""

    @abstractmethod
    def put_off(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """Those of the waiting jobs that are better done with the next ones."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection and end its claims. A later job may open it again."""

    @abstractmethod
    def before_fork(self) -> None:
        """Close what must not be open in two processes."""

    @abstractmethod
    def in_child(self) -> None:
        """Forget what was inherited, and leave the parent's use of it undisturbed."""

    async def run(self, task: Any) -> Any:
        if loop := asyncio_loop():
            future = loop.create_future()
            self.submit(job := Job(task, partial(loop.call_soon_threadsafe, _resolve, future)))
            await future
        else:
            trio: Any = current_token().native_token
            done = anyio.Event()
            self.submit(job := Job(task, partial(trio.run_sync_soon, done.set)))
            await done.wait()
        if job.error:
            raise job.error
        return job.value

    async def result(self, job: Job) -> Any:
        """The value of a job that has been submitted."""
        if not job.done:
            await self.run(lambda: None)
        if job.error:
            raise job.error
        return job.value

    def submit(self, job: Job) -> None:
        if self._unstarted.acquire(blocking=False):
            try:
                threading.Thread(target=self._serve, name="haltwise-store", daemon=True).start()
            except RuntimeError:
                self._unstarted.release()
                raise
        self._jobs.append(job)
        if not (job.can_wait and self._lingering):
            self._wake.put(not job.can_wait)

    def stop(self) -> None:
        """End the thread once its jobs are done. This is safe to call from a finalizer."""
        self._stopping = True
        self._wake.put(True)

    def finish(self, timeout: float) -> None:
        """Wait for the jobs so far, even those that nobody awaits any more, and then close."""
        if self._unstarted.locked():
            done = self._stopped if self._stopping else threading.Event()
            self.submit(Job(self.close, done.set))
            done.wait(timeout)

    def _serve(self) -> None:
        while self._jobs or not self._stopping:
            if not self._stopping:
                self._sleep()
            self._serve_waiting()
        with self._busy:
            self.close()
        self._stopped.set()

    def _sleep(self) -> None:
        try:
            while not self._wake.get(timeout=_LINGER if self._lingering else None):
                self._lingering = True
        except Empty:
            self._lingering = False
        while not self._wake.empty():
            self._wake.get()

    def _serve_waiting(self) -> None:
        jobs = [self._jobs.popleft() for _ in range(len(self._jobs))]
        if later := self.put_off(jobs):
            self._lingering = True
            for job in reversed(later):
                job.put_off()
                jobs.remove(job)
                self._jobs.appendleft(job)
        with self._busy:
            self.perform(jobs)
        for job in jobs:
            job.finish()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.cancelled():
        future.set_result(None)


_workers: WeakSet[Worker] = WeakSet()
_registry = threading.Lock()
_forking: list[Worker] = []


def _before_fork() -> None:
    """A fork waits for the jobs under way, so that no child inherits half of one."""
    _registry.acquire()
    for worker in list(_workers):
        worker._busy.acquire()
        _forking.append(worker)
        worker.before_fork()


def _after_fork(*, child: bool) -> None:
    while _forking:
        worker = _forking.pop()
        worker._busy.release()
        if child:
            worker._reset()
            worker.in_child()
    _registry.release()


@atexit.register
def _close_all() -> None:
    with _registry:
        workers = list(_workers)
    for worker in workers:
        worker.finish(_EXIT_TIMEOUT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=partial(_after_fork, child=False),
        after_in_child=partial(_after_fork, child=True),
    )
