"""The three ways in which a run comes to be: as a new prompt, from its journal, or under a call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from haltwise.budgets.config import DEFAULT_MAX_TURNS
from haltwise.budgets.errors import UsageError
from haltwise.engine.content import text_of
from haltwise.engine.copies import copied
from haltwise.engine.core import replay
from haltwise.engine.core.aside import Judging, Summarising
from haltwise.engine.core.asking import asked_in
from haltwise.engine.core.call import Call
from haltwise.engine.core.frame import Frame, Sinks
from haltwise.engine.core.reporting import Reporting
from haltwise.engine.core.roots import messages_in, root_machine
from haltwise.engine.core.step import Core
from haltwise.engine.deploy.renames import Renames
from haltwise.engine.effects import RunCode
from haltwise.engine.events import WithoutText
from haltwise.engine.journal.carry import FRESH, Carry
from haltwise.engine.journal.codec import Unstorable, dump_value
from haltwise.engine.journal.records import (
    Begin,
    Shared,
    StoredStep,
    interrupts_in,
    read,
    reading,
)
from haltwise.engine.journal.thread import Thread, dump_budget, load_budget
from haltwise.engine.journal.writer import Journal
from haltwise.engine.options import Options, require_store
from haltwise.engine.policy.record import CallRecord
from haltwise.providers.items import Message, UserMessage
from haltwise.providers.llm import ImpureCode
from haltwise.states.agent import Agent
from haltwise.states.definition import Definition
from haltwise.states.errors import CheckpointError
from haltwise.states.guardrail import Guardrail
from haltwise.states.outline import outline
from haltwise.states.policy.catalog import Catalog


class Beginning(Reporting):
    """The part of `Run` that builds its core and its machine, and takes the first step."""

    _redefined: Thread | None = None
    _forked_under: dict[str, Any] | None = None

    @classmethod
    def prepare(
        cls,
        target: Definition,
        prompt: Any,
        options: Options,
        on: Thread | None = None,
        thread_id: str | None = None,
    ) -> Self:
        """A new prompt that has yet to `start`. On a thread, even an empty one, it is durable."""
        run = cls.__new__(cls)
        run.thread_id = thread_id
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
            record = CallRecord(thread, resumes=True)
            core = Core(last.run_id, journal, durable, doubts, asked, record)
            run.earlier = thread.prompts[:-1]
            turns = limits.pop("max_turns")
            options = replace(options, max_turns=turns, budget=load_budget(limits), start_in=None)
            start = records[0]
            assert isinstance(start, StoredStep)
            given = replay.prompt_in(start, target.input_type)
            messages_in(target, given)
        run._take(core, target, given, options, carry)
        if start.withheld:
            run._recall_prompt(last.sent[0])
        run.is_old = last.is_old
        with reading():
            replay.replay(run, records)
        run.summarised = thread.carry()  # Only now, so that it is not in memory beside `records`.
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
    ) -> Self:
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
            run.go_on_with(options)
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
            run.machine.rank_under(host)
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
        record = CallRecord(thread)
        core = Core(run_id or _new_id, kept, durable, carry.doubts, {}, record)
        if thread:
            self.earlier, self._forked_under = thread.prompts[:], thread.forked_under
        self._take(core, target, copied(prompt, "read"), options, carry)
        record.begin_with(self.messages)
        if kept is None and len(self.messages) > 1:
            self.catalog.require_no_claims(
                call.name for each in self.messages for call in getattr(each, "calls", ())
            )

    def _recall_prompt(self, kept: Sequence[Message]) -> None:
        """Its first record lacks the prompt. Its summary has `kept` it, unless it was withdrawn."""
        self.messages = kept or [UserMessage("")]
        if not kept:
            self.block("prompt")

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

    def go_on_with(self, options: Options) -> None:
        """It has paused, and is resumed in memory."""
        self.options = options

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


def _new_id() -> str:
    return os.urandom(16).hex()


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
