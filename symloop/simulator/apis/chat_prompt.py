"""Reading a Chat Completions request into a prompt, with what compatible servers want echoed back."""

from __future__ import annotations

import re
from itertools import pairwise

from symloop.simulator.apis.base import as_parts, check_limit, last_text, require, text_of, words
from symloop.simulator.apis.gpt import BREAKPOINT, GptReader, check_call_name, refuse_unknown
from symloop.simulator.output import REASONED
from symloop.simulator.prompt import CALL_TOKENS, Prompt
from symloop.simulator.wire import Json, Rejection

FIELDS = words(
    "audio frequency_penalty function_call functions logit_bias logprobs max_completion_tokens max_tokens messages "
    "metadata modalities model moderation n parallel_tool_calls prediction presence_penalty prompt_cache_key "
    "prompt_cache_options prompt_cache_retention reasoning_effort response_format safety_identifier seed "
    "service_tier stop store stream stream_options temperature tool_choice tools top_logprobs top_p user verbosity "
    "web_search_options"
)
_ROLES = ("system", "developer", "user", "assistant", "tool")


def maker_of(model_id: str) -> str | None:
    """Whose server answers for this model, where that changes the protocol."""
    if re.match(r"gpt-\d|o\d", model_id):
        return "openai"
    if re.match(r"(mi[sx]|minis|magis|codes|devs|pix)tral-", model_id):
        return "mistral"
    return next((maker for maker in ("deepseek", "gemini") if re.match(rf"(models/)?{maker}-", model_id)), None)


def read_limit(body: Json, prompt: Prompt, least: int = 1) -> None:
    """Check and record the output limit, under either of its names."""
    require(body.get("n") in (None, 1), "n: the simulator gives one choice.")
    for name in ("max_tokens", "max_completion_tokens"):
        if body.get(name) is not None:
            check_limit(prompt, name, body[name], least)


def check_openai_settings(body: Json, model_id: str) -> None:
    """Reject the settings that OpenAI's own server does not take for this model."""
    refuse_unknown(body.keys() - FIELDS)
    require(body.get("stream") or not body.get("stream_options"), "'stream_options' is only allowed with 'stream'.")
    if "max_tokens" in body and re.match(r"gpt-[5-9]|o\d", model_id):
        raise Rejection("'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    effort = body.get("reasoning_effort") or ("medium" if re.match(r"gpt-(5\.6|6)(-|$)", model_id) else None)
    if body.get("tools") and effort not in (None, "none") and re.match(r"gpt-(5\.[4-9]|[6-9])", model_id):
        raise Rejection(
            f"Function tools with reasoning_effort are not supported for {model_id} in /v1/chat/completions."
        )
    if body.get("tools") and re.match(r"gpt-(6\.[1-9]|6-astra|[7-9])", model_id):
        raise Rejection(f"Function tools are not supported for {model_id} in /v1/chat/completions. Use /v1/responses.")


def read_chat(body: Json, prompt: Prompt) -> None:
    """Check the tools and messages, and add their blocks to the prompt."""
    messages = body["messages"]
    require(messages, "Invalid 'messages': empty array.")
    for tool in body.get("tools") or ():
        require(tool["type"] != "function" or "function" in tool, "Missing required parameter: 'tools[].function'.")
    text = {"format": body.get("response_format"), "verbosity": body.get("verbosity")}
    content = GptReader(body, prompt, effort=body.get("reasoning_effort") or body.get("reasoning"), text=text)
    unanswered: set[str] = set()
    for number, message in enumerate(messages):
        role, parts = message["role"], as_parts(message.get("content"))
        refuse_unknown(message.keys() & {BREAKPOINT, "cache_control"}, f"messages[{number}].")
        if role not in _ROLES:
            raise Rejection(f"Invalid value for 'messages[{number}].role': {role!r}.")
        if (not parts and not message.get("tool_calls")) or message.get("tool_calls") == []:
            raise Rejection(f"Invalid 'messages[{number}]': it needs content or at least one tool call.")
        prompt.turn(role)
        if role == "tool":
            call_id = message["tool_call_id"]
            require(call_id in unanswered, "Messages with role 'tool' must answer a preceding message's 'tool_calls'.")
            unanswered.remove(call_id)
            prompt.request.results.append(text_of(parts))
            content.add_parts(parts, owner=call_id, framing_tokens=CALL_TOKENS)
        else:
            _check_answered(unanswered)
            if thinking := message.get("reasoning_content"):
                prompt.add(("thinking", thinking), prompt.count.text(thinking))
            if parts:
                content.add_parts(parts)
            unanswered = _add_calls(message.get("tool_calls") or [], prompt)
        if role == "user":
            prompt.request.prompt = last_text(parts, prompt.request.prompt)
        content.end(role)
    _check_answered(unanswered)


def _add_calls(calls: list[Json], prompt: Prompt) -> set[str]:
    for call in calls:
        refuse_unknown(call.keys() & {BREAKPOINT, "cache_control"}, "tool_calls[].")
        check_call_name(call["function"]["name"], "tool_calls[].function")
        written = call["function"]["name"] + call["function"]["arguments"]
        prompt.add((call["id"], written), CALL_TOKENS + prompt.count.text(written))
    return {call["id"] for call in calls}


def _check_answered(unanswered: set[str]) -> None:
    if unanswered:
        raise Rejection(
            "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
            f"'tool_call_id'. These have none: {', '.join(sorted(unanswered))}"
        )


def check_mistral(messages: list[Json]) -> None:
    """Reject the orders of roles, and the call ids, that Mistral's tokenizer cannot write."""
    for before, message in pairwise(messages):
        require((before["role"], message["role"]) != ("tool", "user"), "Unexpected role 'user' after role 'tool'")
        for call in message.get("tool_calls") or ():
            rule = f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."
            require(re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]), rule)


def check_echoes(messages: list[Json], maker: str | None) -> None:
    """Some servers want their reasoning back for as long as the tool loop lasts. DeepSeek wants it on every turn."""
    if maker == "deepseek" and any(
        message.get("tool_calls") and "reasoning_content" in message for message in messages
    ):
        is_echoed = all("reasoning_content" in message for message in messages if message["role"] == "assistant")
        require(is_echoed, "The `reasoning_content` in the thinking mode must be passed back to the API.")
    for message in reversed(messages):
        if message["role"] == "user":
            return
        if not message.get("tool_calls"):
            continue
        first = message["tool_calls"][0]
        if maker == "deepseek" and first["id"].startswith(f"call_{REASONED}"):
            echoed = isinstance(message.get("reasoning_content"), str)
            require(echoed, "The `reasoning_content` in the thinking mode must be passed back to the API.")
        if maker == "gemini":
            signature = first.get("extra_content", {}).get("google", {}).get("thought_signature")
            require(signature, "Function call is missing a thought_signature in functionCall parts.")
