"""Optional methods of a criterion, and the functions that call them or supply their defaults.

- `estimate_calls(sample)` returns an upper bound of its model calls, as `PlannedCall`s.
- `validate_sample(sample)` raises `RunError` for a sample that it cannot score.
- `changes_workspace()` returns whether it must run alone when the sample has a workspace.
- `get_combine_key()` returns a value that is equal for criteria that can share a model call, or
  `None`. `combine(criteria, sample)` then returns a replacement for each, which make one call.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ldai._evaluation.criterion import Criterion
from ldai._messages.sample import Sample
from ldai.errors import RunError


@dataclass(frozen=True, slots=True)
class PlannedCall:
    """A model call that a criterion expects to make, with token counts estimated from lengths.

    `prefix_tokens` is the part of `input_tokens` that all samples share, which a vendor can cache.
    """

    model: str
    provider: str
    input_tokens: int
    output_tokens: int
    prefix_tokens: int = 0
    service_tier: str | None = None


def get_members(criterion: Criterion) -> list[Criterion]:
    """Return the criteria that `criterion` holds in its attributes, lists and dicts."""
    candidates: list[object] = []
    for value in vars(criterion).values():
        value = list(value.values()) if isinstance(value, Mapping) else value
        candidates += value if isinstance(value, (list, tuple)) else [value]
    return [member for member in candidates if isinstance(member, Criterion)]


def estimate_calls(criterion: Criterion, sample: Sample) -> list[PlannedCall]:
    """Return an upper bound of the model calls for `sample`. Default: those of the members."""
    if hasattr(criterion, "estimate_calls"):
        return list(criterion.estimate_calls(sample))
    return [call for member in get_members(criterion) for call in estimate_calls(member, sample)]


def find_sample_error(criterion: Criterion, sample: Sample) -> str | None:
    """Return why `sample` cannot be scored, if that is known without a model call."""
    try:
        if hasattr(criterion, "validate_sample"):
            criterion.validate_sample(sample)
    except RunError as error:
        return str(error)
    return None


def changes_workspace(criterion: Criterion) -> bool:
    """Return whether `criterion` may write to the workspace. By default a sync check may."""
    if hasattr(criterion, "changes_workspace"):
        return bool(criterion.changes_workspace())
    return not criterion.is_native_async() or any(map(changes_workspace, get_members(criterion)))


def get_fingerprint(criterion: Criterion) -> str | None:
    """Return the fingerprint, or `None` if it was inherited by a class with its own check."""
    return criterion.fingerprint() if describes_check(criterion, "fingerprint") else None


def get_combine_key(criterion: Criterion) -> Hashable:
    """Return the key of the criteria that can share a call with `criterion`, or `None`."""
    is_combinable = describes_check(criterion, "get_combine_key")
    return criterion.get_combine_key() if is_combinable else None  # type: ignore[attr-defined]


def describes_check(criterion: Criterion, method_name: str) -> bool:
    """Return false if a subclass overrides a check, but inherits the method `method_name`."""
    for namespace in map(vars, (criterion, *type(criterion).__mro__)):
        if method_name in namespace or "check" in namespace or "check_async" in namespace:
            break
    return method_name in namespace
