"""Claude on Bedrock and Vertex, where the model travels in the path and the version in the body."""

from __future__ import annotations

import base64
import json
import struct
import zlib

from symloop.simulator.apis.base import require, words
from symloop.simulator.apis.claude_traits import traits_of
from symloop.simulator.apis.messages import FIELDS, VERSION, Messages
from symloop.simulator.prompt import Prompt
from symloop.simulator.wire import Json, Rejection, Response

_CLOUD_FIELDS = FIELDS - words("diagnostics inference_geo") | words("anthropic_version anthropic_beta")
_AWS_ERRORS = {
    400: "ValidationException",
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}
_AWS_LATE_ERRORS = {
    "overloaded_error": "serviceUnavailableException",
    "rate_limit_error": "throttlingException",
    "api_error": "internalServerException",
    "invalid_request_error": "validationException",
}
_STRING_HEADER = 7


class _Cloud(Messages):
    def version(self, prompt: Prompt) -> str | None:
        return prompt.request.body.get("anthropic_version")


class Vertex(_Cloud):
    """Claude on Google Cloud's Vertex AI."""

    platform = "vertex"
    fields = _CLOUD_FIELDS


class Bedrock(_Cloud):
    """Claude through Bedrock's InvokeModel, with AWS's errors and binary streams."""

    platform = "bedrock"
    fields = _CLOUD_FIELDS - words("model stream cache_control")
    stream_type = "application/vnd.amazon.eventstream"

    def read(self, prompt: Prompt) -> None:
        request = prompt.request
        if prompt.counting:
            request.body = json.loads(base64.b64decode(request.body["input"]["invokeModel"]["body"]))
            del request.body["max_tokens"]
        too_new = self.version(prompt) == VERSION and traits_of(prompt.model.id).predates_current_version
        require(not too_new, f"Invalid API version: {VERSION}")
        super().read(prompt)

    def size(self, prompt: Prompt) -> Json:
        return {"inputTokens": prompt.tokens}

    def error(self, rejection: Rejection) -> Json:
        return {"message": str(rejection)}

    def refuse(self, rejection: Rejection) -> Response:
        response = super().refuse(rejection)
        response.headers["x-amzn-errortype"] = _AWS_ERRORS.get(rejection.status, "InternalServerException")
        return response

    def frame(self, event: Json | str) -> bytes:
        if isinstance(event, dict) and event["type"] == "error":
            kind, message = event["error"]["type"], event["error"]["message"]
            return _event_frame("exception", _AWS_LATE_ERRORS.get(kind, kind), {"message": message})
        text = event if isinstance(event, str) else json.dumps(event)
        return _event_frame("event", "chunk", {"bytes": base64.b64encode(text.encode()).decode()})

    def garbled_frame(self, text: str) -> bytes:
        return self.frame(text)


def _event_frame(message_type: str, name: str, payload: Json) -> bytes:
    """AWS's binary event stream: two lengths, their checksum, headers, the payload, and a checksum of it all."""
    named = {":message-type": message_type, f":{message_type}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", _STRING_HEADER, len(value)) + value.encode()
        for key, value in named.items()
    )
    body = json.dumps(payload).encode()
    return _checked(_checked(struct.pack(">II", 16 + len(headers) + len(body), len(headers))) + headers + body)


def _checked(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
