"""A conversation as the message list of a provider's API, in both directions.

Each format has a module that reads one of its messages and writes one of ours. Reading loses details, such as cache
markers, key order and the ids of items. So an imported turn keeps its original JSON, in `Message.source`, wherever
writing it again would not give the same.
"""

from symloop.session.formats.convert import HistoryError, MessageFormat, messages_in_format, records_from_messages

__all__ = ["HistoryError", "MessageFormat", "messages_in_format", "records_from_messages"]
