"""At DEBUG the Anthropic SDK logs each body. This keeps ours out, and leaves the application's own calls alone."""

import logging
from contextvars import ContextVar

IS_POSTING = ContextVar("symloop_is_posting", default=False)

logging.getLogger("anthropic._base_client").addFilter(
    lambda record: not (IS_POSTING.get() and str(record.msg).startswith("Request options"))
)
