"""Makes an alignment's model calls within its limits, and stores them so that it can resume."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ldai._evaluation.protocols import estimate_calls, find_sample_error
from ldai._runners.adapter import adapt_runner
from ldai._runners.runner import ChatRequest, RunnerFactory
from ldai.batch._align.candidates import Candidate, JudgeFlag
from ldai.batch._align.limits import (
    ESTIMATE_MARGIN,
    Budget,
    RequestLimiter,
    Usage,
    get_max_output_tokens,
)
from ldai.batch._align.splits import LabelledRow
from ldai.batch._hashes import hash_values
from ldai.batch._records import Record
from ldai.batch._runner.estimates import estimate
from ldai.batch._runner.prices import PriceTable
from ldai.batch._runner.run import run
from ldai.errors import DataError, RunError
from ldai.models import BilledRequest, LDMessage
from ldai.providers._batch_api.hook import current_interceptor
from ldai.tracker import suppress_events

REWRITE_MAX_TOKENS = 4096

# The vendor may finish and bill such a call, and its usage is never reported.
_UNREPORTED_CAUSES = ("timeout", "connection")


class AlignmentStoppedError(Exception):
    """A limit was reached, or a model cannot be called. The results so far are stored."""


class RowScore(NamedTuple):
    """A candidate's result for one row. For a failure, `reasoning` is the error."""

    score: float | None
    reasoning: str
    cost_usd: float | None
    token_count: int
    is_failure: bool = False


@dataclass
class CandidateScorer:
    """Scores rows with candidates through `batch.run`, with one results file for each.

    Attributes:
        run_options: Further arguments of `batch.run`, such as `concurrency`.
    """

    flag: JudgeFlag
    runner_factory: RunnerFactory
    directory: Path
    prices: PriceTable
    budget: Budget
    run_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._get_judge = cache(partial(self.flag.build_judge, runner_factory=self.runner_factory))
        self._scores: dict[tuple[Candidate, LabelledRow], RowScore] = {}
        self._actual_costs: defaultdict[str, float] = defaultdict(float)
        self._estimated_costs: defaultdict[str, float] = defaultdict(float)

    def validate_rows(self, candidate: Candidate, rows: Sequence[LabelledRow]) -> None:
        """Raise `DataError` if it is known without a call that a row cannot be scored."""
        judge = self._get_judge(candidate)
        if judge.config_error:
            raise DataError(f"{candidate} cannot run: {judge.config_error}")
        for row in rows:
            if error := find_sample_error(judge, row.row.sample()):
                raise DataError(f"row {row.id}: {judge.key!r} cannot score it: {error}")

    def score_rows(self, candidate: Candidate, rows: Sequence[LabelledRow]) -> list[RowScore]:
        """Return the candidate's result for each row. Raises `AlignmentStoppedError`."""
        max_call_cost = self.budget.has_cost_limit and self.estimate_max_call_cost(candidate, rows)
        # The first call is alone, so that only one pays for finding the model's fallbacks.
        chunk_size = 1 if max_call_cost else len(rows)
        while pending := [row for row in rows if (candidate, row) not in self._scores]:
            self._score_chunk(candidate, [*dict.fromkeys(pending)][:chunk_size], max_call_cost)
            if max_call_cost:
                # The other half of the budget is for calls that need a second request.
                chunk_size = int(max(1, self.budget.remaining_usd / max_call_cost / 2))
        return [self._scores[candidate, row] for row in rows]

    def complete_prompt(self, model: str, prompt: str) -> str:
        """Return the reply of `model`. Raises `RunError`."""
        path = self.directory / f"rewrite-{hash_values([model, prompt])}.json"
        if path.exists():
            reply = json.loads(path.read_bytes())
            self._add_usage(1, reply["cost_usd"])
            return str(reply["content"])
        limiter = RequestLimiter(self.budget, partial(self.compute_max_prompt_cost, model))
        config = self.flag.build_rewriter_config(model, REWRITE_MAX_TOKENS)
        tokens = None
        try:
            with suppress_events(), current_interceptor.set(limiter.start_call):
                adapter = adapt_runner(config, runner_factory=self.runner_factory)
                result = adapter.call(ChatRequest([LDMessage("user", prompt)]), "call_async")
            tokens = result.metrics.tokens
        except RunError as error:
            tokens = error.tokens
            if error.cause in _UNREPORTED_CAUSES:
                self.budget.unreported_usd += limiter.reserved.cost_usd
            raise
        finally:
            cost_usd = self.prices.compute_call_cost(model, tokens) if tokens else 0.0
            self._add_usage(limiter.reserved.calls, cost_usd)
        draft = path.with_suffix(".draft")
        draft.write_text(
            json.dumps({"version": 1, "content": result.content, "cost_usd": cost_usd})
        )
        draft.replace(path)
        return result.content

    def estimate_usage(self, candidate: Candidate, rows: Sequence[LabelledRow]) -> Usage:
        """Estimate what scoring `rows` would add, corrected by the model's costs so far."""
        pending = [row for row in rows if (candidate, row) not in self._scores]
        estimated_cost = self._estimated_costs[candidate.model]
        factor = self._actual_costs[candidate.model] / estimated_cost if estimated_cost > 0 else 1
        return Usage(len(pending), self._estimate_cost(candidate, pending) * factor)

    def estimate_max_call_cost(self, candidate: Candidate, rows: Sequence[LabelledRow]) -> float:
        """Return the cost of the largest row with a reply of the maximum length."""
        input_tokens = max(request.input for request in self._plan_requests(candidate, rows))
        return self._compute_max_cost(candidate, input_tokens * ESTIMATE_MARGIN)

    def compute_max_prompt_cost(self, model: str, input_tokens: int) -> float:
        """Return the most that one request of `complete_prompt` costs."""
        return self._compute_cost(model, BilledRequest(input_tokens, REWRITE_MAX_TOKENS))

    def _score_chunk(
        self, candidate: Candidate, rows: Sequence[LabelledRow], max_call_cost: float
    ) -> None:
        data, judges = [row.row for row in rows], [self._get_judge(candidate)]
        out = self.directory / f"scores-{hash_values([candidate.model, candidate.messages])}.jsonl"
        stored_count = sum(each.reused for each in estimate(data, judges, out=out))
        limiter = RequestLimiter(self.budget, partial(self._compute_max_cost, candidate))
        limiter.reserved = Usage(1, max_call_cost) * stored_count
        with current_interceptor.set(limiter.start_call):
            results = run(data, judges, out=out, prices=self.prices, **self.run_options)
        self._add_usage(limiter.reserved.calls, 0)
        score_count = len(self._scores)
        for record in results:
            if record.error_cause == "quota":  # The limiter refused it, so it is still pending.
                self._add_usage(0, record.cost_usd or 0)
            else:
                self._add_result(candidate, rows[record.row - 1], record)
            if record.error_cause in _UNREPORTED_CAUSES:
                self.budget.unreported_usd += max_call_cost
        if results.stopped and not (limiter.refusal and len(self._scores) > score_count):
            raise AlignmentStoppedError(limiter.refusal or results.stopped)

    def _add_result(self, candidate: Candidate, row: LabelledRow, record: Record) -> None:
        token_count = (record.input_tokens or 0) + (record.output_tokens or 0)
        text, is_failure = record.error_message or record.reasoning or "", bool(record.error_kind)
        result = RowScore(record.score, text, record.cost_usd, token_count, is_failure)
        self._scores[candidate, row] = result
        estimated_cost = self._estimate_cost(candidate, [row])
        # A server that reports no usage must not escape the cost limit.
        cost_usd = record.cost_usd if token_count else 0.0 if is_failure else estimated_cost
        self._add_usage(0, cost_usd)
        self._actual_costs[candidate.model] += cost_usd or 0
        self._estimated_costs[candidate.model] += estimated_cost

    def _plan_requests(
        self, candidate: Candidate, rows: Sequence[LabelledRow]
    ) -> Iterator[BilledRequest]:
        judge = self._get_judge(candidate)
        return (
            BilledRequest(call.input_tokens, call.output_tokens, service_tier=call.service_tier)
            for row in rows
            for call in estimate_calls(judge, row.row.sample())
        )

    def _estimate_cost(self, candidate: Candidate, rows: Sequence[LabelledRow]) -> float:
        requests = self._plan_requests(candidate, rows)
        return sum(self._compute_cost(candidate.model, request) for request in requests)

    def _compute_max_cost(self, candidate: Candidate, input_tokens: int) -> float:
        judge = self._get_judge(candidate)
        tier = judge.config.model.get_parameter("service_tier") if judge.config.model else None
        request = BilledRequest(input_tokens, get_max_output_tokens(judge), service_tier=tier)
        return self._compute_cost(candidate.model, request)

    def _compute_cost(self, model: str, request: BilledRequest) -> float:
        cost_usd = self.prices.compute_request_cost(model, request)
        return math.nan if cost_usd is None else cost_usd

    def _add_usage(self, calls: float, cost_usd: float | None) -> None:
        self.budget.spent += Usage(calls, math.nan if cost_usd is None else cost_usd)
