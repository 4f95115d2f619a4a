"""Flags that several commands take."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import fields
from decimal import Decimal
from functools import reduce
from typing import Any

import click

from haltwise.budgets.config import DEFAULT_MAX_TURNS, Account, BudgetConfig
from haltwise.budgets.errors import UsageError
from haltwise.states.agent import Agent
from haltwise.states.definition import Definition

Decorator = Callable[[Any], Any]

DEFAULT_DB = os.path.join(".haltwise", "threads.db")
DB_VARIABLE = "HALTWISE_DB"
_ACCOUNT = r"(.+)=(?:([0-9]*\.?[0-9]+)usd|([0-9]{1,30})tokens)(?:/(hour|day|month))?"


def _together(*flags: Decorator) -> Decorator:
    return lambda function: reduce(lambda made, flag: flag(made), reversed(flags), function)


limits = _together(
    click.option(
        "--max-turns",
        type=int,
        metavar="N",
        help=f"Model steps under an agent: {DEFAULT_MAX_TURNS} by default.",
    ),
    click.option("--cost-budget", type=float, metavar="USD", help="US dollars."),
    click.option("--token-budget", type=int, metavar="N", help="Input and output tokens."),
    click.option("--turn-budget", type=int, metavar="N", help="Model steps under any target."),
    click.option("--tool-call-budget", type=int, metavar="N", help="Tool calls."),
    click.option("--time-budget", type=float, metavar="S", help="Seconds, not counting pauses."),
    click.option("--repeat-budget", type=int, metavar="N", help="Repeats of a call and result."),
)

account = click.option(
    "--account",
    metavar="NAME=LIMIT[/PER]",
    multiple=True,
    help="A ceiling that runs share, as in tenant:42=5usd/day or chat=20000tokens.",
)

llm = click.option(
    "--llm", metavar="MODEL", help="In place of every model: local, PROVIDER:MODEL or FILE.py:NAME."
)

context = click.option(
    "--context",
    metavar="NAME",
    help="The object to pass as ctx.context: a name in TARGET's file, or FILE.py:NAME.",
)

db = click.option(
    "--db",
    metavar="PATH|DSN",
    envvar=DB_VARIABLE,
    default=DEFAULT_DB,
    show_envvar=True,
    help=f"A SQLite file or a postgresql:// URL. By default {DEFAULT_DB}.",
)

rules = click.option(
    "--rules",
    metavar="NAME",
    help="A list of rules, in place of TARGET's own: a name in its file, or FILE.py:NAME.",
)

session = _together(
    llm,
    context,
    db,
    click.option(
        "--approve",
        metavar="WHAT[=JSON]",
        multiple=True,
        help="Approve each call of this tool, or the request with this id. JSON changes arguments.",
    ),
    click.option("--reject", metavar="WHAT[=REASON]", multiple=True, help="Reject likewise."),
    click.option(
        "--answer",
        metavar="WHAT=VALUE",
        multiple=True,
        help="Answer one question of this tool or node, or with this id.",
    ),
    click.option("-y", "--yes", is_flag=True, help="Approve each call that no --reject names."),
    click.option("--no-input", is_flag=True, help="Pause in place of asking on the terminal."),
    click.option("-v", "--verbose", is_flag=True, help="Show each phase and request, uncut."),
    click.option("-q", "--quiet", is_flag=True, help="Show only the output, or what went wrong."),
)

thread = _together(
    click.option("--thread", metavar="ID", help="Go on with this thread, or begin it."),
    click.option(
        "--start-in", metavar="STATE", help="Begin in this state, wherever the thread is."
    ),
    click.option("--no-store", is_flag=True, help="Keep no thread. It cannot be resumed."),
)


def take_limits(flags: dict[str, Any], target: Definition) -> dict[str, Any]:
    """Remove the flags of `limits`, and give them as the `max_turns` and `budget` of a call."""
    if flags["max_turns"] is not None and not isinstance(target, Agent):
        raise UsageError("--max-turns is for an agent. For a graph or swarm, use --turn-budget.")
    given = {each.name: flags.pop(each.name) for each in fields(BudgetConfig) if each.name in flags}
    if accounts := flags.pop("account", ()):
        given["accounts"] = [*map(_account, accounts)]
    budget = BudgetConfig(**given) if any(value is not None for value in given.values()) else None
    return {"max_turns": flags.pop("max_turns"), "budget": budget}


def _account(text: str) -> Account:
    found: Any = re.fullmatch(_ACCOUNT, text)
    if not found:
        raise UsageError(
            "--account takes a name and a limit in usd or tokens, then /hour, /day or /month if it "
            f"renews, as in tenant:42=5usd/day or chat=20000tokens. It got {text!r}."
        )
    name, cost, tokens, per = found.groups()
    return Account(name, cost=cost and Decimal(cost), tokens=tokens and int(tokens), per=per)
