"""The timeline's list of steps, and how a step names its call, its question and its place."""

from __future__ import annotations

import json

from haltwise.budgets import display
from haltwise.budgets.display import Sum
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.records import StoredMove
from haltwise.report import said, wording
from haltwise.report.calls import AskedCall, CallIndex
from haltwise.report.said import Said
from haltwise.report.screen import PRIVATE, WITHHELD, Screen
from haltwise.report.trail import Marks, Path, Trail
from haltwise.states.run_table import FAN, split


class Steps:
    """The steps so far, as the page's script gets them. The next one takes these attributes:

    Attributes:
        at: Seconds into the run.
        spent: What the run has spent.
        marks: What the diagram shows.
    """

    def __init__(self, trail: Trail, calls: CallIndex, screen: Screen) -> None:
        self.trail, self._calls, self._screen = trail, calls, screen
        self.all: list[Json] = []
        self.at, self.spent, self.marks = 0.0, Sum(), Marks()
        self._of_record: dict[str, int] = {}

    def add(self, words: Said, about: Json | None = None, *, record: str = "") -> int:
        """Gives its number. `record` is the id of the record that it shows, if it has its own."""
        self._of_record[record] = len(self.all)
        now = {"at": display.seconds(self.at), "spent": str(self.spent), "moves": []}
        self.all.append(
            words._asdict() | now | {"marks": self.trail.ids(self.marks)} | (about or {})
        )
        return len(self.all) - 1

    def tick(self, at: float) -> None:
        self.at = max(self.at, at)

    def mark(self, marks: Marks) -> None:
        self.marks = marks

    def add_at(self, path: Path, words: Said, about: Json | None = None) -> int:
        self.marks = Marks(here := self.trail.here(path), here)
        return self.add(words, {"where": self.where(path), **(about or {})})

    def mark_stopped(self, number: int, path: Path) -> None:
        self.marks = Marks(self.marks.taken, self.marks.now, self.trail.here(path, stopped=True))
        self.all[number]["marks"] = self.trail.ids(self.marks)

    def where(self, path: Path) -> str:
        last = self.trail.last(path)
        agent = last.machine if last and last.machine not in (path[-1], FAN.name) else ""
        state = split(last.source if last.to == "done" else last.to)[0] if last else None
        return " · ".join(filter(None, ["/".join(path), agent, state and f"state {state}"]))

    def naming(self, call: AskedCall | None) -> Json:
        """The call on one line, and a link to the step that its arguments are from."""
        if call is None:
            return {}
        count = len(self._calls.of_reply[call.reply.id])
        origin = call.corrected_in or call.reply
        arguments = self._screen.quote(origin, call.written.arguments)
        hidden = arguments in (WITHHELD, PRIVATE)
        link = f"Call {call.place} of {count} in step" if count > 1 else "Called in step"
        link = "Corrected in step" if call.corrected_in else link
        return {
            "call": wording.signature(call.written.name, "…" if hidden else arguments),
            "from": [link, self._of_record.get(origin.id)],
        }

    def asking(self, asked: Interrupt) -> Json:
        """As `naming`, with what the human was shown."""
        call = self._calls.of_interrupt.get(asked.id)
        about = self.naming(call)
        if not self._screen.shows(asked):
            return about
        if asked.arguments is not None:
            # The arguments that the model wrote come before the defaults.
            order = [*(call.arguments if call else ()), *asked.arguments]
            arguments = {name: asked.arguments[name] for name in order if name in asked.arguments}
            about["call"] = wording.signature(said.subject(asked), json.dumps(arguments))
            about["asked"] = wording.value(arguments)
        if asked.question:
            about["asked"] = asked.question
            about["call"] = f"{about.get('call', '')} {wording.line(asked.question)}".lstrip()
        return about


def transition(move: StoredMove) -> list[str]:
    """Its machine, source, event and destination. A `Parallel` or `Map` goes by its node's name."""
    if move.machine == FAN.name and move.source == "fan_out":
        event = "all ended" if move.event == "joined" else move.event
        return [move.path[-1], "its branches", event, move.to]
    event = f"{move.event} when {move.guard}" if move.guard else move.event
    return [move.machine, move.source, event, move.to]
