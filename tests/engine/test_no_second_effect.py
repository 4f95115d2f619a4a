"""Ways in which an effect could be repeated, outlive its run, or be recorded as what it was not."""

import contextvars
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal

import anyio
import pytest
from pydantic import BaseModel, Field

from haltwise import (
    DONE,
    ERROR,
    OK,
    Agent,
    Answer,
    Approve,
    BudgetConfig,
    CallbackError,
    CheckpointError,
    Graph,
    Guardrail,
    Handoff,
    HandoffConfig,
    HumanInput,
    InterruptEvent,
    LLMResponse,
    MaxTurnsExceeded,
    MemoryCheckpointer,
    Node,
    OutcomeUnknown,
    Row,
    RunCancelled,
    Runner,
    State,
    Swarm,
    ToolCall,
    UserMessage,
    Verdict,
    failed,
    function_tool,
)
from haltwise.testing import ScriptedLLM, call

pytestmark = pytest.mark.anyio


def caller(tool, name="agent", **options):
    llm = ScriptedLLM(lambda request: call(tool) if request.turn == 1 else "Done.")
    return Agent(name, llm=llm, tools=[tool], **options)


def stored():
    return {"checkpointer": MemoryCheckpointer(), "thread_id": "t"}


async def approve(paused):
    answers = {each.id: Approve() for each in paused.interrupts}
    return await Runner.aresume(paused, answers=answers, raise_on_error=False)


async def test_cancelling_a_run_ends_the_run_that_a_sync_tool_started():
    paid, raised, ended = [], [], threading.Event()

    async def pay() -> str:
        paid.append(1)
        scope.cancel()
        await anyio.sleep_forever()

    inner = Agent("inner", llm=ScriptedLLM(lambda _: call(pay)), tools=[pay])

    def job() -> None:
        try:
            Runner.run(inner, "Go")
        except RunCancelled as error:
            raised.append(error)
        finally:
            ended.set()

    with anyio.CancelScope() as scope:
        await Runner.arun(caller(job), "Go")
    assert await anyio.to_thread.run_sync(ended.wait, 20)
    assert (len(paid), len(raised)) == (1, 1)


@pytest.mark.parametrize(("idempotent", "starts"), [(False, 1), (True, 3)])
async def test_a_function_that_was_cut_off_is_retried_only_if_idempotent(idempotent, starts):
    paid = []

    async def pay():
        paid.append(1)
        await anyio.sleep_forever()

    graph = Graph(
        "graph",
        nodes={"pay": Node(pay, timeout=0.2, idempotent=idempotent)},
        table=[Row("pay", OK, DONE), Row("pay", ERROR, "pay", limit=2)],
    )
    result = await Runner.arun_graph(graph, "Go", raise_on_error=False)
    assert len(paid) == starts
    assert isinstance(result.error, OutcomeUnknown) != idempotent


async def test_a_tool_that_cuts_its_own_run_off_in_a_payment_cannot_start_it_again():
    paid, scopes = [], []

    async def pay() -> str:
        paid.append(1)
        scopes[-1].cancel()
        await anyio.sleep_forever()

    async def job() -> None:
        for _ in range(2):
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                await Runner.arun(caller(pay, "inner"), "Go")

    with pytest.raises(OutcomeUnknown):
        await Runner.arun(caller(job), "Go")
    assert paid == [1]


async def test_a_result_that_cannot_be_stored_is_not_a_failure_for_a_row_to_take():
    def pay():
        return object()

    states = [State("open"), State("again")]
    agent = caller(pay, states=states, table=[Row("open", failed(pay), "again")])
    result = await Runner.arun(agent, "Go", raise_on_error=False, **stored())
    assert isinstance(result.error, CheckpointError)
    assert (result.state, result.new_items[-1].status) == ("open", "unknown")


async def test_a_tool_error_handler_does_not_hide_an_unknown_outcome():
    @function_tool(timeout=0.01)
    async def pay() -> str:
        await anyio.sleep_forever()

    with pytest.raises(OutcomeUnknown):
        await Runner.arun(caller(pay), "Go", error_handlers={"tool_error": lambda: "Fine."})


@pytest.mark.parametrize("store", [dict, stored])
async def test_a_tool_entered_again_cannot_repeat_its_payment_under_a_new_prompt(store):
    paid, clock = [], itertools.count()

    def pay() -> None:
        paid.append(1)

    @function_tool(idempotent=True)
    async def job(ctx) -> str:
        await Runner.arun(caller(pay, "inner"), f"It is {next(clock)} o'clock.")
        return ctx.ask("Go on?")

    paused = await Runner.arun(caller(job), "Go", **store())
    with pytest.raises(OutcomeUnknown, match="different run"):
        await Runner.aresume(paused, answers={paused.interrupts[0].id: Answer("Yes.")})
    assert paid == [1]


async def test_a_run_in_the_tools_own_thread_joins_when_it_is_given_the_context():
    def look() -> None: ...

    inner = Agent("inner", llm=ScriptedLLM(lambda _: call(look)), tools=[look])

    def job() -> None:
        with ThreadPoolExecutor() as pool:
            pool.submit(contextvars.copy_context().run, Runner.run, inner, "Go").result()

    with pytest.raises(MaxTurnsExceeded):
        await Runner.arun(caller(job), "Go", max_turns=3)
    assert len(inner.llm.requests) == 2


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: map(str, [1, 2]), '["1","2"]'),
        (lambda: Decimal("1.50"), "1.50"),
        (lambda: date(2027, 1, 2), "2027-01-02"),
        (lambda: b"abc", "abc"),
        (lambda: {"ratio": float("nan")}, '{"ratio":"NaN"}'),
    ],
)
@pytest.mark.parametrize("store", [dict, stored])
async def test_the_model_gets_the_same_result_with_a_store_and_after_a_resume(make, text, store):
    read = function_tool(make, name="read")
    wait = function_tool(lambda: None, name="wait", requires_approval=True)
    llm = ScriptedLLM([call(read), call(wait), "Done."])
    await approve(await Runner.arun(Agent("agent", llm=llm, tools=[read, wait]), "Go", **store()))
    assert [request.messages[2].text for request in llm.requests[1:]] == [text, text]


NUMBERS = itertools.count()


class Order(BaseModel):
    item: str
    number: int = Field(default_factory=NUMBERS.__next__)


@dataclass
class Payment:
    dollars: int
    number: int = field(default_factory=lambda: next(NUMBERS))


async def test_an_output_with_a_fresh_default_is_the_same_after_a_resume():
    graph = Graph(
        "graph",
        nodes={
            "order": Agent("agent", llm=ScriptedLLM(['{"item": "tea"}']), output_type=Order),
            "confirm": HumanInput("Ship it?"),
        },
        table=[Row("order", OK, "confirm"), Row("confirm", OK, DONE)],
    )
    paused = await Runner.arun_graph(graph, "Go", **stored())
    done = await Runner.aresume(paused, answers={paused.interrupts[0].id: Answer("Yes.")})
    assert done.outputs["order"] == paused.outputs["order"]


async def test_an_argument_with_a_fresh_default_can_be_approved():
    @function_tool(requires_approval=True)
    def pay(payment: Payment) -> None: ...

    agent = Agent("agent", llm=ScriptedLLM([call(pay, payment={"dollars": 5}), "Ok"]), tools=[pay])
    paused = await Runner.arun(agent, "Go", **stored())
    assert paused.interrupts[0].arguments == {"payment": {"dollars": 5}}
    assert (await approve(paused)).status == "completed"


async def test_resuming_a_prompt_that_was_never_stored_does_not_give_the_one_before():
    async def screen(prompt):
        if prompt == "Secret" and not scope.cancel_called:
            scope.cancel()
            await anyio.sleep_forever()
        return Verdict.allow()

    agent = Agent("agent", llm=ScriptedLLM(["One.", "Two."]), input_guardrails=[screen])
    thread = stored()
    await Runner.arun(agent, "First", **thread)
    with anyio.CancelScope() as scope:
        await Runner.arun(agent, "Secret", **thread)
    assert "Secret" not in "".join(await thread["checkpointer"].records("t"))
    with pytest.raises(CheckpointError, match="Send it again"):
        await Runner.aresume(agent, **thread)
    assert (await Runner.arun(agent, "Secret", **thread)).final_output == "Two."
    assert (await Runner.aresume(agent, **thread)).final_output == "Two."


async def test_a_filters_copy_of_a_blocked_prompt_is_taken_back_too():
    guarded = Agent("guarded", llm=ScriptedLLM([]), input_guardrails=[lambda _: Verdict.trip("No")])
    handoff = Handoff(guarded, input_filter=lambda seen: [UserMessage(f"Re: {seen[0].text}")])
    agent = Agent("agent", llm=ScriptedLLM([call("transfer_to_guarded")]), handoffs=[handoff])
    result = await Runner.arun(agent, "Secret", raise_on_error=False)
    assert result.to_input_list() == []


async def test_a_members_failing_filter_follows_its_handoffs_config():
    second = Agent("second", llm=ScriptedLLM([]))
    handoff = Handoff(second, input_filter=lambda _: 1 / 0, config=HandoffConfig("continue"))
    llm = ScriptedLLM([call("transfer_to_second"), "I stayed."])
    swarm = Swarm("swarm", members=[Agent("first", llm=llm, handoffs=[handoff]), second])
    assert (await Runner.arun_swarm(swarm, "Go")).final_output == "I stayed."


@pytest.mark.parametrize("budget", [None, BudgetConfig(time_budget=60)])
async def test_leaving_a_stream_at_its_pause_keeps_the_pause(budget):
    agent = caller(function_tool(lambda: None, name="pay", requires_approval=True))
    async with Runner.arun_task_streamed(agent, "Go", budget=budget) as stream:
        async for event in stream:
            if isinstance(event, InterruptEvent):
                break
    assert (await approve(stream.result)).status == "completed"


async def test_an_exceptions_text_reaches_no_other_member_and_its_key_no_store():
    def fetch() -> str:
        raise ConnectionError("https://ada:hunter2@example.com/?api_key=abc123&page=2")

    first = caller(fetch, "first", states=[State("s")], table=[Row("s", failed(fetch), DONE)])
    graph = Graph("graph", nodes={"first": first}, table=[Row("first", OK, DONE)])
    thread = stored()
    result = await Runner.arun_graph(graph, "Go", **thread)
    assert result.to_input_list()[-1].text == '{"error":"ConnectionError"}'
    kept = "".join(await thread["checkpointer"].records("t")) + str(result.errors[0])
    assert ("page=2" in kept, "hunter2" in kept, "abc123" in kept) == (True, False, False)


@pytest.mark.parametrize(
    "reply",
    [LLMResponse(None), LLMResponse(calls=(ToolCall("1", "f", {}),)), LLMResponse(usage=(1, 1))],
)
async def test_a_malformed_response_is_the_models_failure(reply):
    agent = Agent("agent", llm=ScriptedLLM([reply]))
    result = await Runner.arun(agent, "Go", raise_on_error=False, **stored())
    assert result.error.kind == "protocol"


async def test_a_handlers_answer_must_fit_the_output_type():
    agent = Agent("agent", llm=ScriptedLLM(lambda _: "{"), output_type=Order)
    with pytest.raises(CallbackError, match="gave a str"):
        await Runner.arun(agent, "Go", error_handlers={"max_turns": lambda: "Sorry."})
    result = await Runner.arun(agent, "Go", error_handlers={"max_turns": lambda: {"item": "none"}})
    assert result.final_output.item == "none"


async def test_an_agent_whose_output_is_a_failure_can_be_a_tool():
    def fetch() -> str:
        raise ConnectionError("Private.")

    inner = caller(fetch, "inner", states=[State("s")], table=[Row("s", failed(fetch), DONE)])
    llm = ScriptedLLM([call("inner", input="Go"), "Done."])
    await Runner.arun(Agent("outer", llm=llm, tools=[inner.as_tool()]), "Go")
    assert llm.requests[1].messages[-1].text == '{"error":"ConnectionError"}'


async def test_a_blocked_reply_that_overlapped_an_input_guardrail_replays():
    replied = anyio.Event()

    async def slow(_):
        await replied.wait()
        await anyio.wait_all_tasks_blocked()
        return Verdict.allow()

    agent = Agent(
        "agent",
        llm=ScriptedLLM(lambda _: replied.set() or "Secret"),
        input_guardrails=[Guardrail(slow, run_in_parallel=True)],
        output_guardrails=[lambda _: Verdict.trip("No")],
    )
    thread = stored()
    first = await Runner.arun(agent, "Go", raise_on_error=False, **thread)
    again = await Runner.aresume(agent, raise_on_error=False, **thread)
    assert (first.error.reason, again.error.reason, len(agent.llm.requests)) == ("No", "No", 1)
