"""`Run`, the one way into the core. `Runner`, Temporal, the testing kit and users all drive it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, Self

from haltwise.budgets.config import BudgetConfig
from haltwise.budgets.errors import UsageError
from haltwise.engine.beginning import Beginning
from haltwise.engine.copies import copied
from haltwise.engine.core import replay
from haltwise.engine.core.model_step import ModelStep
from haltwise.engine.effects import Ask, AwaitBudget, Effect, Outcome, Raised, Returned, RunCode
from haltwise.engine.events import Event, Unread
from haltwise.engine.journal.records import StoredStep, encode, read
from haltwise.engine.journal.thread import Thread
from haltwise.engine.options import Options, Override
from haltwise.engine.parent import Parent, is_unfinished
from haltwise.engine.result import RunResult
from haltwise.states.agent import Agent, OutputT
from haltwise.states.definition import Definition
from haltwise.states.graph import Graph
from haltwise.states.swarm import Swarm

Handlers = Mapping[str, Callable[..., Any]]


class Run(Beginning, Generic[OutputT]):
    """One run with no I/O, clock or event loop: take `effects()`, and `feed` their outcomes.

    Args:
        after: The `dump()` of an ended run, to go on with its conversation.
        start_in: The state to begin in, wherever that conversation was.
        journal: False keeps none. Then there is no `dump()`, and results need no JSON form.
        durable: Whether a tool with an unknown outcome waits for a human, or ends the run.
        stream: Whether `CallModel.on_text` gives `TextDeltaEvent`s.
        run_id: What interrupt ids and idempotency keys are made from. Random by default.
        thread_id: What `ctx.thread_id` gives.
        _store: Where accounts are kept. Only a driver that uses `perform` holds requests to them.
    """

    _lines: Sequence[str] = ()
    _loaded = 0
    _events: Unread | None = None

    def __init__(
        self,
        target: Agent[OutputT] | Graph | Swarm,
        prompt: Any,
        *,
        context: Any = None,
        max_turns: int | None = None,
        budget: BudgetConfig | None = None,
        error_handlers: Handlers | None = None,
        llm: Override | None = None,
        after: str = "",
        start_in: str | None = None,
        journal: bool = True,
        durable: bool = True,
        stream: bool = False,
        run_id: str | None = None,
        thread_id: str | None = None,
        _store: Any = None,
    ) -> None:
        options = Options.of(context, max_turns, budget, error_handlers, llm, start_in, _store)
        self._lines, self.thread_id = after.splitlines(), thread_id
        self._begin(target, prompt, options, _unforked(self._lines), journal, durable, run_id)
        self._keep_events(stream)
        self.start()

    @classmethod
    def load(
        cls,
        target: Agent[OutputT] | Graph | Swarm,
        dump: str,
        *,
        context: Any = None,
        error_handlers: Handlers | None = None,
        llm: Override | None = None,
        durable: bool = True,
        stream: bool = False,
        thread_id: str | None = None,
        _store: Any = None,
    ) -> Self:
        """The run as it was at `dump()`. Feed what was `under_way` then, or `recover`."""
        options = Options.of(context, None, None, error_handlers, llm, _store=_store)
        lines = dump.splitlines()
        run = cls.restore(target, options, thread := _unforked(lines), durable, thread_id)
        run._lines, run._loaded = lines, len(thread.prompts[-1].records)
        run._keep_events(stream)
        run.core.catch_up()
        return run

    def _keep_events(self, stream: bool) -> None:
        self._events = Unread()
        self.listen((self._events,), stream)

    # Effects.

    def effects(self) -> list[Effect]:
        """The effects to begin now, each given once. They may be performed concurrently.

        To survive a crash, store `dump()` after this call and before performing them.
        """
        journal = self.core.journal
        self.core.to_cancel.clear()
        self.core.stepped.clear()
        for driver in set(self.guest_drivers.values()):
            driver.look_again()
        held = journal is not None and journal.storable() < len(journal.records)
        due, later = [], []
        for effect in self.ready:
            if held and effect.gated:
                later.append(effect)
            elif self.begin(effect):
                due.append(effect)
        self.ready = later
        return due

    def feed(self, effect: Effect | str, outcome: Outcome, *, at: float | None = None) -> None:
        """Report how an effect ended, `at` seconds into the run. A late report changes nothing."""
        found = self.pending.get(effect) if isinstance(effect, str) else effect
        if isinstance(found, Ask | AwaitBudget) or not isinstance(outcome, Outcome):
            raise UsageError(
                "feed takes one of effects(), and Returned(value), Raised(error) or a Cut."
            )
        if found and found.frame.core is not self.core:
            raise UsageError(f"{found!r} is an effect of another Run.")
        if isinstance(found, RunCode) and found.keeps_value and isinstance(outcome, Returned):
            try:
                outcome = Returned(copied(outcome.value, "read", for_model=found.for_model))
            except Exception as error:
                outcome = Raised(error)
        if found:
            self.core.step(found, outcome, max(at or 0, getattr(found, "until", 0)))

    def call(self, effect: RunCode) -> Any:
        """Call the user's function, so that any run that it starts joins this one.

        Gives its result or, if it is async or gives an async iterator, an awaitable of that.
        """
        parent = Parent(effect)
        value = parent.call(effect.bind(parent.context))
        return parent.finish(value) if is_unfinished(value) else value

    @cached_property
    def guest_drivers(self) -> dict[Run[Any], Any]:
        """What drives each run that code under `call` has started with `Runner`, while it does."""
        return {}

    def note_guest(self, run: Run[Any], driver: Any) -> None:
        self.guest_drivers[run] = driver

    def forget_guest(self, run: Run[Any]) -> None:
        self.guest_drivers.pop(run, None)

    def nest(
        self,
        effect: RunCode,
        target: Definition,
        prompt: Any,
        private: bool = False,
        **options: Any,
    ) -> Run[Any]:
        """A run that `effect`'s code starts elsewhere, to be driven here, on this run's ledger."""
        return self.join(effect, target, prompt, replace(Options.of(**options), private=private))

    @property
    def under_way(self) -> list[Effect]:
        """Effects that have begun and have no outcome. End any whose `cancelled` is set."""
        return [effect for effect in self.pending.values() if effect.started]

    @property
    def now(self) -> float:
        return self.core.now

    def tick(self, at: float) -> None:
        """Move the clock on to `at`, ahead of a step that no outcome brings about."""
        self.core.tick(at)

    def recover(self) -> None:
        """Declare that what is `under_way` was lost in a crash."""
        journal = self.core.journal
        any_lost = journal and not self.host and self.under_way
        replay.recover(self, read(journal.records) if journal and any_lost else ())

    def retry(self, finished: Sequence[StoredStep]) -> None:
        """It has been taken back to before a failure. `finished` is what ended after that."""
        self.core.note_retry()
        replay.feed_again(self, finished)
        self.recover()

    def drop(self) -> None:
        """Its driver has been cancelled. Charge the requests that will now never be reported."""
        self.dropped = True
        if self.host:
            self.host.guests.note_dropped(self)
        for effect in self.pending.values():
            if isinstance(effect, ModelStep):
                effect.drop()

    def discard(self) -> None:
        """Its driver is done with it. A pause that is stored goes on from the store."""
        waiting = () if self.machine.finished else [*self.machine.under_way()]
        # The runs that its code started may still be unwinding, in tasks of their own.
        may_go_on = waiting and (not self.core.durable or any(each.hosting for each in waiting))
        if not (may_go_on or self.core.is_reachable):
            self.machine.discard()
            for frame in waiting:
                frame.clear()
            self.core.discard()
            del self.machine

    # What it has come to.

    def events(self) -> list[Event]:
        """The events since the last call."""
        return [] if self._events is None else self._events.take()

    @property
    def result(self) -> RunResult[OutputT]:
        if self.running:
            raise UsageError("The run has effects outstanding. Feed them until `running` is False.")
        return self.result_as(None)

    def dump(self, start: int = 0) -> str:
        """The journal from line `start` on, a JSON record to a line. Lines are only added."""
        journal = self.core.journal
        if journal is None or self.host:
            raise UsageError("This run keeps no journal of its own.")
        if not self.running:
            self.summarise(self.result)
        own = journal.records[self._loaded + max(0, start - len(self._lines)) : journal.storable()]
        return "".join(f"{line}\n" for line in (*self._lines[start:], *map(encode, own)))


def _unforked(lines: Sequence[str]) -> Thread:
    thread = Thread(lines)
    if thread.fork:
        raise UsageError(
            "This thread shares its claims and doubts with forks, in its store. Run it with "
            "Runner and that checkpointer."
        )
    return thread
