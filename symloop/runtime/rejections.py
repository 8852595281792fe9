"""Going on after the provider has rejected a tool's results. Left as they are, they would fail every later request."""

from __future__ import annotations

import re

from symloop.errors import ProviderError
from symloop.messages import Media, ToolResult
from symloop.providers.failures import TOO_LONG
from symloop.runtime.run import Run
from symloop.session import Revised
from symloop.tools import to_result

# Results shorter than this together are not what fills a window.
_HARMLESS_CHARS = 2000
_BLAMES_MEDIA = re.compile(r"image|pdf|document|media|file", re.IGNORECASE)
_LEFT_OUT = "[The provider did not accept this result's images or documents, so they are left out.]"


def is_too_long(error: ProviderError) -> bool:
    return error.kind == TOO_LONG or error.status == 413


def revise_results(run: Run, error: ProviderError) -> bool:
    """Shrink the newest results if they may be the cause, and say whether anything changed. The log keeps both."""
    results = run.session.unanswered_results
    has_media = any(isinstance(part, Media) for result in results for part in result.content)
    lengths = [len(result.text) for result in results]
    if has_media and (is_too_long(error) or (error.blames_request and _BLAMES_MEDIA.search(str(error)))):
        revised = tuple(map(_without_media, results))
    elif is_too_long(error) and sum(lengths) > _HARMLESS_CHARS and run.allows("results cut", 3):
        revised = tuple(_cut(result, max(lengths) // 4) for result in results)
    else:
        return False
    run.session.append(Revised(revised))
    run.journal.working.prompt = None
    return True


def _without_media(result: ToolResult) -> ToolResult:
    if not any(isinstance(part, Media) for part in result.content):
        return result
    text = f"{result.text}\n{_LEFT_OUT}".lstrip()
    return to_result(result.call_id, text, len(text), is_error=True)


def _cut(result: ToolResult, max_chars: int) -> ToolResult:
    return to_result(result.call_id, result.uncut or result.text, max_chars, is_error=result.is_error)
