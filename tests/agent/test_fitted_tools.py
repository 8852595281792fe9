"""Tools as each provider is told of them, through a whole run."""

import json
import math
from typing import Literal

import pydantic
import pytest

from symloop import tool
from symloop.simulator import Call
from tests.kit import lookup
from tests.providers.kit import agent_over

on_each_protocol = pytest.mark.parametrize("protocol", ["anthropic", "openai", "openai-chat", "openrouter"])


class Verdict(pydantic.BaseModel):
    grade: Literal["pass", "fail"]
    notes: list[str] = ["none"]


@on_each_protocol
async def test_a_function_with_a_tuple_a_foreign_name_and_an_infinite_default_works(sim, protocol):
    def move(to: tuple[float, float], höhe: float = math.inf):
        return f"{to} {höhe}"

    def script(request):
        name = "h_he" if b"h_he" in request.raw else "höhe"
        return request.results[0] if request.results else Call("move", {"to": "[1, 2]", name: 3})

    sim.script = script
    assert (await agent_over(sim, protocol, tools=[move]).run("Go")).output == "(1.0, 2.0) 3.0"
    assert b"Infinity" not in sim.requests[0].raw


async def test_whoever_runs_or_approves_a_call_sees_the_tools_own_names_and_real_values(sim):
    search = {"name": "search", "input_schema": {"type": "object", "properties": {"$top": {"type": "integer"}}}}
    sim.script = [Call("search", {"top": 3})]
    waiting = await agent_over(sim, "anthropic", tools=[search]).run("Go")
    assert waiting.session.open_calls[0].arguments == {"$top": 3}

    sim.script = [Call("lookup", json.dumps(json.dumps({"order": 7})))]
    paused = await agent_over(sim, "openai-chat", tools=[tool(lookup, approval=True)]).run("Go")
    assert paused.approvals[0].call.arguments == {"order": 7}


@pytest.mark.parametrize("protocol", ["anthropic", "openai", "openai-chat"])
async def test_the_answers_schema_is_strict_and_defaults_still_apply(sim, protocol):
    sim.script = [Call("final_answer", {"grade": "pass", "notes": None})]
    result = await agent_over(sim, protocol, tools=[], output_type=Verdict).run("Judge")
    assert result.output == Verdict(grade="pass") and b'"strict":true' in sim.requests[0].raw


async def test_the_fields_of_a_dict_tool_reach_the_provider(sim):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "additionalProperties": False}
    declared = {"name": "ask", "input_schema": schema, "strict": True, "input_examples": [{"a": "b"}]}
    await agent_over(sim, "anthropic", tools=[declared], cache="off").run("Go")
    assert sim.requests[0].body["tools"] == [declared]


@pytest.mark.parametrize(
    ("protocol", "definition", "call"),
    [
        ("anthropic", {"type": "bash_20250124", "name": "bash"}, Call("bash", {"command": "ls"})),
        ("openai", {"type": "apply_patch"}, Call("apply_patch", {"operation": {"type": "delete_file", "path": "a"}})),
    ],
)
async def test_a_built_in_tool_is_run_by_its_function(sim, protocol, definition, call):
    got = []
    sim.script = [call, "Done."]
    builtin = tool(lambda **arguments: got.append(arguments), builtin=definition)
    result = await agent_over(sim, protocol, tools=[builtin], cache="off").run("Go")
    assert (result.output, got, sim.requests[0].body["tools"]) == ("Done.", [call.arguments], [definition])
