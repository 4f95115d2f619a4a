"""Time limits that are seldom reached, on one asyncio timer."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable
from contextvars import Context
from typing import TypeVar

T = TypeVar("T")

_LEAST_GAP = 0.1
"""Seconds between two checks, each of which reads every wait."""


class Watchdog:
    """The time limits of many waits on the running loop.

    A timer for each would be set and cancelled for every request and every chunk of a stream. This
    one is set for the earliest deadline, and stays set when that wait ends in time.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_check = math.inf

    async def wait_for(self, awaitable: Awaitable[T], seconds: float) -> T:
        """As `asyncio.wait_for`."""
        async with asyncio.Timeout(None) as timeout:
            deadline = self._deadlines[timeout] = self._loop.time() + seconds
            if deadline < self._next_check:
                self._check_at(deadline)
            try:
                return await awaitable
            finally:
                self._deadlines.pop(timeout, None)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._next_check = math.inf

    def _check_at(self, when: float) -> None:
        self.stop()
        self._next_check = when
        # With the caller's context, the timer would keep that run alive.
        self._timer = self._loop.call_at(when, self._check, context=Context())

    def _check(self) -> None:
        self.stop()
        now = self._loop.time()
        for timeout, deadline in list(self._deadlines.items()):
            if deadline <= now:
                del self._deadlines[timeout]
                timeout.reschedule(now)
        if self._deadlines:
            self._check_at(max(min(self._deadlines.values()), now + _LEAST_GAP))
