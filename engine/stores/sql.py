"""What the SQLite and PostgreSQL stores share: their tables, claims, checksums and group commits.

A claim is a lock that dies with its process. Each append also compares the thread's length and
checksum in its own transaction, so that only one writer goes on even if a lock was lost.
"""

from __future__ import annotations

import time
import weakref
import zlib
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar, Unpack

from haltwise.budgets.accounts import AccountInfo, Caps, Draw, Grant
from haltwise.budgets.errors import HaltwiseError, UsageError
from haltwise.engine.balances.changes import NOBODY, Changes, Reserve, Settle
from haltwise.engine.checkpointer import (
    Checkpointer,
    Claim,
    in_use,
    moved_on,
    require_thread_id,
)
from haltwise.engine.journal.thread import ThreadStatus
from haltwise.engine.listing import Filters, Query, ThreadInfo, number_of
from haltwise.engine.stores import index
from haltwise.engine.stores.reading import Contents, Reader
from haltwise.engine.stores.shared_balances import SharedBalances
from haltwise.engine.stores.worker import Job, Worker
from haltwise.states.errors import CheckpointError, ThreadConflict

T = TypeVar("T")
Decide = Callable[[bool], Changes]
"""It decides what becomes of the balances, and may be called again. With True it may take them to
be as this connection's last commit left them, and otherwise it reads them."""

LAYOUT = 1
"""The version of the tables. The records in them have a format of their own."""

_TABLES = (
    "CREATE TABLE haltwise_store (layout INTEGER NOT NULL)",
    "CREATE TABLE haltwise_threads (id {key} PRIMARY KEY, name TEXT NOT NULL, "
    "status TEXT NOT NULL, records INTEGER NOT NULL, checksum BIGINT NOT NULL, "
    "updated DOUBLE PRECISION NOT NULL)",
    "CREATE TABLE haltwise_records (thread BIGINT NOT NULL, position INTEGER NOT NULL, "
    "lines TEXT NOT NULL, PRIMARY KEY (thread, position))",
    f"INSERT INTO haltwise_store VALUES ({LAYOUT})",
)
_MOST_CHANGES = 64
"""Reservations and settlements in one commit. A statement can take only so many values."""
_STANDING = "SELECT records, updated FROM haltwise_threads WHERE id = ?"


class Write(NamedTuple):
    """An append, as rows. It applies only to a thread with `position` records and `old_checksum`.

    The fields up to `updated` are the thread's new row.
    """

    id: int
    name: str
    status: str
    records: int
    checksum: int
    updated: float
    position: int
    old_checksum: int
    lines: str


class _Append(NamedTuple):
    """The task of a job that appends. Other tasks are a `Reserve`, a `Settle` or a function."""

    claim: _SQLClaim
    position: int
    records: Sequence[str]
    status: ThreadStatus


class Database(Worker, SharedBalances):
    """One connection, and the claims that are held through it. Only its worker touches either.

    Attributes:
        claims: By key. A claim that is not here has been released or lost.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.claims: dict[int, _SQLClaim] = {}
        self._last: Changes | None = None
        self.index, self._reader = index.ThreadIndex(self), Reader(self)
        super().__init__()

    @abstractmethod
    def write(self, writes: Sequence[Write], decide: Decide | None) -> Collection[int]:
        """Commit the changes and the writes that apply, all at once. Gives the latter's keys."""

    def forget(self) -> None:
        """The connection has closed, and its locks have ended."""
        self.claims.clear()
        self._owner, self._has_balances, self._last = NOBODY, False, None
        self.index.look_among(())

    # The tables.

    def is_set_up(self) -> bool:
        """False if there are no tables. Those of another program or a later release raise."""
        tables = set(self.tables())
        self.index.look_among(tables)
        if not (tables := tables - index.TABLES):
            return False
        if "haltwise_store" not in tables:
            raise CheckpointError(
                f"{self.name} is not a haltwise store: it has the table {min(tables)!r}. Nothing "
                "was changed. Give the store a database of its own."
            )
        layouts = [layout for (layout,) in self.query("SELECT layout FROM haltwise_store")]
        if len(layouts) != 1 or not isinstance(layouts[0], int):
            raise CheckpointError(f"{self.name} is damaged: it does not say what layout it has.")
        if layouts[0] != LAYOUT:
            raise CheckpointError(
                f"{self.name} has layout {layouts[0]}, and this haltwise reads layout {LAYOUT}. "
                "Upgrade haltwise."
            )
        return True

    def set_up(self) -> None:
        with self.setting_up():
            if not self.is_set_up():
                self.create(_TABLES)
                self.index.create()
        self.is_set_up()

    # Jobs.

    def perform(self, jobs: Sequence[Job]) -> None:
        """Appends, reservations and settlements that are next to one another share a commit."""
        appends: dict[_SQLClaim, Job] = {}
        changes: list[Job] = []
        for job in jobs:
            task = job.task
            is_second = isinstance(task, _Append) and task.claim in appends
            if callable(task) or is_second or len(changes) == _MOST_CHANGES:
                self._commit(appends, changes)
                appends, changes = {}, []
            if isinstance(task, _Append):
                appends[task.claim] = job
            elif callable(task):
                self._attempt(job, task)
            else:
                changes.append(job)
        self._commit(appends, changes)

    def put_off(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """A tool need not wait for a settlement, and the next reservation changes the same rows."""
        later = []
        for job in jobs:
            if job.can_wait and isinstance(job.task, Settle):
                later.append(job)
            elif not (isinstance(job.task, _Append) and job.task.status == "running"):
                return ()
        return later if len(later) < len(jobs) else ()

    def _attempt(self, job: Job, task: Callable[[], Any]) -> None:
        try:
            job.succeed(task())
        except Exception as error:
            job.fail(error if isinstance(error, HaltwiseError) else self.explain(error))

    def _commit(self, appends: dict[_SQLClaim, Job], changes: list[Job]) -> None:
        """What is wrong only with the balances fails no append."""
        commit, balances, tried = Job(None), Job(None), False
        decided: Changes | None = None
        if changes and self._has_balances and self.claims.keys() & {each.key for each in appends}:
            balances.succeed(True)  # The append checks the connection, and could not use a new one.
        elif changes:
            create = any(isinstance(job.task, Reserve) for job in changes)
            self._attempt(balances, partial(self.open_balances, create=create))
        for job in appends.values():
            self._attempt(job, partial(self._prepare, *job.task))
        due = {claim: job for claim, job in appends.items() if not job.error}

        def decide(unchanged: bool) -> Changes:
            nonlocal tried, decided
            last, self._last, tried = self._last, None, True
            decided = self.decide(changes, last if unchanged else None)
            return decided

        if due or balances.value:
            writes = [job.value for job in due.values()]
            self._attempt(commit, partial(self.write, writes, decide if balances.value else None))
        if changes and (error := balances.error or commit.error):
            self.disown()
            for job in changes:
                job.fail(_copy(error))
        if decided and not commit.error:
            self._last = decided
        if commit.error and tried and self.claims:  # A lost connection has no claims.
            self._commit(due, [])
            return
        for claim, job in due.items():
            if commit.error:
                job.fail(_copy(commit.error))
            elif claim.key in commit.value:
                claim.took(job.task.records, job.value)
            else:
                job.fail(moved_on(claim.name))

    def require_length(self, claim: _SQLClaim, position: int) -> None:
        if self.claims.get(claim.key) is not claim:
            raise ThreadConflict(
                f"The claim on the thread {claim.name!r} was released or lost, so nothing more "
                "was stored. Resume the thread to go on."
            )
        if position != len(claim.contents.records):
            raise moved_on(claim.name)

    def _prepare(
        self, claim: _SQLClaim, position: int, records: Sequence[str], status: ThreadStatus
    ) -> Write:
        self.require_length(claim, position)
        lines = "".join([f"{record}\n" for record in records])
        if lines.count("\n") != len(records) or "\0" in lines:
            raise UsageError("A record must be one line of JSON.")
        length, old = position + len(records), claim.contents.checksum
        checksum = zlib.crc32(lines.encode(), old)
        return Write(
            claim.key, claim.name, status, length, checksum, time.time(), position, old, lines
        )

    def take(self, claim: _SQLClaim) -> None:
        self._acquire(claim)
        try:
            claim.begin_with(self._reader.take(claim.name))
        except Exception:
            self.release(claim)
            raise

    def _acquire(self, claim: _SQLClaim) -> None:
        self.connect(create=True)
        if claim.key in self.claims or not self.lock(claim.key):
            raise in_use(claim.name)
        self.claims[claim.key] = claim

    def release(self, claim: _SQLClaim) -> None:
        if self.claims.get(claim.key) is claim:
            del self.claims[claim.key]
            self.unlock(claim.key)
            self._reader.keep(claim.name, contents := claim.contents)
            # By chance and not by a count, so that processes which serve one prompt do their share.
            if claim.status and (claim.key + contents.checksum) % (index.BATCH // 2) == 0:
                self.submit(Job(self.index.tidy))

    def records(self, name: str) -> list[str]:
        return self._reader.read(name).records if self.connect(create=False) else []

    def follow(self, name: str) -> list[str]:
        if not self.connect(create=False):
            return []
        self._reader.keep(name, contents := self._reader.take(name))
        return contents.records[:]

    def delete(self, claim: _SQLClaim, listed: ThreadInfo | None = None) -> bool:
        """It reads no record, so a damaged thread can be deleted too."""
        if not self.connect(create=False):
            return False
        self._acquire(claim)
        self._reader.forget(claim.name)
        try:
            with self.transaction():
                standing = self.query(_STANDING, claim.key)
                if listed and standing != [(listed.records, listed.updated)]:
                    return False
                rows = "SELECT 1 FROM haltwise_records WHERE thread = ? LIMIT 1"
                found = standing or self.query(rows, claim.key)
                self.query("DELETE FROM haltwise_records WHERE thread = ?", claim.key)
                self.query("DELETE FROM haltwise_threads WHERE id = ?", claim.key)
            return bool(found)
        finally:
            self.release(claim)


def _copy(error: Exception) -> Exception:
    """Each job gets its own, because a run sets `result` on its error."""
    return type(error)(*error.args)


class _SQLClaim(Claim):
    """A claim, with the thread's contents as they stand, and the status of its own last append."""

    status: str | None = None

    def __init__(self, store: SQLCheckpointer, name: str) -> None:
        require_thread_id(name)
        # The worker stops when the store is collected, so a claim keeps the store alive.
        self._store, self.name, self.key = store, name, number_of(name)
        self.contents = Contents()

    def begin_with(self, contents: Contents) -> None:
        self.contents, self.records = contents, contents.records[:]

    def took(self, records: Sequence[str], write: Write) -> None:
        self.contents.add(records, len(write.lines), write.checksum)
        self.status = write.status

    async def append(self, position: int, records: Sequence[str], status: ThreadStatus) -> None:
        database = self._store._database
        if records:
            await database.run(_Append(self, position, tuple(records), status))
        else:
            await database.run(partial(database.require_length, self, position))

    async def release(self) -> None:
        database = self._store._database
        await database.run(partial(database.release, self))


class SQLCheckpointer(Checkpointer):
    """A store in a SQL database.

    It connects at its first use, and closes at `aclose`, when it is collected, or at exit.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        weakref.finalize(self, database.stop).atexit = False

    def _do(self, task: Callable[[], T]) -> Awaitable[T]:
        return self._database.run(task)

    async def claim(self, thread_id: str) -> Claim:
        claim, database = _SQLClaim(self, thread_id), self._database
        try:
            await database.run(partial(database.take, claim))
        except BaseException:  # If this was cancelled, the worker takes the claim all the same.
            database.submit(Job(partial(database.release, claim)))
            raise
        return claim

    async def records(self, thread_id: str) -> Sequence[str]:
        require_thread_id(thread_id)
        return await self._do(partial(self._database.records, thread_id))

    async def follow(self, thread_id: str) -> Sequence[str]:
        require_thread_id(thread_id)
        return await self._do(partial(self._database.follow, thread_id))

    async def threads(self, **filters: Unpack[Filters]) -> list[ThreadInfo]:
        search = index.Listing(self._database.index, Query.of(filters))
        while search.page is None:
            await self._do(search.advance)
        return search.page

    async def delete(self, thread_id: str) -> bool:
        return await self._do(partial(self._database.delete, _SQLClaim(self, thread_id)))

    async def delete_unchanged(self, listed: ThreadInfo) -> bool:
        """Delete a thread if it is still as it was listed, and no run has it. Whether it did."""
        task = partial(self._database.delete, _SQLClaim(self, listed.thread_id), listed)
        try:
            return await self._do(task)
        except ThreadConflict:
            return False

    async def reserve(
        self, holder: str, draws: Sequence[Draw], caps: Caps, seconds: float | None
    ) -> Grant:
        granted: Grant = await self._database.run(Reserve(holder, tuple(draws), caps, seconds))
        return granted

    async def settle(self, holder: str, amounts: Sequence[int]) -> None:
        await self._database.run(Settle(holder, tuple(amounts)))

    def reserve_soon(
        self, holder: str, draws: Sequence[Draw], caps: Caps, seconds: float | None
    ) -> Callable[[], Awaitable[Grant]]:
        job = Job(Reserve(holder, tuple(draws), caps, seconds), can_wait=True)
        self._database.submit(job)
        return partial(self._database.result, job)

    def settle_soon(self, holder: str, amounts: Sequence[int]) -> bool:
        self._database.submit(Job(Settle(holder, tuple(amounts)), can_wait=True))
        return True

    async def accounts(self) -> list[AccountInfo]:
        return await self._do(self._database.accounts)

    async def aclose(self) -> None:
        """Disconnect now. Runs under way lose their claims; a later use connects again."""
        await self._do(self._database.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._database.name!r})"
