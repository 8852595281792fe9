"""Hypothesis generators of conversations. Each shrinks towards one short request with nothing special about it."""

from __future__ import annotations

from collections.abc import Sequence

from hypothesis import strategies as st

from symloop.cache import Marker, WaitKind
from symloop.models import BlockKind, find_model
from symloop.testing.scenario import Request, Scenario

MODELS = (
    "anthropic:claude-sonnet-5-6",
    "anthropic:claude-haiku-4-5",
    "anthropic:unknown-model",
    "bedrock:anthropic.claude-sonnet-4-6",
    "vertex:claude-sonnet-4-6",
    "openrouter:anthropic/claude-sonnet-5.5",
    "openai:gpt-6.2-sol",
    "openai-chat:gpt-6.2-sol",
    "openai:gpt-5.5",
)
"""One for each set of cache rules."""

Requests = tuple[Request, ...]
_Blocks = tuple[tuple[BlockKind, int], ...]

_TOKENS = st.sampled_from([2000, 10, 300, 30_000])
# Just either side of each TTL.
_GAPS_S = st.sampled_from([1, 20, 290, 310, 1200, 1900, 3700, 50_000])
# Usually one, and sometimes more than a lookback window holds.
_HOW_MANY = st.sampled_from([1, 1, 1, 2, 3, 25])
_SAID: st.SearchStrategy[_Blocks] = st.sampled_from(
    [(("text", 50),), (("thinking", 400), ("text", 50)), (("text", 0),), (("thinking", 400),), (("other", 50),), ()]
)
# Parallel calls, the sizes of their arguments and results, the gap before, whether it rewinds, and its repeats.
_TOOL_TURNS = st.tuples(
    st.sampled_from([1, 1, 3]),
    st.sampled_from([40, 40, 3000]),
    _TOKENS,
    st.sampled_from([1, 1, 310, 3700]),
    st.sampled_from([False, False, False, True]),
    st.sampled_from([1, 4, 12]),
)
_REFRESH: st.SearchStrategy[frozenset[WaitKind]] = st.sampled_from(
    [frozenset(), frozenset({"tool"}), frozenset({"tool", "user"})]
)


@st.composite
def _request(draw: st.DrawFn, first: bool, notes: bool) -> Request:
    reply = () if first else draw(_SAID)
    count, tokens = draw(_HOW_MANY), draw(_TOKENS)
    new: _Blocks = (("user", tokens),) * count
    if not first and draw(st.booleans()):
        new = (*(("tool_use", 40),) * count, *(("tool_result", tokens),) * count)
    return Request((*reply, *new), draw(_GAPS_S), note=notes and draw(st.sampled_from([False, False, False, True])))


@st.composite
def growing(draw: st.DrawFn, *, max_requests: int = 10, notes: bool = True) -> Requests:
    """A conversation that only grows, by tool calls and by turns of the user."""
    return (draw(_request(True, notes)), *draw(st.lists(_request(False, notes), max_size=max_requests - 1)))


@st.composite
def rewound(draw: st.DrawFn, *, max_requests: int = 10, notes: bool = True) -> Requests:
    """A conversation that also goes back to the end of an earlier request, and continues differently."""
    first, *later = draw(growing(max_requests=max_requests, notes=notes))
    requests, sizes = [first], [len(first.append)]
    for request in later:
        kept = len(sizes) - draw(st.integers(0, len(sizes) - 1) | st.just(0))
        requests.append(request._replace(drop=sum(sizes[kept:])))
        sizes[kept:] = [len(request.append)]
    return tuple(requests)


@st.composite
def tool_loop(draw: st.DrawFn, *, max_requests: int = 40) -> Requests:
    """A long run of tool calls, with large results and arguments, some long waits, and some rewinds."""
    requests = [Request((("user", draw(_TOKENS)),))]
    for count, arguments, result, gap_s, is_rewind, times in draw(st.lists(_TOOL_TURNS, min_size=1, max_size=8)):
        turn: _Blocks = (("thinking", 400), *(("tool_use", arguments),) * count, *(("tool_result", result),) * count)
        drop = len(requests[-1].append) if is_rewind and len(requests) > 1 else 0
        requests += [Request(turn, gap_s, drop), *[Request(turn)] * (times - 1)]
    return tuple(requests[:max_requests])


def interleaved(conversation: st.SearchStrategy[Requests] | None = None) -> st.SearchStrategy[tuple[Requests, ...]]:
    """One to three conversations of one agent, whose requests overlap in time."""
    return st.lists(growing() | rewound() if conversation is None else conversation, min_size=1, max_size=3).map(tuple)


@st.composite
def scenarios(
    draw: st.DrawFn,
    conversations: st.SearchStrategy[tuple[Requests, ...]] | None = None,
    *,
    models: Sequence[str] = MODELS,
) -> Scenario:
    """Conversations on one of the models, with 0-3 tools, 0-8 instruction layers and 0-4 markers of the caller's."""
    model = draw(st.sampled_from(models))
    rules = find_model(model).rules
    tools, layers = tuple(draw(st.lists(_TOKENS, max_size=3))), tuple(draw(st.lists(_TOKENS, max_size=8)))
    kinds = ["tool"] * len(tools) + ["instructions"] * len(layers)
    places = [index for index, kind in enumerate(kinds) if kind in rules.markable]
    has_pins = draw(st.booleans())
    pins = draw(st.sets(st.sampled_from(places), max_size=rules.slots)) if places and has_pins else set()
    pins_ttl = draw(st.sampled_from(rules.ttls)) if pins else None
    ttls = [None, *rules.ttls]
    ttl = draw(st.sampled_from(ttls))
    tools_ttl = draw(st.sampled_from([None, *ttls[ttls.index(ttl) :]])) if "tool" in rules.markable else None
    pinned = tuple(Marker(index, pins_ttl) for index in sorted(pins))
    drawn = draw(interleaved() if conversations is None else conversations)
    return Scenario(
        drawn,
        model=model,
        tools=tools,
        layers=layers,
        pinned=pinned,
        ttl=ttl,
        tools_ttl=tools_ttl,
        refresh=draw(_REFRESH),
    )
