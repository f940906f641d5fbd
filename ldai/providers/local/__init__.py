"""A groundedness judge that runs in this process and needs no API key."""

import ldai._install  # noqa: F401
lazy from ldai.providers.local._runner import GroundednessRunner

__all__ = ["DEFAULT_MODEL", "GroundednessRunner"]

DEFAULT_MODEL = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
"""The entailment model that the local judge loads unless it is given another."""
