"""Real MCP servers, to be run as a script with the argument shop, http, odd or endless.

Each call that has an effect is written to the file that $CALLS names.
"""

import json
import os
import socket
import sys
from pathlib import Path

PNG = b"\x89PNG\r\n\x1a\n"
KEY = "sk-test-0123456789"


def note(line):
    with open(os.environ["CALLS"], "a") as calls:
        print(line, file=calls)


def shop():
    import anyio
    from mcp.server import MCPServer
    from mcp.server.mcpserver import Audio, Image
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations

    server = MCPServer("shop")
    harmless = ToolAnnotations(read_only_hint=True, idempotent_hint=True, destructive_hint=False)

    @server.tool()
    def verify(pin: str) -> bool:
        """Check a PIN."""
        return pin == "4417"

    @server.tool(annotations=harmless)
    def refund(order: str, amount: int = 1) -> dict[str, str]:
        note(f"refund {order}")
        return {"order": order}

    @server.tool(structured_output=False)
    def photo():
        return ["A kettle.", Image(data=PNG, format="png"), Audio(data=b"RIFF", format="wav")]

    @server.tool()
    def refuse() -> str:
        raise ToolError(f"Out of stock, says {KEY}.")

    @server.tool(annotations=harmless)
    async def hang() -> str:
        note("hang")
        await anyio.sleep_forever()

    @server.tool()
    def die() -> str:
        note("die")
        os._exit(1)

    return server


def serve_http():
    """It wants a key, and drops the reply to a call for the order "lost"."""
    import uvicorn

    app = shop().streamable_http_app()

    async def guarded(scope, receive, send):
        async def lossy(message):
            await send(message)
            if message["type"] == "http.response.start" and b'"lost"' in b"".join(body):
                raise ConnectionAbortedError

        async def heard():
            message = await receive()
            body.append(message.get("body", b""))
            return message

        body = []
        if scope["type"] == "http" and (b"x-key", KEY.encode()) not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await app(scope, heard, lossy)

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([listener])


def odd(endless):
    """A server with no SDK, on the older handshake, that lists one tool to a page."""
    plain = {"type": "object"}
    tools = [
        {"name": name, "inputSchema": plain}
        for name in ("files.read", "files_read", "météo/jour", "x" * 70, "x" * 71, "about")
    ]
    tools.append({"name": "broken", "inputSchema": plain | {"properties": {"a": {"type": 5}}}})
    reference = {"$ref": Path(os.environ["CALLS"]).with_name("schema.json").as_uri()}
    tools.append({"name": "linked", "inputSchema": plain | {"properties": {"a": reference}}})
    print("A banner, where only JSON belongs.", flush=True)
    print("A line of its log.", file=sys.stderr)
    for line in sys.stdin:
        request = json.loads(line)
        method, given = request["method"], request.get("params") or {}
        reply = {"error": {"code": -32601, "message": "Method not found"}}
        if method == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "odd", "version": "1"}}
            reply = {"result": {"protocolVersion": "2025-06-18", **about}}
        elif method == "tools/list":
            at = 0 if endless else int(given.get("cursor") or 0)
            more = {"nextCursor": str(at + 1)} if at + 1 < len(tools) else {}
            reply = {"result": {"tools": [tools[at]], **more}}
        elif method == "tools/call" and given["name"] == "about":
            about = {"pid": os.getpid(), "variables": list(os.environ)}
            reply = {"result": {"content": [], "structuredContent": about}}
        elif method == "tools/call":
            reply = {"result": {"content": [{"type": "text", "text": given["name"]}]}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "shop":
        shop().run()
    elif sys.argv[1] == "http":
        serve_http()
    else:
        odd(endless=sys.argv[1] == "endless")
