"""The contract of a store for threads."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Unpack

from haltwise.budgets.accounts import AccountInfo, Caps, Draw, Grant
from haltwise.budgets.errors import UsageError
from haltwise.engine import forks
from haltwise.engine.journal.abandon import abandon, unused_keys
from haltwise.engine.journal.records import encode, reading
from haltwise.engine.journal.thread import ENDED, Thread, ThreadStatus
from haltwise.states.errors import CheckpointError, ThreadConflict

if TYPE_CHECKING:
    from haltwise.engine.listing import Filters, ThreadInfo

MAX_THREAD_ID = 512


class Claim(ABC):
    """The sole right to append to a thread. It ends with `release`, or with its process."""

    records: Sequence[str]
    """The thread's records when it was claimed."""

    @abstractmethod
    async def append(self, position: int, records: Sequence[str], status: ThreadStatus) -> None:
        """Store all of `records` durably or none, if the thread has exactly `position` so far.

        Raises `ThreadConflict` if it has not.
        """

    @abstractmethod
    async def release(self) -> None: ...


class Checkpointer(ABC):
    """A store of threads, each an append-only list of records. It fails with `CheckpointError`."""

    @abstractmethod
    async def claim(self, thread_id: str) -> Claim:
        """Raises `ThreadConflict` at once if a live process has the thread."""

    @abstractmethod
    async def records(self, thread_id: str) -> Sequence[str]:
        """The thread's records, or none if there is no such thread."""

    async def follow(self, thread_id: str) -> Sequence[str]:
        """`records`, for a reader that comes back often. A store may fetch only the new ones."""
        return await self.records(thread_id)

    @abstractmethod
    async def threads(self, **filters: Unpack[Filters]) -> list[ThreadInfo]:
        """The threads that match all of the filters, the latest first.

        No run calls this, so a store need take only the filters that its users want.
        """

    @abstractmethod
    async def delete(self, thread_id: str) -> bool:
        """Whether there was such a thread. Raises `ThreadConflict` if it is running."""

    # Accounts. A store that has none of these methods still does all else.

    async def reserve(
        self, holder: str, draws: Sequence[Draw], caps: Caps, seconds: float | None
    ) -> Grant:
        """Take from all of the balances at once what `grant` allows, or nothing. It never waits.

        The reservation counts as in flight until it is settled, its process dies or `seconds`
        pass, and stays charged in full if it is never settled. With 0 it is never in flight.
        A `holder` that asks again before it has settled gets its cap again, and takes no more.
        """
        raise no_accounts(self)

    async def settle(self, holder: str, amounts: Sequence[int]) -> None:
        """Charge `amounts`, one for each draw, in place of the reservation and in its periods.

        It does nothing if `holder` has none.
        """
        raise no_accounts(self)

    async def accounts(self) -> list[AccountInfo]:
        """Every account, by name. Keys are not among them."""
        raise no_accounts(self)

    def reserve_soon(
        self, holder: str, draws: Sequence[Draw], caps: Caps, seconds: float | None
    ) -> Callable[[], Awaitable[Grant]]:
        """`reserve` for a new holder, in the commit of the next append. Gives what awaits it."""
        return partial(self.reserve, holder, draws, caps, seconds)

    def settle_soon(self, holder: str, amounts: Sequence[int]) -> bool:
        """`settle` with no wait, and ahead of later calls but for appends. False if it cannot."""
        return False

    @property
    def keeps_accounts(self) -> bool:
        return type(self).reserve is not Checkpointer.reserve

    async def read(self, thread_id: str) -> Thread:
        """The thread's prompts, with their items, transitions, spending and endings."""
        records = await self.records(thread_id)
        if not records:
            raise CheckpointError(f"There is no thread {thread_id!r}.")
        return Thread(records)

    async def abandon(self, thread_id: str) -> None:
        """End a paused or interrupted prompt as "cancelled", so that the thread takes a new one.

        It needs no definition, and runs nothing. Calls in doubt stay in doubt. Raises
        `ThreadConflict` if the thread is running, and does nothing if it has ended.
        """
        claim = await self.claim(thread_id)
        try:
            thread = Thread(claim.records)
            if not thread.prompts:
                raise CheckpointError(f"There is no thread {thread_id!r}.")
            if thread.prompts[-1].status not in ENDED:
                with reading():
                    whole = [*claim.records, *map(encode, ending := abandon(thread))]
                await forks.share_doubts(self, thread_id, thread, ending[-1]["doubts"])
                await claim.append(len(claim.records), whole[len(claim.records) :], "cancelled")
                for holder in unused_keys(Thread(whole)) if self.keeps_accounts else ():
                    await self.settle(holder, [0])
        finally:
            await claim.release()

    async def fork(self, thread_id: str, to: str | None = None, prompts: int | None = None) -> str:
        """Copy the thread's first `prompts` to the new thread `to`, and give that one's id.

        By default it copies all that have ended, and -1 leaves out the last. The two threads then
        share their claims and doubts. Raises `ThreadConflict` if the thread is running.
        """
        if not self.keeps_accounts:
            raise no_accounts(self)
        to = os.urandom(8).hex() if to is None else to
        await forks.fork(self, thread_id, to, prompts)
        return to


def require_thread_id(thread_id: object) -> None:
    if not (
        isinstance(thread_id, str)
        and 0 < len(thread_id) <= MAX_THREAD_ID
        and thread_id.isprintable()
    ):
        raise UsageError(
            f"thread_id must be a string of 1 to {MAX_THREAD_ID} printable characters."
        )


def no_accounts(store: Checkpointer | None) -> UsageError:
    lacks = f"{type(store).__name__} keeps none" if store else "this run has no checkpointer"
    return UsageError(
        f'Accounts, and keys with scope="store", are kept in the run\'s store, and {lacks}. '
        "Use SQLiteCheckpointer(path) or PostgresCheckpointer(url)."
    )


def in_use(thread_id: str) -> ThreadConflict:
    return ThreadConflict(
        f"The thread {thread_id!r} is being run by someone else. Try again later."
    )


def moved_on(thread_id: str) -> ThreadConflict:
    return ThreadConflict(f"Someone else has written to the thread {thread_id!r}.")
