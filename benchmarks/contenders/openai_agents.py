"""The OpenAI Agents SDK."""

import json

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    Runner,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)

from benchmarks import script

PRELOAD = ("openai.resources.chat",)

set_tracing_disabled(True)


class Local(Model):
    async def get_response(self, system_instructions, input, *_, **__):
        last = input[-1]
        match script.reply(last.get("output") or last["content"]):
            case (call_id, arguments):
                item = ResponseFunctionToolCall(
                    type="function_call",
                    call_id=call_id,
                    name="step",
                    arguments=json.dumps(arguments),
                )
            case text:
                part = ResponseOutputText(type="output_text", text=text, annotations=[])
                item = ResponseOutputMessage(
                    type="message", id="1", role="assistant", status="completed", content=[part]
                )
        usage = Usage(
            requests=1,
            input_tokens=script.INPUT_TOKENS,
            output_tokens=script.OUTPUT_TOKENS,
            total_tokens=script.INPUT_TOKENS + script.OUTPUT_TOKENS,
        )
        return ModelResponse(output=[item], usage=usage, response_id=None)

    # Abstract, and not reached.
    stream_response = None


local = Local


def remote(url):
    return OpenAIChatCompletionsModel(script.MODEL, AsyncOpenAI(base_url=url, api_key=script.KEY))


def agent(model, tool):
    return Agent(
        "bench", instructions=script.INSTRUCTIONS, model=model, tools=[function_tool(tool)]
    )


async def run(agent, prompt, turns):
    return (await Runner.run(agent, prompt, max_turns=turns)).final_output


async def stream(agent, prompt):
    return [
        event.data.delta
        async for event in Runner.run_streamed(agent, prompt).stream_events()
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
    ]
