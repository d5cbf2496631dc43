"""The base class of the protocol adapters: streaming, request encoding and model metadata."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import httpx
from pydantic_core import PydanticSerializationError, to_json

from agentloop.errors import MisuseError
from agentloop.messages import Media, Message
from agentloop.provider import (
    Chunk,
    Fault,
    ModelInfo,
    Preamble,
    Provider,
    ProviderError,
    Request,
    ToolSchema,
)
from agentloop.providers.protocols import schemas
from agentloop.providers.protocols.adaptation import (
    ALTERNATE_ROLES,
    INLINE_INSTRUCTIONS,
    OMIT_REASONING_STATE,
    Adaptation,
    match_adaptations,
    omit_fields,
)
from agentloop.providers.protocols.decoder import Decoder
from agentloop.providers.protocols.extra_body import filter_extra_body, merge_fields
from agentloop.providers.protocols.history import HistoryEncoder
from agentloop.providers.protocols.json_values import JsonObject
from agentloop.providers.protocols.probe import ContextWindowDetector
from agentloop.providers.protocols.target import Target
from agentloop.providers.protocols.usage import get_token_count
from agentloop.providers.transport.http import HttpClient, format_exception


@dataclass(frozen=True, slots=True)
class _EncodedPreamble:
    """A cached encoding. It must not reference the `Preamble`, which is its weak cache key."""

    learned: frozenset[Adaptation]
    """The provider's adaptations when the preamble was encoded."""
    adaptations: frozenset[Adaptation]
    """The adaptations that apply to requests with this preamble."""
    fields: JsonObject
    encoded_fields: dict[str, bytes]
    history_prefix: bytes
    headers: dict[str, str]


class Adapter(Provider, ABC):
    """An HTTP provider. Inside `async with`, it uses a private pool, which it closes on exit."""

    HISTORY: ClassVar[str]
    """The name of the body field that contains the message history."""
    DECODER: ClassVar[type[Decoder]]
    OPTIONAL_FIELDS: ClassVar[tuple[Adaptation, ...]]
    """The fields that the adapter adds by itself, and omits if the server rejects them."""
    HEADERS: ClassVar[Mapping[str, str]] = {}
    TOOL_NAME: ClassVar[str] = r"[a-zA-Z0-9_-]{1,64}"

    def __init__(self, target: Target, http: HttpClient) -> None:
        self.name = target.name
        self._target = target
        self._http = http
        http.add_default_headers({**self.HEADERS, **target.preset.headers})
        self._base_path = http.base_url.path.rstrip("/")
        self._issuer = target.issuer
        self._encoded_preambles: WeakKeyDictionary[Preamble, _EncodedPreamble] = WeakKeyDictionary()
        self._model_infos: WeakKeyDictionary[Preamble, ModelInfo] = WeakKeyDictionary()
        probe = None if target.context_window else target.preset.probe
        self._window_detector = probe and ContextWindowDetector(probe, target, http)
        self._required_adaptations: frozenset[Adaptation] = frozenset()
        # Concurrent runs change this set, so each request is encoded from a snapshot of it.
        self._learned_adaptations: set[Adaptation] = set()

    def __repr__(self) -> str:
        return f"<{self.name} at {self._http.origin}>"

    async def __aenter__(self) -> Self:
        self._http.open_scope()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._http.close_scope()

    # Methods that each protocol implements.

    @abstractmethod
    def _build_stream_url(self) -> httpx.URL: ...

    @abstractmethod
    def _build_preamble_fields(self, preamble: Preamble) -> JsonObject:
        """Return the body fields that depend only on `preamble`. A `None` value omits a field."""

    @abstractmethod
    def _build_request_fields(
        self, request: Request, fields: JsonObject, adaptations: frozenset[Adaptation]
    ) -> JsonObject:
        """Return per-request fields, such as the output token limit. They override `fields`."""

    @abstractmethod
    def _encode_message(self, message: Message, previous: Message | None) -> list[JsonObject]:
        """Convert `message` to items of the `HISTORY` array."""

    @abstractmethod
    def _get_item_role(self, item: JsonObject) -> str:
        """Return the role of the `Message` that an item of the `HISTORY` array represents."""

    def _list_optional_fields(self, preamble: Preamble) -> tuple[Adaptation, ...]:
        return self.OPTIONAL_FIELDS

    def _build_history_prefix(self, preamble: Preamble) -> list[JsonObject]:
        """Return the history items that precede the first message."""
        return []

    def _add_cache_markers(
        self, history: list[bytes], request: Request, adaptations: frozenset[Adaptation]
    ) -> list[bytes]:
        """Add cache markers to `history`, which is a copy of the encoded messages."""
        return history

    # The provider protocol.

    async def describe(self, preamble: Preamble) -> ModelInfo:
        if (info := self._model_infos.get(preamble)) is None:
            self._http.check_backend()
            self._encode_preamble(preamble)
            detector = self._window_detector
            window = await detector.detect_context_window() if detector else None
            info = self._target.build_model_info(preamble.settings, window)
            if window or not detector:  # After a failed probe, the next run probes again.
                self._model_infos[preamble] = info
        return info

    async def stream(self, request: Request) -> AsyncGenerator[Chunk]:
        encoded_preamble = self._encode_preamble(request.preamble)
        decoder = self.DECODER(self._issuer, request.max_tokens)
        chunks = decoder.chunks
        try:
            async with self._http.open_response(
                self._url, self._assemble_body(request, encoded_preamble), encoded_preamble.headers
            ) as body:
                try:
                    async for block in body.blocks:
                        decoder.feed_block(block)
                        for chunk in chunks:
                            yield chunk
                        chunks.clear()
                        if decoder.is_done:
                            body.is_complete = decoder.fault is None
                            break
                except self._http.network_errors as error:
                    if not (decoder.finish_reason or decoder.fault):
                        message = f"The stream was interrupted: {format_exception(error)}"
                        decoder.abort_stream(Fault("cut", message))
                decoder.close_stream()
                for chunk in chunks:
                    yield chunk
            fault = decoder.fault
        except ProviderError as error:
            fault = error.fault
        if fault:  # Raised outside `except`, so that the unredacted error is not chained.
            fault = _validate_rejection_fault(fault, request)
            fault = self._adapt_request(fault, request, encoded_preamble)
            raise ProviderError(self._http.redact_fault(fault))

    def get_secrets(self) -> list[str]:
        return self._http.get_secrets()

    # Adaptation.

    def _list_adaptations(self, preamble: Preamble) -> list[Adaptation]:
        """Return the adaptations that are allowed for `preamble`, in order of preference."""
        extra_body = filter_extra_body(preamble.settings.extra_body)
        fields = self._list_optional_fields(preamble)
        # A vendor accepts its own state, and the kernel removes state that has become invalid.
        state = () if self._target.is_vendor_host else (OMIT_REASONING_STATE,)
        allowed_fields = [field for field in fields if not field.is_set_by(extra_body)]
        return [*state, *allowed_fields, ALTERNATE_ROLES, INLINE_INSTRUCTIONS]

    def _adapt_request(self, fault: Fault, request: Request, sent: _EncodedPreamble) -> Fault:
        """Learn the first adaptation that `fault` names and that changes the body of `request`."""

        def build_body(encoded_preamble: _EncodedPreamble) -> Any:
            return json.loads(self._assemble_body(replace(request, memo={}), encoded_preamble))

        if not (named := match_adaptations(fault, self._list_adaptations(request.preamble))):
            return fault
        rejected_body = build_body(sent)
        for adaptation in named:
            adapted = self._build_encoded_preamble(request.preamble, sent.learned | {adaptation})
            if build_body(adapted) != rejected_body:
                self._learned_adaptations.add(adaptation)
                return replace(fault, kind="request_adapted")
        # The error persists with these adaptations, so it has another cause.
        ineffective = sent.learned.intersection(named)
        self._learned_adaptations.difference_update(ineffective)
        return replace(fault, is_retryable=False) if ineffective else fault

    # Encoding.

    @cached_property
    def _url(self) -> httpx.URL:
        return self._build_stream_url()

    def _encode_preamble(self, preamble: Preamble) -> _EncodedPreamble:
        learned = frozenset(self._learned_adaptations)
        encoded = self._encoded_preambles.get(preamble)
        if encoded is None or encoded.learned != learned:
            encoded = self._build_encoded_preamble(preamble, learned)
            self._encoded_preambles[preamble] = encoded
        return encoded

    def _build_encoded_preamble(
        self, preamble: Preamble, learned: frozenset[Adaptation]
    ) -> _EncodedPreamble:
        settings = preamble.settings
        adaptations = learned.intersection(self._list_adaptations(preamble))
        adaptations |= self._required_adaptations
        if INLINE_INSTRUCTIONS in adaptations:
            preamble = replace(preamble, instructions="")
        own_fields = omit_fields(self._build_preamble_fields(preamble), adaptations)
        fields = merge_fields(
            {**self._target.preset.body, **own_fields}, filter_extra_body(settings.extra_body)
        )
        try:
            encoded_fields = {name: _encode_member(name, value) for name, value in fields.items()}
            history_prefix = to_json(self._build_history_prefix(preamble))[1:-1]
        except PydanticSerializationError as error:
            raise MisuseError(f"tools and extra_body must be JSON-serializable: {error}.") from None
        headers = self._http.register_headers("extra_headers", settings.extra_headers)
        return _EncodedPreamble(
            learned, adaptations, fields, encoded_fields, history_prefix, headers
        )

    def _encode_count_body(self, request: Request, field_names: Iterable[str]) -> bytes:
        return self._assemble_body(request, self._encode_preamble(request.preamble), field_names)

    def _assemble_body(
        self,
        request: Request,
        encoded_preamble: _EncodedPreamble,
        field_names: Iterable[str] | None = None,
    ) -> bytes:
        adaptations = encoded_preamble.adaptations
        overrides = self._build_request_fields(request, encoded_preamble.fields, adaptations)
        fields = encoded_preamble.encoded_fields | {
            name: _encode_member(name, value) for name, value in overrides.items()
        }
        members = (
            fields.values()
            if field_names is None
            else [fields.get(name, b"") for name in field_names]
        )
        encoder = self._get_history_encoder(request, adaptations)
        messages = encoder.encode_messages(request.messages)
        messages = self._add_cache_markers(messages, request, adaptations)
        prefix, suffix = encoded_preamble.history_prefix, encoder.encode_suffix()
        history = [*filter(None, [prefix, *messages, suffix])] or [b""]
        # Attach the JSON prefix and suffix before joining, so that the history is copied only once.
        history[0] = b'{%b"%b":[%b' % (b"".join(members), self.HISTORY.encode(), history[0])
        history[-1] += b"]}"
        return b",".join(history)

    def _get_history_encoder(
        self, request: Request, adaptations: frozenset[Adaptation]
    ) -> HistoryEncoder:
        encoder: HistoryEncoder | None = request.memo.get(self)
        if (
            encoder is None
            or encoder.adaptations != adaptations
            or len(encoder.encoded) > len(request.messages)
        ):
            encoder = request.memo[self] = HistoryEncoder(
                history_field=self.HISTORY,
                encode_message=self._encode_message,
                get_role=self._get_item_role,
                instructions=request.preamble.instructions,
                adaptations=adaptations,
                merges_user_messages=self._target.preset.merges_user_messages
                or not adaptations.isdisjoint((ALTERNATE_ROLES, INLINE_INSTRUCTIONS)),
            )
        return encoder

    def _build_tool_parameters(
        self,
        tool: ToolSchema,
        convert_schema: Callable[[Mapping[str, Any]], JsonObject] = schemas.to_tool_schema,
    ) -> JsonObject:
        if not re.fullmatch(self.TOOL_NAME, tool.name):
            raise MisuseError(
                f"{self.name} requires the name of tool {tool.name!r} to match {self.TOOL_NAME}."
            )
        try:
            return convert_schema(tool.parameters)
        except (schemas.SchemaError, RecursionError) as error:
            cause = "nests too deeply" if isinstance(error, RecursionError) else error
            message = f"{self.name} does not support tool {tool.name!r}, whose schema {cause}."
            raise MisuseError(message) from None

    def _build_output_schema(self, preamble: Preamble) -> JsonObject | None:
        """Return the schema for server-side enforcement, or `None` if that is unsupported."""
        is_supported = {
            "never": False,
            "without_tools": not preamble.tools,
            "by_model": self._target.traits.structured_output,
        }[self._target.preset.structured_output]
        schema = preamble.output_schema
        return schemas.to_strict_schema(schema) if is_supported and schema else None

    def _build_sampling_fields(self, preamble: Preamble) -> JsonObject:
        settings = preamble.settings
        if not self._target.traits.accepts_sampling_parameters(settings.reasoning_effort):
            return {}
        return {"temperature": settings.temperature, "top_p": settings.top_p}

    async def _fetch_token_count(
        self, url: httpx.URL, body: bytes, request: Request, field: str
    ) -> int | None:
        headers = self._encode_preamble(request.preamble).headers
        counts = await self._http.fetch_json(url, body, headers)
        return (get_token_count(counts, field) or None) if isinstance(counts, dict) else None


def _encode_member(name: str, value: Any) -> bytes:
    return b"" if value is None else b"%b:%b," % (to_json(name), to_json(value))


def _validate_rejection_fault(fault: Fault, request: Request) -> Fault:
    """Reclassify a media or state rejection as `bad_request` if `request` has no such part."""
    parts = (part for message in request.messages for part in message.parts)
    if fault.kind == "media_rejected":
        has_rejected_part = any(
            isinstance(part, Media) or getattr(part, "media", ()) for part in parts
        )
    elif fault.kind == "state_rejected":
        has_rejected_part = any(getattr(part, "state", None) for part in parts)
    else:
        return fault
    return fault if has_rejected_part else replace(fault, kind="bad_request")
