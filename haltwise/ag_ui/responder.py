"""One request, from reading its thread to its last event.

Each step runs only if the thread shows that it has yet to happen. So any request can be sent again,
to any process: it takes up what was cut off, and otherwise gets what came of it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from ag_ui import core as ui

from haltwise.ag_ui.access import Access
from haltwise.ag_ui.client import Client
from haltwise.ag_ui.errors import Refusal, code_of, run_error
from haltwise.ag_ui.incoming import RunInput, decision_of, prompt_of
from haltwise.ag_ui.live import Translator
from haltwise.ag_ui.outbox import Outbox
from haltwise.ag_ui.transcript import Ids, Transcript, View
from haltwise.budgets.errors import UsageError
from haltwise.engine.checkpointer import Checkpointer
from haltwise.engine.core.answers import IfPaused
from haltwise.engine.driver.launch import Launch, launch, relaunch
from haltwise.engine.driver.recent import RecentThreads
from haltwise.engine.interrupts import Answer, Decision, Interrupt
from haltwise.engine.journal.records import interrupts_in
from haltwise.engine.journal.thread import Thread
from haltwise.engine.stream import RunStream
from haltwise.states.definition import Definition
from haltwise.states.errors import CheckpointError, ThreadConflict

POLL = 0.25
"""Seconds between looks at a thread that another request is running."""


@dataclass(frozen=True, slots=True)
class Service:
    """What the requests of one app share.

    Attributes:
        options: Those of every run and resume.
        running: By thread: the runs of this process, each with the id of its message.
    """

    view: View
    store: Checkpointer
    options: dict[str, Any]
    max_turns: int | None
    if_paused: IfPaused
    running: dict[str, tuple[str | None, RunStream[Any]]] = field(default_factory=dict)
    recent: RecentThreads = field(default_factory=RecentThreads)


class Responder:
    """The handler of one request, which runs what it asks for and sends the events."""

    _thread: Thread
    _transcript: Transcript
    _has_run = _retries = _message_answers = False

    def __init__(self, service: Service, access: Access, given: RunInput, outbox: Outbox) -> None:
        self._service, self._access, self._given, self._outbox = service, access, given, outbox
        self._target, self._message = service.view.target, given.newest
        self._message_id = self._message["id"] if self._message else None
        self._stops = given.asks_to("stop")
        self._client = Client(given.messages, outbox.put)
        self._options: Any = service.options | {
            "checkpointer": service.store,
            "thread_id": access.thread_id,
            "context": access.context,
            "raise_on_error": False,
            "parent": None,
        }

    async def run(self) -> None:
        given, send = self._given, self._outbox.put
        names: Any = {"thread_id": given.thread_id, "run_id": given.run_id}
        send(ui.RunStartedEvent(**names, protocol_version=ui.PROTOCOL_VERSION))
        try:
            await self._catch_up()
            send(self._ending(ui.RunFinishedEvent(**names)))
        except Refusal as refusal:
            send(run_error(refusal.code))
        except Exception:
            send(run_error("failed"))
            raise

    async def _read(self) -> None:
        service, thread_id = self._service, self._access.thread_id
        self._thread = thread = service.recent.read(
            thread_id, await service.store.follow(thread_id)
        )
        if thread.prompts and thread.prompts[-1].target != self._target.name:
            raise Refusal("forbidden")  # Its guardrails are not this target's.
        self._transcript = Transcript(service.view, thread)

    async def _catch_up(self) -> None:
        await self._read()
        if self._stops:
            self._require_user()
            if running := self._service.running.get(self._access.thread_id):
                running[1].cancel()
        elif self._given.asks_to("retry") and not self._is_new:
            self._require_user()
            self._retries = self._status == "failed"
        if self._is_cut_off and not self._is_new:
            self._bring_up_to_date()  # A reloaded page has something to show while it waits.
        while not await self._try_steps():
            if self._outbox.is_gone:
                return
            await anyio.sleep(POLL)
            await self._read()

    async def _try_steps(self) -> bool:
        """False if another request has the thread, and this one should wait for it."""
        try:
            await self._steps()
        except ThreadConflict:
            await self._read()
            sent, _ = self._service.running.get(self._access.thread_id, (None, None))
            if self._is_new and self._message_id != sent:
                raise Refusal("paused" if self._thread.interrupts else "busy") from None
            return False
        return True

    async def _steps(self) -> None:
        if self._is_new:
            self._prompt()  # A bad message is refused before anything runs.
        if self._is_cut_off and self._stops:
            await self._service.store.abandon(self._access.thread_id)
            await self._read()
        elif self._is_cut_off:
            await self._resume({})
        if answers := self._answers():
            await self._answer(answers)
        if self._retries:
            self._retries = False  # If the engine refuses it, the failure stands.
            await self._resume({}, retries=True)
        if self._is_new:
            await self._ask()

    @property
    def _status(self) -> str | None:
        return self._thread.prompts[-1].status if self._thread.prompts else None

    @property
    def _is_cut_off(self) -> bool:
        """Or else it is running, which only an attempt to resume it can tell."""
        return self._status == "interrupted"

    @property
    def _is_new(self) -> bool:
        name = self._message_id
        if name is None or self._stops or not self._given.awaits_reply:
            return False
        # The thread knows a message that was blocked, and the transcript one that had no id.
        return not (self._thread.find(name) or self._transcript.has(name))

    def _require_user(self) -> None:
        if not self._access.is_user:
            raise Refusal("forbidden")

    def _prompt(self) -> Any:
        assert self._message
        self._require_user()
        return prompt_of(self._message)

    def _answers(self) -> dict[str, Decision]:
        """Those to interrupts that are open. The first answer to an interrupt stands."""
        waiting = {each.id: each for each in self._thread.interrupts}
        answers, closed = {}, set()
        for entry in self._given.resume or ():
            if (asked := waiting.get(entry.interrupt_id)) is None:
                closed.add(entry.interrupt_id)
            elif not self._access.owns(asked):
                raise Refusal("forbidden")
            elif asked.id in answers:
                raise Refusal("invalid_answer")
            else:
                answers[asked.id] = decision_of(entry, asked)
        for prompt in reversed(self._thread.prompts):
            if closed:
                closed -= {each.id for each in interrupts_in(prompt.read())}
        if closed:
            raise Refusal("invalid_answer")
        return answers

    async def _answer(self, answers: dict[str, Decision]) -> None:
        try:
            await self._resume(answers)
        except UsageError:
            await self._resume({})  # This raises too if the mistake is the application's.
            raise Refusal("invalid_answer") from None

    async def _resume(self, answers: dict[str, Decision], *, retries: bool = False) -> None:
        call = relaunch(self._target, answers, self._options, retries=retries)
        await self._drive(call, self._transcript.ids)

    async def _ask(self) -> None:
        assert self._message_id is not None
        service, ids = self._service, Ids(self._message_id)
        options = self._options | {"prompt_id": self._message_id, "budget": self._access.budget}
        # A message cannot be the answer to a pause that came after it was written.
        if self._thread.interrupts and not self._has_run:
            options["if_paused"] = service.if_paused
            if callable(service.if_paused):  # The paused prompt may go on.
                options["if_paused"] = partial(self._decide, service.if_paused)
                ids = self._transcript.ids
        call = launch(Definition, self._target, self._prompt(), options, service.max_turns)
        try:
            await self._drive(call, ids)
        except UsageError:
            if self._message_answers:  # Its text is not of the type that the question takes.
                raise Refusal("invalid_answer") from None
            raise

    def _decide(self, if_paused: Callable[..., Any], asked: Interrupt, message: Any) -> Any:
        decision = if_paused(asked, message)
        self._message_answers |= isinstance(decision, Answer)
        return decision

    async def _drive(self, call: Launch, ids: Ids) -> None:
        running, thread_id = self._service.running, self._access.thread_id
        live = Translator(self._service.view, ids, self._client.send)
        async with RunStream[Any](call) as stream:
            running[thread_id] = own = call.options.prompt_id, stream
            try:
                async for event in stream:
                    live.take(event)
            finally:
                live.close()
                if running.get(thread_id) is own:
                    del running[thread_id]
        if isinstance(error := stream.result.error, CheckpointError):
            raise error
        self._has_run = True
        await self._read()

    def _bring_up_to_date(self) -> None:
        send = self._client.end_run if self._has_run else self._client.send_snapshot
        send(self._transcript.messages)
        self._outbox.put(ui.StateSnapshotEvent(snapshot=self._transcript.state))

    def _ending(self, finished: ui.RunFinishedEvent) -> ui.BaseEvent:
        self._bring_up_to_date()
        thread = self._thread
        if own := [each for each in thread.interrupts if self._access.owns(each)]:
            calls = self._transcript.ids.waiting_at(thread.interrupts)
            interrupts = [self._transcript.interrupt(each, calls.get(each.id)) for each in own]
            finished.outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
            return finished
        prompt = thread.find(self._message_id)
        if prompt is None and thread.prompts and (self._given.resume or self._has_run):
            prompt = thread.prompts[-1]
        if prompt and prompt.status == "failed":
            return run_error(code_of(prompt.errors[0]))
        if prompt and prompt.status == "cancelled":
            finished.outcome = ui.RunFinishedCancelledOutcome()
        else:
            finished.outcome = ui.RunFinishedSuccessOutcome()
            finished.result = prompt and prompt.output
        return finished
