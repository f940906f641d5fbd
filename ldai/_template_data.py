"""The view that a template has of a Python value: its data, but no method or other attribute."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from enum import Enum
from typing import Any, Protocol

lazy from ldclient import Context

from ldai._logging import RateLimitedLogger

MISSING: Any = sentinel("MISSING")

_warnings = RateLimitedLogger(float("inf"))


class PrivacyConfig(Protocol):
    """The part of the base SDK's `Config` or `AsyncConfig` that makes attributes private."""

    @property
    def private_attributes(self) -> list[str]: ...

    @property
    def all_attributes_private(self) -> bool: ...


class PrivateAttributes:
    """Which members of a context's attributes are private in every context.

    Without a `config`, as for a proxy of the base client, any member could be private, so an
    attribute that is an object renders as `{}`.
    """

    def __init__(self, config: PrivacyConfig | None) -> None:
        self.is_known = config is not None
        self.hides_all = config is None or config.all_attributes_private
        self.paths = [] if config is None else _parse_nested_paths(config.private_attributes)

    def view(self, context: Context) -> object:
        """Return the template's view of `context`. A bare context has unknown privacy."""
        return _ContextView(context, self) if self.is_known else context


class _ContextView:
    __slots__ = ("context", "privacy")

    def __init__(self, context: Context, privacy: PrivateAttributes) -> None:
        self.context = context
        self.privacy = privacy


_UNKNOWN_PRIVACY = PrivateAttributes(None)


def get_member(value: Any, name: str) -> Any:
    """Look up one segment of a dotted name, or return `MISSING`."""
    if isinstance(value, Context):
        return _get_context_member(value, name, _UNKNOWN_PRIVACY)
    if isinstance(value, _ContextView):
        return _get_context_member(value.context, name, value.privacy)
    if isinstance(value, (dict, Mapping)):
        return value.get(name, MISSING)
    if name in _get_field_names(value):
        return getattr(value, name)
    if name.isdecimal() and len(name) < 10 and is_list(value) and int(name) < len(value):
        return value[int(name)]
    return MISSING


def is_list(value: object) -> bool:
    """Return whether a section iterates over this value."""
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray))


def to_text(value: Any) -> str:
    """Render a tag's value: a `str` unchanged, `""` for `None`, and otherwise JSON."""
    if type(value) is int:
        return str(value)
    if not isinstance(value, (dict, list, bool, float)):
        value = to_data(value)
    if value is None:
        return ""
    return value if isinstance(value, str) else to_template_json(value)


def to_data(value: Any) -> Any:
    """Convert `value` to a type that `json` serializes, one level deep."""
    if isinstance(value, Enum):
        return to_data(value.value)
    if value is None or value is MISSING:
        return None
    if isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (Context, _ContextView)):
        # Any other attribute may be private, and those render only where a template names them.
        return {"kind": get_member(value, "kind"), "key": get_member(value, "key")}
    if isinstance(value, Mapping):
        return dict(value)
    if names := _get_field_names(value):
        return {name: getattr(value, name) for name in names}
    if is_list(value) or isinstance(value, Set):
        return list(value)
    # Dates, decimals and UUIDs define `__str__`. A bare repr would show an object's attributes.
    defines_str = any("__str__" in vars(cls) for cls in type(value).__mro__[:-1])
    return str(value) if defines_str else None


to_template_json = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=to_data
).encode


def _get_field_names(value: object) -> Sequence[str]:
    # A value can be a pydantic model only if the application has imported pydantic.
    cls: Any = type(value)
    if getattr(sys.modules.get("pydantic.main"), "BaseModel", None) in cls.__mro__:
        return [name for name, field in cls.model_fields.items() if not field.exclude]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
    return ()


def _get_context_member(context: Context, name: str, privacy: PrivateAttributes) -> Any:
    value = context.get(name)
    if value and type(value) is str:
        return value
    if context.multiple:
        if name == "key":
            return context.fully_qualified_key
        individual = context.get_individual_context(name)
        return MISSING if individual is None else privacy.view(individual)
    if isinstance(value, dict):
        paths = [*privacy.paths, *_parse_nested_paths(context.private_attributes)]
        return _PrivacyFilteredMapping({name: value}, paths, privacy)[name]
    return MISSING if value is None else value


def _parse_nested_paths(references: Iterable[str]) -> list[list[str]]:
    """Split references such as `/address/street`. One without a leading slash has no members."""
    return [
        [step.replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:]]
        for reference in references
        if reference.startswith("/")
    ]


class _PrivacyFilteredMapping(Mapping[str, Any]):
    """An object whose private members can be looked up by name, but are omitted from iteration."""

    def __init__(
        self, members: dict[str, Any], paths: list[list[str]], privacy: PrivateAttributes
    ) -> None:
        self._members = members
        self._paths = paths
        self._privacy = privacy

    def __getitem__(self, name: str) -> Any:
        value = self._members[name]
        if not isinstance(value, dict):
            return value
        nested_paths = [path[1:] for path in self._paths if len(path) > 1 and path[0] == name]
        return _PrivacyFilteredMapping(value, nested_paths, self._privacy)

    def __iter__(self) -> Iterator[str]:
        if not self._privacy.is_known:
            _warnings.warn(
                "A template renders a whole object from the context, which is empty because"
                " its members could be private. Name the members in the template, or pass the"
                " base client's Config to the AI client as ld_config."
            )
        if self._privacy.hides_all:
            return iter(())
        return (name for name in self._members if [name] not in self._paths)

    def __len__(self) -> int:
        return len(self._members)
