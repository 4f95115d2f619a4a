"""Which call each `begin` record of version 0.1 is of. Those name only the tool.

The calls of a reply began in order, except those that never did and those that waited for a human.
"""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

from haltwise.engine.content import digest
from haltwise.engine.effects import Cut
from haltwise.engine.interrupts import Approve, Interrupt
from haltwise.engine.items import ToolResultItem
from haltwise.engine.journal.carry import Path
from haltwise.engine.journal.records import Begin, Record, StoredStep, Summary
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMResponse

_NEVER_BEGAN = ("invalid", "unavailable", "not_run", "denied")


class _FollowedReply:
    """One reply, and what the records after it say.

    Attributes:
        calls: Each that may have begun, with its status if the prompt's items have one.
        news: The `begin` records at its path, and the steps that approve a call or cut one off.
        asked: The approvals that it waited for.
    """

    def __init__(self, path: Path, calls: list[tuple[ToolCall, str | None]]) -> None:
        self.path, self.calls = path, calls
        self.news: list[Begin | StoredStep] = []
        self.asked: dict[str, Interrupt] = {}


class Unmarked:
    """The calls of a prompt that version 0.1 began.

    Args:
        results: Those among its items, in order.

    Attributes:
        arguments: Those of each `begin` record, by its id.
        repeats: The id of the one that a `begin` record starts again.
        unsure: The ids for which `arguments` may be those of another call in the same reply.
        others: Those other calls, which may have begun instead.
    """

    def __init__(self, records: Sequence[Record], results: Sequence[ToolResultItem]) -> None:
        self.arguments: dict[str, str] = {}
        self.repeats: dict[str, str] = {}
        self.unsure: set[str] = set()
        self.others: list[tuple[Path, ToolCall]] = []
        for reply in _replies(records, results):
            for name in dict.fromkeys(call.name for call, _ in reply.calls):
                self._match(reply, name)

    def _match(self, reply: _FollowedReply, name: str) -> None:
        calls = [each for each in reply.calls if each[0].name == name]
        waiting: dict[str | None, tuple[ToolCall, str | None]] = {}
        for asked in reply.asked.values():
            if own := next((each for each in calls if _is_about(asked, each[0])), None):
                calls.remove(own)
                waiting[asked.id] = own
        calls = [each for each in calls if each[1] != "rejected"]
        begun, cut_off = list[str](), list[str]()
        for record in reply.news:
            if isinstance(record, StoredStep) and record.asked in waiting:
                calls.insert(0, waiting.pop(record.asked))
            elif isinstance(record, StoredStep):
                cut_off += [record.id] if record.id in begun else []
            elif record.name == name and record.input is not None:  # A later version resumed it.
                calls = [each for each in calls if digest(each[0].arguments) != record.input]
            elif record.name == name and (calls or cut_off):
                begun.append(record.id)
                if calls:
                    self.arguments[record.id] = calls.pop(0)[0].arguments
                else:
                    self.repeats[record.id] = earlier = cut_off.pop(0)
                    self.arguments[record.id] = self.arguments[earlier]
        # Only a definition could tell which of them had invalid arguments, and so never began.
        if begun and any(status is None for _, status in calls):
            self.unsure.update(begun)
            self.others += ((reply.path, call) for call, _ in calls)


def _replies(records: Sequence[Record], results: Sequence[ToolResultItem]) -> list[_FollowedReply]:
    statuses = defaultdict[tuple[str, str], deque[str]](deque)
    for item in results:
        statuses[item.name, item.call.arguments].append(item.status)

    def may_have_begun(calls: Sequence[ToolCall]) -> Iterator[tuple[ToolCall, str | None]]:
        for call in calls:
            known = statuses[call.name, call.arguments]
            if (status := known.popleft() if known else None) not in _NEVER_BEGAN:
                yield call, status

    found: list[_FollowedReply] = []
    latest: dict[Path, _FollowedReply] = {}
    paths: dict[str, Path] = {}
    for record in records:
        if isinstance(record, Summary):
            for asked in record.interrupts:
                if asked.kind == "approval" and asked.path in latest:
                    latest[asked.path].asked[asked.id] = asked
                    paths[asked.id] = asked.path
        elif isinstance(record, Begin):
            paths[record.id] = record.path
            if record.path in latest:
                latest[record.path].news.append(record)
        elif isinstance(record, StoredStep):
            path, outcome = paths.get(record.asked or record.id, ()), record.outcome
            if isinstance(outcome, LLMResponse):
                latest[path] = _FollowedReply(path, list(may_have_begun(outcome.calls)))
                found.append(latest[path])
            elif isinstance(outcome, Approve | Cut) and path in latest:
                latest[path].news.append(record)
    return found


def _is_about(asked: Interrupt, call: ToolCall) -> bool:
    """An interrupt shows arguments as validated, so 2 may have become "2"."""
    shown = asked.arguments or {}
    with suppress(ValueError, TypeError):
        written = dict(json.loads(call.arguments.strip() or "{}"))
        same = (v == shown.get(k) or str(v) == str(shown.get(k)) for k, v in written.items())
        return asked.tool == call.name and all(same)
    return False
