"""What OpenAI's two protocols share: cache options, breakpoints, content parts, usage and errors."""

from __future__ import annotations

import re
from collections.abc import Set

from symloop.simulator.apis.base import Api, Exchange, require, without
from symloop.simulator.apis.schemas import check_for_openai
from symloop.simulator.prompt import Prompt
from symloop.simulator.wire import Json, Rejection, compact

BREAKPOINT = "prompt_cache_breakpoint"

_ERRORS = {
    401: ("invalid_request_error", "invalid_api_key"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
}
_LATE_CODES = {"overloaded_error": "server_is_overloaded", "api_error": "server_error"}


class GptApi(Api):
    """A protocol whose errors have OpenAI's form."""

    def error(self, rejection: Rejection) -> Json:
        other = "server_error" if rejection.status >= 500 else "invalid_request_error"
        kind, code = _ERRORS.get(rejection.status, (other, None))
        return {"error": {"message": str(rejection), "type": kind, "param": None, "code": rejection.code or code}}

    def late_error(self, error_type: str) -> Json:
        return self.error(Rejection(f"Simulated {error_type}", 500, code=_LATE_CODES.get(error_type, error_type)))


class GptReader:
    """Takes a request's settings and tools at once, and then its content as the protocol walks it."""

    def __init__(self, body: Json, prompt: Prompt, *, effort: object, text: Json) -> None:
        self._prompt = prompt
        self._open_run: str | None = "opening"
        self._read_cache_options(body)
        if body.get("service_tier"):
            prompt.surcharges.append(f"service_tier:{body['service_tier']}")
        prompt.depend_on((body.get("prompt_cache_key"), body.get("parallel_tool_calls") is False, effort))
        if effort == "none" and re.match(r"gpt-(6\.[1-9]-sol|6(\.\d)?-astra)", prompt.model.id):
            raise Rejection("Unsupported value: the reasoning effort does not support 'none' with this model.")
        is_openai = re.match(r"(openai/)?(gpt-|o)\d", prompt.model.id)
        for tool in body.get("tools") or ():
            refuse_unknown(tool.keys() & {BREAKPOINT, "cache_control", "input_examples"}, "tools[].")
            prompt.request.tools.append(tool.get("function", tool).get("name") or tool["type"])
            if tool["type"] == "function" and is_openai:
                check_for_openai(tool.get("function", tool))
            if tool.get("defer_loading"):
                has_search = any(other["type"] == "tool_search" for other in body["tools"])
                require(has_search, "Invalid value for 'tools[].defer_loading': deferred tools need tool_search.")
                prompt.deferred_tokens[prompt.request.tools[-1]] = prompt.count.text(compact(tool))
                prompt.skip()
            else:
                prompt.add_text(compact(tool))
        schema = compact(text["format"]) if text.get("format") else ""
        prompt.depend_on((schema, text.get("verbosity")), tokens=prompt.count.text(schema))

    def _read_cache_options(self, body: Json) -> None:
        prompt, options = self._prompt, body.get("prompt_cache_options") or {}
        if not prompt.model.rules.slots:
            require(not options, "prompt_cache_options is not supported on this model")
            prompt.automatic = "30m" if body.get("prompt_cache_retention") == "24h" else None
            return
        refuse_unknown(options.keys() - {"mode", "ttl", "prewarm", "comparison_response_id"}, "prompt_cache_options.")
        self._ttl = self._checked_ttl(options.get("ttl", prompt.model.rules.ttls[0]))
        mode = options.get("mode", "implicit")
        require(mode in ("implicit", "explicit"), f"Invalid value for 'prompt_cache_options.mode': {mode!r}.")
        prompt.automatic = self._ttl if mode == "implicit" else None
        prompt.prewarm = bool(options.get("prewarm"))
        require(prompt.model.rules.prewarm or not prompt.prewarm, "Unknown parameter: 'prompt_cache_options.prewarm'.")

    def _checked_ttl(self, ttl: str) -> str:
        ttls = self._prompt.model.rules.ttls
        require(ttl in ttls, f"Invalid value for 'ttl': {ttl!r}. Supported values are: {', '.join(ttls)}.")
        return ttl

    def add_parts(self, parts: list[Json], *, owner: str = "", framing_tokens: int = 0) -> None:
        """Add a message's parts, or those of the result of the call `owner`."""
        prompt = self._prompt
        for part in parts or [{"type": "text", "text": ""}]:
            refuse_unknown(part.keys() & {"cache_control"}, "content[].")
            content, tokens = self._measure(part)
            prompt.add((owner, content), framing_tokens + tokens)
            framing_tokens = 0
            if (marker := part.get(BREAKPOINT)) is not None:
                require(prompt.model.rules.slots, f"{BREAKPOINT} is not supported on this model")
                refuse_unknown(marker.keys() - {"mode", "ttl"}, f"{BREAKPOINT}.")
                require(marker["mode"] == "explicit", f"Invalid value for '{BREAKPOINT}.mode': use 'explicit'.")
                prompt.mark(self._checked_ttl(marker.get("ttl", self._ttl)))

    def end(self, role: str) -> None:
        """A message has ended. The implicit breakpoint can follow the user, the tools or the opening instructions."""
        prompt = self._prompt
        run = {"tool": "tool", "system": "opening", "developer": "opening"}.get(role)
        if run == "opening" and self._open_run != run:
            run = None
        if prompt.automatic and (run or role == "user"):
            if run and run == self._open_run and prompt.boundaries:
                prompt.boundaries.pop()
            prompt.boundaries.append(len(prompt) - 1)
        self._open_run = run

    def _measure(self, part: Json) -> tuple[str, int]:
        kind, count = part["type"], self._prompt.count
        if kind in ("text", "input_text", "output_text"):
            return part["text"], count.text(part["text"])
        encoded = compact(without(part, BREAKPOINT))
        if kind in ("image_url", "input_image"):
            url = part.get("image_url") or ""
            return encoded, count.image(inline_data(url if isinstance(url, str) else url["url"]))
        if kind in ("file", "input_file"):
            return encoded, count.pdf(inline_data(part.get("file", part).get("file_data") or ""))
        return encoded, count.text(encoded)


def check_call_name(name: str, path: str) -> None:
    """Reject a call in the history whose tool has a name that no tool can have."""
    pattern = "^[a-zA-Z0-9_-]+$"
    require(re.fullmatch(pattern, name), f"Invalid '{path}.name': string does not match pattern '{pattern}'.")


def inline_data(url: str) -> str:
    """The base64 inside a `data:` URL; empty for any other URL."""
    return url.partition(";base64,")[2]


def refuse_unknown(names: Set[str], path: str = "") -> None:
    """Reject any of these fields, in OpenAI's words."""
    if names:
        raise Rejection(f"Unknown parameter: '{path}{min(names)}'.", code="unknown_parameter")


def usage_of(exchange: Exchange, input_name: str, output_name: str) -> Json:
    """The true usage, under this protocol's names for input and output."""
    prompt, output, receipt = exchange.prompt, exchange.output, exchange.receipt
    details: Json = {"cached_tokens": receipt.read}
    if prompt.model.rules.slots:
        details["cache_write_tokens"] = sum(receipt.written.values())
    return {
        input_name: receipt.tokens,
        f"{input_name}_details": details,
        output_name: output.tokens,
        f"{output_name}_details": {"reasoning_tokens": output.thinking_tokens},
        "total_tokens": receipt.tokens + output.tokens,
    }
