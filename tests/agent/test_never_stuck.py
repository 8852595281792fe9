"""Whatever models, tools and providers have done to a session, its next ordinary prompt ends as `done`.

A provider here keeps rejecting a request for as long as the thing that it objects to is in it, as real ones do.
"""

import contextlib
import math
import os
import random

import pytest

from symloop import Budget, Media, Session, SymloopError, ToolError
from symloop.clock import VirtualClock
from symloop.simulator import Call, Fault, Reply, Simulator
from tests.providers.kit import PROTOCOLS, agent_over, ask, png

SESSIONS = int(os.environ.get("SYMLOOP_TEST_SESSIONS", "6"))
MAX_REQUEST_BYTES = 60_000

RESULTS = {
    "plain": "It has shipped.",
    "nothing": None,
    "blank": " \n",
    "odd text": "\ud800 \x00 \u2028 漢字",
    "odd numbers": {"nan": math.nan, "inf": math.inf},
    "bytes": b"\xff\xfe",
    "huge": "a line of a log\n" * 9000,
    "filtered": "A page about ZEBRA.",
    "image": Media(png(64, 64)),
    "wide image": ["Look:", Media(png(9000, 9000))],
    "many images": [Media(png(2400, height)) for height in range(1, 23)],
    "error": ToolError("It is broken."),
    "crash": RuntimeError(),
}
PROMPTS = ["Go on.", "Tell me of ZEBRA.", "Do the FORBIDDEN thing.", "word " * 15_000, ["See:", Media(png(9000, 9))]]
ARGUMENTS = ["", "null", "[]", '{"kind": 1e999}', '{"kind": "pla', '"{\\"kind\\": \\"plain\\"}"']
STOPS = [None] * 8 + ["max_tokens", "refusal", "pause_turn", "model_context_window_exceeded", "never_seen"]
FAULTS = [
    Fault.status(500),
    Fault.status(401),
    Fault.status(400, message="Something that no table knows."),
    Fault.status(400, error_code="tool_use_failed"),
    Fault.status(400, error_code="context_length_exceeded"),
    Fault.status(400, message="Could not process image"),
    Fault.no_credit(),
    Fault.safety_stop(),
    Fault.stream_error(),
    Fault.cut(),
    Fault.garbage(),
]


async def fetch(kind: str):
    if isinstance(result := RESULTS[kind], Exception):
        raise result
    return result


def lasting_objection(request):
    if len(request.raw) > MAX_REQUEST_BYTES:
        return Fault.status(400, message="prompt is too long")
    if b"STALE" in request.raw:
        return Fault.status(400, message="Invalid `signature` in `thinking` block.")
    return Reply(stop="refusal") if b"FORBIDDEN" in request.raw else None


def any_call(chance):
    name = chance.choice(["fetch"] * 6 + ["functions.fetch", "a b/c", "x" * 200])
    arguments = chance.choice(ARGUMENTS) if chance.random() < 0.2 else {"kind": chance.choice(list(RESULTS))}
    return Call(name, arguments, id=chance.choice([None] * 6 + ["same", "odd:id/" + "9" * 60]))


def any_reply(chance):
    if chance.random() < 0.15:
        return chance.choice(FAULTS)
    return Reply(
        chance.choice(["", "\n\n", "Working.", "Working.", "About ZEBRA.", "long " * 4000]),
        calls=[any_call(chance) for _ in range(chance.choice([0, 1, 1, 2, 3]))],
        thinking=chance.choice([None, "A thought.", "A STALE thought."]),
        stop=chance.choice(STOPS),
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_the_next_ordinary_prompt_ends_as_done(protocol):
    sim = Simulator(clock=VirtualClock(), filtered_words=["ZEBRA"])
    agent = agent_over(sim, protocol, instructions="Be brief.", tools=[fetch], max_attempts=2)
    for seed in range(SESSIONS):
        chance, session = random.Random(f"{protocol} {seed}"), Session(f"seed-{seed}")
        for _ in range(3):
            sim.script = lambda request, chance=chance: lasting_objection(request) or any_reply(chance)
            for _ in range(chance.randint(1, 2)):
                troubled = agent.replace(
                    max_steps=chance.randint(1, 4),
                    instructions=chance.choice(["Be brief.", "Be kind."]),
                    budget=chance.choice([None, None, Budget(tokens=chance.randint(0, 30_000))]),
                )
                with contextlib.suppress(SymloopError):
                    await ask(troubled, chance.choice(PROMPTS[:1] * 5 + PROMPTS), streamed=seed % 2, session=session)
            if chance.random() < 0.5:
                session = Session.from_json(session.to_json())
            sim.script = lambda request: lasting_objection(request) or "Hello."
            try:
                result = await ask(agent, "Say hello.", streamed=seed % 2, session=session)
            except SymloopError as error:
                pytest.fail(f"Seed {seed} is stuck: {error}")
            assert (seed, result.outcome, result.output) == (seed, "done", "Hello.")
        sim.requests.clear()
