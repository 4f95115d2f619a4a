"""Agno."""

import json

from agno.agent import Agent
from agno.metrics import MessageMetrics
from agno.models.base import Model
from agno.models.openai import OpenAIChat
from agno.models.response import ModelResponse
from agno.run.agent import RunEvent

from benchmarks import script

PRELOAD = ("openai.resources.chat",)


class Local(Model):
    async def ainvoke(self, messages, **_):
        usage = MessageMetrics(
            input_tokens=script.INPUT_TOKENS,
            output_tokens=script.OUTPUT_TOKENS,
            total_tokens=script.INPUT_TOKENS + script.OUTPUT_TOKENS,
        )
        match script.reply(messages[-1].content):
            case (call_id, arguments):
                function = {"name": "step", "arguments": json.dumps(arguments)}
                call = {"id": call_id, "type": "function", "function": function}
                return ModelResponse(role="assistant", tool_calls=[call], response_usage=usage)
            case text:
                return ModelResponse(role="assistant", content=text, response_usage=usage)

    # Abstract, and not reached by an async run that does not stream.
    invoke = invoke_stream = ainvoke_stream = None
    _parse_provider_response = _parse_provider_response_delta = None


def local():
    return Local(id=script.MODEL)


def remote(url):
    return OpenAIChat(id=script.MODEL, base_url=url, api_key=script.KEY)


def agent(model, tool):
    return Agent(model=model, instructions=script.INSTRUCTIONS, tools=[tool], telemetry=False)


async def run(agent, prompt, turns):
    return (await agent.arun(prompt)).content


async def stream(agent, prompt):
    return [
        event.content
        async for event in agent.arun(prompt, stream=True)
        if event.event == RunEvent.run_content and event.content
    ]
