"""The commands on stored threads: threads and trace. Only `check` imports the user's code."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click

from haltwise.budgets import display
from haltwise.budgets.errors import describe
from haltwise.budgets.escapes import printable
from haltwise.cli import options, wording
from haltwise.cli.command import command
from haltwise.cli.exits import Exit
from haltwise.cli.finding import list_threads, prune
from haltwise.cli.store import last_open_prompt, open_store, read_thread, require_threads
from haltwise.cli.terminal import Channel, Terminal
from haltwise.engine.items import MessageItem, RunItem, ToolResultItem
from haltwise.engine.journal.codec import dump_error
from haltwise.engine.journal.thread import StoredPrompt, Thread
from haltwise.engine.options import Options
from haltwise.withdrawn import without_blocked


@command()
@click.argument("thread", required=False)
@options.db
def show(terminal: Terminal, thread: str | None, db: str, as_json: bool) -> Exit:
    """Show a thread's conversation. By default, the latest's."""
    thread_id, stored = asyncio.run(read_thread(open_store(db), thread))
    if as_json:
        prompts = [
            _ending_json(each) | {"items": [*map(wording.item_json, (*each.prompt, *each.items))]}
            for each in map(without_blocked, stored.prompts)
        ]
        terminal.json({"thread_id": thread_id, "prompts": prompts})
        return Exit.OK
    for prompt in _under_headings(terminal, thread_id, stored):
        _items(terminal.out, (*prompt.prompt, *prompt.items), ())
        said = prompt.items[-1] if prompt.items else None
        output = wording.output(prompt.output)
        if output and not (isinstance(said, MessageItem) and said.text == output):
            terminal.out.say(("output", "bold"), "\n", wording.indented(output))
        _ending(terminal.out, prompt)
    return Exit.OK


@command()
@click.argument("threads", metavar="THREAD...", nargs=-1, required=True)
@options.db
@click.option("-y", "--yes", is_flag=True, help="Do not ask first on a terminal.")
def delete(terminal: Terminal, threads: Sequence[str], db: str, yes: bool, as_json: bool) -> Exit:
    """Delete threads for good."""
    store, wanted = open_store(db), list(dict.fromkeys(threads))
    asyncio.run(require_threads(store, wanted))
    question = f"Delete {display.count(len(wanted), 'thread')}?"
    if terminal.interactive and not yes and terminal.choose(question, "yes", "no") != "yes":
        return Exit.FAILED
    for each in wanted:
        asyncio.run(store.delete(each))
        terminal.err.say(f"Deleted {each}")
    if as_json:
        terminal.json({"deleted": wanted})
    return Exit.OK


@command()
@click.argument("thread")
@options.db
def abandon(terminal: Terminal, thread: str, db: str, as_json: bool) -> Exit:
    """End a thread's paused or cut-off prompt.

    The thread then takes new ones. It needs no target. No call that waits for approval runs.
    """
    store = open_store(db)
    asyncio.run(require_threads(store, [thread]))
    if prompt := asyncio.run(last_open_prompt(store, thread)):
        asyncio.run(store.abandon(thread))
    if as_json:
        waiting = prompt.interrupts if prompt and prompt.status == "paused" else []
        terminal.json({"thread_id": thread, "abandoned": bool(prompt), "interrupts": waiting})
    elif prompt:
        terminal.err.say(f"Abandoned the last prompt of {thread}")
    else:
        terminal.err.say("The thread has ended, so there is nothing to abandon.")
    return Exit.OK


@command()
@click.argument("target")
@options.llm
@options.context
@options.db
def check(
    terminal: Terminal, target: str, llm: str | None, context: str | None, db: str, as_json: bool
) -> Exit:
    """List the threads that a deploy of TARGET would move or refuse.

    It changes nothing, and runs no model or tool. The exit code is 1 if any would be refused.
    """
    from haltwise.cli.deploying import forecasts  # Late, as no other command here needs the core.
    from haltwise.cli.target import Target

    loaded = Target.load(target)
    given = Options.of(loaded.context(context), llm=loaded.model(llm), _store=open_store(db))
    found = asyncio.run(forecasts(loaded.definition, given))
    changed = [each for each in found if each.outcome != "stays"]
    tally = Counter(each.outcome for each in found)
    if as_json:
        terminal.json({"checked": len(found), "threads": changed})
    else:
        for each in changed:
            colour = "red" if each.outcome == "refused" else "yellow"
            name, why = printable(each.thread_id), printable(each.why)
            terminal.out.say((name, "bold"), "  ", (each.outcome, colour), f"  {why}")
        terminal.err.say(
            f"{display.count(len(found), 'thread')} of {printable(loaded.definition.name)}: "
            f"{tally['moved']:,} would be moved, and {tally['refused']:,} refused."
        )
    return Exit.FAILED if tally["refused"] else Exit.OK


@command()
@click.argument("thread")
@click.option("--to", metavar="ID", help="The new thread's id. By default one is made up.")
@click.option(
    "--prompts",
    type=int,
    metavar="N",
    help="How many to copy, or -1 for all but the last. By default all that have ended.",
)
@options.db
def fork(
    terminal: Terminal, thread: str, to: str | None, prompts: int | None, db: str, as_json: bool
) -> Exit:
    """Copy a thread's first prompts to a new thread, and print its id.

    The two share their claims and doubts, so what may happen once happens in only one of them.
    """
    store = open_store(db)
    asyncio.run(require_threads(store, [thread]))
    made = asyncio.run(store.fork(thread, to, prompts))
    copied = len(asyncio.run(store.read(made)).prompts)
    if as_json:
        terminal.json({"thread_id": made, "forked_from": thread, "prompts": copied})
    else:
        terminal.err.say(f"Copied {display.count(copied, 'prompt')} of {thread} to a new thread:")
        terminal.out.say(made)
    return Exit.OK


class _ListsByDefault(click.Group):
    """A group that runs `list` when no command is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        only_flags = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        return super().parse_args(ctx, ["list", *args] if only_flags else args)


@click.group(
    cls=_ListsByDefault, commands=[list_threads, show, check, fork, abandon, delete, prune]
)
def threads() -> None:
    """Find, show and manage stored threads.

    With no command it is `list`, and takes its filters, as in `haltwise threads --denied --since
    7d`. See `haltwise threads list --help`. Flags such as --db go after the command.
    """


@command()
@click.argument("thread", required=False)
@click.option("--html", metavar="FILE", help="Write a report: one page that needs no network.")
@options.db
def trace(terminal: Terminal, thread: str | None, html: str | None, db: str, as_json: bool) -> Exit:
    """Show each transition and request of a thread. By default, the latest's."""
    thread_id, stored = asyncio.run(read_thread(open_store(db), thread))
    if html:
        from haltwise.report import render

        terminal.save(html, render(stored, thread_id))
    if as_json:
        prompts = [
            _ending_json(each)
            | {"transitions": each.transitions, "ledger": [*map(display.usage_json, each.ledger)]}
            for each in stored.prompts
        ]
        terminal.json({"thread_id": thread_id, "prompts": prompts})
    elif not html:
        for prompt in _under_headings(terminal, thread_id, stored):
            steps = [(e.at, e.path, [wording.request(e)]) for e in prompt.ledger]
            steps += [
                (t.at, t.path, wording.transition(t, phases=True)) for t in prompt.transitions
            ]
            for at, path, spans in sorted(steps, key=lambda step: step[0]):
                terminal.out.say((f"{at:8.3f} s  ", "dim"), wording.place(path), *spans)
            _ending(terminal.out, prompt)
    return Exit.OK


def _under_headings(terminal: Terminal, thread_id: str, thread: Thread) -> Iterator[StoredPrompt]:
    if not thread.prompts:
        terminal.err.say("The thread has no prompts yet.")
    for number, prompt in enumerate(thread.prompts, 1):
        where = printable(f" · thread {thread_id} · prompt {number}")
        terminal.out.say("\n" * (number > 1), (printable(prompt.target), "bold"), (where, "dim"))
        yield without_blocked(prompt)


def _items(out: Channel, items: Sequence[RunItem], under: tuple[str, ...]) -> None:
    place = wording.place(("", *under))
    for item in items:
        if isinstance(item, MessageItem):
            speaker = printable("user" if item.role == "user" else item.agent)
            out.say(place, (speaker, "bold"), "\n", wording.indented(item.text))
            continue
        if isinstance(item, ToolResultItem):
            _items(out, item.nested, (*under, item.name))
        out.say(place, *wording.item(item, None))


def _ending(out: Channel, prompt: StoredPrompt) -> None:
    if prompt.status == "interrupted":
        out.say(wording.status(prompt.status), ": it is running, or was cut off.")
        return
    tokens = sum(entry.total_tokens for entry in prompt.ledger)
    counts = [(prompt.turns, "turn"), (prompt.tool_calls, "tool call"), (tokens, "token")]
    out.say(wording.status(prompt.status), *((f" · {display.count(*c)}", "dim") for c in counts))
    causes = len(prompt.errors) - prompt.handled
    for at, error in enumerate(prompt.errors):
        label = "handled" if at >= causes else "also" if at else "error"
        out.say((f"{label}: ", "red"), printable(describe(error)))
    for asked in prompt.interrupts:
        out.say(*wording.interrupt(asked))


def _ending_json(prompt: StoredPrompt) -> dict[str, Any]:
    return {
        "target": prompt.target,
        "status": prompt.status,
        "limits": prompt.limits,
        "output": prompt.output,
        "errors": [dump_error(error) for error in prompt.errors],
        "interrupts": prompt.interrupts,
    }
