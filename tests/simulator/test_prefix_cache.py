from collections import namedtuple
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from symloop.models import Rules
from symloop.models.rules import CLAUDE, GPT_WITH_BREAKPOINTS
from symloop.simulator.prefix_cache import PrefixCache, Switches

Block = namedtuple("Block", "digest tokens position")


def prompt(length, positions=None):
    return [Block(i, 1000 * (i + 1), positions[i] if positions else i) for i in range(length)]


def claude(**switches):
    return PrefixCache(replace(CLAUDE, min_tokens=1024), Switches(**switches))


@pytest.mark.parametrize(("marked", "read"), [(34, 16_000), (35, 0)])
def test_a_marker_finds_an_entry_up_to_19_positions_back(marked, read):
    cache = claude()
    cache.request(prompt(16), [(15, "5m")], 0)
    assert cache.request(prompt(40), [(marked, "5m")], 1).read == read


def test_a_prompt_splits_into_read_long_write_short_write_and_rest():
    cache = claude()
    cache.request(prompt(2), [(1, "1h")], 0)
    receipt = cache.request(prompt(10), [(1, "1h"), (4, "1h"), (8, "5m")], 1)
    assert receipt[:4] == (2000, {"1h": 3000, "5m": 4000}, 1000, 1)


def test_a_prefix_under_the_minimum_is_left_uncached():
    assert claude().request(prompt(3), [(0, "5m")], 0)[:3] == (0, {}, 3000)


def test_a_read_renews_the_hit_and_marked_entries_but_no_others():
    cache = claude()
    cache.request(prompt(4), [(1, "5m"), (2, "5m"), (3, "5m")], 0)
    cache.request(prompt(5), [(1, "5m"), (4, "5m")], 299)
    assert [cache.begin(prompt(i + 1), [(i, "5m")], 598).read for i in (1, 2, 3)] == [2000, 2000, 4000]
    assert cache.request(prompt(4), [(3, "5m")], 898).read == 0


def test_an_entry_is_unreadable_until_published_and_ages_from_the_request():
    cache = claude()
    first = cache.begin(prompt(2), [], 0, automatic="5m")
    assert cache.begin(prompt(2), [], 1, automatic="5m").read == 0
    cache.publish(first)
    assert cache.begin(prompt(2), [], 300, automatic="5m").read == 0
    assert len(cache) == 0


@pytest.mark.parametrize("cheaper", [False, True])
def test_open_questions_default_to_the_costlier_answer(cheaper):
    cache = claude(long_marker_reads_short_entry=cheaper)
    cache.request(prompt(2), [(1, "5m")], 0)
    assert bool(cache.request(prompt(2), [(1, "1h")], 1).read) == cheaper

    cache = claude(writes_below_hit=cheaper)
    cache.request(prompt(5), [(4, "5m")], 0)
    cache.request(prompt(5), [(2, "5m"), (4, "5m")], 1)
    assert bool(cache.request(prompt(3), [(2, "5m")], 2).read) == cheaper

    cache, run = claude(reads_inside_tool_runs=cheaper), prompt(5, [0, 1, 1, 1, 2])
    cache.request(run, [(2, "5m")], 0)
    assert bool(cache.request(run, [(4, "5m")], 1).read) == cheaper


def test_a_long_marker_behind_a_short_tail_is_no_free_upgrade():
    cache = claude()
    cache.request(prompt(3), [(2, "5m")], 0)
    assert cache.request(prompt(5), [(2, "1h"), (4, "5m")], 1)[:2] == (3000, {"5m": 2000})
    assert cache.request(prompt(5), [(2, "1h"), (4, "5m")], 400).read == 0


def test_explicit_breakpoints_have_no_lookback_but_implicit_ones_do():
    cache = PrefixCache(GPT_WITH_BREAKPOINTS)
    cache.request(prompt(2), [(1, "30m")], 0)
    assert cache.request(prompt(3), [(2, "30m")], 1).read == 0
    assert cache.request(prompt(4), [(2, "30m"), (3, "30m")], 2).read == 3000
    assert cache.request(prompt(9), [], 3)[:2] == (4000, {"30m": 5000})


def test_upgrading_to_12h_rewrites_and_a_short_read_does_not_restart_it():
    cache = PrefixCache(GPT_WITH_BREAKPOINTS)
    cache.request(prompt(2), [(1, "30m")], 0)
    assert cache.request(prompt(2), [(1, "12h")], 0)[:2] == (0, {"12h": 2000})
    assert [cache.request(prompt(2), [(1, "30m")], now).read for now in (43_000, 44_000, 46_000)] == [2000, 2000, 0]


def test_a_managed_cache_reads_in_steps_and_bills_no_write():
    cache = PrefixCache(Rules())
    assert cache.request(prompt(2), [], 0)[:3] == (0, {}, 2000)
    assert cache.request(prompt(3), [], 1)[:3] == (1920, {}, 1080)


@given(st.sampled_from([CLAUDE, GPT_WITH_BREAKPOINTS, Rules()]), st.data())
def test_every_token_is_billed_exactly_once(rules, data):
    cache = PrefixCache(rules)
    for now in range(0, 1200, 200):
        length = data.draw(st.integers(1, 30))
        indexes = sorted(data.draw(st.sets(st.integers(0, length - 1), max_size=rules.slots)))
        ttls = [data.draw(st.sampled_from(rules.ttls)) for _ in indexes]
        markers = list(zip(indexes, sorted(ttls) if rules.longest_ttl_first else ttls, strict=True))
        receipt = cache.request(prompt(length), markers, now)
        parts = [receipt.read, *receipt.written.values(), receipt.uncached]
        assert min(parts) >= 0
        assert sum(parts) == 1000 * length
