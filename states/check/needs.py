"""The mistakes in policies that show with no rule given."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import filterfalse

from haltwise.states.check.findings import listed
from haltwise.states.check.flow import EXITS, Flow, Location
from haltwise.states.check.index import Index, name_in_rule, returns_nothing
from haltwise.states.check.record import Prerequisite, RecordOps
from haltwise.states.check.report import Finding
from haltwise.states.check.rules import Seen
from haltwise.states.check.survey import Survey
from haltwise.states.policy.catalog import Member
from haltwise.states.policy.sources import FromCalls, within

FlowLocation = tuple[Flow, Location]


def policy_findings(
    index: Index, record: RecordOps, root: Flow, survey: Survey
) -> Iterator[Finding]:
    unmet = _never_met(record, root, survey) if any(record.waits.values()) else {}
    for use in index.uses:
        if use.policy:
            yield from _unmet(index, use, unmet.get(use, []))
            yield from _copies(index, use)


def _unmet(index: Index, use: Member, never_met: list[Prerequisite]) -> Iterator[Finding]:
    for need in use.needs:
        machine, subject = use.agent.name, f"{use.name}.{need.argument}"
        reads = (each for each in within(need.source) if isinstance(each, FromCalls))
        absent = listed(e.tool_name for e in reads if not index.family(e.tool, use.agent))
        why = f"{index.target.name} has no tool made from {absent}"
        unmet = [wait.condition for wait in never_met if wait.need is need]
        if not unmet:
            if absent:
                message = f"A source of {subject} never gives a value: {why}."
                yield Finding("unmet_need", "warning", machine, subject, message)
            continue
        names = listed(sorted(map(name_in_rule, unmet[0])))
        if unmet[0] and all(map(returns_nothing, unmet[0])):
            why = f"{names} returns None, which is no source"
        elif unmet[0]:
            why = f"no run gets a result of {names} before it calls {use.name}"
        message = f"Every call of {use.name} is denied. {subject} needs {need.source!r}, and {why}."
        yield Finding("unmet_need", "error", machine, subject, message)


def _copies(index: Index, use: Member) -> Iterator[Finding]:
    copies = index.uses_of(index.counted_by(use))
    if bare := [str(each) for each in copies if each.tool and not each.policy]:
        message = f"The function of {use.name} also runs as {listed(bare)}, with no policy."
        yield Finding("policy_left_out", "warning", use.agent.name, use.name, message)


def _never_met(record: RecordOps, root: Flow, survey: Survey) -> dict[Member, list[Prerequisite]]:
    """The conditions of each tool that no run meets before it calls that tool.

    It joins all ways to a location, and all callers of a child, so it can only find too few. A tool
    that no run reaches has a finding of its own, and is left out.
    """
    # A set of conditions is an int, with a bit for each, since every location keeps one.
    conditions = {wait.condition for waits in record.waits.values() for wait in waits}
    bits = {condition: 1 << at for at, condition in enumerate(conditions)}
    meets: dict[Seen, int] = defaultdict(int)
    for condition, bit in bits.items():
        for code in filterfalse(returns_nothing, condition):
            meets[Seen("end", code, "ok")] |= bit
    known: dict[FlowLocation, int] = {}
    todo: deque[FlowLocation] = deque()
    waiting: set[FlowLocation] = set()
    callers: dict[Flow, dict[FlowLocation, None]] = {}
    found: dict[Member, list[Prerequisite]] = {}

    def come(place: FlowLocation, met: int) -> None:
        if (joined := met | known.get(place, 0)) != known.get(place):
            known[place] = joined
            if place not in waiting:
                waiting.add(place)
                todo.append(place)

    come((root, root.start), 0)
    while todo:
        flow, at = place = todo.popleft()
        waiting.remove(place)
        met, unmet, reach = known[place], [], survey.reach(flow)
        if at[0] == "tool":
            use = at[1].use(at[-1])
            unmet = [wait for wait in record.waits.get(use, ()) if not met & bits[wait.condition]]
            found[use] = [wait for wait in found.get(use, unmet) if wait in unmet]
        elif at[0] == "exit":
            for caller, to in callers.get(flow, ()):
                come((caller, (*to, at)), met)
        for move in flow.moves(at):
            if move not in reach.moves or (move.seen and unmet):
                continue
            if not move.child:
                after = met
                for seen in move.seen:
                    after |= meets.get(seen, 0)
                come((flow, move.to), after)
                continue
            inner = move.child.flow
            callers.setdefault(inner, {})[flow, move.to] = None
            come((inner, inner.start), met)
            for how in EXITS:
                if (inner, how) in known:
                    come((flow, (*move.to, how)), known[inner, how])
    return found
