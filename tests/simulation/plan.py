"""The configuration that a seed generates: agents, tools, models, limits and fault rates."""

from dataclasses import dataclass, field, replace
from decimal import Decimal

from agentloop import Tuning

HOSTS = ("a.test", "b.test", "c.test")
SHARED_KEYS = ("tokens", "input_tokens", "output_tokens", "usd", "model_calls", "tool_calls")
PER_TOOL_PREFIX = "calls_per_tool:"

# A seed enables only some fault kinds, so that frequent faults do not mask rare ones.
# Each value is the fault's maximum probability at one injection point.
_MODEL_FAULTS = {
    **dict.fromkeys(("rejected", "invalid_answer"), 0.85),
    **dict.fromkeys(("rate_limit", "incomplete_stream", "no_usage"), 0.5),
    **dict.fromkeys(("long_text", "max_output"), 0.5),
    **dict.fromkeys(("stall", "error_in_200", "bad_call", "bad_id", "repeat", "read_result"), 0.3),
    **dict.fromkeys(("permanent_error", "refusal", "pause", "provider_bug", "bad_tool_call"), 0.1),
    **dict.fromkeys(("state_rejected", "media_rejected", "count_fails"), 0.2),
    "infinite_loop": 1.0,
}
_TOOL_FAULTS = {
    **dict.fromkeys(("tool_error", "tool_hangs", "unknown_outcome", "large_result", "media"), 0.6),
    **dict.fromkeys(("policy_raises", "sink_raises"), 0.15),
    "validator_raises": 0.7,
    "strategy_raises": 0.01,
    "slow_cleanup": 1.0,
}
_CALLER_FAULTS = dict.fromkeys(("cancel", "native_cancel", "stop", "exit_stream", "steer"), 0.9)
_DATA_LOSS_FAULTS = {"crash": 0.9, "second_writer": 0.9, "store_fails": 0.04, "store_hangs": 0.02}
# These are drawn from a second generator. Without them, a seed keeps its execution path when a kind
# is added here, so a regression seed still reaches the case that it found.
SECONDARY_FAULTS = {
    **dict.fromkeys(("response_lost", "fails_after_effect", "stop_during_write"), 0.6),
    **dict.fromkeys(("early_artifact", "secret", "restated_call", "keep_alive"), 0.9),
    **dict.fromkeys(("connect_fails", "think_block", "textual_call", "late_content"), 0.5),
    **dict.fromkeys(("request_adapted", "request_too_large", "describe_fails"), 0.5),
    **dict.fromkeys(("refused", "not_retryable", "endless_keep_alive", "describe_hangs"), 0.2),
}
FAULTS = _MODEL_FAULTS | _TOOL_FAULTS | _CALLER_FAULTS | _DATA_LOSS_FAULTS | SECONDARY_FAULTS

# A scenario stresses one part of the kernel, in addition to the seed's other faults.
_SCENARIOS = (*["any"] * 3, *["budgets"] * 2, *["small_context"] * 2, "trees", "siblings")
_DEPTHS_BY_SCENARIO = {"trees": (1, 1, 2, 2, 3), "siblings": (1,)}


@dataclass
class CapabilityPlan:
    """The checker's own representation of a `Capability`."""

    read_only: bool = False
    tools: tuple[str, ...] | None = None
    hosts: tuple[str, ...] | None = None
    expires: float | None = None


@dataclass
class ModelPlan:
    name: str
    context_window: int
    max_output_tokens: int
    declares_limits: bool
    counts_tokens: bool
    reasoning: str | None
    reports_usage_early: bool
    """Whether input usage is sent when the stream opens, and total usage before `Finish`."""
    reports_cost: bool
    token_prices: tuple[Decimal, Decimal]
    """USD per million input tokens and per million output tokens."""
    overbilling: str | None
    """How a call can exceed its reservation: `dense_tokens` or `ignores_max_tokens`."""


@dataclass
class ToolPlan:
    name: str
    kind: str
    """`plain`, `delegate`, or `spawn` for a custom tool that calls `run_child`."""
    read_only: bool
    idempotent: bool
    parallel: bool
    approval: bool
    confined: bool
    timeout: float | None
    policy_rule: str
    """The policy's response to a call of this tool."""
    child: AgentPlan | None = None
    child_limits: dict = field(default_factory=dict)
    child_capability: CapabilityPlan = field(default_factory=CapabilityPlan)
    child_count: int = 1
    concurrent_children: bool = False
    races_children: bool = False
    """Whether the first child to terminate cancels the others."""
    works_after_children: bool = False
    interruptible: bool = False
    deduplicates: bool = False
    """Whether the tool's service commits each idempotency key only once."""

    @property
    def repeatable(self):
        return self.read_only or self.idempotent


@dataclass
class AgentPlan:
    name: str
    depth: int
    """The number of levels of descendant agents."""
    tools: list[ToolPlan]
    models: list[ModelPlan]
    summary_model: ModelPlan | None
    tool_turn_count: int
    """The number of replies with tool calls before the final answer."""
    has_typed_output: bool
    has_validator: bool
    limits: dict
    capability: CapabilityPlan
    wrap_up: bool | None
    max_context: int | None
    max_tokens: int | None


class Plan:
    def __init__(self, rng, secondary_rng, allows_secondary_faults):
        self._rng, self._secondary_rng = rng, secondary_rng
        self._has_secondary_faults = allows_secondary_faults and secondary_rng.draw_bool(0.5)
        self._names = []
        self.backend = "trio" if rng.draw_bool(0.15) else "asyncio"
        self.scenario = rng.choice(_SCENARIOS)
        self._stresses_budgets = self.scenario in ("budgets", "siblings")
        self.has_small_context = self.scenario == "small_context" or rng.draw_bool(0.1)
        self.overbilling = rng.draw_optional(
            0.25 * self._stresses_budgets, rng.choice(("dense_tokens", "ignores_max_tokens"))
        )
        self.fault_rates = self._draw_fault_rates() | self._draw_secondary_fault_rates()
        self.store_latency = rng.choice((None, None, 0, 0.01, 0.2))
        self.serializes_entries = rng.draw_bool(0.2)

        self.has_policy = rng.draw_bool(0.35)
        self._approval_rate = rng.choice((0, 0, 0.2, 0.5))
        self._limit_rate = rng.choice((0, 0.1, 0.3) if self.scenario == "any" else (0, 0, 0.1))
        self._restriction_rate = rng.choice((0, 0, 0.3))
        depth = rng.choice(_DEPTHS_BY_SCENARIO.get(self.scenario, (0, 0, 0, 1)))
        self.root = self._draw_agent(depth, is_root=True)
        self.default_limits, self.max_limits = self.draw_limits(0.3), self.draw_limits(0.3)
        self.capability = self.draw_capability()
        self.shared_limits = {
            name: self._draw_shared_limits()
            for name in rng.draw_subset(("team", "day"), 0.3 if self._stresses_budgets else 0.17)
        }
        if self._stresses_budgets:
            key = rng.choice(SHARED_KEYS[:4])
            limit = self._draw_limit(key)
            rng.choice((self.root.limits, *self.shared_limits.values()))[key] = limit
        if self.scenario == "siblings" and rng.draw_bool(0.4):
            self.root.limits["model_calls"] = rng.randint(3, 10)
        is_concurrent = rng.draw_bool(0.6 if self.shared_limits and not self.root.depth else 0.1)
        self.job_count = rng.choice((2, 2, 3)) if is_concurrent else 1
        self.tuning = Tuning(
            retries=rng.choice((1, 4, 4)),
            parallel_calls=rng.choice((1, 2, 16, 16, 16)),
            max_depth=rng.choice((1, 3, 3, 3)),
            max_children=rng.choice((2, 6, 6, 6)),
            result_bytes=rng.choice((2000, 64 << 10)),
            stop_grace=secondary_rng.choice((0, 1, 5, 5)) if self._has_secondary_faults else 5,
        )

    def _draw_secondary_fault_rates(self):
        if not self._has_secondary_faults:
            return {}
        rng, max_rates = self._secondary_rng, list(SECONDARY_FAULTS.items())
        rates = {fault: 0.3 * max_rate for fault, max_rate in rng.draw_subset(max_rates, 0.15)}
        return rates | dict(rng.sample(max_rates, 3))

    def _draw_fault_rates(self):
        rng = self._rng
        enabled_fraction = rng.choice(
            (0.05, 0.15, 0.3, 0.5) if self.scenario == "any" else (0.03, 0.1, 0.2)
        )
        # The usage billed by an overbilling server is unknowable once its usage report is lost.
        external_faults = _CALLER_FAULTS | ({} if self.overbilling else _DATA_LOSS_FAULTS)
        max_rates = _MODEL_FAULTS | _TOOL_FAULTS | external_faults
        rates = {
            fault: max_rate * rng.choice((0.3, 0.3, 1))
            for fault, max_rate in max_rates.items()
            if rng.draw_bool(enabled_fraction + 0.15 * (fault in external_faults))
        }
        rates |= rng.sample(list(max_rates.items()), 2)  # two faults get their maximum rate
        return rates | ({"max_output": rng.choice((0.3, 0.8))} if self._stresses_budgets else {})

    def draw_limits(self, weight=1.0):
        all_keys = (*SHARED_KEYS, "seconds", "turns", f"{PER_TOOL_PREFIX}write*")
        keys = self._rng.draw_subset(all_keys, self._limit_rate * weight)
        return {key: self._draw_limit(key) for key in keys}

    def _draw_shared_limits(self):
        keys = self._rng.sample((*SHARED_KEYS, "tokens", f"{PER_TOOL_PREFIX}write*"), 2)
        return {key: 2 * self._draw_limit(key) for key in keys}

    def _draw_limit(self, key):
        rng = self._rng
        if key == "usd":
            return Decimal(rng.draw_log_uniform(3_000, 200_000)) / 1_000_000
        if key in ("tokens", "input_tokens"):
            return rng.draw_log_uniform(1_000, 30_000)
        low, high = {"output_tokens": (200, 8_000), "seconds": (1, 200)}.get(key, (1, 12))
        return rng.draw_log_uniform(low, high)

    def draw_capability(self):
        rng = self._rng
        if not rng.draw_bool(self._restriction_rate):
            return CapabilityPlan()
        globs = ("read*", "write*", "put*", "agent*", "spawn*", *self._names)
        return CapabilityPlan(
            read_only=rng.draw_bool(0.3),
            tools=rng.draw_optional(0.5, rng.draw_subset(globs, 0.5)),
            hosts=rng.draw_optional(0.3, rng.draw_subset(HOSTS, 0.6)),
            expires=rng.draw_optional(0.2, rng.draw_log_uniform(1, 100) / 4),
        )

    def draw_revised_root(self):
        """Return the root agent after a redeployment: a new model and a subset of its tools."""
        tools = list(self._rng.draw_subset(self.root.tools, 0.8))
        return replace(self.root, tools=tools, models=[self._draw_model(), *self.root.models[:1]])

    def _allocate_name(self, prefix):
        self._names.append(f"{prefix}_{len(self._names)}")
        return self._names[-1]

    def _draw_agent(self, depth, is_root=False):
        rng = self._rng
        tools = [
            self._draw_tool("plain")
            for _ in range(rng.choice((0, 1, 1, 2) if depth else (0, 1, 1, 2, 2, 3, 3)))
        ]
        for _ in range(rng.choice((1, 1, 2)) if depth else 0):
            kind = rng.choice(("delegate", "spawn"))
            tools.append(self._draw_tool(kind, self._draw_agent(depth - 1)))
        root_turn_range = (4, 10) if self.has_small_context else (1, 4)
        return AgentPlan(
            name=self._allocate_name("agent"),
            depth=depth,
            tools=tools,
            models=[self._draw_model() for _ in range(rng.choice((1, 1, 1, 2, 3)))],
            summary_model=self._draw_model() if rng.draw_bool(0.15) else None,
            tool_turn_count=rng.draw_log_uniform(*root_turn_range if is_root else (1, 2)),
            has_typed_output=rng.draw_bool(0.2),
            has_validator=rng.draw_bool(0.35),
            limits=self.draw_limits(0.5),
            capability=self.draw_capability(),
            wrap_up=rng.choice((None, None, True, False)),
            max_context=rng.draw_optional(
                0.3 * self.has_small_context, rng.draw_log_uniform(300, 1500)
            ),
            max_tokens=rng.draw_optional(0.15, rng.draw_log_uniform(30, 2000)),
        )

    def _draw_tool(self, kind, child=None):
        rng = self._rng
        is_delegate = kind == "delegate"
        prefix = "put" if is_delegate else rng.choice(("read", "put", "write", "write"))
        policy_rules = ("allow", "allow", "allow", "deny", "ask", "decide")
        tool = ToolPlan(
            name=child.name if is_delegate else self._allocate_name("spawn" if child else prefix),
            kind=kind,
            read_only=prefix == "read",
            idempotent=prefix == "put",
            parallel=self.scenario == "siblings" or rng.draw_bool(0.4),
            approval=rng.draw_bool(self._approval_rate),
            confined=is_delegate or rng.draw_bool(0.6),
            timeout=None if is_delegate else rng.choice((2.0, 120.0, 120.0)),
            policy_rule=rng.choice(policy_rules) if self.has_policy else "allow",
            child=child,
        )
        if kind == "plain" and self._has_secondary_faults:
            tool.interruptible = self._secondary_rng.draw_bool(0.15)
            tool.deduplicates = self._secondary_rng.draw_bool(0.5)
        tool.deduplicates |= tool.idempotent
        if kind == "spawn":
            tool.child_limits, tool.child_capability = self.draw_limits(), self.draw_capability()
            tool.child_count, tool.concurrent_children = rng.choice((1, 2, 3)), rng.draw_bool(0.7)
            tool.races_children, tool.works_after_children = rng.draw_bool(0.25), rng.draw_bool(0.5)
        return tool

    def _draw_model(self):
        rng = self._rng
        family = rng.choice(("gpt-5", "claude-sonnet-4", "gemini", "local"))
        return ModelPlan(
            name=f"sim{rng.getrandbits(24)}:{family}",
            context_window=(
                rng.draw_log_uniform(700, 2500)
                if self.has_small_context
                else rng.choice((16_000, 200_000))
            ),
            max_output_tokens=rng.choice((300, 4096, 4096, 32_000)),
            declares_limits=rng.draw_bool(0.8),
            counts_tokens=rng.draw_bool(0.4),
            reasoning=rng.draw_optional(
                0.1 if self.scenario == "siblings" else 0.25, rng.choice(("visible", "hidden"))
            ),
            reports_usage_early=rng.draw_bool(0.4),
            reports_cost=rng.draw_bool(0.2),
            token_prices=(Decimal(rng.randint(1, 50)) / 10, Decimal(rng.randint(1, 20))),
            overbilling=self.overbilling,
        )
