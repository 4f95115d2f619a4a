"""The run machine, and how an agent's own states refine it.

Every agent runs on `RUN`. An agent with states gets one copy of it for each state, named
`state.phase`, and the user's rows join the copies. They come first, so a row of `RUN` is what
happens when none of theirs matches.

It halts because every cycle spends something finite: a `turn` (`max_turns`), a `retry` (the retry
policy), a human's `answer`, the one call to an error `handler`, or a call of the reply in hand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from haltwise.states.row import DONE, EXHAUSTED, REPLY, Row
from haltwise.states.table import ANY, Edge, Table

if TYPE_CHECKING:
    from haltwise.states.agent import Handoff

PHASES = ("guardrail_in", "llm_step", "tool_exec", "paused", "handoff", "guardrail_out")

# fmt: off
RUN = (
    #    source           event       destination      spends
    Edge("guardrail_in",  "passed",   "llm_step",      ("turn",)),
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
    Edge("guardrail_out", "passed",   "done"),
    Edge(ANY,             "handled",  "guardrail_out", ("handler",)),
    Edge(ANY,             "stop",     "done"),
)

ENDINGS = RUN[-3:]
"""How every machine with guardrails ends: graphs and swarms too."""
# fmt: on

_BEFORE_A_TURN = tuple(edge.source for edge in RUN if "turn" in edge.spends)


def place(state: str | None, phase: str) -> str:
    """The table's name for a phase of a user's state. A plain agent's one state is None."""
    return phase if state is None or phase == "done" else f"{state}.{phase}"


def split(name: str) -> tuple[str | None, str]:
    """The inverse of `place`."""
    state, _, phase = name.rpartition(".")
    return state or None, phase


def refine(
    name: str,
    can_reply: Mapping[str | None, bool],
    rows: Sequence[tuple[Row, str]],
    handoff_of: Callable[[Row], Handoff | None],
) -> Table:
    """The table of an agent with the states in `can_reply`, and rows paired with their events."""
    edges = [
        edge
        for number, (row, event) in enumerate(rows)
        for edge in _compile(row, event, number, handoff_of(row))
    ]
    for state, replies in can_reply.items():
        names = {phase: place(state, phase) for phase in (*PHASES, "done")}
        edges += [
            Edge(names[source], edge.event, names[edge.to], edge.spends)
            for edge in RUN
            if replies or edge.event != "reply"
            for source in (PHASES if edge.source == ANY else (edge.source,))
        ]
    return Table.of(name, (place(state, phase) for state in can_reply for phase in PHASES), edges)


def _compile(row: Row, event: str, number: int, handoff: Handoff | None) -> Iterator[Edge]:
    on_tool = row.on not in (REPLY, EXHAUSTED)
    spends: tuple[str, ...] = ()
    if handoff:
        to = place(row.source, "handoff")
    elif row.to is DONE:
        to = place(row.source, "guardrail_out")
    elif on_tool:
        to = place(str(row.to), "tool_exec")  # The reply's other calls are dispatched there.
    else:
        to, spends = place(str(row.to), "llm_step"), ("turn",)
    sources = ("tool_exec",) if on_tool else ("llm_step",) if row.on is REPLY else _BEFORE_A_TURN
    for phase in sources:
        yield Edge(place(row.source, phase), event, to, spends, row, number, handoff)
