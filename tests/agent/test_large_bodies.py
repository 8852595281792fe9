"""A long history is sent from its slabs, and must still be the bytes that were reserved for."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symloop import Agent
from symloop.runtime import rope
from symloop.store import MemoryStore
from tests.kit import LONG_INSTRUCTIONS, assert_each_reads_the_last, looks_up


@given(st.lists(st.binary(max_size=40) | st.integers(0, 200)), st.integers(0, 200), st.integers(0, 200))
def test_a_rope_holds_what_plain_bytes_would_and_its_chunks_never_change(changes, start, size):
    ours, plain, handed_out = rope.Rope(), b"", []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rope, "LAST_SLAB_BYTES", 16)
        patch.setattr(rope, "SLAB_BYTES", 48)
        for change in changes:
            if isinstance(change, bytes):
                ours.append(change)
                plain += change
            else:
                ours.copy().truncate(0)
                ours.truncate(min(change, len(plain)))
                plain = plain[:change]
            handed_out.append((ours.views(start, start + size), plain[start : start + size]))
    assert len(ours) == len(plain)
    assert [b"".join(chunks) for chunks, _ in handed_out] == [expected for _, expected in handed_out]


@pytest.mark.filterwarnings("error::ResourceWarning:aiohttp")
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
