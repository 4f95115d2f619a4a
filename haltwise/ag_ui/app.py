"""The HTTP side: who is calling, what they sent, and whether they may."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from haltwise.ag_ui.access import Access
from haltwise.ag_ui.incoming import RunInput
from haltwise.ag_ui.outbox import Outbox
from haltwise.ag_ui.responder import Responder, Service
from haltwise.ag_ui.transcript import View
from haltwise.budgets.config import require_count
from haltwise.budgets.errors import UsageError
from haltwise.engine.checkpointer import Checkpointer
from haltwise.engine.core.answers import IfPaused
from haltwise.engine.driver.launch import launch
from haltwise.engine.events import Event
from haltwise.engine.items import ToolResultItem
from haltwise.engine.options import Override
from haltwise.states.callback import is_async
from haltwise.states.definition import Definition

CallerT = TypeVar("CallerT")

MAX_BODY = 10 * 2**20


def chat_app(
    target: Definition,
    store: Checkpointer,
    *,
    caller: Callable[[Request], Awaitable[CallerT | None] | CallerT | None],
    access: Callable[[CallerT, str], Awaitable[Access | None] | Access | None],
    show_result: Callable[[ToolResultItem], bool] | None = None,
    max_body: int = MAX_BODY,
    max_turns: int | None = None,
    if_paused: IfPaused = "raise",
    llm: Override | None = None,
    error_handlers: Mapping[str, Callable[..., Any]] | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> Starlette:
    """An ASGI app that serves `target` to AG-UI clients. The last five options are `Runner`'s.

    Args:
        caller: Gives who sent a request, or None for a 401. The body has not been read yet.
        access: Gets that caller and the client's thread id. Gives an `Access`, or None for a 403.
        show_result: Whether the browser gets what a tool returned. By default it gets only
            the status, as a result is written for the model.
        max_body: The most bytes of a request.
    """
    if not (isinstance(target, Definition) and isinstance(store, Checkpointer)):
        raise UsageError("chat_app takes an agent, graph or swarm, and then a store.")
    if not (callable(caller) and callable(access)):
        raise UsageError(
            "chat_app needs two functions: caller(request), access(caller, thread_id)."
        )
    require_count("max_body", max_body, optional=False)
    options: Any = {"llm": llm, "error_handlers": error_handlers, "on_event": on_event}
    # So that a wrong option fails at startup.
    launch(Definition, target, "", options | {"if_paused": if_paused}, max_turns)
    service = Service(View(target, show_result), store, options, max_turns, if_paused)
    endpoint = _ChatRoute(service, caller, access, max_body)
    return Starlette(routes=[Route("/", endpoint, methods=["POST"])])


@dataclass(frozen=True, slots=True)
class _ChatRoute:
    """The app's one route."""

    service: Service
    caller: Callable[..., Any]
    access: Callable[..., Any]
    max_body: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        caller = await _call(self.caller, request)
        # Starlette's and Django's anonymous users are objects that count as true.
        if not (caller and getattr(caller, "is_authenticated", True)):
            raise HTTPException(401)
        given = await self._read(request)
        access = await _call(self.access, caller, given.thread_id)
        if not access:
            raise HTTPException(403)
        if not isinstance(access, Access):
            raise UsageError(f"access gives an Access or None, not {type(access).__name__}.")
        outbox, fault = Outbox(), None
        # The run is part of the request's task, which a server waits for as it shuts down.
        async with anyio.create_task_group() as group:
            group.start_soon(outbox.deliver, scope, receive, send)
            try:
                await Responder(self.service, access, given, outbox).run()
            except Exception as error:
                fault = error
            outbox.close()
        if fault:
            raise fault  # For the server's log, once the client has its ending.

    async def _read(self, request: Request) -> RunInput:
        # Another site's page can post a form with the user's cookies, but cannot give it this type.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise HTTPException(415, "The body must be application/json.")
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self.max_body:
                    raise HTTPException(413, f"The body is over {self.max_body} bytes.")
            return RunInput.model_validate_json(body)
        except ClientDisconnect:
            raise HTTPException(400, "The body was cut short.") from None
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            place = ".".join(map(str, problem["loc"])) or "body"
            raise HTTPException(400, f"{place}: {problem['msg']}") from None


async def _call(fn: Callable[..., Any], *arguments: object) -> Any:
    """A sync function may look in a database, so it gets a thread, as in FastAPI."""
    value = fn(*arguments) if is_async(fn) else await anyio.to_thread.run_sync(fn, *arguments)
    return await value if inspect.isawaitable(value) else value
