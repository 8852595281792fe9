"""The simulator against what real providers returned. `pytest -s` prints the agreement."""

import json
from collections import Counter

from symloop.clock import VirtualClock
from symloop.simulator import Call, Reply, Simulator

# The recordings were made under the older API version, which still takes `temperature`.
HEADERS = {"authorization": "Bearer any", "anthropic-version": "2023-06-01"}
PATHS = {"anthropic": "/v1/messages", "openrouter": "/api/v1/chat/completions"}


def recorded_counts(usage):
    if details := usage.get("prompt_tokens_details"):
        return details["cached_tokens"], details["cache_write_tokens"]
    return usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]


def behaviour(counts, number):
    """Whether a request read, whether it wrote, and which earlier requests had cached exactly what it read."""
    read, written = counts[number]
    return bool(read), bool(written), [earlier for earlier in range(number) if read == sum(counts[earlier]) > 0]


def group_of(exchange):
    """Only a cold start with no server tools has all that its bill depends on in the recording."""
    if exchange["server_tools"]:
        return "server tools"
    return exchange["provider"] if exchange["cold_start"] else "warm start"


async def simulated_counts(exchange):
    sim = Simulator(clock=VirtualClock())
    bodies = [request["body"] for request in exchange["requests"]]
    warm_up = [] if exchange["cold_start"] else bodies[:1]
    for body in warm_up + bodies:
        response = await sim.http_client().post(PATHS[exchange["provider"]], json=body, headers=HEADERS)
        assert response.status_code == 200, (exchange["id"], response.text)
    return [(request.read_tokens, request.write_tokens) for request in sim.requests[len(warm_up) :]]


async def test_recorded_requests_read_and_write_as_they_really_did(shared_data):
    seen, agreed = Counter(), Counter()
    for line in (shared_data / "exchanges.jsonl").read_text().splitlines():
        exchange = json.loads(line)
        real = [recorded_counts(request["usage"]) for request in exchange["requests"]]
        simulated = await simulated_counts(exchange)
        group = group_of(exchange)
        # A warm start's first request is our own warm-up again, and so no evidence.
        for number in range(0 if exchange["cold_start"] else 1, len(real)):
            expected, got = behaviour(real, number), behaviour(simulated, number)
            checks = {"read or wrote": expected[:2] == got[:2]}
            if expected[0]:
                checks["size of the read"] = got[0] and expected[2] == got[2]
            for name, same in checks.items():
                seen[group, name] += 1
                agreed[group, name] += same
    for key in sorted(seen):
        print(*key, f"{agreed[key]} of {seen[key]}", sep=" | ")
    for key in seen:
        assert key[0] not in PATHS or agreed[key] == seen[key], key
    assert {group for group, _ in seen} >= PATHS.keys()


def event_kinds(stream):
    events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data:")]
    kinds = [(event["type"], event.get("item", event.get("content_block", {})).get("type")) for event in events]
    return list(dict.fromkeys(kind for kind in kinds if kind[0] != "ping"))


async def test_streams_have_the_recorded_events_in_the_recorded_order(shared_data):
    sim = Simulator(lambda request: Reply(calls=[Call("find", {"id": 7})]))
    claude = {"model": "claude-sonnet-5-6", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}
    for recording, path, body in (
        ("anthropic/tool.sse", "/v1/messages", claude),
        ("openai-responses/openai-tool.sse", "/v1/responses", {"model": "gpt-6.2-sol", "input": "Hi"}),
    ):
        response = await sim.http_client().post(path, json={**body, "stream": True}, headers=HEADERS)
        assert event_kinds(response.text) == event_kinds((shared_data / "streams" / recording).read_text())
