"""CPU time to import and export a history, and to follow a typed answer as it streams: `python benchmarks/history.py`.

pydantic-ai reads no provider's message list, so its figures are for the same conversation in its own JSON form.
"""

import json
import time
from contextlib import suppress
from functools import partial

import pydantic
from pydantic_ai import messages as theirs

from symloop import Session
from symloop.tools import AnswerTool

RESULT = "A line of a résumé. " * 100
FRAGMENT_CHARS = 16


class Row(pydantic.BaseModel):
    id: int
    name: str
    tags: list[str]


def cpu_ms(work, repeats=5):
    def once():
        started = time.process_time()
        work()
        return (time.process_time() - started) * 1000

    return min(once() for _ in range(repeats))


def time_histories(steps):
    messages, peers = [{"role": "user", "content": "Hello"}], []
    for step in range(steps):
        call = {"type": "tool_use", "id": f"call{step}", "name": "lookup", "input": {"key": step}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": RESULT, "is_error": False}
        messages += {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}
        peers.append(theirs.ModelResponse([theirs.ToolCallPart("lookup", call["input"], call["id"])]))
        peers.append(theirs.ModelRequest([theirs.ToolReturnPart("lookup", RESULT, call["id"])]))
    for format in ("anthropic", "openai", "openai-chat"):
        load = partial(Session.from_messages, Session.from_messages(messages, "anthropic").to_messages(format), format)
        save = partial(load().to_messages, format)
        print(f"{steps:5} steps  {format:12} import {cpu_ms(load):6.1f} ms  export {cpu_ms(save):6.1f} ms")
    save = partial(theirs.ModelMessagesTypeAdapter.dump_python, peers, mode="json")
    load = partial(theirs.ModelMessagesTypeAdapter.validate_python, save())
    print(f"{steps:5} steps  {'pydantic-ai':12} import {cpu_ms(load):6.1f} ms  export {cpu_ms(save):6.1f} ms")


def time_partial_answers(rows):
    listed = json.dumps([{"id": number, "name": f"Row number {number}", "tags": ["a", "b"]} for number in range(rows)])
    arguments, answer, adapter = f'{{"value": {listed}}}', AnswerTool(list[Row]), pydantic.TypeAdapter(list[Row])

    def follow():
        reader = answer.partial_reader()
        for start in range(0, len(arguments), FRAGMENT_CHARS):
            reader.feed(arguments[start : start + FRAGMENT_CHARS])

    def validate_each_fragment():
        for end in range(FRAGMENT_CHARS, len(listed), FRAGMENT_CHARS):
            with suppress(pydantic.ValidationError):
                adapter.validate_json(listed[:end], experimental_allow_partial="trailing-strings")

    ours, plain = cpu_ms(follow), cpu_ms(validate_each_fragment, repeats=1)
    print(f"{len(listed):6,} characters streamed: {ours:6.1f} ms, and {plain:7.1f} ms for pydantic at each fragment")


if __name__ == "__main__":
    for size in (100, 1000):
        time_histories(size)
    for size in (100, 1000):
        time_partial_answers(size)
