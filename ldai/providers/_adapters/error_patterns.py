"""Patterns of vendors' error messages. Update this file when a vendor changes a message.

Each pattern is searched for, case-insensitively, in an error's message and codes.
"""

import re


def _compile_any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# The cause of a failure.

QUOTA_EXHAUSTED = _compile_any(
    r"insufficient_quota",  # OpenAI
    r"credit_balance_exhausted",  # OpenAI
    r"(spend|usage)_limit_(exceeded|reached)",  # OpenAI, Anthropic
    r"credit balance is too low",  # Anthropic
    r"reached your specified (workspace )?API usage limits",  # Anthropic
    r"budget_exceeded",  # LiteLLM
    r"(Requests|Tokens)(PerModel)?PerDay",  # Gemini's quotaId
    r"per day \([RT]PD\)",  # Groq, OpenAI
    r"too many tokens per day",  # Bedrock
)
TRANSIENT_BUDGET = _compile_any(r"openrouter_in_flight_budget")
LARGER_THAN_RATE_LIMIT = _compile_any(r"request too large for")  # OpenAI, Groq
INVALID_API_KEY = _compile_any(
    r"API_KEY_INVALID", r"API key not valid", r"pass a valid API key"
)  # Gemini
CONTENT_FILTER = _compile_any(
    r"^content_filter$|^ResponsibleAIPolicyViolation$|content management policy",  # Azure
    r"^\w+_policy(_violation)?$|violating our usage policy",  # OpenAI
    r"blocked by content filtering policy",  # Anthropic
    r"^PROHIBITED_CONTENT$",  # Gemini
    r"ContentPolicyViolationError",  # LiteLLM
    r"^flagged_input$",  # OpenRouter
)
UNKNOWN_MODEL = _compile_any(
    r"model_not_found|model_decommissioned",  # OpenAI, Groq
    r"\bmodel \S+ (does not exist|not found|(was|is) not found)",  # OpenAI, vLLM, Ollama, Vertex
    r"DeploymentNotFound",  # Azure
    r"^model: \S+$",  # Anthropic
    r"models/\S+ is not found",  # Gemini
    r"model identifier is invalid",  # Bedrock
    r"with on-demand throughput isn.t supported",  # Bedrock, without a profile's prefix
    r"model version has reached the end of its life",  # Bedrock
    r"is not a valid model ID",  # OpenRouter
    r"^No endpoints found for \S+$",  # OpenRouter
    r"invalid model( name|:)|^invalid_model$",  # LiteLLM, Mistral
)
NO_RESPONSES_API = _compile_any(
    r"not supported by (the )?Responses API",  # Azure
    r"Responses API is not (supported|enabled)",  # Azure
    r"requested operation is unsupported",  # Azure
)
CONTEXT_LENGTH = _compile_any(r"context.?(length|size|window)", r"too long")
# An error inside an HTTP 200 response has a code, but no status.
STATUS_BY_CODE = {
    _compile_any(
        r"^(server_error|server_is_overloaded|api_error|overloaded_error|\w+_timeout)$"
    ): 500,
    _compile_any(r"^(rate_limit_exceeded|rate_limit_error|slow_down)$"): 429,
    _compile_any(r"^invalid_|image|_mismatch$"): 400,
}

# The part of the request that was rejected.

UNSUPPORTED = _compile_any(
    r"unsupported|not support|n.t support|only supports?|deprecated|unrecognized",
    r"unknown (name|param|field)",
    r"not (permitted|allowed|accepted|available|enabled)",
    r"cannot (both|be)|may (only|not)",
    r"must be unset",  # Anthropic, for top_k with thinking
)
OUTPUT_MODE = _compile_any(
    r"response_?format|output_?config|text\.format|structured.?output|json.mode",
    r"schema|grammar|additionalProperties|type, propert",
    r"tool|function",
    r"json_validate_failed",  # Groq
)
MEDIA = _compile_any(r"\b(input_)?(image|pdf|document|file)(s|_url|_data)?\b", r"support vision")
TEXT_ONLY_MODEL = _compile_any(
    r"not a multi-?modal model|not support multi-?modal",  # vLLM, Ollama
    r"support image input|required for image input",  # OpenRouter, Ollama
    r"image_url is only supported",  # OpenAI
    r"at most 0 image",  # vLLM
    r"content must be a string",  # Groq
    r"unknown variant .(image_url|file)",  # DeepSeek
)
FORCED_TOOLS = _compile_any(r"tool_?choice")
EFFORT_WITH_TOOLS = _compile_any(r"tools with reasoning_effort")  # OpenAI, Azure
SYSTEM_MESSAGE = _compile_any(
    r"support (the )?'?system\b",  # Bedrock, OpenAI
    r"system role not supported",  # vLLM
    r"developer instruction is not enabled",  # Gemma on Gemini's API
)
MAX_TOKENS_TOO_HIGH = _compile_any(
    r"maximum tokens you requested exceeds",  # Bedrock
    r"max_tokens: \d+ > \d+",  # Anthropic
)
PROMPT_CACHE = _compile_any(
    r"prompt_cache|cache_control|cachePoint",
    r"prompt caching",  # Bedrock, in a 403
)
