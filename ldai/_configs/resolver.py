"""Turns a flag's payload into a config. It does no I/O, so both clients share it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import get_args

from ldclient import Context

from ldai._configs.config import AIConfig, ConfigDependencies, Variables
from ldai._configs.payload import ConfigKind, FlagPayload, parse_flag
from ldai._configs.payload_cache import PayloadCache
from ldai._configs.template import TemplateError
from ldai._logging import RateLimitedLogger
from ldai.errors import MisuseError
from ldai.models import AIConfigDefault
lazy from ldai._configs.graph_payload import parse_graph
lazy from ldai._configs.rubric import RESERVED


def _create_caches() -> dict[ConfigKind, PayloadCache[FlagPayload]]:
    return {kind: PayloadCache(partial(parse_flag, kind)) for kind in get_args(ConfigKind)}


class ConfigResolver:
    """Parses each distinct payload once, and builds configs from the result."""

    def __init__(self) -> None:
        self.warnings = RateLimitedLogger()
        self.graphs = PayloadCache(parse_graph)
        self._flags = _create_caches()
        self._defaults = _create_caches()

    def resolve[C: AIConfig](
        self,
        cls: type[C],
        key: str,
        payload: object,
        context: Context,
        host: ConfigDependencies,
        default: AIConfigDefault | None,
        variables: Variables,
        adjust: Callable[[FlagPayload], FlagPayload] | None = None,
    ) -> C:
        """Build a config from the payload or, if that is unusable, from the default.

        `variables=None` leaves the templates as they are. `adjust` changes the parsed flag first.
        """
        if type(variables) is not dict and not isinstance(variables, Mapping | None):
            raise MisuseError(f"variables must be a mapping, got {type(variables).__name__}")
        if cls.KIND == "judge" and variables:
            for name in RESERVED.keys() & variables.keys():
                self.warnings.warn("Judge %r ignores the reserved variable %r.", key, name)

        flag = self._flags[cls.KIND].get(key, payload)
        if not isinstance(flag, str):
            if default is not None and cls.KIND == "agent":
                flag = self._merge_with_default(flag, default)
            try:
                return cls(adjust(flag) if adjust else flag, context, host, variables)
            except TemplateError as error:
                flag = f"bad template: {error}"

        reason = flag if context.valid else f"invalid context: {context.error}"
        config = None
        if not isinstance(fallback := self._parse_default(cls.KIND, key, default), str):
            try:
                config = cls(
                    adjust(fallback) if adjust else fallback, context, host, variables, reason
                )
            except TemplateError as error:
                fallback = f"bad template: {error}"
        if config is None:
            reason = f"{reason}; the default is unusable too: {fallback}"
            config = cls(FlagPayload(key), context, host, None, reason)
        self.warnings.warn("Serving the default for AI config %r: %s", key, reason)
        return config

    def attached_judges(
        self, kind: ConfigKind, key: str, payload: object, default: AIConfigDefault | None
    ) -> list[str]:
        """Return the keys of the judges that a config built from these could have attached."""
        flags = (self._flags[kind].get(key, payload), self._parse_default(kind, key, default))
        return [judge.key for flag in flags if not isinstance(flag, str) for judge in flag.judges]

    def _parse_default(
        self, kind: ConfigKind, key: str, default: AIConfigDefault | None
    ) -> FlagPayload | str:
        return (
            FlagPayload(key)
            if default is None
            else self._defaults[kind].get(key, default.to_dict())
        )

    def _merge_with_default(self, flag: FlagPayload, default: AIConfigDefault) -> FlagPayload:
        """Fill the fields that an agent's flag lacks from the caller's default."""
        if flag.model and flag.provider and flag.instructions:
            return flag
        fallback = self._parse_default("agent", flag.key, default)
        if isinstance(fallback, str):
            self.warnings.warn("The default for AI config %r is unusable: %s", flag.key, fallback)
            return flag
        return replace(
            flag,
            model=flag.model or fallback.model,
            provider=flag.provider or fallback.provider,
            instructions=flag.instructions or fallback.instructions,
        )
