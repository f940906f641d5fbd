"""The journal's side of `ldai report`: lists and exports responses, and loads them as results.

The statistics take most of a second to import, so a list alone does not load them.
"""

import copy
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import KW_ONLY, dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from ldai._values import drop_none, escape_control_characters
from ldai.errors import DataError
from ldai.models import JudgeResult
lazy from ldai import batch
lazy from ldai._messages.types import get_canonical_role
lazy from ldai.batch._records import dump_sample_fields
lazy from ldai.batch._runner.cache_keys import format_model_name
lazy from ldai.batch._runner.prices import LIST_PRICES
lazy from ldai.journal._database import open_database
lazy from ldai.journal._reading import JournalReader, ResponseFilter, StoredResponse, build_filter

COMPARED_COLUMNS = ("variation", "model", "config_version")
"""The values of `--by` whose groups are compared with each other."""

_SQLITE_HEADER = b"SQLite format 3\0"
_MAX_LISTED_KEYS = 20


def is_journal(source: str) -> bool:
    """Return whether `source` names a database, and not a results file."""
    if "://" in source:
        return True
    if not Path(source).is_file():  # Reading from a pipe would consume it.
        return False
    with Path(source).open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def get_journal_name(source: str) -> str:
    """Return the name of the file or database, with no directory, host or password."""
    return open_database(source).name.rpartition("/")[2]


@dataclass(frozen=True)
class JournalQuery:
    """The options of `ldai report` that select and export a journal's responses."""

    since: str | None = None
    until: str | None = None
    judges: Sequence[str] = ()
    configs: Sequence[str] = ()
    worst: int | None = None
    export: Path | None = None
    _: KW_ONLY
    variations: Sequence[str] = ()
    config_versions: Sequence[int] = ()
    sessions: Sequence[str] = ()
    context_keys: Sequence[str] = ()
    feedback: str | None = None

    @property
    def lists_responses(self) -> bool:
        """Whether the options ask for a list of conversations."""
        return self.worst is not None or bool(self.feedback or self.sessions)

    def raise_if_set(self, results_file: Path) -> None:
        """Raise if any option is set, since none applies to a results file."""
        names = (f.name for f in fields(self) if getattr(self, f.name) not in (None, (), []))
        options = [name.removesuffix("s").replace("context_key", "user") for name in names]
        if options:
            results_file.stat()  # Reports a mistyped journal path as a missing file.
            listed = ", ".join(f"--{option.replace('_', '-')}" for option in options)
            raise DataError(f"these options are for a journal, not for {results_file}: {listed}")


def load_results(source: str, query: JournalQuery, by: str | None) -> batch.Results:
    """Return one record for each matching result. `query.worst` does not narrow them."""
    by = (by or "").strip().casefold().replace("-", "_")
    with _open_reader(source, query) as (reader, criteria):
        criteria = copy.replace(criteria, worst=None)
        # Two configs answer different questions, and may have variations of the same name.
        is_within_config = by in ("variation", "config_version")
        if is_within_config and len(configs := reader.list_keys(criteria, "config_key")) > 1:
            raise DataError(
                f"--by {by} compares within one config; add --config with {_format_keys(configs)}"
            )
        results = batch.Results.from_records(_build_records(_find_or_raise(reader, criteria), by))
        rubric_by_fingerprint = reader.read_rubrics()
    rubrics = {
        series: rubric
        for series, entries in results.entries.items()
        if (rubric := rubric_by_fingerprint.get(entries[-1].judge_fingerprint or ""))
    }
    return copy.replace(results, rubrics=rubrics)


def print_responses(source: str, query: JournalQuery, *, as_json: bool) -> None:
    """Print the matching responses with their results, and export them if `query` says so."""
    with _open_reader(source, query, loads_media=False) as (reader, criteria):
        # No negative feedback is a normal answer, but no scores to rank is an error.
        responses = (_find_or_raise if query.worst else JournalReader.find_responses)(
            reader, criteria
        )
        if as_json:
            name = "responses" if query.worst is None else "worst"
            print(json.dumps({name: list(map(_to_json_values, responses))}, indent=2))
        else:
            if query.worst is not None:
                responses = iter(worst := list(responses))
                title = "worst response" if len(worst) == 1 else f"{len(worst):,} worst responses"
                by_judges = f" by {' and '.join(query.judges)}" * bool(query.judges)
                print(escape_control_characters(f"The {title}{by_judges}\n"))
            number = 0
            for number, response in enumerate(responses, 1):
                _print_response(number, response)
            if not number:
                print(
                    escape_control_characters(
                        f"Nothing to list: {_explain_no_match(reader, criteria)}."
                    )
                )
    export_responses(source, query, as_json=as_json)


def export_responses(source: str, query: JournalQuery, *, as_json: bool) -> None:
    """Write the matching responses as a data set to `query.export`, if that is set."""
    if query.export is None:
        return
    with _open_reader(source, query) as (reader, criteria):
        count = batch.write_rows(query.export, map(_build_row, reader.find_responses(criteria)))
    message = f"Exported {count:,} response{'s' * (count != 1)} to {query.export}."
    print(escape_control_characters(message), file=sys.stderr if as_json else sys.stdout)


@contextmanager
def _open_reader(
    source: str, query: JournalQuery, loads_media: bool = True
) -> Iterator[tuple[JournalReader, ResponseFilter]]:
    filters = dict(vars(query))
    if (export := filters.pop("export")) is not None:
        if export.suffix.lower() not in (".jsonl", ".csv") or not export.resolve().parent.is_dir():
            raise DataError(
                f"--export must be a .jsonl or .csv file in an existing directory, got {export}"
            )
        if export.resolve() == Path(source).resolve():
            raise DataError(f"--export cannot be written to {export}, which is the journal")
    criteria = build_filter("--", **filters)
    with closing(open_database(source)) as database:
        yield JournalReader(database, loads_media), criteria


def _find_or_raise(reader: JournalReader, criteria: ResponseFilter) -> Iterator[StoredResponse]:
    """Yield the matching responses, or raise an error that explains why there are none."""
    is_empty = True
    for response in reader.find_responses(criteria):
        is_empty = False
        yield response
    if is_empty:
        raise DataError(_explain_no_match(reader, criteria))


def _explain_no_match(reader: JournalReader, criteria: ResponseFilter) -> str:
    if (newest := reader.get_newest_time()) is None:
        return f"{reader.name} holds no responses yet"
    period = ResponseFilter(criteria.since, criteria.until)
    if not (judges := reader.list_keys(period, "judge")):
        return (
            f"{reader.name} has no responses in that period; its newest is from "
            f"{_format_time(newest)}"
        )
    if reader.list_keys(criteria, "judge"):
        return "no judge gave a score in that period; omit --worst to see their errors"
    return (
        f"no response in that period matches the filters; the judges are {_format_keys(judges)}, "
        f"and the configs are {_format_keys(reader.list_keys(period, 'config_key'))}"
    )


def _build_records(responses: Iterable[StoredResponse], by: str) -> Iterator[batch.Record]:
    for number, response in enumerate(responses, 1):
        metadata = _get_metadata(response)
        # Statistics cluster by these two, so a variable of the same name must not replace them.
        identity = drop_none(user=response.context_key, session=response.session_id)
        shared: dict[str, Any] = {
            **dump_sample_fields(response.sample),
            "row": number,
            "id": response.id,
            "time": response.time.timestamp(),
            "variant": metadata.get(by, "(unknown)") if by in COMPARED_COLUMNS else None,
            "cluster": response.session_id or response.context_key,
            "columns": {**metadata, **response.sample.variables, **identity},
        }
        for judge, result in zip(response.judges, response.results, strict=True):
            model, tokens = format_model_name(judge.served_by), result.tokens
            yield batch.Record(
                **shared,
                judge=judge.key,
                model=model,
                score=result.score,
                value=result.value,
                reasoning=result.reasoning,
                not_applicable=result.not_applicable,
                error_kind=result.error_kind,
                error_cause=result.error_cause,
                error_message=result.error_message,
                threshold=result.threshold,
                lower_is_better=result.lower_is_better,
                direction=result.direction,
                judge_fingerprint=result.judge_fingerprint,
                duration_ms=result.duration_ms,
                input_tokens=_to_count(tokens.input) if tokens else None,
                output_tokens=_to_count(tokens.output) if tokens else None,
                cached_tokens=_to_count(tokens and tokens.cached),
                cache_write_tokens=_to_count(tokens and tokens.cache_write),
                cost_usd=LIST_PRICES.compute_call_cost(model, tokens),
            )


def _to_count(value: object) -> int:
    """Return a token count, which an application's runner may have left out."""
    return int(value) if isinstance(value, (int, float)) and value > 0 else 0


def _build_row(response: StoredResponse) -> batch.Row:
    """Return a data set row. It has no context key or session id, since data sets get shared."""
    verdicts: dict[str, Any] = {"time": response.time.isoformat(timespec="seconds")}
    for judge, result in zip(response.judges, response.results, strict=True):
        verdicts[f"{judge.key} score"] = result.score
        verdicts[f"{judge.key} reasoning"] = result.reasoning
    # The sample's own variables take precedence, since a rubric may need them.
    variables = {**drop_none(**verdicts), **_get_metadata(response), **response.sample.variables}
    return batch.Row.from_sample(response.sample, id=response.id, variables=variables)


def _get_metadata(response: StoredResponse) -> dict[str, str]:
    values = drop_none(
        config=response.config_key,
        variation=response.variation_key,
        config_version=response.config_version,
        model=response.model,
        provider=response.provider,
        run_id=response.run_id,
        feedback=response.feedback,
        feedback_comment=response.feedback_comment,
    )
    return {name: str(value) for name, value in values.items()}


def _to_json_values(response: StoredResponse) -> dict[str, Any]:
    metadata: dict[str, Any] = dict(vars(response), time=response.time.timestamp())
    sample, results, judges = (metadata.pop(name) for name in ("sample", "results", "judges"))
    return {
        **metadata,
        "input": sample.input,
        "output": sample.output,
        "expected": sample.expected,
        "documents": sample.documents,
        "variables": dict(sample.variables),
        "results": [{"judge": j.key, **r.to_dict()} for j, r in zip(judges, results, strict=True)],
    }


def _print_response(number: int, response: StoredResponse) -> None:
    """Print the last question, the reply, the feedback, and the results from worst to best."""
    sample = response.sample
    config = "/".join(filter(None, (response.config_key, response.variation_key)))
    heading = _format_time(response.time), config, response.model, response.context_key
    questions = [m.text for m in sample.history if get_canonical_role(m.role) == "user" and m.text]
    print(f"{number}. {'  '.join(map(_to_line, filter(None, (*heading, response.session_id))))}")
    print(f"   Asked: {_to_line(questions[-1] if questions else sample.input)}")
    print(f"   Reply: {_to_line(sample.output)}")
    if response.feedback:
        feedback = ": ".join(filter(None, (response.feedback, response.feedback_comment)))
        print(f"   Feedback: {_to_line(feedback)}")
    outcomes = zip(response.judges, response.results, strict=True)
    for judge, result in sorted(outcomes, key=lambda outcome: _get_sort_key(outcome[1])):
        if result.score is None:
            verdict = f"gave no score: {result.error_message or result.reasoning or ''}"
        else:
            direction = " (lower is better)" * result.lower_is_better
            verdict = f"{result.score:.2f}{direction}: {result.reasoning or ''}"
        print(f"   {_to_line(f'{judge.key} {verdict}', 600).removesuffix(':')}")
    print()


def _get_sort_key(result: JudgeResult) -> float:
    if result.score is None:
        return 2
    return 1 - result.score if result.lower_is_better else result.score


def _to_line(text: str, max_length: int = 300) -> str:
    line = " ".join(escape_control_characters(text[: max_length * 10]).split())
    is_complete = len(line) <= max_length and len(text) <= max_length * 10
    return line if is_complete else f"{line[:max_length]}..."


def _format_keys(keys: Sequence[str]) -> str:
    listed = ", ".join(map(repr, keys[:_MAX_LISTED_KEYS]))
    return listed + ", ..." * (len(keys) > _MAX_LISTED_KEYS) or "unknown"


def _format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"
