"""An agent's settings, checked and turned into what runs need. It is shared by all of the agent's runs."""

from __future__ import annotations

import asyncio
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from symloop.cache import CachePolicy, Marker, resolve_policy
from symloop.config.inputs import read_parts
from symloop.config.settings import Settings, budgets_in, check
from symloop.errors import ConfigError, ToolError
from symloop.logs import log
from symloop.messages import Message, Text, ToolSpec, json_bytes
from symloop.providers import Provider, provider_for
from symloop.providers.wire import RequestHead, ttl_of
from symloop.runtime.prompt import Prompt
from symloop.store import Store, open_store
from symloop.tools import AnswerTool, ClientTool, FunctionTool, Tool, Toolset, ToolsetUnavailable
from symloop.usage import Usage

Observer = Callable[[str, str, Usage], object]
_PLATFORMS = ("anthropic", "bedrock", "vertex", "openai", "openai-chat", "openrouter")


class CompiledAgent:
    def __init__(self, settings: Settings, methods: Sequence[Tool], learned: dict[str, Any]) -> None:
        check(settings)
        self.settings = settings
        self.learned = learned
        """What each strategy has learned of this agent, by the strategy's name."""
        models: list[Any] = settings.model if isinstance(settings.model, list) else [settings.model]
        self.providers = [provider_for(model) for model in models or [""]]
        self.policy = CachePolicy.of(settings.cache)
        self.budgets = budgets_in(settings.budget)
        self.store = None if settings.store is None else open_store(settings.store)
        self.instructions = read_parts(settings.instructions or (), "instructions")
        if self.instructions.results or not all(isinstance(layer, Text) for layer in self.instructions.blocks):
            raise ConfigError("Instructions must be text. Put images and documents in the prompt.")
        self.answer = None if settings.output_type in (str, None) else AnswerTool(settings.output_type)
        self._toolsets = [item for item in settings.tools if isinstance(item, Toolset)]
        declared = [_as_tool(item) for item in settings.tools if not isinstance(item, Toolset)]
        self.tools = [*methods, *declared, *([self.answer] if self.answer else [])]
        self._discovered: list[Sequence[ToolSpec]] = [() for _ in self._toolsets]
        self._toolbox = Toolbox(self, self.tools)

    async def toolbox(self, store: Store) -> Toolbox:
        """Today's tools. The same object while they stay the same."""
        if self._toolsets:
            found = await asyncio.gather(*(_discover(toolset, store) for toolset in self._toolsets))
            if found != self._discovered:
                tools = [
                    toolset.tool(spec) for toolset, specs in zip(self._toolsets, found, strict=True) for spec in specs
                ]
                self._toolbox, self._discovered = Toolbox(self, self.tools + tools), found
        return self._toolbox

    def partial_answer(self, message: Message) -> Any:
        """What can serve as an answer in a reply that did not end normally, if anything."""
        if self.answer is None:
            return message.text or None
        try:
            return self.answer.read(message)
        except ToolError:
            return None

    def digest(self) -> str:
        policy = resolve_policy(agent=self.policy)
        heads = [self._toolbox.head(provider).fingerprint(0) for provider in self.providers]
        configuration = [heads, [toolset.key for toolset in self._toolsets], policy.describe()]
        return hashlib.sha256(json_bytes([*configuration, self.settings.max_output_tokens])).hexdigest()


class Toolbox:
    """One set of tools, and the head of each model's requests with them."""

    def __init__(self, compiled: CompiledAgent, tools: Sequence[Tool]) -> None:
        if repeated := [name for name, count in Counter(tool.name for tool in tools).items() if count > 1]:
            raise ConfigError(f'Two tools are named {repeated[0]!r}. Rename one with tool(function, name="...").')
        # One order, whatever order they arrived in: any other would be another prefix.
        ordered = sorted(tools, key=lambda tool: tool.name)
        self._specs = [tool.spec for tool in ordered]
        self.tools = {tool.name: tool for tool, spec in zip(ordered, self._specs, strict=True) if not spec.native}
        self.provider_tools = [spec.name for spec in self._specs if spec.native]
        self.pinned = (
            *(Marker(index, ttl_of(tool.cache_control)) for index, tool in enumerate(ordered) if tool.cache_control),
            *(Marker(len(ordered) + index, ttl) for index, ttl in compiled.instructions.marks),
        )
        self._layers = [layer.text for layer in compiled.instructions.blocks if isinstance(layer, Text)]
        self._options = compiled.settings.options
        self._heads: dict[Provider, Prompt] = {}
        for provider in compiled.providers:  # A fallback's mistakes should not wait for an outage.
            self.head(provider)

    def head(self, provider: Provider) -> Prompt:
        if provider not in self._heads:
            options = {name: value for name, value in self._options.items() if name not in _PLATFORMS}
            options |= self._options.get(provider.model.platform, {})
            self._heads[provider] = Prompt(provider.wire(RequestHead(self._layers, self._specs, options)))
        return self._heads[provider]


def _as_tool(item: object) -> Tool:
    match item:
        case Tool():
            return item
        case Mapping():
            return _raw_tool(dict(item))
        case _ if callable(item) and not isinstance(item, type):
            is_plain = "<locals>" not in getattr(item, "__qualname__", "<locals>") and not hasattr(item, "__self__")
            return _module_function_tool(item) if is_plain else FunctionTool(item)
    raise ConfigError(f"{item!r} is not a tool. Use a function, a Tool, a toolset, or agent.as_tool(...).")


# Agents are often built per request, and a schema takes a millisecond. Closures are left out: they hold data.
_module_function_tool = functools.lru_cache(maxsize=4096)(FunctionTool)


def _raw_tool(raw: dict[str, Any]) -> Tool:
    cache_control = raw.pop("cache_control", None)
    match raw:
        case {"name": str(name), "input_schema": dict(schema)}:
            spec = ToolSpec(name, raw.get("description", ""), schema)
        case {"type": str(kind)} if kind not in ("function", "custom"):
            spec = ToolSpec(raw.get("name", kind.replace(":", "_")), "", {}, native=raw)
        case _:
            raise ConfigError('A tool given as a dict needs "name" and "input_schema", or a provider\'s own "type".')
    return ClientTool(spec, cache_control=cache_control)


async def _discover(toolset: Toolset, store: Store) -> Sequence[ToolSpec]:
    """A toolset that is only unreachable stays declared, or the prefix would change and change back."""
    key = ("toolset", toolset.key)
    (known,) = await store.get_documents(key)
    try:
        specs = sorted(await toolset.discover(), key=lambda spec: spec.name)
    except ToolsetUnavailable as error:
        if known is None:
            raise ConfigError(f"{error} Its tools are not known from an earlier run either.") from error
        log("warning", "toolset_unavailable", toolset=toolset.key)
        return [ToolSpec(**spec) for spec in known]
    if (current := [asdict(spec) for spec in specs]) != known:
        await store.update_document(key, lambda _: current)
    return specs
