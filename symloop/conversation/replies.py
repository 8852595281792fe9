"""What of a reply can be kept and acted on, whatever made it stop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from symloop import events
from symloop.cache import WaitKind
from symloop.conversation.toolbox import Toolbox
from symloop.messages import Reply, Stop, Text, Thinking, ToolCall, ToolResult
from symloop.reporting import Reporter
from symloop.session import Record
from symloop.tools import AnswerTool, ClientTool, PartialAnswerReader, Tool

_NOT_RUN = {
    Stop.OUTPUT_LIMIT: "Not run: the reply was cut off at the output limit. Try again with shorter or fewer calls.",
    Stop.BUDGET: "Not run: the budget is spent.",
}


def clean_reply(reply: Reply, tools: Mapping[str, Tool], *, is_closing: bool, is_lowered: bool) -> Reply:
    """The reply with a stop that says what the loop should do, and without what could not be sent back.

    `is_closing` says that it was asked for as a last answer, and `is_lowered` that the budget cut its output limit.
    """
    message, stop = reply.message, reply.stop
    calls = message.calls
    if len({call.id for call in calls}) < len(calls):  # Their results could not be told apart.
        stop = Stop.INVALID
    if stop in (Stop.END, Stop.TOOL_USE) or (calls and stop is Stop.PAUSED):
        stop = Stop.TOOL_USE if calls else Stop.END
    blocks = [] if stop in (Stop.REFUSED, Stop.INVALID) else list(message.blocks)
    # Providers reject a turn that ends in thinking or blank text. Thinking that was cut off has no signature either.
    while blocks and (isinstance(last := blocks[-1], Thinking) or (isinstance(last, Text) and not last.text.strip())):
        blocks.pop()
    # Approvals, events and the caller's own tools must see the arguments that the tool would get.
    blocks = [tools[b.name].restore_call(b) if isinstance(b, ToolCall) and b.name in tools else b for b in blocks]
    if tuple(blocks) != message.blocks:
        message = replace(message, blocks=tuple(blocks))
    if (is_closing and stop is not Stop.REFUSED) or (is_lowered and stop is Stop.OUTPUT_LIMIT and not calls):
        stop = Stop.BUDGET
    return reply if message is reply.message and stop is reply.stop else replace(reply, message=message, stop=stop)


def records_of(reply: Reply, allowed_tools: Collection[str] | None = None) -> list[Record]:
    """The reply's records. Calls that must never run are answered in the same transaction."""
    message = reply.message
    if reply.stop is Stop.TOOL_USE:
        barred = [] if allowed_tools is None else [call for call in message.calls if call.name not in allowed_tools]
        return [message, *(ToolResult.error(call, "Not run: this tool is not available now.") for call in barred)]
    reason = _NOT_RUN.get(reply.stop, "Not run: the reply did not end properly.")
    return [message, *(ToolResult.error(call, reason) for call in message.calls)] if message.blocks else []


def partial_output(answer: AnswerTool | None, reporter: Reporter) -> Callable[[int, str, str], None] | None:
    """What listens to the tool calls of one streamed reply, and reports the typed answer as far as it has come."""
    if answer is None:
        return None
    readers: defaultdict[int, PartialAnswerReader] = defaultdict(answer.partial_reader)

    def on_arguments(number: int, name: str, fragment: str) -> None:
        if name == answer.name and (value := readers[number].feed(fragment)) is not None:
            reporter.emit(events.PartialOutput, value)

    return on_arguments


def wait_after(reply: Reply, toolbox: Toolbox) -> WaitKind:
    """Whether the next request will follow from our own work, or has to come from outside."""
    calls = reply.message.calls
    if reply.stop is not Stop.TOOL_USE:
        is_asked_again = reply.stop in (Stop.PAUSED, Stop.INVALID) or (calls and reply.stop is Stop.OUTPUT_LIMIT)
        return "tool" if is_asked_again else "user"
    for call in calls:
        tool = toolbox.tools.get(call.name)
        if tool and (type(tool) in (AnswerTool, ClientTool) or tool.needs_approval(call)):
            return "user"
    return "tool"
