"""Which requests a reply's reasoning may go back in.

It goes only to the protocol, host and model that it came from. Current Claude models also bind
each thinking block to the instructions, the tools and the messages before it, and reject the
request once any of those has changed. A request without the block is accepted. So for such a
model the origin also holds checksums of all that.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from haltwise.providers.items import AssistantMessage, Message


class Origin(NamedTuple):
    """A place in a conversation with one model. `checksum` is None unless the model binds."""

    start: str
    checksum: int | None = None

    @property
    def text(self) -> str:
        """What `Native.origin` holds."""
        return self.start if self.checksum is None else f"{self.start} {self.checksum:x}"

    def bound_to(self, preamble: bytes, messages: Sequence[Message]) -> Origin:
        """This origin, with a checksum of `preamble` and the index from which that has been in use.

        The index keeps a return to an earlier state from bringing that visit's reasoning back. It
        would be billed as input, and a reservation that rests on the last bill has no room for it.
        """
        start = f"{self.start} {zlib.crc32(preamble):x}@"
        last = next((m for m in reversed(messages) if isinstance(m, AssistantMessage)), None)
        if last and last.native and last.native.origin.startswith(start):
            return Origin(last.native.origin.rpartition(" ")[0], 0)
        return Origin(f"{start}{len(messages)}", 0)

    def after(self, sent: bytes | memoryview) -> Origin:
        if self.checksum is None:
            return self
        return Origin(self.start, zlib.crc32(sent, self.checksum))
