"""Tools: how they are declared, and what of their results a model sees."""

from symloop.tools.answer import AnswerTool
from symloop.tools.base import ClientTool, Context, Tool, Toolset, ToolsetUnavailable
from symloop.tools.functions import FunctionTool, tool
from symloop.tools.output import to_result, with_capped_text

__all__ = [
    "AnswerTool",
    "ClientTool",
    "Context",
    "FunctionTool",
    "Tool",
    "Toolset",
    "ToolsetUnavailable",
    "to_result",
    "tool",
    "with_capped_text",
]
