"""Converts a command's exceptions to a message and an exit status."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

lazy from ldai._values import escape_control_characters
lazy from ldai.errors import DataError, RouteError

BAD_INPUT = 2
INTERRUPTED = 130


@contextmanager
def report_errors() -> Iterator[None]:
    """Print each distinct ldai log message once, and exit on bad input or Ctrl-C."""
    logged_messages: set[str] = set()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        is_first = record.getMessage() not in logged_messages
        logged_messages.add(record.getMessage())
        return is_first

    handler = logging.StreamHandler()
    handler.addFilter(is_first_occurrence)
    logging.getLogger("ldai").addHandler(handler)
    try:
        yield
    except (DataError, RouteError, OSError, ImportError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"Error: {escape_control_characters(message)}", file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from None
    except SystemExit as error:  # From a check. A status of 0 would look like a passed gate.
        if not isinstance(error.__context__, BrokenPipeError):  # rich exits on a closed stdout.
            print(f"Error: imported code called sys.exit({error.code!r:.80})", file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from None
    except KeyboardInterrupt:
        print("Interrupted. With --out, the same command resumes the run.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    finally:
        logging.getLogger("ldai").removeHandler(handler)
