"""How tools are called, limited and told to the model."""

import functools

import anyio
import pytest

from haltwise import (
    Agent,
    Approve,
    BudgetConfig,
    BudgetExceeded,
    CallbackError,
    Image,
    LLMError,
    MaxTurnsExceeded,
    OutcomeUnknown,
    Phrases,
    Reject,
    Row,
    RunContext,
    Runner,
    State,
    ToolCall,
    ToolError,
    ToolRetry,
    failed,
    function_tool,
)
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import (
    act,
    agent,
    always,
    assert_valid,
    kinds,
    offered,
    results,
    statuses,
    tool,
)

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"n": 1',
        "{'n': 1}",
        '{"n": 1,}',
        '{"n": 1}{"n": 2}',
        '{"n": "many"}',
        '{"other": 1}',
        '{"n": NaN}',
        '{"n": "\ud800"}',
        "[1]",
        "null",
        '"{"',
        pytest.param('{"n":' + "[" * 50_000, id="deep"),
    ],
    ids=ascii,
)
async def test_broken_arguments_are_never_repaired_or_run_and_the_model_is_told(go, arguments):
    ran, script = [], (ToolCall("1", "t", arguments), "Sorry.")
    calling = agent(*script, tools=[tool("t", log=ran, max_retries=0)])
    result = await go(calling, budget=BudgetConfig(repeat_budget=5))
    told = calling.llm.requests[1].messages[-1]
    assert (ran, statuses(result), told.is_error) == ([], ["invalid"], True)
    assert told.content.startswith("Error: invalid arguments.")
    assert offered(calling.llm.requests[1]) == ["t"]


@pytest.mark.parametrize(
    "made", [ToolCall("1", "ping", ""), ToolCall("1", "ping", " \n"), ToolCall("1", "ping")]
)
async def test_a_tool_with_no_parameters_runs_without_arguments(go, made):
    async def ping():
        return "pong"

    assert results(await go(agent(made, "Done.", tools=[ping])))[0].output == "pong"


async def test_calls_that_share_an_id_each_have_their_own_identity_and_result(go):
    keys = []

    async def echo(ctx: RunContext, n: int):
        keys.append(ctx.idempotency_key)
        return n

    same = [ToolCall("same", "echo", f'{{"n": {n}}}') for n in range(4)]
    echoing = agent(same[:2], same[2], same[3], "Done.", tools=[echo])
    result = await go(echoing)
    assert [(item.call.arguments, item.output) for item in results(result)] == [
        (each.arguments, n) for n, each in enumerate(same)
    ]
    assert_valid(result.to_input_list())
    assert_valid((await go(echoing, [*result.to_input_list(), "Again."])).to_input_list())
    assert len(set(keys)) == len(keys) == 8


async def test_calls_that_share_an_id_are_approved_one_by_one(go):
    same = [ToolCall("same", "t", f'{{"n": {n}}}') for n in (1, 2)]
    paused = await go(agent(same, "Done.", tools=[tool("t", requires_approval=True)]))
    first, second = paused.interrupts
    assert (first.arguments, second.arguments) == ({"n": 1}, {"n": 2})
    result = await Runner.aresume(paused, answers={first.id: Reject("No."), second.id: Approve()})
    assert statuses(result) == ["rejected", "ok"]


async def test_a_predicate_decides_which_calls_need_approval(go):
    big = tool("t", requires_approval=lambda use: use.arguments["n"] > 5)
    paused = await go(agent([call("t", n=1), call("t", n=9)], tools=[big]))
    assert (statuses(paused), [each.arguments for each in paused.interrupts]) == (
        ["ok"],
        [{"n": 9}],
    )
    ran = []
    broken = tool("t", log=ran, requires_approval=lambda use: 1 / 0)
    assert (kinds(await go(agent(call("t"), tools=[broken]))), ran) == ([CallbackError], [])


@pytest.mark.parametrize(("at_once", "seconds"), [(16, 3), (2, 3), (1, 6)])
async def test_calls_run_concurrently_up_to_a_bound_and_results_keep_their_order(
    go, at_once, seconds
):
    tools = [tool(f"t{after}", after, after) for after in (3, 2, 1)]
    result = await go(agent(list(map(call, tools)), "", tools=tools, max_concurrent_tools=at_once))
    assert ([item.output for item in results(result)], go.seconds) == ([3, 2, 1], seconds)


async def test_an_exception_ends_the_run_and_the_engine_does_not_retry(go):
    ran = []
    result = await go(agent(call("t"), "Never.", tools=[tool("t", KeyError("k"), log=ran)]))
    assert (kinds(result), result.error.tool, ran) == ([ToolError], "t", ["t"])
    assert (statuses(result), result.usage.turns) == (["failed"], 1)


async def test_failures_go_back_to_the_model_until_the_next_disables_the_tool(go):
    ran = []
    flaky = tool("t", KeyError("SECRET"), log=ran, max_retries=2)
    trying = agent(*[call("t")] * 4, "I give up.", tools=[flaky])
    result = await go(trying)
    assert (result.status, statuses(result)) == ("completed", ["failed"] * 3 + ["unavailable"])
    assert (len(ran), kinds(result)) == (3, [ToolError] * 3)
    assert list(map(offered, trying.llm.requests)) == [["t"]] * 3 + [[]] * 2
    assert "SECRET" not in repr(trying.llm.requests)


async def test_a_disabled_tool_stays_disabled_after_a_handoff_and_back(go):
    ran = []
    flaky = tool("t", KeyError(), log=ran, max_retries=0)
    script = [call("t"), call("transfer_to_b"), [call("t"), call("transfer_to_a")], call("t"), ""]
    other = agent(*script, name="b", tools=[flaky], handoffs=[lambda: first])
    first = agent(*script, tools=[flaky], handoffs=[other])
    assert ((await go(first)).last_agent, ran) == (first, ["t"])


async def test_a_disabled_tool_stays_disabled_after_a_resume(go):
    tools = [tool("t", KeyError(), max_retries=0), tool("ask", requires_approval=True)]
    paused = await go(agent(call("t"), call("ask"), call("t"), "Done.", tools=tools))
    result = await Runner.aresume(paused, answers={paused.interrupts[0].id: Approve()})
    assert statuses(result) == ["failed", "ok", "unavailable"]


async def test_a_hint_is_shown_to_the_model_and_is_never_fatal(go):
    hinting = tool("t", ToolRetry("Use an order id."), max_retries=0)
    result = await go(agent(call("t"), call("t"), "Done.", tools=[hinting]))
    assert [item.result.content for item in results(result)] == ["Use an order id."] * 2
    assert (result.status, result.errors) == ("completed", [])


async def test_max_calls_counts_starts_in_one_reply_and_across_turns(go):
    ran = []
    reply = [call("t", n="bad"), call("t"), call("t"), call("t")]
    limited = agent(reply, call("t"), "Done.", tools=[tool("t", after=1, log=ran, max_calls=2)])
    assert statuses(await go(limited)) == ["invalid", "ok", "ok", "unavailable", "unavailable"]
    await go(limited)
    assert len(ran) == 4


async def test_a_rejected_call_spends_neither_a_start_nor_a_retry(go):
    careful = tool("t", max_calls=1, max_retries=0, requires_approval=True)
    result = await go(agent(call("t"), call("t"), "Done.", tools=[careful]))
    for decision in (Reject("No."), Approve()):
        result = await Runner.aresume(result, answers={result.interrupts[0].id: decision})
    assert statuses(result) == ["rejected", "ok"]


async def test_a_timeout_is_an_unknown_outcome_that_no_row_or_retry_takes(go):
    ran = []
    pay = tool("pay", after=None, log=ran, timeout=2, max_retries=3)
    states = {"states": [State("a"), State("b")], "table": [Row("a", failed(pay), "b")]}
    result = await go(Agent("a", llm=always(call(pay)), tools=[pay], **states))
    assert (kinds(result), statuses(result), ran) == ([OutcomeUnknown], ["unknown"], ["pay"])
    assert (result.state, go.seconds) == ("a", 2)


async def test_a_timeout_of_an_idempotent_tool_is_a_plain_failure(go):
    look = tool("look", after=None, timeout=2, max_retries=3, idempotent=True)
    result = await go(agent(call(look), call(look), "Sorry.", tools=[look]))
    assert (result.status, statuses(result), go.seconds) == ("completed", ["failed"] * 2, 4)


async def test_a_tool_can_read_its_deadline_before_it_has_waited(go):
    left = []

    @function_tool(timeout=30)
    async def look():
        left.append(anyio.current_effective_deadline() - anyio.current_time())

    await go(Agent("a", llm=ScriptedLLM([call(look), "Done."]), tools=[look]))
    assert left == [pytest.approx(30, abs=5)]


async def test_a_tools_timeout_does_not_reach_the_steps_after_it(go):
    tools = [tool("quick", timeout=1), tool("slow", after=5)]
    result = await go(agent(call("quick"), call("slow"), "Done.", tools=tools))
    assert statuses(result) == ["ok", "ok"]


@pytest.mark.parametrize("text", ["x" * 100, "é" * 100, "🙂" * 100, "\ud800" * 100], ids=ascii)
@pytest.mark.parametrize("limit", [2, 20, 21])
async def test_max_result_tokens_bounds_what_the_model_gets_marker_included(go, text, limit):
    (item,) = results(
        await go(agent(call("t"), "", tools=[tool("t", text, max_result_tokens=limit)]))
    )
    assert (item.output, len(item.result.content.encode()) <= limit) == (text, True)
    assert item.result.content.endswith("[cut]"[:limit])


async def test_a_result_within_max_result_tokens_is_not_cut(go):
    result = await go(agent(call("t"), "", tools=[tool("t", "x" * 20, max_result_tokens=20)]))
    assert results(result)[0].result.content == "x" * 20


IMAGE = Image(url="https://example.com/a.png")


@pytest.mark.parametrize(
    ("value", "content", "media"),
    [({"a": [1]}, '{"a":[1]}', ()), (None, "null", ()), (["See.", IMAGE], "See.", (IMAGE,))],
)
async def test_a_result_reaches_the_model_as_json_or_media(go, value, content, media):
    (item,) = results(await go(agent(call("t"), "", tools=[tool("t", value)])))
    assert (item.result.content, item.result.media, item.output) == (content, media, value)


async def test_a_result_that_no_model_can_be_sent_is_a_clear_error(go):
    result = await go(agent(call("t"), "", tools=[tool("t", object(), max_retries=3)]))
    assert kinds(result) == [ToolError]
    assert "Return text or JSON values" in str(result.error)
    assert_valid(result.to_input_list())


async def test_every_forced_string_can_be_replaced(go):
    phrases = Phrases(unavailable="kein {name}", tool_failed="kaputt", bad_arguments="falsch")
    reply = [call("gone"), call("t"), call("t", n="x")]
    tools = [tool("t", KeyError(), max_retries=1)]
    result = await go(agent(reply, "", tools=tools, phrases=phrases))
    assert [item.result.content for item in results(result)] == ["kein gone", "kaputt", "falsch"]


async def test_partials_methods_and_callable_objects_are_tools(go):
    async def add(a: int, b: int):
        return a + b

    class Counter:
        async def __call__(self, a: int):
            return a + 1

        async def double(self, a: int):
            return a * 2

    tools = [functools.partial(add, b=10), Counter(), Counter().double]
    reply = [call(name, a=4) for name in ("add", "Counter", "double")]
    assert [item.output for item in results(await go(agent(reply, "", tools=tools)))] == [14, 5, 8]


# Agents as tools.


async def test_an_agent_as_a_tool_sees_only_its_input_and_gives_its_output(go):
    inner = agent('{"value": 7}', name="inner", output_type=int)
    result = await go(agent(call("inner", input="Count."), "Done.", tools=[inner.as_tool()]))
    (item,) = results(result)
    assert [message.text for message in inner.llm.requests[0].messages] == ["Count."]
    assert (item.output, len(item.nested), result.usage.turns) == (7, 1, 3)
    assert [entry.path for entry in result.ledger] == [("a",), ("a", "inner[1]"), ("a",)]


async def test_a_nested_agents_error_rises_unwrapped(go):
    inner = agent(LLMError("down"), name="inner")
    assert kinds(await go(agent(call("inner", input="x"), tools=[inner.as_tool()]))) == [LLMError]


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        ({"max_turns": 2}, MaxTurnsExceeded),
        ({"budget": BudgetConfig(turn_budget=2)}, BudgetExceeded),
        ({"timeout": 2.5, "idempotent": True}, BudgetExceeded),
    ],
)
async def test_a_nested_agents_own_limit_is_a_failure_that_its_caller_can_take(go, limit, error):
    inner = Agent("inner", llm=always(call("t"), 1), tools=[tool("t")])
    nested = inner.as_tool(max_retries=1, **limit)
    result = await go(agent(call("inner", input="x"), "Sorry.", tools=[nested]))
    assert (result.final_output, kinds(result)) == ("Sorry.", [error])


async def test_a_nested_agent_that_times_out_after_paying_is_not_offered_for_another_try(go):
    ran = []
    llm = ScriptedLLM(lambda request: act("Paid.", None) if request.turn > 1 else call("pay"))
    nested = Agent("inner", llm=llm, tools=[tool("pay", log=ran)]).as_tool(timeout=2, max_retries=3)
    result = await go(Agent("a", llm=always(call("inner", input="x")), tools=[nested]))
    assert (ran, statuses(result)) == (["pay"], ["unknown"])


async def test_calling_an_agent_again_does_not_renew_its_tools_limits(go):
    ran = []
    inner = agent(call("t"), "Done.", name="inner", tools=[tool("t", log=ran, max_calls=1)])
    await go(agent(*[call("inner", input="x")] * 2, "Done.", tools=[inner.as_tool()]))
    assert ran == ["t"]


async def test_a_wrapped_tool_can_still_be_called_as_a_function():
    @function_tool(max_calls=1)
    async def add(a: int, b: int = 1):
        return a + b

    assert await add(1) == 2
