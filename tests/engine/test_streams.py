"""Streams, `on_event`, and the log."""

import contextlib
import subprocess
import sys

import anyio
import pytest
import structlog

from haltwise import (
    Agent,
    BudgetConfig,
    BudgetExceeded,
    CallbackError,
    LLMConfig,
    LLMError,
    LLMResponse,
    MachineEndEvent,
    Map,
    Parallel,
    RunItemEvent,
    Runner,
    Swarm,
    TextDeltaEvent,
    TokenUsage,
    ToolEndEvent,
    ToolError,
    ToolStartEvent,
    TransitionEvent,
    UsageError,
)
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import (
    Chunks,
    Go,
    agent,
    allows,
    always,
    assert_valid,
    chain,
    kinds,
    node,
    results,
    statuses,
    stream_of,
    tool,
    trips,
)

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]

SHAPES = {
    "agent": lambda member: member,
    "graph": lambda member: chain(fan=Parallel(only=member)),
    "swarm": lambda member: Swarm("s", members=[member]),
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


async def test_events_tell_the_run_in_order(go):
    result = await go(agent(call("t"), "All done.", tools=[tool("t")]))
    assert go.of(TransitionEvent) == result.transitions
    assert [event.item for event in go.of(RunItemEvent)] == result.new_items
    assert [type(each) for each in go.of(ToolStartEvent | ToolEndEvent | TextDeltaEvent)] == [
        ToolStartEvent,
        ToolEndEvent,
        *[TextDeltaEvent] * 2 * go.streamed,
    ]
    assert go.events[-1] == MachineEndEvent(("a",), "completed", None)


async def test_text_arrives_as_the_model_sends_it():
    heard, began = [], anyio.current_time()
    async with stream_of(Agent("a", llm=Chunks("abc", gap=1))) as stream:
        async for event in stream:
            if isinstance(event, TextDeltaEvent):
                heard.append((event.text, anyio.current_time() - began))
    assert heard == [("a", 1), ("b", 2), ("c", 3)]


@each_shape
async def test_waiting_without_iterating_gives_the_same_outcome(shape):
    async with stream_of(shape(Agent("a", llm=Chunks("x" * 1000)))) as stream:
        await anyio.sleep(1)
        result = await stream.wait()
    assert result is stream.result
    assert (result.status, "x" * 1000 in repr(result.final_output)) == ("completed", True)
    async with stream_of(shape(agent(LLMError("down")))) as stream:
        with pytest.raises(LLMError):
            await stream.wait()


@each_shape
async def test_breaking_out_starts_nothing_new_and_leaves_no_task(shape):
    llm, before = Chunks("abc", gap=1), len(anyio.get_running_tasks())
    async with stream_of(shape(Agent("a", llm=llm))) as stream:
        async for event in stream:
            if isinstance(event, TextDeltaEvent):
                break
    assert (stream.result.status, stream.result.errors) == ("cancelled", [])
    assert (llm.sent, llm.open, len(anyio.get_running_tasks())) == (1, 0, before)


@each_shape
async def test_breaking_out_at_the_first_event_runs_no_tool(shape):
    ran = []
    member = Agent("a", llm=always(call("t"), 1), tools=[tool("t", log=ran)])
    async with stream_of(shape(member)) as stream:
        async for _ in stream:
            break
    await anyio.sleep(10)
    assert (ran, stream.result.status) == ([], "cancelled")


async def test_the_blocks_own_exception_stops_the_run_and_rises_unwrapped():
    with pytest.raises(KeyError):
        async with stream_of(Agent("a", llm=always("Hi.", None))) as stream:
            raise KeyError
    assert stream.result.status == "cancelled"


@each_shape
async def test_a_stalled_consumer_holds_the_model_back(shape):
    llm = Chunks("x" * 5000)
    async with stream_of(shape(Agent("a", llm=llm))) as stream:
        await anyio.sleep(100)
        assert llm.sent < 500
        assert sum([isinstance(event, TextDeltaEvent) async for event in stream]) == 5000


async def test_a_stalled_consumer_holds_a_map_back():
    ran = []
    async with stream_of(chain(n=Map(node(log=ran), max_items=5000)), [0] * 5000):
        await anyio.sleep(100)
        assert len(ran) < 500


async def test_a_stalled_consumer_never_delays_a_deadline():
    llm = Chunks("x" * 5000)
    async with stream_of(Agent("a", llm=llm), budget=BudgetConfig(time_budget=3)) as stream:
        await anyio.sleep(3.5)
        assert llm.open == 0
        with pytest.raises(BudgetExceeded):
            await stream.wait()
    assert stream.result.transitions[-1].at == 3


async def test_a_stalled_consumer_does_not_use_up_a_tools_timeout():
    calls = [call("t", n=n) for n in range(100)]
    async with stream_of(agent(calls, "Done.", tools=[tool("t", timeout=1)])) as stream:
        await anyio.sleep(100)
        assert statuses(await stream.wait()) == ["ok"] * 100


async def test_text_that_was_delivered_is_not_repeated_by_a_retry():
    llm, go = Chunks(["One ", "two "], LLMError("dropped", kind="connection")), Go(streamed=True)
    result = await go(Agent("a", llm=llm, llm_config=LLMConfig(num_retries=3)))
    assert (go.text, kinds(result), llm.requests) == ("One two ", [LLMError], 1)


async def test_text_that_was_only_held_is_no_bar_to_a_retry():
    llm, go = Chunks(["One "], LLMError("dropped", kind="connection")), Go(streamed=True)
    config = LLMConfig(num_retries=1)
    await go(Agent("a", llm=llm, llm_config=config, output_guardrails=[trips()]))
    assert (go.text, llm.requests) == ("", 2)


async def test_the_held_text_of_a_failed_request_is_not_released_with_the_retrys():
    llm, go = Chunks(["One "], LLMError("dropped", kind="server", retry_after=10)), Go(True)
    early = [allows(5, run_in_parallel=True)]
    await go(Agent("a", llm=llm, llm_config=LLMConfig(num_retries=1), input_guardrails=early))
    assert (llm.requests, go.text) == (2, "One ")


async def test_events_that_precede_an_error_are_delivered_before_it():
    go = Go(streamed=True)
    with pytest.raises(ToolError):
        await go(agent(["Now.", call("t")], tools=[tool("t", KeyError())]), raise_on_error=True)
    assert (go.text, go.events[-1].status) == ("Now.", "failed")


async def test_an_error_that_nobody_read_is_raised_on_leaving_the_block():
    with pytest.raises(LLMError):
        async with stream_of(agent(LLMError("down"))):
            await anyio.sleep(1)


@each_shape
async def test_cancelling_keeps_the_finished_tool_and_marks_the_other_unknown(shape):
    member = agent([call("b"), call("a")], tools=[tool("a", "A", 1), tool("b", "B", 9)])
    async with stream_of(shape(member)) as stream:
        await anyio.sleep(2)
        stream.cancel()
        result = await stream.wait()
        stream.cancel()
    assert (result.status, result.errors, statuses(result)) == ("cancelled", [], ["unknown", "ok"])
    assert [item.result.content for item in results(result)] == ["Outcome unknown.", "A"]
    assert_valid(result.to_input_list())
    assert (await Go()(agent("Again."), result.to_input_list())).final_output == "Again."


async def test_an_error_outranks_a_cancellation():
    tools = [tool("bad", KeyError()), tool("slow", after=9)]
    member = agent([call("slow"), call("bad")], tools=tools)
    handlers = {"tool_error": node("Sorry.")}
    async with stream_of(member, raise_on_error=False, error_handlers=handlers) as stream:
        await anyio.sleep(2)
        stream.cancel()
    assert (stream.result.status, kinds(stream.result)) == ("failed", [ToolError])


async def test_a_stream_used_without_async_with_says_so():
    stream = stream_of(agent("Hi."))
    with pytest.raises(UsageError, match="async with"):
        async for _ in stream:
            pass
    with pytest.raises(UsageError, match="async with"):
        await stream
    with pytest.raises(UsageError, match="async with"):
        await stream.wait()


async def test_a_stream_has_no_result_until_it_ends_and_runs_only_once():
    async with stream_of(Agent("a", llm=always("Hi.", 1))) as stream:
        with pytest.raises(UsageError, match="has not ended"):
            _ = stream.result
    with pytest.raises(UsageError, match="runs once"):
        await stream.__aenter__()


# on_event


async def test_a_slow_async_on_event_gets_every_event_before_the_run_returns(go):
    heard, plain = [], []
    target = chain(n=Map(node(), max_items=200, max_concurrency=1))
    await go(target, [0] * 200, on_event=plain.append)
    await go(target, [0] * 200, on_event=node(after=1, log=heard))
    assert [(type(e), e.path) for e in heard] == [(type(e), e.path) for e in plain] != []


@pytest.mark.parametrize("form", ["sync", "async", "returns a coroutine"])
async def test_an_on_event_that_fails_stops_the_run(go, form):
    ran, broken = [], node(KeyError())
    on_event = {"sync": lambda e: 1 / 0, "async": broken}.get(form, lambda event: broken(event))
    looping = Agent("a", llm=always(call("t"), 1), tools=[tool("t", log=ran)])
    result = await go(looping, on_event=on_event)
    assert (kinds(result), ran) == ([CallbackError], [])
    assert "on_event" in str(result.error)


async def test_an_on_event_that_fails_on_the_last_event_is_not_lost(go):
    def on_event(event):
        assert not isinstance(event, MachineEndEvent)

    result = await go(agent("Hi."), on_event=on_event)
    assert (result.status, kinds(result)) == ("failed", [CallbackError])


async def test_a_timeout_around_a_run_with_an_async_on_event_propagates(go):
    with pytest.raises(TimeoutError), anyio.fail_after(3):
        await go(Agent("a", llm=always("Hi.", None)), on_event=node())


# The log.


@contextlib.contextmanager
def logged():
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[capture])
    try:
        yield capture.entries
    finally:
        structlog.reset_defaults()


async def test_the_log_names_what_happened_and_holds_no_text(go):
    async def look(query: str):
        return "SECRET result"

    script = [
        LLMError("SECRET body", kind="server"),
        ["SECRET aside", call(look, query="SECRET"), call("bad")],
        "SECRET answer",
    ]
    options = {
        "instructions": "SECRET",
        "llm_config": LLMConfig(num_retries=1),
        "tools": [look, tool("bad", KeyError("SECRET"), max_retries=1)],
        "output_guardrails": [trips()],
    }
    with logged() as entries:
        await go(Agent("a", llm=ScriptedLLM(script), **options), "SECRET", context="SECRET")
    assert {e["event"] for e in entries} == {"transition", "request", "retry", "tool", "ended"}
    assert entries[-1]["error"] == "OutputGuardrailTripwireTriggered"
    assert "SECRET" not in repr(entries)


async def test_a_logged_cost_has_no_exponent(go):
    reply = LLMResponse("Hi.", usage=TokenUsage(1, 1, cost=0.0000004))
    with logged() as entries:
        await go(Agent("a", llm=ScriptedLLM([reply])))
    assert [each["cost"] for each in entries if each["event"] == "request"] == ["0.0000004"]


def test_nothing_is_printed_or_logged_until_the_application_configures_structlog():
    code = """
import logging, structlog
from haltwise import Agent, LLMError, Runner
from haltwise.testing import ScriptedLLM
logging.basicConfig(level=logging.INFO)
for reply in ("Hi.", LLMError("down")):
    Runner.run(Agent("a", llm=ScriptedLLM([reply])), "Go.", raise_on_error=False)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(("given", "requests"), [({}, 3), ({"parent": None}, 2)])
async def test_one_that_is_made_outside_a_tool_and_entered_inside_is_counted(go, given, requests):
    stream = Runner.arun_task_streamed(agent("Inner."), "Go.", **given)

    async def relay() -> str:
        async with stream:
            return (await stream.wait()).final_output

    assert (await go(agent(call(relay), "Done.", tools=[relay]))).usage.requests == requests
