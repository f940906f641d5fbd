"""Measures how one judge's scores changed from old responses to new ones."""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ldai.batch._results import RecordEntry, Results, Series
from ldai.batch._statistics.intervals import (
    ALPHA,
    ROUNDING_TOLERANCE,
    ClusteredMean,
    Interval,
    adjust_for_sampling,
    compute_independent_interval,
    compute_paired_interval,
)
from ldai.batch._statistics.scores import (
    Scores,
    compute_mean,
    get_cluster_ids,
    iter_cluster_keys,
    quote_question,
)

MAX_QUOTED_ROWS = 100
EARLY_PASS_ALPHA = 0.05
"""The probability that a run stops early with a pass although it just misses its limit."""


class ScorePair(NamedTuple):
    """One row on both sides. Each score is the mean of the row's trials and repeats."""

    old: RecordEntry
    new: RecordEntry
    old_score: float
    new_score: float


@dataclass(frozen=True)
class Change:
    """The change in one judge's mean from the old side to the new one.

    Attributes:
        paired: Whether both sides answered the same rows. The means are then over the rows that
            were scored on both. After an early stop against a baseline, they estimate all rows.
        estimate: `new_mean - old_mean`.
        length_ratio: The mean length of the new responses over that of the old ones.
        pairs: The paired rows, worst first.
        inputs: The start of the input of the rows that fell furthest, by row number.
        groups: The change in each group, worst first.
        with_baseline: Whether the old side is an earlier run, and not a side of this one.
        anytime_valid: Whether `interval` is from a confidence sequence, which allows for
            repeated looks at the data.
        since: In a live gate, the Unix time from which the new side is worse, if it fell during
            the period. The other fields then describe the responses from that time on.
        improvement: The paired differences, oriented so that positive is better.
    """

    old: Series
    new: Series
    lower_is_better: bool
    paired: bool
    old_rows: int = 0
    new_rows: int = 0
    old_mean: float | None = None
    new_mean: float | None = None
    estimate: float | None = None
    interval: Interval = None
    length_ratio: float | None = None
    pairs: list[ScorePair] = field(default_factory=list, repr=False)
    inputs: Mapping[int, str] = field(default_factory=dict, repr=False)
    groups: Mapping[str, Change] = field(default_factory=dict, repr=False)
    with_baseline: bool = False
    anytime_valid: bool = False
    since: float | None = None
    improvement: ClusteredMean | None = field(default=None, repr=False, compare=False)

    def orient_difference(self, change: float) -> float:
        """Return a change in score with the sign that makes an improvement positive."""
        return round(-change if self.lower_is_better else change, ROUNDING_TOLERANCE)

    @property
    def key(self) -> tuple[Series, bool]:
        """The identity of this comparison within its run."""
        return self.new, self.with_baseline

    @property
    def direction(self) -> Literal["better", "worse", "unclear"]:
        """Whether the whole interval shows the new side to be better or worse."""
        bounds = [self.orient_difference(bound) for bound in self.interval or (0, 0)]
        return "better" if min(bounds) > 0 else "worse" if max(bounds) < 0 else "unclear"

    @property
    def worse(self) -> list[ScorePair]:
        """The rows that got worse, worst first."""
        return self.pairs[: bisect_left(self.pairs, True, key=lambda p: self._orient_pair(p) >= 0)]

    @property
    def better(self) -> list[ScorePair]:
        """The rows that got better, best last."""
        return self.pairs[bisect_left(self.pairs, True, key=lambda p: self._orient_pair(p) > 0) :]

    def to_dict(self, *, with_rows: bool = True) -> dict[str, Any]:
        """Return the statistics, and the rows that got worse, as JSON values."""
        excluded = ("pairs", "inputs", "groups", "with_baseline", "improvement")
        fields = {name: value for name, value in vars(self).items() if name not in excluded}
        fields.update(old=self.old._asdict(), new=self.new._asdict(), direction=self.direction)
        fields.update(better=len(self.better), worse=len(self.worse))
        if with_rows:
            fields["groups"] = {n: g.to_dict(with_rows=False) for n, g in self.groups.items()}
            fields["worse_rows"] = [
                {"row": p.new.row, "id": p.new.id, "old": p.old_score, "new": p.new_score}
                for p in self.worse
            ]
        return fields

    def _orient_pair(self, pair: ScorePair) -> float:
        return self.orient_difference(pair.new_score - pair.old_score)


def pair_scores(
    before: Scores, after: Scores, old_rows: Mapping[int, int] | None = None
) -> list[ScorePair]:
    """Pair the rows that have a score on both sides: by `old_rows`, or else by row number."""
    old_entries, old_scores = before.average_trials()
    indices = {entry.row: index for index, entry in enumerate(old_entries)}
    pairs = []
    for entry, score in zip(*after.average_trials(), strict=True):
        index = indices.get(entry.row if old_rows is None else old_rows.get(entry.row, -1))
        if index is not None and (old_rows or old_entries[index].input_hash == entry.input_hash):
            pairs.append(ScorePair(old_entries[index], entry, old_scores[index], score))
    return pairs


def compute_paired_change(
    old: Series,
    new: Series,
    pairs: list[ScorePair],
    lower_is_better: bool,
    anytime_valid: bool = False,
    all_old: ClusteredMean | None = None,
) -> Change:
    """Compare two sides row by row.

    `all_old` is the old side's mean over a whole data set, if `pairs` are a random sample of it.
    """
    if not pairs:
        return Change(old, new, lower_is_better, paired=True)
    old_entries, new_entries = [p.old for p in pairs], [p.new for p in pairs]
    old_scores, new_scores = [p.old_score for p in pairs], [p.new_score for p in pairs]
    scale, clusters = 10**ROUNDING_TOLERANCE, get_cluster_ids(new_entries)
    differences = [round((pair.new_score - pair.old_score) * scale) / scale for pair in pairs]
    difference = ClusteredMean.from_values(differences, clusters)
    interval = compute_paired_interval(difference)
    old_mean, new_mean = compute_mean(old_scores), compute_mean(new_scores)
    if all_old:
        before, after = (ClusteredMean.from_values(s, clusters) for s in (old_scores, new_scores))
        difference = adjust_for_sampling(difference, before, after, all_old)
        old_mean, new_mean = all_old.mean, min(max(all_old.mean + difference.mean, 0.0), 1.0)
    if interval and anytime_valid:
        radii = [difference.compute_sequence_radius(alpha) for alpha in (EARLY_PASS_ALPHA, ALPHA)]
        below, above = reversed(radii) if lower_is_better else radii
        interval = max(difference.mean - below, -1.0), min(difference.mean + above, 1.0)
    order = sorted(range(len(pairs)), key=differences.__getitem__, reverse=lower_is_better)
    return Change(
        old,
        new,
        lower_is_better,
        paired=True,
        old_rows=len(pairs),
        new_rows=len(pairs),
        old_mean=old_mean,
        new_mean=new_mean,
        estimate=difference.mean,
        interval=interval,
        length_ratio=compute_length_ratio(old_entries, new_entries),
        pairs=[pairs[index] for index in order],
        anytime_valid=anytime_valid,
        improvement=difference.negated if lower_is_better else difference,
    )


def compute_independent_change(old: Series, new: Series, before: Scores, after: Scores) -> Change:
    """Compare two sides that answered different inputs, as variations do in live traffic."""
    old_mean, new_mean = (scores.mean.mean if scores else None for scores in (before, after))
    change = Change(
        old, new, after.lower_is_better, False, len(before), len(after), old_mean, new_mean
    )
    if not (before and after):
        return change
    # One cluster's rows count as independent only if the other side is of that cluster too.
    is_comparable = _find_only_cluster(before) == _find_only_cluster(after)
    return replace(
        change,
        estimate=after.mean.mean - before.mean.mean,
        interval=compute_independent_interval(before.mean, after.mean) if is_comparable else None,
        length_ratio=compute_length_ratio(before.entries, after.entries),
    )


def _find_only_cluster(scores: Scores) -> Hashable:
    first = next(keys := iter_cluster_keys(scores.entries))
    return first if all(key == first for key in keys) else None


def add_details(change: Change, groups: Mapping[str, Change], results: Results) -> Change:
    """Add the change in each group, and the inputs of the rows that fell furthest."""
    worst_first = sorted(
        groups.items(), key=lambda group: change.orient_difference(group[1].estimate or 0)
    )
    records = results.read(pair.new for pair in change.worse[:MAX_QUOTED_ROWS])
    inputs = {record.row: quote_question(record) for record in records}
    return replace(change, groups=dict(worst_first), inputs=inputs)


def compute_length_ratio(old: Sequence[RecordEntry], new: Sequence[RecordEntry]) -> float | None:
    """Return the mean length of the new responses over that of the old ones."""
    before, after = (
        [e.output_length for e in side if e.output_length is not None] for side in (old, new)
    )
    # The unknown lengths are those of long responses, so the mean of the rest would mislead.
    if not any(before) or len(before) + len(after) < len(old) + len(new):
        return None
    return sum(after) * len(before) / (sum(before) * len(after))
