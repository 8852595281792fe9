import asyncio
import gc
import weakref
from contextlib import aclosing

import pytest
from pydantic import BaseModel

from symloop import Budget, ConfigError, Outcome, ProviderError, SessionError
from symloop.simulator import Call, Fault, Reply
from tests.bulk.kit import answers, documents, echo, extractor, outputs, simulator
from tests.kit import agent_on, looks_up


async def test_results_come_in_order_with_each_failure_in_its_place():
    async def script(request):
        number = int(request.prompt.split(".")[0].split()[1])
        await asyncio.sleep((5 - number) / 1000)
        return Fault.status(400) if number == 1 else echo(request)

    results = await extractor(simulator(script)).run_many([*documents(4), " ", None, 7])
    assert isinstance(results[1], ProviderError)
    assert [results[number].output for number in (0, 2, 3)] == [answers(4)[number] for number in (0, 2, 3)]
    assert [type(result) for result in results[4:]] == [ConfigError] * 3


def test_the_sync_form_takes_a_generator_and_the_options_of_a_run():
    sim = simulator()
    results = extractor(sim).run_many_sync((text for text in documents(3)), user="ann", cache=False)
    assert outputs(results) == answers(3)
    assert {result.session.user for result in results} == {"ann"}
    assert not any(request.markers for request in sim.requests)
    assert sum(result.cost for result in results) == sim.bill
    assert extractor(sim).run_many_sync([]) == []


@pytest.mark.parametrize(
    ("prompts", "options", "complaint"),
    [
        ("one prompt", {}, "prompts is a str"),
        (["a"], {"session": "s"}, "and not session"),
        (["a"], {"job": "nightly"}, "must be kept somewhere"),
        (["a"], {"job": ""}, "cannot name a job"),
        (["a"], {"max_wait_s": -1}, "number of seconds"),
        (["a"], {"max_wait_s": float("nan")}, "number of seconds"),
        (["a"], {"max_wait_s": "1h"}, "number of seconds"),
        (["a"], {"concurrency": 0}, "above zero"),
        (["a"], {"budget": 5}, "is not a Budget"),
    ],
)
async def test_arguments_that_cannot_work_are_refused_before_anything_is_spent(prompts, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        await extractor(simulator()).run_many(prompts, **options)


async def test_prompts_are_read_only_as_results_are_taken():
    read = []

    async def prompts():
        for text in documents(1000, words=1):
            read.append(text)
            yield text

    async with aclosing(extractor(simulator()).run_as_completed(prompts(), concurrency=4)) as finished:
        position, result = await anext(finished)
        await asyncio.sleep(0.05)
    assert result.output == answers(4)[position]
    assert len(read) <= 5


async def test_runs_that_have_begun_are_delivered_before_an_error_from_the_prompts_is_raised():
    def prompts():
        yield from documents(3)
        raise OSError("The disk has gone.")

    taken = []
    with pytest.raises(OSError, match="has gone"):
        async for position, _ in extractor(simulator()).run_as_completed(prompts()):
            taken.append(position)
    assert sorted(taken) == [0, 1, 2]


async def test_one_step_runs_cost_no_more_than_under_the_best_fixed_strategy():
    bills = {}
    for cache in (None, "prefix"):
        await extractor(sim := simulator(), cache=cache).run_many(documents(40), concurrency=8)
        bills[cache] = sim.bill
    assert bills[None] <= bills["prefix"]


async def test_a_document_that_all_the_prompts_start_with_is_still_cached():
    sim, (document,) = simulator(), documents(1, words=2000)
    await extractor(sim).run_many([[document, f"Question {number}"] for number in range(20)])
    assert sum(request.read_tokens > 0.9 * request.input_tokens for request in sim.requests) >= 17


async def test_under_a_cap_the_money_buys_whole_answers():
    await agent_on(whole := simulator(looks_up(4))).run_many(documents(30))
    sim, cap = simulator(looks_up(4)), whole.bill / 2
    results = await agent_on(sim).run_many(documents(30), budget=Budget(usd=cap))
    done = [result for result in results if result.outcome is Outcome.DONE]
    assert sim.bill <= cap
    assert len(done) >= 12
    assert sum(result.steps > 0 for result in results) <= len(done) + 1
    assert results[-1].outcome is Outcome.BUDGET_EXHAUSTED
    assert "no room" in str(results[-1].budget_refusal)


async def test_a_prompt_that_is_too_dear_for_the_cap_does_not_stop_the_others():
    prompts = [*documents(1, words=20_000), *documents(3)]
    results = await extractor(simulator()).run_many(prompts, budget=Budget(usd="0.1"), concurrency=1)
    assert outputs(results) == [None, *answers(3)]


async def test_one_run_that_outgrows_the_cap_does_not_stop_the_others():
    def lookup(order: int) -> str:
        """Look up an order."""
        return "Shipped. " * (50_000 if order else 1)

    def script(request):
        return "Done." if request.step else Call("lookup", {"order": int(request.prompt == "Huge")})

    agent = agent_on(simulator(script), tools=[lookup], max_tool_output_chars=10**6)
    results = await agent.run_many(["Small", "Huge", *["Small"] * 4], budget=Budget(usd="0.2"))
    assert outputs(results) == ["Done.", None, *["Done."] * 4]


class Invoice(BaseModel):
    number: int


async def test_starting_a_job_again_gives_its_typed_results_for_nothing(store):
    sim = simulator(lambda request: Call("final_answer", {"number": int(request.prompt.split()[1][:-1])}))
    first = await extractor(sim, store=store, output_type=Invoice).run_many(documents(3), job="invoices")
    again = await extractor(sim, store=store, output_type=Invoice).run_many(documents(3), job="invoices")
    assert outputs(again) == outputs(first) == [Invoice(number=number) for number in range(3)]
    assert len(sim.requests) == 3


async def test_a_job_keeps_nothing_of_the_results_that_were_taken(store):
    finished = extractor(simulator(), store=store).run_as_completed(documents(20), job="invoices", concurrency=2)
    sessions = weakref.WeakSet()
    async for position, result in finished:
        sessions.add(result.session)
        if position == 19:
            gc.collect()
            assert 0 < len(sessions) <= 3


async def test_only_inputs_that_are_new_or_changed_are_run_wherever_they_stand(store):
    agent = extractor(sim := simulator(), store=store)
    await agent.run_many(["A.", "B.", "B.", "C."], job="letters")
    assert len(sim.requests) == 4
    results = await agent.run_many(["New.", "B.", "A.", "B.", "B.", "Changed."], job="letters")
    assert outputs(results) == [f"Read {word}" for word in ("New", "B", "A", "B", "B", "Changed")]
    assert sorted(request.prompt for request in sim.requests[4:]) == ["B.", "Changed.", "New."]


async def test_a_job_is_not_finished_under_other_instructions(store):
    agent = extractor(simulator(), store=store)
    await agent.run_many(["A."], job="letters")
    with pytest.raises(ConfigError, match="instructions changed since job 'letters'"):
        await agent.replace(instructions="Translate.").run_many(["A."], job="letters")


@pytest.mark.parametrize("status", [400, 401])
async def test_runs_that_failed_are_tried_again_by_the_next_start(store, status):
    agent = extractor(simulator([Fault.status(status), "Fine."]), store=store)
    assert isinstance((await agent.run_many(["A."], job="letters"))[0], ProviderError)
    assert outputs(await agent.run_many(["A."], job="letters")) == ["Fine."]


async def test_a_jobs_budget_counts_what_earlier_starts_spent(store):
    agent = agent_on(sim := simulator(looks_up(2)), store=store)
    await agent.run_many(documents(2), job="orders")
    for budget in (Budget(usd="0.06"), Budget(usd="0.06"), None):
        results = await agent.run_many(documents(12), job="orders", budget=budget)
        assert sim.bill <= Budget(usd="0.06").usd
        assert results[-1].outcome is Outcome.BUDGET_EXHAUSTED
    results = await agent.run_many(documents(12), job="orders", budget=Budget(usd=5))
    assert outputs(results) == ["All shipped."] * 12


async def test_an_answer_that_the_budget_cut_short_is_finished_once_there_is_more(store):
    agent = extractor(simulator([Reply("word " * 5000), "The rest."]), store=store, instructions="")
    (cut,) = await agent.run_many(["Write."], job="essay", budget=Budget(usd="0.01"))
    (whole,) = await agent.run_many(["Write."], job="essay", budget=Budget(usd=1))
    assert (cut.outcome, whole.outcome) == (Outcome.BUDGET_EXHAUSTED, Outcome.DONE)


async def test_starting_again_does_not_lift_a_runs_own_limit(store):
    agent = agent_on(sim := simulator(looks_up(9)), store=store, max_steps=2)
    for _ in range(2):
        assert [result.outcome for result in await agent.run_many(["A."], job="orders")] == [Outcome.MAX_STEPS]
    assert len(sim.requests) == 2


async def test_a_job_cannot_run_twice_at_once(store, monkeypatch):
    monkeypatch.setattr("symloop.bulk.record._WAIT_FOR_EARLIER_START_S", 0)
    agent = extractor(simulator(), store=store)
    async with aclosing(agent.run_as_completed(["A."], job="letters")) as first:
        await anext(first)
        with pytest.raises(SessionError, match="'letters' is running already"):
            await agent.run_many(["A."], job="letters")


async def test_a_crash_could_cost_a_named_job_only_a_small_part_of_its_budget(store):
    held = []

    async def script(request):
        held.append(sum(hold.amount.usd for hold in await store.holds()))
        return Reply("word " * 3000) if " 29." in request.prompt else echo(request)

    agent = extractor(simulator(script), store=store)
    results = await agent.run_many(documents(30), job="invoices", budget=Budget(usd=4))
    assert outputs(results) == [*answers(29), "word " * 3000]
    assert max(held) <= 0.55
