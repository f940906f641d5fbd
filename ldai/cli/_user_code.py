"""Imports the code that an option or a suite names. Flags and data files never reach this."""

import sys
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

lazy from ldai.errors import DataError

imported_names: set[str] = set()


def import_object(name: str, directories: Iterable[Path]) -> Any:
    """Import `MODULE` or `MODULE:NAME`, searching `directories` first, or raise `DataError`."""
    imported_names.add(name)
    paths = dict.fromkeys(str(directory.resolve()) for directory in directories)
    sys.path[:0] = [path for path in paths if path not in sys.path]
    try:
        return resolve_name(name)
    except (Exception, SystemExit) as error:
        raise DataError(f"{name} cannot be imported: {type(error).__name__}: {error}") from None
