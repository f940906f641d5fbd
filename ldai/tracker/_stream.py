"""Wraps a vendor's stream: forwards its chunks, and records the call."""

import inspect
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack
from time import perf_counter
from typing import Any, Self

from ldai._logging import log
from ldai._messages.field_access import is_model
from ldai._messages.streaming import ChunkReader
from ldai.errors import MisuseError
from ldai.models import TokenUsage
from ldai.tracker._run_tracker import get_elapsed_ms

_STREAM_PROTOCOLS = ("__iter__", "__aiter__", "__enter__", "__aenter__", "__await__")

type RecordRun = Callable[[int, bool | None, TokenUsage | None, list[str]], None]
"""Takes the duration in milliseconds, the outcome, the tokens and the names of the tool calls."""


class StreamRecorder:
    """Records one streamed call, once. As a context manager, it records an exception's outcome."""

    def __init__(self, record_first_token: Callable[[int], None], record_run: RecordRun) -> None:
        self.reader = ChunkReader()
        self.latest_text = ""
        self._record_first_token = record_first_token
        self._record_run = record_run
        self._started_at = perf_counter()
        self._is_recorded = self._has_first_token = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, MisuseError):
            return
        if isinstance(error, (StopIteration, StopAsyncIteration)):
            self._record(True)
        elif isinstance(error, Exception):
            self._record(False)
        else:  # The caller was cancelled or interrupted.
            self.abandon()

    def add_chunk(self, chunk: object) -> None:
        """Read the next chunk, and record the first token or the end of the call."""
        try:
            self.latest_text = self.reader.read(chunk)
        except Exception as error:  # Analytics must never break a reply.
            self.latest_text = ""
            log.warning("Reading a stream's chunk raised %s.", type(error).__name__)
        if self.reader.has_output and not self._has_first_token:
            self._has_first_token = True
            self._record_first_token(get_elapsed_ms(self._started_at))
        if self.reader.is_over:  # Many callers stop iterating at the last event.
            self._record(True)

    def abandon(self) -> None:
        """Record a call that the caller stopped reading. If unfinished, it has no outcome."""
        self._record(self.reader.has_stopped or None)

    def _record(self, is_complete: bool | None) -> None:
        if not self._is_recorded:
            self._is_recorded = True
            metrics = self.reader.get_metrics()
            success = is_complete and bool(metrics.success)
            duration_ms = get_elapsed_ms(self._started_at)
            self._record_run(duration_ms, success, metrics.tokens, metrics.tool_calls or [])


class TrackedStream:
    """A vendor's stream that records its run. Get one from `tracker.track_stream`.

    Use it as you would the vendor's own: with `for` or `async for`, and `with` or `async with`.
    Its other attributes are those of the vendor's stream.
    """

    def __init__(self, recorder: StreamRecorder, chunks: Any) -> None:
        self._recorder = recorder
        self._chunks: Any = None
        self._exits = ExitStack()
        self._async_exits = AsyncExitStack()
        with self._recorder:
            self._source = _unwrap_stream(chunks() if callable(chunks) else chunks)

    @property
    def text(self) -> str:
        """The answer's text so far, which is the whole answer once the stream has ended."""
        return self._recorder.reader.text

    @property
    def text_stream(self) -> Any:
        """An iterator of the answer's text alone. It is async if the stream is."""
        return self._iter_text_async() if self._is_async() else self._iter_text()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._recorder:
            if self._chunks is None:
                self._open()
            try:
                chunk = next(self._chunks)
            except BaseException:
                self._exits.close()
                raise
        self._recorder.add_chunk(chunk)
        return chunk

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        with self._recorder:
            if self._chunks is None:
                await self._open_async()
            try:
                chunk = await anext(self._chunks)
            except BaseException:
                await self._async_exits.aclose()
                raise
        self._recorder.add_chunk(chunk)
        return chunk

    def __enter__(self) -> Self:
        with self._recorder:
            self._open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        with self._recorder:
            await self._open_async()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def close(self) -> Any:
        """Close the vendor's stream. A run that had not ended is neither a success nor an error.

        For an async stream, await the result, as you would with the vendor's own.
        """
        if self._is_async():
            return self.aclose()
        self._recorder.abandon()
        with self._exits:
            if hasattr(self._source, "close"):
                self._source.close()
        return None

    async def aclose(self) -> None:
        """The same as `close`, for an async stream."""
        self._recorder.abandon()
        async with self._async_exits:
            close = getattr(self._source, "aclose", None) or getattr(self._source, "close", None)
            if close and inspect.isawaitable(closing := close()):
                await closing

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._source, name)
        if not name.startswith(("get_final_", "until_done")):
            return attribute

        # These helpers read the rest of the stream, which has to pass through here to be counted.
        def call_after_draining() -> Any:
            for _ in self:
                pass
            return attribute()

        async def call_after_draining_async() -> Any:
            async for _ in self:
                pass
            return await attribute()

        return call_after_draining_async if self._is_async() else call_after_draining

    def _is_async(self) -> bool:
        return not (hasattr(self._source, "__iter__") or hasattr(self._source, "__enter__"))

    def _open(self) -> None:
        """Enter the source if it is a context manager, and start to iterate over it."""
        if self._is_async():
            raise MisuseError("this stream is async: use `async for` or `async with`")
        if not hasattr(self._source, "__iter__"):
            with ExitStack() as opened:  # It is exited at once if it yields no stream.
                self._source = _unwrap_stream(opened.enter_context(self._source))
                self._exits = opened.pop_all()
        self._chunks = iter(self._source) if self._chunks is None else self._chunks

    async def _open_async(self) -> None:
        """Await the source or enter it, as it needs, and start to iterate over it."""
        if not hasattr(self._source, "__aiter__"):
            if not self._is_async():
                raise MisuseError("this stream is not async: use `for` or `with`")
            if inspect.isawaitable(self._source):
                self._source = _unwrap_stream(await self._source)
        if not hasattr(self._source, "__aiter__"):
            async with AsyncExitStack() as opened:
                self._source = _unwrap_stream(await opened.enter_async_context(self._source))
                self._async_exits = opened.pop_all()
        self._chunks = aiter(self._source) if self._chunks is None else self._chunks

    def _iter_text(self) -> Iterator[str]:
        for _ in self:
            if self._recorder.latest_text:
                yield self._recorder.latest_text

    async def _iter_text_async(self) -> AsyncIterator[str]:
        async for _ in self:
            if self._recorder.latest_text:
                yield self._recorder.latest_text


def _unwrap_stream(value: Any) -> Any:
    """Return the stream that a client's call gave, and reject a complete response."""
    if isinstance(value, Mapping) and "stream" in value:  # Bedrock's `converse_stream`
        return value["stream"]
    is_response = isinstance(value, (str, bytes, Mapping)) or is_model(value)
    if is_response or not any(hasattr(value, name) for name in _STREAM_PROTOCOLS):
        raise MisuseError(
            f"chunks must be a stream, got {type(value).__name__}; "
            "for a complete response, use track_metrics_of"
        )
    return value
