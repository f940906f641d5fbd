"""A real `LDClient` with flags in memory and its events captured."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from ldclient import Config, Context, LDClient
from ldclient.impl.events.types import EventInputCustom
from ldclient.integrations.test_data import TestData
from ldclient.interfaces import EventProcessor

from ldai._runners.runner import RunnerFactory
from ldai.client import LDAIClient
from ldai.models import JudgeOverride


class Event(NamedTuple):
    """One call of `LDClient.track`."""

    name: str
    data: Any
    value: Any
    context: Context


class _CapturingEventProcessor(EventProcessor):
    def __init__(self, events: list[Event]) -> None:
        self._events = events

    def send_event(self, event: object) -> None:
        if isinstance(event, EventInputCustom):
            self._events.append(Event(event.key, event.data, event.metric_value, event.context))

    def flush(self) -> None:
        pass

    def stop(self) -> None:
        pass


class Kit:
    """A real LaunchDarkly client with its flags in memory, whose events are captured.

    The options are those of `LDAIClient`.

    Attributes:
        ai: The `LDAIClient`.
        ld_client: The underlying `LDClient`.
        context: A context to use.
        events: Every event that has been sent so far.

    Example:
        with Kit({"accuracy": judge_flag()}) as kit:
            judge = kit.ai.create_judge("accuracy", kit.context, runner=ScriptedRunner(0.9))
    """

    def __init__(
        self,
        flags: Mapping[str, Any] | None = None,
        *,
        runner_factory: RunnerFactory | None = None,
        judge_override: JudgeOverride | None = None,
        combine_judges: bool = False,
        redact: Callable[[str], str] | None = None,
    ) -> None:
        self.events: list[Event] = []
        self.context = Context.create("test-user")
        self._source = TestData.data_source()
        self._closed = False
        config = Config(
            "test-sdk-key",
            update_processor_class=self._source,
            event_processor_class=lambda _: _CapturingEventProcessor(self.events),
        )
        self.ld_client = LDClient(config)
        self.ai = LDAIClient(
            self.ld_client,
            runner_factory=runner_factory,
            judge_override=judge_override,
            combine_judges=combine_judges,
            redact=redact,
        )
        for key, payload in (flags or {}).items():
            self.set_flag(key, payload)

    def set_flag(self, key: str, payload: Any) -> None:
        """Serve `payload` to every context, from the next lookup on."""
        flag = self._source.flag(key).variations(copy.deepcopy(payload)).variation_for_all(0)
        self._source.update(flag)

    def values(self, name: str) -> list[float]:
        """Return the values of the events of that name: for a judge's metric key, its scores."""
        return [event.value for event in self.events if event.name == name]

    def close(self) -> None:
        """Close both clients."""
        if not self._closed:
            self._closed = True
            self.ai.close()
            self.ld_client.close()  # type: ignore[no-untyped-call]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
