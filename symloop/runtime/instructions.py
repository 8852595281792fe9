"""An agent's instructions, some layers of which may be functions of the run's `Context`."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Sequence
from types import MethodType
from typing import Any

from cachetools import LRUCache

from symloop.config import InstructionLayer, Parts, read_parts
from symloop.conversation import Toolbox
from symloop.errors import ConfigError
from symloop.messages import Text
from symloop.tools import Context

MAX_REMEMBERED_BYTES = 32 * 2**20
"""How much memory one agent spends on the encoded starts of its recent users' requests."""


class Instructions:
    """Gives each run its own instructions. The tools, and all else that was compiled, are shared."""

    def __init__(self, given: InstructionLayer | Sequence[InstructionLayer]) -> None:
        layers: list[Any] = list(given) if isinstance(given, list | tuple) else [given] if given else []
        self.layers = [_unbound_if_plain(layer) for layer in layers]
        self.functions = [layer for layer in self.layers if callable(layer)]
        self.fixed = _text_parts([layer for layer in self.layers if not callable(layer)])
        """The layers that are the same for every run."""
        for function in self.functions:
            if not _takes_one_argument(function):
                raise ConfigError(f"{function!r} gives instructions, so it must take one argument: the run's Context.")
        self._lock = threading.Lock()
        self._recent: LRUCache[tuple[Toolbox, tuple[str, ...]], Toolbox] = LRUCache(
            MAX_REMEMBERED_BYTES, getsizeof=lambda toolbox: min(toolbox.size_bytes, MAX_REMEMBERED_BYTES)
        )

    async def toolbox_for(self, context: Context[Any], shared: Toolbox) -> Toolbox:
        """The `shared` toolbox, which has the fixed layers and then any toolsets', with this run's layers in place."""
        if not self.functions:
            return shared
        texts = tuple([await _text_from(function, context) for function in self.functions])
        with self._lock:
            if (shared, texts) not in self._recent:
                self._recent[shared, texts] = shared.with_instructions(self._with_texts(texts, shared))
            return self._recent[shared, texts]

    def _with_texts(self, texts: Sequence[str], shared: Toolbox) -> Parts:
        remaining, first = iter(texts), self.layers.index(self.functions[0])
        layers = [next(remaining) if callable(layer) else layer for layer in self.layers]
        # What all runs share goes first, since a cache entry covers a prefix.
        layers[first:first] = shared.layers[len(self.fixed.blocks) :]
        return _text_parts(layers)


async def _text_from(function: Any, context: Context[Any]) -> str:
    text = function(context)
    text = await text if inspect.isawaitable(text) else text
    if not isinstance(text, str | None):
        raise ConfigError(f"{function!r} returned a {type(text).__name__}. Instructions must be a string, or None.")
    return text or ""


def _text_parts(layers: Sequence[Any]) -> Parts:
    parts = read_parts(layers, "instructions")
    if parts.results or not all(isinstance(layer, Text) for layer in parts.blocks):
        raise ConfigError("Instructions must be text. Put images and documents in the prompt.")
    return parts


def _unbound_if_plain(layer: Any) -> Any:
    """Python makes a method of `instructions = function` in a class, although that function takes no `self`."""
    return layer.__func__ if isinstance(layer, MethodType) and not _takes_one_argument(layer) else layer


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True
