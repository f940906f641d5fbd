"""Selects the rows that a page includes: all of them, or else the worst and a random sample."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from ldai.batch._results import RecordEntry, Results
from ldai.batch._statistics.changes import Change

MAX_ROWS = 10_000
MAX_CHARACTERS = 40_000_000

type PageRow = dict[str, Any]


class Selection(NamedTuple):
    """The rows of a page: a random `sample`, and the worst rows that it lacks in `extra`."""

    total_count: int
    sample: list[PageRow]
    extra: list[PageRow]
    worst_count: int

    @property
    def included_count(self) -> int:
        """The number of rows on the page."""
        return len(self.sample) + len(self.extra)


def select_rows(
    results: Results, changes: Sequence[Change], read_rows: Callable[[list[int]], Iterator[PageRow]]
) -> Selection:
    """Select rows by their scores, and call `read_rows` for only as many as fit."""
    numbers = sorted({entry.row for entries in results.entries.values() for entry in entries})
    # Seeded, so that a page that is written again includes the same rows.
    shuffled = random.Random(0).sample(numbers, min(len(numbers), MAX_ROWS))
    if len(numbers) <= MAX_ROWS:
        rows = _take_rows(read_rows(shuffled), MAX_CHARACTERS)
        if len(rows) == len(numbers):
            return Selection(len(numbers), rows, [], 0)
    sample = _take_rows(read_rows(shuffled[: MAX_ROWS // 2]), MAX_CHARACTERS // 2)
    worst_numbers = _list_worst_rows(results, changes, MAX_ROWS // 2)
    worst = _take_rows(read_rows(worst_numbers), MAX_CHARACTERS // 2)
    sampled_numbers = {row["number"] for row in sample}
    extra = [row for row in worst if row["number"] not in sampled_numbers]
    return Selection(len(numbers), sample, extra, len(worst))


def _take_rows(rows: Iterable[PageRow], max_characters: int) -> list[PageRow]:
    """Take rows until their text exceeds `max_characters`. Skipping one would bias the sample."""
    taken = []
    for row in rows:
        taken.append(row)
        for response in row["responses"]:
            verdicts = (v for result in response["results"] for v in (result, *result["repeats"]))
            max_characters -= len(response["line"]) + sum(
                len(v.get("reasoning", "")) for v in verdicts
            )
        if max_characters < 0:
            break
    return taken


def _list_worst_rows(results: Results, changes: Sequence[Change], max_count: int) -> list[int]:
    """Interleave the largest drops, and each judge's worst scores and errors."""
    rankings = [[pair.new.row for pair in change.worse[:max_count]] for change in changes]
    for entries in results.entries.values():
        scored = (entry for entry in entries if entry.score is not None)
        failed = (
            entry.row for entry in entries if entry.score is None and not entry.not_applicable
        )
        rankings.append([e.row for e in heapq.nsmallest(max_count, scored, _get_oriented_score)])
        rankings.append(list(islice(failed, max_count)))
    interleaved = dict.fromkeys(chain.from_iterable(zip_longest(*rankings)))
    return [number for number in interleaved if number is not None][:max_count]


def _get_oriented_score(entry: RecordEntry) -> float:
    score = entry.score or 0.0
    return -score if entry.lower_is_better else score
