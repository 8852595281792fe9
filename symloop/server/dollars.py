"""Dollars in the server's JSON."""

from symloop.money import to_usd


def usd_text(pico: int | None) -> str | None:
    """Dollars as a string, which JSON carries exactly."""
    return None if pico is None else f"{to_usd(pico):f}"
