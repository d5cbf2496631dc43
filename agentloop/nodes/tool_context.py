"""The interface between a running tool and its run."""

from typing import Protocol

from agentloop.nodes.input import Content, Workflow
from agentloop.nodes.result import NodeResult
from agentloop.nodes.spec import NodeSpec
from agentloop.values.budget import Budget
from agentloop.values.capability import Capability


class ToolError(Exception):
    """Raise it in a tool to report an error to the model, without a traceback.

    Args:
        unknown: Whether the outcome of a writing call is unknown. By default it is if the error was
            raised while handling a timeout or a lost connection.
        verbatim: `message` is the whole result text, so the kernel adds no prefix or advice.
    """

    def __init__(
        self, message: str, *, unknown: bool | None = None, verbatim: bool = False
    ) -> None:
        super().__init__(message)
        self.unknown, self.verbatim = unknown, verbatim


class ToolContext[Deps](Protocol):
    """A tool receives the context of its call in the parameter that has this annotation."""

    @property
    def deps(self) -> Deps: ...

    @property
    def workflow(self) -> Workflow | None:
        """A copy of the run's workflow snapshot."""

    @property
    def run_id(self) -> str: ...

    @property
    def call_id(self) -> str: ...

    @property
    def idempotency_key(self) -> str:
        """Unchanged when this call is executed again, or repeated after an `unknown` result."""

    @property
    def capability(self) -> Capability: ...

    def emit(self, name: str, content: object) -> None:
        """Add JSON-serializable `content` to `result.artifacts`."""

    def report_evidence(self, *ids: str) -> None:
        """Report the ids of what this call found, or none, to the `NoNewEvidence` detector."""

    async def run_child[T](
        self,
        spec: NodeSpec[T],
        prompt: Content,
        *,
        context: Content = (),
        budget: Budget | None = None,
        capability: Capability | None = None,
        stream_text: bool = False,
    ) -> NodeResult[T]:
        """Run a node under this run's budget, capability, policy and store.

        A read-only or idempotent tool is executed again after a pause or a crash, and a child with
        the same task then resumes. Under any other tool a child cannot pause, so its calls that
        would wait for approval are denied.
        """
