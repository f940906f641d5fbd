"""Builds a criterion from a plain function."""

from collections.abc import Awaitable, Callable
from typing import Any, Unpack, overload

from ldai._concurrency.event_loop import is_async
from ldai._evaluation.criterion import Criterion
from ldai._evaluation.results import Verdict
from ldai._messages.sample import Sample
from ldai.checks._base import CheckOptions
from ldai.errors import RunError

type _ReturnValue = bool | float | Verdict
type _Function = Callable[[Sample], _ReturnValue] | Callable[[Sample], Awaitable[_ReturnValue]]


@overload
def criterion(function: _Function, /, **options: Unpack[CheckOptions]) -> Criterion: ...
@overload
def criterion(**options: Unpack[CheckOptions]) -> Callable[[_Function], Criterion]: ...
def criterion(function: _Function | None = None, /, **options: Unpack[CheckOptions]) -> Any:
    """Turn a sync or async function of a `Sample` into a criterion, named after the function.

    The function returns a bool, a number from 0 to 1, or a `Verdict`. Its results are never
    reused, since a change to its code cannot be detected.

    Example:
        @criterion(lower_is_better=True)
        def apologises(sample):
            return "sorry" in sample.output.lower()
    """
    if function is None:
        return lambda function: criterion(function, **options)
    options["key"] = options.get("key") or getattr(function, "__name__", None)
    return (_AsyncFunction if is_async(function) else _SyncFunction)(function, options)


class _FunctionCriterion(Criterion, abstract=True):
    def __init__(self, function: Callable[[Sample], Any], options: CheckOptions) -> None:
        super().__init__(**options)
        self._function = function
        self.__doc__ = function.__doc__


class _SyncFunction(_FunctionCriterion):
    def check(self, sample: Sample) -> Verdict:
        return _to_verdict(self._function(sample))


class _AsyncFunction(_FunctionCriterion):
    async def check_async(self, sample: Sample) -> Verdict:
        return _to_verdict(await self._function(sample))


def _to_verdict(value: Any) -> Verdict:
    if isinstance(value, Verdict):
        return value
    if isinstance(value, str):  # Most likely `sample.output and ...`, and never meant as a score.
        raise RunError("the function must return a bool, a number or a Verdict, got str", "verdict")
    # By value, since a comparison of numpy's numbers returns `numpy.bool`.
    return Verdict(float(value) if value in (True, False) else value)
