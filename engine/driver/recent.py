"""The threads that this process has read lately, so that a prompt reads only what is new."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

from haltwise.engine.checkpointer import Checkpointer
from haltwise.engine.journal.thread import Thread

MAX_CHARACTERS = 16_000_000
"""Of all the records that are kept for one store. As objects they take about ten times that."""


class _Read(NamedTuple):
    """A thread, and the lines that it was read from."""

    thread: Thread
    lines: list[str]
    characters: int


class RecentThreads:
    """A cache of threads as they were last read. A later `read` extends the object it gave."""

    def __init__(self) -> None:
        self._threads: dict[str, _Read] = {}
        self._characters = 0
        self._lock = threading.Lock()

    def read(self, thread_id: str, lines: Sequence[str]) -> Thread:
        """What is kept is used only if the store still has the very same lines."""
        with self._lock:
            known = self._threads.pop(thread_id, None)
            self._characters -= known.characters if known else 0
        thread, seen, characters = known or _Read(Thread(), [], 0)
        new = lines[len(seen) :]
        seen += new
        if seen != lines:
            thread, seen, characters, new = Thread(), list(lines), 0, lines
        thread.extend(new)
        # Many threads never have a second prompt, and a resume replays all of the first anyway.
        if len(thread.prompts) > 1:
            self._keep(thread_id, _Read(thread, seen, characters + sum(map(len, new))))
        return thread

    def _keep(self, thread_id: str, read: _Read) -> None:
        with self._lock:
            self._threads[thread_id] = read
            self._characters += read.characters
            while self._characters > MAX_CHARACTERS and len(self._threads) > 1:
                self._characters -= self._threads.pop(next(iter(self._threads))).characters


def recent_threads(store: Checkpointer) -> RecentThreads:
    """Those that runs use. Only whoever has a thread's claim may read it here."""
    recent: RecentThreads = vars(store).get("_recent") or vars(store).setdefault(
        "_recent", RecentThreads()
    )
    return recent
