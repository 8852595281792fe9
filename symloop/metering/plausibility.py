"""Whether a reported count of tokens can be true of the text that was sent or received.

A wrong "no" charges a call at its worst case, so the limits here are far below what any tokenizer gives.
"""

from __future__ import annotations

import math

# Tokenizers split text at spaces, line ends and commas first, so what lies between two of them takes a token or more.
MOST_WORDS_PER_TOKEN = 2
# Scripts that have no spaces take a token for every one or two characters, and each character has three bytes.
MOST_NON_ASCII_BYTES_PER_TOKEN = 12
# Runs of one character, such as padding, make the longest tokens.
MOST_BYTES_PER_TOKEN = 128
# The estimate is rough for a short text, so a count must fall short of it by a lot, in size or in proportion.
TOLERATED_TOKENS, TOLERATED_FACTOR = 512, 8

_SEPARATORS = (b" ", b",", b"\n", b"\\n")  # The last is a line end inside JSON.


def least_tokens(text: str | bytes) -> int:
    """The fewest tokens that the text can count. Give it no base64, and nothing that the provider may leave out."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    words = 0
    for separator in _SEPARATORS:
        if (count := data.count(separator)) > words:
            words = max(words, count - 2 * data.count(separator * 2))  # A run of them counts once at most.
    non_ascii_bytes = 0 if data.isascii() else len(data) - len(data.decode("ascii", "ignore"))
    return max(
        words // MOST_WORDS_PER_TOKEN,
        non_ascii_bytes // MOST_NON_ASCII_BYTES_PER_TOKEN,
        math.ceil(len(data) / MOST_BYTES_PER_TOKEN),
    )


def is_believable(reported: int, least: int) -> bool:
    """Whether to accept a count for text that has at least `least` tokens."""
    return reported >= max(least - TOLERATED_TOKENS, least / TOLERATED_FACTOR)
