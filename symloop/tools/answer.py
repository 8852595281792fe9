"""Typed output.

The answer is an ordinary tool that the model is asked, never forced, to call. That works on every provider,
including models that refuse a forced tool choice, and leaves the request fit for keep-alives.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from symloop.errors import ToolError
from symloop.messages import Message, ToolCall, ToolResult, ToolSpec
from symloop.tools.base import Context, Tool
from symloop.tools.partial import PartialAnswerReader

if TYPE_CHECKING:
    from symloop.tools.schemas import TypeSchema

_DESCRIPTION = "Give your final answer. Call this once you are done: it is the only way that the answer is received."


class AnswerTool(Tool):
    """The tool `final_answer`, whose arguments are the run's output."""

    def __init__(self, output_type: Any) -> None:
        from symloop.tools.schemas import TypeSchema, object_with_value

        super().__init__("final_answer", idempotent=True)
        self._output = TypeSchema(output_type, "output_type")
        # A tool's arguments are an object, so a list or a number needs one around it.
        is_object = self._output.schema.get("type") == "object"
        self._arguments = self._output if is_object else TypeSchema(object_with_value(output_type), "output_type")

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, _DESCRIPTION, self._arguments.schema, prefers_strict=True)

    async def run(self, call: ToolCall, context: Context[Any]) -> object:
        self._parse(call)
        return "Answer received."

    def is_attempted(self, message: Message) -> bool:
        """Whether a reply is meant as the answer: it calls this tool, or no tool at all."""
        return not message.calls or any(call.name == self.name for call in message.calls)

    def is_premature(self, message: Message, results: Sequence[ToolResult]) -> bool:
        """Whether the answer was written in the same turn as a call that then failed or was declined."""
        others = {call.id for call in message.calls if call.name != self.name}
        return any(result.is_error and result.call_id in others for result in results)

    def read(self, message: Message) -> Any:
        """The answer in a reply: a call of this tool, or else JSON as its text. Raises `ToolError` without one."""
        for call in reversed(message.calls):
            if call.name == self.name:
                return self._parse(call)
        fenced = re.search(r"^\s*```(?:json)?(.*?)```\s*$", message.text, re.DOTALL | re.MULTILINE)
        if not (text := (fenced[1] if fenced else message.text).strip()):
            raise ToolError("The reply is empty.")
        return _parse_answer(self._output, text)

    def partial_reader(self) -> PartialAnswerReader:
        """A reader for the arguments of one call of this tool, while they are being streamed."""
        is_wrapped = self._arguments is not self._output
        return PartialAnswerReader(self._arguments, lambda given: given.get("value") if is_wrapped else given)

    def _parse(self, call: ToolCall) -> Any:
        parsed = _parse_answer(self._arguments, call.arguments_json)
        return parsed if self._arguments is self._output else parsed.value


def _parse_answer(schema: TypeSchema, text: str) -> Any:
    try:
        return schema.parse(text)
    except ToolError:
        raise
    except Exception as error:  # pydantic lets through whatever a validator raises, except a ValueError.
        raise ToolError(f"The answer failed its check with {type(error).__name__}.") from error
