"""Reading a Responses request into a prompt."""

from __future__ import annotations

import base64
import re

from symloop.simulator.apis.base import as_parts, check_limit, last_text, require, text_of, words
from symloop.simulator.apis.gpt import BREAKPOINT, GptReader, check_call_name, refuse_unknown
from symloop.simulator.apis.responses_tools import CLIENT_CALL_BY_TOOL
from symloop.simulator.output import REASONED
from symloop.simulator.prompt import CALL_TOKENS, Prompt
from symloop.simulator.wire import Json, Rejection, compact, fingerprint

FIELDS = words(
    "access_programs background background_options context_management conversation image include input instructions "
    "max_output_tokens max_tool_calls metadata model moderation parallel_tool_calls previous_response_id prompt "
    "prompt_cache_key prompt_cache_options prompt_cache_retention reasoning safety_identifier service_tier "
    "storage_routing store stream stream_options temperature text tool_choice tools top_logprobs top_p truncation user"
)
_COUNTING_FIELDS = words(
    "access_programs conversation input instructions model parallel_tool_calls personality previous_response_id "
    "reasoning text tool_choice tools truncation"
)
_LEAST_OUTPUT_TOKENS = 16
_OURS = "sim."


def encrypt(item_id: str, thinking: str) -> str:
    """A stand-in for encrypted reasoning, which is valid only for its own item."""
    encoded = base64.b64encode(thinking.encode()).decode()
    return f"{_OURS}{fingerprint(item_id, encoded)}.{encoded}"


class ResponsesReader:
    """Checks one Responses request, and adds its blocks to the prompt."""

    def __init__(self, prompt: Prompt) -> None:
        body = prompt.request.body
        refuse_unknown(body.keys() - (_COUNTING_FIELDS if prompt.counting else FIELDS | {"client_metadata"}))
        require(not body.get("conversation"), "conversation: not simulated. Use previous_response_id, or send it all.")
        if body.get("max_output_tokens") is not None:
            check_limit(prompt, "max_output_tokens", body["max_output_tokens"], _LEAST_OUTPUT_TOKENS)
        for tool in body.get("tools") or ():
            require(tool["type"] != "function" or "name" in tool, "Missing required parameter: 'tools[].name'.")
        self._prompt = prompt
        self._reasoning = body.get("reasoning") or {}
        self._content = GptReader(body, prompt, effort=self._reasoning.get("effort"), text=body.get("text") or {})
        self._unanswered: dict[str, str] = {}
        """The type of each call that has no output yet, by its id."""
        self._reasoning_ids: set[str] = set()

    def read(self, items: list[Json]) -> None:
        """Add the request's instructions and these input items."""
        prompt, body = self._prompt, self._prompt.request.body
        require(items, "Invalid 'input': it must not be empty.")
        if body.get("instructions"):
            prompt.add_text(body["instructions"])
        forgotten_until = 0
        if (self._reasoning.get("context") or ("all_turns" if prompt.model.rules.slots else None)) != "all_turns":
            forgotten_until = max((n for n, item in enumerate(items) if item.get("role") == "user"), default=0)
        for number, item in enumerate(items):
            refuse_unknown(item.keys() & {BREAKPOINT, "cache_control"}, f"input[{number}].")
            if item.get("type") == "reasoning":
                self._add_reasoning(item, items[number + 1 : number + 2], seen=number >= forgotten_until)
            else:
                self._add(item)
        if self._unanswered:
            raise Rejection(f"No tool output found for function call {min(self._unanswered)}.")

    def _add(self, item: Json) -> None:
        prompt, kind, role = self._prompt, item.get("type", "message"), "assistant"
        if not kind.endswith("_output"):
            self._check_reasoning_came(item)
        if kind == "message":
            role = item["role"]
            self._add_message(role, item["content"])
        elif kind == "function_call":
            prompt.turn(role)
            check_call_name(item["name"], "input[]")
            call = item["name"] + item["arguments"]
            prompt.add((item["call_id"], call), CALL_TOKENS + prompt.count.text(call))
            self._unanswered[item["call_id"]] = kind
        elif kind == "function_call_output":
            role, call_id, parts = "tool", item["call_id"], _parts(item["output"], "tool")
            self._answer(call_id, kind)
            prompt.turn(role)
            prompt.request.results.append(text_of(parts))
            self._content.add_parts(parts, owner=call_id, framing_tokens=CALL_TOKENS)
        elif kind.removesuffix("_output") in CLIENT_CALL_BY_TOOL.values():
            role = self._add_builtin(item)
        elif kind in ("configuration_update", "additional_tools"):
            role = "developer"
            self._update_tools(item)
            prompt.turn(role)
            prompt.add_text(compact(item))
        else:
            for tool in item["tools"] if kind == "tool_search_output" else ():
                prompt.deferred_tokens.pop(tool.get("name"), None)
            prompt.turn(role)
            prompt.add_text(compact(item))
        self._content.end(role)

    def _answer(self, call_id: str, output_type: str) -> None:
        is_awaited = f"{self._unanswered.pop(call_id, None)}_output" == output_type
        require(is_awaited, f"No tool call found for function call output with call_id {call_id}.")

    def _add_builtin(self, item: Json) -> str:
        """Add a call of a built-in tool that the client runs, or its output, and return the role that it has."""
        prompt, kind = self._prompt, item["type"]
        if not kind.endswith("_output"):
            self._unanswered[item["call_id"]] = kind
            prompt.turn("assistant")
            prompt.add_text(compact(item))
            return "assistant"
        self._answer(item["id" if kind == "local_shell_call_output" else "call_id"], kind)
        prompt.turn("tool")
        if kind == "computer_call_output":
            prompt.request.results.append("")
            self._content.add_parts([{**item["output"], "type": "input_image"}], owner=item["call_id"])
        else:
            output = item.get("output", "")
            prompt.request.results.append(output if isinstance(output, str) else compact(output))
            prompt.add_text(compact(item))
        return "tool"

    def _update_tools(self, item: Json) -> None:
        request, update = self._prompt.request, item.get("tools") or {}
        if item["type"] == "additional_tools":
            update = {"add": update}
        else:
            require(re.match(r"gpt-[6-9]", request.model), "'configuration_update' is not supported with this model.")
        added, removed = ([tool.get("name") for tool in update.get(side, ())] for side in ("add", "remove"))
        require(not set(added) & set(removed), "Invalid 'tools': 'add' and 'remove' must name different tools.")
        request.tools = [name for name in request.tools if name not in added + removed] + added

    def _add_message(self, role: str, content: object) -> None:
        require(role in ("user", "assistant", "system", "developer"), f"Invalid value for 'role': {role!r}.")
        parts = _parts(content, role)
        self._prompt.turn(role)
        self._content.add_parts(parts)
        if role == "user":
            self._prompt.request.prompt = last_text(parts, self._prompt.request.prompt)

    def _add_reasoning(self, item: Json, following: list[Json], *, seen: bool) -> None:
        prompt, item_id, encrypted = self._prompt, item["id"], item.get("encrypted_content")
        require("summary" in item, "Missing required parameter: 'summary'.")
        if not encrypted and prompt.request.body.get("store") is False:
            raise Rejection(f"Item with id '{item_id}' not found. Items are not persisted when `store` is false.", 404)
        if not following or following[0].get("role", "assistant") != "assistant":
            raise Rejection(f"Item '{item_id}' of type 'reasoning' was provided without its required following item.")
        thinking = text_of(item["summary"])
        if encrypted and encrypted.startswith(_OURS):
            thinking = base64.b64decode(encrypted.rpartition(".")[2]).decode()
            if encrypted != encrypt(item_id, thinking):
                message = f"The encrypted content for item {item_id} could not be verified."
                raise Rejection(message, code="invalid_encrypted_content")
        self._reasoning_ids.add(item_id)
        prompt.turn("assistant")
        if seen:
            prompt.add((item_id, thinking), prompt.count.text(thinking))
        else:
            prompt.skip()
        self._content.end("assistant")

    def _check_reasoning_came(self, item: Json) -> None:
        """An item that keeps its id needs the reasoning that led to it."""
        turn_id = (item.get("id") or "").partition("_")[2].partition("-")[0]
        if turn_id.startswith(REASONED) and f"rs_{turn_id}" not in self._reasoning_ids:
            raise Rejection(f"Item '{item['id']}' was provided without its required 'reasoning' item: 'rs_{turn_id}'.")


def _parts(content: object, role: str) -> list[Json]:
    own = role == "assistant"
    parts = as_parts(content, "output_text" if own else "input_text")
    for part in parts:
        valid = part["type"] in ("output_text", "refusal") if own else part["type"].startswith("input_")
        if not valid:
            raise Rejection(f"Invalid value: '{part['type']}' is not supported in content with the role {role}.")
        if own:
            refuse_unknown(part.keys() & {BREAKPOINT}, "content[].")
    return parts
