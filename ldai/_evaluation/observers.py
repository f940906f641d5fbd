"""Hooks that let telemetry observe each check and each managed run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from ldai._logging import RateLimitedLogger
from ldai.models import JudgeResult
from ldai.tracker import LDAIConfigTracker

judged_run: ContextVar[LDAIConfigTracker | None] = ContextVar("ldai_judged_run", default=None)
"""The run whose response the background queue or a job is judging here."""


class Observation:
    """An observer's view of one check or run. Both methods are optional."""

    def active(self) -> AbstractContextManager[object]:
        """Return a context manager that is held around the work, wherever that runs."""
        return nullcontext()

    def end(self, result: JudgeResult | None, run: LDAIConfigTracker | None) -> None:
        """Receive the outcome.

        Args:
            result: A check's result. It is `None` for a managed run, or if it was cancelled.
            run: The tracker of the model run that was made, if there was one.
        """


class Observer:
    """Is notified when a check or a managed run begins. `ldai.otel` is built on this.

    Example:
        class Printer(Observer, Observation):
            def begin_check(self, criterion, judged):
                return self

            def end(self, result, run):
                print(result)

        Printer().install()
    """

    def begin_check(self, criterion: Any, judged: LDAIConfigTracker | None) -> Observation | None:
        """Observe the check of a `Criterion`. `judged` is the run being judged, if known."""
        return None

    def begin_run(self, run: LDAIConfigTracker) -> Observation | None:
        """Observe the run of a managed model or agent."""
        return None

    def install(self) -> None:
        """Start observing all checks and runs in this process."""
        observers.installed = (*observers.installed, self)

    def uninstall(self) -> None:
        """Stop observing."""
        observers.installed = tuple(other for other in observers.installed if other is not self)


class _ObserverRegistry:
    installed: tuple[Observer, ...] = ()

    def begin_check(self, criterion: Any) -> Observation:
        return _CompositeObservation(
            self.installed, lambda observer: observer.begin_check(criterion, judged_run.get())
        )

    def begin_run(self, run: LDAIConfigTracker) -> Observation:
        if not self.installed:
            return Observation()
        return _CompositeObservation(self.installed, lambda observer: observer.begin_run(run))


class _CompositeObservation(Observation):
    def __init__(
        self, installed: Iterable[Observer], begin: Callable[[Observer], Observation | None]
    ) -> None:
        self._observations = []
        for observer in installed:
            with _suppress_observer_errors():
                if (observation := begin(observer)) is not None:
                    self._observations.append(observation)

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for observation in self._observations:
                with _suppress_observer_errors():
                    stack.enter_context(observation.active())
            yield

    def end(self, result: JudgeResult | None, run: LDAIConfigTracker | None) -> None:
        for observation in self._observations:
            with _suppress_observer_errors():
                observation.end(result, run)


@contextmanager
def _suppress_observer_errors() -> Iterator[None]:
    """Log an observer's exception, so that it does not discard a score or a reply."""
    try:
        yield
    except Exception as error:
        _warnings.warn("An observer failed with %s.", type(error).__name__)


_warnings = RateLimitedLogger(60)
observers = _ObserverRegistry()
