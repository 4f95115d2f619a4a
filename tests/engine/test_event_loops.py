"""A run belongs to the library whose task it is in, whatever else its thread is running."""

import asyncio

import pytest

from haltwise import Runner, SQLiteCheckpointer, function_tool
from haltwise.testing import call
from tests.engine.kit import agent, results

trio = pytest.importorskip("trio")


async def as_guest(work):
    loop = asyncio.get_running_loop()
    done = loop.create_future()
    trio.lowlevel.start_guest_run(
        work,
        run_sync_soon_threadsafe=loop.call_soon_threadsafe,
        done_callback=done.set_result,
        host_uses_signal_set_wakeup_fd=True,
    )
    return (await done).unwrap()


async def blocking(work):
    return trio.run(work)


@pytest.mark.parametrize("host", [as_guest, blocking])
def test_trio_inside_an_asyncio_loop_runs_sync_tools_nested_runs_and_a_store(host, tmp_path):
    @function_tool
    def look():
        return "Found."

    @function_tool
    async def ask():
        return (await Runner.arun(agent("Inner.", name="inner"), "Go.")).final_output

    async def work():
        async with SQLiteCheckpointer(tmp_path / "threads.db") as store:
            target = agent([call(look), call(ask)], "Done.", tools=[look, ask])
            return await Runner.arun(target, "Go.", checkpointer=store, thread_id="t")

    assert [each.output for each in results(asyncio.run(host(work)))] == ["Found.", "Inner."]
