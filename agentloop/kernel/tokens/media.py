"""Token estimates for images and PDFs."""

import re
import struct
from base64 import b64decode
from contextlib import suppress
from math import prod
from zlib import decompressobj
from zlib import error as ZlibError

from agentloop.context import Size
from agentloop.kernel.tokens.model_families import get_model_family
from agentloop.messages import Media

_PAGE_OBJECT = re.compile(rb"/Type\s*/Page\b")
_OBJECT_STREAM = re.compile(rb"(?s)/ObjStm.{0,300}?stream\r?\n(.*?)(?:endstream|\Z)")
_MAX_DECOMPRESSED_BYTES = 1 << 26


def estimate_media(media: Media, model: str) -> Size:
    if media.media_type == "application/pdf":
        page_count = _count_pdf_pages(_decode_base64(media.data))
        return Size(2_000 * page_count, 8_000 * page_count)  # a page is sent as text and as image
    if "gpt-4o-mini" in model:  # it bills up to 8 tiles of 5,667 tokens
        return Size(25_500, 48_200)
    pixel_count = _count_pixels(_decode_base64(media.data[: 1 << 19]))
    family = get_model_family(model)
    if pixel_count is None:
        return Size(1_600, family.max_image_tokens)
    bound = max(min(family.max_small_image_tokens + pixel_count // 400, 4_200), pixel_count // 700)
    return Size(min(85 + pixel_count // 750, 1_600), min(bound, family.max_image_tokens))


def _decode_base64(data: str) -> bytes:
    try:
        return b64decode(data)
    except ValueError:
        return b""


def _count_pixels(image: bytes) -> int | None:
    """Return width times height from a PNG, GIF, WebP or JPEG header, or `None` if invalid."""
    with suppress(struct.error):
        if image.startswith(b"\x89PNG"):
            return prod(struct.unpack_from(">II", image, 16))
        if image.startswith(b"GIF"):
            return prod(struct.unpack_from("<HH", image, 6))
        if image.startswith(b"VP8 ", 12):
            return prod(side & 0x3FFF for side in struct.unpack_from("<HH", image, 26))
        if image.startswith(b"VP8L", 12):
            packed_sides = int.from_bytes(image[21:25], "little")
            return prod(1 + side % 2**14 for side in divmod(packed_sides, 2**14))
        if image.startswith(b"VP8X", 12):
            packed_sides = int.from_bytes(image[24:30], "little")
            return prod(1 + side for side in divmod(packed_sides, 2**24))
        offset = 2
        while image.startswith(b"\xff", offset):
            marker, length, height, width = struct.unpack_from(">xBHxHH", image, offset)
            if marker in (0xC0, 0xC1, 0xC2):
                return int(height * width)
            offset += 2 + length
    return None


def _count_pdf_pages(pdf: bytes) -> int:
    """Count page objects, including those in object streams. If none is found, assume 2 KB each."""
    page_count = len(_PAGE_OBJECT.findall(pdf))
    remaining_bytes = _MAX_DECOMPRESSED_BYTES
    for stream in _OBJECT_STREAM.finditer(pdf):
        with suppress(ZlibError):
            objects = decompressobj().decompress(stream[1], max(remaining_bytes, 1))
            remaining_bytes -= len(objects)
            page_count += len(_PAGE_OBJECT.findall(objects))
    return page_count or 1 + len(pdf) // 2_000
