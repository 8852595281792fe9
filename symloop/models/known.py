"""The rules of the models that we know, and what each platform changes about them."""

from __future__ import annotations

import re
from dataclasses import replace

from symloop.models.rules import CLAUDE, GPT, GPT_WITH_BREAKPOINTS, Quirk, Rules


def _claude(min_tokens: int, context_window: int = 1_000_000, max_output_tokens: int = 128_000) -> Rules:
    return replace(CLAUDE, min_tokens=min_tokens, context_window=context_window, max_output_tokens=max_output_tokens)


def _gpt(context_window: int, max_output_tokens: int, image_tokens: int = 4_000) -> Rules:
    """Up to gpt-5.3 an image is scaled down to 8 tiles or 1,536 patches. Later models can keep it whole."""
    return replace(GPT, context_window=context_window, max_output_tokens=max_output_tokens, image_tokens=image_tokens)


_END = r"(?![-.]\d{1,2}\b)"  # "opus-5" must not claim "opus-5-7", which we do not know.
_BY_MODEL = (
    (rf"claude-((opus|sonnet)-5[-.][56]|haiku-5[-.]5|opus-5|(fable|mythos)-5([-.][12])?){_END}", _claude(512)),
    (rf"claude-(opus-4[-.]8|sonnet-5|sonnet-4[-.]6|4\.6-sonnet){_END}", _claude(1024)),
    (r"claude-opus-4[-.]7", _claude(2048)),
    (r"claude-opus-4[-.]6", _claude(4096)),
    (r"claude-(opus|haiku)-4[-.]5", _claude(4096, 200_000, 64_000)),
    (rf"claude-sonnet-4([-.][05])?{_END}", _claude(1024, 200_000, 64_000)),
    (rf"claude-opus-4([-.][01])?{_END}", _claude(1024, 200_000, 32_000)),
    (r"claude-3[-.]5-haiku", _claude(2048, 200_000, 8_192)),
    (r"claude-3-haiku", _claude(2048, 200_000, 4_096)),
    (r"claude", CLAUDE),
    (r"gpt-(5\.([6-9]|\d\d)|[6-9])", GPT_WITH_BREAKPOINTS),
    (r"gpt-5(\.\d)?-chat", _gpt(128_000, 16_384)),
    (r"gpt-5\.4-(mini|nano)", _gpt(272_000, 128_000, GPT.image_tokens)),
    (r"gpt-5\.[45]", _gpt(922_000, 128_000, GPT.image_tokens)),
    (r"gpt-5", _gpt(272_000, 128_000)),
    (r"gpt-4\.1", _gpt(1_047_576, 32_768)),
    (r"gpt-4o-mini", _gpt(128_000, 16_384, 48_200)),
    (r"gpt-4o-2024-05-13|gpt-4-(turbo|1106|0125|vision)", _gpt(128_000, 4_096)),
    (r"gpt-4o", _gpt(128_000, 16_384)),
    (r"gpt-4(-0613)?$", _gpt(8_192, 4_096)),
    (r"gpt-3\.5", _gpt(16_385, 4_096)),
    (r"(^|[/:])o[134]\b", _gpt(200_000, 100_000)),
    (r"gpt-(\d|chat)", GPT),
)
_QUIRKS: tuple[tuple[str, Quirk], ...] = (
    (r"^openai-chat:gpt-(5\.[456]|6)(-|$)", "no_effort_with_tools"),
    (r"^openai-chat:gpt-(5\.6|6)(-(?!astra)|$)", "effort_none_with_tools"),  # gpt-6-astra refuses `none`.
    (r"^openai-chat:deepseek-", "echo_reasoning"),
    (r"^openai-chat:(models/|google/)?gemini-", "echo_signature"),
    (rf"^bedrock:.*claude-(3|\w+-4([-.][0-6])?{_END})", "old_bedrock_version"),
)
# xAI's output limit counts only visible text, and nothing limits the rest. This is its default for a whole reply.
_GROK_REASONING_TOKENS = 128_000


def rules_for(platform: str, model_id: str, seller: str) -> Rules:
    """The model's rules on this platform. `seller` is whose price list applies at the endpoint, if anyone's."""
    rules = next((rules for pattern, rules in _BY_MODEL if re.search(pattern, model_id)), Rules())
    quirks = {quirk for pattern, quirk in _QUIRKS if re.search(pattern, f"{platform}:{model_id}")}
    if seller in ("openai", "azure"):  # An Azure deployment can have any name.
        quirks.add("openai_fields")
    if seller in ("x-ai", "openrouter") and re.search(r"grok-(?!.*non-reasoning)", model_id):
        rules = replace(rules, extra_output_tokens=_GROK_REASONING_TOKENS)
    return _on_platform(replace(rules, quirks=rules.quirks | quirks), platform)


def _on_platform(rules: Rules, platform: str) -> Rules:
    is_claude = rules.ttls == CLAUDE.ttls
    if platform in ("anthropic", "bedrock", "vertex") and not is_claude:  # An ARN or an alias can hide the name.
        rules = _caching_like(CLAUDE, rules)
    match platform:
        case "openai" | "openai-chat" if is_claude:  # These protocols cannot carry Claude's markers.
            return _caching_like(Rules(), rules)
        case "openai-chat":
            return replace(rules, ttls=rules.ttls[:1], prewarm=False)
        case "bedrock":
            return replace(rules, merges_tool_runs=False, automatic=False)
        case "vertex":
            return replace(rules, merges_tool_runs=False)
        case "openrouter" if is_claude:
            # A tool's result is reached by the top-level marker. Any cloud may serve the request.
            markable = rules.markable - {"tool_use", "tool_result"}
            return replace(rules, markable=markable, merges_tool_runs=False, prewarm=False, dearest_host=1.25)
        case "openrouter":
            # Hosts of open weights differ widely in price.
            dearest_host = 1.25 if "openai_fields" in rules.quirks else 2
            return replace(rules, ttls=rules.ttls[:1], prewarm=False, dearest_host=dearest_host)
        case _:
            return rules


def _caching_like(protocol: Rules, model: Rules) -> Rules:
    """A model behind another maker's protocol keeps only its sizes."""
    sizes = ("context_window", "max_output_tokens", "extra_output_tokens", "overhead_tokens", "image_tokens")
    return replace(protocol, **{name: getattr(model, name) for name in sizes})
