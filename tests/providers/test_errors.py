"""The table of what each error means, on the wordings of real servers."""

import hashlib
import json
from base64 import b64encode

import pytest

from symloop import ConfigError, ProviderError
from symloop.errors import ErrorCause, register_error, table
from symloop.providers import error_from_response
from symloop.simulator import Fault
from tests.providers.kit import agent_over, ask

# The status, the code, the message, and the cause or the kind of block that is rejected.
ERRORS = [
    (400, None, "Your credit balance is too low to access the Anthropic API.", "account"),
    (400, None, "You have reached your specified workspace API usage limits.", "account"),
    (400, None, "This model requires 30-day data retention for your organization.", "account"),
    (400, None, "API key not valid. Please pass a valid API key.", "account"),
    (402, None, "This request requires more credits, or fewer max_tokens.", "account"),
    (429, "insufficient_quota", "You exceeded your current quota.", "account"),
    (429, "1113", "Insufficient balance or no resource package.", "account"),
    (404, None, "model: claude-nope", "account"),
    (403, None, "The request signature we calculated does not match.", "account"),
    (200, "data_residency_mismatch", "Wrong region.", "account"),
    (429, None, "Your account is not active, please check your billing details on our website.", "account"),
    (400, None, "Access denied, please make sure your account is in good standing.", "account"),
    (400, None, "ExceededBudget: User=a over budget. Spend=10.2, Budget=10.0", "account"),
    (500, None, "failed to fetch access token: context deadline exceeded", "passing"),
    (500, None, "Max retries exceeded with url: /token", "passing"),
    (429, None, "You exceeded your current quota. Please retry in 12s.", "passing"),
    (429, None, "Too many tokens, please wait before trying again.", "passing"),
    (529, None, "Overloaded", "passing"),
    (200, "server_error", "Something went wrong.", "passing"),
    (400, "tool_use_failed", "Failed to call a function. Please adjust your prompt.", "model"),
    (500, None, "error parsing tool call: raw='{'", "model"),
    (403, "misalignment_policy_violation", "Stopped.", "safety"),
    (200, "misalignment_policy_violation", "Stopped.", "safety"),
    (400, None, "prompt is too long: 210000 tokens > 200000 maximum", "overflow"),
    (400, None, "Input is too long for requested model.", "overflow"),
    (400, None, "Your request exceeded model token limit: 131072", "overflow"),
    (400, None, "input length and `max_tokens` exceed context limit: 190000 + 16000 > 200000", "overflow"),
    (400, None, "The input token count (1196265) exceeds the maximum number of tokens allowed", "overflow"),
    (400, None, "This model's maximum prompt length is 131072 but the request contains 537812 tokens.", "overflow"),
    (400, None, "Please reduce the length of the messages or completion.", "overflow"),
    (400, None, "Range of input length should be [1, 129024]", "overflow"),
    (400, None, "Prompt contains 40000 tokens, too large for model", "overflow"),
    (400, None, "prompt token count of 140000 exceeds the limit of 128000", "overflow"),
    (400, None, "Prompt exceeds max length", "overflow"),
    (400, None, "Total tokens of image and text exceed max message tokens.", "overflow"),
    (422, None, "`inputs` tokens + `max_new_tokens` must be <= 4096.", "overflow"),
    (500, None, "Context size has been exceeded.", "overflow"),
    (200, None, "Trying to keep the first 9100 tokens when context the overflows: context length of 4096", "overflow"),
    (200, None, "The input (9100 tokens) is longer than the model allows (4096 tokens).", "overflow"),
    (413, None, "Request exceeds the maximum size", "overflow"),
    (400, None, "Could not process image", "image"),
    (400, None, "At most 4 image(s) may be provided in one request.", "image"),
    (200, "invalid_image_format", "No.", "image"),
    (404, None, "No endpoints found that support image input", "image"),
    (400, None, "A maximum of 100 PDF pages may be provided.", "document"),
    (400, None, "Content Exists Risk", "filtered"),
    (400, "data_inspection_failed", "Input data may contain inappropriate content.", "filtered"),
    (403, None, "This model requires moderation. Your input was flagged for harassment.", "filtered"),
    (200, "bio_policy", "Declined.", "filtered"),
    (400, None, "Invalid `signature` in `thinking` block. The block is bound to a different conversation.", "thinking"),
    (400, "invalid_encrypted_content", "It could not be verified.", "thinking"),
    (404, None, "Item with id 'rs_0a1' not found.", "thinking"),
    (400, None, "messages: text content blocks must contain non-whitespace text", "text"),
    (400, None, "messages.1.content.0: Invalid encrypted_content in search_result block", "provider_block"),
    (400, None, "messages.1.content.0.tool_use.name: String should have at most 200 characters", "tool_call"),
    (400, None, "max_tokens: 200000 > 64000, which is the maximum allowed number of output tokens", "request"),
    (400, None, "Invalid schema for function 'read_image': array schema missing items.", "request"),
    (400, None, '"thinking.type.disabled" is not supported for this model.', "request"),
    (400, None, "Unsupported parameter: 'temperature'.", "request"),
]


@pytest.mark.parametrize(("status", "code", "message", "meaning"), ERRORS)
def test_each_error_has_its_meaning(status, code, message, meaning):
    error = error_from_response(status, {}, json.dumps({"error": {"code": code, "message": message}}).encode())
    assert (error.rejected.kind if error.cause == "history" else error.cause) == meaning
    assert error.retryable == (meaning in ("passing", "model"))
    assert error.ended_by_provider == (status == 200 or meaning == "model")


def test_a_page_that_is_not_json_is_a_gateways_and_may_have_been_billed():
    error = error_from_response(503, {"Retry-After": "7"}, b"<html>\xff Bad gateway</html>")
    assert (error.cause, error.maybe_billed, error.retry_after_s) == (ErrorCause.PASSING, True, 7)


@pytest.mark.parametrize(
    ("path", "files"), [("messages.1.content.0.content.1", [b"two"]), ("messages.1.content.0.image", [b"one", b"two"])]
)
def test_the_place_that_an_error_names_is_found_in_the_request(path, files):
    images = [{"source": {"type": "base64", "data": b64encode(data).decode()}} for data in (b"one", b"two")]
    request = {"messages": [{}, {"content": [{"type": "tool_result", "tool_use_id": "c1", "content": images}]}]}
    rejected = error_from_response(400, {}, f"{path}: the image is too wide", json.dumps(request).encode()).rejected
    assert rejected.call_ids == ("c1",)
    assert rejected.media_sha256 == tuple(hashlib.sha256(data).hexdigest() for data in files)


async def test_a_users_row_comes_first(sim):
    register_error("passing", message="llama is napping", status=400)
    try:
        sim.script = [Fault.status(400, message="The llama is napping on an image."), "Awake."]
        assert (await agent_over(sim, "anthropic").run("Hi")).output == "Awake."
    finally:
        table.user_rows.clear()


@pytest.mark.parametrize(
    ("cause", "settings", "complaint"),
    [
        ("billing", {"code": "x"}, "is not one of"),
        ("account", {}, "would match every error"),
        ("history", {"code": "x"}, "needs one of"),
        ("account", {"message": "("}, "not a regular expression"),
    ],
)
def test_a_row_that_cannot_work_is_refused(cause, settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        register_error(cause, **settings)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("in_stream", [False, True])
async def test_a_safety_stop_is_never_retried_and_shows_its_code(sim, in_stream, streamed):
    sim.script = [Fault.safety_stop(in_stream=in_stream)]
    with pytest.raises(ProviderError) as failure:
        await ask(agent_over(sim, "openai"), "Hi", streamed=streamed)
    assert (failure.value.cause, failure.value.kind) == ("safety", "misalignment_policy_violation")
    assert (failure.value.ended_by_provider, len(sim.requests)) == (in_stream, 1)


async def test_an_empty_account_is_known_on_every_protocol(sim, protocol):
    sim.script = [Fault.no_credit()]
    with pytest.raises(ProviderError) as failure:
        await agent_over(sim, protocol).run("Hi")
    assert (failure.value.cause, failure.value.uncertain_cost) == ("account", 0)
