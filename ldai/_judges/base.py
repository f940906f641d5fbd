"""The part of a judge that makes the model call, which comparisons and combined calls share."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

from ldai._concurrency.call_context import CallContext, current_call
from ldai._configs.config import AIJudgeConfig
from ldai._evaluation.criterion import Criterion
from ldai._evaluation.observers import observers
from ldai._evaluation.protocols import PlannedCall
from ldai._evaluation.results import Verdict
from ldai._judges.scales import Scale
from ldai._judges.spec import JudgeSpec, MediaMode
from ldai._judges.verdict_parser import parse_verdict
from ldai._messages.sample import Sample
from ldai._messages.sections import JudgeInput, build_judge_input
from ldai._redaction import Redactor, get_process_redactor
from ldai._runners.adapter import RunnerAdapter
from ldai._runners.runner import ChatRequest
from ldai.errors import RunError, get_error_tokens
from ldai.models import LDAIMetrics, LDMessage, ModelRef, TokenUsage
from ldai.tracker._events import events_suppressed
lazy from ldai._messages.redaction import redact_sample, redact_value
lazy from ldai.providers._adapters.media import estimate_media_tokens

_CHARACTERS_PER_TOKEN = 4
_INSTRUCTION_TOKENS = 100
_VERDICT_TOKENS = 150


class BaseJudge(Criterion, abstract=True):
    """Builds the request for a sample, sends it, and parses the verdict."""

    spec: JudgeSpec
    config: AIJudgeConfig
    adapter: RunnerAdapter
    scale: Scale
    media: MediaMode
    served_by: ModelRef
    runs_on_any_loop = True
    _only_check: ClassVar[str | None] = None
    _build_input: Callable[..., JudgeInput] = staticmethod(build_judge_input)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass that overrides one form of the check must have it used in both.
        names = next(filter(None, (vars(c).keys() & {"check", "check_async"} for c in cls.__mro__)))
        cls._only_check = names.pop() if len(names) == 1 else None

    @property
    def redact(self) -> Redactor | None:
        """The client's `redact` function. A judge with no client uses those of all open clients."""
        config = self.spec.config
        return config.redact if config.has_flag else get_process_redactor()

    @property
    def stops_when_cancelled(self) -> bool:
        """Whether `check_async` is known to end as soon as it is cancelled."""
        return self.adapter.stops_when_cancelled and not self._only_check

    def check(self, sample: Sample) -> Verdict:
        """Ask the model for its verdict. A failure raises `RunError`."""
        if self._only_check == "check_async":
            return super().check(sample)
        request = self.build_request(sample)
        with ModelCall(self.config) as call:
            reply = self.adapter.call(request, "evaluate_async")
            call.metrics = reply.metrics
        return request.check(reply)  # type: ignore[misc,no-any-return]

    async def check_async(self, sample: Sample) -> Verdict:
        """The async form of `check`."""
        if self._only_check == "check":
            return await super().check_async(sample)
        request = self.build_request(sample)
        with ModelCall(self.config) as call:
            reply = await self.adapter.call_async(request)
            call.metrics = reply.metrics
        return request.check(reply)  # type: ignore[misc,no-any-return]

    def is_native_async(self) -> bool:
        """Return whether the runner is async, unless a subclass has its own check."""
        return self._only_check == "check_async" if self._only_check else self.adapter.is_async

    def build_request(self, sample: Sample) -> ChatRequest:
        """Return the request for a verdict on `sample`, redacted, or raise a `config` failure."""
        if self.config_error is not None:
            raise RunError(self.config_error, "config")
        config, scale = self.config, self.scale
        if redact := self.redact:
            sample = redact_sample(sample, redact)
            if config.variable_names and not config.has_flag:  # It may predate the client.
                config = config.with_variables(redact_value(self.spec.config.variables, redact))
        text = self._build_input(sample, omit_media=self.media == "omit")
        if text.media and not self.adapter.takes_whole_request:
            raise RunError(
                f"the runner of {self.key!r} takes only text, and the sample has an image or a "
                'PDF. Use @chat_runner, or set media="omit" (--omit-media) to judge the text alone',
                "config",
            )
        config = config.for_sample(sample) if config.variable_names else config
        schema = scale.build_schema()
        schema["title"] = "verdict"  # LangChain rejects a schema without one.
        messages = [text.to_message() if text.media else LDMessage("user", text)]
        check = partial(parse_verdict, scale, text)
        request = ChatRequest(messages, schema, (), build_prompt(config, scale), "verdict", check)
        request.sample, request.is_comparison = sample, text.is_comparison
        return request

    def validate_sample(self, sample: Sample) -> None:
        """Raise a `config` failure if the rubric needs something that `sample` lacks."""
        self.config.for_sample(sample)

    def estimate_calls(self, sample: Sample) -> list[PlannedCall]:
        """Return the one call that a verdict takes."""
        rubric_length = sum(len(message.content) for message in self.config.prompt)
        texts = (sample.input, sample.output, *sample.documents, *sample.answers)
        prefix_tokens = rubric_length // _CHARACTERS_PER_TOKEN + _INSTRUCTION_TOKENS
        tokens = prefix_tokens + sum(map(len, texts)) // _CHARACTERS_PER_TOKEN
        if sample.media and self.media == "send":
            tokens += sum(map(estimate_media_tokens, sample.media))
        tier = self.config.model.get_parameter("service_tier") if self.config.model else None
        return [PlannedCall(*self.served_by, tokens, _VERDICT_TOKENS, prefix_tokens, tier)]

    def changes_workspace(self) -> bool:
        """Return false, since a judge only reads."""
        return False


class JudgeProxy(BaseJudge):
    """A copy of `judge` that makes another kind of call, and whose results have its identity."""

    def __init__(self, judge: BaseJudge) -> None:
        vars(self).update(vars(judge), judge_fingerprint=judge.judge_fingerprint)


class ModelCall:
    """A context manager that records a model call. Set `metrics` when the model has replied.

    Inside a criterion's run, the call is recorded with the result, so one that misses the deadline
    is an error and never a late success. `get_tokens` returns the usage of an unfinished call.
    """

    metrics: LDAIMetrics | None = None
    get_tokens: Callable[[], TokenUsage | None] | None = None
    _started_ms = 0
    _ended_ms: int | None = None
    _is_standalone = False

    def __init__(self, config: AIJudgeConfig) -> None:
        is_tracked = observers.installed or not events_suppressed.get()
        self.tracker = config.create_tracker() if is_tracked else None
        if (context := current_call.get()) is None:
            context, self._is_standalone = CallContext(), True
        elif context.model_calls or context.results:  # The first call starts with its check.
            self._started_ms = context.deadline.get_active_ms()
        self._deadline = context.deadline
        context.model_calls.append(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ended_ms = self._deadline.get_active_ms()
        if self.metrics is None and isinstance(error, Exception):
            self.metrics = LDAIMetrics(False, get_error_tokens(error))
        if self._is_standalone and self.metrics is not None:
            self.record(self._ended_ms)

    def record(self, active_ms: int) -> TokenUsage | None:
        """Send the run's events and return its usage. An unfinished call ends at `active_ms`."""
        metrics = self.metrics or LDAIMetrics(False, self.get_tokens() if self.get_tokens else None)
        ended_ms = active_ms if self._ended_ms is None else self._ended_ms
        if self.tracker:
            self.tracker.track_metrics(metrics, ended_ms - self._started_ms)
        return metrics.tokens


def build_prompt(config: AIJudgeConfig, scale: Scale) -> list[LDMessage]:
    """Return the rubric's messages, followed by the scale's instruction if it has one."""
    prompt = list(config.messages or ())
    if instruction := scale.instruction:
        prompt.append(LDMessage("system", instruction))
    return prompt
