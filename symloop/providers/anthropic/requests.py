"""Request bodies of the Messages API."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterator, Sequence
from typing import Any

from symloop.messages import (
    Block,
    Media,
    Message,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    json_bytes,
    portable_id,
)
from symloop.models import BlockKind, Model
from symloop.providers.anthropic import server_tools
from symloop.providers.anthropic.options import HEADER_BY_OPTION, REFUSED_OPTIONS, check_model_takes
from symloop.providers.calls import arguments_object, parse_json, portable_name
from symloop.providers.head import HeadChange, RequestHead
from symloop.providers.think_tags import NOT_REPLAYED
from symloop.providers.wire import (
    BRIDGE_TEXT,
    Piece,
    RequestTail,
    Wire,
    cache_control,
    checked_options,
    digests,
    members,
    nested,
    ttl_of,
    unpriced,
)

_BREAK_THE_CACHE = ("thinking", "output_config", "tool_choice", "speed")
_FREE_OF_CHARGE = {"speed:standard", "inference_geo:global"}
_TOOL_CHANGE_BETAS = ("mid-conversation-tool-changes-2026-07-01", "inline-tools-2026-09-15")


class MessagesWire(Wire):
    """The Messages API: one piece for each tool, each layer of instructions and each content block.

    A message is left open after its last piece, so that the next one with the same role can continue it.
    """

    def __init__(self, model: Model, request_head: RequestHead) -> None:
        super().__init__(model)
        self._read_options(checked_options(request_head.options, REFUSED_OPTIONS), request_head.has_changes)
        tools = self.fit(request_head.tools)
        self._tool_names = {spec.name for spec in tools}
        self._may_use_container = any(spec.native for spec in tools)
        lead = b'{"model":' + json_bytes(model.id)
        open_tools = lead + b',"tools":['
        if self.adds_search_tool:
            open_tools += json_bytes(server_tools.SEARCH_TOOL) + b","
        self.head = head = list[Piece]()
        for index, spec in enumerate(tools):
            # A deferred tool is outside the prefix, and may not be marked.
            data, mark_at = json_bytes(_tool(spec)), 0 if spec.defer else 1
            before = b"," if index else open_tools
            head.append(Piece("tool", before, data, mark_at=mark_at, label=spec.name, is_deferred=spec.defer))
        lead = b"]" if head else lead
        for index, text in enumerate(request_head.instructions):
            data = json_bytes(_content(Text(text)))
            head.append(Piece("instructions", b"," if index else lead + b',"system":[', data, mark_at=1))
        self._open_messages = (b"]" if head else lead) + b',"messages":['

    def _read_options(self, options: dict[str, Any], has_changes: bool) -> None:
        check_model_takes(options, self.model)
        if "effort" in options:
            options["output_config"] = {**nested(options, "output_config"), "effort": options.pop("effort")}
        headers = {header: str(options.pop(name)) for name, header in HEADER_BY_OPTION.items() if name in options}
        betas = options.pop("betas", [])
        betas = [*([betas] if isinstance(betas, str) else betas), *(_TOOL_CHANGE_BETAS if has_changes else ())]
        self.headers = headers | {"anthropic-beta": ",".join(betas)} if betas else headers
        if "cache_control" in options:
            self.own_automatic = ttl_of(options.pop("cache_control"))
        if "old_bedrock_version" in self.model.rules.quirks:
            options.setdefault("anthropic_version", "bedrock-2023-05-31")
        self.options = options
        self._options = members({name: value for name, value in options.items() if name != "container"})
        self.has_output_schema = "format" in nested(options, "output_config")
        self.settings = digests(options, _BREAK_THE_CACHE)
        self.surcharges = [f"{name}:{options[name]}" for name in ("speed", "inference_geo") if name in options]
        prices = self.model.prices
        if prices and (unknown := set(self.surcharges) - _FREE_OF_CHARGE - prices.surcharges.keys()):
            raise unpriced(min(unknown), self.model)

        match options:
            case {"thinking": {"type": "enabled", "budget_tokens": int(thinking_tokens)}}:
                # The limit must exceed the budget, and lowering the budget would lose the cache.
                self.min_output_tokens = thinking_tokens + 1
            case {"output_config": {"format": _}} | {"tool_choice": {"type": "any" | "tool"}}:
                self.refresh_limits = (1,)  # Zero is refused with these.
            case _:
                self.refresh_limits = (0, 1) if self.model.rules.prewarm else (1,)

    def encode(
        self, message: Message, previous: Message | None, *, stale: bool, sent: Sequence[Message] = ()
    ) -> list[Piece]:
        open_role: str | None = (
            None if previous is None else "system" if HeadChange.in_message(previous) else previous.role
        )
        pieces = []
        for role, piece in self._in_valid_order(message, open_role, stale, sent):
            opening = b'{"role":"%b","content":[' % role.encode()
            lead = b"," if role == open_role else (b"]}," if open_role else self._open_messages) + opening
            pieces.append(piece._replace(lead=lead))
            open_role = role
        return pieces

    def _in_valid_order(
        self, message: Message, open_role: str | None, stale: bool, sent: Sequence[Message]
    ) -> list[tuple[str, Piece]]:
        """The message's pieces with their roles, and whatever the API needs before them."""
        if change := HeadChange.in_message(message):
            own = [] if stale else [("system", piece) for piece in self._change_pieces(change)]
        else:
            own = [(message.role, piece) for piece in self._block_pieces(message, stale)]
        if not own:
            return own
        role, results = own[0][0], sum(piece.kind == "tool_result" for _, piece in own)
        if results < len(own) and not (role == "assistant" and message.origin == self.model.platform):
            closing = map(server_tools.unavailable_result, server_tools.pending_calls(sent, self.model.platform))
            own[results:results] = [("assistant", _markable("other", result)) for result in closing]
        # A system message must follow the user's turn or a server's result, and come before the assistant's.
        if own[0][0] == "system" and open_role in (None, "assistant"):
            own.insert(0, ("user", _markable("user", _content(Text(BRIDGE_TEXT)))))
        elif role == "user" and open_role == "system":
            own.insert(0, ("assistant", _markable("text", _content(Text(BRIDGE_TEXT)))))
        return own

    def _change_pieces(self, change: HeadChange) -> Iterator[Piece]:
        if change.text:
            yield _markable("user", _content(Text(change.text)))
        for name in change.removed:
            yield _markable("user", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}})
        for spec in self.fit_definitions(change.added):
            added = {"type": "tool_definition", "definition": _tool(spec)}
            yield _markable("user", {"type": "tool_addition", "tool": added})

    def _block_pieces(self, message: Message, stale: bool) -> Iterator[Piece]:
        is_ours, blocks = message.origin == self.model.platform, message.blocks
        keeps_thinking = is_ours and not stale
        for index, block in enumerate(blocks):
            match block:
                case ToolResult():
                    yield _result(block)
                case ToolCall():
                    call = parse_json(block.native) if is_ours and block.native else {"type": "tool_use"}
                    made = {"id": portable_id(block.id), "name": portable_name(block.name)}
                    yield _markable("tool_use", call | made | {"input": arguments_object(block)})
                case Text() if block.text.strip():
                    data = _native(block.native) if is_ours and block.native else json_bytes(_content(block))
                    yield Piece("user" if message.role == "user" else "text", b"", data, mark_at=1)
                case Text() if keeps_thinking and _is_between_thinking(blocks, index):
                    # Blank text is refused. But without a block here, the thinking around it would count as edited.
                    yield Piece("text", b"", json_bytes(_content(Text("."))))
                case Media():
                    yield _markable("user", _content(block))._replace(media=(block,))
                case Thinking() if keeps_thinking and block.native != NOT_REPLAYED:
                    yield Piece("thinking", b"", _native(block.native))
                case Opaque() if is_ours:
                    kept = server_tools.without_missing_tools(block.native, self._tool_names) if stale else block.native
                    yield Piece("other", b"", _native(kept))

    def takes_tool_field(self, name: str, value: Any) -> bool:
        return name not in ("async", "output_schema") and not (name == "allowed_callers" and "programmatic" in value)

    def has_pending_provider_call(self, sent: Sequence[Message]) -> bool:
        return bool(server_tools.pending_calls(sent, self.model.platform))

    def marker(self, ttl: str) -> bytes:
        return cache_control(ttl)

    def tail(self, tail: RequestTail) -> bytes:
        return b']}]%b%b%b,"max_tokens":%d%b}' % (
            self._options,
            members(self._container(tail.sent)),
            cache_control(tail.automatic) if tail.automatic else b"",
            tail.output_tokens,
            b',"stream":true' if tail.streamed else b"",
        )

    def _container(self, sent: Sequence[Message]) -> dict[str, Any]:
        """A request that does not name the conversation's container gets a new one, and loses its files."""
        asked, latest = self.options.get("container"), None
        if self._may_use_container:
            ours = (message for message in reversed(sent) if message.origin == self.model.platform)
            latest = next((message.container for message in ours if message.container), None)
        if latest and latest not in self.lessons.expired_containers and not isinstance(asked, str):
            asked = {"id": latest, **asked} if asked else latest
        return {"container": asked} if asked else {}


def _tool(spec: ToolSpec) -> dict[str, Any]:
    flags = {"strict": spec.strict, "defer_loading": spec.defer}
    described = {"description": spec.description} if spec.description else {}
    definition = spec.native or {"name": spec.name, **described, "input_schema": spec.schema, **spec.provider_fields}
    return {**definition, **{name: True for name, is_set in flags.items() if is_set}}


def _result(result: ToolResult) -> Piece:
    parts = [part for part in result.content if isinstance(part, Media) or part.text.strip()]
    content = parts[0].text if len(parts) == 1 and isinstance(parts[0], Text) else [_content(part) for part in parts]
    block: dict[str, Any] = {"type": "tool_result", "tool_use_id": portable_id(result.call_id), "content": content}
    if result.is_error:
        block |= {"content": content or "The tool failed.", "is_error": True}  # An error may not be empty.
    media = [part for part in parts if isinstance(part, Media)]
    return Piece("tool_result", b"", json_bytes(block), mark_at=1, media=media)


def _is_between_thinking(blocks: Sequence[Block], index: int) -> bool:
    return 0 < index < len(blocks) - 1 and all(isinstance(blocks[index + step], Thinking) for step in (-1, 1))


def _markable(kind: BlockKind, block: dict[str, Any]) -> Piece:
    return Piece(kind, b"", json_bytes(block), mark_at=1)


def _native(native: str) -> bytes:
    return native.encode(errors="replace")


def _content(part: Text | Media) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    source = {"type": "base64", "media_type": part.media_type, "data": b64encode(part.data).decode()}
    return {"type": "image" if part.is_image else "document", "source": source}
