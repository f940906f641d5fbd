"""Checks on the text of a response."""

import re
from typing import Any, Unpack

lazy from pydantic import TypeAdapter
lazy from pydantic_core import ValidationError, from_json

from ldai._evaluation.criterion import Criterion
from ldai._evaluation.results import Verdict
from ldai._messages.sample import Sample
from ldai._messages.sections import check_answer
from ldai._regex import TimeLimitedPattern
from ldai._values import format_validation_error
from ldai.checks._base import CheckOptions, build_verdict, reject_empty
from ldai.errors import MisuseError, RunError


class _AnswerCheck(Criterion, abstract=True):
    """Compares the output with `text`, or else with the sample's expected answers."""

    variable_names = frozenset[str]()

    def __init__(
        self, text: str | None = None, *, ignore_case: bool = False, **options: Unpack[CheckOptions]
    ) -> None:
        super().__init__(**options)
        if not isinstance(text, str | None):
            raise MisuseError(f"text must be a str or None, got {type(text).__name__}")
        self._text = text
        self._ignore_case = ignore_case

    def validate_sample(self, sample: Sample) -> None:
        """Raise a `config` failure if there is nothing to compare the output with."""
        if not self._get_answers(sample):
            raise RunError(f"{self.key} needs text, or a sample with an expected answer", "config")

    def _get_answers(self, sample: Sample) -> tuple[str, ...]:
        return sample.answers if self._text is None else (self._text,)

    def _get_comparable_texts(self, sample: Sample) -> tuple[str, list[str]]:
        """Return the output and the answers, case-folded if `ignore_case` is set."""
        self.validate_sample(sample)
        check_answer(sample)
        fold = str.casefold if self._ignore_case else str
        return fold(sample.output), [fold(answer) for answer in self._get_answers(sample)]


class Equals(_AnswerCheck):
    """Passes if the output is exactly `text` or, with no text, any of the expected answers.

    Example:
        Equals(ignore_case=True).evaluate("Who?", "a. stone", expected=["Ada Stone", "A. Stone"])
    """

    def check(self, sample: Sample) -> Verdict:
        """Score 1 if the output is one of the answers."""
        output, answers = self._get_comparable_texts(sample)
        return build_verdict(
            output in answers, f"The output is not {_format_alternatives(answers)}."
        )

    def fingerprint(self) -> str:
        """Return the check's settings, by which stored results are reused."""
        return repr(("Equals", self._text, self._ignore_case))


class Contains(_AnswerCheck):
    """Passes if the output contains `text` or, with no text, any of the expected answers.

    Example:
        Contains("30 days", ignore_case=True).evaluate("Refunds?", "Within 30 days.")
    """

    def __init__(
        self, text: str | None = None, *, ignore_case: bool = False, **options: Unpack[CheckOptions]
    ) -> None:
        super().__init__(text, ignore_case=ignore_case, **options)
        reject_empty("text", text)

    def check(self, sample: Sample) -> Verdict:
        """Score 1 if one of the answers is in the output."""
        output, answers = self._get_comparable_texts(sample)
        is_match = any(answer in output for answer in answers)
        return build_verdict(is_match, f"The output lacks {_format_alternatives(answers)}.")

    def fingerprint(self) -> str:
        """Return the check's settings, by which stored results are reused."""
        return repr(("Contains", self._text, self._ignore_case))

    def _get_answers(self, sample: Sample) -> tuple[str, ...]:
        if self._text is not None:
            return (self._text,)
        # A blank cell in a data set is no answer, and nearly every output would contain it.
        return tuple(answer for answer in sample.answers if answer.strip())


def _format_alternatives(answers: list[str]) -> str:
    return " or ".join(repr(answer[:200]) for answer in answers[:5]) + " or …" * (len(answers) > 5)


class Matches(Criterion):
    """Passes if a regular expression matches somewhere in the output.

    Args:
        pattern: Text in the syntax of `re`, or a pattern that `re` has compiled.
        timeout: The seconds of CPU time that a search may take. Past that, there is no score.

    Example:
        Matches("ORD-[0-9]{6}").evaluate("My order?", "It is ORD-123456.")
    """

    variable_names = frozenset[str]()

    def __init__(
        self,
        pattern: str | re.Pattern[str],
        *,
        timeout: float = 1.0,
        **options: Unpack[CheckOptions],
    ) -> None:
        super().__init__(**options)
        if not timeout > 0:
            raise MisuseError(f"timeout must be > 0 seconds, got {timeout!r}")
        try:
            self._pattern = TimeLimitedPattern(pattern)
        except ValueError as error:
            raise MisuseError(f"the pattern {pattern!r:.200} is invalid: {error}") from None
        reject_empty("pattern", self._pattern.text)
        self._timeout = timeout

    def check(self, sample: Sample) -> Verdict:
        """Score 1 if the pattern matches."""
        check_answer(sample)
        try:
            is_match = self._pattern.matches(sample.output, self._timeout)
        except TimeoutError:
            message = f"the pattern took more than {self._timeout:g} s on this output"
            raise RunError(message, "timeout") from None
        return build_verdict(is_match, f"Nothing matches {self._pattern.text!r}.")

    def fingerprint(self) -> str:
        """Return the check's settings, by which stored results are reused."""
        return repr(("Matches", self._pattern.text, self._pattern.flags))


class ValidJson(Criterion):
    """Passes if the output is JSON and, if a pydantic `model` is given, fits it.

    Example:
        ValidJson(Order).evaluate("Order a pen.", '{"item": "pen"}')
    """

    variable_names = frozenset[str]()

    def __init__(self, model: type[Any] | None = None, **options: Unpack[CheckOptions]) -> None:
        super().__init__(**options)
        self._adapter = None if model is None else TypeAdapter(model)

    def check(self, sample: Sample) -> Verdict:
        """Score 1 if the output parses and fits, and otherwise describe the error."""
        check_answer(sample)
        text = sample.output.encode(errors="surrogatepass")
        try:
            from_json(text, allow_inf_nan=False)
            if self._adapter:
                self._adapter.validate_json(text)
        except ValidationError as error:
            return Verdict(0.0, format_validation_error(error))
        except ValueError as error:
            return Verdict(0.0, str(error))
        return Verdict(1.0)

    def fingerprint(self) -> str | None:
        """Describe the model's rules, or return `None` if it runs code, such as a validator."""
        rules = repr(self._adapter and self._adapter.core_schema)
        if re.search(r"'function-|'(post|custom)_init': (?!False)", rules):
            return None
        # Omit memory addresses, which differ from one process to the next.
        addresses = r" at 0x\w+|:\d{9,}(?=['\[\],])"
        return "ValidJson " + re.sub(addresses, "", rules)
