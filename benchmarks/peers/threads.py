"""The SDK's tool runner sends only its new messages, and has the provider hold the rest. Let it do so here too."""

import json

from symloop.simulator import Simulator


class SimulatorWithThreads(Simulator):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self._threads = {}

    async def _handle(self, method, path, headers, raw):
        if b'"thread":' not in raw:
            return await super()._handle(method, path, headers, raw)
        body = json.loads(raw)
        earlier = self._threads.pop(body.pop("thread").get("previous_message_id"), {"messages": []})
        body = earlier | body | {"messages": earlier["messages"] + body["messages"]}
        response = await super()._handle(method, path, headers, json.dumps(body).encode())
        if response.status == 200:
            reply = json.loads(b"".join(response.chunks))
            body["messages"].append({"role": "assistant", "content": reply["content"]})
            self._threads[reply["id"]] = body
        return response
