"""OpenAI's two protocols, which many other servers speak too."""

from __future__ import annotations

from typing import Any, ClassVar

from symloop.messages import Reply
from symloop.providers.base import Progress, WireRequest
from symloop.providers.openai.chat_replies import CompletionAssembler, read_completion
from symloop.providers.openai.chat_requests import ChatWire
from symloop.providers.openai.counting import as_responses_request
from symloop.providers.openai.responses_replies import ResponseAssembler, read_response
from symloop.providers.openai.responses_requests import ResponsesWire
from symloop.providers.sdk import Assembler, SdkProvider
from symloop.providers.wire import RequestHead, Wire


class _OnOpenAISdk(SdkProvider):
    sdk_name = "openai"
    client_name = "AsyncOpenAI"
    environment_prefix = "OPENAI_"
    default_url = "https://api.openai.com/v1"
    body_editing_clients = ("AsyncAzureOpenAI", "AsyncBedrockOpenAI")

    def client_settings(self) -> dict[str, Any]:
        if self._api_key or self._variable("API_KEY"):
            return super().client_settings()
        if self.url == self.default_url:
            raise self.missing_key()
        return self.isolated_settings(self.url, None)


class OpenAI(_OnOpenAISdk):
    """The Responses API."""

    platform = "openai"
    path = "/responses"
    count_path = "/responses/input_tokens"
    counted_fields = ("model", "tools", "input", "reasoning", "text", "tool_choice", "parallel_tool_calls")

    def make_wire(self, head: RequestHead) -> Wire:
        return ResponsesWire(self.model, head)

    def assembler(self, progress: Progress) -> Assembler:
        return ResponseAssembler(progress)

    def parse_reply(self, response: Any, request: WireRequest) -> Reply:
        return read_response(response, self.platform, request)


class OpenAIChat(_OnOpenAISdk):
    """Chat Completions, at OpenAI or at a compatible server."""

    platform = "openai-chat"
    path = "/chat/completions"
    count_path: ClassVar[str | None] = OpenAI.count_path

    async def count_tokens(self, request: WireRequest) -> int | None:
        return await super().count_tokens(request) if "openai_fields" in self.model.rules.quirks else None

    def counting_request(self, body: dict[str, Any]) -> dict[str, Any]:
        return as_responses_request(body)

    def make_wire(self, head: RequestHead) -> Wire:
        return ChatWire(self.model, head)

    def assembler(self, progress: Progress) -> Assembler:
        return CompletionAssembler(progress)

    def parse_reply(self, response: Any, request: WireRequest) -> Reply:
        return read_completion(response, self.platform, request)
