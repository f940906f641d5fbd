"""Uniform field access for a dict and a vendor's object, so that one reader serves both."""

import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import lru_cache, partial
from types import NoneType
from typing import Any

type Fields = dict[str, Any]


def get_public_fields(value: object) -> Mapping[Any, Any]:
    """Return a mapping unchanged, or an object's public fields. Other values have none."""
    # Unlike `type`, `__class__` is forwarded by a proxy, such as Django's lazy objects.
    return _select_field_getter(value.__class__)(value)  # type: ignore[arg-type]


# These checks are slow on a pydantic model, so they are made once for each class.
@lru_cache(maxsize=1024)
def _select_field_getter(cls: type) -> Callable[[Any], Mapping[Any, Any]]:
    if issubclass(cls, Mapping):
        return lambda value: value
    if issubclass(cls, (NoneType, str, list, int, float, Enum, type)):
        return lambda _: {}
    slots = getattr(cls, "_fields", None) or getattr(cls, "__slots__", ())
    return partial(_get_public_attributes, slots, hasattr(cls, "model_extra"))


def _get_public_attributes(slots: Iterable[str], has_extra: bool, value: Any) -> Fields:
    fields = getattr(value, "__dict__", None) or {
        name: getattr(value, name, None) for name in slots
    }
    # pydantic stores the fields that the vendor's package does not declare separately.
    if has_extra and (extra := value.model_extra):
        fields = {**fields, **extra}
    # Mistral's package marks a missing field with an instance of `Unset`.
    return {
        name: item
        for name, item in fields.items()
        if name[:1] != "_" and type(item).__name__ != "Unset"
    }


def get_fields(value: Any) -> Fields:
    """Return the fields that are not `None`, with their names in snake case."""
    if value is None or type(value) is str:
        return {}
    fields = value if type(value) is dict else get_public_fields(value)
    return {_to_snake_case(name): item for name, item in fields.items() if item is not None}


def is_model(value: object) -> bool:
    """Return whether `value` is a pydantic model, which is iterable but is no list or stream."""
    return hasattr(type(value), "model_fields")


def get_first_field(fields: Mapping[str, Any], *names: str) -> Any:
    """Return the value of the first of `names` that is in `fields`, or `None`."""
    for name in names:
        if name in fields:
            return fields[name]
    return None


def to_identifier(value: object) -> str:
    """Return a name or an id, which may be an enum member, as a `str`. Other values give ""."""
    if type(value) is str:
        return value
    if isinstance(value, Enum):
        value = value.value
    return str(value) if isinstance(value, (str, int)) else ""


def to_items(value: Any) -> list[Any]:
    """Return a field that holds no value, one value or a list of values as a list."""
    if value is None:
        return []
    return list(value) if is_list(value) else [value]


def is_list(value: Any) -> bool:
    """Return whether `value` is a list, a plain tuple, or an array, as pandas makes of lists."""
    cls = type(value)
    return isinstance(value, list) or cls is tuple or (cls.__name__ == "ndarray" and value.ndim > 0)


@lru_cache(maxsize=1024)
def _to_snake_case(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
