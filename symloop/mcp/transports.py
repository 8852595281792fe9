"""The two ways to reach a server. Both hold secrets, so only `label` is ever shown."""

from __future__ import annotations

import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from symloop.errors import ConfigError
from symloop.messages import MAX_MEDIA_BYTES

if TYPE_CHECKING:
    import httpx2
    from mcp import MCPError

_SERVER_MESSAGE_KEY = "symloop/text"


class NotSent(Exception):
    """The request never reached the server. The text says why, and holds no secret."""


class Stdio:
    """A server that runs as our child process."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str | Path | None) -> None:
        self._command, self._env, self._cwd = command, _checked_strings(env, "env"), cwd
        # Only the first word: whoever passes a whole command line may have put a token in it.
        self.label = Path(re.split(r"[\s=]", command[0].strip())[0]).name
        self.identity = [command, sorted(env), str(cwd)]
        self.secrets = list(env.values())

    def open(self) -> AbstractAsyncContextManager[Any]:
        """Start the child, and give the streams from it and to it."""
        from mcp import StdioServerParameters, stdio_client

        # The package gives the child HOME, PATH and the like, and nothing else of ours.
        server = StdioServerParameters(
            command=self._command[0], args=list(self._command[1:]), env=self._env, cwd=self._cwd
        )
        return stdio_client(server, sys.__stderr__ or sys.stderr)  # A notebook's sys.stderr is no file.


class Http:
    """A server that speaks streamable HTTP."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:  # It is not quoted, since it may hold a token.
            raise ConfigError('An MCP server\'s URL must be like "https://host/mcp". For a command, use MCP.stdio.')
        self._url, self._headers = url, _checked_strings(headers, "headers")
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable() and value == value.strip()):
                raise ConfigError(f"headers[{name!r}] must be one line of ASCII. Strip any space or newline around it.")
        self.label = parts.netloc.rpartition("@")[2]
        self.identity = [self.label, parts.path, parts.query, sorted(headers)]
        tokens = [value.rpartition(" ")[2] for value in headers.values()]
        self.secrets = [*tokens, parts.password or "", *(value for _, value in parse_qsl(parts.query))]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        """Give the streams from the server and to it."""
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def check_access(response: httpx2.Response) -> None:
            if response.status_code == 401 and response.request.method == "POST":
                refusal = httpx2.ConnectError("Unauthorized", request=response.request)
                raise refusal from NotSent("HTTP 401: check the token in headers")

        timeout = httpx2.Timeout(30, read=None)  # How long a call may take is the agent's tool_timeout_s.
        async with (
            httpx2.AsyncClient(
                headers=self._headers, timeout=timeout, event_hooks={"response": [check_access]}
            ) as client,
            streamable_http_client(
                self._url, http_client=client, max_sse_event_size=2 * MAX_MEDIA_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


def _checked_strings(values: Mapping[str, str], what: str) -> dict[str, str]:
    for name, value in values.items():
        if not isinstance(value, str):
            raise ConfigError(f"{what}[{name!r}] is a {type(value).__name__}. It must be a string.")
    return dict(values)


Transport = Stdio | Http


@asynccontextmanager
async def open_relayed_streams(transport: Transport, dropped: Callable[[], object]) -> AsyncIterator[Any]:
    """Open the transport, hide the text of incoming errors from traces, and call `dropped` when the server goes."""
    import anyio
    from mcp.types import JSONRPCError

    to_client, from_relay = anyio.create_memory_object_stream[Any]()

    async def relay() -> None:
        with to_client:
            async for item in from_server:
                # The package puts an error's message in its spans, and that can quote arguments or a token.
                if isinstance(message := getattr(item, "message", None), JSONRPCError):
                    error = message.error
                    error.data = (error.data if isinstance(error.data, dict) else {}) | {
                        _SERVER_MESSAGE_KEY: error.message
                    }
                    error.message = f"Error {error.code}"
                await to_client.send(item)
        # Otherwise we would learn of an exit only when the next call fails, and could not tell whether that call ran.
        dropped()

    async with transport.open() as (from_server, to_server), anyio.create_task_group() as tasks:
        tasks.start_soon(relay)
        yield from_relay, to_server
        tasks.cancel_scope.cancel()


def server_message_of(error: MCPError) -> str:
    """What the server said, which `open_relayed_streams` has set aside."""
    return str(error.data.get(_SERVER_MESSAGE_KEY, error.message)) if isinstance(error.data, dict) else error.message
