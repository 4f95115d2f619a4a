"""What a prompt's records say of its calls of tools and nodes: above all, which are in doubt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from haltwise.engine.content import digest
from haltwise.engine.doubts import Doubt, without
from haltwise.engine.effects import Cut, Raised, Suspended
from haltwise.engine.journal import labels
from haltwise.engine.journal.carry import Path
from haltwise.engine.journal.records import Begin, Record, StoredStep, Summary
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMResponse
from haltwise.states.errors import CheckpointError
from haltwise.states.run_table import split


class Calls:
    """The calls of one prompt, each described as the `Doubt` that it would be.

    Args:
        before: The doubts that earlier prompts left.

    Attributes:
        doubts: Those that stand after these records.
        open: The calls that are under way, by the id of their effect.
        finished: Those whose result is on record, likewise.
        waiting: Those that unwound to wait for a human, with that id, by their keys.
        summarised: The ids of the finished calls that a summary with dialogues has followed.
        requests: The path of each request, by its id.
        arguments: Those of each call that a model wrote, by its name and their digest.
        agents: The one that is active at each path.
    """

    FIELDS = frozenset({"cut", "raised", "doubts", "settled"})
    """An ended prompt with none of these in its records has changed no doubt."""

    def __init__(self, records: Sequence[Record], run_id: str, before: Mapping[str, Doubt]) -> None:
        self.doubts, self._run_id = dict(before), run_id
        self.open: dict[str, Doubt] = {}
        self.finished: dict[str, Doubt] = {}
        self.waiting: dict[str, tuple[str, Doubt]] = {}
        self.summarised: set[str] = set()
        self.requests: dict[str, Path] = {}
        self._replies: dict[Path, Sequence[ToolCall]] = {}
        self.arguments: dict[tuple[str, str], str] = {}
        self._places: dict[Path, tuple[str, str] | None] = {}
        self._unmarked: dict[str, list[Doubt]] = {}
        self._inferred: list[Doubt] = []
        self._unknown: dict[str, str | None] = {}
        self.agents: dict[Path, str] = {}
        for record in records:
            self.take(record)

    def take(self, record: Record) -> None:
        if isinstance(record, Begin):
            self._began(record)
        elif isinstance(record, StoredStep):
            self._stepped(record)
        elif isinstance(record, Summary):
            self._summarised(record)

    def _summarised(self, summary: Summary) -> None:
        self._unknown |= {ask.id: ask.tool for ask in summary.interrupts if ask.kind == "unknown"}
        if summary.carries:
            self.summarised.update(self.finished)
        if summary.status != "paused":  # Such as a call under a tool whose process died.
            self.doubts |= {each.key: each for each in (*self.open.values(), *summary.doubts)}

    def _began(self, begin: Begin) -> None:
        if begin.reserved:
            self.requests[begin.id] = begin.path
            return
        known = begin.key or f"{self._run_id}-{begin.id}", begin.name, begin.path
        if begin.input is None:
            self._began_unmarked(begin.id, Doubt(*known))
        elif (arguments := self.arguments.get((begin.name, begin.input))) is None:
            self.open[begin.id] = Doubt(*known, input=begin.input)
        else:
            place, agent = self._places.get(begin.path), self.agents.get(begin.path)
            self.open[begin.id] = Doubt(*known, arguments, place=place, agent=agent)

    def _stepped(self, step: StoredStep) -> None:
        outcome = step.outcome
        if isinstance(outcome, LLMResponse) and step.id in self.requests:
            self._replies[self.requests[step.id]] = outcome.calls
            self.arguments |= {(c.name, digest(c.arguments)): c.arguments for c in outcome.calls}
        for label, said in step.decided.items():
            if label.startswith(labels.UNWRITTEN):
                self.arguments[said[0], digest(said[1])] = said[1]
        if step.kind == "step" and (call := self.open.pop(step.id, None)):
            self.waiting.pop(call.key, None)
            if isinstance(outcome, Suspended):
                self.waiting[call.key] = (step.id, call)
            elif not isinstance(outcome, Cut | Raised):
                self.finished[step.id] = replace(call, place=None) if call.place else call
        if self._unmarked:
            self._stepped_unmarked(step)
        for key in step.settled:
            self.doubts = without(self.doubts, key)
        for doubt in step.doubts:
            self.doubts[doubt.key] = doubt
        for move in step.moves:
            state = split(move.to)[0]
            self.agents[move.path] = move.machine
            self._places[move.path] = (move.machine, state) if state else None

    # Version 0.1 marked neither a call's input nor its doubt. Both follow from its other records.

    def could_be(self, effect_id: str, call: Doubt) -> list[Doubt]:
        """`call`, and the other calls of its reply that its `begin` record may be of."""
        return [call, *self._unmarked.get(effect_id, [])[1:]]

    def _began_unmarked(self, effect_id: str, call: Doubt) -> None:
        asked = [each for each in self._replies.get(call.path, ()) if each.name == call.name]
        if not asked and call.name != call.path[-1]:
            return  # A guardrail or an error handler.
        place, sure = self._places.get(call.path), len(asked) == 1
        could_be = [
            replace(call, arguments=each.arguments, place=place, keyed=sure)
            if at == 0
            else Doubt(f"{call.key}+{at}", call.name, call.path, each.arguments, keyed=False)
            for at, each in enumerate(asked)
        ] or [call]
        self.open[effect_id], self._unmarked[effect_id] = could_be[0], could_be
        same = (call.name, could_be[0].arguments)
        self.doubts = {k: d for k, d in self.doubts.items() if (d.name, d.arguments) != same}

    def _stepped_unmarked(self, step: StoredStep) -> None:
        outcome, could_be = step.outcome, self._unmarked.get(step.id, ())
        unstorable = isinstance(outcome, Raised) and isinstance(outcome.error, CheckpointError)
        if unstorable or (isinstance(outcome, Cut) and outcome is not Cut.SKIPPED):
            self.doubts.update((each.key, each) for each in could_be)
            self._inferred += could_be
        elif tool := self._unknown.get(step.asked or ""):
            for decided in (each for each in self._inferred if each.name == tool):
                self.doubts.pop(decided.key, None)
