"""The store that --db names."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from haltwise.budgets.errors import UsageError
from haltwise.budgets.escapes import printable
from haltwise.cli.options import DB_VARIABLE, DEFAULT_DB
from haltwise.engine.checkpointer import Checkpointer
from haltwise.engine.journal.thread import ENDED, StoredPrompt, Thread
from haltwise.engine.stores.postgres import PostgresCheckpointer
from haltwise.engine.stores.sql import SQLCheckpointer
from haltwise.engine.stores.sqlite import SQLiteCheckpointer
from haltwise.states.errors import CheckpointError
from haltwise.states.names import suggest

_SUGGESTIONS = 1000
"""How many of the latest threads a mistyped id is compared with."""


def is_dsn(db: str) -> bool:
    """A URL, or keywords as in "host=db dbname=app"."""
    return bool(re.match(r"\s*(postgres(ql)?://|\w+\s*=)", db))


def open_store(db: str, *, create: bool = False) -> SQLCheckpointer:
    if is_dsn(db):
        return PostgresCheckpointer(db.strip())
    if "://" in db:  # The rest may hold a password.
        raise UsageError(
            f"--db takes a SQLite file's path or a postgresql:// URL, not {db.split(':')[0]}://."
        )
    folder = Path(db).parent
    if create and db == DEFAULT_DB and not folder.is_dir():
        try:
            folder.mkdir(0o700, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
        except OSError as error:
            raise CheckpointError(
                f"{folder} cannot be made here ({error.strerror}). Use --db PATH or --no-store."
            ) from None
    elif not create and db != DEFAULT_DB and not os.path.exists(os.path.expanduser(db)):
        raise CheckpointError(f"There is no file {db!r}.")
    return SQLiteCheckpointer(db)


def command_line(command: str, arguments: Sequence[str], db: str, *flags: str) -> str:
    """A command to suggest, on the same store. A DSN is left out, as it may hold a password."""
    if db != os.environ.get(DB_VARIABLE, DEFAULT_DB):
        flags = ("--db", "YOUR_DSN" if is_dsn(db) else db, *flags)
    looks_like_a_flag = any(each.startswith("-") for each in arguments)
    words = [*flags, "--", *arguments] if looks_like_a_flag else [*arguments, *flags]
    return printable(f"haltwise {command} {shlex.join(words)}")


def how_to_abandon(thread_id: str, db: str) -> str:
    command = command_line("threads abandon", [thread_id], db)
    return f"To end its prompt without running any more of it:\n  {command}"


async def last_open_prompt(store: Checkpointer, thread_id: str) -> StoredPrompt | None:
    """The thread's last prompt, unless that has ended."""
    prompts = Thread(await store.records(thread_id)).prompts
    return prompts[-1] if prompts and prompts[-1].status not in ENDED else None


async def read_thread(store: Checkpointer, thread_id: str | None) -> tuple[str, Thread]:
    """That thread, or with None the latest."""
    if thread_id is None:
        if not (latest := await store.threads(limit=1)):
            raise CheckpointError(
                "There are no threads. `haltwise run` makes one, and --db says where."
            )
        thread_id = latest[0].thread_id
    if not (records := await store.records(thread_id)):
        raise await _unknown(store, thread_id)
    return thread_id, Thread(records)


async def require_threads(store: Checkpointer, thread_ids: Iterable[str]) -> None:
    for thread_id in thread_ids:
        missing = False
        with suppress(CheckpointError):  # A damaged thread is there all the same.
            missing = not await store.records(thread_id)
        if missing:
            raise await _unknown(store, thread_id)


async def _unknown(store: Checkpointer, thread_id: str) -> CheckpointError:
    known = [each.thread_id for each in await store.threads(limit=_SUGGESTIONS)]
    return CheckpointError(f"There is no thread {thread_id!r}. {suggest(thread_id, known)}")
