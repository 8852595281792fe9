"""What the loop needs from any tool."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic

from typing_extensions import TypeVar

from symloop.errors import ConfigError, ToolError
from symloop.messages import ToolCall, ToolSpec
from symloop.tools.arguments import ArgumentCorrector
from symloop.tools.fitting import portable_schema, why_unusable

Deps = TypeVar("Deps", covariant=True, default=Any)

ApprovalRule = bool | Callable[[dict[str, Any]], bool]
"""Whether a call must wait for a person's yes: always, never, or when this function of its arguments says so."""


@dataclass(frozen=True)
class Context(Generic[Deps]):
    """Annotate a tool's parameter with `Context[YourDeps]` to receive this. The model never sees the parameter."""

    deps: Deps
    user: str | None
    session_id: str
    call_id: str = ""
    """The id of the tool call. It is empty outside a tool."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """The run's tags, such as its tenant."""


@dataclass(eq=False)
class Tool(ABC):
    """Something that a model can call. Most are made with `@tool`; a subclass gives `spec` and `run`."""

    name: str
    sequential: bool = False
    """Run alone: after the calls before it in the turn, and before those after it."""
    approval: ApprovalRule = False
    idempotent: bool = False
    """Safe to run again when a crash left its outcome unknown."""
    timeout_s: float | None = None
    """How long a call may take, in place of the agent's `tool_timeout_s`."""
    cache_control: Mapping[str, str] | None = None
    """Puts a cache marker on this tool's definition, written as for Anthropic's API."""
    finish_on_cancel: bool = False
    """Once a call has begun, let it finish and save its result, even if the run is cancelled."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a tool: providers allow 1 to 64 ASCII letters, digits, _ and -. "
                'Give it another with tool(function, name="...").'
            )
        if self.timeout_s is not None and not self.timeout_s > 0:
            raise ConfigError(f"timeout_s={self.timeout_s!r} of tool {self.name!r} must be above zero.")

    @property
    @abstractmethod
    def spec(self) -> ToolSpec:
        """The name, description and schema that the model is given."""

    @abstractmethod
    async def run(self, call: ToolCall, context: Context[Any]) -> object:
        """Do the work. Raise `ToolError` for anything that the model should read."""

    def arguments_of(self, call: ToolCall) -> dict[str, Any]:
        """The values that the tool would get."""
        return self.restore_call(call).arguments

    def restore_call(self, call: ToolCall) -> ToolCall:
        """The call as the tool should get it: under its own property names, and with clear slips corrected."""
        corrected = self._corrector.correct_json(call.arguments_json)
        return call if corrected == call.arguments_json else replace(call, arguments_json=corrected)

    @functools.cached_property
    def _corrector(self) -> ArgumentCorrector:
        return ArgumentCorrector({} if why_unusable(self.spec) else portable_schema(self.spec.schema))

    def needs_approval(self, call: ToolCall) -> bool:
        """Whether this call must wait for a person's yes."""
        if not callable(self.approval):
            return self.approval
        try:
            return bool(self.approval(self.arguments_of(call)))
        except Exception:  # A rule that fails must not let the call through.
            return True


class ClientTool(Tool):
    """A tool that the caller runs. A call ends the run as `awaiting_tools`; the next prompt brings the results."""

    def __init__(self, spec: ToolSpec, **settings: Any) -> None:
        super().__init__(spec.name, **settings)
        self._spec = spec

    @property
    def spec(self) -> ToolSpec:
        return self._spec

    async def run(self, call: ToolCall, context: Context[Any]) -> object:
        raise ToolError(f"{self.name} does not run here.")


class ToolsetUnavailable(Exception):
    """A toolset cannot list its tools right now."""


class Toolset(ABC):
    """Tools that are known only by asking, such as an MCP server's. They are listed at the start of each run."""

    @property
    @abstractmethod
    def key(self) -> str:
        """Names this toolset across processes, and holds no secret. Its last known tools are stored under it."""

    @property
    def instructions(self) -> str:
        """What the model should be told about these tools as a whole. It is known once `discover` has returned."""
        return ""

    @abstractmethod
    async def discover(self) -> Sequence[ToolSpec]:
        """The current tools. Raise `ToolsetUnavailable`, and the last known ones stay declared."""

    @abstractmethod
    def tool(self, spec: ToolSpec) -> Tool:
        """The tool behind a spec, which an earlier process may have discovered."""
