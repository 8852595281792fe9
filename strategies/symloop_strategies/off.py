from symloop.cache import Layout, Markers, Rules


class Off:
    """No markers. A provider that caches by itself still does."""

    def place(self, layout: Layout, held: Markers) -> Markers:
        """None at all."""
        return ()

    def supports(self, rules: Rules) -> bool:
        """Every model can do without markers."""
        return True
