"""What OpenAI keeps of a response unless `store` is false, so that later requests can refer to it."""

from __future__ import annotations

import threading

from cachetools import LRUCache

from symloop.simulator.wire import Json, Rejection

_MAX_KEPT_ITEMS = 200_000


class StoredResponses:
    """The conversation up to the end of each response, and each output item. The oldest are forgotten."""

    def __init__(self) -> None:
        self._items_by_id: LRUCache[str, list[Json]] = LRUCache(_MAX_KEPT_ITEMS, getsizeof=len)
        self._lock = threading.Lock()

    def whole_input(self, body: Json) -> list[Json]:
        """The request's input, with what it only refers to filled in."""
        given = body.get("input") or []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        whole = (
            self._find(body["previous_response_id"], "Previous response") if body.get("previous_response_id") else []
        )
        for item in items:
            is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
            whole += self._find(item["id"], "Item") if is_reference else [item]
        return whole

    def keep(self, response_id: str, whole_input: list[Json], output: list[Json]) -> None:
        """Remember a response."""
        with self._lock:
            self._items_by_id[response_id] = [*whole_input, *output]
            self._items_by_id.update({item["id"]: [item] for item in output if "id" in item})

    def _find(self, wanted: str, what: str) -> list[Json]:
        with self._lock:
            if wanted not in self._items_by_id:
                code = "previous_response_not_found" if what != "Item" else None
                raise Rejection(f"{what} with id '{wanted}' not found.", 400 if code else 404, code=code)
            return list(self._items_by_id[wanted])
