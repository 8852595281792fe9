"""The three model APIs that the meter reads, and which other requests are free."""

from __future__ import annotations

import re
from dataclasses import dataclass

import httpx2

from symloop.providers import Anthropic, OpenAI, OpenAIChat
from symloop.providers.sdk import SdkProvider


@dataclass(frozen=True, kw_only=True, eq=False)
class Api:
    """Where one protocol keeps the parts of a request that the meter needs."""

    path: str
    """How the path of a model call ends."""
    provider: type[SdkProvider]
    head_fields: tuple[str, ...]
    """The fields for tools and instructions, in the prompt's order."""
    list_field: str
    text_type: str
    """The type of the content part that a plain string stands for."""
    limit_fields: tuple[str, ...]
    setting_fields: tuple[str, ...]
    """The options that change the price, the cache or the output limits that the provider takes."""
    unbounded_fields: tuple[str, ...]
    """The options with which a request can cost more than its prompt and its output limit."""
    hosted_tool_fields: tuple[str, ...] = ()
    """The options that turn on a tool which the provider runs."""


MESSAGES = Api(
    path="/v1/messages",
    provider=Anthropic,
    head_fields=("tools", "system"),
    list_field="messages",
    text_type="text",
    limit_fields=("max_tokens",),
    setting_fields=("thinking", "output_config", "tool_choice", "speed", "inference_geo"),
    unbounded_fields=("compaction", "fallbacks", "billing_policy"),
    hosted_tool_fields=("mcp_servers",),
)
RESPONSES = Api(
    path="/responses",
    provider=OpenAI,
    head_fields=("tools", "instructions"),
    list_field="input",
    text_type="input_text",
    limit_fields=("max_output_tokens",),
    setting_fields=("reasoning", "text", "parallel_tool_calls", "prompt_cache_key", "service_tier"),
    unbounded_fields=("background", "prompt", "models", "plugins"),
)
CHAT = Api(
    path="/chat/completions",
    provider=OpenAIChat,
    head_fields=("tools", "functions"),
    list_field="messages",
    text_type="text",
    limit_fields=("max_completion_tokens", "max_tokens"),
    setting_fields=(
        *("reasoning", "reasoning_effort", "response_format", "verbosity"),
        *("parallel_tool_calls", "prompt_cache_key", "service_tier"),
    ),
    unbounded_fields=(
        *("prediction", "audio", "models", "fallbacks", "plugins", "preset"),
        *("best_of", "n_cmpl", "n_predict", "num_predict", "max_new_tokens"),
    ),
    hosted_tool_fields=("web_search_options", "search_parameters", "enable_search"),
)

_FREE_POSTS = re.compile(
    r"/(count_tokens|count-tokens(:rawPredict)?|input_tokens|moderations|oauth/token|cancel)$"
    r"|(?<!/containers)/(v1|openai)/(files|uploads|skills|conversations|user_profiles|organizations?)(/|$)"
)


def api_at(path: str) -> Api | None:
    """The API whose model calls are posted to this path, under any base URL."""
    path = path.rstrip("/")
    return next((api for api in (MESSAGES, RESPONSES, CHAT) if path.endswith(api.path)), None)


def is_free(request: httpx2.Request) -> bool:
    """Whether the request starts no paid work. A WebSocket can, out of our sight."""
    if request.method == "POST":
        return bool(_FREE_POSTS.search(request.url.path))
    return "upgrade" not in request.headers


def is_on_subscription(request: httpx2.Request) -> bool:
    """Whether a Claude or ChatGPT plan pays for the request. It has no bill, and its rules are not the API's."""
    headers = request.headers
    return headers.get("authorization", "").startswith("Bearer sk-ant-oat") or request.url.host == "chatgpt.com"
