"""`Run`, driven by hand with no event loop."""

import asyncio
import runpy
from pathlib import Path

import anyio
import pytest

from haltwise import (
    Agent,
    Answer,
    Approve,
    BudgetConfig,
    BudgetExceeded,
    CheckpointError,
    LLMConfig,
    LLMError,
    LLMResponse,
    MaxTurnsExceeded,
    OutcomeUnknown,
    Run,
    RunContext,
    Runner,
    TextDeltaEvent,
    ThreadConflict,
    TokenUsage,
    UsageError,
    Verdict,
    function_tool,
)
from haltwise.engine.effects import (
    CallModel,
    Cut,
    Deadline,
    Raised,
    Returned,
    RunGuardrail,
    RunTool,
    Wait,
)
from haltwise.engine.interrupts import Paused
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import act, agent, allows, chain, node, on_virtual_time, statuses, tool
from tests.engine.payments import ByHand
from tests.engine.stores import holding, lines_of, thread, to_all

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_driver.py"


def reply(*parts):
    calls = tuple(each for each in parts if not isinstance(each, str))
    text = "".join(each for each in parts if isinstance(each, str))
    return Returned(LLMResponse(text, calls, TokenUsage(10, 5)))


def step(run, outcome, kind=object, **options):
    [effect] = run.effects()
    assert isinstance(effect, kind)
    run.feed(effect, outcome, **options)
    return effect


def payer(**options):
    return agent(call("pay", n=7), "Paid.", tools=[tool("pay", **options)])


def test_it_gives_each_effect_once_and_does_none_itself():
    log = []
    target = payer(log=log)
    run = Run(target, "Pay.")
    [request] = run.effects()
    assert (run.effects(), run.under_way, run.running) == ([], [request], True)
    assert request.request.messages[0].text == "Pay."
    with pytest.raises(UsageError, match="effects outstanding"):
        _ = run.result
    run.feed(request.id, reply(call("pay", n=7)))
    assert step(run, Returned("ok"), RunTool).arguments == {"n": 7}
    step(run, reply("Paid."), CallModel)
    assert (run.running, run.result.final_output, run.result.usage.turns) == (False, "Paid.", 2)
    assert (log, target.llm.requests) == ([], [])


def test_the_same_outcomes_give_the_same_dump_and_a_dump_only_grows():
    def dumps():
        run = Run(payer(), "Pay.", run_id="fixed")
        for at, outcome in enumerate([reply(call("pay")), Returned("ok"), reply("Paid.")]):
            step(run, outcome, at=at)
            yield run.dump()
        yield run.dump()

    first, second, third, again = dumps()
    assert third.startswith(second) and second.startswith(first) and again == third
    assert list(dumps()) == [first, second, third, again]


def test_concurrent_effects_may_end_in_any_order_and_a_second_report_changes_nothing():
    run = Run(payer(), "Pay.")
    step(run, reply(call("pay", n=1), call("pay", n=2)))
    one, two = run.effects()
    for effect, value in [(two, "two"), (two, "again"), (two.id, "again"), (one, "one")]:
        run.feed(effect, Returned(value))
    assert [each.content for each in step(run, reply("Ok.")).request.messages[2:]] == ["one", "two"]


def test_what_is_not_an_outcome_of_its_own_effects_is_refused():
    run, other = Run(payer(), "Pay."), Run(payer(), "Pay.")
    [mine], [theirs] = run.effects(), other.effects()
    with pytest.raises(UsageError, match="Returned"):
        run.feed(mine, "Paid.")
    with pytest.raises(UsageError):
        run.feed(theirs, reply("Paid."))
    assert (run.under_way, other.under_way) == ([mine], [theirs])


def test_a_loaded_run_takes_the_outcome_of_what_was_under_way():
    run = Run(payer(), "Pay.")
    for outcome in (reply(call("pay")), Returned("ok"), reply("Paid.")):
        [effect] = run.effects()
        run = Run.load(payer(), run.dump())
        assert ([each.id for each in run.under_way], run.effects()) == ([effect.id], [])
        run.feed(effect.id, outcome)
    assert (run.result.final_output, run.result.usage.total_tokens) == ("Paid.", 30)


def test_a_request_that_is_sent_again_after_its_charge_bounds_the_next_by_its_new_reply():
    target = agent(tools=[tool("pay")], output_guardrails=[allows()])
    run = Run(target, "Pay.", budget=BudgetConfig(token_budget=100_000))
    request = step(run, reply("Held back."))
    run = Run.load(target, run.dump())
    run.feed(request.id, Returned(LLMResponse("", (call("pay"),), TokenUsage(10, 3000))))
    step(run, Returned("ok"), RunTool)
    [request] = run.effects()
    assert request.reservation().used.input_tokens > 3000


@pytest.mark.parametrize("durable", [True, False])
def test_a_recovered_payment_waits_for_a_human_or_ends_the_run(durable):
    run = Run(payer(), "Pay.")
    step(run, reply(call("pay")))
    [before] = run.effects()
    run = Run.load(payer(), run.dump(), durable=durable)
    run.recover()
    assert (run.running, run.effects()) == (False, [])
    if durable:
        run.answer(to_all(run))
        assert [each.idempotency_key for each in run.effects()] == [before.idempotency_key]
    else:
        assert isinstance(run.result.error, OutcomeUnknown)


@pytest.mark.parametrize("how", ["recover", "feed"])
def test_a_lost_request_is_charged_once_and_sent_again(how):
    run = Run(payer(), "Pay.")
    [lost] = run.effects()
    run.recover() if how == "recover" else run.feed(lost, Cut.LOST)
    step(run, reply("Hello."), CallModel)
    assert [each.estimated for each in run.result.ledger] == [True, False]


def test_time_is_an_input():
    target = agent(llm_config=LLMConfig(num_retries=1))
    run = Run(target, "Go.", budget=BudgetConfig(time_budget=60))
    deadline, request = run.effects()
    assert (type(deadline), deadline.until) == (Deadline, 60)
    run.feed(request, Raised(LLMError("Busy.", kind="overloaded")), at=10)
    assert run.now == 10 < step(run, Returned(), Wait).until == run.now
    [request] = run.effects()
    run.feed(deadline, Returned())
    assert request.cancelled and run.running
    run.feed(request, Cut.INTERRUPTED)
    assert isinstance(run.result.error, BudgetExceeded)


def test_cancelling_waits_for_what_is_under_way():
    run = Run(payer(), "Pay.")
    step(run, reply(call("pay")))
    [paying] = run.effects()
    run.cancel()
    assert paying.cancelled and run.running
    run.feed(paying, Cut.INTERRUPTED)
    assert (run.result.status, statuses(run.result)) == ("cancelled", ["unknown"])


def test_an_answer_is_in_no_dump_or_event_before_its_verdict():
    run = Run(agent(output_guardrails=[allows()]), "Go.", stream=True)
    [request] = run.effects()
    request.on_text("Secret.")
    run.feed(request, reply("Secret."))
    assert "Secret" not in run.dump() + repr(run.events())
    assert step(run, Returned(Verdict.allow()), RunGuardrail).value == "Secret."
    assert "Secret" in run.dump()
    assert [each.text for each in run.events() if isinstance(each, TextDeltaEvent)] == ["Secret."]
    assert run.events() == []


def test_a_question_is_asked_through_call():
    @function_tool(idempotent=True)
    def book(ctx: RunContext):
        return ctx.ask("When?")

    run = Run(agent(tools=[book]), "Go.")
    step(run, reply(call(book)))
    [effect] = run.effects()
    with pytest.raises(Paused) as caught:
        run.call(effect)
    run.feed(effect, Raised(caught.value))
    run = Run.load(agent(tools=[book]), run.dump())
    run.answer(to_all(run, Answer("Monday")))
    assert [run.call(each) for each in run.effects()] == ["Monday"]


@pytest.mark.parametrize("how", ["call", "nest"])
def test_a_run_that_a_tool_starts_counts_once_even_if_another_process_drove_it(how):
    inner = agent("Inner.", name="inner")

    def host():
        return Runner.run(inner, "Go.").final_output

    outer = agent(tools=[host])
    run = Run(outer, "Go.", max_turns=2)
    step(run, reply(call(host)))
    [effect] = run.effects()
    if how == "call":
        assert run.call(effect) == "Inner."
    else:
        step(run.nest(effect, inner, "Go."), reply("Inner."))
    run = Run.load(outer, run.dump())
    run.feed(effect.id, Returned("Inner."))
    assert isinstance(run.result.error, MaxTurnsExceeded)
    assert (run.result.usage.turns, run.result.usage.total_tokens) == (2, 30)


def in_a_tool(*inner):
    async def host():
        async with anyio.create_task_group() as group:
            for each in inner:
                group.start_soon(Runner.arun, each, "Go.")
        return "Ran."

    return function_tool(host, idempotent=True)


@pytest.mark.parametrize("after", [1, None])
def test_a_run_that_a_tool_starts_hears_that_the_run_around_it_has_failed(after):
    a, b = tool("a"), tool("b")

    async def script(request):
        return await act([call(a), call(b)], after)

    host = in_a_tool(Agent("inner", llm=ScriptedLLM(script), tools=[a, b]))
    broken = tool("broken", LLMError("Down."), after=1)
    outer = agent([call(host), call(broken)], tools=[host, broken])
    result = on_virtual_time(ByHand().prompt, outer, thread(), backend="asyncio")
    assert result.status == "failed"


def test_runs_that_a_tool_starts_at_once_pause_together():
    pay, slow = tool("pay", requires_approval=True), tool("slow", after=1)
    host = in_a_tool(agent(call(pay), tools=[pay]), agent(call(slow), "Ok.", tools=[slow]))
    result = on_virtual_time(ByHand().prompt, agent(call(host), tools=[host]), thread())
    assert [each.tool for each in result.interrupts] == ["pay"]


def test_a_conversation_goes_on_after_a_dump():
    first = Run(agent(), "Hi\u2028there.")
    with pytest.raises(ThreadConflict):
        Run(agent(), "Too soon.", after=first.dump())
    step(first, reply("Hello."))
    second = Run.load(agent(), Run(agent(), "More.", after=first.dump()).dump())
    said = [each.text for each in step(second, reply("Yes.")).request.messages]
    assert said == ["Hi\u2028there.", "Hello.", "More."]
    assert second.dump().startswith(first.dump())
    lines = second.dump().splitlines(keepends=True)
    assert all(second.dump(start=at) == "".join(lines[at:]) for at in range(len(lines) + 2))


def test_a_dump_and_a_stored_thread_are_the_same_thing():
    target, saved = payer(requires_approval=True), thread()
    Runner.run(target, "Pay.", **saved)
    run = Run.load(target, "\n".join(asyncio.run(lines_of(saved))))
    run.answer({run.interrupts[0].id: Approve()})
    step(run, Returned("ok"))
    saved = asyncio.run(holding(run.dump().splitlines()))
    assert Runner.resume(target, **saved).final_output == "Paid."


def test_without_a_journal_any_value_will_do_and_there_is_no_dump():
    run, value = Run(chain(only=node()), "Go.", journal=False), object()
    step(run, Returned(value))
    assert run.result.final_output is value
    with pytest.raises(UsageError, match="no journal"):
        run.dump()


@pytest.mark.parametrize("dump", ["", "{", "[]", '{"t":"start"}'])
def test_what_is_not_a_dump_is_refused(dump):
    with pytest.raises(CheckpointError):
        Run.load(payer(), dump)


def test_a_dump_in_which_a_request_ends_as_a_tool_does_is_refused():
    run = Run(payer(), "Pay.")
    step(run, reply(call("pay")))
    with pytest.raises(CheckpointError, match=r"damaged.*not a reply"):
        Run.load(payer(), run.dump().replace('"reply":', '"value":'))


def test_the_example_pauses_and_finishes_with_no_event_loop(monkeypatch, capsys):
    monkeypatch.setattr(asyncio.BaseEventLoop, "__init__", lambda _: pytest.fail("an event loop"))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "Waiting for approval of refund {'order': 'A-17'}.",
        "Refunding A-17.",
        "A-17 is refunded.",
    ]


@pytest.mark.anyio
async def test_a_nested_run_does_not_wait_for_its_events_to_be_read():
    inner = agent(*[call("look")] * 100, "Done.", name="inner", tools=[tool("look")])

    async def delegate() -> str:
        return (await Runner.arun(inner, "Go.", max_turns=200)).final_output

    run = Run(agent(call(delegate), "Ok.", tools=[function_tool(delegate)]), "Go.", max_turns=200)
    with anyio.fail_after(3):
        while run.running:
            run.events()
            for effect in run.effects():
                asks = isinstance(effect, CallModel)
                work = effect.llm.acomplete(effect.request) if asks else run.call(effect)
                run.feed(effect, Returned(await work))
    assert run.result.final_output == "Ok."


async def two_numbers():
    yield 1
    yield 2


async def gives_numbers():
    return two_numbers()


@pytest.mark.anyio
@pytest.mark.parametrize("code", [gives_numbers, lambda: two_numbers(), lambda: gives_numbers()])
async def test_call_reads_an_async_iterator_as_the_runner_does(code):
    target = agent(call("rows"), "Done.", tools=[function_tool(code, name="rows")])
    run = Run(target, "go")
    run.feed(run.effects()[0], Returned(LLMResponse("", (call("rows"),))))
    usual = (await Runner.arun(target, "go")).new_items
    assert [await run.call(run.effects()[0])] == [[1, 2]]
    assert [each.output for each in usual if hasattr(each, "status")] == [[1, 2]]
