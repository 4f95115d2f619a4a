"""The commands that run a definition: run, chat, resume and retry."""

from __future__ import annotations

import asyncio
import json
import mimetypes
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

from haltwise.budgets.config import BudgetConfig
from haltwise.budgets.errors import UsageError
from haltwise.cli import options
from haltwise.cli.command import command
from haltwise.cli.exits import Exit
from haltwise.cli.session import Session
from haltwise.cli.store import how_to_abandon, last_open_prompt, open_store, read_thread
from haltwise.cli.target import Target
from haltwise.cli.terminal import Terminal
from haltwise.engine.checkpointer import Checkpointer
from haltwise.engine.journal.codec import validated
from haltwise.engine.stores.memory import MemoryCheckpointer
from haltwise.providers.items import Document, Image
from haltwise.states.errors import CheckpointError, ThreadConflict
from haltwise.states.graph import Graph
from haltwise.states.policy.catalog import Catalog


@command()
@click.argument("target")
@click.argument("prompt")
@click.option("--attach", metavar="FILE", multiple=True, help="Send an image or a document too.")
@click.option("--input-json", is_flag=True, help="PROMPT is JSON: the input of a graph.")
@options.limits
@options.account
@options.thread
@options.session
def run(
    terminal: Terminal,
    target: str,
    prompt: str,
    attach: Sequence[str],
    input_json: bool,
    thread: str | None,
    start_in: str | None,
    no_store: bool,
    **flags: Any,
) -> Exit:
    """Run an agent, graph or swarm on one prompt.

    TARGET is FILE.py[:NAME] or a spec file. With - as PROMPT, standard input is read.
    """
    loaded = Target.load(target)
    limits = options.take_limits(flags, loaded.definition)
    value = _prompt(sys.stdin.read() if prompt == "-" else prompt, loaded, attach, input_json)
    store = _store(flags["db"], thread, no_store, loaded, limits["budget"])
    session = Session(terminal, loaded, store, thread, **flags)
    with session.opened() as unfinished:
        if unfinished:
            raise session.refuse_unfinished(unfinished)
        return session.start(value, start_in, **limits)


@command()
@click.argument("target")
@options.limits
@options.account
@options.thread
@options.session
def chat(
    terminal: Terminal,
    target: str,
    thread: str | None,
    start_in: str | None,
    no_store: bool,
    **flags: Any,
) -> Exit:
    """Talk with an agent or swarm, a line for each prompt.

    The limits apply to each prompt, and --start-in to the first. Where a call needs the user's own
    confirmation, the next line gives it if that is "yes". /retry goes on after a model error.
    Ctrl-D or /exit leaves.
    """
    loaded = Target.load(target)
    limits = options.take_limits(flags, loaded.definition)
    store = _store(flags["db"], thread, no_store, loaded, limits["budget"]) or MemoryCheckpointer()
    session = Session(terminal, loaded, store, thread, chatting=True, **flags)
    with session.opened() as unfinished:
        endings = [session.resume() if unfinished else Exit.OK]
        lines = _lines(terminal)
        while endings[-1] is not Exit.PAUSED and (line := next(lines, "/exit").strip()) != "/exit":
            if line == "/retry":
                endings.append(_retry_in_chat(terminal, session))
            elif line:
                endings.append(session.start(_prompt(line, loaded, (), False), start_in, **limits))
                start_in = None
        if session.unconfirmed:
            session.say_how_to_go_on(session.unconfirmed[0])
            return Exit.PAUSED
    # A person has seen each failure, but a script learns of one only from the code.
    first_failure = Exit.OK if terminal.interactive else next(filter(None, endings), Exit.OK)
    return Exit.PAUSED if endings[-1] is Exit.PAUSED else first_failure


@command()
@click.argument("target")
@click.argument("thread")
@options.session
def resume(terminal: Terminal, target: str, thread: str, **flags: Any) -> Exit:
    """Go on with a thread that was paused or cut off.

    It keeps the limits that it began with. TARGET is needed because a store never names code.
    """
    store = open_store(flags["db"])
    asyncio.run(read_thread(store, thread))
    try:
        session = Session(terminal, Target.load(target), store, thread, **flags)
        with session.opened() as unfinished:
            if not unfinished:
                terminal.err.say("The thread has ended, so nothing runs. This was its outcome.")
            return session.resume()
    except (UsageError, CheckpointError) as error:
        # The code may have changed or gone, and then not even --reject can get through.
        if not isinstance(error, ThreadConflict) and asyncio.run(last_open_prompt(store, thread)):
            error.add_note(how_to_abandon(thread, flags["db"]))
        raise


@command()
@click.argument("target")
@click.argument("thread")
@options.session
def retry(terminal: Terminal, target: str, thread: str, **flags: Any) -> Exit:
    """Go on with a prompt that failed on a model error.

    The request that failed is sent again. No tool runs twice, and the prompt keeps its limits.
    """
    store = open_store(flags["db"])
    asyncio.run(read_thread(store, thread))
    session = Session(terminal, Target.load(target), store, thread, **flags)
    with session.opened():
        return session.retry()


def _retry_in_chat(terminal: Terminal, session: Session) -> Exit:
    try:
        return session.retry()
    except CheckpointError as error:
        terminal.err.say((str(error), "red"))
        return Exit.STORE


def _store(
    db: str, thread: str | None, no_store: bool, target: Target, budget: BudgetConfig | None
) -> Checkpointer | None:
    if no_store and thread is not None:
        raise UsageError("--thread needs a store. Drop it or --no-store.")
    if no_store and ((budget and budget.accounts) or Catalog.of(target.definition).needs_accounts):
        raise UsageError('Accounts, and keys with scope="store", need a store. Drop --no-store.')
    return None if no_store else open_store(db, create=True)


def _prompt(text: str, target: Target, attach: Sequence[str], is_json: bool) -> Any:
    # Python gives the bytes of an argument that are not text as surrogates, which this refuses.
    if not text.encode().strip():
        raise UsageError("The prompt is empty.")
    if not is_json:
        return [text, *map(_attachment, attach)] if attach else text
    if attach or not isinstance(target.definition, Graph):
        raise UsageError("--input-json is for a graph's input, and does not go with --attach.")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"With --input-json the prompt must be JSON: {error}.") from None
    return validated(value, target.definition.input_type, "The input", False)


def _attachment(path: str) -> Image | Document:
    media_type = mimetypes.guess_type(path)[0]
    if media_type is None:
        raise UsageError(f"--attach {path}: its name does not tell its type, as .png or .pdf does.")
    return (Image if media_type.startswith("image/") else Document).from_file(path, media_type)


def _lines(terminal: Terminal) -> Iterator[str]:
    if not terminal.interactive:
        yield from sys.stdin
        return
    terminal.err.say(("Ctrl-D or /exit leaves.", "dim"))
    while True:
        try:
            yield terminal.ask("> ")
        except EOFError:
            return
