"""Pydantic AI."""

import json

from pydantic_ai import (
    Agent,
    ModelResponse,
    RequestUsage,
    TextPart,
    ToolCallPart,
    UsageLimits,
)
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks import script

PRELOAD = ("openai.resources.chat", "genai_prices.data")


async def _reply(messages, info):
    match script.reply(messages[-1].parts[-1].content):
        case (call_id, arguments):
            part = ToolCallPart("step", json.dumps(arguments), call_id)
        case text:
            part = TextPart(text)
    # Without it, the model would estimate usage from the whole history.
    usage = RequestUsage(input_tokens=script.INPUT_TOKENS, output_tokens=script.OUTPUT_TOKENS)
    return ModelResponse([part], usage=usage)


def local():
    from pydantic_ai.models.function import FunctionModel

    return FunctionModel(_reply)


def remote(url):
    return OpenAIChatModel(script.MODEL, provider=OpenAIProvider(base_url=url, api_key=script.KEY))


def agent(model, tool):
    return Agent(model, name="bench", instructions=script.INSTRUCTIONS, tools=[tool])


async def run(agent, prompt, turns):
    return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=turns))).output


async def stream(agent, prompt):
    async with agent.run_stream(prompt) as result:
        # By default it would merge the chunks of each tenth of a second.
        return [text async for text in result.stream_text(delta=True, debounce_by=None)]
