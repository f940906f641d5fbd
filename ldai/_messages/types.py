"""The structure of a conversation: messages and their typed parts."""

import binascii
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self
lazy from hashlib import sha256

from ldai._json import to_text
from ldai.errors import MisuseError, RunError

type MediaKind = Literal["image", "file", "audio", "video"]

# Anthropic accepts a request of 32 MB, and base64 adds a third.
MAX_MEDIA_BYTES = 20_000_000
MAX_MEDIA_COUNT = 100

_PDF = "application/pdf"
_SUPPORTED_MIME_TYPES = frozenset(("image/png", "image/jpeg", "image/gif", "image/webp", _PDF))
_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF-": _PDF,
}
_MEDIA_KINDS: dict[str, MediaKind] = {"image": "image", "audio": "audio", "video": "video"}
_TO_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")

CANONICAL_ROLES = frozendict(
    **dict.fromkeys(("user", "human", "humanmessagechunk"), "user"),
    **dict.fromkeys(("assistant", "ai", "aimessagechunk", "model", "gpt", "bot"), "assistant"),
    **dict.fromkeys(("chatgpt", "chatbot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("system", "developer", "systemmessagechunk"), "system"),
    **dict.fromkeys(("tool", "function", "toolmessagechunk", "observation"), "tool"),
)


def get_canonical_role(role: str) -> str:
    """Return "assistant" for "model" or "gpt", and so on. A custom role is returned unchanged."""
    return CANONICAL_ROLES.get(role.lower(), role)


def format_placeholder(description: str) -> str:
    """Return the text that replaces content which is not sent to a judge."""
    return f"[{description}, not shown]"


@dataclass(frozen=True, slots=True)
class TextPart:
    """Text in a message."""

    text: str


@dataclass(frozen=True, slots=True)
class ThinkingPart:
    """A model's reasoning. `text` is empty if the vendor hides it."""

    text: str


@dataclass(frozen=True, slots=True)
class OmittedPart:
    """Stands for content that does not exist, such as a reply that a content filter blocked."""

    description: str


NO_ANSWER = OmittedPart("a reply with no answer")
"""The response of a successful reply that has only tool calls or thinking."""


@dataclass(frozen=True)
class MediaPart:
    """An image, a PDF or another attachment.

    Attributes:
        kind: "image", "audio", "video", or "file" for anything else.
        mime_type: The MIME type, or "" if it is unknown.
        data: The content. With neither `data` nor `url`, the content is unavailable, as for a
            vendor's file id.
        url: Where the model's vendor can fetch the content. ldai never fetches it.
        name: The file name.
        detail: OpenAI's `detail` setting for the image.
    """

    kind: MediaKind
    mime_type: str = ""
    data: bytes | None = field(default=None, repr=False)
    url: str | None = None
    name: str = ""
    detail: str = ""

    @classmethod
    def from_bytes(cls, data: bytes, mime_type: str = "", name: str = "") -> Self:
        """Create a part from a file's content.

        Args:
            data: The content.
            mime_type: Used unless `data` is recognized as PNG, JPEG, GIF, WebP or PDF.
            name: The file name.

        Raises:
            MisuseError: `data` is not bytes.
        """
        if not isinstance(data, (bytes, bytearray)):
            raise MisuseError(
                f"data must be the file's content as bytes, got {type(data).__name__}"
            )
        mime_type = _sniff_mime_type(data) or mime_type.partition(";")[0].strip().lower()
        return cls(get_media_kind(mime_type), mime_type, bytes(data), name=name)

    @classmethod
    def from_url(cls, url: str, mime_type: str = "") -> Self:
        """Create a part from a URL. A base64 data URL is decoded; no other URL is read.

        Args:
            url: A data URL, or a URL that the model's vendor can fetch.
            mime_type: The default is a data URL's own, a PDF for a `.pdf` path, else an image.
        """
        if url.startswith("data:"):
            header, _, payload = url[5:].partition(",")
            mime_type = header.partition(";")[0] or mime_type
            if header.endswith(";base64") and (data := decode_base64(payload)):
                return cls.from_bytes(data, mime_type)
            return cls(get_media_kind(mime_type), mime_type)
        if not mime_type and url.partition("?")[0].lower().endswith(".pdf"):
            mime_type = _PDF
        return cls(get_media_kind(mime_type or "image"), mime_type, url=url)

    @cached_property
    def sha256(self) -> str:
        """The hex digest of `data`, or of `url` if there is no data."""
        content = self.data or (self.url or "").encode(errors="surrogatepass")
        return sha256(content).hexdigest()

    @property
    def base64(self) -> str:
        """`data` in base64."""
        return binascii.b2a_base64(self.data or b"", newline=False).decode()

    @property
    def data_url(self) -> str:
        """`data` as a data URL, or `url` if there is no data."""
        return f"data:{self.mime_type};base64,{self.base64}" if self.data else self.url or ""

    @property
    def is_pdf(self) -> bool:
        """Whether the content is a PDF."""
        return self.mime_type == _PDF

    @property
    def is_supported(self) -> bool:
        """Whether this is a PNG, JPEG, GIF, WebP or PDF, with data or an HTTP URL."""
        if self.data:
            return self.mime_type in _SUPPORTED_MIME_TYPES
        has_http_url = (self.url or "").lower().startswith(("https://", "http://"))
        return has_http_url and (self.kind == "image" or self.is_pdf)


@dataclass(frozen=True, slots=True)
class ToolCallPart:
    """A model's call of a tool.

    Attributes:
        name: The tool's name.
        arguments: A JSON value, or JSON text as the model wrote it.
        id: The id that the call's result refers to, or "".
        is_hosted: The vendor ran the tool, so the application sends no result.
    """

    name: str
    arguments: Any = field(default=None, hash=False)
    id: str = ""
    is_hosted: bool = False


@dataclass(frozen=True, slots=True)
class ToolResultPart:
    """What a tool returned. It refers to its call by `id`, or else by the tool's `name`."""

    parts: tuple[TextPart | MediaPart, ...]
    id: str = ""
    name: str = ""
    is_error: bool = False

    @property
    def text(self) -> str:
        """The result as text, with a placeholder for each media part."""
        return "\n".join([format_part(part) for part in self.parts])


type Part = TextPart | ThinkingPart | ToolCallPart | ToolResultPart | MediaPart | OmittedPart


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation.

    Attributes:
        role: "system", "user", "assistant", "tool", or a custom role.
        parts: The content, in order.
        is_raw: The message is a sample's `str` input, and is rendered without a role label.
        name: The agent that wrote it, in a multi-agent run.

    Example:
        Message("user", (TextPart("What is this?"), MediaPart.from_bytes(photo)))
    """

    role: str
    parts: tuple[Part, ...]
    is_raw: bool = False
    name: str = ""

    @property
    def text(self) -> str:
        """The parts as text, one per line, with a placeholder for each media part."""
        return "\n".join([format_part(part) for part in self.parts])


def format_part(part: Part) -> str:
    """Return the text form of one part, without quoting."""
    match part:
        case TextPart() | ToolResultPart():
            return part.text
        case ToolCallPart():
            return f"[calls {part.name}({to_text(part.arguments)})]"
        case ThinkingPart():
            return f"[thinks: {part.text}]" if part.text else format_placeholder("thinking")
        case MediaPart():
            return format_placeholder(part.kind)
        case OmittedPart():
            return format_placeholder(part.description)


def iter_media(messages: Iterable[Message]) -> Iterator[MediaPart]:
    """Yield the media parts of `messages` in order, including those in tool results."""
    for message in messages:
        for part in message.parts:
            if isinstance(part, MediaPart):
                yield part
            elif isinstance(part, ToolResultPart):
                yield from [item for item in part.parts if isinstance(item, MediaPart)]


def check_media(parts: Iterable[MediaPart], hint: str = "") -> None:
    """Raise a `config` failure, ending with `hint`, if `parts` cannot be sent to a model."""
    parts = list(parts)
    size = sum(len(part.data or b"") for part in parts)
    if unsupported := next((part for part in parts if not part.is_supported), None):
        mime_type = unsupported.mime_type or "unknown"
        error = (
            f"cannot send {unsupported.kind} media of type {mime_type!r:.60}: "
            "expected a PNG, JPEG, GIF, WebP or PDF, as data or as an http(s) URL"
        )
    elif size > MAX_MEDIA_BYTES:
        error = f"the media size is {size:,} bytes, above the limit of {MAX_MEDIA_BYTES:,}"
    elif len(parts) > MAX_MEDIA_COUNT:
        error = f"the media count is {len(parts):,}, above the limit of {MAX_MEDIA_COUNT}"
    else:
        return
    raise RunError(f"{error}{hint}", "config")


def get_media_kind(mime_type: str) -> MediaKind:
    """Return the kind of media that has this MIME type."""
    return _MEDIA_KINDS.get(mime_type[:5].lower(), "file")


def decode_base64(text: str) -> bytes | None:
    """Decode standard or URL-safe base64, which may be wrapped. Return `None` if it is invalid."""
    digits = text.encode("ascii", "replace").translate(_TO_STANDARD_ALPHABET, b" \r\n=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        return None


def _sniff_mime_type(data: bytes) -> str | None:
    # Vendors reject an image whose declared type differs from its content.
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "image/webp"
    return next((name for start, name in _SIGNATURES.items() if data[:5].startswith(start)), None)
