"""openai-agents: Runner.run_streamed on the Chat Completions model."""

from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

from tests.bench.spec import MAX_TURNS, SYSTEM_PROMPT, PromptRunner, Setup, TextCallback


async def build_runner(setup: Setup) -> PromptRunner:
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=setup.base_url, api_key="unused")
    agent = Agent(
        name="bench",
        instructions=SYSTEM_PROMPT,
        model=OpenAIChatCompletionsModel(setup.model, client),
        model_settings=ModelSettings(include_usage=True),
        tools=[function_tool(tool) for tool in setup.tools],
    )

    async def run_prompt(prompt: str, on_text: TextCallback) -> str:
        result = Runner.run_streamed(agent, prompt, max_turns=MAX_TURNS)
        async for event in result.stream_events():
            if (
                event.type == "raw_response_event"
                and event.data.type == "response.output_text.delta"
            ):
                on_text(event.data.delta)
        return str(result.final_output)

    return run_prompt
