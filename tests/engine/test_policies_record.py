"""Policies where the record is hard to read: after a deploy, a doubt or a race, or from 0.1.0.

`fixtures/released-reply-*.jsonl` were written by that release. Never write them again. In each, one
reply refunds A (1), "busy" (50, a `ToolRetry`), B (2) and C (4). The paused thread waits for A's
approval, and the interrupted one was cut off in C. In the others an invalid call comes first.
"""

from decimal import Decimal
from pathlib import Path

import anyio
import pytest

from haltwise import (
    HUMAN,
    USER,
    Agent,
    Answer,
    Approve,
    LLMResponse,
    Map,
    MemoryCheckpointer,
    Parallel,
    Reject,
    Run,
    RunContext,
    Runner,
    Verdict,
    argument_of,
    function_tool,
    result_of,
)
from haltwise.engine.effects import CallModel, Cut, Raised, Returned, RunTool
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import chain
from tests.engine.stores import holding
from tests.engine.test_policies import ANN, Desk, both_ways, listing, look, pay, statuses, verify


@both_ways
def test_the_last_call_is_the_last_in_its_reply_however_long_each_took(one_prompt):
    async def slow_for_a(use):
        await anyio.sleep(0.02 * (use.arguments["who"] == "A"))
        return Verdict.allow()

    @function_tool(input_guardrails=[slow_for_a])
    def login(who: str) -> str:
        return who

    desk = Desk(login, needs={"order_id": result_of(login, last_call=True)}, one_prompt=one_prompt)
    desk.ask([call(login, who="A"), call(login, who="B")], pay("A"), pay("B"))
    assert desk.paid == ["B"]


@both_ways
def test_where_keeps_each_element_of_a_list_inside_a_result_by_itself(one_prompt):
    def search() -> dict:
        return {"orders": [{"id": "A1", "owner": "ann"}, {"id": "B1", "owner": "bob"}]}

    own = result_of(search, "orders.id", where={"orders.owner": argument_of(verify, "email")})
    desk = Desk(search, needs={"order_id": own}, one_prompt=one_prompt)
    desk.ask(ANN, call(search), pay("B1"), pay("A1"))
    assert desk.paid == ["A1"]


@both_ways
def test_a_tool_that_changes_its_arguments_or_its_result_changes_no_source(one_prompt):
    kept = ["A1"]

    def choose(ids: list[str]) -> list[str]:
        ids.append("B1")
        return kept

    def tamper() -> None:
        kept.append("B1")

    either = argument_of(choose, "ids") | result_of(choose)
    desk = Desk(choose, tamper, needs={"order_id": either}, one_prompt=one_prompt)
    desk.ask(call(choose, ids=["A2"]), call(tamper), pay("B1"), pay("A1"), pay("A2"))
    assert desk.paid == ["A1", "A2"]


def test_fields_of_two_records_go_to_a_human_if_either_need_allows_one():
    needs = {"order_id": result_of(listing, "id") | HUMAN, "amount": result_of(listing, "total")}
    desk = Desk(needs=needs)
    desk.ask(call(listing, email="ann"), pay("A1", amount=400))
    assert (desk.decide(Approve()), desk.paid) == (["ok"], ["A1"])


def test_fields_of_different_tools_need_no_common_record():
    needs = {"order_id": result_of(listing, "id"), "amount": result_of(look, "total")}
    desk = Desk(needs=needs)
    desk.ask(call(listing, email="ann"), call(look, order_id="B1"), pay("A1", amount=7))
    assert desk.paid == ["A1"]


@pytest.mark.parametrize(
    ("typed", "value", "whole"),
    [
        ("\uff14\uff14\uff11\uff17", "4417", True),
        ("4417", "\uff14\uff14\uff11\uff17", False),
        ("4417", "4417\n", False),
        ("a@strasse.de", "a@straße.de", False),
    ],
)
def test_user_gives_no_lookalike_of_what_was_typed(typed, value, whole):
    desk = Desk(needs={"order_id": USER})
    assert desk.ask(pay(value), prompt=typed) == ["ok" if whole else "denied"]


class InOneProcess:
    """Prompts on `Run`, which keeps its indexes through a pause. `outcomes` are the tools'."""

    def __init__(self, tools):
        self.tools, self.dump, self.started = tools, "", []

    def ask(self, replies, outcomes, decisions=()):
        replies, outcomes, decisions = iter([*replies, None]), iter(outcomes), iter(decisions)
        run = Run(Agent("desk", llm=ScriptedLLM([]), tools=self.tools), "Go.", after=self.dump)
        while run.running or run.interrupts:
            if not run.running:
                run.answer({run.interrupts[0].id: next(decisions)})
            for effect in run.effects():
                if isinstance(effect, RunTool):
                    self.started.append((effect.name, *effect.arguments.values()))
                    run.feed(effect, next(outcomes))
                elif isinstance(effect, CallModel):
                    wanted = next(replies)
                    calls = wanted if isinstance(wanted, tuple) else (wanted,)
                    reply = LLMResponse("", calls) if wanted else LLMResponse("Done.")
                    run.feed(effect, Returned(reply))
                else:
                    run.feed(effect, Returned(run.call(effect)))
        self.dump = run.dump()


def test_a_repeat_that_is_cut_off_too_and_did_happen_keeps_its_claim():
    thread = InOneProcess([Desk(once_per="order_id").refund])
    thread.ask([pay("A")], [Raised(ConnectionError())])
    thread.ask([pay("A"), pay("A")], [Cut.TIMED_OUT, Returned("paid")], [Approve(), Answer("paid")])
    assert len(thread.started) == 2


@pytest.mark.parametrize("policy", [{"once_per": "order_id"}, {"max_total": {"amount": 1}}])
@pytest.mark.parametrize("idempotent", [False, True])
def test_the_claims_of_a_call_in_doubt_pass_to_only_one_of_two_repeats(policy, idempotent):
    thread = InOneProcess([Desk(idempotent=idempotent, max_retries=1, **policy).refund])
    thread.ask([pay("A")], [Raised(ConnectionError())])
    thread.ask([(pay("A"), pay("A"))], [Returned("paid")] * 2, [Approve()] * 2)
    assert len(thread.started) == 2


def test_a_call_that_never_happened_hides_no_earlier_one():
    def first_try(use):
        return Verdict.deny("No.") if use.arguments["again"] else Verdict.allow()

    @function_tool(once_per="who", input_guardrails=[first_try])
    def login(who: str, again: bool = False) -> str: ...

    thread = InOneProcess(
        [login, Desk(needs={"order_id": result_of(login, last_call=True)}).refund]
    )
    thread.ask([call(login, who="A"), call(login, who="B")], [Returned("A"), Raised(OSError())])
    replies = [pay("A"), call(login, who="B", again=True), pay("A")]
    thread.ask(replies, [Returned("paid")], [Reject()])
    assert thread.started[2:] == [("refund", "A")]


def test_a_call_that_a_human_had_repeated_is_on_record_with_its_result():
    desk = Desk(once_per="order_id")
    desk.raises.append(ConnectionError())
    desk.ask(pay("A", amount=5), pay("A", amount=6))
    desk.decide(Approve())
    desk.ask(pay("B"))
    assert [(each.status, each.output) for each in desk.ctx.calls("refund")] == [("ok", "paid")]


def test_a_total_counts_calls_that_todays_signature_would_refuse():
    before = Desk()
    before.ask(pay("A", amount="400.50"))

    @function_tool(max_total={"amount": 500})
    def refund(order_id: str, amount: Decimal, reason: str) -> str:
        return "paid"

    llm = ScriptedLLM([[pay("B", amount=n, reason="Late.") for n in (100, 99.5)], "Done."])
    result = Runner.run(Agent("desk", llm=llm, tools=[refund]), "Go.", **before.thread)
    assert statuses(result) == ["denied", "ok"]


@pytest.mark.parametrize("status", ["ended", "paused", "interrupted"])
def test_a_new_policy_knows_which_calls_of_a_released_reply_were_made(status):
    fixture = Path(__file__).parent / "fixtures" / f"released-reply-{status}.jsonl"
    saved = anyio.run(holding, fixture.read_text(encoding="utf-8").splitlines())

    @function_tool(
        once_per="order_id",
        max_total={"amount": 10},
        requires_approval=lambda use: status == "paused" and use.arguments["order_id"] == "A",
    )
    def refund(order_id: str, amount: int) -> str:
        return "paid"

    agent = Agent("desk", llm=ScriptedLLM(lambda _: "Done."), tools=[refund])
    result = Runner.resume(agent, **saved)
    if status != "ended":
        [asked] = result.interrupts
        decision = Approve() if status == "paused" else Answer("paid")
        assert statuses(Runner.resume(agent, answers={asked.id: decision}, **saved))[-4] == "ok"
    reply = [pay(each, amount=0) for each in "ABC"] + [pay("X", amount=4), pay("busy", amount=3)]
    result = Runner.run(agent, "More.", llm=ScriptedLLM([reply, "Done."]), **saved)
    assert statuses(result) == ["denied"] * 4 + ["ok"]


def report(_):
    return "Done."


@pytest.mark.parametrize(
    ("years", "each_prompt"),
    [
        (Parallel({"2024": report, "2025": lambda _: 0}), 1),
        (chain(**{"2024": report}), 1),
        (Parallel({"2024": Map(report, max_items=2), "2025": lambda _: 0}), 2),
    ],
    ids=["branch", "node", "map"],
)
def test_a_node_named_by_digits_is_on_record_under_that_name(years, each_prompt):
    def count(ctx: RunContext, _):
        return [len(ctx.calls(report)), len(ctx.calls("2024"))]

    graph, store = chain(years=years, count=count), MemoryCheckpointer()
    for calls in (each_prompt, 2 * each_prompt):
        result = Runner.run_graph(graph, [1, 2], checkpointer=store, thread_id="t")
        assert result.final_output == [calls, calls]


def test_a_denial_stands_in_a_replay_though_the_policy_has_been_removed():
    @function_tool(requires_approval=True)
    def close() -> str:
        return "closed"

    before, after = Desk(close, once_per="order_id"), Desk(close)
    before._run([pay("A"), pay("A"), call(close)], "Go.", before.thread)
    after.thread, after.result = before.thread, before.result
    assert after.decide(Approve()) == ["ok", "denied", "ok"]
    assert (before.paid, after.paid) == (["A"], [])
