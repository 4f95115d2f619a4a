"""The kit's one loop over a `Run`. Simulations and replays of traces both drive runs through it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar, cast

from anyio.from_thread import start_blocking_portal

from haltwise.engine.effects import AskStore, Cut, Effect, Outcome, Raised, Returned, Wait
from haltwise.engine.events import Event
from haltwise.engine.interrupts import Paused
from haltwise.engine.run import Run

T = TypeVar("T")


class VirtualDriver(ABC):
    """A driver on a virtual clock. It asks the store, and a subclass says how other effects end.

    Attributes:
        under_way: The effects that have begun, each with the time at which it did.
        timers: The waits and deadlines that have been set.
    """

    def drive(self, run: Run[Any]) -> None:
        """Take over a run that is new, or has just been loaded."""
        self.run, self.now = run, run.now
        self.under_way: dict[Effect, float] = {}
        self.timers: list[Wait] = []

    def feed(self, effect: Effect, outcome: Outcome) -> None:
        if isinstance(effect, Wait):
            self.timers.remove(effect)
        else:
            del self.under_way[effect]
        self.run.feed(effect, outcome, at=self.now)

    def settle(self) -> None:
        """Begin and end what the run asks for, until it has ended or has to wait."""
        while True:
            for event in self.run.events():
                self.heard(event)
            asks = []
            for effect in self.run.effects():
                if isinstance(effect, Wait):
                    self.timers.append(effect)
                elif isinstance(effect, AskStore):
                    asks.append(effect)
                else:
                    self.under_way[effect] = self.now
                    self.began(effect)
            for ask in asks:
                self.run.feed(ask, Returned(at_once(ask.bind()())), at=self.now)
            if asks:
                continue
            if not (ending := self.next_to_end()):
                return
            self.feed(*ending)

    def next_to_end(self) -> tuple[Effect, Outcome] | None:
        """An effect that ends by itself, as one does that the run has cancelled."""
        return next(((each, Cut.INTERRUPTED) for each in self.under_way if each.cancelled), None)

    @abstractmethod
    def heard(self, event: Event) -> None: ...

    @abstractmethod
    def began(self, effect: Effect) -> None: ...


def at_once(call: Coroutine[Any, Any, T]) -> T:
    """The kit's stores and models never wait, so their calls need no event loop."""
    try:
        call.send(None)
    except StopIteration as ended:
        return cast(T, ended.value)
    raise AssertionError("A store or model in memory waited.")


def on_own_loop(pending: Awaitable[Any]) -> Outcome:
    """The test may be running a loop in this thread, so this one has a thread too."""

    async def wait() -> Outcome:
        try:
            return Returned(await pending)
        except (Exception, Paused) as error:
            return Raised(error)

    with start_blocking_portal() as portal:
        return portal.call(wait)
