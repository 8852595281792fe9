"""Other people's clients, unchanged, against a real server process."""

from decimal import Decimal

import anthropic
import openai
import pytest

from symloop.simulator import Call, Fault, Reply
from tests.kit import assert_each_reads_the_last
from tests.server.kit import ADMIN, ORDER_TOOL, asking, token_of
from tests.server.served import Status

LOOKS_UP = [Reply("Let me look.", [Call("lookup", {"order": 7})], thinking="Hmm."), "Order 7 has shipped. ✓"]
SAID = "Let me look.\n\nOrder 7 has shipped. ✓"


@pytest.fixture
def user(request):
    return request.node.name


@pytest.fixture
def claude(server, user):
    with anthropic.Anthropic(base_url=server.url, api_key=token_of(user)) as client:
        yield client


@pytest.fixture
def gpt(server, user):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=token_of(user)) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


def message(claude, streamed, body):
    if not streamed:
        return claude.messages.create(**body)
    with claude.messages.stream(**body) as stream:
        return stream.get_final_message()


def completion(gpt, streamed, body):
    if not streamed:
        return gpt.chat.completions.create(**body)
    with gpt.chat.completions.stream(**body, stream_options={"include_usage": True}) as stream:
        return stream.get_final_completion()


def total(provider, field):
    return sum(getattr(request, field) for request in provider.requests)


def test_both_list_the_agents(claude, gpt):
    assert (
        [model.id for model in claude.models.list()] == [model.id for model in gpt.models.list()] == ["plain", "shop"]
    )


def test_anthropic_gets_the_text_and_usage_of_a_whole_run(claude, provider, streamed):
    provider.script = LOOKS_UP
    reply = message(claude, streamed, asking("Where is order 7?", model="shop"))
    assert [(block.type, block.text) for block in reply.content] == [("text", SAID)]
    assert (reply.stop_reason, reply.model) == ("end_turn", "shop")
    usage = reply.usage
    assert usage.cache_read_input_tokens == total(provider, "read_tokens") > 0
    assert usage.cache_creation_input_tokens == total(provider, "write_tokens")
    cached = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    assert usage.input_tokens + cached == total(provider, "input_tokens")
    assert usage.output_tokens == total(provider, "output_tokens")


def test_openai_gets_the_text_and_usage_of_a_whole_run(gpt, provider, streamed):
    provider.script = LOOKS_UP
    reply = completion(gpt, streamed, asking("Where is order 7?", model="shop"))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (SAID, "stop")
    assert reply.usage.prompt_tokens == total(provider, "input_tokens")
    assert reply.usage.prompt_tokens_details.cached_tokens == total(provider, "read_tokens") > 0
    assert reply.usage.completion_tokens == total(provider, "output_tokens")
    assert streamed or Decimal(reply.symloop["cost_usd"]) == total(provider, "cost")


def test_anthropic_runs_its_own_tools(claude, provider, streamed):
    provider.script = [Reply("Both.", [Call("order", {"id": 1}), Call("order", {"id": 2})], thinking="Hmm."), "Done."]
    body = asking(f"Where are they? {streamed}", tools=[ORDER_TOOL])
    first = message(claude, streamed, body)
    assert first.stop_reason == "tool_use"
    assert [block.input for block in first.content[1:]] == [{"id": 1}, {"id": 2}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Gone."} for call in first.content[1:]]
    body["messages"] += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert message(claude, streamed, body).content[0].text == "Done."
    assert provider.requests[1].results == ["Gone.", "Gone."]
    assert provider.requests[1].body["messages"][1]["content"][0]["type"] == "thinking"
    assert_each_reads_the_last(provider.requests)


def test_openai_runs_its_own_tools(gpt, provider, streamed):
    provider.script = [Call("order", {"id": 1}), "Done."]
    function = {"name": "order", "parameters": ORDER_TOOL["input_schema"]}
    body = asking(f"Where is it? {streamed}", tools=[{"type": "function", "function": function}])
    first = completion(gpt, streamed, body).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "order")
    body["messages"] += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "Gone."}]
    assert completion(gpt, streamed, body).choices[0].message.content == "Done."
    assert provider.requests[1].results == ["Gone."]
    assert_each_reads_the_last(provider.requests)


@pytest.mark.parametrize("protocol", ["anthropic", "openai"])
async def test_a_pydantic_ai_agent_with_its_own_tools_gets_markers_and_a_budget(server, provider, user, protocol):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    asked = []

    def order_status(order: int) -> str:
        """Look up an order."""
        asked.append(order)
        return "It has shipped. " * 50

    if protocol == "anthropic":
        model = AnthropicModel("plain", provider=AnthropicProvider(base_url=server.url, api_key=token_of(user)))
    else:
        model = OpenAIChatModel("plain", provider=OpenAIProvider(f"{server.url}/v1", token_of(user)))
    provider.script = [*(Call("order_status", {"order": n}) for n in range(3)), Call("final_result", {"shipped": True})]
    async with Agent(model, instructions="Be kind.", tools=[order_status], output_type=Status) as agent:
        result = await agent.run("Have they shipped?")
    assert (result.output, asked) == (Status(shipped=True), [0, 1, 2])
    assert_each_reads_the_last(provider.requests)
    assert result.usage.cache_read_tokens == total(provider, "read_tokens")
    (pot,) = server.get("/api/user/budgets", headers={"x-api-key": token_of(user)}).json()["balances"]
    assert Decimal(pot["spent"]["usd"]) == total(provider, "cost")


@pytest.fixture(params=["anthropic", "openai"])
def create(request, streamed):
    """Ask through either SDK, which would retry twice if it were let."""
    name, call = ("claude", message) if request.param == "anthropic" else ("gpt", completion)
    client = request.getfixturevalue(name)
    return lambda body: call(client, streamed, body)


def test_a_spent_budget_is_a_402_that_is_not_retried(server, provider, user, create):
    server.put("/api/budgets/user-daily", json={"usd": "0.000001", "user": user}, headers=ADMIN).raise_for_status()
    with pytest.raises((anthropic.APIStatusError, openai.APIStatusError), match="budget is spent") as raised:
        create(asking("Hello"))
    response = raised.value.response
    assert (response.status_code, response.headers["x-should-retry"]) == (402, "false")
    assert response.json()["error"]["type"] in ("billing_error", "insufficient_quota")
    assert provider.requests == []


def test_an_overload_is_retried_only_until_a_tool_has_run(provider, create):
    overloaded = Fault.status(529)
    provider.script = [overloaded, Call("lookup", {"order": 7}), overloaded]
    with pytest.raises((anthropic.APIStatusError, openai.APIStatusError)) as raised:
        create(asking("Where is order 7?", model="shop"))
    assert (raised.value.status_code, raised.value.response.headers["x-should-retry"]) == (503, "false")
    assert [request.status for request in provider.requests] == [529, 200, 529]


def test_a_stream_that_breaks_off_ends_in_an_error(claude, gpt, provider):
    provider.script = [Fault.cut("Half an ans")] * 2
    with pytest.raises(anthropic.APIStatusError, match="broke off"):
        message(claude, True, asking("Hello"))
    with pytest.raises(openai.APIError, match="broke off"):
        completion(gpt, True, asking("Hello"))
    assert len(provider.requests) == 2


def test_errors_become_each_sdks_own(claude, gpt):
    with pytest.raises(anthropic.NotFoundError, match="plain, shop") as raised:
        claude.messages.create(**asking("Hello", model="nobody"))
    assert raised.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(openai.AuthenticationError) as raised:
        gpt.with_options(api_key="wrong").chat.completions.create(**asking("Hello"))
    assert raised.value.code == "invalid_api_key"
