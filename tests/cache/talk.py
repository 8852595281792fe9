"""One conversation driven by hand: the real planner, billed by the simulator's cache."""

from hashlib import blake2b
from types import SimpleNamespace

from symloop.cache import CachePolicy, Outline, Planner, learn, resolve_policy
from symloop.models import find_model
from symloop.simulator.prefix_cache import PrefixCache
from symloop.usage import Usage

SONNET = "anthropic:claude-sonnet-5-6"
GPT = "openai:gpt-6.2-sol"
BOTH = frozenset({"tool", "user"})


class Talk:
    """Tools, layers and messages are (label, text, tokens) or (kind, text, tokens), and may be edited at will."""

    def __init__(self, cache="ladder", model=SONNET, refresh=BOTH, learned=None, estimate=1.0):
        self.cache, self.model, self.refresh, self.learned, self.estimate = cache, model, refresh, learned, estimate
        self.tools = [("search", "", 1000), ("fetch", "", 1000)]
        self.layers = [("layer 1", "", 2000)]
        self.messages, self.settings, self.caches = [], {}, {}
        self.planner, self.now, self.snapshots = Planner(), 0.0, []

    @property
    def policy(self):
        return resolve_policy(agent=CachePolicy.of(self.cache)).for_model(find_model(self.model))[0]

    def say(self, tokens=100, blocks=1, **options):
        if self.messages:
            self.messages.append(("text", "", 50))
        self.messages += [("user", "", tokens)] * blocks
        return self.send(**options)

    def call_tools(self, count=1, tokens=500, **options):
        self.messages += [("tool_use", "", 50)] * count + [("tool_result", "", tokens)] * count
        return self.send(**options)

    def outline(self):
        outline, self.prefixes, size = Outline(find_model(self.model), self.settings), [], 0
        chain = blake2b(repr(self.settings).encode())
        head = [("tool", tool) for tool in self.tools] + [("instructions", layer) for layer in self.layers]
        for kind, block in head + [(message[0], message) for message in self.messages]:
            chain.update(repr(block).encode())
            own = blake2b(repr(block).encode()).digest()
            outline.add(kind, round(block[2] * self.estimate), chain.digest(), block[2] > 0, block[0], own=own)
            size += block[2]
            self.prefixes.append(
                SimpleNamespace(digest=chain.digest(), tokens=size, position=outline.blocks[-1].position)
            )
        return outline

    def plan(self, outline=None, **options):
        return self.planner.plan(
            outline or self.outline(), self.policy, now=self.now, learned=self.learned, refresh=self.refresh, **options
        )

    def send(self, provider_misses=False, **options):
        outline = self.outline()
        plan = self.plan(outline, **options)
        cache = self.caches.setdefault(self.model, PrefixCache(outline.model.rules))
        bill = cache.begin(self.prefixes, plan.markers, self.now, automatic=plan.automatic, miss=provider_misses)
        cache.publish(bill)
        usage = Usage(self.prefixes[-1].tokens, 0, bill.read, sum(bill.written.values()), bill.written)
        miss = self.planner.record(outline, plan, usage, started_at=self.now)
        indexes = [marker.index for marker in plan.markers]
        return SimpleNamespace(plan=plan, indexes=indexes, usage=usage, miss=miss, read=bill.read, written=bill.written)

    def wait(self, kind, seconds):
        """Let time pass after a reply, and return the refreshes sent meanwhile."""
        self.planner.wait_began(kind, self.now)
        self.snapshots.append(self.planner.snapshot())
        self.learned = learn(self.policy, self.learned, self.planner.take_observations())
        until, refreshes = self.now + seconds, []
        while kind in self.refresh and (due := self.planner.refresh_at()) is not None and due < until:
            self.now = due
            if not self.planner.wants_refresh(self.policy, now=due, learned=self.learned):
                break
            refreshes.append(self.send(purpose="refresh"))
        self.now = until
        return refreshes
