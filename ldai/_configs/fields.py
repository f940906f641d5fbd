"""Reads the fields of a flag's JSON. Unknown fields are ignored, and null means absent.

It is hand-written because importing pydantic would double the time that the SDK takes to load.
"""

from typing import Any

_TYPE_NAMES = {
    str: "text",
    bool: "true or false",
    dict: "an object",
    list: "a list",
    float: "a number",
}


class FieldError(ValueError):
    """A field is missing, or holds the wrong type. The message starts with its path."""


class PayloadFields:
    """One JSON object, with its path in the flag."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise FieldError(f"{path}: expected an object".removeprefix(": "))
        self.values: dict[str, Any] = value
        self._prefix = path and f"{path}."

    def get[T](self, name: str, expected_type: type[T]) -> T | None:
        """Return the field, or `None` if it is absent."""
        value = self.values.get(name)
        if expected_type is float and type(value) is int:
            value = float(max(min(value, 10**300), -(10**300)))
        if value is not None and not isinstance(value, expected_type):
            raise self.error(name, f"expected {_TYPE_NAMES[expected_type]}")
        return value

    def need[T](self, name: str, expected_type: type[T]) -> T:
        """Return the field, or raise `FieldError` if it is absent."""
        if (value := self.get(name, expected_type)) is None:
            raise self.error(name, "it is required")
        return value

    def key(self) -> str:
        """Return the `key` field, by which one flag names another."""
        if not (key := self.need("key", str)):
            raise self.error("key", "it is empty")
        return key

    def child(self, name: str) -> PayloadFields | None:
        """Return the object in a field, or `None` if it is absent."""
        value = self.values.get(name)
        return None if value is None else PayloadFields(value, self._prefix + name)

    def children(self, name: str) -> list[PayloadFields] | None:
        """Return the objects in a field's list, or `None` if it is absent."""
        if (items := self.get(name, list)) is None:
            return None
        return [PayloadFields(item, f"{self._prefix}{name}.{n}") for n, item in enumerate(items)]

    def error(self, name: str, message: str) -> FieldError:
        """Build the error for one of this object's fields."""
        return FieldError(f"{self._prefix}{name}: {message}")
