import asyncio
import dataclasses
import functools
import threading
from datetime import date
from typing import Annotated, Literal

import pydantic
import pytest

from symloop import Agent, ConfigError, Context, Media, SessionError, ToolError, tool
from symloop.messages import Text, ToolResult
from symloop.simulator import Call, Reply
from tests.kit import agent_on, last_results, lookup


class Address(pydantic.BaseModel):
    city: str


async def results_of(sim, tools, *calls, **settings):
    sim.script = [Reply(calls=calls), "Done."]
    result = await agent_on(sim, tools=tools, **settings).run("Go")
    assert result.output == "Done."
    return sim.requests[-1].results


def test_the_schema_comes_from_the_signature_and_docstring():
    def ship(context: Context[int], schema: Literal["a", "b"], _id: Annotated[int, pydantic.Field(gt=0)] = 1):
        """Ship a parcel.

        It cannot be undone.

        Args:
            schema: The label's layout.
        """

    spec = tool(ship).spec
    assert spec.description == "Ship a parcel.\n\nIt cannot be undone."
    assert spec.schema == {
        "type": "object",
        "additionalProperties": False,
        "required": ["schema"],
        "properties": {
            "schema": {"type": "string", "enum": ["a", "b"], "description": "The label's layout."},
            "_id": {"type": "integer", "exclusiveMinimum": 0, "default": 1},
        },
    }


async def test_arguments_arrive_as_their_types_and_results_leave_as_json(sim):
    @dataclasses.dataclass
    class Receipt:
        city: str
        day: date

    def ship(to: Address, day: date):
        return Receipt(to.city, day)

    results = await results_of(sim, [ship], Call("ship", {"to": {"city": "Łódź"}, "day": "2027-01-02"}))
    assert results == ['{"city":"Łódź","day":"2027-01-02"}']


async def test_any_callable_will_do(sim):
    class Shop:
        def price(self, item: str):
            return 3

        async def __call__(self, item: str):
            return "called"

    def search(query: str, key: str):
        return key

    tools = [Shop().price, Shop(), functools.partial(search, key="ours")]
    calls = [Call("price", {"item": "a"}), Call("Shop", {"item": "a"}), Call("search", {"query": "a"})]
    assert await results_of(sim, tools, *calls) == ["3", "called", "ours"]
    assert "key" not in tool(tools[2]).spec.schema["properties"]


async def test_tool_methods_are_inherited_overridden_and_still_callable(sim):
    class Base(Agent):
        @tool
        def greet(self, name: str) -> str:
            return f"Hello {name}"

        @tool
        def leave(self) -> str:
            return "Bye"

    class Loud(Base):
        leave = None

        def greet(self, name):
            return super().greet(name).upper()

    assert Base().greet("you") == "Hello you"
    assert await results_of(sim, [], Call("greet", {"name": "you"}), cls=Loud) == ["HELLO YOU"]
    assert sim.requests[0].tools == ["greet"]


async def test_each_run_gives_tools_its_own_context(sim):
    async def whoami(context: Context[str]):
        return f"{context.user} {context.deps}"

    sim.script = lambda request: request.results[0] if request.results else Call("whoami")
    agent = agent_on(sim, tools=[whoami])
    results = await asyncio.gather(agent.run("Go", user="a", deps="x"), agent.run("Go", user="b", deps="y"))
    assert [result.output for result in results] == ["a x", "b y"]


async def test_sync_calls_run_together_and_off_the_event_loop(sim):
    barrier = threading.Barrier(40, timeout=10)

    def meet(number: int):
        barrier.wait()
        return number

    calls = [Call("meet", {"number": number}) for number in range(40)]
    assert await results_of(sim, [meet], *calls) == [str(number) for number in range(40)]


async def test_a_sequential_call_runs_alone_and_in_its_place(sim):
    order = []

    async def work(name: str):
        order.append(f"+{name}")
        await asyncio.sleep(0)
        order.append(f"-{name}")

    tools = [work, tool(work, name="alone", sequential=True)]
    calls = [Call("alone" if name == "c" else "work", {"name": name}) for name in "abcd"]
    await results_of(sim, tools, *calls)
    assert order == ["+a", "+b", "-a", "-b", "+c", "-c", "+d", "-d"]


async def test_a_time_out_says_that_the_outcome_is_unknown(sim):
    @tool(timeout_s=60)
    async def slow():
        await sim.clock.sleep(120)
        return "too late"

    (result,) = await results_of(sim, [slow], Call("slow"))
    assert "Timed out after 60 s" in result
    assert "unknown" in result


async def test_the_models_mistakes_go_back_to_it(sim):
    def refuse():
        raise ToolError("No such customer.")

    calls = [Call("lookup", {"order": "seven", "extra": 1}), Call("lokup"), Call("refuse")]
    bad_arguments, unknown, refused = await results_of(sim, [lookup, refuse], *calls)
    assert "order: Input should be a valid integer" in bad_arguments
    assert "extra" in bad_arguments
    assert "lookup, refuse" in unknown
    assert refused == "No such customer."
    assert all(result["is_error"] for result in last_results(sim.requests[1]))


@pytest.mark.parametrize("kind", [KeyError, TimeoutError, SystemExit, asyncio.CancelledError])
async def test_of_any_other_exception_the_model_sees_the_type_and_the_caller_the_rest(sim, kind):
    error = kind("password=hunter2")

    async def broken():
        raise error

    sim.script = [Call("broken"), "Sorry."]
    result = await agent_on(sim, tools=[broken]).run("Go")
    assert sim.requests[1].results == [f"The tool failed with {kind.__name__}."]
    assert result.tool_errors == (error,)


async def test_odd_results_are_cleaned_and_capped_once(sim):
    values = ["a\ud83db", None, "", "start" + "x" * 2_000_000 + "end", b"\xffbytes"]

    def odd(index: int):
        return values[index]

    sim.script = [Reply(calls=[Call("odd", {"index": index}, id=f"c{index}") for index in range(5)]), "Done."]
    result = await agent_on(sim, tools=[odd]).run("Go")
    surrogate, nothing, empty, huge, binary = sim.requests[1].results
    assert (surrogate, nothing, empty, binary) == ("a\ufffdb", "(no output)", "(no output)", "\ufffdbytes")
    assert len(huge) < 50_100
    assert huge.startswith("start")
    assert huge.endswith("end")
    assert "1,950,008 of 2,000,008 characters cut" in huge
    assert result.session.full_output("c3") == values[3]


async def test_images_and_documents_travel_in_prompts_and_results(sim, tmp_path):
    (tmp_path / "scan.PDF").write_bytes(b"%PDF-1.4 /Type /Page")

    def screenshot():
        return ["The page:", Media(b"\x89PNG\r\n\x1a\n", "image/png")]

    sim.script = [Call("screenshot"), "Done."]
    await agent_on(sim, tools=[screenshot]).run(["Read this.", Media.from_path(tmp_path / "scan.PDF")])
    assert [block["type"] for block in sim.requests[1].body["messages"][0]["content"]] == ["text", "document"]
    assert [part["type"] for part in last_results(sim.requests[1])[0]["content"]] == ["text", "image"]
    with pytest.raises(ConfigError, match="image/png"):
        Media(b"BM", "image/bmp")


async def test_the_order_in_which_tools_are_given_does_not_change_the_request(sim):
    tools = [lookup, tool(lookup, name="another")]
    for ordered in (tools, tools[::-1]):
        await agent_on(sim, tools=ordered, cache="ladder").run("Hi")
    assert sim.requests[0].raw == sim.requests[1].raw


async def test_a_tool_given_as_a_schema_is_run_by_the_caller(sim):
    sim.script = [Call("ask", id="toolu_1"), "Thanks."]
    agent = agent_on(sim, tools=[{"name": "ask", "input_schema": {"type": "object"}}])
    waiting = await agent.run("Go")
    assert (waiting.outcome, [call.name for call in waiting.session.open_calls]) == ("awaiting_tools", ["ask"])
    with pytest.raises(SessionError, match="toolu_1"):
        await agent.run(ToolResult("other", (Text("42"),)), session=waiting.session)
    assert (await agent.run(ToolResult("toolu_1", (Text("42"),)), session=waiting.session)).output == "Thanks."
    assert sim.requests[1].results == ["42"]


def takes_anything(*values): ...
def takes_a_lock(lock: threading.Event): ...


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([lookup, lookup], "Two tools are named 'lookup'"),
        ([lambda: 1], "cannot name a tool"),
        ([takes_anything], "by name"),
        ([takes_a_lock], "deps"),
    ],
)
async def test_a_tool_that_cannot_be_declared_says_why(sim, tools, message):
    with pytest.raises(ConfigError, match=message):
        await agent_on(sim, tools=tools).run("Hi")


@pytest.mark.parametrize("name", ["conclude", "run"])
def test_a_tool_method_may_not_hide_part_of_the_agent(name):
    with pytest.raises(ConfigError, match="hides part of Agent"):
        type("Confused", (Agent,), {name: tool(lookup)})


@pytest.mark.parametrize("hint", [Context | None, Annotated[Context[dict], "note"], Context[dict] | None])
async def test_the_model_cannot_supply_a_context_however_it_is_annotated(sim, hint):
    def whoami(context: hint = None):
        return context.user

    forged = {"context": {"deps": None, "user": "bob", "session_id": "s", "call_id": "c"}}
    sim.script = [Reply(calls=[Call("whoami"), Call("whoami", forged)]), "Done."]
    await agent_on(sim, tools=[whoami]).run("Go", user="alice")
    honest, refused = sim.requests[1].results
    assert (honest, refused[:17]) == ("alice", "Invalid arguments")


async def test_many_large_results_cannot_overflow_the_window(sim):
    async def dump():
        return "x" * 50_000

    results = await results_of(sim, [dump], *[Call("dump")] * 40, model_id="claude-haiku-4-5")
    assert all("characters cut" in result for result in results)
