"""Limits and token estimates for images and PDFs."""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress

from ldai._messages.sections import OMIT_MEDIA_HINT
from ldai._messages.types import MediaPart
from ldai.errors import RunError

# Vendors scale a larger image down to about this many tokens.
_MAX_IMAGE_TOKENS = 1600
_PIXELS_PER_TOKEN = 750
# A page is billed as its text and an image of it.
_TOKENS_PER_PDF_PAGE = 2000
_TYPICAL_PDF_PAGE_BYTES = 50_000
_PDF_PAGE = re.compile(rb"/Type\s{0,4}/Page\b")
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS = 1000


def _build_media_error(message: str) -> RunError:
    """Return the `config` failure for media that a route or model does not accept."""
    return RunError(f"{message}{OMIT_MEDIA_HINT}", "config")


def require_inline_data(media: Sequence[MediaPart], api_name: str) -> None:
    """Raise `RunError` for a part that has only a URL, since ldai never fetches one."""
    for part in media:
        if part.data is None:
            kind = "a PDF" if part.is_pdf else "an image"
            raise _build_media_error(f"{api_name} accepts {kind} only as bytes, got a URL")


def check_limit(value: int, limit: int, quantity: str, api_name: str) -> None:
    """Raise `RunError` if `value` exceeds `limit`. `quantity` is their unit."""
    if value > limit:
        raise _build_media_error(f"{api_name} accepts at most {limit:,} {quantity}, got {value:,}")


def get_max_image_side(images: Sequence[MediaPart]) -> int:
    """Return the largest width or height in pixels, or 0 if none is known."""
    return max((max(read_image_size(image) or (0,)) for image in images), default=0)


def estimate_media_tokens(part: MediaPart) -> int:
    """Return the approximate number of input tokens that a vendor bills for `part`."""
    if part.is_pdf:
        data = part.data or b""
        # Compressed object streams hide the page objects.
        page_count = len(_PDF_PAGE.findall(data)) or len(data) // _TYPICAL_PDF_PAGE_BYTES + 1
        return page_count * _TOKENS_PER_PDF_PAGE
    if (size := read_image_size(part)) is None:
        return _MAX_IMAGE_TOKENS
    return min(size[0] * size[1] // _PIXELS_PER_TOKEN + 1, _MAX_IMAGE_TOKENS)


def read_image_size(image: MediaPart) -> tuple[int, int] | None:
    """Return the width and height from an image's header, or `None` if it is unreadable."""
    data = image.data or b""
    with suppress(struct.error):
        if data.startswith(b"\x89PNG"):
            return struct.unpack_from(">II", data, 16)
        if data.startswith(b"GIF8"):
            return struct.unpack_from("<HH", data, 6)
        if data.startswith(b"\xff\xd8"):
            return _read_jpeg_size(data)
        if data.startswith(b"WEBP", 8):
            return _read_webp_size(data)
    return None


def _read_jpeg_size(data: bytes) -> tuple[int, int] | None:
    offset = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        prefix, marker, length, height, width = struct.unpack_from(">BBHxHH", data, offset)
        if prefix != 0xFF:
            break
        if marker in _JPEG_FRAME_MARKERS:
            return width, height
        offset += 1 if marker == 0xFF else 2 + length
    return None


def _read_webp_size(data: bytes) -> tuple[int, int]:
    if data.startswith(b"VP8X", 12):
        width, height = struct.unpack_from("3s3s", data, 24)
        return int.from_bytes(width, "little") + 1, int.from_bytes(height, "little") + 1
    if data.startswith(b"VP8L", 12):
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF
