"""A server as a toolset: which of its tools the model sees, and what a call's failure tells it."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from symloop.errors import ConfigError, ToolError
from symloop.mcp import results, translate
from symloop.mcp.client import ReconnectingClient
from symloop.mcp.connection import AnswerLost
from symloop.mcp.transports import Http, NotSent, Stdio, Transport, server_message_of
from symloop.messages import ToolCall, ToolSpec, json_bytes
from symloop.tools import Context, Tool, Toolset, ToolsetUnavailable, to_result
from symloop.tools.base import ApprovalRule

if TYPE_CHECKING:
    from mcp.types import CallToolResult
    from mcp.types import Tool as ServerTool

SHORTEST_SECRET_CHARS = 8
MAX_INSTRUCTIONS_CHARS = 50_000
OUTCOME_UNKNOWN = "The outcome of this call is unknown: it may or may not have taken effect."


class MCPOptions(TypedDict, total=False):
    """The keywords that `MCP.stdio` and `MCP.http` share. docs/mcp.md explains each."""

    prefix: str
    allow: Collection[str] | None
    approval: bool | Collection[str] | Mapping[str, ApprovalRule]
    idempotent: Collection[str]
    finish_on_cancel: Collection[str]
    defer: bool | Collection[str]
    instructions: bool
    connect_timeout_s: float


class MCP(Toolset):
    """Make one with `MCP.stdio` or `MCP.http`. It connects on first use, and any number of runs may share it."""

    def __init__(
        self,
        transport: Transport,
        *,
        prefix: str = "",
        allow: Collection[str] | None = None,
        approval: bool | Collection[str] | Mapping[str, ApprovalRule] = False,
        idempotent: Collection[str] = (),
        finish_on_cancel: Collection[str] = (),
        defer: bool | Collection[str] = False,
        instructions: bool = True,
        connect_timeout_s: float = 30,
    ) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise ConfigError("An MCP server needs the mcp package. Run `pip install 'symloop[mcp]'`.")
        if not 0 < connect_timeout_s < float("inf"):
            raise ConfigError(f"connect_timeout_s={connect_timeout_s!r} must be a number above zero.")
        self._transport, self._prefix = transport, prefix
        self._mentioned: set[str] = set()
        self._allowed = None if allow is None else self._by_name(allow, "allow")
        self._all_need_approval = approval is True
        self._approval = self._by_name(() if isinstance(approval, bool) else approval, "approval")
        self._idempotent = self._by_name(idempotent, "idempotent")
        self._finish_on_cancel = self._by_name(finish_on_cancel, "finish_on_cancel")
        self._all_deferred = defer is True
        self._deferred = self._by_name(() if isinstance(defer, bool) else defer, "defer")
        self._uses_instructions = instructions
        identity = json_bytes([transport.identity, prefix, self._allowed and sorted(self._allowed)])
        if defer or not instructions:  # These change what is stored under the key.
            identity += json_bytes([self._all_deferred, sorted(self._deferred), instructions])
        self._key = f"mcp:{transport.label}:{hashlib.sha256(identity).hexdigest()[:12]}"
        self._client = ReconnectingClient(transport, connect_timeout_s)
        weakref.finalize(self, self._client.end)
        self._listed: list[ServerTool] | None = None
        self._specs: list[ToolSpec] = []
        self._server_names: dict[str, str] = {}

    @classmethod
    def stdio(
        cls,
        command: str | Path,
        *args: str | Path,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        **options: Unpack[MCPOptions],
    ) -> Self:
        """A server that we start. Its environment is `env` and a few basics, such as PATH and HOME."""
        if not all(isinstance(word, str | os.PathLike) for word in (command, *args)):
            raise ConfigError('Give the command word by word, as in MCP.stdio("python", "server.py").')
        return cls(Stdio([os.fspath(word) for word in (command, *args)], env or {}, cwd), **options)

    @classmethod
    def http(cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Unpack[MCPOptions]) -> Self:
        """A server that speaks streamable HTTP."""
        return cls(Http(url, headers or {}), **options)

    def __repr__(self) -> str:
        return f"MCP({self._transport.label!r})"

    @property
    def key(self) -> str:
        return self._key

    @property
    def instructions(self) -> str:
        if not (self._uses_instructions and self._specs and (text := self._client.instructions.strip())):
            return ""
        names = f" Its tools' names start with {self._prefix}_." if self._prefix else ""
        # The heading keeps a server's words from passing for those of the agent's author.
        heading = f"An MCP server gives these notes on the use of its tools.{names}"
        return to_result("", f"{heading}\n\n{text}", MAX_INSTRUCTIONS_CHARS).text

    def close(self) -> None:
        """Disconnect, and wait until a child process has ended. Using the toolset again connects again."""
        self._client.close()

    async def discover(self) -> Sequence[ToolSpec]:
        try:
            return self._specs_of(await self._client.tools())
        except NotSent as error:
            raise ToolsetUnavailable(self._unreachable(error)) from None

    def tool(self, spec: ToolSpec) -> Tool:
        approval = self._all_need_approval or self._approval.get(spec.name, False)
        return _RemoteTool(
            spec,
            self,
            approval=approval,
            idempotent=spec.name in self._idempotent,
            finish_on_cancel=spec.name in self._finish_on_cancel,
        )

    async def call(self, call: ToolCall) -> object:
        """Run a call on the server. Raises `ToolError` with what the model should know of a failure."""
        from mcp import MCPError, types

        arguments = translate.arguments_of(call)
        try:
            result = await self._send(call.name, arguments)
        except NotSent as error:
            raise ToolError(f"Not run. {self._unreachable(error)}") from None
        except AnswerLost:
            raise ToolError(f"The connection to the MCP server was lost. {OUTCOME_UNKNOWN}") from None
        except MCPError as error:
            was_refused = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
            raise ToolError(
                f"{self._without_secrets(server_message_of(error))}\n{'' if was_refused else OUTCOME_UNKNOWN}".strip()
            ) from None
        parts = results.parts_of(result)
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            if files := sum(not isinstance(part, str) for part in parts):
                text += f"\n[Left out: {files} file(s) attached to this error.]"
            raise ToolError(self._without_secrets(text) or "The tool failed.")
        return text if all(isinstance(part, str) for part in parts) else parts

    async def _send(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        if self._listed is None:  # The tool was declared from the store, which does not hold the server's own names.
            self._specs_of(await self._client.tools())
        if (server_name := self._server_names.get(name)) is None:
            raise ToolError("Not run. The MCP server no longer has this tool.")
        return await self._client.request(lambda client: client.call_tool(server_name, arguments))

    def _specs_of(self, listed: list[ServerTool]) -> list[ToolSpec]:
        if listed is not self._listed:
            names = {tool.name for tool in listed}
            # A slip in `approval` would let the real tool run unasked.
            if self._listed is None and (unknown := self._mentioned - names):
                raise ConfigError(f"{self!r} has no tool {min(unknown)!r}. Its tools are: {sorted(names)}.")
            tools = {translate.name_for(self._prefix, tool.name): tool for tool in listed}
            tools = {name: tool for name, tool in tools.items() if self._allowed is None or name in self._allowed}
            self._server_names = {name: tool.name for name, tool in tools.items()}
            self._specs = [
                translate.spec_of(self._prefix, tool, defer=self._all_deferred or name in self._deferred)
                for name, tool in tools.items()
            ]
            self._listed = listed
        return self._specs

    def _by_name(self, names: Collection[str] | Mapping[str, ApprovalRule], option: str) -> dict[str, ApprovalRule]:
        """An option's rules under the names that the model sees, since a stored spec lacks the server's own."""
        if isinstance(names, str) or not isinstance(names, Collection):
            raise ConfigError(f'{option}={names!r} must be a list of the server\'s tool names, such as ["search"].')
        self._mentioned.update(names)
        rules = names if isinstance(names, Mapping) else dict.fromkeys(names, True)
        return {translate.name_for(self._prefix, name): rule for name, rule in rules.items()}

    def _unreachable(self, error: NotSent) -> str:
        return f"The MCP server {self._transport.label!r} cannot be reached: {error}."

    def _without_secrets(self, text: str) -> str:
        """Servers like to quote the credential that they reject."""
        for secret in self._transport.secrets:
            if len(secret) >= SHORTEST_SECRET_CHARS:
                text = text.replace(secret, "[hidden]")
        return text


class _RemoteTool(Tool):
    def __init__(self, spec: ToolSpec, server: MCP, **settings: Any) -> None:
        super().__init__(spec.name, **settings)
        self._spec, self._server = spec, server

    @property
    def spec(self) -> ToolSpec:
        return self._spec

    async def run(self, call: ToolCall, context: Context[Any]) -> object:
        return await self._server.call(self.restore_call(call))
