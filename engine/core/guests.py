"""The runs that a call's code starts, and the questions that it asks.

Each run is an episode that joins the tree. If one pauses, the code unwinds, and is entered again
from its top once there is an answer. It then finds its episodes as it left them, in memory or from
the journal.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from typing import TYPE_CHECKING, Any

from haltwise.budgets.errors import RunError
from haltwise.engine.content import digest
from haltwise.engine.copies import copied
from haltwise.engine.core.asking import ask
from haltwise.engine.core.episode import Episode
from haltwise.engine.effects import Ask, Cut, Outcome, Raised, Returned, Suspended
from haltwise.engine.interrupts import Answer, Decision, Interrupt, Paused, Reject
from haltwise.engine.journal.codec import dump_error, load_error
from haltwise.engine.journal.outcomes import NoVerdict
from haltwise.engine.journal.records import Begin, Record, StoredStep
from haltwise.engine.resolver import ranked
from haltwise.states.errors import OutcomeUnknown, RunCancelled, ToolRetry
from haltwise.states.guardrail import Verdict

if TYPE_CHECKING:
    from haltwise.engine.core.call import Call


class Guests:
    """What one call's code has started and asked, through all of its entries."""

    def __init__(self, host: Call) -> None:
        self._host = host
        self.episodes: dict[str, Episode] = {}
        self._stored: dict[str, list[Record]] = {}
        self._decisions: dict[str, Decision] = {}
        self._asks: dict[str, Ask] = {}
        self._errors: list[RunError] = []
        self._dropped: list[Episode] = []
        self._maybe_busy: list[Episode] = []
        self._attempt = ""
        self._begin_entry()

    def _begin_entry(self) -> None:
        self._questions: list[Interrupt] = []
        self._joined: dict[str, None] = {}
        self._seen: Counter[str] = Counter()

    def _name(self, text: str) -> str:
        """The same in each entry, if the code does the same."""
        self._seen[known := digest(text)] += 1
        return f"{known}-{self._seen[known]}{self._attempt}"

    # Runs.

    def set_aside(self, name: str, record: Record) -> None:
        """Only the code that started a run knows its definition, so its records wait for that."""
        self._stored.setdefault(name, []).append(record)

    def find(self, described: str) -> tuple[str, Episode | None, Sequence[Record]]:
        """The name of a run that the code starts, and what an earlier entry left of it."""
        host = self._host
        self._kill_dropped()
        if host.stopping:
            raise RunCancelled(f"The run around {host.name} is stopping, so nothing new starts.")
        name = self._name(described)
        if name not in self.episodes and name not in self._stored and self._has_left_a_run():
            raise OutcomeUnknown(
                f"{host.name} was entered again and started a different run, which could repeat "
                "what the first one did. Give its runs the same prompts each time, with no clock "
                "in them.",
                tool=host.name,
            )
        return name, self.episodes.get(name), self._stored.get(name, ())

    def join(self, name: str, episode: Episode) -> None:
        """The run goes on, with the answers that it was waiting for."""
        self._stored.pop(name, None)
        self.episodes[name], self._joined[name] = episode, None
        self._maybe_busy.append(episode)
        waiting = (each.id for each in episode.interrupts)
        episode.answer({each: self._decisions[each] for each in waiting if each in self._decisions})

    def _has_left_a_run(self) -> bool:
        """Whether a run from an earlier entry, which ran a tool or node, has not been rejoined."""
        if self._host.entries == 1 and not self._stored:
            return False
        for records in self._stored.values():
            code = {each.id for each in records if isinstance(each, Begin) and not each.reserved}
            steps = (each for each in records if isinstance(each, StoredStep))
            if code - {each.id for each in steps if isinstance(each.outcome, Verdict | NoVerdict)}:
                return True
        return any(each.acted for name, each in self.episodes.items() if name not in self._joined)

    def note_dropped(self, episode: Episode) -> None:
        self._dropped.append(episode)

    def any_busy(self) -> bool:
        """Whether a run that the code is awaiting can go on without a human."""
        runs = self._maybe_busy
        while runs and (runs[-1].dropped or not runs[-1].busy):
            runs.pop()
        return bool(runs)

    def _kill_dropped(self) -> None:
        while self._dropped:
            self._dropped.pop(0).kill()

    def cancel(self, hard: bool) -> None:
        for episode in self.episodes.values():
            self._host.core.post(partial(episode.cancel, hard=hard))

    # Questions.

    def question(self, text: str) -> Any:
        """It may come from the code's own thread, so it only notes the question."""
        host = self._host
        asked = f"{host.core.run_id[:12]}-{host.key}.{self._name(text)}"
        decision = self._decisions.get(asked)
        if isinstance(decision, Answer):
            return copied(decision.value)
        if isinstance(decision, Reject):
            raise ToolRetry(host.phrases.rejected.format(reason=decision.reason))
        self._questions.append(Interrupt(asked, "question", host.path, host.name, None, text))
        raise Paused

    def wait_for(self, interrupts: Sequence[Interrupt]) -> None:
        self._keep_asks(interrupts)
        if any(each.id in self._decisions for each in interrupts):
            self._host.enter()  # The answer came while the code was still running.

    def _keep_asks(self, interrupts: Sequence[Interrupt]) -> None:
        wanted = {each.id: each for each in interrupts}
        for asked in [asked for asked in self._asks if asked not in wanted]:
            self._host.core.withdraw(self._asks.pop(asked))
        for asked, interrupt in wanted.items():
            if asked not in self._asks and asked not in self._decisions:
                self._asks[asked] = ask(self._host, interrupt, partial(self._answered, asked), Any)

    def _answered(self, asked: str, outcome: Outcome) -> None:
        host, wanted = self._host, self._asks.pop(asked, None)
        if isinstance(outcome, Returned):
            self._decisions[asked] = outcome.value
            if host.core.journal and (self.episodes or self._stored):
                host.core.journal.note(unchecked=True)  # The run's own guardrails come later.
            if wanted and host.effect is None:
                host.enter()

    # The end of an entry.

    def conclude(self, outcome: Outcome) -> Outcome:
        """Before the code's outcome is taken: it is a pause if anything it did is waiting."""
        self._kill_dropped()
        # A run that may be another user's is the code's own if its pause has unwound the code.
        unwound = isinstance(outcome, Raised) and isinstance(outcome.error, Paused)
        joined = (self.episodes[name] for name in self._joined)
        waiting = [each for each in joined if unwound or not each.options.private]
        interrupts = [*self._questions, *(each for e in waiting for each in e.interrupts)]
        self._begin_entry()
        if outcome is Cut.LOST:
            return outcome  # If the code runs again, it finds its runs as they are.
        if interrupts and not (isinstance(outcome, Cut) or any(e.busy for e in waiting)):
            return Suspended(tuple(interrupts))
        for episode in self.episodes.values():
            episode.kill()
            for error in ranked([*episode.machine.causes, *episode.handled]):
                if not episode.options.private or _holds(outcome, partial(is_, error)):
                    self._errors.append(error)
        self.episodes.clear()
        return outcome

    def code_ended(self, outcome: Outcome) -> None:
        """What its runs raised stays on record, although a replay does not run them again."""
        host = self._host
        self._keep_asks(())
        if outcome is not Cut.LOST:  # Its runs have ended. If it is entered again, it has new ones.
            self._attempt += "r"
            self._stored.clear()
        risen = host.risen() + ([unwrapped(outcome.error)] if isinstance(outcome, Raised) else [])
        errors, self._errors = [error for error in self._errors if error not in risen], []
        stored = host.core.decide("nested", lambda: [*map(dump_error, errors)] or None, rare=True)
        found: list[Any] = [*map(load_error, stored or ())] if host.core.replaying else errors
        host.episode.take_as_handled([host.cause(error, at) for at, error in enumerate(found)])


def _holds(outcome: Outcome, matches: Callable[[BaseException], bool]) -> bool:
    """Whether the code raised such an exception, alone or in a group."""
    if not isinstance(outcome, Raised):
        return False
    return BaseExceptionGroup("", [outcome.error]).subgroup(lambda e: matches(e)) is not None


def unwrapped(raised: BaseException) -> Any:
    while isinstance(raised, BaseExceptionGroup) and len(raised.exceptions) == 1:
        raised = raised.exceptions[0]
    return raised
