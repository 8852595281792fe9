"""A whole session as one JSON text, for applications that keep history in their own database."""

from __future__ import annotations

import json
from typing import NamedTuple

from symloop.errors import SessionError, StoreError
from symloop.session.encoding import encode, restore
from symloop.session.records import Record

FORMAT = 1


class PortableSession(NamedTuple):
    """All that a session is made of."""

    id: str
    user: str | None
    ledger_id: str | None
    start: int
    records: list[Record]

    def to_json(self) -> str:
        """The records in the form that a store keeps them in, inside an object that names its format."""
        head = {"symloop_session": FORMAT, "id": self.id, "user": self.user, "ledger_id": self.ledger_id}
        records = b",".join(map(encode, self.records)).decode(errors="surrogatepass")
        text = f'{json.dumps(head)[:-1]}, "start": {self.start}, "records": [{records}]}}'
        return text.encode(errors="backslashreplace").decode()  # Databases refuse half of a surrogate pair.

    @classmethod
    def from_json(cls, text: str | bytes) -> PortableSession:
        """Read what `to_json` wrote. Raises `SessionError` for anything else."""
        if not isinstance(text, str | bytes):
            raise SessionError(
                f"Session.from_json takes the text from to_json(), not a {type(text).__name__}. "
                "If your database has parsed it, pass json.dumps(value)."
            )
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SessionError(f"This is not the whole text from session.to_json(): {error}.") from error
        match document:
            case {"symloop_session": int(version)} if version != FORMAT:
                raise SessionError(f"This session has format {version}, and this symloop reads {FORMAT}. Upgrade it.")
            case {
                "symloop_session": int(),
                "id": str(session_id),
                "user": str() | None as user,
                "ledger_id": str() | None as ledger_id,
                "start": int(start),
                "records": list(records),
            }:
                return cls(session_id, user, ledger_id, start, [_record(*each) for each in enumerate(records)])
        raise SessionError("This JSON is not from session.to_json(). For a message list, use Session.from_messages.")


def _record(number: int, value: object) -> Record:
    try:
        record: object = restore(value)
    except StoreError:
        record = None
    if not isinstance(record, Record):
        raise SessionError(f"Record {number} of this session is damaged, or comes from a newer symloop.")
    return record
