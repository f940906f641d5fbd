"""Runs tasks concurrently until their deadlines, for a blocking or an awaiting caller."""

import asyncio
import concurrent.futures
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from ldai._concurrency.call_context import CallContext
from ldai._concurrency.event_loop import LoopCall, ThreadCall, wrap_future

_CLEANUP_SECONDS = 0.5
_CLEANUP_SECONDS_WHEN_CANCELLED = 5.0


class ScheduledTask(Protocol):
    """Work that runs on any thread or loop, and is completed once, by the waiting caller.

    Attributes:
        is_exclusive: Whether other tasks must not start while it is still running.
    """

    key: str
    is_async: bool
    is_exclusive: bool
    context: CallContext

    @property
    def stops_when_cancelled(self) -> bool: ...
    def run(self) -> Any: ...
    def run_async(self) -> Coroutine[Any, Any, Any]: ...
    def set_value(self, value: Any) -> object: ...
    def set_exception(self, error: BaseException) -> object: ...
    def cancel(self) -> None: ...


class TaskHandle(NamedTuple):
    """The future of a running task, and the function that cancels it."""

    future: Any
    cancel: Callable[[], object]


class Scheduler(ABC):
    """Starts tasks and waits for them, so that one coroutine serves the sync and async APIs."""

    @abstractmethod
    def start(self, task: ScheduledTask) -> TaskHandle:
        """Start `task` on a thread or on an event loop."""

    @abstractmethod
    async def wait_for_any(self, futures: Collection[Any], seconds: float) -> None:
        """Return when one of `futures` is done, or after `seconds`."""

    async def run(self, tasks: Sequence[ScheduledTask]) -> None:
        """Run `tasks` concurrently, and complete each when it ends or its deadline passes."""
        running: dict[ScheduledTask, TaskHandle] = {}
        cancelled: dict[ScheduledTask, TaskHandle] = {}
        cleanup_seconds = _CLEANUP_SECONDS
        try:
            for task in tasks:
                try:
                    running[task] = self.start(task)
                except Exception as error:  # No thread is available, or too many are abandoned.
                    task.set_exception(error)
            while running:
                timeout = min(task.context.deadline.get_remaining_seconds() for task in running)
                await self.wait_for_any([h.future for h in running.values()], max(timeout, 0))
                _complete_tasks(running, cancelled)
        except BaseException:
            for task, handle in running.items():
                task.cancel()
                handle.cancel()
            cancelled |= running
            cleanup_seconds = _CLEANUP_SECONDS_WHEN_CANCELLED
            raise
        finally:
            await self._wait_for_cleanup(cancelled, cleanup_seconds)

    async def _wait_for_cleanup(
        self, cancelled: dict[ScheduledTask, TaskHandle], async_seconds: float
    ) -> None:
        """Give cancelled tasks a bounded time to end, if they are async or exclusive."""
        cancelled_at = perf_counter()
        for task, handle in cancelled.items():
            timeout = async_seconds if task.is_async else _CLEANUP_SECONDS * task.is_exclusive
            remaining_seconds = cancelled_at + timeout - perf_counter()
            if remaining_seconds > 0 and not handle.future.done():
                await self.wait_for_any([handle.future], remaining_seconds)
            if task.is_exclusive and not handle.future.done():
                task.context.hung_keys.append(task.key)


def _complete_tasks(
    running: dict[ScheduledTask, TaskHandle], cancelled: dict[ScheduledTask, TaskHandle]
) -> None:
    """Complete the tasks that have ended, and move those that are late to `cancelled`."""
    for task, handle in list(running.items()):
        deadline = task.context.deadline
        if handle.future.done():
            del running[task]
            try:
                value = handle.future.result()
            except BaseException as error:
                task.set_exception(error)
            else:
                task.set_value(value)
        elif deadline.get_remaining_seconds() <= 0:
            cancelled[task] = running.pop(task)
            try:
                task.set_exception(deadline.build_error())
            finally:
                handle.cancel()


class ThreadScheduler(Scheduler):
    """Blocks the caller's thread, so the deadline holds even if a runner blocks its event loop."""

    def start(self, task: ScheduledTask) -> TaskHandle:
        call = LoopCall(task.run_async) if task.is_async else ThreadCall(task.key, task.run)
        return TaskHandle(call.future, call.cancel)

    async def wait_for_any(self, futures: Collection[Any], seconds: float) -> None:
        timeout = min(seconds, threading.TIMEOUT_MAX)
        concurrent.futures.wait(futures, timeout, concurrent.futures.FIRST_COMPLETED)


class AsyncioScheduler(Scheduler):
    """Waits on the caller's event loop."""

    async def run(self, tasks: Sequence[ScheduledTask]) -> None:
        # An asyncio task is needed only to run concurrently, or to abandon work that hangs.
        if len(tasks) != 1 or not tasks[0].stops_when_cancelled:
            return await super().run(tasks)
        [task] = tasks
        try:
            value = await task.context.deadline.enforce(task.run_async())
        except BaseException as error:
            task.set_exception(error)
        else:
            task.set_value(value)

    def start(self, task: ScheduledTask) -> TaskHandle:
        if task.is_async:
            future = asyncio.create_task(task.run_async())
            handle = TaskHandle(future, future.cancel)
        else:
            call = ThreadCall(task.key, task.run)
            handle = TaskHandle(wrap_future(call.future), call.cancel)
        # asyncio logs an exception that is never retrieved, and it may quote judged text.
        handle.future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return handle

    async def wait_for_any(self, futures: Collection[Any], seconds: float) -> None:
        await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
