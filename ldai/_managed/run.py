"""One tracked run, as shared by models, streams, agents and the nodes of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Self, Unpack

from ldai._background.evaluator import BackgroundEvaluator
from ldai._evaluation.observers import observers
from ldai._managed.configs import AIAgentConfig, AICompletionConfig
from ldai._managed.output import OutputParser, OutputType
from ldai._messages.rendering import to_chat_messages, to_text_messages
from ldai._messages.sample import Sample, SampleFields
from ldai._messages.types import Message, check_media, iter_media
from ldai._runners.adapter import RunnerAdapter
from ldai._runners.runner import ChatRequest
from ldai._runners.tool_loop import Transcript
from ldai.errors import MisuseError, RunError, format_error, get_error_tokens
from ldai.models import LDAIMetrics, LDMessage, RunnerResult
from ldai.tracker import LDAIConfigTracker, LDAIMetricSummary
from ldai.tracker._run_tracker import get_elapsed_ms
lazy from ldai._messages.parsing import parse_conversation

_OMIT_MEDIA_HINT = '; set model.custom.media to "omit" in the flag to send placeholders'


@dataclass(frozen=True, slots=True)
class ManagedResult:
    """A finished run.

    Attributes:
        content: The reply's text.
        parsed: The reply's validated value, if the run has an output type.
        raw: The vendor's last response.
        metrics: What the run's tracker recorded.
        tracker: Records feedback and scores for this run.
        steps: An agent's tool calls with their results, and its text between them.
    """

    content: str
    parsed: Any
    raw: Any = field(repr=False)
    metrics: LDAIMetricSummary
    tracker: LDAIConfigTracker = field(repr=False)
    steps: tuple[Message, ...] = field(default=(), repr=False)


class ManagedRun:
    """One managed run. An exception in its `with` block is recorded and raised as a `RunError`."""

    def __init__(
        self,
        config: AICompletionConfig | AIAgentConfig,
        adapter: RunnerAdapter,
        messages: Sequence[Message],
        output_type: OutputType = None,
        background: BackgroundEvaluator | None = None,
        sampling_key: str | None = None,
        session_id: str | None = None,
        **fields: Unpack[SampleFields],
    ) -> None:
        output_type = output_type or config.output_format
        self.output_parser = OutputParser(output_type) if output_type else None
        self.transcript = Transcript()
        self.tracker = config.create_tracker()
        self.result: ManagedResult | None = None
        self._config = config
        self._adapter = adapter
        self._messages = messages
        self._background = background
        self._submit_options: dict[str, Any] = {
            "sampling_key": sampling_key,
            "session_id": session_id,
        }
        # The judges and the fields are validated now, before the model call is paid for.
        self._evaluator = config.evaluator if background else None
        if fields:
            sample = Sample("", "", **fields)
            names = [name for name, value in fields.items() if value is not None]
            self._submit_options |= {name: getattr(sample, name) for name in names}

    def build_messages(self) -> Sequence[LDMessage | Message]:
        """Return the conversation for the model, or raise if its media cannot be sent."""
        media = list(iter_media(self._messages))
        model = self._config.model
        if not media or (model and model.get_custom("media") == "omit"):
            return to_text_messages(self._messages)
        check_media(media, _OMIT_MEDIA_HINT)
        if not self._adapter.supports_chat:
            raise RunError(
                f"the runner of {self._config.key!r} takes only text, and the conversation has "
                f"media; use @chat_runner{_OMIT_MEDIA_HINT}",
                "config",
            )
        return [
            message if any(iter_media([message])) else LDMessage(message.role, message.text)
            for message in to_chat_messages(self._messages)
        ]

    def build_request(self) -> ChatRequest:
        """Return the request of a run that makes one model call."""
        if (parser := self.output_parser) is None:
            return ChatRequest(self.build_messages())
        return ChatRequest(self.build_messages(), parser.schema, check=parser.parse_reply)

    def __enter__(self) -> Self:
        self._start_time = perf_counter()
        self.observation = observers.begin_run(self.tracker)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._record_failure(error)
        finally:
            self.observation.end(None, self.tracker)

    def _record_failure(self, error: BaseException | None) -> None:
        if error is None or isinstance(error, MisuseError) or self.result is not None:
            return
        if isinstance(error, Exception):
            self.tracker.track_metrics(
                LDAIMetrics(False, get_error_tokens(error)), self.get_elapsed_ms()
            )
        else:  # The caller was cancelled or stopped reading: neither a success nor a failure.
            self.tracker.track_duration(self.get_elapsed_ms())
            if self.transcript.tokens:
                self.tracker.track_tokens(self.transcript.tokens)
        self.tracker.track_tool_calls(self.transcript.tool_names)
        if isinstance(error, RunError):
            error.tracker = self.tracker
        elif isinstance(error, Exception):
            failure = RunError(format_error(error))
            failure.tracker = self.tracker
            raise failure from error

    def get_elapsed_ms(self) -> int:
        """Return the milliseconds since the run started."""
        return get_elapsed_ms(self._start_time)

    def finish(self, reply: RunnerResult, *, is_answer: bool = True) -> ManagedResult:
        """Record `reply`, and submit it to the judges unless it is only a handoff."""
        parser = self.output_parser if is_answer else None
        parsed = parser.parse_reply(reply) if parser else reply.parsed
        self.tracker.track_metrics(reply.metrics, self.get_elapsed_ms())
        self.tracker.track_tool_calls(self.transcript.tool_names)
        steps = parse_conversation(self.transcript.steps)
        summary = self.tracker.get_summary()
        self.result = ManagedResult(reply.content, parsed, reply.raw, summary, self.tracker, steps)
        if is_answer and self._background is not None and self._evaluator is not None:
            history = [*self._config.prompt, *self._messages, *steps]
            self._background.submit(
                self._evaluator,
                history,
                reply.content,
                tracker=self.tracker,
                **self._submit_options,
            )
        return self.result
