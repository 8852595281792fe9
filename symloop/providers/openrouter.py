"""OpenRouter: Chat Completions in front of many hosts, each with its own cache and its own price."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from symloop.errors import ConfigError
from symloop.messages import ToolResult
from symloop.models import Model
from symloop.models.catalog import DEAREST_HOST
from symloop.providers.openai import OpenAIChat
from symloop.providers.openai.chat_requests import ChatWire
from symloop.providers.openai.requests import LEAST_OUTPUT_TOKENS
from symloop.providers.wire import RequestHead, RequestTail, Wire, cache_control, nested, ttl_of

_LEAST_THINKING_TOKENS = 1024


class OpenRouter(OpenAIChat):
    """Any model on OpenRouter, by its id there, such as "anthropic/claude-sonnet-5.6"."""

    platform = "openrouter"
    environment_prefix = "OPENROUTER_"
    default_url = "https://openrouter.ai/api/v1"
    count_path = None

    def client_settings(self) -> dict[str, Any]:
        # The SDK would fill whatever we leave out from OpenAI's variables.
        api_key = self._api_key or (None if self._base_url else self._variable("API_KEY"))
        if not api_key and self.url == self.default_url:
            raise self.missing_key()
        return self.isolated_settings(self.url, api_key)

    def make_wire(self, head: RequestHead) -> Wire:
        if ":online" in self.model.id or "@preset/" in self.model.id:
            raise ConfigError(
                f"{self.model.name} can add searches or other models after the cost was reserved. Use a plain model id."
            )
        return OpenRouterWire(self.model, head)


class OpenRouterWire(ChatWire):
    """Chat Completions, with Claude's markers where the model takes them, and a limit on the host's price."""

    refused = ("route", "plugins", "transforms", "preset", "image_config")

    def __init__(self, model: Model, head: RequestHead) -> None:
        self._takes_cache_control = bool(model.rules.slots) and not model.rules.implicit_writes
        options = dict(head.options)
        if self._takes_cache_control and options.get("cache_control"):
            self.own_automatic = ttl_of(options.pop("cache_control"))
        if self._takes_cache_control:  # `can_mark` says which results.
            model = replace(model, rules=replace(model.rules, markable=model.rules.markable | {"tool_result"}))
        super().__init__(model, replace(head, options=options))

    def can_mark(self, results: Sequence[ToolResult]) -> bool:
        """OpenRouter takes a marker on Claude's tool results, but does not document it.

        So it is kept for a turn whose calls and results are more than the top-level marker looks back over.
        """
        rules = self.model.rules
        is_needed = not (self._takes_cache_control and rules.automatic) or 2 * len(results) >= rules.lookback
        return is_needed and super().can_mark(results)

    def read_thinking(self, options: dict[str, Any]) -> None:
        thinking = nested(options, "thinking")
        budget = thinking.get("budget_tokens")
        asked = {"max_tokens": budget} if budget else {"enabled": thinking.get("type") != "disabled"}
        options["reasoning"] = asked | nested(options, "reasoning")
        del options["thinking"]

    def read_options(self, options: dict[str, Any], head: RequestHead) -> None:
        if "effort" in options:
            effort, reasoning = options.pop("effort"), nested(options, "reasoning")
            # OpenRouter takes a budget or an effort, and refuses both.
            options["reasoning"] = reasoning if "max_tokens" in reasoning else {**reasoning, "effort": effort}
        reasoning = nested(options, "reasoning")
        effort = reasoning.get("effort", options.get("reasoning_effort", "none"))
        if self._takes_cache_control and (effort != "none" or reasoning.get("max_tokens") or reasoning.get("enabled")):
            # This can become a thinking budget, which the output limit must exceed. So no keep-alive is cheap.
            self.min_output_tokens = max(int(reasoning.get("max_tokens", 0)), _LEAST_THINKING_TOKENS) + 1
        elif self.model.rules.slots:
            self.refresh_limits = (1 if self._takes_cache_control else LEAST_OUTPUT_TOKENS,)
        if (
            not self.model.rules.automatic
        ):  # A PDF that the model cannot read would go to a parser that bills by the page.
            options["plugins"] = [{"id": "file-parser", "pdf": {"engine": "native"}}]
        self._limit_price(options)

    def _limit_price(self, options: dict[str, Any]) -> None:
        """Hold for the dearest host that may serve us, and have OpenRouter pass over any that is dearer."""
        if self.model.prices is None:
            return
        self.surcharges = [DEAREST_HOST]
        rates, routing = self.model.prices.rates(0, self.surcharges), nested(options, "provider")
        limits = {"prompt": rates.input / 10**6, "completion": rates.output / 10**6, "request": 0}
        own = nested(routing, "max_price")
        if any(not isinstance(own.get(name, 0), int | float) or own.get(name, 0) > limits[name] for name in limits):
            raise ConfigError(
                f"provider.max_price={own!r} must be numbers no higher than the cost is reserved at: {limits}. "
                f'To allow dearer hosts, use register_model("{self.model.name}", dearest_host=...).'
            )
        options["provider"] = {**routing, "max_price": limits | own}

    def marker(self, ttl: str) -> bytes:
        return cache_control(ttl) if self._takes_cache_control else super().marker(ttl)

    def cache_fields(self, tail: RequestTail) -> dict[str, Any]:
        # The session keeps a conversation on the host that has its cache.
        sticky = {} if "session_id" in self.options else {"session_id": tail.conversation}
        if not self._takes_cache_control:
            return sticky | super().cache_fields(tail)
        return sticky | ({"cache_control": {"type": "ephemeral", "ttl": tail.automatic}} if tail.automatic else {})
