"""agno: Agent.arun(stream=True), without a database. Variant "aiohttp" uses that HTTP client."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.run.agent import RunContentEvent, RunOutput
from openai import AsyncOpenAI, DefaultAioHttpClient

from tests.bench.spec import SYSTEM_PROMPT, PromptRunner, Setup, TextCallback


async def build_runner(setup: Setup) -> PromptRunner:
    model = OpenAIChat(id=setup.model, base_url=setup.base_url, api_key="unused")
    if setup.variant == "aiohttp":
        model.async_client = AsyncOpenAI(
            base_url=setup.base_url, api_key="unused", http_client=DefaultAioHttpClient()
        )
    agent = Agent(model=model, instructions=SYSTEM_PROMPT, tools=setup.tools, telemetry=False)

    async def run_prompt(prompt: str, on_text: TextCallback) -> str:
        final_text = ""
        async for event in agent.arun(prompt, stream=True, yield_run_output=True):
            if isinstance(event, RunContentEvent) and event.content:
                on_text(event.content)
            elif isinstance(event, RunOutput):
                final_text = str(event.content)
        return final_text

    return run_prompt
