"""Reads a run's metrics from the response of an application's own model call."""

from itertools import chain
from typing import Any

from ldai._messages.field_access import get_fields
from ldai._messages.parsing import (
    is_runner_result,
    open_response,
    parse_response,
    read_entry_leniently,
)
from ldai._messages.parsing.base import RefusalPart
from ldai._messages.types import Part, TextPart, ToolCallPart
from ldai._messages.usage import check_stop_reason, is_natural_stop, read_billed_usage
from ldai.errors import RunError
from ldai.models import LDAIMetrics, RunnerResult, ToolCall, sum_tokens


def read_metrics(response: Any) -> LDAIMetrics:
    """Return whether `response` is a success, its token usage, and the tools that it called."""
    if isinstance(response, str):
        return LDAIMetrics(True)
    if is_runner_result(response):
        own = response.metrics
        names = own.tool_calls or [call.name for call in getattr(response, "tool_calls", ())]
        return LDAIMetrics(bool(own.success), own.tokens, list(names) or None, own.duration_ms)
    choices = open_response(response)
    fields = get_fields(response)
    usages = [read_billed_usage(usage, fields) for choice in choices for usage in choice.usages]
    success, tool_names = False, []
    for choice in choices:
        part_lists = list(map(_read_parts, choice.entries)) or [[]]
        is_refusal = any(isinstance(part, RefusalPart) for part in part_lists[-1])
        success |= is_natural_stop(choice.stop_reason) and not is_refusal
        tool_names += [p.name for p in chain(*part_lists) if isinstance(p, ToolCallPart)]
    return LDAIMetrics(success, sum_tokens(*usages), tool_names or None)


def to_runner_result(response: Any) -> RunnerResult:
    """Convert the vendor's response that a runner returned.

    Raises:
        RunError: The model refused, or did not end its reply by itself.
        MisuseError: `response` has an unknown shape.
    """
    parts = parse_response(response).response.parts
    metrics = read_metrics(response)
    text = "\n".join(part.text for part in parts if isinstance(part, TextPart))
    if not metrics.success:
        stop_reason = open_response(response)[0].stop_reason
        try:
            check_stop_reason("refusal" if is_natural_stop(stop_reason) else stop_reason, text)
        except RunError as error:
            error.tokens = metrics.tokens
            raise
    calls = [
        ToolCall(part.name, part.arguments, part.id or None)
        for part in parts
        if isinstance(part, ToolCallPart)
    ]
    return RunnerResult(text, metrics, raw=response, tool_calls=calls)


def get_tool_names(entry: object) -> list[str]:
    """Return the name of each tool call in one entry of a response."""
    return [part.name for part in _read_parts(entry) if isinstance(part, ToolCallPart)]


def _read_parts(entry: object) -> list[Part]:
    # A malformed entry has none: tracking must not cost the application its response.
    return [part for message in read_entry_leniently(entry) for part in message.parts]
