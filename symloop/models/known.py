"""The rules of the models that we know, and what each platform changes about them."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from symloop.models.rules import CLAUDE, GPT, GPT_WITH_BREAKPOINTS, QWEN_WITH_MARKERS, Quirk, Rules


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
# The patterns below are searched for in "platform:id".
_CLAUDE_5_5_ON = r"claude-((opus|sonnet)-(5[-.][5-9]\b|[6-9])|(fable|mythos)-(5[-.][1-9]\b|[6-9]))"
_CLAUDE_4_7_ON = r"claude-[a-z]+-(4[-.][7-9]\b|[5-9])"
_CLAUDE_TAKES_SYSTEM_MESSAGES = rf"claude-(opus-(4[-.]8|[5-9])|haiku-(5[-.][5-9]|[6-9])|fable|mythos)|{_CLAUDE_5_5_ON}"
_ON_MESSAGES = r"^(anthropic|bedrock|vertex):.*"
_QUIRKS: tuple[tuple[str, Quirk], ...] = (
    (r"^openai-chat:gpt-(5\.[456]|6)(-|$)", "no_effort_with_tools"),
    (r"^openai-chat:gpt-(5\.6|6)(-(?!astra)|$)", "effort_none_with_tools"),
    (r"^openai-chat:gpt-(6\.[1-9]|6-astra|[7-9])", "no_tools"),
    (r"^openai(-chat)?:gpt-(6\.[1-9]-sol|6(\.\d)?-astra)", "no_effort_none"),
    (r"^openai-chat:deepseek-", "echo_reasoning"),
    (r"^openai-chat:(models/|google/)?gemini-", "echo_signature"),
    (r"^openai-chat:.*([Mm]i[sx]|[Mm]inis|[Mm]agis|[Cc]odes|[Dd]evs|[Pp]ix)tral", "nine_character_ids"),
    (r"^(openai-chat:(?!.*(gpt-\d|claude|gemini-|deepseek-)|o\d)|openrouter:mistralai/)", "alternating_roles"),
    (r"^(?!.*(gpt-\d|claude))", "think_tags"),
    (rf"^bedrock:.*claude-(3|\w+-4([-.][0-6])?{_END})", "old_bedrock_version"),
    (rf"{_ON_MESSAGES}claude", "no_sampling_options"),
    (rf"{_ON_MESSAGES}{_CLAUDE_4_7_ON}", "no_thinking_budget"),
    (rf"{_ON_MESSAGES}({_CLAUDE_5_5_ON}|claude-(fable|mythos))", "no_thinking_off"),
    (rf"{_ON_MESSAGES}{_CLAUDE_5_5_ON}", "no_forced_tools"),
)
_FEATURES: tuple[tuple[str, dict[str, Any]], ...] = (
    (rf"{_ON_MESSAGES}claude-[a-z]+-(4[-.][5-9]\b|[5-9])", {"strict_tools": "closed_objects", "tool_search": True}),
    (rf"{_ON_MESSAGES}({_CLAUDE_TAKES_SYSTEM_MESSAGES})", {"appends_instructions": True, "appends_tools": True}),
    (r"^openai:gpt-(5\.([4-9]|\d\d)(?!-nano|-chat)|[6-9])", {"tool_search": True}),
    (r"^openai(-chat)?:gpt-[5-9]", {"appends_instructions": True}),
    (r"^openai:gpt-[6-9]", {"appends_tools": True}),
    (r"^openrouter:|gpt-(3|4(-|$)|4o-2024-05)", {"strict_tools": "unsupported"}),
    (r"^bedrock:.*claude-opus-4-7", {"min_tokens": 4096}),
    (r"claude-(opus|sonnet|fable|mythos)|gpt-[\d.]+-(sol|astra)", {"top_output_tokens_per_s": 300}),
    (r"-spark", {"top_output_tokens_per_s": Rules().top_output_tokens_per_s}),
)
# xAI's output limit counts only visible text, and nothing limits the rest. This is its default for a whole reply.
_GROK_REASONING_TOKENS = 128_000


def rules_for(platform: str, model_id: str, seller: str) -> Rules:
    """The model's rules on this platform. `seller` is whose price list applies at the endpoint, if anyone's."""
    name = f"{platform}:{model_id}"
    rules = next((rules for pattern, rules in _BY_MODEL if re.search(pattern, model_id)), Rules())
    if re.match(r"openrouter:qwen/qwen[\d.]*-(coder-)?(plus|max|flash)", name):
        rules = QWEN_WITH_MARKERS
    if seller in ("x-ai", "openrouter") and re.search(r"grok-(?!.*non-reasoning)", model_id):
        rules = replace(rules, extra_output_tokens=_GROK_REASONING_TOKENS)
    quirks = {quirk for pattern, quirk in _QUIRKS if re.search(pattern, name)}
    if seller in ("openai", "azure"):  # An Azure deployment can have any name.
        quirks.discard("alternating_roles")
        quirks.add("openai_fields")
    if "old_bedrock_version" in quirks:
        quirks.remove("no_sampling_options")
    rules = _on_platform(rules, platform, is_openai="openai_fields" in rules.quirks | quirks)
    rules = replace(rules, quirks=rules.quirks | quirks)
    for pattern, features in _FEATURES:
        if re.search(pattern, name):
            rules = replace(rules, **features)
    return rules


def on_bedrock_mantle(rules: Rules) -> Rules:
    """Bedrock's newer endpoint takes the Claude API's own requests, but has no strict tools."""
    quirks = frozenset[Quirk]({*rules.quirks, "no_sampling_options"}) - {"old_bedrock_version"}
    return replace(rules, automatic=True, strict_tools="unsupported", quirks=quirks)


def _on_platform(rules: Rules, platform: str, *, is_openai: bool) -> Rules:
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
            dearest_host = 1.25 if is_openai else 2
            return replace(rules, prewarm=False, dearest_host=dearest_host)
        case _:
            return rules


def _caching_like(protocol: Rules, model: Rules) -> Rules:
    """A model behind another maker's protocol keeps only its sizes and its speed."""
    sizes = ("context_window", "max_output_tokens", "extra_output_tokens", "overhead_tokens", "image_tokens")
    return replace(protocol, **{name: getattr(model, name) for name in (*sizes, "top_output_tokens_per_s")})
