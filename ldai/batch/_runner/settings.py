"""The defaults and bounds of the options that `batch.run`, a suite and `ldai eval` share."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

DEFAULT_CONCURRENCY = 16


def _to_path(value: object) -> object:
    return Path(value) if isinstance(value, str | PathLike) else value


def _to_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


class RunSettings(BaseModel):
    """A suite's `[run]` table extends this. `run_async` documents the fields."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    out: Annotated[Path | None, BeforeValidator(_to_path)] = None
    repeat: Annotated[int, Field(ge=1, le=100)] = 1
    trials: Annotated[int, Field(ge=1, le=100)] = 1
    combine: bool = False
    sample: Annotated[int | None, Field(ge=1)] = None
    seed: int = 0
    ids: Annotated[list[Any], BeforeValidator(_to_list), Field(min_length=1)] | None = None
    concurrency: Annotated[int, Field(ge=1)] = DEFAULT_CONCURRENCY
    rate: Annotated[float | None, Field(gt=0)] = None
    timeout: Annotated[float, Field(gt=0)] = 300
    batch_api: bool = False
