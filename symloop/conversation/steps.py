"""A call as a record in the session's log, and the cache planner that those records add up to."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from symloop.cache import Planner
from symloop.conversation.request import CallSpec, SessionRequest
from symloop.messages import Stop
from symloop.metering import Receipt
from symloop.session import TRIM, Compaction, Edited, Record, Step


def step_record(
    spec: CallSpec, request: SessionRequest, receipt: Receipt, *, messages: int, stop: Stop, planner: Planner
) -> Step:
    """The record of an answered call, whose request had this many of the session's messages."""
    return Step(
        purpose=spec.purpose,
        model=request.model.name,
        started_at=receipt.started_at,
        duration_s=receipt.duration_s,
        messages=messages,
        fingerprint=request.encoded.fingerprint(messages),
        markers=tuple([(marker.index, marker.ttl) for marker in receipt.plan.markers]),
        stop=stop,
        usage=receipt.settlement.usage,
        pico=receipt.settlement.amount.pico,
        miss=receipt.miss.to_json() if receipt.miss else None,
        planner=planner.snapshot(),
    )


def planner_after(log: Sequence[Record]) -> Planner:
    """The planner as it was at the end of this log."""
    snapshots = [record.planner for record in log if isinstance(record, Step | Compaction)]
    planner = Planner.restore(snapshots) if snapshots else Planner()
    since_last_step = takewhile(lambda record: not isinstance(record, Step), reversed(log))
    if any(isinstance(record, Edited) and record.reason == TRIM for record in since_last_step):
        planner.expect_clearing()
    return planner
