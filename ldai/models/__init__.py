"""Data classes: config components and defaults, usage metrics, and results."""

import ldai._install  # noqa: F401
from ldai.models._configs import (
    JudgeConfiguration,
    LDMessage,
    LDTool,
    ModelConfig,
    ModelRef,
    ProviderConfig,
    to_payload,
)
from ldai.models._defaults import (
    AIAgentConfigDefault,
    AIAgentConfigRequest,
    AICompletionConfigDefault,
    AIConfigDefault,
    AIJudgeConfigDefault,
    JudgeOverride,
)
from ldai.models._results import (
    DEFAULT_THRESHOLD,
    Cause,
    Direction,
    ErrorKind,
    JudgeResult,
    meets_threshold,
)
from ldai.models._runs import (
    BilledRequest,
    LDAIMetrics,
    RunnerResult,
    TokenUsage,
    ToolCall,
    sum_tokens,
)

__all__ = [
    "DEFAULT_THRESHOLD",
    "AIAgentConfigDefault",
    "AIAgentConfigRequest",
    "AICompletionConfigDefault",
    "AIConfigDefault",
    "AIJudgeConfigDefault",
    "BilledRequest",
    "Cause",
    "Direction",
    "ErrorKind",
    "JudgeConfiguration",
    "JudgeOverride",
    "JudgeResult",
    "LDAIMetrics",
    "LDMessage",
    "LDTool",
    "ModelConfig",
    "ModelRef",
    "ProviderConfig",
    "RunnerResult",
    "TokenUsage",
    "ToolCall",
    "meets_threshold",
    "sum_tokens",
    "to_payload",
]
