"""How a run ended, for a person or for a program."""

from __future__ import annotations

from typing import Any

from haltwise.budgets import display
from haltwise.budgets.errors import describe
from haltwise.budgets.escapes import printable
from haltwise.cli import wording
from haltwise.cli.command import show_traceback
from haltwise.cli.exits import Exit, exit_for
from haltwise.cli.terminal import Terminal
from haltwise.engine.content import written_out
from haltwise.engine.journal.codec import dump_error
from haltwise.engine.result import RunResult
from haltwise.spec.code import users_line


def exit_code(result: RunResult[Any]) -> Exit:
    if result.error:
        return exit_for(result.error)
    return {"completed": Exit.OK, "paused": Exit.PAUSED}.get(result.status, Exit.FAILED)


def to_json(result: RunResult[Any]) -> dict[str, Any]:
    usage = display.usage_json(result.usage) | {"total_tokens": result.usage.total_tokens}
    return {
        "status": result.status,
        "output": _output_json(result.final_output),
        "thread_id": result.thread_id,
        "agent": result.last_agent and result.last_agent.name,
        "state": result.state,
        "usage": usage,
        "interrupts": result.interrupts,
        "error": result.error and dump_error(result.error),
        "errors": [dump_error(error) for error in result.errors],
        "items": [wording.item_json(item) for item in result.new_items],
        "transitions": result.transitions,
    }


def _output_json(value: Any) -> Any:
    try:
        return written_out(value)
    except ValueError:  # It holds itself, or an int with more digits than Python will read.
        return wording.output(value)


def show(terminal: Terminal, result: RunResult[Any], *, seen: str | None, quiet: bool) -> None:
    """`seen` is the last text that was shown as it came, if any was."""
    say, text = terminal.err.say, wording.output(result.final_output)
    if result.status == "completed":
        shares_screen = terminal.merged and not quiet
        if not (shares_screen and text == seen):
            terminal.out.say(wording.indented(text) if shares_screen else text)
        if quiet:
            return
    state = printable(f" in {result.state}") if result.state else ""
    say(wording.status(result.status), state, (f" · {display.run_usage(result.usage)}", "dim"))
    if result.error:
        cause = result.error.__cause__
        show_traceback(terminal, result.error)
        say(("error: ", "bold red"), wording.indented(describe(result.error)).lstrip())
        if line := cause and users_line(cause):
            say(line)
        for error in result.errors[1:]:
            say(("also: ", "red"), wording.one_line(describe(error)))
    for asked in result.interrupts:
        say(*wording.interrupt(asked))
