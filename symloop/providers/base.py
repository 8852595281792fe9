"""What the runtime needs from a provider. It neither places markers nor retries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Mapping
from typing import NamedTuple, Protocol

from symloop.messages import Reply
from symloop.models import Model
from symloop.providers.wire import RequestHead, Wire
from symloop.usage import Usage


class WireRequest(NamedTuple):
    """A request that is ready to send, with the facts that reading its reply needs."""

    body: bytes
    headers: Mapping[str, str]
    streamed: bool
    ttls: Collection[str] = ()
    """The TTLs at which the request's cache markers can write."""
    call_ids: Container[str] = ()
    """The ids of the tool calls in the request's history."""


class Progress(Protocol):
    """Told of a reply while it arrives.

    If it also has a method `answered(headers)`, that is given the headers of each HTTP response, an error's included.
    """

    def began(self, prompt_usage: Usage | None = None) -> None:
        """The provider has read the prompt, so what it cached is readable. Some say now what that used."""

    def text(self, delta: str) -> None:
        """More of the reply's text has arrived."""

    def thinking(self, delta: str) -> None:
        """More of the model's readable reasoning has arrived."""

    def tool_arguments(self, number: int, name: str, delta: str) -> None:
        """More of the JSON arguments of a tool call has arrived. `number` counts the reply's calls from 0."""


class Account:
    """Identifies the endpoint and credentials behind a provider. Providers with one account share a cache."""


class Provider(ABC):
    """One model at one endpoint: how to encode a request for it, and how to send one."""

    model: Model
    account: Account

    @property
    def account_id(self) -> str:
        """A short hash of the endpoint and credentials that is the same in every process; empty where unknown.

        It is valid once `prepare` has been awaited.
        """
        return ""

    @abstractmethod
    def wire(self, head: RequestHead) -> Wire:
        """The encoder for requests with this head. Raises `ConfigError` for options or tools it cannot take."""

    @abstractmethod
    async def prepare(self) -> None:
        """Do whatever can be slow or fail before any money is held."""

    @abstractmethod
    async def send(self, request: WireRequest, progress: Progress) -> Reply:
        """Make exactly one attempt. Raises `ProviderError`, or `UsageError` for counts that cannot be true."""

    async def count_tokens(self, request: WireRequest) -> int | None:
        """The provider's own free estimate of the prompt, if it gives one."""
        return None


class Wrapper(Provider):
    """Passes everything to another provider. Subclass it to watch or delay requests; the body must stay as it is."""

    def __init__(self, inner: Provider) -> None:
        self.inner = inner
        self.model = inner.model
        self.account = inner.account

    @property
    def account_id(self) -> str:
        return self.inner.account_id

    def wire(self, head: RequestHead) -> Wire:
        return self.inner.wire(head)

    async def prepare(self) -> None:
        await self.inner.prepare()

    async def send(self, request: WireRequest, progress: Progress) -> Reply:
        return await self.inner.send(request, progress)

    async def count_tokens(self, request: WireRequest) -> int | None:
        return await self.inner.count_tokens(request)
