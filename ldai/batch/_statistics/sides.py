"""The cost and latency of each side's generated responses, and the ranking of the sides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ldai.batch._results import RecordEntry, Results
from ldai.batch._statistics.intervals import ROUNDING_TOLERANCE
from ldai.batch._statistics.scores import compute_mean, compute_percentiles
from ldai.batch._statistics.series_summary import SeriesSummary, read_first_error, sum_usage


@dataclass(frozen=True)
class Side:
    """The totals of generating one side's responses. `mean_length` is in characters."""

    name: str
    responses: int
    errors: int
    first_error: str | None
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    latency_ms: dict[str, float] | None
    mean_length: float | None


class CandidateRank(NamedTuple):
    """One side's position among three or more. Rank 1 is best; an unknown value has no rank.

    Attributes:
        is_baseline: Whether the other sides are compared with this one.
        quality: The mean over the judges of their mean scores, oriented so that higher is better.
        cost_usd: The cost of one response.
        latency_ms: The median latency.
    """

    name: str
    is_baseline: bool
    quality: float | None
    cost_usd: float | None
    latency_ms: float | None
    quality_rank: int | None
    cost_rank: int | None
    latency_rank: int | None


def list_generated_entries(results: Results, side: str | None) -> list[RecordEntry]:
    """Return one entry for each response that a side generated, or failed to."""
    responses = {
        (entry.row, entry.trial): entry
        for series, entries in results.entries.items()
        if series.variant == side
        for entry in entries
        if entry.generation
    }
    return list(responses.values())


def summarize_candidate(results: Results, name: str) -> Side:
    """Compute a side's totals. Each response counts once, however many judges scored it."""
    entries = list_generated_entries(results, name)
    generations = [entry.generation for entry in entries if entry.generation]
    failed = [entry for entry in entries if entry.generation and entry.generation.failed]
    return Side(
        name,
        len(entries) - len(failed),
        len(failed),
        read_first_error(results, failed),
        *sum_usage(generations),
        compute_percentiles(
            [g.duration_ms for g in generations if g.duration_ms is not None and not g.failed]
        ),
        compute_mean([e.output_length for e in entries if e.output_length is not None]),
    )


def rank_candidates(sides: Sequence[Side], judges: Sequence[SeriesSummary]) -> list[CandidateRank]:
    """Order the sides by quality, then by cost, then by latency."""
    qualities, costs, latencies = [], [], []
    for side in sides:
        means = [s.oriented_mean for s in judges if s.series.variant == side.name]
        # A side must not rank higher because one of the judges could not score it.
        qualities.append(None if None in means else compute_mean([m or 0.0 for m in means]))
        is_priced = side.cost_usd is not None and side.responses
        costs.append((side.cost_usd or 0.0) / side.responses if is_priced else None)
        latencies.append(side.latency_ms["p50"] if side.latency_ms else None)
    ranking = [
        CandidateRank(
            side.name,
            side is sides[0],
            quality,
            cost,
            latency,
            _get_rank(quality, qualities, sign=-1),
            _get_rank(cost, costs),
            _get_rank(latency, latencies),
        )
        for side, quality, cost, latency in zip(sides, qualities, costs, latencies, strict=True)
    ]
    last = len(sides) + 1
    return sorted(
        ranking, key=lambda r: (r.quality_rank or last, r.cost_rank or last, r.latency_rank or last)
    )


def _get_rank(value: float | None, values: Sequence[float | None], sign: int = 1) -> int | None:
    if value is None:
        return None
    gaps = (sign * (value - other) for other in values if other is not None)
    return 1 + sum(round(gap, ROUNDING_TOLERANCE) > 0 for gap in gaps)
