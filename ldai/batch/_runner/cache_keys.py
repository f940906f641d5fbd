"""The names and hashes that determine whether a stored result can be reused."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ldai._evaluation.criterion import Criterion
from ldai._evaluation.protocols import get_fingerprint
from ldai._judges.judge import Judge
from ldai._judges.scales import UNIT_SCALE
from ldai._messages.sample import Sample
from ldai._messages.sections import compute_content_digest
from ldai._messages.types import iter_media
from ldai.batch._hashes import hash_question, hash_text, hash_values
from ldai.batch._records import Series
lazy from ldai._judges.agent_judge import AgentJudge
lazy from ldai._judges.panel import Panel
lazy from ldai.batch._data.rows import Row


class RowHashes(NamedTuple):
    """Hashes of a row's input, of the user's turns in it, and of all that a judge sees."""

    input_hash: str
    question_hash: str
    row_hash: str


@lru_cache(maxsize=1024)
def format_model_name(served_by: tuple[str, str] | None) -> str | None:
    """Format a model and its provider as `ROUTE:NAME`."""
    model, provider = served_by or ("", "")
    return ":".join(filter(None, (provider.lower().partition(":")[0], model))) or None


def get_series(criterion: Criterion, variant: str | None) -> Series:
    """Return the series of a criterion's results."""
    return Series(criterion.key, format_model_name(criterion.served_by), variant)


def hash_input(row: Row) -> tuple[str, str]:
    """Return the `input_hash` and `question_hash` by which a row pairs with a baseline's."""
    input_hash = hash_text(row.input_key)
    if isinstance(history := row.history, str):
        return input_hash, input_hash
    if media_hashes := [part.sha256 for part in iter_media(history)]:
        input_hash = hash_values([input_hash, media_hashes])  # The text has only placeholders.
    return input_hash, hash_question(history) or input_hash


def hash_variables(sample: Sample, criteria: Sequence[Criterion]) -> str | None:
    """Hash what these criteria use beyond `row_hash`, so that other columns can change freely."""
    if sample.is_string_pair and not sample.variables and sample.expected_tools is None:
        return None
    name_sets = [criterion.variable_names for criterion in criteria]
    if None in name_sets:
        used = dict(sample.variables)
    else:
        used = {k: v for k, v in sample.variables.items() if any(k in (s or ()) for s in name_sets)}
    if sample.expected_tools is not None and not all(c.served_by for c in criteria):
        used["expected_tools"] = sample.expected_tools  # A judge does not see them.
    return hash_values(used) if used else None


def hash_generated_row(row_hash: str, sample: Sample, trial: int) -> str:
    """Return the `row_hash` of a generated response to the row with this hash."""
    row_hash = hash_values([row_hash, sample.input, sample.output, sample.documents])
    return add_trial(_add_content_digest(row_hash, sample), trial)


def add_trial(first_trial_hash: str, trial: int) -> str:
    """Return a trial's hash. Trial 0 shares its results with a run that has no trials."""
    return f"{first_trial_hash}/{trial}" if trial else first_trial_hash


def _add_content_digest(row_hash: str, sample: Sample) -> str:
    digest = compute_content_digest(sample)
    return row_hash if digest is None else hash_values([row_hash, digest])


class RowHasher:
    """Hashes rows by content, so that adding or reordering rows invalidates no result."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def hash_row(self, row: Row, sample: Sample | None) -> RowHashes:
        """Hash a row. `sample` is `None` if its response is yet to be generated."""
        input_hash, question_hash = hash_input(row)
        row_hash = hash_text(f"{input_hash}{hash_text(row.output or '')}{row.expected!r}")
        # Each later part is added only if it is present, so that older files' hashes still match.
        appended_calls = sample.input[len(row.input) :] if sample else ""
        if row.documents or appended_calls:
            row_hash = hash_values([row_hash, row.documents, appended_calls])
        if sample:
            row_hash = _add_content_digest(row_hash, sample)
        return RowHashes(input_hash, question_hash, self.make_unique(row_hash))

    def make_unique(self, content_hash: str) -> str:
        """Add a suffix to a repeated hash, so that each copy of a row has its own result."""
        count = self._counts[content_hash]
        self._counts[content_hash] += 1
        return f"{content_hash}-{count}" if count else content_hash


def compute_version_1_hashes(criterion: Criterion, variant: str | None) -> tuple[str, ...]:
    """Return the criterion's hashes in files of version 1, if it still sends the same request.

    Version 1 hashed a judge's class, config and variant, which a file does not contain, so its
    hashes cannot be migrated on load. The hash without a variant lets a baseline match any side.
    """
    hashes = (_hash_as_version_1(criterion, name) for name in dict.fromkeys([variant, None]))
    return tuple(filter(None, hashes))


def _hash_as_version_1(criterion: Criterion, variant: str | None) -> str | None:
    settings = get_fingerprint(criterion) and _serialize_as_version_1(criterion)
    return settings and hash_text(json.dumps([get_series(criterion, variant), settings]))


def _serialize_as_version_1(criterion: Criterion) -> str | None:
    if isinstance(criterion, Judge):
        # Version 1 asked for a score from 0 to 1, whatever the rubric said.
        is_built_in = type(criterion) is Judge or type(criterion) is AgentJudge
        if not is_built_in or criterion.scale != UNIT_SCALE:
            return None
        config = criterion.config.to_dict()
        model = config.get("model", {})
        request = [config.get("messages"), model.get("parameters"), model.get("region")]
        runner = type(criterion.runner)
        custom = None if runner.__module__.startswith("ldai.providers.") else runner.__qualname__
        settings = [request, custom, type(criterion) is not Judge]
        return json.dumps(settings, sort_keys=True, default=str)
    if type(criterion) is not Panel:
        return None
    panel = criterion
    members = [_hash_as_version_1(judge, None) for judge in panel.judges]
    rule = (panel.aggregate, panel.quorum, panel.threshold, panel.lower_is_better)
    return json.dumps([members, rule]) if all(members) else None
