"""The run that a call to `Runner` means: a new prompt, a resume, a reply at a pause or a retry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from haltwise.budgets.errors import UsageError
from haltwise.engine.checkpointer import Checkpointer
from haltwise.engine.core.answers import decided_by
from haltwise.engine.core.roots import messages_in
from haltwise.engine.driver.launch import Answers, Launch
from haltwise.engine.driver.recent import recent_threads
from haltwise.engine.forks import ForkLog
from haltwise.engine.journal.records import encode
from haltwise.engine.journal.retry import retry
from haltwise.engine.journal.thread import Thread
from haltwise.engine.policy.words import typed_text
from haltwise.engine.run import Run
from haltwise.states.errors import ThreadConflict


class Opening(NamedTuple):
    """A run, and the step that it takes once it has its listeners.

    Attributes:
        closes: It is a paused prompt that must end before the call's own can begin.
    """

    run: Run[Any]
    first_step: Callable[[], None]
    closes: bool = False


def in_memory(launch: Launch) -> Opening:
    if launch.answers is None:
        return _new_prompt(launch, None)
    run = launch.take_paused(launch.answers)
    run.go_on_with(launch.options)
    return Opening(run, partial(_resume, run, launch.answers))


async def on_thread(
    launch: Launch, store: Checkpointer, thread_id: str, lines: Sequence[str]
) -> Opening:
    # A retry changes the thread before the store has that change, so it gets one of its own.
    thread = Thread(lines) if launch.retries else recent_threads(store).read(thread_id, lines)
    if launch.retries:
        opening = _retry(launch, thread)
    elif launch.answers is not None:
        run = _restored(launch, thread)
        opening = Opening(run, partial(_resume, run, launch.answers))
    elif thread.find(name := launch.options.prompt_id):
        raise ThreadConflict(f"The thread has had the prompt {name!r} already.")
    elif launch.if_paused != "raise" and thread.interrupts:
        opening = _reply(launch, thread)
    else:
        opening = _new_prompt(launch, thread)
    if thread.fork:
        core = opening.run.core
        core.share_with(ForkLog(store, thread_id, thread.fork, core))
        await core.forks.read()
    return opening


def _new_prompt(launch: Launch, thread: Thread | None) -> Opening:
    run: Run[Any] = Run.prepare(
        launch.target, launch.prompt, launch.options, thread, launch.thread_id
    )
    return Opening(run, run.start)


def _restored(launch: Launch, thread: Thread, unstored: Sequence[str] = ()) -> Run[Any]:
    options = launch.options
    run: Run[Any] = Run.restore(launch.target, options, thread, True, launch.thread_id, unstored)
    if thread.prompts[-1].had_context and options.context is None and not run.machine.finished:
        raise UsageError("This run began with a context, which is not stored. Pass it again.")
    return run


def _resume(run: Run[Any], answers: Answers) -> None:
    run.answer(answers)
    run.recover()


def _retry(launch: Launch, thread: Thread) -> Opening:
    records, finished = retry(thread.to_resume(launch.target.name))
    if len(thread.prompts) <= thread.copied:  # Both would give their calls the same keys.
        raise ThreadConflict(
            "The failed prompt is a copy of another thread's, which alone can retry it. Fork with "
            "prompts=-1, and send the message again."
        )
    thread.extend(lines := [*map(encode, records)])
    run = _restored(launch, thread, lines)
    return Opening(run, partial(run.retry, finished))


def _reply(launch: Launch, thread: Thread) -> Opening:
    run, messages = _restored(launch, thread), messages_in(launch.target, launch.prompt)
    message = typed_text(messages) if messages else launch.prompt
    answers, closes = decided_by(message, run.interrupts, launch.if_paused)

    def first_step() -> None:
        if closes:
            run.close_with(answers)
        else:
            run.take_reply(message.messages if messages else (), answers, launch.options.prompt_id)
        run.recover()

    return Opening(run, first_step, closes)
