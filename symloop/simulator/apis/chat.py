"""Chat Completions, as OpenAI and compatible servers speak it."""

from __future__ import annotations

from collections.abc import Iterator

from symloop.simulator.apis.base import Turn
from symloop.simulator.apis.chat_prompt import check_echoes, check_openai_settings, maker_of, read_chat, read_limit
from symloop.simulator.apis.gpt import GptApi, usage_of
from symloop.simulator.output import pieces
from symloop.simulator.prompt import Prompt
from symloop.simulator.wire import Json

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


class Chat(GptApi):
    platform = "openai-chat"

    def read(self, prompt: Prompt) -> None:
        body, maker = prompt.request.body, maker_of(prompt.model.id)
        if maker == "openai":
            check_openai_settings(body, prompt.model.id)
        read_limit(body, prompt)
        read_chat(body, prompt)
        check_echoes(body["messages"], maker)

    def document(self, turn: Turn) -> Json:
        output = turn.output
        message = {"role": "assistant", "content": output.text or (None if output.calls else ""), "refusal": None}
        calls: Json = {"tool_calls": _calls(turn)} if output.calls else {}
        choice = {"index": 0, "message": {**message, **self.reasoning(turn), **calls}, **self.ending(turn)}
        return {**_head(turn, "chat.completion"), "choices": [choice], **turn.usage(self.usage(turn))}

    def events(self, turn: Turn) -> tuple[list[Json | str], list[Json | str]]:
        head, usage = _head(turn, "chat.completion.chunk"), turn.usage(self.usage(turn))
        content: list[Json | str] = [
            {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in self._deltas(turn)
        ]
        finish = {**head, "choices": [{"index": 0, "delta": {}, **self.ending(turn)}]}
        if not usage or not self.streams_usage(turn):
            return content, [finish, "[DONE]"]
        if maker_of(turn.prompt.model.id) == "deepseek":
            return content, [{**finish, **usage}, "[DONE]"]
        return content, [finish, {**head, "choices": [], **usage}, "[DONE]"]

    def _deltas(self, turn: Turn) -> Iterator[Json]:
        yield {"role": "assistant", "content": ""}
        yield from self.reasoning_deltas(turn)
        yield from ({"content": piece} for piece in pieces(turn.output.text))
        for index, call in enumerate(_calls(turn)):
            yield {"tool_calls": [{"index": index, **call, "function": {**call["function"], "arguments": ""}}]}
            for piece in pieces(call["function"]["arguments"]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}

    def reasoning(self, turn: Turn) -> Json:
        hidden = turn.output.thinking is None or maker_of(turn.prompt.model.id) in ("openai", "gemini")
        return {} if hidden else {"reasoning_content": turn.output.thinking}

    def reasoning_deltas(self, turn: Turn) -> list[Json]:
        return [{name: piece} for name, text in self.reasoning(turn).items() for piece in pieces(text) or [""]]

    def ending(self, turn: Turn) -> Json:
        return {"finish_reason": _FINISH_REASONS.get(turn.output.stop, turn.output.stop), "logprobs": None}

    def streams_usage(self, turn: Turn) -> bool:
        return bool((turn.prompt.request.body.get("stream_options") or {}).get("include_usage"))

    def usage(self, turn: Turn) -> Json:
        usage, maker = usage_of(turn, "prompt_tokens", "completion_tokens"), maker_of(turn.prompt.model.id)
        if maker == "deepseek":
            usage |= {"prompt_cache_hit_tokens": turn.receipt.read, "prompt_cache_miss_tokens": turn.receipt.uncached}
        if maker == "gemini":  # It counts thinking only in the total.
            usage["completion_tokens"] -= usage.pop("completion_tokens_details")["reasoning_tokens"]
        return usage


def _head(turn: Turn, kind: str) -> Json:
    request = turn.prompt.request
    return {"id": f"chatcmpl-{turn.id}", "object": kind, "created": int(request.started_at), "model": request.model}


def _calls(turn: Turn) -> list[Json]:
    calls: list[Json] = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.output.calls
    ]
    if calls and maker_of(turn.prompt.model.id) == "gemini":
        calls[0]["extra_content"] = {"google": {"thought_signature": turn.prompt.sign(calls[0]["id"])}}
    return calls
