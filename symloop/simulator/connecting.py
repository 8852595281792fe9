"""The ways to reach a simulator: the SDKs' clients in process, or a server on loopback."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from symloop.simulator.wire import Response

if TYPE_CHECKING:
    import httpx2
    from anthropic import AsyncAnthropic, AsyncAnthropicBedrock, AsyncAnthropicVertex
    from openai import AsyncOpenAI

_KEY = "simulated"
_IN_PROCESS_URL = "http://simulator.invalid"


class Endpoint(ABC):
    """Something that answers the providers' HTTP requests."""

    @abstractmethod
    async def _handle(self, method: str, path: str, headers: Mapping[str, str], raw: bytes) -> Response:
        """Answer one request. The path is decoded, and the headers' names are in lower case."""

    def http_client(self) -> httpx2.AsyncClient:
        """A client whose requests come here in process, whatever their host."""
        import httpx2

        from symloop.simulator.in_process import Transport

        return httpx2.AsyncClient(transport=Transport(self._handle), base_url=_IN_PROCESS_URL, timeout=600)

    def anthropic(self) -> AsyncAnthropic:
        """The SDK's client for the Claude API, connected in process."""
        import anthropic

        return anthropic.AsyncAnthropic(api_key=_KEY, **self._connection())

    def openai(self) -> AsyncOpenAI:
        """The SDK's client for OpenAI, connected in process."""
        import openai

        return openai.AsyncOpenAI(api_key=_KEY, **self._connection("/v1"))

    def openrouter(self) -> AsyncOpenAI:
        """OpenAI's client, pointed at OpenRouter's path and connected in process."""
        return self.openai().with_options(base_url=f"{_IN_PROCESS_URL}/api/v1")

    def bedrock(self) -> AsyncAnthropicBedrock:
        """The SDK needs botocore to read this client's streams."""
        import anthropic

        return anthropic.AsyncAnthropicBedrock(aws_region="us-east-1", api_key=_KEY, **self._connection())

    def vertex(self) -> AsyncAnthropicVertex:
        """The SDK's client for Claude on Vertex, connected in process."""
        import anthropic

        return anthropic.AsyncAnthropicVertex(region="global", project_id=_KEY, access_token=_KEY, **self._connection())

    def _connection(self, path: str = "") -> dict[str, Any]:
        return {"base_url": _IN_PROCESS_URL + path, "http_client": self.http_client()}

    def serve(self, port: int = 0) -> AbstractContextManager[str]:
        """Serve on loopback, from a thread of its own, and give the URL."""
        from symloop.simulator.loopback import serve

        return serve(self._handle, port)

    @staticmethod
    def environ(url: str) -> dict[str, str]:
        """The variables that point the SDKs at a simulator."""
        paths = {"ANTHROPIC": "", "OPENAI": "/v1", "OPENROUTER": "/api/v1"}
        urls = {f"{provider}_BASE_URL": url + path for provider, path in paths.items()}
        return urls | {f"{provider}_API_KEY": _KEY for provider in paths}
