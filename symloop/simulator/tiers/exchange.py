"""A request to one of the tiers' endpoints, and what their answers share."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from symloop.simulator.tiers.queue import Batch, Queue
from symloop.simulator.wire import Json, Rejection, Response, compact


class Asked(NamedTuple):
    """One request. `id` is the one in its path, if any."""

    id: str
    headers: Mapping[str, str]
    raw: bytes
    now: float

    def json(self) -> Json:
        """The body."""
        return dict(json.loads(self.raw))

    def batch(self, queue: Queue) -> Batch:
        """The batch that the path names."""
        if self.id not in queue.batches:
            raise Rejection(f"Nothing has the id {self.id!r}.", 404)
        return queue.batches[self.id]

    @staticmethod
    def page(items: list[Json]) -> Response:
        """A list that both SDKs can read."""
        ends = {"first_id": items[0]["id"] if items else None, "last_id": items[-1]["id"] if items else None}
        return Response.of({"object": "list", "data": items, "has_more": False, **ends})


def json_lines(lines: Iterable[Json]) -> bytes:
    """A file of JSON Lines."""
    return "".join(compact(line) + "\n" for line in lines).encode(errors="replace")
