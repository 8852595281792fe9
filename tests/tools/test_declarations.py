import pytest

from symloop import ConfigError, tool
from symloop.messages import ToolCall, ToolSpec
from symloop.tools import Context, as_tool
from tests.kit import lookup

SCHEMA = {"type": "object", "properties": {}}
BASH = {"type": "bash_20250124", "name": "bash"}


@pytest.mark.parametrize(
    "definition",
    [
        {"name": "t", "input_schema": SCHEMA, "strict": True, "type": "custom"},
        {"type": "function", "name": "t", "parameters": SCHEMA, "strict": True},
        {"type": "function", "function": {"name": "t", "strict": True}},
    ],
)
def test_a_dict_keeps_all_its_fields_in_any_providers_format(definition):
    fields = {"allowed_callers": ["direct"]}
    spec = as_tool(definition | fields | {"defer_loading": True}).spec
    assert spec == ToolSpec("t", "", SCHEMA, defer=True, strict=True, provider_fields=fields)


@pytest.mark.parametrize(
    ("definition", "runs_at_provider"),
    [
        (BASH, False),
        ({"type": "apply_patch"}, False),
        ({"type": "shell"}, False),
        ({"type": "shell", "environment": {"type": "container_auto"}}, True),
        ({"type": "web_search_20260209", "name": "web_search"}, True),
    ],
)
def test_a_built_in_tool_knows_who_runs_it(definition, runs_at_provider):
    spec = as_tool(definition).spec
    assert (spec.native, spec.runs_at_provider) == (definition, runs_at_provider)


async def test_a_built_in_tool_can_have_a_function_that_takes_any_arguments():
    def run_command(command: str, **others):
        return command, others

    bash = tool(run_command, builtin=BASH)
    assert (bash.name, bash.spec.native) == ("bash", BASH)
    call = ToolCall("1", "bash", '{"command": "ls", "restart": false}')
    assert await bash.run(call, Context(None, None, "s")) == ("ls", {"restart": False})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tool(lookup, builtin={"type": "web_search"}), "runs 'web_search' itself"),
        (lambda: tool(lookup, builtin=BASH, name="shell"), "cannot rename"),
        (lambda: tool(lookup, builtin="bash"), "must be a dict"),
        (lambda: tool(lookup, defer=True, cache_control={"type": "ephemeral"}), "Remove its cache_control"),
        (lambda: as_tool({"name": "t", "input_schema": SCHEMA, "input_examples": [{1, 2}]}), "plain JSON"),
        (lambda: as_tool({"name": "t"}), "input_schema"),
    ],
)
def test_a_declaration_that_cannot_work_says_why(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
