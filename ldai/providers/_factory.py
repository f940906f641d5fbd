"""The built-in runner factory."""

import importlib
import os
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, Self

lazy import httpx

from ldai._configs.config import AIConfig, AIJudgeConfig
from ldai._logging import RateLimitedLogger
from ldai._runners.runner import ChatRunner, ConnectionOwner, UnusableRunner
from ldai._values import to_list
from ldai.errors import MisuseError, RouteError, RunError, format_error
from ldai.models import JudgeOverride, ModelRef
from ldai.providers._adapters import API_ADAPTERS, converse
from ldai.providers._circuit_breaker import TimingPolicy
from ldai.providers._endpoint import Endpoint
from ldai.providers._endpoint_state import EndpointState, get_endpoint_state
from ldai.providers._fallbacks import CapabilityCache
from ldai.providers._http import HttpClient
from ldai.providers._parameters import normalize_parameters
from ldai.providers._routes import (
    BUILT_IN_ROUTES,
    ROUTE_ALIASES,
    Route,
    get_api_format,
    read_route_variables,
)
from ldai.providers._runner import ModelRunner
from ldai.providers._signers import AwsSigner, GoogleSigner, Signer
lazy from ldai.providers._recording import RecordingRunner
lazy from ldai.providers.local import DEFAULT_MODEL, GroundednessRunner

_MAX_CACHED_MODELS = 1024
_NO_SEPARATORS = str.maketrans("", "", " _-")
_NO_OVERRIDE = JudgeOverride()
_DEFAULT_TIMING = TimingPolicy()


class _ResolvedRoute(NamedTuple):
    route: Route
    signer: Signer | None = None
    missing_setting: str | None = None


class _RunnerBuild(NamedTuple):
    """A runner, the name of its HTTP route, and warnings about the settings that it ignores."""

    runner: ChatRunner
    route_name: str | None
    warnings: list[str]


class Providers(ConnectionOwner):
    """Builds a runner for the route that a config's provider names. Create one and share it.

        providers = Providers(allow=["openai", "anthropic"])
        ai = LDAIClient(ld_client, runner_factory=providers)

    Args:
        route: Sends every call through this route, regardless of flags and overrides.
        allow: The only routes that a flag can select.
        routes: Additional routes by name. One with a built-in route's name replaces it.
        local_models: The models that a flag can make the `local` route load.
        timeout: The maximum duration of one call in seconds, retries included.
        max_attempts: The maximum number of attempts when the server or the network fails. HTTP 429
            responses do not count, unless this is 1.
        transport: Replaces the HTTP transport, for example for mutual TLS. The caller closes it.
        defer_credentials: Builds a runner even if its route has no credentials. Its calls fail,
            and `check_credentials` raises the reason.
        cache: A directory in which replies are recorded, and from which they are replayed. A
            replay needs no credentials and uses no tokens. The default is `LDAI_CACHE`.
        replay_only: Fails a call that has no recorded reply. `LDAI_REPLAY=1` does the same.

    Raises:
        ValueError: `timeout` or `max_attempts` is out of range.
        RouteError: `route` or `allow` names an unknown route, or `route` has no credentials.
        MisuseError: `transport` has the wrong type, or `replay_only` is set without a `cache`.
    """

    def __init__(
        self,
        *,
        route: str | None = None,
        allow: Iterable[str] | None = None,
        routes: Mapping[str, Route] | None = None,
        local_models: Iterable[str] = (),
        timeout: float = 300.0,
        max_attempts: int = 3,
        transport: httpx.AsyncBaseTransport | None = None,
        defer_credentials: bool = False,
        cache: str | os.PathLike[str] | None = None,
        replay_only: bool = False,
        _timing: TimingPolicy = _DEFAULT_TIMING,
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be > 0 seconds, got {timeout!r}")
        if max_attempts < 1:
            raise ValueError(f"max_attempts must be >= 1, got {max_attempts!r}")
        cache = cache or os.environ.get("LDAI_CACHE")
        self._cache_directory = Path(cache).absolute() if cache else None
        self._replay_only = replay_only or os.environ.get("LDAI_REPLAY") == "1"
        if self._replay_only and not cache:
            raise MisuseError("replay_only needs a directory: set cache= or LDAI_CACHE")
        self._routes = {name.lower(): value for name, value in (routes or {}).items()}
        self._forced_route = None if route is None else self._get_route_name(route)
        self._allowed = None if allow is None else set(map(self._get_route_name, to_list(allow)))
        self._local_models = to_list(local_models)
        self._timeout = timeout
        self._max_attempts = max_attempts
        self._http = HttpClient(transport)
        self._transport = transport
        self._get_model_state = lru_cache(_MAX_CACHED_MODELS)(partial(_create_model_state, _timing))
        # The variables' values are only a cache key, so that a changed variable takes effect.
        self._get_env_route = lru_cache(lambda name, values: Route.from_env(name))
        self._signers: dict[type[Signer], Signer] = {}
        self._logger = RateLimitedLogger()
        self._defer_credentials = defer_credentials or bool(cache)
        self._used_routes: set[str] = set()
        if self._forced_route not in (None, "local"):
            self._resolve_route(self._forced_route, is_from_code=True)
        if transport is None and not self._defer_credentials:
            # Otherwise this import would block the event loop during the first call.
            importlib.import_module("aiohttp")

    def __call__(self, config: AIConfig) -> ChatRunner:
        """Build the runner for a config.

        Args:
            config: A completion, agent or judge config.

        Returns:
            A runner. If the flag is invalid, its calls fail with the cause `config`.

        Raises:
            RouteError: A route that code or the environment selects is unknown or lacks a setting.
        """
        runner, _, warnings = self._build_runner(config)
        for warning in warnings:
            self._logger.warn("AI config %r: %s.", config.key, warning)
        return runner

    def problems(self, config: AIConfig) -> list[str]:
        """Validate a config without calling its model or logging.

        This can block while it loads a cloud's credentials.

        Args:
            config: A completion, agent or judge config.

        Returns:
            A message for each unknown route, missing credential and unsupported parameter.
        """
        try:
            runner, route_name, warnings = self._build_runner(config, defer_credentials=True)
        except RouteError as error:
            return [str(error)]
        missing_setting = route_name and self._find_missing_setting(route_name)
        has_prompt = any(message.content.strip() for message in config.prompt)
        if route_name and isinstance(config, AIJudgeConfig) and not has_prompt:
            warnings.insert(0, f"the judge {config.key!r} has no rubric")
        return list(filter(None, (missing_setting, runner.config_error, *warnings)))

    def check_credentials(self) -> None:
        """Check the credentials of each route for which a runner has been built.

        With `defer_credentials`, call this before the first billed call. It can block while it
        loads a cloud's credentials.

        Raises:
            RouteError: A route lacks its credentials.
        """
        if self._cache_directory:
            return  # Only a call that has no recorded reply needs them.
        if errors := list(filter(None, map(self._find_missing_setting, sorted(self._used_routes)))):
            raise RouteError("; ".join(errors))

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        self._http.close()

    async def close_async(self) -> None:
        """Close the connections without blocking. A later call opens new ones."""
        await self._http.close_async()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close_async()

    def _get_route_name(self, provider: str) -> str:
        """Return the route for a provider name such as `OpenAI` or `Bedrock:Anthropic`."""
        full_name = provider.strip().lower()
        prefix = full_name.partition(":")[0].strip()
        for name in (full_name, prefix, ROUTE_ALIASES.get(prefix.translate(_NO_SEPARATORS), "")):
            if name in self._routes or name in BUILT_IN_ROUTES or name == "local":
                return name
        known_names = ", ".join(sorted({*BUILT_IN_ROUTES, *self._routes, "local"}))
        raise RouteError(f"there is no route {provider!r:.100}; the routes are: {known_names}")

    def _get_flag_route_name(self, config: AIConfig) -> str:
        if config.provider is None:
            raise RouteError(f"the config {config.key!r} names no provider")
        name = self._get_route_name(config.provider.name)
        if self._allowed is not None and name not in self._allowed:
            raise RouteError(f"Providers(allow=...) does not allow flags to use the route {name!r}")
        return name

    def _build_runner(self, config: AIConfig, *, defer_credentials: bool = False) -> _RunnerBuild:
        override = (config.override if isinstance(config, AIJudgeConfig) else None) or _NO_OVERRIDE
        override_route = None if override.route is None else self._get_route_name(override.route)
        code_route = self._forced_route or override_route
        warnings = []
        if override_route not in (None, code_route):
            warnings.append(
                f"the override to {override_route!r} is ignored, as all calls use {code_route!r}"
            )
        is_from_code = code_route is not None
        try:
            name = code_route or self._get_flag_route_name(config)
            if name == "local" and name not in self._routes:
                runner = self._build_local_runner(config, override.model, is_from_code=is_from_code)
                return _RunnerBuild(runner, None, warnings)
            route = self._resolve_route(name, is_from_code=is_from_code, defer=defer_credentials)
        except RouteError as error:
            if is_from_code:
                raise
            return _RunnerBuild(UnusableRunner(str(error)), None, warnings)
        try:
            runner = self._build_model_runner(config, name, route, warnings)
        except RunError as error:
            runner = UnusableRunner(str(error))
        return _RunnerBuild(runner, name, warnings)

    def _resolve_route(
        self, name: str, *, is_from_code: bool, defer: bool = False
    ) -> _ResolvedRoute:
        defer = defer or self._defer_credentials
        try:
            # Loading a cloud's credentials can block, which a flag edit must not cause.
            return self._load_route(name, check_credentials=is_from_code and not defer)
        except RouteError as error:
            if not defer:
                raise
            route = self._routes.get(name)
            route = route or Route(BUILT_IN_ROUTES[name].format, "http://unset.invalid")
            return _ResolvedRoute(route, missing_setting=str(error))

    def _load_route(self, name: str, *, check_credentials: bool) -> _ResolvedRoute:
        route = self._routes.get(name) or self._get_env_route(name, read_route_variables(name))
        if route.api_key or not (route.aws_region or route.format == "vertex"):
            return _ResolvedRoute(route)
        signer_type = AwsSigner if route.aws_region else GoogleSigner
        if (signer := self._signers.get(signer_type)) is None:
            signer = self._signers.setdefault(signer_type, signer_type())
        if check_credentials:
            signer.check_credentials()
        return _ResolvedRoute(route, signer)

    def _find_missing_setting(self, name: str) -> str | None:
        try:
            self._load_route(name, check_credentials=True)
        except RouteError as error:
            return str(error)
        return None

    def _build_model_runner(
        self, config: AIConfig, name: str, resolved: _ResolvedRoute, warnings: list[str]
    ) -> ChatRunner:
        """Return the runner for an HTTP route. Raises `RunError` if the config is unusable."""
        if config.model is None or not config.model.name:
            raise RunError(f"the config {config.key!r} names no model", "config")
        model = config.model.name
        served_by = ModelRef(model, self._get_reported_provider(config, name))
        supported = API_ADAPTERS[get_api_format(resolved.route, model)].PARAMETER_PATHS
        if resolved.route.format == "converse":
            model = converse.build_model_id(model, config.model.region)
        parameters, dropped_names = normalize_parameters(config.model.parameters or {}, supported)
        for parameter in dropped_names:
            warnings.append(f"the parameter {parameter!r} is not passed on to the route {name!r}")

        self._used_routes.add(name)
        endpoint = self._build_endpoint(name, resolved, model)
        runner = ModelRunner(endpoint, model, parameters, config.prompt, served_by)
        if self._cache_directory is None:
            return runner
        return RecordingRunner(runner, self._cache_directory, replay_only=self._replay_only)

    def _build_endpoint(self, name: str, resolved: _ResolvedRoute, model: str) -> Endpoint:
        route = resolved.route
        # Rate limits apply to an account, so each credential has its own state.
        api_key = route.api_key if isinstance(route.api_key, Hashable) else id(route.api_key)
        account = hash((api_key, *route.headers.values()))
        key = (route.format, route.base_url, model, account, id(self._transport))
        capabilities, state = self._get_model_state(f"{name} {model!r}", key)
        return Endpoint(
            name, *resolved, self._http, capabilities, state, self._timeout, self._max_attempts
        )

    def _get_reported_provider(self, config: AIConfig, route_name: str) -> str:
        """Return the flag's provider name for events, unless the call uses another route."""
        provider = config.provider.name if config.provider else ""
        is_same_route = not self._forced_route or provider.lower().partition(":")[0] == route_name
        return provider if is_same_route else route_name

    def _build_local_runner(
        self, config: AIConfig, model: str | None, *, is_from_code: bool
    ) -> ChatRunner:
        if not isinstance(config, AIJudgeConfig):
            return UnusableRunner("the route 'local' serves only judges")
        if not model and config.model and config.model.name in self._local_models:
            model = config.model.name
        if not model and not is_from_code:
            raise RouteError("the route 'local' loads a flag's model only if it is in local_models")
        try:
            return GroundednessRunner(model or next(iter(self._local_models), DEFAULT_MODEL))
        except (ImportError, OSError, ValueError) as error:
            message = f"the route 'local' cannot load its model: {format_error(error)}"
            raise RouteError(message) from error


def _create_model_state(
    timing: TimingPolicy, label: str, key: Hashable
) -> tuple[CapabilityCache, EndpointState]:
    return CapabilityCache(label, timing.clock), get_endpoint_state(key, label, timing)
