"""Write a cache strategy, register it, property-test it and run with it. Needs `symloop[testing]`."""

from offline import live_or_scripted

from symloop import Agent, Budget, register_strategy
from symloop.cache import Layout, Marker, Markers
from symloop.testing import check_strategy


@register_strategy("leapfrog")
class Leapfrog:
    """Mark the end of the request, and keep the last mark so that the read never depends on lookback."""

    def place(self, layout: Layout, held: Markers) -> Markers:
        if not layout.slots or not layout.markable:
            return ()
        indexes = sorted({*(marker.index for marker in held[-1:]), layout.markable[-1].index})
        return tuple(Marker(index) for index in indexes[-layout.slots :])


def test_leapfrog():
    check_strategy("leapfrog")


if __name__ == "__main__":
    test_leapfrog()
    agent = Agent(
        model=live_or_scripted(["Red.", "Blue."]),
        instructions="Answer in one word. " * 400,
        cache="leapfrog",
        budget=Budget(usd="0.25"),
    )
    first = agent.run_sync("Name a colour.")
    second = agent.run_sync("Another.", session=first.session)
    print(f"wrote {first.usage.cache_write_tokens} tokens, then read {second.usage.cache_read_tokens}")
