"""Normalizes the names of a config's model parameters."""

import re
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any

_SYNONYMS = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_tokens_to_sample": "max_tokens",
    "stop_sequences": "stop",
    "effort": "reasoning_effort",
}
_PARAMETER_GROUPS = ("reasoning", "output_config", "text", "inference_config")


def normalize_parameters(
    parameters: Mapping[str, Any], supported_names: Container[str]
) -> tuple[dict[str, Any], list[str]]:
    """Return the supported parameters under their canonical names, and the names of the others.

    The allowlist prevents a flag from passing a URL or a credential to a gateway. If a parameter
    appears under several names, the last one wins.
    """
    normalized: dict[str, Any] = {}
    dropped_names: list[str] = []
    for raw_name, value in parameters.items():
        name = _get_canonical_name(raw_name)
        if name == "tools":
            continue
        if name in _PARAMETER_GROUPS and isinstance(value, dict):
            nested, nested_dropped_names = normalize_parameters(value, supported_names)
            normalized.update(nested)
            dropped_names += [f"{raw_name}.{item}" for item in nested_dropped_names]
        elif value is None:
            normalized.pop(name, None)
        elif name not in supported_names:
            dropped_names.append(raw_name)
        elif name == "stop" and isinstance(value, str):
            normalized[name] = [value]
        elif name == "thinking" and isinstance(value, dict):
            normalized[name] = {_to_snake_case(key): item for key, item in value.items()}
        else:
            normalized[name] = value
    return normalized, dropped_names


@lru_cache(maxsize=1024)
def _get_canonical_name(raw_name: str) -> str:
    name = _to_snake_case(raw_name)
    return _SYNONYMS.get(name, name)


def _to_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
