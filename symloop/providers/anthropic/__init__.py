"""Claude, through the Messages API."""

from __future__ import annotations

from typing import Any

from symloop.messages import Reply
from symloop.providers.anthropic.replies import MessageAssembler, read_message
from symloop.providers.anthropic.requests import MessagesWire
from symloop.providers.base import Progress, WireRequest
from symloop.providers.sdk import Assembler, SdkProvider
from symloop.providers.unstated import with_stated_ttl
from symloop.providers.wire import RequestHead, Wire


class Anthropic(SdkProvider):
    """The Claude API, or whichever cloud `client` is for."""

    platform = sdk_name = "anthropic"
    client_name = "AsyncAnthropic"
    environment_prefix = "ANTHROPIC_"
    default_url = "https://api.anthropic.com"
    path = "/v1/messages"
    count_path = "/v1/messages/count_tokens"
    counted_fields = (
        *("model", "tools", "system", "messages"),
        *("thinking", "tool_choice", "output_config", "anthropic_version"),
    )

    def platform_name(self) -> str:
        # The clients for AWS, Foundry and Google Cloud reach Anthropic's own API, under its own rules.
        return next((cloud.lower() for cloud in ("Bedrock", "Vertex") if cloud in self.client_classes), self.platform)

    def make_wire(self, head: RequestHead) -> Wire:
        return MessagesWire(self.model, head)

    def assembler(self, progress: Progress) -> Assembler:
        return MessageAssembler(progress)

    def read_reply(self, response: Any, request: WireRequest) -> Reply:
        return with_stated_ttl(read_message(response, self.model.platform), request, "1h")
