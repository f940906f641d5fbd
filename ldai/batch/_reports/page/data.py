"""Serializes the rows for the page's scripts. scripts/data.js documents the format."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from ldai._values import drop_none
from ldai.batch._data.export import dump_row
from ldai.batch._data.export_format import (
    FORMAT_COLUMN,
    FORMAT_VERSION,
    MEDIA_COLUMN,
    encode_json_line,
)
from ldai.batch._data.labels import GOOD_LABEL, compute_response_hash, resolve_label
from ldai.batch._data.rows import Row
from ldai.batch._hashes import hash_text
from ldai.batch._reports.formatting import (
    build_names_without_variant,
    build_short_names,
    format_against_limit,
)
from ldai.batch._reports.page.selection import PageRow, Selection
from ldai.batch._results import Record, RecordEntry, Results, Series
from ldai.batch._statistics.changes import Change, ScorePair
from ldai.batch._statistics.groups import NO_VALUE, OTHER_GROUPS, get_group
from ldai.batch._statistics.intervals import ROUNDING_TOLERANCE
from ldai.batch._statistics.summary import Summary
from ldai.models import meets_threshold

MAX_MEDIA_CHARACTERS = 60_000_000

_FACET_COLUMNS = ("variation", "user", "session", "feedback")
# Data sets get shared, so a download omits the columns of live traffic that identify a user.
_PRIVATE_COLUMNS = ("user", "session")


class PageSerializer:
    """Reads rows with their texts, and serializes them with the series that they refer to."""

    def __init__(
        self,
        results: Results,
        summary: Summary,
        changes: Sequence[Change],
        baseline: Results | None,
    ) -> None:
        self._results, self._summary, self._baseline = results, summary, baseline
        self._changes = [change for change in changes if change.paired]
        self._series_indices = {stats.series: i for i, stats in enumerate(summary.judges)}
        self._judges_json = json.dumps(sorted({series.judge for series in self._series_indices}))
        self._side_indices: dict[str | None, int] = {s: i for i, s in enumerate(results.sides)}
        self._groups = {name for stats in summary.judges for name in stats.groups}
        self._has_baseline = any(change.with_baseline for change in self._changes)
        self._series_with_bound_labels = {
            series
            for series, entries in results.entries.items()
            if any(entry.annotations[0].judge for entry in entries if entry.annotations)
        }
        self._media: dict[str, str] = {}
        self._media_length = 0

    def read_rows(self, row_numbers: list[int]) -> Iterator[PageRow]:
        """Yield these rows in order. Each row's texts are read only when it is requested."""
        entries: dict[int, list[RecordEntry]] = {number: [] for number in row_numbers}
        for entry in chain.from_iterable(self._results.entries.values()):
            if entry.row in entries:
                entries[entry.row].append(entry)
        pairs: dict[int, dict[int, ScorePair]] = {number: {} for number in row_numbers}
        for index, change in enumerate(self._changes):
            for pair in change.pairs:
                if pair.new.row in pairs:
                    pairs[pair.new.row][index] = pair
        for number in row_numbers:
            yield self._serialize_row(list(self._results.read(entries[number])), pairs[number])

    def serialize_page(self, selection: Selection) -> dict[str, Any]:
        """Return everything that the scripts need."""
        names = build_short_names(self._series_indices)
        side_names = build_names_without_variant(names) if self._results.sides else names
        old_series = {change.old for change in self._summary.changes if change.paired}
        series = [
            {
                "name": names[stats.series],
                "nameOnSide": side_names[stats.series],
                "judge": stats.series.judge,
                "lowerIsBetter": stats.lower_is_better,
                "isOld": stats.series in old_series,
                "side": self._get_side(stats.series),
            }
            for stats in self._summary.judges
        ]
        change_names = names if len(self._results.sides) > 2 else side_names
        suffix = ", from the baseline" if old_series else ""
        changes = [
            {
                "name": change_names[change.new] + (suffix if change.with_baseline else ""),
                "series": self._series_indices[change.new],
                "oldSeries": None if change.with_baseline else self._series_indices[change.old],
            }
            for change in self._changes
        ]
        rows = [{**row, "isSampled": True} for row in selection.sample] + selection.extra
        rows.sort(key=lambda row: row["number"])
        key_counts = Counter[str]()
        for row in rows:
            key_counts[key := row["key"]] += 1
            row["key"] = f"{key}~{key_counts[key]}" if key_counts[key] > 1 else key
        return {
            "by": self._summary.by,
            "series": series,
            "changes": changes,
            "rubrics": {s.judge: rubric for s, rubric in self._results.rubrics.items()},
            "media": self._media,
            "rows": rows,
        }

    def _serialize_row(self, records: list[Record], pairs: dict[int, ScorePair]) -> PageRow:
        first = records[0]
        facets = {n: str(first.columns[n]) for n in _FACET_COLUMNS if n in first.columns}
        return drop_none(
            number=first.row,
            id=first.id,
            key=first.id or (first.input_hash or hash_text(first.input))[:12],
            time=first.time,
            group=self._get_group(first),
            facets=None if first.time is None else facets,
            responses=[*self._serialize_baseline(pairs), *self._serialize_responses(records)],
            changes=[self._serialize_change(index, pair) for index, pair in pairs.items()],
        )

    def _serialize_responses(self, records: list[Record]) -> list[dict[str, Any]]:
        """Group a row's results by the response that they are about, with the old side first."""
        by_response: dict[tuple[str | None, int, str], dict[Series, list[Record]]] = {}
        for record in records:
            key = self._get_side(series := record.series), record.trial, record.output
            by_response.setdefault(key, {}).setdefault(series, []).append(record)
        order = self._side_indices
        return [
            self._serialize_response(key[0], by_response[key])
            for key in sorted(by_response, key=lambda key: (order.get(key[0], 0), key[1]))
        ]

    def _serialize_baseline(self, pairs: dict[int, ScorePair]) -> list[dict[str, Any]]:
        if self._baseline is None:
            return []
        changes = ((self._changes[index], pair) for index, pair in pairs.items())
        entries = {change.new: pair.old for change, pair in changes if change.with_baseline}
        by_output: dict[str, dict[Series, list[Record]]] = {}
        for series, record in zip(entries, self._baseline.read(entries.values()), strict=True):
            by_output.setdefault(record.output, {})[series] = [record]
        return [
            {**self._serialize_response("the baseline", by_series), "isBaseline": True}
            for by_series in by_output.values()
        ]

    def _serialize_response(
        self, side: str | None, by_series: dict[Series, list[Record]]
    ) -> dict[str, Any]:
        """Serialize one response, given each series' repeated results for it."""
        records = [repeats[0] for repeats in by_series.values()]
        record, media_hashes = records[0], records[0].media_hashes
        is_missing = bool(record.generation and record.generation.failed)
        if self._media_length > MAX_MEDIA_CHARACTERS and set(media_hashes) - self._media.keys():
            record.media = None
        omitted = () if record.time is None else _PRIVATE_COLUMNS
        row = _build_row(
            record,
            id=record.id,
            variables={name: v for name, v in record.columns.items() if name not in omitted},
            annotations=tuple(dict.fromkeys(label for r in records for label in r.annotations)),
        )
        fields = {**dump_row(row), FORMAT_COLUMN: FORMAT_VERSION}
        for media_hash, content in fields.pop(MEDIA_COLUMN, {}).items():
            self._media_length += 0 if media_hash in self._media else len(content)
            self._media[media_hash] = content
        if is_missing:
            del fields["output"]
        texts = f"{json.dumps(record.input)}, {json.dumps(record.output)}"
        legacy_id = json.dumps(record.id or str(record.row))
        return drop_none(
            side=side,
            trial=record.trial if self._results.trials > 1 else None,
            isTruncated=record.is_excerpt or None,
            line=encode_json_line(fields),
            media=media_hashes or None,
            hash=None if is_missing else compute_response_hash(record.output),
            # A mark is stored under the content that was read, so it never applies to another.
            markKey=hash_text(f"{record.id!r}, {texts}, {media_hashes}"),
            legacyMarkKey=hash_text(f"[{self._judges_json}, {legacy_id}, {texts}]"),
            results=[self._serialize_result(*item) for item in by_series.items()],
        )

    def _get_side(self, series: Series) -> str | None:
        if series.variant in self._results.sides:
            return series.variant
        return "this run" if self._has_baseline else None

    def _get_group(self, record: Record) -> str | None:
        if self._summary.by is None:
            return None
        name = get_group(record.columns, self._summary.by) or NO_VALUE
        return name if name in self._groups else OTHER_GROUPS

    def _serialize_result(self, series: Series, repeats: list[Record]) -> dict[str, Any]:
        # As in the statistics, the first score decides a response's verdict.
        first = next((record for record in repeats if record.score is not None), repeats[0])
        is_bound = series in self._series_with_bound_labels
        labels = [label for label in first.annotations if label.judge or not is_bound]
        resolved = resolve_label(labels)
        return {
            "series": self._series_indices[series],
            **self._serialize_verdict(series, first),
            "repeats": [self._serialize_verdict(series, r) for r in repeats if r is not first],
            **({} if resolved is None else {"label": resolved, "isGood": resolved >= GOOD_LABEL}),
            "labels": [
                {
                    "annotator": label.annotator,
                    "value": label.value,
                    "isGood": label.value >= GOOD_LABEL,
                    "isBound": is_bound,
                    "note": label.note,
                }
                for label in labels
            ],
        }

    def _serialize_verdict(self, series: Series, record: Record) -> dict[str, Any]:
        if record.not_applicable:
            return drop_none(notApplicable=True, reasoning=record.reasoning)
        if (score := record.score) is None:
            is_missing = record.generation and record.generation.failed
            cause = "generation" if is_missing else record.error_cause or record.error_kind
            return drop_none(error=cause or "other", reasoning=record.error_message)
        stats = self._summary.judges[self._series_indices[series]]
        return drop_none(
            score=score,
            text=format_against_limit(score, stats.threshold, 2),
            passed=meets_threshold(score, stats.threshold, stats.lower_is_better),
            value=None if record.value in (None, score) else str(record.value),
            reasoning=record.reasoning,
        )

    def _serialize_change(self, index: int, pair: ScorePair) -> dict[str, Any]:
        change, old, new = self._changes[index], pair.old_score, pair.new_score
        threshold = self._summary.judges[self._series_indices[change.new]].threshold
        # Enough decimals to tell the two scores apart.
        precisions = range(2, ROUNDING_TOLERANCE + 1)
        digits = next((n for n in precisions if round(old, n) != round(new, n)), 2)
        return {
            "change": index,
            "gain": change.orient_difference(new - old),
            "old": format_against_limit(old, threshold, digits),
            "new": format_against_limit(new, threshold, digits),
        }


def _build_row(record: Record, **fields: Any) -> Row:
    if record.structure:
        return Row.from_sample(record.sample, **fields)
    # The texts alone describe the sample, and parsing them would take a quarter of the time.
    fields.update(expected=record.expected, documents=record.documents)
    return Row(record.input, record.output, **fields)
