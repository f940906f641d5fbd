"""Parses each distinct payload once."""

from collections.abc import Callable
from typing import Any

from ldai._configs.payload import PayloadError
from ldai._configs.template import TemplateError

MAX_CACHED_PAYLOADS = 32_768
MAX_CACHED_PER_FLAG = 128


class PayloadCache[T]:
    """Finds a payload by identity, then by content, since persistent stores return new objects.

    It takes no lock: a race costs at most a second parse.
    """

    def __init__(self, parse: Callable[[str, Any], T]) -> None:
        self._parse = parse
        # An entry holds its payload, so that no other object can reuse its id.
        self._by_identity: dict[tuple[str, int], tuple[object, T | str]] = {}
        self._by_content: dict[str, dict[str, tuple[object, T | str]]] = {}

    def get(self, key: str, payload: object) -> T | str:
        """Return the parsed payload, or the error message if it is invalid."""
        if entry := self._by_identity.get((key, id(payload))):
            return entry[1]
        if payload is None:
            return "flag missing: no such flag, or the LaunchDarkly client is not ready"
        try:
            # Unlike `==`, a repr distinguishes `true` from `1`, and includes key order.
            content = repr(payload)
        except RecursionError:
            return "bad field: nested too deeply"
        if len(self._by_identity) >= MAX_CACHED_PAYLOADS:
            self._by_content.clear()
            self._by_identity.clear()
        variations = self._by_content.setdefault(key, {})
        entry = variations.get(content)
        parsed = entry[1] if entry else self._parse_or_get_error(key, payload)
        # Evict the oldest variation of a frequently edited flag.
        if not entry and len(variations) >= MAX_CACHED_PER_FLAG:
            entry = variations.pop(next(iter(variations.copy()), ""), None)
        if entry:
            self._by_identity.pop((key, id(entry[0])), None)
        self._by_identity[key, id(payload)] = variations[content] = (payload, parsed)
        return parsed

    def _parse_or_get_error(self, key: str, payload: object) -> T | str:
        try:
            return self._parse(key, payload)
        except PayloadError as error:
            return str(error)
        except TemplateError as error:
            return f"bad template: {error}"
        except ValueError as error:
            return f"bad field: {error}"
