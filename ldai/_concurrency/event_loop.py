"""Calls sync code from async code and the reverse, on threads that never delay process exit."""

import asyncio
import contextvars
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType
from typing import Any

from ldai._concurrency.lifecycle import register_for_reset_after_fork, start_daemon_thread
from ldai.errors import MisuseError, RunError

MAX_ABANDONED_PER_KEY = 64
MAX_ABANDONED = 512

_LOOP_CHECK_INTERVAL_SECONDS = 0.1
# An idle gevent hub raises LoopExit if a wait for another thread has no timer.
_NO_TIMEOUT = threading.TIMEOUT_MAX

_current_thread_call: contextvars.ContextVar[ThreadCall] = contextvars.ContextVar(
    "ldai_thread_call"
)


class _LoopState:
    """The SDK's event loop and the counts of abandoned threads, for one process."""

    def __init__(self) -> None:
        self.reset_after_fork()
        register_for_reset_after_fork(self)

    def reset_after_fork(self) -> None:
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.loop_started: Future[asyncio.AbstractEventLoop] | None = None
        self.abandoned_counts: Counter[str] = Counter()
        self.blocked_loops: list[asyncio.AbstractEventLoop | None] = []


_state = _LoopState()


def get_running_loop() -> asyncio.AbstractEventLoop | None:
    """Return the event loop that is running on this thread, if any."""
    return asyncio._get_running_loop()  # noqa: SLF001  # In asyncio.__all__; it does not raise.


def is_async(function: Callable[..., Any]) -> bool:
    """Return whether calling this function or object returns a coroutine."""
    if type(code := getattr(function, "__code__", None)) is CodeType:  # The fast path.
        return bool(code.co_flags & inspect.CO_COROUTINE) or inspect.iscoroutinefunction(function)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def _would_block_event_loop() -> bool:
    if get_running_loop() is None:
        return False
    # A notebook's loop runs one cell at a time, so blocking it delays nothing else.
    ipython = sys.modules.get("IPython")
    in_kernel = hasattr(ipython and ipython.get_ipython(), "kernel")
    return not (in_kernel and threading.current_thread() is threading.main_thread())


def raise_if_in_event_loop(async_method_name: str) -> None:
    """Raise a `MisuseError` that names the async method, if blocking would stall a loop."""
    if _would_block_event_loop():
        raise MisuseError(
            f"This call would block the running event loop. Use {async_method_name} instead."
        )


def run_inline[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, so that sync and async methods can share its body."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a coroutine suspended outside an event loop")


def call_blocking(function: Callable[..., Any], *args: Any, async_method_name: str) -> Any:
    """Call a sync function on this thread, or an async one on the SDK's loop, and wait."""
    value = function(*args)
    if not hasattr(value, "__await__"):
        return value
    if inspect.iscoroutine(value) and _would_block_event_loop():
        value.close()
    raise_if_in_event_loop(async_method_name)
    call = LoopCall(lambda: value)
    if (thread_call := _current_thread_call.get(None)) is not None:
        thread_call.propagate_cancellation(call)
    try:
        return call.future.result(_NO_TIMEOUT)
    finally:
        if not call.future.done():  # KeyboardInterrupt
            call.cancel()


async def call_async(key: str, function: Callable[..., Any], *args: Any) -> Any:
    """Await an async function, or a sync one on a thread that is abandoned on cancellation."""
    if is_async(function):
        return await function(*args)
    call = ThreadCall(key, function, *args)
    try:
        return await wrap_future(call.future)
    finally:
        call.cancel()


async def call_on_loop[T](
    loop: asyncio.AbstractEventLoop | None, function: Callable[..., Awaitable[T]], *args: Any
) -> T:
    """Await `function` on `loop`, where the application's async clients are bound.

    If `loop` is `None`, or stops or is blocked before the call ends, `function` is called on the
    current loop instead. So work outlives a loop that served a single request.
    """
    if loop is None or loop is get_running_loop() or not _is_available(loop):
        return await function(*args)
    try:
        call = LoopCall(function, *args, loop=loop)
    except RuntimeError:  # The loop has just closed.
        return await function(*args)
    outcome = wrap_future(call.future)
    try:
        while not outcome.done() and _is_available(loop):
            await asyncio.wait([outcome], timeout=_LOOP_CHECK_INTERVAL_SECONDS)
    finally:
        if outcome.cancel():
            call.cancel()
    # `asyncio.run` cancels the remaining tasks before it closes its loop.
    if outcome.cancelled() or isinstance(outcome.exception(), asyncio.CancelledError):
        return await function(*args)
    result: T = outcome.result()
    return result


def _is_available(loop: asyncio.AbstractEventLoop) -> bool:
    return loop.is_running() and loop not in _state.blocked_loops


@contextmanager
def mark_loop_blocked() -> Iterator[None]:
    """Make `call_on_loop` avoid this thread's loop, while the thread waits for such calls."""
    blocked_loops, loop = _state.blocked_loops, get_running_loop()
    blocked_loops.append(loop)
    try:
        yield
    finally:
        blocked_loops.remove(loop)


def wrap_future[T](source: Future[T]) -> asyncio.Future[T]:
    """Return an asyncio future that gets the outcome of `source`.

    Unlike with `asyncio.wrap_future`, `source` may outlive the loop, and is never cancelled.
    """
    loop = asyncio.get_running_loop()
    target: asyncio.Future[T] = loop.create_future()

    def schedule_copy(_: object) -> None:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(_copy_outcome, source, target)

    source.add_done_callback(schedule_copy)
    return target


def _copy_outcome(source: Any, target: Any) -> None:
    if target.done():
        return
    try:
        target.set_result(source.result())
    except BaseException as error:
        target.set_exception(error)


class ThreadCall:
    """Runs a sync function on a daemon thread of its own.

    A pool would queue calls behind hung ones, and the standard pools are joined at exit.

    Raises:
        RunError: Too many abandoned calls, with this `key` or in total, are still running.
    """

    def __init__(self, key: str, function: Callable[..., Any], *args: Any) -> None:
        self.future: Future[Any] = Future()
        self.abandoned = False
        self._key = key
        self._loop_call: LoopCall | None = None
        with _state.lock:
            key_count, total = _state.abandoned_counts[key], _state.abandoned_counts.total()
        if key_count >= MAX_ABANDONED_PER_KEY or total >= MAX_ABANDONED:
            raise RunError(
                f"not run: too many earlier calls timed out and still hang ({key_count} of "
                f"{key!r}, {total} in total); give the runner's own client a timeout",
                "timeout",
            )
        context = contextvars.copy_context()
        context.run(_current_thread_call.set, self)
        # A plain `def`, such as a decorator's wrapper, may still return an awaitable.
        call = partial(call_blocking, function, *args, async_method_name="an async def")
        _run_on_thread(self.future, partial(context.run, call))

    def cancel(self) -> None:
        """Abandon the call. The function can detect that with `is_abandoned()`."""
        if self.abandoned or self.future.done():
            return
        self.abandoned = True
        if self._loop_call:
            self._loop_call.cancel()
        self._update_abandoned_count(1)
        self.future.add_done_callback(lambda _: self._update_abandoned_count(-1))

    def propagate_cancellation(self, loop_call: LoopCall) -> None:
        """Cancel `loop_call` when this call is abandoned."""
        self._loop_call = loop_call
        if self.abandoned:
            loop_call.cancel()

    def _update_abandoned_count(self, delta: int) -> None:
        with _state.lock:
            _state.abandoned_counts += Counter({self._key: delta})


def is_abandoned() -> bool:
    """Return whether the caller of the current `ThreadCall` has stopped waiting for it."""
    call = _current_thread_call.get(None)
    return call is not None and call.abandoned


def _run_on_thread(future: Future[Any], function: Callable[[], Any]) -> None:
    def run() -> None:
        try:
            future.set_result(function())
        except StopIteration:  # An asyncio future cannot hold this exception.
            future.set_exception(RuntimeError("the function raised StopIteration"))
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="ldai-worker", daemon=True).start()


class _DaemonExecutor(ThreadPoolExecutor):
    """For DNS and `asyncio.to_thread` on the SDK's loop: the standard pool refuses work at exit."""

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        _run_on_thread(future, partial(fn, *args, **kwargs))
        return future


class LoopCall:
    """Runs an async function on `loop`, by default the SDK's, from any thread.

    After `cancel`, `future` resolves only when the task has really ended.
    """

    def __init__(
        self,
        function: Callable[..., Awaitable[Any]],
        *args: Any,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.future: Future[Any] = Future()
        self._loop = loop or get_sdk_loop()
        self._loop.call_soon_threadsafe(self._start_task, function, args)

    def cancel(self) -> None:
        """Cancel the task."""
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def _start_task(self, function: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> None:
        async def run() -> Any:  # So that an error in the call itself also reaches the future.
            return await function(*args)

        self._task = self._loop.create_task(run())
        self._task.add_done_callback(partial(_copy_outcome, target=self.future))


def get_sdk_loop() -> asyncio.AbstractEventLoop:
    """Return the SDK's long-lived event loop, which starts on first use."""
    if _state.loop is None:
        with _state.lock:
            is_first_caller = _state.loop_started is None
            started = _state.loop_started = _state.loop_started or Future()
        # Outside the lock: under gevent, waiting runs other requests on this same thread.
        if is_first_caller:
            try:
                start_daemon_thread(partial(_run_sdk_loop, started), "ldai-loop")
            except RuntimeError as error:  # Out of threads. A later call retries.
                _state.loop_started = None
                started.set_exception(error)
        _state.loop = started.result(_NO_TIMEOUT)
    return _state.loop


def _run_sdk_loop(started: Future[asyncio.AbstractEventLoop]) -> None:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())
    started.set_result(loop)
    while True:
        # A task's SystemExit goes to its own caller, and must not stop the other tasks.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
