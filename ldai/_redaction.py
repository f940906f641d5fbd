"""Wraps a client's `redact=` function, and finds the function that applies to a given text."""

import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import reduce

from ldai.errors import MisuseError, RunError

type Redactor = Callable[[str], str]

_open_redactors: weakref.WeakKeyDictionary[ClientRedactor, Redactor] = weakref.WeakKeyDictionary()

submitted_redactor: ContextVar[Redactor | None] = ContextVar("submitted_redactor", default=None)
"""The function that applied when the current sample was queued. Its client may be closed now."""


class ClientRedactor:
    """An application's redaction function. Any failure is a `RunError` that quotes no text."""

    def __init__(self, function: Redactor) -> None:
        if not callable(function):
            raise MisuseError(
                f"redact must be a function from str to str, got {type(function).__name__}"
            )
        self._function = _open_redactors[self] = function

    def __call__(self, text: str) -> str:
        try:
            redacted: object = self._function(text)
        except Exception as error:
            failure = f"raised {type(error).__name__}"
        else:
            if isinstance(redacted, str):
                return redacted
            failure = f"returned {type(redacted).__name__} instead of str"
        # Raised outside the handler, so it has no link to an exception that may quote the text.
        raise RunError(f"the redact function {failure}, so nothing was sent", "config")

    def close(self) -> None:
        """Stop applying this function to text that belongs to no client."""
        _open_redactors.pop(self, None)


def get_process_redactor() -> Redactor | None:
    """Return the functions of all open clients as one, for text that belongs to no client."""
    if redact := submitted_redactor.get():
        return redact
    by_function = {id(function): redactor for redactor, function in _open_redactors.items()}
    return _compose(list(by_function.values()))


def find_redactor(owners: Iterable[object]) -> Redactor | None:
    """Return the function of the clients that created `owners`, such as trackers and judges.

    If none of them came from a client, return `get_process_redactor()`.
    """
    redactors: list[Redactor] = []
    has_client = False
    for owner in owners:
        if hasattr(owner, "redact"):
            has_client = True
            if owner.redact is not None and owner.redact not in redactors:
                redactors.append(owner.redact)
    return _compose(redactors) if has_client else get_process_redactor()


def _compose(redactors: list[Redactor]) -> Redactor | None:
    if len(redactors) <= 1:
        return redactors[0] if redactors else None
    return lambda text: reduce(lambda redacted, redact: redact(redacted), redactors, text)
