"""What the model sees in place of a block that is set aside. Each function gives the blocks that replace one."""

from __future__ import annotations

from dataclasses import replace

from symloop.messages import Block, Media, Opaque, Text, Thinking, ToolCall, ToolResult
from symloop.tools import with_capped_text

Blocks = tuple[Block, ...]

NOT_ACCEPTED = Text("[The provider did not accept this content, so it is left out.]")
DECLINED = Text("[The model declined this content, so it is left out.]")
NO_ROOM = Text("[Earlier messages are left out here, because they did not fit the context window.]")
MEDIA_LEFT_OUT = Text("\n[The provider did not accept an image or a document here, so it is left out.]")


def emptied(block: Block, notice: Text) -> Blocks:
    """Nothing of what the block said. A call and its result keep their ids, so that they still make a pair."""
    match block:
        case Text() | Media():
            return (notice,)
        case ToolResult():
            # Told that a call had failed, the model would make it again, with its side effect.
            text = notice.text if block.is_error else f"[The call succeeded.] {notice.text}"
            return (ToolResult(block.call_id, (Text(text),), block.is_error),)
        case ToolCall():
            return (ToolCall(block.id, block.name, "{}"),)
    return ()


def without_media(block: Block, media: set[int]) -> Blocks:
    """The block without the images and documents at these places in its content."""
    if not isinstance(block, ToolResult):
        return (MEDIA_LEFT_OUT,)
    content = tuple(MEDIA_LEFT_OUT if place in media else part for place, part in enumerate(block.content))
    return (replace(block, content=content, uncut=None),)


def shortened(block: Block, max_chars: int) -> Blocks:
    """The block with no more than about `max_chars` characters of text."""
    match block:
        case ToolResult() if len(block.text) > max_chars:
            return (replace(with_capped_text(block, block.uncut or block.text, max_chars), uncut=None),)
        case Text() if len(block.text) > max_chars:
            return with_capped_text(ToolResult("", ()), block.text, max_chars).content
        case ToolCall() if len(block.arguments_json) > max_chars:
            return emptied(block, NO_ROOM)
    return (block,)


def without_thinking(block: Block) -> Blocks:
    """Nothing for a thinking block, and any other block as it is."""
    return () if isinstance(block, Thinking) else (block,)


def plain(block: Block) -> Blocks:
    """The block without anything that only its provider understands, such as signatures and citations."""
    match block:
        case Thinking() | Opaque():
            return ()
        case Text():
            return (Text(block.text),) if block.text.strip() else ()
        case ToolCall():
            return (replace(block, native=None),)
    return (block,)


def in_words(block: Block) -> Blocks:
    """A tool call or its result as ordinary text, for which providers have no rules."""
    match block:
        case ToolCall():
            return (Text(f"[Called the tool {block.name} with {block.arguments_json}]"),)
        case ToolResult():
            return (Text(f"[The tool answered:]\n{block.text}"), *(p for p in block.content if isinstance(p, Media)))
    return plain(block)
