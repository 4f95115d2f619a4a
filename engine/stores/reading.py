"""Reading a thread's records from its rows, and fetching only the new rows of a long one."""

from __future__ import annotations

import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from haltwise.engine.journal.records import damaged
from haltwise.engine.listing import number_of
from haltwise.engine.stores.connection import Connection
from haltwise.states.errors import CheckpointError

LONG = 32_000
"""Characters. A shorter thread is read, and so checked, whole at each claim."""
MAX_CHARACTERS = 16_000_000
"""Of all the threads that one connection keeps."""
TRUSTED = 60
"""Seconds after which a kept thread is read whole again, so that damage to old rows is found."""

# One statement, so that it sees one moment of a thread that is being written.
_READ = """
    SELECT -1, name, records, checksum FROM haltwise_threads WHERE id = ?
    UNION ALL SELECT position, lines, NULL, NULL FROM haltwise_records
    WHERE thread = ? AND position >= ? ORDER BY 1
"""


@dataclass(slots=True)
class Contents:
    """A thread's records, with the checksum and the size of their lines.

    Attributes:
        checked: When all of its rows were last read, on the monotonic clock.
    """

    records: list[str] = field(default_factory=list)
    checksum: int = 0
    characters: int = 0
    checked: float = field(default_factory=time.monotonic)

    def add(self, records: Sequence[str], characters: int, checksum: int) -> None:
        self.records += records
        self.characters += characters
        self.checksum = checksum


class Reader:
    """The reader of one connection, which keeps the long threads that it has held lately."""

    def __init__(self, connection: Connection) -> None:
        self._db = connection
        self._kept: dict[str, Contents] = {}
        self._characters = 0

    def read(self, name: str) -> Contents:
        """Every row is checked. Damage that is found here is found by the next claim too."""
        try:
            return self._read_on(name, Contents())
        except CheckpointError:
            self.forget(name)
            raise

    def take(self, name: str) -> Contents:
        """For a claim, which may add to the contents and gives them back with `keep`."""
        if (kept := self.forget(name)) and time.monotonic() - kept.checked < TRUSTED:
            with suppress(CheckpointError):  # It may have been deleted, and begun again.
                return self._read_on(name, kept)
        return self.read(name)

    def keep(self, name: str, contents: Contents) -> None:
        self.forget(name)
        if contents.characters >= LONG:
            self._kept[name] = contents
            self._characters += contents.characters
            while self._characters > MAX_CHARACTERS and len(self._kept) > 1:
                self.forget(next(iter(self._kept)))

    def forget(self, name: str) -> Contents | None:
        if kept := self._kept.pop(name, None):
            self._characters -= kept.characters
        return kept

    def _read_on(self, name: str, known: Contents) -> Contents:
        key = number_of(name)
        rows = self._db.query(_READ, key, key, len(known.records))
        if not (rows or known.records):
            return Contents()
        texts = [row[1] for row in rows[1:]]
        if not rows or rows[0][:2] != (-1, name) or not all(isinstance(t, str) for t in texts):
            raise damaged(f"a row of {name!r} is missing or has been changed")
        _, _, length, checksum = rows[0]
        text = "".join(texts)
        known.add(text.split("\n")[:-1], len(text), zlib.crc32(text.encode(), known.checksum))
        if len(known.records) != length:
            raise damaged(f"{name!r} should have {length!r} records, and has {len(known.records)}")
        if known.checksum != checksum:
            raise damaged(f"the records of {name!r} do not match their checksum")
        return known
