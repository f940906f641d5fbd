"""Changes a request that a server rejects, and caches the changes that the server accepts."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, get_args

from ldai._logging import RateLimitedLogger, log
from ldai.providers._adapters import API_ADAPTERS
from ldai.providers._adapters.base import ModelRequest
from ldai.providers._adapters.errors import ProviderError
from ldai.providers._routes import OutputMode
from ldai.providers._structured import OutputSchema
lazy from ldai.providers._adapters import error_patterns
lazy from ldai.providers._adjustments import Adjustment, find_adjustment

# Entries expire, because one bad reply should not be permanent, and servers get upgraded.
_CAPABILITY_TTL_SECONDS = 3600
_MAX_CAPABILITIES = 256
_MAX_ADJUSTMENTS = 12
_OUTPUT_MODES: tuple[OutputMode, ...] = get_args(OutputMode)
_CHAT_ONLY = "chat only"


class OutputModeIgnored(ProviderError):
    """The server accepted a request for JSON, but the reply does not match the schema."""


class CapabilityCache:
    """The fallbacks that one model accepted in the last hour."""

    def __init__(self, label: str, clock: Callable[[], float]) -> None:
        self.label = label
        self.logger = RateLimitedLogger()
        self._clock = clock
        # Every call reads this. A plain dict needs no lock, unlike a `cachetools.TTLCache`.
        self._entries: dict[Hashable, tuple[Any, float]] = {}

    def get(self, key: Hashable) -> Any:
        """Return the value of `key`, or `None` if it is missing or expired."""
        entry = self._entries.get(key)
        return entry[0] if entry and self._clock() < entry[1] else None

    def set(self, key: Hashable, value: object) -> None:
        """Store `value` for an hour."""
        if len(self._entries) >= _MAX_CAPABILITIES:
            self._entries.clear()
        self._entries[key] = value, self._clock() + _CAPABILITY_TTL_SECONDS


class RequestFallbacks:
    """One call's API format, output mode and adjustments, starting from the cached ones.

    Args:
        capabilities: The model's cache.
        api_format: The preferred format.
        parameters: The model parameters before any adjustment.
        build_base_request: Returns a new request in a format, without an output mode.
        schema: The schema of the reply, if it is to be JSON.
        pinned_mode: The only output mode to use, if the route has one.
    """

    def __init__(
        self,
        capabilities: CapabilityCache,
        api_format: str,
        parameters: Mapping[str, Any],
        build_base_request: Callable[[str], ModelRequest],
        schema: OutputSchema | None,
        pinned_mode: OutputMode | None,
    ) -> None:
        self._capabilities = capabilities
        self._parameters = parameters
        self._build_base_request = build_base_request
        self._schema = schema
        first_mode_index = (schema and capabilities.get(schema.text)) or 0
        self._output_modes = (pinned_mode,) if pinned_mode else _OUTPUT_MODES[first_mode_index:]
        self._has_new_format = self._has_new_adjustments = False
        is_chat_only = api_format == "responses" and capabilities.get(_CHAT_ONLY)
        self._set_api_format("chat" if is_chat_only else api_format)

    @property
    def output_mode(self) -> OutputMode:
        """The mode in which the current request asks for JSON."""
        return self._output_modes[self._mode_index]

    def build_request(self) -> ModelRequest:
        """Return a new request with the current fallbacks applied."""
        request = self._build_base_request(self.api_format)
        if self._schema:
            self._schema.apply(request, self.output_mode)
        for adjustment in self._adjustments:
            adjustment.apply(request, self.adapter)
        return request

    def apply_next(self, request: ModelRequest, error: ProviderError) -> bool:
        """Apply the first fallback that addresses `error`, and return whether there is one."""
        fallbacks = (self._adjust_request, self._use_next_output_mode, self._use_chat_format)
        return any(fallback(request, error) for fallback in fallbacks)

    def cache_changes(self) -> None:
        """Cache the format and the adjustments, which the server has just accepted."""
        capabilities = self._capabilities
        if self._has_new_format:
            capabilities.set(_CHAT_ONLY, True)
        if self._has_new_adjustments:
            capabilities.set(self._adjustments_key, self._adjustments)
            for description in filter(None, (item.description for item in self._adjustments)):
                capabilities.logger.warn("%s rejected %s.", capabilities.label, description)
        self._has_new_format = self._has_new_adjustments = False

    def cache_output_mode(self, mode: OutputMode) -> None:
        """Cache `mode` as the first one to try for this schema."""
        if self._schema and mode != self._output_modes[0]:
            log.info("%s returns structured output in mode %r.", self._capabilities.label, mode)
            self._capabilities.set(self._schema.text, _OUTPUT_MODES.index(mode))

    def _set_api_format(self, api_format: str) -> None:
        self.api_format, self.adapter = api_format, API_ADAPTERS[api_format]
        self._mode_index = 0
        self._has_new_adjustments = False
        # Whether a parameter is allowed can depend on the others, so the key has all of them.
        self._adjustments_key = api_format, str(self._parameters)
        self._adjustments: tuple[Adjustment, ...] = (
            self._capabilities.get(self._adjustments_key) or ()
        )

    def _adjust_request(self, request: ModelRequest, error: ProviderError) -> bool:
        adjustment = find_adjustment(request, self.adapter, error)
        if (
            adjustment is None
            or adjustment in self._adjustments
            or len(self._adjustments) >= _MAX_ADJUSTMENTS
            or not adjustment.changes_body(request, self.adapter)
        ):
            return False
        self._adjustments += (adjustment,)
        self._has_new_adjustments = True
        return True

    def _use_next_output_mode(self, request: ModelRequest, error: ProviderError) -> bool:
        is_rejected = (
            error.cause in ("request", "server")
            and error.status in (400, 404, 422, 500, 501)
            and error_patterns.OUTPUT_MODE.search(error.provider_message)
            and not error_patterns.CONTEXT_LENGTH.search(error.provider_message)
        )
        has_next = self._schema and self._mode_index + 1 < len(self._output_modes)
        if not has_next or not (is_rejected or isinstance(error, OutputModeIgnored)):
            return False
        self._mode_index += 1
        return True

    def _use_chat_format(self, request: ModelRequest, error: ProviderError) -> bool:
        """Many gateways have no Responses API."""
        if self.api_format != "responses" or error.cause in ("model", "config"):
            return False
        is_missing = error.status in (404, 405, 501)
        if not (is_missing or error_patterns.NO_RESPONSES_API.search(error.provider_message)):
            return False
        self._set_api_format("chat")
        self._has_new_format = True
        return True
