"""Reads a model call's token usage and stop reason, in any vendor's format."""

from collections.abc import Mapping
from typing import Any

from ldai._messages.field_access import get_fields, get_first_field, to_identifier, to_items
from ldai.errors import RunError
from ldai.models import BilledRequest, Cause, TokenUsage, sum_tokens

_INPUT_FIELDS = (
    *("prompt_tokens", "input_tokens", "prompt_token_count", "prompt_eval_count"),
    "total_input_tokens",
)
_OUTPUT_FIELDS = (
    *("completion_tokens", "output_tokens", "candidates_token_count", "eval_count"),
    "total_output_tokens",
)
_COUNT_FIELDS = frozenset((*_INPUT_FIELDS, *_OUTPUT_FIELDS, "total_tokens"))
_TOOL_INPUT_FIELDS = ("tool_use_prompt_token_count", "total_tool_use_tokens")
_DETAIL_FIELDS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")
# Anthropic and Bedrock exclude these from the input count. All other vendors include them.
_SEPARATE_READ_FIELDS = ("cache_read_input_tokens",)
_SEPARATE_WRITE_FIELDS = ("cache_creation_input_tokens", "cache_write_input_tokens")
_READ_FIELDS = (
    *("cached_tokens", "cache_read", "cache_read_tokens", "cached_content_token_count"),
    *("total_cached_tokens", *_SEPARATE_READ_FIELDS),
)
_WRITE_FIELDS = ("cache_write_tokens", "cache_creation", *_SEPARATE_WRITE_FIELDS)
# LangChain reports Anthropic's cache writes by their lifetime, and sets their sum to 0.
_WRITE_FIELDS_BY_LIFETIME = ("ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
_CACHE_FIELDS = frozenset((*_READ_FIELDS, *_WRITE_FIELDS, *_WRITE_FIELDS_BY_LIFETIME))


def get_token_count(usage: Mapping[str, Any], *names: str) -> int:
    """Return the first of the named counts that is a positive number, or 0."""
    for name in names:
        if name in usage and isinstance(count := usage[name], (int, float)) and 0 < count < 1e12:
            return int(count)
    return 0


def read_usage(usage: object) -> TokenUsage | None:
    """Read a vendor's or a framework's token counts, or return `None` if `usage` has none."""
    return _read_usage_fields(get_fields(usage))


def _read_usage_fields(fields: Mapping[str, Any]) -> TokenUsage | None:
    top_level = _read_counts(fields)
    if top_level is None or "iterations" not in fields:
        return top_level
    # Anthropic's top-level counts exclude some iterations, such as a compaction.
    total = sum_tokens(*[_read_counts(get_fields(item)) for item in to_items(fields["iterations"])])
    return total if total and total.total > top_level.total else top_level


def read_response_usage(response: Mapping[str, Any]) -> TokenUsage | None:
    """Read the `usage` of one HTTP response, with the service tier and cost that it reports."""
    return read_billed_usage(response.get("usage"), response)


def read_billed_usage(usage: object, response: Mapping[str, Any]) -> TokenUsage | None:
    """Do what `read_usage` does, and itemize the usage as one request of `response`."""
    fields = get_fields(usage)
    if (tokens := _read_usage_fields(fields)) is None:
        return None
    tier = get_first_field(response, "service_tier", "serviceTier") or fields.get("service_tier")
    if tier is not None:  # Converse wraps it in an object.
        tier = to_identifier(get_fields(tier).get("type", tier))
    cost = _read_cost(fields.get("cost"))
    if cost is not None and fields.get("is_byok"):  # OpenRouter's `cost` is then only its fee.
        cost += (
            _read_cost(get_fields(fields.get("cost_details")).get("upstream_inference_cost")) or 0
        )
    counts = tokens.input, tokens.output, tokens.cached, tokens.cache_write
    tokens.requests = (BilledRequest(*counts, tier or None, cost),)
    return tokens


def _read_cost(value: object) -> float | None:
    if isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < 1e12:
        return float(value)
    return None


def _read_counts(fields: Mapping[str, Any]) -> TokenUsage | None:
    if _COUNT_FIELDS.isdisjoint(fields):
        return None
    input = get_token_count(fields, *_INPUT_FIELDS) + get_token_count(fields, *_TOOL_INPUT_FIELDS)
    if fields.keys().isdisjoint(("prompt_tokens", *_DETAIL_FIELDS)):
        input += get_token_count(fields, *_SEPARATE_READ_FIELDS)
        input += get_token_count(fields, *_SEPARATE_WRITE_FIELDS)
    total = get_token_count(fields, "total_tokens", "total_token_count")
    # Gemini includes thinking tokens only in the total.
    output = max(get_token_count(fields, *_OUTPUT_FIELDS), total - input if input else 0)
    total = max(total, input + output)
    cache = {**fields, **get_fields(get_first_field(fields, *_DETAIL_FIELDS))}
    if not any(map(cache.get, _CACHE_FIELDS.intersection(cache))):
        return TokenUsage(total, input, output)
    cached = min(get_token_count(cache, *_READ_FIELDS), input)
    written = get_token_count(cache, *_WRITE_FIELDS) or sum(
        [get_token_count(cache, name) for name in _WRITE_FIELDS_BY_LIFETIME]
    )
    return TokenUsage(total, input, output, cached, min(written, input - cached))


_NATURAL_STOPS = frozenset(
    {"", "stop", "end_turn", "stop_sequence", "completed", "complete", "end", "eos", "eos_token"}
    | {"tool_calls", "tool_call", "tool_use", "function_call", "requires_action"}
)
_STOP_FAILURES: dict[str, tuple[Cause, str]] = {
    **dict.fromkeys(
        (
            "length",
            "model_length",
            "max_tokens",
            "max_output_tokens",
            "model_context_window_exceeded",
            "reasoning_deadline_exceeded",
            "incomplete",
            "pause_turn",
            "budget_exceeded",
            "requires_continuation",
        ),
        ("truncated", "the reply was truncated"),
    ),
    **dict.fromkeys(
        (
            "content_filter",
            "content_filtered",
            "guardrail_intervened",
            "safety",
            "recitation",
            "blocklist",
            "prohibited_content",
            "spii",
        ),
        ("content_filter", "a content filter blocked the reply"),
    ),
    **dict.fromkeys(
        (
            "schema_enforcement_failed",
            "malformed_model_output",
            "malformed_tool_use",
            "malformed_function_call",
        ),
        ("reply", "the model's output was malformed"),
    ),
    **dict.fromkeys(("error", "failed", "cancelled"), ("server", "the provider reported an error")),
    "refusal": ("refusal", "the model refused"),
}


def is_natural_stop(reason: object) -> bool:
    """Return whether the model ended by itself. No reason counts; an unknown one does not."""
    return to_identifier(reason).lower() in _NATURAL_STOPS


def check_stop_reason(reason: object, message: object = None) -> None:
    """Raise `RunError` unless the model ended its reply by itself."""
    if is_natural_stop(reason):
        return
    # Gemini's gateway adds a detail, as in "content_filter: RECITATION".
    name = to_identifier(reason).lower().partition(":")[0]
    cause, description = _STOP_FAILURES.get(
        name, ("reply", "the reply ended for an unknown reason")
    )
    detail = f": {message!s:.1000}" if message and cause != "truncated" else ""
    raise RunError(f"{description} ({to_identifier(reason):.100}){detail}", cause)
