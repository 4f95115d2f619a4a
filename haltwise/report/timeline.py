"""A prompt's records as steps, in the order they came. Each step about a call names that call."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

from haltwise.budgets import display
from haltwise.budgets.errors import describe
from haltwise.budgets.usage import LedgerEntry
from haltwise.engine.effects import Raised
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.items import MessageItem, RunItem, results_in
from haltwise.engine.journal import labels
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.outcomes import StoredValue
from haltwise.engine.journal.records import (
    Begin,
    Charged,
    Record,
    StoredStep,
    StoredVerdict,
    Summary,
    interrupts_in,
)
from haltwise.engine.journal.thread import StoredPrompt
from haltwise.providers.llm import LLMResponse
from haltwise.report import said, wording
from haltwise.report.calls import CallIndex
from haltwise.report.said import Said
from haltwise.report.screen import WITHHELD, Screen
from haltwise.report.steps import Steps, transition
from haltwise.report.stops import Stops, has_a_cause
from haltwise.report.trail import Marks, Path, Trail, aside_of
from haltwise.states.guardrail import Verdict
from haltwise.states.run_table import split

_SIDES = {"guardrail_in": "input", "guardrail_out": "output"}
_CHORES = ("take keys", "give keys back", "tell the forks", "the instructions of ")


class Timeline:
    """The steps of one prompt.

    Attributes:
        paused_at: The number of the step that shows each interrupt, by its id.
    """

    def __init__(self, prompt: StoredPrompt, trail: Trail) -> None:
        records = prompt.read()
        self._trail, self._screen = trail, Screen(prompt, records)
        self._calls = CallIndex(records, prompt.items)
        self.steps = Steps(trail, self._calls, self._screen)
        self.stops = Stops(self.steps)
        self.ledger: list[LedgerEntry] = []
        self.paused_at: dict[str, int] = {}
        self._interrupts = {each.id: each for each in interrupts_in(records)}
        self._complaints = _complaints(prompt.items)
        self._begun: dict[str, Begin] = {}
        self._charges: dict[str, LedgerEntry] = {}
        self._in_chat = False  # A message from the user has decided the last pause.
        self._replies: dict[Path, str] = {}
        self._closing = _closing_answers(records)
        self._summarisers = set(_summarisers(records))
        for record in records:
            if isinstance(record, Begin):
                self._begun[record.id] = record
            elif isinstance(record, Charged):
                entry = self._charges[record.id] = record.charge.entry()
                self.ledger.append(entry)
                self.steps.spent.add(entry)
                for visit in trail.visits(entry.path):
                    visit.spent.add(entry)
            elif isinstance(record, Summary):
                self._summary(record)
            else:
                self._step(record)
        for begun in self._begun.values() if prompt.status == "interrupted" else ():
            words = Said("pause", f"{begun.name} began, and has no result yet")
            self.steps.add_at(
                begun.path, words, self.steps.naming(self._calls.of_effect.get(begun.id))
            )

    # A record's own step.

    def _step(self, step: StoredStep) -> None:
        self.steps.tick(step.at)
        begun = self._begun.pop(step.id, None) if step.kind == "step" else None
        asked = self._interrupts.get(step.asked or "")
        path = begun.path if begun else asked.path if asked else None
        words, about = self._words(step, begun, asked)
        where = self.steps.where(path) if path else ""
        marks = self._trail.follow(step.moves, path)
        number = None
        if words:
            if words.kind == "denied" and any(each.policy == "guardrail" for each in step.denied):
                words = words._replace(kind="guard")  # The call's own step is the failure.
            self.steps.mark(marks if step.moves or path else Marks([], self.steps.marks.now))
            if charge := self._charges.pop(step.id, None):
                about["billed"] = display.bill(charge)
            about |= {"where": where, "moves": [*map(transition, step.moves)]}
            number = self.steps.add(words, about, record=step.id)
        # A judge's reply has shown as its verdict.
        for judged in step.judged[1:] if isinstance(step.outcome, LLMResponse) else step.judged:
            self.steps.add_at(judged.path[:-1], *self._judgement(step, judged))
        self._refused_reply(step, path)
        self._unrun_calls(step)
        self._ended_agents(step)
        for move in step.moves:
            for detour in said.of_detour(move):
                self.steps.add_at(move.path, detour)
        self.stops.take(step, begun, number)

    def _words(
        self, step: StoredStep, begun: Begin | None, asked: Interrupt | None
    ) -> tuple[Said | None, Json]:
        """What to say of a record, if anything, and which call or question it is about."""
        outcome, about = step.outcome, Json()
        last = self._trail.last(begun.path) if begun else None
        is_summary = begun is not None and self._is_summariser(begun.path)
        if step.kind == "start":
            text = said.shown(outcome) if isinstance(outcome, StoredValue) else WITHHELD
            words = Said("user", "Prompt", [("Prompt", text)])
        elif step.kind == "stop" and isinstance(outcome, Raised):
            words = Said("bad", "Stopped from outside", [("Error", describe(outcome.error))])
        elif step.kind == "stop":
            words = Said("pause", "A new prompt took its place" if self._closing else "Cancelled")
        elif asked:
            self._in_chat = self._in_chat or bool(step.reply) or step.id in self._closing
            words = said.of_decision(outcome, asked, in_chat=self._in_chat)
            message = [("Message", wording.content(each)) for each in step.reply]
            words, about = words._replace(parts=[*message, *words.parts]), self.steps.asking(asked)
        elif not begun:
            return self._without_effect(step), about
        elif begun.reserved and step.judged and isinstance(outcome, LLMResponse):
            return self._judgement(step, step.judged[0])
        elif begun.reserved:
            agent = last.machine if last else begun.path[-1]
            words = said.of_request(outcome, agent, is_summary=is_summary)
            if calls := self._calls.of_reply.get(step.id):
                about = {"call": ", ".join(self.steps.naming(each)["call"] for each in calls[:8])}
        elif begun.name.startswith(_CHORES) and isinstance(outcome, StoredValue):
            return Said("quiet", f"Finished: {begun.name}") if step.moves else None, about
        else:
            words = said.of_code(outcome, _name(begun))
            about = self.steps.naming(self._calls.of_effect.get(step.id))
            if last and isinstance(outcome, Verdict) and (side := _SIDES.get(split(last.to)[1])):
                about = {"call": f"the {side} of {last.machine}"}
        if step.withheld and step.kind != "start":
            return words._replace(parts=[("Content", WITHHELD)]), about
        # A summary is made of what is shown already.
        quote = partial(self._screen.quote, step, needs_no_guardrail=is_summary)
        parts = [(heading, quote(text)) for heading, text in words.parts]
        return words._replace(parts=parts), about

    def _is_summariser(self, path: Path) -> bool:
        """Its path alone could also be that of a run under a tool called `summary`."""
        return aside_of(path) == "summary" and ("/".join(path[:-2]), path[-1]) in self._summarisers

    def _judgement(self, step: StoredStep, judged: StoredVerdict) -> tuple[Said, Json]:
        words = said.of_verdict(judged.verdict, f"Judge {judged.name}")
        parts = [(h, self._screen.unless_private(step, text)) for h, text in words.parts]
        about = {"call": f"the {judged.side} of {judged.path[-2]}"}
        about |= self.steps.naming(self._calls.of_effect.get(judged.path))
        return words._replace(parts=parts), about

    def _without_effect(self, step: StoredStep) -> Said | None:
        """The start of a nested run, or the end of a wait, which matters only if anything moved."""
        if re.search(r"\D0$", step.id):
            return Said("quiet", "A nested run began")
        if not step.moves:
            return None
        first = step.moves[0]
        last = self._trail.last(first.path)
        if first.event == "stop" and not has_a_cause(step):
            return Said("quiet", "A time limit passed")
        if last and last.to == first.source and split(last.to)[1] == "llm_step":
            why = "to send its request again" if last.event == "retry" else "for room in the budget"
            return Said("quiet", f"{first.machine} waited {why}")
        return Said("quiet", "The delay of a row passed")

    # What followed from it, and has no record of its own.

    def _refused_reply(self, step: StoredStep, path: Path | None) -> None:
        """A reply may wait for an input guardrail, so a later step can be the one to refuse it."""
        if path and isinstance(step.outcome, LLMResponse) and step.outcome.stop == "end":
            self._replies[path] = step.outcome.text
        for move in step.moves:
            if (text := self._replies.pop(move.path, None)) is None:
                continue
            told = self._complaints.get((move.machine, text))
            if move.event in ("invalid", "exhausted") or (move.event == "stop" and told):
                reason = told or "It is empty, or is not the output that this state must give."
                title = f"The reply of {move.machine} was not accepted"
                self.steps.add_at(move.path, Said("bad", title, [("Reason", reason)]))

    def _unrun_calls(self, step: StoredStep) -> None:
        for call in self._calls.of_reply.get(step.id, ()):
            if call.refusal and not call.denied:
                self.steps.add_at(call.path, said.of_refusal(call.refusal), self.steps.naming(call))
            elif call.answered and not call.taken_up:
                words = Said("bad", f"{call.written.name} did not run")
                self.steps.add_at(call.path, words, self.steps.naming(call))
        for denial in step.denied:
            denied = self._calls.of_denial.get((step.id, denial.call_id))
            reason = denied.refusal.denial if denied and denied.refusal else None
            self.steps.add_at(
                denial.path, said.of_denial(denial, reason), self.steps.naming(denied)
            )

    def _ended_agents(self, step: StoredStep) -> None:
        for note in step.calls:
            call = self._calls.of_agent.get(note["key"])
            if call and note.get("status") == "ok" and note.get("output"):
                result = self._screen.quote(step, said.shown(StoredValue(note["output"])))
                words = Said("tool", f"{call.written.name} returned", [("Result", result)])
                self.steps.add(words, self.steps.naming(call))

    # A pause or an ending.

    def _summary(self, summary: Summary) -> None:
        self._in_chat = False
        for asked in summary.interrupts if summary.status == "paused" else ():
            if asked.id not in self.paused_at:
                words, about = said.of_pause(asked), self.steps.asking(asked)
                self.paused_at[asked.id] = self.steps.add_at(asked.path, words, about)
        waiting = [key for each in summary.interrupts for key in self._trail.here(each.path)]
        places = (self.stops.causes or self.stops.all) if summary.status != "completed" else ()
        stopped = [key for path in places for key in self._trail.here(path, stopped=True)]
        now = waiting or ([] if stopped else self.steps.marks.now)
        self.steps.mark(Marks(waiting, now, stopped))
        if summary.status == "completed":
            words = Said("good", "Completed", [("Output", wording.value(summary.output))])
        elif summary.status == "paused":
            words = Said("pause", f"Paused, with {len(summary.interrupts):,} to answer")
        else:
            kind = "bad" if summary.status == "failed" else "pause"
            errors = [("Error", describe(each)) for each in summary.errors[:1]]
            words = Said(kind, summary.status.capitalize(), errors)
        if len(self.stops.causes) == 1 and summary.status == "failed":
            [cause] = (self.steps.all[at] for at in self.stops.causes.values())
            cause["parts"] = cause["parts"] or words.parts
        self.steps.add(words)


def _complaints(items: Sequence[RunItem]) -> dict[tuple[str, str], str]:
    """What the engine told a model next, by the agent and the text of its reply."""
    return {
        (reply.agent, reply.text): told.text
        for run in (items, *(each.nested for each in results_in(items)))
        for reply, told in pairwise(run)
        if isinstance(reply, MessageItem) and isinstance(told, MessageItem) and told.role == "user"
    }


def _closing_answers(records: Sequence[Record]) -> set[str]:
    """The ids of the rejections with which a new prompt ended this one, by a soft cancel."""
    answers: set[str] = set()
    for record in records:
        if isinstance(record, Summary):
            answers.clear()
        elif isinstance(record, StoredStep) and record.asked:
            answers.add(record.id)
        elif isinstance(record, StoredStep) and (record.kind, record.id) == ("stop", "0"):
            return set() if record.hard or record.outcome else answers
    return set()


def _summarisers(records: Sequence[Record]) -> Iterator[tuple[str, str]]:
    """The path of each agent that had a summary made, and the name of the one that made it."""
    for step in (each for each in records if isinstance(each, StoredStep)):
        for label, need in step.decided.items():
            if label.startswith(labels.PREPARE) and need[0] == "summary":
                yield re.sub(r"#\d+$", "", label.removeprefix(labels.PREPARE)), need[1]


def _name(begun: Begin) -> str:
    """A `Map`'s item is known only by its number, so its `Map` goes with it."""
    return "/".join(begun.path[-2:]) if begun.name.isdigit() else begun.name
