"""A pool of asyncio workers with a concurrency limit and an optional rate limit."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from ldai.errors import RunError


class Job(NamedTuple):
    """Work that makes about `call_count` model calls and returns its follow-up jobs.

    The rate limit does not apply if `is_batched`, since the calls then go to a batch API.
    """

    run: Callable[[], Awaitable[Iterable[Job]]]
    call_count: int
    is_batched: bool = False


class WorkerPool:
    """Pulls jobs from an iterator on demand, so a large data set is never in memory.

    A worker that takes a job starts one more worker, and a worker that finds no job ends.
    """

    def __init__(self, concurrency: int, rate: float | None) -> None:
        self._free_slot_count = concurrency
        self._interval_seconds = 1 / rate if rate else 0
        self._next_start_time = 0.0
        self._stopped = asyncio.Event()
        self._follow_up_jobs: deque[Job] = deque()
        self._error: Exception | None = None

    def stop(self) -> None:
        """Start no more jobs. Running jobs are already billed, so they are not cancelled."""
        self._stopped.set()

    async def run(self, jobs: Iterator[Job]) -> None:
        """Run the jobs. An exception stops the pool, and is raised when running jobs finish."""
        async with asyncio.TaskGroup() as group:
            self._start_worker(group, jobs)
        if self._error:
            raise self._error

    def _start_worker(self, group: asyncio.TaskGroup, jobs: Iterator[Job]) -> None:
        self._free_slot_count -= 1
        group.create_task(self._run_worker(group, jobs))

    async def _run_worker(self, group: asyncio.TaskGroup, jobs: Iterator[Job]) -> None:
        try:
            while not self._stopped.is_set():
                job = self._follow_up_jobs.popleft() if self._follow_up_jobs else next(jobs, None)
                if job is None:
                    break
                if self._free_slot_count:
                    self._start_worker(group, jobs)
                if self._interval_seconds and job.call_count and not job.is_batched:
                    await self._wait_for_rate_limit(job.call_count)
                if not self._stopped.is_set():
                    self._follow_up_jobs.extend(await job.run())
        except Exception as error:
            self._error = self._error or error
            self.stop()
        except asyncio.CancelledError:
            # A task group ignores a task that cancels itself, so its job would be lost silently.
            self._error = self._error or RunError("a check or callback raised CancelledError")
            self.stop()
            raise
        self._free_slot_count += 1

    async def _wait_for_rate_limit(self, call_count: int) -> None:
        start_time = max(self._next_start_time, monotonic())
        self._next_start_time = start_time + self._interval_seconds * call_count
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopped.wait(), start_time - monotonic())
