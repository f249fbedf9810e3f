"""A real MCP server. With a descriptor's number it serves HTTP on that socket, or else stdio."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import PlainTextResponse

server = MCPServer("shop")


@server.tool()
def price(name: str, count: int = 1) -> int:
    """What it costs."""
    if name != "tea":
        raise ToolError(f"no {name} here")
    return 3 * count


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def photo():
    return ["A cup:", Image(data=b"x", format="png")]


@server.tool()
def sketch():
    return Image(data=b"x", format="png")


@server.tool()
async def hang() -> str:
    await anyio.sleep_forever()


@server.tool()
def die() -> str:
    print("out of tea", os.environ.get("SHOP_KEY"), file=sys.stderr, flush=True)
    os._exit(1)


def guarded(app):
    async def guard(scope, receive, send):
        if scope["type"] == "http":
            if dict(scope["headers"]).get(b"authorization") != b"Bearer open-sesame":
                return await PlainTextResponse("", 401)(scope, receive, send)
            if Path("down").exists():
                return await PlainTextResponse("", 500)(scope, receive, send)
        await app(scope, receive, send)

    return guard


if sys.argv[1:]:
    config = uvicorn.Config(guarded(server.streamable_http_app()), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    print("A banner, where only messages belong.", flush=True)
    server.run()
