"""The transport on trio, and for a user's own client."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from http.cookiejar import DefaultCookiePolicy
from ssl import SSLContext
from threading import current_thread, main_thread
from typing import Any, Self
from weakref import WeakSet

import anyio
import httpx2

from haltwise.providers.errors import LLMError
from haltwise.providers.http.failures import dropped, silent, unreachable
from haltwise.providers.http.transport import CONNECT_TIMEOUT, HEADERS, KEEP_ALIVE

_FAILURES = (httpx2.HTTPError, httpx2.InvalidURL, OSError)
_NEVER_SENT = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.InvalidURL,
)

# httpx2's default is too short for a model, so a client that has it has made no choice.
_HTTPX_DEFAULT = httpx2.Timeout(5.0)

_MAX_BUFFERED_CHUNKS = 16_384


class HttpxPool:
    """A `Pool` on httpx2. A user's client adds the connections that it uses to `borrowed`."""

    def __init__(self, client: httpx2.AsyncClient, borrowed: WeakSet[Any] | None = None) -> None:
        self._client = client
        self._borrowed = borrowed

    @classmethod
    def open(cls, proxy: str | None, tls: SSLContext | None) -> Self:
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=None, keepalive_expiry=KEEP_ALIVE
        )
        client = httpx2.AsyncClient(proxy=proxy, verify=tls or True, limits=limits, trust_env=False)
        # Runs share this client, and must not share cookies.
        client.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=()))
        return cls(client)

    async def post(
        self, url: str, headers: dict[str, str], body: bytes, silence: float
    ) -> HttpxResponse:
        client, limits = self._client, self._client.timeout
        if limits == _HTTPX_DEFAULT:
            limits = httpx2.Timeout(silence, connect=CONNECT_TIMEOUT)
        silence, headers = limits.read or silence, HEADERS | headers
        if self._borrowed is not None and current_thread() is not main_thread():
            # The client would hand an idle connection to another thread, whose loop cannot use it.
            headers = {"connection": "close", **headers}
        try:
            sent = client.build_request("POST", url, content=body, headers=headers, timeout=limits)
            response = await client.send(sent, stream=True, follow_redirects=False)
            if self._borrowed is not None and "network_stream" in response.extensions:
                self._borrowed.add(response.extensions["network_stream"])
            return HttpxResponse(response, silence)
        except _FAILURES as cause:
            error = _failure(cause, silence)
        # Raised out here so that it keeps no link to the cause, which holds the headers.
        raise error

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._client.aclose()


class HttpxResponse:
    """A `Response` on httpx2."""

    def __init__(self, response: httpx2.Response, silence: float) -> None:
        self._response = response
        self._chunks = response.aiter_bytes()
        self._silence = silence
        self.status = response.status_code
        self.headers: Mapping[str, str] = response.headers
        self.ended = False

    async def read(self) -> bytes:
        try:
            chunk = await anext(self._chunks, b"")
            self.ended = not chunk
            return chunk
        except _FAILURES as cause:
            error = _failure(cause, self._silence)
        raise error

    async def aclose(self) -> None:
        if self.ended:
            return
        with anyio.CancelScope(shield=True):
            await self._response.aclose()
            # Closing httpx2's iterator abandons the one inside it, which trio warns of. A
            # cancellation unwinds both, once the chunks that were already buffered have passed.
            with anyio.move_on_after(0), suppress(*_FAILURES):
                for _ in range(_MAX_BUFFERED_CHUNKS):
                    if not await anext(self._chunks, b""):
                        break
            await self._chunks.aclose()


def _failure(cause: Exception, silence: float) -> LLMError:
    if isinstance(cause, _NEVER_SENT):
        return unreachable(cause)
    return silent(silence) if isinstance(cause, httpx2.TimeoutException) else dropped(cause)
