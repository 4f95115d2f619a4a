"""The journal of one prompt: every outcome, and what the user's functions decided.

It is written ahead: a request, tool or node begins only once its `begin` record is stored. While
a guardrail is deciding, the record of what it is checking is held back, with all that follows it.
If the verdict is no, that record is stored without its content.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import Any

from haltwise.budgets.ledger import Charge
from haltwise.engine.effects import Ask, CallModel, Effect, Outcome, Raised, RunCode
from haltwise.engine.journal.codec import Json, Unstorable, dump_value
from haltwise.engine.journal.outcomes import dump_outcome, without_text
from haltwise.engine.journal.records import (
    FORMAT,
    SCREENING,
    Shared,
    StoredStep,
    dump_charge,
    encode,
)
from haltwise.engine.journal.withholding import withhold, withhold_quotes
from haltwise.states.errors import CallbackError, CheckpointError
from haltwise.states.outline import guardrails_in
from haltwise.states.table import Edge


class Misfit(Exception):
    """A replay has left the path that the journal records."""


class _Draft:
    """A step's record while it may still lose its content.

    Attributes:
        blind: It is being replayed from a record that has lost it.
    """

    def __init__(self, record: Json) -> None:
        self.record, self.blind = record, "withheld" in record


class Hold:
    """The records that are kept from the store until a gate has its verdicts."""

    def __init__(self, drafts: list[_Draft], of_prompt: bool) -> None:
        self.drafts, self.of_prompt = drafts, of_prompt

    @property
    def blind(self) -> bool:
        """A replay has only a placeholder for what this holds, as it was blocked the first time."""
        return any(draft.blind for draft in self.drafts)


class Journal:
    """The records of one prompt, and the step that is being recorded or replayed.

    Args:
        outline: That of the thread's last prompt.
        shared: As reading `stored` has left it, so that its numbers go on.
        stored: The records that the prompt has already, if it is being resumed.
        preface: Lines to store ahead of its next records.

    Attributes:
        taken: How many of `records` have been handed to the store.
        expected: In a replay: the step in hand.
        guardrails: Those that the prompt began with. A step names its own only where they differ.
        reserving: The requests that have a reservation on the ledger, oldest first.
    """

    _first: _Draft | None = None
    _screening = False

    def __init__(
        self, outline: Any, shared: Shared, stored: Sequence[Json] = (), preface: Sequence[str] = ()
    ) -> None:
        self._preface = preface
        self.expected: StoredStep | None = None
        self._expected_labels: Collection[str] = ()
        self.guardrails = guardrails_in(outline) if stored else {}
        self.records, self.taken = list(stored), len(stored)
        self._outline, self._shared = outline, shared
        self._held: Counter[int] = Counter()
        self._released: list[Hold] = []
        self._step = _Draft({})
        self._moves: list[tuple[Any, ...]] = []
        self._asked: dict[str, int] = {}
        self._inputs: set[str] = set()
        self.reserving: dict[CallModel, None] = {}
        self._judges: list[Effect] = []

    # For the store.

    def storable(self) -> int:
        """How many records are clear of every hold."""
        if not self._held:
            return len(self.records)
        end = self.taken
        while end < len(self.records) and id(self.records[end]) not in self._held:
            end += 1
        return end

    @property
    def holds_back(self) -> bool:
        """Whether a record that is added now must wait for a verdict."""
        return self.storable() < len(self.records)

    @property
    def has_news(self) -> bool:
        return bool(self._preface or self._screening) or self.storable() > self.taken

    def take(self) -> list[str]:
        start, self.taken = self.taken, self.storable()
        preface = [SCREENING] if self._screening and not self.taken else self._preface
        self._preface, self._screening = (), False
        return [*preface, *map(encode, self.records[start : self.taken])]

    # A judge that waits for room in a budget, where held requests may be waiting for its verdict.

    def note_reserved(self, request: CallModel) -> None:
        self.reserving[request] = None

    def note_settled(self, request: CallModel) -> None:
        del self.reserving[request]

    def note_waiting_judge(self, waiter: Effect) -> None:
        self._judges.append(waiter)

    def has_waiting_judge(self) -> bool:
        judges = self._judges
        while judges and judges[-1].id not in judges[-1].frame.episode.pending:
            judges.pop()
        return bool(judges)

    # Records that stand alone.

    def started(self, effect: Effect, fields: Json) -> None:
        if isinstance(effect, CallModel):
            # What to charge if this process dies before the request is settled.
            reservation = effect.reservation()
            if self._held and not effect.gated and (end := self.storable()):
                self.records.insert(end, dump_charge("ahead", effect.id, reservation, Shared()))
            self.records.append(dump_charge("begin", effect.id, reservation, self._shared))
        else:
            by = self._shared.dump((effect.path, effect.name))
            self.records.append({"t": "begin", "id": effect.id, "by": by, **fields})

    def is_new_input(self, digest: str) -> bool:
        """True the first time, so that a value that many nodes get is stored once."""
        new = digest not in self._inputs
        self._inputs.add(digest)
        return new

    def charged(self, effect_id: str, charge: Charge) -> None:
        self.records.append(dump_charge("charge", effect_id, charge, self._shared))

    @property
    def is_summarised(self) -> bool:
        return bool(self.records[-1]["t"] == "summary")

    def summarised(self, summary: Json) -> None:
        self.records.append(summary)

    # Steps.

    def expect(self, step: StoredStep | None) -> Collection[str]:
        """Replay `step` next, or with None, go back to recording. Gives its decisions' labels."""
        self.expected, self._expected_labels = step, ()
        if step and (step.decided or step.failed):
            self._expected_labels = labels = {*step.decided, *step.failed}
            if "#" in "".join(labels):
                labels.update([key.rpartition("#")[0] for key in labels if "#" in key])
        return self._expected_labels

    def open(self, kind: str, effect_id: str, at: float) -> None:
        record: Json = {}  # A replay's is never stored.
        if self.expected is None:
            record = {"t": kind, "id": effect_id, "at": round(at, 6)}
        elif self.expected.withheld:
            record = {"withheld": True}
        self._step = _Draft(record)
        if kind == "start":
            self._first = self._step

    def begin_prompt(self, fields: Json, outline: Json, prompt_id: str | None) -> None:
        # Written before the input guardrails run, so that a crash during them leaves a trace.
        self._screening = self._outline is not None
        self.note(format=FORMAT, noted=True, **fields, **_named(prompt_id))
        if outline != self._outline:
            self.note(outline=outline)
        self.guardrails = guardrails_in(outline)

    def note(self, **fields: Any) -> None:
        self._step.record.update(fields)

    def add(self, name: str, entry: Any) -> None:
        self._step.record.setdefault(name, []).append(entry)

    def outcome(self, effect: Effect, outcome: Outcome) -> Outcome:
        """Record it. A result that cannot be stored becomes a failure."""
        if isinstance(effect, Ask):
            self.note(asked=effect.interrupt.id)
            if reply := effect.reply:
                self.note(prompt=dump_value(reply.messages, Any, False), **_named(reply.prompt_id))
        try:
            stored = dump_outcome(effect, outcome)
            self._step.record.update(without_text(stored, effect) if effect.secret else stored)
        except Unstorable as problem:
            name = effect.name if isinstance(effect, RunCode) else "/".join(effect.path)
            outcome = Raised(CheckpointError(f"The result of {name} cannot be stored: {problem}."))
            self._step.record.update(dump_outcome(effect, outcome))
        return outcome

    def moved(self, path: tuple[str, ...], table: str, edge: Edge) -> None:
        self._moves.append((path, table, edge.source, edge.event, edge.to, edge.guard, edge.number))

    def decide(self, label: str, choose: Callable[[], Any], rare: bool) -> Any:
        if rare and self.expected and label not in self._expected_labels:
            return None
        count = self._asked[label] = self._asked.get(label, 0) + 1
        key = label if count == 1 else f"{label}#{count}"
        if expected := self.expected:
            if key in expected.failed:
                raise CallbackError(expected.failed[key])
            if not rare and key not in expected.decided:
                raise Misfit(f"it now depends on {label}, which the journal has no verdict of")
            return expected.decided.get(key)
        try:
            value = choose()
        except CallbackError as error:
            self._step.record.setdefault("failed", {})[key] = str(error)
            raise
        if value is not None or not rare:
            self._step.record.setdefault("decided", {})[key] = value
        return value

    def recorded(self, label: str, value: Any) -> Any:
        """A rare decision that cost nothing to work out, so that a replay does so too."""
        if self.expected:
            if label not in self._expected_labels:
                return None
        elif value is None:
            self._asked[label] = self._asked.get(label, 0) + 1
            return None
        return self.decide(label, lambda: value, True)

    def hold(self, *, only_prompt: bool = False) -> Hold | None:
        """Hold this step back, and whatever a gate that has just passed it on was holding."""
        drafts = [
            d for hold in self._released if hold.of_prompt == only_prompt for d in hold.drafts
        ]
        if not only_prompt or self._step is self._first:
            drafts.append(self._step)
        elif self._first and id(self._first.record) in self._held and not self.expected:
            drafts.append(self._first)
        self._held.update(id(draft.record) for draft in drafts)
        return Hold(drafts, only_prompt) if drafts else None

    def release(self, hold: Hold, *, blocked: bool, unused: bool = False) -> None:
        """A reply that has calls is no answer, and a replay needs it unless it went `unused`."""
        self._held -= Counter(id(draft.record) for draft in hold.drafts)
        if not blocked:
            self._released.append(hold)
        for draft in hold.drafts if blocked else ():
            if unused or "calls" not in draft.record.get("reply", ()):
                withhold(draft.record)
        for first in (draft.record for draft in hold.drafts if draft.record.get("t") == "start"):
            # The nodes that waited behind it have the prompt, and their records are now free too.
            if "withheld" in first and id(first) not in self._held:
                for record in (*self.records[self.taken :], self._step.record):
                    withhold_quotes(record)

    def withhold_step(self) -> None:
        withhold(self._step.record)

    def close(self) -> None:
        moves, self._moves = self._moves, []
        self._asked.clear()
        self._released.clear()
        if self.expected:
            if moves != self.expected.moves:
                _compare(self.expected, moves)
            return
        if moves:
            self._step.record["moves"] = [self._shared.dump(move) for move in moves]
        self.records.append(self._step.record)


def _named(prompt_id: str | None) -> Json:
    return {} if prompt_id is None else {"prompt_id": prompt_id}


def _compare(step: StoredStep, taken: list[tuple[Any, ...]]) -> None:
    """Guards may be renamed and rows renumbered, so long as the same moves are made."""
    stored, made = ([move[:5] for move in each] for each in (step.moves, taken))
    if stored != made:
        was, now = next(pair for pair in zip_longest(stored, made) if pair[0] != pair[1])
        raise Misfit(f"where the journal has {_show(was)}, the table now makes {_show(now)}")


def _show(move: Any) -> str:
    return f"{move[1]}: {move[2]} --{move[3]}--> {move[4]}" if move else "no move"
