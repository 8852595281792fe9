"""Request, then session, then user, then global."""

import itertools

from symloop import Preferences
from tests.kit import looks_up
from tests.server.kit import ADMIN, GLOBAL, SETTINGS, as_user, in_process, on
from tests.server.served import Plain

TALK = "/api/sessions/talk/prompt-caching"
LEVELS = ("request", "session", "user", "global")
STATES = (None, True, False)


def ttls(request):
    return {ttl for _, ttl in request.markers} | ({request.automatic} - {None})


def first_set(states, start):
    chosen = [(state, level) for state, level in zip(states[start:], LEVELS[start:], strict=True) if state is not None]
    enabled, source = chosen[0] if chosen else (True, "global")
    return {"enabled": enabled, "source": source}


async def test_every_combination_reaches_the_provider_on_every_iteration(site, sim):
    sim.script = looks_up(2)
    for number, states in enumerate(itertools.product(STATES, repeat=4)):
        request, session, user, everyone = states
        name, path = f"user-{number}", ("/v1/messages", "/v1/chat/completions")[number % 2]
        await site.ask("Hello", model="shop", session="talk", user=name)
        await site.put(GLOBAL, json={"enabled": everyone}, headers=ADMIN)
        await site.put(SETTINGS, json={"prompt_caching_enabled": user}, headers=as_user(name))
        stored = (await site.put(TALK, json={"enabled": session}, headers=as_user(name))).json()
        sim.requests.clear()
        fields = {"path": path, "prompt_caching_enabled": request}
        reply = (await site.ask("Again", model="shop", session="talk", user=name, **fields)).json()
        is_on = first_set(states, 0)["enabled"]
        assert reply["symloop"]["prompt_caching"] == first_set(states, 0), states
        assert [b"cache_control" in each.raw for each in sim.requests] == [is_on] * 3, states
        cached = [round((each.read_tokens + each.write_tokens) / each.input_tokens, 2) for each in sim.requests]
        assert cached == [is_on] * 3, states
        assert not any(b"prompt_caching" in each.raw for each in sim.requests)
        overrides = {"session_override": session, "user_override": user, "global_default": everyone is not False}
        assert stored.items() >= (first_set(states, 1) | overrides | {"inherited": first_set(states, 2)}).items(), (
            states
        )
        assert (await site.get(TALK, headers=as_user(name))).json() == stored


async def test_a_requests_override_lasts_for_that_request(site, sim):
    await site.ask("One?", session="talk", prompt_caching_enabled=False)
    await site.ask("Two?", session="talk")
    assert [bool(ttls(request)) for request in sim.requests] == [False, True]


async def test_each_level_can_name_a_strategy_and_a_ttl(site, sim):
    await site.ask("Hello", session="talk")

    async def sent(**fields):
        (await site.ask("Hello", session="talk", **fields)).raise_for_status()
        return bool(sim.requests[-1].automatic), ttls(sim.requests[-1])

    await site.put(GLOBAL, json={"strategy": "automatic", "ttl": "1h"}, headers=ADMIN)
    assert await sent() == (True, {"1h"})
    await site.put(SETTINGS, json={"prompt_caching_strategy": "ladder"}, headers=as_user())
    assert await sent() == (False, {"1h"})
    await site.put(TALK, json={"ttl": "5m"}, headers=as_user())
    assert await sent() == (False, {"5m"})
    assert await sent(prompt_caching_strategy="automatic", prompt_caching_ttl="1h") == (True, {"1h"})


async def test_absent_keeps_null_clears_and_a_bad_value_changes_nothing(site):
    async def put(**fields):
        await site.put(
            SETTINGS, json={f"prompt_caching_{name}": each for name, each in fields.items()}, headers=as_user()
        )
        own = (await site.get(SETTINGS, headers=as_user())).json()
        return own["prompt_caching_enabled"], own["prompt_caching_ttl"]

    assert await put() == (None, None)
    assert await put(enabled=False) == await put() == (False, None)
    assert await put(ttl="1h") == (False, "1h")
    assert await put(enabled=None) == (None, "1h")
    assert await put(strategy="off") == (False, "1h")
    assert await put(enabled=True) == (True, "1h")
    for bad in ({"enabled": 0}, {"strategy": "os:system"}, {"ttl": "soon"}, {"enable": False}, [], None):
        assert (await site.put(SETTINGS, json=bad, headers=as_user())).status_code == 400
    assert await put() == (True, "1h")


async def test_what_was_read_can_be_changed_and_put_back(site):
    for path, headers, field in ((GLOBAL, ADMIN, "enabled"), (SETTINGS, as_user(), "prompt_caching_enabled")):
        changed = (await site.get(path, headers=headers)).json() | {field: False}
        assert (await site.put(path, json=changed, headers=headers)).json() == changed


async def test_a_sessions_override_is_inherit_on_or_off_under_any_of_its_names(site):
    await site.ask("Hello", session="talk")
    for field in ("enabled", "prompt_caching_enabled", "session_override"):
        for value, stored in (("on", True), ("off", False), ("inherit", None), (False, False), (None, None)):
            answer = (await site.put(TALK, json={field: value}, headers=as_user())).json()
            assert answer["session_override"] is stored
    # What was read has the inherited value in `enabled`, which must not become an override.
    for bad in (
        answer,
        {"enabled": "no"},
        {"enabled": 1},
        {"enabled": []},
        {"enabled": True, "session_override": None},
    ):
        assert (await site.put(TALK, json=bad, headers=as_user())).status_code == 400
    assert (await site.get(TALK, headers=as_user())).json() == answer


async def test_the_global_default_starts_on_and_is_the_librarys_own(site):
    preferences = Preferences(site.app.state.service.store)
    assert (await site.get(GLOBAL, headers=ADMIN)).json()["enabled"] is True
    await preferences.set("off")
    assert (await site.get(GLOBAL, headers=ADMIN)).json()["enabled"] is False
    await site.put(GLOBAL, content=b'{"enabled": true}', headers=ADMIN)  # With no content type, as from curl.
    assert (await preferences.get()).to_json() == {"enabled": True}


async def test_a_client_cannot_turn_on_what_the_agent_turned_off(sim):
    async with in_process(sim, on(sim, Plain, cache=False)) as site:
        await site.put(SETTINGS, json={"enabled": True}, headers=as_user())
        await site.ask("Hello", session="talk", prompt_caching_enabled=True)
        assert (await site.get(TALK, headers=as_user())).json()["source"] == "agent"
    assert ttls(sim.requests[0]) == set()


async def test_a_ttl_that_no_served_model_has_is_neither_offered_nor_saved(site):
    await site.ask("Hello", session="talk")
    for path, headers in ((GLOBAL, ADMIN), (SETTINGS, as_user()), ("/api/sessions/talk/prompt-caching", as_user())):
        response = await site.put(path, json={"ttl": "12h"}, headers=headers)
        assert response.status_code == 400 and "5m or 1h" in response.text
    assert (await site.get(SETTINGS, headers=as_user())).json()["ttls"] == ["5m", "1h"]
