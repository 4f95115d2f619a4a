"""Deciding what a paused run asks: from flags, or by asking on the terminal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.budgets.escapes import printable
from haltwise.cli import wording
from haltwise.cli.terminal import Terminal
from haltwise.engine.interrupts import Answer, Approve, Decision, Interrupt, Reject
from haltwise.states.contents import all_tools, own_nodes
from haltwise.states.definition import Definition
from haltwise.states.names import suggest


class DecisionFlags:
    """The decisions given as flags. Each names a tool or node, or one request by its id."""

    def __init__(
        self, approve: Sequence[str], reject: Sequence[str], answer: Sequence[str], yes: bool
    ) -> None:
        if bare := [each for each in answer if "=" not in each]:
            raise UsageError(
                f"--answer takes WHAT=VALUE, with a tool, node or id as WHAT, not {bare[0]!r}."
            )
        self._approved, self._yes = dict(map(_approval, approve)), yes
        self._rejected = dict(each.partition("=")[::2] for each in reject)
        self._answers = [each.partition("=")[::2] for each in answer]
        if both := self._approved.keys() & self._rejected.keys():
            raise UsageError(f"{min(both)!r} is both approved and rejected. Drop one flag.")

    def require_known(self, target: Definition, waiting: Iterable[Interrupt]) -> None:
        """Beside --yes, a misspelt --reject would approve the very call that it was to stop."""
        known = [name for asked in waiting for name in (asked.id, wording.asker(asked))]
        known += [tool.name for tool in all_tools(target)]
        known += [name for each in target.reach for name, _ in own_nodes(each)]
        for name in (*self._approved, *self._rejected, *(name for name, _ in self._answers)):
            if name not in known:
                hint = suggest(name, dict.fromkeys(known))
                raise UsageError(f"{name!r} is not a tool, a node or an open request. {hint}")

    def decide(self, waiting: Sequence[Interrupt]) -> dict[str, Decision]:
        """All the verdicts that apply or else one answer, which can then be refused by itself."""
        verdicts = {asked.id: given for asked in waiting if (given := self._verdict(asked))}
        if verdicts:
            return verdicts
        for asked in waiting:
            if answer := self._answer(asked):
                self._answers.remove(answer)  # Code that asks until it is satisfied must halt.
                return {asked.id: Answer(answer[1])}
        return {}

    def _verdict(self, asked: Interrupt) -> Decision | None:
        if any(what == asked.id for what, _ in self._answers):
            return None
        for name in _names(asked):
            if name in self._rejected:
                return Reject(self._rejected[name])
            if name in self._approved and (name == asked.id or asked.kind == "approval"):
                changes = self._approved[name]
                return Approve({**(asked.arguments or {}), **changes} if changes else None)
        return Approve() if self._yes and asked.kind == "approval" else None

    def _answer(self, asked: Interrupt) -> tuple[str, str] | None:
        names = (asked.id,) if asked.kind == "approval" else _names(asked)
        return next((each for name in names for each in self._answers if each[0] == name), None)


def _approval(flag: str) -> tuple[str, dict[str, Any]]:
    """What --approve names, and the arguments that it changes."""
    what, corrects, text = flag.partition("=")
    changes = _parsed(text) if corrects else {}
    if not isinstance(changes, dict):
        example = '{"amount": 5}'
        raise UsageError(f"After {what}=, --approve takes a JSON object such as {example}.")
    return what, changes


def _parsed(text: str) -> Any:
    """Its value as JSON, or else itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def confirmation(asked: Interrupt, message: Any) -> Decision | None:
    """Only a bare yes confirms: "yes, but not today" goes to the model."""
    if not asked.by_user:
        return None
    return Approve() if str(message).lower().rstrip(".!") in ("y", "yes") else Reject()


def _names(asked: Interrupt) -> tuple[str, ...]:
    """Only someone who has looked can say what a cut-off call did, so that takes its id."""
    return (asked.id,) if asked.kind == "unknown" else (asked.id, wording.asker(asked))


def ask(terminal: Terminal, asked: Interrupt) -> Decision | None:
    """What the person at the terminal decides, or None to leave it open."""
    terminal.err.say(*wording.interrupt(asked))
    try:
        if asked.kind == "question":
            return Answer(terminal.ask("Answer (Ctrl-D for later): "))
        if asked.kind == "approval":
            choice = terminal.choose("Approve?", "yes", "no", "edit", "later")
        else:
            choice = terminal.choose("What now?", "again", "done", "failed", "later")
        if choice == "edit":
            return _corrected(terminal, asked)
        if choice == "done":
            return Answer(terminal.ask("Its result: "))
        if choice in ("no", "failed"):
            return Reject(terminal.ask("Reason (optional): "))
        return Approve() if choice in ("yes", "again") else None
    except EOFError:
        return None


def _corrected(terminal: Terminal, asked: Interrupt) -> Decision | None:
    """The person sees the changed call in full before it is approved."""
    arguments = dict(asked.arguments or {})
    for name, value in arguments.items():
        if typed := terminal.ask(f"{printable(name)} (Enter keeps it): "):
            arguments[name] = typed if isinstance(value, str) else _parsed(typed)
    decision = ask(terminal, replace(asked, arguments=arguments))
    return Approve(arguments) if decision == Approve() else decision
