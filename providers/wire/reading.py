"""Reading an HTTP response, streamed or whole, into a protocol's `Reply`."""

from __future__ import annotations

from codecs import BOM_UTF8
from contextlib import suppress

import anyio
from pydantic_core import from_json

from haltwise.providers.deltas import OnDelta
from haltwise.providers.errors import LLMError
from haltwise.providers.http.failures import rejection
from haltwise.providers.http.sse import EventReader
from haltwise.providers.http.transport import Response, hangs_up
from haltwise.providers.llm import LLMResponse
from haltwise.providers.wire.origin import Origin
from haltwise.providers.wire.reply import Reply

MAX_REPLY_BYTES = 100_000_000
"""The most that is read of one reply, streamed or not."""

_MAX_ERROR_BYTES = 65_536
_END_OF_STREAM_WAIT = 0.25


async def read_reply(
    http: Response, reply: Reply, on_delta: OnDelta | None, origin: Origin, output_tool: str | None
) -> LLMResponse:
    """Read `http` to its end, and give `on_delta` its deltas."""
    if not 200 <= http.status < 300:
        try:
            body = await _read_whole(http, _MAX_ERROR_BYTES)
        except LLMError:
            body = b""  # The status alone tells the kind.
        raise rejection(http.status, http.headers, body)
    media_type = http.headers.get("content-type", "").lower()
    whole = None
    if "event-stream" in media_type or (on_delta and "json" not in media_type):
        await _read_events(http, reply, on_delta, output_tool)
    else:
        whole = await _read_whole(http, MAX_REPLY_BYTES)
    try:
        if whole is not None:
            reply.take_whole(from_json(whole.removeprefix(BOM_UTF8)))
        result = reply.response(origin, output_tool)
    except Reply.MALFORMED as error:
        raise _malformed(error) from None
    if on_delta:
        await on_delta.take_all(reply.last_news(result))
    return result


async def read_count(http: Response) -> int | None:
    """The answer of an endpoint that counts tokens, if it gave one."""
    body = await _read_whole(http, _MAX_ERROR_BYTES)
    with suppress(*Reply.MALFORMED):
        count = from_json(body)["input_tokens"]
        if 200 <= http.status < 300 and type(count) is int and count > 0:
            return count
    return None


async def _read_whole(http: Response, limit: int) -> bytes:
    chunks, size = [], 0
    while not http.ended:
        chunks.append(chunk := await http.read())
        size += len(chunk)
        if size > limit:
            raise _too_large(limit)
    return b"".join(chunks)


async def _read_events(
    http: Response, reply: Reply, on_delta: OnDelta | None, output_tool: str | None
) -> None:
    reader, size = EventReader(), 0
    chunk = b"\n"
    while chunk and not reply.closed:
        chunk = await http.read()
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            raise _too_large(MAX_REPLY_BYTES)
        try:
            # Some servers leave out the blank line after their last event.
            _take_events(reader.feed(chunk or b"\n"), reply)
        finally:
            if on_delta:
                await on_delta.take_all(reply.news(output_tool))
    if not reply.complete:
        raise LLMError("the stream ended before the reply did.", kind="connection")
    if not http.ended and not hangs_up(http.headers):
        # The connection can be used again only once the body's end has been read.
        with anyio.move_on_after(_END_OF_STREAM_WAIT), suppress(LLMError):
            await _read_whole(http, _MAX_ERROR_BYTES)


def _take_events(events: list[bytes], reply: Reply) -> None:
    try:
        for data in events:
            if reply.closed or data == b"[DONE]":
                reply.end_stream()
                return
            reply.take_event(from_json(data, cache_strings="keys"))
    except Reply.MALFORMED as error:
        raise _malformed(error) from None


def _too_large(limit: int) -> LLMError:
    return LLMError(f"the reply is larger than the limit of {limit:,} bytes.", kind="protocol")


def _malformed(cause: Exception) -> LLMError:
    problem = f"the reply is not in this adapter's protocol ({type(cause).__name__}: {cause})."
    return LLMError(f"{problem} Check base_url.", kind="protocol")
