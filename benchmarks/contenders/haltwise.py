"""haltwise."""

import contextlib
import itertools
import json

from benchmarks import script
from haltwise import LLM, Agent, LLMResponse, OpenAIChat, Runner, TokenUsage, ToolCall


def respond(text="", *, call=None):
    """A reply with usage. `call` is an id, a tool's name and its arguments."""
    usage = TokenUsage(script.INPUT_TOKENS, script.OUTPUT_TOKENS)
    if call is None:
        return LLMResponse(text, usage=usage)
    call_id, name, arguments = call
    calls = (ToolCall(call_id, name, json.dumps(arguments)),)
    return LLMResponse(calls=calls, usage=usage, stop="tool_calls")


class Local(LLM):
    async def acomplete(self, request):
        match script.reply(request.messages[-1].content):
            case (call_id, arguments):
                return respond(call=(call_id, "step", arguments))
            case text:
                return respond(text)


class Fixed(LLM):
    """Always gives the reply that `respond` makes of its arguments."""

    def __init__(self, text="", *, call=None):
        self.response = respond(text, call=call)

    async def acomplete(self, request):
        return self.response


local = Local


def remote(url):
    return OpenAIChat(script.MODEL, base_url=url, api_key=script.KEY)


def agent(model, *tools, **options):
    return Agent("bench", llm=model, instructions=script.INSTRUCTIONS, tools=tools, **options)


async def run(agent, prompt, turns, **options):
    return (await Runner.arun(agent, prompt, max_turns=turns, **options)).final_output


async def stream(agent, prompt):
    from haltwise import TextDeltaEvent

    async with Runner.arun_task_streamed(agent, prompt) as events:
        return [event.text async for event in events if isinstance(event, TextDeltaEvent)]


def chain(nodes):
    from haltwise import DONE, OK, Graph, Row

    table = [Row(source, OK, to) for source, to in itertools.pairwise([*nodes, DONE])]
    return Graph("bench", nodes=nodes, table=table)


def fan_out(functions):
    from haltwise import Parallel

    return chain({"all": Parallel(**functions)})


async def run_graph(graph, value):
    return (await Runner.arun_graph(graph, value)).final_output


def run_graph_blocking(graph, value):
    return Runner.run_graph(graph, value).final_output


@contextlib.asynccontextmanager
async def durable(path, tool):
    """Its defaults: WAL, synchronous=FULL, and a commit before each model request and tool."""
    from haltwise import SQLiteCheckpointer

    saved = agent(Local(), tool)
    async with SQLiteCheckpointer(path) as store:

        async def run_thread(prompt, turns, thread):
            return await run(saved, prompt, turns, checkpointer=store, thread_id=thread)

        yield run_thread
