"""The transport on asyncio."""

from __future__ import annotations

import asyncio
import select
from collections.abc import Mapping
from io import BytesIO
from ssl import SSLContext
from typing import Any, Self
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from anyio.lowlevel import cancel_shielded_checkpoint

from haltwise.providers.errors import LLMError
from haltwise.providers.http.failures import dropped, silent, unreachable
from haltwise.providers.http.transport import CONNECT_TIMEOUT, HEADERS, KEEP_ALIVE, hangs_up
from haltwise.providers.http.watchdog import Watchdog

_FAILURES = (aiohttp.ClientError, HttpProcessingError, OSError)
_BAD_ROUTE = (aiohttp.ClientHttpProxyError, aiohttp.InvalidURL)

# aiohttp warns of a larger body unless it comes as a file.
_PLAIN_BODY = 2**20


class AiohttpPool:
    """A `Pool` on aiohttp."""

    def __init__(self, proxy: str | None, tls: SSLContext | None) -> None:
        self._session = aiohttp.ClientSession(
            connector=_Connector(limit=0, keepalive_timeout=KEEP_ALIVE, ssl=tls or True),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=HEADERS,
            proxy=proxy,
            response_class=_ClosingResponse,
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT),
        )
        # aiohttp's own limit on reading sets two timers for each request, and starts only once
        # the body is sent, though a server may never take a long one.
        self._watchdog = Watchdog()

    async def post(
        self, url: str, headers: dict[str, str], body: bytes, silence: float
    ) -> AiohttpResponse:
        data = body if len(body) <= _PLAIN_BODY else BytesIO(body)
        try:
            sending = self._session.post(url, data=data, headers=headers, allow_redirects=False)
            response = await self._watchdog.wait_for(sending, silence)
            return AiohttpResponse(response, self._watchdog, silence)
        except _FAILURES as cause:
            error = _failure(cause, silence)
        except asyncio.CancelledError:
            await _finish_closing()
            raise
        await _finish_closing()
        # Raised out here so that it keeps no link to the cause, which may hold the headers.
        raise error

    async def aclose(self) -> None:
        self._watchdog.stop()
        await self._session.close()


class _Connector(aiohttp.TCPConnector):
    """A connector that passes over the idle connections that their server has closed.

    aiohttp learns of that only when the loop next reads its sockets, which a busy loop has not.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._used = WeakSet[object]()

    async def connect(self, *args: Any, **options: Any) -> Connection:
        while True:
            connection = await super().connect(*args, **options)
            # A new TLS connection has session tickets to read, so only a used one is tested.
            if connection.protocol not in self._used:
                self._used.add(connection.protocol)
                return connection
            # Between requests, all that there can be to read is that it has been closed.
            if (transport := connection.transport) and not _is_readable(transport):
                return connection
            connection.close()


def _is_readable(transport: asyncio.Transport) -> bool:
    socket = transport.get_extra_info("socket")
    if not hasattr(select, "poll"):  # Windows. Elsewhere, select() fails on high descriptors.
        return bool(select.select([socket], [], [], 0)[0])
    poller = select.poll()
    poller.register(socket, select.POLLIN)
    return bool(poller.poll(0))


class _ClosingResponse(aiohttp.ClientResponse):
    """A response whose connection is not kept if its server is known to hang up."""

    async def start(self, connection: Connection) -> Self:
        protocol = connection.protocol
        await super().start(connection)
        if protocol is not None and hangs_up(self.headers):
            # A reply that came all at once has already given its connection back.
            (protocol.force_close if self.connection else protocol.close)()
        return self


class AiohttpResponse:
    """A `Response` on aiohttp."""

    def __init__(
        self, response: aiohttp.ClientResponse, watchdog: Watchdog, silence: float
    ) -> None:
        self._response = response
        self._watchdog = watchdog
        self._silence = silence
        self._error: LLMError | None = None
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers
        self.ended = False

    async def read(self) -> bytes:
        content = self._response.content
        if self._error is None:
            try:
                chunk = content.read_nowait()
                chunk = chunk or await self._watchdog.wait_for(content.readany(), self._silence)
                self.ended = content.at_eof()
                return chunk
            except _FAILURES as cause:
                self._error = _failure(cause, self._silence)
            # aiohttp reports a failure ahead of the bytes that came before it, which may hold
            # the reply's end or the server's own error.
            content.set_exception(None)  # type: ignore[arg-type]
            if earlier := content.read_nowait():
                return earlier
        raise self._error

    async def aclose(self) -> None:
        # At the end of a body, aiohttp gives the connection back by itself.
        if not self._response.closed:
            self._response.close()
            await _finish_closing()


async def _finish_closing() -> None:
    # asyncio closes a socket, and ends aiohttp's cancelled writer, on the loop's next pass.
    await cancel_shielded_checkpoint()


def _failure(cause: Exception, silence: float) -> LLMError:
    if isinstance(cause, _BAD_ROUTE):
        # Their own text quotes the proxy's URL, with its password.
        return unreachable(OSError(f"the proxy or URL was refused ({type(cause).__name__})."))
    if isinstance(cause, aiohttp.ConnectionTimeoutError):
        return unreachable(TimeoutError())
    if isinstance(cause, aiohttp.ClientConnectorError):
        return unreachable(cause)
    return silent(silence) if isinstance(cause, TimeoutError) else dropped(cause)
