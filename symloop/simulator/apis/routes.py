"""Which protocol answers at which path."""

from __future__ import annotations

import re
from collections.abc import Mapping

from symloop.simulator.apis.base import Api
from symloop.simulator.apis.chat import Chat
from symloop.simulator.apis.clouds import Bedrock, Vertex
from symloop.simulator.apis.messages import Messages
from symloop.simulator.apis.openrouter import OpenRouter
from symloop.simulator.apis.responses import Responses
from symloop.simulator.wire import Json

_BEDROCK = r"/model/(?P<model>.+)/(invoke|(?P<stream>invoke-with-response-stream)|(?P<count>count-tokens))"
_VERTEX = (
    r"(/v1)?/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/"
    r"((?P<count>count-tokens)|(?P<model>[^/]+)):(rawPredict|(?P<stream>streamRawPredict))"
)
_LISTED_MODELS = ("claude-opus-5-6", "claude-sonnet-5-6", "claude-haiku-5-5", "gpt-6.2-sol", "gpt-6.1-terra")


class Routes:
    """One simulator's protocols, by path."""

    def __init__(self, settings_keep_system: bool, openrouter_hosts: int) -> None:
        self.messages = Messages(settings_keep_system)
        self._apis: dict[str, Api] = {
            r"/v1/messages(?P<count>/count_tokens)?": self.messages,
            r"/v1/responses(?P<count>/input_tokens)?": Responses(),
            r"/v1/chat/completions": Chat(),
            r"/api/v1/chat/completions": OpenRouter(settings_keep_system, openrouter_hosts),
            _BEDROCK: Bedrock(settings_keep_system),
            _VERTEX: Vertex(settings_keep_system),
        }

    def find(self, path: str) -> tuple[Api, Mapping[str, str]] | None:
        """The protocol, and what the path says: the `model`, or that the request is to `count` or to `stream`."""
        for pattern, api in self._apis.items():
            if found := re.fullmatch(pattern, path):
                return api, {name: value for name, value in found.groupdict().items() if value}
        return None


def model_list() -> Json:
    """A list that both SDKs can read. Models that it leaves out are served all the same."""
    claude = {"type": "model", "created_at": "2027-01-01T00:00:00Z", "lifecycle": "active"}
    openai = {"object": "model", "created": 1_798_761_600, "owned_by": "simulator"}
    models = [{"id": name, "display_name": name, **claude, **openai} for name in _LISTED_MODELS]
    ends = {"first_id": _LISTED_MODELS[0], "last_id": _LISTED_MODELS[-1]}
    return {"object": "list", "data": models, "has_more": False, **ends}
