"""The options of a Messages request that would fail every call, refused before the first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from symloop.errors import ConfigError
from symloop.models import Model
from symloop.providers.wire import nested

REFUSED_OPTIONS = {
    *("model", "messages", "system", "tools", "max_tokens", "stream", "thread", "mcp_servers", "billing_policy"),
    *("compaction", "context_management", "fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"),
}
"""These would make the hold untrue."""

HEADER_BY_OPTION = {"workspace_id": "anthropic-workspace-id", "user_profile_id": "anthropic-user-profile-id"}
"""The SDK takes these as arguments, and sends them as headers."""


def check_model_takes(options: Mapping[str, Any], model: Model) -> None:
    """Raise `ConfigError` for an option that this model is known to answer with a 400."""
    quirks, thinking = model.rules.quirks, nested(options, "thinking").get("type")
    sampling = [name for name in ("temperature", "top_p", "top_k") if name in options]
    if sampling and "no_sampling_options" in quirks:
        option, way_out = ", ".join(sampling), "Remove it"
    elif thinking == "disabled" and "no_thinking_off" in quirks:
        option, way_out = 'the thinking type "disabled"', 'Use options={"effort": "low"}'
    elif thinking == "enabled" and "no_thinking_budget" in quirks:
        option, way_out = "a thinking budget", 'Use the thinking type "adaptive" with an "effort"'
    elif nested(options, "tool_choice").get("type") in ("any", "tool") and "no_forced_tools" in quirks:
        option, way_out = "a tool_choice that forces a call", "Ask for the call in the instructions, or use output_type"
    else:
        return
    raise ConfigError(
        f"{model.name} does not take {option}. {way_out}. "
        'To give an option to one platform only, put it under that name, as in options={"openai": {...}}.'
    )
