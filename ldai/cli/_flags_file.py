"""Writes a flags file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_flags(path: Path, flags: Mapping[str, Any], *, template: Path) -> None:
    """Replace `path` atomically with a copy of `template`, if it exists, that has these values.

    The template's other keys, such as the base SDK's `flags` and `segments`, are preserved.
    """
    document = json.loads(template.read_bytes(), strict=False) if template.exists() else {}
    text = json.dumps(document | {"flagValues": flags}, indent=2, ensure_ascii=False) + "\n"
    path = path.resolve()  # A symbolic link stays one.
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.tmp")
    temporary_path.write_bytes(text.encode(errors="backslashreplace"))
    temporary_path.replace(path)
