"""Threads for the user's sync functions.

There is no limit on them, so a nested run never waits for a thread that its ancestors hold. They
are daemons, so one that was abandoned at a timeout does not keep the process alive. On asyncio,
`anyio.to_thread` takes three turns of the event loop for a call; this takes one.
"""

from __future__ import annotations

import asyncio
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from queue import Empty, SimpleQueue
from typing import Any
from weakref import ref

import anyio

from haltwise.engine.effects import Raised, Returned
from haltwise.engine.event_loops import asyncio_loop

_LINGER = 10
"""Seconds that a thread waits for more work."""


class _Pending(asyncio.Future[Returned | Raised]):
    """The outcome of a call. Its one callback is that of the task which awaits it."""

    __slots__ = ("_waiter",)
    _waiter: Any

    def add_done_callback(self, wake: Any, /, *, context: Any = None) -> None:
        self._waiter = wake, context
        super().add_done_callback(wake, context=context)

    def cancel(self, msg: Any = None) -> bool:
        self._waiter = None  # Or a thread that is abandoned would keep the task alive.
        return super().cancel(msg)

    def go_on_with(self, outcome: Returned | Raised) -> None:
        """As `set_result`, which would leave the task to the next turn of the loop."""
        wake, context = self._waiter
        self.remove_done_callback(wake)
        self.set_result(outcome)
        context.run(wake, self)


class _Outcomes(deque[tuple[_Pending, Any]]):
    """The outcomes that one event loop has yet to take. Only the calls under way keep it alive."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop


_SyncCall = tuple[Context, Callable[[], Any], _Pending, _Outcomes]
_idle: list[SimpleQueue[_SyncCall]] = []
_newest = ref(_Outcomes(None))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


async def in_thread(call: Callable[[], Any]) -> Any:
    loop = asyncio_loop()
    done = await (_on_asyncio(call, loop) if loop else _on_anyio(call))
    if isinstance(done, Raised):
        raise done.error
    return done.value


def _on_asyncio(call: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> _Pending:
    global _newest
    context, future, ended = copy_context(), _Pending(loop=loop), _newest()
    if ended is None or ended.loop is not loop:
        _newest = ref(ended := _Outcomes(loop))
    if sniffio := sys.modules.get("sniffio"):  # The thread is not inside this event loop.
        context.run(sniffio.current_async_library_cvar.set, None)
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="haltwise-tool", daemon=True).start()
    inbox.put((context, call, future, ended))
    return future


async def _on_anyio(call: Callable[[], Any]) -> Returned | Raised:
    unlimited = anyio.CapacityLimiter(math.inf)
    return await anyio.to_thread.run_sync(_attempt, call, abandon_on_cancel=True, limiter=unlimited)


def _attempt(call: Callable[[], Any]) -> Returned | Raised:
    try:
        return Returned(call())
    except BaseException as error:
        return Raised(error)


def _serve(inbox: SimpleQueue[_SyncCall]) -> None:
    while True:
        try:
            _perform(inbox, *inbox.get(timeout=_LINGER))
        except Empty:
            with suppress(ValueError):  # If it is not there, a job is on its way.
                _idle.remove(inbox)
                return


def _perform(
    inbox: SimpleQueue[_SyncCall], context: Context, call: Any, future: Any, ended: _Outcomes
) -> None:
    outcome = None if future.cancelled() else context.run(_attempt, call)
    _idle.append(inbox)
    ended.append(own := (future, outcome))
    try:
        if ended[0] is own:  # Calls that end together wake their loop once.
            ended.loop.call_soon_threadsafe(_hand_over, ended)
    except (IndexError, RuntimeError):  # It has been handed over, or its loop has closed.
        pass


def _hand_over(ended: _Outcomes) -> None:
    """Only a call that ended alone goes on at once. The last of several would overtake the rest."""
    is_first = True
    while ended:
        future, outcome = ended.popleft()
        if future.cancelled():
            continue
        if is_first and not ended:
            future.go_on_with(outcome)
            return  # The task's next call may have ended too, and the loop's turn comes first.
        future.set_result(outcome)
        is_first = False
