"""One command's runs on one thread: started or resumed, answered while paused, and reported."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from haltwise.budgets.config import BudgetConfig
from haltwise.budgets.errors import UsageError
from haltwise.budgets.escapes import printable
from haltwise.cli import answers, outcome
from haltwise.cli.exits import Exit
from haltwise.cli.live import Live
from haltwise.cli.store import command_line, how_to_abandon, last_open_prompt
from haltwise.cli.target import Target
from haltwise.cli.terminal import Terminal
from haltwise.engine.checkpointer import Checkpointer, require_thread_id
from haltwise.engine.driver.launch import Launch, ResumeOptions, launch, relaunch
from haltwise.engine.interrupts import Answer, Decision, Interrupt
from haltwise.engine.journal.thread import StoredPrompt
from haltwise.engine.result import RunResult
from haltwise.engine.stores.memory import MemoryCheckpointer
from haltwise.engine.stream import RunStream
from haltwise.providers.errors import LLMError
from haltwise.states.definition import Definition
from haltwise.states.errors import ThreadConflict

Result = RunResult[Any]


@dataclass(eq=False)
class Session:
    """One command's runs on one thread. The keyword fields are `options.session` and --json.

    Attributes:
        chatting: The user's next line can confirm a call.
        unconfirmed: The confirmations that the next line will decide.
    """

    terminal: Terminal
    target: Target
    store: Checkpointer | None
    thread_id: str | None
    chatting: bool = False
    _: KW_ONLY
    llm: str | None
    context: str | None
    db: str
    approve: Sequence[str]
    reject: Sequence[str]
    answer: Sequence[str]
    yes: bool
    no_input: bool
    verbose: bool
    quiet: bool
    as_json: bool

    # One loop serves every run, because the user's own async clients belong to one.
    _loop: asyncio.Runner = field(init=False, default_factory=asyncio.Runner)

    def __post_init__(self) -> None:
        if self.store and self.thread_id is None:
            self.thread_id = os.urandom(8).hex()
        if self.thread_id is not None:
            require_thread_id(self.thread_id)
        self._flags = answers.DecisionFlags(self.approve, self.reject, self.answer, self.yes)
        self._options = ResumeOptions(
            context=self.target.context(self.context),
            llm=self.target.model(self.llm),
            checkpointer=self.store,
            thread_id=self.thread_id,
            raise_on_error=False,
        )
        self._live: Live | None = None
        self.unconfirmed: Sequence[Interrupt] = ()

    @contextmanager
    def opened(self) -> Iterator[StoredPrompt | None]:
        """Gives the thread's last prompt if that has not ended, and says how to go on at Ctrl-C."""
        with self._loop:
            unfinished = self._unfinished()
            waiting = unfinished.interrupts if unfinished else ()
            self._flags.require_known(self.target.definition, waiting)
            if not (self.quiet or self.as_json):
                thread = f" · thread {self.thread_id}" if self._durable else ""
                name = self.target.definition.name
                self.terminal.err.say((printable(name), "bold"), (thread, "dim"))
            try:
                yield unfinished
            except KeyboardInterrupt:
                self._interrupted()
                raise

    def start(
        self, prompt: Any, start_in: str | None, max_turns: int | None, budget: BudgetConfig | None
    ) -> Exit:
        target = self.target.definition
        options: Any = {**self._options, "budget": budget, "start_in": start_in}
        if self.unconfirmed:
            options["if_paused"] = answers.confirmation
        return self._finish(self._stream(launch(Definition, target, prompt, options, max_turns)))

    def resume(self) -> Exit:
        return self._finish(self._stream(relaunch(self.target.definition, None, self._options)))

    def retry(self) -> Exit:
        call = relaunch(self.target.definition, None, self._options, retries=True)
        return self._finish(self._stream(call))

    def refuse_unfinished(self, prompt: StoredPrompt) -> ThreadConflict:
        why = "is paused" if prompt.status == "paused" else "is running, or was cut off"
        return ThreadConflict(
            f"The thread {self.thread_id!r} {why}. It takes no new prompt until it has ended:\n"
            f"  {self._command('resume')}\n{how_to_abandon(str(self.thread_id), self.db)}"
        )

    @property
    def _durable(self) -> bool:
        return self.store is not None and not isinstance(self.store, MemoryCheckpointer)

    def _unfinished(self) -> StoredPrompt | None:
        if not (self.store and self.thread_id):
            return None
        return self._loop.run(last_open_prompt(self.store, self.thread_id))

    def _stream(self, call: Launch) -> Result:
        """Ctrl-C cancels from outside, which unlike `stream.cancel()` does not end the thread."""
        display = Live(self.terminal.err, verbose=self.verbose, typed=call.prompt)
        live = self._live = None if self.quiet or self.as_json else display

        async def follow() -> Result:
            stream: RunStream[Any] = RunStream(call)
            async with stream:
                async for event in stream:
                    if live:
                        live.show(event)
            return stream.result

        try:
            return self._loop.run(follow())
        finally:
            if live:
                live.end_line()

    def _finish(self, result: Result) -> Exit:
        """A confirmation that waits for the chat's next line does not count as a pause."""
        postponed: set[str] = set()
        in_chat = self.chatting and not self.no_input
        while result.status == "paused":
            if decided := self._flags.decide(result.interrupts):
                result = self._answer(result, decided)
                continue
            to_ask = (each for each in result.interrupts if not (in_chat and each.by_user))
            asked = next((each for each in to_ask if each.id not in postponed), None)
            if asked is None or self.no_input or not self.terminal.interactive:
                break
            decision = answers.ask(self.terminal, asked)
            try:
                result = self._answer(result, {asked.id: decision}) if decision else result
            except UsageError as error:
                self.terminal.err.say((str(error), "red"))
            if decision is None:
                postponed.add(asked.id)
        confirms = in_chat and all(each.by_user for each in result.interrupts)
        self.unconfirmed = result.interrupts if confirms else ()
        self._report(result)
        return Exit.OK if self.unconfirmed else outcome.exit_code(result)

    def _answer(self, paused: Result, decided: Mapping[str, Decision]) -> Result:
        """An answer is text, unless its type refuses that and it can be read as JSON."""
        try:
            return self._stream(relaunch(paused, decided, {"raise_on_error": False}))
        except UsageError as refusal:
            (asked, decision), *_ = decided.items()
            if not isinstance(decision, Answer):
                raise
            try:
                parsed = {asked: Answer(json.loads(decision.value))}
            except (ValueError, RecursionError):
                raise refusal from None
        return self._stream(relaunch(paused, parsed, {"raise_on_error": False}))

    def _report(self, result: Result) -> None:
        if self.as_json:
            thread = {"thread_id": self.thread_id if self._durable else None}
            self.terminal.json(outcome.to_json(result) | thread)
            return
        seen = self._live.last_text if self._live else None
        outcome.show(self.terminal, result, seen=seen, quiet=self.quiet)
        if self.unconfirmed:
            self.terminal.err.say('Say "yes" to go ahead. Anything else turns it down.')
        elif result.status == "paused":
            self.say_how_to_go_on(result.interrupts[0])
        elif isinstance(result.error, LLMError) and (self.chatting or self._durable):
            how = "/retry" if self.chatting else self._command("retry")
            self.terminal.err.say(f"To send the request again:\n  {how}")

    def _interrupted(self) -> None:
        unfinished = self._unfinished() if self._durable else None
        self.terminal.err.say("\n", ("interrupted", "bold yellow"), end="")
        if self.as_json:
            thread_id = self.thread_id if unfinished else None
            self.terminal.json({"status": "interrupted", "thread_id": thread_id})
        if unfinished:
            self.terminal.err.say(f". To go on:\n  {self._command('resume')}", end="")

    def say_how_to_go_on(self, asked: Interrupt) -> None:
        say = self.terminal.err.say
        if not self._durable:
            say("With --no-store it cannot be resumed. Give --approve, --reject or --answer.")
            return
        approve, reject = ("--approve", asked.id), ("--reject", asked.id)
        choices = {
            "approval": [approve, reject],
            "question": [("--answer", f"{asked.id}=VALUE")],
            "unknown": [("--answer", f"{asked.id}=RESULT"), approve, reject],
        }[asked.kind]
        say("To go on:", *(f"\n  {self._command('resume', *choice)}" for choice in choices))

    def _command(self, name: str, *decision: str) -> str:
        given = {"--llm": self.llm, "--context": self.context}
        flags = [word for flag, value in given.items() if value for word in (flag, value)]
        arguments = [self.target.given, str(self.thread_id)]
        return command_line(name, arguments, self.db, *flags, *decision)
