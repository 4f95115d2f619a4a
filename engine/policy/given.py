"""What earlier calls give to `needs`, indexed so that a long record costs a decision nothing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from haltwise.engine.copies import copied
from haltwise.engine.journal.entries import Entry, Stored
from haltwise.engine.policy.record import Inboxes, arguments_of, output_of
from haltwise.states.fingerprint import fingerprint
from haltwise.states.policy.catalog import Family
from haltwise.states.policy.sources import FromCalls
from haltwise.states.policy.values import Path, form, forms, is_list, values_at
from haltwise.states.run_table import tool_event
from haltwise.states.tool import No


@dataclass(slots=True, eq=False)
class Ended:
    """A call that has ended.

    Attributes:
        order: Its place among the calls of its tool.
        is_faithful: Its result is as the tool gave it, and not what JSON has left of that.
        replaced: A newer call counts instead.
    """

    entry: Entry
    order: int
    arguments: Mapping[str, Any]
    result: Any
    is_faithful: bool
    replaced: bool = False

    def note_replaced(self) -> None:
        self.replaced = True


@dataclass(slots=True, eq=False)
class Found:
    """One record of one call, as a source sees it.

    Attributes:
        at: Its place in a result that is a list. None stands for the whole call.
        forms: Those of the values that the source gives of it.
        fields: The values of each field that the source's `where` names.
    """

    call: Ended
    at: int | None
    forms: set[Hashable]
    fields: Sequence[list[Any]]


class Results:
    """The calls of one tool whose results count.

    Args:
        owner: Only the calls of this owner do.
        last_call: A call replaces every earlier one, and not only those with equal arguments.

    Attributes:
        counted: In the order in which they were first seen to have ended. It only grows.
        inbox: The calls that it has not seen end.
    """

    def __init__(self, family: Family, inboxes: Inboxes, owner: str, last_call: bool) -> None:
        self._family, self._owner, self._last_call = family, owner, last_call
        self.inbox = inboxes.open(family.names)
        self._running: dict[Entry, int] = {}
        self._unstored: list[Ended] = []
        self._seen = 0
        self._newest: dict[Hashable, Ended] = {}
        self.counted: list[Ended] = []
        self._guards = {
            member: member.agent.plan.guards_of(tool_event("returned", member.name))
            for member in family.members
            if member.agent
        }
        self._is_guarded = any(self._guards.values())
        self._fingerprints: dict[int, str] = {}

    def catch_up(self) -> None:
        running, orders = {}, self._running
        for entry in self.inbox:
            if entry.owner == self._owner and self._family.has(entry.agent, entry.name):
                self._seen += 1
                if entry.status == "running":
                    running[entry] = orders.get(entry, self._seen)
                elif entry.status:
                    self._take(orders.get(entry, self._seen), entry)
        self.inbox[:] = self._running = running

    def follow(self) -> bool:
        """Whether the journal's entries have replaced all those that the last run gave it."""
        unstored, self._unstored = self._unstored, []
        self.catch_up()
        return all(each.replaced for each in unstored)

    def _take(self, order: int, entry: Entry) -> None:
        arguments = arguments_of(entry, self._family)
        result, is_faithful = output_of(entry, self._family)
        rivals = None if self._last_call else form(arguments)
        if before := self._newest.get(rivals):
            if before.order > order:
                return
            before.note_replaced()
        self._newest[rivals] = call = Ended(entry, order, arguments, result, is_faithful)
        if not entry.kept_in:
            self._unstored.append(call)
        if result is None or result is False or isinstance(result, No):
            return
        if not self._is_guarded or self._rows_accept(call):
            self.counted.append(call)

    def _rows_accept(self, call: Ended) -> bool:
        """Today's guards judge it, in whichever state it came.

        One that needs the `RunContext` of that moment, or raises, stands by what it said then.
        An unfaithful result may mislead a guard, since `{"ok": false}` is true. So it must have
        been accepted then, and only a guard that has changed is asked again.
        """
        entry, result = call.entry, call.result

        def accepts(guard: Any) -> bool:
            if guard.takes_ctx:
                return entry.accepted
            try:
                return bool(guard.fn(copied(result)) if guard.arity else guard.fn())
            except Exception:
                return entry.accepted

        member = self._family.member_for(entry.agent, entry.name)
        guards = self._guards.get(member) if member else None
        if not guards:
            return True
        if call.is_faithful:
            return any(map(accepts, guards))
        return entry.accepted and any(
            self._fingerprint(each.fn) == entry.accepted_by or accepts(each) for each in guards
        )

    def _fingerprint(self, guard: Any) -> str:
        if id(guard) not in self._fingerprints:
            self._fingerprints[id(guard)] = fingerprint(guard)
        return self._fingerprints[id(guard)]


class Given:
    """The values that one source gives, each with the records that it comes from."""

    def __init__(self, source: FromCalls, results: Results) -> None:
        self._source, self._results, self._read = source, results, 0
        self._by_entry: dict[Entry, dict[int | None, list[Found]]] = {}
        self._by_form: dict[Hashable, list[Found]] = {}
        # With "orders.id" where "orders.owner", each order is kept or left by itself.
        paths = [source.steps, *(path for path, _ in source.filters)]
        self._stem = stem = _stem(paths) if source.filters and source.side == "result" else ()
        self._steps, *self._fields = (path[len(stem) :] for path in paths)

    def records(self, value: Hashable, site: Any) -> Sequence[Found]:
        """The newest last. Some may have been replaced. `site` is to blame if a function raises."""
        if self._results.inbox:
            self._results.catch_up()
        calls = self._results.counted
        while self._read < len(calls):  # A call of this run on which one raises stays unread.
            if not calls[self._read].replaced:
                site.attempt(self._source, self._take, calls[self._read])
            self._read += 1
        found = self._by_form.get(value)
        while found and found[-1].call.replaced:
            found.pop()
        return found or ()

    def beside(self, entry: Entry, at: int | None) -> Sequence[Found]:
        """What it has of one record of a call, or with None of all of them."""
        places = self._by_entry.get(entry, {})
        if None in places:
            return places[None]
        if at is None:
            return [found for each in places.values() for found in each]
        return places.get(at, ())

    def _take(self, call: Ended) -> None:
        try:
            places = self._read_records(call)
        except Exception:
            if type(call.entry.output) is not Stored:
                raise
            return  # It may have a shape that today's code does not know, and will keep it.
        self._by_entry[call.entry] = places
        for beside in places.values():
            for found in beside:
                for value in found.forms:
                    self._by_form.setdefault(value, []).append(found)

    def _read_records(self, call: Ended) -> dict[int | None, list[Found]]:
        source, pick, result = self._source, self._source.pick, call.result
        if not call.is_faithful and (source.when or pick):
            return {}
        if source.when and not source.when(copied(result)):
            return {}
        records: Iterable[tuple[int | None, Any]] = ((None, result),)
        if source.side == "argument":
            records = ((None, call.arguments),)
        elif not pick and is_list(result):
            records = enumerate(result)
        places: dict[int | None, list[Found]] = {}
        for at, record in records:
            places[at] = beside = []
            for part in values_at(record, self._stem) if self._stem else (record,):
                whole = copied(pick(copied(part)), "read") if pick else part
                fields = [values_at(part, path) for path in self._fields] if self._fields else ()
                beside.append(Found(call, at, forms(values_at(whole, self._steps)), fields))
        return places


def _stem(paths: Sequence[Path]) -> Path:
    """The steps that all of them begin with, short of the last of any."""
    stem = min(paths, key=len)[:-1]
    while any(path[: len(stem)] != stem for path in paths):
        stem = stem[:-1]
    return stem
