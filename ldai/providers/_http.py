"""The connection pools that all runners of one `Providers` share: one for each event loop."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Awaitable
from concurrent.futures import Future, wait
from contextlib import suppress

lazy import httpx

from ldai._concurrency.event_loop import get_running_loop, run_inline
from ldai._concurrency.lifecycle import retain_after_fork
from ldai.providers._transports import HttpResponse, HttpxTransport, Transport, create_transport

_CLOSE_TIMEOUT_SECONDS = 5


class _LoopPool:
    """One event loop's transports, by origin. They are closed when the loop shuts down."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.transports: dict[str, Transport] = {}
        # `asyncio.run` closes a loop's async generators at its end, and has no other shutdown hook.
        self._finalizer = self._close_on_exit()
        run_inline(self._finalizer.asend(None))

    async def close(self) -> None:
        await self._finalizer.aclose()

    async def _close_on_exit(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            _closing_pools.discard(self)
            while self.transports:
                await self.transports.popitem()[1].close()


type _LoopPools = dict[asyncio.AbstractEventLoop, _LoopPool]

# If a loop ends before it closes one of these, its shutdown still finds the pool's finalizer.
_closing_pools: set[_LoopPool] = set()


class HttpClient:
    """Sends requests through the application's transport, or else through its own pools."""

    def __init__(self, transport: httpx.AsyncBaseTransport | None) -> None:
        self._custom_transport = None if transport is None else HttpxTransport(transport)
        self._pools: _LoopPools = {}
        weakref.finalize(self, _close_pools, self._pools).atexit = False

    def send(
        self, method: str, url: str, headers: dict[str, str], body: bytes
    ) -> Awaitable[HttpResponse]:
        """Send a request, and return when the response headers have arrived."""
        return (self._custom_transport or self._get_transport(url)).send(method, url, headers, body)

    def close(self) -> None:
        """Close the connections."""
        futures = _close_pools(self._pools)
        if get_running_loop() is None:
            wait(futures, _CLOSE_TIMEOUT_SECONDS)

    async def close_async(self) -> None:
        """Close the connections without blocking."""
        if futures := [asyncio.wrap_future(future) for future in _close_pools(self._pools)]:
            await asyncio.wait(futures, timeout=_CLOSE_TIMEOUT_SECONDS)

    def _get_transport(self, url: str) -> Transport:
        loop = asyncio.get_running_loop()
        pool = self._pools.get(loop)
        if pool is None:
            _close_pools(self._pools, only_closed_loops=True)
            pool = self._pools[loop] = _LoopPool()
        origin = url[: url.index("/", len("https://"))]
        if origin not in pool.transports:
            pool.transports[origin] = create_transport(origin)
        return pool.transports[origin]


def _close_pools(pools: _LoopPools, *, only_closed_loops: bool = False) -> list[Future[None]]:
    """Close each pool on its own loop, and return futures for those that are still closing."""
    futures = []
    for loop in list(pools):
        if (only_closed_loops and not loop.is_closed()) or (pool := pools.pop(loop, None)) is None:
            continue
        if pool.pid != os.getpid():
            retain_after_fork((loop, pool))
        elif loop.is_closed():
            with suppress(Exception):
                run_inline(pool.close())
        else:
            _closing_pools.add(pool)
            future = asyncio.run_coroutine_threadsafe(pool.close(), loop)
            if loop.is_running():
                futures.append(future)
            elif get_running_loop() is None:
                loop.run_until_complete(asyncio.wrap_future(future, loop=loop))
    return futures
