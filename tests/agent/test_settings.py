"""Settings under wrong names, and the types that `Agent[Deps, Output]` promises."""

from dataclasses import dataclass

import pytest

from symloop import Agent, Budget, ConfigError
from symloop.config import AgentKeywords, Settings
from symloop.simulator import Call
from tests.kit import MODEL, agent_on


@dataclass
class Total:
    amount: int


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("budgets", "budget"),
        ("BUDGET", "budget"),
        ("bugdet", "budget"),
        ("system_prompt", "instructions"),
        ("instruction", "instructions"),
        ("result_type", "output_type"),
        ("outputType", "output_type"),
        ("modle", "model"),
        ("tool", "tools"),
        ("max_step", "max_steps"),
        ("max_tokens", "max_output_tokens"),
        ("tool_timeout", "tool_timeout_s"),
    ],
)
def test_a_setting_under_a_wrong_name_is_an_error_that_names_the_right_one(wrong, right):
    with pytest.raises(ConfigError, match=f"{wrong} .*'{right}'"):
        type("Support", (Agent,), {wrong: Total})
    with pytest.raises(ConfigError, match=f"{wrong} .*'{right}'"):
        type("Support", (type("Mixin", (), {wrong: 1}), Agent), {})
    with pytest.raises(ConfigError, match=f"'{wrong}'.*'{right}'"):
        Agent(**{wrong: 1})


def test_a_class_keeps_attributes_of_its_own():
    class Support(Agent):
        MODEL = "claude-sonnet-5-6"
        model = f"anthropic:{MODEL}"
        budgets = budget = [Budget(usd=1)]
        mode = score = story = lock = max_items = customer = region = "own"

    assert Support().compiled.budgets == Support.budgets


def test_the_typed_keywords_are_the_settings():
    keywords = {name: annotation.__forward_arg__ for name, annotation in AgentKeywords.__annotations__.items()}
    del keywords["on_usage"], keywords["before_step"]
    assert keywords | {"output_type": "Any"} == Settings.__annotations__


@pytest.mark.parametrize("cls", [Agent[None, Total], type(Agent)("Till", (Agent,), {"output_type": Total})])
async def test_the_declared_output_type_is_the_one_that_comes_back(sim, cls):
    sim.script = [Call("final_answer", {"amount": 7})]
    assert (await agent_on(sim, cls=cls).run("Add up.")).output == Total(7)


def test_a_subclass_takes_its_output_type_from_its_base():
    class Till(Agent[None, Total]):
        model = MODEL

    assert (Till.output_type, Agent.output_type) == (Total, str)
