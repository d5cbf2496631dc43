"""The input of one run of a node."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from agentloop.errors import MisuseError
from agentloop.messages import Media, Message
from agentloop.nodes.spec import NodeSpec
from agentloop.util.validation import check_items, check_type, is_blank, is_valid_name
from agentloop.values.approval import Decision
from agentloop.values.budget import Budget, SharedBudget
from agentloop.values.capability import Capability

type Content = str | Media | Sequence[str | Media]

_ITEM_TYPES: dict[str, type] = {
    "shared_budgets": SharedBudget,
    "history": Message,
    "decisions": Decision,
}


@dataclass(frozen=True, slots=True)
class Workflow:
    """The orchestrator's snapshot of a workflow. Tools can read it; the model cannot."""

    id: str
    node_id: str = ""
    revision: int = 0
    artifacts: Mapping[str, Any] = field(default_factory=dict)
    """JSON-serializable results of upstream nodes."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "artifacts", dict(self.artifacts))


@dataclass(frozen=True, slots=True)
class NodeInput[T = str]:
    """One run of a node."""

    spec: NodeSpec[T]
    prompt: Content
    _: KW_ONLY
    budget: Budget | None = None
    shared_budgets: Sequence[SharedBudget] = ()
    capability: Capability | None = None
    history: Sequence[Message] = ()
    """An earlier `result.messages`."""
    context: Content = ()
    """Content for this run only. It precedes the prompt in the request."""
    workflow: Workflow | None = None
    deps: Any = field(default=None, repr=False)
    run_id: str | None = None
    """The id of a stored run resumes that run."""
    decisions: Sequence[Decision] = ()
    approval_scope: str | None = None
    """The scope of remembered approvals. If `None`, they apply to this run only."""

    def __post_init__(self) -> None:
        check_type("spec", self.spec, NodeSpec)
        check_type("budget", self.budget, Budget | None)
        check_type("capability", self.capability, Capability | None)
        check_type("workflow", self.workflow, Workflow | None)
        for name, item_type in _ITEM_TYPES.items():
            expected = f"{item_type.__name__} objects"
            items = check_items(name, getattr(self, name), item_type, expected)
            object.__setattr__(self, name, items)
        for name in ("run_id", "approval_scope"):
            if (value := getattr(self, name)) is not None and not is_valid_name(value):
                raise MisuseError(f"{name} must be printable text or None, not {value!r}.")
        if len({shared.name for shared in self.shared_budgets}) < len(self.shared_budgets):
            raise MisuseError("Name each SharedBudget only once in shared_budgets.")
        for name in ("prompt", "context"):
            if not isinstance(content := getattr(self, name), str):
                object.__setattr__(self, name, tuple(get_content_parts(name, content)))
        if not get_content_parts("prompt", self.prompt):
            raise MisuseError("The prompt is empty; say what the node should do.")


def get_content_parts(parameter: str, content: Content) -> list[str | Media]:
    """Return the non-blank parts of a prompt or a context."""
    items = (content,) if isinstance(content, str | Media) else content
    parts = check_items(parameter, items, str | Media, "text and Media, or just text")
    return [part for part in parts if isinstance(part, Media) or not is_blank(part)]
