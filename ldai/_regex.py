"""Regular expressions that have a time limit, and let other threads run while they search.

Python's `re` offers neither, and a pattern that backtracks can freeze a process for hours.
"""

import re

lazy import regex

MAX_PATTERN_SIZE = 100_000

# The two packages give their flags different numbers.
_FLAG_NAMES = ("ASCII", "IGNORECASE", "MULTILINE", "DOTALL", "VERBOSE")
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\]){0,1000}\]|\{(\d+)(?:,\d*)?\}|.", re.DOTALL)
# An escape such as `\p{L}`, or else a brace that starts no quantifier.
_ESCAPE_OR_BRACE = re.compile(r"\\[NpP]\{[^}]{0,100}\}|\\.|(\{)(?!(?:\d++,?|,)\d*+\})", re.DOTALL)


class TimeLimitedPattern:
    """A compiled pattern. One that is malformed or too large raises `ValueError`."""

    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        self.text = pattern if isinstance(pattern, str) else pattern.pattern
        re_flags = getattr(pattern, "flags", 0)
        self.flags = [name for name in _FLAG_NAMES if re_flags & re.RegexFlag[name]]
        if _is_too_large(self.text):
            raise ValueError(f"its quantifiers expand to more than {MAX_PATTERN_SIZE:,} elements")
        try:
            flags = sum(getattr(regex, name) for name in self.flags)
            self._compiled = regex.compile(_escape_literal_braces(self.text), flags)
        except (regex.error, RecursionError) as error:
            raise ValueError(str(error)) from None

    def matches(self, text: str, timeout: float) -> bool:
        """Search `text`. Raises `TimeoutError` after `timeout` seconds of CPU time."""
        # A negative timeout would mean none at all.
        return self._compiled.search(text, concurrent=True, timeout=max(timeout, 0)) is not None


def _escape_literal_braces(pattern: str) -> str:
    """Escape the braces that are literals to `re`. To `regex`, `a{s}` is a fuzzy match."""
    return _ESCAPE_OR_BRACE.sub(lambda match: r"\{" if match[1] else match[0], pattern)


def _is_too_large(pattern: str) -> bool:
    """Whether compiling would take too much memory, since `regex` unrolls required repetitions."""
    sizes = [0]  # Of each group that is still open.
    last = 0  # The size of the operand of the next quantifier.
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            sizes.append(0)
        elif token[0] == ")" and len(sizes) > 1:
            last = sizes.pop()
            sizes[-1] += last
        elif token[0] == "+" or token[1]:
            sizes[-1] += last * int((token[1] or "1")[:10])
        else:
            last = 1
            sizes[-1] += 1
        if sizes[-1] > MAX_PATTERN_SIZE:
            return True
    return False
