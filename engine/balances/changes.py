"""Reserving and settling for every store: read the balances, apply `grant`, give the writes."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from haltwise.budgets.accounts import (
    Balance,
    Caps,
    Draw,
    Grant,
    Period,
    grant,
)
from haltwise.budgets.errors import UsageError
from haltwise.engine.balances.tables import DAY, HOUR, Balances, is_over, renewal

# One statement, so that it is one round trip and sees one moment.
_READ = """
    SELECT {clock}, wanted.id, name, per, unit, ceiling, used, b.renews, {version},
        (SELECT min(until) FROM haltwise_reservations WHERE balance = b.id),
        (SELECT count(*) FROM haltwise_reservations
            WHERE balance = b.id AND renews = b.renews AND until > {clock}),
        r.*
    FROM (
        SELECT balance AS id FROM haltwise_reservations WHERE holder IN {holders} {named}
    ) AS wanted
    LEFT JOIN haltwise_balances AS b ON b.id = wanted.id
    LEFT JOIN haltwise_reservations AS r ON r.balance = wanted.id AND r.holder IN {holders}
"""
_OWNERS = """
    SELECT holder, owner FROM haltwise_reservations WHERE balance = ? AND until > ? AND renews = ?
"""
_FORGET = "DELETE FROM haltwise_reservations WHERE balance = ? AND until < ?"
# In these, {given} and {among} stand for the rows, as `_writing` puts them.
_ADD_BALANCES = "INSERT INTO haltwise_balances {given}"
_SET_BALANCES = f"""{_ADD_BALANCES} ON CONFLICT (id)
    DO UPDATE SET ceiling = excluded.ceiling, used = excluded.used, renews = excluded.renews
"""
_DROP_BALANCES = "DELETE FROM haltwise_balances WHERE id {among}"
_SET_RESERVATIONS = """
    INSERT INTO haltwise_reservations {given}
    ON CONFLICT (balance, holder) DO UPDATE SET place = excluded.place, renews = excluded.renews,
        amount = excluded.amount, cap = excluded.cap, owner = excluded.owner, until = excluded.until
"""
_DROP_RESERVATIONS = "DELETE FROM haltwise_reservations WHERE (balance, holder) {among}"

NOBODY = 0
"""The owner of a reservation that is not in flight."""
_MINUTE = 60
_LONGEST = DAY
"""A reservation is in flight for at most this long, and is kept for as long again."""


class Reserve(NamedTuple):
    """The arguments of `Checkpointer.reserve`."""

    holder: str
    draws: Sequence[Draw]
    caps: Caps
    seconds: float | None


class Settle(NamedTuple):
    """The arguments of `Checkpointer.settle`."""

    holder: str
    amounts: Sequence[int]


@dataclass(slots=True)
class _BalanceRow:
    """A balance while it is being changed.

    Attributes:
        renews: None if it has no row, until it is drawn on.
        oldest: When the first of its reservations timed out, or will.
        changed: It or one of its reservations has changed.
    """

    id: str
    is_stored: bool
    name: str | None
    per: Period | None
    unit: str
    ceiling: str
    used: int
    renews: int | None
    version: str | None
    oldest: float | None
    in_flight: int
    changed: bool = False

    def columns(self) -> tuple[object, ...]:
        return self.id, self.name, self.per, self.unit, self.ceiling, str(self.used), self.renews

    def balance(self, per: Period | None, now: float) -> Balance:
        """It is renewed first, if its period is over."""
        if self.renews is None or is_over(self.renews, now):
            self.used, self.in_flight, self.renews = 0, 0, renewal(per, now)
        return Balance(self.used, self.in_flight, self.renews)

    def draw(self, draw: Draw, amount: int) -> None:
        self.name = None if draw.unit == "calls" else draw.name
        self.per, self.unit, self.ceiling = draw.per, draw.unit, str(draw.limit)
        self.used += amount

    def settle(self, reservation: _ReservationRow, amount: int) -> None:
        if self.renews == reservation.renews:  # Otherwise its period is over, and nobody draws.
            self.used += amount - int(reservation.amount)

    def count(self, reservation: _ReservationRow, sign: int, now: float) -> None:
        self.changed = self.renews is not None
        if reservation.renews == self.renews and reservation.until > now:
            self.in_flight += sign

    def stored_as(self, version: str) -> None:
        if self.changed:
            self.version = version

    def go_on(self) -> None:
        self.is_stored, self.changed, self.oldest = True, False, None


class _ReservationRow(NamedTuple):
    """What a holder has of one balance: a row of the table."""

    holder: str
    place: int
    balance: str
    renews: int | None
    amount: str
    cap: str
    owner: int
    until: float


class Changes:
    """A batch of reservations and settlements, which reads its balances once and writes them once.

    Its user keeps other writers away meanwhile, or stores it only if `versions` still hold.
    """

    def __init__(self, tables: Balances, tasks: Sequence[Reserve | Settle]) -> None:
        self._tables, self._now = tables, 0.0
        self._rows: dict[str, _BalanceRow] = {}
        self._held: dict[str, list[_ReservationRow]] = {digest(each.holder): [] for each in tasks}
        self._added: dict[tuple[str, str], _ReservationRow] = {}
        self._removed: set[tuple[str, str]] = set()
        draws = (draw for each in tasks if isinstance(each, Reserve) for draw in each.draws)
        self._read([*self._held], {*map(_balance_id, draws)})

    def _read(self, holders: Sequence[str], ids: Collection[str]) -> None:
        tables = self._tables
        sql = _reading(tables.clock, tables.version, len(holders), len(ids))
        for found in tables.query(sql, *holders, *ids, *holders):
            self._now, id, name, per, unit, limit, used, *rest = found[:11]
            self._rows[id] = _BalanceRow(
                id, used is not None, name, per, unit, limit, int(used or 0), *rest
            )
            if (reservation := _ReservationRow(*found[11:])).holder:
                self._held[reservation.holder].append(reservation)
        self._read_at = (self._now, time.time())

    def go_on(self, tasks: Sequence[Reserve | Settle]) -> bool:
        """Once it is stored, take more tasks with no read. False if it knows too little for them.

        The holders that reserve must be new. The store's time is estimated, so this is only for a
        minute after the read, and not near the hour, when periods end.
        """
        then, own_then = self._read_at
        elapsed, rows = time.time() - own_then, self._rows
        if not 0 <= elapsed < _MINUTE or then % HOUR > HOUR - 2 * _MINUTE:
            return False
        if any(row.name is None for row in rows.values()):  # A key, or one that has no row.
            return False
        held = {holder: each for holder, each in self._held.items() if each}
        for task in tasks:
            if isinstance(task, Reserve) and all(_balance_id(d) in rows for d in task.draws):
                held.setdefault(digest(task.holder), [])
            elif isinstance(task, Reserve) or digest(task.holder) not in held:
                return False
        self._now, self._held, self._added, self._removed = then + elapsed, held, {}, set()
        for row in rows.values():
            row.go_on()
        return True

    # Deciding. `UsageError` is raised only by a call that has changed nothing.

    def reserve(
        self, holder: str, draws: Sequence[Draw], caps: Caps, seconds: float | None
    ) -> Grant:
        holder, ids = digest(holder), [*map(_balance_id, draws)]
        if len(set(ids)) < len(ids):
            raise UsageError("A reservation draws on one balance twice.")
        owner = NOBODY if seconds == 0 else self._tables.owner()
        until = self._now + (_LONGEST if seconds is None else min(seconds, _LONGEST))
        if held := self._take(holder):
            for each in held:
                self._put(each._replace(owner=owner, until=until))
            return Grant(int(held[0].cap))
        rows = [self._rows[id] for id in ids]
        found = [*map(self._present, rows, draws)]
        granted = grant(draws, found, caps)
        if granted.tightest is not None:  # Only now can it matter which of the owners live.
            granted = grant(draws, [*map(self._living, ids, found)], caps)
        if (cap := granted.cap) is None:
            return granted
        for place, (row, draw) in enumerate(zip(rows, draws, strict=True)):
            amount = draw.fixed + draw.rate * cap
            row.draw(draw, amount)
            self._put(
                _ReservationRow(
                    holder, place, row.id, row.renews, str(amount), str(cap), owner, until
                )
            )
        return granted

    def _present(self, row: _BalanceRow, draw: Draw) -> Balance:
        long_ago = self._now - _LONGEST
        if row.oldest and row.oldest < long_ago and draw.unit != "calls":
            self._tables.query(_FORGET, row.id, long_ago)
        return row.balance(draw.per, self._now)

    def _living(self, id: str, balance: Balance) -> Balance:
        """`balance` with only those reservations in flight whose process lives."""
        if not balance.in_flight:
            return balance
        stored = self._tables.query(_OWNERS, id, self._now, balance.renews)
        owners = [owner for holder, owner in stored if (id, holder) not in self._removed]
        alive = self._tables.locked({*owners} - {NOBODY})
        dead = sum(owner not in alive for owner in owners)
        return balance._replace(in_flight=max(balance.in_flight - dead, 0))

    def settle(self, holder: str, amounts: Sequence[int]) -> None:
        holder = digest(holder)
        if any(e.place >= len(amounts) or amounts[e.place] < 0 for e in self._held[holder]):
            raise UsageError("A reservation is settled with an amount, 0 or more, for each draw.")
        for each in self._take(holder):
            self._rows[each.balance].settle(each, amounts[each.place])

    def _put(self, reservation: _ReservationRow) -> None:
        self._held[reservation.holder].append(reservation)
        self._added[reservation.balance, reservation.holder] = reservation
        self._rows[reservation.balance].count(reservation, 1, self._now)

    def _take(self, holder: str) -> list[_ReservationRow]:
        held, self._held[holder] = self._held[holder], []
        for each in held:
            self._added.pop((each.balance, holder), None)
            self._removed.add((each.balance, holder))
            self._rows[each.balance].count(each, -1, self._now)
        return held

    # Storing.

    @property
    def versions(self) -> list[tuple[str, str | None]]:
        """Of the balances that it has read, by id."""
        return [(id, row.version) for id, row in self._rows.items() if row.is_stored]

    def stored_as(self, version: str) -> None:
        for row in self._rows.values():
            row.stored_as(version)

    def store(self) -> None:
        """Row by row, which is quickest where a statement is no round trip."""
        for sql, rows in self._writes().items():
            for row in rows:
                self._tables.query(_writing(sql, len(row), 1, None), *row)

    def statements(self, ok: str) -> Iterator[tuple[str, list[object]]]:
        """What `store` does, as a few statements and their values. They do nothing unless `ok`."""
        for sql, rows in self._writes().items():
            if rows:
                yield _writing(sql, len(rows[0]), len(rows), ok), [*chain.from_iterable(rows)]

    def _writes(self) -> dict[str, Sequence[Sequence[object]]]:
        """No two touch one row."""
        changed = [row for _, row in sorted(self._rows.items()) if row.changed]
        # A key that is given back leaves no row.
        kept = [row for row in changed if row.used or row.name is not None]
        return {
            _ADD_BALANCES: [row.columns() for row in kept if not row.is_stored],
            _SET_BALANCES: [row.columns() for row in kept if row.is_stored],
            _DROP_BALANCES: [[row.id] for row in changed if not row.used and row.name is None],
            _SET_RESERVATIONS: [*self._added.values()],
            _DROP_RESERVATIONS: [*self._removed - self._added.keys()],
        }


def marks(columns: int, rows: int = 1) -> str:
    """The SQL for that many values, as in `(?, ?), (?, ?)`."""
    return ", ".join([f"({', '.join('?' * columns)})"] * rows)


@lru_cache(maxsize=64)
def _reading(clock: str, version: str, holders: int, ids: int) -> str:
    named = f"UNION SELECT * FROM (VALUES {marks(1, ids)}) AS named" if ids else "GROUP BY balance"
    return _READ.format(clock=clock, version=version, holders=marks(holders), named=named)


@lru_cache(maxsize=64)
def _writing(sql: str, columns: int, rows: int, ok: str | None) -> str:
    values = marks(columns, rows)
    if ok is None:
        return sql.format(given=f"VALUES {values}", among=f"= {values}")
    given = f"SELECT * FROM (VALUES {values}) AS given WHERE {ok}"
    return sql.format(given=given, among=f"IN ({values}) AND {ok}")


def _balance_id(draw: Draw) -> str:
    return digest(f"{draw.unit} {draw.per} {draw.name}")


@lru_cache(maxsize=1024)
def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
