"""`MCPServer`: connecting for the length of a block, and making a tool of each of the server's."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self, TextIO, Unpack

import httpx2
import mcp
from mcp import types

from haltwise.budgets.config import require_amount
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import require_known
from haltwise.engine.content import digest
from haltwise.engine.driver.execution import execute
from haltwise.engine.driver.launch import RunOptions, launch
from haltwise.engine.driver.tasks import task_group
from haltwise.engine.result import RunResult
from haltwise.mcp.connection import ServerLink
from haltwise.mcp.errors import MCPError, MCPToolError, Secrets
from haltwise.mcp.results import error_text, output_of, value_schema
from haltwise.mcp.tool import MCPTool, Remote
from haltwise.mcp.transports import HttpTransport, StdioTransport, Transport, address_of
from haltwise.providers.http.endpoint import parse_url
from haltwise.states.definition import Definition
from haltwise.states.errors import OutcomeUnknown
from haltwise.states.names import as_tuple, suggest
from haltwise.states.schema.json_schema import object_schema, validator
from haltwise.states.tool import Tool, ToolOptions, safe_tool_name

TOOL_TIMEOUT = 60.0
"""Seconds, unless a tool is given another: a server can fall silent without closing anything."""


class MCPServer:
    """An MCP server, which is connected for the length of each `async with` block.

    Its tools can be made once it has connected, and work again in any later block.

    Args:
        name: What errors call it.
        transport: Gives a new transport of the `mcp` package. `stdio` and `http` supply one.
        secrets: Texts whose longer words are masked in errors.
        connect_timeout: Seconds for starting it and listing its tools.
    """

    def __init__(
        self,
        name: str,
        transport: Transport,
        *,
        secrets: Iterable[str] = (),
        connect_timeout: float = 30,
    ) -> None:
        require_amount("connect_timeout", connect_timeout)
        self.name, self._transport, self._connect_timeout = name, transport, connect_timeout
        self._secrets = Secrets(secrets)
        self._block: AsyncExitStack | None = None
        self._connection: ServerLink | None = None  # The latest. Its listing outlives its block.
        self._remotes: dict[str, Remote] = {}
        self._listed: dict[str, types.Tool] = {}  # As when a tool was last made of each.

    @classmethod
    def stdio(
        cls,
        command: str | os.PathLike[str],
        *args: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        stderr: TextIO | None = None,
        connect_timeout: float = 30,
    ) -> Self:
        """A child process. Its variables are `env`, and a few plain ones such as PATH."""
        program, *rest = (os.fspath(each) for each in (command, *args))
        env, folder = _texts("env", env), None if cwd is None else os.fspath(cwd)
        parameters = mcp.StdioServerParameters(command=program, args=rest, env=env, cwd=folder)
        name, transport = os.path.basename(program), StdioTransport(parameters, stderr)
        return cls(name, transport, secrets=env.values(), connect_timeout=connect_timeout)

    @classmethod
    def http(
        cls,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        connect_timeout: float = 30,
    ) -> Self:
        """A Streamable HTTP endpoint."""
        parts, headers = parse_url(url, "An MCP server's url"), _texts("headers", headers)
        transport = HttpTransport(url, headers, auth)
        secrets = (*headers.values(), parts.path, parts.query)
        return cls(parts.netloc, transport, secrets=secrets, connect_timeout=connect_timeout)

    def __repr__(self) -> str:
        return f"MCPServer({self.name!r})"

    # Lifetime.

    async def __aenter__(self) -> Self:
        if self._block:
            raise UsageError(f"{self!r} is open already. Share that block, or make another server.")
        self._block = block = AsyncExitStack()
        try:
            group = await block.enter_async_context(task_group())
            connection = ServerLink(
                repr(self), self._transport, self._secrets, self._connect_timeout, group
            )
            block.callback(connection.close)
            await connection.open()
        except BaseException:
            await self.__aexit__()
            raise
        self._connection = connection
        return self

    async def __aexit__(self, *_: object) -> None:
        block, self._block = self._block, None
        if block:
            await block.aclose()

    async def arun(
        self,
        build: Callable[[Self], Definition],
        prompt: Any,
        *,
        max_turns: int | None = None,
        **options: Unpack[RunOptions],
    ) -> RunResult[Any]:
        """Connect, run the agent, graph or swarm that `build(self)` gives, and disconnect."""
        async with self:
            return await execute(launch(Definition, build(self), prompt, options, max_turns))

    # Tools.

    def tool(
        self, remote: str, /, *, show_errors: bool = False, **options: Unpack[ToolOptions]
    ) -> Tool:
        """The tool that the server calls `remote`, with any options of `function_tool`.

        With `show_errors`, the text of an `is_error` result goes to the model as a `ToolRetry`.
        """
        require_known("MCPServer.tool", options, ToolOptions.__optional_keys__)
        listed = self._listed[remote] = self._find(remote)
        try:
            schema = object_schema(listed.input_schema, f"The MCP tool {remote!r}")
        except UsageError as error:
            raise UsageError(f"{error} Fix the server, or leave it out with exclude=.") from None
        options.setdefault("timeout", TOOL_TIMEOUT)
        options.setdefault("name", safe_tool_name(remote))
        if options.get("description") is None:
            options["description"] = listed.description or listed.title or ""
        fn = Remote(remote, address_of(self._transport), partial(self._call, remote))
        return MCPTool(
            self._remotes.setdefault(remote, fn),
            parameters=schema,
            show_errors=show_errors,
            result_schema=value_schema(listed),
            **options,
        )

    def tools(
        self,
        *only: str,
        exclude: Sequence[str] = (),
        prefix: str = "",
        show_errors: bool = False,
        **options: Unpack[ToolOptions],
    ) -> list[Tool]:
        """The tools named, or else all but `exclude`, each with the same options."""
        left_out = {self._find(name).name for name in as_tuple("exclude", exclude)}
        names = {each: safe_tool_name(prefix + each) for each in (*self._listing(), *only)}
        uses = Counter(names.values())
        for remote, name in names.items():
            if uses[name] > 1 and name != prefix + remote:
                names[remote] = f"{name[:57]}_{digest(remote)[:6]}"
        return [
            self.tool(remote, show_errors=show_errors, **ToolOptions(name=names[remote]) | options)
            for remote in only or names
            if remote not in left_out
        ]

    def _listing(self) -> Mapping[str, types.Tool]:
        if self._connection is None:
            raise UsageError(f"{self!r} has not listed its tools. Ask inside `async with server:`.")
        return self._connection.tools

    def _find(self, remote: str) -> types.Tool:
        listed = self._listing()
        if remote not in listed:
            raise UsageError(f"{self!r} has no tool {remote!r}. {suggest(remote, listed)}")
        return listed[remote]

    async def _call(self, remote: str, arguments: dict[str, Any], meta: Any, name: str) -> Any:
        if self._connection is None or not self._connection.usable:
            raise MCPError(
                f"{self!r} is not connected. Its tools work inside `async with server:`, under "
                "`await Runner.arun(...)`."
            )
        result = await self._connection.call(remote, arguments, meta, tool=name)
        if result.is_error:
            raise MCPToolError(self._secrets.masked(error_text(result)))
        listed = self._listed[remote]
        try:
            if listed.output_schema is not None:
                validator(listed.output_schema)(json.dumps(result.structured_content))
        except Exception as error:  # The schema itself may be broken, in any way.
            # Its text would quote the result, which no guardrail has seen.
            problem = f"does not fit its output schema ({type(error).__name__})"
        else:
            return output_of(result, listed)
        raise OutcomeUnknown(f"{self!r} ran {name}, but the result {problem}.", tool=name)


def _texts(what: str, given: Mapping[str, str] | None) -> dict[str, str]:
    """Checked here, because the libraries' own errors would quote the values."""
    for name, value in (given or {}).items():
        if not isinstance(value, str):
            raise UsageError(f"{what}[{name!r}] must be a string, not {type(value).__name__}.")
    return dict(given or {})
