"""Finding sessions, and managing the stored ones."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

from symloop.conversation.journal import writing
from symloop.conversation.live import drop_retained, key_of, live
from symloop.conversation.memory import unload
from symloop.conversation.open_sessions import open_sessions
from symloop.errors import ConfigError, SessionError
from symloop.messages import Message
from symloop.session import GENERATED, Record, Session, decode, generated_id
from symloop.session.history import fork_position, transcript
from symloop.store import SessionInfo, SessionKey, Store, open_store

MAX_ID_CHARS = 256

_lock = threading.Lock()
_objects: WeakValueDictionary[tuple[Store, SessionKey], Session] = WeakValueDictionary()


def find_session(session: Session | str | None, user: str | None, store: Store | None) -> tuple[Session, bool]:
    """This process's one object for the session, and whether the store may have to create it."""
    if user is not None:
        _check_id(user, "user")
    if isinstance(session, Session):
        if user not in (None, session.user):
            raise SessionError(f"Session {session.id!r} belongs to another user.")
        if not session.stored:
            return session, False
        return _object_for(session.id, session.user, store), session.may_be_new
    if session is not None:
        _check_id(session, "session")
        found = _object_for(session, user, store)
        return found, found.may_be_new or _was_chosen_by_caller(session)
    # In memory a session without a name lives only as long as someone refers to it.
    fresh = Session(generated_id(), user, stored=bool(store and store.durable), may_be_new=True)
    if store:
        with _lock:
            _objects[store, key_of(fresh)] = fresh
    return fresh, True


def _object_for(session_id: str, user: str | None, store: Store | None) -> Session:
    if store is None:
        raise ConfigError(
            f'Session {session_id!r} needs somewhere to be kept. Set store="sqlite:///agent.db" (or "memory", or '
            "SYMLOOP_STORE), or go on with session=result.session."
        )
    key = (store, SessionKey(user or "", session_id))
    with _lock:
        session = _objects.get(key)
        if session is None:
            session = _objects[key] = Session(
                session_id, user, stored=True, may_be_new=_was_chosen_by_caller(session_id)
            )
    return session


def _was_chosen_by_caller(session_id: str) -> bool:
    """We never hand out a generated id twice, so an unknown one is lost, not new."""
    return not session_id.startswith(GENERATED)


def _check_id(value: object, what: str) -> None:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS and value.isprintable()):
        raise ConfigError(f"{what}={value!r:.80} must be a string of 1 to {MAX_ID_CHARS} printable characters.")


class Sessions:
    """The sessions in a store. Each method takes an id, or `result.session`."""

    def __init__(self, store: str | Store | None) -> None:
        self._store = None if store is None else open_store(store)

    async def records(self, session: Session | str, *, user: str | None = None) -> list[Record]:
        """The whole log."""
        found, _ = find_session(session, user, self._store)
        if not found.stored:
            return list(found.log)
        records = await self._required_store.read_session(key_of(found))
        if records is None:
            whose = f"of user {found.user!r}" if found.user else "without a user. If it has one, name that user"
            raise SessionError(f"There is no session {found.id!r} {whose}.")
        return [decode(record) for record in records]

    async def get(self, session: Session | str, *, user: str | None = None) -> Session:
        """The session as it is now. It does not wait for a run that is writing to it."""
        found, _ = find_session(session, user, self._store)
        if not found.stored:
            return found
        loaded = Session(found.id, found.user, stored=True)
        loaded.extend(await self.records(found))
        return loaded

    async def transcript(self, session: Session | str, *, user: str | None = None) -> list[Message]:
        """Every message, those that a summary replaced included."""
        return transcript(await self.records(session, user=user))

    async def fork(
        self, session: Session | str, *, at: int | None = None, id: str | None = None, user: str | None = None
    ) -> Session:
        """A new session with the first `at` messages of the transcript. It reads the cache that they left."""
        source, _ = find_session(session, user, self._store)
        log = await self.records(source)
        log = log[: fork_position(log, at)]
        fork, _ = find_session(id, source.user, self._store)
        async with writing(fork, self._store or open_store("memory"), agent="", create=True, wait_s=0):
            if fork.length:
                raise SessionError(f"Session {fork.id!r} exists already. Choose another id for the fork.")
            fork.extend(log)
        return fork

    async def delete(self, session: Session | str, *, user: str | None = None) -> bool:
        """Remove the session's text for good. Its charges stay in the ledger."""
        found, _ = find_session(session, user, self._store)
        await self._forget(key_of(found).__eq__)
        return await self._required_store.delete_session(key_of(found))

    async def delete_user(self, user: str) -> int:
        """Remove all of a user's sessions and preferences, and count the sessions. Their charges stay in the ledger."""
        _check_id(user, "user")
        await self._forget(lambda key: key.owner == user)
        return await self._required_store.delete_user(user)

    async def delete_older_than(self, seconds: float, *, user: str | None = None) -> int:
        """Remove the sessions that nobody has written to for so long, and count them."""
        store = self._required_store
        deleted = await store.delete_sessions(older_than_s=seconds, owner=user)
        with _lock:
            loaded = [
                key for (its_store, key), each in _objects.items() if deleted and its_store is store and each.length
            ]
        await self._forget({key for key in loaded if await store.session_info(key) is None}.__contains__)
        return deleted

    async def stop_keeping_open(self) -> None:
        """End the keep-alives of all sessions that `keep_open=True` keeps open on this store."""
        await open_sessions.close(self._store or open_store("memory"), lambda key: True)

    async def list(self, *, user: str | None = None, limit: int = 100) -> Sequence[SessionInfo]:
        """The most recently used sessions: everyone's, or one user's."""
        return await self._required_store.list_sessions(user, limit=limit)

    async def _forget(self, is_meant: Callable[[SessionKey], bool]) -> None:
        """Let go of all that this process keeps of these sessions."""
        store = self._required_store
        await open_sessions.close(store, is_meant)
        unload(store, is_meant)
        drop_retained(store, is_meant)
        with _lock:
            dropped = [_objects.pop(key, None) for key in list(_objects) if key[0] is store and is_meant(key[1])]
        for session in filter(None, dropped):
            await live(session).stop_keeping_alive()

    @property
    def _required_store(self) -> Store:
        if self._store is None:
            raise ConfigError('There is no store. Set store="sqlite:///agent.db" or SYMLOOP_STORE.')
        return self._store
