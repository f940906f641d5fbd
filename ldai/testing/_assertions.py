"""Assertions on scores, whose messages distinguish a judge's error from a low score."""

import textwrap
from collections.abc import Iterable
from typing import Unpack

from ldai._evaluation.criterion import Criterion
from ldai._evaluation.evaluator import Evaluator, raise_if_blocking_event_loop
from ldai._messages.sample import Input, Output, Sample, SampleFields
from ldai._values import escape_control_characters
from ldai.errors import MisuseError
from ldai.models import JudgeResult, meets_threshold

type Criteria = Criterion | Evaluator | Iterable[Criterion]


def assert_passes(
    criteria: Criteria,
    input: Input,
    output: Output,
    threshold: float | None = None,
    **fields: Unpack[SampleFields],
) -> list[JudgeResult]:
    """Assert that every criterion gives a score that meets `threshold`. Sampling is ignored.

    Args:
        criteria: One criterion, a list of them, or an Evaluator.
        input: Text, or a conversation.
        output: Text, one message, or a vendor's response object.
        threshold: The lowest score that passes or, if lower is better, the highest. By default,
            each criterion's own.
        **fields: `expected`, `documents`, `variables` and the rest of a `Sample`.

    Returns:
        The results, in the order of `criteria`.

    Raises:
        AssertionError: If a score misses its threshold, or a criterion fails to score.
        MisuseError: If `criteria` is empty, or a judge's direction must be declared.

    Example:
        assert_passes(judge, question, bot.answer(question), 0.7, documents=passages)
    """
    __tracebackhide__ = True
    evaluator = _to_evaluator(criteria, threshold)
    raise_if_blocking_event_loop(evaluator.criteria, "assert_passes_async")
    results = evaluator.evaluate_sample(Sample(input, output, **fields))
    return _assert_results(evaluator, results, threshold)


async def assert_passes_async(
    criteria: Criteria,
    input: Input,
    output: Output,
    threshold: float | None = None,
    **fields: Unpack[SampleFields],
) -> list[JudgeResult]:
    """Do the same as `assert_passes`, awaited."""
    __tracebackhide__ = True
    evaluator = _to_evaluator(criteria, threshold)
    results = await evaluator.evaluate_sample_async(Sample(input, output, **fields))
    return _assert_results(evaluator, results, threshold)


def _to_evaluator(criteria: Criteria, threshold: float | None) -> Evaluator:
    if threshold is not None and not 0 <= threshold <= 1:
        raise MisuseError(f"threshold must be from 0 to 1, whatever the scale, got {threshold!r}")
    if not isinstance(criteria, Evaluator):
        criteria = Evaluator(criteria)
    if not criteria.criteria:
        raise MisuseError("criteria is empty, so the assertion could never fail")
    for criterion in criteria.criteria:
        if criterion.direction == "suspect":
            raise MisuseError(
                f"the rubric or key of {criterion.key!r} suggests that lower is better; declare it "
                "with lower_is_better=True or False, or the flag's model.custom.lowerIsBetter"
            )
    return criteria


def _assert_results(
    evaluator: Evaluator, results: list[JudgeResult], threshold: float | None
) -> list[JudgeResult]:
    __tracebackhide__ = True
    lines, miss_count, error_count = [], 0, 0
    for criterion, result in zip(evaluator.criteria, results, strict=True):
        if result.not_applicable:
            lines.append(f"n/a   {criterion.key}: not applicable")
        elif result.score is None:
            error_count += 1
            lines.append(f"ERROR {criterion.key}: no score ({result.error_kind} failure)")
        else:
            limit = result.threshold if threshold is None else threshold
            passed = meets_threshold(result.score, limit, criterion.lower_is_better)
            miss_count += not passed
            needed = f"needs {'<=' if criterion.lower_is_better else '>='} {limit:g}"
            if criterion.direction == "assumed":
                needed += "; higher is assumed to be better"
            lines.append(
                f"{'pass ' if passed else 'FAIL '} {criterion.key}: {result.score:g} ({needed})"
            )
        if detail := result.error_message or result.reasoning:
            lines.append(textwrap.indent(escape_control_characters(detail), "      "))
    if miss_count or error_count:
        summary = f"{miss_count} of {len(results)} criteria missed the threshold"
        raise AssertionError("\n".join([f"{summary}, and {error_count} could not score", *lines]))
    if all(result.not_applicable for result in results):
        raise AssertionError(
            "\n".join(["no criterion was applicable, so nothing was tested", *lines])
        )
    return results
