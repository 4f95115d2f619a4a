"""The pure step function: take one outcome, and leave the next effects for a driver.

A run is a tree of frames (machines, and the calls under them). A frame issues an effect with the
method that takes its outcome. `Core.step` calls that method, and then whatever it set off, until
every frame is waiting again. There is no I/O, clock or randomness here: time comes with each
outcome. So the same outcomes always give the same run, which is all that resuming needs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from haltwise.budgets.errors import RunError
from haltwise.engine.doubts import Doubt, without
from haltwise.engine.effects import AwaitBudget, CallModel, Cut, Effect, Outcome, Returned, Wait
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.journal import labels
from haltwise.engine.journal.codec import dump_error
from haltwise.engine.journal.records import StoredStep
from haltwise.engine.journal.writer import Journal
from haltwise.engine.policy.record import CallRecord
from haltwise.states.errors import CallbackError

if TYPE_CHECKING:
    from haltwise.engine.core.episode import Episode
    from haltwise.engine.core.frame import Frame

_USUAL = (labels.APPROVAL, labels.QUOTE)
"""The decisions, by the start of their labels, that some runs make at every turn."""


class Core:
    """The step function, and what one tree of runs shares.

    Attributes:
        now: Seconds that the run has been going, less its pauses.
        durable: The journal is stored, so an unknown outcome can wait for a human.
        doubts: The thread's calls in doubt, by their keys.
        asked: The interrupts that the journal has, by the ids of their effects.
        record: The thread's calls.
        forks: If the thread has any: the log that it shares with them.
        retrying: The prompt had failed on a model error, and has been taken back to before that.
        is_reachable: The user's code has had a `RunContext`, which it may use after the run.
        replays_unusual: The step that is being replayed has a decision that is not `_USUAL`, such
            as a policy's. The replay must follow it, though today's definition may have no policy.
        takes_rare_decisions: This step is being recorded, or `replays_unusual`. If not, a
            `rare` decision would give None, so a turn saves itself the asking.
        to_cancel: Effects that the driver must cancel. It empties this list.
        stepped: The nested runs that have taken a step. The driver empties this too.
    """

    root: Episode
    forks: Any = None
    retrying = is_reachable = _catching_up = False
    _repeating: frozenset[str] = frozenset()

    def __init__(
        self,
        run_id: str | Callable[[], str],
        journal: Journal | None,
        durable: bool,
        doubts: Mapping[str, Doubt],
        asked: Mapping[str, Interrupt],
        record: CallRecord,
    ) -> None:
        self._run_id, self.journal, self.durable = run_id, journal, durable
        self.doubts, self.asked, self.record = dict(doubts), asked, record
        self.now, self.replaying, self.replays_unusual = 0.0, False, False
        self.takes_rare_decisions = journal is not None
        self.to_cancel: list[Effect] = []
        self.stepped: dict[Any, None] = {}
        self.soon: list[tuple[Frame, Callable[[Any], None], Any]] = []
        """What is to go on later in this step, so that the stack stays flat."""
        self._posted: list[Callable[[], None]] = []
        self._waiting: dict[AwaitBudget, None] = {}

    @property
    def run_id(self) -> str:
        """Most runs with no store never need one."""
        if not isinstance(self._run_id, str):
            self._run_id = self._run_id()
        return self._run_id

    def begin_with(self, root: Episode) -> None:
        self.root = root

    def share_with(self, forks: Any) -> None:
        self.forks = forks

    def note_retry(self) -> None:
        self.retrying = True

    def discard(self) -> None:
        del self.root

    def expect(self, step: StoredStep | None) -> None:
        """Replay `step` next, at its time. With None, go back to running."""
        assert self.journal
        if step:
            self.now = step.at
        self.replaying, self.replays_unusual = step is not None, False
        for label in self.journal.expect(step):
            if not label.startswith(_USUAL):
                self.replays_unusual = True
        self.takes_rare_decisions = self.replays_unusual or step is None

    # Steps.

    def step(self, effect: Effect, outcome: Outcome, at: float) -> None:
        """Take the outcome of `effect`. One for an effect that was withdrawn changes nothing."""
        frame: Frame = effect.frame
        episode = frame.episode
        if effect.id not in episode.pending:
            return
        if at > self.now:
            self.now = at
        if isinstance(effect, CallModel):
            outcome = effect.vet(outcome)
        elif frame.hosting:
            outcome = frame.conclude(effect, outcome)
        if self.journal is not None:
            self.journal.open("step", effect.id, self.now)
            outcome = outcome if self.journal.expected else self.journal.outcome(effect, outcome)
        self.run(frame, episode.resolve(effect), outcome)

    def stop(self, frame: Frame, error: RunError | None, *, hard: bool, via: str = "") -> None:
        """Stop `frame` from outside its own steps: with an error, or else as cancelled.

        `via` is the key of a call under it, by which a replay finds it. A root needs none.
        """
        if frame.finished:
            return
        if self.journal:
            call = frame.episode.calls.get(via)
            up = list(call.lineage()).index(frame) if call else 0
            self.journal.open("stop", via or f"{frame.episode.key}0", self.now)
            self.journal.note(up=up, hard=hard, error=error and dump_error(error))
        self.run(frame, lambda _: frame.halt(error, hard), None)

    def run(self, frame: Frame, method: Callable[[Any], None], value: Any) -> None:
        """One step: `method(value)`, and all that follows from it."""
        stepped, episode, queue = frame, frame.episode, self.soon
        # A replay skips the steps of a run that a tool started, so they say what they spent.
        before = None
        if episode.host is not None:
            before, self.stepped[episode] = self.journal and self._spent(), None
        while True:
            try:
                method(value)
            except CallbackError as error:
                frame.fail(error)
            if frame.stopping and not (frame.live or frame.finished):
                frame.wind_up()
            if not queue:
                if episode.asks or episode.askers:
                    episode.notice_pauses(stepped)
                if not queue:
                    break
            frame, method, value = queue.pop(0)
        if self.journal is not None:
            if before and (now := self._spent()) != before:
                self.journal.note(spent=[now[0] - before[0], now[1] - before[1]])
            self.journal.close()
        if (self._posted or self._waiting) and not self.replaying:
            self.catch_up()

    def _spent(self) -> tuple[int, int]:
        return self.root.machine.scope.turns, self.root.machine.scope.tool_calls

    def catch_up(self) -> None:
        """Steps that the core brings about itself. A replay finds them in the journal instead."""
        if self._catching_up:  # Each of those steps would come back here, one level deeper.
            return
        self._catching_up = True
        try:
            while self._posted or self._wake_waiters():
                while self._posted:
                    self._posted.pop(0)()
        finally:
            self._catching_up = False

    def _wake_waiters(self) -> bool:
        """In order of arrival, so that small requests cannot starve a large one."""
        woke = False
        for waiter in list(self._waiting):
            if waiter.id in waiter.frame.episode.pending and not self._posted and waiter.ready():
                self.step(waiter, Returned(), self.now)
                woke = True
            if waiter.id not in waiter.frame.episode.pending:
                self._waiting.pop(waiter, None)
        return woke

    def tick(self, at: float) -> None:
        self.now = max(self.now, at)

    # What frames call.

    def note_context(self) -> None:
        self.is_reachable = True

    def post(self, step: Callable[[], None]) -> None:
        """Take a step of its own after this one, as anything that crosses episodes must."""
        if not self.replaying:
            self._posted.append(step)

    def await_budget(self, frame: Frame, waiter: AwaitBudget, then: Callable[[Any], None]) -> None:
        frame.episode.issue(frame, waiter, then)
        self._waiting[waiter] = None

    def interrupt(self, effect: Effect, *, hard: bool) -> None:
        """Its frame is stopping. Requests end at once; other code only if the stop is `hard`."""
        if effect.cancelled:
            return
        if not effect.started:
            then = effect.frame.live[effect]
            self.withdraw(effect)
            effect.frame.live[effect] = then  # The frame must hear of it before it winds up.
            self.soon.append((effect.frame, _skip, effect))
        elif hard or isinstance(effect, CallModel):
            self.cancel(effect)

    def cancel(self, effect: Effect) -> None:
        effect.note_cancelled()
        self.to_cancel.append(effect)

    def withdraw(self, effect: Effect) -> None:
        if effect.id in effect.frame.episode.pending:
            effect.frame.episode.resolve(effect)
            if isinstance(effect, Wait):
                self.cancel(effect)
            else:
                effect.note_cancelled()

    def decide(self, label: str, choose: Callable[[], Any], *, rare: bool = False) -> Any:
        """What `choose()` gives, as a JSON value. A replay reads it from the journal instead.

        A `rare` decision is recorded only when it is not None.
        """
        return self.journal.decide(label, choose, rare) if self.journal else choose()

    # Calls in doubt. A replay changes none: they are read from the records before it begins.

    def recall(self, label: str, matches: Callable[[Doubt], bool]) -> Doubt | None:
        """The oldest doubt that `matches`."""
        found = None
        if self.doubts and not self.replaying:
            found = next(filter(matches, self.doubts.values()), None)
        if self.journal is None:
            return found
        stored = self.journal.recorded(label, found and found.dump())
        return Doubt.load(stored) if stored else None

    def repeat(
        self, matches: Callable[[Doubt], bool], *, or_shared: bool, label: str
    ) -> Doubt | None:
        """The doubt that a new call repeats: one that no other call is repeating, `or_shared`."""
        taken = self._repeating
        free = partial(_is_free, taken, matches) if taken else matches
        none_free = or_shared and taken and not self.free_doubt(matches)
        found = self.recall(label, matches if none_free else free)
        if found:
            self._repeating |= {found.key}
        return found

    def free_doubt(self, matches: Callable[[Doubt], bool]) -> Doubt | None:
        """The oldest doubt that `matches`, and that no call is repeating."""
        return next(filter(partial(_is_free, self._repeating, matches), self.doubts.values()), None)

    def end_repeat(self, doubt: Doubt) -> None:
        self._repeating -= {doubt.key}

    def doubt(self, doubt: Doubt) -> None:
        if not doubt.within and (known := self.doubts.get(doubt.key)) and known.within:
            doubt = replace(doubt, within=known.within)
        if not self.replaying and self.doubts.get(doubt.key) != doubt:
            self.doubts[doubt.key] = doubt
            if self.journal:
                self.journal.add("doubts", doubt.dump())

    def learn(self, key: str, doubt: Doubt | None) -> None:
        """What a fork knows of a call. Their log keeps it, so this journal does not."""
        self.doubts = {**self.doubts, key: doubt} if doubt else without(self.doubts, key)

    def settle(self, key: str) -> None:
        if key in self.doubts and not self.replaying:
            self.doubts = without(self.doubts, key)
            if self.journal:
                self.journal.add("settled", key)


def _is_free(taken: frozenset[str], matches: Callable[[Doubt], bool], doubt: Doubt) -> bool:
    return doubt.key not in taken and matches(doubt)


def _skip(effect: Effect) -> None:
    effect.frame.live.pop(effect)(Cut.SKIPPED)
