"""A client's demand for JSON output, passed on as the structured-output option of each of the agent's models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from symloop.agent import Agent
from symloop.server.problems import Problem

CLAUDE_PLATFORMS = frozenset({"anthropic", "bedrock", "vertex"})
OPENAI_PLATFORMS = frozenset({"openai", "openai-chat", "openrouter"})


class OutputFormat(NamedTuple):
    """The form that the reply's text must have."""

    field: str
    """Where the client asked for it, for error messages."""
    schema: dict[str, Any] | None
    """None asks for any JSON object."""
    openai_fields: dict[str, Any] | None = None
    """An OpenAI client's `name`, `strict` and `description`. None if the client is Anthropic's."""


def options_with_format(agent: Agent, wanted: OutputFormat) -> dict[str, Any]:
    """The agent's options, with the format added for each platform that its models are on."""
    if agent.compiled.answer:
        raise Problem(400, f"{wanted.field}: This agent has an output type of its own, and replies with its JSON.")
    options = dict(agent.options)
    for platform in {provider.model.platform for provider in agent.compiled.providers}:
        own: Mapping[str, Any] = options.get(platform, {})
        name, value = _option(platform, wanted)
        # Anthropic's effort and OpenAI's verbosity share this option with the format.
        beside = {} if name == "response_format" else own.get(name) or options.get(name) or {}
        options[platform] = {**own, name: {**beside, **value}}
    return options


def _option(platform: str, wanted: OutputFormat) -> tuple[str, dict[str, Any]]:
    if platform in CLAUDE_PLATFORMS:
        return "output_config", {"format": {"type": "json_schema", "schema": _schema_for_claude(wanted)}}
    if platform not in OPENAI_PLATFORMS:
        raise Problem(400, f"{wanted.field}: This agent's model has no structured output. Ask for a tool call.")
    kind = {"type": "json_object" if wanted.schema is None else "json_schema"}
    described = {"name": "answer", **(wanted.openai_fields or {}), "schema": wanted.schema} if wanted.schema else {}
    if platform == "openai":
        return "text", {"format": kind | described}
    return "response_format", kind | ({"json_schema": described} if described else {})


def _schema_for_claude(wanted: OutputFormat) -> dict[str, Any]:
    if wanted.schema is None:
        raise Problem(400, f"{wanted.field}: This agent's model needs a schema for JSON output. Use json_schema.")
    if wanted.openai_fields is None:
        return wanted.schema
    from anthropic import transform_schema

    try:  # Claude takes fewer keywords than OpenAI does. The SDK moves the others into descriptions.
        return transform_schema(wanted.schema)
    except Exception as error:
        raise Problem(400, f"{wanted.field}: This agent's model cannot take the schema: {error!s:.200}") from None
