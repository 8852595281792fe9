"""A model that takes the same time over any request, for the CPU and memory tables.

The simulator reads the whole history. The longer that takes, the colder the client's processor caches get, and the more
CPU the client uses for the very same work.
"""

import json
import os
import re

from symloop.simulator.wire import Response

FIRST_TOKENS, STEP_TOKENS, OUTPUT_TOKENS = 6000, 550, 30


async def handle(method, path, headers, raw):
    if (at := raw.rfind(b": twelve pallets")) >= 0:
        last, requests = map(int, re.search(rb"bay (\d+) of (\d+)$", raw[at - 40 : at]).groups())
    else:
        last, requests = -1, int(re.search(rb"(\d+) requests, for", raw)[1])
    step = last + 1
    arguments = {"query": f"bay {step} of {requests}", "remaining": requests - step - 2}
    call = (os.urandom(12).hex(), f"look_up_{step % 20}", arguments) if step < requests - 1 else None
    read, written = (FIRST_TOKENS + STEP_TOKENS * last, STEP_TOKENS) if step else (0, FIRST_TOKENS)
    reply = REPLIES[path](call, read, written)
    return Response.of({"id": f"reply_{os.urandom(12).hex()}", **reply})


def message(call, read, written):
    block = {"type": "tool_use", "id": f"toolu_{call[0]}", "name": call[1], "input": call[2]} if call else None
    usage = {"input_tokens": 0, "output_tokens": OUTPUT_TOKENS, "service_tier": "standard"}
    usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    usage["cache_creation"] = {"ephemeral_5m_input_tokens": written, "ephemeral_1h_input_tokens": 0}
    return {
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-5-6",
        "content": [block or {"type": "text", "text": "Done."}],
        "stop_reason": "tool_use" if call else "end_turn",
        "stop_sequence": None,
        "usage": usage,
    }


def response(call, read, written):
    if call:
        item = {"id": f"fc_{call[0]}", "type": "function_call", "call_id": f"call_{call[0]}", **function(call)}
    else:
        text = {"type": "output_text", "text": "Done.", "annotations": []}
        item = {"id": "msg_1", "type": "message", "role": "assistant", "content": [text]}
    return {
        "object": "response",
        "created_at": 1,
        "status": "completed",
        "model": "gpt-6.2-sol",
        "output": [item | {"status": "completed"}],
        "usage": openai_usage("input", "output", read + written, cached_tokens=read, cache_write_tokens=written),
    }


def completion(call, read, written):
    calls = {"tool_calls": [{"id": f"call_{call[0]}", "type": "function", "function": function(call)}]} if call else {}
    said = {"role": "assistant", "content": None if call else "Done.", **calls}
    return {
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-5.4",
        "choices": [{"index": 0, "message": said, "finish_reason": "tool_calls" if call else "stop"}],
        "usage": openai_usage("prompt", "completion", read + written, cached_tokens=read),
    }


def function(call):
    return {"name": call[1], "arguments": json.dumps(call[2])}


def openai_usage(prompt, output, tokens, **details):
    return {
        f"{prompt}_tokens": tokens,
        f"{prompt}_tokens_details": details,
        f"{output}_tokens": OUTPUT_TOKENS,
        f"{output}_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": tokens + OUTPUT_TOKENS,
    }


REPLIES = {"/v1/messages": message, "/v1/responses": response, "/v1/chat/completions": completion}
