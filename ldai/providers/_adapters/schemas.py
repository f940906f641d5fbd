"""Restricts a JSON Schema to the subset that a vendor enforces. Callers still validate locally."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from ldai._values import copy_json
from ldai.providers._adapters.base import Json

_LENGTH_KEYWORDS = ("minLength", "maxLength")
_BOUND_KEYWORDS = (
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    *_LENGTH_KEYWORDS,
    "minItems",
    "maxItems",
    "uniqueItems",
)
_CLAUDE_UNSUPPORTED_KEYWORDS = (
    "discriminator",
    "not",
    "if",
    "then",
    "else",
    "contains",
    "propertyNames",
    "patternProperties",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
)
_STRING_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
)
_NON_STRICT_KEYWORDS = {
    "uniqueItems",
    "patternProperties",
    "propertyNames",
    "contains",
    "oneOf",
    "allOf",
}
_TYPE_KEYWORDS = {"type", "properties", "$ref", "anyOf", "enum", "const"}


class CachedSchema(dict[str, Any]):
    """An immutable schema, whose vendor-specific forms are computed once."""

    @cached_property
    def openai_form(self) -> tuple[Json, bool]:
        """The schema to send to OpenAI, and whether strict mode supports it."""
        restricted = _restrict_schema(self, _LENGTH_KEYWORDS)
        strict = all(_supports_strict_mode(node) for node in _iter_subschemas(restricted))
        return restricted if strict else dict(self), strict

    @cached_property
    def claude_form(self) -> Json:
        """The schema without the keywords that Claude rejects."""
        schema = _restrict_schema(self, (*_BOUND_KEYWORDS, *_CLAUDE_UNSUPPORTED_KEYWORDS))
        for node in _iter_subschemas(schema):
            if "oneOf" in node:
                node.setdefault("anyOf", node.pop("oneOf"))
        return schema


def build_openai_schema_fields(schema: Json, key: str) -> Json:
    """Return the fields `key`, which holds the schema, and `strict`."""
    restricted, strict = _to_cached_schema(schema).openai_form
    return {key: restricted, "strict": strict}


def build_claude_schema(schema: Json) -> Json:
    """Return `schema` in the subset that Claude accepts."""
    return _to_cached_schema(schema).claude_form


def _to_cached_schema(schema: Json) -> CachedSchema:
    return schema if isinstance(schema, CachedSchema) else CachedSchema(schema)


def _restrict_schema(schema: Json, unsupported_keywords: Iterable[str]) -> Json:
    """Return a copy with closed objects, and the unsupported keywords moved to descriptions."""
    restricted: Json = copy_json(_inline_root_reference(schema))
    for node in _iter_subschemas(restricted):
        if "properties" in node:
            node.setdefault("additionalProperties", False)
        if "$ref" in node and len(node) > 1 and node is not restricted:  # No sibling keywords.
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
        notes = [f"{name}: {node.pop(name)}" for name in unsupported_keywords if name in node]
        if "format" in node and node["format"] not in _STRING_FORMATS:
            notes.append(f"format: {node.pop('format')}")
        if isinstance(node.get("prefixItems"), list):
            notes.append(_convert_tuple_to_array(node))
        if notes:
            node["description"] = f"{node.get('description', '')} ({', '.join(notes)})".lstrip()
    return restricted


def _inline_root_reference(schema: Json) -> Json:
    """Resolve the root `$ref` of a recursive type, because the root must be an object."""
    definitions = schema.get("$defs")
    if "$ref" not in schema or not isinstance(definitions, dict):
        return schema
    root = definitions.get(str(schema["$ref"]).removeprefix("#/$defs/"))
    siblings = {name: value for name, value in schema.items() if name != "$ref"}
    return {**root, **siblings} if isinstance(root, dict) else schema


def _convert_tuple_to_array(node: Json) -> str:
    """Allow each item type of a tuple at any index, and return a note that gives their order."""
    items = [item for item in node.pop("prefixItems") if isinstance(item, dict)]
    names = [str(item.get("type") or item.get("$ref", "any")).rpartition("/")[2] for item in items]
    items += [node["items"]] if isinstance(node.get("items"), dict) else []
    distinct = [item for index, item in enumerate(items) if item not in items[:index]]
    node["items"] = distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
    return f"in order: {', '.join(names)}"


def _supports_strict_mode(node: Json) -> bool:
    if not _NON_STRICT_KEYWORDS.isdisjoint(node) or _TYPE_KEYWORDS.isdisjoint(node):
        return False
    if node.get("type") != "object" and "properties" not in node:
        return True
    names, required = node.get("properties"), node.get("required", [])
    if not isinstance(names, dict) or not isinstance(required, list):
        return False
    return node["additionalProperties"] is False and all(name in required for name in names)


def _iter_subschemas(schema: Any) -> Iterator[Json]:
    if isinstance(schema, list):
        for item in schema:
            yield from _iter_subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from _iter_subschemas(list(value.values()))
            elif keyword in ("items", "prefixItems", "anyOf", "allOf", "oneOf"):
                yield from _iter_subschemas(value)
