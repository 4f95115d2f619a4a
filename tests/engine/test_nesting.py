"""Runs that a tool or node starts join the run around them."""

import anyio
import pytest

from haltwise import (
    Agent,
    BudgetConfig,
    BudgetExceeded,
    LLMError,
    MaxTurnsExceeded,
    MemoryCheckpointer,
    Node,
    OutcomeUnknown,
    Parallel,
    RunCancelled,
    Runner,
    Swarm,
    TextDeltaEvent,
    ToolError,
    UsageError,
    function_tool,
)
from haltwise.testing import call
from tests.engine.kit import (
    Go,
    agent,
    always,
    chain,
    kinds,
    node,
    results,
    statuses,
    stream_of,
    tool,
)

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]


def looping(after=0):
    return Agent("inner", llm=always(call("t"), after), tools=[tool("t")])


def hosting(code, **options):
    return agent(call("host"), "Done.", tools=[function_tool(code, name="host", **options)])


def starts(target, streamed=False, **options):
    async def run():
        return (await Go(streamed)(target, raise_on_error=True, **options)).final_output

    return run


@pytest.mark.parametrize("how", ["as_tool", "run", "stream", "graph", "swarm", "twice"])
async def test_max_turns_counts_every_step_under_the_run(go, how):
    inner = looping()
    outer = {
        "as_tool": agent(call("inner", input="x"), tools=[inner.as_tool(max_turns=50)]),
        "run": hosting(starts(inner, max_turns=50)),
        "stream": hosting(starts(inner, streamed=True)),
        "graph": hosting(starts(chain(fan=Parallel(a=inner, b=inner)))),
        "swarm": hosting(starts(Swarm("s", members=[inner]))),
        "twice": hosting(starts(hosting(starts(inner)))),
    }[how]
    result = await go(outer, max_turns=3)
    assert set(kinds(result)) == {MaxTurnsExceeded}
    assert result.usage.turns == 3
    assert len(inner.llm.requests) <= 2 - (how == "twice")


@pytest.mark.parametrize("how", ["except", "raise_on_error", "handler"])
async def test_a_tool_cannot_catch_a_limit_of_the_run_around_it(go, how):
    inner = looping()
    options = {"raise_on_error": how != "raise_on_error"}
    if how == "handler":
        options["error_handlers"] = {"max_turns": node("Sorry.")}

    async def persist():
        for _ in range(5):
            try:
                await Runner.arun(inner, "Go.", **options)
            except Exception:
                continue

    result = await go(hosting(persist, max_retries=3), max_turns=3)
    assert (type(result.error), len(inner.llm.requests)) == (MaxTurnsExceeded, 2)


async def test_a_tool_can_catch_a_limit_that_it_set_and_the_error_stays_on_record(go):
    async def careful():
        try:
            await Runner.arun(looping(), "Go.", max_turns=2)
        except MaxTurnsExceeded as error:
            return error.result.usage.turns

    result = await go(hosting(careful))
    assert (result.status, kinds(result)) == ("completed", [MaxTurnsExceeded])
    assert (results(result)[0].output, result.usage.turns, len(result.ledger)) == (2, 4, 4)


async def test_a_child_may_have_a_tighter_budget_and_never_a_looser_one(go):
    for own, around, steps in [(2, 5, 2), (50, 5, 4)]:
        inner = looping()
        outer = hosting(starts(inner, budget=BudgetConfig(turn_budget=own)))
        result = await go(outer, budget=BudgetConfig(turn_budget=around))
        assert (kinds(result), len(inner.llm.requests)) == ([BudgetExceeded], steps)


async def test_a_nested_runs_error_rises_unwrapped_even_through_a_task_group(go):
    async def spread():
        async with anyio.create_task_group() as group:
            group.start_soon(starts(agent(LLMError("down"))))
            group.start_soon(starts(Agent("slow", llm=always("Hi.", 50))))

    result = await go(hosting(spread))
    assert (kinds(result), go.seconds) == ([LLMError], 0)
    assert result.usage.requests == len(result.ledger)


async def test_two_nested_runs_that_fail_in_a_task_group_rise_unwrapped(go):
    async def spread():
        async def shielded(target):
            with anyio.CancelScope(shield=True):
                await Runner.arun(target, "Go.")

        async with anyio.create_task_group() as group:
            for after in (1, 2):
                group.start_soon(shielded, Agent("b", llm=always(LLMError("down"), after)))

    assert kinds(await go(hosting(spread))).count(LLMError) == 2


async def test_runs_that_a_tool_starts_together_overlap(go):
    async def spread():
        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(starts(Agent("b", llm=always("Hi.", 2))))

    assert ((await go(hosting(spread))).usage.turns, go.seconds) == (7, 2)


async def test_a_nested_run_never_waits_for_a_slot_that_its_ancestors_hold(go):
    target = agent("Leaf.")
    for _ in range(4):
        host = function_tool(starts(target), name="host")
        target = agent(call("host"), "Done.", tools=[host], max_concurrent_tools=1)
    assert (await go(target)).usage.turns == 9


async def test_a_nested_runs_events_reach_the_outer_listener_under_its_path(go):
    await go(hosting(starts(agent("Inner.", name="inner"))))
    assert {event.path for event in go.events} == {("a",), ("a", "host[1]", "inner")}
    assert [event.text for event in go.of(TextDeltaEvent)] == ["Inner.", "Done."] * go.streamed


async def test_a_tool_may_give_up_on_a_run_and_its_request_is_charged(go):
    async def impatient():
        with anyio.move_on_after(1):
            await Runner.arun(looping(after=None), "Go.")

    result = await go(hosting(impatient), budget=BudgetConfig(token_budget=20_000))
    assert (result.status, go.seconds) == ("completed", 1)
    assert [entry.estimated for entry in result.ledger] == [False, True, False]


async def test_a_tool_may_break_out_of_a_stream_of_its_own(go):
    async def peek():
        async with stream_of(looping(after=1)) as stream:
            await anyio.sleep(1.5)
        return stream.result.status

    assert results(await go(hosting(peek)))[0].output == "cancelled"


async def test_a_run_that_a_tool_leaves_behind_ends_with_that_tool(go):
    inner, endings = looping(after=1), []

    async def behind():
        try:
            endings.append((await Runner.arun(inner, "Go.")).status)
        except RunCancelled:
            endings.append("cancelled")

    async def leave():
        group.start_soon(behind)
        await anyio.sleep(1.5)

    async with anyio.create_task_group() as group:
        result = await go(hosting(leave))
    assert (result.status, result.usage.requests) == ("completed", 4)
    assert (endings, len(inner.llm.requests)) == (["cancelled"], 2)


async def test_a_task_that_outlives_its_tool_can_start_no_run(go):
    async def late():
        await anyio.sleep(1)
        with pytest.raises(UsageError, match="has returned"):
            await Runner.arun(agent("Hi."), "Go.")

    async def leave():
        group.start_soon(late)

    async with anyio.create_task_group() as group:
        await go(hosting(leave))


async def test_a_nested_run_stops_when_the_run_around_it_does(go):
    inner = looping(after=1)
    tools = [function_tool(starts(inner), name="host"), tool("bad", KeyError(), 2.5)]
    result = await go(agent([call("host"), call("bad")], tools=tools))
    assert (kinds(result), len(inner.llm.requests), go.seconds) == ([ToolError], 3, 2.5)
    assert statuses(result) == ["unknown", "failed"]


async def test_a_tools_timeout_ends_the_run_that_it_started(go):
    inner = looping(after=1)
    result = await go(hosting(starts(inner), timeout=2.5))
    assert (kinds(result), result.usage.requests) == ([OutcomeUnknown], 4)


async def test_an_unknown_outcome_cannot_be_caught_and_tried_again(go):
    ran = []
    paying = agent(call("pay"), tools=[tool("pay", after=None, log=ran, timeout=1)])

    async def persist():
        for _ in range(3):
            await Runner.arun(paying, "Go.", raise_on_error=False)

    assert (kinds(await go(hosting(persist))), ran) == ([OutcomeUnknown], ["pay"])


async def test_a_nested_handler_cannot_hide_an_unknown_outcome(go):
    paying = agent(call("pay"), tools=[tool("pay", after=None, timeout=1)])
    outer = hosting(starts(paying, error_handlers={"tool_error": node("Fine.")}))
    assert type((await go(outer)).error) is OutcomeUnknown


async def test_a_function_nodes_max_turns_bounds_the_runs_that_it_starts(go):
    for options, steps in [({}, 10), ({"max_turns": 3}, 3)]:
        result = await go(chain(n=Node(starts(looping(), max_turns=50), **options)))
        assert (kinds(result), result.usage_by["n"].turns) == ([MaxTurnsExceeded], steps)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        (lambda inner: inner.llm.acomplete(None), "use Runner.arun"),
        (lambda inner: Runner.run(inner, "Go."), "await Runner.arun"),
        (
            lambda inner: Runner.arun(inner, "", checkpointer=MemoryCheckpointer()),
            "no checkpointer",
        ),
    ],
)
async def test_other_ways_to_a_model_from_a_tool_are_errors(go, code, advice):
    inner = agent("Hi.")

    async def reach():
        await code(inner)

    result = await go(hosting(reach))
    assert (advice in str(result.error), inner.llm.requests) == (True, [])
