"""Reads human labels and binds them to judges. A label of 1 is a good response, and 0 a bad one."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import Any

from ldai._values import to_list
from ldai.batch._data.cells import MISSING_WORDS, format_cell, normalize_cell, parse_list
from ldai.batch._data.columns import ColumnPath, locate_column, normalize_column_name
from ldai.batch._data.files import open_records
from ldai.batch._data.records import HeaderMatcher
from ldai.batch._records import Label as Label
from ldai.batch._records import build_labels as build_labels
from ldai.errors import DataError
lazy from ldai.batch._reports.formatting import format_count

type Labels = tuple[float | None, ...]
"""One value for each annotator, with `None` where the annotator gave none."""

type Scale = tuple[float, float] | str

GOOD_LABEL = 0.5
MAX_ANNOTATORS = 1000

_WORD_VALUES = {
    **dict.fromkeys(("yes", "y", "true", "t", "pass", "passed", "ok", "good", "correct"), 1.0),
    **dict.fromkeys(("no", "n", "false", "f", "fail", "failed", "bad", "incorrect"), 0.0),
}
_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
_METADATA_COLUMNS = ("judge", "annotator", "note", "response_hash")
_NUMBER = re.compile(r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(%?)", re.ASCII)
_ID_PREFIX = re.compile(r"[\s']*")
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0")


def parse_label_column(option: str) -> tuple[str | None, str]:
    """Split `JUDGE=COLUMN` into its parts. The judge of a bare `COLUMN` is `None`."""
    judge, separator, column = option.partition("=")
    return (judge.strip(), column) if judge and separator and column else (None, option)


def select_labels(
    labels: Iterable[Label], judge: str, judges: Collection[str]
) -> tuple[Label, ...]:
    """Return the labels that are bound to `judge`, or else the unbound ones.

    A column that is named as one of `judges` is bound to that judge. Each annotator's last label
    replaces the earlier ones.
    """
    selected: dict[str | None, dict[str, Label]] = {judge: {}, None: {}}
    for label in labels:
        key = _find_judge(label.judge or label.column, judges) or label.judge
        if key in selected:
            selected[key][label.annotator.casefold()] = (
                label if label.judge == key else replace(label, judge=key)
            )
    return tuple((selected[judge] or selected[None]).values())


def validate_label_judges(label_judges: Iterable[str | None], judges: Collection[str]) -> None:
    """Raise `DataError` if `--label JUDGE=COLUMN` names a judge that the run does not have."""
    for name in filter(None, label_judges):
        if not _find_judge(name, judges):
            raise DataError(
                f"--label names the judge {name!r:.80}, but the judges are {sorted(judges)}"
            )


def describe_unknown_judges(
    label_judges: Iterable[str | None], judges: Collection[str]
) -> list[str]:
    """Return a warning if labels are bound to other judges. One file can serve several runs."""
    unknown = sorted(name for name in set(label_judges) if name and not _find_judge(name, judges))
    warning = (
        f"Warning: The labels for {unknown!s:.200} are not used, "
        f"since the judges are {sorted(judges)}."
    )
    return [warning] if unknown else []


def _find_judge(name: str, judges: Collection[str]) -> str | None:
    if name in judges:
        return name
    normalized = _normalize_judge_key(name)
    return next((judge for judge in judges if _normalize_judge_key(judge) == normalized), None)


@lru_cache(maxsize=1024)
def _normalize_judge_key(key: str) -> str:
    """Undo what typing a key into a spreadsheet does to it."""
    return normalize_column_name(_normalize_text(key).rstrip("."))


def compute_mean_label(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not `None`, or `None` if there are none."""
    present = [value for value in values if value is not None]
    return math.fsum(present) / len(present) if present else None


def resolve_label(labels: Iterable[Label]) -> float | None:
    """Return the mean label, or `None` if there is none or the annotators are evenly split."""
    values = [label.value for label in labels]
    if len(values) == 1:
        return values[0]
    good_count = sum(value >= GOOD_LABEL for value in values)
    return None if 2 * good_count == len(values) else compute_mean_label(values)


def compute_response_hash(output: str) -> str:
    """Hash a response, ignoring the whitespace changes that a spreadsheet or editor makes."""
    digest = sha256(" ".join(output.split()).encode(errors="surrogatepass")).hexdigest()
    return f"r{digest[:16]}"  # The prefix keeps a spreadsheet from reading it as a number.


def normalize_id(id: object) -> str:
    """Undo the conversions of other tools: pandas writes 7 as 7.0, and `=a` is saved as `'=a`."""
    text = _ID_PREFIX.sub("", format_cell(id), count=1).rstrip()
    return match[1] if (match := _INTEGRAL_FLOAT.fullmatch(text)) else text


class LabelReader:
    """Converts words and ratings to label values. With `positive`, any unknown word is 0."""

    def __init__(self, positive: Iterable[str] = (), scale: Scale | None = None) -> None:
        self._positive_words = to_list(positive)
        self._positive = {_parse_value(_normalize_text(word)) for word in self._positive_words}
        # `--positive 5` or `--positive no` overrides the default meaning of numbers and words.
        self._positive_numbers = [value for value in self._positive if isinstance(value, float)]
        self._scale = None if scale is None else _parse_scale(scale)
        self._has_seen_positive = False
        if self._scale and self._positive_numbers:
            raise DataError(
                f"--label-scale {scale} cannot be combined with --positive "
                f"{self._positive_words}; pass one of them for ratings"
            )

    def read(self, cell: object) -> Labels:
        """Read a cell, which may hold a list with one value for each annotator."""
        cell = parse_list(cell)
        if not isinstance(cell, (list, tuple)):
            return (self._parse_label(cell),)
        _validate_annotator_count(len(cell))
        return tuple(self._parse_label(normalize_cell(item)) for item in cell)

    def check_positive_was_seen(self, source: object) -> None:
        """Raise `DataError` if no row has a `positive` label: a typo would make every row bad."""
        if self._positive_words and not self._has_seen_positive:
            raise DataError(f"{source} has no label {' or '.join(map(repr, self._positive_words))}")

    def _parse_label(self, cell: object) -> float | None:
        text = _normalize_text(cell)
        value = _parse_value(text)
        if cell is not None and value in self._positive:
            self._has_seen_positive = True
            return 1.0
        if text in MISSING_WORDS or text in _SPREADSHEET_ERRORS:
            return None
        if isinstance(value, str):
            if self._positive:
                return 0.0
            hint = "it is not a rating" if self._scale else "name the good label with --positive"
            raise ValueError(f"the label {cell!r:.50} is unknown; {hint}")
        if numbers := self._positive_numbers:
            if text not in _WORD_VALUES and min(numbers) < value < max(numbers):
                raise ValueError(
                    f"the label {cell!r:.50} lies between two --positive labels; "
                    "for ratings, use --label-scale, such as --label-scale 1:5"
                )
            return 0.0
        return value if text in _WORD_VALUES else self._normalize_rating(value, cell)

    def _normalize_rating(self, value: float, cell: object) -> float:
        worst, best = self._scale or (0, 1)
        if "%" in str(cell) and self._scale:
            value *= 100
        if min(worst, best) <= value <= max(worst, best):
            return abs((value - worst) / (best - worst))
        raise ValueError(
            f"the label {cell!r:.50} is not from {worst:g} to {best:g}; "
            "give the worst and the best rating with --label-scale, such as --label-scale 1:5"
        )


def _normalize_text(cell: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(cell)).casefold().split())


def _parse_value(text: str) -> float | str:
    if len(text) < 50 and (number := _NUMBER.fullmatch(text)):
        return float(number[1].replace(",", ".")) / (100 if number[2] else 1)
    return _WORD_VALUES.get(text, text)


def _parse_scale(scale: Scale) -> tuple[float, float]:
    try:
        worst, best = map(float, scale.split(":") if isinstance(scale, str) else scale)
    except ValueError, TypeError:
        worst = best = 0
    if worst == best or not math.isfinite(best - worst):
        raise DataError(
            f"--label-scale must be the worst and the best rating, such as 1:5, got {scale!r:.50}"
        )
    return worst, best


def _validate_annotator_count(count: int) -> None:
    if count > MAX_ANNOTATORS:
        raise ValueError(f"there are more than {MAX_ANNOTATORS:,} annotators")


class LabelFile:
    """Labels that are stored apart from their rows, such as those that the report page downloads.

    The optional columns `judge`, `annotator`, `note` and `response_hash` say which question a label
    answers, who gave it and why, and which response it is about.

    Args:
        path: A file with an `id` column, in any data set format.
        names: Its label columns, each as `COLUMN` or `JUDGE=COLUMN`. The default is `label`, or
            else its only other column.
        positive: The labels that mean good.
        scale: The worst and the best rating, as `(1, 5)` or `"1:5"`.
        id_column: An alternative name of its `id` column.

    Attributes:
        judges: The judges that its labels are bound to.
        unmatched: After `match`, the ids that no row has.
        rejected_count: After `match`, the number of labels whose `response_hash` is that of
            another response.

    Raises:
        DataError: If the file has no labels, or a line is invalid.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        names: Iterable[str] = (),
        positive: Iterable[str] = (),
        scale: Scale | None = None,
        *,
        id_column: str | None = None,
    ) -> None:
        self.path = Path(path)
        self.judges: set[str] = set()
        self.unmatched: list[str] = []
        self.rejected_count = self._matched_row_count = 0
        self._columns = [parse_label_column(name) for name in to_list(names)]
        self._id_column = id_column
        self._reader = LabelReader(positive, scale)
        self._annotators: set[str] = set()
        self._filled_columns: set[str] = set()
        # By id, and then by response hash, judge and annotator.
        self._labels: dict[str, dict[tuple[str, str | None, str], Label]] = {}
        for location, record in open_records(self.path, _build_header_matcher(id_column))():
            try:
                self._add_record(record)
            except ValueError as error:
                raise DataError(f"{self.path}, {location}: {error}") from None
        if not self._labels:
            raise DataError(f"{self.path} has no labels")
        self._reader.check_positive_was_seen(self.path)
        for _, column in self._columns:
            if column not in self._filled_columns:
                raise DataError(f"{self.path} has no column {column!r}, or nothing in it")

    @property
    def has_response_hashes(self) -> bool:
        """Whether every label says which response it is about."""
        return all(key[0] for labels in self._labels.values() for key in labels)

    def has_id(self, id: object) -> bool:
        """Return whether the file has a label for this id or row number."""
        return normalize_id(id) in self._labels

    def match(
        self, rows: Iterable[tuple[int, str | None, str | None]]
    ) -> dict[int, tuple[Label, ...]]:
        """Assign the labels to rows.

        Args:
            rows: Each row's number, id and response hash. A row with no id is matched by number.

        Returns:
            The labels by row number.

        Raises:
            DataError: If no row has any of the ids, or a label with no hash matches two rows.
        """
        matched: dict[int, tuple[Label, ...]] = {}
        first_rows: dict[str, int] = {}
        response_hashes: dict[str, set[str | None]] = {}
        for number, id, response_hash in rows:
            if not (labels := self._labels.get(key := normalize_id(id or number))):
                continue
            if first_rows.setdefault(key, number) != number and not all(k[0] for k in labels):
                raise DataError(
                    f"{self.path} has a label for the id {key!r:.80}, "
                    f"which both row {first_rows[key]} and row {number} have"
                )
            response_hashes.setdefault(key, {""}).add(response_hash)
            if own := [label for k, label in labels.items() if k[0] in ("", response_hash)]:
                matched[number] = tuple(own)
        self.unmatched = [key for key in self._labels if key not in first_rows]
        if not first_rows:
            raise DataError(f"no row has any id of {self.path}, such as {self.unmatched[0]!r:.80}")
        self.rejected_count = sum(
            label_hash not in hashes
            for key, hashes in response_hashes.items()
            for label_hash, _, _ in self._labels[key]
        )
        self._matched_row_count = len(matched)
        return matched

    def describe(self) -> list[str]:
        """Return a summary of the last `match`: what was used, and what was not."""
        text = f"{self.path.name} has labels for {format_count(self._matched_row_count, 'row')}"
        text += f", bound to {', '.join(sorted(self.judges)):.200}." if self.judges else "."
        if self.unmatched:
            text += f" No row has {len(self.unmatched):,} of its ids,"
            text += f" such as {self.unmatched[0]!r:.80}."
        if self.rejected_count:
            text += f" Rejected {self.rejected_count:,} of its labels, whose response_hash"
            text += " is that of another response."
        return [text]

    def _add_record(self, record: object) -> None:
        if not isinstance(record, Mapping) or not (id_path := _locate_id(record, self._id_column)):
            raise ValueError("each label must be an object with an 'id'")
        paths = [locate_column(name, record) for name in _METADATA_COLUMNS]
        judge, name, note, response_hash = (_read_text(path, record) for path in paths)
        id = normalize_id(id_path.get_value(record))
        for bound_judge, column, path in self._locate_labels(record, (id_path, *paths)):
            # Without a name, each file's column is one annotator.
            annotator = name or str(self.path)
            annotator += f" {column}" if len(self._columns) > 1 else ""
            for label in build_labels(self._reader.read(path.get_value(record)), annotator):
                label_judge = bound_judge or judge or None
                label = Label(label.value, label.annotator, label_judge, note or None, column)
                self._add_label(id, response_hash.lower(), label)

    def _add_label(self, id: str, response_hash: str, label: Label) -> None:
        if not id:
            raise ValueError("this label has no id")
        annotator = label.annotator.casefold()
        self._annotators.add(annotator)
        _validate_annotator_count(len(self._annotators))
        self._filled_columns.add(label.column)
        if label.judge:
            self.judges.add(label.judge)
        labels = self._labels.setdefault(id, {})
        if labels.setdefault((response_hash, label.judge, annotator), label).value != label.value:
            raise ValueError(
                f"the id {id!r:.80} has two different labels. If they are from several annotators "
                "or for several judges, add a column named 'annotator' or 'judge'"
            )

    def _locate_labels(
        self, record: Mapping[str, Any], reserved: tuple[ColumnPath | None, ...]
    ) -> list[tuple[str | None, str, ColumnPath]]:
        """Return the judge, name and path of each label column of a record."""
        columns = [
            (judge, column, path)
            for judge, column in self._columns or [(None, "label")]
            if (path := locate_column(column, record))
        ]
        if columns or self._columns:
            return columns
        others = [name for name in record if name and ColumnPath(name) not in reserved]
        if len(others) > 1 and not self._labels:
            raise ValueError(f"name the column of labels with --label; it has {others!r:.200}")
        return [(None, name, ColumnPath(name)) for name in others if len(others) == 1]


def read_label_columns(path: str | PathLike[str], id_column: str | None) -> list[str]:
    """Return the column names of a labels file."""
    records = open_records(Path(path), _build_header_matcher(id_column))()
    return list({name: None for _, row in records if isinstance(row, dict) for name in row})


def _read_text(path: ColumnPath | None, record: Mapping[str, Any]) -> str:
    """Read a cell, without the apostrophe that keeps a spreadsheet from running it."""
    value = path and path.get_value(record)
    return "" if value is None else format_cell(value).strip().removeprefix("'")


def _locate_id(columns: Iterable[str], id_column: str | None) -> ColumnPath | None:
    return locate_column("id", columns) or locate_column(id_column or "id", columns)


def _build_header_matcher(id_column: str | None) -> HeaderMatcher:
    def rank_header(cells: Sequence[str]) -> int:
        names = set(map(normalize_column_name, cells))
        return min(len(names), 2) if _locate_id(names, id_column) else 0

    return HeaderMatcher(
        rank_header, lambda names: (), "the column 'id'", "labels are joined to rows by id"
    )
