"""The outcome of one gate."""

from typing import Any, NamedTuple

from ldai.batch._results import Series
from ldai.batch._statistics.changes import Change

ASSUMED_DIRECTION_NOTE = " (assuming that higher is better)"


class Coverage(NamedTuple):
    """The rows that a comparison used, out of those on the new and on the old side."""

    paired_rows: int
    new_rows: int
    old_rows: int


class GateResult(NamedTuple):
    """Whether one series met one gate.

    Attributes:
        gate: "errors", "generation", "mean", "kappa", "cost", "latency", "live" or "baseline",
            which also compares two generated sides.
        detail: The reason, as a clause.
        value: The measured value, to compare with `limit`.
        change: The comparison that a "baseline" or "live" gate decided on.
        inconclusive: Whether the rows neither show a failure nor rule one out.
        rows_needed: About how many rows would rule it out.
        coverage: The rows that a "baseline" gate compared.
        is_new: Whether the baseline lacks this criterion, so that nothing was compared.
    """

    series: Series
    gate: str
    passed: bool
    detail: str
    value: float | None = None
    limit: float | None = None
    change: Change | None = None
    inconclusive: bool = False
    rows_needed: int | None = None
    coverage: Coverage | None = None
    is_new: bool = False

    @property
    def is_error(self) -> bool:
        """Whether this gate is about the run itself, and not about the quality that it found."""
        return self.gate in ("errors", "generation")

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON values, as `--json` prints it."""
        fields = self._asdict()
        fields["change"] = self.change and self.change.to_dict()
        fields["coverage"] = self.coverage and self.coverage._asdict()
        return {**fields.pop("series")._asdict(), **fields}
