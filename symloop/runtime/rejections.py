"""Going on after the provider has rejected a tool's results. Left as they are, they would fail every later request."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from symloop.errors import ProviderError
from symloop.messages import Block, Media, Text, ToolResult
from symloop.providers.failures import TOO_LONG
from symloop.runtime.run import Run
from symloop.session import Edited, Replacement
from symloop.tools import with_capped_text

# Results shorter than this together are not what fills a window.
_HARMLESS_CHARS = 2000
_CHARS_PER_MEDIA = 6000
_BLAMES_MEDIA = re.compile(r"(?<![a-z])(image|pdf|document|media|file)s?(?![a-z])", re.IGNORECASE)
_LEFT_OUT = "[The provider did not accept this result's images or documents, so they are left out.]"


def is_too_long(error: ProviderError) -> bool:
    """Whether the provider refused the request for its size."""
    return error.kind == TOO_LONG or error.status == 413


def revise_results(run: Run, error: ProviderError) -> bool:
    """Shrink the newest results if they are the likely cause, and say whether they were. The log keeps both."""
    results, last = run.session.unanswered_results, run.session.messages[-1]
    text, media = _weights([part for result in results for part in result.content])
    prompts_text, prompts_media = _weights(last.blocks)  # A prompt that is to blame is withdrawn instead.
    is_too_much = is_too_long(error) and text + media > max(_HARMLESS_CHARS, prompts_text + prompts_media)
    is_unreadable = error.blames_request and _BLAMES_MEDIA.search(str(error)) and not prompts_media
    if media and (media > text if is_too_much else is_unreadable):
        revised = tuple(map(_without_media, results))
    elif is_too_much and run.allows("results cut", 3):
        max_chars = max(len(result.text) for result in results) // 4
        revised = tuple(with_capped_text(result, result.uncut or result.text, max_chars) for result in results)
    else:
        return False
    at = max(position for position, message in enumerate(run.session.messages) if message.results)
    run.conversation.edit(Edited("overflow", tuple(Replacement(at, n, (new,)) for n, new in enumerate(revised))))
    return True


def _weights(blocks: Sequence[Block]) -> tuple[int, int]:
    """Of the text, and of the images and documents, in characters."""
    text = sum(len(block.text) for block in blocks if isinstance(block, Text))
    return text, sum(max(_CHARS_PER_MEDIA, len(block.data) // 10) for block in blocks if isinstance(block, Media))


def _without_media(result: ToolResult) -> ToolResult:
    if not any(isinstance(part, Media) for part in result.content):
        return result
    return replace(result, content=(Text(f"{result.text}\n{_LEFT_OUT}".lstrip()),), is_error=True)
