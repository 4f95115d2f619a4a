"""Performing one request, or one call of the user's code. Timeouts are the caller's to keep."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Any

from haltwise.engine.copies import UNCHANGING, IsLazy, copied
from haltwise.engine.driver.accounts import Reservation, metered
from haltwise.engine.driver.sync_calls import in_thread
from haltwise.engine.effects import CallModel, Raised, Returned, RunCode
from haltwise.engine.interrupts import Paused
from haltwise.engine.parent import Parent, is_unfinished
from haltwise.providers.llm import LLM, LLMRequest, LLMResponse, OnText


async def perform(
    effect: CallModel | RunCode,
    parent: Parent | None,
    on_text: OnText | None = None,
    task: object = None,
    reservation: Reservation | None = None,
) -> Returned | Raised:
    """Code needs its `parent`. A request is streamed if it has `on_text`.

    A `CancelledError` is `Raised` too, as only the caller can tell a real one from the code's own.
    """
    try:
        if isinstance(effect, CallModel):
            send = partial(_stream, effect.llm, on_text) if on_text else effect.llm.acomplete
            if effect.frame.scope.accounts:
                return await metered(effect, send, reservation or Reservation(effect))
            return Returned(await send(effect.request))
        assert parent
        if effect.callback.is_async:
            value = await parent.wait(effect.bind(parent.context), task)
        else:
            value = await in_thread(partial(parent.call, effect.bind(parent.context)))
            if type(value) in UNCHANGING or not is_unfinished(value):
                return Returned(value)
            value = await parent.finish(value, task)
        if type(value) in UNCHANGING or not effect.keeps_value:
            return Returned(value)
        return Returned(await _taken(value, parent))
    except (Exception, Paused, asyncio.CancelledError) as error:
        return Raised(error)


def _stream(llm: LLM, on_text: OnText, request: LLMRequest) -> Awaitable[LLMResponse]:
    return llm.astream(request, on_text)


async def _taken(value: Any, parent: Parent) -> Any:
    """A copy of async code's result. What is lazy in it is read now, under the code's timeout."""
    value = await parent.read(value)
    try:
        return copied(value, "refuse", for_model=parent.effect.for_model)
    except IsLazy:
        return await in_thread(partial(parent.call, lambda: value))
