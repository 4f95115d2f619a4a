"""The tests' workers. As a program it serves one task queue until its standard input closes."""

import asyncio
import os
import sys
from datetime import timedelta

import pytest
from temporalio.client import Client
from temporalio.worker import Replayer, Worker

from haltwise.temporal import HaltwisePlugin, Limits, interrupts
from tests.haltwise.temporal_targets import TARGETS, Shop, apologise, with_secret
from tests.haltwise.temporal_workflows import Chat, Pair, Work

WORKFLOWS = [Work, Chat, Pair]

needs_server = pytest.mark.skipif(
    not os.environ.get("HALTWISE_TEST_TEMPORAL"),
    reason="set HALTWISE_TEST_TEMPORAL to a Temporal server's address, as .ci/temporal does",
)


def plugin(targets=None, **limits):
    return HaltwisePlugin(
        *(targets or TARGETS.values()),
        handlers=[apologise],
        context_type=Shop,
        worker_context=with_secret,
        limits=Limits(**{"heartbeat": 4, **limits}),
    )


def worker(client, queue, targets=None, limits=None, **options):
    options = {"workflows": WORKFLOWS, **options}
    return Worker(
        client,
        task_queue=queue,
        plugins=[plugin(targets, **limits or {})],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        **options,
    )


async def connect(**options):
    return await Client.connect(os.environ["HALTWISE_TEST_TEMPORAL"], **options)


async def waiting(handle, count=1):
    """The open interrupts, once there are `count`. Temporal has no way to wait for a query."""
    while len(found := await interrupts(handle)) != count:
        assert (await handle.describe()).close_time is None, await handle.result()
        await asyncio.sleep(0.02)
    return found


async def replay(handle, **limits):
    """Raises if the history does not pass Temporal's replayer."""
    history = await handle.fetch_history()
    await Replayer(workflows=WORKFLOWS, plugins=[plugin(**limits)]).replay_workflow(history)
    return history


async def main(queue):
    async with worker(await connect(), queue):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
