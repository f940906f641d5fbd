"""Fork and exit handling. No other module calls `os.register_at_fork` or `atexit`."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from enum import Enum, auto
from time import monotonic
from types import MethodType
from typing import Any

type ShutdownHook = Callable[[float | None], bool | None]
"""Takes a timeout in seconds, or `None` for its default. Returns `False` if work was lost."""

INTERRUPTED_TIMEOUT_SECONDS = 2.0
"""The timeout of a shutdown that Ctrl-C has caused."""


class ShutdownStage(Enum):
    """The order of shutdown hooks. Each stage can produce work for the later ones."""

    JUDGING = auto()
    JOURNAL = auto()
    EVENTS = auto()
    SUBPROCESSES = auto()


_shutdown_hooks: dict[ShutdownStage, dict[Any, None]] = {s: {} for s in ShutdownStage}
_fork_resets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_inherited_resources: list[object] = []


def register_after_fork(callback: Callable[[], object]) -> None:
    """Call `callback` in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def register_around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Call `before` and `after` in the parent process, around each fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after)


def register_for_reset_after_fork(instance: object) -> None:
    """Call `instance.reset_after_fork()` in each forked child, for as long as it is alive.

    That should replace per-process state, such as locks, queues and connections.
    """
    _fork_resets[id(instance)] = instance


def retain_after_fork(resource: object) -> None:
    """Prevent a forked child from finalizing an event loop or connection of its parent.

    Both processes share the sockets and the epoll set, so finalization would break the parent.
    """
    _inherited_resources.append(resource)


def _reset_registered_objects() -> None:
    for instance in list(_fork_resets.values()):
        retain_after_fork(dict(vars(instance)))
        instance.reset_after_fork()


register_after_fork(_reset_registered_objects)


def register_shutdown_hook(stage: ShutdownStage, hook: ShutdownHook) -> None:
    """Run `hook` once in `stage` at interpreter exit, however often it is registered.

    A bound method does not keep its object alive, and is skipped once that has been collected.
    """
    hooks = _shutdown_hooks[stage]
    hooks[weakref.WeakMethod(hook, hooks.pop) if isinstance(hook, MethodType) else hook] = None
    # Exit handlers run last in, first out. Moving ours to the top of the stack runs it before an
    # application's handler that closes a client created earlier.
    atexit.unregister(_run_at_exit)
    atexit.register(_run_at_exit)


def finish_pending_work(timeout: float | None) -> bool:
    """Run the judging and journal stages now, and return whether no work was lost."""
    return _run_stages((ShutdownStage.JUDGING, ShutdownStage.JOURNAL), timeout)


def _run_at_exit() -> None:
    is_interrupted = isinstance(getattr(sys, "last_exc", None), KeyboardInterrupt)
    _run_stages(ShutdownStage, INTERRUPTED_TIMEOUT_SECONDS if is_interrupted else None)


def _run_stages(stages: Iterable[ShutdownStage], timeout: float | None) -> bool:
    """Run the hooks of `stages`, which share `timeout`.

    After an exception, such as a signal handler's, the remaining hooks get a timeout of 0. So
    they still deliver the finished work, and then the exception is raised.
    """
    deadline = None if timeout is None else monotonic() + timeout
    is_complete, interruption = True, None
    # Lazily, since a stage can register hooks for a later one.
    for entry in (entry for stage in stages for entry in list(_shutdown_hooks[stage])):
        if hook := entry() if isinstance(entry, weakref.WeakMethod) else entry:
            remaining_seconds = None if deadline is None else max(deadline - monotonic(), 0)
            try:
                is_complete &= hook(remaining_seconds) is not False
            except BaseException as error:
                interruption, deadline = error, monotonic()
    if interruption is not None:
        raise interruption
    return is_complete


def start_daemon_thread(function: Callable[[], object], name: str) -> None:
    """Run `function` on an operating system thread, even if gevent has patched `threading`.

    A greenlet shares its thread with requests: a blocking call would stall them, and an event
    loop would appear to be running in each of them.
    """
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        monkey.get_original("_thread", "start_new_thread")(function, ())
    else:
        threading.Thread(target=function, name=name, daemon=True).start()
