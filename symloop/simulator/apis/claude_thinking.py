"""Thinking signatures, which bind a block to its text, to the conversation before it and to the previous block."""

from __future__ import annotations

from symloop.simulator.apis.base import as_parts, require, without
from symloop.simulator.apis.claude_checks import Speech
from symloop.simulator.apis.claude_traits import Traits
from symloop.simulator.wire import Json, Rejection, fingerprint

THINKING = ("thinking", "redacted_thinking")

_OURS = "sim."
_INVALID = "Invalid `signature` in `thinking` block"


class Thoughts:
    """The thinking in one request. A signature that no simulator made is taken on trust."""

    def __init__(self, body: Json, speeches: list[Speech], traits: Traits) -> None:
        self._body = body
        self._speeches = speeches
        self._traits = traits
        self._prefixes: list[str] = []
        self._latest = ""

    def unseen(self) -> set[int]:
        """Check every block, and return the `id` of each one that the provider drops."""
        binding = (self._body.get("thinking") or {}).get("block_binding") or {}
        stripped_until = self._last_user_turn() if self._traits.strips_old_thinking else 0
        dropped = set()
        for number, speech in enumerate(self._speeches):
            for block in speech.blocks:
                if block["type"] not in THINKING:
                    continue
                if number < stripped_until:
                    dropped.add(id(block))
                elif not self._belongs(block, number):
                    if binding.get("prefix_mismatch_behavior") != "drop_block":
                        raise Rejection(f"{speech.path}: {_INVALID}. The block is bound to a different conversation.")
                    dropped.add(id(block))
        return dropped

    def sign(self, text: str) -> str:
        goes_on = self._speeches[-1].role == "assistant"
        return f"{_OURS}{fingerprint(text)}.{self._prefix(len(self._speeches) - goes_on)}.{self._latest}"

    def _belongs(self, block: Json, number: int) -> bool:
        if block["type"] == "redacted_thinking":
            return True
        path, signature = self._speeches[number].path, block.get("signature")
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

    def _prefix(self, speeches: int) -> str:
        """Names all that comes before a speech, apart from thinking, markers and the order of keys."""
        if not self._prefixes:
            tools = [tool for tool in self._body.get("tools") or () if not tool.get("defer_loading")]
            self._prefixes.append(fingerprint(_bound(tools), _bound(as_parts(self._body.get("system")))))
        for speech in self._speeches[len(self._prefixes) - 1 : speeches]:
            self._prefixes.append(fingerprint(self._prefixes[-1], speech.role, _bound(speech.blocks)))
        return self._prefixes[speeches]

    def _last_user_turn(self) -> int:
        spoken = (
            number
            for number, speech in enumerate(self._speeches)
            if speech.role == "user" and speech.blocks[0]["type"] != "tool_result"
        )
        return max(spoken, default=0)


def _bound(blocks: list[Json]) -> list[Json]:
    return [without(block, "cache_control") for block in blocks if block.get("type") not in THINKING]
