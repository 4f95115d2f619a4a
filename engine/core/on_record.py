"""How a call of a tool or node keeps its entry in the thread's record up to date.

A replay changes no entry. They are read from the journal, and each call that is still under way
afterwards finds its own again.
"""

from __future__ import annotations

from typing import Any

from haltwise.engine.content import readable
from haltwise.engine.core.asking import Guarded
from haltwise.engine.doubts import Doubt
from haltwise.engine.journal.entries import Entry


class OnRecord(Guarded):
    """A frame whose call policies remember.

    Attributes:
        repeats: The call in doubt that this one repeats.
        came_to: The status that its entry would get if it ended now.
        unjournaled: No effect's outcome says how it ended, so a note must.
    """

    repeats: Doubt | None = None
    entry: Entry | None
    came_to: str | None
    unjournaled = False
    _log_read: int | None = None

    def put_on_record(self, entry: Entry) -> None:
        self.entry = entry
        if not self.core.replaying:
            self.core.record.added.append(entry)

    def start_on_record(self) -> None:
        """It takes the place of the call that it repeats."""
        record, self.came_to = self.core.record, "unknown"
        if self.entry:
            if self.repeats and not self.core.replaying:
                record.drop(record.find(self.repeats.key))
            self.entry.start(self.idempotency_key)

    def end_on_record(self, entry: Entry, output: Any) -> None:
        core, status = self.core, self.came_to
        if status:
            entry.end(status, output if status == "ok" else None)
        elif not core.replaying:
            core.record.drop(entry)
        if self.unjournaled and entry.key and core.journal:
            said = {"output": {"value": readable(output)}} if status == "ok" else {}
            core.journal.add("calls", {"key": entry.key, "status": status, **said})

    def rejoin_record(self) -> None:
        if entry := self.entry:
            record = self.core.record
            stored = record.find(entry.key) if entry.key else None
            if stored:
                stored.start(entry.key)
                stored.read_as(entry.given)
                self.entry = stored
            else:
                record.added.append(entry)

    def note_asking(self) -> None:
        """A human is about to be asked whether a call in doubt happened."""
        forks = self.core.forks
        self._log_read = self.core.decide("forks read", lambda: forks and forks.position, rare=True)

    def later_attempt(self, key: str) -> Any:
        """Whether it was run again since then, here or in a fork: None, "ended" or "unknown".

        If it was, a human's "it did not happen" may be out of date.
        """
        core = self.core

        def find() -> str | None:
            entry, settled = core.record.find(key), key not in core.doubts
            here = entry and entry is not self.entry and (settled or entry.status == "running")
            if here or (core.forks and core.forks.has_tried(key, since=self._log_read or 0)):
                return "ended" if settled else "unknown"
            return None

        return core.decide("later attempt", find, rare=True)

    def was_ruled_out(self, key: str) -> bool:
        """Whether a human has since said, at another interrupt, that it did not happen."""
        core = self.core

        def is_gone() -> bool | None:
            return not (key in core.doubts or core.record.find(key)) or None

        return bool(core.decide("ruled out", is_gone, rare=True))

    def decide_doubt(self, key: str, *, happened: bool) -> None:
        """A human has said which way a call in doubt went, and so all that was inside it."""
        core = self.core
        inside = [k for k, d in core.doubts.items() if d.within == key or k.startswith(f"{key}.")]
        for each in () if core.replaying else (*inside, key):
            entry = core.record.find(each)
            if entry and entry is not self.entry and (each == key or entry.status != "ok"):
                if happened:
                    entry.end("withheld")
                else:
                    core.record.drop(entry)
                if core.journal:
                    core.journal.add("calls", {"key": each, "status": entry.status})
            core.settle(each)
