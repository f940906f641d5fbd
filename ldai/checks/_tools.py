"""The trajectory check: compares a conversation's tool calls with the expected ones."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, Unpack

from ldai._evaluation.criterion import Criterion
from ldai._evaluation.results import Verdict
from ldai._json import to_data, to_json
from ldai._messages.sample import Sample, read_tool_calls
from ldai._values import to_list
from ldai.checks._base import CheckOptions
from ldai.errors import MisuseError, RunError
from ldai.models import ToolCall

type ArgumentMatch = Literal["ignore", "subset", "exact"]


class CallsTools(Criterion):
    """Passes if each expected call matches a separate tool call of the conversation.

    Other calls are allowed, unless `forbid` or `max_calls` excludes them. With neither `names`
    nor `calls`, it uses the sample's `expected_tools`, where an empty list allows no call.

    Args:
        names: The expected tools' names. A name listed twice must be called twice.
        ordered: Whether the expected calls must occur in their order.
        calls: The expected calls with their arguments. `arguments=None` matches any.
        arguments: `"subset"` allows additional keys at any depth, `"exact"` allows none, and
            `"ignore"` compares only names.
        forbid: The names of tools that must not be called.
        max_calls: The maximum number of calls of all tools together.

    Raises:
        MisuseError: If an argument is invalid or empty.

    Example:
        CallsTools(calls=[ToolCall("refund", {"order": 7})], forbid=["delete_account"])
    """

    variable_names = frozenset[str]()

    def __init__(
        self,
        names: str | Iterable[str] | None = None,
        ordered: bool = False,
        *,
        calls: Iterable[ToolCall] | None = None,
        arguments: ArgumentMatch = "subset",
        forbid: str | Iterable[str] = (),
        max_calls: int | None = None,
        **options: Unpack[CheckOptions],
    ) -> None:
        super().__init__(**options)
        if names is not None and calls is not None:
            raise MisuseError("CallsTools takes names or calls, not both")
        if arguments not in ("ignore", "subset", "exact"):
            raise MisuseError(f"arguments must be ignore, subset or exact, got {arguments!r}")
        if max_calls is not None and (type(max_calls) is not int or max_calls < 0):
            raise MisuseError(f"max_calls must be an integer >= 0, got {max_calls!r}")
        self._names = None if names is None else _validate_names("names", names)
        calls = calls if self._names is None else map(ToolCall, self._names)
        self._calls = None if calls is None else _normalize_calls(read_tool_calls(calls, "calls"))
        if self._calls == []:
            raise MisuseError("names or calls is empty; to allow no call, pass max_calls=0")
        self._ordered = ordered
        self._arguments = arguments
        self._forbid = _validate_names("forbid", forbid)
        self._max_calls = max_calls

    def validate_sample(self, sample: Sample) -> None:
        """Raise a `config` failure if there is nothing to check the sample's calls against."""
        has_limits = self._forbid or self._max_calls is not None
        if self._calls is None and sample.expected_tools is None and not has_limits:
            raise RunError(f"{self.key} needs names, calls, or a sample's expected_tools", "config")

    def check(self, sample: Sample) -> Verdict:
        """Score 1 if the calls match. Otherwise the reasoning names the first difference."""
        self.validate_sample(sample)
        expected, max_calls = self._calls, self._max_calls
        if expected is None and sample.expected_tools is not None:
            expected = _normalize_calls(sample.expected_tools)
            max_calls = max_calls if expected else 0
        actual = _normalize_calls(sample.tool_calls)
        difference = self._find_disallowed_call(actual, max_calls)
        difference = difference or self._find_mismatch(expected or [], actual)
        if difference is None:
            return Verdict(1.0)
        names = ", ".join(call.name for call in actual) or "none"
        return Verdict(0.0, f"{difference} The calls were: {names:.500}.")

    def fingerprint(self) -> str:
        """Return the check's settings, by which stored results are reused."""
        if self._names and not self._forbid and self._max_calls is None:
            return repr(("CallsTools", self._names, self._ordered))
        calls = [(call.name, call.arguments) for call in self._calls or ()]
        settings = (calls, self._ordered, self._arguments, self._forbid, self._max_calls)
        return repr(("CallsTools", *settings))

    def _find_disallowed_call(self, actual: list[ToolCall], max_calls: int | None) -> str | None:
        for index, call in enumerate(actual):
            if call.name in self._forbid:
                return f"Call {index + 1}, {_format_call(call)}, is forbidden."
            if index == max_calls:
                return f"Call {index + 1}, {_format_call(call)}, exceeds the limit of {max_calls}."
        return None

    def _find_mismatch(self, expected: list[ToolCall], actual: list[ToolCall]) -> str | None:
        indices_by_name = defaultdict(list)
        for index, call in enumerate(actual):
            indices_by_name[call.name].append(index)

        @cache
        def list_matches(expected_index: int) -> list[int]:
            call = expected[expected_index]
            indices = indices_by_name[call.name]
            if self._arguments == "ignore" or call.arguments is None:
                return indices
            is_exact = self._arguments == "exact"
            return [
                i
                for i in indices
                if _matches_value(call.arguments, actual[i].arguments or {}, is_exact)
            ]

        assignment: dict[int, int] = {}
        missing = [i for i in range(len(expected)) if not _assign_call(i, list_matches, assignment)]
        if missing:
            call = expected[missing[0]]
            for i in indices_by_name[call.name]:
                if i not in assignment:
                    formatted = _format_call(actual[i]), _format_call(call)
                    return (
                        f"Call {i + 1}, {formatted[0]}, differs from the expected {formatted[1]}."
                    )
            calls = dict.fromkeys(_format_call(expected[i]) for i in missing)
            return f"A call is missing for: {', '.join(calls):.500}."
        previous = -1
        for index in range(len(expected) if self._ordered else 0):
            previous = next((i for i in list_matches(index) if i > previous), -1)
            if previous < 0:
                later, earlier = _format_call(expected[index]), _format_call(expected[index - 1])
                return f"The order is wrong: {later} does not follow {earlier}."
        return None


def _assign_call(
    start: int, list_matches: Callable[[int], list[int]], assignment: dict[int, int]
) -> bool:
    """Extend a bipartite matching to the expected call `start`, by an augmenting path.

    `assignment` maps the index of an actual call to that of the expected call which it satisfies.
    """
    parents: dict[int, int | None] = {}
    queue: list[tuple[int, int | None]] = [(start, None)]
    for expected_index, parent in queue:
        for index in list_matches(expected_index):
            if index in parents:
                continue
            parents[index] = parent
            if index in assignment:
                queue.append((assignment[index], index))
                continue
            while (previous := parents[index]) is not None:
                assignment[index], index = assignment[previous], previous
            assignment[index] = start
            return True
    return False


def _matches_value(expected: Any, actual: Any, is_exact: bool) -> bool:
    if isinstance(expected, dict) and isinstance(actual, dict):
        has_keys = (
            expected.keys() == actual.keys() if is_exact else expected.keys() <= actual.keys()
        )
        return has_keys and all(_matches_value(v, actual[k], is_exact) for k, v in expected.items())
    if isinstance(expected, list) and isinstance(actual, list):
        pairs = zip(expected, actual, strict=False)
        return len(expected) == len(actual) and all(
            _matches_value(*pair, is_exact) for pair in pairs
        )
    return bool(expected == actual) and isinstance(expected, bool) == isinstance(actual, bool)


def _normalize_calls(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Convert arguments to JSON values. Malformed JSON stays a string, so it matches no object."""
    normalized = []
    for call in calls:
        arguments = to_data(call.arguments)
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments or "{}")
        normalized.append(ToolCall(call.name, arguments))
    return normalized


def _validate_names(parameter: str, names: str | Iterable[str]) -> list[str]:
    items = to_list(names)
    if not all(isinstance(name, str) and name.strip() for name in items):
        raise MisuseError(f"{parameter} must contain names of tools, got {items!r:.200}")
    return items


def _format_call(call: ToolCall) -> str:
    return call.name if call.arguments is None else f"{call.name}({to_json(call.arguments):.200})"
