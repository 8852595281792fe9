"""The served agents, and the copies of them that carry a client's system text, tools and limits."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from symloop.agent import Agent
from symloop.errors import ConfigError
from symloop.messages import json_bytes, to_json
from symloop.reporting import Subscriber
from symloop.server.client_request import ClientRequest
from symloop.server.output_format import options_with_format
from symloop.server.problems import Problem
from symloop.store import Store
from symloop.tools import ClientTool

MAX_COPIES_BYTES = 64 * 2**20
_COPY_OVERHEAD_BYTES = 64 * 2**10
_BYTES_KEPT_PER_BYTE = 4
"""A copy keeps its system text and tools as they came, and again in the encoded request of each model."""


class _Copy(NamedTuple):
    agent: Agent
    size: int


class ServedAgents:
    """The agents of a server, each set to use the server's store."""

    def __init__(self, agents: Sequence[Agent], store: Store, subscriber: Subscriber) -> None:
        self.by_name: dict[str, Agent] = {}
        for agent in agents:
            served = agent.replace(store=store, subscribers=[*agent.subscribers, subscriber])
            name = served.compiled.settings.name
            if self.by_name.setdefault(name, served) is not served:
                raise ConfigError(f'Two agents are named {name!r}. Give one another with name="...".')
        # Copies are reused, so that each encodes its tools and instructions only once.
        self._copies: LRUCache[bytes, _Copy] = LRUCache(MAX_COPIES_BYTES, lambda copy: copy.size)

    def forget_copies(self) -> None:
        """Drop the copies, and with them the system texts that clients sent."""
        self._copies.clear()

    def get(self, name: str) -> Agent:
        """The agent with this name, or a 404."""
        if name not in self.by_name:
            known = ", ".join(self.by_name) or "none, only its gateway at /anthropic and /openai/v1"
            raise Problem(404, f"model: No agent is named {name!r:.100}. This server has {known}.")
        return self.by_name[name]

    def for_request(self, request: ClientRequest, *, tenant: str | None, keep_open: bool) -> Agent:
        """A copy of the requested agent with the client's system text, tools and output limit."""
        agent = self.get(request.agent)
        _check_tools(agent, request)
        limit = min(agent.max_output_tokens, request.max_output_tokens or agent.max_output_tokens)
        tools = [
            (tool.name, tool.description, tool.schema, tool.strict, tool.provider_fields) for tool in request.tools
        ]
        described = json_bytes([request.agent, tenant, keep_open, limit, request.system, tools, request.output_format])
        key = hashlib.sha256(described).digest()
        if key not in self._copies:
            size = _BYTES_KEPT_PER_BYTE * len(described) + _COPY_OVERHEAD_BYTES
            copy = _copy(agent, request, tenant=tenant, max_output_tokens=limit, keep_open=keep_open)
            self._copies[key] = _Copy(copy, min(size, MAX_COPIES_BYTES))
        return self._copies[key].agent


def _check_tools(agent: Agent, request: ClientRequest) -> None:
    called = {call.name for message in request.history for call in message.calls}
    if not (request.tools or called):
        return
    own = [tool for tool in agent.compiled.tools if tool is not agent.compiled.answer]
    if not (own or agent.tools):
        return
    if request.tools:
        raise Problem(
            400, f"tools: {request.agent} has tools of its own, and takes none from a client. Leave them out."
        )
    # The model trusts what its tools returned, so a client must not write that for it.
    if called - {tool.name for tool in own if isinstance(tool, ClientTool)}:
        raise Problem(400, f"messages: {request.agent} runs its tools on the server. Leave out tool calls and results.")


def _copy(
    agent: Agent, request: ClientRequest, *, tenant: str | None, max_output_tokens: int, keep_open: bool
) -> Agent:
    compiled = agent.compiled
    copy = agent.replace(
        model=compiled.providers,
        instructions=[*compiled.instructions.layers, *request.system],
        tools=[*agent.tools, *map(ClientTool, request.tools)],
        max_output_tokens=max_output_tokens,
        keep_open=keep_open,
        options=options_with_format(agent, request.output_format) if request.output_format else agent.options,
        cache_namespace=agent.cache_namespace if tenant is None else to_json([agent.cache_namespace, tenant]),
    )
    _ = copy.compiled  # Compiling raises for bad settings, before the copy can be cached.
    return copy
