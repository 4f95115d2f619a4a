"""The tasks that perform one run's effects, once those overlap."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup

from haltwise.engine.run import Run
from haltwise.providers.llm import user_code


class Lane:
    """The workers of one run.

    Attributes:
        group: Their tasks, once effects overlap.
        idle: It is set when the run has ended or paused.
    """

    idle: anyio.Event

    def __init__(self, run: Run[Any]) -> None:
        self.run, self._workers, self._starting = run, 0, 0
        self.group: TaskGroup | None = None

    def open(self, group: TaskGroup) -> None:
        self.group, self.idle = group, anyio.Event()

    def hire(self, work: Callable[[Lane], Awaitable[None]]) -> None:
        """Double the workers. Effects that never wait are then done before many are hired."""
        if self.group and not self._starting:
            self._starting = min(len(self.run.ready), max(self._workers, 1))
            for _ in range(self._starting):
                self.group.start_soon(self._hired, work, name="haltwise worker")

    async def _hired(self, work: Callable[[Lane], Awaitable[None]]) -> None:
        self._starting -= 1
        user_code.set(None)
        if self.run.ready:
            self._workers += 1
            await work(self)
            self._workers -= 1
