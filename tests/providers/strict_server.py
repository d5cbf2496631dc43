"""Validating mock servers for the four protocols, used through `httpx.MockTransport`.

    def select_reply(request):                          # a str is a text reply
        if request.number < 3:
            return Reply(thinking="Hm.", calls=[("search", {"query": "x"}), ("search", {...})])
        return "Done."

    server = StrictServer("anthropic", select_reply, window=8000)   # any of PROTOCOLS
    provider = server.connect(context_window=8000)                  # accepts `connect`'s options
    ...
    assert not server.rejections and not server.overflow_count

A server responds with 400, and appends the reason to `rejections`, if a request violates its
vendor's rules: a call without a result or the reverse, an invalid or duplicate id, empty content,
reasoning state that is missing, modified or from another issuer, or Anthropic thinking whose prefix
has changed.

A request that exceeds `window` gets the vendor's overflow error and increments `overflow_count`.
As with the real APIs, `max_tokens` counts against `window` only on Chat Completions.

Each accepted request is appended to `server.requests` as a `RecordedRequest`. `reply` may also
return an `httpx.Response`, which is sent unchanged. A reply longer than `max_tokens` is truncated.

Usage is reported, and summed in `server.billed_usage`. A block costs `count_tokens(text)`, by
default a quarter of its bytes, plus 3. The token count endpoints are implemented, and increment
`server.token_count_requests`. Anthropic's cache is simulated: breakpoints, a lookback of 20 blocks,
a minimum of 1,024 tokens, and cache reads and writes in the usage. `server.handle_request` is the
underlying request handler.
"""

import json
from dataclasses import dataclass, field, replace
from itertools import accumulate

import httpx

from agentloop.values.usage import Usage
from tests.providers.strict_protocols import DIALECTS, RequestRejectedError, compute_digest
from tests.providers.support import VENDORS, connect_mock

PROTOCOLS = tuple(DIALECTS)
MIN_CACHED_TOKENS = 1024
LOOKBACK_BLOCKS = 20


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    """(tool name, arguments) pairs. The arguments are a dict or raw text."""
    thinking: str = ""
    """Sent with the vendor's opaque state, which later requests must return."""
    finish: str = "stop"
    """Also "length" or "refusal". Any other value is sent verbatim as the finish reason."""


@dataclass
class RecordedRequest:
    number: int
    """The zero-based index among the accepted requests."""
    body: dict = field(repr=False)
    blocks: list = field(repr=False)
    """The request as a flat, vendor-neutral list of `strict_protocols.Block`."""
    max_tokens: int
    allows_tools: bool
    usage: Usage
    """Input and cache token counts. Output counts are added when the response is built."""
    extends_previous: bool
    """Whether the previous request is a prefix of this one, ignoring cache markers."""

    def get_texts(self, *kinds):
        return [block.text for block in self.blocks if block.kind in kinds]

    @property
    def system(self):
        return "\n".join(self.get_texts("system"))

    @property
    def tools(self):
        return [block.name for block in self.blocks if block.kind == "tool"]

    @property
    def results(self):
        return self.get_texts("result")

    @property
    def text(self):
        """The text of the conversation, without instructions and tool definitions."""
        return "\n".join(self.get_texts("user", "assistant", "call", "result"))


def estimate_tokens(text):
    return -(-len(text.encode()) // 4)


class StrictServer:
    def __init__(self, protocol, reply, *, window=None, count_tokens=estimate_tokens):
        self.protocol = protocol
        self.requests = []
        self.rejections = []
        self.overflow_count = 0
        self.token_count_requests = 0
        self.billed_usage = Usage()
        self._dialect = DIALECTS[protocol]()
        self._select_reply = reply
        self._window = window
        self._count_tokens = count_tokens
        self._cached_prefixes = set()
        self._last_prefix = None

    def connect(self, model="strict", **options):
        """Return a provider on a non-vendor host, with no default price or context window."""
        options = {"base_url": f"http://{self.protocol}.test/v1", **options}
        return connect_mock(f"{VENDORS[self.protocol]}:{model}", self.handle_request, **options)

    def handle_request(self, request):
        dialect, body = self._dialect, json.loads(request.content)
        is_count_request = request.url.path.endswith(
            ("count_tokens", "input_tokens", ":countTokens")
        )
        try:
            blocks = dialect.parse_request(body.get("generateContentRequest", body))
            dialect.validate_blocks(blocks)
        except RequestRejectedError as reason:
            self.rejections.append(str(reason))
            return httpx.Response(400, json=dialect.build_error(str(reason)))
        cumulative_tokens = list(accumulate(self._count_tokens(block.text) + 3 for block in blocks))
        if is_count_request:
            self.token_count_requests += 1
            return httpx.Response(
                200,
                json={"input_tokens": cumulative_tokens[-1], "totalTokens": cumulative_tokens[-1]},
            )
        max_tokens = dialect.get_max_tokens(body)
        if self._window and (
            error := dialect.check_context_window(cumulative_tokens[-1], max_tokens, self._window)
        ):
            self.overflow_count += 1
            return httpx.Response(400, json=error)
        prefixes = list(
            accumulate((block.serialized for block in blocks), compute_digest, initial="")
        )[1:]
        usage = self._compute_input_usage(blocks, prefixes, cumulative_tokens)
        extends_previous, self._last_prefix = self._last_prefix in prefixes, prefixes[-1]
        recorded = RecordedRequest(
            len(self.requests),
            body,
            blocks,
            max_tokens,
            dialect.are_tools_allowed(body),
            usage,
            extends_previous,
        )
        self.requests.append(recorded)
        # The tag keeps ids unique across models, even on one protocol.
        return self._build_response(
            recorded, compute_digest(body.get("model", request.url.path))[:3]
        )

    def _compute_input_usage(self, blocks, prefixes, cumulative_tokens):
        marker_indexes = [
            index
            for index, block in enumerate(blocks)
            if block.has_cache_marker and cumulative_tokens[index] >= MIN_CACHED_TOKENS
        ]
        lookback_indexes = {
            index
            for marker_index in marker_indexes
            for index in range(max(marker_index - LOOKBACK_BLOCKS, 0), marker_index + 1)
        }
        cache_read_tokens = max(
            (
                cumulative_tokens[index]
                for index in lookback_indexes
                if prefixes[index] in self._cached_prefixes
            ),
            default=0,
        )
        self._cached_prefixes.update(prefixes[marker_index] for marker_index in marker_indexes)
        cache_write_tokens = (
            cumulative_tokens[marker_indexes[-1]] - cache_read_tokens if marker_indexes else 0
        )
        return Usage(
            cumulative_tokens[-1],
            cache_read_tokens=cache_read_tokens,
            cache_write_tokens=cache_write_tokens,
        )

    def _build_response(self, recorded, model_tag):
        reply = self._select_reply(recorded)
        if isinstance(reply, httpx.Response):
            return reply
        reply, output_tokens = self._truncate_reply(
            Reply(reply) if isinstance(reply, str) else reply, recorded.max_tokens
        )
        reasoning_tokens = self._count_tokens(reply.thinking)
        recorded.usage = replace(
            recorded.usage, output_tokens=output_tokens, reasoning_tokens=reasoning_tokens
        )
        self.billed_usage += recorded.usage
        events = self._dialect.iter_events(
            reply, recorded.usage, f"{model_tag}{recorded.number:05}"
        )
        content = b"".join(map(self._dialect.encode_event, events))
        return httpx.Response(200, content=content, headers={"content-type": "text/event-stream"})

    def _truncate_reply(self, reply, max_tokens):
        remaining_tokens, is_truncated = max_tokens, False

        def truncate_text(text):
            nonlocal remaining_tokens, is_truncated
            while (token_count := self._count_tokens(text)) > remaining_tokens:
                text, is_truncated = text[: len(text) * remaining_tokens // token_count], True
            remaining_tokens -= token_count
            return text

        thinking, text = truncate_text(reply.thinking), truncate_text(reply.text)
        calls = [
            (
                name,
                truncate_text(arguments if isinstance(arguments, str) else json.dumps(arguments)),
            )
            for name, arguments in reply.calls
            if not is_truncated
        ]
        return Reply(
            text, calls, thinking, "length" if is_truncated else reply.finish
        ), max_tokens - remaining_tokens
