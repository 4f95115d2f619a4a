"""The index by which a SQL store lists its threads.

An append does not update it. Triggers, which any version of haltwise sets off, note each thread
that has changed in `haltwise_changed`, and take a deleted thread out of both tables. A listing
reads the changed threads from their records, and the rest from `haltwise_listing`. So it is right
however far behind the index is, and even if there is none.

Changed threads are indexed in batches, each in one transaction: now and then as runs end, and by a
listing that finds many. An older store gets the tables with all of its threads noted as changed.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from haltwise.engine.balances.changes import marks
from haltwise.engine.journal.records import damaged, reading
from haltwise.engine.listing import STATUSES, Query, ThreadInfo, described, keys_of
from haltwise.engine.stores.connection import Connection

BATCH = 64
"""Threads that are read, and indexed, at a time."""

TABLES = frozenset({"haltwise_listing", "haltwise_changed"})
_CREATE = (
    "CREATE TABLE haltwise_listing (filter BIGINT NOT NULL, updated DOUBLE PRECISION NOT NULL, "
    "thread BIGINT NOT NULL, info TEXT NOT NULL, PRIMARY KEY (filter, updated, thread)) "
    "{clustered}",
    "CREATE INDEX haltwise_listing_by_thread ON haltwise_listing (thread)",
    "CREATE TABLE haltwise_changed (thread {key} PRIMARY KEY, indexed INTEGER NOT NULL)",
)
_NOTED = """
    SELECT thread, indexed,
        (SELECT info FROM haltwise_listing AS l WHERE l.thread = c.thread LIMIT 1) AS info
    FROM haltwise_changed AS c WHERE thread > ? {only} ORDER BY thread LIMIT ?
"""
_NOT_RUNNING = "AND (SELECT status FROM haltwise_threads WHERE id = thread) <> 'running'"
_ALL = """
    SELECT id AS thread, 0 AS indexed, NULL AS info
    FROM haltwise_threads WHERE id > ? ORDER BY id LIMIT ?
"""
# One statement, so that it sees one moment of a thread that is being written or indexed.
_READ = """
    SELECT id, name, status, records, updated, info, {lines}
    FROM ({changed}) AS changed JOIN haltwise_threads ON id = changed.thread
    LEFT JOIN haltwise_records AS r ON r.thread = changed.thread AND position >= indexed
    ORDER BY id, position
"""
_RANGE = """
    SELECT * FROM (
        SELECT updated, thread, info FROM haltwise_listing
        WHERE filter = ? AND updated >= ? AND (updated, thread) < (?, ?)
        ORDER BY updated DESC, thread DESC LIMIT ?
    ) AS one_key
"""
_NO_LIMIT = 2**62


class ThreadIndex:
    """The side of a connection that lists threads.

    Attributes:
        exists: The store had the tables when it was last looked at, and they may be read.
    """

    exists = False

    def __init__(self, connection: Connection) -> None:
        self._db = connection

    def create(self) -> None:
        """In the transaction that is open for making tables."""
        # Not IF EXISTS, which could find the table of another store further along the search path.
        for table in TABLES.intersection(self._db.tables()):
            self._db.query(f"DROP TABLE {table}")
        self._db.create((*_CREATE, *self._db.dialect.triggers))
        self._db.query("INSERT INTO haltwise_changed SELECT id, 0 FROM haltwise_threads")

    def look_among(self, tables: Collection[str]) -> None:
        self.exists = TABLES.issubset(tables)

    def open(self, *, add_tables: bool) -> bool:
        """False if there is no store."""
        if not self._db.connect(create=False):
            return False
        if add_tables and not self.exists:
            with suppress(Exception):  # With a role that cannot, every thread is read each time.
                with self._db.setting_up():
                    if not TABLES.issubset(self._db.tables()):
                        self.create()
                self.exists = True
        return True

    def tidy(self) -> None:
        if self.exists and self._db.connect(create=False):
            self.store(self.changed(-1, _NOT_RUNNING))

    def changed(self, after: int, only: str = "") -> dict[int, ThreadInfo]:
        found = self._read(after, only)
        running = {key: info.records for key, info in found.items() if info.status == "running"}
        dead = running.keys() - self._db.locked(running) if running else ()
        if dead:  # A run that ended between the two looks has grown, and was not interrupted.
            found = self._read(after, only)
        for key, info in found.items():
            if key in dead and info.records == running[key]:
                found[key] = replace(info, status="interrupted")
        return found

    def _read(self, after: int, only: str) -> dict[int, ThreadInfo]:
        changed = _NOTED.format(only=only) if self.exists else _ALL
        sql, found = _READ.format(changed=changed, lines=self._db.dialect.lines), {}
        for head, rows in groupby(self._db.query(sql, after, BATCH), lambda row: row[:-1]):
            number, name, status, records, updated, known = head
            kinds = (type(name), type(records), type(updated))
            if status not in STATUSES or kinds != (str, int, float):
                raise damaged(f"the row of {name!r} has been changed")
            texts = (row[-1].decode(errors="replace") for row in rows if row[-1])
            lines = (line for text in texts for line in text.split("\n"))
            info = ThreadInfo(name, status, records, updated)
            found[number] = described(info, lines, known and _load(known))
        return found

    def store(self, batch: dict[int, ThreadInfo]) -> Collection[int]:
        """Index those that are not running and are still as they were read. Gives which."""
        db, still = self._db, [key for key, info in batch.items() if info.status != "running"]
        if not still:
            return ()
        select = (
            f"SELECT id, records, updated FROM haltwise_threads WHERE id IN {marks(len(still))}"
        )
        with db.transaction():
            rows = db.query(f"{select} {db.dialect.locking}", *still)
            same = [key for key, *now in rows if now == [batch[key].records, batch[key].updated]]
            for table in sorted(TABLES) if same else ():
                db.query(f"DELETE FROM {table} WHERE thread IN {marks(len(same))}", *same)
            entries = [entry for key in same for entry in _entries(key, batch[key])]
            for at in range(0, len(entries), 4 * BATCH):
                part = entries[at : at + 4 * BATCH]
                insert = f"INSERT INTO haltwise_listing VALUES {marks(4, len(part))}"
                db.query(insert, *chain.from_iterable(part))
        return same

    def page(self, query: Query, changed: Collection[int]) -> list[ThreadInfo]:
        if not (self.exists and query.keys):
            return []
        limit = min((query.limit or _NO_LIMIT) + len(changed), _NO_LIMIT)
        ranges = " UNION ALL ".join([_RANGE] * len(query.keys))
        values = (value for key in query.keys for value in (key, query.since, *query.end, limit))
        rows = self._db.query(f"{ranges} ORDER BY 1 DESC, 2 DESC LIMIT ?", *values, limit)
        current = [info for _, number, info in rows if number not in changed]
        return [*map(_load, current[: query.limit])]


class Listing:
    """A listing under way.

    Attributes:
        page: The result, once there is one.
        _changed: The threads read so far that are not indexed as they stand, by number.
        _last: The number of the last that was read.
        _can_write: False once an attempt to write to the index has failed.
    """

    def __init__(self, index: ThreadIndex, query: Query) -> None:
        self._index, self._query = index, query
        self.page: list[ThreadInfo] | None = None
        self._changed: dict[int, ThreadInfo] = {}
        self._last, self._can_write = -1, True

    def advance(self) -> None:
        """Do one batch of its work, so that runs which share the connection go on meanwhile."""
        index = self._index
        if not index.open(add_tables=self._last < 0):
            self.page = []
            return
        batch = index.changed(self._last)
        self._changed |= batch
        if len(batch) < BATCH:
            indexed = index.page(self._query, self._changed)
            self.page = self._query.page(chain(self._changed.values(), indexed))
            return
        self._last = max(batch)
        if index.exists and self._can_write:
            try:
                for number in index.store(batch):
                    del self._changed[number]
            except Exception:  # A role that may only read gets the same page, later.
                self._can_write = False


def _entries(number: int, info: ThreadInfo) -> list[tuple[Any, ...]]:
    text = json.dumps([getattr(info, name) for name in info.__match_args__])
    return [(key, info.updated, number, text) for key in keys_of(info)]


def _load(text: str) -> ThreadInfo:
    with reading():
        fields: list[Any] = [tuple(v) if isinstance(v, list) else v for v in json.loads(text)]
        return ThreadInfo(*fields)
