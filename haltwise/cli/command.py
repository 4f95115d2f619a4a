"""What every command shares: --json, a terminal, an exit code, and errors with no traceback."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from typing import Any

import click

from haltwise.budgets.errors import HaltwiseError
from haltwise.cli.exits import Exit, exit_for
from haltwise.cli.terminal import Terminal


class Command(click.Command):
    """A command whose function takes a `Terminal` and `as_json`, and returns an `Exit`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."))

    def invoke(self, ctx: click.Context) -> None:
        terminal = Terminal()
        assert self.callback
        try:
            # What the user's own code prints must not end up in a result that a program reads.
            with nullcontext() if sys.stdout.isatty() else redirect_stdout(sys.stderr):
                code = self.callback(terminal, **ctx.params)
        except KeyboardInterrupt:
            terminal.err.say()
            code = Exit.INTERRUPTED
        except (click.ClickException, BrokenPipeError):
            raise
        except (Exception, SystemExit) as error:
            code = _report(terminal, error, ctx.params["as_json"])
        ctx.exit(code)


def command(name: str | None = None) -> Callable[[Callable[..., Exit]], Command]:
    return click.command(name, cls=Command)


def show_traceback(terminal: Terminal, error: BaseException, *, always: bool = False) -> None:
    if always or os.environ.get("HALTWISE_TRACEBACK"):
        terminal.err.say(*traceback.format_exception(error), end="")


def _report(terminal: Terminal, error: BaseException, as_json: bool) -> Exit:
    from haltwise.spec.code import explain, users_line  # Late, as it brings the checker's rules.

    if users_line(error):
        message, code = explain(error), Exit.FAILED if isinstance(error, SystemExit) else Exit.USAGE
    elif isinstance(error, SystemExit):
        raise error
    elif isinstance(error, HaltwiseError):
        message, code = str(error), exit_for(error)
    elif isinstance(error, UnicodeError):
        message, code = f"The input is not valid text: {error}.", Exit.USAGE
    elif isinstance(error, OSError) and error.filename:
        message, code = f"{error.filename}: {error.strerror}.", Exit.USAGE
    else:
        message, code = f"This is a fault in haltwise. {explain(error)}", Exit.BUG
    show_traceback(terminal, error, always=code is Exit.BUG)
    notes = (f"\n{note}" for note in getattr(error, "__notes__", ()))
    terminal.err.say(("error: ", "bold red"), message, *notes)
    if as_json:
        terminal.json({"error": {"type": type(error).__name__, "message": message}})
    return code
