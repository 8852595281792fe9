from symloop.cache import Layout, Marker, Markers


class Prefix:
    """Cache the tools and instructions, which every conversation shares."""

    def place(self, layout: Layout, held: Markers) -> Markers:
        """As many of `head_points` as fit."""
        return tuple(Marker(index) for index in head_points(layout)[: layout.slots])


def head_points(layout: Layout) -> list[int]:
    """Where the tools and instructions are worth marking, the most valuable first."""
    points = [layout.markable_before(layout.first_message)]
    if layout.tools_ttl:
        points.append(layout.markable_before(len(layout.tools)))
    if layers := layout.instructions:
        points.append(layers[0])
    return list(dict.fromkeys([block.index for block in points if block and block.markable]))
