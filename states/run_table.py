"""The run machine, how an agent's own states refine it, and the tables of graphs and swarms.

Every agent runs on `RUN`. An agent with states gets one copy of it for each state, named
`state.phase`, and the user's rows join the copies. They come first, so a row of `RUN` is what
happens when none of theirs matches.

It halts because every cycle spends something finite: a `turn` (`max_turns`), a `retry` (the retry
policy), a human's `answer`, the one call to an error `handler`, a `doubt` that an earlier prompt
left, the `prompt` that each agent hears once, or a call of the reply in hand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from haltwise.states import counters
from haltwise.states.counters import Op
from haltwise.states.row import DONE, EXHAUSTED, OK, PROMPT, Row, Signal
from haltwise.states.table import ANY, Budget, Edge, Table

if TYPE_CHECKING:
    from haltwise.states.agent import Handoff
    from haltwise.states.plan import Plan, Stage

PHASES = ("guardrail_in", "llm_step", "tool_exec", "paused", "handoff", "guardrail_out")

# fmt: off
RUN = (
    #    source           event       destination      spends
    Edge("guardrail_in",  "passed",   "llm_step",      ("turn",)),
    Edge("guardrail_in",  "in_doubt", "tool_exec",     ("doubt",)),      # An earlier prompt's call.
    Edge("llm_step",      "reserve",  "llm_step",      ("tokens",)),     # Only under a ceiling.
    Edge("llm_step",      "retry",    "llm_step",      ("retry",)),
    Edge("llm_step",      "invalid",  "llm_step",      ("turn",)),
    Edge("llm_step",      "calls",    "tool_exec",     ("tool_calls",)),
    Edge("llm_step",      "reply",    "guardrail_out"),                  # Only if it can reply.
    Edge("tool_exec",     "results",  "llm_step",      ("turn",)),
    Edge("tool_exec",     "ask",      "paused"),
    Edge("paused",        "answer",   "tool_exec",     ("answer",)),
    Edge("tool_exec",     "transfer", "handoff"),
    Edge("handoff",       "accepted", "guardrail_in"),                   # The target's.
    Edge("handoff",       "failed",   "llm_step",      ("turn",)),
    Edge("handoff",       "leave",    "done"),                           # To a swarm's member.
    Edge("guardrail_out", "denied",   "llm_step",      ("turn",)),       # Only a model's reply.
    Edge("guardrail_out", "passed",   "done"),
    Edge(ANY,             "handled",  "guardrail_out", ("handler",)),
    Edge(ANY,             "stop",     "done"),
)

ENDINGS = RUN[-3:]
"""How every machine with guardrails ends: graphs and swarms too."""
# fmt: on

RESERVED = ("guardrail_in", "guardrail_out", "done", ANY)
"""No node or member can have one of these names."""

PROMPT_EVENT = "prompt"
NEXT_PROMPT = "next_prompt"
"""The event of a state's `next_prompt`, where a call in doubt has made that wait."""


def place(state: str | None, phase: str) -> str:
    """The table's name for a phase of a user's state. A plain agent's one state is None."""
    return phase if state is None or phase == "done" else f"{state}.{phase}"


def split(name: str) -> tuple[str | None, str]:
    """The inverse of `place`."""
    state, _, phase = name.rpartition(".")
    return state or None, phase


def tool_event(kind: str, tool: str) -> str:
    """The name of the event that a tool "returned" or "failed", or was "rejected" or "denied"."""
    return f"{kind}:{tool}"


def parse_event(event: str) -> tuple[str, str]:
    """The kind of an event, and the tool or member that it names, if any."""
    kind, _, name = event.partition(":")
    return kind, name


def counted(agent: str, stage: Stage, edge: Edge) -> tuple[Op, ...]:
    """What an edge into `stage` counts. The engine enforces it, and the checker follows it."""
    return counters.state_turn(agent, stage.declared.max_turns) if "turn" in edge.spends else ()


def _counters(agent: str, stage: Stage, edge: Edge) -> tuple[Op, ...]:
    """Those of `counted`, unless the checker would not follow them there."""
    ops = counters.for_one_prompt(counted(agent, stage, edge))
    if ops and not (edge.row or "turn" in edge.spends or edge.event in _COUNTABLE):
        raise NotImplementedError(f"The checker follows no counter on the event {edge.event!r}.")
    return ops


_COUNTABLE = ("calls", "reply", "transfer")
_plain_edge = lru_cache(Edge)
"""Most agents have no states, and so the same rows."""


def agent_table(plan: Plan, rows: Sequence[tuple[Row, str, Handoff | None]]) -> Table:
    """`rows` are the user's, each with the name of its event and the handoff that it makes."""
    name, phases, edges = plan.agent.name, dict[str, str](), list[Edge]()
    new_visit: dict[str | None, list[Op]] = {}
    for state, stage in plan.stages.items():
        at = {phase: place(state, phase) for phase in (*PHASES, "done")}
        phases |= {at[phase]: phase for phase in PHASES}
        made = Edge if state else _plain_edge
        own = [
            made(at[source], edge.event, at[edge.to], edge.spends, ops)
            for edge in RUN
            if stage.can_reply or edge.event not in ("reply", "denied")
            for ops in [_counters(name, stage, edge)]
            for source in (PHASES if edge.source == ANY else (edge.source,))
        ]
        visit = {op.var: None for edge in own for op in edge.ops if op.var.lifetime == "visit"}
        new_visit[state] = [counters.put(var, None) for var in visit]
        edges += own
        if stage.next_prompt:
            source, to = place(state, "tool_exec"), place(stage.next_prompt, "tool_exec")
            edges.append(Edge(source, NEXT_PROMPT, to, ("doubt",), (*new_visit[state],)))

    theirs = []
    for number, (row, event, handoff) in enumerate(rows):
        for edge in _row_edges(row, event, number, handoff):
            # An agent that hands off goes on with its visit when it is handed back to.
            ends_visit = not handoff or row.on is EXHAUSTED
            ops = (
                *counters.row_limit(name, number, row.limit),
                *(new_visit[row.source] if ends_visit else ()),
                *_counters(name, plan.stages[split(edge.to)[0]], edge),
            )
            theirs.append(replace(edge, ops=ops))
    return Table(name, phases, (*theirs, *edges), lambda edge: _link(plan, edge))


def _row_edges(row: Row, event: str, number: int, handoff: Handoff | None) -> Iterator[Edge]:
    on_tool = not isinstance(row.on, Signal)
    spends: tuple[Budget, ...] = ()
    if handoff:
        to = place(row.source, "handoff")
    elif row.to is DONE:
        to = place(row.source, "guardrail_out")
    elif on_tool:
        to = place(str(row.to), "tool_exec")  # The reply's other calls are dispatched there.
    else:
        to, spends = place(str(row.to), "llm_step"), ("turn",)
    sources = ["tool_exec" if on_tool else "llm_step"]
    if row.on is EXHAUSTED:
        sources = [edge.source for edge in RUN if "turn" in edge.spends]
    elif row.on is PROMPT:  # It waits in `tool_exec` for an earlier prompt's call in doubt.
        sources, spends = ["guardrail_in", "tool_exec"], ("prompt", *spends)
    for phase in sources:
        yield Edge(place(row.source, phase), event, to, spends, (), row, number, handoff)


def _link(plan: Plan, edge: Edge) -> list[Edge]:
    """An accepted handoff has an edge to each state in which each target could go on."""
    if edge.event != "accepted" or edge.to == "done":
        return [edge]
    phase, targets = split(edge.to)[1], {way.agent.plan: None for way in plan.handoffs}
    return [
        replace(edge, to=place(state, phase), into=target.table)
        for target in targets
        for state in target.stages
    ]


def graph_table(name: str, nodes: Sequence[str], rows: Sequence[Row], steps: int | None) -> Table:
    step = counters.graph_step(name, steps)
    edges = [Edge("guardrail_in", "passed", nodes[0], ("step",), step)]
    for number, row in enumerate(rows):
        event, limit = (
            "ok" if row.on is OK else "error",
            counters.row_limit(name, number, row.limit),
        )
        edge = Edge(row.source, event, "guardrail_out", (), limit, row, number)
        if row.to is not DONE:
            edge = replace(edge, to=str(row.to), spends=("step",), ops=(*limit, *step))
        edges.append(edge)
    return _of_visits(name, nodes, edges)


def swarm_table(
    name: str, members: Sequence[str], successors: Callable[[str], list[str]], handoffs: int
) -> Table:
    """A member's turn spends at least one `turn`, so staying with it is bounded too."""
    handoff = counters.swarm_handoff(name, handoffs)
    # A thread's next prompt goes to the member who was active.
    edges = [Edge("guardrail_in", f"next:{to}", to, ("member_turn",)) for to in members]
    for member in members:
        edges.append(Edge(member, "until", "guardrail_out"))
        for to in successors(member):
            edge = Edge(member, f"next:{to}", to, ("member_turn",))
            if to != member:
                edge = replace(edge, spends=("member_turn", "handoff"), ops=handoff)
            edges.append(edge)
    return _of_visits(name, members, edges)


def _of_visits(name: str, parts: Sequence[str], edges: Sequence[Edge]) -> Table:
    phases: Mapping[str, str] = {
        "guardrail_in": "guardrail_in",
        **dict.fromkeys(parts, "visit"),
        "guardrail_out": "guardrail_out",
    }
    return Table(name, phases, (*edges, *ENDINGS))


FAN = Table(
    "fan",
    {"fan_out": "fan_out"},
    [Edge("fan_out", "joined", "done"), Edge("fan_out", "stop", "done")],
)
"""The table of every `Parallel` and `Map`. With one join, it cannot fire twice or never."""
