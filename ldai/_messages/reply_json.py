"""Finds JSON objects in a model's reply. It tolerates syntax errors, but not truncation."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

MAX_OBJECTS = 256
_MAX_RESTARTS = 4

_KEY = r"""(?:["'\u201c][^"'\u201d\n]{0,80}+["'\u201d]|\w{1,80}+)\s*+:"""
_COMMENT = r"//[^\n]{0,200}+|/\*[^*]{0,200}+\*/"
_OBJECT_START = re.compile(rf"\{{\s*+(?:(?:{_COMMENT})\s*+)?{_KEY}")
# A quote ends a string only where the object can continue. Any other quote is unescaped content.
_CONTINUATION = rf"""\s*+(?:[:}}\]]|//|/\*|,\s*+(?:[}}\]{{\["'\u201c\d/]|{_KEY})|{_KEY})"""
_TOKEN = (  # It is slow to compile, and a valid reply never needs it.
    rf"""(?xs)(?:[\s,]++|{_COMMENT})*+(?:
        (?P<mark>[{{}}\[\]:])
      | ["\u201c](?P<double>(?:[^"\u201d\\]++|\\.|["\u201d](?!{_CONTINUATION}))*+)["\u201d]
      | '(?P<single>(?:[^'\\]++|\\.|'(?!{_CONTINUATION}))*+)'
      | (?P<bare>[^\s,:{{}}\[\]"'\u201c][^\s,:{{}}\[\]]*+)
    )"""
)
_PROSE = re.compile(r"\w \w")
_VALUE_PREFIX = re.compile(r"""(["']\s*:|[,\[])\s*$""")
_ESCAPE = re.compile(r"""\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|(\\'|\\|")""")
_LITERALS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_THINKING_START = re.compile(r"\s*+<(think|thinking|thought|reasoning)>", re.IGNORECASE)
# gpt-oss writes channels, and some servers remove the special tokens around their names.
_CHANNEL_START = re.compile(r"\s*+(?:<\|(?:start|channel)\|>|analysis)")
_FINAL_CHANNEL = r"<\|channel\|>final(?: ?<\|constrain\|> ?\w++)? ?<\|message\|>|assistantfinal"
_CHANNEL_END = re.compile(r"<\|(?:return|end)\|>\s*+$")
_THINKING_MARK = re.compile(
    rf"(?P<end>[<\[]/(?:think|thinking|thought|reasoning)[>\]]|{_FINAL_CHANNEL})"
    r"|[<\[](?:think|thinking|thought|reasoning)[>\]]|<\|channel\|>analysis",
    re.IGNORECASE,
)
_FENCE_START = re.compile(r"```[\w-]*+")


class ObjectMatch(NamedTuple):
    """`value` is `None` when `text` starts like an object, but is truncated or malformed."""

    value: dict[str, Any] | None
    text: str


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(repr(fields[name]) != repr(v) for name, v in pairs):
        raise ValueError("a field has two different values")
    return fields


_decoder = json.JSONDecoder(strict=False, object_pairs_hook=_reject_duplicate_keys)


def strip_thinking(reply: str) -> str:
    """Remove a leading thinking block. An unterminated block leaves an empty string."""
    if _CHANNEL_START.match(reply) and (final := re.search(_FINAL_CHANNEL, reply)):
        return _CHANNEL_END.sub("", reply[final.end() :])
    start = _THINKING_START.match(reply)
    return reply.partition(f"</{start[1]}>")[2] if start else reply


def strip_all_thinking(reply: str) -> str:
    """Return the text after the last thinking block, whose opening mark some servers omit.

    Raises:
        ValueError: The last block is unterminated.
    """
    masked = reply
    if _THINKING_MARK.search(reply):  # A mark inside a JSON string is quoted text.
        with suppress(ValueError):
            for value, source in find_objects(reply):
                masked = masked if value is None else masked.replace(source, " " * len(source), 1)
    marks = list(_THINKING_MARK.finditer(masked))
    if marks and not marks[-1]["end"]:
        raise ValueError("the reply ends while the model is still thinking")
    return _CHANNEL_END.sub("", reply[marks[-1].end() :]) if marks else reply


def parse_whole_object(reply: str) -> dict[str, Any] | None:
    """Parse a reply that is one JSON object, apart from a thinking block or a code fence."""
    text = reply.strip()
    if not text.startswith("{"):
        text = strip_thinking(text).strip()
        if (fence := _FENCE_START.match(text)) and text.endswith("```"):
            text = text[fence.end() : -3]
    try:
        value = _decoder.decode(text)
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) else None


def find_objects(text: str) -> Iterator[ObjectMatch]:
    """Yield each outermost object. Raises `ValueError` past `MAX_OBJECTS`."""
    position = restarts = 0
    for _ in range(MAX_OBJECTS + 1):
        if (match := _OBJECT_START.search(text, position)) is None:
            return
        start = match.start()
        try:
            value, position = _decoder.raw_decode(text, start)
        except ValueError, RecursionError:
            value, position = _parse_leniently(text, start)
        # Prose that quotes broken JSON, as a judge of JSON does, must not consume what follows.
        if value is None and restarts < _MAX_RESTARTS and _PROSE.search(text[:start][-200:]):
            restarts += 1
            position = _find_top_level_start(text, match.end(), position)
        yield ObjectMatch(value, text[start:position])
    raise ValueError(f"the reply holds more than {MAX_OBJECTS} JSON objects")


def _find_top_level_start(text: str, position: int, end: int) -> int:
    for match in _OBJECT_START.finditer(text, position, end):
        if not _VALUE_PREFIX.search(text, max(match.start() - 40, 0), match.start()):
            return match.start()
    return end


def _parse_leniently(text: str, position: int) -> tuple[dict[str, Any] | None, int]:
    """Rewrite one object as JSON: other quotes, bare keys, comments, stray or missing commas."""
    parts: list[str] = []
    depth, pattern = 0, re.compile(_TOKEN)
    while token := pattern.match(text, position):
        position, mark = token.end(), token["mark"]
        if parts and parts[-1] not in ("{", "[", ":") and mark not in ("}", "]", ":"):
            parts.append(",")
        if mark:
            parts.append(mark)
        elif bare := token["bare"]:
            parts.append(_LITERALS.get(bare.lower()) or json.dumps(bare))
        else:
            parts.append(
                '"' + _ESCAPE.sub(_fix_escape, token["double"] or token["single"] or "") + '"'
            )
        depth += (mark == "{") - (mark == "}")
        if depth == 0:
            return parse_whole_object("".join(parts)), position
    return None, len(text)


def _fix_escape(match: re.Match[str]) -> str:
    if match[1] is None:
        return match[0]
    return "'" if match[1] == "\\'" else "\\" + match[1]
