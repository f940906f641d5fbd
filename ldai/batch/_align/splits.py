"""Splits labelled rows by cluster into training, validation and test sets."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ldai.batch._data.labels import GOOD_LABEL, resolve_label, select_labels
from ldai.batch._data.rows import Row
from ldai.batch._runner.cache_keys import hash_input
from ldai.errors import DataError

MIN_LABELLED_ROWS = 30
MIN_CLUSTERS_PER_CLASS = 6
MAX_TRAINING_ROWS = 150

_SPLIT_FRACTIONS = (0.3, 0.35, 0.35)


@dataclass(frozen=True, slots=True, eq=False)
class LabelledRow:
    """A row with its resolved label. `id` is the row's own, or else its number."""

    row: Row
    id: str
    is_good: bool
    notes: tuple[str, ...]
    cluster: str


class Splits(NamedTuple):
    """Training rows make candidates, validation rows select one, and test rows measure it."""

    training: Sequence[LabelledRow]
    validation: Sequence[LabelledRow]
    test: Sequence[LabelledRow]


def select_labelled_rows(rows: Iterable[Row], judge_key: str) -> list[LabelledRow]:
    """Return the rows that have a label for this judge. An even split of votes is no label."""
    selections = [(row, select_labels(row.annotations, judge_key, [judge_key])) for row in rows]
    # Beside labels that are bound to the judge, unbound ones may answer another question.
    has_bound_labels = any(label.judge for _, labels in selections for label in labels)
    labelled_rows = []
    for number, (row, labels) in enumerate(selections, 1):
        value = resolve_label(label for label in labels if label.judge or not has_bound_labels)
        if value is not None:
            notes = tuple(label.note for label in labels if label.note)
            cluster = row.cluster or hash_input(row)[0]
            is_good = value >= GOOD_LABEL
            labelled_rows.append(LabelledRow(row, row.id or str(number), is_good, notes, cluster))
    return labelled_rows


def split_rows(rows: Sequence[LabelledRow], seed: int) -> Splits:
    """Assign whole clusters to the splits, stratified by label.

    Raises:
        DataError: There are too few labelled rows, or too few of one class.
    """
    if len(rows) < MIN_LABELLED_ROWS:
        raise DataError(
            f"align needs at least {MIN_LABELLED_ROWS} labelled rows, got {len(rows)};"
            " label more rows, and name them with --label COLUMN or --labels FILE"
        )
    for name, is_good in (("good", True), ("bad", False)):
        cluster_count = len({row.cluster for row in rows if row.is_good == is_good})
        if cluster_count < MIN_CLUSTERS_PER_CLASS:
            raise DataError(
                f"align needs both classes of label: at least {MIN_CLUSTERS_PER_CLASS} independent"
                f" rows must be labelled {name}, got {cluster_count}"
            )
    clusters: dict[str, list[LabelledRow]] = {}
    for row in rows:
        clusters.setdefault(row.cluster, []).append(row)
    keys = sorted(clusters)  # The order of the file must not change the split.
    random.Random(seed).shuffle(keys)
    splits: tuple[list[LabelledRow], ...] = ([], [], [])
    sizes_by_stratum: dict[frozenset[bool], list[int]] = {}
    for key in keys:
        stratum = frozenset(row.is_good for row in clusters[key])
        sizes = sizes_by_stratum.setdefault(stratum, [0, 0, 0])
        index = min(range(3), key=lambda index: sizes[index] / _SPLIT_FRACTIONS[index])
        sizes[index] += len(clusters[key])
        splits[index].extend(clusters[key])
    random.Random(seed).shuffle(splits[0])
    return Splits(splits[0][:MAX_TRAINING_ROWS], splits[1], splits[2])
