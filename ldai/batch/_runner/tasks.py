"""A run's units of work: generating one response, and scoring one response with one criterion."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ldai._messages.sample import Sample
from ldai.batch._data.labels import select_labels
from ldai.batch._data.rows import Row
from ldai.batch._records import GeneratedResponse, Generation, Record, dump_sample_fields
from ldai.batch._runner.cache_keys import RowHashes, add_trial, hash_generated_row, hash_variables
from ldai.batch._runner.generation import (
    GenerationRequest,
    GenerationResult,
    ResponseGenerator,
    build_sample,
)
from ldai.batch._runner.scorers import Scorer
from ldai.batch._runner.store import Store, compute_score_key
lazy from ldai._storage import load_sample

_PLACEHOLDER = "(not generated yet)"


@dataclass(eq=False)
class ScoringInput:
    """One response to score. The fields from `side` on are set if it was generated."""

    number: int
    row: Row
    sample: Sample
    hashes: RowHashes
    side: str | None = None
    trial: int = 0
    generation: Generation | None = None
    task_columns: Mapping[str, Any] = frozendict()

    @cached_property
    def record_fields(self) -> dict[str, Any]:
        """The fields that all its records share."""
        row = self.row
        return {
            **dump_sample_fields(self.sample),
            **self.hashes._asdict(),
            "row": self.number,
            "id": row.id,
            "input": row.input,
            "trial": self.trial,
            "cluster": row.cluster,
            "columns": {**row.variables, **self.task_columns},
            "generation": self.generation,
        }

    def save_response(self, store: Store) -> None:
        """Store the generated response, so that it is reused even if it never gets a score."""
        assert self.generation is not None
        sample, fields, columns = self.sample, self.record_fields, dict(self.task_columns)
        store.save_response(
            GeneratedResponse(
                sample.output, self.generation, sample.documents, fields["structure"], columns
            ),
            fields["media"] or {},
        )


class GenerationTask(NamedTuple):
    """One response that one candidate is to generate."""

    number: int
    row: Row
    hashes: RowHashes
    side: str
    generator: ResponseGenerator
    request: GenerationRequest
    generation: Generation
    trial: int = 0

    def with_trial(self, trial: int) -> GenerationTask:
        """Return the same task for a later trial."""
        request_hash = self.generation.request_hash
        request_hash = request_hash and add_trial(request_hash, trial)
        generation = replace(self.generation, request_hash=request_hash)
        return self._replace(generation=generation, trial=trial)

    def to_scoring_input(self, result: GenerationResult) -> ScoringInput:
        """Combine the row and its generated response."""
        sample = result.sample
        columns = {
            f"task.{name}" if name in self.row.variables else name: value
            for name, value in result.columns.items()
        }
        if columns:
            sample = copy.replace(sample, variables={**columns, **sample.variables})
        row_hash = hash_generated_row(self.hashes.row_hash, sample, self.trial)
        return ScoringInput(
            self.number,
            self.row,
            sample,
            self.hashes._replace(row_hash=row_hash),
            self.side,
            self.trial,
            replace(result.generation, side=self.generation.side),
            columns,
        )

    def build_placeholder(self, output: str = _PLACEHOLDER) -> Sample:
        """Return a sample like the future one, for validation and estimates before any call."""
        may_add_documents = self.generator.returns_evidence and not self.row.documents
        documents = [_PLACEHOLDER] if may_add_documents else None
        return build_sample(self.row, self.request.history, output, documents=documents)

    def get_cached_result(self, store: Store) -> GenerationResult | None:
        """Return the response that an earlier run generated for this request, if there is one."""
        request_hash = self.generation.request_hash
        if not request_hash or not (stored := store.get_cached_response(request_hash)):
            return None
        returns_evidence, documents, columns = self.generator.returns_evidence, None, {}
        if returns_evidence:
            documents = stored.documents or None
            columns = {k: v for k, v in stored.columns.items() if k not in self.row.variables}
        sample = build_sample(self.row, self.request.history, stored.output, documents=documents)
        # A config's own history is preferred, since a migrated structure was parsed from text.
        loaded = load_sample(stored.structure, store.buffer) if stored.structure else None
        if loaded and (returns_evidence or loaded.tool_calls != sample.tool_calls):
            documents = documents or (() if returns_evidence and loaded.has_documents else None)
            sample = build_sample(self.row, loaded.history, loaded.response, documents=documents)
        return GenerationResult(sample, stored.generation, columns)


class ScoringTask(NamedTuple):
    """One result that is to be computed or reused."""

    scoring_input: ScoringInput
    scorer: Scorer
    repeat: int

    def build_record(self, outcome: Mapping[str, Any]) -> Record:
        """Return this task's record, with the score or error fields of `outcome`."""
        scoring_input, scorer, row = self.scoring_input, self.scorer, self.scoring_input.row
        record = Record.model_validate(
            {
                **scoring_input.record_fields,
                **scorer.record_fields,
                **outcome,
                "repeat": self.repeat,
                "variables_hash": self._hash_variables(),
            }
        )
        if row.annotations and not scoring_input.generation:
            record.set_labels(select_labels(row.annotations, record.judge, scorer.judge_keys))
        return record

    @property
    def score_key(self) -> bytes | None:
        """The cache key under which this score is stored, or `None` if it is never reused."""
        return next(self._iter_cache_keys(), None)

    def find_cache_key(self, store: Store) -> bytes | None:
        """Return the key under which the store has this score, if it does."""
        return next(filter(store.has_key, self._iter_cache_keys()), None)

    def _iter_cache_keys(self) -> Iterator[bytes]:
        series, judge_hash = self.scorer.series, self.scorer.judge_hash
        if judge_hash is None:
            return
        row_fields = self.scoring_input.hashes.row_hash, self._hash_variables(), self.repeat
        for each in (judge_hash, *self.scorer.legacy_hashes):
            yield compute_score_key(series, each, *row_fields)
        if self.scoring_input.generation:
            yield compute_score_key(series._replace(variant=None), judge_hash, *row_fields)

    def _hash_variables(self) -> str | None:
        if self.scorer.judge_hash is None:
            return None
        return hash_variables(self.scoring_input.sample, self.scorer.evaluator.criteria)
