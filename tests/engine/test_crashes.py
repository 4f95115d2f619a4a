"""Real processes: killed, frozen, forked and racing."""

import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from functools import partial

import anyio
import pytest

from haltwise import Answer, Runner, ThreadConflict
from tests.engine import victim
from tests.engine.stores import (
    OUR_SESSIONS,
    address_of,
    connect,
    put,
    resume,
    statuses,
    tamper,
    thread,
    to_all,
)
from tests.engine.victim import noted, process

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals"),
]
KILLS = 50
LOCKS = f"SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid IN (SELECT pid {OUR_SESSIONS})"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["sqlite", "postgres"])
def address(request, tmp_path):
    with address_of(request.param, tmp_path) as found:
        yield found


@pytest.fixture
def bank(tmp_path):
    (tmp_path / "bank").touch()
    return str(tmp_path / "bank")


async def gone(address, store):
    """SQLite's locks end with the process. PostgreSQL's end when it sees the socket close."""
    if not address.endswith(".db"):
        with anyio.fail_after(10):
            while tamper(address, LOCKS):
                await anyio.lowlevel.checkpoint()
    assert "running" not in (await statuses(store)).values()


async def test_killed_at_random_points_nothing_acknowledged_is_lost_and_nothing_paid_twice(
    address, bank
):
    chance, store = random.Random(6), connect(address)
    for _ in range(KILLS):
        with process(victim.pay_for_ever, address, bank) as (child, pipe):
            acknowledged = [pipe.recv() for _ in range(chance.randint(1, 5))]
            time.sleep(chance.random() * 0.003)  # The random point, between two commits or in one.
            child.kill()
            child.join()
            assert child.exitcode == -signal.SIGKILL
            with contextlib.suppress(EOFError):
                while True:
                    acknowledged.append(pipe.recv())
        await gone(address, store)
        for name, position, records in acknowledged:
            assert (await store.records(name))[position : position + len(records)] == records

    names = list(await statuses(store))
    for name in names:
        result = await victim.settle(store, store, bank, name)
        assert (result.final_output, result.usage.turns) == ("All paid.", victim.ROUNDS + 1)
    rounds = range(1, victim.ROUNDS + 1)
    due = [[name, f"{size}{n}"] for name in names for size in ("small", "large") for n in rounds]
    assert sorted(noted(bank, "paid")) == sorted(due)
    keys = {tuple(each) for each in noted(bank, "looked")}
    assert len(keys) == len({key for _, _, key in keys}) == len(names) * victim.ROUNDS
    assert noted(bank, "unknown"), "no kill fell inside a payment"


async def test_a_process_killed_between_a_payment_and_its_record_does_not_pay_again(address, bank):
    saved = thread(store := connect(address))
    with process(victim.die_after_paying, address, bank) as (child, _):
        child.join()
    await gone(address, store)
    assert await statuses(store) == {"t": "interrupted"}
    paused = await resume(victim.payer(bank), **saved)
    assert [(each.kind, each.tool) for each in paused.interrupts] == [("unknown", "pay")]
    result = await resume(paused, to_all(paused, Answer("It went through.")))
    assert (result.final_output, len(noted(bank, "paid"))) == ("Paid.", 1)


def resumed_in(count, address, build, answers):
    """What each of `count` processes gets when all resume the thread at once."""
    with contextlib.ExitStack() as stack:
        started = (process(victim.resume_on_cue, address, build, answers) for _ in range(count))
        pipes = [stack.enter_context(each)[1] for each in started]
        assert [pipe.recv() for pipe in pipes] == ["ready"] * count
        for pipe in pipes:
            pipe.send("go")
        return [pipe.recv() for pipe in pipes]


async def test_of_processes_that_resume_one_thread_at_once_only_one_pays(address, bank):
    build = partial(victim.payer, bank, asks=True)
    paused = await Runner.arun(build(), "Pay.", **thread(connect(address)))
    endings = Counter(status for status, _, _ in resumed_in(4, address, build, to_all(paused)))
    assert (endings, len(noted(bank, "paid"))) == ({"completed": 1, "conflict": 3}, 1)


async def test_a_nested_graph_goes_round_its_cycle_in_a_new_process_each_time(address, bank):
    build = partial(victim.review, bank)
    [asked] = (await Runner.arun_graph(build(), 0, **thread(connect(address)))).interrupts
    for answer in (10, 20):
        [(_, _, [asked])] = resumed_in(1, address, build, {asked.id: Answer(answer)})
        assert asked.question == str(answer + 1)
    assert resumed_in(1, address, build, {asked.id: Answer(30)}) == [("completed", 30, [])]
    assert noted(bank, "drafted") == [["0"], ["1"], ["10"], ["20"]]


async def assert_held(store):
    for attempt in (store.claim, store.delete):
        with pytest.raises(ThreadConflict, match="being run by someone else"):
            await attempt("t")
    assert (await statuses(store))["t"] == "running"


@pytest.mark.parametrize("fork", [None, "leaves"])
async def test_a_frozen_process_keeps_its_thread_and_a_dead_one_does_not(address, fork):
    store = connect(address)
    with process(victim.hold, address, fork) as (child, pipe):
        assert pipe.recv() == "holding"
        os.kill(child.pid, signal.SIGSTOP)
        await assert_held(store)
        await put(store, "another", ["1"])
        os.kill(child.pid, signal.SIGCONT)
        pipe.send("1")
        assert pipe.recv() == "stored"
    await gone(address, store)
    assert (await store.claim("t")).records == ["0", "1"]
    assert await store.records("child") == (["2"] if fork else [])


async def test_a_forked_child_does_not_keep_its_dead_parents_thread_and_can_use_the_store(address):
    store = connect(address)
    with process(victim.hold, address, "stays") as (parent, pipe):
        assert pipe.recv() == "holding"
        await assert_held(store)
        parent.kill()
        parent.join()
        await gone(address, store)
        await put(store, "t", ["1"])
        await store.aclose()
        pipe.send("alive")
        assert pipe.recv() == "stored"
        assert await store.records("child") == ["2", "alive"]
