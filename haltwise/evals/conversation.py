"""Playing one case: each message in turn, and the pauses between."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio

from haltwise.budgets.errors import describe
from haltwise.engine.driver.launch import RunOptions, launch, relaunch
from haltwise.engine.events import Event, ToolDeniedEvent, ToolStartEvent, TransitionEvent
from haltwise.engine.interrupts import Decision, Interrupt
from haltwise.engine.result import RunResult
from haltwise.evals.case import Case, Exchange, PlayFailed, Sample
from haltwise.evals.pool import Meter
from haltwise.evals.user import next_message, opening, seen
from haltwise.states.agent import Agent
from haltwise.states.definition import Definition
from haltwise.states.errors import GuardrailStop, ThreadConflict


@dataclass(frozen=True, slots=True)
class Setup:
    """The target of an eval, and how each message is run."""

    target: Definition
    max_turns: int | None
    options: RunOptions
    answer: Callable[[Interrupt], Decision | None] | None


class Conversation:
    """One trial's messages to the target. `seconds` is the time that the target took."""

    def __init__(self, setup: Setup, case: Case, context: Any, meter: Meter) -> None:
        self.seconds = 0.0
        self._setup, self._case, self._meter = setup, case, meter
        self._options = setup.options | {"context": context, "on_event": self._note}
        is_chat = bool(case.messages or case.user)
        if is_chat:  # A lone prompt's values need no form that can be stored.
            self._options |= {"checkpointer": meter.store, "thread_id": "eval"}
        self._user_decides = is_chat and setup.options["if_paused"] != "raise"
        self._exchanges: list[Exchange] = []
        self._calls: list[tuple[str, str]] = []
        self._denials: list[ToolDeniedEvent] = []
        self._agent_at: dict[tuple[str, ...], str] = {}

    @property
    def sample(self) -> Sample | None:
        """None if nothing has been said."""
        said = tuple(self._exchanges), tuple(self._calls), tuple(self._denials)
        target, context = self._setup.target, self._options["context"]
        return Sample(self._case, target, context, *said) if self._exchanges else None

    async def play(self, users: Meter) -> None:
        """`users` pays for a model that plays the user. Raises `PlayFailed`."""
        with suppress(ThreadConflict):  # A message that cannot decide a pause is not taken.
            for prompt in self._case.script:
                if not self._takes_a_message():
                    return
                await self._send(prompt)
            if self._case.user:
                await self._chat_with(self._case.user, users)

    async def _chat_with(self, user: Agent[Any], meter: Meter) -> None:
        for sent in range(self._case.max_messages):
            if not self._takes_a_message() or self._has_broken_down():
                return
            heard = seen(self._exchanges[-1]) if sent else opening(self._exchanges)
            message, has_left = await next_message(user, heard, meter, self._options["context"])
            if message:
                await self._send(message)
            elif not self._exchanges:
                raise PlayFailed("user", "it ended the chat before its first message")
            if has_left:
                return

    @property
    def _last(self) -> RunResult[Any] | None:
        return self._exchanges[-1].result if self._exchanges else None

    @property
    def _is_paused(self) -> bool:
        return self._last is not None and self._last.status == "paused"

    def _takes_a_message(self) -> bool:
        return not self._meter.cut_short and (self._user_decides or not self._is_paused)

    def _has_broken_down(self) -> bool:
        """A user may try again after a guardrail's trip. Other errors are not worth paying for."""
        return bool(self._last and not isinstance(self._last.error, GuardrailStop | None))

    async def _send(self, prompt: Any) -> None:
        setup, began = self._setup, anyio.current_time()
        try:
            call = launch(Definition, setup.target, prompt, self._options, setup.max_turns)
            result = await self._meter.run(call)
        except ThreadConflict:
            raise
        except Exception as error:  # A run's own errors are in its result, so it did not begin.
            raise PlayFailed(
                "if_paused" if self._is_paused else "message", describe(error)
            ) from None
        try:
            while answers := self._answers(result):
                result = await self._meter.run(relaunch(result, answers, {"on_event": self._note}))
        except Exception as error:
            raise PlayFailed("answer", describe(error)) from None
        finally:
            self._exchanges.append(Exchange(prompt, result))
            self.seconds += anyio.current_time() - began

    def _answers(self, result: RunResult[Any]) -> dict[str, Decision]:
        answer = self._setup.answer
        if answer is None or result.status != "paused":
            return {}
        for_staff = (i for i in result.interrupts if not (i.by_user and self._user_decides))
        decisions = {asked.id: answer(asked) for asked in for_staff}
        return {asked: each for asked, each in decisions.items() if each is not None}

    def _note(self, event: Event) -> None:
        if isinstance(event, TransitionEvent):
            self._agent_at[event.path] = event.machine
        elif isinstance(event, ToolStartEvent):
            self._calls.append((self._agent_at.get(event.path, ""), event.tool))
        elif isinstance(event, ToolDeniedEvent):
            self._denials.append(event)
