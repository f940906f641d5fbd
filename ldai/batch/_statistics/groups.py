"""Groups and clusters entries by the value of one column."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from ldai.batch._data.columns import ColumnPath, locate_column
from ldai.batch._results import RecordEntry, Results
from ldai.errors import DataError

MAX_GROUPS = 200
NO_VALUE, OTHER_GROUPS = "(none)", "(others)"


def get_group(columns: Mapping[str, Any], by: str) -> str | None:
    """Return a row's group, or `None` if it lacks the column. A dotted name is a nested field."""
    try:
        path = ColumnPath(by) if by in columns else locate_column(by, columns)
        if path is None:
            return None
        value = path.get_value(columns)
    except ValueError as error:  # Two columns have that name, in different spellings.
        raise DataError(f"{error}, so the rows cannot be grouped by it") from None
    if value is None:
        return None if path.keys else NO_VALUE
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.strip() or NO_VALUE


def validate_column(results: Results, column: str) -> None:
    """Raise `DataError` if there are results, and none of them has the column."""
    names: set[str] = set()
    for record in results:
        if get_group(record.columns, column) is not None:
            return
        names.update(record.columns)
    if any(results.entries.values()):
        hint = f"they have {sorted(names)[:20]}" if names else "they have no other columns"
        raise DataError(f"these results have no column {column!r} to group by; {hint}")


def assign_clusters(results: Results, column: str, min_cluster_count: int = 1) -> None:
    """Cluster the entries that have a value in `column` by it, if it has enough distinct values."""
    entries = [entry for members in results.entries.values() for entry in members]
    values = _read_groups(results, entries, column)
    if len(set(values) - {NO_VALUE}) >= min_cluster_count:
        for entry, value in zip(entries, values, strict=True):
            if value != NO_VALUE:
                entry.cluster = value


def split_entries(
    results: Results, entries: Sequence[RecordEntry], by: str | None
) -> dict[str, list[RecordEntry]]:
    """Split entries by a column, if one is named. Above `MAX_GROUPS`, the smallest are merged."""
    if by is None:
        return {}
    names = _read_groups(results, entries, by)
    groups: dict[str, list[RecordEntry]] = {}
    for name, entry in zip(names, entries, strict=True):
        groups.setdefault(name, []).append(entry)
    if len(groups) <= MAX_GROUPS:
        return groups
    by_size = sorted(groups, key=lambda name: (-len(groups[name]), name))
    merged = {*by_size[MAX_GROUPS - 1 :], OTHER_GROUPS}
    others = [entry for name, entry in zip(names, entries, strict=True) if name in merged]
    return {name: groups[name] for name in groups if name not in merged} | {OTHER_GROUPS: others}


def _read_groups(results: Results, entries: Iterable[RecordEntry], column: str) -> list[str]:
    """Return each entry's group. Validating whole records would take several times as long."""
    lines = (results.buffer.read_line(entry)[0] for entry in entries)
    return [get_group(from_json(line).get("columns", {}), column) or NO_VALUE for line in lines]
