"""The hash functions of results files. Changing an output invalidates users' stored results."""

import json
from collections.abc import Iterable
from hashlib import sha256

from ldai._json import to_data
from ldai._messages.types import MediaPart, Message, TextPart, get_canonical_role


def hash_text(text: str) -> str:
    """Return 24 hexadecimal digits of the text's SHA-256."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def hash_values(values: object) -> str:
    """Hash JSON-like values, independently of the order of dict keys."""
    return hash_text(json.dumps(values, sort_keys=True, default=to_data))


def hash_question(messages: Iterable[Message]) -> str | None:
    """Hash the user's turns alone, so that transcripts with other steps or prompts still pair.

    Returns:
        The hash, which for a single turn equals that of its text, or `None` with no user turn.
    """
    texts = [
        part.text if isinstance(part, TextPart) else part.sha256
        for message in messages
        if get_canonical_role(message.role) == "user"
        for part in message.parts
        if isinstance(part, TextPart | MediaPart)
    ]
    return hash_text("\n".join(texts)) if texts else None
