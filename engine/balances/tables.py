"""The balances of accounts and keys, as two tables. `changes.py` reserves and settles.

A balance is one row, which holds only its present period. A reservation has a row for each balance
that it draws on, until it is settled. Amounts are text, because attodollars pass 64 bits.
Only an account's row has a name: a key is known by its digest alone.
"""

from __future__ import annotations

import sqlite3
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from haltwise.budgets.accounts import (
    AccountInfo,
    Period,
    renewal_date,
)
from haltwise.budgets.money import to_dollars

TABLES = (
    "CREATE TABLE haltwise_balances (id TEXT PRIMARY KEY, name TEXT, per TEXT, unit TEXT NOT NULL, "
    "ceiling TEXT NOT NULL, used TEXT NOT NULL, renews BIGINT NOT NULL) {clustered}",
    "CREATE TABLE haltwise_reservations (holder TEXT NOT NULL, place INTEGER NOT NULL, "
    "balance TEXT NOT NULL, renews BIGINT NOT NULL, amount TEXT NOT NULL, cap TEXT NOT NULL, "
    "owner BIGINT NOT NULL, until DOUBLE PRECISION NOT NULL, PRIMARY KEY (balance, holder)) "
    "{clustered}",
    "CREATE INDEX haltwise_reservations_by_holder ON haltwise_reservations (holder)",
    "CREATE INDEX haltwise_accounts ON haltwise_balances (id) WHERE name IS NOT NULL",
)
_LIST = """
    SELECT name, per, unit, ceiling, used, renews, {clock}
    FROM haltwise_balances WHERE name IS NOT NULL
"""

HOUR = 3600
DAY = 24 * HOUR


class Balances(ABC):
    """The two tables, in some database. The SQL here is SQLite's.

    Attributes:
        clock: The store's time in seconds since the epoch, which is constant in a statement.
        version: What changes with the balance `b`, if others can write between a read and a write.
    """

    clock = "round((julianday('now') - 2440587.5) * 86400, 3)"
    version = "NULL"

    @abstractmethod
    def query(self, sql: str, *values: object) -> list[Any]:
        """The rows of a statement that has `?` for each value."""

    @abstractmethod
    def owner(self) -> int:
        """A key that is locked for as long as this process has the store open."""

    @abstractmethod
    def locked(self, keys: Collection[int]) -> Collection[int]:
        """The keys that anyone has locked. Looking must not make a claim fail."""

    def accounts(self) -> list[AccountInfo]:
        found: dict[tuple[str, str], dict[str, Any]] = {}
        for name, per, unit, ceiling, stored, renews, now in self.query(
            _LIST.format(clock=self.clock)
        ):
            used, renews = (0, renewal(per, now)) if is_over(renews, now) else (int(stored), renews)
            info = found.setdefault((name, per or ""), dict.fromkeys(AccountInfo.__match_args__))
            info.update(name=name, per=per, renews=renewal_date(renews))
            if unit == "cost":
                info.update(cost=to_dollars(used), cost_limit=to_dollars(int(ceiling)))
            else:
                info.update(tokens=used, token_limit=int(ceiling))
        return [AccountInfo(**found[key]) for key in sorted(found)]


class MemoryBalances(Balances):
    """The tables in a SQLite database that has no file. Its caller keeps threads apart."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False
        )
        weakref.finalize(self, self._connection.close).atexit = False
        for statement in TABLES:
            self.query(statement.format(clustered="WITHOUT ROWID"))

    def query(self, sql: str, *values: object) -> list[Any]:
        return self._connection.execute(sql, values).fetchall()

    def owner(self) -> int:
        return 1

    def locked(self, keys: Collection[int]) -> Collection[int]:
        return keys


def is_over(renews: int, now: float) -> bool:
    """A clock that is set back brings back no earlier period."""
    return 0 < renews <= now


def renewal(per: Period | None, now: float) -> int:
    """When the period that has `now` in it ends, or 0 for never."""
    if per == "month":
        today = datetime.fromtimestamp(int(now), UTC)
        years, month = divmod(today.month, 12)
        return int(datetime(today.year + years, month + 1, 1, tzinfo=UTC).timestamp())
    length = HOUR if per == "hour" else DAY
    return (int(now) // length + 1) * length if per else 0
