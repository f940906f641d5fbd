"""Generates the responses of a run that does not judge the data set's own."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from ldai._concurrency.call_context import Priority, get_call_context, run_with_deadline
from ldai._concurrency.event_loop import LoopCall, call_async, call_blocking, is_async, wrap_future
from ldai._evaluation.protocols import PlannedCall
from ldai._json import to_data
from ldai._messages.sample import Input, Sample, get_prompt_messages
from ldai._messages.sections import check_answer
from ldai._messages.types import iter_media
from ldai._values import copy_json, drop_none, get_signature
from ldai.batch._data.cells import to_json_value
from ldai.batch._data.rows import Row
from ldai.batch._hashes import hash_values
from ldai.batch._records import Generation
from ldai.batch._runner.cache_keys import hash_input
from ldai.batch._runner.prices import PriceTable
from ldai.errors import DataError, RunError, format_error, get_error_tokens
from ldai.models import LDAIMetrics, TokenUsage
lazy from ldai._messages.parsing import is_response, is_runner_result

TYPICAL_RESPONSE_TOKENS = 300
"""The length that an estimate assumes for a response that has not been generated."""

_RESULT_KEYS = ("output", "documents", "tool_calls", "tokens", "model")


@dataclass(frozen=True)
class GenerationRequest:
    """How to generate the response to one row.

    Attributes:
        call: A sync or async function without arguments that returns what a task may return.
        history: What the candidate is sent, which is also the input that the judges see.
        fingerprint: Changes whenever the response could. With `None`, it is never reused.
        planned_call: The model call that it makes, if that is known.
    """

    call: Callable[[], Any]
    history: Input
    fingerprint: str | None = None
    planned_call: PlannedCall | None = None


class ResponseGenerator(ABC):
    """A candidate, which generates a response for each row.

    Attributes:
        model: The model that it calls, as `ROUTE:NAME`, if that is known.
        returns_evidence: Whether its responses can include documents and tool calls.
        is_reusable: Whether its requests have fingerprints.
    """

    model: str | None = None
    returns_evidence = False
    is_reusable = False

    @abstractmethod
    def build_request(self, row: Row) -> GenerationRequest:
        """Build the row's request without calling anything, or raise `DataError`."""


type Task = Callable[..., Any] | ResponseGenerator
type Tasks = Task | Mapping[str, Task]
"""A function that returns the response to a row, or several such functions by name."""


def build_generators(tasks: Tasks | None) -> dict[str, ResponseGenerator]:
    """Return a generator for each task, by name."""
    if tasks is None:
        return {}
    if not isinstance(tasks, Mapping):
        name = getattr(tasks, "__name__", "")
        tasks = {name if name.isidentifier() else "task": tasks}
    if not tasks or not all(isinstance(name, str) and name for name in tasks):
        raise DataError(
            f"task must be a function, or a dict of names and functions; got the keys {[*tasks]}"
        )
    return {
        name: task if isinstance(task, ResponseGenerator) else _FunctionGenerator(name, task)
        for name, task in tasks.items()
    }


def get_function_fingerprint(function: object) -> Any:
    """Return the value or result of a function's `fingerprint`, the version of its code."""
    fingerprint = getattr(function, "fingerprint", None)
    return fingerprint() if callable(fingerprint) else fingerprint


class _FunctionGenerator(ResponseGenerator):
    """An application's function. Parameters are filled by name, and the first with the input."""

    returns_evidence = True

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise DataError(f"the task {name!r} must be a function, not {type(function).__name__}")
        self._name, self._function = name, function
        self._fingerprint = get_function_fingerprint(function)
        self.is_reusable = bool(self._fingerprint)
        try:
            self._parameters = list(get_signature(function).parameters.values())
        except ValueError:  # Some built-in functions have no signature.
            self._parameters = [inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY)]
        if not self._parameters:
            raise DataError(f"the task {name!r} must take the input as its first argument")

    def build_request(self, row: Row) -> GenerationRequest:
        task_input = row.input if row.messages is None else list(row.messages)
        values = {**row.columns, "input": task_input, "documents": list(row.documents), "row": row}
        values[row.names.get("input", "input")] = task_input
        first, *others = self._parameters
        args, kwargs = [values.get(first.name, task_input)], {}
        if first.kind is first.KEYWORD_ONLY:
            kwargs[first.name] = args.pop()
        for parameter in others:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.name in values:
                kwargs[parameter.name] = values[parameter.name]
            elif parameter.default is parameter.empty:
                raise DataError(f"{self._name} takes {parameter.name!r}, which is not a column")
        history = row.history if isinstance(row.history, str) else get_prompt_messages(row.history)
        fingerprint = self._fingerprint and hash_values(
            [self._name, self._fingerprint, args, kwargs, hash_input(row), row.documents]
        )
        return GenerationRequest(
            _bind_arguments(self._function, args, kwargs), history, fingerprint or None
        )


def _bind_arguments(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    def call() -> Any:
        # A task that appends to its conversation must not change the next trial's.
        return function(
            *map(_copy_argument, args), **{k: _copy_argument(v) for k, v in kwargs.items()}
        )

    async def call_and_await() -> Any:
        return await call()

    return call_and_await if is_async(function) else call


def _copy_argument(value: Any) -> Any:
    return copy_json(value) if isinstance(value, list | dict) else value


class GenerationResult(NamedTuple):
    """A generated response, and the extra `columns` that its task returned."""

    sample: Sample
    generation: Generation
    columns: Mapping[str, Any] = frozendict()
    error: RunError | None = None


def build_sample(row: Row, history: Input, output: Any, **fields: Any) -> Sample:
    """Return the sample for a generated response. `fields` override those of the row."""
    defaults: dict[str, Any] = {
        "expected": row.expected,
        "expected_tools": row.expected_tools,
        "documents": row.documents or (() if row.has_documents else None),
        "variables": row.get_sample_variables(),
    }
    return Sample(history, output, **defaults | drop_none(**fields))


async def generate_response(
    request: GenerationRequest,
    row: Row,
    generation: Generation,
    timeout: float,
    prices: PriceTable,
    loop: asyncio.AbstractEventLoop | None,
) -> GenerationResult:
    """Call the candidate, and add its usage and latency to `generation`. It never raises.

    An async candidate runs on `loop`, if one is given.
    """
    timer, tokens = _TimedCall(request.call, loop), None
    try:
        value, _ = await run_with_deadline(timer.run, timeout, Priority.BACKGROUND)
        fields = _parse_task_result(value)
        if any(isinstance(n, int) and n < 0 for n in get_usage_fields(fields["tokens"]).values()):
            raise RunError(f"a task's token counts must be >= 0, got {fields['tokens']!r:.200}")
        tokens = fields["tokens"]
        generation = replace(generation, model=str(fields["model"] or "") or generation.model)
        sample = build_sample(
            row,
            request.history,
            "" if fields["output"] is None else fields["output"],
            documents=fields["documents"],
            tool_calls=fields["tool_calls"],
        )
        if not sample.output.strip():
            raise RunError("the response is empty")
        if not any(iter_media([sample.response])):
            check_answer(sample)
        extras = {str(k): to_data(v) for k, v in fields.items() if k not in _RESULT_KEYS}
        columns = to_json_value(extras)  # Its limits keep the results file readable.
        result = GenerationResult(sample, generation, columns)
    except Exception as error:
        tokens = tokens or get_error_tokens(error)
        failure = RunError(
            format_error(error), error.cause if isinstance(error, RunError) else "runner"
        )
        sample = build_sample(row, request.history, "")
        result = GenerationResult(sample, replace(generation, failed=True), error=failure)
    generation = replace(
        result.generation,
        duration_ms=timer.duration_ms,
        cost_usd=prices.compute_call_cost(generation.model, tokens),
        **get_usage_fields(tokens),
    )
    return result._replace(generation=generation)


class _TimedCall:
    """Times a call on the thread or task that runs it, which excludes scheduling delays."""

    def __init__(self, call: Callable[[], Any], loop: asyncio.AbstractEventLoop | None) -> None:
        self.duration_ms: float | None = None
        self._call, self._loop = call, loop

    async def run(self) -> Any:
        if not is_async(self._call):
            return await call_async("task", self._call_blocking)
        if self._loop is None:
            return await self._call_async()
        loop_call = LoopCall(self._call_async, loop=self._loop)
        try:
            return await wrap_future(loop_call.future)
        finally:
            loop_call.cancel()

    async def _call_async(self) -> Any:
        with self._measure_duration():
            return await self._call()

    def _call_blocking(self) -> Any:
        with self._measure_duration():
            return call_blocking(self._call, async_method_name="run_async")

    @contextmanager
    def _measure_duration(self) -> Iterator[None]:
        deadline = get_call_context().deadline
        start_ms = deadline.get_active_ms()
        yield
        self.duration_ms = max(deadline.get_active_ms() - start_ms, 0)


def _parse_task_result(value: Any) -> dict[str, Any]:
    """Return every one of `_RESULT_KEYS`, and any other keys of a result that has an `output`."""
    keys = type(value).model_fields if isinstance(value, BaseModel) else value
    is_envelope = isinstance(keys, Mapping) and "output" in keys and not is_response(value)
    fields = dict.fromkeys(_RESULT_KEYS) | (dict(value) if is_envelope else {"output": value})
    output, tokens = fields["output"], fields["tokens"]
    if not isinstance(tokens, TokenUsage | None):
        raise RunError(f"a task's 'tokens' must be a TokenUsage, not {type(tokens).__name__}")
    if isinstance(output, str | None):
        return fields
    if is_runner_result(output):
        fields["tokens"] = tokens or output.metrics.tokens
    elif isinstance(output, BaseModel) and not is_response(output):  # A structured answer.
        fields["output"] = output.model_dump_json()
    else:
        fields["tokens"] = tokens or LDAIMetrics.from_response(output).tokens
    return fields


def get_usage_fields(tokens: TokenUsage | None) -> dict[str, Any]:
    """Return a token usage as the fields of a `Record` or `Generation`."""
    if tokens is None:
        return {}
    return {
        "input_tokens": int(tokens.input or 0),
        "output_tokens": int(tokens.output or 0),
        "cached_tokens": int(tokens.cached or 0),
        "cache_write_tokens": int(tokens.cache_write or 0),
        "service_tier": tokens.requests[-1].service_tier if tokens.requests else None,
    }
