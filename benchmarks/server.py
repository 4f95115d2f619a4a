"""The scripted model on loopback. It prints its port, and serves until its input closes.

It has to cost far less than any client, so it searches a request for the script's markers and
never parses the JSON. The path starts with how to behave:

    /delay/N/...  reply after N milliseconds
    /stream/...   stream a chunk of text for each turn that the prompt asks for, all in one write
    /park/...     reply at the next GET /release; GET /parked counts the waiting requests

GET /cpu gives the seconds of CPU that the server has used.
"""

import asyncio
import functools
import json
import re
import sys
import time

from benchmarks import script
from benchmarks.wire import PROTOCOLS

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_MARK = script.MARK.encode()


def _response(body: object, status: str = "200 OK") -> bytes:
    text = json.dumps(body)
    return (
        f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\n"
        f"content-length: {len(text)}\r\n\r\n{text}"
    ).encode()


@functools.cache
def _streamed(protocol: str, chunks: int) -> bytes:
    events = PROTOCOLS[protocol][1](script.pieces(chunks))
    body = "".join(f"{len(event):x}\r\n{event}\r\n" for event in events)
    return (
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
        f"transfer-encoding: chunked\r\n\r\n{body}0\r\n\r\n"
    ).encode()


def _last_marker(request: bytearray) -> str:
    end = request.rindex(_MARK)
    return request[request.rindex(_MARK, 0, end) : end + len(_MARK)].decode()


def _whole(protocol: str, request: bytearray) -> bytes:
    marker = _last_marker(request)
    _, done, _ = script.read(marker)
    # Sending less would be cheaper, so a request must hold every earlier result, and the tool.
    if request.count(_MARK) != 2 * (done + 1) or script.step.__doc__.encode() not in request:
        error = {"message": "The request lacks the tool or a part of the history."}
        return _response({"error": error}, "400 Bad Request")
    return _response(PROTOCOLS[protocol][0](script.reply(marker)))


class Connection(asyncio.Protocol):
    def __init__(self, parked: dict[asyncio.Transport, bytes]) -> None:
        self.parked = parked
        self.received = bytearray()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self.parked.pop(self.transport, None)

    def data_received(self, data: bytes) -> None:
        self.received += data
        head = self.received.find(b"\r\n\r\n")
        if head < 0:
            return
        length = _LENGTH.search(self.received, 0, head)
        if len(self.received) < head + 4 + (int(length[1]) if length else 0):
            return
        request, self.received = self.received, bytearray()
        path = request[:head].split(maxsplit=2)[1].decode().partition("?")[0]
        self.serve(path.split("/")[1:], request)

    def serve(self, path: list[str], request: bytearray) -> None:
        send = self.transport.write
        match path:
            case ["delay", "0", *_, protocol]:
                send(_whole(protocol, request))
            case ["delay", milliseconds, *_, protocol]:
                loop = asyncio.get_running_loop()
                loop.call_later(int(milliseconds) / 1000, send, _whole(protocol, request))
            case ["stream", *_, protocol]:
                _, _, left = script.read(_last_marker(request))
                send(_streamed(protocol, left + 1))
            case ["park", *_, protocol]:
                self.parked[self.transport] = _whole(protocol, request)
            case ["parked"]:
                send(_response(len(self.parked)))
            case ["release"]:
                send(_response(len(self.parked)))
                while self.parked:
                    transport, response = self.parked.popitem()
                    transport.write(response)
            case ["cpu"]:
                send(_response(time.process_time()))
            case _:
                send(_response({"error": {"message": "No such path."}}, "404 Not Found"))


async def main() -> None:
    parked: dict[asyncio.Transport, bytes] = {}
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(parked), "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
