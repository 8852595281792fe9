"""What a test tells the simulator to answer, and what the simulator tells the test it was asked."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from symloop.errors import ConfigError
from symloop.simulator.prefix_cache import Mark

HostedTool = Literal["web_search", "code", "file_search", "image"]
"""Claude has only the first two, and runs code in place of the others."""


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call. Arguments given as a string are sent as they are, so they can be broken JSON."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """One turn of the model's, in any protocol."""

    text: str = ""
    calls: Sequence[Call] = ()
    thinking: str | None = None
    stop: str | None = None
    """A stop reason. Claude's are translated where the protocol has its own word; any other is sent as it is."""
    blocks: Sequence[dict[str, Any]] = ()
    """The provider's own content blocks or output items, put first."""
    output_tokens: int | None = None
    """The size to bill in place of the counted one."""
    usage: Any = ...
    """Reported in place of the true usage, or None to report none. The bill stays true."""
    refusal_category: str | None = None
    usage_factors: tuple[float, float] = (1, 1)
    """The reported input and output counts are the true ones times these. The bill stays true."""
    hosted: Sequence[HostedTool] = ()
    """The provider's own tools that run, and are billed, before the reply. Chat Completions has none."""
    reports_tool_usage: bool = True
    """Whether the response counts the web searches."""
    finds: Sequence[str] = ()
    """Deferred tools that the model first finds by the provider's tool search. It finds one that it calls anyway."""


DEFAULT_REPLY = Reply("This is a simulated reply.")


@dataclass(frozen=True, slots=True)
class Fault:
    """A failure, made by one of the class methods. All but `status` are billed, with `reply` as the output."""

    kind: Literal["status", "gateway", "disconnect", "stream_error", "cut", "silence", "garbage"]
    http_status: int = 200
    retry_after_s: float | None = None
    error_code: str | None = None
    reply: str | Call | Reply = DEFAULT_REPLY
    message: str | None = None

    @classmethod
    def status(
        cls, status: int, retry_after_s: float | None = None, error_code: str | None = None, message: str | None = None
    ) -> Fault:
        """The provider's own error, before any work."""
        return cls("status", status, retry_after_s, error_code, message=message)

    @classmethod
    def no_credit(cls) -> Fault:
        """An empty prepaid balance, which Anthropic reports as a bad request."""
        return cls.status(400, message="Your credit balance is too low to access the API.")

    @classmethod
    def safety_stop(cls, *, in_stream: bool = False) -> Fault:
        """OpenAI's order to stop the agent: a 403, or an error after the reply has begun."""
        code = "misalignment_policy_violation"
        return cls.stream_error(code) if in_stream else cls.status(403, error_code=code)

    @classmethod
    def gateway(cls, status: int = 502) -> Fault:
        """A proxy's HTML page, after the provider did the work."""
        return cls("gateway", status)

    @classmethod
    def disconnect(cls) -> Fault:
        """The connection drops after the request was received."""
        return cls("disconnect")

    @classmethod
    def stream_error(cls, error_type: str = "overloaded_error", reply: str | Call | Reply = DEFAULT_REPLY) -> Fault:
        """HTTP 200, then an error in place of the closing events."""
        return cls("stream_error", error_code=error_type, reply=reply)

    @classmethod
    def cut(cls, reply: str | Call | Reply = DEFAULT_REPLY) -> Fault:
        """HTTP 200, then an early close."""
        return cls("cut", reply=reply)

    @classmethod
    def silence(cls, reply: str | Call | Reply = DEFAULT_REPLY) -> Fault:
        """HTTP 200, then a stall until the client gives up."""
        return cls("silence", reply=reply)

    @classmethod
    def garbage(cls, reply: str | Call | Reply = DEFAULT_REPLY) -> Fault:
        """HTTP 200, then bytes that are not JSON."""
        return cls("garbage", reply=reply)


@dataclass(slots=True)
class Request:
    """One request to a model. The counts are the true ones, and stay zero when it was rejected."""

    protocol: str
    """As in a model's name: anthropic, bedrock, vertex, openai, openai-chat or openrouter."""
    raw: bytes = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    """With names in lower case."""
    started_at: float
    model: str = ""
    body: dict[str, Any] = field(default_factory=dict, repr=False)
    status: int = 200
    error: str | None = None
    """Why it was rejected."""

    markers: tuple[Mark, ...] = ()
    """Indexes count tools, then instructions, then the messages' blocks."""
    automatic: str | None = None
    """The TTL of the marker that the provider was left to place, if any."""
    input_tokens: int = 0
    """The whole prompt, reads and writes included."""
    read_tokens: int = 0
    write_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal = Decimal(0)
    tier: str = "standard"
    """Or "flex", "batch", or a background window such as "2h"."""

    step: int = 0
    """Assistant turns so far."""
    prompt: str = field(default="", repr=False)
    """The last text from the user."""
    results: list[str] = field(default_factory=list, repr=False)
    """The texts of the tool results since the last assistant turn."""
    tools: list[str] = field(default_factory=list)
    """The names of the tools that the model has at the end of the conversation, deferred ones included."""
    container: str | None = None
    """The id of the container that Claude's tools ran in, if they need one."""


Item = str | Call | Reply | Fault
Script = Sequence[Item] | Callable[[Request], Item | Awaitable[Item]]


def as_reply(item: object) -> Reply:
    """The model's turn that an item of a script stands for."""
    match item:
        case Reply():
            return item
        case str():
            return Reply(item)
        case Call():
            return Reply(calls=[item])
        case Fault():
            return as_reply(item.reply)
    raise ConfigError(f"The script gave {item!r:.80}, but an item must be a string, a Call, a Reply or a Fault.")
