"""The context of one call: its deadline, its priority and the usage that it has accumulated."""

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from time import perf_counter
from typing import Any

from ldai._concurrency.lifecycle import register_after_fork
from ldai.errors import RunError
from ldai.models import JudgeResult


class Priority(IntEnum):
    """The order in which rate-limited requests are sent, lowest value first."""

    INTERACTIVE = 0
    BACKGROUND = 1


class Deadline:
    """A timeout that starts now, and the time spent waiting for rate limits (throttle time).

    Args:
        timeout: Seconds until the deadline.
        excludes_throttle_time: Whether throttle time extends the deadline.
        parents: The deadlines of the enclosing calls, which share this call's throttle time.

    Attributes:
        enforced_task: The task that is cancelled at this deadline, while `enforce` runs.
    """

    enforced_task: asyncio.Task[Any] | None = None
    _waiter_count = 0
    _throttled_at = _throttle_seconds = 0.0

    def __init__(
        self,
        timeout: float = math.inf,
        *,
        excludes_throttle_time: bool = False,
        parents: Sequence[Deadline] = (),
    ) -> None:
        self.timeout = timeout
        self.excludes_throttle_time = excludes_throttle_time
        self._parents = parents
        self._started_at = perf_counter()

    def get_remaining_seconds(self) -> float:
        """Return the seconds until the deadline, which are negative once it has passed."""
        now = perf_counter()
        extension = self._get_throttle_seconds(now) if self.excludes_throttle_time else 0
        return self._started_at + self.timeout + extension - now

    def get_max_throttle_seconds(self) -> float:
        """Return how long the call can wait for a rate limit before the deadline passes."""
        return math.inf if self.excludes_throttle_time else self.get_remaining_seconds()

    def get_active_ms(self) -> int:
        """Return the elapsed milliseconds, excluding throttle time."""
        # The active time stands still while a call is waiting.
        now = self._throttled_at if self._waiter_count else perf_counter()
        return int((now - self._started_at - self._throttle_seconds) * 1000)

    def build_error(self) -> RunError:
        """Return the failure of a call that missed this deadline."""
        return RunError(f"timed out after {round(self.timeout, 3):g} s", "timeout")

    async def enforce[T](self, awaitable: Awaitable[T]) -> T:
        """Await `awaitable` in this task. At the deadline, cancel it and raise a failure."""
        scope = asyncio.timeout(None)
        self._start_timer(scope, self.get_remaining_seconds())
        self.enforced_task = asyncio.current_task()
        try:
            async with scope:
                return await awaitable
        except TimeoutError as error:
            raise self.build_error() if scope.expired() else error from None
        finally:
            self.enforced_task = None
            self._timer.cancel()

    def _start_timer(self, scope: asyncio.Timeout, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._expire_scope, scope)

    def _expire_scope(self, scope: asyncio.Timeout) -> None:
        if (seconds := self.get_remaining_seconds()) > 0:  # Throttle time has extended it.
            self._start_timer(scope, seconds)
        else:
            scope.reschedule(0)

    @contextmanager
    def track_throttle_time(self) -> Iterator[None]:
        """Count the duration of the block as throttle time, here and in all parents."""
        with _throttled_calls.lock:
            _throttled_calls.count += 1
            self._add_waiters(1)
        try:
            yield
        finally:
            with _throttled_calls.lock:
                _throttled_calls.count -= 1
                self._add_waiters(-1)

    def _get_throttle_seconds(self, now: float) -> float:
        ongoing = now - self._throttled_at if self._waiter_count else 0
        return self._throttle_seconds + ongoing

    def _add_waiters(self, count: int) -> None:
        now = perf_counter()
        self._throttle_seconds, self._throttled_at = self._get_throttle_seconds(now), now
        self._waiter_count += count
        for parent in self._parents:
            parent._add_waiters(count)  # noqa: SLF001


class CallContext:
    """What a criterion's run or a generation task shares with the calls that it makes.

    Attributes:
        application_loop: The event loop that submitted the work, if it now runs on another.
        model_calls: The model calls made so far. They are recorded when the call finishes.
        results: The results of the criteria that it has evaluated.
        hung_keys: The criteria that timed out and may still be changing the workspace. Nested
            contexts share this list.
        is_finished: Whether the caller has stopped waiting for the call.
    """

    is_finished = False

    def __init__(
        self,
        deadline: Deadline | None = None,
        priority: Priority = Priority.INTERACTIVE,
        application_loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.application_loop = application_loop
        self.deadline = deadline or Deadline()
        self.priority = priority
        self.model_calls: list[Any] = []
        self.results: list[JudgeResult] = []
        self.hung_keys: list[str] = []

    def create_child(self, timeout: float | None = None) -> CallContext:
        """Return the context of a nested call. `timeout` defaults to the remaining time."""
        deadline = Deadline(
            self.deadline.get_remaining_seconds() if timeout is None else timeout,
            excludes_throttle_time=self.deadline.excludes_throttle_time,
            parents=[self.deadline],
        )
        child = CallContext(deadline, self.priority, self.application_loop)
        child.hung_keys = self.hung_keys
        return child


current_call: ContextVar[CallContext | None] = ContextVar("ldai_call_context", default=None)


def get_call_context() -> CallContext:
    """Return the context of the unfinished call that is running here, or else a new one."""
    context = current_call.get()
    return CallContext() if context is None or context.is_finished else context


def create_call_context(priority: Priority, timeout: float = math.inf) -> CallContext:
    """Return a top-level context. A background call's timeout excludes throttle time."""
    is_background = priority is Priority.BACKGROUND
    return CallContext(Deadline(timeout, excludes_throttle_time=is_background), priority)


async def run_with_deadline[T](
    function: Callable[[], Awaitable[T]], timeout: float, priority: Priority = Priority.INTERACTIVE
) -> tuple[T, Deadline]:
    """Await `function()` in a new call context, and return its value and its deadline.

    Raises:
        RunError: `timeout` passed, or the function exited or was cancelled from within.
    """
    context = create_call_context(priority, timeout)

    async def run() -> T:
        current_call.set(context)
        try:
            return await function()
        except SystemExit as error:  # It would stop the event loop, and all other calls on it.
            raise RunError(f"the task exited with {error.code!r}") from None

    task = asyncio.create_task(run())
    try:
        while not task.done():
            if (remaining_seconds := context.deadline.get_remaining_seconds()) <= 0:
                raise context.deadline.build_error()
            await asyncio.wait([task], timeout=remaining_seconds)
    finally:
        context.is_finished = True
        task.cancel()
    if task.cancelled():
        raise RunError("the task was cancelled")
    return task.result(), context.deadline


class _ThrottledCalls:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.count = 0


_throttled_calls = _ThrottledCalls()
register_after_fork(_throttled_calls.__init__)  # type: ignore[misc]


def count_throttled_calls() -> int:
    """Return how many calls in this process are waiting for a rate limit."""
    return _throttled_calls.count
