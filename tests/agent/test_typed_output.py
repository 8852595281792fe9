import dataclasses

import pydantic
import pytest

from symloop.simulator import Call
from tests.kit import agent_on


class Verdict(pydantic.BaseModel):
    score: int = pydantic.Field(ge=0, le=10)


@dataclasses.dataclass
class Tree:
    children: list["Tree"]


@pytest.mark.parametrize(
    ("output_type", "reply", "expected"),
    [
        (Verdict, Call("final_answer", {"score": 7}), Verdict(score=7)),
        (Verdict, 'Here:\n```json\n{"score": 7}\n```', Verdict(score=7)),
        (Tree, Call("final_answer", {"children": [{"children": []}]}), Tree([Tree([])])),
        (list[Verdict], Call("final_answer", {"value": [{"score": 1}]}), [Verdict(score=1)]),
        (bool, "false", False),
    ],
)
async def test_the_answer_is_validated_without_forcing_a_tool(sim, output_type, reply, expected):
    sim.script = [Call("lookup", {"order": 1}), reply]
    agent = agent_on(sim, output_type=output_type)
    result = await agent.run("Judge")
    assert (result.output, result.outcome) == (expected, "done")
    assert "tool_choice" not in sim.requests[0].body
    assert (await agent.resume(result.session)).output == expected
    assert len(sim.requests) == 2


async def test_the_model_is_told_what_was_wrong(sim):
    sim.script = [Call("final_answer", {"score": 11}), "Seven, I think.", Call("final_answer", {"score": 7})]
    assert (await agent_on(sim, output_type=Verdict).run("Judge")).output.score == 7
    assert "less than or equal to 10" in sim.requests[1].results[0]
    assert "final_answer" in sim.requests[2].prompt


async def test_retries_are_bounded(sim):
    sim.script = lambda request: "I would rather not."
    result = await agent_on(sim, output_type=Verdict).run("Judge")
    assert (result.outcome, result.output, result.steps) == ("invalid_output", None, 4)


@pytest.mark.parametrize("wrap", ["{}", "Here:\n```json\n{}\n```\nEnjoy.", "```{}```"])
async def test_a_code_fence_inside_the_json_is_only_text(sim, wrap):
    sim.script = [wrap.format('["```py\\nx = 1\\n```"]')]
    assert (await agent_on(sim, output_type=list[str]).run("Go")).output == ["```py\nx = 1\n```"]


async def test_a_validator_that_raises_makes_the_answer_invalid(sim):
    class Graded(Verdict):
        @pydantic.field_validator("score")
        @classmethod
        def known(cls, score):
            return {7: 7}[score]

    sim.script = [Call("final_answer", {"score": 3}), '{"score": 4}', Call("final_answer", {"score": 7})]
    assert (await agent_on(sim, output_type=Graded).run("Go")).output.score == 7
