"""The messages that the model sees. Only records change them, so that a reloaded session sees the same."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from symloop.errors import SessionError
from symloop.messages import Block, Message, ToolResult
from symloop.session.records import Edited

READ_ONLY = (
    "session.messages is read-only, because a change to it would be neither saved nor sent. Add a message with "
    "session.append(message), or change earlier ones with session.append(Edited(...))."
)


class VisibleMessages(list[Message]):
    """A list that its session grows at the end. An edit further back makes a new one, which is how others notice."""

    def __init__(self, messages: Iterable[Message] = (), without_thinking: frozenset[int] = frozenset()) -> None:
        super().__init__(messages)
        self.without_thinking = without_thinking
        """The positions of the replies whose thinking is no longer sent, since something before it has changed."""

    def edited(self, edit: Edited) -> VisibleMessages:
        """These messages after an edit. Raises `SessionError` if it would leave a history that cannot be sent."""
        changes: dict[int, dict[int, tuple[Block, ...]]] = {}
        for each in edit.replacements:
            if not (0 <= each.message < len(self) and 0 <= each.block < len(self[each.message].blocks)):
                raise SessionError(f"An edit names block {each.block} of message {each.message}, which is not there.")
            changes.setdefault(each.message, {})[each.block] = each.blocks
        messages = list(self)
        for position, by_block in changes.items():
            blocks = [new for at, old in enumerate(self[position].blocks) for new in by_block.get(at, (old,))]
            messages[position] = replace(self[position], blocks=tuple(blocks))
        for position in changes:
            _check_pairs(messages, position)
        # A model signs its thinking together with all that came before, and rejects it after any change to that.
        later = range(min(changes, default=len(self)), len(self))
        replies = {position for position in later if self[position].role == "assistant"}
        return VisibleMessages(messages, self.without_thinking | replies)

    def with_results(self, by_identity: Mapping[int, ToolResult]) -> VisibleMessages:
        """These messages with some results, found by their `id()`, swapped for others that are sent the same."""
        messages = (
            replace(message, blocks=tuple(by_identity.get(id(block), block) for block in message.blocks))
            if any(id(block) in by_identity for block in message.blocks)
            else message
            for message in self
        )
        return VisibleMessages(messages, self.without_thinking)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self), self.without_thinking)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(READ_ONLY)

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse


def _check_pairs(messages: list[Message], position: int) -> None:
    reply = position if messages[position].role == "assistant" else position - 1
    if 0 <= reply < len(messages) - 1:
        calls, results = messages[reply].calls, messages[reply + 1].results
        if [call.id for call in calls] != [result.call_id for result in results]:
            raise SessionError(f"An edit of message {position} parts tool calls from their results. Change both.")
