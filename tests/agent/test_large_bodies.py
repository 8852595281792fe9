"""A long history is hashed in parts, and must still arrive as the bytes that were reserved for."""

import hashlib

import pytest

from symloop import Agent
from symloop.store import MemoryStore
from tests.kit import LONG_INSTRUCTIONS, assert_each_reads_the_last, looks_up


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-5-6", "openai:gpt-6.2-sol"])
async def test_a_large_request_arrives_as_it_was_hashed(served, model):
    def lookup(order: int):
        return f"{order} é " * 50_000

    served.script, store = looks_up(5), MemoryStore()
    agent = Agent(model=model, instructions=LONG_INSTRUCTIONS, tools=[lookup], store=store, max_tool_output_chars=10**6)
    assert (await agent.run("Go")).cost == served.bill
    assert len(served.requests[-1].raw) > 2**20
    reserved = [entry.fields["request_hash"] async for entry in store.export() if entry.fields["kind"] == "reserved"]
    assert [hashlib.sha256(request.raw).hexdigest() for request in served.requests] == reserved
    assert_each_reads_the_last(served.requests)
