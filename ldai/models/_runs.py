"""The outcome of a model run: its reply, tool calls and usage."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ldai._values import drop_none
lazy from ldai._messages.metrics import read_metrics


class BilledRequest(NamedTuple):
    """The usage of one HTTP request, as the vendor bills it.

    Attributes:
        service_tier: The tier that the response reports, such as `"flex"` or `"batch"`.
        cost_usd: The cost that a gateway reports.
        model: The model id that was sent, if it differs from the config's model name.
        share: The fraction of the request that is charged to this usage, for combined judges.
    """

    input: int
    output: int
    cached: int = 0
    cache_write: int = 0
    service_tier: str | None = None
    cost_usd: float | None = None
    model: str | None = None
    share: float = 1.0


@dataclass(slots=True)
class TokenUsage:
    """The tokens that a call used. `output` includes reasoning tokens.

    `cached` were read from the vendor's prompt cache, and `cache_write` were written to it. Both
    are included in `input`, and 0 if unknown. `requests` itemizes the usage for pricing.
    """

    total: int
    input: int
    output: int
    cached: int = 0
    cache_write: int = 0
    requests: tuple[BilledRequest, ...] = field(default=(), compare=False, repr=False, kw_only=True)

    def to_dict(self) -> dict[str, int]:
        """Return a JSON-compatible dict. Cache counts of 0 are omitted."""
        cache = drop_none(cached=self.cached or None, cacheWrite=self.cache_write or None)
        return {"total": self.total, "input": self.input, "output": self.output, **cache}


def sum_tokens(*usages: TokenUsage | None) -> TokenUsage | None:
    """Return the sum of the usages that are not `None`, or `None` if all are."""
    known = [usage for usage in usages if usage is not None]
    if len(known) < 2:
        return known[0] if known else None
    counts = ((u.total, u.input, u.output, u.cached, u.cache_write) for u in known)
    totals = (sum(filter(None, column)) for column in zip(*counts, strict=True))
    return TokenUsage(*totals, requests=sum((usage.requests for usage in known), ()))


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's call of a tool and, once the tool has run, its result.

    `arguments` is an object, or a JSON string that may be malformed.
    """

    name: str
    arguments: Any = None
    id: str | None = None
    result: str | None = None
    is_error: bool = False


@dataclass(slots=True)
class LDAIMetrics:
    """The outcome, token usage, tool calls and duration of one model run."""

    success: bool
    tokens: TokenUsage | None = None
    tool_calls: list[str] | None = None
    duration_ms: float | None = None

    @staticmethod
    def from_response(response: object) -> LDAIMetrics:
        """Extract the metrics from the response object of a vendor's client or an agent framework.

        Returns:
            The metrics. `success` is false for a truncated, refused or filtered response.

        Raises:
            MisuseError: `response` has no known format.

        Example:
            response = tracker.track_metrics_of(LDAIMetrics.from_response, call_the_model)
        """
        return read_metrics(response)

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-compatible dict with LaunchDarkly's field names."""
        return drop_none(
            success=self.success,
            tokens=self.tokens and self.tokens.to_dict(),
            toolCalls=self.tool_calls and list(self.tool_calls),
            durationMs=self.duration_ms,
        )


@dataclass(slots=True)
class RunnerResult:
    """A model's reply.

    Attributes:
        content: The text, or the error message if `metrics.success` is false.
        metrics: The outcome and the token usage of the call.
        raw: The vendor's response object.
        parsed: The structured output, if the runner has already parsed it.
        tool_calls: The tool calls that the model requests. Only a `ChatRunner` returns these.
        echo: The reply as messages in the vendor's format, which the runner resends next turn.
    """

    content: str
    metrics: LDAIMetrics
    raw: Any = None
    parsed: Any = None
    tool_calls: Sequence[ToolCall] = ()
    echo: Sequence[Any] = ()
