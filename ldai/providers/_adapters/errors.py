"""Parses any vendor's error body into a `ProviderError`.

Errors often quote the request, which contains judged text. That text must not affect control flow,
so only an error's message and code fields are read, without the text that they quote.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from ldai.errors import RunError
from ldai.models import Cause
from ldai.providers._adapters.rate_limit_headers import (
    RateLimitStatus,
    parse_duration,
    parse_retry_after,
)
lazy from ldai.providers._adapters import error_patterns

_MAX_BODY_BYTES = 2**20
_MAX_MESSAGE_LENGTH = 4000
_MAX_DEPTH = 4
_MAX_LIST_ITEMS = 20
_MESSAGE_FIELDS = ("message", "Message", "detail", "error_description")
_CODE_FIELDS = ("code", "type", "status", "error_code", "reason", "quotaId", "limit_source")
_NESTED_FIELDS = ("details", "violations", "metadata", "innererror", "provider_specific_fields")

# Anthropic's error for an unknown model repeats the `model` field, which is not a quotation.
_MODEL_FIELD = re.compile(r'^\{"model":"[^"]*"')
_BASE64_DATA = re.compile(r'(?<=[",])[A-Za-z0-9+/]{4096,}+')
_QUOTED_PHRASE = re.compile(r"""(['"`])(?=([^'"`]+ [^'"`]+)\1)""")
_WORD_SEPARATOR = re.compile(r"(?:\\+(?:u[0-9a-f]{4}|[nrt])|[^a-z0-9_])+")
_ESCAPE_OR_WORD = re.compile(r"\\+(?:u[0-9a-f]{4}|[nrt])|([a-z0-9_]+)", re.IGNORECASE)
# This many consecutive words in both the request and the error count as a quotation.
_MIN_QUOTATION_WORDS = 5


class ProviderError(RunError):
    """A failed HTTP request, with the details that retries and fallbacks use.

    Attributes:
        retryable: Whether the same request can succeed later.
        retry_after: The retry delay that the server specified, in seconds.
        provider_message: The server's message and codes, without text quoted from the request.
        rate_limits: The rate limit headers of the response.
    """

    retryable = False
    retry_after: float | None = None
    provider_message = ""
    rate_limits: Sequence[RateLimitStatus] = ()


def build_retryable_error(message: str, cause: Cause) -> ProviderError:
    """Return an error for a transient failure."""
    error = ProviderError(message, cause)
    error.retryable = True
    return error


def parse_http_error(
    status: int, headers: Mapping[str, str], content: bytes, request_body: bytes = b""
) -> ProviderError:
    """Parse a response whose `status` is 300 or higher."""
    body = _decode_body(content[:_MAX_BODY_BYTES].decode(errors="replace"))
    if 300 <= status < 400:
        body = "redirects are not followed, to protect credentials; correct the base URL"
    error_type = headers.get("x-amzn-errortype", "").partition(":")[0]
    prefix = f"HTTP {status} {error_type}".strip()
    if status == 424:  # Bedrock wraps an error of the model's own server.
        status = _parse_status(_unwrap_error(body).get("originalStatusCode")) or status
    error = _build_error(prefix, status, body, request_body)
    should_retry = headers.get("x-should-retry")
    if should_retry in ("true", "false") and error.cause not in ("auth", "quota"):
        error.retryable = should_retry == "true"
    if (retry_after := parse_retry_after(headers)) is not None:
        error.retry_after = retry_after
    return error


def parse_embedded_error(body: Any, request_body: bytes = b"") -> ProviderError:
    """Parse an error inside an HTTP 200 response or a stream."""
    status = _parse_status(_unwrap_error(body).get("code"))
    return _build_error("the provider reported an error", status, body, request_body)


def _parse_status(code: object) -> int | None:
    return int(str(code)) if re.fullmatch(r"[45][0-9][0-9]", str(code)) else None


def _build_error(prefix: str, status: int | None, body: Any, request_body: bytes) -> ProviderError:
    error_object = _unwrap_error(body)
    message = _extract_message(error_object)[:_MAX_MESSAGE_LENGTH]
    fields = list(_iter_string_fields(error_object))
    codes = [value for name, value in fields if name in _CODE_FIELDS]
    # OpenRouter's moderation error has no code, only this field, whose value is judged text.
    codes += [name for name, _ in fields if name == "flagged_input"]

    @cache
    def get_request_words() -> str:
        request_text = _MODEL_FIELD.sub("", request_body.decode(errors="replace"))
        return _normalize_words(_BASE64_DATA.sub("", request_text))

    def matches_pattern(pattern: re.Pattern[str]) -> bool:
        """Whether `pattern` matches a code, or a part of the message that the request lacks."""
        phrases = (_normalize_words(match[0]).strip() for match in pattern.finditer(message))
        return any(map(pattern.search, codes)) or any(
            phrase not in get_request_words() for phrase in phrases
        )

    effective_status = status or _infer_status(codes)
    cause = _classify_error(effective_status, matches_pattern)
    description = message or json.dumps(body, default=str)[:_MAX_MESSAGE_LENGTH]
    error = ProviderError(f"{prefix}: {description}", cause, status=status)
    is_transient = cause in ("rate_limit", "server") and effective_status is not None
    error.retryable = is_transient or status == 409
    error.retry_after = parse_duration(dict(fields).get("retryDelay", ""))
    if cause != "rate_limit":
        unquoted_message = _remove_quotations(message, get_request_words())
        error.provider_message = " ".join((dict(fields).get("param", ""), unquoted_message, *codes))
    return error


def _infer_status(codes: list[str]) -> int | None:
    """Return the HTTP status that corresponds to the code of an embedded error."""
    statuses = error_patterns.STATUS_BY_CODE.items()
    return next((status for pattern, status in statuses if any(map(pattern.search, codes))), None)


def _classify_error(status: int | None, matches: Callable[[re.Pattern[str]], bool]) -> Cause:
    if matches(error_patterns.TRANSIENT_BUDGET):
        return "rate_limit"
    if status == 402 or (status != 422 and matches(error_patterns.QUOTA_EXHAUSTED)):
        return "quota"
    if matches(error_patterns.CONTENT_FILTER):
        return "content_filter"
    if status in (400, 403, 404, 410) and matches(error_patterns.UNKNOWN_MODEL):
        return "model"
    if status in (401, 403) or (status == 400 and matches(error_patterns.INVALID_API_KEY)):
        return "auth"
    if status == 429:
        return "request" if matches(error_patterns.LARGER_THAN_RATE_LIMIT) else "rate_limit"
    return "server" if status is None or status >= 500 or status == 408 else "request"


def _decode_body(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        # Truncated JSON has no readable fields, and all of it may be quoted text.
        is_json = text.lstrip().startswith(('{"', "[{"))
        return {"body": text[:_MAX_MESSAGE_LENGTH]} if is_json else text


def _unwrap_error(body: Any, depth: int = _MAX_DEPTH) -> dict[str, Any]:
    """Return the error object inside a vendor's or gateway's envelope."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    if not isinstance(body, dict):
        return {"message": body}
    # OpenRouter's message is "Provider returned error", and the upstream error is in this field.
    metadata = body.get("metadata")
    if depth and isinstance(metadata, dict) and (raw := metadata.get("raw")):
        upstream = _unwrap_error(_decode_body(raw) if isinstance(raw, str) else raw, depth - 1)
        return {**body, **upstream, "code": body.get("code"), "error_code": upstream.get("code")}
    return body


def _extract_message(value: Any, depth: int = _MAX_DEPTH) -> str:
    """Return an error's message. The `input` of a pydantic validation error is skipped."""
    if isinstance(value, str):
        nested = _decode_body(value) if depth and value.startswith('{"') else value
        if isinstance(nested, str):
            return value
        return _extract_message(_unwrap_error(nested), depth - 1)
    if not depth:
        return ""
    if isinstance(value, list):
        messages = (_extract_message(item, depth - 1) for item in value[:_MAX_LIST_ITEMS])
        return "; ".join(filter(None, messages))
    if not isinstance(value, dict):
        return ""
    if isinstance(value.get("msg"), str) and isinstance(value.get("loc"), list):
        return f"{'.'.join(map(str, value['loc']))}: {value['msg']}"
    return _extract_message(next(filter(None, map(value.get, _MESSAGE_FIELDS)), ""), depth - 1)


def _iter_string_fields(value: Any, depth: int = _MAX_DEPTH + 1) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each string field of an error and of its details."""
    if depth and isinstance(value, list):
        for item in value[:_MAX_LIST_ITEMS]:
            yield from _iter_string_fields(item, depth - 1)
    elif depth and isinstance(value, dict):
        for name, item in value.items():
            if isinstance(item, str):
                yield name, item[:100]
            elif name in _NESTED_FIELDS:
                yield from _iter_string_fields(item, depth - 1)


def _remove_quotations(message: str, request_words: str) -> str:
    """Replace the spans of `message` that repeat the request with spaces."""
    spans = [
        match.span(2)
        for match in _QUOTED_PHRASE.finditer(message)
        if _normalize_words(match[2]) in request_words
    ]
    words = [match for match in _ESCAPE_OR_WORD.finditer(message) if match[1]]
    for index in range(len(words) - _MIN_QUOTATION_WORDS + 1):
        window = words[index : index + _MIN_QUOTATION_WORDS]
        if _normalize_words(" ".join(word[0] for word in window)) in request_words:
            spans.append((window[0].start(), window[-1].end()))
    for start, end in spans:
        message = message[:start] + " " * (end - start) + message[end:]
    return message


def _normalize_words(text: str) -> str:
    """Return the lowercase words of `text`, so that escaping does not affect comparisons."""
    return _WORD_SEPARATOR.sub(" ", f" {text.lower()} ")
