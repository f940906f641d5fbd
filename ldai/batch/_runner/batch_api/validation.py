"""Decides which criteria can be sent through a batch API."""

from collections.abc import Iterable, Iterator

from ldai._evaluation.criterion import Criterion
from ldai._judges.judge import Judge
from ldai._judges.panel import Panel
from ldai.batch._runner.prices import get_model_names
from ldai.errors import DataError
from ldai.providers._endpoint import Endpoint

_BATCH_FORMATS = frozendict(openai=("responses", "chat"), anthropic=("anthropic",))


def validate_batchable(criteria: Iterable[Criterion]) -> None:
    """Raise `DataError` unless every model call of `criteria` can be sent in a batch."""
    get_batch_endpoints(criteria)


def get_batch_endpoints(criteria: Iterable[Criterion]) -> dict[str, Endpoint]:
    """Return an endpoint for each route of `criteria`. Raises `DataError` if one has no batches."""
    endpoints: dict[str, Endpoint] = {}
    for judge in _iter_judges(criteria):
        endpoint = getattr(judge.runner, "endpoint", None)
        if not isinstance(endpoint, Endpoint):
            runner_type = type(judge.runner).__name__
            raise _build_refusal(judge, f"its runner, {runner_type}, is not an HTTP route")
        if endpoint.route.format not in _BATCH_FORMATS.get(endpoint.name, ()):
            routes = " and ".join(map(repr, _BATCH_FORMATS))
            raise _build_refusal(judge, f"its route is {endpoint.name!r}, and only {routes} can")
        if endpoints.setdefault(endpoint.name, endpoint).route != endpoint.route:
            raise _build_refusal(judge, f"another judge has a different {endpoint.name!r} route")
    return endpoints


def _iter_judges(criteria: Iterable[Criterion]) -> Iterator[Judge]:
    for criterion in criteria:
        if type(criterion) is Judge:
            yield criterion
        elif type(criterion) is Panel:
            yield from _iter_judges(criterion.judges)
        elif list(get_model_names(criterion)):
            # It could react to an aborted call, as a cascade does by calling a larger model.
            reason = f"a {type(criterion).__name__} may choose its calls from earlier replies"
            raise _build_refusal(criterion, reason)


def _build_refusal(criterion: Criterion, reason: str) -> DataError:
    return DataError(
        f"{criterion.key!r} cannot use the batch API: {reason}. Run it without --batch-api"
    )
