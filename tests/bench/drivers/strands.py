"""strands-agents: Agent.stream_async.

An `Agent` stores one conversation, so each run creates one. The client is shared (the default opens
one per request) and the sliding window is disabled (the other drivers also keep the full history).
"""

from openai import AsyncOpenAI
from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.models.openai import OpenAIModel

from tests.bench.spec import SYSTEM_PROMPT, PromptRunner, Setup, TextCallback


async def build_runner(setup: Setup) -> PromptRunner:
    client = AsyncOpenAI(base_url=setup.base_url, api_key="unused")
    model = OpenAIModel(client=client, model_id=setup.model)
    tools = [tool(function) for function in setup.tools]

    async def run_prompt(prompt: str, on_text: TextCallback) -> str:
        agent = Agent(
            model=model,
            tools=tools,
            system_prompt=SYSTEM_PROMPT,
            callback_handler=None,
            conversation_manager=NullConversationManager(),
        )
        final_text = ""
        async for event in agent.stream_async(prompt):
            if "data" in event:
                on_text(event["data"])
            elif "result" in event:
                final_text = str(event["result"])
        return final_text

    return run_prompt
