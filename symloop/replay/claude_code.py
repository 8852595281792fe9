"""Claude Code's logged requests as conversations to replay.

The logs give each request's size, but not the sizes of its parts. So a request's growth over the one before is shared
among its new blocks by their characters. The tools and instructions are not logged at all: their size is taken to be
what a session's first request read from the cache.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from symloop.replay.claude_log import ClaudeLog, LoggedRequest, ThreadKey, Weighed
from symloop.replay.export import share_out
from symloop.replay.trace import Conversation, Step


def conversations_of(logs: Iterable[ClaudeLog]) -> list[Conversation]:
    """One for each thread, however many files it was saved in. Steps have ids, so replay counts each request once."""
    merged: dict[ThreadKey, dict[str, LoggedRequest]] = defaultdict(dict)
    for log in logs:
        for key, requests in log.threads.items():
            for request in requests.values():
                known = merged[key].get(request.id)
                if known is None or len(request.reply) > len(known.reply):  # A copy may have been saved mid-reply.
                    merged[key][request.id] = request
    threads = {key: sorted(requests.values(), key=lambda each: each.started_at) for key, requests in merged.items()}
    first_reads: dict[tuple[str, str, bool], Counter[int]] = defaultdict(Counter)
    for key, (first, *_) in threads.items():
        if first.observed.read:
            first_reads[_client(key, first)][first.observed.read] += 1
    # A request that two threads have belongs to the first of them: a parent before its sub-agent, an original before
    # the session that resumed it.
    order = sorted(threads, key=lambda key: (bool(key.subagent), threads[key][-1].started_at, key))
    return [_conversation(key, threads[key], first_reads[_client(key, threads[key][0])]) for key in order]


def _client(key: ThreadKey, first: LoggedRequest) -> tuple[str, str, bool]:
    """Threads with the same value probably have the same tools and instructions."""
    return first.version, first.model, bool(key.subagent)


def _conversation(key: ThreadKey, requests: Sequence[LoggedRequest], first_reads: Counter[int]) -> Conversation:
    first, smallest = requests[0], min(sum(request.observed) for request in requests)
    guesses = [first.observed.read, *(tokens for tokens, _ in first_reads.most_common())]
    head_tokens = next((tokens for tokens in guesses if 0 < tokens < smallest), 0)
    return Conversation(
        tools_tokens=0,
        system_tokens=head_tokens,
        steps=_steps(requests, head_tokens),
        id=f"{key.session}/{key.subagent}" if key.subagent else key.session,
        model=first.model,
        started_at=first.started_at,
        prefix_id=f"{first.version} {head_tokens}",
        subagent=bool(key.subagent),
    )


def _steps(requests: Sequence[LoggedRequest], head_tokens: int) -> tuple[Step, ...]:
    by_id = {request.id: request for request in requests}
    blocks: list[Weighed] = []
    lengths: dict[str, int] = {}  # For each request that the current one starts with, how many blocks it had.
    steps = []
    for before, request in zip([requests[0], *requests], requests, strict=False):
        keep, append = _change(request, by_id, blocks, lengths, head_tokens)
        if keep < len(blocks):
            lengths = {each: length for each, length in lengths.items() if length <= keep}
        blocks[keep:] = append
        lengths[request.id] = len(blocks)
        steps.append(
            Step(
                append=tuple(append),
                keep=keep,
                gap_s=request.started_at - before.started_at,
                after="tool" if any(kind == "tool_use" for kind, _ in before.reply) else "user",
                api_s=request.ended_at - request.started_at,
                model_changed=request.model != before.model,
                id=request.id,
                observed=request.observed,
            )
        )
    return tuple(steps)


def _change(
    request: LoggedRequest,
    by_id: Mapping[str, LoggedRequest],
    blocks: Sequence[Weighed],
    lengths: Mapping[str, int],
    head_tokens: int,
) -> tuple[int, list[Weighed]]:
    """How many of the last request's `blocks` this one keeps, and what it appends, sized in tokens."""
    tokens, followed = sum(request.observed) - head_tokens, by_id.get(request.follows or "")
    new = [*(followed.reply if followed else ()), *request.inputs] or [("user", 1)]
    if followed is None:
        return 0, _sized(new, tokens)
    if followed.id in lengths and (growth := sum(request.observed) - sum(followed.observed)) >= 0:
        return lengths[followed.id], _sized(new, growth)
    # The client has edited the history, and the log does not say where. What the provider read is what still stood.
    ends = list(accumulate([size for _, size in blocks], initial=0))
    keep = bisect_right(ends, max(0, request.observed.read - head_tokens)) - 1
    guessed = [(kind, 1 + characters // 4) for kind, characters in new]
    return keep, _sized([*blocks[keep:], *guessed], tokens - ends[keep])


def _sized(blocks: Sequence[Weighed], tokens: int) -> list[Weighed]:
    sizes = share_out(tokens, [weight for _, weight in blocks])
    return [(kind, size) for (kind, _), size in zip(blocks, sizes, strict=True)]
