"""Cluster-robust confidence intervals and confidence sequences. An undefined one is `None`.

Every run needs these, so they use only the standard library: importing numpy and scipy would take
longer than the rest of a small run.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from functools import lru_cache
from operator import mul, truediv
from statistics import NormalDist

type Interval = tuple[float, float] | None
type Clusters = Sequence[Hashable] | None
"""Each value's cluster, or `None` if the values are independent."""

ALPHA = 0.025
"""The probability that one bound of a 95% interval is wrong."""
ROUNDING_TOLERANCE = 12
"""Decimals that are compared, so that a value equal to its limit passes despite float error."""
MIN_SEQUENCE_CLUSTERS = 10
UNSEEN_CLUSTERS = 0.5
"""Added to a variance as clusters that differ fully, so that a sample with no spread has one."""

_SEQUENCE_TUNING = 0.04  # Rho squared. It makes the sequence tightest near 200 clusters.
# Unseen clusters for an estimated slope. With fewer, small samples of skewed scores pass too often.
_SLOPE_PADDING = 4
_MAX_EXACT_DEGREES = 100
_MAX_ITERATIONS = 100
_BINARY_VALUES = frozenset((0, 1))


def encode_clusters(keys: Iterable[Hashable]) -> list[int]:
    """Replace each cluster key with an index from 0, in order of first appearance."""
    indices: dict[Hashable, int] = {}
    return [indices.setdefault(key, len(indices)) for key in keys]


@lru_cache(maxsize=4096)
def compute_t_quantile(degrees: int, alpha: float = ALPHA) -> float:
    """Return the value that Student's t distribution exceeds with probability `alpha`."""
    if degrees > _MAX_EXACT_DEGREES:
        return _convert_z_to_t(-NormalDist().inv_cdf(alpha), degrees)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        is_too_small = _compute_central_probability(angle, degrees) < 1 - 2 * alpha
        low, high = (angle, high) if is_too_small else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _compute_central_probability(angle: float, degrees: int) -> float:
    """Return P(|t| < sqrt(degrees) * tan(angle)), by the finite series for integer degrees."""
    is_odd = degrees % 2
    term, total = math.cos(angle) ** is_odd, 0.0
    for power in range(is_odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if is_odd else total


def _convert_z_to_t(z: float, degrees: float) -> float:
    """Return the t quantile that matches a normal one, by the Cornish-Fisher expansion."""
    return (
        z
        + (z**3 + z) / (4 * degrees)
        + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
        + (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * degrees**3)
    )


def compute_sequence_quantile(cluster_count: float, alpha: float) -> float:
    """Return the number of standard errors in a one-sided asymptotic confidence sequence.

    The bound is wrong with probability `alpha` at most, however often it is computed as clusters
    arrive (Waudby-Smith et al., "Time-uniform central limit theory", 2024).
    """
    if cluster_count < MIN_SEQUENCE_CLUSTERS:
        return math.inf
    information = cluster_count * _SEQUENCE_TUNING
    log_term = math.log1p(math.sqrt(information + 1) / (2 * alpha))
    return _convert_z_to_t(math.sqrt(2 * (1 + 1 / information) * log_term), cluster_count - 1)


def compute_wilson_interval(rate: float, count: float, alpha: float = ALPHA) -> tuple[float, float]:
    """Return Wilson's score interval. `count` may be a fractional, effective sample size."""
    z = NormalDist().inv_cdf(1 - alpha)
    spread = z**2 / count
    radius = z * math.sqrt(rate * (1 - rate) / count + spread / (4 * count)) / (1 + spread)
    center = (rate + spread / 2) / (1 + spread)
    return min(max(center - radius, 0.0), rate), max(min(center + radius, 1.0), rate)


class ClusteredMean:
    """The mean of at least one value, with its cluster-robust (CR1) variance.

    Attributes:
        count: The number of values.
        cluster_count: The number of clusters.
        effective_clusters: The number of equal-sized clusters that would be as informative.
        variance: The variance of the mean. It is 0 for a single cluster.
    """

    def __init__(
        self,
        totals: Sequence[float],
        sizes: Sequence[int],
        frequencies: Sequence[int],
        is_binary: bool = False,
    ) -> None:
        """Each index describes `frequencies` clusters that have that sum of values and size."""
        self._totals, self._sizes, self._frequencies = totals, sizes, frequencies
        self._is_binary = is_binary
        counts = list(map(mul, sizes, frequencies, strict=True))
        self.count, self.cluster_count = sum(counts), sum(frequencies)
        self.effective_clusters = self.count**2 / math.sumprod(sizes, counts)
        self.mean = mean = math.sumprod(totals, frequencies) / self.count
        self._residuals = [total - mean * size for total, size in zip(totals, sizes, strict=True)]
        squares = math.sumprod([residual * residual for residual in self._residuals], frequencies)
        correction = self.cluster_count / max(self.cluster_count - 1, 1)
        self.variance = correction * squares / self.count**2

    @classmethod
    def from_values(cls, values: Sequence[float], clusters: Clusters = None) -> ClusteredMean:
        """Aggregate values by cluster."""
        if clusters is None:
            return cls.from_frequencies(Counter(values))
        totals = defaultdict[Hashable, float](float)
        for cluster, value in zip(clusters, values, strict=True):
            totals[cluster] += value
        return cls.from_totals(totals, Counter(clusters), _BINARY_VALUES.issuperset(values))

    @classmethod
    def from_totals(
        cls, totals: Mapping[Hashable, float], sizes: Mapping[Hashable, int], is_binary: bool
    ) -> ClusteredMean:
        """Aggregate clusters, given the sum and the number of each one's values."""
        frequencies = Counter(zip(map(totals.__getitem__, sizes), sizes.values(), strict=True))
        distinct_totals, distinct_sizes = zip(*frequencies, strict=True)
        return cls(distinct_totals, distinct_sizes, list(frequencies.values()), is_binary)

    @classmethod
    def from_frequencies(cls, frequencies: Mapping[float, int]) -> ClusteredMean:
        """Aggregate independent values, given how often each occurs."""
        values, counts = list(map(float, frequencies)), list(frequencies.values())
        return cls(values, [1] * len(values), counts, _BINARY_VALUES.issuperset(values))

    @property
    def negated(self) -> ClusteredMean:
        """The mean of the negated values."""
        negated = ClusteredMean([-total for total in self._totals], self._sizes, self._frequencies)
        negated.mean, negated.variance = -self.mean, self.variance  # They may have been adjusted.
        return negated

    def compute_effective_count(self) -> float:
        """Return how many independent values of 0 and 1 would give as precise a rate."""
        if self.count == self.cluster_count or not self.variance:
            return self.effective_clusters
        # Korn and Graubard's adjustment, since the design effect is itself an estimate.
        adjustment = (NormalDist().inv_cdf(ALPHA) / self._get_t_quantile(ALPHA)) ** 2
        effective_count = self.mean * (1 - self.mean) / self.variance * adjustment
        return min(max(effective_count, self.effective_clusters), self.count)

    def compute_interval(self, alpha: float = ALPHA) -> Interval:
        """Return the interval of a mean score: Student's, or Wilson's if all are 0 or 1."""
        if self._is_binary:
            return compute_wilson_interval(self.mean, self.compute_effective_count(), alpha)
        if self.cluster_count < 2:
            return None
        radius = self._get_t_quantile(alpha) * math.sqrt(self.variance)
        return max(self.mean - radius, 0.0), min(self.mean + radius, 1.0)

    def compute_radius(self, alpha: float = ALPHA, unseen: float | None = None) -> float:
        """Return the half-width of a t interval that allows for an unseen change.

        A plain t interval is too narrow when few values differ from 0. So the variance includes
        half a cluster of magnitude `unseen`: by default the largest in the sample, or else 1.
        """
        if unseen is None:
            unseen = max(map(truediv, map(abs, self._totals), self._sizes, strict=True)) or 1.0
        padding = UNSEEN_CLUSTERS * (unseen / self.effective_clusters) ** 2
        return self._get_t_quantile(alpha) * math.sqrt(self.variance + padding)

    def compute_sequence_radius(self, alpha: float) -> float:
        """Return the distance to one bound of a confidence sequence, for values within 1 of 0."""
        quantile = compute_sequence_quantile(self.effective_clusters, alpha)
        return quantile * math.sqrt(self.variance + self.effective_clusters**-2)

    def compute_monotone_lower_bound(
        self, alpha: float = ALPHA, unseen: float | None = None
    ) -> float:
        """Return a lower confidence bound that never falls when a value rises.

        One high outlier can add more to a t interval's radius than to its center, so that better
        data gets a lower bound. Capping high values can only lower the true mean, so the highest
        bound over all caps is also a lower bound.
        """
        capped, best = self, -math.inf
        for _ in range(_MAX_ITERATIONS):
            radius = capped.compute_radius(alpha, unseen)
            best = max(best, capped.mean - radius)
            # Above this residual, raising a cluster's sum lowers the bound.
            max_residual = radius * self.count / self._get_t_quantile(alpha) ** 2
            max_residual *= 1 - 1 / self.cluster_count
            if max(capped._residuals) < max_residual + 1e-9:
                break
            totals = [
                min(total, capped.mean * size + max_residual)
                for total, size in zip(capped._totals, self._sizes, strict=True)
            ]
            capped = ClusteredMean(totals, self._sizes, self._frequencies)
        return best

    def _get_t_quantile(self, alpha: float) -> float:
        return compute_t_quantile(max(round(self.effective_clusters) - 1, 1), alpha)


def compute_mean_interval(scores: Sequence[float], clusters: Clusters = None) -> Interval:
    """Return the 95% interval of a mean score or a rate."""
    return ClusteredMean.from_values(scores, clusters).compute_interval() if len(scores) else None


def compute_paired_interval(changes: ClusteredMean) -> Interval:
    """Return the 95% interval of a mean change. It excludes 0 if a monotone bound does."""
    if changes.cluster_count < 2:
        return None
    radius = changes.compute_radius()
    low, high = changes.mean - radius, changes.mean + radius
    if low <= 0 < changes.mean and (bound := changes.compute_monotone_lower_bound()) > 0:
        low = bound
    if high >= 0 > changes.mean and (bound := changes.negated.compute_monotone_lower_bound()) > 0:
        high = -bound
    return max(low, -1.0), min(high, 1.0)


def adjust_for_sampling(
    change: ClusteredMean, old: ClusteredMean, new: ClusteredMean, all_old: ClusteredMean
) -> ClusteredMean:
    """Correct the mean `change` of a random sample of rows, given the old scores of all rows.

    A sample whose old scores were high by chance regresses to the mean, which looks like a drop.
    The old score is a control variate that removes this noise. Only the result's mean and variance
    are adjusted, which is all that a confidence sequence uses.
    """
    covariance = (new.variance - old.variance - change.variance) / 2
    slope = min(max(covariance / old.variance, -1), 0) if old.variance else 0
    adjusted = copy(change)
    adjusted.mean -= slope * (old.mean - all_old.mean)
    adjusted.variance += slope * (slope * (old.variance + all_old.variance) - 2 * covariance)
    adjusted.variance -= slope * _SLOPE_PADDING / change.effective_clusters**2
    return adjusted


def compute_independent_interval(
    old: ClusteredMean, new: ClusteredMean, alpha: float = ALPHA
) -> Interval:
    """Return the interval of `new.mean - old.mean` for separate samples, by Newcombe's method."""
    old_bounds, new_bounds = old.compute_interval(alpha), new.compute_interval(alpha)
    if old_bounds is None or new_bounds is None:
        return None
    difference = new.mean - old.mean
    return (
        difference - math.hypot(new.mean - new_bounds[0], old_bounds[1] - old.mean),
        difference + math.hypot(new_bounds[1] - new.mean, old.mean - old_bounds[0]),
    )
