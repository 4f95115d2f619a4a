"""A run as a function of its tape: the list of all that has happened to it.

The workflow writes the tape. An activity is sent only the number of an effect, and its worker
reads the tape by query into a replica of its own. The core is pure, so that replica has the same
effect, with its request or its typed arguments. Thus no input is ever in Temporal's history, which
holds each outcome once and grows linearly.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from typing import Any

from haltwise.budgets.errors import HaltwiseError, UsageError
from haltwise.budgets.usage import TokenUsage
from haltwise.engine.effects import CallModel, Effect, Outcome, Raised, Returned
from haltwise.engine.interrupts import Paused
from haltwise.engine.journal.codec import Json, load_error, load_message
from haltwise.engine.journal.outcomes import dump_outcome, outcome_of, read_outcome
from haltwise.engine.journal.records import encode
from haltwise.engine.journal.retry import retry
from haltwise.engine.journal.thread import Thread
from haltwise.engine.run import Run
from haltwise.providers.errors import LLMError
from haltwise.states.errors import ToolRetry
from haltwise.temporal.registry import Registry
from haltwise.temporal.wire import load_answers


class Replica:
    """One copy of a run, in the workflow or on a worker.

    Attributes:
        open: The effects that have no outcome yet, by number.
        issued: How many effects there have been.
        children: For each open effect, the runs that its code started, or why it could not.
    """

    def __init__(self, registry: Registry, start: Json) -> None:
        self._registry = registry
        self.open: dict[int, Effect] = {}
        self.children: dict[int, dict[int, Run[Any] | HaltwiseError]] = {}
        self._asked: dict[int, list[str]] = {}
        self.issued = 0
        target, prompt, options = registry.load_call(start)
        options["thread_id"] = start["thread"]
        self.run: Run[Any]
        if start["resume"] or start["retry"]:
            del options["max_turns"], options["budget"], options["start_in"]
            load = Run.load if start["resume"] else _retried
            self.run = load(target, start["resume"] or start["retry"], **options)
        else:
            self.run = Run(target, prompt, after=start["after"], run_id=start["run"], **options)
        # A run is handed over only when nothing that is under way has been sent to a worker.
        self._number([*self.run.under_way, *self.run.effects()])

    def apply(self, entry: Json) -> None:
        run = self.run
        run.tick(entry["at"])
        match entry["t"]:
            case "outcome":
                self._feed(entry["effect"], entry)
            case "answer":
                run.answer(load_answers(entry["answers"]))
            case "reply":
                messages = [*map(load_message, entry["messages"])]
                run.take_reply(messages, load_answers(entry["answers"]), None)
            case "close":
                run.close_with(load_answers(entry["answers"]))
            case "cancel":
                run.cancel()
            case "fail":
                error: Any = load_error(entry["error"])
                run.fail(error)
            case "nest":
                self._nest(entry)
            case "drop":
                child = self.children.get(entry["effect"], {}).get(entry["child"])
                if isinstance(child, Run):
                    child.cancel()
        if run.closing and not run.running:
            run.kill()
        self._number(run.effects())
        for host in self.children:
            for child in self.runs_of(host):
                self._number(child.effects())

    def _number(self, effects: Sequence[Effect]) -> None:
        self.open.update(enumerate(effects, self.issued))
        self.issued += len(effects)

    def _feed(self, number: int, record: Json) -> None:
        self.ask_again(number, record.get("asked", ()))
        self._asked.pop(number, None)
        effect, children = self.open.pop(number), self.children.pop(number, {})
        if isinstance(effect, CallModel) and "cap" in record:
            effect.lower_cap(record["cap"])
        outcome: Outcome
        if "rises" in record:  # The very object, so that the resolver counts it once.
            child: Any = children[record["rises"]]
            outcome = Raised(child.result.error)
        else:
            used = TokenUsage(*record["used"]) if "used" in record else None
            outcome = outcome_of(effect, read_outcome(record))
            if isinstance(outcome, Raised) and isinstance(outcome.error, LLMError):
                outcome.error.note_usage(used)
            elif isinstance(outcome, Returned) and used:
                outcome = Returned(replace(outcome.value, usage=used))
        self.run.feed(effect, outcome)

    def _nest(self, entry: Json) -> None:
        host: Any = self.open[entry["effect"]]
        target, prompt, options = self._registry.load_call(entry["call"])
        child: Run[Any] | HaltwiseError
        try:
            child = self.run.nest(host, target, prompt, entry.get("private", False), **options)
        except HaltwiseError as error:
            child = error
        self.children.setdefault(entry["effect"], {})[entry["child"]] = child

    def runs_of(self, host: int) -> list[Run[Any]]:
        return [each for each in self.children.get(host, {}).values() if isinstance(each, Run)]

    def ask(self, number: int, question: str) -> Any:
        """`ctx.ask`. Other replicas hear of the question with the effect's outcome."""
        if number not in self.open:
            raise UsageError("ctx.ask was called after its tool or node had ended.")
        self._asked.setdefault(number, []).append(question)
        return self.open[number].frame.context().ask(question)

    def ask_again(self, number: int, questions: Sequence[str]) -> int:
        """Ask what the effect's code asked elsewhere. Gives how many have no answer."""
        unanswered = 0
        for question in questions[len(self._asked.get(number, ())) :]:
            try:
                with suppress(ToolRetry, UsageError):
                    self.ask(number, question)
            except Paused:
                unanswered += 1
        return unanswered


def _retried(target: Any, dump: str, **options: Any) -> Run[Any]:
    records, finished = retry(Thread(dump.splitlines()).to_resume(target.name))
    run: Run[Any] = Run.load(target, dump + "\n".join(map(encode, records)), **options)
    run.retry(finished)
    return run


def record_of(effect: Effect, outcome: Outcome) -> Json:
    """An outcome as the tape holds it. Raises `Unstorable`."""
    if not isinstance(effect, CallModel):
        return dump_outcome(effect, outcome)
    outcome = effect.vet(outcome)
    record = dump_outcome(effect, outcome)
    ending = outcome.value if isinstance(outcome, Returned) else getattr(outcome, "error", None)
    if used := getattr(ending, "usage", None):
        record["used"] = astuple(used)
    return record


def signature(effect: Effect) -> str:
    """Two replicas that agree on this for a number mean the same effect."""
    return f"{effect.id} {'/'.join(effect.path)} {effect.name}"
