"""Balances in a database that processes share: their tables, their locks and their owners.

The tables are added by the first reservation. The layout stays 1, as they change nothing for a
haltwise that does not know them.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from haltwise.budgets.accounts import AccountInfo
from haltwise.budgets.errors import UsageError
from haltwise.engine.balances.changes import NOBODY, Changes, Reserve
from haltwise.engine.balances.tables import TABLES, Balances
from haltwise.engine.stores.connection import Connection
from haltwise.engine.stores.worker import Job
from haltwise.states.errors import CheckpointError


class SharedBalances(Connection, Balances):
    """The side of a connection that keeps accounts."""

    _owner = NOBODY
    _has_balances = False

    def owner(self) -> int:
        while self._owner == NOBODY:
            key = int.from_bytes(os.urandom(8)) >> 2
            self._owner = key if self.lock(key) else NOBODY
        return self._owner

    def disown(self) -> None:
        """Take this connection's reservations out of flight, as one may never be settled."""
        owner, self._owner = self._owner, NOBODY
        if owner != NOBODY:
            with suppress(Exception):  # The lock has then ended with its connection.
                self.unlock(owner)

    def open_balances(self, *, create: bool) -> bool:
        """False if the store has no tables for them, and not `create`."""
        if not self.connect(create=create):
            return False
        self._has_balances = self._has_balances or "haltwise_balances" in self.tables()
        if create and not self._has_balances:
            try:
                self._add_tables()
            except Exception as error:
                problem = self.explain(error)
            else:
                return True
            raise CheckpointError(
                f"Accounts need two more tables, and they could not be added. {problem}"
            )
        return self._has_balances

    def _add_tables(self) -> None:
        with self.setting_up():
            if "haltwise_balances" not in self.tables():
                self.create(TABLES)

    def decide(self, jobs: Sequence[Job], last: Changes | None) -> Changes:
        """Answer reservations and settlements. The answers hold once the changes are stored."""
        tasks = [job.task for job in jobs]
        are_new = all(job.can_wait for job in jobs if isinstance(job.task, Reserve))
        changes = last if last and are_new and last.go_on(tasks) else Changes(self, tasks)
        for job in jobs:
            answer: Any = changes.reserve if isinstance(job.task, Reserve) else changes.settle
            try:
                job.succeed(answer(*job.task))
            except UsageError as error:
                job.fail(error)
        return changes

    def accounts(self) -> list[AccountInfo]:
        return super().accounts() if self.open_balances(create=False) else []
