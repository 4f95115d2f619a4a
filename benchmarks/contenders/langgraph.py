"""LangGraph, with agents from LangChain's `create_agent`, as its docs recommend."""

import contextlib
import inspect
import itertools
import operator
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, StateGraph

from benchmarks import script

PRELOAD = ("openai.resources.chat",)

_USAGE = {
    "input_tokens": script.INPUT_TOKENS,
    "output_tokens": script.OUTPUT_TOKENS,
    "total_tokens": script.INPUT_TOKENS + script.OUTPUT_TOKENS,
}


class Local(BaseChatModel):
    @property
    def _llm_type(self):
        return script.MODEL

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        match script.reply(messages[-1].content):
            case (call_id, arguments):
                call = {"id": call_id, "name": "step", "args": arguments}
                message = AIMessage("", tool_calls=[call], usage_metadata=_USAGE)
            case text:
                message = AIMessage(text, usage_metadata=_USAGE)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(self, messages, *_, **__):
        # The inherited one would go through a thread.
        return self._generate(messages)


local = Local


def remote(url):
    return ChatOpenAI(model=script.MODEL, base_url=url, api_key=script.KEY)


def agent(model, tool, **options):
    return create_agent(model, [tool], system_prompt=script.INSTRUCTIONS, **options)


async def run(agent, prompt, turns, **options):
    state = await agent.ainvoke({"messages": [("user", prompt)]}, **options)
    return state["messages"][-1].content


async def stream(agent, prompt):
    chunks = agent.astream({"messages": [("user", prompt)]}, stream_mode="messages")
    return [chunk.content async for chunk, _ in chunks if chunk.content]


class Chained(TypedDict):
    value: int


class Fanned(Chained):
    outputs: Annotated[dict[str, int], operator.or_]


def _node(function, update):
    """A node of the same kind as `function`, sync or async, which writes `update(output)`."""

    async def async_node(state):
        return update(await function(state["value"]))

    def sync_node(state):
        return update(function(state["value"]))

    return async_node if inspect.iscoroutinefunction(function) else sync_node


def chain(functions):
    graph = StateGraph(Chained)
    for name, function in functions.items():
        graph.add_node(name, _node(function, lambda output: {"value": output}))
    for source, destination in itertools.pairwise([START, *functions, END]):
        graph.add_edge(source, destination)
    return graph.compile(), "value"


def fan_out(functions):
    graph = StateGraph(Fanned)
    for name, function in functions.items():
        graph.add_node(name, _node(function, lambda output, name=name: {"outputs": {name: output}}))
        graph.add_edge(START, name)
        graph.add_edge(name, END)
    return graph.compile(), "outputs"


async def run_graph(graph, value):
    compiled, key = graph
    return (await compiled.ainvoke({"value": value}))[key]


def run_graph_blocking(graph, value):
    compiled, key = graph
    return compiled.invoke({"value": value})[key]


@contextlib.asynccontextmanager
async def durable(path, tool, **options):
    """As durable as haltwise: each step is on disk before the next one starts."""
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
        await saver.conn.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")
        saved = agent(Local(), tool, checkpointer=saver, **options)

        async def run_thread(prompt, turns, thread):
            config = {"configurable": {"thread_id": thread}}
            return await run(saved, prompt, turns, config=config, durability="sync")

        yield run_thread


def durable_delta(path, tool):
    from langchain.agents import AgentState
    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph.message import _messages_delta_reducer

    class State(AgentState):
        messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]

    return durable(path, tool, state_schema=State)
