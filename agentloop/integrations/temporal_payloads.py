"""Temporal's payload size limit, which applies after a payload codec and external storage."""

from dataclasses import dataclass
from typing import ClassVar

from temporalio import activity
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError

MAX_PAYLOAD_BYTES = 1_900_000
"""Temporal rejects a payload of 2 MiB, and would retry the task indefinitely."""


@dataclass(frozen=True, slots=True)
class SizeProbe:
    """Asks an activity whether a payload can be sent: workflow code cannot access the codec."""

    ACCEPTED: ClassVar[str] = "accepted"

    payload_bytes: int

    async def build_reply(self) -> str:
        """Reject the size only if even the most compressible text of that size is too large."""
        return self.ACCEPTED if await can_send_text("x" * self.payload_bytes) else "rejected"


def measure_text(converter: PayloadConverter, text: str) -> int:
    """Return the size in bytes of the payload for `text`, before any codec."""
    return converter.to_payloads([text])[0].ByteSize()


async def can_send_text(text: str) -> bool:
    """Return whether the current activity's data converter makes `text` fit the limit."""
    converter = activity.client().data_converter
    if converter.external_storage is not None:
        return True
    try:
        [payload] = await converter.encode([text])
    except Exception:  # the codec may need the SDK's context; the SDK reports any real failure
        return True
    return payload.ByteSize() <= MAX_PAYLOAD_BYTES


def build_size_error(description: str, size: int) -> ApplicationError:
    return ApplicationError(
        f"{description} is {size:,} bytes, above the payload limit of {MAX_PAYLOAD_BYTES:,}. "
        "Pass large data as a reference that a tool can read, or give the client's data "
        "converter external storage or a compressing codec.",
        type="PayloadTooLarge",
        non_retryable=True,
    )
