"""augments-adk, on its native OpenAI client, which skips the litellm layer of its default."""

import json

from augments.adk import Agent, Runner
from augments.adk.llms import LLM, OpenAIChatCompletionsLLM
from augments.adk.tools import function_tool
from augments.adk.types.responses.llm_response import (
    LLMResponse,
    LLMResponseFunctionToolCall,
    LLMResponseText,
)
from augments.adk.types.tokens.llm_usage import LLMUsage

from benchmarks import script

PRELOAD = ("openai.resources.chat",)


class Local(LLM):
    async def acomplete(self, messages, llm_config=None, tools=None, output_schema=None, **_):
        last = messages[-1]
        match script.reply(last.get("output") or last["content"]):
            case (call_id, arguments):
                part = LLMResponseFunctionToolCall(
                    call_id=call_id, name="step", arguments=json.dumps(arguments)
                )
            case text:
                part = LLMResponseText(text=text)
        usage = LLMUsage(
            requests=1,
            input_tokens=script.INPUT_TOKENS,
            output_tokens=script.OUTPUT_TOKENS,
            total_tokens=script.INPUT_TOKENS + script.OUTPUT_TOKENS,
        )
        return LLMResponse(response_id="1", model=script.MODEL, response=[part], usage=usage)


local = Local


def remote(url):
    return OpenAIChatCompletionsLLM(script.MODEL, base_url=url, api_key=script.KEY)


def agent(model, tool):
    return Agent(
        name="bench", system_prompt=script.INSTRUCTIONS, llm=model, tools=[function_tool(tool)]
    )


async def run(agent, prompt, turns):
    return (await Runner.arun(agent, prompt, max_turns=turns)).final_output


async def stream(agent, prompt):
    result = await Runner.arun(agent, prompt, stream=True)
    return [
        event.data async for event in result.stream_events() if event.type == "raw_response_event"
    ]
