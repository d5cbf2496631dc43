"""The ground truth, as recorded by the simulated provider, tools, store and caller."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import anyio

from agentloop.memory_store import MemoryStore
from agentloop.provider import Fault, Request
from tests.simulation.plan import SECONDARY_FAULTS, AgentPlan, CapabilityPlan, Plan, ToolPlan
from tests.simulation.seeded_random import SeededRandom

EPOCH = 1_800_000_000  # the Unix time at which SeededClock starts
DRAFT_WORD = "tentative"  # only a <think> block contains it
SECRET_PREFIX = "s3cr3t"
API_KEY = f"{SECRET_PREFIX}-provider-0123456789"
ENVIRONMENT_SECRET = f'{SECRET_PREFIX}/environment+"0123456789"'  # JSON and URLs escape it
URL_PASSWORD = f"{SECRET_PREFIX}-url"
_MAX_TICKS = 200_000


class Invariant(IntEnum):
    BUDGET = 1
    EFFECTS = 2
    SUCCESS = 3
    HISTORY = 4
    TERMINATION = 5
    JOURNAL = 6
    SECRETS = 7


class Violation(NamedTuple):
    invariant: Invariant
    message: str

    def __str__(self):
        return f"invariant {self.invariant} ({self.invariant.name.lower()}): {self.message}"


class World:
    def __init__(self, seed, allows_secondary_faults=True):
        self.seed = seed
        self.rng = SeededRandom(seed)
        self.secondary_rng = SeededRandom(f"secondary {seed}")
        self.plan = Plan(self.rng, self.secondary_rng, allows_secondary_faults)
        self.store = MemoryStore()
        self.shared_accounts = {
            name: BudgetAccount(f"shared:{name}", dict(limits))
            for name, limits in self.plan.shared_limits.items()
        }
        self.jobs: list[Job] = []
        self.remembered_approvals = set()
        self.idempotency_key_owners = {}  # idempotency key -> (job, call signature)
        self.is_billing_knowable = True
        self.violations: list[Violation] = []
        self.injected_faults = set()
        self.coverage = set()
        self.trace = []
        self._last_id = 0

    def allocate_id(self):
        self._last_id += 1
        return self._last_id

    def add_violation(self, invariant, message):
        self.violations.append(Violation(invariant, message))
        self.add_trace("VIOLATION", message)

    def add_trace(self, *fields):
        self.trace.append((anyio.current_time(), *fields))


@dataclass(eq=False)
class BudgetAccount:
    """The usage billed to a shared budget, or to a node and its descendants."""

    scope: str
    requested_limits: dict
    """The limits that the caller passed."""
    billed: Counter = field(default_factory=Counter)
    max_in_flight: Counter = field(default_factory=Counter)
    """The usage that the in-flight requests would add if each reached its `max_tokens`."""
    is_underestimated: bool = False
    """Whether an overbilling server billed a call more than its reservation."""
    exceeded_at: dict = field(default_factory=dict)
    """The time at which overbilling exceeded each limit, by (key, limit)."""


@dataclass(eq=False, kw_only=True)
class Node(BudgetAccount):
    agent: AgentPlan
    prompt: str
    parent: Node | None = None
    capabilities: list[CapabilityPlan] = field(default_factory=list)
    run_id: str | None = None
    children: dict = field(default_factory=dict)
    """Child nodes by (call id, prompt)."""
    reply_count: int = 0
    request_index: int = 0
    """The length of the trace at the latest request for a turn."""
    answers: dict = field(default_factory=dict)
    """(output, user messages in the request) of each complete, valid final reply, by its text."""
    effects: dict = field(default_factory=dict)
    """The executions of each tool call, by call id."""
    elapsed_seconds: float = 0.0
    """The total running time in the workers that stored a termination."""

    @property
    def self_and_ancestors(self):
        return [self, *self.parent.self_and_ancestors] if self.parent else [self]


@dataclass(eq=False, kw_only=True)
class Effect:
    """One execution of a tool call."""

    worker: Worker
    node: Node
    tool: ToolPlan
    call_id: str
    signature: tuple[str, str]
    idempotency_key: str
    is_write: bool
    request_index: int
    """The `Node.request_index` of the reply that contained the call."""
    started_at: float
    ended_at: float | None = None
    outcome: str = "interrupted"
    is_committed: bool = False
    service_fault: str | None = None
    artifacts: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.tool.name} {self.node.run_id} {self.call_id}"


@dataclass
class Exchange:
    """One request, and what the server sent in response."""

    model: str
    request: Request
    is_turn: bool
    fault: Fault | None = None
    finish_reason: str | None = None
    calls: list | None = None
    """The signatures of the reply's calls, if the reply is complete and they are all valid."""
    trailing_chunks: list = field(default_factory=list)
    """The chunks that follow the last finish reason."""
    is_refused: bool = False
    has_stalled: bool = False


@dataclass(eq=False)
class Job:
    """One root run, across all the workers that execute it."""

    run_id: str
    root: Node
    default_limits: dict
    max_limits: dict
    shared_accounts: list[BudgetAccount]
    history: tuple
    approval_scope: str | None
    nodes: dict = field(default_factory=dict)
    """Nodes by run id."""
    input_capabilities: list[CapabilityPlan] = field(default_factory=list)
    """The `NodeInput.capability` of each worker that has opened the run."""
    approved_calls: set = field(default_factory=set)
    denied_calls: set = field(default_factory=set)
    steering_messages: list[str] = field(default_factory=list)
    decisions: dict = field(default_factory=dict)
    failed_writes: dict = field(default_factory=dict)
    """(effect, length of the trace at its end) of each failure since a success, by signature."""
    terminated_workers: list[Worker] = field(default_factory=list)
    """The workers that stored the root's termination."""


@dataclass(eq=False)
class Worker:
    """The state of one `run_node` call on a root node, in its own simulated process."""

    world: World
    job: Job
    fault_rates: dict
    capability: CapabilityPlan
    decisions: tuple
    is_fault_free: bool = False
    alive: bool = True
    has_returned: bool = False
    had_conflict: bool = False
    """Whether another writer appended first."""
    injected_faults: set = field(default_factory=set)
    scheduled_faults: dict = field(default_factory=dict)
    """The callbacks that inject external faults, by tick number."""
    tick_count: int = 0
    active_operation_count: int = 0
    """The number of open streams, running tools and pending store calls."""
    reservation_ids: set = field(default_factory=set)
    inherited_capabilities: list[CapabilityPlan] = field(default_factory=list)
    written_entries: list = field(default_factory=list)
    journal: tuple = ()
    """The stored journal, as of this worker's last read or write."""
    opened_nodes: dict = field(default_factory=dict)
    """(time at which this worker opened the node, `elapsed_seconds` at that time), by node."""
    stored_attempts: dict = field(default_factory=dict)
    stored_intents: dict = field(default_factory=dict)
    events: list = field(default_factory=list)
    steering_messages: list[str] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    exchanges: dict = field(default_factory=dict)
    turn_exchanges: dict = field(default_factory=dict)
    """The latest exchange, and the latest exchange for a turn, by node."""
    adaptation_count: int = 0
    interrupt_write: Callable | None = None
    """Injects this worker's kind of stop or cancellation."""
    started_at: float = field(default_factory=anyio.current_time)
    interrupted_at: float | None = None
    forced_at: float | None = None
    last_tick_at: float = 0.0
    result: Any = None
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)

    def __post_init__(self):
        self.id = self.world.allocate_id()

    @property
    def name(self):
        return f"{self.job.run_id}#{self.id}"

    def draw_fault(self, fault):
        """Return whether to inject `fault` at this point, and record it if so."""
        if fault not in self.fault_rates:
            return False
        rng = self.world.secondary_rng if fault in SECONDARY_FAULTS else self.world.rng
        if is_injected := rng.draw_bool(self.fault_rates[fault]):
            self.record_fault(fault)
        return is_injected

    def draw_secret_suffix(self):
        """Return text with a secret to append to a result or an error message, or `""`."""
        if not self.draw_fault("secret"):
            return ""
        return f" Used {self.world.secondary_rng.choice((API_KEY, ENVIRONMENT_SECRET))}."

    def record_fault(self, fault):
        self.injected_faults.add(fault)
        self.world.injected_faults.add(fault)
        self.world.coverage.add(f"fault: {fault}")
        self.world.add_trace(self.name, fault)

    def advance_tick(self):
        """Count one external call by the kernel, and inject the fault scheduled for it."""
        self.tick_count, self.last_tick_at = self.tick_count + 1, anyio.current_time()
        if self.has_returned:
            message = "The run made an external call after it returned."
            self.world.add_violation(Invariant.TERMINATION, message)
        elif self.tick_count == _MAX_TICKS:
            message = f"The run did not terminate within {_MAX_TICKS} ticks."
            self.world.add_violation(Invariant.TERMINATION, message)
            self.inject_crash()
        elif inject_fault := self.scheduled_faults.pop(self.tick_count, None):
            inject_fault()

    async def simulate_latency(self, max_seconds):
        """Sleep for up to `max_seconds`. 0 only yields to other tasks; `None` does not yield."""
        self.advance_tick()
        if max_seconds is not None:
            await anyio.sleep(max_seconds * self.world.rng.choice((0, 0.1, 0.5, 1)))

    def inject_crash(self):
        self.alive = False
        self.cancel_scope.cancel()


CURRENT_WORKER: ContextVar[Worker] = ContextVar("worker")
CURRENT_NODE: ContextVar[Node] = ContextVar("node")
