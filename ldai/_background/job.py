"""An evaluation as a JSON value, which a task queue can carry to another machine.

This is a stored format: every later release must read each released version of it.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from time import time
from typing import Any, TypeGuard, Unpack

from ldclient import Context

from ldai._background.judged_response import create_response_id
from ldai._configs.fields import PayloadFields
from ldai._evaluation.sampling import clamp_sampling_rate, compute_sampling_value
from ldai._json import to_data
from ldai._logging import log
from ldai._messages.redaction import redact_sample, redact_value
from ldai._messages.sample import Input, Output, Sample, SampleFields
from ldai._redaction import Redactor, find_redactor
from ldai._storage import (
    decode_media,
    dump_sample,
    dump_variables,
    encode_media,
    load_sample,
    migrate_sample,
)
from ldai._values import drop_none, to_list
from ldai.errors import MisuseError, RunError
from ldai.models import JudgeConfiguration, ModelRef, ToolCall
from ldai.tracker import LDAIConfigTracker
from ldai.tracker._token import decode_token
lazy from ldai._background.queue import Submission
lazy from ldai._judges.judge import Judge

FORMAT_VERSION = 3

_MAX_TIMESTAMP = 10**11


@dataclass(frozen=True)
class EvaluationJob:
    """A response to judge on a worker. Queue `create(...).to_json()`, and pass it to `run_job`.

    A job holds the judged text, after redaction, and the whole context with its private
    attributes. Protect the queue accordingly.

    Attributes:
        judges: Whether each judge was sampled, by key.
        context: The context that the judges' flags are evaluated for.
        sample: What to score.
        resumption_token: The run that gets the scores.
        served_by: The model and the provider of that run, which its token does not hold.
        identity: The id of the job and of its journal row. It is the same in every delivery.
        time: When the job was created, in Unix seconds, if that is known.
        session_id: The conversation's id.
        lookup_variables: The variables of the config lookup, for the judges' rubrics.
    """

    judges: Mapping[str, bool]
    context: Context = field(repr=False)
    sample: Sample = field(repr=False)
    resumption_token: str | None
    served_by: ModelRef | None = None
    identity: str = field(default_factory=create_response_id, compare=False)
    time: float | None = field(default=None, compare=False)
    session_id: str | None = None
    lookup_variables: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def create(
        cls,
        judges: JudgeConfiguration | Iterable[str] | None,
        context: Context,
        input: Input,
        output: Output,
        *,
        tracker: LDAIConfigTracker | None = None,
        sampling_rate: float = 1.0,
        sampling_key: str | None = None,
        session_id: str | None = None,
        **fields: Unpack[SampleFields],
    ) -> EvaluationJob:
        """Create a job. Sampling is decided now, and not on the worker.

        Args:
            judges: Judges' keys, or a config's `judge_configuration`, which also has the sampling
                rates and the lookup's variables.
            context: The context that the judges' flags are evaluated for.
            input: A string or a conversation.
            output: A string, one message, or a vendor's response object.
            tracker: The run that gets the scores.
            sampling_rate: The rate for judges that are given by key.
            sampling_key: Responses with the same key get the same sampling decision in every
                judge and process. The default is `session_id`.
            session_id: The conversation's id, which is stored with the response.
            **fields: `expected`, `documents`, `variables` and the other fields of a `Sample`.

        Returns:
            The job. There is no need to queue it unless it is `sampled`.

        Raises:
            MisuseError: `judges` holds an object in place of a key, or `workspace` is given.
            RunError: The client's `redact` function failed.

        Example:
            job = EvaluationJob.create(["accuracy"], context, question, answer, tracker=tracker)
            queue.put(job.to_json())
        """
        if fields.get("workspace") is not None:
            raise MisuseError("a job cannot carry workspace= to another machine")
        lookup_variables: Mapping[str, Any] = {}
        if isinstance(judges, JudgeConfiguration):
            rates = {judge.key: judge.sampling_rate for judge in judges.judges}
            lookup_variables = judges.variables
        else:
            rates = dict.fromkeys(_validate_judge_keys(judges), sampling_rate)
        session_id = None if session_id is None else str(session_id)
        sampling_value = compute_sampling_value(
            session_id if sampling_key is None else sampling_key
        )
        return _build_job(
            {key: sampling_value < clamp_sampling_rate(rate) for key, rate in rates.items()},
            context,
            Sample(input, output, **fields),
            lookup_variables,
            tracker,
            find_redactor([tracker]),
            time=time(),
            session_id=session_id,
        )

    @property
    def input(self) -> str:
        """The sample's input."""
        return self.sample.input

    @property
    def output(self) -> str:
        """The sample's output."""
        return self.sample.output

    @property
    def variables(self) -> Mapping[str, Any]:
        """The sample's variables."""
        return self.sample.variables

    @property
    def sampled(self) -> bool:
        """Whether any judge would run."""
        return any(self.judges.values())

    def to_dict(self) -> dict[str, Any]:
        """Return the job as plain JSON values."""
        media: dict[str, bytes] = {}
        sample = dump_sample(self.sample, media)
        return {
            "version": FORMAT_VERSION,
            "id": self.identity,
            "judges": [{"key": key, "sampled": sampled} for key, sampled in self.judges.items()],
            "context": to_data(self.context.to_dict()),
            "sample": sample,
            "resumptionToken": self.resumption_token,
            **drop_none(
                media=encode_media(media) or None,
                lookupVariables=dict(self.lookup_variables) or None,
                servedBy=self.served_by and list(self.served_by),
                sessionId=self.session_id,
                time=self.time,
            ),
        }

    def to_json(self) -> str:
        """Return the job as a JSON string."""
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> EvaluationJob:
        """Load a job from the `to_dict` of this or an earlier release.

        Raises:
            ValueError: A field is invalid, or the job is from a later release.
        """
        try:
            return _load_job(PayloadFields(dict(fields) if isinstance(fields, Mapping) else fields))
        except (ValueError, MisuseError) as error:
            raise ValueError(f"invalid evaluation job: {error}") from None

    @classmethod
    def from_json(cls, text: str | bytes) -> EvaluationJob:
        """Load a job from the `to_json` of this or an earlier release.

        Raises:
            ValueError: `text` is not a valid job, or is from a later release.
        """
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"invalid evaluation job: it is not JSON ({error})") from None
        return cls.from_dict(fields)


def build_unfinished_jobs(submissions: Iterable[Submission]) -> list[EvaluationJob]:
    """Return a job for the pending judges of each submission, where a worker could run them."""
    jobs, omitted_keys = [], set[str]()
    for submission in submissions:
        judges, context, variables = _select_job_judges(submission)
        try:
            if context is not None and judges:
                job = _build_job(
                    dict.fromkeys(judges, True),
                    context,
                    submission.sample,
                    variables,
                    submission.tracker,
                    submission.redact,
                    identity=submission.response_id,
                    time=submission.timestamp,
                    session_id=submission.session_id,
                )
                jobs.append(job)
        except RunError:  # Redaction failed.
            judges = []
        omitted_keys.update(key for key in submission.get_pending_keys() if key not in judges)
    if omitted_keys:
        log.warning("Unfinished judgments of %s cannot be carried by a job.", sorted(omitted_keys))
    return jobs


def _select_job_judges(submission: Submission) -> tuple[list[str], Context | None, dict[str, Any]]:
    """Return the keys of the pending judges that agree on a context and variables, and those."""
    keys, variables = list[str](), dict[str, Any]()
    context = submission.tracker.context if submission.tracker else None
    all_keys = [criterion.key for criterion in submission.criteria]
    for index in submission.pending_indices if submission.sample.workspace is None else ():
        # A job's results are stored by key, so it cannot hold two judges with the same one.
        if (
            _is_defined_by_flag(judge := submission.criteria[index])
            and all_keys.count(judge.key) == 1
        ):
            context, own = context or judge.config.context, dump_variables(judge.config.variables)
            if judge.config.context == context and own | variables == variables | own:
                keys.append(judge.key)
                variables |= own
    return keys, context, variables


def _is_defined_by_flag(criterion: object) -> TypeGuard[Judge]:
    """Return whether a worker that has only the key would score in the same way."""
    if type(criterion) is not Judge or not criterion.config.has_flag:
        return False
    spec = criterion.spec
    options = spec.override, spec.scale, spec.lower_is_better, spec.threshold, spec.media
    return all(option is None for option in options)


def _build_job(
    judges: Mapping[str, bool],
    context: Context,
    sample: Sample,
    lookup_variables: Mapping[str, Any],
    tracker: LDAIConfigTracker | None,
    redact: Redactor | None,
    **fields: Any,
) -> EvaluationJob:
    variables = dump_variables(lookup_variables)
    if redact is not None:
        sample, variables = redact_sample(sample, redact), redact_value(variables, redact)
    token = served_by = None
    if tracker is not None:
        token = tracker.resumption_token
        served_by = ModelRef(tracker.run_data["modelName"], tracker.run_data["providerName"])
    return EvaluationJob(
        judges, context, sample, token, served_by, lookup_variables=variables, **fields
    )


def _validate_judge_keys(judges: Any) -> list[str]:
    if judges is None:
        return []
    keys = to_list(judges) if isinstance(judges, Iterable) else [judges]
    for key in keys:
        if not isinstance(key, str):
            raise MisuseError(
                "judges must be judges' keys, or a config's judge_configuration, since the worker "
                f"builds the judges; got a {type(key).__name__} object"
            )
    return keys


def _load_job(job: PayloadFields) -> EvaluationJob:
    if (version := job.need("version", float)) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"its format is version {version:g}; upgrade ldai on this worker")
    job.need("judges", list)
    judges = {j.need("key", str): j.need("sampled", bool) for j in job.children("judges") or ()}
    context = Context.from_dict(job.need("context", dict))
    if not context.valid:
        raise ValueError(f"context: {context.error}")
    if "resumptionToken" not in job.values:
        raise job.error("resumptionToken", "it is required")
    if (token := job.get("resumptionToken", str)) is not None:
        decode_token(token)
    served_by = None
    match job.get("servedBy", list):
        case [str(model), str(provider)]:
            served_by = ModelRef(model, provider)
    if (timestamp := job.get("time", float)) is not None and not 0 <= timestamp < _MAX_TIMESTAMP:
        raise job.error("time", "expected Unix seconds")
    if version == FORMAT_VERSION:
        sample = load_sample(job.need("sample", dict), decode_media(job.get("media", dict) or {}))
        identity, variables = job.need("id", str), job.get("lookupVariables", dict) or {}
    else:
        sample, identity = _migrate_text_job(job, context)
        variables = dict(sample.variables)
    session_id = job.get("sessionId", str)
    return EvaluationJob(
        judges, context, sample, token, served_by, identity, timestamp, session_id, variables
    )


def _migrate_text_job(job: PayloadFields, context: Context) -> tuple[Sample, str]:
    """Return the sample of a job of version 1 or 2, and the id that journals know it by."""
    input, output = job.need("input", str), job.need("output", str)
    variables = job.need("variables", dict)
    sample = migrate_sample(
        input,
        output,
        expected=job.values.get("expected"),
        documents=job.get("documents", list) or None,
        variables=variables,
        tool_calls=list(map(_load_tool_call, job.children("toolCalls") or ())),
    )
    origin = [job.get("id", str), job.get("resumptionToken", str), context.fully_qualified_key]
    content = [input, output, sample.answers, sample.documents, variables]
    text = json.dumps([*origin, *content], sort_keys=True, default=to_data)
    return sample, sha256(text.encode()).hexdigest()[:32]


def _load_tool_call(call: PayloadFields) -> ToolCall:
    optional = call.get("id", str), call.get("result", str), bool(call.get("is_error", bool))
    return ToolCall(call.need("name", str), call.values.get("arguments"), *optional)
