"""Token estimates for text, from byte-pair weights and without a tokenizer."""

import re
import string
from math import isqrt
from zlib import adler32

from agentloop.context import Size
from agentloop.kernel.tokens.model_families import get_model_family
from agentloop.kernel.tokens.weights import BOUND_WEIGHTS, ENGLISH_BOUND_WEIGHTS, ESTIMATE_WEIGHTS
from agentloop.util.serialization import dump_canonical_json

# Class 14 is the UTF-8 continuation bytes, and class 15 is every byte that is not listed.
_CLASS_MEMBERS = [" ", "\n\r\t", string.digits, string.ascii_uppercase, '"\\', string.punctuation]
_CLASS_MEMBERS += ["au", "e", "i", "o", "ct", "fhwy", "jkqvxz", string.ascii_lowercase]
_BYTE_CLASSES = bytes(
    next((i for i, chars in enumerate(_CLASS_MEMBERS) if chr(byte) in chars), 15 - (byte >> 6 == 2))
    for byte in range(256)
)
_WHITESPACE_PAIRS, _DIGIT_PAIR = b"\x00\x01\x10\x11", 0x22
_ASCII = bytes(range(128))
_UNCOMMON_GB2312_ROWS = bytes([*range(0xB0), *range(0xD8, 256)])  # all but level 1
ENGLISH_WORD = re.compile(rb" (?:the|and|that|this|with|from|you|not|if|return|=) ")
BLOCK_BYTES = 256  # up to this length, the low 16 bits of Adler-32 are the sum of the bytes

# A server without a tokenizer may count one token for each digit, or for 3.5 bytes of JSON.
_HEURISTIC_WEIGHTS = bytes(
    100 if chr(byte) in string.digits else 29 * (len(dump_canonical_json(chr(min(byte, 127)))) - 2)
    for byte in range(256)
)


def estimate_text(text: str, model: str) -> Size:
    family = get_model_family(model)
    data = text.encode("utf-8", "surrogatepass")
    pairs = classify_byte_pairs(data)
    estimate = heuristic_count = 0
    bound = compute_bound_adjustment(text, pairs, family.has_legacy_tokenizer)
    for start in range(0, len(data), BLOCK_BYTES):
        block, block_pairs = data[start : start + BLOCK_BYTES], pairs[start : start + BLOCK_BYTES]
        bound_weights = ENGLISH_BOUND_WEIGHTS if ENGLISH_WORD.search(block) else BOUND_WEIGHTS
        estimate += adler32(block_pairs.translate(ESTIMATE_WEIGHTS), 0) & 0xFFFF
        bound += adler32(block_pairs.translate(bound_weights), 0) & 0xFFFF
        heuristic_count += adler32(block.translate(_HEURISTIC_WEIGHTS), 0) & 0xFFFF
    if family.splits_digits:
        estimate += 65 * pairs.count(_DIGIT_PAIR)
    # The square root covers the larger relative variance of a short text.
    bound = max(bound, heuristic_count) // 100 + isqrt(len(data))
    scale = family.text_scale
    return Size(round(min(estimate / 100, bound) * scale), round(bound * scale))


def estimate_min_tokens(text: str, model: str, size: Size | None = None) -> int:
    """Estimate the lowest count that a tokenizer, or a server without one, reports for `text`.

    Passing the `size` of `text` avoids a second pass.
    """
    return int(min(len(text) / 4, 0.85 * (size or estimate_text(text, model)).likely))


def classify_byte_pairs(data: bytes) -> bytes:
    """Return, for each byte, 16 times the class of the preceding byte plus its own class."""
    classes = (b"\n" + data).translate(_BYTE_CLASSES)
    # The multiplication adds the preceding byte, shifted by 4 bits, without a Python loop.
    paired = int.from_bytes(classes, "little") * 0x1001
    return paired.to_bytes(len(classes) + 1, "little")[1:-1]


def compute_bound_adjustment(text: str, pairs: bytes, has_legacy_tokenizer: bool) -> int:
    """Return the surcharge for repeated whitespace minus the discount for common Chinese."""
    surcharge = 0
    if has_legacy_tokenizer:
        surcharge = 90 * (len(pairs) - len(pairs.translate(None, _WHITESPACE_PAIRS)))
    if text.isascii():
        return surcharge
    rows = text.encode("gb2312", "ignore").translate(None, _ASCII)[::2]
    common_character_count = len(rows.translate(None, _UNCOMMON_GB2312_ROWS))
    return surcharge - (30 if has_legacy_tokenizer else 50) * common_character_count
