"""Carries out a checker's trace on the engine, with the target's twin in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from itertools import count, dropwhile, takewhile
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.engine.effects import (
    CallModel,
    Cut,
    Effect,
    Outcome,
    Raised,
    Returned,
    RunGuardrail,
    RunHook,
    RunNode,
    RunTool,
)
from haltwise.engine.events import Event, NodeEndEvent, NodeStartEvent, TransitionEvent
from haltwise.engine.interrupts import Approve, Reject
from haltwise.engine.result import RunResult
from haltwise.engine.run import Run
from haltwise.engine.stores.memory import MemoryCheckpointer
from haltwise.providers.errors import LLMError
from haltwise.states.agent import AgentTool
from haltwise.states.check.graphs import MAKES_ROOM
from haltwise.states.check.monitor import Path
from haltwise.states.check.rules import Rule
from haltwise.states.check.trace import OF_A_MODEL, Trace, TraceStep
from haltwise.states.definition import Definition
from haltwise.states.errors import ToolRetry
from haltwise.states.graph import Graph
from haltwise.states.guardrail import Verdict
from haltwise.states.run_table import parse_event
from haltwise.testing.audit import Audit, data_rules
from haltwise.testing.driver import VirtualDriver
from haltwise.testing.scripted import Reply, ScriptedLLM, call, response_of
from haltwise.testing.twin import ITEMS, Decisions, admission, answer, entry, twin_of

_DECISIONS = ("when", "until", "member")
_PASSIVE = (*_DECISIONS, "row", "spent", "starves", "handoff", "waits")
_ALLOW = Returned(Verdict.allow())
_DENY = Returned(Verdict.deny("The trace has it denied."))
_VERDICTS = {"blocked": Returned(Verdict.trip("blocked")), "withheld": _DENY}


def reply_in(step: TraceStep, usual: Callable[[str], Mapping[str, Any]]) -> Reply:
    """What the model does in a step. `usual` gives a tool's arguments, where the step does not."""
    if step.kind == "error":
        return LLMError("The trace has this request fail.", kind="bad_request")
    if step.kind == "reply":
        return "Done."
    if step.kind == "invalid":
        return ""
    calls = step.calls or [("not_a_listed_tool", {})]
    return [call(name, **_nested({**usual(name), **own})) for name, own in calls]


def _nested(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An argument may be a path, such as "flights.number"."""
    whole: dict[str, Any] = {}
    for path, value in deepcopy(dict(arguments)).items():
        *above, last = path.split(".")
        reduce(lambda inner, name: inner.setdefault(name, {}), above, whole)[last] = value
    return whole


class Player(VirtualDriver):
    """A driver that ends each of a twin's effects as a trace says.

    Attributes:
        events: Those of each prompt.
        _late: Outcomes that arrive only once their machine is stopping, with their decisions.
        _ahead: The steps from the one that is being brought about.
        _paths: The engine's path for each path in the trace, where they differ.
        _unclaimed: The effects that no `begin` step has been matched with.
        _allowed: The guardrails that have begun, and that the trace has no step for.
    """

    def __init__(
        self, target: Definition, trace: Trace, rules: Sequence[Rule], limits: dict[str, Any]
    ) -> None:
        self._twin, originals = twin_of(target)
        self._steps, self._limits = trace.steps, limits
        needs_a_wait = any(step.name == MAKES_ROOM.name for step in trace)
        self._asks_least = not needs_a_wait or any(rule.is_over_data for rule in rules)
        self._ahead = list(trace.steps)
        # A journal holds a graph's branches back for one another, so only one that needs it has it.
        goes_on = not isinstance(target, Graph) or bool(target.remembering)
        self._journal = goes_on and any(s.kind == "prompt" for s in trace)
        self.audit = Audit(target, data_rules(target, rules), originals)
        self.results: list[RunResult[Any]] = []
        self.events: list[list[Event]] = []
        self._decisions, self._numbers = Decisions(), count(1)
        self._late: dict[Effect, tuple[Outcome, list[TraceStep]]] = {}
        self._paths: dict[Path, Path] = {}
        self._unclaimed: set[Effect] = set()
        self._allowed: list[Effect] = []

    def _usual_arguments(self, name: str) -> dict[str, Any]:
        """Those that no claim stands in the way of. Where an argument matters, the trace has it."""
        given: dict[str, Any] = {}
        for tool in (each for each in self.audit.catalog.tools if each.name == name):
            given |= {"input": "task"} if isinstance(tool, AgentTool) else {}
            for key in tool.policy.keys if tool.policy else ():
                given |= dict.fromkeys(key.arguments, f"value {next(self._numbers)}")
            given |= dict.fromkeys(tool.max_total or (), 0)
        return given

    def play(self) -> None:
        self._prompt()
        for step, later, following in self._groups():
            decisions = [each for each in later if each.kind in _DECISIONS]
            stops = following is not None and following.kind in ("cancel", "expires")
            self._look_ahead(step)
            self._reach(step)
            if step.kind == "tool":
                waits = bool(later) and later[-1].kind == "waits"
                self._tool(step, decisions, late=stops or waits)
            else:
                self._decisions.add(decisions)
                self._perform(step, stops)
            for each in later:
                # A machine that has had its result starves by itself. Its next visit must wait.
                by_itself = step.kind == "tool" and each is later[0] and each.path == step.path
                if each.kind == "starves" and not by_itself:
                    self._reach(each, itself=True)
        self._end_prompt()

    def _look_ahead(self, step: TraceStep) -> None:
        """An approval that depends on the arguments is asked for only where the trace needs it.

        It could hide what a rule over data forbids, or lose a branch its place in a fan.
        """
        del self._ahead[: next(at for at, each in enumerate(self._ahead) if each is step)]
        if self._asks_least:
            asked = {each.name for each in self._ahead if each.value == "rejected"}
            self._decisions.skip_approvals({each.name for each in self._ahead} - asked)

    def _perform(self, step: TraceStep, stops: bool) -> None:
        if step.kind == "prompt":
            self._end_prompt()
            self._prompt()
        elif step.kind in ("cancel", "expires"):
            self._stop(step)
        elif step.kind == "begin":
            self._begin(step, stops)
        elif step.kind == "starts":
            self._decide(step, Approve())
        elif step.kind == "denied":
            self._end(self._find(step, RunGuardrail), _DENY)
        elif step.kind == "rest":
            self._reach(step, itself=step.value != "unstarted")
        elif step.kind in ("node", "hook"):
            effect = self._find(step, RunNode if step.kind == "node" else RunHook)
            self._end(effect, _outcome(step.value))
        else:
            self._reach(step, itself=True)
            reply = reply_in(step, self._usual_arguments)
            said = Raised(reply) if isinstance(reply, LLMError) else Returned(response_of(reply))
            self._end(self._find(step, CallModel), said)

    def _groups(self) -> Iterator[tuple[TraceStep, list[TraceStep], TraceStep | None]]:
        """Each step to bring about, those that then follow by themselves, and the next."""
        groups: list[tuple[TraceStep, list[TraceStep]]] = []
        agents = {step.path for step in self._steps if step.value == "tool"}
        for step in dropwhile(lambda step: step.kind == "waits", self._steps):
            of_an_agent = step.kind == "tool" and (*step.path, step.name) in agents
            if step.kind == "when" and _has_just_arrived(groups):
                groups[-2][1].insert(-1, step)
            elif step.kind in _PASSIVE or (of_an_agent and step.value == "failed"):
                groups[-1][1].append(step)
            else:
                groups.append((step, []))
        for at, (step, later) in enumerate(groups, 1):
            yield step, later, groups[at][0] if at < len(groups) else None

    def _reach(self, step: TraceStep, *, itself: bool = False) -> None:
        """Let the machines above a step start."""
        for depth in range(1, len(step.path) + itself):
            self._admit(self._actual(step.path[:depth]))

    # Steps.

    def _prompt(self) -> None:
        self.events.append([])
        self.audit.prompt("")
        self._paths.clear()
        after = self.run.dump() if self._journal and self.results else ""
        options = {"context": self._decisions, "llm": ScriptedLLM([]), **self._limits}
        store = self.run.options.store if after else MemoryCheckpointer()
        self.drive(
            Run(self._twin, "go", after=after, journal=self._journal, _store=store, **options)
        )
        self.settle()

    def _end_prompt(self) -> None:
        self.run.cancel()
        self.settle()
        self.results.append(self.run.result)

    def _begin(self, step: TraceStep, stops: bool) -> None:
        above, label = self._actual(step.path[:-1]), step.path[-1]
        if step.value == "tool":  # The engine numbers the calls in a path, and a trace does not.
            self._decide(step._replace(path=step.path[:-1], name=label), Approve())
            for effect in self._entries():
                fits = effect.path[:-1] == above and effect.path[-1].startswith(f"{label}[")
                if fits and effect in self._unclaimed:
                    self._unclaimed.remove(effect)
                    self._paths[step.path] = effect.path
                    break
        elif step.value is not None and not stops:
            self._decisions.map_over(step.value)
            self._paths[step.path] = (*above, label, ITEMS)
            self._admit((*above, label))
        else:
            self._paths.pop(step.path, None)

    def _tool(self, step: TraceStep, decisions: list[TraceStep], *, late: bool) -> None:
        """A result that nothing may follow arrives only once its machine is stopping."""
        if step.value == "denied":
            self._decisions.add(decisions)
            for effect in self._held(self._actual(step.path), step.name)[:1]:
                self._end(effect, _DENY)
            return
        if step.value == "rejected":
            self._decisions.add(decisions)
            self._decide(step, Reject())
            return
        self._decide(step, Approve())
        path, outcome = self._actual(step.path), _outcome(step.value)
        mine = (e for e in self.under_way if isinstance(e, RunTool) and e.path == path)
        # An agent's tool has no effect of its own: it has ended with its agent.
        tool = next((effect for effect in mine if effect.name == step.name), None)
        last: Effect | None = tool
        # Output guardrails see a result, and the hint of a ToolRetry too.
        if step.value != "failed" and (tool is None or tool.tool.guardrails.output):
            if tool:
                self._end(tool, outcome)
            last, outcome = self._find(step, RunGuardrail), _VERDICTS.get(step.value, _ALLOW)
        if last and late and step.value != "withheld":  # A run that is stopping takes no denial.
            self._late[last] = (outcome, decisions)
            return
        self._decisions.add(decisions)
        if last:
            self._end(last, outcome)

    def _decide(self, step: TraceStep, decision: Approve | Reject) -> None:
        path = self._actual(step.path)
        for interrupt in self.run.interrupts:
            if (interrupt.path, interrupt.tool) == (path, step.name):
                self.audit.answered(interrupt, decision)
                self.run.answer({interrupt.id: decision})
                self.settle()
                return

    def _stop(self, step: TraceStep) -> None:
        if len(step.path) == 1:
            self.run.cancel()
        for timer in list(self.timers):
            if timer.path == self._actual(step.path):
                self.timers.remove(timer)
                self.audit.ended(timer, Returned())
                # Unlike `feed`, this leaves the clock as it is, so that no other deadline passes.
                self.run.core.step(timer, Returned(), self.now)
        self.settle()

    # Effects.

    def _actual(self, path: Path) -> Path:
        return self._paths.get(path) or (path and (*self._actual(path[:-1]), path[-1]))

    def _entries(self) -> list[Effect]:
        return [effect for effect in self.under_way if _is(effect, entry)]

    def _held(self, path: Path, tool: str) -> list[Effect]:
        """The calls that wait at their guardrail for the step that denies them."""
        waiting = (effect for effect in self.under_way if _is(effect, admission))
        return [each for each in waiting if (each.path, each.frame.name) == (path, tool)]

    def _is_to_be_denied(self, effect: Effect) -> bool:
        here = [each for each in self._ahead[1:] if self._actual(each.path) == effect.path]
        turn = list(takewhile(lambda each: each.kind not in OF_A_MODEL, here))
        if _is(effect, answer):
            return any(each.kind == "denied" for each in turn)
        run = effect.frame
        fates = [each.value for each in turn if (each.kind, each.name) == ("tool", run.name)]
        earlier = [each for each in run.parent.live if getattr(each, "tool", None) is run.tool]
        return fates[earlier.index(run) :][:1] == ["denied"]

    def _admit(self, path: Path) -> None:
        for effect in self._entries():
            if effect.path == path:
                self._end(effect, _ALLOW)

    def _find(self, step: TraceStep, kind: type[Effect]) -> Effect:
        path = self._actual(step.path)
        for effect in self.under_way:
            if isinstance(effect, kind) and effect.path == path and not _is(effect, admission):
                return effect
        raise UsageError(
            f"The engine did not come to this step: {step}. Replay a trace on the target that it "
            "was found in, with the same max_turns and budget."
        )

    def _end(self, effect: Effect, outcome: Outcome) -> None:
        self.feed(effect, outcome)
        self.settle()

    def settle(self) -> None:
        super().settle()
        # A trace goes on in the old state only if its tool in doubt had no effect. A hook repeats.
        if doubts := [each for each in self.run.interrupts if each.kind == "unknown"]:
            self.run.answer({e.id: Approve() if e.arguments is None else Reject() for e in doubts})
            self.settle()

    def next_to_end(self) -> tuple[Effect, Outcome] | None:
        if self._allowed:
            return self._allowed.pop(0), _ALLOW
        ending = [each for each in self.under_way if each.cancelled or each.frame.stopping]
        for effect in ending:
            if effect in self._late:
                outcome, decisions = self._late.pop(effect)
                self._decisions.steps[:0] = decisions
                return effect, outcome
        if ending and isinstance(ending[0], RunGuardrail) and not ending[0].cancelled:
            return ending[0], _ALLOW
        return (ending[0], Cut.INTERRUPTED) if ending else None

    def began(self, effect: Effect) -> None:
        self._unclaimed.add(effect)
        self.audit.began(effect)
        if _is(effect, admission, answer) and not self._is_to_be_denied(effect):
            self._allowed.append(effect)

    def feed(self, effect: Effect, outcome: Outcome) -> None:
        self.audit.ended(effect, outcome)
        super().feed(effect, outcome)

    def heard(self, event: Event) -> None:
        self.events[-1].append(event)
        self.audit.heard(event)
        if isinstance(event, TransitionEvent) and event.source != "guardrail_in":
            self._decisions.heard(parse_event(event.event)[0])


def _has_just_arrived(groups: Sequence[tuple[TraceStep, list[TraceStep]]]) -> bool:
    """By a handoff. The entry agent then tries its `PROMPT` rows with no guardrail to wait at."""
    before = groups[-2][1][-1:] if len(groups) > 1 and groups[-1][0].kind == "rest" else []
    return [each.kind for each in before] == ["handoff"] and not groups[-1][1]


def _is(effect: Effect, *guardrails: object) -> bool:
    return isinstance(effect, RunGuardrail) and effect.guardrail.fn in guardrails


def as_in_target(event: Event) -> Event:
    """The twin of a `Map` has a graph around it, which the path of a real node does not."""
    if isinstance(event, NodeStartEvent | NodeEndEvent):
        path = tuple(label for label in event.path if label != ITEMS)
        return Event(path) if event.node == ITEMS else replace(event, path=path)
    return event


def _outcome(status: str) -> Outcome:
    if status == "retry":
        return Raised(ToolRetry("Try again."))
    return Raised(RuntimeError("The trace has it fail.")) if status == "failed" else Returned("ok")
