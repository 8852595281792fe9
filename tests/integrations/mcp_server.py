"""An MCP server for the tests: `mcp_server.py FOLDER [PORT]`. Files in the folder steer it and record its calls."""

import base64
import json
import os
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])


def note(name, line):
    with (FOLDER / name).open("a") as file:
        print(line, file=file)


note("pids", os.getpid())
if (FOLDER / "down").exists():
    sys.exit(1)
while (FOLDER / "late").exists():
    time.sleep(0.02)

import anyio  # noqa: E402
from mcp import MCPError, stdio_server, types  # noqa: E402
from mcp.server import Server  # noqa: E402
from mcp.server.streamable_http import EventStore  # noqa: E402
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler  # noqa: E402
from mcp.shared.message import SessionMessage  # noqa: E402
from mcp.shared.subscriptions import ToolsListChanged  # noqa: E402

NAMES = ["echo", "crash", "hang", "environment", "result", "fail", "grow", "files.read", "files/read", "x" * 100]
ANY = {"type": "object", "anyOf": [{"properties": {"text": {"type": "string"}}}]}
PAGE = 3
CHANGES = InMemorySubscriptionBus()


async def list_tools(context, params):
    start = int(params.cursor or 0) if params else 0
    if not start:
        note("listings", "")
    names = sorted(NAMES, reverse=(FOLDER / "reversed").exists())
    tools = [types.Tool(name=name, description="A tool.", input_schema=ANY) for name in names[start : start + PAGE]]
    return types.ListToolsResult(tools=tools, next_cursor=str(start + PAGE) if start + PAGE < len(names) else None)


async def call_tool(context, params):
    note("calls", params.name)
    arguments, text = params.arguments, params.name
    match params.name:
        case "echo":
            text = arguments["text"]
        case "crash":
            await anyio.sleep(arguments.get("after_s", 0))
            os._exit(1)
        case "hang":
            try:
                await anyio.sleep_forever()
            finally:
                note("cancelled", "")
        case "environment":
            text = json.dumps(dict(os.environ))
        case "result" if "image_bytes" in arguments:
            data = base64.b64encode(bytes(arguments["image_bytes"])).decode()
            return types.CallToolResult(content=[types.ImageContent(data=data, mime_type="image/png")])
        case "result":
            return types.CallToolResult.model_validate(arguments)
        case "fail":
            raise MCPError(arguments["code"], arguments["text"])
        case "grow" if not (FOLDER / "older").exists():
            NAMES.append("grown")
            await CHANGES.publish(ToolsListChanged())
        case "grow":
            NAMES.append("grown")
            await context.session.send_tool_list_changed()
    return types.CallToolResult(content=[types.TextContent(text=text)])


server = Server(
    "tests", on_list_tools=list_tools, on_call_tool=call_tool, on_subscriptions_listen=ListenHandler(CHANGES)
)


async def serve_stdio():
    async with stdio_server() as (read, write):
        if (FOLDER / "older").exists():
            request = (await read.receive()).message
            refusal = types.ErrorData(code=types.METHOD_NOT_FOUND, message="Unknown")
            await write.send(SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=request.id, error=refusal)))
        await server.run(read, write, server.create_initialization_options())
    while (FOLDER / "stubborn").exists():
        time.sleep(0.02)


class Numbering(EventStore):
    """Events with ids make a client of the older protocol try to resume a broken answer."""

    async def store_event(self, stream_id, message):
        return os.urandom(8).hex()

    async def replay_events_after(self, last_event_id, send_callback):
        return None


def serve_http(port):
    import uvicorn
    from starlette.responses import Response

    inner = server.streamable_http_app(event_store=Numbering(), retry_interval=10)

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if headers and (FOLDER / "token").exists() and headers.get(b"authorization") != (FOLDER / "token").read_bytes():
            return await Response(status_code=401)(scope, receive, send)
        if headers.get(b"mcp-method") == b"server/discover" and (FOLDER / "older").exists():
            return await Response(status_code=400)(scope, receive, send)
        return await inner(scope, receive, send)

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="critical")


if len(sys.argv) > 2:
    serve_http(int(sys.argv[2]))
else:
    anyio.run(serve_stdio)
