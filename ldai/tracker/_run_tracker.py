"""The base class of config and graph trackers."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from os import urandom
from time import perf_counter
from types import CoroutineType, MappingProxyType
from typing import Any

lazy from ldclient import Context

from ldai._logging import log
from ldai.errors import MisuseError
from ldai.tracker._event_values import record_once, to_amount
from ldai.tracker._events import EventSink

_UUID_VARIANT = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))


def get_elapsed_ms(started_at: float) -> int:
    """Return the whole milliseconds since `started_at`, a `perf_counter` value."""
    return int((perf_counter() - started_at) * 1000)


def create_run_id() -> str:
    """Return a UUID4 that correlates a run's events."""
    # `str(uuid.uuid4())` would make every tracked run a seventh slower.
    h = urandom(16).hex()
    return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-{_UUID_VARIANT[h[16]]}{h[17:20]}-{h[20:]}"


class RunTracker[M](ABC):
    """Holds a run's identity, deduplicates its metrics, and times its call.

    Attributes:
        redact: The client's `redact` function, which jobs and the journal apply to this run.
    """

    __slots__ = ("_context", "_data", "_events", "_recorded", "redact")

    def __init__(
        self,
        events: EventSink,
        context: Context,
        data: dict[str, Any],
        redact: Callable[[str], str] | None = None,
    ) -> None:
        self.redact = redact
        self._events = events
        self._context = context
        self._data = data
        self._recorded: dict[str, Any] = {}

    @property
    def run_data(self) -> Mapping[str, Any]:
        """The fields that identify this run in its events, such as `runId` and `configKey`."""
        return MappingProxyType(self._data)

    @property
    def context(self) -> Context:
        """The context that this run is recorded for."""
        return self._context

    def _record_once(self, metric: str, value: object) -> bool:
        return record_once(self._recorded, metric, value)

    def _get_recorded(self, metric: str) -> Any:
        return self._recorded.get(metric, (None,))[0]

    def _send(self, name: str, value: float = 1, **extra_data: Any) -> None:
        self._events.record(self._context, {**self._data, **extra_data}, [(name, value)])

    def _send_once(self, metric: str, name: str, value: object) -> None:
        """Send a number, unless it is invalid or `metric` is already recorded."""
        number = to_amount(value, metric)
        if number is not None and self._record_once(metric, number):
            self._send(name, number)

    def _measure[T](self, extractor: Callable[[T], M | None], func: Callable[[], T]) -> T:
        started_at = perf_counter()
        try:
            value = func()
        except Exception as error:
            self._track_failure(error, get_elapsed_ms(started_at))
            raise
        if isinstance(value, CoroutineType):
            value.close()
            raise MisuseError("func returned a coroutine: use this method's _async form")
        self._track_extracted(extractor, value, get_elapsed_ms(started_at))
        return value

    async def _measure_async[T](
        self, extractor: Callable[[T], M | None], func: Callable[[], Awaitable[T]]
    ) -> T:
        started_at = perf_counter()
        try:
            value = await func()
        except Exception as error:
            self._track_failure(error, get_elapsed_ms(started_at))
            raise
        self._track_extracted(extractor, value, get_elapsed_ms(started_at))
        return value

    def _track_extracted[T](
        self, extractor: Callable[[T], M | None], value: T, measured_ms: int
    ) -> None:
        try:
            metrics = extractor(value)
            if metrics is not None:
                self.track_metrics(metrics, measured_ms)
                return
        except MisuseError:
            raise
        except Exception as error:
            log.warning("The metrics extractor failed with %s.", type(error).__name__)
        self.track_duration(measured_ms)

    @abstractmethod
    def track_duration(self, duration: float) -> None:
        """Record the run's length in milliseconds."""

    @abstractmethod
    def track_metrics(self, metrics: M, duration_ms: float | None = None) -> None:
        """Record a finished run. `duration_ms` is used if the metrics have none of their own."""

    @abstractmethod
    def _track_failure(self, error: BaseException, measured_ms: int) -> None:
        """Record a run that raised."""
