"""Runners for any vendor's model, selected by configuration."""

import ldai._install  # noqa: F401
lazy from ldai.providers._arguments import request_arguments
lazy from ldai.providers._factory import Providers
lazy from ldai.providers._routes import Route
lazy from ldai.providers.runner import Runner
lazy from ldai.providers.types import JudgeResult, LDAIMetrics, RunnerResult

__all__ = [
    "JudgeResult",
    "LDAIMetrics",
    "Providers",
    "Route",
    "Runner",
    "RunnerResult",
    "request_arguments",
]
