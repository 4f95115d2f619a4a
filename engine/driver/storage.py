"""Writing a run's journal to its thread, without letting a stalled store hold up a deadline."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import anyio

from haltwise.budgets.errors import describe
from haltwise.engine.checkpointer import Claim
from haltwise.engine.driver.tasks import detach
from haltwise.engine.journal.thread import ThreadStatus
from haltwise.engine.journal.writer import Journal
from haltwise.states.errors import CheckpointError, ThreadConflict

GRACE = 0.5
"""Seconds that the store still gets once the run's time is up, or it has been cancelled."""

_AS_LONG_AS_IT_TAKES = nullcontext()


class Notice:
    """A notice that something has changed, which any number of tasks may be waiting for."""

    def __init__(self) -> None:
        self.awaited: anyio.Event | None = None

    def send(self) -> None:
        event, self.awaited = self.awaited, None
        if event:
            event.set()

    async def wait(self) -> None:
        self.awaited = self.awaited or anyio.Event()
        await self.awaited.wait()


class Storage:
    """The claim on a run's thread, and how much of its journal is stored there.

    Args:
        failed: Called once, if a write fails. Nothing is written after that.
        changed: It is sent after each write, and each step must send it too.
        unblock: Called before waiting for a verdict. True if it may have released records.

    Attributes:
        is_closed: Its last write has ended, so it can no longer fail the run.
    """

    is_closed = _writing = _broken = False
    _deadline = math.inf

    def __init__(
        self,
        claim: Claim,
        journal: Journal,
        failed: Callable[[CheckpointError], None],
        changed: Notice,
        unblock: Callable[[], Awaitable[bool]],
    ) -> None:
        self._unblock = unblock
        self._claim, self._journal, self._failed, self._changed = claim, journal, failed, changed
        self._position, self._stored = len(claim.records), journal.taken
        self._unconfirmed: list[list[str]] = []
        self._waits: list[anyio.CancelScope] = []

    def hurry(self, at: float) -> None:
        """From `at` on the event loop's clock, nothing waits for the store longer than `GRACE`."""
        self._deadline = min(self._deadline, at + GRACE)
        for scope in self._waits:
            scope.deadline = min(scope.deadline, at + GRACE)

    @contextmanager
    def _patience(self, *, shield: bool = False) -> Iterator[None]:
        deadline = max(self._deadline, anyio.current_time() + GRACE)
        with anyio.CancelScope(deadline=deadline, shield=shield) as scope:
            self._waits.append(scope)
            try:
                yield
            finally:
                self._waits.remove(scope)

    async def catch_up(self) -> bool:
        """Wait until all of the journal so far is stored. False if it will not be."""
        records = self._journal.records
        needed, last = len(records), records[-1]
        # Until time is short, a deadline or a cancel reaches the effect that is waiting here.
        short = self._deadline < math.inf and self._deadline - GRACE <= anyio.current_time()
        with self._patience() if short else _AS_LONG_AS_IT_TAKES:
            while self._stored < needed and not self._broken:
                if not self._writing and (self._unconfirmed or self._journal.has_news):
                    await self._write("running")
                elif self._writing or not await self._unblock():
                    await self._changed.wait()
                while records[needed - 1] is not last:  # `ahead` records were put before it.
                    needed += 1
        return self._stored >= needed

    async def flush(self) -> None:
        """Store what no guardrail is holding back."""
        with self._patience():
            await self._write("running")

    async def rest(self) -> None:
        """Wait for the write that is under way."""
        with self._patience():
            while self._writing:
                await self._changed.wait()

    def give_up(self, error: CheckpointError) -> None:
        """Store nothing more, so that the thread can be resumed as it stands."""
        self._broken = True
        self._failed(error)

    async def _write(self, status: ThreadStatus) -> None:
        while self._writing:
            await self._changed.wait()
        if self._broken or not (self._unconfirmed or self._journal.has_news):
            return
        self._writing = True
        self._unconfirmed.append(self._journal.take())
        try:
            await self._append(status)
            self._stored = self._journal.taken
        except CheckpointError as error:
            self.give_up(error)
        except Exception as error:
            self.give_up(
                CheckpointError(f"The store failed with {describe(error)}").caused_by(error)
            )
        finally:
            self._writing = False
            self._changed.send()

    async def _append(self, status: ThreadStatus) -> None:
        """A write that was cancelled may have landed. The thread's length tells which ones did.

        The last batch may be empty. It is tried last, and then only confirms that length.
        """
        batches = self._unconfirmed
        for landed in range(len(batches)):
            position = self._position + sum(map(len, batches[:landed]))
            records = [line for batch in batches[landed:] for line in batch]
            try:
                await self._claim.append(position, records, status)
            except ThreadConflict:
                if landed == len(batches) - 1:
                    raise
            else:
                self._position, self._unconfirmed = position + len(records), []
                return

    async def close(self, status: ThreadStatus, *, cancelled: bool = False) -> bool:
        """Store the rest, and release the thread. False if that is still going on."""
        done = anyio.Event()

        async def finish() -> None:
            try:
                await self._write(status)
                with suppress(Exception):  # The claim ends with its connection or its process.
                    await self._claim.release()
            except BaseException:  # The event loop is closing. A store's own thread goes on.
                with anyio.move_on_after(0.01, shield=True), suppress(Exception):
                    await self._claim.release()
                raise
            finally:
                self.is_closed = True
                done.set()

        detach(finish)
        try:
            if cancelled:
                self.hurry(anyio.current_time())
            with self._patience(shield=cancelled):
                await done.wait()
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(GRACE, shield=True):
                await done.wait()
            raise
        return self.is_closed
