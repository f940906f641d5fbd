"""Records the metrics of model runs, as LaunchDarkly events."""

import ldai._install  # noqa: F401
from ldai.models import TokenUsage
from ldai.tracker._config_tracker import FeedbackKind, LDAIConfigTracker, LDAIMetricSummary
from ldai.tracker._events import suppress_events
lazy from ldai.tracker._graph_tracker import AIGraphMetrics, AIGraphTracker
lazy from ldai.tracker._stream import TrackedStream
lazy from ldai.tracker._tracked_run import TrackedRun

__all__ = [
    "AIGraphMetrics",
    "AIGraphTracker",
    "FeedbackKind",
    "LDAIConfigTracker",
    "LDAIMetricSummary",
    "TokenUsage",
    "TrackedRun",
    "TrackedStream",
    "suppress_events",
]
