"""Bounds on what a request can cost, and how they are corrected."""

import zlib

from symloop.budget.bound import block_sizes
from symloop.budget.correction import Correction
from symloop.budget.pdf import SCANNED_PAGE_TOKENS
from symloop.messages import Media
from symloop.models import find_model

RULES = find_model("anthropic:claude-sonnet-5-6").rules
PAGE_TOKENS = RULES.image_tokens + SCANNED_PAGE_TOKENS


def pdf(pages, lines=1):
    """A file whose pages each show so many lines of 100 characters, compressed as real files are."""
    text = zlib.compress(b"BT /F 1 Tf 9 780 Td" + b" (%b) Tj 0 -1 Td" % (b"word " * 20) * lines + b" ET")
    font = b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = b" ".join(b"%d 0 R" % (4 + page) for page in range(pages))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%b]>>" % (pages, kids),
        b"<</Filter/FlateDecode/Length %d>>stream\n%b\nendstream" % (len(text), text),
        *[b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 3 0 R%b>>" % font] * pages,
    ]
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % numbered for numbered in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF"


def bound(data):
    encoded_bytes = 4 * -(-len(data) // 3)
    return block_sizes(encoded_bytes, [Media(data, "application/pdf")], RULES)[1] - block_sizes(0, [], RULES)[1]


def test_a_pdf_is_bounded_by_its_pages_up_to_the_context_window():
    assert [bound(pdf(pages)) for pages in (1, 12, 900)] == [PAGE_TOKENS, 12 * PAGE_TOKENS, RULES.context_window]


def test_a_page_of_tiny_compressed_text_is_bounded_by_that_text():
    dense = pdf(1, lines=700)
    assert len(dense) < 1000
    assert 69_000 < bound(dense) - RULES.image_tokens < 75_000


def test_a_pdf_that_cannot_be_opened_is_bounded_by_the_pages_that_its_size_allows():
    assert bound(b"%PDF-1.4 broken") == PAGE_TOKENS
    assert bound(b"%PDF-1.4" + bytes(100_000)) == RULES.context_window


def test_a_correction_fades_to_nothing_and_keeps_its_fields_by_name():
    correction = Correction.after(estimated=100, counted=150_000, excess_output=50, expected_pico=10, billed_pico=30)
    assert Correction.from_json(correction.to_json() | {"later": 1}) == correction
    holds = []
    for _ in range(60):
        holds.append(correction.tokens(100))
        correction = correction.faded()
    assert holds == sorted(holds, reverse=True)
    assert holds[0] > 150_000 > 100 * holds[25]
    assert (correction, correction.to_json()) == (Correction(), None)
