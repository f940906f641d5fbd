"""Pairs a run's rows with a baseline's, and refuses a baseline that cannot be compared."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ldai.batch._results import RecordEntry, Results, Series
from ldai.batch._statistics.scores import find_current_entry
from ldai.errors import DataError
from ldai.models import Direction

TOO_FEW_ROWS = "a comparison needs 2 rows or more"


class RowKey(NamedTuple):
    """The fields by which a row is paired and clustered."""

    id: str | None
    input_hash: str
    question_hash: str | None = None
    cluster: str | None = None
    row: int | None = None


class JudgeInfo(NamedTuple):
    """The properties of a series' judge that decide whether a gate can apply to it."""

    lower_is_better: bool
    direction: Direction = "declared"
    judge_hash: str | None = None


def select_last_run(results: Results) -> Results:
    """Leave out the series that a results file keeps from earlier runs."""
    entries = results.entries
    return replace(
        results, entries={s: entries[s] for s in entries if s in (results.run_series or entries)}
    )


def get_judge_info(results: Results) -> dict[Series, JudgeInfo]:
    """Describe the judge of each series that belongs to the last run of these results."""
    return {
        series: JudgeInfo(entry.lower_is_better, entry.direction, entry.judge_hash)
        if (entry := find_current_entry(entries))
        else JudgeInfo(False)
        for series, entries in select_last_run(results).entries.items()
    }


def validate_baseline(baseline: Results, judges: Collection[Series]) -> None:
    """Raise `DataError` if the baseline is partial, or has none of the run's judges."""
    if not baseline.finished:
        # The rows that it lacks are the last ones, which may be all of one kind.
        raise DataError(
            "the baseline's run did not finish, so some rows would go unchecked; "
            f"run it again to finish it. {baseline.stopped}"
        )
    if baseline.stopped_early:
        raise DataError(
            "the baseline's run used --stop-early, so some rows would go unchecked; "
            "run it again without that option, which reuses its scores"
        )
    old_keys, new_keys = (
        {s.judge for s in all_series} for all_series in (baseline.entries, judges)
    )
    if not old_keys & new_keys:
        raise DataError(
            f"the baseline has no results from {', '.join(sorted(new_keys))}, "
            f"only from {sorted(old_keys)}"
        )


def find_baseline_series(
    series: Series,
    judge: JudgeInfo,
    legacy_hashes: Mapping[str, Collection[str]],
    baseline: Results,
) -> Series | None:
    """Return the baseline's series from the same judge, or `None` if the judge's key is new.

    Raises:
        DataError: If the baseline has that key, but with another model, rubric or direction.
    """
    if not (same_key := [old for old in baseline.entries if old.judge == series.judge]):
        return None
    same_judge = same_model = [old for old in same_key if old.model == series.model]
    # A criterion without a fingerprint has no hash, so it cannot be verified.
    if judge.judge_hash:
        accepted = {None, judge.judge_hash, *legacy_hashes.get(judge.judge_hash, ())}
        same_judge = [
            old for old in same_model if {e.judge_hash for e in baseline.entries[old]} <= accepted
        ]
    if not same_judge:
        difference = (
            "another rubric, other parameters or another setting of --combine"
            if same_model
            else f"{same_key[0].model or 'no model'}, not {series.model or 'no model'}"
        )
        raise DataError(
            f"the baseline's {series.judge} was judged with {difference}, so a change in its "
            "scores would say nothing about the responses; judge the old responses again with "
            "this judge"
        )
    if series not in same_judge and len(same_judge) > 1:
        raise DataError(
            f"the baseline has no one set of results to compare {series} with; "
            f"it has {', '.join(map(str, same_judge))}"
        )
    old = series if series in same_judge else same_judge[0]
    if any(entry.lower_is_better != judge.lower_is_better for entry in baseline.entries[old][-1:]):
        before, now = ("higher", "lower") if judge.lower_is_better else ("lower", "higher")
        raise DataError(
            f"{before} is better for the baseline's {series.judge}, but {now} is better in this "
            f"run; use the same --lower-is-better {series.judge} setting for both"
        )
    return old


def validate_same_requests(results: Results, series: Series, old: Sequence[RecordEntry]) -> None:
    """Raise `DataError` if the judge now sees parts of a row that the baseline's never saw."""
    entries = results.entries[series]
    version_1_hashes = results.legacy_hashes.get(entries[0].judge_hash or "", ())
    if old[0].judge_hash in version_1_hashes and any(
        record.documents or record.variables_hash for record in results.read(entries)
    ):
        raise DataError(
            "the baseline is of format version 1, whose judge saw neither the rows' documents "
            "nor their columns; judge the old responses again with this version of ldai"
        )


def get_row_entries(entries: Iterable[RecordEntry]) -> list[RecordEntry]:
    """Return one entry for each row, without its other trials and repeats."""
    return list({entry.row: entry for entry in entries}.values())


def pair_rows(
    new: Sequence[RowKey] | Sequence[RecordEntry],
    old: Sequence[RecordEntry],
    *,
    is_subset: bool = False,
) -> dict[int, int]:
    """Map the index of each row in `new` to that of the same row in `old`.

    A pair has the same input, or else the same user turns, since an agent's steps and system
    prompt are what a change alters. Ids distinguish the rows that share an input, unless the two
    runs have different ids, as logs do.

    Raises:
        DataError: If an id is repeated, or fewer than half of the rows of a side pair. With
            `is_subset`, `new` is a sample of its data set, so `old` may have more rows.
    """
    same_id: dict[int, int] = {}
    if all(row.id is not None for rows in (new, old) for row in rows):
        old_indices, indices = _index_by_id(old, "the baseline"), _index_by_id(new, "the data")
        same_id = {index: old_indices[id] for id, index in indices.items() if id in old_indices}
    pairs = {i: j for i, j in same_id.items() if _have_same_input(new[i], old[j])}
    changed_count = len(same_id) - len(pairs)
    if is_subset:  # The first of a sample's duplicates need not be the data set's first.
        _pair_remaining(pairs, new, old, lambda row: (row.input_hash, row.row))
    _pair_remaining(pairs, new, old, lambda row: row.input_hash)
    _pair_remaining(pairs, new, old, lambda row: row.question_hash or row.input_hash)
    if 2 * len(pairs) < max(len(new), 0 if is_subset else len(old)):
        hint = f"; {changed_count:,} have the same id but another input" if changed_count else ""
        raise DataError(
            f"only {len(pairs):,} of {len(new):,} rows pair with the baseline's {len(old):,}"
            f"{hint}. Half of the rows on each side must have the same input"
        )
    if len(pairs) < 2:
        raise DataError(TOO_FEW_ROWS)
    return pairs


def map_baseline_rows(
    results: Results, rows: Sequence[RecordEntry], old_rows: Sequence[RecordEntry]
) -> dict[int, int]:
    """Map the row numbers of a run's `rows` to the baseline's, as `pair_rows` pairs them."""
    is_subset = results.stopped_early or results.subset_of is not None
    indices = pair_rows(rows, old_rows, is_subset=is_subset)
    return {rows[index].row: old_rows[old_index].row for index, old_index in indices.items()}


def _have_same_input(row: RowKey | RecordEntry, old: RecordEntry) -> bool:
    has_same_question = bool(row.question_hash) and row.question_hash == old.question_hash
    return has_same_question or row.input_hash == old.input_hash


def _index_by_id(rows: Sequence[RowKey | RecordEntry], source: str) -> dict[str | None, int]:
    indices = {row.id: index for index, row in enumerate(rows)}
    if len(indices) < len(rows):
        [(id, _)] = Counter(row.id for row in rows).most_common(1)
        raise DataError(
            f"{source} has the id {id!r:.80} more than once, so its rows cannot be paired"
        )
    return indices


def _pair_remaining(
    pairs: dict[int, int],
    new: Sequence[RowKey | RecordEntry],
    old: Sequence[RecordEntry],
    get_key: Callable[[RowKey | RecordEntry], Hashable],
) -> None:
    """Add the unpaired rows that have equal keys to `pairs`. Duplicates pair in their order."""
    if len(pairs) == min(len(new), len(old)):
        return
    paired, available = set(pairs.values()), dict[Hashable, list[int]]()
    for index in reversed(range(len(old))):
        if index not in paired:
            available.setdefault(get_key(old[index]), []).append(index)
    for index, row in enumerate(new):
        if index not in pairs and (candidates := available.get(get_key(row))):
            pairs[index] = candidates.pop()
