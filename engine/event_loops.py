"""Which library runs the current task. anyio can say too, but takes much longer."""

from __future__ import annotations

import asyncio
import sys


def asyncio_loop() -> asyncio.AbstractEventLoop | None:
    """None in a task of trio's, even if that runs inside an asyncio loop, as a guest does."""
    return None if _in_trio() else asyncio._get_running_loop()


def current_task() -> object:
    if loop := asyncio_loop():
        return asyncio.current_task(loop)
    return sys.modules["trio"].lowlevel.current_task() if _in_trio() else None


def _in_trio() -> bool:
    lowlevel = getattr(sys.modules.get("trio"), "lowlevel", None)
    return bool(lowlevel and lowlevel.in_trio_task())
