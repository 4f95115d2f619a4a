"""Who hears a run's events: callbacks, streams, the log and other observers."""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import anyio

from haltwise.budgets.display import money_json
from haltwise.engine.effects import CallModel, Effect, Outcome
from haltwise.engine.events import (
    Event,
    MachineEndEvent,
    RequestEvent,
    RetryEvent,
    ToolDeniedEvent,
    ToolEndEvent,
    TransitionEvent,
)
from haltwise.engine.run import Run

BUFFER = 128
"""Events that may wait for a consumer before the run waits too."""


class Buffer(deque[Event]):
    """A listener's waiting events. Once it is `discarded`, nobody will read them."""

    discarded = False

    def discard(self) -> None:
        self.discarded = True
        self.clear()


class Listener:
    """The core appends to `events`, and the driver then calls `deliver`."""

    def __init__(self) -> None:
        self.events = Buffer()

    def deliver(self) -> None:
        raise NotImplementedError

    def tell_of_room(self, tell: Callable[[], None]) -> None:
        """`tell` is to be called when its events have had to wait, and there is room again."""


class Immediate(Listener):
    """A plain function, called as each step ends. After one failure it is called no more."""

    def __init__(
        self, call: Callable[[Event], object], failed: Callable[[Exception], None]
    ) -> None:
        super().__init__()
        self._call: Callable[[Event], object] | None = call
        self._failed = failed

    def deliver(self) -> None:
        while self.events:
            event = self.events.popleft()
            try:
                if self._call and inspect.iscoroutine(result := self._call(event)):
                    result.close()
                    raise TypeError("it returned a coroutine; pass the async function itself")
            except Exception as error:
                self._call = None
                self._failed(error)


class Feed(Listener):
    """A buffer that another task reads."""

    closed = False
    _arrival: anyio.Event | None = None

    def __init__(self) -> None:
        super().__init__()
        self._on_room: Callable[[], None] = lambda: None

    def tell_of_room(self, tell: Callable[[], None]) -> None:
        self._on_room = tell

    def deliver(self) -> None:
        if self.events.discarded:
            self.events.clear()
        if self._arrival and (self.events or self.closed):
            self._arrival.set()
            self._arrival = None

    def close(self) -> None:
        self.closed = True
        self.deliver()

    def discard(self) -> None:
        self.events.discard()
        self._on_room()

    async def next(self) -> Event | None:
        """The next event, or None after the last."""
        while not self.events:
            if self.closed:
                return None
            self._arrival = self._arrival or anyio.Event()
            await self._arrival.wait()
        if len(self.events) == BUFFER // 2:
            self._on_room()
        return self.events.popleft()


class Observer:
    """A watcher of one tree of runs, which cannot change it."""

    def on_event(self, event: Event) -> None:
        pass

    def around(self, effect: Effect) -> AbstractContextManager[object]:
        """Entered while the effect is performed, in the context that its code runs in."""
        return nullcontext()

    def around_run(self, run: Run[Any]) -> AbstractContextManager[object]:
        """Entered in the caller's context until the run, nested or not, ends, pauses or is cut."""
        return nullcontext()

    def on_chunk(self, effect: CallModel) -> None:
        """A streamed reply has delivered a piece, which a guardrail may still hold back."""

    def on_outcome(self, effect: Effect, outcome: Outcome) -> None:
        pass


class Log(Observer):
    """The log: names, counts and kinds of error. Never a prompt, argument, result or error text."""

    def __init__(self, logger: Any) -> None:
        self._log = logger

    def on_event(self, event: Event) -> None:
        log, path = self._log, "/".join(event.path)
        if isinstance(event, TransitionEvent):
            log.debug("transition", path=path, source=event.source, on=event.event, to=event.to)
        elif isinstance(event, RequestEvent):
            entry = event.entry
            log.info(
                "request",
                path=path,
                model=entry.model,
                input_tokens=entry.input_tokens,
                output_tokens=entry.output_tokens,
                cost=money_json(entry.cost),
                estimated=entry.estimated,
                error=entry.error,
            )
        elif isinstance(event, RetryEvent):
            log.warning("retry", path=path, model=event.model, delay=event.delay)
        elif isinstance(event, ToolEndEvent):
            log.info("tool", path=path, tool=event.tool, status=event.status)
        elif isinstance(event, ToolDeniedEvent):
            why = {"policy": event.policy, "argument": event.argument}
            log.info("denied", path=path, tool=event.tool, **why)
        elif isinstance(event, MachineEndEvent):
            error = event.error and type(event.error).__name__
            (log.warning if error else log.info)(
                "ended", path=path, status=event.status, error=error
            )


def _log(run: Run[Any]) -> Observer | None:
    """Unconfigured, structlog prints to stdout. So log only once the application has set it up."""
    structlog = sys.modules.get("structlog")
    if structlog is None or not structlog.is_configured():
        return None
    return Log(structlog.get_logger("haltwise").bind(run_id=run.core.run_id))


OBSERVERS: list[Callable[[Run[Any]], Observer | None]] = [_log]
"""Each is called with every outermost run, and may give an observer for it."""
