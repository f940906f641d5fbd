"""The event sink for `AsyncLDClient`."""

import asyncio
from collections.abc import Callable
from typing import Any

lazy from ldclient import Context

from ldai._concurrency.event_loop import get_running_loop
from ldai._logging import RateLimitedLogger
from ldai.tracker._events import EventSink

_LOOKUPS_PER_ITERATION = 250


class LoopSink(EventSink):
    """The sink for `AsyncLDClient`, which may be used only on the event loop that owns it."""

    def __init__(self, ld_client: object) -> None:
        super().__init__(ld_client)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._flush_tasks: set[asyncio.Task[None]] = set()
        self._warnings = RateLimitedLogger(60)

    async def wait_until_ready(self) -> None:
        """Bind the running loop if none is bound, and wait until there is capacity for a lookup.

        A flag evaluation goes to the client's queue, which is emptied once in each iteration of
        the loop. So after a full batch, further lookups wait for later iterations.
        """
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.get_running_loop()
            self._lookup_slots = asyncio.Semaphore(_LOOKUPS_PER_ITERATION)
        # A client drops events until it is started.
        if not self._has_announced and await self.ld_client.is_initialized():
            self.announce()
        delay = 0 if self._burst_queue is None else self._burst_queue.get_delay_seconds()
        if (delay or self._flush_tasks) and get_running_loop() is self._loop:
            async with self._lookup_slots:
                await asyncio.sleep(delay)

    def flush(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._call_on_loop(self._start_flush)

    def deliver_at_exit(self) -> None:
        """Do nothing: the client's loop has stopped by now."""

    def _track(self, name: str, context: Context, data: object, value: float) -> None:
        self._call_on_loop(self.ld_client.track, name, context, data, value)

    def _drain_before_close(self) -> None:
        close_client = self.ld_client.close

        async def close() -> None:
            try:
                await asyncio.to_thread(self.drain)
            finally:
                await close_client()

        self.ld_client.close = close

    def _start_flush(self) -> None:
        # Eager: one iteration later, it would queue behind more events than the buffer holds.
        task = asyncio.create_task(self.ld_client.flush(), eager_start=True)
        self._flush_tasks.add(task)
        task.add_done_callback(self._flush_tasks.discard)

    def _call_on_loop(self, callback: Callable[..., None], *args: Any) -> None:
        assert self._loop is not None
        if get_running_loop() is self._loop:
            callback(*args)
            return
        try:
            self._loop.call_soon_threadsafe(callback, *args)
        except RuntimeError:
            self._warnings.warn("Some events were dropped: the AsyncLDClient's loop is closed.")
