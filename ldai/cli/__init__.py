"""The `ldai` command. Requires the `cli` extra."""

import sys
from importlib.util import find_spec

import ldai._install  # noqa: F401
lazy from ldai.cli._app import app
lazy from ldai.errors import build_missing_extra_error


def main() -> None:
    """Run the `ldai` command with `sys.argv`, and raise `SystemExit` with its exit status."""
    if find_spec("typer") is None:
        print(build_missing_extra_error("cli", "The ldai command"), file=sys.stderr)
        sys.exit(2)
    app(prog_name="ldai")
