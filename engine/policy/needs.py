"""Whether a call's arguments are values that their sources give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import Any

from haltwise.engine.copies import copied
from haltwise.engine.policy.given import Found, Given, Results
from haltwise.engine.policy.record import Inboxes
from haltwise.engine.policy.words import Typed
from haltwise.states.policy.catalog import Catalog
from haltwise.states.policy.policy import Need
from haltwise.states.policy.sources import (
    ANYTHING,
    HUMAN,
    NOTHING,
    USER,
    FromCalls,
    FromContext,
    Source,
)
from haltwise.states.policy.values import form, forms, rows_at, values_at


class Sources:
    """What the needs of one definition share: the results of each tool."""

    def __init__(self, inboxes: Inboxes, catalog: Catalog, owner: str) -> None:
        self._inboxes, self.catalog, self._owner = inboxes, catalog, owner
        self._results: dict[object, Results] = {}

    def given(self, source: FromCalls, agent: Any) -> Given:
        family = self.catalog.family(source.tool, agent)
        key = (family.calls, source.last_call)
        if key not in self._results:
            self._results[key] = Results(family, self._inboxes, self._owner, source.last_call)
        return Given(source, self._results[key])

    def follow(self) -> bool:
        """A later run has begun. Gives whether they hold nothing that the journal lacks."""
        return all(each.follow() for each in self._results.values())


class _NeedsDecision:
    """One decision. It asks each function of the context once."""

    __slots__ = ("known", "site", "typed")

    def __init__(self, site: Any, typed: Typed | None) -> None:
        self.site, self.typed = site, typed
        self.known: dict[FromContext, set[Any]] = {}


class _CallSource:
    """A source that is made of earlier calls, as one agent's tool reads it.

    Attributes:
        tool: The same for those that read the same calls.
    """

    def __init__(self, source: FromCalls, sources: Sources, agent: Any) -> None:
        self.source, self.index = source, sources.given(source, agent)
        self.tool = sources.catalog.family(source.tool, agent).calls
        self._filters = [_Alternatives(inner, sources, agent) for _, inner in source.filters]

    def gives(self, value: Any, case: _NeedsDecision) -> bool:
        for found in reversed(self.index.records(form(value), case.site)):
            if self.counts(found, case):
                return True
        return False

    def counts(self, found: Found, case: _NeedsDecision) -> bool:
        if found.call.replaced or found.call.entry.status != "ok":
            return False
        for at, options in enumerate(self._filters):
            for value in found.fields[at]:
                if not options.give(value, case):
                    return False
        return True


class _Alternatives:
    """The alternatives of one source."""

    def __init__(self, source: Source, sources: Sources, agent: Any) -> None:
        every = source.alternatives
        self.calls = [
            _CallSource(each, sources, agent) for each in every if isinstance(each, FromCalls)
        ]
        self._contexts = [each for each in every if isinstance(each, FromContext)]
        self._anything, self._none, self._user = ANYTHING in every, NOTHING in every, USER in every
        self.has_free = any(each is not HUMAN and not isinstance(each, FromCalls) for each in every)

    def give(self, value: Any, case: _NeedsDecision) -> bool:
        for each in self.calls:
            if each.gives(value, case):
                return True
        return self.has_free and self.give_freely(value, case)

    def give_freely(self, value: Any, case: _NeedsDecision) -> bool:
        """With no earlier call."""
        if self._anything or value is None:
            return self._anything or self._none
        if self._user and case.typed and case.typed.holds(value):
            return True
        for source in self._contexts:
            if source not in case.known:
                case.known[source] = case.site.consult(source, source.callback, None, _forms_in)
            if form(value) in case.known[source]:
                return True
        return False


class Needs:
    """The needs of one agent's tool."""

    def __init__(self, needs: Sequence[Need], sources: Sources, agent: Any) -> None:
        self._options = [(need, _Alternatives(need.source, sources, agent)) for need in needs]
        tied = {
            at
            for (a, (_, one)), (b, (_, other)) in combinations(enumerate(self._options), 2)
            if _read_one_record(one, other)
            for at in (a, b)
        }
        self._tied = [self._options[at] for at in sorted(tied)]
        self._untied = [each for at, each in enumerate(self._options) if at not in tied]
        self._tied_paths = [need.path for need, _ in self._tied]
        firsts = [options.calls[0] for _, options in self._tied]
        self._of_one_tool = firsts if len({each.tool for each in firsts}) == 1 else []

    def unmet(self, arguments: Mapping[str, Any], site: Any, typed: Typed | None) -> Need | None:
        """The first that denies the call, or else the first that a human must waive."""
        case, for_human = _NeedsDecision(site, typed), []
        is_settled = not self._tied or self._one_record_has_all(arguments, case)
        for need, options in self._untied if is_settled else self._options:
            for value in values_at(arguments, need.path):
                if not options.give(value, case):
                    if not need.human_may_waive:
                        return need
                    for_human.append(need)
                    break
        tied = [each for each in self._tied if each[0] not in for_human] if not is_settled else ()
        if len(tied) > 1 and (odd := _from_other_record(tied, arguments, case)):
            strict = [each for each in tied if not each[0].human_may_waive]
            if denied := _from_other_record(strict, arguments, case):
                return denied
            for_human.append(odd if odd.human_may_waive else _first_waivable(tied))
        return for_human[0] if for_human else None

    def _one_record_has_all(self, arguments: Mapping[str, Any], case: _NeedsDecision) -> bool:
        """The usual way in which tied needs are met, and a quick one to find."""
        if not self._of_one_tool:
            return False
        for row in rows_at(arguments, self._tied_paths):
            if not _in_one_record([*zip(self._of_one_tool, map(form, row), strict=True)], case):
                return False
        return True


# Different fields of one tool's calls must come from one record.

_Tied = Sequence[tuple[Need, _Alternatives]]


def _read_one_record(one: _Alternatives, other: _Alternatives) -> bool:
    pairs = product(one.calls, other.calls)
    return any(a.tool == b.tool and a.source.part != b.source.part for a, b in pairs)


def _first_waivable(tied: _Tied) -> Need:
    return next(need for need, _ in tied if need.human_may_waive)


def _from_other_record(
    tied: _Tied, arguments: Mapping[str, Any], case: _NeedsDecision
) -> Need | None:
    """The first need that cannot be met together with those before it. Each is met by itself."""
    odd = None
    while len(tied) > 1 and not _met_together(tied, arguments, case):
        odd, tied = tied[-1][0], tied[:-1]
    return odd


def _met_together(tied: _Tied, arguments: Mapping[str, Any], case: _NeedsDecision) -> bool:
    for row in rows_at(arguments, [need.path for need, _ in tied]):
        choices = []
        for (_, options), value in zip(tied, row, strict=True):
            if options.has_free and options.give_freely(value, case):
                continue
            sole = len(options.calls) == 1
            choices.append(
                [(c, form(value)) for c in options.calls if sole or c.gives(value, case)]
            )
        if not any(_agree(chosen, case) for chosen in product(*choices)):
            return False
    return True


def _agree(chosen: Sequence[tuple[_CallSource, Any]], case: _NeedsDecision) -> bool:
    tools: dict[object, dict[object, list[tuple[_CallSource, Any]]]] = {}
    for each in chosen:
        tools.setdefault(each[0].tool, {}).setdefault(each[0].source.part, []).append(each)
    # Of two arguments that are the same field, as two accounts are, either will do.
    return all(
        len(fields) == 1 or any(_in_one_record(each, case) for each in product(*fields.values()))
        for fields in tools.values()
    )


def _in_one_record(wanted: Sequence[tuple[_CallSource, Any]], case: _NeedsDecision) -> bool:
    rarest, fewest = wanted[0][0], None
    for calls, value in wanted:
        records = calls.index.records(value, case.site)
        if fewest is None or len(records) < len(fewest):
            rarest, fewest = calls, records
    for first in reversed(fewest or ()):
        places = {first.at} if rarest.counts(first, case) else set()
        for calls, value in wanted:
            if calls is not rarest:
                places = {
                    at if found.at is None else found.at  # A whole call goes with any record.
                    for at in places
                    for found in calls.index.beside(first.call.entry, at)
                    if value in found.forms and calls.counts(found, case)
                }
        if places:
            return True
    return False


def _forms_in(value: Any) -> set[Any]:
    return forms(values_at(copied(value, "read")))
