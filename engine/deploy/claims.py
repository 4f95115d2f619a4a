"""Finding the claims of `once_per` and `max_total` that a deploy would forget."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from haltwise.engine.deploy.walk import show_call
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.entries import Entry, Stored
from haltwise.engine.journal.records import reading
from haltwise.engine.policy.record import arguments_of, as_renamed
from haltwise.states.definition import Definition
from haltwise.states.outline import outline
from haltwise.states.policy.catalog import Catalog, Family
from haltwise.states.policy.values import values_at
from haltwise.states.tool import Tool, parameters_of

KeyArguments = tuple[str, ...]
"""The arguments of a key, or the one of a total."""


def lost_claims(target: Definition, then: Json, calls: Callable[[], Iterable[Entry]]) -> str | None:
    """The first of the calls that held claims under the outline `then`, and would not any more."""
    catalog, today = Catalog.of(target), _claiming(outline(target))
    known = {name for tool in catalog.tools for name in (tool.name, *tool.former_names)}
    with reading():
        changed = [each for each in _claiming(then) if each not in today]
    for entry in calls() if changed else ():
        if not entry.status or entry.agent is None or type(entry.given) is not Stored:
            continue
        problems = [] if entry.name in known else ["that tool is gone"]
        for was in (each for _, each in changed if entry.name in each["claims_as"]):
            for tool in catalog.claiming:
                if (family := catalog.family(tool)).has(entry.agent, entry.name):
                    problems += _unread(entry, was, tool, family)
            if problems:
                call = show_call(entry.name, entry.given.text or "{}")
                return f"{call} holds claims of once_per or max_total, and {problems[0]}"
    return None


def _claiming(drawn: Json) -> list[tuple[str, Json]]:
    """The outline of each tool that has claims, after the name of its agent."""
    tools = ((m["name"], tool) for m in drawn["machines"] for tool in m.get("tools", {}).values())
    return [(agent, tool) for agent, tool in tools if "claims_as" in tool]


def _unread(entry: Entry, was: Json, tool: Tool, family: Family) -> list[str]:
    """Where the call has lost a key, it must have a value for each of today's. So too for totals.

    `was` is the outline that its tool had.
    """
    assert tool.policy
    written, took = entry.given.written(), was.get("parameters", {})
    takes = parameters_of(tool)
    had = {*as_renamed(written, took)}
    had |= {name for name in took if not took[name]}
    has = {*as_renamed(written, takes)}
    # A new parameter's default says nothing of the call, if its value may be under another name.
    is_whole = written.keys() <= takes.keys()
    has |= {name for name in tool.defaults if is_whole or name in took}

    def fits(claim: KeyArguments, names: set[str]) -> bool:
        return all(each.partition(".")[0] in names for each in claim)

    def has_values(claim: KeyArguments) -> bool:
        arguments = arguments_of(entry, family)
        found = (v for each in claim for v in values_at(arguments, (*each.split("."),)))
        return fits(claim, has) and all(each is not None for each in found)

    keys: set[KeyArguments] = {
        (*each.get("arguments", ()),) for each in was["policy"].get("once_per", ())
    }
    totals: set[KeyArguments] = {(each,) for each in was["policy"].get("max_total", ())}
    unread: list[KeyArguments] = []
    for old, new in (
        (keys, [each.arguments for each in tool.policy.keys]),
        (totals, [(each.argument,) for each in tool.policy.totals]),
    ):
        kept = {each for each in new if each in old and fits(each, has)}
        if any(fits(each, had) for each in old - kept):
            unread += (each for each in new if each not in kept and not has_values(each))
    return [f"it has no value for {', '.join(each)}" for each in unread]
