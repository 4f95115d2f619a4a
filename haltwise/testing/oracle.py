"""Holds one prompt's run to the promises as it goes, from what can be seen outside the engine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_json

from haltwise.budgets.errors import BudgetExceeded, LimitError, RunError
from haltwise.engine import events
from haltwise.engine.core.tool_call import ToolRun
from haltwise.engine.effects import (
    CallModel,
    Cut,
    Effect,
    Outcome,
    Raised,
    Returned,
    RunCode,
    RunGuardrail,
    RunHandler,
    RunHook,
    RunInstructions,
    RunNode,
    RunTool,
)
from haltwise.engine.interrupts import Decision, Interrupt
from haltwise.engine.result import RunResult
from haltwise.providers.llm import LLMResponse
from haltwise.states.agent import Agent, AgentTool
from haltwise.states.guardrail import Verdict
from haltwise.states.run_table import split
from haltwise.states.swarm import Swarm
from haltwise.testing.audit import Audit
from haltwise.testing.faults import Faults
from haltwise.testing.judges import allows, judging_of, verdict_on
from haltwise.testing.permits import as_json
from haltwise.testing.repeats import Repeats
from haltwise.testing.requests import Requests, account_refusal
from haltwise.testing.results import check_items, check_limits
from haltwise.testing.steps import name_in_script
from haltwise.testing.subject import Subject
from haltwise.testing.traces import observe
from haltwise.testing.visits import Visits
from haltwise.testing.watch import (
    AUTHORITY,
    CEILINGS,
    FULL_RESULT,
    GUARDRAILS,
    HALTS,
    RESUMING,
    Broken,
    Coverage,
    Watch,
    Waypoint,
)

_ROUNDING = 1e-5


class Oracle:
    """The account of one prompt, which raises `Broken`. `last` is that of the prompt before.

    Attributes:
        judges: The visits of the judges that are under way.
        _stopped: Why the run must begin no more work, if it must not.
        _handled: An error handler has begun.
        _repeated: Work may have been done again, after a crash or a call in doubt.
        _may_doubt: The thread may have a call in doubt.
        _began: The order in which the effects began, by their ids.
        _returned: The names of the calls whose results must be among the run's items.
        _unfinished: The waypoints of the machines that were stopped from outside.
        _denied: The frames that a guardrail has denied.
    """

    _stopped = ""
    _handled = _repeated = _may_doubt = _has_nested_run = False
    _scope: Any = None

    def __init__(
        self, subject: Subject, coverage: Coverage, last: Oracle | None, prompt: Any
    ) -> None:
        self._subject, self._coverage = subject, coverage
        self.visits: Visits = Visits(subject, coverage, last.visits if last else None)
        self.judges: set[Watch] = set()
        self._audit: Audit | None = last._audit if last else subject.new_audit()
        self._repeats: Repeats = last._repeats if last else Repeats()
        self._repeats.prompt()
        if self._audit:
            self._audit.prompt(prompt)
        if last:
            self._may_doubt = bool(last._may_doubt or last._stopped or last._faults)
        (subject.monitor.prompt if last else subject.monitor.reset)()
        self._faults: Faults = Faults()
        self._began: dict[str, int] = {}
        self._requests = Requests()
        self._returned: list[str] = []
        self._successes: set[int] = set()
        self._unfinished: set[Waypoint] = set()
        self._denied: set[object] = set()

    # What the world does.

    def stop(self, why: str) -> None:
        self._stopped = self._stopped or why

    def crashed(self) -> None:
        self._repeated, self._scope = True, None

    def retried(self) -> None:
        """The run is back where its last request was under way."""
        self.crashed()
        self._stopped, self._faults = "", Faults()

    def answered(self, ask: Interrupt, decision: Decision, message: str | None = None) -> None:
        """`message` is the user's, if that has made the decision."""
        if self._audit:
            self._audit.answered(ask, decision, message)
        if ask.kind == "unknown":
            self._repeats.decided(ask.tool)
            self._repeated = True
        if watch := self.visits.get(ask.path):
            watch.answered(ask, decision, by_message=message is not None)

    def time_passed(self, now: float, under_way: Iterable[Effect]) -> None:
        for effect in () if self._handled else under_way:
            for watch in self.visits[effect.path].chain():
                if watch.deadline is not None and now > watch.deadline + _ROUNDING:
                    raise Broken(HALTS, f"{effect.name} goes on after {watch} ran out of time.")

    # Events.

    def heard(self, event: events.Event, now: float) -> None:
        monitor = self._subject.monitor
        observe(monitor, event)
        for rule in monitor.broken:
            raise Broken(f"The rule {rule!r}", "The run below breaks it.")
        if self._audit:
            self._audit.heard(event)
            self._require_rules_over_data(self._audit)
        if isinstance(event, events.MachineStartEvent):
            self.visits.machine_started(event, now)
        watch = self.visits.get(event.path)
        if watch is None:
            self._has_nested_run = True
            if self._audit and isinstance(event, events.ToolStartEvent | events.NodeStartEvent):
                self._audit.note_hidden_call()
        elif watch.is_aside:
            self._heard_of_aside(watch, event)
        else:
            self._heard_of_visit(watch, event, now)

    def _heard_of_visit(self, watch: Watch, event: events.Event, now: float) -> None:
        match event:
            case events.TransitionEvent():
                self._moved(watch, event)
            case events.NodeStartEvent(node=name):
                self.visits.node_started(watch, name, now)
            case events.MachineEndEvent():
                self._left(watch, event)
            case events.RunItemEvent(item=item) if target := getattr(item, "target", None):
                self._handed_off(watch, target, failed=hasattr(item, "reason"))
            case events.ToolStartEvent(tool=name):
                tool = watch.agent.plan.tools[name]
                self._coverage.started.add(name)
                if isinstance(tool, AgentTool) and not watch.use(("unknown", name)):
                    watch.start_tool(name)
            case events.ToolEndEvent(tool=name, status="ok"):
                for rail in watch.agent.plan.tools[name].guardrails.output:
                    if not watch.use(rail.name):
                        raise Broken(GUARDRAILS, f"The result of {name} did not pass {rail.name}.")
            case events.ToolEndEvent():
                self._may_doubt = True
            case events.InterruptEvent(interrupt=Interrupt(kind="approval", tool=str(name))):
                if self.visits.get(event.interrupt.path) is watch:
                    watch.require_listed(name)
            case events.RetryEvent(error=error):
                self._faults.retried(error)
            case events.TextDeltaEvent() | events.PartialOutputEvent():
                watch.require_may_stream()

    def _require_rules_over_data(self, audit: Audit) -> None:
        for rule, how in audit.broken.items():
            raise Broken(f"The rule {rule!r}", how)

    def _heard_of_aside(self, watch: Watch, event: events.Event) -> None:
        match event:
            case events.MachineStartEvent() if watch.path[-2].startswith("judge"):
                self.judges.add(watch)
            case events.MachineEndEvent():
                self.judges.discard(watch)
                self._may_doubt |= event.status != "completed"
            case events.RunItemEvent() | events.TextDeltaEvent() | events.PartialOutputEvent():
                raise Broken(GUARDRAILS, f"A listener heard what {watch} wrote.")

    def _handed_off(self, watch: Watch, target: str, *, failed: bool) -> None:
        if isinstance(watch.part, Swarm):
            watch.spend("handoffs", 1, alone=True)
        elif not failed:
            watch.require_admitted(f"The handoff to {target}")
            watch.hand_off(target)

    def _moved(self, watch: Watch, event: events.TransitionEvent) -> None:
        watch.moved(event.event)
        if event.row is not None:
            self._coverage.rows.add((watch.part, event.row))
            watch.take_row(event.row)
        elif isinstance(watch.part, Agent):
            self._follow_next_prompt(watch, event)

    def _follow_next_prompt(self, watch: Watch, event: events.TransitionEvent) -> None:
        """`next_prompt` waits while a call that could have moved the table is in doubt."""
        team, name, source = watch.team, event.machine, split(event.source)
        waits = self._may_doubt and event.event in ("in_doubt", "stop")
        if event.event == "next_prompt" and (left := team.state(watch.agent)):
            team.states[name] = left.next_prompt
        elif waits and source == (team.carried.get(name), "guardrail_in"):
            team.states[name] = source[0]

    def _left(self, watch: Watch, event: events.MachineEndEvent) -> None:
        if event.status == "completed":
            for rail in () if watch.handed_over else watch.guardrails("output"):
                if not watch.credits[rail.name]:
                    raise Broken(GUARDRAILS, f"The output of {watch} did not pass {rail.name}.")
        else:
            watch.forget_answer()
        if self._handled or event.status == "cancelled":
            self._unfinished |= watch.waypoints
        elif event.status == "completed":
            self._coverage.note_escape(watch.waypoints)
        elif _out_of_steps(event.error):
            self._coverage.note_stuck(watch.waypoints)
        if not self._handled:
            self._faults.check_winner(watch, event.error)

    # Effects that begin.

    def began(self, effect: Effect, input_tokens: int) -> None:
        watch, who = self.visits[effect.path], name_in_script(effect)
        if effect.id in self._began:
            raise Broken(RESUMING, f"The same call to {who} was given out twice.")
        self._began[effect.id] = len(self._began)
        self._scope = effect.frame.scope
        self._handled |= isinstance(effect, RunHandler)
        if self._audit:
            self._audit.began(effect)
            self._require_rules_over_data(self._audit)
        if not (isinstance(effect, RunGuardrail | RunHandler) or watch in self.judges):
            self._require_may_begin(watch, effect, who)
        if isinstance(effect, CallModel):
            self._request(watch, effect, input_tokens)
        elif isinstance(effect, RunTool | RunNode | RunHook):
            self._enter_code(watch, effect)

    def _require_may_begin(self, watch: Watch, effect: Effect, who: str) -> None:
        if isinstance(effect, RunTool) and effect.frame in self._denied:
            raise Broken(GUARDRAILS, f"{who} began, though a guardrail had denied the call.")
        if self._stopped:
            raise Broken(GUARDRAILS, f"{who} began in a run that was stopping: {self._stopped}.")
        watch.host.require_admitted(who, overlaps=isinstance(effect, CallModel | RunInstructions))

    def _request(self, watch: Watch, effect: CallModel, input_tokens: int) -> None:
        request = effect.request
        watch.ask(request)
        if (judging := judging_of(effect)) and judging.guardrail.judge:
            watch.cap("turns", judging.guardrail.judge.max_turns, "max_turns")
        if request.turn != watch.turn:
            watch.begin_turn(request.turn)
            if not watch.is_aside:
                self._coverage.reach(watch, request.state)
        self._requests.began(watch, effect, input_tokens)

    def _enter_code(self, watch: Watch, effect: RunCode) -> None:
        is_real = bool(self._subject.code(effect.callback.fn))
        is_decided = isinstance(effect, RunTool) and watch.use(("unknown", effect.name))
        if self._repeats.began(effect, is_real=is_real, is_decided=is_decided):
            watch.start_tool(effect.name)
        if isinstance(effect, RunTool) and (given := watch.corrections.get(effect.frame.call.id)):
            for name, value in effect.tool.shape.parse(to_json(given).decode()).items():
                if name in given and as_json(value) != as_json(effect.arguments.get(name)):
                    raise Broken(
                        GUARDRAILS, f"{effect.name} began with another {name} than was approved."
                    )

    # Effects that end.

    def ended(self, effect: Effect, outcome: Outcome, mark: str, *, durable: bool) -> None:
        watch = self.visits[effect.path]
        if self._audit:
            self._audit.ended(effect, outcome)
        if isinstance(effect, CallModel):
            self._request_ended(watch, effect, outcome, mark)
        elif isinstance(effect, RunGuardrail):
            self._verdict(watch, effect.name, effect.frame, outcome, mark, self._began[effect.id])
        elif isinstance(effect, RunInstructions):
            if isinstance(outcome, Returned):
                self._requests.instructed(watch, effect.callback.fn, outcome.value)
        elif isinstance(effect, RunCode):
            self._code_ended(watch, effect, outcome, mark, durable)

    def _request_ended(self, watch: Watch, effect: CallModel, outcome: Outcome, mark: str) -> None:
        self._requests.ended(watch, effect, outcome)
        said = outcome.value if isinstance(outcome, Returned) else None
        if isinstance(outcome, Cut) or account_refusal(outcome):
            return
        if not watch.is_aside:
            self._faults.of_model(watch, said, mark)
            if said and said.stop == "length" and watch is self.visits.root:
                self.stop("its reply was cut off")
        elif said and said.stop not in ("length", "refusal"):
            self._aside_replied(watch, effect, said)

    def _aside_replied(self, watch: Watch, effect: CallModel, said: LLMResponse) -> None:
        """A judge that fails gives no verdict, so what it guards may not go on."""
        if judging := judging_of(effect):
            if verdict := verdict_on(judging, said.text):
                self._verdict(watch.host, watch.agent.name, judging.parent, verdict, "(none)", 0)
        elif said.text.strip() and not said.calls:
            self._requests.summarised(watch.host, "" if effect.request.output else said.text)

    def _verdict(
        self, watch: Watch, name: str, frame: object, outcome: Outcome, mark: str, began: int
    ) -> None:
        said = outcome.value if isinstance(outcome, Returned) else None
        # A call, a result or a model's answer can be denied. Anywhere else, that is a trip.
        can_deny = isinstance(frame, ToolRun) or watch.has_replied
        if allows(outcome):
            watch.credits[name] += 1
            watch.team.admitted.add(name)
        elif isinstance(said, Verdict) and said.denies and can_deny:
            self._denied.add(frame)
        elif not isinstance(outcome, Cut) or outcome is Cut.TIMED_OUT:
            self.stop(f"{name} did not allow it")
            self._faults.of_guardrail(watch, name, frame, said, mark, began)

    def _code_ended(
        self, watch: Watch, effect: RunCode, outcome: Outcome, mark: str, durable: bool
    ) -> None:
        tool = effect.tool if isinstance(effect, RunTool) else None
        self._repeats.ended(effect, outcome)
        self._may_doubt |= isinstance(outcome, Cut)
        if outcome is Cut.TIMED_OUT and tool and not (tool.idempotent or durable):
            self.stop(f"the outcome of {tool.name} is unknown")
        elif isinstance(outcome, Returned):
            self._succeeded(watch, effect)
        elif isinstance(outcome, Raised) and repr(outcome.error) == repr(RuntimeError(mark)):
            may_wait = tool and (tool.guardrails.input or tool.requires_approval or tool.policy)
            began = None if self._repeated or may_wait else self._began[effect.id]
            self._faults.of_code(watch, effect, mark, began)

    def _succeeded(self, watch: Watch, effect: RunCode) -> None:
        fn = effect.callback.fn
        outermost = sum(isinstance(each.part, Agent) for each in watch.chain()) == 1
        # A repeat of an earlier prompt's call may belong to no reply, and then it has no item.
        is_new = isinstance(effect, RunTool) and not self._repeats.is_of_an_earlier_prompt(effect)
        if is_new and outermost and not self._subject.code(fn):
            self._returned.append(effect.name)
        if id(fn) in self._successes and id(fn) in self._subject.once:
            who = name_in_script(effect)
            raise Broken(f"once={who}", f"{who} succeeded twice for one prompt.")
        self._successes.add(id(fn))

    # The end.

    def conclude(self, result: RunResult[Any], seconds: float, under_way: Sequence[Effect]) -> None:
        for effect in under_way:
            raise Broken(FULL_RESULT, f"The run has ended, and {effect.name} is still under way.")
        if _out_of_steps(result.error):
            self._coverage.note_stuck(self._unfinished)
        self._faults.check_errors(result)
        check_items(result, self._returned)
        if self._scope and (left := self._scope.chain[-1].open_reservations):
            raise Broken(CEILINGS, f"The run has ended with {left} reservations still held.")
        if result.status != "completed":  # What a guardrail has not passed is kept out.
            for watch in self.visits.remembered.values():
                watch.forget_answer()
        if isinstance((root := self.visits.root).part, Agent):
            state = root.team.state(root.part)
            if result.state != (state and state.name):
                raise Broken(AUTHORITY, f"The run ended in {result.state!r}, and no row led there.")
        if not self._has_nested_run:
            self._requests.check_usage(result, root)
            check_limits(result, self._subject, 0 if self._handled else seconds, self._repeated)


def _out_of_steps(error: RunError | None) -> bool:
    if isinstance(error, BudgetExceeded):
        return error.budget in ("max_steps", "turn_budget")
    return isinstance(error, LimitError)
