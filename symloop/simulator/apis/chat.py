"""Chat Completions, as OpenAI and compatible servers speak it."""

from __future__ import annotations

from collections.abc import Iterator

from symloop.simulator.apis.base import Exchange
from symloop.simulator.apis.chat_prompt import (
    check_echoes,
    check_mistral,
    check_openai_settings,
    maker_of,
    read_chat,
    read_limit,
)
from symloop.simulator.apis.gpt import GptApi, usage_of
from symloop.simulator.output import pieces
from symloop.simulator.prompt import Prompt
from symloop.simulator.wire import Json, Rejection

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


class Chat(GptApi):
    """Chat Completions. The model's id decides whose server is played."""

    platform = "openai-chat"

    def read(self, prompt: Prompt) -> None:
        body, maker = prompt.request.body, maker_of(prompt.model.id)
        if maker == "openai":
            check_openai_settings(body, prompt.model.id)
        read_limit(body, prompt)
        read_chat(body, prompt)
        check_echoes(body["messages"], maker)
        if maker == "mistral":
            check_mistral(body["messages"])
        window, asked = prompt.model.rules.context_window, prompt.tokens + (prompt.output_limit or 0)
        if maker is None and window and asked > window:  # As vLLM does, whatever the reply would need.
            raise Rejection(f"This model's maximum context length is {window} tokens. However, you requested {asked}.")

    def document(self, exchange: Exchange) -> Json:
        output = exchange.output
        message = {"role": "assistant", "content": output.text or (None if output.calls else ""), "refusal": None}
        calls: Json = {"tool_calls": _calls(exchange)} if output.calls else {}
        choice = {"index": 0, "message": {**message, **self.reasoning(exchange), **calls}, **self.ending(exchange)}
        return {**_head(exchange, "chat.completion"), "choices": [choice], **exchange.usage(self.usage(exchange))}

    def events(self, exchange: Exchange) -> tuple[list[Json | str], list[Json | str]]:
        head, usage = _head(exchange, "chat.completion.chunk"), exchange.usage(self.usage(exchange))
        content: list[Json | str] = [
            {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
            for delta in self._deltas(exchange)
        ]
        finish = {**head, "choices": [{"index": 0, "delta": {}, **self.ending(exchange)}]}
        if not usage or not self.streams_usage(exchange):
            return content, [finish, "[DONE]"]
        if maker_of(exchange.prompt.model.id) == "deepseek":
            return content, [{**finish, **usage}, "[DONE]"]
        return content, [finish, {**head, "choices": [], **usage}, "[DONE]"]

    def _deltas(self, exchange: Exchange) -> Iterator[Json]:
        yield {"role": "assistant", "content": ""}
        yield from self.reasoning_deltas(exchange)
        yield from ({"content": piece} for piece in pieces(exchange.output.text))
        for index, call in enumerate(_calls(exchange)):
            yield {"tool_calls": [{"index": index, **call, "function": {**call["function"], "arguments": ""}}]}
            for piece in pieces(call["function"]["arguments"]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}

    def reasoning(self, exchange: Exchange) -> Json:
        """The message's fields that carry the model's reasoning."""
        hidden = exchange.output.thinking is None or maker_of(exchange.prompt.model.id) in ("openai", "gemini")
        return {} if hidden else {"reasoning_content": exchange.output.thinking}

    def reasoning_deltas(self, exchange: Exchange) -> list[Json]:
        """The same, as a stream delivers it."""
        return [{name: piece} for name, text in self.reasoning(exchange).items() for piece in pieces(text) or [""]]

    def ending(self, exchange: Exchange) -> Json:
        """The choice's fields that say why the reply ended."""
        return {"finish_reason": _FINISH_REASONS.get(exchange.output.stop, exchange.output.stop), "logprobs": None}

    def streams_usage(self, exchange: Exchange) -> bool:
        """Whether a stream ends with the usage."""
        return bool((exchange.prompt.request.body.get("stream_options") or {}).get("include_usage"))

    def usage(self, exchange: Exchange) -> Json:
        usage, maker = usage_of(exchange, "prompt_tokens", "completion_tokens"), maker_of(exchange.prompt.model.id)
        if maker == "deepseek":
            usage |= {
                "prompt_cache_hit_tokens": exchange.receipt.read,
                "prompt_cache_miss_tokens": exchange.receipt.uncached,
            }
        if maker == "gemini":  # It counts thinking only in the total.
            usage["completion_tokens"] -= usage.pop("completion_tokens_details")["reasoning_tokens"]
        return usage


def _head(exchange: Exchange, kind: str) -> Json:
    request = exchange.prompt.request
    return {"id": f"chatcmpl-{exchange.id}", "object": kind, "created": int(request.started_at), "model": request.model}


def _calls(exchange: Exchange) -> list[Json]:
    calls: list[Json] = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in exchange.output.calls
    ]
    if calls and maker_of(exchange.prompt.model.id) == "gemini":
        calls[0]["extra_content"] = {"google": {"thought_signature": exchange.prompt.sign(calls[0]["id"])}}
    return calls
