"""Thinking signatures, which bind a block to its text, to the conversation before it and to the previous block."""

from __future__ import annotations

from symloop.simulator.apis.base import as_parts, require, without
from symloop.simulator.apis.claude_checks import MergedMessage
from symloop.simulator.apis.claude_traits import Traits
from symloop.simulator.wire import Json, Rejection, fingerprint

THINKING = ("thinking", "redacted_thinking")

_OURS = "sim."
_INVALID = "Invalid `signature` in `thinking` block"


class ThinkingSignatures:
    """The thinking in one request. A signature that no simulator made is taken on trust."""

    def __init__(self, body: Json, turns: list[MergedMessage], traits: Traits) -> None:
        self._body = body
        self._turns = turns
        self._traits = traits
        self._prefixes: list[str] = []
        self._latest = ""

    def unseen(self) -> set[int]:
        """Check every block, and return the `id` of each one that the provider drops."""
        binding = (self._body.get("thinking") or {}).get("block_binding") or {}
        stripped_until = self._last_user_turn() if self._traits.strips_old_thinking else 0
        dropped = set()
        for number, turn in enumerate(self._turns):
            for block in turn.blocks:
                if block["type"] not in THINKING:
                    continue
                if number < stripped_until:
                    dropped.add(id(block))
                elif not self._belongs(block, number):
                    if binding.get("prefix_mismatch_behavior") != "drop_block":
                        raise Rejection(f"{turn.path}: {_INVALID}. The block is bound to a different conversation.")
                    dropped.add(id(block))
        return dropped

    def sign(self, text: str) -> str:
        """The signature for the thinking in the reply to this request."""
        goes_on = self._turns[-1].role == "assistant"
        return f"{_OURS}{fingerprint(text)}.{self._prefix(len(self._turns) - goes_on)}.{self._latest}"

    def _belongs(self, block: Json, number: int) -> bool:
        if block["type"] == "redacted_thinking":
            return True
        path, signature = self._turns[number].path, block.get("signature")
        require(signature, f"{path}: {_INVALID}")
        if not str(signature).startswith(_OURS):
            return True
        _, text, prefix, previous = str(signature).split(".")
        require(
            text == fingerprint(block["thinking"]),
            f"{path}: `thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified.",
        )
        # The oldest blocks may be gone, but one that has a predecessor here must have had the same one before.
        if self._traits.binds_thinking and (prefix != self._prefix(number) or self._latest not in ("", previous)):
            return False
        self._latest = fingerprint(signature)
        return True

    def _prefix(self, turns: int) -> str:
        """Names all that comes before a turn, apart from thinking, markers and the order of keys."""
        if not self._prefixes:
            tools = [tool for tool in self._body.get("tools") or () if not tool.get("defer_loading")]
            self._prefixes.append(fingerprint(_bound(tools), _bound(as_parts(self._body.get("system")))))
        for turn in self._turns[len(self._prefixes) - 1 : turns]:
            self._prefixes.append(fingerprint(self._prefixes[-1], turn.role, _bound(turn.blocks)))
        return self._prefixes[turns]

    def _last_user_turn(self) -> int:
        spoken = (
            number
            for number, turn in enumerate(self._turns)
            if turn.role == "user" and turn.blocks[0]["type"] != "tool_result"
        )
        return max(spoken, default=0)


def _bound(blocks: list[Json]) -> list[Json]:
    return [without(block, "cache_control") for block in blocks if block.get("type") not in THINKING]
