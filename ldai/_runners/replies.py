"""Converts what a runner returns to a `RunnerResult`, and what it raises to a `RunError`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

from ldai._json import to_data, to_json
from ldai.errors import MisuseError, RunError, format_error
from ldai.models import Cause, LDAIMetrics, RunnerResult, TokenUsage
lazy from ldai._messages.metrics import to_runner_result

_CAUSES_BY_STATUS: dict[int, Cause] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "model",
    408: "timeout",
    429: "rate_limit",
}


def convert_reply(reply: Any, output_type: Mapping[str, Any] | None) -> RunnerResult:
    """Return a runner's return value as a successful result.

    Raises:
        RunError: The value reports a failure, or has an unknown type.
    """
    if not isinstance(reply, RunnerResult):
        return _convert_value(reply, output_type)
    metrics = reply.metrics
    if not isinstance(metrics, LDAIMetrics):
        raise RunError(f"RunnerResult.metrics must be LDAIMetrics, got {type(metrics).__name__}")
    if metrics.tokens is not None and not isinstance(metrics.tokens, TokenUsage):
        kind = type(metrics.tokens).__name__
        raise RunError(f"metrics.tokens must be a TokenUsage or None, got {kind}")
    if not metrics.success:
        message = str(reply.content or "the runner reported a failure with no message")
        raise RunError(message, tokens=metrics.tokens)
    return reply


def _convert_value(value: Any, output_type: Mapping[str, Any] | None) -> RunnerResult:
    if isinstance(value, str):
        return RunnerResult(value, LDAIMetrics(True))
    if isinstance(value, Mapping) and value.keys() == {"raw", "parsed", "parsing_error"}:
        # LangChain's `with_structured_output(..., include_raw=True)`.
        result = _convert_value(value["raw"], None)
        if value["parsed"] is not None:
            result.parsed, result.tool_calls = to_data(value["parsed"]), ()
            result.content = to_json(result.parsed)
        return result
    is_object = isinstance(value, Mapping) or is_dataclass(value) or hasattr(value, "model_dump")
    schema_fields = (output_type or {}).get("properties") or {}
    names = value if isinstance(value, Mapping) else getattr(value, "__dict__", ())
    # Structured output can resemble a response, as {"content": "..."} does.
    if not (is_object and names and schema_fields.keys() >= set(names)):
        with suppress(MisuseError):
            return to_runner_result(value)
    if is_object and output_type:
        return RunnerResult(to_json(data := to_data(value)), LDAIMetrics(True), value, data)
    raise RunError(
        "the runner must return a str, a vendor's response object or a RunnerResult, "
        f"got {type(value).__name__}"
    )


def raise_vendor_error(error: Exception) -> None:
    """Raise a `RunError` with the matching cause if `error` has an HTTP status."""
    if not isinstance(error, (RunError, MisuseError)) and (status := _get_status(error)):
        cause = _CAUSES_BY_STATUS.get(status, "server" if status >= 500 else "request")
        if getattr(error, "code", None) == "insufficient_quota":  # OpenAI sends this with a 429.
            cause = "quota"
        raise RunError(format_error(error), cause, status=status) from error


def _get_status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    metadata = response.get("ResponseMetadata") if isinstance(response, Mapping) else None
    candidates = (
        getattr(error, "status_code", None),  # openai, anthropic, litellm
        getattr(response, "status_code", None),  # httpx, requests
        metadata and metadata.get("HTTPStatusCode"),  # botocore
        getattr(error, "code", None),  # google-genai, urllib
    )
    return next((int(c) for c in candidates if isinstance(c, int) and 400 <= c <= 599), None)
