"""Which of a prompt's records the report may quote.

A replay needs some text that was stored before a guardrail's turn came. The report shows such text
only if the prompt's result kept it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from haltwise.engine.interrupts import Approve, Interrupt
from haltwise.engine.items import MessageItem, RunItem, ToolCallItem, ToolResultItem
from haltwise.engine.journal.records import Begin, Record, StoredStep
from haltwise.engine.journal.thread import StoredPrompt
from haltwise.report import wording
from haltwise.report.trail import Path
from haltwise.states.errors import GuardrailStop
from haltwise.states.guardrail import Verdict

WITHHELD = "Withheld, because no guardrail passed it."
PRIVATE = "Withheld, because this run may be another user's."


class Screen:
    """The filter of one prompt's steps."""

    def __init__(self, prompt: StoredPrompt, records: Sequence[Record]) -> None:
        steps = [each for each in records if isinstance(each, StoredStep)]
        tripped = any(isinstance(error, GuardrailStop) for error in prompt.errors)
        paths = {each.id: each.path for each in records if isinstance(each, Begin)}
        # Whether a guardrail blocked something that any of its steps may quote.
        self._blocked = tripped or _stopped(steps, paths) or _denied_a_run(steps, paths.values())
        self._private = tuple(step.id.removesuffix("0") for step in steps if step.private)
        self._open = {each.id for each in prompt.interrupts}
        self._has_prompt = bool(prompt.prompt)
        self._kept = set(map(wording.decoded, _texts(prompt.items)))

    def shows(self, asked: Interrupt) -> bool:
        return not self._blocked or asked.id in self._open

    def quote(self, step: StoredStep, text: str, *, needs_no_guardrail: bool = False) -> str:
        """`text` is of that step. Gives it ready to show, or else why it is withheld."""
        text, outcome = wording.decoded(text), step.outcome
        is_correction = isinstance(outcome, Approve) and outcome.arguments is not None
        unchecked = (step.unchecked or is_correction) and not needs_no_guardrail
        own = step.kind == "stop" or isinstance(outcome, Verdict)
        own = own or (step.kind == "start" and self._has_prompt)
        shown = own or not (self._blocked or unchecked) or text in self._kept
        return self.unless_private(step, text if shown else WITHHELD)

    def unless_private(self, step: StoredStep, text: str) -> str:
        return PRIVATE if step.id.startswith(self._private) else text


def _stopped(steps: Iterable[StoredStep], paths: Mapping[str, Path]) -> bool:
    """Whether a guardrail stopped a machine. A denial does where no model can be told of it."""
    denying: set[Path | None] = set()
    for step in steps:
        verdicts = [(paths.get(step.id), step.outcome)]
        verdicts += [(each.path[:-1], each.verdict) for each in step.judged]
        denials = {path for path, said in verdicts if isinstance(said, Verdict) and said.denies}
        if step.blocks and not denials:
            return True
        denying |= denials
        denying -= {each.path for each in step.denied if each.policy == "guardrail"}
        for move in step.moves:
            if move.path in denying and move.event != "denied":
                return True
            denying.discard(move.path)
    return bool(denying)


def _denied_a_run(steps: Iterable[StoredStep], paths: Iterable[Path]) -> bool:
    """Whether a denied result came from a tool with runs inside, whose steps may hold it too."""
    denied = {(*each.path, each.tool) for step in steps for each in step.denied if each.ran}
    return bool(denied) and any(
        (*path[:at], label.rpartition("[")[0]) in denied
        for path in set(paths)
        for at, label in enumerate(path)
    )


def _texts(items: Iterable[RunItem]) -> Iterator[str]:
    for item in items:
        if isinstance(item, MessageItem):
            yield item.text
        elif isinstance(item, ToolCallItem):
            yield item.call.arguments
        elif isinstance(item, ToolResultItem):
            yield from (item.call.arguments, wording.value(item.output), *_texts(item.nested))
