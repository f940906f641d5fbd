"""Stores live judgments with their conversations, for `ldai report`. Needs the `journal` extra."""

from ldai.errors import build_missing_extra_error

try:
    from ldai.journal._journal import Journal, JournalStats
    from ldai.journal._reading import StoredJudge, StoredResponse
except ModuleNotFoundError as error:
    raise build_missing_extra_error("journal", "ldai.journal") from error

__all__ = ["Journal", "JournalStats", "StoredJudge", "StoredResponse"]
