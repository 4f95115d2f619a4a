"""Calls in doubt, rule by rule: who is asked, about what, and under which key a call repeats."""

import itertools

import anyio
import pytest

from haltwise import (
    DONE,
    ERROR,
    OK,
    Agent,
    Answer,
    Approve,
    BudgetConfig,
    Graph,
    LLMError,
    Map,
    Node,
    OutcomeUnknown,
    Parallel,
    Reject,
    Row,
    RunContext,
    Runner,
    State,
    ToolRetry,
    failed,
    function_tool,
)
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import act, agent, chain, statuses, tool, trips
from tests.engine.stores import resume, thread, to_all

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]

SHORT = BudgetConfig(time_budget=5)
HANGS = object()


class Bank:
    """Its first payments end as `troubles` say, and the rest go through."""

    def __init__(self, *troubles):
        self.troubles, self.orders, self.keys = list(troubles), [], []

    async def pay(self, ctx: RunContext, order: str, amount: int = 1):
        self.orders.append(order)
        self.keys.append(ctx.idempotency_key)
        outcome = self.troubles.pop(0) if self.troubles else "paid"
        return await act(outcome, None if outcome is HANGS else 0)

    def tool(self, **options):
        return function_tool(self.pay, **options)


def paying(pay, *orders, **options):
    """An agent that pays `orders` in turn, at each prompt."""
    return agent(*(call(pay, order=each) for each in orders), "Done.", tools=[pay], **options)


def asked(result):
    return [
        (each.kind, each.tool, (each.arguments or {}).get("order")) for each in result.interrupts
    ]


async def in_doubt(go, target):
    """A thread whose first prompt ran out of time."""
    saved = thread()
    assert (await go(target, budget=SHORT, **saved)).error.budget == "time_budget"
    return saved


# Idempotent code keeps its key.


async def test_max_retries_repeats_under_the_same_key(go):
    bank = Bank(HANGS, HANGS)
    pay = bank.tool(idempotent=True, timeout=1, max_retries=2)
    result = await go(paying(pay, "A", "A", "A"))
    assert (statuses(result), len(set(bank.keys))) == (["failed", "failed", "ok"], 1)


async def test_a_failed_row_repeats_under_the_same_key(go):
    bank = Bank(HANGS)
    pay = bank.tool(idempotent=True, timeout=1)
    states = [State("first", tools=[pay]), State("second", tools=[pay])]
    table = [Row("first", failed(pay), "second"), Row("second", pay, DONE)]
    result = await go(agent(*[call(pay, order="A")] * 2, states=states, table=table))
    assert (result.final_output, len(bank.keys), len(set(bank.keys))) == ("paid", 2, 1)


async def test_a_retry_row_repeats_a_node_under_the_same_key(go):
    bank = Bank(HANGS, ConnectionError())
    nodes = {"pay": Node(as_node(bank), idempotent=True, timeout=1)}
    table = [Row("pay", OK, DONE), Row("pay", ERROR, "pay", limit=2)]
    result = await go(Graph("g", nodes=nodes, table=table), "A")
    assert (result.final_output, len(bank.keys), len(set(bank.keys))) == ("paid", 3, 1)


def as_node(bank):
    async def pay(ctx: RunContext, order: str):
        return await bank.pay(ctx, order)

    return pay


async def test_a_doubt_outlasts_other_prompts_and_ends_with_its_result(go):
    bank = Bank(HANGS)
    pay = bank.tool(idempotent=True)
    saved = await in_doubt(go, paying(pay, "A"))
    await go(paying(pay, "B"), **saved)
    await go(paying(pay, "A", "A"), **saved)
    first, other, repeat, fresh = bank.keys
    assert first == repeat and len({first, other, fresh}) == 3


async def test_a_repeat_is_known_by_its_values_and_not_by_their_spelling(go):
    bank = Bank(HANGS)
    pay = bank.tool(idempotent=True)
    saved = await in_doubt(go, paying(pay, "A"))
    await go(agent(call(pay, amount="1", order="A"), "Done.", tools=[pay]), **saved)
    assert bank.keys == [bank.keys[0]] * 2


async def test_two_equal_calls_in_doubt_each_keep_a_key_of_their_own(go):
    bank = Bank(HANGS, HANGS)
    graph = chain(all=Map(Node(as_node(bank), idempotent=True), max_items=2))
    saved = thread()
    await go(graph, ["A", "A"], budget=SHORT, **saved)
    await go(graph, ["A", "A"], **saved)
    assert sorted(bank.keys[2:]) == sorted(set(bank.keys[:2]))


# Any other repeat waits for a human.


@pytest.mark.parametrize(
    "trouble", [HANGS, object(), OutcomeUnknown("Lost.", tool="pay")], ids=["cut", "odd", "says"]
)
async def test_a_repeat_first_asks_about_the_earlier_call(go, trouble):
    bank, saved = Bank(trouble), thread()
    desk = paying(bank.tool(), "A")
    await go(desk, budget=SHORT, **saved)
    await saved["checkpointer"].abandon("t")
    assert (asked(await go(desk, **saved)), bank.orders) == ([("unknown", "pay", "A")], ["A"])


async def test_a_result_that_never_ends_is_in_doubt(go):
    bank, saved = Bank(itertools.count()), thread()
    desk = paying(bank.tool(), "A")
    await go(desk, **saved)
    await saved["checkpointer"].abandon("t")
    assert asked(await go(desk, **saved)) == [("unknown", "pay", "A")]


@pytest.mark.parametrize(
    ("decision", "starts", "status"),
    [(Approve(), 2, "ok"), (Answer("paid"), 1, "ok"), (Reject("It bounced."), 1, "not_run")],
)
async def test_each_decision_ends_the_doubt(go, decision, starts, status):
    bank = Bank(HANGS)
    desk = paying(bank.tool(), "A")
    saved = await in_doubt(go, desk)
    result = await resume(desk, to_all(await go(desk, **saved), decision), **saved)
    assert (bank.keys, statuses(result)) == ([bank.keys[0]] * starts, [status])
    assert result.error is None
    assert (await go(desk, **saved)).status == "completed"
    assert len(set(bank.keys)) == 2


async def test_with_no_store_a_repeat_that_needs_a_human_is_outcome_unknown(go):
    bank = Bank(HANGS)
    clerk = paying(bank.tool(), "A", name="clerk")
    table = [Row("pay", OK, DONE), Row("pay", ERROR, "pay", limit=2)]
    result = await go(Graph("g", nodes={"pay": Node(clerk, timeout=1)}, table=table))
    assert (type(result.error), bank.orders) == (OutcomeUnknown, ["A"])


async def test_abandoning_the_question_keeps_the_doubt(go):
    bank = Bank(HANGS)
    desk = paying(bank.tool(), "A")
    saved = await in_doubt(go, desk)
    for _ in range(3):
        assert asked(await go(desk, **saved)) == [("unknown", "pay", "A")]
        await saved["checkpointer"].abandon("t")
    assert bank.orders == ["A"]


async def test_a_call_that_finished_inside_an_agent_tool_in_doubt_is_in_doubt_too(go):
    bank = Bank()
    pay = bank.tool()
    slow = ScriptedLLM(lambda request: act(call(pay, order="A"), 0 if request.turn == 1 else None))
    clerk = Agent("clerk", llm=slow, tools=[pay]).as_tool()
    saved = await in_doubt(go, agent(call(clerk, input="Pay A."), tools=[clerk]))
    result = await go(agent(call(clerk, input="Other words."), tools=[clerk]), **saved)
    assert (asked(result), bank.orders) == ([("unknown", "pay", "A")], ["A"])


# Approvals.


async def approved_and_cut_off(go, bank):
    pay, saved = bank.tool(requires_approval=True), thread()
    paused = await go(paying(pay, "A"), budget=SHORT, **saved)
    await resume(paying(pay, "A"), to_all(paused), **saved)
    return pay, saved


@pytest.mark.parametrize(
    ("decision", "kept"), [(Approve(), True), (Answer("paid"), False), (Reject(), False)]
)
async def test_an_approver_hears_of_a_doubt_before_a_different_call(go, decision, kept):
    bank = Bank(HANGS)
    pay, saved = await approved_and_cut_off(go, bank)
    desk = paying(pay, "B")
    result = await go(desk, **saved)
    assert asked(result) == [("unknown", "pay", "A")]
    result = await resume(desk, to_all(result, decision), **saved)
    assert (asked(result), bank.orders) == ([("approval", "pay", "B")], ["A"])
    await resume(desk, to_all(result), **saved)
    assert (bank.orders, len(set(bank.keys))) == (["A", "B"], 2)
    then = ("unknown" if kept else "approval", "pay", "A")
    assert asked(await go(paying(pay, "A"), **saved)) == [then]


# Tables.


def desk_with_rows(pay, other, *script, **open_options):
    states = [State("open", tools=[pay, other], **open_options), State("paid", tools=[other])]
    return agent(*script, states=states, table=[Row("open", pay, "paid")])


@pytest.mark.parametrize(
    ("decision", "state", "starts"),
    [(Approve(), "paid", 2), (Answer("paid"), "paid", 1), (Reject(), "open", 1)],
)
async def test_no_tool_runs_until_the_table_knows_which_way_it_went(go, decision, state, starts):
    bank, log = Bank(HANGS), []
    pay, look = bank.tool(), tool("look", log=log)
    saved = await in_doubt(go, desk_with_rows(pay, look, call(pay, order="A")))
    desk = desk_with_rows(pay, look, call(look), "Done.")
    result = await go(desk, **saved)
    assert (asked(result), log) == ([("unknown", "pay", "A")], [])
    result = await resume(desk, to_all(result, decision), **saved)
    assert (result.state, log, bank.keys) == (state, ["look"], [bank.keys[0]] * starts)


@pytest.mark.parametrize(("decision", "state"), [(Answer("paid"), "paid"), (Reject(), "start")])
async def test_next_prompt_waits_for_a_doubt(go, decision, state):
    pay = Bank(HANGS).tool()

    def desk(*script):
        states = [State("open", tools=[pay], next_prompt="start"), State("paid"), State("start")]
        return agent(*script, states=states, table=[Row("open", pay, "paid")])

    saved = await in_doubt(go, desk(call(pay, order="A")))
    result = await go(desk("Hello."), **saved)
    assert (asked(result), result.usage.requests) == ([("unknown", "pay", "A")], 0)
    assert (await resume(desk("Hello."), to_all(result, decision), **saved)).state == state


# Otherwise nobody is asked.


async def test_a_search_that_was_stopped_holds_up_no_different_one(go):
    bank = Bank(HANGS)
    pay, look = bank.tool(), tool("look")
    saved = await in_doubt(go, paying(pay, "A"))
    result = await go(agent(call(pay, order="B"), call(look), "Done.", tools=[pay, look]), **saved)
    assert (result.status, statuses(result)) == ("completed", ["ok", "ok"])


async def test_a_doubt_that_could_move_the_table_holds_up_no_plain_reply(go):
    pay, look = Bank(HANGS).tool(), tool("look")
    saved = await in_doubt(go, desk_with_rows(pay, look, call(pay, order="A")))
    assert (await go(desk_with_rows(pay, look, "Hello."), **saved)).final_output == "Hello."


@pytest.mark.parametrize("first", ["paid", ToolRetry("Try again."), ValueError()])
async def test_a_call_that_was_seen_to_end_is_not_in_doubt(go, first):
    bank, saved = Bank(first), thread()
    desk = paying(bank.tool(), "A")
    await go(desk, **saved)
    assert ((await go(desk, **saved)).status, len(set(bank.keys))) == ("completed", 2)


async def test_a_call_that_never_started_is_not_in_doubt(go):
    bank = Bank(HANGS)
    pay = bank.tool()
    both = [call(pay, order="A"), call(pay, order="B")]
    saved = await in_doubt(go, agent(both, tools=[pay], max_concurrent_tools=1))
    assert ((await go(paying(pay, "B"), **saved)).status, bank.orders) == ("completed", ["A", "B"])


async def test_an_agent_tool_that_ran_no_tool_is_not_in_doubt(go):
    waits = [None, 0]
    poet = Agent("poet", llm=ScriptedLLM(lambda _: act("Verse.", waits.pop(0)))).as_tool()
    desk = agent(call(poet, input="A kettle"), "Done.", tools=[poet])
    assert (await go(desk, **await in_doubt(go, desk))).status == "completed"


async def test_a_doubt_belongs_to_its_own_thread(go):
    desk = paying(Bank(HANGS).tool(), "A")
    saved = await in_doubt(go, desk)
    assert (await go(desk, **saved | {"thread_id": "other"})).status == "completed"


async def test_a_node_in_doubt_holds_up_only_the_same_input(go):
    bank, saved = Bank(HANGS), thread()
    graph = chain(pay=as_node(bank))
    with anyio.move_on_after(5):
        await go(graph, "A", **saved)
    await saved["checkpointer"].abandon("t")
    assert (await go(graph, "B", **saved)).status == "completed"
    assert [each.kind for each in (await go(graph, "A", **saved)).interrupts] == ["unknown"]
    assert bank.orders == ["A", "B"]


# Whose doubt it is.


async def test_two_tools_of_one_name_are_no_repeats_of_each_other(go):
    bank = Bank(HANGS)

    def clerk(name):
        @function_tool(idempotent=True, timeout=1, max_retries=1)
        async def submit(ctx: RunContext, order: str):
            return await bank.pay(ctx, f"{name} {order}")

        return paying(submit, "A", name=name)

    await go(chain(first=clerk("charge"), second=clerk("refund")))
    assert (bank.orders, len(set(bank.keys))) == (["charge A", "refund A"], 2)


@pytest.mark.parametrize(("order", "keys"), [("A", 1), ("B", 2)])
async def test_a_tool_with_a_new_parameter_lends_its_key_only_to_the_same_order(go, order, keys):
    bank = Bank(HANGS)
    saved = await in_doubt(go, paying(bank.tool(idempotent=True), "A"))

    @function_tool(idempotent=True)
    async def pay(ctx: RunContext, order: str, why: str):
        return await bank.pay(ctx, order)

    await go(agent(call(pay, order=order, why="Late."), "Done.", tools=[pay]), **saved)
    assert (bank.orders, len(set(bank.keys))) == (["A", order], keys)


# Results that nothing took.


async def test_a_result_that_was_blocked_as_the_answer_is_in_doubt(go):
    bank, saved = Bank(), thread()
    pay = bank.tool()
    ending = {"states": [State("open", tools=[pay])], "table": [Row("open", pay, DONE)]}
    target = agent(call(pay, order="A"), output_guardrails=[trips()], **ending)
    assert (await go(target, **saved)).error
    assert (asked(await go(target, **saved)), bank.orders) == ([("unknown", "pay", "A")], ["A"])


@pytest.mark.parametrize(
    ("when", "guardrails"),
    [(lambda output: output["paid"], []), (lambda _: False, []), (None, [trips()])],
    ids=["when raises", "no row", "blocked"],
)
async def test_a_node_whose_output_was_not_taken_is_in_doubt(go, when, guardrails):
    bank, saved, table = Bank(), thread(), [Row("pay", OK, DONE, when=when)]
    graph = Graph("g", nodes={"pay": as_node(bank)}, table=table, output_guardrails=guardrails)
    assert (await go(graph, "A", **saved)).error
    assert [each.kind for each in (await go(graph, "A", **saved)).interrupts] == ["unknown"]
    assert bank.orders == ["A"]


@pytest.mark.parametrize("decision", [Approve(), Answer("paid")], ids=["approved", "answered"])
async def test_the_model_hears_how_a_doubt_that_held_up_the_table_went(go, decision):
    bank = Bank(HANGS)
    pay = bank.tool()
    llm = ScriptedLLM(lambda r: "Done." if "paid" in repr(r.messages) else call(pay, order="A"))
    states = [State("open", tools=[pay], next_prompt="open"), State("over", next_prompt="open")]
    target = Agent("a", llm=llm, states=states, table=[Row("open", pay, "over")])
    paused = await go(target, **await in_doubt(go, target))
    result = await resume(paused, to_all(paused, decision))
    assert (result.final_output, len(set(bank.keys))) == ("Done.", 1)


@pytest.mark.parametrize("form", ["as_tool", "node", "in a tool"])
async def test_a_second_attempt_of_a_failed_agent_gives_its_calls_their_keys_and_asks_nobody(form):
    keys, counted = [], []

    async def pay(ctx: RunContext, order: str) -> str:
        keys.append(ctx.idempotency_key)
        counted.append(len(ctx.calls("pay")))
        return "Paid."

    down = LLMError("Down.", kind="server")
    script = [call(pay, order="A"), down] * 2 + [call(pay, order="A"), "Paid."] * 2
    clerk = Agent("clerk", llm=ScriptedLLM(script), tools=[pay])

    async def delegate(input: str) -> str:
        return (await Runner.arun(clerk, input)).final_output

    nested = clerk.as_tool() if form == "as_tool" else function_tool(delegate)
    target = agent(call(nested, input="A"), "Done.", tools=[nested])
    saved, run = thread(), Runner.arun_graph if form == "node" else Runner.arun
    for ending in ("failed", "failed", "completed", "completed"):
        given = chain(clerk=clerk) if form == "node" else target
        assert (await run(given, "A", raise_on_error=False, **saved)).status == ending
    assert ([keys.index(each) for each in keys], counted) == ([0, 0, 0, 3], [0, 1, 2, 3])


@pytest.mark.parametrize(
    "by", ["its row", "a row further out", "the next item", "the code around it"]
)
async def test_a_failed_node_leaves_its_keys_to_whatever_goes_on_with_no_store(by):
    bank = Bank()
    pay = bank.tool()
    script = [call(pay, order="A"), LLMError("No.", kind="auth"), call(pay, order="A"), "Paid."]
    clerk = Agent("clerk", llm=ScriptedLLM(script), tools=[pay])
    retried = [Row("clerk", OK, DONE), Row("clerk", ERROR, "clerk", limit=1)]

    async def twice(_):
        await Runner.arun_graph(chain(clerk=clerk), "A", raise_on_error=False)
        return (await Runner.arun_graph(chain(clerk=clerk), "A")).final_output

    each = Map(clerk, max_items=2, max_concurrency=1, on_error="collect")
    graph = {
        "its row": Graph("g", nodes={"clerk": clerk}, table=retried),
        "a row further out": Graph("g", nodes={"clerk": chain(inner=clerk)}, table=retried),
        "the next item": chain(each=Node(each, input=lambda _: ["A", "A"])),
        "the code around it": chain(twice=twice),
    }[by]
    await Runner.arun_graph(graph, "A")
    first, second = bank.keys
    assert first == second


async def test_a_doubt_that_was_ruled_out_holds_no_claim_once_its_repeat_has_no_effect():
    bank, saved, amounts = Bank(HANGS, ToolRetry("Busy.")), thread(), {"a": 1, "b": None}
    pay = bank.tool(once_per="order", max_total={"amount": 5})

    def script(request):
        amount = amounts[request.agent]
        return call(pay, order="A", amount=amount) if amount and request.turn == 1 else "Done."

    both = Parallel(**{name: Agent(name, llm=ScriptedLLM(script), tools=[pay]) for name in "ab"})
    graph = chain(both=both)
    await Runner.arun_graph(graph, "Go.", budget=SHORT, raise_on_error=False, **saved)
    amounts.update(a=9, b=2)
    paused = await Runner.arun_graph(graph, "Go.", **saved)
    first, second = paused.interrupts
    result = await resume(paused, {first.id: Reject(), second.id: Approve()})
    assert statuses(result) == ["denied", "ok"]
    assert bank.keys[0] == bank.keys[1] != bank.keys[2]
