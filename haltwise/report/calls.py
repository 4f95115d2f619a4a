"""Which call of which reply each record is about.

A record names only its tool, and the calls of one reply end in any order.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from haltwise.engine.content import digest
from haltwise.engine.interrupts import Approve, Interrupt
from haltwise.engine.items import RunItem, ToolResultItem, results_in
from haltwise.engine.journal.records import Begin, Record, StoredMove, StoredStep, Summary
from haltwise.engine.json_form import json_text
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMResponse
from haltwise.report.said import NEVER_RAN
from haltwise.report.trail import Path


@dataclass(eq=False, slots=True)
class AskedCall:
    """One call that a model asked for.

    Attributes:
        place: Its number in the reply, from 1.
        answered: The model has been sent the results of its reply.
        corrected_in: The step in which its approver gave it these arguments.
        refusal: The result that the model got, if the call was denied or never ran.
    """

    written: ToolCall
    reply: StoredStep
    path: Path
    place: int
    agent: str = ""
    began: bool = False
    asked: bool = False
    denied: bool = False
    answered: bool = False
    corrected_in: StoredStep | None = None
    refusal: ToolResultItem | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError, RecursionError):
            return dict(json.loads(self.written.arguments))
        return {}

    @property
    def taken_up(self) -> bool:
        return self.began or self.asked or self.denied


class CallIndex:
    """An index of the calls of one prompt.

    Attributes:
        of_reply: By the id of the request.
        of_effect: By the id of the tool's effect or of its guardrail's, or by its judge's path.
        of_agent: The calls of `as_tool`, by their keys.
        of_interrupt: By the interrupt's id.
        of_denial: By the id of the step, and that of the call.
    """

    def __init__(self, records: Sequence[Record], items: Iterable[RunItem]) -> None:
        self.of_reply: dict[str, list[AskedCall]] = {}
        self.of_effect: dict[str | Path, AskedCall] = {}
        self.of_agent: dict[str, AskedCall] = {}
        self.of_interrupt: dict[str, AskedCall] = {}
        self.of_denial: dict[tuple[str, str], AskedCall] = {}
        self._every: list[AskedCall] = []
        self._requests: dict[str, Path] = {}
        self._latest: defaultdict[Path, list[AskedCall]] = defaultdict(list)
        for record in records:
            if isinstance(record, Begin):
                self._began(record)
            elif isinstance(record, StoredStep):
                self._stepped(record)
            elif isinstance(record, Summary):
                self._paused(record.interrupts)
        self._find_refusals(items)

    def _named(self, path: Path, name: str | None) -> list[AskedCall]:
        return [call for call in self._latest[path] if call.written.name == name]

    def _with_id(self, path: Path, name: str | None, call_id: str) -> AskedCall | None:
        """The journal does not have the new id of a reply's only call."""
        named = self._named(path, name)
        if len(self._latest[path]) > 1:
            named = [call for call in named if call.written.id == call_id]
        return named[0] if named else None

    def _began(self, begin: Begin) -> None:
        if begin.reserved:
            self._requests[begin.id] = begin.path
        elif begin.checks is not None:
            self._checked(begin.id, begin.path, begin.checks)
        elif call := self._start(begin.path, begin.name, begin.input):
            self.of_effect[begin.id] = call

    def _checked(self, by: str | Path, path: Path, place: int) -> None:
        if 0 <= place < len(self._latest[path]):
            self.of_effect[by] = self._latest[path][place]

    def _start(self, path: Path, name: str, given: str | None) -> AskedCall | None:
        """Version 0.1 kept no digest of the arguments, so only a tool's one call can be told."""
        named = self._named(path, name)
        if given is None:
            for call in named:
                call.began = True
            return named[0] if len(named) == 1 else None
        same = [call for call in named if digest(call.written.arguments) == given]
        found = min(same, key=lambda call: (call.denied, call.began), default=None)
        if found:
            found.began = True
        return found

    def _stepped(self, step: StoredStep) -> None:
        if isinstance(step.outcome, LLMResponse) and step.id in self._requests:
            path = self._requests[step.id]
            calls = [
                AskedCall(each, step, path, at) for at, each in enumerate(step.outcome.calls, 1)
            ]
            self.of_reply[step.id], self._latest[path] = calls, [*calls]
            self._every += calls
        elif isinstance(step.outcome, Approve) and step.outcome.arguments is not None:
            self._corrected(step, json_text(step.outcome.arguments))
        for judged in step.judged:
            if judged.checks is not None:
                self._checked(judged.path, judged.path[:-1], judged.checks)
        for note in step.calls:
            call = "name" in note and self._start(tuple(note["path"]), note["name"], note["input"])
            if call:
                self.of_agent[note["key"]] = call
        for move in step.moves:
            self._moved(move, step.ids)
        for denial in step.denied:
            if call := self._with_id(denial.path, denial.tool, denial.call_id):
                call.denied, self.of_denial[step.id, denial.call_id] = True, call

    def _corrected(self, step: StoredStep, arguments: str) -> None:
        """The steps up to here keep the call as the model wrote it."""
        if was := self.of_interrupt.get(step.asked or ""):
            call = replace(
                was, written=replace(was.written, arguments=arguments), corrected_in=step
            )
            self._latest[was.path][was.place - 1] = call
            self._every.append(call)

    def _moved(self, move: StoredMove, ids: Sequence[str]) -> None:
        if move.event == "calls":
            for call, own in zip(self._latest[move.path], ids, strict=False):
                call.written = replace(call.written, id=own)
        for call in self._latest[move.path] if move.event in ("calls", "results") else ():
            call.agent = move.machine
            call.answered = move.event == "results"

    def _paused(self, interrupts: Iterable[Interrupt]) -> None:
        for asked in interrupts:
            if asked.id not in self.of_interrupt and (call := self._waiting_for(asked)):
                call.asked, self.of_interrupt[asked.id] = True, call

    def _waiting_for(self, asked: Interrupt) -> AskedCall | None:
        """A stored interrupt may have no `call_id`. It has the arguments after validation."""
        if asked.call_id:
            return self._with_id(asked.path, asked.tool, asked.call_id)

        def fit(call: AskedCall) -> tuple[int, bool]:
            shown = asked.arguments or {}
            return sum(shown.get(k) == v for k, v in call.arguments.items()), not call.asked

        return max(self._named(asked.path, asked.tool), key=fit, default=None)

    def _find_refusals(self, items: Iterable[RunItem]) -> None:
        """Branches may share ids, and a guardrail may have hidden an item's arguments."""
        results: dict[tuple[str, str, bool], list[ToolResultItem]] = defaultdict(list)
        for item in results_in(items):
            if item.status in (*NEVER_RAN, "denied"):
                results[item.agent, item.name, item.status == "denied"].append(item)
        for call in self._every:
            own = call.written
            left = results[call.agent, own.name, call.denied]
            if left and (call.denied or not call.taken_up):
                fitting = (i for i in left if i.call.arguments in (own.arguments, "{}"))
                call.refusal = max(fitting, key=lambda i: i.call.id == own.id, default=None)
                if call.refusal:
                    left.remove(call.refusal)
