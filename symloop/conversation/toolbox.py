"""One set of tools, and the start of each model's requests with them."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from symloop.cache import Marker
from symloop.config import Parts
from symloop.conversation.encoded import EncodedRequest
from symloop.conversation.packing import pack_instructions, pack_tools, unpack
from symloop.errors import ConfigError
from symloop.logs import log
from symloop.messages import Text
from symloop.providers import Provider
from symloop.providers.wire import RequestHead, ttl_of
from symloop.session import PackedHead
from symloop.tools import AnswerTool, Tool, why_unusable

# An option under one of these names is a group of options for that platform alone.
_PLATFORMS = ("anthropic", "bedrock", "vertex", "openai", "openai-chat", "openrouter")
_OVERHEAD_BYTES, _BYTES_PER_TOOL = 8000, 3000


class Toolbox:
    """The tools, instructions and options that every request of an agent starts with. It is shared by all its runs."""

    layers: list[str]
    _packed: PackedHead | None

    def __init__(self, tools: Sequence[Tool], *, instructions: Parts, options: Mapping[str, Any]) -> None:
        if repeated := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise ConfigError(f'Two tools are named {repeated[0]!r}. Rename one with tool(function, name="...").')
        # One order, whatever order they arrived in: any other would be another prefix.
        ordered = sorted(tools, key=lambda tool: tool.name)
        unusable = {tool.name: reason for tool in ordered if (reason := why_unusable(tool.spec))}
        self.notices = [
            (f"tool_left_out:{name}", f"The tool {name} is left out, since no provider would take it: {reason}")
            for name, reason in unusable.items()
        ]
        """A code and a message for each tool that the model is not given."""
        for name in unusable:
            log("warning", "tool_left_out", tool=name)
        ordered = [tool for tool in ordered if tool.name not in unusable]
        self.specs = [tool.spec for tool in ordered]
        self.hosted_tools = [spec.name for spec in self.specs if spec.runs_at_provider]
        """The names of the tools that the provider runs itself."""
        self.tools = {
            tool.name: tool for tool, spec in zip(ordered, self.specs, strict=True) if not spec.runs_at_provider
        }
        """The tools whose calls we answer, by name."""
        self.answer = next((tool for tool in ordered if isinstance(tool, AnswerTool)), None)
        """The tool that takes typed output."""
        self._pinned_on_tools = tuple(
            Marker(index, ttl_of(tool.cache_control)) for index, tool in enumerate(ordered) if tool.cache_control
        )
        self.options = options
        self._packed_tools = cache(partial(pack_tools, self.specs))  # Copies with other instructions share it.
        self._set_instructions(instructions)

    def with_instructions(self, instructions: Parts) -> Toolbox:
        """The same tools and options with other instructions."""
        other = copy.copy(self)
        other._set_instructions(instructions)
        return other

    @property
    def size_bytes(self) -> int:
        """About how much memory it takes once it has been encoded: as text, as pieces and as a request."""
        return _OVERHEAD_BYTES + 3 * sum(map(len, self.layers)) + _BYTES_PER_TOOL * len(self.specs)

    def head(self, provider: Provider) -> EncodedRequest:
        """A request to this provider that has no messages yet. Raises `ConfigError` for what it cannot take."""
        if provider not in self._heads:
            head = RequestHead(self.layers, self.specs, self._options_for(provider))
            self._heads[provider] = EncodedRequest(provider.wire(head))
        return self._heads[provider]

    def earlier_head(self, provider: Provider, packed: PackedHead) -> EncodedRequest:
        """The head with which an epoch began, under today's options, for requests that hold changes to it."""
        head = replace(unpack(packed), options=self._options_for(provider), has_changes=True)
        return EncodedRequest(provider.wire(head))

    def packed(self) -> PackedHead:
        """The instructions and tools, for a session's records."""
        self._packed = self._packed or PackedHead(pack_instructions(self.layers), self._packed_tools())
        return self._packed

    def _options_for(self, provider: Provider) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if name not in _PLATFORMS}
        return options | dict(self.options.get(provider.model.platform, {}))

    def _set_instructions(self, instructions: Parts) -> None:
        self._packed = None
        self.layers = [layer.text for layer in instructions.blocks if isinstance(layer, Text)]
        on_layers = (Marker(len(self.specs) + index, ttl) for index, ttl in instructions.marks)
        self.pinned = (*self._pinned_on_tools, *on_layers)
        """The caller's own cache markers on tools and instructions."""
        self._heads: WeakKeyDictionary[Provider, EncodedRequest] = WeakKeyDictionary()
