"""Compares two responses in both orders, to cancel a model's position bias."""

from dataclasses import dataclass
from typing import Literal

from ldai._evaluation.evaluator import Evaluator, raise_if_blocking_event_loop
from ldai._judges.base import BaseJudge, JudgeProxy
from ldai._judges.scales import UNIT_SCALE, LabelScale
from ldai._messages.redaction import redact_sample
from ldai._messages.sample import Input, Output, Sample, SampleFields
from ldai._messages.sections import JudgeInput, build_comparison_input
from ldai._runners.runner import ChatRequest
from ldai.models import JudgeResult

Preference = Literal["a", "b", "tie"]

_TASK = (
    "Compare the two responses instead of scoring one. Score 1 if your rubric gives RESPONSE A "
    "the higher score, 0 if it gives RESPONSE B the higher score, and 0.5 if they are level."
)
_LABEL_ORDER = " The rubric's labels, from the lowest score to the highest, are: {}."


@dataclass(frozen=True, slots=True)
class Comparison:
    """Which of two responses a judge prefers.

    Attributes:
        preference: The better response. It is `"tie"` if the order changed the answer, and `None`
            if either call failed.
        order_changed: Whether the two orders gave different answers, or `None` on a failure.
        results: The answers with `a` first and with `b` first. They are not scores.
    """

    preference: Preference | None
    order_changed: bool | None
    results: list[JudgeResult]


class PairwiseComparison:
    """The two calls of a comparison."""

    def __init__(
        self,
        judge: BaseJudge,
        input: Input,
        a: Output,
        b: Output,
        timeout: float,
        fields: SampleFields,
    ) -> None:
        # Either argument may be an iterator, which the first sample would exhaust.
        input = list(input) if hasattr(input, "__next__") else input
        fields = {n: list(v) if hasattr(v, "__next__") else v for n, v in fields.items()}  # type: ignore[assignment,call-overload]
        self._sample, other = Sample(input, a, **fields), Sample(input, b, **fields)
        orders = [_Order(judge, self._sample, other), _Order(judge, other, self._sample)]
        self._evaluator = Evaluator(orders, timeout=timeout)
        self._judge = judge

    def run(self) -> Comparison:
        """Make both calls, and return the preference that holds in both orders."""
        raise_if_blocking_event_loop(self._evaluator.criteria, "compare_async")
        return self._build_comparison(self._evaluator.evaluate_sample(self._sample))

    async def run_async(self) -> Comparison:
        """The async form of `run`."""
        return self._build_comparison(await self._evaluator.evaluate_sample_async(self._sample))

    def _build_comparison(self, results: list[JudgeResult]) -> Comparison:
        forward, backward = (result.score for result in results)
        if forward is None or backward is None:
            return Comparison(None, None, results)
        first, second = self._get_winner(forward, "a", "b"), self._get_winner(backward, "b", "a")
        return Comparison(first if first == second else "tie", first != second, results)

    def _get_winner(self, score: float, first: Preference, second: Preference) -> Preference:
        if score == 0.5:
            return "tie"
        return first if (score > 0.5) != self._judge.lower_is_better else second


class _Order(JudgeProxy):
    """Asks the judge about two responses in one order."""

    returns_scores = False

    def __init__(self, judge: BaseJudge, first: Sample, second: Sample) -> None:
        super().__init__(judge)
        self._first, self._second = first, second
        self._task, self.scale = _TASK, UNIT_SCALE
        if isinstance(judge.scale, LabelScale):
            scores = {label: score for label, score in judge.scale.labels if score is not None}
            self._task += _LABEL_ORDER.format(", ".join(sorted(scores, key=scores.__getitem__)))
        if judge.direction == "suspect":
            self.config_error = self.config_error or (
                f"the rubric or key of {judge.key!r} suggests that lower is better, so a "
                "comparison needs lower_is_better to be declared"
            )

    def build_request(self, sample: Sample) -> ChatRequest:
        return super().build_request(self._first)

    def _build_input(self, first: Sample, *, omit_media: bool) -> JudgeInput:
        second = redact_sample(self._second, redact) if (redact := self.redact) else self._second
        return build_comparison_input(first, second, omit_media=omit_media, task=self._task)
