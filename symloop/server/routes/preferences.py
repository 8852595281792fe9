"""Caching preferences of the installation, of a user and of a session."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator

from symloop.cache import CachePolicy, resolve_policy, strategy_names
from symloop.preferences import Preferences
from symloop.server.client_request import describe_policy
from symloop.server.problems import Problem, parse_body
from symloop.server.routes.access import ADMIN_ONLY, AsUser, SessionId, TheService, UserBody
from symloop.server.routes.shapes import Json
from symloop.server.service import Service
from symloop.store import SessionInfo, SessionKey

_UNSET = CachePolicy()
_SWITCH = {"inherit": None, "on": True, "off": False}

router = APIRouter(prefix="/api")


class Change(BaseModel):
    """An absent field keeps its value, and null clears it. Each is known with or without `prompt_caching_`."""

    model_config = ConfigDict(
        strict=True, extra="forbid", alias_generator=lambda name: f"prompt_caching_{name}", validate_by_name=True
    )

    enabled: bool | None = None
    strategy: str | None = None
    ttl: str | None = None


class SettingsChange(Change):
    """A client may put back all that it read. These parts of that cannot be set."""

    user: object = Field(None, exclude=True)
    inherited: object = Field(None, exclude=True)
    strategies: object = Field(None, exclude=True)
    ttls: object = Field(None, exclude=True)


class SessionChange(Change):
    """A change to a session's preference. The switch may also be inherit, on or off."""

    enabled: bool | None = Field(None, validation_alias=AliasChoices("prompt_caching_enabled", "session_override"))

    @field_validator("enabled", mode="before")
    @classmethod
    def _from_word(cls, value: object) -> object:
        return _SWITCH.get(value, value) if isinstance(value, str) else value


def _fields(shape: type[Change], body: bytes, service: Service) -> Json:
    change, ttls = parse_body(shape, body), service.ttls
    if change.ttl is not None and change.ttl not in ttls:
        way_out = f"Use {' or '.join(ttls)}" if ttls else "Leave it unset"
        raise Problem(400, f"ttl: No model of this server keeps a cache entry for {change.ttl!r:.40}. {way_out}.")
    return change.model_dump(exclude_unset=True)


@router.get("/settings/prompt-caching", dependencies=ADMIN_ONLY)
async def global_preference(service: TheService) -> Json:
    """The preference that applies where no user or session has one."""
    own = await Preferences(service.store).get()
    return {"enabled": not own.turns_off, "strategy": own.strategy, "ttl": own.ttl, **_offered(service)}


@router.put("/settings/prompt-caching", dependencies=ADMIN_ONLY)
async def set_global_preference(request: Request, service: TheService) -> Json:
    """Change the global preference."""
    await Preferences(service.store).update(_fields(SettingsChange, await request.body(), service))
    return await global_preference(service)


@router.get("/user/settings")
async def user_settings(user: AsUser, service: TheService) -> Json:
    """The user's preference, and what applies without it."""
    preferences = Preferences(service.store)
    own = await preferences.get(user=user.id)
    return {
        "user": user.id,
        "prompt_caching_enabled": _override(own),
        "prompt_caching_strategy": own.strategy,
        "prompt_caching_ttl": own.ttl,
        "inherited": _decision(store=await preferences.get()),
        **_offered(service),
    }


@router.put("/user/settings")
async def set_user_settings(user: AsUser, body: UserBody, service: TheService) -> Json:
    """Change the user's preference."""
    await Preferences(service.store).update(_fields(SettingsChange, body, service), user=user.id)
    return await user_settings(user, service)


@router.get("/sessions/{session_id:path}/prompt-caching", response_model=None)
async def session_preference(session_id: SessionId, user: AsUser, service: TheService) -> Json | Response:
    """Whether a session is cached, and which level decided that."""
    info = await service.store.session_info(SessionKey(user.id, session_id))
    return await _describe(service, info) if info else Response(status_code=204)


@router.put("/sessions/{session_id:path}/prompt-caching", response_model=None)
async def set_session_preference(
    session_id: SessionId, user: AsUser, body: UserBody, service: TheService
) -> Json | Response:
    """Change a session's preference."""
    fields = _fields(SessionChange, body, service)
    if await service.store.session_info(SessionKey(user.id, session_id)):
        await Preferences(service.store).update(fields, user=user.id, session=session_id)
    return await session_preference(session_id, user, service)


async def _describe(service: Service, info: SessionInfo) -> Json:
    preferences, (user, session_id) = Preferences(service.store), info.key
    own = await preferences.get(user=user, session=session_id)
    agent = service.agents.by_name.get(info.agent)
    above = {
        "user": await preferences.get(user=user),
        "store": await preferences.get(),
        "agent": agent.compiled.policy if agent else _UNSET,
    }
    return {
        **_decision(session=own, **above),
        "session_override": _override(own),
        "user_override": _override(above["user"]),
        "global_default": not above["store"].turns_off,
        "inherited": _decision(**above),
        "strategy": own.strategy,
        "ttl": own.ttl,
    }


def _decision(**levels: CachePolicy) -> Json:
    return describe_policy(resolve_policy(**levels))


def _override(level: CachePolicy) -> bool | None:
    return False if level.turns_off else level.enabled


def _offered(service: Service) -> Json:
    return {"strategies": [name for name in strategy_names() if name != "off"], "ttls": service.ttls}
