"""A call's idempotency key, and the doubts that it leaves.

A call whose result is never taken is in doubt. Its repeat keeps its idempotency key, and unless
the code is idempotent, waits for a human first.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from haltwise.engine.core.on_record import OnRecord
from haltwise.engine.doubts import Doubt


class Doubtable(OnRecord):
    """The part of a `Call` that knows which earlier call it repeats, and what a later one must.

    Attributes:
        key: The id of its first effect.
        in_doubt: It has started, and its result has not been taken.
        announced: Any forks have been told of the attempt that it is making.
    """

    name: str
    key: str
    in_doubt = announced = _approved = False
    _given_key = ""
    _inner: list[Doubtable] | None = None
    _heir_of: Doubt | None = None

    @property
    def idempotent(self) -> bool:
        return False

    def input_digest(self) -> str:
        raise NotImplementedError

    def is_repeat_of(self, doubt: Doubt) -> bool:
        return doubt.name == self.name and doubt.input == self.input_digest()

    def as_doubt(self) -> Doubt:
        return Doubt(self.idempotency_key, self.name, self.path, input=self.input_digest())

    @property
    def idempotency_key(self) -> str:
        if self.repeats:
            return self.repeats.key
        return self._given_key or (self.key and f"{self.core.run_id}-{self.key}")

    def would_repeat(self) -> Doubt | None:
        """The doubt that it would take up now, if it has neither taken one up nor started."""
        if self.key or self.repeats or self._heir_of:
            return None
        return self.core.free_doubt(self.is_repeat_of)

    def _may_repeat(self, doubt: Doubt) -> bool:
        """Unasked: it is idempotent, or a human has approved the repeat of a call around it."""
        return (self.idempotent and doubt.keyed) or any(
            each._approved and (each.hosting or each.idempotency_key == doubt.within)
            for each in self._around()
        )

    def _host_is_approved(self) -> bool:
        """A human has said to run again the code that started this call's run."""
        return any(each._approved and each.hosting for each in self._around())

    def doubt(self) -> None:
        """Its result will not be taken, and so neither will those of the calls that it made."""
        self.in_doubt, self.announced = True, False
        if self.came_to == "ok":
            self.came_to = "withheld"
        if self.core.replaying:
            return
        own = self._keyed_doubt()
        if self.finished and (entry := self.core.record.find(own.key)) and entry.status == "ok":
            entry.end("withheld")
        self.core.doubt(own)
        for call in self._inner or ():
            if call.finished and not call.in_doubt:
                # Its own `idempotent` vouches for what it does again.
                if call.idempotent or not self.idempotent:
                    call.doubt_within(own.key)
            elif self.hosting and not self.idempotent:
                # Such code cannot pause, so what a human says of it covers this call too.
                call.doubt_within(own.key)

    def doubt_within(self, key: str) -> None:
        """It was a part of the call or node with `key`, whose result will not be taken."""
        self.core.doubt(replace(self._keyed_doubt(), within=key, place=None))

    def leave_key(self, within: str) -> None:
        """The agent or node that made it has failed, so a second attempt would not know of it."""
        if not self.in_doubt and (self.idempotent or self.came_to == "ok"):
            left = replace(self._keyed_doubt(), only_key=None if self.idempotent else True)
            self.core.doubt(replace(left, within=within, place=None))

    def leave_inner_keys(self, within: str) -> None:
        for call in self._inner or ():
            call.leave_key(within)

    def _keyed_doubt(self) -> Doubt:
        if self.entry and not self.entry.key:
            self.entry.know_as(self.idempotency_key)
        return self.as_doubt()

    def settle(self) -> None:
        """It is known which way it went."""
        self.in_doubt = False
        if self.core.doubts:
            self.core.settle(self.idempotency_key)

    def _around(self) -> Iterator[Doubtable]:
        return (e for e in self.lineage() if isinstance(e, Doubtable) and e is not self)

    def _note_inner(self, call: Doubtable) -> None:
        self._inner = self._inner or []
        self._inner.append(call)
