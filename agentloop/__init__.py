"""An async agent kernel: never over budget, never a repeated side effect, never a false success."""

from agentloop.context import ContextStrategy
from agentloop.errors import MisuseError
from agentloop.events import (
    ApprovalAnswered,
    ApprovalRequested,
    AttemptDiscarded,
    AttemptEnded,
    AttemptStarted,
    BudgetWarning,
    CallFinished,
    CallStarted,
    Compacted,
    Corrected,
    Event,
    InputDropped,
    LimitLearned,
    LoopWarning,
    Noticed,
    Overspent,
    ReasoningDelta,
    RunOpened,
    RunStarted,
    RunStopped,
    Sampled,
    Steered,
    Stripped,
    TextDelta,
)
from agentloop.kernel.compaction.default_strategy import DefaultContext
from agentloop.loop import AgentLoop, fold
from agentloop.messages import Media, Message
from agentloop.nodes.input import NodeInput, Workflow
from agentloop.nodes.result import IncompleteError, NodeResult
from agentloop.nodes.spec import NodeSpec, Tool
from agentloop.nodes.tool_context import ToolContext, ToolError
from agentloop.nodes.tool_decorator import tool
from agentloop.provider import ModelSettings, Provider
from agentloop.store import Store
from agentloop.stream import RunStream
from agentloop.termination import Termination, TerminationKind
from agentloop.values.approval import Decision, PendingCall
from agentloop.values.budget import Budget, SharedBudget
from agentloop.values.capability import Capability
from agentloop.values.detectors import (
    DEFAULT_DETECTORS,
    ErrorStreak,
    NoNewEvidence,
    RepeatCycle,
    RepeatedSearchQuery,
    RepeatedToolCall,
    RetryStorm,
)
from agentloop.values.receipt import Artifact, Receipt
from agentloop.values.tuning import Tuning
from agentloop.values.usage import Usage

__all__ = [
    "DEFAULT_DETECTORS",
    "AgentLoop",
    "ApprovalAnswered",
    "ApprovalRequested",
    "Artifact",
    "AttemptDiscarded",
    "AttemptEnded",
    "AttemptStarted",
    "Budget",
    "BudgetWarning",
    "CallFinished",
    "CallStarted",
    "Capability",
    "Compacted",
    "ContextStrategy",
    "Corrected",
    "Decision",
    "DefaultContext",
    "ErrorStreak",
    "Event",
    "IncompleteError",
    "InputDropped",
    "LimitLearned",
    "LoopWarning",
    "Media",
    "Message",
    "MisuseError",
    "ModelSettings",
    "NoNewEvidence",
    "NodeInput",
    "NodeResult",
    "NodeSpec",
    "Noticed",
    "Overspent",
    "PendingCall",
    "Provider",
    "ReasoningDelta",
    "Receipt",
    "RepeatCycle",
    "RepeatedSearchQuery",
    "RepeatedToolCall",
    "RetryStorm",
    "RunOpened",
    "RunStarted",
    "RunStopped",
    "RunStream",
    "Sampled",
    "SharedBudget",
    "Steered",
    "Store",
    "Stripped",
    "Termination",
    "TerminationKind",
    "TextDelta",
    "Tool",
    "ToolContext",
    "ToolError",
    "Tuning",
    "Usage",
    "Workflow",
    "fold",
    "tool",
]
