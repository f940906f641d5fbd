"""Orders a run's rows at random, and decides when the remaining ones are not needed."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ldai.batch._results import Results
from ldai.batch._statistics.baseline import RowKey
from ldai.batch._statistics.gate_settings import Gate
from ldai.batch._statistics.gates import check_gates
from ldai.batch._statistics.summary import summarize

_MIN_BATCH_CLUSTERS = 20
_BATCH_GROWTH = 0.1


class EarlyStopper:
    """The schedule of a run with `--stop-early`.

    The run completes each batch before it calls `is_decided`. So the decision does not depend on
    which calls return first, and `check_gates` reproduces it from the results.

    Attributes:
        batches: Row numbers from 1. Clusters are in random order, and none spans two batches.
    """

    def __init__(self, gate: Gate, rows: Sequence[RowKey], seed: int = 0) -> None:
        self._gate, self._row_count = gate, len(rows)
        by_cluster: dict[Hashable, list[int]] = {}
        for number, row in enumerate(rows, 1):
            by_cluster.setdefault(row.cluster or row.input_hash, []).append(number)
        clusters = list(by_cluster.values())
        if len(clusters) == 1:  # As in `get_cluster_ids`.
            clusters = [[number] for number in clusters[0]]
        random.Random(seed).shuffle(clusters)
        ends = compute_batch_ends(len(clusters))
        self.batches = [
            sorted(number for cluster in clusters[start:end] for number in cluster)
            for start, end in zip([0, *ends], ends, strict=False)
        ]

    def is_decided(self, results: Results) -> bool:
        """Return whether one gate has failed, or all have passed, with rows still to judge."""
        partial = replace(results, stopped_early=True)
        summary = summarize(partial)
        if summary.rows >= self._row_count:
            return False
        checked = check_gates(partial, summary, self._gate)
        if any(result.is_error and result.limit and not result.passed for result in checked):
            return False  # The error rate of all the rows may still be within `max_error_rate`.
        gates = [result for result in checked if not result.is_error and not result.is_new]
        # A gate with no value lacks scores, which later rows may supply, or its criterion is gone.
        decided = [
            result
            for result in gates
            if not result.inconclusive
            and (result.value is not None or result.series not in results.entries)
        ]
        return any(not result.passed for result in decided) or len(decided) == len(gates)


def compute_batch_ends(cluster_count: int) -> list[int]:
    """Return the number of clusters that have been judged after each batch."""
    ends, end = [], 0
    while end < cluster_count:
        end = min(end + max(_MIN_BATCH_CLUSTERS, int(end * _BATCH_GROWTH)), cluster_count)
        ends.append(end)
    return ends
