"""One budget over many separate runs.

Each run is the root of its own tree, so a guardrail's trip or a pause is that run's alone. Their
ledgers hang under one scope, so each request is reserved against what all of them have spent.
"""

from __future__ import annotations

import math
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

import anyio
import anyio.from_thread
from anyio.lowlevel import current_token

from haltwise.budgets.config import BudgetConfig, require_type
from haltwise.budgets.errors import BudgetExceeded, LimitError, UsageError
from haltwise.budgets.ledger import Scope, usage_of
from haltwise.budgets.usage import Usage
from haltwise.engine.driver.execution import Execution
from haltwise.engine.driver.launch import Launch
from haltwise.engine.driver.listeners import Listener
from haltwise.engine.driver.loop import Driver
from haltwise.engine.driver.tasks import task_group
from haltwise.engine.parent import Parent
from haltwise.engine.result import RunResult
from haltwise.engine.stores.memory import MemoryCheckpointer
from haltwise.providers.llm import user_code


class PoolSpent(BudgetExceeded):
    """The error of a run that the whole set's budget stopped. It says nothing about the case."""


class Pool(Scope):
    """The budget of a whole eval. `stopped_by` names the first limit that could not pay."""

    stopped_by: str | None = None

    def __init__(self, budget: BudgetConfig | None) -> None:
        if user_code.get() is not None:
            raise UsageError("An eval has a ledger of its own, so it cannot be part of a run.")
        require_type("budget", budget, BudgetConfig)
        budget = budget or BudgetConfig()
        if budget.accounts:
            raise UsageError(
                "An eval shares no store, so its budget takes no accounts. Use cost_budget or "
                "token_budget for the whole set, or put the accounts in case_budget."
            )
        super().__init__(None, None, 0, None, _ceilings(budget))
        self._ends_at = anyio.current_time() + (budget.time_budget or math.inf)
        self.drivers: dict[Driver, None] = {}
        self.listener = _ReservationListener(self)

    def error(self, name: str, where: str, why: str = "") -> LimitError:
        self.stopped_by = self.stopped_by or name
        return PoolSpent(str(super().error(name, "The eval", why)), budget=name)

    def is_spent(self) -> bool:
        if anyio.current_time() >= self._ends_at:
            self.stopped_by = self.stopped_by or "time_budget"
        return self.stopped_by is not None

    @contextmanager
    def in_time(self) -> Iterator[None]:
        """Cancels what it holds when the set's time is up."""
        with anyio.CancelScope(deadline=self._ends_at) as timer:
            yield
        if timer.cancelled_caught:
            self.stopped_by = self.stopped_by or "time_budget"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with task_group() as background:
            background.start_soon(self._wake_waiting_runs)
            yield
            background.cancel_scope.cancel()

    async def _wake_waiting_runs(self) -> None:
        """A run that waits for room does not hear of another's request settling, so tell it."""
        while self.capped:
            await self.listener.wait()
            for driver in list(self.drivers):
                driver.tick()
                driver.core.catch_up()
                driver.react()


class _ReservationListener(Listener):
    """A listener to every run, which notices when a request is reserved or settled."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool, self._seen, self._changed = pool, (0, 0), anyio.Event()

    def deliver(self) -> None:
        now = len(self._pool.charges), self._pool.open_reservations
        if now != self._seen:
            self._seen = now
            self._changed.set()

    async def wait(self) -> None:
        await self._changed.wait()
        self._changed = anyio.Event()


class Meter(Parent):
    """What one trial's target, its user or its evaluators spend from the pool, within `budget`.

    While it is the `user_code`, each run that an evaluator starts is executed here.
    """

    name = "an evaluator"
    cut_short = False
    """The pool's budget stopped one of its runs."""

    def __init__(self, pool: Pool, budget: BudgetConfig | None = None) -> None:
        super().__init__(None, thread=threading.get_ident())
        self.store = MemoryCheckpointer()  # So no trial uses up another's accounts or keys.
        self._pool, self._token = pool, current_token()
        self._scope = Scope(pool, None, 0, None, budget and _ceilings(budget))

    @property
    def usage(self) -> Usage:
        return usage_of([self._scope])

    async def forward(self, call: Launch) -> RunResult[Any]:
        if threading.get_ident() != self.thread:  # A sync evaluator's blocking run.
            return anyio.from_thread.run(self.forward, call, token=self._token)
        if call.checkpointer:
            raise UsageError("A run in an evaluator is part of the eval. Give it no checkpointer.")
        return await self.run(call)

    async def run(self, call: Launch) -> RunResult[Any]:
        """The result, however the run ends."""
        call.spend_from(self._scope, self.store)
        execution = Execution(call)
        await execution.open()
        self._pool.drivers[execution.driver] = None
        execution.driver.listen(execution.run, [self._pool.listener])
        try:
            result = await execution.drive()
        finally:
            del self._pool.drivers[execution.driver]
            self._pool.listener.deliver()
        self.cut_short |= isinstance(result.error, PoolSpent)
        return result


def _ceilings(budget: BudgetConfig) -> BudgetConfig:
    """The limits that runs can share. Each run has its own clock, repeats and accounts."""
    return replace(budget, time_budget=None, repeat_budget=None, accounts=())
