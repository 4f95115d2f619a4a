"""The command that grades a definition on a set of cases: eval."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from rich import progress

from haltwise import evals
from haltwise.cli import options
from haltwise.cli.command import command
from haltwise.cli.exits import Exit
from haltwise.cli.target import Target
from haltwise.cli.terminal import Channel, Terminal
from haltwise.engine.interrupts import Approve, Decision, Interrupt, Reject


@command("eval")
@click.argument("target")
@click.argument("cases")
@click.option("--repeats", type=int, metavar="N", default=1, help="Runs of each case.")
@click.option("--concurrency", type=int, metavar="N", default=4, help="Runs at once: 4 by default.")
@click.option(
    "--min-pass-rate",
    type=click.FloatRange(0, 1),
    metavar="SHARE",
    default=1,
    help="Fail below this share. By default every run must pass.",
)
@click.option("--judge", metavar="MODEL", help="The model that grades the cases' rubrics.")
@click.option("--user", metavar="MODEL", help="The model that plays the cases' users.")
@options.llm
@options.context
@click.option("-y", "--yes", is_flag=True, help="Approve each call. Otherwise a pause fails.")
@click.option(
    "--if-paused",
    metavar="NAME",
    default="raise",
    help='What a message does to a pause: "reject", or the name of a function that decides.',
)
@options.limits
def evaluate(
    terminal: Terminal,
    target: str,
    cases: str,
    repeats: int,
    concurrency: int,
    min_pass_rate: float,
    judge: str | None,
    user: str | None,
    llm: str | None,
    context: str | None,
    yes: bool,
    if_paused: str,
    as_json: bool,
    **flags: Any,
) -> Exit:
    """Run the cases of a JSON Lines file, and grade them.

    The budgets are for the whole set, and --max-turns is for each message.
    """
    loaded = Target.load(target)
    found = evals.load_cases(cases, judge_llm=loaded.model(judge), user_llm=loaded.model(user))
    settings = options.take_limits(flags, loaded.definition)
    settings |= {"repeats": repeats, "concurrency": concurrency, "llm": loaded.model(llm)}
    settings |= {"context": loaded.context(context), "answer": _approve if yes else None}
    is_named = if_paused not in ("raise", "reject")
    settings["if_paused"] = loaded.lookup(if_paused) if is_named else if_paused
    ended: list[evals.Trial] = []
    try:
        with _progress(terminal.err, len(found) * repeats, ended) as on_trial:
            report = asyncio.run(
                evals.evaluate(loaded.definition, found, on_trial=on_trial, **settings)
            )
    except KeyboardInterrupt:
        terminal.err.say(("interrupted", "bold yellow"), ". These runs had ended:")
        report, code = evals.EvalReport(loaded.definition.name, ended), Exit.INTERRUPTED
    else:
        passed = (report.total.rate or 0) >= min_pass_rate
        code = Exit.LIMIT if report.total.unrun else Exit.OK if passed else Exit.FAILED
    if as_json:
        terminal.json(report.to_json())
    else:
        terminal.out.say(str(report))
    return code


def _approve(asked: Interrupt) -> Decision | None:
    """A call in doubt stays open: to reject it is to say that it had no effect."""
    if asked.kind == "unknown":
        return None
    return Approve() if asked.kind == "approval" else Reject()


@contextmanager
def _progress(err: Channel, total: int, ended: list[evals.Trial]) -> Iterator[Callable[..., None]]:
    """Gives the function that adds a trial to `ended`. Only a terminal gets the bar."""
    outcomes: Counter[str] = Counter()
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}"),
        console=err.console,
        transient=True,
        disable=not err.stream.isatty(),
    )
    task = bar.add_task("", total=total)

    def advance(trial: evals.Trial) -> None:
        ended.append(trial)
        outcomes[trial.outcome] += 1
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
        bar.update(task, advance=1, description=counts)

    with bar:
        yield advance
