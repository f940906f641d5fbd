"""Garbage collector tuning for a process that runs only the command.

A program that calls `main` never enters `tune_collector`, so its collector is not changed.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

lazy from ldai.cli._user_code import imported_names

_is_paused = ContextVar("ldai_collector_is_paused", default=False)


@contextmanager
def tune_collector(*, pause: bool) -> Iterator[None]:
    """Skip the collections at exit, and with `pause` those before `resume_collector`."""
    if pause:
        gc.disable()
        _is_paused.set(True)
    try:
        yield
    finally:
        # The collections at exit are a quarter of a short run's CPU time. A user's module may
        # need them to flush a file that it left open, and PyTorch reports leaks without them.
        if imported_names or "torch" in sys.modules:
            gc.unfreeze()
            gc.enable()
        else:
            gc.freeze()


def resume_collector() -> None:
    """End start-up, whose modules and settings last until exit and so need no scanning."""
    if _is_paused.get():
        gc.freeze()
        gc.enable()
