"""What the engine's tests share: virtual time, one way to run any target, and small parts."""

import asyncio
import selectors
from collections import Counter
from dataclasses import dataclass, field

import anyio
import trio.testing

from haltwise import (
    DONE,
    LLM,
    OK,
    Agent,
    AssistantMessage,
    Graph,
    Guardrail,
    LLMResponse,
    Row,
    Runner,
    Swarm,
    TextDeltaEvent,
    TokenUsage,
    ToolResult,
    ToolResultItem,
    Verdict,
    function_tool,
)
from haltwise.testing import ScriptedLLM

# Virtual time. The clock does not wait for threads, so use it with async functions only.


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(None if timeout is None else 0)


class VirtualLoop(asyncio.SelectorEventLoop):
    """As trio's autojump clock: when every task is waiting, time jumps to the next timer."""

    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now


def virtual_options(backend):
    if backend == "trio":
        return {"clock": trio.testing.MockClock(autojump_threshold=0)}
    return {"loop_factory": VirtualLoop}


def on_virtual_time(fn, *args, backend="trio"):
    if backend == "trio":  # Older anyio releases drop trio's options.
        return trio.run(fn, *args, **virtual_options(backend))
    return anyio.run(fn, *args, backend=backend, backend_options=virtual_options(backend))


# Running.

_FORMS = {
    Agent: (Runner.arun, Runner.arun_task_streamed),
    Graph: (Runner.arun_graph, Runner.arun_graph_streamed),
    Swarm: (Runner.arun_swarm, Runner.arun_swarm_streamed),
}


def stream_of(target, prompt="Go.", **options):
    return _FORMS[type(target)][1](target, prompt, **options)


@dataclass
class Go:
    """Runs an agent, graph or swarm, streamed or not, and returns a failed result too."""

    streamed: bool = False
    events: list = field(default_factory=list)
    seconds: float = 0

    async def __call__(self, target, prompt="Go.", **options):
        options.setdefault("raise_on_error", False)
        self.events, began = [], anyio.current_time()
        try:
            if not self.streamed:
                options.setdefault("on_event", self.events.append)
                return await _FORMS[type(target)][0](target, prompt, **options)
            async with stream_of(target, prompt, **options) as stream:
                async for event in stream:
                    self.events.append(event)
            return stream.result
        finally:
            self.seconds = round(anyio.current_time() - began, 6)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def text(self):
        return "".join(event.text for event in self.of(TextDeltaEvent))


# Reading results.


def results(result):
    return [item for item in result.new_items if isinstance(item, ToolResultItem)]


def statuses(result):
    return [item.status for item in results(result)]


def kinds(result):
    return [type(error) for error in result.errors]


def offered(request):
    return [schema.name for schema in request.tools]


def everything_in(result):
    """All that a caller can read off a result, as text to search."""
    parts = (result, result.new_items, result.conversation_history, result.to_input_list())
    return repr((*parts, result.outputs, result.errors, result.transitions, result.interrupts))


def assert_valid(messages):
    """The providers' rule, written apart from the engine's own check of it."""
    owed, ids = [], Counter()
    for message in messages:
        if isinstance(message, ToolResult):
            assert message.call_id in owed, f"{message} answers no open call"
            owed.remove(message.call_id)
            continue
        assert not owed, f"{owed} have no result"
        if isinstance(message, AssistantMessage):
            owed = [call.id for call in message.calls]
            ids.update(owed)
    assert not owed, f"{owed} have no result"
    assert all(name and times == 1 for name, times in ids.items()), f"ids repeat: {ids}"


# Parts.


async def act(outcome, after=0):
    """Wait (for ever, if `after` is None), then give `outcome`, or raise it if it is an error."""
    if after is None:
        await anyio.sleep_forever()
    if after:
        await anyio.sleep(after)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def tool(name, outcome="ok", after=0, log=None, **options):
    """An async tool that adds its name to `log` as it starts."""

    async def run(n: int = 0):
        if log is not None:
            log.append(name)
        return await act(outcome, after)

    return function_tool(run, name=name, **options)


def node(outcome="ok", after=0, log=None):
    """An async node that adds its input to `log` as it starts."""

    async def run(value):
        if log is not None:
            log.append(value)
        return await act(outcome, after)

    return run


def guard(outcome, after=0, name="guard", log=None, **options):
    """An async guardrail that adds what it is shown to `log`."""
    run = node(outcome, after, log)
    run.__name__ = name
    return Guardrail(run, **options)


def trips(after=0, **options):
    return guard(Verdict.trip("no"), after, **options)


def allows(after=0, **options):
    return guard(Verdict.allow(), after, **options)


def always(reply, after=0, **options):
    return ScriptedLLM(lambda request: act(reply, after), **options)


def agent(*script, name="a", **options):
    """An agent whose model gives `script` in order, from the top in each of its runs."""
    options.setdefault("llm", ScriptedLLM(lambda request: script[request.turn - 1]))
    return Agent(name, **options)


def chain(name="g", /, *, options=None, **nodes):
    """A graph that runs `nodes` one after another."""
    names = list(nodes)
    rows = [Row(a, OK, b) for a, b in zip(names, [*names[1:], DONE], strict=True)]
    return Graph(name, nodes=nodes, table=rows, **(options or {}))


class Chunks(LLM):
    """Streams `chunks` a `gap` apart, waits `after`, and then ends with `ending` if given."""

    def __init__(self, chunks, ending=None, gap=0, after=0):
        self.chunks, self.ending, self.gap, self.after = chunks, ending, gap, after
        self.requests = self.sent = self.open = 0

    async def acomplete(self, request):
        return await self.astream(request, act)

    async def astream(self, request, on_text):
        self.requests += 1
        self.open += 1
        try:
            for chunk in self.chunks:
                await on_text(await act(chunk, self.gap))
                self.sent += 1
            whole = LLMResponse("".join(self.chunks), usage=TokenUsage(10, 5))
            return await act(self.ending or whole, self.after)
        finally:
            self.open -= 1
