"""agentloop, through its public API and with all defaults.

Without a variant, it calls `run_node` with an event sink, on httpx. Variants, joined with `+`:
- "stream": calls `loop.stream`.
- "aiohttp": uses the aiohttp transport.
- "sqlite": uses a `SqliteStore`.
- "read_only": uses read-only tools, which can run concurrently.
- "catalogue": uses a vendor's model, whose context window and price are looked up.
"""

from contextvars import ContextVar
lazy from tempfile import TemporaryDirectory

import httpx

from agentloop import AgentLoop, Budget, ModelSettings, NodeInput, NodeSpec, TextDelta, tool
from agentloop.providers import connect
from tests.bench.spec import MAX_TURNS, SYSTEM_PROMPT, PromptRunner, Setup, TextCallback
lazy from agentloop.stores import SqliteStore

# All runs share one loop and one event sink, so the callback is per task.
text_callback: ContextVar[TextCallback] = ContextVar("text_callback")


def forward_text(event) -> None:
    if isinstance(event, TextDelta):
        text_callback.get()(event.text)


class LoopbackTransport(httpx.AsyncHTTPTransport):
    """Redirects a vendor's requests to the scripted server. Still loads the TLS certificates."""

    def __init__(self, base_url: str) -> None:
        super().__init__()
        self.url = httpx.URL(f"{base_url}/chat/completions")

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request.url = self.url
        return await super().handle_async_request(request)


async def open_provider(setup: Setup, variants: set[str]):
    if "catalogue" in variants:
        client = httpx.AsyncClient(transport=LoopbackTransport(setup.base_url))
        await setup.exit_stack.enter_async_context(client)
        vendor_url = "https://api.openai.com/v1"
        return connect("openai-chat:gpt-4.1", base_url=vendor_url, api_key="k", http_client=client)
    provider = connect(
        f"openai-chat:{setup.model}",
        base_url=setup.base_url,
        context_window=1_000_000,  # the server rejects a compacted history
        transport="aiohttp" if "aiohttp" in variants else "httpx",
    )
    return await setup.exit_stack.enter_async_context(provider)


async def open_sqlite_store(setup: Setup):
    directory = setup.exit_stack.enter_context(TemporaryDirectory())
    return await setup.exit_stack.enter_async_context(SqliteStore(f"{directory}/runs.db"))


async def build_runner(setup: Setup) -> PromptRunner:
    variants = set(setup.variant.split("+"))
    if unknown_variants := variants - {"", "stream", "aiohttp", "sqlite", "catalogue", "read_only"}:
        raise ValueError(f"unknown variants {unknown_variants}")
    has_price = "catalogue" in variants
    spec = NodeSpec(
        "bench",
        instructions=SYSTEM_PROMPT,
        tools=[tool(function, read_only="read_only" in variants) for function in setup.tools],
        # A `usd` limit is rejected unless the model's price was found.
        budget=Budget(turns=MAX_TURNS, usd=10) if has_price else Budget(turns=MAX_TURNS),
        settings=ModelSettings(extra_body={"user": setup.model} if has_price else {}),
    )
    loop = AgentLoop(
        await open_provider(setup, variants),
        store=await open_sqlite_store(setup) if "sqlite" in variants else None,
        on_event=None if "stream" in variants else forward_text,
    )

    async def run_node(prompt: str, on_text: TextCallback) -> str:
        text_callback.set(on_text)
        return (await loop.run_node(NodeInput(spec, prompt))).unwrap()

    async def stream_node(prompt: str, on_text: TextCallback) -> str:
        async with loop.stream(NodeInput(spec, prompt)) as stream:
            async for event in stream:
                if isinstance(event, TextDelta):
                    on_text(event.text)
            return stream.result.unwrap()

    return stream_node if "stream" in variants else run_node
