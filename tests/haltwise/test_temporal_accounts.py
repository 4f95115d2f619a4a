"""Accounts and store-wide keys, on a real Temporal server."""

import asyncio
import uuid
from contextlib import asynccontextmanager

import pytest

pytest.importorskip("temporalio", reason="needs the temporal extra")

from temporalio import workflow
from temporalio.client import WorkflowFailureError
from temporalio.worker import Replayer, Worker

from haltwise import Account, BudgetConfig, MemoryCheckpointer, Runner, UsageError
from haltwise.budgets.accounts import Caps, Draw
from haltwise.temporal import HaltwisePlugin, Limits, WorkflowRun
from tests.haltwise.temporal_accounts import billed, desk, greedy, hasty, paid, silent, talker
from tests.haltwise.temporal_worker import connect, needs_server

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    billed.clear()
    paid.clear()
    return "asyncio"


def under(tokens):
    return BudgetConfig(accounts=[Account("tenant", tokens=tokens)])


@workflow.defn(sandboxed=False)
class Talk:
    @workflow.run
    async def run(self) -> list:
        result = await WorkflowRun(talker, "Hi.", budget=under(500), raise_on_error=False)
        return [getattr(result.error, "account", None), result.usage.total_tokens]


def ending(result):
    return [result.status, getattr(result.error, "account", None), result.usage.total_tokens]


@workflow.defn(sandboxed=False)
class Lowered:
    @workflow.run
    async def run(self, name: str) -> list:
        target = greedy if name == "greedy" else silent
        return ending(await WorkflowRun(target, "Hi.", budget=under(9000), raise_on_error=False))


@workflow.defn(sandboxed=False)
class Queue:
    @workflow.run
    async def run(self, time_budget: float | None) -> list:
        budget = BudgetConfig(accounts=under(500).accounts, time_budget=time_budget)
        target = talker if time_budget else hasty
        result = await WorkflowRun(target, "Hi.", budget=budget, raise_on_error=False)
        return [result.status, result.usage.total_tokens]


@workflow.defn(sandboxed=False)
class Refund:
    @workflow.run
    async def run(self, after: str | None, state: str | None) -> list:
        run = WorkflowRun(
            desk,
            "Refund.",
            budget=under(10**6),
            after=after,
            resume=state,
            continue_as_new=lambda state: workflow.continue_as_new(args=[after, state]),
        )
        result = await run
        return [each.status for each in result.new_items if hasattr(each, "status")]


@workflow.defn(sandboxed=False)
class Greet:
    @workflow.run
    async def run(self) -> str:
        run = WorkflowRun(desk, "Refund.")
        run.cancel()
        await run
        return run.dump()


@asynccontextmanager
async def serving(*targets, **options):
    client, queue = await connect(), uuid.uuid4().hex

    async def start(run, *args):
        return await client.start_workflow(run, args=args, id=uuid.uuid4().hex, task_queue=queue)

    plugins = [HaltwisePlugin(*targets, **options)]
    workflows = [Talk, Lowered, Queue, Refund, Greet]
    async with Worker(client, task_queue=queue, workflows=workflows, plugins=plugins):
        yield start


async def results(handles):
    return await asyncio.gather(*(each.result() for each in handles))


@needs_server
async def test_concurrent_workflows_stay_inside_an_account_and_replay_without_it():
    store = MemoryCheckpointer()
    async with serving(talker, store=store) as start:
        handles = [await start(Talk.run) for _ in range(8)]
        endings = await results(handles)
    [account] = await store.accounts()
    assert account.tokens == sum(billed) == sum(used for _, used in endings) == 500
    assert [name for name, _ in endings].count("tenant") == 4

    untouched = MemoryCheckpointer()
    replayer = Replayer(workflows=[Talk], plugins=[HaltwisePlugin(talker, store=untouched)])
    for each in handles:
        await replayer.replay_workflow(await each.fetch_history())
    assert await untouched.accounts() == []


@needs_server
@pytest.mark.parametrize("continue_at", [10_000, 1])
@pytest.mark.parametrize("from_one_dump", [False, True])
async def test_a_store_wide_key_has_one_winner(continue_at, from_one_dump):
    limits = Limits(continue_at=continue_at)
    async with serving(desk, store=MemoryCheckpointer(), limits=limits) as start:
        after = await (await start(Greet.run)).result() if from_one_dump else None
        endings = await results([await start(Refund.run, after, None) for _ in range(3)])
    assert sorted(endings) == [["denied"], ["denied"], ["ok"]]
    assert paid == ["A-17"]


@needs_server
@pytest.mark.parametrize("time_budget", [None, 1])
async def test_a_request_that_never_got_room_in_its_account_costs_nothing(time_budget):
    store = MemoryCheckpointer()
    await store.reserve("other", [Draw("tenant", None, "tokens", 500, 499, 0)], Caps(0, 0, 0), 99)
    async with serving(talker, hasty, store=store, limits=Limits(heartbeat=2)) as start:
        assert await (await start(Queue.run, time_budget)).result() == ["failed", 0]
    assert billed == []


@needs_server
@pytest.mark.parametrize(
    ("target", "expected"),
    [(greedy, ["failed", "tenant", 1010]), (silent, ["completed", None, 500])],
)
async def test_a_cap_that_an_account_lowered_counts_as_it_does_for_runner(target, expected):
    own, shared = MemoryCheckpointer(), MemoryCheckpointer()
    for store in (own, shared):
        draws = [Draw("tenant", None, "tokens", 9000, 8500, 0)]
        await store.reserve("other", draws, Caps(0, 0, 0), 99)
        await store.settle("other", [8500])
    options = {"checkpointer": own, "thread_id": "t", "raise_on_error": False}
    assert ending(await Runner.arun(target, "Hi.", budget=under(9000), **options)) == expected
    async with serving(target, store=shared) as start:
        handle = await start(Lowered.run, target.name)
        assert await handle.result() == expected
    replayer = Replayer(workflows=[Lowered], plugins=[HaltwisePlugin(target, store=shared)])
    await replayer.replay_workflow(await handle.fetch_history())


@needs_server
async def test_an_account_with_no_store_fails_its_workflow():
    async with serving(talker) as start:
        with pytest.raises(WorkflowFailureError) as caught:
            await (await start(Talk.run)).result()
    assert caught.value.cause.type == "UsageError"
    assert "store=" in caught.value.cause.message
    assert billed == []


@pytest.mark.parametrize("store", [None, "desk.db"])
def test_a_plugin_whose_target_has_a_key_needs_a_store(store):
    with pytest.raises(UsageError, match="store"):
        HaltwisePlugin(desk, store=store)
