"""The mistakes in policies that show with no rule given."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from haltwise.states.check.findings import listed
from haltwise.states.check.flow import EXITS, Flow, Location, Move
from haltwise.states.check.index import Code, Index, name_in_rule, returns_nothing
from haltwise.states.check.record import RecordOps
from haltwise.states.check.report import Finding
from haltwise.states.check.survey import Survey
from haltwise.states.policy.catalog import Member
from haltwise.states.policy.sources import FromCalls, within

Place = tuple[Flow, Location]


def policy_findings(
    index: Index, record: RecordOps, root: Flow, survey: Survey
) -> Iterator[Finding]:
    returned = _returned_before(record, root, survey) if any(record.waits.values()) else {}
    for use in index.uses:
        if use.policy:
            yield from _unmet(index, record, use, returned.get(use))
            yield from _copies(index, use)


def _unmet(
    index: Index, record: RecordOps, use: Member, earlier: frozenset[Code] | None
) -> Iterator[Finding]:
    """`earlier` is None for a tool that no run reaches, which has a finding of its own."""
    for need in use.needs:
        machine, subject = use.agent.name, f"{use.name}.{need.argument}"
        reads = (each for each in within(need.source) if isinstance(each, FromCalls))
        absent = listed(e.tool_name for e in reads if not index.family(e.tool, use.agent))
        why = f"{index.target.name} has no tool made from {absent}"
        waits = (wait for wait in record.waits[use] if wait.need is need)
        unmet = [w.condition for w in waits if earlier is not None and not w.condition & earlier]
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


def _returned_before(
    record: RecordOps, root: Flow, survey: Survey
) -> dict[Member, frozenset[Code]]:
    """For each tool, the sources that may have returned when it is called.

    It joins all ways to a location, and all callers of a child, so it can only find too many.
    """
    sources = frozenset[Code]().union(*(w.condition for e in record.waits.values() for w in e))
    known: dict[Place, frozenset[Code]] = {}
    todo: deque[Place] = deque()
    waiting: set[Place] = set()
    callers: dict[Flow, dict[Place, None]] = {}
    found: dict[Member, frozenset[Code]] = {}

    def come(place: Place, returned: frozenset[Code]) -> None:
        if place not in known or not returned <= known[place]:
            known[place] = returned | known.get(place, returned)
            if place not in waiting:
                waiting.add(place)
                todo.append(place)

    def gives(move: Move) -> Iterator[Code]:
        ended = (seen.subject for seen in move.seen if (seen.kind, seen.detail) == ("end", "ok"))
        return (code for code in ended if code in sources and not returns_nothing(code))

    come((root, root.start), frozenset())
    while todo:
        flow, at = place = todo.popleft()
        waiting.remove(place)
        returned, can_start, reach = known[place], True, survey.reach(flow)
        if at[0] == "tool":
            use = at[1].use(at[-1])
            found[use] = returned | found.get(use, returned)
            can_start = all(wait.condition & returned for wait in record.waits.get(use, ()))
        elif at[0] == "exit":
            for caller, to in callers.get(flow, ()):
                come((caller, (*to, at)), returned)
        for move in flow.moves(at):
            if move not in reach.moves or (move.seen and not can_start):
                continue
            if not move.child:
                come((flow, move.to), returned.union(gives(move)) if move.seen else returned)
                continue
            inner = move.child.flow
            callers.setdefault(inner, {})[flow, move.to] = None
            come((inner, inner.start), returned)
            for how in EXITS:
                if (inner, how) in known:
                    come((flow, (*move.to, how)), known[inner, how])
    return found
