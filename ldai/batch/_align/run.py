"""Builds candidates on training rows, selects one on validation rows, and tests it once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from ldai.batch._align.candidates import Candidate, normalize_model_name
from ldai.batch._align.limits import MAX_TOKENS_HINT, Usage
from ldai.batch._align.rewriting import RubricRewriter, estimate_proposal_usage
from ldai.batch._align.scoring import AlignmentStoppedError, CandidateScorer
from ldai.batch._align.selection import (
    Interval,
    Measurement,
    compare_measurements,
    select_candidate,
)
from ldai.batch._align.splits import LabelledRow, Splits
from ldai.errors import DataError

_OVER_LIMIT = "that would exceed --max-cost or --max-calls"


@dataclass(frozen=True)
class Alignment:
    """The outcome of an alignment.

    Attributes:
        original: The original judge on the test rows.
        challenger: The selected candidate on the test rows, or `None` if none was selected.
        gain: The challenger's test kappa less the original's, with its 95% interval.
        candidates: The original and then each candidate, on the validation rows.
        notes: Which candidates were skipped, and why.
    """

    original: Measurement
    challenger: Measurement | None
    gain: tuple[float, Interval] | None
    candidates: Sequence[Measurement]
    notes: Sequence[str]

    @property
    def improved(self) -> bool:
        """Whether the challenger's gain on the test rows is significant."""
        is_reliable = self.challenger is not None and self.challenger.is_reliable
        return is_reliable and self.gain is not None and self.gain[1][0] > 0

    @property
    def selected(self) -> Measurement:
        """The judge to deploy: the challenger if it is an improvement, and else the original."""
        return self.challenger if self.challenger and self.improved else self.original


class AlignmentRun:
    """One alignment. Each optional step runs only if the test still fits in the limits after it.

    Args:
        scorer: Makes the model calls.
        splits: The labelled rows.
        models: The `ROUTE:NAME` of each model to try. By default, the flag's.
        rewrite_count: The maximum number of rubrics proposed for each model.
        rewrite_model: The model that proposes them. By default, the one that they are for.
        seed: The random seed of the rewriting.

    Raises:
        DataError: A model cannot run, or cannot score a row.
    """

    def __init__(
        self,
        scorer: CandidateScorer,
        splits: Splits,
        models: Sequence[str],
        rewrite_count: int,
        rewrite_model: str | None = None,
        seed: int = 0,
    ) -> None:
        self.scorer, self._flag, self._splits = scorer, scorer.flag, splits
        self._rewrite_count, self._seed = rewrite_count, seed
        self._rewrite_model = rewrite_model and normalize_model_name(rewrite_model)
        names = dict.fromkeys(map(normalize_model_name, models)) or [self._flag.original.model]
        self._baselines = list(map(self._flag.with_model, names))
        self._all_models = sorted(
            {self._flag.original.model, *names, *filter(None, [self._rewrite_model])}
        )
        self._candidates: list[Measurement] = []
        self._notes: list[str] = []
        for model in self._all_models:
            scorer.validate_rows(self._flag.with_model(model), [*chain(*splits)])

    def estimate_usage(self) -> tuple[Usage, Usage]:
        """Estimate the required steps, and all steps."""
        scorer, flag, (training, validation, _) = self.scorer, self._flag, self._splits
        required = self._estimate_test_usage(self._baselines)
        for candidate in dict.fromkeys([flag.original, *self._baselines]):
            required += scorer.estimate_usage(candidate, validation)
        total = required
        for baseline in self._baselines:
            model = self._rewrite_model or baseline.model
            total += scorer.estimate_usage(baseline, training)
            total += (
                estimate_proposal_usage(scorer, baseline, training, model) * self._rewrite_count
            )
            validation_usage = scorer.estimate_usage(flag.with_longer_rubric(baseline), validation)
            total += validation_usage * (2 if self._rewrite_count else 1)
        return required, total

    def estimate_reserve(self, *candidates: Candidate) -> float:
        """Return the USD that must remain for the costliest possible call of any candidate."""
        rows = [*self._splits.validation, *self._splits.test]
        all_candidates = {self._flag.original, *self._baselines, *candidates}
        return max(self.scorer.estimate_max_call_cost(each, rows) for each in all_candidates)

    def validate_limits(self) -> None:
        """Raise `DataError` if the limits do not cover the required steps."""
        scorer, limit = self.scorer, self.scorer.budget.limit
        required, total = self.estimate_usage()
        if scorer.budget.has_cost_limit and math.isnan(total.cost_usd):
            models = self._all_models
            unpriced = [m for m in models if math.isnan(scorer.compute_max_prompt_cost(m, 1))]
            names = ", ".join(unpriced or models)
            raise DataError(f"--max-cost needs the price of {names}; give it with --prices FILE")
        if required.calls > limit.calls:
            raise DataError(
                f"--max-calls {limit.calls:.0f} is too low: validating and testing these models"
                f" takes {required.calls:.0f} calls, and every step up to {total.calls:.0f}"
            )
        if required.cost_usd + (reserve := self.estimate_reserve()) > limit.cost_usd:
            raise DataError(
                f"--max-cost {limit.cost_usd:g} is too low: validating and testing these models"
                f" needs about ${required.cost_usd:.4f}, and every step ${total.cost_usd:.4f}, plus"
                f" ${reserve:.4f} in reserve for the longest possible reply; {MAX_TOKENS_HINT}"
            )

    def run(self) -> Alignment:
        """Run every step. Raises `AlignmentStoppedError`."""
        flag, (_, validation, test) = self._flag, self._splits
        original = self._measure_candidate(flag.original, validation)
        if original.failure_count == len(validation):
            raise AlignmentStoppedError(f"the judge scored no row: {original.results[0].reasoning}")
        for candidate in self._baselines:
            self._add_candidate(candidate)
        trained = list(filter(None, map(self._score_training_rows, self._baselines)))
        for baseline in trained:
            self._add_examples(baseline)
        for baseline in trained if self._rewrite_count else ():
            self._add_rewrite(baseline)

        selected = select_candidate(original, self._candidates)
        tested = self._measure_candidate(flag.original, test)
        challenger = selected and self._measure_candidate(
            selected.candidate, test, selected.threshold
        )
        gain = compare_measurements(challenger, tested) if challenger else None
        return Alignment(tested, challenger, gain, [original, *self._candidates], self._notes)

    def _measure_candidate(
        self, candidate: Candidate, rows: Sequence[LabelledRow], threshold: float | None = None
    ) -> Measurement:
        flag, results = self._flag, self.scorer.score_rows(candidate, rows)
        threshold = flag.threshold if threshold is None else threshold
        return Measurement(candidate, rows, results, flag.lower_is_better, threshold)

    def _add_candidate(self, candidate: Candidate) -> None:
        measurement = self._measure_candidate(
            candidate, self._splits.validation
        ).with_fitted_threshold()
        self._candidates.append(measurement)
        if not measurement.is_reliable:
            reason = next(each.reasoning for each in measurement.results if each.is_failure)
            counts = f"{measurement.failure_count} of {len(measurement.rows)} validation rows"
            self._notes.append(f"{candidate} is not eligible: {counts} failed ({reason:.200})")

    def _score_training_rows(self, candidate: Candidate) -> Measurement | None:
        """Find the disagreements from which a model's other candidates are built."""
        usage = self.scorer.estimate_usage(candidate, self._splits.training)
        if not self._can_afford(usage, self._flag.with_longer_rubric(candidate)):
            reason = _OVER_LIMIT
        else:
            baseline = self._measure_candidate(
                candidate, self._splits.training
            ).with_fitted_threshold()
            if baseline.disagreements:
                return baseline
            reason = "it has no disagreement on the training rows"
        self._notes.append(f"No examples or rewrite for {candidate.model}: {reason}")
        return None

    def _add_examples(self, baseline: Measurement) -> None:
        candidate = self._flag.with_examples(baseline.candidate, baseline.disagreements)
        reason = "each disagreement is too long, or has media"
        self._add_optional(f"examples for {baseline.candidate.model}", candidate, reason)

    def _add_rewrite(self, baseline: Measurement) -> None:
        model = baseline.candidate.model
        rewriter = RubricRewriter(self.scorer, baseline, self._rewrite_model or model)
        expected = self._flag.with_longer_rubric(baseline.candidate)
        candidate = rewriter.rewrite_rubric(
            self._rewrite_count, self._seed, lambda usage: self._can_afford(usage, expected)
        )
        self._add_optional(f"rewrite for {model}", candidate, rewriter.failure_reason)

    def _add_optional(self, name: str, candidate: Candidate | None, missing_reason: str) -> None:
        """Validate `candidate` if it exists and fits in the limits, or else note why not."""
        if candidate and self._can_afford(Usage(), candidate):
            self._add_candidate(candidate)
        else:
            self._notes.append(f"No {name}: {_OVER_LIMIT if candidate else missing_reason:.300}")

    def _can_afford(self, usage: Usage, candidate: Candidate) -> bool:
        """Return whether `usage`, the validation of `candidate` and the test fit in the limits."""
        if self.scorer.budget.limit == Usage(math.inf, math.inf):
            return True
        candidates = [candidate, *(each.candidate for each in self._candidates)]
        usage += self.scorer.estimate_usage(candidate, self._splits.validation)
        usage += self._estimate_test_usage(candidates) + Usage(
            0, self.estimate_reserve(*candidates)
        )
        return not self.scorer.budget.find_exceeded_limit(usage)

    def _estimate_test_usage(self, candidates: Sequence[Candidate]) -> Usage:
        """Estimate the test of the original and of the costliest candidate."""
        scorer, test = self.scorer, self._splits.test
        usages = [scorer.estimate_usage(candidate, test) for candidate in candidates]
        costliest = max(usages, key=lambda usage: usage.cost_usd)
        return scorer.estimate_usage(scorer.flag.original, test) + costliest
