"""Records the metrics of one model run."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from time import perf_counter

from ldai.errors import MisuseError, get_error_tokens
from ldai.models import JudgeResult, LDAIMetrics, TokenUsage
from ldai.tracker._event_values import (
    build_run_events,
    build_score_events,
    to_key,
)
from ldai.tracker._run_tracker import RunTracker, get_elapsed_ms
lazy from ldai.tracker._stream import StreamRecorder, TrackedStream
lazy from ldai.tracker._token import encode_token
lazy from ldai.tracker._tracked_run import TrackedRun


class FeedbackKind(Enum):
    """A user's feedback on a response."""

    Positive = "positive"
    Negative = "negative"


@dataclass(frozen=True, slots=True)
class LDAIMetricSummary:
    """What a tracker has recorded so far."""

    duration_ms: float | None
    success: bool | None
    feedback: dict[str, FeedbackKind] | None
    tokens: TokenUsage | None
    time_to_first_token: float | None
    tool_calls: list[str]
    resumption_token: str


class LDAIConfigTracker(RunTracker[LDAIMetrics]):
    """Records one run of a config. Get one from `config.create_tracker()`. Thread-safe.

    Tool calls and judge results may repeat. Every other metric is recorded once: a duplicate is
    logged and dropped. So is a value that JSON cannot represent, such as NaN.

    Example:
        tracker = ai.completion_config("support-bot", context).create_tracker()
        reply = tracker.track_metrics_of(LDAIMetrics.from_response, call_the_model)
    """

    __slots__ = ()

    @property
    def resumption_token(self) -> str:
        """Lets another process add to this run, through `LDAIClient.create_tracker`."""
        return encode_token(self._data)

    def track_duration(self, duration: float) -> None:
        """Record the run's length in milliseconds."""
        self._record_metrics(duration=duration)

    def track_duration_of[T](self, func: Callable[[], T]) -> T:
        """Call `func` and record how long it took, even if it raises."""
        started_at = perf_counter()
        try:
            return func()
        finally:
            self.track_duration(get_elapsed_ms(started_at))

    def track_time_to_first_token(self, time_to_first_token: float) -> None:
        """Record the time to the first token in milliseconds."""
        self._send_once("time to first token", "$ld:ai:tokens:ttf", time_to_first_token)

    def track_tokens(self, tokens: TokenUsage) -> None:
        """Record the total, input and output tokens. A count of 0 or `None` is not sent."""
        self._record_metrics(tokens=tokens)

    def track_success(self) -> None:
        """Record that the run succeeded."""
        self._record_metrics(success=True)

    def track_error(self) -> None:
        """Record that the run failed."""
        self._record_metrics(success=False)

    def track_feedback(self, feedback: FeedbackKind | Mapping[str, FeedbackKind]) -> None:
        """Record a user's feedback: a `FeedbackKind`, or `{"kind": FeedbackKind.Positive}`."""
        kind = FeedbackKind(feedback["kind"] if isinstance(feedback, Mapping) else feedback)
        if self._record_once("feedback", kind):
            self._send(f"$ld:ai:feedback:user:{kind.value}")

    def track_tool_call(self, tool_key: str) -> None:
        """Record one call of the tool with this name."""
        if (key := to_key(tool_key, "tool call")) is not None:
            self._recorded.setdefault("tool calls", []).append(key)
            self._send("$ld:ai:tool_call", toolKey=key)

    def track_tool_calls(self, tool_calls: Iterable[str]) -> None:
        """Record one call for each tool name."""
        if isinstance(tool_calls, (str, bytes)):
            raise MisuseError(
                f"tool_calls must be a list of names, got {type(tool_calls).__name__}; "
                "use track_tool_call for one name"
            )
        for tool_key in tool_calls:
            self.track_tool_call(tool_key)

    def track_judge_result(self, judge_result: JudgeResult | Iterable[JudgeResult]) -> None:
        """Record scores against this run. A skipped or failed result records nothing.

        Args:
            judge_result: One result, or several, such as an `Evaluator` returns.
        """
        results = (judge_result,) if isinstance(judge_result, JudgeResult) else judge_result
        for name, data, score in build_score_events(self._data, results):
            self._events.record(self._context, data, [(name, score)], is_score=True)

    def track_metrics_of[T](
        self, metrics_extractor: Callable[[T], LDAIMetrics | None], func: Callable[[], T]
    ) -> T:
        """Call `func`, and record its duration and the metrics extracted from its value.

        If `func` raises, the duration and an error are recorded and the exception propagates.

        Args:
            metrics_extractor: Turns the value of `func` into `LDAIMetrics`. If it raises or
                returns `None`, only the duration is recorded.
            func: Makes the model call. Its value is returned.
        """
        return self._measure(metrics_extractor, func)

    async def track_metrics_of_async[T](
        self,
        metrics_extractor: Callable[[T], LDAIMetrics | None],
        func: Callable[[], Awaitable[T]],
    ) -> T:
        """The same as `track_metrics_of`, for an async `func`."""
        return await self._measure_async(metrics_extractor, func)

    def track_stream(self, chunks: object) -> TrackedStream:
        """Wrap a vendor's sync or async stream, forward each chunk, and record the run.

        An interrupted stream records an error. One that the caller abandons records no outcome.

        Example:
            with tracker.track_stream(client.messages.stream(**arguments)) as stream:
                for text in stream.text_stream:
                    print(text, end="")

        Args:
            chunks: The stream, or a context manager, awaitable or function that gives it. The clock
                starts now, so pass a function where the client's call would send the request first.
        """
        return TrackedStream(
            StreamRecorder(self.track_time_to_first_token, self._record_metrics), chunks
        )

    def track_run(self) -> TrackedRun:
        """Record several model calls, such as a tool loop's, as one run when the block exits.

        Example:
            with tracker.track_run() as run:
                response = run.add_response(client.chat.completions.create(**arguments))
        """
        return TrackedRun(self.track_time_to_first_token, self._record_metrics)

    def get_summary(self) -> LDAIMetricSummary:
        """Return what this tracker has recorded so far."""
        feedback = self._get_recorded("feedback")
        return LDAIMetricSummary(
            duration_ms=self._get_recorded("duration"),
            success=self._get_recorded("success or error"),
            feedback=feedback and {"kind": feedback},
            tokens=self._get_recorded("token usage"),
            time_to_first_token=self._get_recorded("time to first token"),
            tool_calls=list(self._recorded.get("tool calls", ())),
            resumption_token=self.resumption_token,
        )

    def track_metrics(self, metrics: LDAIMetrics, duration_ms: float | None = None) -> None:
        """Record a finished run. `duration_ms` is used if the metrics have none of their own."""
        duration = duration_ms if metrics.duration_ms is None else metrics.duration_ms
        self._record_metrics(duration, bool(metrics.success), metrics.tokens, metrics.tool_calls)

    def _track_failure(self, error: BaseException, measured_ms: int) -> None:
        self.track_metrics(LDAIMetrics(False, get_error_tokens(error)), measured_ms)

    def _record_metrics(
        self,
        duration: float | None = None,
        success: bool | None = None,
        tokens: TokenUsage | None = None,
        tool_calls: Iterable[str] | None = None,
    ) -> None:
        """Send the events that nearly every run has, in one call to the sink."""
        metrics = build_run_events(self._recorded, duration, success, tokens)
        self._events.record(self._context, self._data, metrics)
        if tool_calls:
            self.track_tool_calls(tool_calls)
