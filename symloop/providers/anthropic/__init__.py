"""Claude, through the Messages API."""

from __future__ import annotations

import json
from typing import Any

from symloop.errors import ProviderError
from symloop.messages import Reply
from symloop.models import Model, Prices, find_model
from symloop.providers.anthropic.replies import MessageAssembler, read_message
from symloop.providers.anthropic.requests import MessagesWire
from symloop.providers.base import Progress, WireRequest
from symloop.providers.sdk import Assembler, SdkProvider
from symloop.providers.wire import RequestHead, Wire

# The clients for AWS, Foundry and Google Cloud reach Anthropic's own API, under its own rules, and are not listed.
_PLATFORM_BY_CLIENT = {
    "AsyncAnthropicBedrock": "bedrock",
    "AsyncAnthropicBedrockMantle": "bedrock",
    "AsyncAnthropicVertex": "vertex",
}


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
    body_editing_clients = tuple(_PLATFORM_BY_CLIENT)
    stream_idle_s = 300

    def find_model(self, model_id: str, prices: Prices | None) -> Model:
        platform = next((cloud for name, cloud in _PLATFORM_BY_CLIENT.items() if self.client_is(name)), self.platform)
        is_mantle = self.client_is("AsyncAnthropicBedrockMantle")
        return find_model(f"{platform}:{model_id}", self.url, prices, mantle=is_mantle)

    async def prepare(self) -> None:
        await super().prepare()
        client = self.client
        if type(client) is not self.sdk.AsyncAnthropic or client.api_key or client.auth_token or client.credentials:
            return  # The clouds' clients find their own credentials.
        if not {"authorization", "x-api-key"} & {name.lower() for name in client.default_headers}:
            raise self.missing_key()

    async def send(self, request: WireRequest, progress: Progress) -> Reply:
        try:
            return await super().send(request, progress)
        except ProviderError as error:
            if error.rejected and error.rejected.kind == "container":
                named = json.loads(request.body).get("container")
                container = named.get("id") if isinstance(named, dict) else named
                if container and container not in self.lessons.expired_containers:
                    self.lessons.expired_containers.append(container)  # The next attempt gets a new one.
                    raise ProviderError(
                        str(error), kind="container_expired", retryable=True, maybe_billed=error.maybe_billed
                    ) from error
            raise

    def make_wire(self, head: RequestHead) -> Wire:
        return MessagesWire(self.model, head)

    def assembler(self, progress: Progress) -> Assembler:
        return MessageAssembler(progress)

    def parse_reply(self, response: Any, request: WireRequest) -> Reply:
        return read_message(response, self.model.platform, request.call_ids)
