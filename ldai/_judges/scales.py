"""A judge's scale: its JSON Schema, its instruction in the prompt, and how an answer is scored."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ldai._evaluation.results import parse_number, parse_score
from ldai.errors import RunError

type ScaleSpec = Sequence[float] | Mapping[str, float | None] | str
"""A range such as `[1, 5]`, `[1, 5, 0.5]` or `"1:5"`, or labels such as `{"yes": 1, "no": 0}`."""

REASONING_DESCRIPTION = "A short explanation of the score."
MAX_CHOICES = 101
"""The maximum number of labels. A range with more levels is not sent as an enum."""

_MAX_MAGNITUDE = 1e6
_NUMBER = re.compile(r"(?<![\w.])(-?(?:\d++(?:\.\d++)?|\.\d++))(\s?(?:%|/\s?\d|out of))?")


class Scale(ABC):
    """The set of answers that a judge's model chooses from."""

    @abstractmethod
    def __str__(self) -> str:
        """Describe the answers, as the end of "the score must be ..."."""

    @cached_property
    def instruction(self) -> str | None:
        """The sentence that is appended to the rubric, or `None` if the schema is sufficient."""
        return f"The score must be {self}."

    def build_schema(self, reasoning_name: str = "reasoning") -> dict[str, Any]:
        """Return a verdict's JSON Schema. It is a new object each time, since runners mutate it."""
        properties = {
            reasoning_name: {"type": "string", "description": REASONING_DESCRIPTION},
            **self._build_properties(),
        }
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }

    @abstractmethod
    def parse_answer(self, answer: object) -> tuple[float | None, float | str]:
        """Return the score (`None` if not applicable) and the value, or raise `RunError`."""

    @abstractmethod
    def to_json(self) -> Any:
        """Return the scale as a flag declares it."""

    @abstractmethod
    def mentions_another(self, text: str, value: float | str) -> bool:
        """Return whether `text` contains a possible answer other than `value`."""

    @abstractmethod
    def _build_properties(self) -> dict[str, Any]: ...

    def _build_error(self, answer: object, hint: str = "") -> RunError:
        return RunError(f"the score must be {self}, got {answer!r:.80}{hint}", "verdict")


@dataclass(frozen=True)
class RangeScale(Scale):
    """The numbers from `low` to `high` in increments of `step`, or all of them if it is 0."""

    low: float
    high: float
    step: float = 1

    def __str__(self) -> str:
        if self._is_integer:
            return f"a whole number from {self.low} to {self.high}"
        steps = f" in steps of {self.step:g}" if self.step else ""
        return f"a number from {self.low:g} to {self.high:g}{steps}"

    def parse_answer(self, answer: object) -> tuple[float, float]:
        """Return the answer normalized to the range from 0 to 1, and the answer."""
        level: Any = parse_number(answer)
        is_in_range = _is_number(level) and self.low <= level <= self.high
        if not (is_in_range and _is_multiple(level - self.low, self.step)):
            raise self._build_error(answer)
        level = round(level) if self._is_integer else level
        score = (level - self.low) / (self.high - self.low)
        # Decimal levels are inexact: unrounded, 3.4 on 1 to 5 could miss a threshold of 0.6.
        return score if level == round(level) else round(score, 12), level

    def to_json(self) -> Any:
        """Return the bounds, followed by the step unless it is 1."""
        return [self.low, self.high] if self._is_integer else [self.low, self.high, self.step]

    def mentions_another(self, text: str, value: float | str) -> bool:
        """Return whether `text` contains a ratio, or another number in the range."""
        return any(
            match[2] or (self.low <= (number := float(match[1])) <= self.high and number != value)
            for match in _NUMBER.finditer(text)
        )

    @property
    def _is_integer(self) -> bool:
        return self.step == 1 and isinstance(self.low, int)

    def _build_properties(self) -> dict[str, Any]:
        # The description states the bounds, because several vendors reject `minimum` and `maximum`.
        kind = "integer" if self._is_integer else "number"
        schema: dict[str, Any] = {"type": kind, "description": f"{str(self).capitalize()}."}
        if self.step and (count := round((self.high - self.low) / self.step) + 1) <= MAX_CHOICES:
            schema["enum"] = [round(self.low + index * self.step, 10) for index in range(count)]
        return {"score": schema}


@dataclass(frozen=True)
class UnitScale(RangeScale):
    """Any number from 0 to 1: the default."""

    low: float = 0
    high: float = 1
    step: float = 0
    instruction = None

    def parse_answer(self, answer: object) -> tuple[float, float]:
        """Return the number twice, since it is its own score."""
        try:
            score = parse_score(answer)
        except ValueError:
            hint = ". If the rubric uses another range, declare its scale"
            raise self._build_error(answer, hint) from None
        return score, score

    def to_json(self) -> Any:
        """Return `None`, since the default needs no declaration."""
        return None

    def _build_properties(self) -> dict[str, Any]:
        return {"score": {"type": "number", "description": "A number from 0 to 1."}}


@dataclass(frozen=True)
class ReportedScale(UnitScale):
    """The range that the model reports with each verdict, for a rubric with no clear range."""

    def __str__(self) -> str:
        return "a number in the range that the model reports"

    def resolve(self, verdict: dict[str, Any]) -> Scale:
        """Remove the range from `verdict` and return it. Without one, a score must be below 1."""
        bounds: Any = [parse_number(verdict.pop(name, None)) for name in ("scale_min", "scale_max")]
        if all(map(_is_number, bounds)) and bounds[0] < bounds[1]:
            return RangeScale(bounds[0], bounds[1], 0)
        score: Any = parse_number(verdict["score"])
        if bounds == [None, None] and _is_number(score) and score < 1:
            return UNIT_SCALE
        raise RunError(
            f"the score {verdict['score']!r:.40} is ambiguous: the rubric's range is unclear, and "
            f"the reply's scale_min and scale_max are {bounds!r:.80}. Declare the judge's scale",
            "verdict",
        )

    def to_json(self) -> Any:
        """Return the name of this scale in a fingerprint. A flag cannot declare it."""
        return "reported"

    def _build_properties(self) -> dict[str, Any]:
        bound = "The {} score that the rubric allows, or {} if the rubric gives no range."
        descriptions = {
            "scale_min": bound.format("smallest", 0),
            "scale_max": bound.format("largest", 1),
            "score": "A number from scale_min to scale_max.",
        }
        return {n: {"type": "number", "description": text} for n, text in descriptions.items()}


@dataclass(frozen=True)
class LabelScale(Scale):
    """Labels, each with its score. `None` means not applicable."""

    labels: tuple[tuple[str, float | None], ...]

    def __str__(self) -> str:
        return "one of " + ", ".join(json.dumps(n, ensure_ascii=False) for n, _ in self.labels)

    def parse_answer(self, answer: object) -> tuple[float | None, str]:
        """Return the label's score, and the label in the scale's letter case."""
        normalized = str(answer).strip().casefold() if isinstance(answer, (str, int)) else None
        for label, score in self.labels:
            if label.casefold() == normalized:
                return score, label
        raise self._build_error(answer)

    def to_json(self) -> dict[str, float | None]:
        """Return each label's score."""
        return dict(self.labels)

    def mentions_another(self, text: str, value: float | str) -> bool:
        """Return whether `text` contains another label."""
        # Longest first, so that "not relevant" does not also match "relevant".
        labels = sorted((label for label, _ in self.labels), key=len, reverse=True)
        matches = re.finditer(rf"(?<!\w)(?:{'|'.join(map(re.escape, labels))})(?!\w)", text, re.I)
        return any(match[0].casefold() != str(value).casefold() for match in matches)

    def _build_properties(self) -> dict[str, Any]:
        labels = [label for label, _ in self.labels]
        return {"score": {"type": "string", "description": f"It is {self}.", "enum": labels}}


UNIT_SCALE = UnitScale()
REPORTED_SCALE = ReportedScale()


def parse_scale(spec: object) -> Scale:
    """Parse a `ScaleSpec`.

    Raises:
        ValueError: `spec` is not a valid range or mapping of labels.
    """
    if isinstance(spec, str):
        with suppress(ValueError, RecursionError):
            spec = json.loads(f"[{spec.replace(':', ',')}]" if spec[:1] not in "[{" else spec)
    if isinstance(spec, Mapping):
        return _parse_labels(spec)
    if isinstance(spec, (list, tuple)) and len(spec) in (2, 3) and all(map(_is_number, spec)):
        low, high, step = (int(n) if n == int(n) else n for n in (*spec, 1)[:3])
        if low < high and 0 <= step <= high - low and _is_multiple(high - low, step):
            return RangeScale(low, high, step)
    raise ValueError(
        "scale must be [low, high] or [low, high, step], such as [1, 5], where the step divides "
        f'the range, or labels such as {{"yes": 1, "no": 0}}, got {spec!r:.100}'
    )


def _parse_labels(spec: Mapping[Any, Any]) -> LabelScale:
    error = None
    if not all(isinstance(label, str) and label.strip() for label in spec):
        error = "must be non-empty strings"
    elif sum(score is not None for score in spec.values()) < 2 or len(spec) > MAX_CHOICES:
        error = f"must number at most {MAX_CHOICES}, and at least 2 must have a score"
    elif len({label.strip().casefold() for label in spec}) < len(spec):
        error = "must differ by more than letter case"
    elif not all(
        score is None or (_is_number(score) and 0 <= score <= 1) for score in spec.values()
    ):
        error = "must each map to a score from 0 to 1, or to None"
    if error:
        raise ValueError(f"the labels of a scale {error}, got {dict(spec)!r:.100}")
    return LabelScale(tuple((n.strip(), None if s is None else float(s)) for n, s in spec.items()))


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, (int, float)) and not isinstance(value, bool)
    return is_real and abs(value) <= _MAX_MAGNITUDE


def _is_multiple(value: float, step: float) -> bool:
    return not step or abs(math.remainder(value, step)) < 1e-9
