"""Everything that depends on the base SDK beyond `LDClient`'s public methods."""

import json
import logging
import re
import time
from collections.abc import Iterable
from typing import Any

lazy import urllib3
lazy from ldclient import Config, Context
lazy from ldclient.impl.events.event_processor import DefaultEventProcessor
lazy from ldclient.impl.events.types import EventInputCustom
lazy from ldclient.impl.http import HTTPFactory
lazy from ldclient.impl.util import current_time_millis

from ldai._logging import log

type Event = EventInputCustom

# Without pauses, processing a batch keeps the GIL from requests for tens of milliseconds.
_EVENTS_PER_PAUSE = 50
_PAUSE_SECONDS = 0.001
_EVENT_LOSS_MESSAGE = re.compile(
    r"events (were|will be) dropped|Exceeded event queue|events were not processed|^Discarded \d"
    r"|payload will not be retried"
)

_encode_strict_json = json.JSONEncoder(allow_nan=False).encode


def get_base_config(ld_client: object) -> Config | None:
    """Return the `Config` or `AsyncConfig` of a base client, or `None` for a proxy or a mock."""
    config: Any = getattr(ld_client, "_config", None)
    return config if isinstance(getattr(config, "send_events", None), bool) else None


def to_event_context(context: Context) -> Context:
    """Return `context` with each attribute that JSON cannot represent marked as private.

    The base SDK drops a whole batch of events if one context does not serialize. It omits a
    private attribute from events but still targets by it, so flag evaluation is unchanged.
    """
    if context.multiple:
        parts = [context.get_individual_context(i) for i in range(context.individual_context_count)]
        converted = [to_event_context(part) for part in parts if part is not None]
        is_unchanged = all(new is old for new, old in zip(converted, parts, strict=True))
        return context if is_unchanged else Context.create_multi(*converted)
    names = [name for name in context.custom_attributes if not _is_json(context.get(name))]
    if not names:
        return context
    references = ("/" + name.replace("~", "~0").replace("/", "~1") for name in names)
    return Context.builder_from_context(context).private(*references).build()


def _is_json(value: object) -> bool:
    if not isinstance(value, (str, int)):
        try:
            _encode_strict_json(value)
        except TypeError, ValueError:
            return False
    return True


def get_batch_size(config: Config) -> int:
    """Return a number of events that fits four times in an event processor's buffer.

    An event may take two entries there, because a new context adds an index event.
    """
    return max(1, config.events_max_pending // 4)


def create_event(name: str, context: Context, data: object, value: float) -> Event:
    """Return the event that `LDClient.track` would queue."""
    return EventInputCustom(current_time_millis(), context, name, data, value)


def post_events(config: Config, events: Iterable[Event], timeout: float | None = None) -> bool:
    """Deliver one batch through a new event processor, and wait for the response.

    Args:
        config: Supplies the endpoint, the SDK key, the proxy and the private attributes.
        events: At most `get_batch_size(config)` events.
        timeout: The seconds allowed for each of the two attempts. By default, those of `config`.

    Returns:
        Whether LaunchDarkly answered with a 2xx status.
    """
    http = _RecordingHttpClient(config, timeout)
    with http.pool, DefaultEventProcessor(config, http=http) as processor:  # type: ignore[no-untyped-call]
        for count, event in enumerate(events, 1):
            processor.send_event(event)
            if count % _EVENTS_PER_PAUSE == 0:
                time.sleep(_PAUSE_SECONDS)
    return http.was_accepted


class _RecordingHttpClient:
    """Sends an event processor's requests, and records the outcome that it does not expose."""

    def __init__(self, config: Config, timeout: float | None) -> None:
        self.was_accepted = False
        self.pool = HTTPFactory({}, config.http).create_pool_manager(1, config.events_uri)  # type: ignore[no-untyped-call]
        self._timeout = timeout

    def request(self, method: str, url: str, **options: Any) -> Any:
        if self._timeout is not None:
            options["timeout"] = urllib3.Timeout(total=self._timeout)
        response = self.pool.request(method, url, **options)
        self.was_accepted = response.status < 300
        return response


class _EventLossCounter(logging.Filter):
    """Counts warnings about dropped events, which are the base SDK's only signal of them."""

    count = 0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and _EVENT_LOSS_MESSAGE.search(str(record.msg)):
            self.count += 1
        return True


_event_loss_counter = _EventLossCounter()
logging.getLogger("ldclient.util").addFilter(_event_loss_counter)
log.addFilter(_event_loss_counter)


def get_event_loss_count() -> int:
    """Return how many warnings about dropped events this process has logged."""
    return _event_loss_counter.count
