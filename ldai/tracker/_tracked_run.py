"""Adds up several model calls, such as those of a tool loop, into one recorded run."""

from collections.abc import Callable
from time import perf_counter
from typing import Self

from ldai.errors import get_error_tokens
from ldai.models import LDAIMetrics, TokenUsage, sum_tokens
from ldai.tracker._run_tracker import get_elapsed_ms
from ldai.tracker._stream import RecordRun, StreamRecorder, TrackedStream


class TrackedRun:
    """One run that consists of several model calls. Get one from `tracker.track_run()`.

    On exit it records the total duration, the sum of the tokens, every tool call, and the outcome
    of the last model call. An exception records an error. Cancellation records no outcome.
    """

    def __init__(self, record_first_token: Callable[[int], None], record_run: RecordRun) -> None:
        self._record_first_token: Callable[[int], None] | None = record_first_token
        self._record_run = record_run
        self._started_at = perf_counter()
        self._success: bool | None = True
        self._tokens: TokenUsage | None = None
        self._tool_calls: list[str] = []
        self._streams: list[StreamRecorder] = []

    def add_response[T](self, response: T) -> T:
        """Add one model call to the run.

        Args:
            response: A vendor's response object, or `LDAIMetrics`.

        Returns:
            `response`, unchanged.

        Raises:
            MisuseError: If `response` has no known shape.
        """
        metrics = (
            response if isinstance(response, LDAIMetrics) else LDAIMetrics.from_response(response)
        )
        self._add_call(0, bool(metrics.success), metrics.tokens, metrics.tool_calls or [])
        return response

    def track_stream(self, chunks: object) -> TrackedStream:
        """Add one streamed model call. `chunks` is as for `LDAIConfigTracker.track_stream`."""
        self._streams.append(StreamRecorder(self._add_first_token, self._add_call))
        return TrackedStream(self._streams[-1], chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for stream in self._streams:
            stream.abandon()
        if error is not None:
            self._add_call(
                0, False if isinstance(error, Exception) else None, get_error_tokens(error), []
            )
        duration_ms = get_elapsed_ms(self._started_at)
        self._record_run(duration_ms, self._success, self._tokens, self._tool_calls)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _add_first_token(self, _: int) -> None:
        record, self._record_first_token = self._record_first_token, None
        if record is not None:
            record(get_elapsed_ms(self._started_at))

    def _add_call(
        self, _: int, success: bool | None, tokens: TokenUsage | None, tool_calls: list[str]
    ) -> None:
        self._success = success
        self._tokens = sum_tokens(self._tokens, tokens)
        self._tool_calls += tool_calls
