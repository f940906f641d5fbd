"""The work of a run: which criteria score which responses, and under which series."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple, TypedDict

from pydantic import ValidationError

from ldai._evaluation.criterion import Criterion
from ldai._evaluation.evaluator import estimate_evaluator_calls
from ldai._evaluation.protocols import PlannedCall, find_sample_error
from ldai._messages.sample import Sample
from ldai.batch._data.labels import normalize_id
from ldai.batch._data.rows import Row, as_rows
from ldai.batch._hashes import hash_text
from ldai.batch._records import Generation, Series
from ldai.batch._runner.cache_keys import RowHasher, hash_input
from ldai.batch._runner.generation import (
    TYPICAL_RESPONSE_TOKENS,
    GenerationResult,
    Tasks,
    build_generators,
)
from ldai.batch._runner.prices import PriceSource, load_prices
from ldai.batch._runner.scorers import Criteria, build_scorer_groups
from ldai.batch._runner.settings import RunSettings
from ldai.batch._runner.store import Store
from ldai.batch._runner.tasks import GenerationTask, ScoringInput, ScoringTask
from ldai.errors import DataError
lazy from ldai.batch._runner.batch_api.validation import validate_batchable
lazy from ldai.batch._statistics.baseline import JudgeInfo, RowKey
lazy from ldai.batch._statistics.gate_settings import Gate, dump_settings, validate_gate

type Rows = Iterable[Any]
"""`Row`s, dicts, a `DataFile`, or a pandas or polars frame."""
type PlanItem = ScoringInput | GenerationTask


class RunOptions(TypedDict, total=False):
    """The options of a run. `run_async` documents them."""

    task: Tasks | None
    repeat: int
    trials: int
    combine: bool
    sample: int | None
    seed: int
    ids: Iterable[str] | None
    out: str | PathLike[str] | None
    concurrency: int
    rate: float | None
    timeout: float
    gate: Gate | None
    stop_early: bool
    batch_api: bool
    prices: PriceSource | None
    on_progress: Callable[[], object] | None
    on_batch_status: Callable[[str], object] | None
    before_calls: Callable[[], object] | None


class PlannedWork(NamedTuple):
    """One result, or one generated response, and the model calls that it still requires.

    Attributes:
        criterion: `None` for a generated response, whose series has the judge "generate".
        shares_call: Whether `calls` is this judge's share of a call that another one counts.
        score_key: The result's cache key, if it can be reused.
    """

    series: Series
    criterion: Criterion | None
    is_reused: bool
    calls: Sequence[PlannedCall]
    shares_call: bool = False
    score_key: bytes | None = None


class Plan:
    """A validated run. Iterating yields one item for each response.

    `thresholds` overrides criteria's own. `run_async` documents the other arguments.

    Raises:
        DataError: An option is invalid, a criterion cannot run, or the gate cannot be decided.
    """

    def __init__(
        self,
        rows: Rows,
        criteria: Criteria,
        *,
        task: Tasks | None = None,
        gate: Gate | None = None,
        stop_early: bool = False,
        prices: PriceSource | None = None,
        on_progress: Callable[[], object] | None = None,
        on_batch_status: Callable[[str], object] | None = None,
        before_calls: Callable[[], object] | None = None,
        thresholds: Mapping[Series, float] = frozendict(),
        **options: Any,
    ) -> None:
        self.settings = settings = _parse_settings(options)
        self.gate, self.stop_early, self.prices = gate, stop_early, load_prices(prices)
        self.on_progress, self.on_batch_status = on_progress, on_batch_status
        self.before_calls = before_calls
        self.generators = build_generators(task)
        if settings.trials > 1 and not self.generators:
            raise DataError(
                f"trials={settings.trials} generates each row's response again, so it needs "
                "--generate or --task; to judge the same response again, use --repeat"
            )
        self._scorer_groups = build_scorer_groups(
            criteria, [*self.generators], settings, thresholds
        )
        self.scorers = [s for groups in self._scorer_groups.values() for g in groups for s in g]
        self.rows = as_rows(rows, outputs=not self.generators)
        self.subset_of: int | None = None
        self._subset: set[int] | None = None
        if settings.sample or settings.ids:
            self._select_subset()
        if settings.batch_api:
            self._validate_batch_api()
        if gate:
            self._validate_gate(gate)
        elif stop_early:
            raise DataError("stop_early=True needs gate=, the gates to decide")

    def _validate_batch_api(self) -> None:
        if self.settings.out is None:
            raise DataError("--batch-api needs --out, where each batch's id is saved")
        if self.stop_early:
            raise DataError("--batch-api submits every row at once, so --stop-early cannot apply")
        validate_batchable(scorer.criterion for scorer in self.scorers)
        for name, generator in self.generators.items():
            if not generator.is_reusable:
                raise DataError(
                    f"--batch-api cannot resume with the responses of {name}, which are generated "
                    "again on each run; generate them first, and pass the results file as the data"
                )

    def _validate_gate(self, gate: Gate) -> None:
        validate_gate(
            gate,
            {
                s.series: JudgeInfo(
                    s.criterion.lower_is_better, s.criterion.direction, s.judge_hash
                )
                for s in self.scorers
            },
            () if gate.baseline is None else self.list_row_keys(),
            sides=tuple(self.generators),
            legacy_hashes=self.legacy_hashes,
            stop_early=self.stop_early,
            is_subset=self.subset_of is not None,
        )

    @cached_property
    def gate_settings(self) -> dict[str, Any]:
        """The stored form of `gate`. The command replaces it, to add the baseline's path."""
        return dump_settings(self.gate) if self.gate else {}

    @property
    def row_count(self) -> int | None:
        """The number of rows to cover, or `None` if `rows` can be iterated only once."""
        rows = self.rows if self._subset is None else self._subset
        return len(rows) if isinstance(rows, Sized) else None

    def _materialize_rows(self) -> int:
        """Read rows that can be iterated only once into memory, and return the row count."""
        if not isinstance(self.rows, Sized):
            self.rows = list(self.rows)
        return len(self.rows)

    def list_row_keys(self) -> list[RowKey]:
        """Return the keys by which the rows are paired and clustered."""
        self._materialize_rows()
        return [RowKey(row.id, *hash_input(row), row.cluster) for _, row in self.iter_rows()]

    def _select_subset(self) -> None:
        total = self._materialize_rows()
        numbers = list(range(1, total + 1))
        if requested := set(map(normalize_id, self.settings.ids or ())):
            row_ids = {n: normalize_id(row.id or n) for n, row in enumerate(self.rows, 1)}
            if unknown := requested - set(row_ids.values()):
                raise DataError(f"no row has the id {min(unknown)!r:.80}")
            numbers = [number for number in numbers if row_ids[number] in requested]
        # A prefix of one shuffle, so that a larger sample reuses a smaller one's results.
        random.Random(self.settings.seed).shuffle(numbers)
        if len(subset := set(numbers[: self.settings.sample])) < total:
            self._subset, self.subset_of = subset, total

    def iter_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each row to cover, with its number in the whole data set."""
        for number, row in enumerate(self.rows, 1):
            if self._subset is None or number in self._subset:
                yield number, row

    def __iter__(self) -> Iterator[PlanItem]:
        return self.expand_trials(self.iter_first_trials())

    def iter_first_trials(self) -> Iterator[PlanItem]:
        """Yield each row's own response, or else each candidate's task for the first trial."""
        hasher = RowHasher()
        for number, row in self.iter_rows():
            if not self.generators:
                sample = row.sample()
                yield ScoringInput(number, row, sample, hasher.hash_row(row, sample))
                continue
            hashes = hasher.hash_row(row, None)
            for index, (side, generator) in enumerate(self.generators.items()):
                try:
                    request = generator.build_request(row)
                except DataError as error:
                    raise DataError(f"row {number}: {error}") from None
                fingerprint = request.fingerprint
                request_hash = fingerprint and hasher.make_unique(hash_text(fingerprint))
                generation = Generation(
                    side=index, model=generator.model, request_hash=request_hash
                )
                yield GenerationTask(number, row, hashes, side, generator, request, generation)

    def expand_trials(self, items: Iterable[PlanItem]) -> Iterator[PlanItem]:
        """Yield each item, and after a generation task its further trials."""
        for item in items:
            yield item
            if isinstance(item, GenerationTask):
                yield from map(item.with_trial, range(1, self.settings.trials))

    def group_scoring_tasks(self, scoring_input: ScoringInput) -> Iterator[list[ScoringTask]]:
        """Yield the response's tasks, in groups that one run of an evaluator completes."""
        for repeat in range(self.settings.repeat):
            for scorers in self._scorer_groups[scoring_input.side]:
                yield [ScoringTask(scoring_input, scorer, repeat) for scorer in scorers]

    @property
    def legacy_hashes(self) -> dict[str, tuple[str, ...]]:
        """The hashes that each judge has in files of version 1, by its current hash."""
        hashes: dict[str, tuple[str, ...]] = {}
        for scorer in self.scorers:
            if scorer.judge_hash and scorer.legacy_hashes:
                earlier = hashes.get(scorer.judge_hash, ())
                hashes[scorer.judge_hash] = tuple(dict.fromkeys(earlier + scorer.legacy_hashes))
        return hashes

    def validate_rows(self) -> None:
        """Raise `DataError` for the first row that a criterion is known to be unable to score."""
        if self.generators:
            for item in self.iter_first_trials():
                self.validate_item(item)
        else:  # This skips the hashing.
            for number, row in self.iter_rows():
                self._validate_sample(number, row.sample(), None)

    def validate_item(self, item: PlanItem) -> None:
        """Raise `DataError` if a criterion is known to be unable to score this item."""
        if isinstance(item, ScoringInput):
            self._validate_sample(item.number, item.sample, None)
        elif not item.trial:
            self._validate_sample(item.number, item.build_placeholder(), item.side)

    def _validate_sample(self, number: int, sample: Sample, side: str | None) -> None:
        for scorers in self._scorer_groups[side]:
            for scorer in scorers:
                if message := find_sample_error(scorer.criterion, sample):
                    raise DataError(f"row {number}: {scorer.series} cannot score it: {message}")

    def iter_planned_work(self, store: Store) -> Iterator[PlannedWork]:
        """Validate every row, and yield the work that a run with this store would do."""
        for item in self:
            self.validate_item(item)
            if isinstance(item, GenerationTask):
                cached = item.get_cached_result(store)
                if call := item.request.planned_call:
                    series = Series("generate", item.generation.model, item.side)
                    yield PlannedWork(series, None, bool(cached), [] if cached else [call])
                typical = item.build_placeholder("and " * TYPICAL_RESPONSE_TOKENS)
                item = item.to_scoring_input(cached or GenerationResult(typical, item.generation))
            for tasks in self.group_scoring_tasks(item):
                reused = [bool(task.find_cache_key(store)) for task in tasks]
                evaluator = tasks[0].scorer.evaluator
                calls = None if all(reused) else estimate_evaluator_calls(evaluator, item.sample)
                for index, task in enumerate(tasks):
                    yield PlannedWork(
                        task.scorer.series,
                        task.scorer.criterion,
                        reused[index],
                        calls[index] if calls else [],
                        index > 0,
                        task.score_key,
                    )


def _parse_settings(options: dict[str, Any]) -> RunSettings:
    for name, value in options.items():
        if isinstance(value, Integral) and not isinstance(value, int):  # A numpy integer.
            options[name] = int(value)
    try:
        return RunSettings.model_validate(options)
    except ValidationError as error:
        detail = error.errors()[0]
        message = f"{detail['loc'][0]} is invalid: {detail['msg']}, got {detail['input']!r:.80}"
        raise DataError(message) from None
