"""Criteria that need no model. A failed check scores 0; one that could not run has no score."""

import ldai._install  # noqa: F401
from ldai.checks._function import criterion
from ldai.checks._text import Contains, Equals, Matches, ValidJson
from ldai.checks._tools import CallsTools
from ldai.checks._workspace import FileContains, FileExists, RunCommand

__all__ = [
    "CallsTools",
    "Contains",
    "Equals",
    "FileContains",
    "FileExists",
    "Matches",
    "RunCommand",
    "ValidJson",
    "criterion",
]
