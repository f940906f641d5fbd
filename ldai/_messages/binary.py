"""Replaces base64 and binary data in text with placeholders: a model cannot read it as text."""

import dataclasses
import re
import string
from collections.abc import Mapping
from typing import Any

from ldai._json import to_data
from ldai._messages.field_access import (
    Fields,
    get_fields,
    get_first_field,
    get_public_fields,
    is_model,
    to_identifier,
)
from ldai._messages.types import MediaKind, format_placeholder, get_media_kind
from ldai._values import MAX_JSON_DEPTH
from ldai.errors import MisuseError

_DIGIT = "[A-Za-z0-9+/_-]"
# A line break inside a payload, as opposed to one before the next word.
_WRAP = rf"(?:\r?\n|(?:\\r)?\\n)(?={_DIGIT}{{20}}|{_DIGIT}{{2,20}}+=)"
_DATA_URL = (
    r"data:([\w.+\\/-]{0,100}+)(?:;[\w-]{1,30}+=[\w.%-]{1,200}+){0,3};base64,"
    # The payload may be wrapped in lines, and escaped for JSON or for a URL.
    rf"(?:{_DIGIT}++|\\/|%[23][BFDbfd]|{_WRAP})++={{0,2}}"
)
_DATA_URL_PATTERN = re.compile(_DATA_URL, re.ASCII)
# Above this count, all data URLs get the same placeholder, which needs no callback per match.
_MAX_TYPED_PLACEHOLDERS = 1000
_PLACEHOLDER = r"\[[^\[\]\n,]{1,80}+, not shown\]"
_IMAGE_LINK = r"!\[[^\]]{0,200}+\]\("
_ONLY_PLACEHOLDERS = re.compile(
    rf"(?:\s*+(?:{_IMAGE_LINK})?(?:{_PLACEHOLDER}|{_DATA_URL})\)?)++\s*+"
)

_ALPHABET = (string.ascii_letters + string.digits + "+/-_").encode()
# Maps each character to its class, so that `bytes.find` can locate long runs of base64 digits.
_CHARACTER_CLASSES = bytes(
    ord("x" if byte in _ALPHABET else {10: "\n", 13: "\n", 92: "\\"}.get(byte, " "))
    for byte in range(256)
)
_LINE_RUN = b"x" * 60
_LINE_BREAKS = (b"\n\n", b"\n", b"\\x\\x", b"\\x")
_UPPERCASE = string.ascii_uppercase.encode()
# A shorter run may be an id or a key that a judge needs, unless it starts with a file signature.
_BLOB_RUN = b"x" * 200
_FILE_SIGNATURES = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR", "JVBERi0")

_ATTACHMENT_TYPES: dict[str, MediaKind] = {
    "image": "image",
    "audio": "audio",
    "video": "video",
    "file": "file",
    "document": "file",
    "binary": "file",
}
_PAYLOAD_FIELDS = ("data", "base64", "b64_json", "blob", "bytes")
_SOURCE_FIELDS = frozenset((*_PAYLOAD_FIELDS, "source"))
_OPAQUE_FIELDS = frozenset(
    ("encrypted_content", "encrypted_index", "thought_signature", "thoughtSignature")
)
# Only in a vendor's data: a tool's own fields with these names may mean something else.
_OPAQUE_PREFIXES = ("signature", "encrypted")


def has_no_visible_text(text: str) -> bool:
    """Return whether `text` consists only of placeholders and data URLs."""
    return _ONLY_PLACEHOLDERS.fullmatch(text) is not None


def has_data_url(text: str) -> bool:
    """Return whether `text` may have a base64 data URL."""
    return ";" in text and ";base64," in text  # One character is 20 times faster to search for.


def hide_data_urls(text: str) -> str:
    """Replace each base64 data URL in `text` with a placeholder."""
    if not has_data_url(text):
        return text
    if text.count(";base64,") > _MAX_TYPED_PLACEHOLDERS:
        return _DATA_URL_PATTERN.sub(format_placeholder("file"), text)
    return _DATA_URL_PATTERN.sub(lambda match: format_placeholder(get_media_kind(match[1])), text)


def hide_base64(text: str) -> str:
    """Replace data URLs and bare runs of base64 with placeholders, in a program's output."""
    if len(text) < len(_LINE_RUN) and ";" not in text:
        return text
    text = hide_data_urls(text)
    classes = text.encode("ascii", "replace").translate(_CHARACTER_CLASSES)
    if _LINE_RUN not in classes:
        return text
    if b"\n" in classes or b"\\" in classes:
        for line_break in _LINE_BREAKS:
            classes = classes.replace(_LINE_RUN + line_break, _LINE_RUN + b"x" * len(line_break))
        classes = classes.replace(b"\n", b" ").replace(b"\\", b" ")
    classes += b" "
    min_run = _LINE_RUN if any(start in text for start in _FILE_SIGNATURES) else _BLOB_RUN
    segments, copied, end = [], 0, 0
    while (start := classes.find(min_run, end)) >= 0:
        end = classes.index(b" ", start)
        padding = 2 if text.startswith("==", end) else int(text.startswith("=", end))
        if _is_base64(text[start : end + padding]):
            segments += [text[copied:start], format_placeholder("base64 data")]
            # A short last line without padding is more likely the next word.
            next_word = -1 if padding else text.find("\n", end - 20, end)
            copied = next_word if next_word > 0 else end + padding
    return "".join([*segments, text[copied:]])


def _is_base64(run: str) -> bool:
    if run.startswith(_FILE_SIGNATURES):
        return True
    if len(run) < len(_BLOB_RUN):
        return False
    # Hex, paths, rulers and gene sequences are long runs too, but do not mix cases as base64 does.
    ends = (run[:1000] + run[-1000:]).encode()
    uppercase_count = len(ends) - len(ends.translate(None, _UPPERCASE))
    is_zeros = not ends.strip(b"A")
    return uppercase_count > len(ends) / 6 and (not ends.isupper() or run.endswith("=") or is_zeros)


def to_readable_json(value: Any, *, from_vendor: bool = False, depth: int = MAX_JSON_DEPTH) -> Any:
    """Copy `value` as plain JSON values, with a placeholder for each file and opaque blob.

    `from_vendor` also drops signatures, and fields that are `None`, which a dump may omit.
    """
    if isinstance(value, str):
        return hide_base64(value)
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, (bytes, bytearray, memoryview)):
        return format_placeholder("binary data")
    if depth == 0:
        raise MisuseError(f"a message is nested more than {MAX_JSON_DEPTH} levels deep")
    if isinstance(value, (list, tuple)):
        return [to_readable_json(item, from_vendor=from_vendor, depth=depth - 1) for item in value]
    if not isinstance(value, (dict, Mapping)):
        is_record = dataclasses.is_dataclass(value) or is_model(value)
        data = get_public_fields(value) if is_record else to_data(value)
        return to_readable_json(data, from_vendor=from_vendor, depth=depth - 1)
    if not _SOURCE_FIELDS.isdisjoint(value) and (kind := get_attachment_kind(get_fields(value))):
        return format_placeholder(kind)
    if from_vendor:
        value = {
            name: item
            for name, item in value.items()
            if item is not None and not str(name).startswith(_OPAQUE_PREFIXES)
        }
    return {
        str(name): to_readable_json(item, from_vendor=from_vendor, depth=depth - 1)
        for name, item in value.items()
        if name not in _OPAQUE_FIELDS
    }


def get_attachment_kind(fields: Fields) -> MediaKind | None:
    """Return the kind of file whose content a record holds. `None` if it only describes one."""
    if _SOURCE_FIELDS.isdisjoint(fields):
        return None
    source = get_fields(fields.get("source"))
    payload = get_first_field(fields, *_PAYLOAD_FIELDS) or get_first_field(source, *_PAYLOAD_FIELDS)
    is_encoded = isinstance(payload, str) and " " not in payload and source.get("type") != "text"
    if not is_encoded and not isinstance(payload, bytes):
        return None
    kind = _ATTACHMENT_TYPES.get(to_identifier(get_first_field(fields, "type", "kind")))
    mime_type = to_identifier(get_first_field(fields, "mime_type", "media_type"))
    if mime_type and (kind or not mime_type.startswith("text/")):
        return get_media_kind(mime_type)
    return kind
