"""What the adapters need of an HTTP library, and each event loop's connections.

A `ConnectionPool` holds one event loop's connections to one URL's server. On asyncio it is
aiohttp's, which costs less than half of httpx2's CPU. Trio, SOCKS proxies and a user's own client
take httpx2.
"""

from __future__ import annotations

import asyncio
import atexit
import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakSet

import anyio.lowlevel

from haltwise.providers.errors import LLMError
from haltwise.providers.http.endpoint import Endpoint, Server

if TYPE_CHECKING:
    from ssl import SSLContext

    import httpx2

HEADERS = {"content-type": "application/json", "user-agent": "haltwise"}
"""What every request has, unless it brings its own of the same name."""

CONNECT_TIMEOUT = 10.0

KEEP_ALIVE = 4.0
"""Common servers hang up after five idle seconds, and a request sent just then is lost."""


class Response(Protocol):
    """A reply whose headers have come. Failures are `LLMError`s."""

    status: int
    headers: Mapping[str, str]
    ended: bool
    """Whether `read` is known to have nothing left."""

    async def read(self) -> bytes:
        """What has arrived, or b"" at the end."""

    async def aclose(self) -> None:
        """Give the connection back if the reply was read to its end, or else close it."""


class ConnectionPool(Protocol):
    """The connections that requests share."""

    async def post(
        self, url: str, headers: dict[str, str], body: bytes, silence: float
    ) -> Response:
        """Send one request, follow no redirect, and wait at most `silence` seconds for a byte."""

    async def aclose(self) -> None: ...


def hangs_up(headers: Mapping[str, str]) -> bool:
    """llama.cpp offers to keep a stream's connection, and then closes it under the next request."""
    return headers.get("server") == "llama.cpp" and "stream" in headers.get("content-type", "")


class _Pools:
    """One event loop's connections. They close when it finalizes its asynchronous generators.

    Attributes:
        borrowed: The connections that users' own clients opened on this loop. They cannot outlive
            it, and a client that finds them closed opens new ones on the next loop.
    """

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.by_server: dict[Server, ConnectionPool] = {}
        self.borrowed: WeakSet[Any] = WeakSet()
        self.process = os.getpid()
        self.lifetime = self._live()

    async def _live(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            _LOOPS.pop(self.loop, None)
            for pool in self.by_server.values():
                await pool.aclose()
            for connection in list(self.borrowed):
                await connection.aclose()


_LOOPS: dict[Any, _Pools] = {}


def running_loop() -> object:
    """asyncio's loop, or trio's token. anyio alone takes several times as long to tell."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    return task.get_loop() if task else anyio.lowlevel.current_token().native_token


async def pool_for(endpoint: Endpoint, client: httpx2.AsyncClient | None) -> ConnectionPool:
    """The running loop's pool for `endpoint`'s server, or else one around the user's `client`."""
    loop = running_loop()
    pools = _LOOPS.get(loop)
    if pools is None:
        _close_abandoned(exiting=False)
        pools = _LOOPS[loop] = _Pools(loop)
        await anext(pools.lifetime)
    if client is not None:
        from haltwise.providers.http.transport_httpx import HttpxPool

        # Trio's connections belong to no loop, so they may stay open.
        on_asyncio = isinstance(loop, asyncio.AbstractEventLoop)
        return HttpxPool(client, pools.borrowed if on_asyncio else None)
    pool = pools.by_server.get(endpoint.server)
    if pool is None:
        pool = pools.by_server[endpoint.server] = _open(loop, endpoint.server)
    return pool


def _open(loop: object, server: Server) -> ConnectionPool:
    scheme, host, direct = server
    proxy = None if direct else _proxy(scheme, host)
    trust = (os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    try:
        tls = _tls(trust) if scheme == "https" or (proxy or "").startswith("https") else None
        if isinstance(loop, asyncio.AbstractEventLoop) and (proxy or "http").startswith("http"):
            from haltwise.providers.http.transport_aiohttp import AiohttpPool

            return AiohttpPool(proxy, tls)
        from haltwise.providers.http.transport_httpx import HttpxPool

        return HttpxPool.open(proxy, tls)
    except (OSError, ValueError, ImportError) as error:
        problem = f"the proxy variables or SSL_CERT_FILE cannot be used ({type(error).__name__})."
        raise LLMError(problem, kind="connection", billed=False, retryable=False) from None


def _proxy(scheme: str, host: str) -> str | None:
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _tls(trust: object) -> SSLContext:
    """Loading certificates is slow, so it is done once for each value of their variables."""
    import httpx2

    return httpx2.create_ssl_context()


def _close_abandoned(*, exiting: bool) -> None:
    """Close the pools of loops that were run by hand, and never finalized their generators."""
    for loop, pools in _LOOPS.copy().items():
        # After a fork, the connections are still the parent's.
        if not isinstance(loop, asyncio.AbstractEventLoop) or pools.process != os.getpid():
            continue
        with suppress(StopIteration, RuntimeError, TimeoutError):
            if loop.is_closed():
                pools.lifetime.aclose().send(None)
            elif exiting and loop.is_running():
                asyncio.run_coroutine_threadsafe(pools.lifetime.aclose(), loop).result(1)
            elif exiting:
                loop.run_until_complete(pools.lifetime.aclose())


atexit.register(_close_abandoned, exiting=True)
