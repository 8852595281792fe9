from symloop.cache import AUTOMATIC, Layout, Marker, Markers, Notice
from symloop_strategies.prefix import Prefix, head_points
from symloop_strategies.sticky import turn_marker


class Ladder(Prefix):
    """The prefix, and rungs that climb with the conversation, so each request reads what the last one wrote."""

    def place(self, layout: Layout, held: Markers) -> Markers:
        """Adds a rung at the end, and drops the oldest when the slots run out."""
        markers = super().place(layout, held)
        free = layout.slots - len(markers)
        if free < 2:
            return (*markers, *turn_marker(layout, held)) if free else markers
        rungs = [marker.index for marker in held if marker.index >= layout.first_message]
        if layout.needs_automatic:
            rungs.append(AUTOMATIC)
        elif (tail := layout.tail) and tail.index not in rungs:
            rungs.append(tail.index)
        return (*markers, *map(Marker, rungs[-free:]))

    def notice(self, layout: Layout) -> Notice | None:
        """Says so when too few slots are left for a ladder."""
        free = layout.slots - len(head_points(layout))
        if free == 1:
            return Notice("one_slot", "A ladder needs two slots and one is left, so it places markers as sticky does.")
        if free < 1:
            return Notice("no_slots", "No slot is left for a ladder, so only the tools and instructions are cached.")
        return None
