"""Instructions and tools as a session's records store them: JSON, compressed, in base64."""

from __future__ import annotations

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import asdict

from symloop.messages import ToolSpec, json_bytes
from symloop.providers import RequestHead
from symloop.session import PackedHead


def pack_instructions(layers: Sequence[str]) -> str:
    """The `instructions` of a `PackedHead`."""
    return _pack(layers)


def pack_tools(specs: Sequence[ToolSpec]) -> str:
    """The `tools` of a `PackedHead`."""
    return _pack([asdict(spec) for spec in specs])


def unpack(packed: PackedHead) -> RequestHead:
    """The instructions and tools again. The options are left empty."""
    layers, tools = (json.loads(zlib.decompress(b64decode(part))) for part in (packed.instructions, packed.tools))
    return RequestHead(layers, [ToolSpec(**spec) for spec in tools], {})


def _pack(value: object) -> str:
    return b64encode(zlib.compress(json_bytes(value), level=1)).decode()
