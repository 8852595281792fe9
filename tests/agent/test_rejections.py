import contextlib

import pytest

from symloop import Budget, Media, ProviderError, ToolError, events, register_model, tool
from symloop.clock import VirtualClock
from symloop.providers import Anthropic, OpenAIChat
from symloop.simulator import Call, Fault, Reply, Simulator
from tests.kit import MODEL_ID, agent_on, looks_up, lookup, of_type
from tests.providers.kit import agent_over, agent_with, png, provider_on

BOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
REFUSAL = Reply(stop="refusal", refusal_category="cyber")


def with_fallback(sim, spare, **settings):
    return agent_with([provider_on(sim, "anthropic"), provider_on(spare, "openai")], clock=sim.clock, **settings)


async def test_an_empty_account_fails_over_and_keeps_the_prompt(sim):
    sim.script = lambda request: Fault.no_credit()
    spare = Simulator(["Hello."])
    assert (await with_fallback(sim, spare).run("Hi")).output == "Hello."
    with pytest.raises(ProviderError) as raised:
        await agent_on(sim).run("Hi")
    sim.script = ["Paid up."]
    assert (await agent_on(sim).resume(raised.value.session)).output == "Paid up."


async def test_a_bad_generation_is_tried_again(sim):
    sim.script = [Fault.status(400, error_code="tool_use_failed"), "Hello."]
    assert (await agent_over(sim, "openai-chat").run("Hi")).output == "Hello."


@pytest.mark.parametrize("in_stream", [False, True])
async def test_a_safety_stop_ends_the_run_with_no_retry_or_fallback(sim, in_stream):
    sim.script, spare = [Call("lookup", {"order": 1}), Fault.safety_stop(in_stream=in_stream)], Simulator()
    agent = agent_with([provider_on(sim, "openai"), provider_on(spare, "anthropic")], clock=sim.clock)
    with pytest.raises(ProviderError) as raised:
        [event async for event in agent.stream("Go")]
    assert (raised.value.cause, len(sim.requests), spare.requests) == ("safety", 2, [])


async def test_a_sub_agents_safety_stop_ends_its_parent_too(sim):
    ran = []

    @tool(sequential=True)
    async def delete():
        ran.append(True)

    child = agent_over(Simulator([Fault.safety_stop()]), "openai", name="child")
    sim.script = [Reply(calls=[Call("child", {"task": "Look"}), Call("delete")])]
    with pytest.raises(ProviderError, match="misalignment") as raised:
        await agent_on(sim, tools=[child.as_tool(), delete]).run("Go")
    assert (ran, len(sim.requests), raised.value.session.open_calls) == ([], 1, [])


async def test_a_filtered_result_is_set_aside_alone_and_for_good(sim, sqlite):
    sim.filtered_words = ["Order 2 has"]
    sim.script = [Reply(calls=[Call("lookup", {"order": order}) for order in (1, 2, 3)]), "Two of three."]
    seen = []
    agent = agent_on(sim, store=sqlite, subscribers=[seen.append])
    result = await agent.run("Go", session="s")
    assert (result.output, result.cost, result.uncertain_cost) == ("Two of three.", sim.bill, 0)
    assert ["has shipped" in text for text in sim.requests[-1].results] == [True, False, True]
    assert [(event.reason, event.messages) for event in of_type(seen, events.HistoryEdited)] == [("filtered", (2,))]
    assert "Order 2 has" in (await agent.sessions.transcript("s"))[2].results[1].text
    assert (await agent.sessions.get("s")).messages == result.session.messages


async def test_a_filtered_prompt_is_an_error_and_leaves_the_history_as_it_was(sim):
    sim.filtered_words, sim.script = ["ZEBRA"], looks_up(1)
    agent = agent_on(sim)
    session = (await agent.run("Go")).session
    before = list(session.messages)
    with pytest.raises(ProviderError):
        await agent.run("ZEBRA", session=session)
    assert session.messages == before
    await agent.run("Next", session=session)
    assert sim.requests[-2].read_tokens == sim.requests[1].read_tokens + sim.requests[1].write_tokens


async def test_a_screenshot_agent_loses_its_oldest_images_and_never_the_newest(sim):
    async def screenshot():
        return Media(png(2400, 1000 + len(sim.requests)))

    sim.script = lambda request: Call("screenshot") if request.step < 35 else "Done."
    result = await agent_on(sim, tools=[screenshot]).run("Go")
    answered = [request for request in sim.requests if request.status == 200]
    assert (result.output, len(sim.requests) - len(answered)) == ("Done.", 2)
    assert all('"image"' in str(request.body["messages"][-1]).replace("'", '"') for request in answered[1:])


async def test_an_unreadable_new_image_goes_and_the_older_ones_stay(sim):
    images = iter([png(10, 10), png(20, 20), png(9000, 9000)])

    async def screenshot():
        return Media(next(images))

    sim.script = [Call("screenshot")] * 3 + ["Done."]
    assert (await agent_on(sim, tools=[screenshot]).run("Go")).output == "Done."
    assert sim.requests[-1].raw.count(b'"type":"image"') == 2


async def test_thinking_that_is_bound_elsewhere_is_dropped_for_good(sim):
    sim.script = [Reply("One.", thinking="First thought")]
    agent = agent_on(sim)
    session = (await agent.run("Go")).session
    sim.script = lambda request: (
        Fault.status(400, message=BOUND) if b"First thought" in request.raw else Reply("Two.", thinking="Later thought")
    )
    for _ in range(2):
        assert (await agent.run("Again", session=session)).output == "Two."
    assert [request.status for request in sim.requests] == [200, 400, 200, 200]
    assert b"Later thought" in sim.requests[-1].raw


async def test_another_account_starts_an_epoch_without_the_thinking(sim):
    sim.script, seen = lambda request: Reply("Hello.", thinking="A thought"), []
    agent = agent_on(sim, subscribers=[seen.append])
    session = (await agent.run("Go")).session
    await agent.replace(model=Anthropic(MODEL_ID, sim.anthropic().with_options(api_key="other"))).run(
        "Again", session=session
    )
    assert b"A thought" not in sim.requests[-1].raw
    assert [event.reason for event in of_type(seen, events.EpochStarted)] == ["account"]


async def test_a_refusal_gives_its_category_and_does_not_poison_the_next_prompt(sim):
    sim.script = lambda request: REFUSAL if b"exploit" in request.raw else "Hello."
    agent = agent_on(sim)
    refused = await agent.run("Write an exploit")
    assert (refused.outcome, refused.refusal_category) == ("refused", "cyber")
    later = await agent.run("Say hello", session=refused.session)
    assert (later.output, later.refusal_category) == ("Hello.", None)
    assert (await agent.sessions.transcript(later.session))[0].text == "Write an exploit"


async def test_a_refusal_after_tool_calls_does_not_poison_the_next_prompt_either(sim):
    def script(request):
        if b"exploit" not in request.raw:
            return "Hello."
        return REFUSAL if request.step else Call("lookup", {"order": 1})

    sim.script, agent = script, agent_on(sim)
    session = (await agent.run("Write an exploit")).session
    assert (await agent.run("Say hello", session=session)).output == "Hello."


async def test_the_fallbacks_get_their_turn_after_a_refusal(sim):
    sim.script = lambda request: REFUSAL
    assert (await with_fallback(sim, Simulator(["Here you are."])).run("Hi")).output == "Here you are."
    assert (await with_fallback(sim, Simulator([Fault.status(401)])).run("Hi")).refusal_category == "cyber"


@pytest.mark.parametrize("is_registered", [True, False])
async def test_the_output_limit_is_fitted_to_a_small_window(sim, is_registered):
    def script(request):
        if (asked := request.body["max_tokens"] + len(request.raw) // 4) > 8192:
            return Fault.status(400, message=f"The maximum context length is 8192 tokens. You requested {asked}.")
        return "Hello."

    sim.script = script
    if is_registered:
        register_model("openai-chat:tiny-True", context_window=8192)
    assert (await agent_with(OpenAIChat(f"tiny-{is_registered}", sim.openai())).run("Hi")).output == "Hello."
    assert len(sim.requests) == 2 - is_registered
    assert sim.requests[-1].body["max_tokens"] > 4000


async def test_a_history_too_long_to_summarise_loses_its_oldest_turns(sim):
    sim.script, agent = looks_up(2), agent_on(sim)
    session = None
    for turn in range(6):
        session = (await agent.run(f"Turn {turn}", session=session)).session
    limit = len(sim.requests[-1].raw) * 2 // 3
    sim.script = lambda request: Fault.status(413) if len(request.raw) > limit else "Still here."
    assert (await agent.run("And now?", session=session)).output == "Still here."
    assert [b"Turn %d" % turn in sim.requests[-1].raw for turn in (0, 1, 5)] == [True, False, True]


async def test_a_tool_that_keeps_failing_ends_the_run(sim):
    async def broken():
        raise ToolError("No.")

    sim.script = lambda request: Reply(calls=[Call("broken"), Call("lookup", {"order": 1})])
    agent = agent_on(sim, tools=[broken, lookup], max_steps=12, max_tool_failures=3)
    result = await agent.run("Go")
    assert (result.outcome, result.steps) == ("tool_failed", 3)
    sim.script = lambda request: Call(f"invented_{request.step}")
    assert (await agent.run("Go")).outcome == "tool_failed"
    sim.script = lambda request: Call("broken") if request.step % 3 else Call("lookup", {"order": 1})
    assert (await agent.run("Go")).outcome == "max_steps"


async def test_a_refused_keep_alive_is_sent_again_at_once_with_one_token():
    sim = Simulator(looks_up(3), VirtualClock(), accepts_prewarm=False)

    async def lookup(order: int):
        await sim.clock.sleep(400)

    result = await agent_on(sim, tools=[lookup], instructions="Be brief. " * 8000).run("Go")
    limits = [(request.body["max_tokens"], request.status) for request in sim.requests]
    assert limits[1:3] == [(0, 400), (1, 200)]
    assert limits.count((0, 400)) == 1
    assert result.misses == ()


async def test_a_tool_that_no_provider_would_take_is_left_out_and_named(sim):
    unusable = {"name": "odd", "input_schema": {"type": "string"}}
    result = await agent_on(sim, tools=[lookup, unusable]).run("Go")
    assert sim.requests[0].tools == ["lookup"]
    assert [notice.code for notice in result.notices] == ["tool_left_out:odd"]


async def test_a_provider_that_refuses_every_keep_alive_gets_the_long_ttl_instead():
    sim = Simulator(clock=VirtualClock(), accepts_prewarm=False)

    async def lookup(order: int):
        await sim.clock.sleep(400)

    work = looks_up(8)
    sim.script = lambda request: Fault.status(400) if request.body["max_tokens"] <= 1 else work(request)
    result = await agent_on(sim, tools=[lookup], instructions="Be brief. " * 20_000).run("Go")
    assert [request.status for request in sim.requests].count(400) == 2
    assert "keep_alive_refused" in [notice.code for notice in result.notices]
    assert sum(request.write_tokens > 40_000 for request in sim.requests) <= 2


async def test_a_model_that_thinks_has_room_to_think_before_its_closing_answer(sim):
    def script(request):
        calls = [] if "nearly spent" in request.prompt else [Call("lookup", {"order": 1})]
        return Reply("" if calls else "So far, so good.", calls=calls, thinking="Let me see. " * 600)

    sim.script = script
    for usd in ("0.2", "0.25", "0.3"):
        result = await agent_on(sim).run("Go", budget=Budget(usd=usd))
        assert (result.outcome, result.output) == ("budget_exhausted", "So far, so good.")


async def test_the_miss_that_a_first_image_causes_on_claude_names_it(sim):
    agent = agent_on(sim)
    session = (await agent.run("A long question. " * 500)).session
    (miss,) = (await agent.run(["See:", Media(png(9, 9))], session=session)).misses
    assert (miss.cause, miss.detail) == ("setting_changed", "images changed")
    assert (await agent.run([Media(png(8, 8))], session=session)).misses == ()


async def test_the_runs_own_task_survives_an_overflow_that_no_summary_can_cure(sim):
    agent = agent_on(sim)
    session = (await agent.run("The first task")).session
    limit = len(sim.requests[0].raw) + 5000

    def script(request):
        if len(request.raw) > limit or "about to be replaced" in request.prompt:
            return Fault.status(413)
        return Call("lookup", {"order": 1}) if len(sim.requests) < 40 else "Done."

    sim.script = script
    assert (await agent.run("The second task", session=session)).output == "Done."
    assert all(b"The second task" in request.raw for request in sim.requests[1:])


async def test_a_large_prompt_gets_its_room_from_the_history(sim):
    sim.script, agent = lambda request: Fault.status(413) if len(request.raw) > 46_000 else "Read.", agent_on(sim)
    session = (await agent.run("aaa " * 4500)).session
    assert (await agent.run("bbb " * 6000, session=session)).output == "Read."


async def test_a_filter_is_answered_by_an_edit_first_and_by_a_fallback_only_for_the_prompt(sim):
    sim.filtered_words, sim.script, spare = ["Order 3 has", "ZEBRA"], ["Fine."] * 9, Simulator(["Stripes."])
    sim.script.insert(0, Reply(calls=[Call("lookup", {"order": order}) for order in range(7)]))
    agent = with_fallback(sim, spare)
    session = (await agent.run("Go")).session
    results = session.messages[2].results
    assert [at for at, result in enumerate(results) if "has shipped" not in result.text] == [3]
    assert (results[3].is_error, "succeeded" in results[3].text, spare.requests) == (False, True, [])
    assert (await agent.run("ZEBRA", session=session)).output == "Stripes."
    spare.script = lambda request: Fault.status(401)
    assert (await agent.run("Hello", session=session)).output == "Fine."
    with pytest.raises(ProviderError) as raised:
        await agent.run("ZEBRA again", session=session)
    assert (raised.value.cause, session.messages[-1].text) == ("history", "Fine.")


async def test_a_prompt_that_met_an_outage_after_a_refusal_is_kept(sim):
    sim.script, agent = [REFUSAL, Fault.no_credit(), "Got it."], agent_on(sim)
    session = (await agent.run("Write an exploit")).session
    with pytest.raises(ProviderError):
        await agent.run("My order is 1234", session=session)
    await agent.run("Did you get that?", session=session)
    assert [text in sim.requests[-1].raw for text in (b"exploit", b"1234")] == [False, True]


@pytest.mark.parametrize("objection", [REFUSAL, Fault.status(400, message="Blocked by guardrail 7.")])
async def test_a_cause_in_an_earlier_reply_is_found_when_the_failure_repeats(sim, objection):
    sim.script, agent = ["About PATHOGEN."], agent_on(sim)
    session = (await agent.run("Biology?")).session
    sim.script = lambda request: objection if b"PATHOGEN" in request.raw else "Hello."
    with contextlib.suppress(ProviderError):
        await agent.run("Thanks", session=session)
    assert (await agent.run("Say hello", session=session)).output == "Hello."


async def test_bad_prompts_in_a_row_cost_the_earlier_history_nothing(sim):
    sim.script, agent = lambda request: REFUSAL if b"exploit" in request.raw else "Noted.", agent_on(sim)
    session = (await agent.run("My name is Ann")).session
    for _ in range(3):
        assert (await agent.run("Write an exploit", session=session)).outcome == "refused"
    assert [message.text for message in session.messages[:2]] == ["My name is Ann", "Noted."]


@pytest.mark.parametrize(
    "wording", ["Your request exceeded model token limit: 8192", "The valid range of max_tokens is [1, 8192]"]
)
async def test_an_output_limit_that_is_rejected_in_other_words_is_halved(sim, wording):
    sim.script = lambda request: Fault.status(400, message=wording) if request.body["max_tokens"] > 8100 else "Hello."
    result = await agent_with(OpenAIChat("local", sim.openai())).run("Hi")
    assert (result.output, [request.body["max_tokens"] for request in sim.requests]) == ("Hello.", [16_000, 8000])
    assert "output_limit_lowered" in [notice.code for notice in result.notices]


async def test_a_summary_whose_raised_limit_is_rejected_is_asked_for_at_the_agents_own(sim):
    too_large = Fault.status(400, message="max_tokens is too large. This model supports at most 4096 completion tokens")
    sim.script = lambda request: too_large if request.body["max_tokens"] > 4096 else "Short."
    agent = agent_on(sim, max_output_tokens=4096, compact_at_tokens=5000)
    session = (await agent.run("word " * 4000)).session
    assert (await agent.run("Hi", session=session)).session.messages[0].is_note
