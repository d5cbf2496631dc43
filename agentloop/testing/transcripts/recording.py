"""A loop that records the inputs and the replies of its nodes' model calls."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from itertools import count
from typing import Any

import anyio

from agentloop import AgentLoop, MisuseError, NodeInput, NodeResult, NodeSpec
from agentloop.events import Entry, Event, EventSink, ModelFacts, ReasoningDelta, TextDelta
from agentloop.provider import Chunk, ModelInfo, Preamble, Provider, Request
from agentloop.testing.transcripts.builder import TranscriptBuilder
from agentloop.testing.transcripts.ordering import clear_irrelevant_order
from agentloop.testing.transcripts.steps import Count
from agentloop.testing.transcripts.transcript import Transcript
from agentloop.util.clock import Clock


class TranscribingLoop(AgentLoop, ABC):
    """Binds separate providers to each node, to distinguish siblings in any execution order."""

    def __init__(self, provider: Provider, **options: Any) -> None:
        on_event_option = options.pop("on_event", None)
        sinks: list[EventSink] = (
            [on_event_option] if callable(on_event_option) else list(on_event_option or ())
        )
        super().__init__(provider, on_event=[self._handle_event, *sinks], **options)
        self._new_id = (options.get("clock") or Clock()).new_id
        self._order_counter = count(1)
        self._builders: dict[str, TranscriptBuilder] = {}
        self._node_keys: dict[str, str] = {}  # by run id
        self._root_ids: dict[str, str] = {}  # by run id

    async def run_node[T](self, input: NodeInput[T], /, **origin: Any) -> NodeResult[T]:
        decision_run_id = input.decisions[0].run_id if input.decisions else None
        run_id = input.run_id or decision_run_id or self._new_id()
        if run_id not in self._builders and await self.store.load(run_id):
            raise MisuseError(
                f"Run {run_id!r} started on another loop; use a new store or run_id here, or "
                "export_transcript once it has terminated."
            )
        if run_id not in self._builders:  # a concurrent call may have registered it
            self._register_node(run_id, input)
        bound_input = replace(input, spec=self._bind_spec(input.spec, run_id), run_id=run_id)
        try:
            return await super().run_node(bound_input, **origin)
        finally:
            with anyio.CancelScope(shield=True):
                await self._load_full_results(run_id)

    def _register_node(self, run_id: str, input: NodeInput[Any]) -> None:
        parent_id, _, call_number = run_id.rpartition("/")
        if parent_id in self._node_keys:
            key, root_id = f"{self._node_keys[parent_id]}/{call_number}", self._root_ids[parent_id]
        else:
            key, root_id = self._assign_root_key(input), run_id
        self._node_keys[run_id], self._root_ids[run_id] = key, root_id
        self._builders[run_id] = TranscriptBuilder(self._order_counter)

    def _assign_root_key(self, input: NodeInput[Any]) -> str:
        return str(len(set(self._root_ids.values())) + 1)

    @abstractmethod
    def _bind_spec[T](self, spec: NodeSpec[T], run_id: str) -> NodeSpec[T]:
        """Return `spec` with the providers and tools that the node `run_id` must use."""

    async def _load_full_results(self, run_id: str) -> None:
        await self._builders[run_id].load_full_results(self.store, self._root_ids[run_id])

    def _handle_event(self, event: Event) -> None:
        if not isinstance(event, (TextDelta, ReasoningDelta)):
            self._apply_entry(event)

    def _apply_entry(self, entry: Entry) -> None:
        self._builders[entry.run_id].apply_entry(entry)


class RecordingLoop(TranscribingLoop):
    """An `AgentLoop`, with the same options, that keeps a `transcript` of all its runs."""

    def __init__(self, provider: Provider, **options: Any) -> None:
        super().__init__(provider, **options)
        self._provider = provider

    @property
    def transcript(self) -> Transcript:
        nodes = {
            self._node_keys[run_id]: builder.steps for run_id, builder in self._builders.items()
        }
        return Transcript(clear_irrelevant_order(nodes))

    def _bind_spec[T](self, spec: NodeSpec[T], run_id: str) -> NodeSpec[T]:
        builder = self._builders[run_id]
        return replace(
            spec,
            model=_RecordingProvider(spec.model or self._provider, builder),
            fallbacks=[_RecordingProvider(provider, builder) for provider in spec.fallbacks],
            summary_model=spec.summary_model and _RecordingProvider(spec.summary_model, builder),
        )


def get_provider_secrets(provider: Provider | None) -> Iterable[str]:
    """A provider that does not subclass `Provider` may have no `get_secrets`."""
    get_secrets = getattr(provider, "get_secrets", None)
    return get_secrets() if get_secrets else ()


class _RecordingProvider(Provider):
    """Records the model facts, token counts and preambles that the journal does not contain."""

    def __init__(self, provider: Provider, builder: TranscriptBuilder) -> None:
        self.name, self._provider, self._builder = provider.name, provider, builder

    async def describe(self, preamble: Preamble) -> ModelInfo:
        info = await self._provider.describe(preamble)
        self._builder.add_model(ModelFacts.from_info(self.name, info))
        return info

    async def count_tokens(self, request: Request) -> int | None:
        if tokens := await self._provider.count_tokens(request):
            self._builder.steps.append(Count(tokens=tokens))
        return tokens

    def get_secrets(self) -> Iterable[str]:
        return get_provider_secrets(self._provider)

    def stream(self, request: Request) -> AsyncGenerator[Chunk]:
        self._builder.add_preamble(request.preamble)
        return self._provider.stream(request)
