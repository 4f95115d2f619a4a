"""Strands Agents. Its `Agent` holds the conversation, so each run needs a new one."""

import functools
import json

import strands
from openai import AsyncOpenAI
from strands.models import Model
from strands.models.openai import OpenAIModel

from benchmarks import script

PRELOAD = ("openai.resources.chat",)

_USAGE = {
    "inputTokens": script.INPUT_TOKENS,
    "outputTokens": script.OUTPUT_TOKENS,
    "totalTokens": script.INPUT_TOKENS + script.OUTPUT_TOKENS,
}


class Local(Model):
    async def stream(self, messages, *_, **__):
        block = messages[-1]["content"][0]
        if "toolResult" in block:
            block = block["toolResult"]["content"][0]
        match script.reply(block["text"]):
            case (call_id, arguments):
                start = {"toolUse": {"toolUseId": call_id, "name": "step"}}
                delta, stop = {"toolUse": {"input": json.dumps(arguments)}}, "tool_use"
            case text:
                start, delta, stop = {}, {"text": text}, "end_turn"
        yield {"messageStart": {"role": "assistant"}}
        yield {"contentBlockStart": {"start": start}}
        yield {"contentBlockDelta": {"delta": delta}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": stop}}
        yield {"metadata": {"usage": _USAGE, "metrics": {"latencyMs": 0}}}

    def get_config(self):
        return {"model_id": script.MODEL}

    # Abstract, and not reached.
    update_config = structured_output = None


local = Local


def remote(url):
    # By default it would make a client for every request, and stream every reply.
    client = AsyncOpenAI(base_url=url, api_key=script.KEY)
    return OpenAIModel(client=client, model_id=script.MODEL, stream=False)


def agent(model, tool):
    new = functools.partial(
        strands.Agent,
        model=model,
        system_prompt=script.INSTRUCTIONS,
        tools=[strands.tool(tool)],
        # The default handler prints.
        callback_handler=None,
    )
    # Defining an agent is a workload too, so one is built here.
    new()
    return new


async def run(new, prompt, turns):
    return (await new().invoke_async(prompt)).message["content"][0]["text"]


async def stream(new, prompt):
    agent = new()
    agent.model.update_config(stream=True)
    return [event["data"] async for event in agent.stream_async(prompt) if "data" in event]
