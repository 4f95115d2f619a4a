"""Which run a nested run joins: limits follow it everywhere, and data only where it is meant to."""

import asyncio
import contextvars
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import anyio
import pytest

from haltwise import (
    Agent,
    MaxTurnsExceeded,
    MemoryCheckpointer,
    RunContext,
    Runner,
    TextDeltaEvent,
    ToolError,
    UsageError,
    Verdict,
    function_tool,
)
from haltwise.report.page import render
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import Go, agent, always, chain, everything_in, on_virtual_time, tool
from tests.engine.stores import thread

pytestmark = pytest.mark.anyio

SECRET = "a secret of Bob's"


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Job:
    """A child that says `SECRET` wherever it can, and notes the contexts that its tool got."""

    def __init__(self, does=None, **options):
        self.contexts = []

        @function_tool(idempotent=True, requires_approval=does == "approval")
        async def note(ctx: RunContext, text: str) -> str:
            self.contexts.append((ctx.context, dict(ctx.outputs)))
            if does == "raise":
                raise ValueError(text)
            return ctx.ask(text) if does == "ask" else text

        self.agent = agent(call(note, text=SECRET), SECRET, name="job", tools=[note], **options)

    def run(self, **options):
        return Runner.run(self.agent, SECRET, **options)

    async def arun(self, **options):
        """The call to `Runner` is made in whichever task awaits this."""
        return await Runner.arun(self.agent, SECRET, **options)


def hosting(code, **options):
    """An agent whose one tool is `code`, and drops what that gives."""
    if asyncio.iscoroutinefunction(code):

        async def export(ctx: RunContext) -> None:
            await code(ctx)
    else:

        def export(ctx: RunContext) -> None:
            code(ctx)

    tool = function_tool(export, **options)
    return agent(call(tool), "Done.", name="desk", tools=[tool])


def in_thread(fn):
    """Call `fn` in a new thread, and raise here what it raises."""
    raised = []

    def attempt():
        try:
            fn()
        except Exception as error:
            raised.append(error)

    worker = threading.Thread(target=attempt)
    worker.start()
    worker.join()
    if raised:
        raise raised[0]


@pytest.fixture
def pool():
    """Its thread is there before any run is."""
    with ThreadPoolExecutor(1) as threads:
        threads.submit(int).result()
        yield threads


def ways(job, pool):
    async def own_task(ctx):
        await job.arun()

    async def gather(ctx):
        await asyncio.gather(Runner.arun(job.agent, SECRET))

    async def task_with_parent(ctx):
        await asyncio.create_task(job.arun(parent=ctx), context=contextvars.Context())

    async def other_task(ctx):
        await asyncio.create_task(job.arun())

    async def to_thread(ctx):
        await asyncio.to_thread(job.run)

    async def run_in_executor(ctx):
        await asyncio.get_running_loop().run_in_executor(pool, job.run)

    async def no_parent(ctx):
        await job.arun(parent=None)

    named = (own_task, gather, task_with_parent, other_task, to_thread, run_in_executor, no_parent)
    return {each.__name__: each for each in named} | {
        "own_thread": lambda ctx: job.run(),
        "own_thread_with_a_loop": lambda ctx: asyncio.run(job.arun()),
        "pool_with_parent": lambda ctx: pool.submit(job.run, parent=ctx).result(),
        "pool": lambda ctx: pool.submit(job.run).result(),
        "thread": lambda ctx: in_thread(job.run),
        "thread_with_a_loop": lambda ctx: in_thread(lambda: asyncio.run(job.arun())),
        "thread_in_a_pool": lambda ctx: pool.submit(in_thread, job.run).result(),
        "sync_no_parent": lambda ctx: job.run(parent=None),
    }


TRUSTED = [
    *("own_task", "gather", "task_with_parent"),
    *("own_thread", "own_thread_with_a_loop", "pool_with_parent"),
]
INHERITED = [
    *("other_task", "to_thread", "run_in_executor"),
    *("pool", "thread", "thread_with_a_loop", "thread_in_a_pool"),
]
SEPARATE = ["no_parent", "sync_no_parent"]


async def seen_by_alice(go, result, saved):
    """Where `SECRET` is, of all that the outer run's user may be shown."""
    stored = await saved["checkpointer"].read("t")
    places = {
        "events": repr(go.events),
        "result": everything_in(result),
        "thread": repr([(each.items, each.errors, each.interrupts) for each in stored.prompts]),
        "report": render(stored, "t"),
    }
    return [place for place, text in places.items() if "a secret of Bob" in text]


@pytest.mark.parametrize("way", TRUSTED)
async def test_a_run_that_the_tool_itself_starts_gets_everything(way, pool):
    job, go = Job(), Go(streamed=True)
    result = await go(hosting(ways(job, pool)[way]), context="alice")
    assert (result.usage.turns, job.contexts, go.text) == (4, [("alice", {})], f"{SECRET}Done.")


@pytest.mark.parametrize("way", INHERITED)
async def test_a_run_that_only_inherited_its_parent_is_counted_and_shares_no_data(go, way, pool):
    job, saved = Job(), thread()
    result = await go(hosting(ways(job, pool)[way]), context="alice", **saved)
    assert (result.status, result.usage.turns, job.contexts) == ("completed", 4, [(None, {})])
    assert await seen_by_alice(go, result, saved) == []


@pytest.mark.parametrize("way", [*TRUSTED, *INHERITED])
async def test_the_outer_limit_stops_it(go, way, pool):
    job = Job()
    result = await go(hosting(ways(job, pool)[way]), max_turns=2)
    assert (type(result.error), len(job.agent.llm.requests)) == (MaxTurnsExceeded, 1)


@pytest.mark.parametrize("way", SEPARATE)
async def test_a_run_with_no_parent_gets_nothing_and_has_limits_of_its_own(go, way, pool):
    job, saved = Job(), thread()
    result = await go(hosting(ways(job, pool)[way]), context="alice", max_turns=2, **saved)
    assert (result.status, result.usage.turns, job.contexts) == ("completed", 2, [(None, {})])
    assert not any("job" in each.path for each in go.events)
    assert await seen_by_alice(go, result, saved) == []


async def test_an_inherited_run_has_the_context_and_listener_that_it_is_given(go):
    job, own = Job(), Go(streamed=True)

    async def code(ctx):
        await asyncio.create_task(own(job.agent, context="bob"))

    await go(hosting(code), context="alice")
    assert (job.contexts, own.text) == ([("bob", {})], SECRET)
    assert SECRET not in repr(go.events)


async def test_what_an_inherited_run_starts_in_turn_is_as_private(go):
    job, saved = Job(), thread()
    middle = hosting(ways(job, None)["own_task"])

    async def worker():
        await Runner.arun(middle, "Go.", context="bob")

    async def code(ctx):
        await asyncio.create_task(worker())

    result = await go(hosting(code), context="alice", **saved)
    assert (job.contexts, await seen_by_alice(go, result, saved)) == ([("bob", {})], [])


async def test_a_graphs_outputs_cross_in_neither_direction(go):
    job, saved = Job(), thread()
    inner = chain("inner", job=job.agent, echo=lambda text: text)

    async def worker():
        await Runner.arun_graph(inner, SECRET)

    async def export(_):
        await asyncio.create_task(worker())

    result = await go(chain(first=lambda _: "Alice's", export=export), context="alice", **saved)
    assert (result.status, await seen_by_alice(go, result, saved)) == ("completed", [])
    assert "alice" not in repr(job.contexts).lower()


@pytest.mark.parametrize("does", ["raise", "approval", "ask", "trip"])
async def test_an_inherited_runs_errors_and_questions_stay_its_own(go, does):
    def quote(prompt):
        return Verdict.trip(f"Not allowed: {prompt}")

    job, saved = Job(does, input_guardrails=[quote] * (does == "trip")), thread()

    async def worker():
        with suppress(BaseException):
            await job.arun()

    async def code(ctx):
        await asyncio.create_task(worker())

    result = await go(hosting(code, idempotent=True), **saved)
    assert await seen_by_alice(go, result, saved) == []


async def test_a_pools_thread_is_free_of_the_tool_once_its_job_is_done(go):
    job = Job()
    with ThreadPoolExecutor(1) as threads:  # Its thread starts inside the tool.
        await go(hosting(lambda ctx: threads.submit(int).result()))
        assert (await asyncio.wrap_future(threads.submit(job.run))).final_output == SECRET


@pytest.mark.parametrize("options", [{}, {"parent": None}], ids=["inherited", "separate"])
async def test_a_worker_that_outlives_its_tool_goes_on_only_as_separate_work(go, options):
    job, wake, workers = Job(), anyio.Event(), []

    async def worker():
        await wake.wait()
        return await job.arun(**options)

    async def code(ctx):
        workers.append(asyncio.create_task(worker()))

    await go(hosting(code), context="alice")
    wake.set()
    if options:
        assert ((await workers[0]).final_output, job.contexts) == (SECRET, [(None, {})])
    else:
        with pytest.raises(UsageError, match="give it parent=None"):
            await workers[0]
        assert not job.agent.llm.requests


async def test_a_tool_that_timed_out_starts_no_run_while_a_human_is_asked_about_it():
    job, wake, workers = Job(), anyio.Event(), []

    async def worker():
        await wake.wait()
        return await job.arun()

    @function_tool(timeout=0.001)
    async def stall():
        workers.append(asyncio.create_task(worker()))
        await anyio.sleep_forever()

    result = await Runner.arun(agent(call(stall), tools=[stall]), "Go.", **thread())
    assert [each.kind for each in result.interrupts] == ["unknown"]
    wake.set()
    with pytest.raises(UsageError, match="stall has returned or timed out"):
        await workers[0]


async def test_the_context_of_a_tool_that_has_ended_is_no_parent(go):
    kept = []
    await go(hosting(kept.append))
    with pytest.raises(UsageError, match="has returned or timed out"):
        await Job().arun(parent=kept[0])


async def test_parent_takes_only_a_run_context():
    with pytest.raises(UsageError, match="parent takes the RunContext"):
        await Job().arun(parent="alice")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("options", "told"), [({}, "another process"), ({"parent": None}, "Hello.")]
)
async def test_a_forked_process_is_refused_unless_it_is_separate_work(go, options, told):
    forking, child = multiprocessing.get_context("fork"), Agent("a", llm=ScriptedLLM(["Hello."]))
    said = forking.SimpleQueue()

    def work():
        try:
            said.put(Runner.run(child, "Hi.", **options).final_output)
        except Exception as error:
            said.put(str(error))

    def code(ctx):
        process = forking.Process(target=work)
        process.start()
        process.join()

    assert (await go(hosting(code))).usage.turns == 2
    assert told in said.get()


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("trusted", [True, False])
async def test_a_trio_task_is_trusted_only_with_parent(trusted):
    job, go = Job(), Go(streamed=True)

    async def code(ctx):
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: job.arun(**{"parent": ctx} if trusted else {}))

    result = await go(hosting(code), context="alice")
    heard = any(SECRET in each.text or "job" in each.path for each in go.of(TextDeltaEvent))
    assert (result.usage.turns, heard) == (4, trusted)
    assert job.contexts == [("alice" if trusted else None, {})]


def greet(options):
    return Runner.run(agent("Hello."), "Hi.", **options).final_output


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"parent": None}], ids=["inherited", "separate"])
@pytest.mark.parametrize("kind", ["concurrent.futures", "multiprocessing"])
async def test_a_process_pools_job_is_refused_unless_it_is_separate_work(kind, options):
    forking, said = multiprocessing.get_context("fork"), []
    is_executor = kind == "concurrent.futures"
    with ProcessPoolExecutor(1, forking) if is_executor else forking.Pool(1) as processes:
        list(processes.map(int, "1"))  # Its process is there before any run is.
        result = await Go()(hosting(lambda ctx: said.extend(processes.map(greet, [options]))))
    if options:
        assert (said, result.usage.turns) == (["Hello."], 2)
    else:
        assert not said and "another process" in str(result.error)


@pytest.mark.parametrize("method", ["map", "imap", "imap_unordered"])
async def test_the_jobs_of_a_multiprocessing_thread_pool_are_counted(method):
    with ThreadPool(2) as threads:
        result = await Go()(hosting(lambda ctx: list(getattr(threads, method)(greet, [{}] * 3))))
    assert (result.status, result.usage.turns) == ("completed", 5)


def run_beside(job, then):
    tasks = []

    @function_tool(idempotent=True)
    async def search(ctx: RunContext) -> str:
        async def worker():
            return await Runner.arun(job, "Go.", raise_on_error=False)

        tasks.append(asyncio.create_task(worker()))
        await asyncio.sleep(1)
        return then(ctx)

    async def run():
        desk = agent(call(search), "Done.", tools=[search])
        result = await Runner.arun(desk, "Go.", checkpointer=MemoryCheckpointer())
        await asyncio.gather(*tasks, return_exceptions=True)
        return result

    return on_virtual_time(run, backend="asyncio")


def test_an_inherited_run_that_ends_with_its_tool_puts_no_error_in_the_result():
    slow = tool("slow", after=5)
    job = agent(call(slow), "Done.", name="job", tools=[slow])
    assert run_beside(job, lambda ctx: "Started.").status == "completed"


def test_a_tool_that_asks_while_its_run_is_busy_is_told_what_to_change():
    job = Agent("job", llm=always("Done.", 5))
    with pytest.raises(ToolError, match="Await that run first"):
        run_beside(job, lambda ctx: ctx.ask("Which city?"))
