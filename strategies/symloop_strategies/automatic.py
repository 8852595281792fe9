from symloop.cache import AUTOMATIC, Layout, Marker, Markers, Rules
from symloop_strategies.prefix import Prefix


class Automatic(Prefix):
    """The prefix, and the provider's own marker on the last block."""

    def place(self, layout: Layout, held: Markers) -> Markers:
        """Where the provider's marker would land on a block that is not sent again, ours marks the tail instead."""
        markers = super().place(layout, held)
        if len(markers) == layout.slots or len(layout.blocks) == layout.first_message:
            return markers
        if layout.can_be_automatic:
            return (*markers, Marker(AUTOMATIC))
        return (*markers, Marker(tail.index)) if (tail := layout.tail) else markers

    def supports(self, rules: Rules) -> bool:
        """Only where the provider can be asked for its own marker."""
        return rules.automatic
