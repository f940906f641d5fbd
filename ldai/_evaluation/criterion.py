"""The base class of everything that scores a response."""

from collections.abc import Set
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from typing import Any, ClassVar, Unpack, final
lazy from pathlib import Path

from ldai._concurrency.event_loop import call_async, call_blocking, is_async
from ldai._evaluation.results import Verdict, build_skipped_result, parse_score
from ldai._evaluation.run import run_criterion, run_criterion_async
from ldai._evaluation.sampling import is_sampled
from ldai._messages.sample import Input, Output, Sample, SampleFields
from ldai.errors import RunError
from ldai.models import DEFAULT_THRESHOLD, Direction, JudgeResult, ModelRef

_FINAL_METHODS = ("evaluate", "evaluate_async", "evaluate_sample", "evaluate_sample_async")


class Criterion:
    """Scores a response from 0 to 1. Override exactly one of `check` and `check_async`.

    A check may call other criteria, whose token usage and results are attributed to it.

    Args:
        key: Its name in results. Default: the class name.
        metric_key: The LaunchDarkly metric that its scores are recorded under. Default: `key`.
        lower_is_better: Inverts thresholds and comparisons, but not the score.
        threshold: The score that passes. Default: 0.5.

    Attributes:
        direction: Whether `lower_is_better` was declared or assumed.
        sampling_rate: The fraction of responses that `evaluate` scores.
        served_by: The model that it calls, if there is exactly one.
        config_error: If set, every evaluation fails with this message.
        variable_names: The sample variables that its scores depend on. `None` means any.

    Example:
        class Brevity(Criterion):
            def check(self, sample):
                return Verdict(float(len(sample.output) < 500))
    """

    key: str = "Criterion"
    metric_key: str | None = None
    lower_is_better: bool = False
    direction: Direction = "declared"
    threshold: float = DEFAULT_THRESHOLD
    sampling_rate: float = 1.0
    served_by: ModelRef | None = None
    config_error: str | None = None
    variable_names: Set[str] | None = None
    returns_scores: ClassVar[bool] = True
    """False if its results answer another question, as a comparison's do, and are not recorded."""
    runs_on_any_loop: ClassVar[bool] = False
    """Whether a background `check_async` may run outside the event loop that submitted it."""

    __abstract: ClassVar[bool] = True

    def __init_subclass__(cls, *, abstract: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__abstract = abstract
        if any(cls.key == base.__name__ for base in cls.__mro__) and "key" not in vars(cls):
            cls.key = cls.__name__
        if is_async(cls.check):
            raise TypeError(f"{cls.__name__}.check is async: name it check_async")
        if overridden := [name for name in _FINAL_METHODS if _overrides(cls, name)]:
            raise TypeError(f"{cls.__name__} cannot override {' or '.join(overridden)}")
        has_one_check = _overrides(cls, "check") != _overrides(cls, "check_async")
        if not (abstract or has_one_check or _overrides(cls, "is_native_async")):
            raise TypeError(f"{cls.__name__} must override exactly one of check and check_async")

    def __init__(
        self,
        key: str | None = None,
        metric_key: str | None = None,
        lower_is_better: bool | None = None,
        threshold: float | None = None,
    ) -> None:
        if self.__abstract:
            raise TypeError(f"{type(self).__name__} is abstract")
        self.key = key or self.key
        self.metric_key = metric_key or self.metric_key or self.key
        if lower_is_better is not None:
            self.lower_is_better = lower_is_better
        if threshold is not None:
            self.threshold = parse_score(threshold, "threshold")

    def check(self, sample: Sample) -> Verdict:
        """Score one sample. An exception gives a failed result, never a score of 0."""
        verdict: Verdict = call_blocking(self.check_async, sample, async_method_name="check_async")
        return verdict

    async def check_async(self, sample: Sample) -> Verdict:
        """The async form of `check`."""
        verdict: Verdict = await call_async(self.key, self.check, sample)
        return verdict

    def is_native_async(self) -> bool:
        """Return whether to call `check_async`. A class that overrides this may define both."""
        return _overrides(type(self), "check_async")

    def fingerprint(self) -> str | None:
        """Return a string that changes whenever the scores could, or `None` for "never reuse".

        A batch reuses a stored result only while the fingerprint is unchanged.
        """
        return None

    @cached_property
    def judge_fingerprint(self) -> str | None:
        """The short hash that identifies this criterion in its results."""
        with suppress(Exception):  # A broken `fingerprint` must not discard a score.
            return None if (text := self.fingerprint()) is None else compute_short_hash(text)
        return None

    @final
    def evaluate(
        self,
        input: Input,
        output: Output,
        sampling_rate: float | None = None,
        *,
        sampling_key: str | None = None,
        timeout: float | None = None,
        **fields: Unpack[SampleFields],
    ) -> JudgeResult:
        """Score `output` as a response to `input`.

        Args:
            input: A string, or a conversation.
            output: A string, one message, or a vendor's response object.
            sampling_rate: Overrides the criterion's own rate for this call.
            sampling_key: Makes sampling deterministic across judges and processes. Use the
                conversation's id, for example.
            timeout: Seconds until the result is a `timeout` failure. Default: no limit.
            **fields: `expected`, `documents`, `variables` and the other fields of a `Sample`.

        Returns:
            The result. A failure is returned, not raised.

        Raises:
            MisuseError: An argument has the wrong type, or the call would block an event loop.

        Example:
            result = judge.evaluate("When do you open?", "At nine.", documents=passages)
        """
        sample = Sample(input, output, **fields)
        skipped = apply_sampling(self, sampling_rate, sampling_key)
        return skipped or run_criterion(self, sample, timeout)

    @final
    async def evaluate_async(
        self,
        input: Input,
        output: Output,
        sampling_rate: float | None = None,
        *,
        sampling_key: str | None = None,
        timeout: float | None = None,
        **fields: Unpack[SampleFields],
    ) -> JudgeResult:
        """The async form of `evaluate`. A sync check runs on a thread."""
        sample = Sample(input, output, **fields)
        skipped = apply_sampling(self, sampling_rate, sampling_key)
        return skipped or await run_criterion_async(self, sample, timeout)

    @final
    def evaluate_sample(self, sample: Sample, *, timeout: float | None = None) -> JudgeResult:
        """Score a `Sample` as `evaluate` does, regardless of the sampling rate."""
        return run_criterion(self, sample, timeout)

    @final
    async def evaluate_sample_async(
        self, sample: Sample, *, timeout: float | None = None
    ) -> JudgeResult:
        """The async form of `evaluate_sample`."""
        return await run_criterion_async(self, sample, timeout)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(key={self.key!r})"


def apply_sampling(
    criterion: Criterion, sampling_rate: float | None, sampling_key: str | None
) -> JudgeResult | None:
    """Return the result of a call that sampling skips, or `None` if the call must run."""
    rate = criterion.sampling_rate if sampling_rate is None else sampling_rate
    if rate == 1 or is_sampled(rate, sampling_key):
        return None
    return build_skipped_result(criterion, sampled=False)


def compute_short_hash(text: str) -> str:
    """Return the 12 hexadecimal digits of a `judge_fingerprint`."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]


def require_workspace(sample: Sample) -> Path:
    """Return the sample's workspace, or raise a `config` failure."""
    if sample.workspace is None:
        raise RunError("this criterion needs a workspace: pass workspace=", "config")
    if not sample.workspace.is_dir():
        raise RunError(f"the workspace {sample.workspace} is not a directory", "config")
    return sample.workspace


def _overrides(cls: type[Criterion], name: str) -> bool:
    return getattr(cls, name) is not getattr(Criterion, name)
