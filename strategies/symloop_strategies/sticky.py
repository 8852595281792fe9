from symloop.cache import Layout, Marker, Markers
from symloop_strategies.prefix import Prefix


class Sticky(Prefix):
    """The prefix, and one marker that stays put for the whole of a user's turn."""

    def place(self, layout: Layout, held: Markers) -> Markers:
        """The turn's marker takes a slot only if the prefix leaves one."""
        markers = super().place(layout, held)
        return (*markers, *turn_marker(layout, held)) if len(markers) < layout.slots else markers


def turn_marker(layout: Layout, held: Markers) -> Markers:
    """At the turn's first closed boundary that reaches the minimum."""
    start = layout.turns[-1].index if layout.turns else layout.first_message
    for marker in held:
        if marker.index >= start and layout.reaches_minimum(marker.index):
            return (Marker(marker.index),)
    # A conversation that we have followed reaches its boundaries one request at a time, after an edit too.
    boundaries = () if layout.pace.steps else layout.boundaries(start)
    # Sizes are estimates and markers are free, so a turn that seems too short is marked at its end all the same.
    block = next((block for block in boundaries if layout.reaches_minimum(block.index)), layout.tail)
    return (Marker(block.index),) if block else ()
