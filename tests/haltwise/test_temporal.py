"""Runs inside workflows, on a real Temporal server."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack
from decimal import Decimal

import pytest

pytest.importorskip("temporalio", reason="needs the temporal extra")

from dataclasses import replace

from temporalio import converter
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowFailureError, WorkflowUpdateFailedError
from temporalio.exceptions import CancelledError

from haltwise import Agent, Answer, Approve, Reject, Row, Runner, ThreadConflict, UsageError
from haltwise.temporal import answer, interrupts
from haltwise.temporal.wire import deflate
from haltwise.testing import ScriptedLLM, call
from tests.engine.stores import lines_of, thread
from tests.haltwise import temporal_targets as targets
from tests.haltwise.temporal_targets import SECRET, Receipt, Shop, reached, seen
from tests.haltwise.temporal_worker import connect, needs_server, replay, waiting, worker
from tests.haltwise.temporal_workflows import Chat, Job, Pair, Work
from tests.providers.canned import Canned, said

pytestmark = [pytest.mark.anyio, needs_server]


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Site:
    """A task queue of its own, which gets a default worker unless the test has given it one."""

    def __init__(self, client, stack):
        self.client, self.stack, self.queue, self.served = client, stack, uuid.uuid4().hex, False

    async def serve(self, **options):
        self.served = True
        await self.stack.enter_async_context(worker(self.client, self.queue, **options))

    async def begin(self, flow, *args):
        if not self.served:
            await self.serve()
        return await self.client.start_workflow(
            flow.run, args=args, id=uuid.uuid4().hex, task_queue=self.queue
        )

    async def start(self, *args, **options):
        return await self.begin(Work, Job(*args, **options))

    async def run(self, *args, **options):
        return await (await self.start(*args, **options)).result()


@pytest.fixture
async def site():
    seen.clear()
    reached.clear()
    async with AsyncExitStack() as stack:
        yield Site(await connect(), stack)


def stored(history):
    return b"".join(event.SerializeToString() for event in history.events)


def kinds(ending):
    return [error.partition(":")[0] for error in ending["errors"]]


# Approvals.


async def test_an_approved_tool_runs_once_with_typed_arguments_context_and_result(site):
    handle = await site.start("desk", "12.50", shop="north")
    [asked] = await waiting(handle)
    assert (asked.kind, asked.tool, asked.arguments["amount"]) == ("approval", "refund", "12.50")
    assert seen == ["request"]
    await answer(handle, {asked.id: Approve()})
    ending = await handle.result()
    assert ending["output"] == repr(Receipt(order="A-17", amount=Decimal("12.50")))
    assert seen == ["request", ("refund", "A-17", Decimal("12.50"), Shop("north", SECRET))]
    assert {"InterruptEvent", "ToolEndEvent", "TransitionEvent"} <= set(ending["events"])
    assert SECRET.encode() not in stored(await replay(handle))


async def test_bad_answers_are_refused_whole_and_leave_no_trace(site):
    handle = await site.start("both")
    first, second = await waiting(handle, 2)
    with pytest.raises(ThreadConflict, match="'nope' is not an open interrupt"):
        await answer(handle, {first.id: Approve(), "nope": Approve()})
    with pytest.raises(UsageError, match=r"takes Approve\(\) or Reject\(\)"):
        await answer(handle, {first.id: Approve(), second.id: Answer(1)})
    for malformed in ("yes", {first.id: {"approved": False}}, {first.id: {"approved": 1}}):
        with pytest.raises(WorkflowUpdateFailedError):
            await handle.execute_update("haltwise.answer", malformed)
    assert await interrupts(handle) == [first, second]
    assert b"haltwise.answer" not in stored(await handle.fetch_history())

    await answer(handle, {second.id: Approve()})
    with pytest.raises(ThreadConflict):
        await answer(handle, {second.id: Approve()})
    await answer(handle, {first.id: Reject("No.")})
    assert (await handle.result())["output"] == "Done."
    assert seen == [("refund", "B", 2, None)]


async def test_a_signal_answers_too_and_a_bad_one_is_dropped(site):
    handle = await site.start("desk", "5")
    [asked] = await waiting(handle)
    await handle.signal("haltwise.answer", {"nope": {"approved": True}})
    await handle.signal("haltwise.answer", 7)
    await handle.signal("haltwise.answer", {asked.id: {"approved": True}})
    assert (await handle.result())["status"] == "completed"


async def test_two_runs_in_one_workflow_each_get_their_own_answers(site):
    handle = await site.begin(Pair)
    while (asked := (await waiting(handle))[0]).arguments["amount"] != "2":
        pass
    await answer(handle, {asked.id: Approve()})
    assert await handle.result() == ["1", "2"]
    await replay(handle)


# Shapes.


async def test_a_graph_passes_typed_values_between_nodes_that_cannot_disturb_each_other(site):
    orders = [{"order": name, "amount": "1"} for name in "AB"]
    handle = await site.start("shipping", orders)
    [asked] = await waiting(handle)
    with pytest.raises(UsageError, match="not a valid Receipt"):
        await answer(handle, {asked.id: Answer("lots")})
    await answer(handle, {asked.id: Answer(Receipt(order="any", amount=Decimal("9.90")))})
    said = (await handle.result())["output"]
    assert said == "Decimal('9.90') Looks fine. [[[], []], [['sent'], ['sent']]]"
    await replay(handle)


async def test_a_swarm_hands_off_through_its_hook_and_pauses_in_a_member(site):
    handle = await site.start("team")
    [asked] = await waiting(handle)
    await answer(handle, {asked.id: Approve()})
    ending = await handle.result()
    assert json.loads(ending["output"]) == {"order": "S", "amount": "3"}
    assert seen == ["handed off", ("refund", "S", 3, None)]
    assert "SwarmTurnInterruptEvent" in ending["events"]


async def test_a_failed_node_is_not_retried_and_its_row_waits_on_a_timer(site):
    handle = await site.start("rescue")
    assert "fail raised KeyError: 'no such order'" in (await handle.result())["output"]
    events = [event.WhichOneof("attributes") for event in (await replay(handle)).events]
    assert events.count("activity_task_started_event_attributes") == 2
    assert events.count("timer_fired_event_attributes") == 1


async def test_a_second_prompt_goes_on_with_the_conversation(site):
    assert await (await site.begin(Chat)).result() == ["1 messages", "3 messages"]


@pytest.mark.parametrize(("start_in", "state"), [(None, "out"), ("in", "in")])
async def test_a_conversation_is_walked_through_mended_rows(site, start_in, state):
    faulty, saved = replace(targets.gate, table=[Row("out", "sign_in", "in")]), thread()
    model = ScriptedLLM([call("sign_in", pin="0000"), "Welcome."])
    assert (await Runner.arun(faulty, "Go.", llm=model, **saved)).state == "in"
    after = deflate("\n".join(await lines_of(saved)))
    handle = await site.start("gate", after=after, start_in=start_in)
    assert (await handle.result())["output"] == state
    await replay(handle)


async def test_the_model_gets_a_result_as_it_would_without_temporal(site):
    assert (await site.run("reader"))["output"] == '{"z":1,"a":2}'


async def test_a_worker_that_caches_no_workflows_replays_them_at_every_step(site):
    await site.serve(max_cached_workflows=0)
    assert (await site.run("appraise"))["output"] == "Decimal('7.50') in 1"


# Guardrails.


async def test_a_tripped_input_guardrail_fails_the_workflow_before_any_request(site):
    with pytest.raises(WorkflowFailureError) as failure:
        await site.run("desk", "4111 1111", raises=True)
    assert failure.value.cause.type == "InputGuardrailTripwireTriggered"
    assert seen == []


async def test_a_tripped_output_guardrail_withholds_the_answer(site):
    handle = await site.start("desk", "500")
    await answer(handle, {each.id: Approve() for each in await waiting(handle)})
    ending = await handle.result()
    assert (ending["output"], kinds(ending)) == (None, ["OutputGuardrailTripwireTriggered"])


# Budgets, time and cancellation.


async def test_a_token_budget_holds(site):
    ending = await site.run("looper", budget={"token_budget": 4500})
    assert kinds(ending) == ["BudgetExceeded"]
    assert 2000 <= ending["usage"]["input_tokens"] + ending["usage"]["output_tokens"] <= 4500


async def test_a_handler_answers_from_an_activity_and_sees_the_result_so_far(site):
    ending = await site.run("looper", max_turns=2, handled=True)
    assert ending["output"] == "Sorry, after 2 turns."


async def test_each_attempt_at_a_request_is_one_entry_on_the_ledger(site):
    ending = await site.run("flaky")
    assert seen == ["request"] * 3
    assert [error for error, *_ in ending["ledger"]] == ["server"] * 3


async def test_time_spent_paused_does_not_count(site):
    handle = await site.start("both", budget={"time_budget": 3})
    asked = await waiting(handle, 2)
    await asyncio.sleep(3.1)  # The server's clock is real.
    await answer(handle, {each.id: Approve() for each in asked})
    assert (await handle.result())["status"] == "completed"
    await replay(handle)


async def test_a_time_budget_interrupts_a_tool(site):
    ending = await site.run("hanger", budget={"time_budget": 1.5})
    assert kinds(ending) == ["BudgetExceeded"]
    assert seen in ([], ["hang", "ended"])  # On a slow machine it never starts.


async def test_a_tool_that_times_out_is_put_to_a_human_and_not_run_again(site):
    handle = await site.start("impatient")
    [asked] = await waiting(handle)
    assert asked.kind == "unknown"
    await answer(handle, {asked.id: Answer("It went through.")})
    assert (await handle.result())["output"] == "It went through."
    assert seen == ["hang", "ended"]


async def test_cancelling_the_workflow_ends_the_tool_and_leaves_a_full_result(site):
    handle = await site.start("hanger")
    await reached["hang"].wait()
    await handle.cancel()
    with pytest.raises(WorkflowFailureError) as failure:
        await handle.result()
    assert isinstance(failure.value.cause, CancelledError)
    assert seen == ["hang", "ended"]
    assert await handle.query(Work.ending) == ["cancelled", "unknown"]
    await replay(handle)


async def test_cancelling_a_paused_run_leaves_its_workflow_going(site):
    handle = await site.start("desk", "5")
    await waiting(handle)
    await handle.signal(Work.stop)
    assert (await handle.result())["status"] == "cancelled"


# Runs inside activities.


async def test_a_run_inside_a_sync_node_gives_a_typed_result_and_counts_once(site):
    handle = await site.start("appraise")
    ending = await handle.result()
    assert ending["output"] == "Decimal('7.50') in 1"
    assert (ending["usage"]["turns"], ending["ledger"]) == (1, [[None, False, 15]])
    await replay(handle)


async def test_a_run_inside_an_activity_is_held_to_the_ceilings_around_it(site):
    ending = await site.run("loop_inside")
    assert kinds(ending) == ["MaxTurnsExceeded"]
    assert ending["usage"]["requests"] == seen.count("look") == 3


async def test_an_activity_cannot_swallow_a_trip_in_its_run(site):
    assert kinds(await site.run("swallow_a_trip")) == ["InputGuardrailTripwireTriggered"]


@pytest.mark.parametrize("continues", [False, True])
async def test_an_activity_pauses_for_its_run_and_its_question_and_repeats_nothing(site, continues):
    await site.serve(limits={"continue_at": 1})
    handle = await site.start("delegate", shop="north", continues=continues)
    first, second = await waiting(handle, 2)
    await handle.signal("haltwise.answer", {second.id: {"approved": True}})
    await handle.signal("haltwise.answer", {first.id: {"approved": True}})
    while (asked := (await waiting(handle))[0]).kind != "question":
        pass
    assert asked.question == "Anything else?"
    await handle.signal("haltwise.answer", {asked.id: {"answer": "No."}})
    ending = await handle.result()
    assert (ending["output"], ending["usage"]["requests"]) == ("Done. No.", 2)
    assert sorted(seen) == [
        ("refund", order, amount, Shop("north", SECRET)) for order, amount in (("A", 1), ("B", 2))
    ]
    assert (ending["executions"] > 1) == continues


async def test_a_nested_run_stops_when_the_code_stops_waiting_for_it(site):
    handle = await site.start("give_up")
    assert (await handle.result())["output"] == "Looks fine."
    assert seen == ["hang", "ended"]
    await replay(handle)


async def test_a_nested_run_that_cannot_travel_is_refused_with_the_reason(site):
    stranger, listener, huge, stream, block = (await site.run("misuse"))["output"]
    assert "does not know 'stranger'. List it in HaltwisePlugin" in stranger
    assert "takes no checkpointer, on_event or llm" in listener
    assert "a payload holds 2,000,000" in huge
    assert "cannot be streamed" in stream
    assert "await Runner.arun" in block


async def test_a_nested_run_with_no_free_slot_fails_instead_of_hanging(site):
    await site.serve(max_concurrent_activities=1, limits={"slot_wait": 1})
    [error] = (await site.run("appraise"))["errors"]
    assert "Raise max_concurrent_activities" in error


# Temporal's limits.


async def test_history_holds_each_result_once(site):
    handle = await site.start("long", "20 10000", max_turns=21)
    assert (await handle.result())["output"] == "Read 200000."
    assert 200_000 < len(stored(await handle.fetch_history())) < 300_000


async def test_a_conversation_may_be_larger_than_a_payload(site):
    assert (await site.run("long", "3 1500000"))["output"] == "Read 4500000."


async def test_a_result_that_cannot_travel_ends_the_run_and_names_its_source(site):
    [error] = (await site.run("long", "1 2100000"))["errors"]
    assert error.startswith("CheckpointError: The result of fetch takes 2,100,012 bytes")
    [error] = (await site.run("opaque"))["errors"]
    assert error.startswith("CheckpointError: The result of opaque cannot be stored")


async def test_a_long_run_continues_as_new_with_its_conversation_and_its_spending(site):
    await site.serve(limits={"continue_at": 40})
    handle = await site.start("long", "15 200", max_turns=16, continues=True)
    ending = await handle.result()
    assert (ending["output"], ending["usage"]["turns"]) == ("Read 3000.", 16)
    assert ending["ledger"] == [[None, False, 15]] * 16
    assert ending["executions"] >= 4
    assert len((await replay(handle, continue_at=40)).events) < 60


@pytest.mark.parametrize("continue_at", [1, 14, 20])
async def test_async_instructions_reach_every_request_of_a_run_that_continues(site, continue_at):
    await site.serve(limits={"continue_at": continue_at})
    handle = await site.start("instructed", "2 10", shop="north", continues=True)
    ending = await handle.result()
    assert (ending["output"], ending["ledger"]) == ("Read 20.", [[None, False, 15]] * 3)
    assert ending["executions"] > 1
    await replay(handle, continue_at=continue_at)


@pytest.mark.parametrize(
    ("limits", "continues"),
    [
        ({"history_events": 30}, False),
        ({"history_bytes": 5000}, False),
        ({"history_events": 30, "continue_at": 10, "payload_bytes": 500}, True),
    ],
)
async def test_a_run_fails_with_a_result_before_its_history_is_full(site, limits, continues):
    await site.serve(limits=limits)
    ending = await site.run("long", "50 200", max_turns=51, continues=continues)
    [error] = ending["errors"]
    assert error.startswith("CheckpointError: The workflow's history has")
    assert ending["executions"] == 1
    assert 0 < ending["usage"]["turns"] < 10


# Setting up.


async def test_an_api_key_is_used_by_the_worker_and_is_not_in_the_history(site, monkeypatch):
    heard = []

    async def refuse(reader, writer):
        heard.append(await reader.readuntil(b"\r\n\r\n"))
        body = json.dumps({"error": {"message": f"Bad key {targets.KEY}"}}).encode()
        writer.write(b"HTTP/1.1 401 No\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        await reader.read(1 << 16)
        writer.close()

    server = await site.stack.enter_async_context(await asyncio.start_server(refuse, "127.0.0.1"))
    agent = targets.keyed(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1")
    monkeypatch.setitem(targets.TARGETS, "keyed", agent)
    handle = await site.start("keyed")
    assert kinds(await handle.result()) == ["LLMError"]
    assert targets.KEY.encode() in heard[0]
    history = stored(await handle.fetch_history())
    assert b"Bad key" in history
    assert targets.KEY.encode() not in history


async def test_a_count_is_an_activity_and_a_tier_does_not_change_a_replay(site, monkeypatch):
    def serve(request):
        counts = request.path.endswith("input_tokens")
        return {"input_tokens": 100} if counts else said("responses") | {"service_tier": "priority"}

    canned = Canned("responses", serve, model="gpt-6-sol", base_url=None)
    monkeypatch.setitem(targets.TARGETS, "counted", Agent("counted", llm=canned.llm))
    ending = await site.run("counted", "x" * 9000, budget={"token_budget": 5000})
    assert (ending["output"], len(canned.requests), len(ending["ledger"])) == ("Hi.", 2, 1)
    assert canned.llm.highest_price == canned.llm.price


async def test_a_worker_with_other_definitions_runs_nothing(site):
    await site.serve(no_remote_activities=True)
    other = Agent("desk", llm=targets.desk.llm)
    await site.serve(targets=[other], workflows=[])
    [error] = (await site.run("desk", "5"))["errors"]
    assert "Give every worker of the task queue the same definitions" in error
    assert seen == []


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (Job("looper"), "does not know 'looper'"),
        (Job("clerk"), "not the one that HaltwisePlugin"),
        (Job("desk", resume="not a state"), "not what WorkflowRun.dump() gives"),
    ],
)
async def test_a_wrong_call_fails_the_workflow_with_the_reason(site, job, said):
    await site.serve(targets=[targets.desk, Agent("clerk", llm=targets.clerk.llm)])
    with pytest.raises(WorkflowFailureError) as failure:
        await (await site.begin(Work, job)).result()
    assert said in failure.value.cause.message


class Reversing(converter.PayloadCodec):
    """A stand-in for encryption."""

    async def encode(self, payloads):
        return [Payload(data=each.SerializeToString()[::-1]) for each in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(each.data[::-1]) for each in payloads]


@pytest.mark.parametrize("has_codec", [False, True])
async def test_only_a_codec_keeps_what_a_guardrail_blocked_out_of_the_history(site, has_codec):
    if has_codec:
        failures = converter.DefaultFailureConverterWithEncodedAttributes
        hiding = converter.DataConverter(
            payload_codec=Reversing(), failure_converter_class=failures
        )
        site.client = await connect(data_converter=hiding)
    handle = await site.start("desk", "4111.75")
    assert kinds(await handle.result()) == ["InputGuardrailTripwireTriggered"]
    failing = await site.start("desk", "987.25", shop="north", raises=True)
    await answer(failing, {(await waiting(failing))[0].id: Approve()})
    with pytest.raises(WorkflowFailureError) as caught:
        await failing.result()
    assert "too much" in caught.value.cause.message
    history = stored(await handle.fetch_history()) + stored(await failing.fetch_history())
    found = [text in history for text in (b"4111.75", b"987.25", b"too much")]
    assert found == [not has_codec] * 3
