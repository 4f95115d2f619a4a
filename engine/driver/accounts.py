"""Sending a request that draws on accounts: reserve in the store, send, and settle."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import anyio

from haltwise.budgets.accounts import Draw, Grant
from haltwise.budgets.display import dollars
from haltwise.budgets.errors import describe
from haltwise.budgets.money import to_dollars
from haltwise.engine.checkpointer import Checkpointer
from haltwise.engine.driver.storage import GRACE
from haltwise.engine.effects import CallModel, Cut, Effect, Outcome, Raised, Returned
from haltwise.providers.errors import LLMError
from haltwise.providers.llm import LLMRequest, LLMResponse

_LONGEST_NAP = 0.25
"""Seconds between two tries, while requests in flight hold what is left."""

Send = Callable[[LLMRequest], Awaitable[LLMResponse]]


class Reservation:
    """What one sending of a request takes of its accounts.

    Attributes:
        asked: It awaits the store's answer, if the store was asked while the journal was written.
    """

    asked: Callable[[], Awaitable[Grant]] | None = None

    def __init__(self, effect: CallModel) -> None:
        self._store: Checkpointer = effect.frame.core.root.options.store
        self.draws, self.caps = effect.draws()
        # Not the effect's id: a request that is sent again is billed again.
        self._holder = os.urandom(16).hex()
        self._wanted = (self._holder, self.draws, self.caps, effect.timeout)

    async def ask_during(self, admit: Callable[[], Awaitable[bool]]) -> bool:
        """Reserve in the commit with which `admit` stores the journal, ahead of `metered`."""
        self.asked = self._store.reserve_soon(*self._wanted)
        admitted = False
        try:
            admitted = await admit()
        finally:
            if not admitted:
                await self.give_back()
        return admitted

    async def granted(self) -> Grant:
        try:
            granted = await (self.asked() if self.asked else self._store.reserve(*self._wanted))
            nap = 0.005
            while granted.wait:
                await anyio.sleep(nap)
                nap = min(2 * nap, _LONGEST_NAP)
                granted = await self._store.reserve(*self._wanted)
        except BaseException:  # The store may reserve all the same.
            await self.give_back()
            raise
        return granted

    async def settle(self, amounts: Sequence[int]) -> None:
        """If this fails, the reservation stays charged, and the reply is not lost."""
        # A run with a journal waits for the store before it ends, so it need not wait here.
        if self.asked and self._store.settle_soon(self._holder, amounts):
            return
        with anyio.move_on_after(GRACE, shield=True), suppress(Exception):
            await self._store.settle(self._holder, amounts)

    async def give_back(self) -> None:
        await self.settle([0] * len(self.draws))


async def metered(effect: CallModel, send: Send, reservation: Reservation) -> Returned | Raised:
    """An account's refusal is an `LLMError` with its `account`, which every driver can store."""
    draws, caps = reservation.draws, reservation.caps
    effect.wait_for("accounts")
    try:
        granted = await reservation.granted()
    except Exception as error:
        said = f"The store could not reserve on the run's accounts ({describe(error)})."
        return Raised(LLMError(said, billed=False).on_account("").caused_by(error))
    if granted.cap is None:
        draw = draws[granted.tightest or 0]
        needed = _shown(draw, draw.fixed + draw.rate * caps.least)
        return _refusal(draw, granted, f"cannot pay for the next request, which needs {needed}")
    amounts = [draw.fixed + draw.rate * granted.cap for draw in draws]
    effect.lower_cap(granted.cap)
    effect.wait_for(None)
    try:
        reply = await send(effect.request)
        amounts = effect.billed(Returned(reply), draws) or amounts
    except Exception as error:
        amounts = effect.billed(Raised(error), draws) or amounts
        raise
    finally:
        await reservation.settle(amounts)
    if granted.tightest is not None and isinstance(reply, LLMResponse) and reply.stop == "length":
        why = f"ran out in the middle of a reply, which had room for {granted.cap:,} tokens"
        return _refusal(draws[granted.tightest], granted, why, reply)
    return Returned(reply)


def cut_off(effect: Effect, how: Cut) -> Outcome:
    """The outcome of an effect that was interrupted or timed out. An unsent request is free."""
    if not (isinstance(effect, CallModel) and effect.waits_for == "accounts"):
        return how
    if how is Cut.INTERRUPTED:
        return Cut.SKIPPED
    said = f"The request to {effect.name} got no room in its accounts in {effect.timeout} s."
    return Raised(LLMError(said, kind="timeout", billed=False))


def _refusal(draw: Draw, granted: Grant, why: str, reply: LLMResponse | None = None) -> Raised:
    period, renews = f" per {draw.per}" if draw.per else "", granted.renews
    then = f"It renews at {renews:%Y-%m-%d %H:%M} UTC" if renews else "Raise its ceiling to go on"
    message = (
        f"The account {draw.name!r} ({_shown(draw, draw.limit)}{period}) {why}. "
        f"It had {_shown(draw, granted.left)} left. {then}."
    )
    error = LLMError(message, billed=reply is not None, usage=reply.usage if reply else None)
    return Raised(error.on_account(draw.name, renews.isoformat() if renews else None))


def _shown(draw: Draw, amount: int) -> str:
    return dollars(to_dollars(amount)) if draw.unit == "cost" else f"{amount:,} tokens"
