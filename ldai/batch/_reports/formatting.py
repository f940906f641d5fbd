"""Number and name formatting that all reports share."""

from collections.abc import Callable, Collection, Iterable
from datetime import UTC, datetime

from ldai.batch._results import Series

type _Interval = tuple[float, float] | None

_MAX_DIGITS = 12


def format_estimate(value: float | None, interval: _Interval = None) -> str:
    """Format an estimate with its interval, as in `0.812 [0.760, 0.864]`."""
    return _format_with_interval("{:z.3f}".format, value, interval)


def format_change(value: float | None, interval: _Interval = None) -> str:
    """Format a difference with its interval, as in `-0.040 [-0.081, +0.001]`."""
    return _format_with_interval("{:+.3f}".format, value, interval)


def format_percent(value: float | None, interval: _Interval = None) -> str:
    """Format a rate with its interval, as in `81% [76%, 86%]`. Nothing is rounded to 0 or 100%."""
    return _format_with_interval(_format_rate, value, interval)


def format_against_limit(value: float, limit: float, min_digits: int = 3) -> str:
    """Format `value` with enough decimals that rounding does not move it across `limit`."""
    excess = round(value - limit, _MAX_DIGITS)
    for digits in range(min_digits, _MAX_DIGITS):
        rounded_excess = round(round(value, digits) - limit, _MAX_DIGITS)
        if rounded_excess * excess > 0 or rounded_excess == excess == 0:
            return f"{value:.{digits}f}"
    return repr(value)


def format_dollars(cost: float | None) -> str:
    """Format a cost, with more digits below a dollar."""
    return "unknown" if cost is None else f"${cost:,.2f}" if cost >= 1 else f"${cost:.4f}"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, as in `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_time(timestamp: float) -> str:
    """Format a Unix timestamp, as in `2027-01-04 09:00 UTC`."""
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M} UTC"


def truncate_text(text: str, max_length: int) -> str:
    """Collapse a text to one line of at most `max_length` characters."""
    line = " ".join(text[: max_length * 10].split())
    return line if len(line) <= max_length else f"{line[: max_length - 3]}..."


def build_short_names(all_series: Iterable[Series]) -> dict[Series, str]:
    """Name each series by its judge, and by whichever of model and variant distinguish it."""
    all_series, names = list(all_series), {}
    for series in all_series:
        peers = [other for other in all_series if other.judge == series.judge]
        model = series.model if len({other.model for other in peers}) > 1 else None
        variant = series.variant if len({other.variant for other in peers}) > 1 else None
        names[series] = str(Series(series.judge, model, variant))
    return names


def build_names_without_variant(all_series: Collection[Series]) -> dict[Series, str]:
    """Name each series for a context that already shows its side or variant."""
    names = build_short_names(series._replace(variant=None) for series in all_series)
    return {series: names[series._replace(variant=None)] for series in all_series}


def _format_with_interval(
    format_number: Callable[[float], str], value: float | None, interval: _Interval
) -> str:
    if value is None:
        return "undefined"
    estimate, *bounds = map(format_number, (value, *(interval or ())))
    return f"{estimate} [{', '.join(bounds)}]" if bounds else estimate


def _format_rate(rate: float) -> str:
    rate = round(rate, 9)
    if 0 < rate < 0.01 or 0.99 < rate < 1:
        return f"{min(max(rate, 0.001), 0.999):.1%}"
    return f"{rate:.0%}"
