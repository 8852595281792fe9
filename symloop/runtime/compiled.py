"""An agent's settings, checked and turned into what runs need."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from symloop.cache import CachePolicy, as_trim_policy, resolve_policy
from symloop.config import Settings, budgets_in, check_settings, read_parts
from symloop.conversation import Toolbox
from symloop.errors import ConfigError, ToolError
from symloop.logs import log
from symloop.messages import Message, ToolSpec, json_bytes
from symloop.providers import Provider, provider_for
from symloop.runtime.instructions import Instructions
from symloop.runtime.recall import recall_cleared
from symloop.store import Store, open_store
from symloop.tools import AnswerTool, Tool, Toolset, ToolsetUnavailable, as_tool


class CompiledAgent:
    """What all of an agent's runs share. Making one raises `ConfigError` for any setting that cannot work.

    Front ends may read its attributes: `settings`, `providers`, `policy`, `budgets`, `store`, `instructions`, `tools`,
    and `answer`, which is the tool that takes typed output.
    """

    def __init__(self, settings: Settings, methods: Sequence[Tool], learned: dict[str, Any]) -> None:
        check_settings(settings)
        self.settings = settings
        self.learned = learned
        """What each strategy has learned of this agent, by the strategy's name."""
        self._named_providers: dict[str, Provider] = {}
        self.providers = self.providers_for(settings.model)
        self.policy = CachePolicy.of(settings.cache)
        self.trim = as_trim_policy(settings.trim)
        self.budgets = budgets_in(settings.budget)
        self.store = None if settings.store is None else open_store(settings.store)
        self.instructions = Instructions(settings.instructions)
        self.answer = None if settings.output_type in (str, None) else AnswerTool(settings.output_type)
        self._toolsets = [item for item in settings.tools if isinstance(item, Toolset)]
        declared = [as_tool(item) for item in settings.tools if not isinstance(item, Toolset)]
        self.tools = [*methods, *declared, *([self.answer] if self.answer else [])]
        self._discovered: list[_Listing] = [_Listing([], "") for _ in self._toolsets]
        self._toolbox = self._toolbox_of(self.tools)

    async def toolbox(self, store: Store) -> Toolbox:
        """The tools as they are now, toolsets included. It is the same object while they stay the same."""
        if self._toolsets:
            found = await asyncio.gather(*(_discover(toolset, store) for toolset in self._toolsets))
            if found != self._discovered:
                listed = zip(self._toolsets, found, strict=True)
                tools = [toolset.tool(spec) for toolset, listing in listed for spec in listing.specs]
                layers = [listing.instructions for listing in found]
                self._toolbox, self._discovered = self._toolbox_of(self.tools + tools, layers), found
        return self._toolbox

    def providers_for(self, model: str | Provider | Sequence[str | Provider]) -> list[Provider]:
        """The providers for a `model=` value. A name gives the same object each time, so its encoding is reused."""
        models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        for name in models or [""]:
            if isinstance(name, str) and name not in self._named_providers:
                self._named_providers[name] = provider_for(name)
        return [self._named_providers[each] if isinstance(each, str) else provider_for(each) for each in models]

    def digest(self) -> str:
        """A hash of all that shapes the agent's requests."""
        policy = resolve_policy(agent=self.policy)
        heads = [self._toolbox.head(provider).fingerprint(0) for provider in self.providers]
        configuration = [heads, [toolset.key for toolset in self._toolsets], policy.describe()]
        return hashlib.sha256(json_bytes([*configuration, self.settings.max_output_tokens])).hexdigest()

    def _toolbox_of(self, tools: Sequence[Tool], toolset_layers: Sequence[str] = ()) -> Toolbox:
        fixed = self.instructions.fixed
        layers = [*fixed.blocks, *read_parts(toolset_layers, "instructions").blocks]
        if self.trim and any(tool is not self.answer for tool in tools):
            tools = [*tools, recall_cleared]  # Declared from the start, since adding it later would lose the cache.
        toolbox = Toolbox(tools, instructions=fixed._replace(blocks=layers), options=self.settings.options)
        for provider in self.providers:  # A fallback's mistakes should not wait for an outage.
            toolbox.head(provider)
        return toolbox


def partial_answer(message: Message, answer_tool: AnswerTool | None) -> Any:
    """What can serve as an answer in a reply that did not end normally, or None."""
    if answer_tool is None:
        return message.text or None
    try:
        return answer_tool.read(message)
    except ToolError:
        return None


class _Listing(NamedTuple):
    specs: Sequence[ToolSpec]
    instructions: str


async def _discover(toolset: Toolset, store: Store) -> _Listing:
    """A toolset that is only unreachable stays declared, or the prefix would change and change back."""
    specs_key, instructions_key = ("toolset", toolset.key), ("toolset instructions", toolset.key)
    known_specs, known_instructions = await store.get_documents(specs_key, instructions_key)
    try:
        specs = sorted(await toolset.discover(), key=lambda spec: spec.name)
    except ToolsetUnavailable as error:
        if known_specs is None:
            raise ConfigError(f"{error} Its tools are not known from an earlier run either.") from error
        log("warning", "toolset_unavailable", toolset=toolset.key)
        return _Listing([ToolSpec(**spec) for spec in known_specs], known_instructions or "")
    if (current := [asdict(spec) for spec in specs]) != known_specs:
        await store.update_document(specs_key, lambda _: current)
    if (instructions := toolset.instructions) != (known_instructions or ""):
        await store.update_document(instructions_key, lambda _: instructions)
    return _Listing(specs, instructions)
