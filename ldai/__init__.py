"""Resolve AI configs from feature flags, track model runs, and score responses with judges."""

# The imports are lazy because pytest imports this package, for its plugin, in every test run.
from typing import TYPE_CHECKING

from ldai._version import __version__ as __version__
lazy from ldai._background.evaluator import BackgroundEvaluator
lazy from ldai._background.health import JudgeStats
lazy from ldai._background.job import EvaluationJob
lazy from ldai._background.judged_response import JudgedResponse
lazy from ldai._background.queue import BackgroundStats
lazy from ldai._concurrency.call_context import Priority
lazy from ldai._configs.config import AIConfig, AIJudgeConfig
lazy from ldai._evaluation.criterion import Criterion
lazy from ldai._evaluation.evaluator import Evaluator
lazy from ldai._evaluation.observers import Observation, Observer
lazy from ldai._evaluation.protocols import PlannedCall
lazy from ldai._evaluation.results import Verdict
lazy from ldai._install import REPAIR_STEPS as _REPAIR_STEPS
lazy from ldai._judges.agent_judge import AgentJudge
lazy from ldai._judges.judge import Judge
lazy from ldai._judges.pairwise import Comparison
lazy from ldai._judges.panel import Panel
lazy from ldai._managed.agent import ManagedAgent
lazy from ldai._managed.agent_graph import ManagedAgentGraph, ManagedGraphResult
lazy from ldai._managed.configs import AIAgentConfig, AICompletionConfig
lazy from ldai._managed.graph import AgentGraphDefinition, AgentGraphNode, Edge
lazy from ldai._managed.model import ManagedModel
lazy from ldai._managed.run import ManagedResult
lazy from ldai._managed.stream import AsyncTextStream, TextStream
lazy from ldai._messages.sample import Sample
lazy from ldai._messages.sections import JudgeInput
lazy from ldai._messages.types import (
    MediaPart,
    Message,
    OmittedPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
lazy from ldai._runners.runner import ChatRequest, ChatRunner, Runner, RunnerFactory, chat_runner
lazy from ldai.client import AsyncLDAIClient, LDAIClient
lazy from ldai.errors import (
    DataError,
    EvaluationError,
    LDAIError,
    MisuseError,
    RouteError,
    RunError,
    ToolError,
)
lazy from ldai.models import (
    AIAgentConfigDefault,
    AIAgentConfigRequest,
    AICompletionConfigDefault,
    AIJudgeConfigDefault,
    BilledRequest,
    JudgeConfiguration,
    JudgeOverride,
    JudgeResult,
    LDAIMetrics,
    LDMessage,
    LDTool,
    ModelConfig,
    ModelRef,
    ProviderConfig,
    RunnerResult,
    TokenUsage,
    ToolCall,
)
lazy from ldai.tracker import (
    AIGraphMetrics,
    AIGraphTracker,
    FeedbackKind,
    LDAIConfigTracker,
    LDAIMetricSummary,
)

__all__ = [
    "AIAgentConfig",
    "AIAgentConfigDefault",
    "AIAgentConfigRequest",
    "AICompletionConfig",
    "AICompletionConfigDefault",
    "AIConfig",
    "AIGraphMetrics",
    "AIGraphTracker",
    "AIJudgeConfig",
    "AIJudgeConfigDefault",
    "AgentGraphDefinition",
    "AgentGraphNode",
    "AgentJudge",
    "AsyncLDAIClient",
    "AsyncTextStream",
    "BackgroundEvaluator",
    "BackgroundStats",
    "BilledRequest",
    "ChatRequest",
    "ChatRunner",
    "Comparison",
    "Criterion",
    "DataError",
    "Edge",
    "EvaluationError",
    "EvaluationJob",
    "Evaluator",
    "FeedbackKind",
    "Judge",
    "JudgeConfiguration",
    "JudgeInput",
    "JudgeOverride",
    "JudgeResult",
    "JudgeStats",
    "JudgedResponse",
    "LDAIClient",
    "LDAIConfigTracker",
    "LDAIError",
    "LDAIMetricSummary",
    "LDAIMetrics",
    "LDMessage",
    "LDTool",
    "ManagedAgent",
    "ManagedAgentGraph",
    "ManagedGraphResult",
    "ManagedModel",
    "ManagedResult",
    "MediaPart",
    "Message",
    "MisuseError",
    "ModelConfig",
    "ModelRef",
    "Observation",
    "Observer",
    "OmittedPart",
    "Panel",
    "PlannedCall",
    "Priority",
    "ProviderConfig",
    "RouteError",
    "RunError",
    "Runner",
    "RunnerFactory",
    "RunnerResult",
    "Sample",
    "TextPart",
    "TextStream",
    "ThinkingPart",
    "TokenUsage",
    "ToolCall",
    "ToolCallPart",
    "ToolError",
    "ToolResultPart",
    "Verdict",
    "chat_runner",
]

# Exports of launchdarkly-server-sdk-ai, which also imports as `ldai`, that this package lacks.
# `ldai._install` uses this variable to detect that the other package has overwritten this file.
_OFFICIAL_SDK_NAMES = {
    "AIAgentGraphConfig",
    "AIAgents",
    "AIGraphMetricSummary",
    "AgentGraphRunner",
    "AgentGraphRunnerResult",
    "ToolRegistry",
    "log",
}

if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name):
        if name not in _OFFICIAL_SDK_NAMES:
            raise AttributeError(f"module 'ldai' has no attribute {name!r}")
        # `from ldai import ...` would replace an AttributeError's message with its own.
        raise ImportError(
            f"ldai.{name} belongs to launchdarkly-server-sdk-ai, and this 'ldai' is ldai-sdk. "
            "If your own code imports it, docs/migrating.md gives its replacement. If that "
            f"SDK or one of its packages does, they cannot run beside ldai. {_REPAIR_STEPS}"
        )
