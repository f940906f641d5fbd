"""The pytest plugin. Every test run loads it, so it imports the rest of ldai only on use."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

import ldai._install  # noqa: F401

# Not a lazy import: pytest reads every attribute of a plugin, which would resolve it.
if TYPE_CHECKING:
    from ldai.testing import Kit


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the options for recorded replies."""
    group = parser.getgroup("ldai")
    group.addoption(
        "--ldai-cache",
        metavar="DIRECTORY",
        help="Record models' replies in this directory, and replay those that are there.",
    )
    group.addoption(
        "--ldai-replay",
        action="store_true",
        help="With --ldai-cache, fail a call that has no recorded reply instead of making it.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Pass the options to every `Providers`, even one that a conftest or a subprocess makes."""
    options = early_config.known_args_namespace
    environment = pytest.MonkeyPatch()
    early_config.add_cleanup(environment.undo)
    if options.ldai_cache:
        environment.setenv("LDAI_CACHE", str(Path(options.ldai_cache).absolute()))
    if options.ldai_replay:
        if not os.environ.get("LDAI_CACHE"):
            raise pytest.UsageError("--ldai-replay needs --ldai-cache DIRECTORY")
        environment.setenv("LDAI_REPLAY", "1")


@pytest.fixture
def ldai_kit() -> "Iterator[Kit]":  # noqa: UP037  pytest evaluates annotations on collection.
    """An `ldai.testing.Kit` with no flags, closed after the test."""
    from ldai.testing import Kit

    with Kit() as kit:
        yield kit
