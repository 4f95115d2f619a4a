"""A call to the user's code that may have effects: a tool, a graph's function or a hook."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from haltwise.budgets.errors import RunError, UsageError, describe
from haltwise.budgets.ledger import Scope
from haltwise.engine.content import digest
from haltwise.engine.copies import TooLong
from haltwise.engine.core.announcing import announce
from haltwise.engine.core.asking import ask
from haltwise.engine.core.doubtable import Doubtable
from haltwise.engine.core.frame import Frame
from haltwise.engine.core.guests import Guests, unwrapped
from haltwise.engine.core.progress import report_progress
from haltwise.engine.effects import (
    Cut,
    Effect,
    Outcome,
    Raised,
    Returned,
    RunCode,
    Suspended,
)
from haltwise.engine.interrupts import Answer, Approve, Interrupt, Paused, Reject
from haltwise.engine.resolver import ENDS_THE_TREE
from haltwise.states.errors import CheckpointError, OutcomeUnknown, RunCancelled


class Call(Doubtable):
    """One call. It ends in `returned`, `raised` or `cut_off`, which subclasses give a meaning.

    Attributes:
        what: How an error names it.
        machine: The one that makes it.
        shares_doubts: It may repeat a call that another is repeating. A tool's claims cannot.
    """

    is_call = shares_doubts = True
    was_cut_off = False
    machine: Any

    def __init__(self, parent: Frame, label: str | None = None) -> None:
        Frame.__init__(self, parent, label)
        self.key = ""
        self.entries = 0
        self.entry = self.came_to = None
        self.effect: RunCode | None = None

    # What each kind of call says for itself.

    @property
    def what(self) -> str:
        raise NotImplementedError

    @property
    def returns(self) -> Any:
        """The type of its result."""
        return Any

    @property
    def value(self) -> Any:
        """What rows and the record get of its result."""
        return self.output

    def make_effect(self) -> RunCode:
        raise NotImplementedError

    def interrupt(self, kind: Any) -> Interrupt:
        """What a human is asked about it."""
        return Interrupt("", kind, self.path, self.name)

    def proceed(self) -> None:
        """No earlier call stands in its way."""
        self.enter()

    def returned(self, value: Any) -> None:
        raise NotImplementedError

    def raised(self, error: BaseException) -> None:
        self.fail(self.blame(error))

    def cut_off(self, how: Cut) -> None:
        self.stop(False)

    def wrap(self, message: str) -> RunError:
        """The error that says that this code failed."""
        raise NotImplementedError

    def blame(self, raised: BaseException) -> RunError:
        """The error of a run that the code started rises unwrapped."""
        raised = unwrapped(raised)
        if isinstance(raised, RunError) and (self.hosting or isinstance(raised, CheckpointError)):
            return raised
        if isinstance(raised, Paused):
            return self.wrap(
                "could not wait for a human, as a run that it started was still under way. Await "
                "that run first, or make it separate work with parent=None."
            )
        return self.wrap(f"raised {describe(raised)}").caused_by(raised)

    # Starting.

    def start(self) -> None:
        if not (self.core.takes_rare_decisions or self.core.doubts) or self.takes_up_doubt("doubt"):
            self.proceed()

    def takes_up_doubt(self, label: str) -> bool:
        """Find the doubt that it repeats, if any. False if it must wait for a human's word."""
        doubt = self.core.repeat(self.is_repeat_of, or_shared=self.shares_doubts, label=label)
        if doubt and doubt.only_key:
            self._heir_of, self._given_key = doubt, doubt.key
        elif doubt:
            self.repeats = doubt
            if not self._may_repeat(doubt):
                self.ask_about_repeat()
                return False
        return True

    def ask_about_repeat(self) -> None:
        if self.core.durable:
            self._ask_what_happened()
        else:
            self.fail(self.unknown("was cut off before"))

    def enter(self) -> None:
        episode, journal = self.episode, self.core.journal
        if journal and self.waits_for_forks():
            return
        self.effect = effect = self.make_effect()
        episode.issue(self, effect, self._ended)
        self.entries += 1
        if self.key:
            return
        self.key = effect.id
        self.came_to = "unknown"
        if self.machine.inside_call:
            if episode.host and not self._given_key:
                self._given_key = self._key_in_nested_run()
            for outer in self._around():
                outer._note_inner(self)
        if journal or self.repeats:  # Otherwise it needs its key only if in doubt.
            self.start_on_record()
        if journal:
            episode.note_call(self.key, self)

    def _key_in_nested_run(self) -> str:
        call = digest(self.name + self.input_digest())
        return "" if self.core.root.is_old else self.episode.key_for(call)

    def waits_for_forks(self) -> bool:
        """In a thread that has forks, they hear of each attempt first. Then it is entered."""
        core = self.core
        assert core.journal
        if self.announced:
            return False
        self.announced = True
        if not core.journal.recorded("forks", core.forks and True):
            return False
        effect = announce(self, lambda may_start: self.enter() if may_start else self.overtaken())
        if not (self._given_key or self.key):
            nested = self._key_in_nested_run() if self.episode.host else ""
            self._given_key = nested or f"{core.run_id}-{effect.id}"
        return True

    def overtaken(self) -> None:
        """Another call has just taken its claims, or made an attempt whose outcome is unknown."""
        self.fail(self.unknown("has been tried in another branch or a fork of this thread"))

    def begin_fields(self, effect: Effect) -> dict[str, Any]:
        if effect is not self.effect:  # One of its guardrails.
            return {}
        own_key = effect.id == self.key and not (self.repeats or self._given_key)
        fields = {"input": self.input_digest()} | ({} if own_key else {"key": self.idempotency_key})
        return {**fields, "again": True} if self._heir_of and self.entries == 1 else fields

    # Ending.

    def _ended(self, outcome: Outcome) -> None:
        self.effect = None
        if type(outcome) is Suspended:
            self.in_doubt = True  # Noted only if it ends so: it is still under way.
            self._suspend(outcome.interrupts)
            return
        if self.episode.host and outcome is not Cut.SKIPPED:
            self.episode.note_acted()
        if self.hosting:
            self.guests.code_ended(outcome)
        if isinstance(outcome, Returned):
            self.came_to = "ok"
            if self.in_doubt or self.core.doubts:
                self.settle()
            self.returned(outcome.value)
        elif isinstance(outcome, Raised):
            self._raised(outcome.error)
        else:
            assert isinstance(outcome, Cut)
            self._cut(outcome)

    def _raised(self, error: BaseException) -> None:
        self.in_doubt, self.came_to = False, "failed"
        if self.stopping and self._only_passes_on_the_stop(error):
            self.doubt()
        elif isinstance(error, OutcomeUnknown) and not self.hosting:
            self._cut(Cut.TIMED_OUT, error)  # The code's own word that it never heard back.
        else:
            if isinstance(unwrapped(error), (*ENDS_THE_TREE, TooLong)):
                self.doubt()
            elif self._inner:
                self.leave_inner_keys("/".join(self.guest_path))
            self.raised(error)

    def _only_passes_on_the_stop(self, raised: BaseException) -> bool:
        """Whether the code raised what its own run told it: that the tree is stopping."""
        error, risen = unwrapped(raised), self.risen()
        echoes = self.core.decide("echo", lambda: error in risen or None, rare=True)
        return bool(echoes) or isinstance(error, RunCancelled)

    def risen(self) -> list[RunError]:
        return [cause.error for frame in self.lineage() for cause in frame.causes]

    def _cut(self, how: Cut, said: OutcomeUnknown | None = None) -> None:
        if how is not Cut.SKIPPED:
            self.was_cut_off = True
            self.doubt()
        elif self.entries == 1 and not self.repeats:
            self.came_to = None
        if self.stopping or how in (Cut.SKIPPED, Cut.INTERRUPTED):
            self.cut_off(how)
        elif how is Cut.LOST and (self.idempotent or self._host_is_approved()):
            self.enter_afresh()
        else:
            self.unsure(how, said)

    def finish(self) -> None:
        if self.in_doubt:
            self.doubt()
        elif self.machine.node_calls is not None and self.entries and self.completed:
            self.machine.node_calls.append(self)
        if self.entry and self.came_to == "ok" and not self.unjournaled:
            self.entry.end("ok", self.value)
        elif self.entry:
            self.end_on_record(self.entry, self.value)
        if doubt := self.repeats or self._heir_of:
            self.core.end_repeat(doubt)
        # The records of its runs can come after its own end.
        if self.episode.calls and not self.hosting:
            self.episode.forget_call(self.key)
        Frame.finish(self)

    def clear(self) -> None:
        super().clear()
        self.effect = None  # Code that timed out may yet try to start a run under it.

    # When nobody knows how it ended.

    def unsure(self, how: Cut, said: OutcomeUnknown | None = None) -> None:
        """It may have had its effect. Where the run can wait, a human decides."""
        if self.core.durable and not self.idempotent:
            self._ask_what_happened()
        elif not said:
            self.cut_off(how)
        elif self.idempotent:
            self.raised(said)
        else:
            self.fail(said)

    def unknown(self, why: str) -> OutcomeUnknown:
        way = "If it is safe to run twice, declare it with idempotent=True."
        if self.idempotent:
            way = "Its rows cannot go on until it is repeated, or with a store, a human decides."
        problem = f"{self.what} {why}, so its outcome is unknown. {way}"
        return OutcomeUnknown(problem, tool=self.name)

    def _ask_what_happened(self) -> None:
        self.note_asking()
        ask(self, self.interrupt("unknown"), self._told, self.returns)

    def _told(self, outcome: Outcome) -> None:
        decision = outcome.value if isinstance(outcome, Returned) else None
        if isinstance(decision, Approve):
            self._approved = True
            if (doubt := self.repeats) and not self.key and self.was_ruled_out(doubt.key):
                self.repeats, self._heir_of, self._given_key = None, doubt, doubt.key
            self.enter_approved()
        elif isinstance(decision, Reject) and (later := self.later_attempt(self.idempotency_key)):
            self.in_doubt = self.in_doubt and later == "unknown"
            self.overtaken()
        elif isinstance(decision, Answer | Reject):
            self.start_on_record()
            self.in_doubt, self.unjournaled = False, True
            self.decide_doubt(self.idempotency_key, happened=isinstance(decision, Answer))
            if isinstance(decision, Answer):
                self.came_to = "ok"
                self.returned(decision.value)
            else:
                self.came_to = None
                self.had_no_effect(decision.reason)
        else:
            self.cut_off(Cut.LOST)

    def enter_approved(self) -> None:
        self.enter()

    def enter_afresh(self) -> None:
        self.enter()

    def may_begin(self) -> bool:
        """Whether its policy still allows it, after a crash or news from a fork."""
        return True

    def had_no_effect(self, reason: str) -> None:
        """So a human says of the call in doubt."""
        self.raised(RuntimeError(f"It was cut off, and recorded as failed. {reason}"))

    # Hosting the runs that its code starts, and its questions.

    @cached_property
    def guests(self) -> Guests:
        self.hosting = True
        return Guests(self)

    @property
    def guest_path(self) -> tuple[str, ...]:
        return self.path

    def guest_scope(self) -> Scope:
        return self.scope

    def question(self, text: str) -> Any:
        """`ctx.ask`."""
        if not self.key:
            raise UsageError("ctx.ask works only in a tool or a graph's function.")
        return self.guests.question(text)

    def progress(self, data: Any, driver: Any) -> None:
        """`ctx.emit`."""
        if not self.key:
            super().progress(data, driver)
        if self.sinks:
            report_progress(self, data, driver)

    def conclude(self, effect: Effect, outcome: Outcome) -> Outcome:
        own = effect is self.effect and not self.core.replaying
        return self.guests.conclude(outcome) if own else outcome

    def stop(self, hard: bool) -> None:
        super().stop(hard)
        if self.hosting:
            self.guests.cancel(hard)

    def _suspend(self, interrupts: tuple[Interrupt, ...]) -> None:
        if self.stopping:
            self.cut_off(Cut.INTERRUPTED)
        elif self.idempotent:
            self.guests.wait_for(interrupts)
        else:
            self.fail(
                self.wrap(
                    "paused for a human, and would have to run again from its top. Declare it "
                    "with idempotent=True if that is safe, or nest the agent with as_tool()."
                )
            )
