"""Estimates the calls, tokens and cost of a run without calling a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from ldai._evaluation.criterion import Criterion
from ldai._evaluation.protocols import PlannedCall
from ldai.batch._records import Series
from ldai.batch._runner.batch_api.responses import find_submitted_scores
from ldai.batch._runner.batch_api.validation import validate_batchable
from ldai.batch._runner.cache_keys import format_model_name
from ldai.batch._runner.plan import Plan, PlannedWork, Rows, RunOptions
from ldai.batch._runner.prices import BATCH_TIER, PriceTable, get_model_names, sum_costs
from ldai.batch._runner.scorers import Criteria
from ldai.batch._runner.store import open_store
from ldai.errors import DataError
from ldai.models import BilledRequest
from ldai.tracker import suppress_events
lazy from ldai.batch._reports.formatting import format_count, format_dollars

_MIN_CACHED_TOKENS = 1024


@dataclass
class Estimate:
    """The model calls that a run would still make for one series.

    Token counts are estimated from text lengths and media. Generation calls are listed under the
    judge "generate". Combined judges divide their call's tokens, and the first counts the call.

    Attributes:
        reused: The results that the results file already has.
        submitted: The results that a submitted batch covers. They are paid for, and not counted.
        cached_tokens: A part of `input_tokens`, as is `cache_write_tokens`.
        cost_usd: `None` if the model's price is unknown.
        batch_api_cost_usd: The cost with `batch_api=True`, if no batched request hits the prompt
            cache. `None` if the price is unknown, or if the criterion cannot be batched.
        batch_api_min_cost_usd: The same if every request hits it, which no vendor guarantees.
    """

    series: Series
    calls: int = 0
    reused: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = 0.0
    batch_api_cost_usd: float | None = 0.0
    batch_api_min_cost_usd: float | None = 0.0
    submitted: int = 0


class _EstimateBuilder:
    """Adds up one series. `criterion` is `None` for generation, which is never batched."""

    def __init__(self, series: Series, criterion: Criterion | None, prices: PriceTable) -> None:
        self.estimate = Estimate(series)
        self._prices = prices
        self._cached_prefixes: set[tuple[str | None, int]] = set()
        try:
            validate_batchable([criterion] if criterion else [])
        except DataError:
            self.estimate.batch_api_cost_usd = self.estimate.batch_api_min_cost_usd = None

    def add_work(self, work: PlannedWork) -> None:
        # The first response is a probe, which is a direct call.
        is_batched = self.estimate.input_tokens > 0 and work.criterion is not None
        self.estimate.reused += work.is_reused
        self.estimate.calls += 0 if work.shares_call else len(work.calls)
        for call in work.calls:
            self._add_call(call, is_batched=is_batched)

    def _add_call(self, call: PlannedCall, *, is_batched: bool) -> None:
        model, total = format_model_name((call.model, call.provider)), self.estimate
        read = written = 0
        if call.prefix_tokens >= _MIN_CACHED_TOKENS:
            is_cached = (model, call.prefix_tokens) in self._cached_prefixes
            read, written = (call.prefix_tokens, 0) if is_cached else (0, call.prefix_tokens)
            self._cached_prefixes.add((model, call.prefix_tokens))
        total.input_tokens += call.input_tokens
        total.output_tokens += call.output_tokens
        total.cached_tokens += read
        total.cache_write_tokens += written
        direct = BilledRequest(
            call.input_tokens, call.output_tokens, read, written, call.service_tier
        )
        cache_hit = cache_miss = direct
        if is_batched:
            cache_hit = direct._replace(service_tier=BATCH_TIER)
            cache_miss = cache_hit._replace(cached=0, cache_write=read + written)

        def add_cost(cost_usd: float | None, request: BilledRequest) -> float | None:
            return sum_costs([cost_usd, self._prices.compute_request_cost(model, request)])

        total.cost_usd = add_cost(total.cost_usd, direct)
        total.batch_api_cost_usd = add_cost(total.batch_api_cost_usd, cache_miss)
        total.batch_api_min_cost_usd = add_cost(total.batch_api_min_cost_usd, cache_hit)


def estimate(rows: Rows, criteria: Criteria, **options: Unpack[RunOptions]) -> list[Estimate]:
    """Estimate what `run` would cost with the same arguments, without calling a model.

    The model calls inside a `task` function are not visible, and are left out.

    Args:
        rows: The rows, as for `run`.
        criteria: The criteria, as for `run`.
        **options: The options of `run`. The results in `out` count as reused, and the file is not
            modified.

    Returns:
        One estimate for each series that calls a model, with generation first.

    Raises:
        DataError: A row, a criterion or an option is invalid.

    Example:
        dollars = sum(each.cost_usd or 0 for each in batch.estimate(rows, [judge]))
    """
    return estimate_plan(Plan(rows, criteria, **options))


def estimate_plan(plan: Plan) -> list[Estimate]:
    """Return the estimates of `estimate` for a plan."""
    builders: dict[tuple[bool, Series], _EstimateBuilder] = {}
    with suppress_events(), open_store(plan.settings.out, writing=False) as store:
        submitted_keys = find_submitted_scores(store)
        for work in plan.iter_planned_work(store):
            key = (work.criterion is not None, work.series)
            if key not in builders:
                if work.criterion and not work.calls and not list(get_model_names(work.criterion)):
                    continue
                builders[key] = _EstimateBuilder(work.series, work.criterion, plan.prices)
            if work.score_key in submitted_keys and not work.is_reused:
                builders[key].estimate.submitted += 1
            else:
                builders[key].add_work(work)
    return [builders[key].estimate for key in sorted(builders, key=lambda key: key[0])]


def format_estimates(
    estimates: Sequence[Estimate], batch_api: bool
) -> tuple[str, tuple[str, ...], list[tuple[str, ...]]]:
    """Return the headline, column headings and rows that `--dry-run` prints."""
    calls = format_count(sum(each.calls for each in estimates), "call")
    headline = f"Estimate: {calls}, {_format_cost(estimates, batch_api)}."
    if submitted_count := sum(each.submitted for each in estimates):
        results = format_count(submitted_count, "result")
        headline += f" Not counted: {results} in submitted batches, which --batch-api collects."
    rows = [
        (
            str(e.series),
            *(f"{count:,}" for count in (e.calls, e.reused, e.input_tokens, e.output_tokens)),
            "$0" if e.cost_usd == 0 else format_dollars(e.cost_usd),
        )
        for e in estimates
    ]
    headings = ("Judge", "Calls", "Reused", "Tokens in", "Tokens out", "Direct cost")
    return f"{headline} Nothing was called.", headings, rows


def _format_cost(estimates: Sequence[Estimate], batch_api: bool) -> str:
    if unpriced := {str(e.series.model or e.series) for e in estimates if e.cost_usd is None}:
        return f"cost unknown (give --prices for {', '.join(sorted(unpriced))})"
    direct = format_dollars(sum_costs([each.cost_usd for each in estimates]))
    if not (max_cost := sum_costs([each.batch_api_cost_usd for each in estimates])):
        return f"about {direct}"
    batched = format_dollars(max_cost)
    minimum = format_dollars(sum_costs([each.batch_api_min_cost_usd for each in estimates]))
    if minimum != batched:
        batched = f"{minimum} to {batched}, depending on prompt cache hits,"
    if batch_api:
        return f"about {batched.rstrip(',')} ({direct} without --batch-api)"
    return f"about {direct} ({batched} with --batch-api)"
