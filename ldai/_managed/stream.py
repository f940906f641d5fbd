"""Sync and async iterators over a model's reply as it arrives."""

import asyncio
import queue
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import wait
from contextlib import aclosing, suppress
from typing import Self

from ldai._concurrency.event_loop import (
    LoopCall,
    get_running_loop,
    raise_if_in_event_loop,
    wrap_future,
)
from ldai._managed.run import ManagedResult, ManagedRun
from ldai.errors import MisuseError
from ldai.tracker import LDAIConfigTracker

END_OF_TEXT = ""
"""Precedes the recording of a success, so a caller who stops reading earlier records none."""

_CLOSE_TIMEOUT_SECONDS = 5


class _BaseStream:
    def __init__(self, run: ManagedRun, texts: AsyncGenerator[str]) -> None:
        self._run = run
        self._texts = texts

    @property
    def tracker(self) -> LDAIConfigTracker:
        """The run's tracker, for feedback and scores."""
        return self._run.tracker

    @property
    def result(self) -> ManagedResult:
        """The finished run, once the stream has been read to its end."""
        if self._run.result is None:
            raise MisuseError("a stream has a result only after it has been read to its end")
        return self._run.result


class AsyncTextStream(_BaseStream):
    """Yields text chunks, and raises `RunError` if interrupted. Exiting the loop closes it."""

    async def __aiter__(self) -> AsyncIterator[str]:
        # A generator that only the loop holds, so that a `break` finalizes it.
        async with aclosing(self._texts):
            async for text in self._texts:
                if text != END_OF_TEXT:
                    yield text

    async def __anext__(self) -> str:
        return await anext(self._texts) or await anext(self._texts)

    async def aclose(self) -> None:
        """Stop reading, and release the connection."""
        await self._texts.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class TextStream(_BaseStream):
    """Yields text chunks, and raises `RunError` if interrupted. Exiting the loop closes it."""

    def __init__(self, run: ManagedRun, texts: AsyncGenerator[str]) -> None:
        super().__init__(run, texts)
        self._queue: queue.Queue[str | None] = queue.Queue()
        self._reader: LoopCall | None = None
        self._is_finished = False

    def __iter__(self) -> Iterator[str]:
        with self:
            while (text := next(self, None)) is not None:
                yield text

    def __next__(self) -> str:
        while not self._is_finished:
            raise_if_in_event_loop("stream_async")
            self._reader = self._reader or LoopCall(_read_ahead, self._texts, self._queue)
            if text := self._queue.get():
                return text
            self._is_finished = text is None
            reader, self._reader = self._reader, None
            reader.future.result()
        raise StopIteration

    def close(self) -> None:
        """Stop reading, and release the connection."""
        self._is_finished = True
        reader, self._reader = self._reader, None
        if reader is None or sys.is_finalizing():
            return
        reader.cancel()
        closing = LoopCall(_close_after_reader, reader, self._texts)
        # The garbage collector can call this on any thread, the SDK's own included.
        if get_running_loop() is None:
            wait([closing.future], _CLOSE_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


async def _read_ahead(texts: AsyncGenerator[str], buffer: queue.Queue[str | None]) -> None:
    """Buffer the chunks: a thread switch for each would cost more than reading it."""
    last = None
    try:
        async for text in texts:
            if text == END_OF_TEXT:
                last = text
                break
            buffer.put(text)
    finally:
        buffer.put(last)


async def _close_after_reader(reader: LoopCall, texts: AsyncGenerator[str]) -> None:
    with suppress(Exception, asyncio.CancelledError):
        await wrap_future(reader.future)
    await texts.aclose()
