"""What each error of a provider means, as one table. The first row that matches decides.

Status codes say little: a 400 can mean an empty account, a full context window or a bad image. So most rows match the
error's code or its wording. `symloop.errors.register_error` puts a user's rows ahead of these.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import StrEnum
from typing import Literal, NamedTuple


class ErrorCause(StrEnum):
    """What is at fault in a failed call, which decides what can be done about it."""

    PASSING = "passing"
    """An overload, a rate limit or a broken connection. The same request may work later."""
    ACCOUNT = "account"
    """The key, the credit, a spend limit, or access to the model. Another model or account may work."""
    MODEL = "model"
    """The model wrote something that its own server could not accept. It may do better next time."""
    SAFETY = "safety"
    """The provider has stopped the agent. Nothing may be retried or run, on this model or on another."""
    OVERFLOW = "overflow"
    """The request does not fit the context window, or has too many bytes."""
    HISTORY = "history"
    """The provider will not take a part of the conversation. Without that part, the request may work."""
    REQUEST = "request"
    """A setting or a tool definition is wrong, or the provider gave no reason that we know."""


RejectedKind = Literal[
    "image", "document", "media", "thinking", "text", "filtered", "tool_call", "provider_block", "container"
]
"""`media` is an image or a document, `filtered` is whatever a content filter objects to, and `provider_block` is a
block of one of the provider's own tools."""


class ErrorRow(NamedTuple):
    """A row matches an error that meets each of the conditions that it has."""

    cause: ErrorCause
    codes: Collection[str] = ()
    """The error's type or code must be one of these."""
    message: str = ""
    """A regular expression that must be found in the error, in any case."""
    statuses: Collection[int] = ()
    """An error inside a reply that had begun has status 200, unless it names another."""
    rejected: RejectedKind | None = None

    def matches(self, status: int, labels: Collection[str], text: str) -> bool:
        """Whether an error with this status, these types or codes, and this text is of this row's kind."""
        return (
            (not self.statuses or status in self.statuses)
            and (not self.codes or any(label in self.codes for label in labels))
            and (not self.message or re.search(self.message, text, re.IGNORECASE) is not None)
        )


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


def _history(rejected: RejectedKind, *patterns: str, statuses: Collection[int] = (400, 413, 422)) -> ErrorRow:
    return ErrorRow(ErrorCause.HISTORY, message=_any_of(*patterns), statuses=statuses, rejected=rejected)


_BAD_REQUEST = (400, 413, 422)
# Local servers report a full window as their own failure, or after the reply has begun.
_MAY_OVERFLOW = (*_BAD_REQUEST, 200, 500)
_IMAGE_CODES = (
    *("invalid_image", "invalid_image_format", "invalid_base64_image", "invalid_image_url", "invalid_image_mode"),
    *("image_too_large", "image_too_small", "image_parse_error", "image_content_policy_violation"),
    *("image_file_too_large", "unsupported_image_media_type", "empty_image_file", "failed_to_download_image"),
    *("image_file_not_found", "image_dimensions_too_large"),
)
_FILTER_CODES = (
    *("content_filter", "content_policy_violation", "invalid_prompt", "bio_policy", "cyber_policy"),
    *("data_inspection_failed", "DataInspectionFailed"),
)
_ACCOUNT_CODES = (
    *("insufficient_quota", "billing_hard_limit_reached", "billing_not_active", "billing_error"),
    *("enforced_spend_limit_reached", "contract_spend_limit_reached", "linked_organization_spend_limit_reached"),
    *("exceeded_current_quota_error", "linked_billing_required", "organization_on_hold", "account_deactivated"),
    *("data_residency_mismatch", "inference_geo_required", "model_not_found", "model_decommissioned"),
)

BUILT_IN_ROWS = (
    ErrorRow(ErrorCause.SAFETY, codes=("misalignment_policy_violation",)),
    ErrorRow(ErrorCause.SAFETY, message="misalignment_policy_violation"),  # As a gateway passes it on.
    ErrorRow(ErrorCause.ACCOUNT, codes=_ACCOUNT_CODES),
    ErrorRow(
        ErrorCause.ACCOUNT,
        message=_any_of(
            r"credit balance|(insufficient|not enough|out of|no more) (account )?(balance|credit|funds)|arrearage",
            r"(spend|spending|billing) (hard )?(limit|cap)|reached your .{0,30}usage limit|余额不足",
            r"account is not active",
        ),
    ),
    ErrorRow(ErrorCause.PASSING, statuses=(429,)),
    ErrorRow(
        ErrorCause.ACCOUNT,
        message=_any_of(
            r"usage limit|exceeded your current quota|data.retention|budget has been exceeded|exceededbudget",
            r"over budget|billing details|payment (method|required)|good standing|subscription (has )?expired",
            r"(organization|account|workspace) (has been|is) (disabled|suspended|deactivated|not active|inactive)",
            r"api.key (is )?(not valid|invalid|expired)|(invalid|incorrect) api.key|location is not supported",
            r"(have|has no) access to (the|this) model|model identifier is invalid|not a valid model",
        ),
        statuses=(200, 400),
    ),
    ErrorRow(ErrorCause.MODEL, codes=("tool_use_failed", "json_validate_failed", "output_parse_failed")),
    ErrorRow(
        ErrorCause.MODEL,
        message=_any_of(
            r"failed_generation|failed to (call a function|parse tool call)|error parsing tool call",
            r"tool call validation failed|malformed_function_call|model produced invalid|schema_enforcement_failed",
            r"output blocked by content filter",
        ),
    ),
    ErrorRow(ErrorCause.HISTORY, codes=_IMAGE_CODES, rejected="image"),
    ErrorRow(ErrorCause.HISTORY, codes=_FILTER_CODES, rejected="filtered"),
    ErrorRow(ErrorCause.HISTORY, codes=("document_text_limit_exceeded",), rejected="document"),
    ErrorRow(ErrorCause.HISTORY, codes=("media_processing_failed", "media_download_failed"), rejected="media"),
    ErrorRow(ErrorCause.HISTORY, codes=("invalid_encrypted_content",), rejected="thinking"),
    ErrorRow(ErrorCause.HISTORY, codes=("tool_reference_unresolved",), rejected="provider_block"),
    # These name a tool's definition or a setting, whose own words could otherwise match a row below.
    ErrorRow(
        ErrorCause.REQUEST,
        message=r"\btools[.\[]\d|invalid (json )?schema|function_declar|cache_control|prompt_cache|thinking\.type",
        statuses=_BAD_REQUEST,
    ),
    ErrorRow(
        ErrorCause.OVERFLOW,
        message=_any_of(
            r"context[ _-]?(length|window|size|limit|overflow)|exceeds the (available )?context|\bn_ctx\b",
            r"\b(prompt|input|request|messages?|conversation)( is| are| was)? too (long|large)",
            r"max(imum)?[ _](allowed )?(prompt|input|sequence|seq|model)[ _](len|tokens)|input token count",
            r"reduce the (length|size) of|range of input length|max_new_tokens.{0,3} must be <=|上下文|超长",
        ),
        statuses=_MAY_OVERFLOW,
    ),
    ErrorRow(ErrorCause.REQUEST, message=r"(output|completion) tokens|max_\w*tokens", statuses=_BAD_REQUEST),
    # A server's own trouble can speak of tokens and limits too.
    ErrorRow(
        ErrorCause.PASSING,
        message=_any_of(
            r"rate.?limit|per min|please wait|try again in|deadline|timed? ?out|retries|concurren",
            r"(access|auth\w*|bearer|refresh|session|security|identity)[ _]token|credential",
        ),
        statuses=(200, 500),
    ),
    ErrorRow(
        ErrorCause.OVERFLOW,
        message=_any_of(
            r"tokens?[ _]limit|too many (input |prompt |total )*tokens|tokens?\b.{0,60}(exceed|> ?\d|too (long|large))",
            r"(exceed|longer than|more than|greater than).{0,60}\btokens?\b|超[过出].{0,20}(长度|token)",
        ),
        statuses=_MAY_OVERFLOW,
    ),
    _history("image", r"(?<![a-z])images?(?![a-z])|multimodal|vision model"),
    _history("image", r"support image input|image input is not supported", statuses=(200, 404, 500)),
    _history("document", r"(?<![a-z])(pdf|document)s?(?![a-z])"),
    _history("media", r"(?<![a-z])(media|file)s?(?![a-z])"),
    ErrorRow(
        ErrorCause.OVERFLOW,
        message=r"(prompt|input) length|string too long|(prompt|input|text).{0,40}exceed.{0,40}(length|limit|size)",
        statuses=_BAD_REQUEST,
    ),
    ErrorRow(ErrorCause.OVERFLOW, statuses=(413,)),
    _history(
        "filtered",
        r"content exists risk|content.{0,12}(filter|polic|moderation)|(inappropriate|sensitive|unsafe) content",
        r"was flagged|high risk|prohibited.content|usage polic|敏感",
        statuses=(*_BAD_REQUEST, 200, 403, 451),
    ),
    _history("container", r"container.{0,80}(expired|not found|does not exist|no longer)", statuses=(400, 404, 410)),
    _history(
        "provider_block",
        r"server_tool_use|srvtoolu_|[a-z]_tool_result|search_result|tool.reference|container_id is required",
    ),
    _history(
        "thinking",
        r"signature|thinking.{0,40}block|encrypted.content|reasoning_content|reasoning.{0,3} item|\brs_\w+",
        statuses=(*_BAD_REQUEST, 404),
    ),
    _history("text", r"text content blocks must|(text|content).{0,60}(is blank|non-empty|(not|cannot) be empty)"),
    _history("tool_call", r"tool_use|tool_result|tool.calls?\b|tool_call_id|function.call|call_id"),
    ErrorRow(ErrorCause.REQUEST, statuses=_BAD_REQUEST),
    ErrorRow(ErrorCause.PASSING, statuses=(200, 408, 409, 425, 498, 499, *range(500, 600))),
    ErrorRow(ErrorCause.ACCOUNT),
)

user_rows: list[ErrorRow] = []
"""Newest first."""


def row_for(status: int, labels: Collection[str], text: str) -> ErrorRow:
    """The row that says what this error means."""
    return next(row for row in (*user_rows, *BUILT_IN_ROWS) if row.matches(status, labels, text))
