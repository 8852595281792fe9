"""A request in any protocol, reduced to what the cache and the bill need."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from symloop.models import Model
from symloop.simulator.prefix_cache import Mark
from symloop.simulator.script import Request
from symloop.simulator.tokens import Counter
from symloop.simulator.wire import Json, fingerprint

CALL_TOKENS = 8
"""The framing of a tool call or of its result."""
_TURN_TOKENS = 3
_TOOL_GUIDE_TOKENS = 320


class Prefix(NamedTuple):
    """A prompt up to the end of one block, as the cache sees it."""

    digest: int
    tokens: int
    position: int


class Prompt:
    """A protocol adds blocks in the provider's order, and sets what else the request asks for."""

    def __init__(self, request: Request, model: Model, bytes_per_token: float, *, counting: bool = False) -> None:
        self.request = request
        self.model = model
        self.count = Counter(bytes_per_token, model.rules)
        self.counting = counting
        """Whether the request asks only for its size."""
        self.stream = bool(request.body.get("stream"))
        self.output_limit: int | None = None
        self.prewarm = False
        self.surcharges: list[str] = []
        self.markers: list[Mark] = []
        self.automatic: str | None = None
        self.boundaries: list[int] = []
        """The blocks on which the provider may place a marker of its own."""
        self.sign: Callable[[str], str] = fingerprint
        """Makes the signature of the reply's thinking."""
        self.deferred_tokens: dict[str, int] = {}
        """The size of each deferred tool that the model has not found yet."""
        self.open_provider_calls: list[Json] = []
        """The calls of the provider's own tools that it will run before the model goes on."""
        self.whole_input: list[Json] = []
        """On the Responses API, the input with the stored items that it refers to."""
        self._blocks: list[tuple[Hashable, int, int]] = []
        self._settings: dict[int, Hashable] = {}
        self._tokens = 0
        self._position = 0
        self._role: str | None = None
        self._run: str | None = None

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def tokens(self) -> int:
        """The whole prompt, with the opening of the reply, which no marker can cover."""
        return self._tokens + min(_TURN_TOKENS, self.model.rules.overhead_tokens)

    def turn(self, role: str) -> None:
        """The next blocks are this speaker's. Neighbours with one role are one turn."""
        if role == self._role:
            return
        if self._role is None and self.request.tools:
            # Recorded bills show the provider's guide to tools after the instructions, outside their marker.
            self._tokens += min(_TOOL_GUIDE_TOKENS, self.model.rules.tool_overhead_tokens)
        self._role, self._run = role, None
        self._tokens += _TURN_TOKENS
        if role == "assistant":
            self.request.step += 1
            self.request.results = []

    def add(self, content: Hashable, tokens: int, run: str | None = None) -> None:
        """Add a block. `run` names the kind of a tool call or result."""
        if run is None or run != self._run or not self.model.rules.merges_tool_runs:
            self._position += 1
        self._run = run
        self._tokens += tokens
        self._blocks.append(((self._role, content), self._tokens, self._position))

    def add_text(self, text: str) -> None:
        """Add a block that is compared and counted by its text."""
        self.add(text, self.count.text(text))

    def skip(self) -> None:
        """Give an index to a block that the model does not see."""
        self._blocks.append((None, self._tokens, self._position))

    def mark(self, ttl: str) -> None:
        """Put a cache marker on the last block."""
        self.markers.append((len(self) - 1, ttl))

    def depend_on(self, settings: object, *, since: int | None = None, tokens: int = 0) -> None:
        """A change of these settings loses the cache from the next block on, or from block `since`."""
        index = len(self) if since is None else since
        self._settings[index] = (self._settings.get(index), repr(settings))
        self._tokens += tokens

    def prefixes(self) -> list[Prefix]:
        """The prefix that ends at each block."""
        digest, prefixes = 0, []
        for index, (content, tokens, position) in enumerate(self._blocks):
            if index in self._settings:
                digest = hash((digest, self._settings[index]))
            if content is not None:
                digest = hash((digest, content))
            prefixes.append(Prefix(digest, tokens, position))
        return prefixes

    def new_id(self) -> str:
        """An id that depends only on the conversation, so that a run repeats whatever else is running."""
        return fingerprint(self._blocks[-1:], len(self))
