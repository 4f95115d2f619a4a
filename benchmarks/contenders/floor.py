"""A bare loop with no validation, budget, events or error handling: the cost of the job itself."""

import asyncio
import contextlib
import functools
import inspect
import json
import sqlite3

import aiohttp

from benchmarks import script

_PARAMETERS = {name: {"type": "integer"} for name in ("run", "done", "left")}
_FUNCTION = {
    "name": "step",
    "description": script.step.__doc__,
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": list(_PARAMETERS)},
}
_FIELDS = {"model": script.MODEL, "tools": [{"type": "function", "function": _FUNCTION}]}
_OPENING = json.dumps(_FIELDS).removesuffix("}")
_SYSTEM = {"role": "system", "content": script.INSTRUCTIONS}
_HEADERS = {"authorization": f"Bearer {script.KEY}", "content-type": "application/json"}


class Local:
    def encode(self, message):
        return message

    async def complete(self, history):
        match script.reply(history[-1]["content"]):
            case (call_id, arguments):
                function = {"name": "step", "arguments": json.dumps(arguments)}
                return {"role": "assistant", "tool_calls": [{"id": call_id, "function": function}]}
            case text:
                return {"role": "assistant", "content": text}


class Remote:
    encode = staticmethod(json.dumps)

    def __init__(self, url):
        self.url = f"{url}/chat/completions"

    @functools.cached_property
    def session(self):
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=_HEADERS)

        async def close_with_the_loop():
            async with session:
                await asyncio.Future()

        self.closer = asyncio.create_task(close_with_the_loop())
        return session

    def post(self, history, fields=""):
        body = f'{_OPENING}, "messages": [{",".join(history)}]{fields}}}'
        return self.session.post(self.url, data=body.encode())

    async def complete(self, history):
        async with self.post(history) as response:
            return json.loads(await response.read())["choices"][0]["message"]


local, remote = Local, Remote


def agent(model, tool):
    return model, tool


def _opening(model, prompt):
    return [model.encode(_SYSTEM), model.encode({"role": "user", "content": prompt})]


async def run(agent, prompt, turns, commit=None):
    model, tool = agent
    history = _opening(model, prompt)
    for _ in range(turns):
        if commit:
            commit(history[-1])
        message = await model.complete(history)
        if commit:
            commit(message)
        if not message.get("tool_calls"):
            return message["content"]
        history.append(model.encode(message))
        for call in message["tool_calls"]:
            content = await tool(**json.loads(call["function"]["arguments"]))
            result = {"role": "tool", "tool_call_id": call["id"], "content": content}
            history.append(model.encode(result))
    return None


async def stream(agent, prompt):
    model, _ = agent
    pieces = []
    async with model.post(_opening(model, prompt), ', "stream": true') as response:
        rest = b""
        async for block in response.content.iter_any():
            *events, rest = (rest + block).split(b"\n\n")
            for event in events:
                if event != b"data: [DONE]":
                    choices = json.loads(event.removeprefix(b"data: "))["choices"]
                    if choices and (text := choices[0]["delta"].get("content")):
                        pieces.append(text)
    return pieces


def _awaitable(function):
    if inspect.iscoroutinefunction(function):
        return function
    return functools.partial(asyncio.to_thread, function)


def chain(functions):
    nodes = [_awaitable(function) for function in functions.values()]

    async def graph(value):
        for node in nodes:
            value = await node(value)
        return value

    return graph


def fan_out(functions):
    nodes = [_awaitable(function) for function in functions.values()]

    async def graph(value):
        outputs = await asyncio.gather(*(node(value) for node in nodes))
        return dict(zip(functions, outputs, strict=True))

    return graph


async def run_graph(graph, value):
    return await graph(value)


@contextlib.asynccontextmanager
async def durable(path, tool):
    """It commits on the event loop's own thread, which a library could not afford."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as store:
        store.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE log (thread, entry)"
        )

        async def run_thread(prompt, turns, thread):
            def commit(message):
                store.execute("INSERT INTO log VALUES (?, ?)", (thread, json.dumps(message)))

            return await run((Local(), tool), prompt, turns, commit)

        yield run_thread
