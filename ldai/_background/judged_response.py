"""A judged response, and the protocols of the stores that receive it."""

import copy
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import UTC, datetime
from os import urandom
from typing import Any, Protocol

lazy from ldclient import Context

from ldai._messages.sample import Sample
from ldai._redaction import Redactor
from ldai.models import JudgeResult
lazy from ldai._evaluation.criterion import Criterion
lazy from ldai._messages.redaction import redact_sample, redact_value
lazy from ldai.tracker import LDAIConfigTracker

MIN_FLUSH_TIMEOUT_SECONDS = 2.0
"""The time that a journal gets at shutdown, even if judging has used up the timeout."""

type Outcome = tuple[Criterion, JudgeResult]


def create_response_id() -> str:
    """Return a random id for a response or a job."""
    return urandom(16).hex()


@dataclass(frozen=True)
class JudgedResponse:
    """One live response with its results, after redaction.

    The fields that come from the tracker are `None` if none was given.

    Attributes:
        sample: The conversation, the response, and the other inputs of the judges.
        results: One result for each criterion that was sampled, in the evaluator's order.
        criteria: The criterion of each result.
        time: When the response was submitted, in UTC.
        run_id: The run that generated the response.
        config_key: The key of that run's config.
        variation_key: The config's variation.
        model: The model that generated the response.
        provider: That model's provider.
        context_key: The key of the run's context. It is fully qualified for a multi-context, or
            for a kind other than `user`.
        context_keys: The key of each of the context's kinds, such as `{"user": "ada"}`.
        id: A unique id. All deliveries of one job have the same id.
        config_version: The config's version.
        session_id: The `session_id` that was submitted with the response.
    """

    sample: Sample = field(repr=False)
    results: Sequence[JudgeResult] = field(repr=False)
    criteria: Sequence[Criterion]
    time: datetime
    run_id: str | None = None
    config_key: str | None = None
    variation_key: str | None = None
    model: str | None = None
    provider: str | None = None
    context_key: str | None = None
    context_keys: Mapping[str, str] = field(default_factory=dict)
    id: str = field(default_factory=create_response_id)
    config_version: int | None = None
    session_id: str | None = None


def build_judged_response(
    sample: Sample,
    outcomes: Sequence[Outcome],
    *,
    response_id: str,
    timestamp: float,
    session_id: str | None,
    tracker: LDAIConfigTracker | None,
    context: Context | None,
    redact: Redactor | None,
) -> JudgedResponse:
    """Combine a sample, its results and its run's metadata.

    Raises:
        RunError: `redact` failed.
    """
    run_data = tracker.run_data if tracker else {}
    return JudgedResponse(
        redact_sample(sample, redact) if redact else sample,
        [_redact_result(result, redact) if redact else result for _, result in outcomes],
        [criterion for criterion, _ in outcomes],
        datetime.fromtimestamp(timestamp, UTC),
        run_id=run_data.get("runId"),
        config_key=run_data.get("configKey"),
        variation_key=run_data.get("variationKey") or None,
        model=run_data.get("modelName") or None,
        provider=run_data.get("providerName") or None,
        context_key=None if context is None else context.fully_qualified_key,
        context_keys={} if context is None else _get_context_keys(context),
        id=response_id,
        config_version=run_data.get("version"),
        session_id=session_id,
    )


def _redact_result(result: JudgeResult, redact: Redactor) -> JudgeResult:
    texts: dict[str, Any] = {
        name: redact_value(value, redact)  # A check's reasoning can be any object.
        for name in ("reasoning", "error_message", "value")
        if not isinstance(value := getattr(result, name), int | float | None)
    }
    parts = tuple(_redact_result(part, redact) for part in result.parts)
    return copy.replace(result, **texts, parts=parts)


def _get_context_keys(context: Context) -> dict[str, str]:
    parts = map(context.get_individual_context, range(context.individual_context_count))
    return {part.kind: part.key for part in parts if part is not None}


class ResponseStore(Protocol):
    """The type of `BackgroundEvaluator`'s `journal=`. `ldai.journal.Journal` implements it."""

    def add(self, response: JudgedResponse) -> None:
        """Store `response`, or add its new results to the one with its id. It must not block."""

    def flush(self, timeout: float) -> bool:
        """Wait until the added responses are written, and return whether that was in time."""


@dataclass(frozen=True)
class JobState:
    """The progress of a job's earlier deliveries.

    Attributes:
        results: The saved results, by judge key. Failures are left out, so that they are retried.
        sent: The judges whose scores LaunchDarkly has accepted.
    """

    results: Mapping[str, JudgeResult] = field(default_factory=dict)
    sent: Set[str] = frozenset()

    def merge_response(self, response: JudgedResponse, is_sent: bool) -> JobState:
        """Return this state plus the verdicts of `response`. Earlier verdicts take precedence."""
        verdicts = {r.judge_config_key or "": r for r in response.results if not r.error_kind}
        sent = {*self.sent, *verdicts} if is_sent else self.sent
        return JobState({**verdicts, **self.results}, sent)


class JobStore(Protocol):
    """Deduplicates deliveries of a job. All but `save_response` may block and raise."""

    def get_state(self, job_id: str) -> JobState:
        """Return the progress of earlier deliveries."""

    def save_response(self, response: JudgedResponse, is_sent: bool = False) -> None:
        """Save the results so far. `is_sent` means that LaunchDarkly has accepted the scores."""

    def claim_scores(self, response: JudgedResponse, holder: str, timeout: float) -> JobState:
        """Save `response`, and give `holder` the exclusive right to send its unsent scores.

        Another holder's claim is taken over after `timeout` seconds.
        """

    def release_claim(self, job_id: str, holder: str) -> None:
        """Make the saved state visible to other deliveries, and end the claim of `holder`."""


class JobJournal(Protocol):
    """The type of `run_job`'s `journal=`. `ldai.journal.Journal` implements it."""

    @property
    def _job_store(self) -> JobStore: ...
