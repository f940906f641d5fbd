"""The result types, at the import path that LaunchDarkly's SDK documents for runners."""

from ldai.models import JudgeResult, LDAIMetrics, RunnerResult

__all__ = ["JudgeResult", "LDAIMetrics", "RunnerResult"]
