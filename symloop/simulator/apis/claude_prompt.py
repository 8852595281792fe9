"""Reading a Messages request into a prompt: what counts, and which changes lose the cache."""

from __future__ import annotations

from collections.abc import Hashable, Set

from symloop.simulator.apis import claude_checks as checks
from symloop.simulator.apis.base import as_parts, require, text_of, without
from symloop.simulator.apis.claude_images import check_images
from symloop.simulator.apis.claude_server_tools import open_calls
from symloop.simulator.apis.claude_thinking import THINKING, ThinkingSignatures
from symloop.simulator.apis.claude_traits import traits_of
from symloop.simulator.prompt import CALL_TOKENS, Prompt
from symloop.simulator.wire import Json, Rejection, compact

_WEB_TOOLS = ("web_search", "web_fetch")


class ClaudeReader:
    """Checks one Messages request, and adds its blocks to the prompt."""

    def __init__(self, body: Json, prompt: Prompt) -> None:
        self._body = body
        self._prompt = prompt
        self._declared = {tool.get("name") for tool in body.get("tools") or ()}
        self._has_images = False
        self._has_citations = False

    def read(self, paused_texts: Set[int], settings_keep_system: bool) -> None:
        body, prompt, traits = self._body, self._prompt, traits_of(self._prompt.model.id)
        tools, system = body.get("tools") or [], as_parts(body.get("system") or None)
        checks.check_settings(body, prompt, traits)
        checks.check_tools(tools)
        checks.check_blocks(system, "system", "system")
        turns = checks.merged_messages(body["messages"])
        checks.check_order(turns, traits, paused_texts)
        check_images(body["messages"], prompt.model.rules.context_window)
        prompt.open_provider_calls = open_calls(turns)
        signatures = ThinkingSignatures(body, turns, traits)
        unseen, prompt.sign = signatures.unseen(), signatures.sign

        web_tools = self._add_tools(tools)
        system_start, config = len(prompt), body.get("output_config") or {}
        schema = compact(config["format"]) if config.get("format") else ""
        prompt.depend_on((web_tools, body.get("speed") == "fast", schema), tokens=prompt.count.text(schema))
        for block in system:
            self._add(block)
        messages_start = len(prompt)
        for turn in turns:
            prompt.turn(turn.role)
            for block in turn.blocks:
                if id(block) in unseen:
                    prompt.skip()
                    continue
                self._add(block)
                if turn.role == "user" and block["type"] == "text":
                    prompt.request.prompt = block["text"]

        thinking, choice = body.get("thinking") or {}, body.get("tool_choice") or {"type": "auto"}
        effort = thinking.get("type"), thinking.get("budget_tokens"), config.get("effort") or "high"
        calling = choice["type"], choice.get("name"), bool(choice.get("disable_parallel_tool_use"))
        prompt.depend_on(effort, since=messages_start if settings_keep_system else 0)
        prompt.depend_on(self._has_citations, since=system_start)
        prompt.depend_on((calling, self._has_images), since=messages_start)
        if body.get("cache_control"):
            prompt.automatic = checks.ttl_of(body["cache_control"], prompt)
        checks.check_markers(prompt)

    def _add_tools(self, tools: list[Json]) -> list[Json]:
        """Returns the web tools, which the provider explains with the instructions."""
        web_tools = []
        for tool in tools:
            definition = without(tool, "cache_control")
            self._prompt.request.tools.append(tool.get("name") or tool["type"])
            if (tool.get("type") or "").startswith(_WEB_TOOLS):
                web_tools.append(definition)
                self._prompt.skip()
            elif tool.get("defer_loading"):
                self._prompt.deferred_tokens[tool["name"]] = self._prompt.count.text(compact(definition))
                self._prompt.skip()
            else:
                self._prompt.add_text(compact(definition))
            self._mark(tool)
        return web_tools

    def _add(self, block: Json) -> None:
        kind = block["type"]
        self._prompt.add(*self._measure(block), kind if kind in ("tool_use", "tool_result") else None)
        if kind not in THINKING:
            self._prompt.boundaries.append(len(self._prompt) - 1)
            self._mark(block)

    def _mark(self, block: Json) -> None:
        if block.get("cache_control") is not None:
            self._prompt.mark(checks.ttl_of(block["cache_control"], self._prompt))

    def _measure(self, block: Json) -> tuple[Hashable, int]:
        """What the cache compares, and the tokens."""
        kind, count = block["type"], self._prompt.count
        if kind == "text":
            return block["text"], count.text(block["text"])
        if kind == "tool_use":
            call = block["name"] + compact(block["input"])
            return (block["id"], call), CALL_TOKENS + count.text(call)
        if kind == "tool_result":
            parts = as_parts(block.get("content"))
            self._prompt.request.results.append(text_of(parts))
            content, tokens = [block["tool_use_id"], bool(block.get("is_error"))], CALL_TOKENS
            for part_content, part_tokens in map(self._measure, parts):
                content.append(part_content)
                tokens += part_tokens
            return tuple(content), tokens
        if kind == "thinking":
            return (kind, block["thinking"]), count.text(block["thinking"])
        encoded = compact(without(block, "cache_control"))
        if kind == "tool_search_tool_result":
            return encoded, count.text(encoded) + sum(map(self._load, block["content"].get("tool_references", ())))
        if kind == "tool_reference":
            return encoded, count.text(encoded) + self._load(block)
        if kind in ("tool_addition", "tool_removal"):
            self._change_tools(block)
        if kind == "image":
            self._has_images = True
            return encoded, count.image(block["source"].get("data"))
        if kind == "document":
            source = block["source"]
            self._has_citations |= bool((block.get("citations") or {}).get("enabled"))
            if source["type"] == "text":
                return encoded, count.text(source["data"])
            if source["type"] != "content":
                return encoded, count.pdf(source.get("data"))
        return encoded, count.text(encoded)

    def _load(self, reference: Json) -> int:
        """The tokens of the definition that the provider puts in place of a reference to a deferred tool."""
        if (name := reference["tool_name"]) not in self._declared:
            raise Rejection(f"Tool reference '{name}' not found in available tools", code="tool_reference_unresolved")
        return self._prompt.deferred_tokens.pop(name, 0)

    def _change_tools(self, block: Json) -> None:
        request, tool = self._prompt.request, block["tool"]
        betas = f"{request.headers.get('anthropic-beta')} {self._body.get('anthropic_beta')}"
        beta = "inline-tools" if "definition" in tool else "mid-conversation-tool-changes"
        require(beta in betas, f"`{block['type']}` blocks need the beta {beta}.")
        if "definition" in tool:
            checks.check_tools([tool["definition"]])
            self._declared.add(tool["definition"]["name"])
        name = tool.get("definition", tool)["name"]
        require(name in self._declared, f"`{block['type']}` names a tool that was never declared: {name}")
        request.tools = [other for other in request.tools if other != name] + [name] * (
            block["type"] == "tool_addition"
        )
