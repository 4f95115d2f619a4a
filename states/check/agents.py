"""The flow of an agent run, through all of its handoffs.

Calls that the engine would run side by side are taken one after another, in either order. That
loses nothing, because a rule only counts starts and orders them against results. An agent used as
a tool may also be left under way while the reply's later calls run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import is_
from typing import Any

from haltwise.states.agent import Agent, AgentTool, Handoff
from haltwise.states.check.denials import asks_human, can_deny, denied_before_start
from haltwise.states.check.flow import (
    CALLS_LEFT,
    EXPIRES,
    FAILED,
    FINISHED,
    LAST_RESORT,
    LINE,
    NO_TURNS,
    OUT_OF_TURNS,
    REST,
    TURNS_LEFT,
    UNFINISHED,
    Child,
    Flow,
    Location,
    Move,
    abruptly,
    allowing,
    passing,
    stops,
    take,
    try_row,
)
from haltwise.states.check.record import RecordOps
from haltwise.states.check.rules import Seen
from haltwise.states.check.trace import TraceStep
from haltwise.states.counters import Admission, Op, Var, put, require, use
from haltwise.states.definition import Definition
from haltwise.states.plan import Plan, Stage
from haltwise.states.policy.catalog import Member
from haltwise.states.run_table import PROMPT_EVENT, parse_event, place, split, tool_event
from haltwise.states.table import Edge
from haltwise.states.tool import Tool

ASKED = Var("asked")
"""The tools and handoffs of the state that the reply in hand was asked in."""
OPEN = Var("open")
"""The children that have been left under way."""

ANYWHERE: Any = (..., ...)
"""As the state in which an agent is parked: whichever an earlier prompt may have left it in."""

UNHEARD = TraceStep("rest", PROMPT_EVENT, "unstarted")
"""An agent is stopped before its `PROMPT` rows are tried, or as one is taken."""

_UNSTARTED, _STARVES = TraceStep("rest", "", "unstarted"), TraceStep("starves")
_EVENTS = {"ok": "returned", "failed": "failed", "withheld": "denied"}
_UNLIMITED = Admission((), (), ())
_ALONE = require(OPEN, lambda count: not count)
_TURN, _CALL, _FORGET = take(TURNS_LEFT), take(CALLS_LEFT), put(ASKED, None)


class Seat:
    """An agent in its role as the active one. In a swarm, `member` is whose turn it is."""

    def __init__(self, flow: AgentFlow, plan: Plan, member: str | None) -> None:
        self.plan, self.member = plan, member
        self.within = ((flow.name, member),) if member else ()
        self.name = plan.agent.name
        self.path = (member,) if member else ()
        self.parked = Var("parked", (flow, self.name), "thread" if flow.goes_on else "run")

    def at(self, name: str) -> Location:
        """The location for a state of its table."""
        return (split(name)[1], self, self.plan.stage_at[name])

    def on(self, stage: Stage, phase: str, event: str) -> list[Edge]:
        return self.plan.table.rows[place(stage.name, phase)].get(event, [])

    def use(self, tool: Tool) -> Member:
        """The tool as rules know it. A swarm compiles its members again, with tools of its own."""
        agent = self.plan.agent
        return Member(agent, tool.name, agent.plan.tools[tool.name])

    def ended(self, tool: Tool, status: str) -> tuple[Seen, ...]:
        return (Seen("end", self.use(tool).code, status),)

    def entered(self, stage: Stage) -> Seen:
        return Seen("enter", self.name, place(stage.name, "llm_step"))

    def park(self, stage: Stage) -> tuple[Op, ...]:
        return (
            (put(self.parked, (stage, self.plan.at_next_prompt(stage))),)
            if len(self.plan.stages) > 1
            else ()
        )

    def move(self, to: Location, length: int = 0, *steps: TraceStep, **fields: Any) -> Move:
        return Move(to, length, steps=steps, path=self.path, **fields)


class AgentFlow(Flow):
    """The flow of an agent. Only the `root` of a check has later prompts."""

    members: Mapping[str, Plan] = {}

    def __init__(
        self,
        target: Definition,
        flow_of: Callable[[Agent[Any]], Flow],
        record: RecordOps,
        root: bool,
    ) -> None:
        self.target, self.root, self._flow_of = target, root, flow_of
        self._record, self._active = record, Var("active", self, "thread")
        self._seats: dict[tuple[Plan, str | None], Seat] = {}
        super().__init__(target.name, ("opening",))

    @property
    def goes_on(self) -> bool:
        """Whether a later prompt or visit begins where an earlier one ended."""
        return self.root or self.remembers

    def seat(self, plan: Plan, member: str | None) -> Seat:
        if (plan, member) not in self._seats:
            self._seats[plan, member] = Seat(self, plan, member)
        return self._seats[plan, member]

    def behind(self, var: Var) -> Iterable[Var]:
        return self._record.behind(var)

    def opening(self) -> Iterator[Move]:
        first, *others = self.first_seats()
        ops = (require(self._active, lambda seat: seat in (None, first)),) * self.remembers
        yield self.take_up(first).prepend(ops)
        if not self.root:
            yield abruptly(FAILED)
        for seat in others if self.remembers else ():
            move = self.take_up(seat).prepend((require(self._active, partial(is_, seat)),))
            yield move.require_entry(seat.entered(seat.plan.first))

    def first_seats(self) -> list[Seat]:
        """The one that a thread begins with, and those that a later prompt may."""
        assert isinstance(self.target, Agent)
        return [self.seat(agent.plan, None) for agent in self.target.plan.team.values()]

    def next_seat(self, last: Seat) -> Seat:
        """The one that the next prompt or visit begins with."""
        return last

    def take_up(self, seat: Seat) -> Move:
        return Move(("arrive", seat)) if self.remembers else self._begin(seat, seat.plan.first)

    def arrive(self, seat: Seat) -> Iterator[Move]:
        """An agent starts in its first state, or goes on in the one that it was left in."""
        plan, var = seat.plan, seat.parked
        if len(plan.stages) == 1:
            yield self._begin(seat, plan.first)
            return
        unpark = put(var, None)
        yield self._begin(seat, plan.first, require(var, lambda v: v in (None, ANYWHERE)), unpark)
        leaving = {edge.row.source for edge in plan.table.edges if edge.row and edge.handoff}
        for left in plan.stages.values():
            if self.members or self.remembers or left.declared_handoffs or left.name in leaving:
                later = plan.at_next_prompt(left) if self.goes_on else left
                for stage in dict.fromkeys((left, later)):
                    move = self._begin(seat, stage, _parked_in(var, stage), unpark)
                    yield move.prepend(length=1).require_entry(seat.entered(left))

    def _begin(self, seat: Seat, stage: Stage, *ops: Op) -> Move:
        return seat.move(("guardrail_in", seat, stage), ops=ops, seen=(seat.entered(stage),))

    # The phases of the run table. Each public method gives the moves from a location.

    def guardrail_in(self, seat: Seat, stage: Stage) -> Iterator[Move]:
        """An agent hears the prompt when it first arrives, whether or not a row takes it."""
        if not seat.plan.has_prompt_rows:
            yield from self.admitted(seat, stage)
            return
        hears = use(Var("heard", seat.name), 1)
        to = ("fire", seat, stage, "guardrail_in", PROMPT_EVENT, 0)
        yield seat.move(to, 0, REST, ops=(hears,))
        yield seat.move(self.end(UNFINISHED, seat, stage), LAST_RESORT, UNHEARD)
        if self.members or seat.plan.handoffs:
            yield seat.move(("admitted", seat, stage), ops=(hears.opposite(),))

    def admitted(self, seat: Seat, stage: Stage) -> Iterator[Move]:
        yield from self._next_turn(seat, stage, "guardrail_in", "passed")

    def llm_step(self, seat: Seat, stage: Stage) -> Iterator[Move]:
        state = stage.name or ""
        if seat.name != (seat.member or self.name):
            state = f"{seat.name}.{state}".rstrip(".")
        if seat.on(stage, "llm_step", "reply"):
            to = ("fire", seat, stage, "llm_step", "reply", 0)
            yield seat.move(to, LINE - 2, TraceStep("reply", state))
        calls = TraceStep("calls", state, ())
        offered = put(ASKED, stage.offered)
        (edge,) = seat.on(stage, "llm_step", "calls")
        for _, move in self._dispatch(seat, stage):
            yield move.prepend((offered, *edge.ops), (calls,))
        yield seat.move(seat.at(edge.to), LINE, calls, ops=edge.ops)
        yield from stops(edge, self.end(FAILED, seat, stage), calls, path=seat.path)
        yield seat.move(("invalid", seat, stage), 2 * LINE, TraceStep("invalid", state))
        yield seat.move(self.end(FAILED, seat, stage), LINE - 1, TraceStep("error", state))
        yield seat.move(self.end(UNFINISHED, seat, stage), 0, REST)

    def invalid(self, seat: Seat, stage: Stage) -> Iterator[Move]:
        yield from self._next_turn(seat, stage, "llm_step", "invalid")

    def tool_exec(self, seat: Seat, stage: Stage) -> Iterator[Move]:
        yield from self._next_turn(seat, stage, "tool_exec", "results")
        for name, move in self._dispatch(seat, stage):
            yield move.prepend((_offered(name),), length=1)

    def handoff(self, seat: Seat, stage: Stage, prompted: bool, handoff: Handoff) -> Iterator[Move]:
        target = handoff.agent
        leaves = target.name in self.members
        hooked = handoff.hook or (handoff.filter and not leaves)
        steps: tuple[TraceStep, ...] = (TraceStep("hook", target.name, "ok"),) if hooked else ()
        if leaves:
            yield seat.move(self.finish(seat, stage, target.name), 0, *steps, ops=(_FORGET,))
        else:
            to = ("arrive", self.seat(target.plan, seat.member))
            steps += (TraceStep("handoff", target.name),)
            yield seat.move(to, 0, *steps, ops=(_FORGET, *seat.park(stage)))
        if hooked:
            stays = handoff.config.on_error == "continue"
            to = ("stay", seat, stage) if stays else self.end(FAILED, seat, stage)
            yield seat.move(to, LINE, TraceStep("hook", target.name, "failed"))
        if prompted and not hooked:  # Nothing is waited for, so little can stop it.
            yield seat.move(self.end(UNFINISHED, seat, stage), LAST_RESORT, UNHEARD)
        else:
            yield seat.move(self.end(UNFINISHED, seat, stage), 5)

    def stay(self, seat: Seat, stage: Stage) -> Iterator[Move]:
        yield from self._next_turn(seat, stage, "handoff", "failed")

    def guardrail_out(self, seat: Seat, stage: Stage) -> Iterator[Move]:
        yield seat.move(self.finish(seat, stage, None), ops=(_FORGET,))
        yield seat.move(self.end(UNFINISHED, seat, stage), 5)

    def replied(self, seat: Seat, stage: Stage) -> Iterator[Move]:
        """As `guardrail_out`, for a model's reply that a guardrail can deny."""
        yield from self.guardrail_out(seat, stage)
        yield seat.move(("asked_again", seat, stage), LINE, TraceStep("denied"))

    def asked_again(self, seat: Seat, stage: Stage) -> Iterator[Move]:
        yield from self._next_turn(seat, stage, "guardrail_out", "denied")

    def _after(self, seat: Seat, edge: Edge) -> Location:
        to = seat.at(edge.to)
        if (edge.event, to[0]) == ("reply", "guardrail_out"):
            first = self.members[seat.member].agent if seat.member else self.target
            if can_deny((*first.guardrails.output, *seat.plan.agent.guardrails.output)):
                return ("replied", *to[1:])
        return to

    def _next_turn(self, seat: Seat, stage: Stage, phase: str, event: str) -> Iterator[Move]:
        (edge,) = seat.on(stage, phase, event)
        yield seat.move(
            seat.at(edge.to), ops=(_ALONE, _FORGET, _TURN, *edge.ops), turn=(seat.name, stage)
        )
        yield self._no_turn_left(seat, stage, _ALONE, *allowing(edge))
        yield from stops(edge, self.end(FAILED, seat, stage), path=seat.path)
        for op in passing(edge):
            to = ("fire", seat, stage, phase, "exhausted", 0)
            yield seat.move(to, ops=(_ALONE, _FORGET, op.opposite()))
        rest = () if phase == "tool_exec" else (_UNSTARTED,)
        yield seat.move(self.end(UNFINISHED, seat, stage), 5, *rest)
        if phase == "tool_exec":  # A validator or a `requires_approval` of the next call may raise.
            yield Move(self.end(FAILED, seat, stage), LAST_RESORT, steps=(EXPIRES,))

    def _no_turn_left(self, seat: Seat, stage: Stage, *ops: Op) -> Move:
        to = self.end(OUT_OF_TURNS, seat, stage)
        return seat.move(to, 2 * LINE, _STARVES, ops=(NO_TURNS, *ops))

    def run_out(self, at: Location) -> Move:
        _, seat, stage, tool, _ = at
        return Move(self.end(OUT_OF_TURNS, seat, stage), seen=seat.ended(tool, "failed"))

    def fire(self, seat: Seat, stage: Stage, phase: str, event: str, at: int) -> Iterator[Move]:
        """Try the edges for `event`, from the one numbered `at`."""
        edges, failed = seat.on(stage, phase, event), self.end(FAILED, seat, stage)
        if at == len(edges):
            kind, name = parse_event(event)
            fatal = kind == "failed" and not admission_in(stage, name).survives_failure
            if kind == "exhausted":
                yield seat.move(failed, LINE, TraceStep("spent", stage.name or ""))
            elif kind == PROMPT_EVENT:
                yield seat.move(("admitted", seat, stage))
            else:
                yield seat.move(failed if fatal else (phase, seat, stage))
            return
        edge = edges[at]
        if not edge.row:
            yield seat.move(self._after(seat, edge), ops=edge.ops)
            yield from stops(edge, failed, path=seat.path)
            return
        onto = seat.plan.stage_at[edge.to]
        to = self._after(seat, edge)
        if edge.handoff:
            to += (event == PROMPT_EVENT, edge.handoff)
        ops, turn = ((_TURN,), (seat.name, onto)) if "turn" in edge.spends else ((), None)
        taken = seat.move(to, seen=(seat.entered(onto),), ops=ops, turn=turn)
        onward = ("fire", seat, stage, phase, event, at + 1)
        yield from try_row(seat.name, edge, taken, onward, failed)
        if turn:  # A row that cannot be paid for does not fall through to the next.
            spent = self._no_turn_left(seat, stage, *allowing(edge))
            yield spent.prepend(steps=taken.steps[: bool(edge.guard)])

    # Tools.

    def _dispatch(self, seat: Seat, stage: Stage) -> Iterator[tuple[object, Move]]:
        for name, tool in stage.tools.items():
            alone = (_ALONE,) if name in stage.moving else ()
            to: Location = ("tool", seat, stage, tool)
            ops = (*alone, *admission_in(stage, name).needs)
            yield name, seat.move(to, LINE, TraceStep("call", name), ops=ops)
        (edge,) = seat.on(stage, "tool_exec", "transfer")
        for name, handoff in stage.handoffs.items():
            call, to = TraceStep("call", name), (*seat.at(edge.to), False, handoff)
            yield handoff, seat.move(to, LINE, call, ops=(_ALONE, *edge.ops))
            for move in stops(edge, self.end(FAILED, seat, stage), call, path=seat.path):
                yield handoff, move

    def tool(self, seat: Seat, stage: Stage, tool: Tool) -> Iterator[Move]:
        name = tool.name
        within = (*seat.within, (seat.name, place(stage.name, "tool_exec")))
        member = seat.use(tool)
        tests = self._record.tests(member, root=self.root)
        ops = (_CALL, *tests, *admission_in(stage, name).on_start)
        start = Seen("start", member.code, within)
        if isinstance(tool, AgentTool):
            flow = self._flow_of(tool.agent)
            child = Child(flow, name, tool.max_turns, tool.budget, tool.timeout, within, True)
            yield seat.move(("back", seat, stage, tool), ops=ops, seen=(start,), child=child)
        else:
            # To a rule, a timeout or any other end with no result looks the same as ToolRetry.
            failing = ("failed",) if name in stage.moving else ()
            for move in self._outcomes(seat, stage, tool, "ok", "retry", *failing):
                yield move.prepend(ops, seen=(start,))
        # With no row to take it, a call that does not start is as good as no call.
        for status, can_be in (("rejected", asks_human), ("denied", denied_before_start)):
            if seat.on(stage, "tool_exec", tool_event(status, name)) and can_be(tool):
                to = ("fire", seat, stage, "tool_exec", tool_event(status, name), 0)
                refusal = TraceStep("tool", name, status)
                yield seat.move(to, 2, refusal, ops=(_CALL,))
                # The budget gets the call back, but only once the reply's other calls have ended.
                yield seat.move(
                    to, LAST_RESORT, refusal, ops=(require(CALLS_LEFT, lambda n: n != 0),)
                )

    def back(self, seat: Seat, stage: Stage, tool: AgentTool, how: Location) -> Iterator[Move]:
        if how != UNFINISHED:
            yield from self._outcomes(seat, stage, tool, "ok" if how == FINISHED else "failed")
            return
        seen = seat.ended(tool, "unknown")
        yield seat.move(self.end(UNFINISHED, seat, stage), seen=seen)
        others = seat.plan.agent.max_concurrent_tools - 1
        to: Location
        if others and tool.name not in stage.moving:
            to, waits = ("tool_exec", seat, stage), TraceStep("waits", tool.name)
            yield seat.move(to, 3 * LINE, waits, ops=(use(OPEN, others),), seen=seen)
        if tool.timeout or tool.budget:
            to, path = ("back", seat, stage, tool, FAILED), (*seat.path, tool.name)
            yield Move(to, LAST_RESORT, steps=(EXPIRES,), path=path)

    def _outcomes(self, seat: Seat, stage: Stage, tool: Tool, *statuses: str) -> Iterator[Move]:
        if tool.guardrails.output and "ok" in statuses:
            statuses += (
                ("blocked", "withheld") if can_deny(tool.guardrails.output) else ("blocked",)
            )
        code = seat.use(tool).code
        for rank, status in enumerate(statuses):
            to: Location = ("tool_exec", seat, stage)
            ops = (*self._record.notes(code), *self.succeeded(tool)) if status == "ok" else ()
            if status == "failed":
                ops = admission_in(stage, tool.name).on_failure
            if status == "blocked":
                to = self.end(UNFINISHED, seat, stage)
            elif status == "failed" or (status in _EVENTS and tool.name in stage.moving):
                to = ("fire", seat, stage, "tool_exec", tool_event(_EVENTS[status], tool.name), 0)
            step = TraceStep("tool", tool.name, status)
            seen = (Seen("end", code, "denied" if status == "withheld" else status),)
            yield seat.move(to, 10 * rank, step, ops=ops, seen=seen)

    def succeeded(self, tool: Tool) -> tuple[Op, ...]:
        return ()

    # Ending, and the thread's next prompt.

    def finish(self, seat: Seat, stage: Stage, handed_to: str | None) -> Location:
        return self.end(FINISHED, seat, stage)

    def end(self, how: Location, seat: Seat, stage: Stage) -> Location:
        return ("ended", seat, stage, how) if self.goes_on else how

    def ended(self, seat: Seat, stage: Stage, how: Location) -> Iterator[Move]:
        if self.remembers:
            yield Move(how, ops=(*seat.park(stage), put(self._active, self.next_seat(seat))))
            return
        yield Move(how)
        yield from self.moves(("prompt", seat, stage, how == UNFINISHED))

    def prompt(self, seat: Seat, stage: Stage, cancelled: bool) -> Iterator[Move]:
        yield self.resume(seat, stage).begin_prompt(cancelled)

    def resume(self, seat: Seat, stage: Stage) -> Move:
        return self._begin(seat, seat.plan.at_next_prompt(stage))


def can_stall(at: Location) -> bool:
    """Whether invalid replies can keep an agent at this `llm_step` while the run has turns."""
    _, seat, stage = at
    return not any(edge.ops for edge in seat.on(stage, "llm_step", "invalid"))


def admission_in(stage: Stage, tool: str) -> Admission:
    return stage.limited.get(tool, _UNLIMITED)


def _offered(name: object) -> Op:
    return require(ASKED, lambda offered: name in (offered or ()))


def _parked_in(var: Var, stage: Stage) -> Op:
    return require(var, lambda parked: parked is not None and parked[0] in (stage, ...))
