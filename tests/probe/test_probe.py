from decimal import Decimal

import pytest

from symloop import Budget, ProviderError, register_model
from symloop.clock import VirtualClock
from symloop.probe import probe
from symloop.simulator import Fault, Simulator
from symloop.store import MemoryStore
from tests.providers.kit import PROTOCOLS, provider_on


async def probed(protocol="anthropic", model_id=None, *, usd="0.50", store=None, **switches):
    sim = Simulator(clock=VirtualClock(), **switches)
    report = await probe(provider_on(sim, protocol, model_id), budget=Budget(usd=usd), store=store, clock=sim.clock)
    return report, sim


def failed(report):
    assert report.stopped_because is None
    return {finding.rule: finding.observed for finding in report.findings if not finding.held}


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_every_rule_holds_where_the_provider_behaves_as_documented(protocol):
    store = MemoryStore()
    report, sim = await probed(protocol, store=store)
    assert (failed(report), report.correction, report.untested) == ({}, None, [])
    assert {"min_tokens", "lookback"} <= {finding.rule for finding in report.findings}
    assert 0 < report.cost == sim.bill < Decimal("0.10")
    settled = [entry async for entry in store.export() if entry.fields["kind"] == "settled"]
    assert len(settled) == report.requests == len(sim.requests)


@pytest.mark.parametrize(
    ("protocol", "switch", "value", "rule"),
    [
        ("anthropic", "min_cache_tokens", 2048, "min_tokens"),
        ("anthropic", "min_cache_tokens", 256, "min_tokens"),
        ("anthropic", "lookback", 7, "lookback"),
        ("anthropic", "lookback", 21, "lookback"),
        ("anthropic", "merges_tool_runs", False, "merges_tool_runs"),
        ("bedrock", "merges_tool_runs", True, "merges_tool_runs"),
        ("anthropic", "accepts_prewarm", False, "prewarm"),
        ("anthropic", "long_marker_reads_short_entry", True, "long_ttl_reads_short_entry"),
        ("openai", "min_cache_tokens", 4096, "min_tokens"),
        ("openai", "accepts_prewarm", False, "prewarm"),
    ],
)
async def test_a_rule_that_is_broken_is_found_and_its_correction_holds(protocol, switch, value, rule):
    usual = getattr(provider_on(Simulator(), protocol).model.rules, rule)
    report, _ = await probed(protocol, **{switch: value})
    assert failed(report) == {rule: value}
    try:
        exec(report.correction, {"register_model": register_model})
        assert failed((await probed(protocol, **{switch: value}))[0]) == {}
        assert failed((await probed(protocol, **{switch: usual}))[0]) == {rule: usual}
    finally:
        register_model(report.model)


@pytest.mark.parametrize("bytes_per_token", [1.5, 4, 7])
async def test_an_unusual_minimum_is_never_underestimated_whatever_the_tokenizer(bytes_per_token):
    report, _ = await probed(min_cache_tokens=1400, bytes_per_token=bytes_per_token)
    assert 1400 <= failed(report)["min_tokens"] <= 1750


async def test_a_provider_that_caches_nothing_gets_no_made_up_rule():
    report, _ = await probed(miss_rate=1.0)
    assert (report.findings, report.correction) == ([], None) and "cached no prompt" in report.stopped_because


async def test_the_probe_stops_inside_its_budget_and_keeps_what_it_found():
    report, sim = await probed(usd="0.01")
    assert report.ran_out_of_budget and sim.bill <= Decimal("0.01")
    assert report.findings[0].rule == "min_tokens" and "long_ttl_reads_short_entry" in report.untested


async def test_a_wrong_key_is_an_error_and_not_a_finding():
    with pytest.raises(ProviderError):
        await probed(script=[Fault.status(401)])
