"""Options and helpers of the built-in checks."""

from typing import TypedDict

from ldai._evaluation.results import Verdict
from ldai.errors import MisuseError


class CheckOptions(TypedDict, total=False):
    """The keywords that every check takes. `Criterion` describes them."""

    key: str | None
    metric_key: str | None
    lower_is_better: bool | None
    threshold: float | None


def build_verdict(has_passed: object, failure_reason: str) -> Verdict:
    """Return a score of 1 if `has_passed`, and otherwise 0 with `failure_reason`."""
    return Verdict(1.0) if has_passed else Verdict(0.0, failure_reason)


def reject_empty(parameter: str, value: str | None) -> None:
    """Raise `MisuseError` for an empty setting, with which a check could never fail."""
    if value == "":
        raise MisuseError(f"{parameter} is empty, so the check could never fail")
