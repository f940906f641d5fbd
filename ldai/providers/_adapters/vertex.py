"""Vertex AI, which serves Claude in the Messages format and other models in the Chat format."""

from urllib.parse import quote

from ldai.providers._adapters.base import Json, ModelRequest
from ldai.providers._adapters.media import require_inline_data

# Version 2026-10-21 rejects `temperature` on every model.
_ANTHROPIC_VERSION = "vertex-2023-10-16"


def get_api_format(model: str) -> str:
    """Return the API format in which Vertex serves `model`."""
    return "anthropic" if model.removeprefix("anthropic/").startswith("claude") else "chat"


def get_host(location: str) -> str:
    """Return the host that serves `location`."""
    if location == "global":
        return "aiplatform.googleapis.com"
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep.googleapis.com"
    return f"{location}-aiplatform.googleapis.com"


def adapt_request(request: ModelRequest, body: Json) -> tuple[str, Json]:
    """Return the URL path, relative to the project and location, and the body for Vertex."""
    if get_api_format(request.model) == "chat":
        model = request.model if "/" in request.model else f"google/{request.model}"
        return "/endpoints/openapi/chat/completions", {**body, "model": model}
    require_inline_data(request.media, "Claude on Vertex AI")
    body = {**body, "anthropic_version": _ANTHROPIC_VERSION}
    model = quote(body.pop("model").removeprefix("anthropic/"), safe="@")
    method = "streamRawPredict" if request.stream else "rawPredict"
    return f"/publishers/anthropic/models/{model}:{method}", body
