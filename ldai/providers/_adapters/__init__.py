"""One adapter module for each API format. They build requests and parse replies, without I/O."""

from ldai.providers._adapters import anthropic, chat, converse, responses
from ldai.providers._adapters.base import ApiAdapter

API_ADAPTERS: dict[str, ApiAdapter] = {
    "chat": chat,
    "responses": responses,
    "anthropic": anthropic,
    "converse": converse,
}
