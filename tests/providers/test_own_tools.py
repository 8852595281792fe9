"""The providers' own tools: hosted ones, those that the client runs, and the search for deferred tools."""

from decimal import Decimal

import pytest

from symloop import Allowance, Budget, Media, Prices, tool
from symloop.messages import Message, ToolSpec
from symloop.providers import HeadChange, RequestHead, RequestTail, WireRequest
from symloop.simulator import Call, Reply
from tests.kit import LONG_INSTRUCTIONS, lookup
from tests.providers.kit import Heard, agent_over, agent_with, ask, png, provider_on

WEB_SEARCH = {"anthropic": {"type": "web_search_20260209", "name": "web_search"}, "openai": {"type": "web_search"}}
OPEN_SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "tides"}}
on_both = pytest.mark.parametrize("protocol", ["anthropic", "openai"])
whole_and_streamed = pytest.mark.parametrize("streamed", [False, True])


async def send(provider, head, messages):
    """One request, made with the wire alone."""
    wire, sent = provider.wire(head), []
    pieces = list(wire.head)
    for message in messages:
        pieces += wire.encode(message, sent[-1] if sent else None, stale=False, sent=sent)
        sent.append(message)
    tail = wire.tail(RequestTail(sent[-1], 500, False, wire.model.rules.ttls[0], False, "c", None, sent))
    await provider.prepare()
    body = b"".join(piece.lead + piece.data for piece in pieces) + tail
    return await provider.send(WireRequest(body, wire.headers, streamed=False), Heard())


@on_both
@whole_and_streamed
async def test_hosted_searches_are_charged_as_they_are_billed(sim, protocol, streamed):
    sim.script = [Reply("High tide is at six.", hosted=["web_search"] * 3)]
    result = await ask(agent_over(sim, protocol, tools=[WEB_SEARCH[protocol]]), "Tides?", streamed=streamed)
    assert result.cost == sim.bill > Decimal("0.03")


@on_both
@pytest.mark.parametrize("kind", ["code", "uncounted", "unpriced"])
async def test_a_hosted_tool_with_no_known_charge_leaves_the_allowance_charged(sim, protocol, kind):
    sim.script = [
        Reply("Done.", hosted=["code" if kind == "code" else "web_search"], reports_tool_usage=kind != "uncounted")
    ]
    prices = Prices.per_million(input=2, output=10) if kind == "unpriced" else None
    allowance = Allowance(usd="0.05", tokens=1000)
    agent = agent_with(provider_on(sim, protocol, prices=prices), tools=[WEB_SEARCH[protocol]], allowance=allowance)
    result = await agent.run("Go", budget=Budget(usd=1))
    assert result.uncertain_cost > 0
    assert result.cost + result.uncertain_cost >= sim.bill


@whole_and_streamed
async def test_the_container_goes_back_and_an_expired_one_is_replaced(sim, sqlite, streamed):
    sim.script = [Reply(blocks=[OPEN_SEARCH], calls=[Call("lookup", {"order": 1})]), "Done."]
    agent = agent_over(sim, "anthropic", tools=[WEB_SEARCH["anthropic"], lookup], store=sqlite)
    await ask(agent, "Go", streamed=streamed, session="s")
    await agent.replace().run("More", session="s")
    assert len({request.container for request in sim.requests}) == 1
    await sim.clock.sleep(31 * 24 * 3600)
    assert (await agent.run("Again", session="s")).outcome == "done"
    assert [request.status for request in sim.requests] == [200, 200, 200, 404, 200]


@pytest.mark.parametrize(
    "first",
    [
        Reply(blocks=[OPEN_SEARCH], stop="pause_turn"),
        Reply(blocks=[OPEN_SEARCH], stop="max_tokens"),
        Reply(blocks=[OPEN_SEARCH], calls=[Call("lookup", {"order": 1})], thinking="Both at once."),
        Reply(blocks=[OPEN_SEARCH], calls=[Call("refund")]),
    ],
)
async def test_a_prompt_can_follow_a_server_call_that_is_still_open(sim, first):
    @tool(approval=True)
    def refund():
        return "Refunded."

    sim.script = [first]
    agent = agent_over(sim, "anthropic", tools=[WEB_SEARCH["anthropic"], lookup, refund], max_steps=1)
    session = (await agent.run("Go")).session
    for prompt in ("Never mind.", "Hello?"):
        assert (await agent.run(prompt, session=session)).outcome == "done"
    assert {request.status for request in sim.requests} == {200}
    assert sim.requests[-1].raw.count(b"unavailable") == 1


@whole_and_streamed
@pytest.mark.parametrize(
    ("protocol", "definition", "arguments"),
    [
        ("anthropic", {"type": "bash_20250124", "name": "bash"}, {"command": "ls"}),
        ("openai", {"type": "apply_patch"}, {"operation": {"type": "delete_file", "path": "a"}}),
        ("openai", {"type": "local_shell"}, {"action": {"type": "exec", "command": ["ls"], "env": {}}}),
        ("openai", {"type": "shell"}, {"action": {"commands": ["ls"]}}),
        ("openai", {"type": "computer"}, {"actions": [{"type": "screenshot"}]}),
        ("openai", {"type": "custom", "name": "sql"}, {"input": "select 1"}),
    ],
)
async def test_a_built_in_tool_that_the_client_runs_gets_its_function(sim, protocol, definition, arguments, streamed):
    given = []

    def run(command=None, operation=None, action=None, actions=None, input=None):
        given.append(command or operation or action or actions or input)
        return ["It worked.", Media(png(8, 8), "image/png")]

    sim.script = [Reply(calls=[Call(definition.get("name", definition["type"]), arguments)], thinking="Try it.")]
    agent = agent_over(sim, protocol, tools=[tool(run, builtin=definition)])
    result = await ask(agent, "Go", streamed=streamed)
    assert (result.outcome, given) == ("done", list(arguments.values()))
    assert b"It worked." in sim.requests[1].raw and sim.requests[1].raw.count(b"iVBOR") == 1
    # In a new epoch the reasoning is dropped, and without the tool its call is an ordinary one.
    for changed in (agent.replace(instructions="Be brief."), agent.replace(tools=[])):
        assert (await changed.run("More", session=result.session)).outcome == "done"
    assert {request.status for request in sim.requests} == {200}


async def test_a_tools_own_fields_reach_the_protocol_that_has_them(sim):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    spec = ToolSpec("find", "", schema, strict=True, provider_fields={"input_examples": [{}]})
    head = RequestHead((), [spec], {})
    for protocol in ("anthropic", "openai", "openai-chat"):
        await send(provider := provider_on(sim, protocol), head, [Message.user("Hi")])
        assert b'"strict":true' in sim.requests[-1].raw
        assert (
            (b"input_examples" in sim.requests[-1].raw)
            == (protocol == "anthropic")
            != bool(provider.wire(head).notices)
        )


def many_tools(defer):
    return [tool(lookup, name=f"lookup_{n}", description=f"Shop {n}. " * 60, defer=defer) for n in range(40)]


@on_both
async def test_deferred_tools_stay_out_of_the_prompt_until_one_is_found(sim, protocol):
    bills = []
    for defer in (False, True):
        sim.script, before = [Call("lookup_7", {"order": 1}), Call("lookup_7", {"order": 2}), "Done."], sim.bill
        agent = agent_over(sim, protocol, tools=many_tools(defer))
        result = await agent.run("Go")
        assert sim.requests[-1].results[0].startswith("Order 2")
        assert result.cost == sim.bill - before
        bills.append(result.cost)
    assert bills[1] < bills[0] / 2
    # The search in the history found a tool that is now gone.
    assert (await agent.replace(tools=many_tools(True)[:3]).run("More", session=result.session)).outcome == "done"
    assert {request.status for request in sim.requests} == {200}


@pytest.mark.parametrize("protocol", ["openai-chat", "openrouter"])
async def test_without_a_tool_search_deferred_tools_are_declared_as_usual(sim, protocol):
    head, provider = (
        RequestHead((), [ToolSpec("find", "", {"type": "object"}, defer=True)], {}),
        provider_on(sim, protocol),
    )
    await send(provider, head, [Message.user("Hi")])
    assert b"defer" not in sim.requests[0].raw
    assert [code for code, _ in provider.wire(head).notices] == ["no_tool_search"]


@on_both
@pytest.mark.parametrize("order", ["prompt, change", "change, prompt", "prompt, change, prompt"])
async def test_an_appended_change_keeps_the_cache(sim, protocol, order):
    kept, gone, new = (ToolSpec(name, "", {"type": "object"}) for name in ("kept", "gone", "new"))
    provider, head = provider_on(sim, protocol), RequestHead([LONG_INSTRUCTIONS], [kept, gone], {}, has_changes=True)
    wanted = RequestHead(["Answer in French."], [kept, new], {})
    change = HeadChange.in_message(HeadChange.between(head, wanted).to_message())
    assert provider.wire(head).can_append(change)
    assert HeadChange.between(change.applied_to(head), wanted) is None
    sim.script, messages = [Reply("Hello.", thinking="A greeting.")], [Message.user("Hi")]
    messages.append((await send(provider, head, messages)).message)
    messages += [change.to_message() if part == "change" else Message.user("More") for part in order.split(", ")]
    await send(provider, head, messages)
    first, second = sim.requests
    assert (second.read_tokens, second.tools) == (first.write_tokens, ["kept", "new"])
    assert b"Answer in French." in second.raw


@pytest.mark.parametrize(("protocol", "model_id"), [("anthropic", "claude-sonnet-5"), ("openai-chat", "qwen3")])
def test_a_model_that_takes_no_appended_change_says_so(sim, protocol, model_id):
    wire = provider_on(sim, protocol, model_id).wire(RequestHead((), (), {}))
    assert not wire.can_append(HeadChange(instructions=("New.",)))
    assert not wire.can_append(HeadChange(removed=("old",)))
