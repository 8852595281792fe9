"""A session in use: its lease and unsaved records, its encoded request, and the model calls that extend it."""

from symloop.conversation.conversation import Conversation, Dispatcher
from symloop.conversation.journal import Journal, writing
from symloop.conversation.keep_alive import keep_alive_during_tools, keep_alive_until_next_run, kept_open
from symloop.conversation.live import live, retain
from symloop.conversation.memory import keep_loaded, session_bytes
from symloop.conversation.models import ModelList
from symloop.conversation.open_sessions import open_sessions
from symloop.conversation.replies import records_of
from symloop.conversation.request import CallSpec, SessionBody, SessionRequest
from symloop.conversation.sessions import MAX_ID_CHARS, Sessions, find_session
from symloop.conversation.toolbox import Toolbox
from symloop.session import GENERATED

__all__ = [
    "GENERATED",
    "MAX_ID_CHARS",
    "CallSpec",
    "Conversation",
    "Dispatcher",
    "Journal",
    "ModelList",
    "SessionBody",
    "SessionRequest",
    "Sessions",
    "Toolbox",
    "find_session",
    "keep_alive_during_tools",
    "keep_alive_until_next_run",
    "keep_loaded",
    "kept_open",
    "live",
    "open_sessions",
    "records_of",
    "retain",
    "session_bytes",
    "writing",
]
