"""Listing threads: what is known of each, the filters, and the keys by which a store indexes them.

A thread has one key for each combination of filters that it matches. So any page is a few ranges
of an index, however many threads there are, and however rarely the combination occurs.
"""

from __future__ import annotations

import hashlib
import json
import math
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from itertools import product
from typing import Any, Literal, TypedDict

from haltwise.budgets.errors import UsageError
from haltwise.engine.interrupts import ACCEPTS
from haltwise.engine.journal.skimming import skim
from haltwise.engine.journal.thread import ENDED, FORK_LOG, ThreadStatus
from haltwise.states.names import suggest

STATUSES = ("running", "interrupted", "paused", *ENDED)

SortKey = tuple[float, int]
"""Where a thread stands in a listing, which goes from high to low: `updated`, then its number."""


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """A thread in a listing.

    Attributes:
        status: That of its last prompt. It is "interrupted" if its process died as it ran.
        updated: Seconds since the epoch.
        target: The name of its agent, graph or swarm.
        errors: The type of each error that any of its prompts failed with.
        interrupts: The kinds of those that it is paused on.
        denied: Each tool that has had a call denied, in any prompt.
    """

    thread_id: str
    status: ThreadStatus
    records: int
    updated: float
    target: str | None = None
    errors: tuple[str, ...] = ()
    interrupts: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()

    @property
    def cursor(self) -> str:
        """What `after` takes, for the threads that follow this one."""
        return "{!r}_{:x}".format(*sort_key(self))


class Filters(TypedDict, total=False):
    """The keywords of `Checkpointer.threads`. A thread must match all that are not None.

    Attributes:
        since: It was last written at or after this time.
        before: It was last written before this time.
        error: True for any, or the name of a type in `ThreadInfo.errors`.
        interrupt: True for any, or a kind.
        denied: True for any, or a tool's name.
        limit: The most threads to give.
        after: The `cursor` of the last thread of the page before.
    """

    status: ThreadStatus | Collection[ThreadStatus] | None
    target: str | None
    since: datetime | float | None
    before: datetime | float | None
    error: str | Literal[True] | None
    interrupt: str | Literal[True] | None
    denied: str | Literal[True] | None
    limit: int | None
    after: str | None


def number_of(name: str) -> int:
    """A name's number in the tables and among the locks. 62 bits also fit a file offset."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 2


def sort_key(info: ThreadInfo) -> SortKey:
    return info.updated, number_of(info.thread_id)


def described(
    info: ThreadInfo, lines: Iterable[str], known: ThreadInfo | None = None
) -> ThreadInfo:
    """`info` with what its records say. `known` is its listing as of the records before `lines`."""
    known, news = known or info, skim(lines)
    interrupts = known.interrupts if news.interrupts is None else news.interrupts
    return replace(
        info,
        target=known.target if news.target is None else news.target,
        errors=tuple(sorted({*known.errors, *news.errors})),
        interrupts=tuple(sorted(interrupts)) if info.status == "paused" else (),
        denied=tuple(sorted({*known.denied, *news.denied})),
    )


def keys_of(info: ThreadInfo) -> list[int]:
    """One for each status, target, error, interrupt and denial that a query could ask for."""
    if info.thread_id.startswith(FORK_LOG):
        return []
    targets = {None, info.target}
    named = (info.errors, info.interrupts, info.denied)
    others = ((None, True, *each) if each else (None,) for each in named)
    return [*map(_key, product([info.status], targets, *others))]


@lru_cache(maxsize=1024)
def _key(combination: tuple[object, ...]) -> int:
    return number_of(json.dumps(combination))


@dataclass(frozen=True, slots=True)
class Query:
    """The filters, checked. A thread matches if it has one of `keys`, from `since` to `end`."""

    keys: frozenset[int]
    since: float
    end: SortKey
    limit: int | None

    @classmethod
    def of(cls, filters: Filters) -> Query:
        for name in filters.keys() - Filters.__annotations__.keys():
            hint = suggest(name, Filters.__annotations__)
            raise UsageError(f"threads() has no filter {name!r}. {hint}")
        given: Mapping[str, Any] = filters
        get = given.get
        target, interrupt, limit = get("target"), get("interrupt"), get("limit")
        _require("target", target, isinstance(target, str), "a definition's name")
        kinds = f"one of {', '.join(ACCEPTS)}"
        _require("interrupt", interrupt, interrupt is True or str(interrupt) in ACCEPTS, kinds)
        for name, value in (("error", get("error")), ("denied", get("denied"))):
            _require(name, value, value is True or isinstance(value, str), "True or a name")
        _require("limit", limit, type(limit) is int and limit > 0, "a whole number above 0")
        rest = (target, get("error"), interrupt, get("denied"))
        keys = frozenset(_key((status, *rest)) for status in _statuses(get("status")))
        end = min((_seconds("before", get("before"), math.inf), 0), _sort_key_in(get("after")))
        return cls(keys, _seconds("since", get("since"), -math.inf), end, limit)

    def page(self, infos: Iterable[ThreadInfo]) -> list[ThreadInfo]:
        """Those of `infos` that it asks for, the latest first."""
        return sorted(filter(self.matches, infos), key=sort_key, reverse=True)[: self.limit]

    def matches(self, info: ThreadInfo) -> bool:
        in_time = self.since <= info.updated and sort_key(info) < self.end
        return in_time and not self.keys.isdisjoint(keys_of(info))


def _require(name: str, value: object, ok: bool, wanted: str) -> None:
    if value is not None and not ok:
        raise UsageError(f"{name} must be {wanted}, not {value!r}.")


def _statuses(given: Any) -> Collection[str]:
    if given is None:
        return STATUSES
    many = given if isinstance(given, Collection) and not isinstance(given, str) else [given]
    wanted = f"one or more of {', '.join(STATUSES)}"
    _require("status", given, all(each in STATUSES for each in many), wanted)
    return many


def _seconds(name: str, given: Any, default: float) -> float:
    seconds = given.timestamp() if isinstance(given, datetime) else given
    is_time = type(seconds) in (int, float) and abs(seconds) < 1e18
    _require(name, given, is_time, "a datetime, or seconds since the epoch")
    return default if given is None else float(seconds)


def _sort_key_in(cursor: Any) -> SortKey:
    at: SortKey = (math.inf, 0)
    with suppress(ValueError):
        updated, number = str(cursor).split("_")
        at = float(updated), int(number, 16)
    is_valid = math.isfinite(at[0]) and 0 <= at[1] < 2**62
    _require("after", cursor, is_valid, "the cursor of a thread in a listing")
    return at


class MemoryIndex:
    """The listings of threads, in order under each of their keys.

    Attributes:
        infos: By thread id.
    """

    def __init__(self) -> None:
        self.infos: dict[str, ThreadInfo] = {}
        self._ranges: dict[int, list[tuple[SortKey, str]]] = {}

    def add(self, info: ThreadInfo) -> None:
        self.remove(info.thread_id)
        self.infos[info.thread_id], entry = info, (sort_key(info), info.thread_id)
        for key in keys_of(info):
            insort(self._ranges.setdefault(key, []), entry)

    def remove(self, thread_id: str) -> None:
        if info := self.infos.pop(thread_id, None):
            for key in keys_of(info):
                del self._ranges[key][bisect_left(self._ranges[key], (sort_key(info),))]

    def page(self, query: Query) -> list[ThreadInfo]:
        found = []
        for entries in (self._ranges.get(key, []) for key in query.keys):
            start, end = (bisect_left(entries, (at,)) for at in ((query.since, 0), query.end))
            found += entries[max(start, end - query.limit if query.limit else 0) : end]
        return [self.infos[name] for _, name in sorted(found, reverse=True)[: query.limit]]
