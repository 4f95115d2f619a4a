"""The store that keeps threads in memory."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Unpack

from haltwise.budgets.accounts import AccountInfo, Caps, Draw, Grant
from haltwise.engine.balances.changes import Changes, Reserve, Settle
from haltwise.engine.balances.tables import MemoryBalances
from haltwise.engine.checkpointer import Checkpointer, Claim, in_use, moved_on, require_thread_id
from haltwise.engine.journal.thread import ThreadStatus
from haltwise.engine.listing import Filters, MemoryIndex, Query, ThreadInfo, described
from haltwise.providers.history import Prefix


@dataclass(slots=True)
class _Kept:
    """A thread in memory."""

    records: list[str] = field(default_factory=list)
    status: ThreadStatus = "running"
    updated: float = 0

    def add(self, records: Sequence[str], status: ThreadStatus) -> None:
        self.records += records
        self.status, self.updated = status, time.time()


class MemoryCheckpointer(Checkpointer):
    """A store that keeps threads for as long as it lives, in the same format as any other."""

    def __init__(self) -> None:
        self._threads: dict[str, _Kept] = {}
        self._claimed: set[str] = set()
        self._index = MemoryIndex()
        self._changed: dict[str, None] = {}
        """The threads that the index has yet to take in. That waits for a listing."""
        self._lock = threading.Lock()

    async def claim(self, thread_id: str) -> Claim:
        require_thread_id(thread_id)
        with self._lock:
            if thread_id in self._claimed:
                raise in_use(thread_id)
            self._claimed.add(thread_id)
        return _MemoryClaim(self, thread_id, Prefix(self._threads.get(thread_id, _Kept()).records))

    def _append(
        self, name: str, position: int, records: Sequence[str], status: ThreadStatus
    ) -> None:
        with self._lock:
            kept = self._threads.get(name) or _Kept()
            if len(kept.records) != position:
                raise moved_on(name)
            kept.add(records, status)
            self._threads[name], self._changed[name] = kept, None

    def _release(self, name: str) -> None:
        with self._lock:
            self._claimed.discard(name)

    async def records(self, thread_id: str) -> Sequence[str]:
        require_thread_id(thread_id)
        return list(self._threads.get(thread_id, _Kept()).records)

    async def threads(self, **filters: Unpack[Filters]) -> list[ThreadInfo]:
        query = Query.of(filters)
        with self._lock:
            for name in self._changed:
                kept, known = self._threads[name], self._index.infos.get(name)
                died = kept.status == "running" and name not in self._claimed
                status = "interrupted" if died else kept.status
                info = ThreadInfo(name, status, len(kept.records), kept.updated)
                news = kept.records[known.records if known else 0 :]
                self._index.add(described(info, news, known))
            self._changed = dict.fromkeys(self._changed.keys() & self._claimed)
            return self._index.page(query)

    async def delete(self, thread_id: str) -> bool:
        require_thread_id(thread_id)
        with self._lock:
            if thread_id in self._claimed:
                raise in_use(thread_id)
            self._changed.pop(thread_id, None)
            self._index.remove(thread_id)
            return self._threads.pop(thread_id, None) is not None

    async def reserve(
        self, holder: str, draws: Sequence[Draw], caps: Caps, seconds: float | None
    ) -> Grant:
        with self._lock:
            changes = Changes(self._balances, [Reserve(holder, draws, caps, seconds)])
            granted = changes.reserve(holder, draws, caps, seconds)
            changes.store()
        return granted

    async def settle(self, holder: str, amounts: Sequence[int]) -> None:
        with self._lock:
            changes = Changes(self._balances, [Settle(holder, amounts)])
            changes.settle(holder, amounts)
            changes.store()

    async def accounts(self) -> list[AccountInfo]:
        with self._lock:
            return self._balances.accounts()

    @cached_property
    def _balances(self) -> MemoryBalances:
        """It opens a database, which most stores never need."""
        return MemoryBalances()


class _MemoryClaim(Claim):
    """A claim on a thread in memory."""

    _held = True

    def __init__(self, store: MemoryCheckpointer, thread_id: str, records: Sequence[str]) -> None:
        self._store, self._thread_id, self.records = store, thread_id, records

    async def append(self, position: int, records: Sequence[str], status: ThreadStatus) -> None:
        if not self._held:
            raise moved_on(self._thread_id)
        self._store._append(self._thread_id, position, records, status)

    async def release(self) -> None:
        if self._held:
            self._held = False
            self._store._release(self._thread_id)
