"""A scenario in which a model on a strict server reads pages with a tool on every turn."""

from dataclasses import dataclass
from functools import cache

from agentloop import AgentLoop, Budget, Compacted, NodeInput, NodeSpec, tool
from tests.budgets.texts import generate_text
from tests.providers.strict_server import Reply, StrictServer, estimate_tokens

INSTRUCTIONS = "You audit the harbour's ledgers.\n  Quote figures exactly: “1,024.50 €”."
TASK = (
    "Read every page of the ledger, 港务长's too, then say `Done.`\n\nSkip <none> & miss nothing."
)
REASONING = "The last page had nothing odd, so I will read on."
_VARIANT_COUNT = 16  # few texts, so that a tokenizer's counts can be cached


@cache
def _get_cached_text(kind, size, variant):
    return generate_text(kind, size, variant)


def create_page_source(kinds=("prose",), sizes=(400,)):
    """Return a function from page number to text. It cycles through `sizes` (bytes) per kind."""

    def get_page(number):
        size, kind = sizes[number % len(sizes)], kinds[number // len(sizes) % len(kinds)]
        return _get_cached_text(kind, size, number % _VARIANT_COUNT)

    return get_page


@dataclass
class ReaderModel:
    """A scripted model. It records turn requests, and summary requests, which have no tools."""

    turns: int
    calls_per_turn: int = 1
    reply_text: str = ""
    reasoning: str = REASONING
    summary_bytes: int = 600

    def __post_init__(self):
        self.turn_requests, self.summary_requests = [], []

    @property
    def call_count(self):
        return (self.turns - 1) * self.calls_per_turn

    def __call__(self, request):
        request.body = None  # saves memory: thousands of requests are retained
        if not request.tools:
            self.summary_requests.append(request)
            return _get_cached_text(
                "prose",
                min(self.summary_bytes, 2 * request.max_tokens),
                request.number % _VARIANT_COUNT,
            )
        self.turn_requests.append(request)
        if len(self.turn_requests) == self.turns:
            return "Done."
        first_page = (len(self.turn_requests) - 1) * self.calls_per_turn
        calls = [("read_page", {"number": first_page + n}) for n in range(self.calls_per_turn)]
        return Reply(self.reply_text, calls, self.reasoning)


def create_reading_job(get_page, turns, **options):
    @tool(read_only=True)
    async def read_page(number: int) -> str:
        """Read one page of the ledger."""
        return get_page(number)

    spec = NodeSpec("auditor", instructions=INSTRUCTIONS, tools=[read_page], **options)
    return NodeInput(spec, TASK, budget=Budget(turns=turns))


class ReadingScenario:
    """A run against a server whose context window is `window`. `options` go to `connect`."""

    def __init__(self, protocol, reader, window, count_tokens=estimate_tokens, **options):
        self.reader = reader
        self.server = StrictServer(protocol, reader, window=window, count_tokens=count_tokens)
        self.provider = self.server.connect(**{"context_window": window, **options})
        self.events = []

    async def run(self, get_page, **options):
        loop = AgentLoop(self.provider, on_event=self.events.append)
        self.result = await loop.run_node(
            create_reading_job(get_page, self.reader.turns, **options)
        )
        return self

    @property
    def compactions(self):
        return [event for event in self.events if isinstance(event, Compacted)]

    @property
    def extension_ratio(self):
        """The fraction of requests, including summaries, that extend the previous request."""
        return sum(request.extends_previous for request in self.server.requests) / len(
            self.server.requests
        )

    @property
    def cache_read_ratio(self):
        """The fraction of input tokens, including summaries, that were cache reads."""
        return self.server.billed_usage.cache_read_tokens / self.server.billed_usage.input_tokens
