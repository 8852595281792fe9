"""Whether a reported count of tokens can be true of the text that was sent or received.

A wrong "no" charges a call at its worst case, so the limits here are far below what any tokenizer gives.
"""

from __future__ import annotations

import math

# Tokenizers split text at spaces first, so a word takes a token or more.
MOST_WORDS_PER_TOKEN = 3
# Runs of one character, such as padding, make the longest tokens.
MOST_CHARS_PER_TOKEN = 128
# The estimate is rough for a short text, so a count must fall short of it by a lot, in size or in proportion.
TOLERATED_TOKENS, TOLERATED_FACTOR = 256, 4


def least_tokens(text: str | bytes) -> int:
    """The fewest tokens that the text can count. Give it no base64, and nothing that the provider may leave out."""
    if isinstance(text, str):
        words = text.count(" ") - 2 * text.count("  ")  # A run of spaces counts once at most.
    else:
        words = text.count(b" ") - 2 * text.count(b"  ")
    return max(words // MOST_WORDS_PER_TOKEN, math.ceil(len(text) / MOST_CHARS_PER_TOKEN))


def is_believable(reported: int, least: int) -> bool:
    """Whether to accept a count for text that has at least `least` tokens."""
    return reported >= max(least - TOLERATED_TOKENS, least / TOLERATED_FACTOR)
