"""What a tool call must pass before it starts: its policy, input guardrails and any approval."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

from haltwise.engine.copies import copied
from haltwise.engine.core import store_keys
from haltwise.engine.core.arguments import (
    as_shown,
    as_written,
    read_again,
    require_valid,
    same_arguments,
)
from haltwise.engine.core.asking import Input, ask
from haltwise.engine.core.call import Call
from haltwise.engine.core.gate import Gate, declared
from haltwise.engine.core.requester import Requester
from haltwise.engine.doubts import Doubt
from haltwise.engine.effects import Outcome, Returned
from haltwise.engine.interrupts import Answer, Approve, Interrupt, Reject
from haltwise.engine.items import ToolStatus
from haltwise.engine.journal import labels
from haltwise.engine.journal.entries import Entry
from haltwise.engine.json_form import json_text
from haltwise.engine.policy.enforcer import Ruling
from haltwise.providers.items import ToolCall
from haltwise.states.agent import Agent
from haltwise.states.errors import CallbackError
from haltwise.states.policy.policy import Denial
from haltwise.states.policy.sources import USER
from haltwise.states.tool import Tool, ToolUse


class Approver(IntEnum):
    """The one who must approve a call, or has. Each stands for those before it."""

    NOBODY = 0
    USER = 1
    HUMAN = 2


class Permit(Call):
    """A model's call of a tool, up to the moment at which it is entered.

    Attributes:
        agent: The agent that the tool runs, if it is made by `as_tool`.
        began: It has started, or its agent has.
        correction: The arguments, as JSON text, that its approver gave it in place of its own.
    """

    machine: Requester
    call: ToolCall
    tool: Tool
    arguments: Mapping[str, Any]
    status: ToolStatus
    began: bool
    agent: Agent[Any] | None = None
    correction: str | None = None
    needs = approved_by = Approver.NOBODY
    shares_doubts = _resumed = False
    _bare: str
    _seen: list[str] | None = None

    def end(self, status: ToolStatus, output: Any) -> None:
        raise NotImplementedError

    def _use(self) -> ToolUse:
        return ToolUse(self.name, copied({**self.tool.defaults, **self.arguments}))

    def interrupt(self, kind: Any) -> Interrupt:
        shown = as_shown(self.tool, self.arguments, self._bare)
        by_user = kind == "approval" and self.needs is Approver.USER
        return Interrupt("", kind, self.path, self.name, shown, None, self.call.id, by_user)

    # Its policy.

    def start(self) -> None:
        tool, core, entry = self.tool, self.core, self._new_entry(self.arguments)
        if not (tool.policy or core.replays_unusual):
            self.put_on_record(entry)
            if core.journal or core.doubts or tool.guardrails.input or tool.requires_approval:
                self._screen()
            else:
                self.enter()
            return
        if ruling := self._ruling(entry):
            if ruling.policy != "human":
                self._deny_by(ruling)
                return
            self.needs = Approver.HUMAN
        self.put_on_record(entry)
        self._with_store_keys(self._screen)

    def _new_entry(self, arguments: Mapping[str, Any]) -> Entry:
        defaults = self.tool.defaults
        given = {**defaults, **arguments} if defaults else arguments
        return Entry(self.name, self.machine.agent.name, given, self.episode.owner)

    def _ruling(self, entry: Entry) -> Ruling | None:
        """By today's policy. A replay goes by the journal, whatever the policy has become."""
        if not (self.tool.policy or self.core.replays_unusual):
            return None
        found = self.core.decide(f"policy {self.call.id}", partial(self._rule, entry), rare=True)
        return Ruling(*found) if found else None

    def _rule(self, entry: Entry) -> Ruling | None:
        """The claims of a call in doubt pass to the one call that repeats it, or is about to."""
        core, own = self.core, [entry] if entry is self.entry else []
        if core.doubts and (repeated := self.repeats or self.would_repeat()):
            is_done = repeated.only_key or (core.forks and repeated.key in core.forks.for_rows)
            earlier = None if is_done else core.record.find(repeated.key)
            if earlier and earlier.status != "ok" and earlier is not entry:
                own.append(earlier)
        return self.episode.enforcer.rule(self.tool, entry, self.machine, own)

    def _allows(self, ruling: Ruling | None) -> bool:
        return ruling is None or (ruling.policy == "human" and self.approved_by is Approver.HUMAN)

    def _deny_by(self, ruling: Ruling) -> None:
        reason = getattr(self.phrases, ruling.phrase).format(argument=ruling.argument or "thread")
        self.deny("tool input", Denial.of(ruling.policy, ruling.argument, reason))

    def enter_afresh(self) -> None:
        """After a pause or a crash, the record and the policy itself may have changed."""
        unmatched = not (self.repeats or self._heir_of or self.began)
        minds = unmatched and (self.core.doubts or self.core.replays_unusual)
        if minds and not self.takes_up_doubt(f"late doubt {self.call.id}"):
            return
        ruling = self._ruling(self.entry) if self.entry else None
        if ruling is None or self._allows(ruling):
            self._with_store_keys(self.enter)
        elif self.began:
            self.end("unknown", None)
        elif ruling.policy == "human":
            self.needs = Approver.HUMAN
            self._mind_others([])
        else:
            self._deny_by(ruling)

    def rejoin_record(self) -> None:
        super().rejoin_record()
        self._resumed = True

    def may_begin(self) -> bool:
        try:
            return self._allows(self._rule(self.entry) if self.entry and self.tool.policy else None)
        except CallbackError:
            return False

    def overtaken(self) -> None:
        if self.began:
            self.end("unknown", None)
        elif self.entry and (ruling := self._ruling(self.entry)) and ruling.policy != "human":
            self._deny_by(ruling)
        else:
            self.end("not_run", None)

    # Its keys with `scope="store"`.

    def _store_keys(self) -> Any:
        assert self.entry
        return store_keys.keys_of(self.tool, self.entry.given, self.core.root.holder)

    def _with_store_keys(self, then: Callable[[], None]) -> None:
        """`then` goes on, unless another thread has one of them."""

        def taken(used: str | None) -> None:
            if used is None:
                then()
            else:
                self._deny_by(Ruling("once_per", used, "used"))

        asks = self.tool.policy or self.core.replays_unusual
        keys = asks and self.core.decide(labels.KEYS + self.call.id, self._store_keys, rare=True)
        if keys:
            if self.repeats or self.would_repeat():
                self.note_keys_used()
            store_keys.take(self, keys, taken)
        else:
            then()

    def note_keys_used(self) -> None:
        """So that abandoning the prompt does not give them back."""
        self.core.decide(labels.USED + self.call.id, self._store_keys, rare=True)

    def _unused_store_keys(self, arguments: Mapping[str, Any] | None = None) -> Any:
        """Its own, or those of a call with these `arguments`, unless another call has them too."""
        call = self.entry if arguments is None else self._new_entry(arguments)
        assert call
        if self.core.forks:  # One of them may be about to use them.
            return None
        keys = store_keys.keys_of(self.tool, call.given, self.core.root.holder)
        return keys if keys and self.episode.enforcer.holds_keys_alone(self.tool, call) else None

    def finish(self) -> None:
        """A call that had no effect first gives them back."""
        if self.came_to is None and self.entry and (self.tool.policy or self.core.replays_unusual):
            label = labels.UNUSED + self.call.id
            if keys := self.core.decide(label, self._unused_store_keys, rare=True):
                store_keys.give_back(self, keys, super().finish)
                return
        super().finish()

    # Input guardrails.

    def _screen(self) -> None:
        tool, core = self.tool, self.core
        if not (core.journal or core.doubts or tool.guardrails.input):
            self.proceed()
        elif guardrails := declared(self, self.machine.agent, "input", tool):
            self._seen = [each.name for each in guardrails]
            Gate(self, "tool input", guardrails, self._use(), self._admitted)
        else:
            self._admitted(True)

    def inputs(self) -> Sequence[Input]:
        if self.live or self.hosting or not self.tool.guardrails.input:
            return ()
        self._seen = self._seen or []
        return [Input("tool input", self.tool.guardrails.input, self._use(), self._seen)]

    def _admitted(self, passed: bool) -> None:
        agent = self.agent
        if not passed and self.causes:
            self.status = "blocked"
        elif passed and self.tool.guardrails.input and not (agent and agent.guardrails.input):
            self.machine.show_call(self.call)
        if not self.stopping:
            super().start()

    # Approval.

    def proceed(self) -> None:
        tool, core = self.tool, self.core
        if tool.requires_approval and (asks := self._who_must_approve()):
            # The user of this chat cannot confirm what may be another user's call.
            by_user = asks == "user" and not self.episode.owner
            self.needs = max(self.needs, Approver.USER if by_user else Approver.HUMAN)
        if self.needs or core.takes_rare_decisions or core.doubts:
            self._mind_others([self.repeats.key] if self.repeats else [])
        else:
            self.enter()

    def _who_must_approve(self) -> Any:
        predicate, label = self.tool.approval, labels.APPROVAL + self.name
        if predicate is None:
            return _who(self.tool.requires_approval)
        return self.core.decide(label, lambda: self.consult(label, predicate, self._use(), _who))

    def _is_of_tool(self, doubt: Doubt) -> bool:
        if doubt.arguments is None:
            return False
        return self.episode.catalog.family(self.tool).has(doubt.agent, doubt.name)

    def is_repeat_of(self, doubt: Doubt) -> bool:
        return self._is_of_tool(doubt) and bool(same_arguments(self.tool, doubt, self.call))

    def _mind_others(self, raised: list[str]) -> None:
        """A human hears first of each call in doubt that this one may repeat in another form.

        An approver hears of every one of this tool.
        """

        def matters(doubt: Doubt) -> bool:
            if doubt.key in raised or doubt.within or not self._is_of_tool(doubt):
                return False
            same = same_arguments(self.tool, doubt, self.call)
            return bool(self.needs or same is None or (same and not self.idempotent))

        if other := self.core.recall("other doubt", matters):
            earlier = as_shown(self.tool, *read_again(self.tool, other)) or as_written(other)
            asked = Interrupt("", "unknown", self.path, other.name, earlier, call_id=self.call.id)
            self.note_asking()
            ask(self, asked, partial(self._told_of, other, raised), self.returns)
        elif self.needs > self.approved_by:
            vet = partial(require_valid, self.tool)
            ask(self, self.interrupt("approval"), self._decided, Any, vet, self._bare)
        elif self._resumed or raised or self.approved_by or self.core.replays_unusual:
            self.enter_afresh()
        else:
            self.enter()

    def _told_of(self, other: Doubt, raised: list[str], outcome: Outcome) -> None:
        if not isinstance(outcome, Returned):
            self._decided(outcome)
            return

        def go_on() -> None:
            if not self.stopping:
                self._mind_others([*raised, other.key])

        if isinstance(outcome.value, Answer):
            self.decide_doubt(other.key, happened=True)
        elif isinstance(outcome.value, Reject) and not self.later_attempt(other.key):
            self.decide_doubt(other.key, happened=False)
            unused = partial(self._unused_store_keys, read_again(self.tool, other)[0])
            if keys := self.core.decide(labels.UNUSED + other.key, unused, rare=True):
                store_keys.give_back(self, keys, go_on)
                return
        go_on()

    def _decided(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Returned):
            self.status = "blocked" if self.causes else self.status
        elif not isinstance(outcome.value, Approve):
            self.end("rejected", outcome.value.reason)
        elif outcome.value.arguments is None:
            self.approved_by = self.needs
            self.enter_afresh()
        else:  # Its batch begins again with those.
            self.approved_by, self.correction = self.needs, json_text(outcome.value.arguments)
            self.end("not_run", None)

    def enter_approved(self) -> None:
        self.approved_by = Approver.HUMAN
        self.enter_afresh()


def _who(asks: object) -> bool | str:
    """Only a plain False waives the approval: a predicate that forgot to return does not."""
    return "user" if asks is USER else asks is None or bool(asks)
