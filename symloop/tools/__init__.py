"""Tools: how they are declared, and what of their results a model sees."""

from symloop.tools.answer import AnswerTool
from symloop.tools.base import ClientTool, Context, Tool, Toolset, ToolsetUnavailable
from symloop.tools.declarations import as_tool
from symloop.tools.fitting import fit_tools, why_unusable
from symloop.tools.functions import FunctionTool, ToolSettings, tool
from symloop.tools.output import to_result, with_capped_text
from symloop.tools.partial import PartialAnswerReader

__all__ = [
    "AnswerTool",
    "ClientTool",
    "Context",
    "FunctionTool",
    "PartialAnswerReader",
    "Tool",
    "ToolSettings",
    "Toolset",
    "ToolsetUnavailable",
    "as_tool",
    "fit_tools",
    "to_result",
    "tool",
    "why_unusable",
    "with_capped_text",
]
