"""Claude, through the Messages API."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from symloop.messages import Reply, json_bytes
from symloop.providers.anthropic.replies import MessageAssembler, read_message
from symloop.providers.anthropic.requests import MessagesWire
from symloop.providers.base import Progress, Request
from symloop.providers.sdk import Assembler, SdkProvider
from symloop.providers.wire import Briefing, Wire

_COUNTED = ("model", "tools", "system", "messages", "thinking", "tool_choice", "output_config")


class Anthropic(SdkProvider):
    """`client` is the SDK's async client for the Claude API, Bedrock or Vertex. `options` add to the agent's."""

    sdk_name = "anthropic"
    path = "/v1/messages"
    environment_prefix = "ANTHROPIC_"

    def __init__(self, model: str, client: Any = None, *, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(_platform(client), model, client, options)

    def make_wire(self, briefing: Briefing) -> Wire:
        return MessagesWire(self.model, briefing)

    def make_client(self, **settings: Any) -> Any:
        return self.sdk.AsyncAnthropic(**settings)

    def assembler(self, progress: Progress) -> Assembler:
        return MessageAssembler(progress)

    def read_reply(self, response: Any, progress: Progress) -> Reply:
        return read_message(response, self.model.platform)

    def payload(self, body: bytes) -> dict[str, Any]:
        # The cloud clients move the model into the URL and add a version, so they need a dict.
        return {"content": body} if self.model.platform == "anthropic" else {"body": json.loads(body)}

    async def count_tokens(self, request: Request) -> int | None:
        body = json_bytes({name: value for name, value in json.loads(request.body).items() if name in _COUNTED})
        try:
            return int((await self.post(f"{self.path}/count_tokens", request._replace(body=body)))["input_tokens"])
        except (self.sdk.AnthropicError, KeyError, TypeError, ValueError):
            return None  # Not every platform counts, and the looser bound still holds.


def _platform(client: object) -> str:
    class_names = " ".join(kind.__name__ for kind in type(client).__mro__)
    return "bedrock" if "Bedrock" in class_names else "vertex" if "Vertex" in class_names else "anthropic"
