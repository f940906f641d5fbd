"""The exceptions that ldai raises."""

from typing import Any

import ldai._install  # noqa: F401
from ldai.models import Cause, JudgeResult, TokenUsage


class LDAIError(Exception):
    """The base class of every ldai exception."""


class MisuseError(LDAIError, RuntimeError):
    """The calling code is incorrect. This is never converted to a failed result."""


class RouteError(LDAIError, ValueError):
    """A route named in code or the environment is unknown or lacks a setting."""


class DataError(LDAIError, ValueError):
    """A data set, suite, flags file or results file is invalid. The message gives the location."""


class RunError(LDAIError):
    """A model run or a check could not finish.

    The message can quote users' text, so log `cause` and `status` instead. `tokens` is the usage
    of the failed run. `tracker` is set when a managed model or agent recorded the failure.
    """

    def __init__(
        self,
        message: str,
        cause: Cause = "runner",
        *,
        status: int | None = None,
        tokens: TokenUsage | None = None,
    ) -> None:
        super().__init__(message)
        self.cause: Cause = cause
        self.status = status
        self.tokens = tokens
        self.tracker: Any = None

    def __reduce__(self) -> tuple[object, ...]:
        # Task queues pickle exceptions, and a tracker holds the live client.
        return type(self), self.args, {**vars(self), "tracker": None}


class NoRunnerError(RunError):
    """No runner could be built for a config. The `create_` methods then return `None`."""


class ToolError(LDAIError):
    """Raise this in a tool to send the error message to the model.

    For any other exception the model receives only the type, since the message may hold secrets.
    """


class EvaluationError(LDAIError):
    """A criterion failed in a strict Evaluator. `results` holds every criterion's result."""

    def __init__(self, results: list[JudgeResult]) -> None:
        super().__init__(results)
        self.results = results

    def __str__(self) -> str:
        # Tracebacks get logged, so the error messages, which can quote judged text, stay out.
        failed = [f"{r.judge_config_key} ({r.error_kind})" for r in self.results if r.error_kind]
        return f"{len(failed)} of {len(self.results)} criteria failed: {', '.join(failed)}"

    def __repr__(self) -> str:
        return f"EvaluationError({str(self)!r})"


def format_error(error: BaseException) -> str:
    """Format an exception for a result's `error_message`."""
    if isinstance(error, RunError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def get_error_tokens(error: BaseException) -> TokenUsage | None:
    """Return the token usage of a failed run, if `error` records it."""
    return error.tokens if isinstance(error, RunError) else None


def build_missing_extra_error(extra: str, feature: str) -> ImportError:
    """Build the error that names the `extra` that `feature` requires, and how to install it."""
    return ImportError(
        f"{feature} needs the '{extra}' extra. In a clone of ldai, run: pip install '.[{extra}]' "
        f"(or pip install 'ldai-sdk[{extra}] @ git+URL')"
    )
