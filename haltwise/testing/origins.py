"""`comes_from` on a run: whether a value leads back to the rule's origins."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from haltwise.states.policy.catalog import Member
from haltwise.states.policy.sources import ANYTHING, HUMAN, FromCalls, Source
from haltwise.states.policy.values import Path, values_at
from haltwise.testing.call_log import UNSEEN, CallLog, LoggedCall
from haltwise.testing.permits import NeedsCheck, comparable, is_source, records, same, stands_in


class Origins:
    """The values that lead back to some origins, as one call starts.

    They are those in an origin's calls, those in a call whose own arguments lead back, and those
    in a record that a `where` keeps for a field that leads back.

    Attributes:
        _is_open: Some result was out of sight, so any value may lead back.
    """

    def __init__(self, log: CallLog, call: LoggedCall, origins: Sequence[Source | Member]) -> None:
        self._log, self._call, self._human = log, call, HUMAN in origins and not log.is_twin
        self._sources = [each for each in origins if isinstance(each, Source)]
        self._tools = [each for each in origins if isinstance(each, Member)]
        self._values: dict[str, Any] = {}
        self._is_open = log.has_hidden_calls
        policies = (tool.policy for tool in log.catalog.tools)
        self._reads = [source for policy in policies if policy for source in policy.reads]

    def stray(self, path: Path) -> list[Any]:
        """The call's values at `path` that do not lead back."""
        # A twin's calls have no data to give.
        left = [] if self._log.is_twin else [each for each in self._log.calls if is_source(each)]
        known = -1
        while known < len(self._values):  # Until a round adds nothing.
            known = len(self._values)
            for call in list(left):
                is_origin = call.is_of(self._tools) or (self._human and call.approved)
                if is_origin or self._arguments_lead_back(call):
                    left.remove(call)
                    self._take(call, [call.output, call.arguments if is_origin else None])
                else:
                    self._take_kept_records(call)
        values = values_at(self._call.arguments, path)
        return [each for each in values if not self._leads_back(each, self._call)]

    def _leads_back(self, value: Any, call: LoggedCall) -> bool:
        if value is None or self._is_open or (self._human and call.approved):
            return True
        if any(NeedsCheck(self._log, call).gives(each, value) for each in self._sources):
            return True
        return all(map(self._is_known, _scalars(value)))

    def _is_known(self, value: Any) -> bool:
        """A result may be a sentence, with the value in it."""
        return any(
            same(each, value) or (isinstance(each, str) and " " in each and stands_in(each, value))
            for each in self._values.values()
        )

    def _arguments_lead_back(self, call: LoggedCall) -> bool:
        policy = getattr(call.code, "policy", None)
        needs = policy.needs if policy else ()
        paths = [each.path for each in needs if ANYTHING not in each.source.alternatives]
        paths += [(name,) for name in call.arguments if all(name != e.path[0] for e in needs)]
        values = [value for path in paths for value in values_at(call.arguments, path)]
        is_tied = any(each is not None for each in values)
        return is_tied and all(self._leads_back(each, call) for each in values)

    def _take_kept_records(self, call: LoggedCall) -> None:
        for source in self._reads_of(call):
            if source.filters and call.output is UNSEEN:
                self._is_open = True
            for record in records(source, call):
                for values in record.fields:
                    if all(e is not None and self._leads_back(e, self._call) for e in values):
                        self._add(record.values)

    def _take(self, call: LoggedCall, found: list[Any]) -> None:
        self._is_open |= call.output is UNSEEN
        for source in self._reads_of(call):  # A path may be a function, or name a property.
            found += [record.values for record in records(source, call)]
        self._add(found)

    def _reads_of(self, call: LoggedCall) -> list[FromCalls]:
        family = self._log.catalog.family
        of_results = (each for each in self._reads if each.side == "result")
        return [each for each in of_results if call.is_of(family(each.tool).members)]

    def _add(self, found: Any) -> None:
        self._values |= {repr(value): value for value in _scalars(found, keys=True)}


def _scalars(value: Any, *, keys: bool = False) -> Iterator[Any]:
    todo = [comparable(value)]
    for each in todo:
        if isinstance(each, Mapping):
            todo += [*each.values(), *(each if keys else ())]
        elif isinstance(each, list):
            todo += each
        elif each is not None:
            yield each
