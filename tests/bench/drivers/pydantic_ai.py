"""pydantic-ai: Agent.run_stream_events."""

from pydantic_ai import Agent, AgentRunResultEvent, UsageLimits
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.bench.spec import MAX_TURNS, SYSTEM_PROMPT, PromptRunner, Setup, TextCallback


async def build_runner(setup: Setup) -> PromptRunner:
    provider = OpenAIProvider(base_url=setup.base_url, api_key="unused")
    model = OpenAIChatModel(setup.model, provider=provider)
    agent = Agent(model, name="bench", instructions=SYSTEM_PROMPT, tools=setup.tools)
    limits = UsageLimits(request_limit=MAX_TURNS)

    async def run_prompt(prompt: str, on_text: TextCallback) -> str:
        final_text = ""
        async with agent.run_stream_events(prompt, usage_limits=limits) as events:
            async for event in events:
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    on_text(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    on_text(event.part.content)
                elif isinstance(event, AgentRunResultEvent):
                    final_text = event.result.output
        return final_text

    return run_prompt
