"""The awaitable that workflow code uses."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Generator, Mapping
from typing import Any, Generic, NoReturn

from temporalio import workflow
from temporalio.exceptions import is_cancelled_exception

from haltwise.budgets.config import BudgetConfig
from haltwise.budgets.errors import UsageError, describe
from haltwise.engine.checkpointer import require_thread_id
from haltwise.engine.core.answers import IfPaused, decided_by
from haltwise.engine.core.roots import messages_in
from haltwise.engine.driver.launch import RunOptions, launch
from haltwise.engine.events import Event
from haltwise.engine.interrupts import Decision, Interrupt
from haltwise.engine.journal.codec import dump_message
from haltwise.engine.policy.words import typed_text
from haltwise.engine.result import RunResult
from haltwise.engine.run import Handlers, Run
from haltwise.states.agent import Agent, OutputT
from haltwise.states.definition import Definition
from haltwise.states.errors import CallbackError, CheckpointError, ThreadConflict
from haltwise.states.graph import Graph
from haltwise.states.swarm import Swarm
from haltwise.temporal.dispatcher import Dispatcher
from haltwise.temporal.switchboard import Switchboard
from haltwise.temporal.wire import deflate, dump_answers, inflate, load_answers


class WorkflowRun(Generic[OutputT]):
    """A run inside a workflow. Awaiting it performs it, through its pauses, to its `RunResult`.

    The options that `Runner.arun` has mean the same here.

    Args:
        after: The `dump()` of an ended run, to go on with its conversation.
        retry: The `dump()` of a run that failed on a model error, to go on as `Runner.aretry` does.
        thread_id: What `ctx.thread_id` gives. By default it is the workflow's id.
        continue_as_new: Called with the run's state when the history has grown long. It must call
            `workflow.continue_as_new`, and the new execution must pass that state as `resume`.
        resume: If given, the run goes on from it, with the prompt and limits that it began with.
    """

    def __init__(
        self,
        target: Agent[OutputT] | Graph | Swarm,
        prompt: Any,
        *,
        context: Any = None,
        max_turns: int | None = None,
        budget: BudgetConfig | None = None,
        error_handlers: Handlers | None = None,
        on_event: Callable[[Event], object] | None = None,
        raise_on_error: bool = True,
        after: str | None = None,
        retry: str | None = None,
        start_in: str | None = None,
        thread_id: str | None = None,
        continue_as_new: Callable[[str], NoReturn] | None = None,
        resume: str | None = None,
    ) -> None:
        self._board, self._id = Switchboard.current(), workflow.uuid4().hex
        options = RunOptions(
            context=context,
            budget=budget,
            start_in=start_in,
            error_handlers=error_handlers,
            on_event=on_event,
            raise_on_error=raise_on_error,
        )
        self._launch = launch(Definition, target, prompt, options, max_turns)
        start = self._board.registry.dump_call(target, prompt, self._launch.options)
        dumps = {"after": after, "retry": retry, "resume": resume}
        start |= {name: inflate(dump) if dump else "" for name, dump in dumps.items()}
        if thread_id is not None:
            require_thread_id(thread_id)
        start |= {"run": self._id, "thread": thread_id or workflow.info().workflow_id}
        self.dispatcher = Dispatcher(self._board.registry, start)
        self._run: Run[OutputT] = self.dispatcher.replica.run
        self._continue, self._on_event = continue_as_new, on_event
        self._limits = self._board.registry.limits
        self._awaited = self._history_full = False

    @property
    def interrupts(self) -> list[Interrupt]:
        return self._run.interrupts

    @property
    def paused(self) -> bool:
        """Whether it can go no further without an answer."""
        return bool(self.interrupts) and not self._run.running

    def check(self, answers: Mapping[str, Decision]) -> None:
        """Raise what `answer` would, and change nothing: for an update's validator."""
        self._run.check(load_answers(dump_answers(answers)))

    def answer(self, answers: Mapping[str, Decision]) -> None:
        """Take all of `answers` or, if one does not fit, none."""
        self.check(answers)
        self.dispatcher.write("answer", answers=dump_answers(answers))

    def reply(self, message: Any, if_paused: IfPaused) -> bool:
        """Let the user's next message decide the pause, as `if_paused` does for `Runner`.

        True means that the run goes on with it. False means that it has rejected everything: the
        run ends as "cancelled", and the message is the prompt of the next.
        """
        run = self._run
        if not self.paused or if_paused == "raise":
            raise ThreadConflict(
                'A reply needs a paused run, and an if_paused that is not "raise".'
            )
        messages = messages_in(run.target, message)
        said = typed_text(messages) if messages else message
        answers, closes = decided_by(said, run.interrupts, if_paused)
        self.check(answers)
        if closes:
            self.dispatcher.write("close", answers=dump_answers(answers))
        else:
            sent = [*map(dump_message, said.messages if messages else ())]
            self.dispatcher.write("reply", answers=dump_answers(answers), messages=sent)
        return not closes

    def cancel(self) -> None:
        """Stop the run. It ends as "cancelled", with what it had finished."""
        self.dispatcher.write("cancel")

    @property
    def result(self) -> RunResult[OutputT]:
        """Once it has ended, even by the workflow's cancellation, or while it is paused."""
        return self._run.result

    def dump(self) -> str:
        """The conversation so far, as compressed text for `after`."""
        return deflate(self._run.dump())

    def __await__(self) -> Generator[Any, None, RunResult[OutputT]]:
        return self._perform().__await__()

    async def _perform(self) -> RunResult[OutputT]:
        if self._awaited:
            raise UsageError("A WorkflowRun is awaited once. Read its `result`, or make another.")
        self._awaited, self._begun_at = True, workflow.info().get_current_history_length()
        self._board.connect(self._id, self)
        cancelled: asyncio.CancelledError | None = None
        try:
            while True:
                try:
                    await self._drive(may_continue=not cancelled)
                    break
                except asyncio.CancelledError as error:
                    cancelled = error  # It is raised again once the activities have ended.
                    self.cancel()
        finally:
            del self._board.runs[self._id]
        if cancelled:
            raise cancelled
        return self._launch.deliver(self.result)

    async def _drive(self, *, may_continue: bool) -> None:
        dispatcher, run = self.dispatcher, self._run
        while True:
            # This comes first: when a worker evicts the workflow, it is what raises.
            await workflow.wait_condition(lambda: dispatcher.changed)
            dispatcher.settle()
            await self._send_events()
            if run.running:
                self._fail_if_history_is_full()
            if dispatcher.changed:
                continue
            if not (run.running or run.interrupts or dispatcher.activities):
                return
            dispatcher.dispatch(drain=may_continue and self._should_continue())
            if may_continue and self._should_continue() and not dispatcher.activities:
                self._continue_as_new()

    async def _send_events(self) -> None:
        for event in self._run.events():
            try:
                if self._on_event and inspect.isawaitable(told := self._on_event(event)):
                    await told
            except Exception as error:
                if is_cancelled_exception(error):  # How an awaited activity reports cancellation.
                    raise asyncio.CancelledError from error
                self._on_event = None
                self.dispatcher.fail(CallbackError(f"on_event raised {describe(error)}"))

    def _should_continue(self) -> bool:
        """Never while it would cut off other work, nor before this execution has done some."""
        info = workflow.info()
        events = info.get_current_history_length()
        return (
            self._continue is not None
            and (info.is_continue_as_new_suggested() or events >= self._limits.continue_at)
            and events > self._begun_at
            and not self._run.closing
            and len(self._board.runs) == 1
            and workflow.all_handlers_finished()
        )

    def _continue_as_new(self) -> None:
        state, go_on, self._continue = self.dump(), self._continue, None
        if go_on and len(state) <= self._limits.payload_bytes:
            go_on(state)
            self.dispatcher.fail(
                CallbackError("continue_as_new returned. It must call workflow.continue_as_new.")
            )
        self.dispatcher.note_change()

    def _fail_if_history_is_full(self) -> None:
        info, limits = workflow.info(), self._limits
        events, size = info.get_current_history_length(), info.get_current_history_size()
        if not self._history_full and (
            events > limits.history_events or size > limits.history_bytes
        ):
            self._history_full = True
            message = (
                f"The workflow's history has {events:,} events and {size:,} bytes, near Temporal's "
                "limit. Give WorkflowRun continue_as_new, and keep the run's compressed state "
                f"under {limits.payload_bytes:,} bytes."
            )
            self.dispatcher.fail(CheckpointError(message))
