"""Compares the series of a run with their labels, and with each other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

lazy import numpy as np

from ldai.batch._data.labels import GOOD_LABEL
from ldai.batch._results import Results, Series
from ldai.batch._statistics.agreement import (
    Agreement,
    AnnotatorAgreement,
    compare_kappas,
    compute_agreement,
    compute_annotator_agreement,
)
from ldai.batch._statistics.bias import (
    CorrectedRate,
    LengthBias,
    compute_corrected_rate,
    compute_length_bias,
)
from ldai.batch._statistics.intervals import encode_clusters
from ldai.batch._statistics.scores import Scores, format_row_name

MAX_DISAGREEMENTS = 10

_UNBOUND_LABELS = (
    "the run has several judges, and the labels are not bound to one; pass --label JUDGE=COLUMN"
)


class Disagreement(NamedTuple):
    """A row that a judge passes and its reference fails, or the reverse."""

    row: int
    id: str | None
    score: float
    reference: float
    reasoning: str | None


class ReferenceComparison(NamedTuple):
    """An agreement, and the rows on which the scores are furthest from the reference."""

    agreement: Agreement
    worst: list[Disagreement]

    def to_dict(self) -> dict[str, Any]:
        """Return the agreement and the rows as JSON values."""
        fields = {**asdict(self.agreement), "confusion": self.agreement.confusion._asdict()}
        return {**fields, "worst": [row._asdict() for row in self.worst]}


class KappaComparison(NamedTuple):
    """The kappa of `best` minus that of `other`, on the `n` labelled responses that both scored."""

    best: Series
    other: Series
    n: int
    difference: float
    interval: tuple[float, float]

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as JSON values."""
        return {**self._asdict(), "best": self.best._asdict(), "other": self.other._asdict()}


class Calibration(NamedTuple):
    """The statistics of one series that need labels."""

    comparison: ReferenceComparison | None = None
    corrected: CorrectedRate = CorrectedRate()
    length_bias: LengthBias | None = None
    annotators: AnnotatorAgreement | None = None
    unresolved: Sequence[str] = ()


def calibrate_series(results: Results, scores: Scores) -> Calibration:
    """Compare one series' scores with its labels."""
    indices, labels = list(scores.labels), np.array(list(scores.labels.values()))
    labelled = scores.select_responses(indices)
    is_bound = any(own[0].judge for own in scores.annotations.values())
    corrected = CorrectedRate(unavailable_reason=_UNBOUND_LABELS)
    if is_bound or len({series.judge for series in results.entries}) == 1:
        all_labels = np.full(len(scores), np.nan)
        all_labels[indices] = labels
        corrected = compute_corrected_rate(
            np.array(scores.first), np.array(scores.passed, bool), all_labels, scores.clusters
        )
    means = np.array([scores.means[index] for index in indices])
    lengths = np.array([entry.output_length for entry in labelled.entries], float)
    return Calibration(
        _compare_with_reference(results, labelled, labels, labels >= GOOD_LABEL, labels.tolist()),
        corrected,
        compute_length_bias(means, labels, lengths, labelled.clusters),
        _compare_annotators(scores),
        [format_row_name(scores.entries[i]) for i in scores.annotations if i not in scores.labels],
    )


def compare_models(results: Results, a: Scores, b: Scores) -> ReferenceComparison:
    """Compare two models of one judge on the responses that both scored. `b` is the reference."""
    matches = _match_responses(a, b)
    shared_a, shared_b = a.select_responses(matches), b.select_responses(matches.values())
    return _compare_with_reference(
        results, shared_a, np.array(shared_b.oriented), shared_b.passed, shared_b.first
    )


def compare_with_best(
    ranked: Mapping[Series, Scores], share_responses: Callable[[Series, Series], bool]
) -> Iterator[KappaComparison]:
    """Compare each series with the best one that has the same labels.

    `ranked` has the labelled series in order of falling kappa.
    """
    leaders: list[Series] = []
    for series, own in ranked.items():
        for leader in (leader for leader in leaders if share_responses(leader, series)):
            best = ranked[leader]
            matches = _match_responses(own, best)
            shared = [index for index in own.labels if matches.get(index) in best.labels]
            if all(own.labels[index] == best.labels[matches[index]] for index in shared) and (
                difference := compare_kappas(
                    [best.passed[matches[index]] for index in shared],
                    [own.passed[index] for index in shared],
                    [own.labels[index] >= GOOD_LABEL for index in shared],
                    own.select_responses(shared).clusters,
                )
            ):
                yield KappaComparison(leader, series, len(shared), *difference)
                break
        else:
            leaders.append(series)


def _match_responses(a: Scores, b: Scores) -> dict[int, int]:
    """Map the index in `a` of each response that both scored to its index in `b`."""
    in_b = {(e.row_hash or e.row, e.trial): index for index, e in enumerate(b.entries)}
    keys = ((entry.row_hash or entry.row, entry.trial) for entry in a.entries)
    return {index: in_b[key] for index, key in enumerate(keys) if key in in_b}


def _compare_with_reference(
    results: Results, scores: Scores, oriented: Any, is_good: Any, reference: Sequence[float]
) -> ReferenceComparison:
    """Compare scores with `reference`. `oriented` has it with higher values for better ones."""
    passed, truth = np.array(scores.passed, bool), np.array(is_good, bool)
    gaps = np.abs(np.array(scores.oriented) - oriented)
    differing = np.flatnonzero(passed != truth)
    worst = differing[np.argsort(-gaps[differing], kind="stable")[:MAX_DISAGREEMENTS]].tolist()
    records = results.read(scores.entries[index] for index in worst)
    return ReferenceComparison(
        compute_agreement(
            np.array(scores.first), passed, oriented, truth, scores.lower_is_better, scores.clusters
        ),
        [
            Disagreement(record.row, record.id, scores.first[i], reference[i], record.reasoning)
            for i, record in zip(worst, records, strict=True)
        ],
    )


def _compare_annotators(scores: Scores) -> AnnotatorAgreement | None:
    shared = {index: own for index, own in scores.annotations.items() if len(own) > 1}
    if not shared:
        return None
    labels = [label for own in shared.values() for label in own]
    rows = np.repeat(np.arange(len(shared)), list(map(len, shared.values())))
    columns = encode_clusters([label.annotator.casefold() for label in labels])
    matrix = np.full((len(shared), max(columns) + 1), np.nan)
    matrix[rows, columns] = [label.value for label in labels]
    judged = scores.select_responses(shared)
    return compute_annotator_agreement(matrix, np.array(judged.oriented), np.array(judged.passed))
