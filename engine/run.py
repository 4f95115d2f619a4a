"""`Run`, the one way into the core. `Runner`, Temporal, the testing kit and users all drive it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, Self

from haltwise.budgets.config import DEFAULT_MAX_TURNS, BudgetConfig
from haltwise.budgets.errors import UsageError
from haltwise.engine.content import text_of
from haltwise.engine.copies import copied
from haltwise.engine.core import replay
from haltwise.engine.core.aside import Judging, Summarising
from haltwise.engine.core.asking import asked_in
from haltwise.engine.core.call import Call
from haltwise.engine.core.frame import Frame, Sinks
from haltwise.engine.core.model_step import ModelStep
from haltwise.engine.core.reporting import Reporting
from haltwise.engine.core.roots import messages_in, root_machine
from haltwise.engine.core.step import Core
from haltwise.engine.deploy.renames import Renames
from haltwise.engine.effects import Ask, AwaitBudget, Effect, Outcome, Raised, Returned, RunCode
from haltwise.engine.events import Event, Unread, WithoutText
from haltwise.engine.journal.carry import FRESH, Carry
from haltwise.engine.journal.codec import Unstorable, dump_value
from haltwise.engine.journal.records import (
    Begin,
    Shared,
    Step,
    encode,
    interrupts_in,
    read,
    reading,
)
from haltwise.engine.journal.thread import Thread, dump_budget, load_budget
from haltwise.engine.journal.writer import Journal
from haltwise.engine.options import Options, Override, require_store
from haltwise.engine.parent import Parent
from haltwise.engine.policy.record import Record
from haltwise.engine.result import RunResult
from haltwise.providers.llm import ImpureCode
from haltwise.states.agent import Agent, OutputT
from haltwise.states.definition import Definition
from haltwise.states.errors import CheckpointError
from haltwise.states.graph import Graph
from haltwise.states.guardrail import Guardrail
from haltwise.states.outline import outline
from haltwise.states.policy.catalog import Catalog
from haltwise.states.swarm import Swarm

Handlers = Mapping[str, Callable[..., Any]]


class Run(Reporting, Generic[OutputT]):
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
    _redefined: Thread | None = None
    _forked_under: dict[str, Any] | None = None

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

    # The three ways in which a run comes to be.

    @classmethod
    def prepare(cls, target: Definition, prompt: Any, options: Options, on: Thread | None) -> Self:
        """A new prompt that has yet to `start`. On a thread, even an empty one, it is durable."""
        run = cls.__new__(cls)
        run._begin(target, prompt, options, on, on is not None, on is not None, None)
        return run

    @classmethod
    def restore(
        cls,
        target: Definition,
        options: Options,
        thread: Thread,
        durable: bool,
        thread_id: str | None = None,
        unstored: Sequence[str] = (),
    ) -> Self:
        """The thread's last prompt, brought to where its journal ends.

        `unstored` are the thread's last lines, if its store has yet to get them.
        """
        last, carry = thread.to_resume(target.name), thread.carry(before_last=True)
        records, run = read(last.records, shared := Shared()), cls.__new__(cls)
        run.thread_id = thread_id
        with reading():
            doubts, limits = last.doubts_on_resume(records, carry.doubts), last.limits
            if thread.has_other_outline(outline(target)):
                renames = Renames(target, last.outline)
                records, carry = renames.in_records(records), renames.in_carry(carry)
                doubts = {key: renames.in_doubt(each) for key, each in doubts.items()}
            asked = {asked_in(each): each for each in interrupts_in(records)}
            journal = Journal(last.outline, shared, last.records, unstored)
            record = Record(thread, resumes=True)
            core = Core(last.run_id, journal, durable, doubts, asked, record)
            run.earlier = thread.prompts[:-1]
            turns = limits.pop("max_turns")
            options = replace(options, max_turns=turns, budget=load_budget(limits), start_in=None)
            given = replay.prompt_in(records[0], target.input_type)
            messages_in(target, given)
        run._take(core, target, given, options, carry)
        run.summarised, run.is_old = thread.carry(), last.is_old
        with reading():
            replay.replay(run, records)
        if last.status == "paused" and run.interrupts != last.interrupts:
            was, now = replay.listed(last.interrupts), replay.listed(run.interrupts)
            raise replay.changed(f"it was waiting for {was}, and would now wait for {now}")
        return run

    @classmethod
    def join(
        cls,
        effect: RunCode,
        target: Definition,
        prompt: Any,
        options: Options,
        sinks: Sinks = (),
        streaming: bool = False,
    ) -> Run[Any]:
        """A run that `effect`'s code starts, or the one that it had started before a pause."""
        host = host_of(effect)
        outer: Options = host.episode.options
        inherited = options.context is None and not options.private
        context = outer.context if inherited else options.context
        options = replace(options, context=context, override=options.override or outer.override)
        prompt = copied(prompt, "read")
        described = target.name + text_of(prompt, lambda value: type(value).__name__)
        name, known, records = host.guests.find(described)
        run: Any = known or cls.__new__(cls)
        if known:
            run.options = options
            run.listen(sinks, streaming)
        else:
            run._take(host.core, target, prompt, options, FRESH, host, f"{host.key}.{name}.")
            run.listen(sinks, streaming)
            if records:
                run.begun = {each.name for each in records if isinstance(each, Begin)}
                with reading():
                    replay.replay(run, [*records])
            else:
                run.start()
            run.machine.rank = host.next_rank()
            replay.recover(run)
        host.guests.join(name, run)
        return run  # type: ignore[no-any-return]

    def _begin(
        self,
        target: Definition,
        prompt: Any,
        options: Options,
        thread: Thread | None,
        journal: bool,
        durable: bool,
        run_id: str | None,
    ) -> None:
        carry = thread.to_go_on(target.name) if thread else FRESH
        if thread and thread.prompts and thread.has_other_outline(outline(target)):
            self._redefined = thread
        kept = Journal(thread.outline, Shared()) if thread and journal else None
        record = Record(thread)
        core = Core(run_id or _new_id, kept, durable, carry.doubts, {}, record)
        if thread:
            self.earlier, self._forked_under = thread.prompts[:], thread.forked_under
        self._take(core, target, copied(prompt, "read"), options, carry)
        record.begin_with(self.messages)
        if kept is None and len(self.messages) > 1:
            self.catalog.require_no_claims(
                call.name for each in self.messages for call in getattr(each, "calls", ())
            )

    def judging(self, parent: Frame, guardrail: Guardrail, value: Any) -> Frame:
        return Judging(parent, guardrail, value)

    def summarising(self, parent: Frame, agent: Agent[Any], transcript: str) -> Frame:
        return Summarising(parent, agent, transcript)

    def _take(
        self,
        core: Core,
        target: Definition,
        prompt: Any,
        options: Options,
        carry: Carry,
        host: Call | None = None,
        key: str = "",
    ) -> None:
        super().__init__(core, host.guest_scope() if host else options.pool, host, key)
        self.target, self.prompt, self.messages = target, prompt, messages_in(target, prompt)
        self.options, self.carry, self.summarised = options, carry, carry
        outer, catalog = self.scope, Catalog.of(target)
        if host:
            self.owner = f"{core.run_id}-{key}" if options.private else host.episode.owner
        else:
            catalog.require_sources()
        own = options.budget and options.budget.accounts
        if own or (outer and outer.accounts) or catalog.needs_accounts:
            require_store(core.root.options.store)
        options.preflight(target, bool(outer and outer.priced), bool(outer and outer.capped))

    def listen(self, sinks: Sinks, streaming: bool) -> None:
        """Its events go to `sinks`, and to the listeners of the run around it."""
        self.sinks = self.text_sinks = sinks
        self.streaming = streaming
        if (host := self.host) and self.options.private:
            self.sinks = (*map(WithoutText, host.sinks), *sinks)
        elif host:
            self.sinks, self.text_sinks = (*host.sinks, *sinks), (*host.text_sinks, *sinks)
            self.streaming |= host.episode.streaming
        if hasattr(self, "machine"):
            self.machine.listen(self.sinks, self.text_sinks)

    def _keep_events(self, stream: bool) -> None:
        self._events = Unread()
        self.listen((self._events,), stream)

    def start(self) -> None:
        core, options, max_turns = self.core, self.options, self.options.max_turns
        if max_turns is None and isinstance(self.target, Agent):
            max_turns = DEFAULT_MAX_TURNS
        if core.journal:
            core.journal.open("step" if self.host else "start", f"{self.key}0", core.now)
            if options.private:
                core.journal.note(private=True)
            if not (self.host or core.replaying):
                stored = self._as_stored(max_turns)
                core.journal.begin_prompt(stored, outline(self.target), options.prompt_id)
        if self._forked_under or self._redefined or options.start_in is not None:
            self._place()
        self.machine = machine = root_machine(self, self.carry)
        machine.limit(max_turns, options.budget)
        core.run(machine, lambda _: machine.start(), None)

    def _place(self) -> None:
        from haltwise.engine.deploy.placing import place_thread, require_claims  # Few runs need it.

        core, options, thread = self.core, self.options, self._redefined
        if self._forked_under and options.start_in is None:
            require_claims(self.target, self._forked_under, lambda: core.record.added)
            if thread is None:
                return
        carry = replace(self.carry, doubts=core.doubts)  # Its forks may have settled some.
        note, doubts, _ = place_thread(
            self.target, thread, carry, options, self.thread_id, core.record.added
        )
        self.carry = self.carry.placed(note)
        for doubt in doubts:
            core.doubt(doubt)
        if core.journal and note:
            core.journal.note(placed=note)

    def _as_stored(self, max_turns: int | None) -> dict[str, Any]:
        target, options = self.target, self.options
        try:
            prompt = dump_value(self.prompt, target.input_type, True)
        except Unstorable as problem:
            hint = str(problem).replace("the return type", "the first node's parameter")
            raise CheckpointError(f"The input of {target.name} cannot be stored: {hint}.") from None
        stored = {"run": self.core.run_id, "target": target.name, "prompt": prompt}
        stored |= {"max_turns": max_turns, "budget": dump_budget(options.budget)}  # type: ignore[dict-item]
        return stored if options.context is None else {**stored, "context": True}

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

        Gives its result or, if it is async, an awaitable of that.
        """
        parent = Parent(effect)
        value = parent.call(effect.bind(parent.context))
        return parent.wait(lambda: value) if inspect.isawaitable(value) else value

    @cached_property
    def guest_drivers(self) -> dict[Run[Any], Any]:
        """What drives each run that code under `call` has started with `Runner`, while it does."""
        return {}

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

    def retry(self, finished: Sequence[Step]) -> None:
        """It has been taken back to before a failure. `finished` is what ended after that."""
        self.core.retrying = True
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
        paused = () if self.machine.finished else [*self.machine.under_way()]
        # The runs that its code started may still be unwinding, in tasks of their own.
        is_needed = paused and (not self.core.durable or any(each.hosting for each in paused))
        if not (is_needed or self.core.is_reachable):
            self.machine.discard()
            for frame in paused:
                frame.empty()
            del self.machine, self.core.root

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


def _new_id() -> str:
    return os.urandom(16).hex()


def _unforked(lines: Sequence[str]) -> Thread:
    thread = Thread(lines)
    if thread.fork:
        raise UsageError(
            "This thread shares its claims and doubts with forks, in its store. Run it with "
            "Runner and that checkpointer."
        )
    return thread


def host_of(effect: RunCode) -> Call:
    """The call that a nested run joins."""
    frame = effect.frame
    if not (isinstance(frame, Call) and effect.gated):
        raise ImpureCode(
            f"{effect.name} started a run. Guardrails, instructions and error handlers must be "
            "pure. Use a Judge, or put the model call in a tool or a graph's node."
        )
    if frame.effect is not effect:
        raise UsageError(
            f"{effect.name} has returned or timed out, so it can start no more runs. If this run "
            "is separate work, as in a queue's worker, give it parent=None."
        )
    return frame
