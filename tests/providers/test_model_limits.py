"""What single models and platforms refuse or offer."""

from fractions import Fraction

import anthropic
import pytest

from symloop import Budget, ConfigError, Prices
from symloop.providers import Anthropic, OpenAI, RequestHead
from symloop.simulator import Call
from tests.kit import assert_each_reads_the_last, looks_up
from tests.providers.kit import agent_over, provider_on


@pytest.mark.parametrize(
    ("protocol", "model_id", "options", "way_out"),
    [
        ("openai-chat", "gpt-6.2-sol", {}, "Use the Responses API"),
        ("openai-chat", "gpt-6-astra", {}, "Use the Responses API"),
        ("openai", "gpt-6.2-sol", {"effort": "none"}, 'lowest is "low"'),
        ("openai", "gpt-6.2-sol", {"prompt_cache_options": {"ttl": "12h"}}, "Use cache="),
        ("anthropic", "claude-sonnet-5-6", {"temperature": 0}, "does not take temperature"),
        ("anthropic", "claude-sonnet-5-6", {"thinking": {"type": "disabled"}}, '"effort": "low"'),
        ("vertex", "claude-opus-4-7", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, '"adaptive"'),
        ("anthropic", "claude-opus-5-6", {"tool_choice": {"type": "any"}}, "use output_type"),
    ],
)
async def test_what_the_model_would_refuse_is_refused_before_any_request(sim, protocol, model_id, options, way_out):
    with pytest.raises(ConfigError, match=way_out):
        await agent_over(sim, protocol, model_id, options=options).run("Hi")
    assert not sim.requests


async def test_thinking_that_cannot_be_turned_off_is_turned_down(sim):
    await agent_over(sim, "openai", "gpt-6.2-sol", options={"thinking": {"type": "disabled"}}).run("Hi")
    assert sim.requests[0].body["reasoning"] == {"effort": "low"}


async def test_a_workspace_is_a_header(sim):
    await agent_over(sim, "anthropic", options={"workspace_id": "wrkspc_1"}).run("Hi")
    assert sim.requests[0].headers["anthropic-workspace-id"] == "wrkspc_1"


@pytest.mark.parametrize("protocol", ["openai", "openai-chat"])
async def test_openais_own_caching_can_be_turned_off(sim, protocol):
    for options in ({}, {"prompt_cache_options": {"mode": "explicit"}}):
        await agent_over(sim, protocol, cache="off", options=options, instructions=f"{options} " * 3000).run("Hi")
    assert [request.write_tokens > 0 for request in sim.requests] == [True, False]


async def test_qwen_is_cached_through_openrouter(sim):
    sim.script = looks_up(3)
    await agent_over(sim, "openrouter", "qwen/qwen3-coder-plus", cache="ladder").run("Go")
    assert_each_reads_the_last(sim.requests)


def test_mantle_has_the_claude_apis_requests_and_a_price_for_each_model():
    client = anthropic.AsyncAnthropicBedrockMantle(aws_region="us-east-1", api_key="k", base_url="http://127.0.0.1:9")
    provider = Anthropic("anthropic.claude-haiku-4-5", client)
    assert provider.model.rules.automatic and provider.model.prices.base.input == 1_100_000
    assert "anthropic_version" not in provider.wire(RequestHead((), (), {})).options


def test_bedrock_has_its_own_minimum(sim):
    places = (("anthropic", "claude-opus-4-7"), ("bedrock", "us.anthropic.claude-opus-4-7"))
    assert [provider_on(sim, *place).model.rules.min_tokens for place in places] == [2048, 4096]


async def test_a_rebuilt_assistant_message_is_one_that_needs_no_id(sim):
    agent = agent_over(sim, "openai")
    session = (await agent.run("Hi")).session
    sim.clock.advance(86_400)  # With a cold cache, new instructions start a new epoch.
    await agent.replace(instructions="Be brief.").run("More", session=session)
    assert sim.requests[1].body["input"][2]["content"] == "This is a simulated reply."


def test_a_refused_keep_alive_is_learned_once_for_the_whole_account(sim):
    client, head = sim.anthropic(), RequestHead((), (), {})
    wire = Anthropic("claude-sonnet-5-6", client).wire(head)
    for refused, then in ((0, 1), (0, 1), (1, None)):
        wire.refresh_was_refused(refused)
        assert Anthropic("claude-sonnet-5-6", client).wire(head).refresh_output_tokens == then
    assert provider_on(sim, "anthropic").wire(head).refresh_output_tokens == 0


async def test_a_prompt_for_chat_completions_is_counted_by_the_responses_api(sim):
    def lookup(order: int):
        return "word " * 20_000

    sim.script = [Call("lookup", {"order": 1})]
    agent = agent_over(sim, "openai-chat", tools=[lookup], max_tool_output_chars=10**6, max_output_tokens=500)
    session = (await agent.replace(max_steps=1).run("Go")).session
    assert (await agent.run("Sum up", session=session, budget=Budget(usd="0.2"))).outcome == "done"
    assert [request.status for request in sim.count_requests] == [200]


def test_a_users_prices_can_have_tiers_and_keep_the_makers_discounts(sim):
    prices = Prices.per_million(input=1, output=2, tiers={"priority": 2, "8h": "0.5"})
    surcharges = OpenAI("gpt-6.2-sol", sim.openai(), prices=prices).model.prices.surcharges
    assert surcharges == {
        "service_tier:priority": 2,
        "processing:batch": Fraction(1, 2),
        "completion_window:2h": Fraction(7, 10),
        "completion_window:8h": Fraction(1, 2),
    }
