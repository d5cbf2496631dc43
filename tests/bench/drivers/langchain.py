"""langchain: create_agent(...).astream, without a checkpointer."""

from langchain.agents import create_agent
from langchain.messages import AIMessageChunk
from langchain_openai import ChatOpenAI

from tests.bench.spec import SYSTEM_PROMPT, PromptRunner, Setup, TextCallback


async def build_runner(setup: Setup) -> PromptRunner:
    model = ChatOpenAI(
        model=setup.model,
        base_url=setup.base_url,
        api_key="unused",
        stream_usage=True,
        use_responses_api=False,
    )
    agent = create_agent(model, setup.tools, system_prompt=SYSTEM_PROMPT)

    async def run_prompt(prompt: str, on_text: TextCallback) -> str:
        final_text = ""
        state = {"messages": [{"role": "user", "content": prompt}]}
        async for mode, data in agent.astream(state, stream_mode=["messages", "updates"]):
            if mode == "messages":
                if isinstance(data[0], AIMessageChunk) and data[0].content:
                    on_text(data[0].content)
            elif "model" in data:
                final_text = data["model"]["messages"][-1].content
        return final_text

    return run_prompt
