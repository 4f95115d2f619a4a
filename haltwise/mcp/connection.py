"""Keeping a session with a server, and sending each call over it at most once.

A request that fails because its session has ended cannot be told from one that ran just before it
ended. So a session is tried with a harmless request before each call, and is replaced if it has
gone. The call itself is never sent again.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import anyio
import httpx2
import mcp
from anyio.abc import TaskGroup, TaskStatus
from mcp import types
from mcp.shared import exceptions as sdk

from haltwise.mcp.errors import MCPError, Secrets
from haltwise.mcp.transports import HttpTransport, Post, Transport, current_post
from haltwise.states.errors import OutcomeUnknown

_MAX_PAGES = 100

# The SDK reports a reply that is missing or unreadable with these codes.
_NO_REPLY = (
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
)


@dataclass(eq=False)
class _ClientSession:
    """One client of the SDK, which stays open until `unwanted` is set."""

    client: mcp.Client
    unwanted: anyio.Event = field(default_factory=anyio.Event)
    is_open: bool = False
    calls: int = 0


class ServerLink:
    """The link to a server for one `async with` block.

    Args:
        label: What errors call the server.
        group: Where its sessions run.

    Attributes:
        tools: What the newest session listed, by name.
    """

    def __init__(
        self, label: str, transport: Transport, secrets: Secrets, timeout: float, group: TaskGroup
    ) -> None:
        self._label, self._transport, self._secrets = label, transport, secrets
        self._timeout, self._group = timeout, group
        self._thread: int | None = threading.get_ident()
        self._session: _ClientSession | None = None
        self._sessions: set[_ClientSession] = set()
        self._opening = anyio.Lock()
        self.tools: Mapping[str, types.Tool] = {}

    @property
    def usable(self) -> bool:
        """It has not been closed, and belongs to this thread's event loop."""
        return self._thread == threading.get_ident()

    def close(self) -> None:
        self._thread = None
        for session in self._sessions:
            session.unwanted.set()

    async def open(self, replacing: _ClientSession | None = None) -> _ClientSession:
        """Start a session, unless another call has replaced that one already."""
        async with self._opening:
            if not self.usable:
                raise MCPError(f"{self._label} has been disconnected.")
            if self._session and self._session is not replacing:
                return self._session
            # Results are checked in server.py: the SDK would read patterns as Python's.
            about = types.Implementation(name="haltwise", version=version("haltwise"))
            client = mcp.Client(
                self._transport(), cache=None, client_info=about, validate_tool_results=False
            )
            session = _ClientSession(client)
            self._sessions.add(session)
            if problem := await self._group.start(self._hold, session):
                hint = getattr(self._transport, "advice", "")
                raise MCPError(f"{self._label} did not connect: {problem}.{hint}")
            self._session = session
            self._close_replaced()
            return session

    async def call(
        self, remote: str, arguments: dict[str, Any], meta: Any, *, tool: str
    ) -> types.CallToolResult:
        """Raises `MCPError` if the call was refused or not sent, or else `OutcomeUnknown`."""
        session = self._session
        if session is None or await self._has_ended(session) or not self._is_current(session):
            session = await self.open(replacing=session)
        current_post.set(post := Post())
        session.calls += 1
        try:
            return await session.client.call_tool(remote, arguments, meta=meta)
        except Exception as error:
            problem, may_have_run = self._explain(error, post), _may_have_run(error, post.status)
        finally:
            session.calls -= 1
            self._close_replaced()
        # Raised out here, so as not to carry the SDK's exception, which may hold a key.
        if may_have_run:
            message = f"{self._label} gave no result for {tool}, which may have run: {problem}."
            raise OutcomeUnknown(message, tool=tool)
        raise MCPError(f"{self._label} failed: {problem}.")

    async def _has_ended(self, session: _ClientSession) -> bool:
        transport = self._transport
        if isinstance(transport, HttpTransport) and not transport.has_sessions:
            return False
        current_post.set(post := Post())
        try:
            await session.client.list_tools()  # Not a ping, which 2026-07-28 has removed.
        except sdk.ConnectionClosedError:
            return not isinstance(transport, HttpTransport)  # HTTP's sessions outlive connections.
        except Exception as error:
            # Many servers answer 400 for a session that they do not know, in place of 404.
            return isinstance(error, sdk.SessionNotFoundError) or post.status == 400
        return False

    def _is_current(self, session: _ClientSession) -> bool:
        return session.is_open and session is self._session

    async def _hold(self, session: _ClientSession, *, task_status: TaskStatus[str | None]) -> None:
        """The SDK's task groups live in this task, so their failures cannot cancel the block."""
        current_post.set(post := Post())
        problem: str | None = f"no answer in connect_timeout={self._timeout} s"
        try:
            with anyio.move_on_after(self._timeout) as connecting:
                async with session.client:
                    self.tools = await _list_tools(session.client)
                    connecting.deadline, session.is_open, problem = math.inf, True, None
                    task_status.started(None)
                    await session.unwanted.wait()
        except Exception as error:
            problem = problem and self._explain(error, post)
        finally:
            session.is_open = False
            self._sessions.discard(session)
        if problem:
            task_status.started(problem)

    def _close_replaced(self) -> None:
        """A session that has been replaced stays open for the calls that still wait on it."""
        for session in self._sessions:
            if session.is_open and session is not self._session and not session.calls:
                session.unwanted.set()

    def _explain(self, error: Exception, post: Post) -> str:
        failed = post.status is not None and post.status >= 300
        return self._secrets.explain(error) + (f" (HTTP {post.status})" if failed else "")


def _may_have_run(error: Exception, status: int | None) -> bool:
    if isinstance(error, sdk.SessionNotFoundError):
        return True
    if status is None and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
        return False
    if status is not None and status >= 300:
        return status >= 500 or status == 408  # A gateway may have given up on a call that ran.
    return not isinstance(error, sdk.MCPError) or error.code in _NO_REPLY


async def _list_tools(client: mcp.Client) -> dict[str, types.Tool]:
    found: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except sdk.MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and not client.server_capabilities.tools:
                return found
            raise
        # An empty cursor is a cursor. Some servers end their list with one, and then start again.
        restarted = cursor == "" and all(tool.name in found for tool in page.tools)
        found.update({tool.name: tool for tool in page.tools})
        if page.next_cursor is None or restarted:
            return found
        cursor = page.next_cursor
    raise MCPError(f"its list of tools goes on past {_MAX_PAGES} pages")
