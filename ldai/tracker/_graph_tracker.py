"""Records the metrics of one run of an agent graph."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ldai._values import to_list
from ldai.errors import get_error_tokens
from ldai.models import TokenUsage
from ldai.tracker._event_values import is_token_usage, to_amount, to_key
from ldai.tracker._run_tracker import RunTracker


@dataclass(slots=True)
class AIGraphMetrics:
    """The metrics of one run of a graph. `path` is the keys of the agents that ran, in order."""

    success: bool | None
    path: list[str] = field(default_factory=list)
    duration_ms: float | None = None
    tokens: TokenUsage | None = None


class AIGraphTracker(RunTracker[AIGraphMetrics]):
    """Records one run of an agent graph. Get one from `graph.create_tracker()`. Thread-safe.

    The outcome, duration and tokens are recorded once: a duplicate is logged and dropped.
    """

    __slots__ = ()

    @property
    def graph_key(self) -> str:
        """The key of the graph's flag."""
        return str(self._data["graphKey"])

    def track_invocation_success(self) -> None:
        """Record that the run succeeded."""
        if self._record_once("success or failure", True):
            self._send("$ld:ai:graph:invocation_success")

    def track_invocation_failure(self) -> None:
        """Record that the run failed."""
        if self._record_once("success or failure", False):
            self._send("$ld:ai:graph:invocation_failure")

    def track_duration(self, duration: float) -> None:
        """Record the run's length in milliseconds."""
        self._send_once("duration", "$ld:ai:graph:duration:total", duration)

    def track_total_tokens(self, tokens: TokenUsage | None) -> None:
        """Record the tokens that all the agents used together."""
        if (
            tokens is None
            or not is_token_usage(tokens)
            or not self._record_once("token usage", tokens)
        ):
            return
        if total := to_amount(tokens.total, "token count"):
            self._send("$ld:ai:graph:total_tokens", total)

    def track_path(self, path: Iterable[str]) -> None:
        """Record the keys of the agents that ran, in order."""
        keys = [to_key(key, "path") for key in to_list(path)]
        if None not in keys:
            self._recorded.setdefault("path", []).extend(keys)
            self._send("$ld:ai:graph:path", path=keys)

    def track_redirect(self, source_key: str, redirected_target: str) -> None:
        """Record that an agent redirected the run to a node outside its edges."""
        self._send_step("redirect", sourceKey=source_key, redirectedTarget=redirected_target)

    def track_handoff_success(self, source_key: str, target_key: str) -> None:
        """Record that one agent handed the run to another."""
        self._send_step("handoff_success", sourceKey=source_key, targetKey=target_key)

    def track_handoff_failure(self, source_key: str, target_key: str) -> None:
        """Record that a handoff from one agent to another failed."""
        self._send_step("handoff_failure", sourceKey=source_key, targetKey=target_key)

    def track_graph_metrics_of[T](
        self, metrics_extractor: Callable[[T], AIGraphMetrics | None], func: Callable[[], T]
    ) -> T:
        """Call `func`, and record its duration and the metrics extracted from its value."""
        return self._measure(metrics_extractor, func)

    async def track_graph_metrics_of_async[T](
        self,
        metrics_extractor: Callable[[T], AIGraphMetrics | None],
        func: Callable[[], Awaitable[T]],
    ) -> T:
        """The same as `track_graph_metrics_of`, for an async `func`."""
        return await self._measure_async(metrics_extractor, func)

    def get_summary(self) -> AIGraphMetrics:
        """Return what this tracker has recorded so far."""
        return AIGraphMetrics(
            self._get_recorded("success or failure"),
            list(self._recorded.get("path", ())),
            self._get_recorded("duration"),
            self._get_recorded("token usage"),
        )

    def track_metrics(self, metrics: AIGraphMetrics, duration_ms: float | None = None) -> None:
        """Record a finished run. `duration_ms` is used if the metrics have none of their own."""
        duration = duration_ms if metrics.duration_ms is None else metrics.duration_ms
        if duration is not None:
            self.track_duration(duration)
        if metrics.success:
            self.track_invocation_success()
        else:
            self.track_invocation_failure()
        if metrics.path:
            self.track_path(metrics.path)
        self.track_total_tokens(metrics.tokens)

    def _send_step(self, step: str, **agents: str) -> None:
        keys: dict[str, Any] = {field: to_key(key, step) for field, key in agents.items()}
        if None not in keys.values():
            self._send(f"$ld:ai:graph:{step}", **keys)

    def _track_failure(self, error: BaseException, measured_ms: int) -> None:
        self.track_metrics(AIGraphMetrics(False, tokens=get_error_tokens(error)), measured_ms)
