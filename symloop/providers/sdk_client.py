"""Finding or making the SDK's client for a provider, and posting ready bytes through it."""

from __future__ import annotations

import asyncio
import functools
import hashlib
import importlib
import inspect
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from symloop.errors import ConfigError, ProviderError, SymloopError
from symloop.messages import json_bytes
from symloop.providers.base import Provider, WireRequest
from symloop.providers.connections import UsersClient, http_client, shared_pool, strip_keys
from symloop.providers.failures import error_from_exception, failed_before_sending, not_prepared

NO_CONVERSE = (
    "Bedrock's Converse API is out of scope. For Claude on Bedrock, "
    "use symloop.providers.Anthropic(ID, anthropic.AsyncAnthropicBedrock())."
)
# The SDKs insist on a key, and a local server ignores it.
_NO_KEY = "none"

# At DEBUG the Anthropic SDK logs each request's body. This drops its debug records during our calls only.
_is_calling = ContextVar("symloop_is_calling", default=False)
logging.getLogger("anthropic._base_client").addFilter(
    lambda record: record.levelno > logging.DEBUG or not _is_calling.get()
)
_users_clients: WeakKeyDictionary[object, UsersClient] = WeakKeyDictionary()


class OnSdkClient(Provider):
    """The half of a provider that knows its SDK's client. The two SDKs share a generator, and so share this."""

    sdk_name: ClassVar[str]
    client_name: ClassVar[str]
    environment_prefix: ClassVar[str]
    default_url: ClassVar[str]
    body_editing_clients: ClassVar[Collection[str]] = ()
    """The SDK's clients that move the model into the URL or add fields, and so need the body as a dict."""
    stream_idle_s: ClassVar[float | None] = None
    """How long a stream may be silent, where the SDK allows it less time than a whole reply."""

    def __init__(self, client: Any, *, base_url: str | None, api_key: str | None) -> None:
        api_key = api_key.strip() if isinstance(api_key, str) else api_key
        self._check(client, base_url, api_key)
        self._own_client, self._base_url, self._api_key = client, base_url, api_key
        self.edits_body = any(map(self.client_is, self.body_editing_clients))
        self.url = str(client.base_url) if client else base_url or self._variable("BASE_URL") or self.default_url
        if client is None and re.search(r"//[^/]*@|\?", self.url):
            raise ConfigError(
                "The base URL has a user name or a query, which the SDK cannot use. Pass a client of your own, "
                "with default_headers or default_query."
            )
        environment = sorted(
            (name, os.environ[name]) for name in os.environ if name.startswith(self.environment_prefix)
        )
        self._pool = shared_pool(self.environment_prefix, base_url, api_key, *environment)
        self.account = self._pool if client is None else _users_clients.setdefault(client, UsersClient())

    def _check(self, client: object, base_url: object, api_key: object) -> None:
        packages = {kind.__module__.partition(".")[0] for kind in type(client).__mro__}
        if packages & {"botocore", "aiobotocore"}:
            raise ConfigError(NO_CONVERSE)
        is_usable = self.sdk_name in packages and inspect.iscoroutinefunction(getattr(client, "post", None))
        if client is not None and not is_usable:
            raise ConfigError(
                f"client is a {type(client).__name__}. Pass one of the {self.sdk_name} SDK's async clients."
            )
        if client is not None and (base_url or api_key):
            raise ConfigError("A client has its own base URL and key. Pass either the client, or base_url and api_key.")
        if base_url is not None and not (isinstance(base_url, str) and re.match(r"https?://[^/]", base_url)):
            raise ConfigError('base_url must start with http:// or https://, as in "http://localhost:8080/v1".')
        # An HTTP library would quote a bad key in its error.
        if api_key is not None and not (isinstance(api_key, str) and re.fullmatch(r"[!-~]*", api_key)):
            raise ConfigError("api_key must be ASCII text, with no spaces or line breaks.")

    def client_is(self, class_name: str) -> bool:
        """Whether the user's client is an instance of this class of the SDK."""
        return self._own_client is not None and isinstance(self._own_client, getattr(self.sdk, class_name))

    def client_settings(self) -> dict[str, Any]:
        """The SDK reads its own variables. The credentials in them are for the address in them, and no other."""
        return (
            self.isolated_settings(self._base_url, self._api_key)
            if self._base_url
            else {"api_key": self._api_key or None}
        )

    def isolated_settings(self, base_url: str, api_key: str | None) -> dict[str, Any]:
        """Settings for a client that sends none of the keys or headers in the SDK's variables."""
        custom = os.environ.get(f"{self.sdk_name.upper()}_CUSTOM_HEADERS", "")
        names = ["OpenAI-Organization", "OpenAI-Project", *re.findall(r"^\s*([^:\n]+?)\s*:", custom, re.MULTILINE)]
        authorization = f"Bearer {api_key or _NO_KEY}"
        headers = {name: authorization if name.lower() == "authorization" else self.sdk.omit for name in names}
        return {"base_url": base_url, "api_key": api_key or _NO_KEY, "default_headers": headers}

    def missing_key(self) -> ProviderError:
        """The error for a provider that needs a key and has none."""
        message = f"No API key was found. Set {self.environment_prefix}API_KEY, or give the provider api_key=."
        return ProviderError(message, kind="authentication_error", status=401, maybe_billed=False)

    def _variable(self, name: str) -> str | None:
        return os.environ.get(self.environment_prefix + name, "").strip() or None

    @functools.cached_property
    def sdk(self) -> Any:
        """The SDK's module. It is slow to import, so it is loaded on first use."""
        return importlib.import_module(self.sdk_name)

    @property
    def client(self) -> Any:
        """The SDK client for the running event loop. It exists once `prepare` has been awaited there."""
        return self._own_client or self._pool.current.client

    @functools.cached_property
    def account_id(self) -> str:
        # A cloud's keys are renewed as it runs, so there the project and the host's region stand for them.
        client = self.client
        owner = getattr(client, "project_id", None) if self.edits_body else getattr(client, "api_key", None)
        return hashlib.sha256(json_bytes([client.base_url.host, str(owner)])).hexdigest()[:8]

    async def prepare(self) -> None:
        if isinstance(self.account, UsersClient):
            self.account.check(self._own_client)
        else:
            await self._pool.open(self.make_client)
        strip_keys(self.client)

    def make_client(self) -> Any:
        """A new SDK client, for a provider that was given none."""
        settings = self.client_settings()
        return getattr(self.sdk, self.client_name)(http_client=http_client(self.sdk), **settings)

    @contextmanager
    def calling(self, request_body: bytes = b"") -> Iterator[None]:
        """Wraps a use of the SDK: its exceptions become `ProviderError`, and prompts stay out of its debug log."""
        token = _is_calling.set(True)
        try:
            yield
        except SymloopError:
            raise
        except Exception as error:
            raise error_from_exception(error, self.sdk, request_body) from error
        finally:
            _is_calling.reset(token)

    async def post(
        self, path: str, request: WireRequest, on_headers: Callable[[Mapping[str, str]], None] | None = None
    ) -> Any:
        """Post once. Gives the HTTP response or, for a streamed request, the SDK's stream of parsed events."""
        import httpx2

        # Never the SDK's retries, also on the user's client: each attempt needs a hold of its own.
        options: dict[str, Any] = {"max_retries": 0, "headers": request.headers, "params": {}}
        arguments: dict[str, Any] = {"body": json.loads(request.body)} if self.edits_body else {"content": request.body}
        if request.streamed:
            arguments |= {"cast_to": object, "stream": True, "stream_cls": self.sdk.AsyncStream[object]}
        else:
            arguments["cast_to"] = httpx2.Response
        response = None
        try:
            if self._own_client is None:
                answer = await self._post_with_limits(path, options, arguments)
            else:
                answer = await self._own_client.post(path, options=options, **arguments)
            response = answer.response if request.streamed else answer
            return answer
        except self.sdk.APIError as error:
            response = getattr(error, "response", None)
            raise
        except Exception as error:
            # An SDK's middleware can also fail after the reply has come.
            if failed_before_sending(error) and not getattr(self.client, "middleware", None):
                raise not_prepared(error) from error
            raise
        finally:
            if response is not None and isinstance(self.account, UsersClient):
                await self.account.note_connection(response)
            if response is not None and on_headers:
                on_headers(response.headers)

    async def _post_with_limits(self, path: str, options: dict[str, Any], arguments: dict[str, Any]) -> Any:
        """Post through our own client, with the two time limits that the SDK leaves out on aiohttp."""
        import httpx2

        client, free_sockets, _ = self._pool.current
        limits_s = httpx2.Timeout(client.timeout)
        if self.stream_idle_s and arguments.get("stream") and client.timeout == self.sdk.DEFAULT_TIMEOUT:
            options["timeout"] = httpx2.Timeout(**limits_s.as_dict() | {"read": self.stream_idle_s})
        # aiohttp's limit on reading starts only once the body is written, and a server may never take the body.
        async with free_sockets, asyncio.timeout(limits_s.write and limits_s.read and limits_s.write + limits_s.read):
            return await client.post(path, options=options, **arguments)
