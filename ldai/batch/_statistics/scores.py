"""The scores of one series, with one value for each response however often it was judged."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, compress, groupby
from operator import attrgetter

from ldai.batch._data.labels import resolve_label
from ldai.batch._records import Label, Record
from ldai.batch._results import RecordEntry
from ldai.batch._statistics.intervals import ClusteredMean, Clusters
from ldai.models import DEFAULT_THRESHOLD, Direction

_MAX_QUOTE_LENGTH = 200


class Scores:
    """The responses that have a score, in order of row and trial.

    Attributes:
        all_entries: Every entry, with the failures and the repeats.
        entries: Each response's first entry that has a score.
        first: Each response's first score. Verdicts use it, as production judges a response once.
        means: The mean of each response's repeats. Means and changes use it.
        rows: The row numbers of `all_entries`.
        repeats: All the scores of each response, if any was judged more than once.
    """

    def __init__(self, entries: Sequence[RecordEntry], threshold: float | None = None) -> None:
        current = find_current_entry(entries)
        if threshold is None and current:
            threshold = current.threshold
        self.threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        self.lower_is_better = bool(current and current.lower_is_better)
        self.direction: Direction = current.direction if current else "declared"
        self.all_entries = entries
        self.entries = [entry for entry in entries if entry.score is not None]
        self.first = self.means = [entry.score or 0.0 for entry in self.entries]
        self.rows = {entry.row for entry in entries}
        self.repeats: list[list[float]] = []
        if len(self.rows) < len(entries) and any(entry.repeat for entry in entries):
            responses = [list(g) for _, g in groupby(self.entries, attrgetter("row", "trial"))]
            self.repeats = [[entry.score or 0.0 for entry in group] for group in responses]
            self.entries = [group[0] for group in responses]
            self.first = [scores[0] for scores in self.repeats]
            self.means = [math.fsum(scores) / len(scores) for scores in self.repeats]

    def __len__(self) -> int:
        return len(self.entries)

    def select_entries(self, entries: Sequence[RecordEntry]) -> Scores:
        """Return the scores of some of the entries, with this series' threshold and direction."""
        subset = Scores(entries, self.threshold)
        subset.lower_is_better, subset.direction = self.lower_is_better, self.direction
        return subset

    def select_responses(self, indices: Iterable[int]) -> Scores:
        """Return the first scores of the responses at `indices`."""
        return self.select_entries([self.entries[index] for index in indices])

    @cached_property
    def passed(self) -> list[bool]:
        """Each response's verdict."""
        return self.apply_threshold(self.first)

    @cached_property
    def oriented(self) -> list[float]:
        """The first scores, inverted if necessary so that higher is better."""
        return [1 - score for score in self.first] if self.lower_is_better else self.first

    @cached_property
    def clusters(self) -> Clusters:
        """Each response's cluster."""
        return get_cluster_ids(self.entries)

    @cached_property
    def frequencies(self) -> Counter[float]:
        """The number of responses that have each first score."""
        return Counter(self.first)

    @cached_property
    def mean(self) -> ClusteredMean:
        """The mean score. There must be a score."""
        if self.clusters or self.repeats:
            return ClusteredMean.from_values(self.means, self.clusters)
        return ClusteredMean.from_frequencies(self.frequencies)

    @cached_property
    def pass_rate(self) -> ClusteredMean:
        """The fraction of the responses that pass. There must be a score."""
        if self.clusters:
            passes = Counter(compress(self.clusters, self.passed))
            return ClusteredMean.from_totals(passes, Counter(self.clusters), is_binary=True)
        count = self.passed.count(True)
        return ClusteredMean.from_frequencies({1: count, 0: len(self) - count})

    @cached_property
    def annotations(self) -> dict[int, tuple[Label, ...]]:
        """The labels by response index. If any is bound to the judge, no unbound one is used."""
        labels = {index: e.annotations for index, e in enumerate(self.entries) if e.annotations}
        return {index: own for index, own in labels.items() if own[0].judge} or labels

    @cached_property
    def labels(self) -> dict[int, float]:
        """The mean label by response index, unless the annotators are evenly split."""
        resolved = ((index, resolve_label(own)) for index, own in self.annotations.items())
        return {index: label for index, label in resolved if label is not None}

    def apply_threshold(self, scores: Iterable[float]) -> list[bool]:
        """Return the verdict of each score. The threshold itself passes in both directions."""
        threshold = self.threshold
        if self.lower_is_better:
            return [score <= threshold for score in scores]
        return [score >= threshold for score in scores]

    def average_trials(self) -> tuple[list[RecordEntry], list[float]]:
        """Return each row's worst trial, and the mean score of its trials."""
        if len(self.rows) == len(self.all_entries):
            return self.entries, self.means
        rows = self.group_by_row()
        return (
            [self.entries[min(indices, key=self.oriented.__getitem__)] for indices in rows],
            [math.fsum(self.means[index] for index in indices) / len(indices) for indices in rows],
        )

    def group_by_row(self) -> list[list[int]]:
        """Return the indices of each row's trials."""
        return [list(g) for _, g in groupby(range(len(self)), lambda i: self.entries[i].row)]


def find_current_entry(entries: Sequence[RecordEntry]) -> RecordEntry | None:
    """Return the entry that has the judge's current threshold and direction.

    That is the newest score. A judge that could not be built fails without its settings.
    """
    scored = (entry for entry in reversed(entries) if entry.score is not None)
    return next(scored, entries[-1] if entries else None)


def iter_cluster_keys(entries: Iterable[RecordEntry]) -> Iterator[Hashable]:
    """Yield each entry's cluster: the declared one, else its input, else its row."""
    return (entry.cluster or entry.input_hash or entry.row for entry in entries)


def get_cluster_ids(entries: Sequence[RecordEntry]) -> Clusters:
    """Return the entries' clusters, or `None` if the entries are independent.

    If all rows share one cluster, such as one prompt or one service account, no variation between
    clusters can be estimated. The rows are then the sample, and the result is about that cluster.
    """
    keys = list(iter_cluster_keys(entries))
    if (cluster_count := len(set(keys))) == 1:
        keys = [entry.row for entry in entries]
        cluster_count = len(set(keys))
    return None if cluster_count == len(keys) else keys


def format_row_name(entry: RecordEntry) -> str:
    """Return the id of an entry's row, or else its number."""
    return entry.id or f"row {entry.row}"


def quote_question(record: Record) -> str:
    """Return the start of the last line of the input, which in a conversation is the question."""
    return record.input.rstrip().rpartition("\n")[2][:_MAX_QUOTE_LENGTH]


def compute_mean(values: Sequence[float]) -> float | None:
    """Return the mean, or `None` if there are no values."""
    return math.fsum(values) / len(values) if values else None


def compute_percentiles(values: Sequence[float]) -> dict[str, float] | None:
    """Return `p50` and `p95` by linear interpolation, or `None` if there are no values."""
    if not values:
        return None
    # Sorting would be the slowest step of a large summary, so only two narrow ranges are sorted.
    counts = Counter(map(math.floor, values))
    floors = sorted(counts)
    starts = [0, *accumulate(counts[floor] for floor in floors)]
    percentiles = {}
    for percent in (50, 95):
        index, remainder = divmod((len(values) - 1) * percent, 100)
        first, last = (bisect(starts, rank) - 1 for rank in (index, index + bool(remainder)))
        low, high = float(floors[first]), math.nextafter(floors[last] + 1, math.inf)
        ordered = sorted([value for value in values if low <= value < high])
        index -= starts[first]
        gap = ordered[index + 1] - ordered[index] if remainder else 0.0
        percentiles[f"p{percent}"] = ordered[index] + gap * remainder / 100
    return percentiles
