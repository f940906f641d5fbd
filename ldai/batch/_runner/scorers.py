"""Turns a run's criteria into scorers: one for each series of results."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ldai._evaluation.criterion import Criterion
from ldai._evaluation.evaluator import Evaluator, get_fingerprints, split_evaluator
from ldai._evaluation.results import get_threshold
from ldai._judges.judge import Judge
from ldai._messages.sample import Sample
from ldai._values import get_signature
from ldai.batch._hashes import hash_text
from ldai.batch._records import Series
from ldai.batch._runner.cache_keys import compute_version_1_hashes, get_series
from ldai.batch._runner.prices import get_model_names
from ldai.batch._runner.settings import RunSettings
from ldai.errors import DataError
lazy from ldai import checks

type CriterionLike = Criterion | Callable[[Sample], Any]
type Criteria = Iterable[CriterionLike] | Mapping[str, Iterable[CriterionLike]]
"""Criteria or functions of a `Sample`, or named variants of them."""


@dataclass(frozen=True, eq=False)
class Scorer:
    """A criterion in one variant, or for one candidate.

    Attributes:
        evaluator: Runs the criterion, together with any judges that share its model call.
        member_index: The criterion's index in `evaluator`.
        judge_hash: The hash of its fingerprint. With `None`, its results are never reused.
        legacy_hashes: Its hashes in files of version 1.
        judge_count: The number of judges that it consists of, which is 0 for a plain check.
        judge_keys: The keys of all the run's criteria, to which labels can be bound.
    """

    series: Series
    criterion: Criterion
    evaluator: Evaluator
    member_index: int
    threshold: float
    judge_hash: str | None
    legacy_hashes: tuple[str, ...]
    judge_count: int
    judge_keys: Collection[str]

    @property
    def rubric(self) -> str:
        """The question that it answers: a judge's rubric, or a check's docstring summary."""
        if isinstance(self.criterion, Judge):
            return self.criterion.config.rubric_source
        return (self.criterion.__doc__ or "").strip().partition("\n")[0]

    @cached_property
    def record_fields(self) -> dict[str, Any]:
        """The fields that all its records share."""
        return {
            **self.series._asdict(),
            "threshold": self.threshold,
            "lower_is_better": bool(self.criterion.lower_is_better),
            "direction": self.criterion.direction,
            "judge_fingerprint": self.criterion.judge_fingerprint,
            "judge_hash": self.judge_hash,
        }


def to_criterion(value: object) -> Criterion:
    """Return a criterion as it is, and wrap a function of a `Sample` in one."""
    if isinstance(value, Criterion):
        return value
    if isinstance(value, type) and issubclass(value, Criterion):
        raise DataError(f"a criterion must be an instance, such as {value.__name__}(), not a class")
    if not callable(value):
        hint = "; create_judge returns None for a disabled config" * (value is None)
        kind = type(value).__name__
        raise DataError(f"expected a Criterion or a function of a Sample, not {kind}{hint}")
    try:
        get_signature(value).bind(None)
    except TypeError:
        name = getattr(value, "__name__", type(value).__name__)
        raise DataError(f"the check {name} must take one argument, a Sample") from None
    return checks.criterion(value)


def build_scorer_groups(
    criteria: Criteria, sides: list[str], settings: RunSettings, thresholds: Mapping[Series, float]
) -> dict[str | None, list[list[Scorer]]]:
    """Return the scorers of each side's responses, in groups that share an evaluator.

    The side of the data set's own responses is `None`.
    """
    variants: dict[str | None, Evaluator] = {}
    for name, members in criteria.items() if isinstance(criteria, Mapping) else [(None, criteria)]:
        variants[name] = Evaluator(
            map(to_criterion, members if isinstance(members, Iterable) else [members]),
            timeout=settings.timeout,
            combine=settings.combine,
        )
    if sides and len(variants) > 1:
        raise DataError(
            f"a run that generates responses takes one variant of its judges, got {[*variants]}"
        )
    if sides:
        variants = {side: evaluator for evaluator in variants.values() for side in sides}
    judge_keys = {c.key for evaluator in variants.values() for c in evaluator.criteria}
    if not judge_keys:
        raise DataError("criteria is empty, so there is nothing to score with")
    all_series: set[Series] = set()

    def build_scorer(variant: str | None, evaluator: Evaluator, index: int) -> Scorer:
        criterion = evaluator.criteria[index]
        series = get_series(criterion, variant)
        if series in all_series:
            raise DataError(f"{series} is there twice; give each criterion its own key")
        if criterion.config_error:
            raise DataError(f"{series} cannot run: {criterion.config_error}")
        all_series.add(series)
        fingerprint, is_combined = get_fingerprints(evaluator)[index], len(evaluator.criteria) > 1
        return Scorer(
            series,
            criterion,
            evaluator,
            index,
            threshold=thresholds.get(series, get_threshold(criterion)),
            judge_hash=None if fingerprint is None else hash_text(fingerprint),
            legacy_hashes=() if is_combined else compute_version_1_hashes(criterion, variant),
            judge_count=len(list(get_model_names(criterion))),
            judge_keys=judge_keys,
        )

    groups: dict[str | None, list[list[Scorer]]] = {}
    for variant, all_criteria in variants.items():
        for evaluator in split_evaluator(all_criteria):
            group = [build_scorer(variant, evaluator, i) for i in range(len(evaluator.criteria))]
            groups.setdefault(variant if sides else None, []).append(group)
    return groups
