"""Sync functions and the blocking forms, on real threads and the real clock."""

import asyncio
import contextvars
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from haltwise import (
    LLM,
    Agent,
    Approve,
    Guardrail,
    GuardrailError,
    InputGuardrailTripwireTriggered,
    LLMResponse,
    Map,
    MaxTurnsExceeded,
    MemoryCheckpointer,
    OutcomeUnknown,
    Row,
    Run,
    Runner,
    State,
    Swarm,
    TokenUsage,
    ToolError,
    Verdict,
    function_tool,
)
from haltwise.engine.journal.thread import Thread
from haltwise.testing import call
from tests.engine.kit import agent, always, chain, kinds, results, statuses, stream_of, tool, trips

pytestmark = pytest.mark.anyio

PATIENCE = 30
"""Seconds that a thread waits for an event before it gives up, so that a fault cannot hang."""

request_id = contextvars.ContextVar("request_id")


async def test_sync_tools_overlap_beside_a_live_loop_and_keep_context_variables(go):
    both, heartbeat = threading.Barrier(2, timeout=PATIENCE), threading.Event()
    inside, token = anyio.Event(), anyio.lowlevel.current_token()

    def wait():
        both.wait()
        anyio.from_thread.run_sync(inside.set, token=token)
        return heartbeat.wait(PATIENCE), request_id.get()

    async def beat():
        await inside.wait()
        heartbeat.set()

    request_id.set("mine")
    async with anyio.create_task_group() as group:
        group.start_soon(beat)
        result = await go(agent([call(wait)] * 2, "Done.", tools=[wait]))
        group.cancel_scope.cancel()
    assert [item.output for item in results(result)] == [(True, "mine")] * 2


@pytest.mark.parametrize("own", [StopIteration, TimeoutError, asyncio.CancelledError])
async def test_what_a_sync_tool_raises_is_its_failure(go, own):
    def fail():
        raise own

    assert kinds(await go(agent(call(fail), tools=[fail]))) == [ToolError]


async def test_a_sync_tool_that_times_out_is_not_called_again(go):
    ran, release = [], threading.Event()

    @function_tool(timeout=0.05, max_retries=3)
    def pay():
        ran.append("pay")
        release.wait(PATIENCE)

    paying = Agent("a", llm=always(call(pay)), tools=[pay])
    result = await go(paying)
    release.set()
    assert (kinds(result), statuses(result)) == ([OutcomeUnknown], ["unknown"])
    assert len(ran) <= len(paying.llm.requests) == 1


async def test_sync_guardrails_give_verdicts_and_time_out(go):
    release = threading.Event()
    stuck = Guardrail(lambda prompt: release.wait(PATIENCE) and Verdict.allow(), timeout=0.05)
    result = await go(agent("Hi.", input_guardrails=[stuck, lambda prompt: Verdict.trip("no")]))
    release.set()
    assert kinds(result) == [InputGuardrailTripwireTriggered, GuardrailError]


async def test_a_plain_wrapper_around_an_async_function_is_awaited(go):
    inner = tool("inner", "Awaited.")
    result = await go(agent(call("t"), "", tools=[function_tool(lambda: inner(), name="t")]))
    assert results(result)[0].output == "Awaited."


def blocking_runs():
    talker = agent("Hi.")
    paused = Runner.run(agent(call("t"), "Hi.", tools=[tool("t", requires_approval=True)]), "Go.")
    return [
        Runner.run(talker, "Go.").final_output,
        Runner.run_graph(chain(n=talker), "Go.").final_output,
        Runner.run_swarm(Swarm("s", members=[talker]), "Go.").final_output,
        Runner.resume(paused, answers={paused.interrupts[0].id: Approve()}).final_output,
    ]


def test_the_blocking_forms_work_one_after_another():
    assert blocking_runs() == ["Hi."] * 4


async def test_the_blocking_forms_work_inside_a_running_loop():
    assert blocking_runs() == ["Hi."] * 4
    with pytest.raises(ToolError):
        Runner.run(agent(call("t"), tools=[tool("t", KeyError())]), "Go.")


async def test_a_blocking_run_in_a_running_loop_keeps_context_variables():
    def look():
        return request_id.get()

    request_id.set("mine")
    assert results(Runner.run(agent(call(look), "Done.", tools=[look]), "Go."))[0].output == "mine"


WAYS = {
    "blocking": lambda target: Runner.run(target, "Go."),
    "own loop": lambda target: asyncio.run(Runner.arun(target, "Go.")),
}


def hosting(way, target):
    def host():
        return way(target).final_output

    return agent(call(host), "Done.", tools=[host])


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_a_run_in_a_sync_tool_joins_the_run_around_it(go, way):
    result = await go(hosting(way, hosting(way, agent("Inner."))))
    assert (statuses(result), result.usage.turns) == (["ok"], 5)
    inner = Agent("inner", llm=always(call("t")), tools=[tool("t")])
    result = await go(hosting(way, inner), max_turns=3)
    assert (kinds(result), len(inner.llm.requests)) == ([MaxTurnsExceeded], 2)
    result = await go(hosting(way, agent("Hi.", input_guardrails=[trips()])))
    assert kinds(result) == [InputGuardrailTripwireTriggered]


async def test_a_run_in_a_sync_tool_sees_the_tools_context_variables(go):
    async def look():
        return request_id.get()

    def host():
        request_id.set("the tool's")
        return results(Runner.run(agent(call(look), "Done.", tools=[look]), "Go."))[0].output

    assert results(await go(agent(call(host), "Done.", tools=[host])))[0].output == "the tool's"


async def test_a_sync_tool_whose_run_pauses_is_entered_again(go):
    inner = agent(call("t"), "Inner.", tools=[tool("t", requires_approval=True)])
    host = function_tool(lambda: Runner.run(inner, "Go.").final_output, name="h", idempotent=True)
    paused = await go(agent(call(host), "Done.", tools=[host]))
    result = await Runner.aresume(paused, answers={paused.interrupts[0].id: Approve()})
    assert (results(result)[0].output, len(inner.llm.requests)) == ("Inner.", 2)


async def test_streaming_from_a_sync_tool_is_a_clear_error(go):
    async def read():
        async with stream_of(agent("Hi.")) as stream:
            return await stream.wait()

    result = await go(hosting(lambda target: asyncio.run(read()), None))
    assert "cannot be streamed" in str(result.error)


async def test_nested_runs_never_wait_for_a_thread_that_their_ancestors_hold():
    width = 45  # More than anyio's shared limit of 40 threads.
    everyone = threading.Barrier(width, timeout=PATIENCE)
    inner = agent(call("t"), "Hi.", tools=[function_tool(lambda: "ok", name="t")])

    def host(item):
        everyone.wait()
        return Runner.run(inner, "Go.").final_output

    graph = chain(n=Map(host, max_items=width, max_concurrency=width))
    assert (await Runner.arun_graph(graph, [0] * width)).final_output == ["Hi."] * width


class Echo(LLM):
    """Keeps nothing, so whatever grows is the engine's."""

    async def acomplete(self, request):
        calls = (call("once"),) if request.tools else ()
        return LLMResponse(request.messages[0].text, calls, TokenUsage(10, 5))


def one_use():
    states = [State("a", tools=[tool("once", max_calls=1)]), State("b")]
    return Agent("a", llm=Echo(), states=states, table=[Row("a", "once", "b", limit=1)])


def test_no_state_crosses_runs_on_many_threads():
    shared = one_use()
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(lambda n: Runner.run(shared, str(n)), range(200)))
    assert [(r.final_output, r.state, r.usage.turns) for r in made] == [
        (str(n), "b", 2) for n in range(200)
    ]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_memory_is_flat_over_ten_thousand_runs_of_one_agent():
    shared = one_use()

    async def objects_after(runs):
        for n in range(runs):
            result = await Runner.arun(shared, str(n))
            assert (result.final_output, result.state, len(result.new_items)) == (str(n), "b", 4)
        gc.collect()
        return len(gc.get_objects())

    warm = await objects_after(100)
    assert await objects_after(10_000) - warm < 500


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stored_run_is_freed_with_no_help_from_the_collector_at_a_pause_and_at_its_end():
    careful = agent(call("pay"), "Paid.", tools=[tool("pay", requires_approval=True)])
    thread = {"checkpointer": MemoryCheckpointer(), "thread_id": "t"}

    def live():
        return sum(isinstance(each, Run | Thread) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = live()
        paused = await Runner.arun(careful, "Go.", **thread)
        [asked] = paused.interrupts
        assert live() == before
        result = await Runner.aresume(careful, answers={asked.id: Approve()}, **thread)
        assert (result.final_output, live()) == ("Paid.", before)
    finally:
        gc.enable()
