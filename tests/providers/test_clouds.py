"""The SDKs' cloud clients, with dummy credentials and an in-process transport."""

import json

import anthropic
import httpx2
import openai
import pytest

from symloop import Agent, ConfigError
from symloop.providers import Anthropic, OpenAIChat
from tests.providers.kit import agent_over, agent_with, completion

AWS_KEYS = {"aws_access_key": "AKIADUMMY", "aws_secret_key": "dummy", "aws_region": "us-east-1"}
MESSAGE = {"content": [], "stop_reason": "end_turn", "usage": {"input_tokens": 10**6, "output_tokens": 0}}


def recording(reply):
    requests = []

    def answer(request):
        requests.append(request)
        return httpx2.Response(200, json=reply)

    return httpx2.AsyncClient(transport=httpx2.MockTransport(answer)), requests


@pytest.mark.parametrize(
    ("client_name", "settings", "model_id", "platform", "path_end", "usd"),
    [
        ("Bedrock", AWS_KEYS, "global.anthropic.claude-sonnet-5-6", "bedrock", "sonnet-5-6/invoke", "2.00"),
        ("Bedrock", AWS_KEYS, "us.anthropic.claude-sonnet-5-6", "bedrock", "sonnet-5-6/invoke", "2.20"),
        ("BedrockMantle", AWS_KEYS, "anthropic.claude-sonnet-5-6", "bedrock", "/v1/messages", "2.20"),
        ("Vertex", {"region": "global"}, "claude-sonnet-5-6", "vertex", "sonnet-5-6:rawPredict", "2.00"),
        ("Vertex", {"region": "us-east5"}, "claude-sonnet-5-6", "vertex", "sonnet-5-6:rawPredict", "2.20"),
        ("Vertex", {"region": "eu"}, "claude-sonnet-5-6", "vertex", "sonnet-5-6:rawPredict", "2.20"),
        ("AWS", AWS_KEYS | {"workspace_id": "w"}, "claude-sonnet-5-6", "anthropic", "/v1/messages", "2.00"),
        ("Foundry", {"resource": "r", "api_key": "dummy"}, "claude-sonnet-5-6", "anthropic", "/v1/messages", "2.00"),
        ("GoogleCloud", {"workspace_id": "w"}, "claude-sonnet-5-6", "anthropic", "/v1/messages", "2.00"),
    ],
)
async def test_each_client_gets_its_platform_its_payload_and_its_price(
    monkeypatch, client_name, settings, model_id, platform, path_end, usd
):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    if "aws_access_key" in settings:
        pytest.importorskip("boto3")
    google = {
        "Vertex": {"project_id": "p", "access_token": "dummy"},
        "GoogleCloud": {"project": "p", "location": "global", "token_provider": lambda: "dummy"},
    }
    http_client, requests = recording(MESSAGE)
    kind = getattr(anthropic, f"AsyncAnthropic{client_name}")
    provider = Anthropic(model_id, kind(http_client=http_client, **settings, **google.get(client_name, {})))
    result = await agent_with(provider).run("Hi")

    (request,) = requests
    body, model_is_in_path = json.loads(request.content), not path_end.endswith("messages")
    assert (provider.model.platform, str(result.cost)) == (platform, usd)
    assert request.url.path.endswith(path_end)
    assert ("anthropic_version" in body, "model" not in body) == (model_is_in_path, model_is_in_path)
    assert "cache_control" in body["system"][0]
    assert request.headers.get("authorization") or request.headers["x-api-key"]


async def test_bedrock_serves_older_models_under_the_older_version(sim):
    await agent_over(sim, "bedrock", "global.anthropic.claude-haiku-4-5-20251001-v1:0").run("Hi")
    await agent_over(sim, "bedrock").run("Hi")
    assert [request.body["anthropic_version"] for request in sim.requests] == ["bedrock-2023-05-31", "2026-10-21"]


async def test_a_claude_behind_an_arn_is_cached(sim):
    agent = agent_over(sim, "bedrock", "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1b2")
    await agent.run("Hi")
    assert (await agent.run("Hello")).usage.cache_read_tokens > 0


async def test_bedrock_has_no_top_level_marker(sim):
    with pytest.raises(ConfigError, match="ladder"):
        await agent_over(sim, "bedrock", cache="automatic").run("Hi")


async def test_converse_says_that_it_is_out_of_scope():
    with pytest.raises(ConfigError, match="Converse API is out of scope"):
        await Agent(model="bedrock-converse:amazon.nova-pro").run("Hi")


async def test_an_azure_deployment_of_any_name_gets_its_path_and_openais_fields():
    http_client, requests = recording(completion(content="Hi"))
    settings = {"azure_endpoint": "https://r.openai.azure.com", "api_version": "2026-10-01", "api_key": "dummy"}
    await agent_with(OpenAIChat("support", openai.AsyncAzureOpenAI(http_client=http_client, **settings))).run("Hi")
    assert requests[0].url.path == "/openai/deployments/support/chat/completions"
    assert "max_completion_tokens" in json.loads(requests[0].content)
