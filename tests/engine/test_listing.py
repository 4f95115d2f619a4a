"""One contract for the filters and pages of every store, and the index of the SQL ones."""

import asyncio
import itertools
import json
import random
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

import anyio
import pytest

from haltwise import (
    Checkpointer,
    CheckpointError,
    LLMError,
    MemoryCheckpointer,
    Runner,
    ThreadInfo,
    UsageError,
    function_tool,
)
from haltwise.engine import listing
from haltwise.engine.stores import index
from haltwise.testing import call
from tests.engine.kit import agent
from tests.engine.stores import (
    address_of,
    connect,
    direct,
    opener,
    postgres_schema,
    put,
    resume,
    stalled,
    statuses,
    tamper,
    to_all,
)

pytestmark = pytest.mark.anyio
ROOT = Path(__file__).parents[2]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """So that a few threads are enough for some to be indexed and others not."""
    monkeypatch.setattr(index, "BATCH", 4)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, tmp_path):
    with opener(request.param, tmp_path) as open_store:
        yield open_store()


@pytest.fixture(params=["sqlite", "postgres"])
def address(request, tmp_path):
    with address_of(request.param, tmp_path) as found:
        yield found


def lines(target="desk", error=None, interrupt=None, denied=None):
    """As much of a prompt's records as a listing reads."""
    summary = {"t": "summary", "handled": 0, "errors": [{"type": error}] if error else []}
    summary["interrupts"] = [{"kind": interrupt}] if interrupt else []
    step = {"t": "step", "denied": [[[], target, denied]] if denied else []}
    return [json.dumps(each) for each in ({"t": "start", "target": target}, step, summary)]


async def names(store, **filters):
    return [each.thread_id for each in await store.threads(**filters)]


async def test_real_runs_are_found_by_what_happened_in_them(store):
    @function_tool(max_total={"amount": 5}, requires_approval=True)
    async def refund(amount: int):
        return "Refunded."

    def run(name, /, *replies, **options):
        target = agent(*replies, tools=[refund], **options)
        return Runner.arun(target, "Go.", checkpointer=store, thread_id=name, raise_on_error=False)

    await run("forged", 'I was "denied": {"t":"summary"}', name="other")
    await run("denied", call(refund, amount=9), "No.")
    await run("down", LLMError("Down.", kind="auth"))
    paused = await run("waiting", call(refund, amount=1), "Done.")
    assert await names(store, denied=True) == await names(store, denied="refund") == ["denied"]
    assert await names(store, error=True) == await names(store, error="LLMError") == ["down"]
    assert await names(store, interrupt="approval") == ["waiting"]
    assert await names(store, target="other") == ["forged"]
    assert await names(store, status=["failed", "paused"]) == ["waiting", "down"]

    await resume(paused, to_all(paused))
    await run("down", "Up again.")
    await run("denied", "Anything else?")
    assert await names(store, interrupt=True) == await names(store, status="failed") == []
    [info] = await store.threads(error=True)
    assert (info.thread_id, info.status, info.errors) == ("down", "completed", ("LLMError",))
    assert await names(store, denied=True) == ["denied"]


async def test_every_combination_agrees_with_a_plain_search_as_threads_come_and_go(store):
    chance, expected = random.Random(1), {}
    values = {"target": "ab", "error": "XY", "interrupt": ["approval", "question"], "denied": "pq"}
    for _ in range(4):
        for _ in range(15):
            name = str(chance.randrange(20))
            was = expected.pop(name, {})
            if chance.random() < 0.2:
                await store.delete(name)
                continue
            status = chance.choice(["running", "paused", "completed", "failed"])
            said = {key: chance.choice([*each, None]) for key, each in values.items()}
            said["target"] = said["target"] or "a"
            await put(store, name, lines(**said), status=status)
            expected[name] = now = {key: {each} - {None} for key, each in said.items()}
            now |= {key: now[key] | was.get(key, set()) for key in ("error", "denied")}
            now["status"] = {"interrupted" if status == "running" else status}
            now["interrupt"] = now["interrupt"] if status == "paused" else set()
        choices = {key: [None, each[0], True] for key, each in values.items()}
        choices |= {"target": [None, "b"], "status": [None, "paused", "interrupted"]}
        for asked in chance.sample(list(itertools.product(*choices.values())), 40):
            filters = dict(zip(choices, asked, strict=True))
            assert await names(store, **filters) == [
                name
                for name, has in reversed(expected.items())
                if all(has[k] if v is True else v in has[k] for k, v in filters.items() if v)
            ], filters


async def test_pages_cover_each_thread_once_though_times_are_equal_and_threads_change(
    store, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1e9)
        for number in range(22):
            await put(store, str(number), lines(), status=["failed", "completed"][number % 2])
    seen, after = [], None
    while page := await store.threads(limit=5, after=after):
        seen, after = seen + page, page[-1].cursor
        await store.delete(page[-1].thread_id)
        await put(store, f"new {len(seen)}", lines())
    assert sorted(int(each.thread_id) for each in seen) == list(range(22))


async def test_times_are_from_since_and_up_to_before(store, monkeypatch):
    for second in range(6):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda second=second: 1e9 + second)
            await put(store, str(second), lines())
    since = datetime.fromtimestamp(1e9 + 1, UTC)
    assert await names(store, since=since, before=1e9 + 4) == ["3", "2", "1"]
    assert await names(store, since=since, before=since) == await names(store, status=[]) == []


async def test_a_running_thread_is_found_until_its_process_is_gone(store):
    claims = [await store.claim(str(number)) for number in range(9)]
    for claim in claims:
        await claim.append(0, lines(denied="pay"), "running")
    assert len(await names(store, status="running", denied="pay")) == 9
    for claim in claims[1:]:
        await claim.release()
    assert await names(store, status="running") == ["0"]
    again = await store.claim("5")
    await again.append(3, ["{}"], "running")
    await store.threads()
    await again.append(4, lines(denied="wire")[1:2], "running")
    assert await names(store, denied="wire") == ["5"]
    assert await names(store, status="running", denied="pay") == ["5", "0"]
    assert len(await names(store, status="interrupted")) == 7


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"status": "done"}, "status must be one or more of running"),
        ({"stauts": "failed"}, "Did you mean 'status'"),
        ({"error": False}, "error must be True or a name"),
        ({"interrupt": "refund"}, "one of approval"),
        ({"target": 1}, "target must be"),
        ({"since": "today"}, "a datetime"),
        ({"before": float("nan")}, "a datetime"),
        ({"limit": 0}, "above 0"),
        ({"after": "ada"}, "cursor"),
    ],
)
async def test_a_wrong_filter_is_refused(store, filters, message):
    with pytest.raises(UsageError, match=message):
        await store.threads(**filters)


async def test_a_page_in_memory_does_the_same_work_however_many_threads_there_are(monkeypatch):
    store, looks = MemoryCheckpointer(), []
    for number in range(300):
        await put(store, str(number), lines(error=None if number else "X"))
    await store.threads()
    monkeypatch.setattr(listing, "sort_key", looks.append)
    monkeypatch.setattr(listing, "keys_of", looks.append)
    assert (await names(store, error=True, limit=2), looks) == (["0"], [])


# The SQL stores.


async def fill(address, count):
    """A store as one without an index would leave it. Only the oldest thread has any trouble."""
    async with connect(address) as store:
        await put(store, "0", lines("rare", "X", "question", "pay"), status="paused")
        async with anyio.create_task_group() as group:
            for number in range(1, count):
                group.start_soon(put, store, str(number), lines())
    drop = ["DROP FUNCTION haltwise_note CASCADE"]
    if address.endswith(".db"):
        drop = [f"DROP TRIGGER haltwise_{each}" for each in ("begun", "grown", "deleted")]
    for statement in (*drop, *(f"DROP TABLE {each}" for each in index.TABLES)):
        tamper(address, statement)


def backlog(address):
    return tamper(address, "SELECT count(*) FROM haltwise_changed")[0][0]


def work_of(address, sql, values):
    """SQLite's instructions, or the rows that PostgreSQL's plan goes through."""

    def rows(node):
        seen = node["Actual Rows"] + node.get("Rows Removed by Filter", 0)
        return seen * node["Actual Loops"] + sum(map(rows, node.get("Plans", ())))

    with direct(address) as connection:
        if not address.endswith(".db"):
            explain = f"EXPLAIN (ANALYZE, FORMAT JSON) {sql.replace('?', '%s')}"
            return rows(connection.execute(explain, values).fetchone()[0][0]["Plan"])
        connection.execute("SELECT 1 FROM haltwise_store")
        steps = []
        connection.set_progress_handler(lambda: steps.append(None), 20)
        connection.execute(sql, values).fetchall()
        return len(steps)


async def test_the_plan_of_a_page_goes_through_few_rows_with_any_filter(address, monkeypatch):
    monkeypatch.setattr(index, "BATCH", 64)
    await fill(address, 64 * 60 + 2)
    store, asked = connect(address), []
    everything = await store.threads()
    tamper(address, "ANALYZE")
    query = store._database.query
    store._database.query = lambda sql, *values: asked.append((sql, values)) or query(sql, *values)
    middle = everything[2000]
    for filters in (
        {},
        {"status": "paused"},
        {"status": "running"},
        {"target": "rare"},
        {"error": "X"},
        {"interrupt": True},
        {"denied": "pay", "error": True},
        {"target": "desk", "denied": True},
        {"target": "rare", "status": "completed"},
        {"before": middle.updated},
        {"since": middle.updated},
        {"after": middle.cursor},
    ):
        asked.clear()
        await store.threads(limit=5, **filters)
        work = [work_of(address, *each) for each in asked if "haltwise_listing AS" in each[0]]
        work += [work_of(address, *each) for each in asked if "one_key" in each[0]]
        assert len(work) == 2 and sum(work) < 300, filters
    assert work_of(address, "SELECT max(name || '') FROM haltwise_threads", ()) > 600


async def test_runs_keep_the_index_up_to_date_with_no_listing(address):
    store = connect(address)
    for number in range(60):
        await put(store, str(number), lines())
    await store.aclose()
    assert backlog(address) < 20


async def test_the_threads_of_the_first_release_are_found(tmp_path):
    with direct(path := str(tmp_path / "old.db")) as connection:
        connection.executescript((ROOT / "tests/engine/fixtures/format-1.sql").read_text("utf-8"))
    store = connect(path)
    for _ in ("as they are indexed", "and from the index"):
        assert await names(store, error="InputGuardrailTripwireTriggered") == ["blocked"]
        assert await names(store, interrupt="question") == ["graph"]
        assert await names(store, status="interrupted") == ["crashed"]
        for info in await store.threads():
            assert info.target == (await store.read(info.thread_id)).prompts[-1].target


async def test_a_writer_that_knows_no_index_is_seen(address):
    store = connect(address)
    for number in range(8):
        await put(store, str(number), lines())
    await store.threads()
    grown, gone = listing.number_of("2"), listing.number_of("3")
    tamper(address, f"INSERT INTO haltwise_records VALUES ({grown}, 3, '{lines(error='X')[2]}\n')")
    change = "status = 'completed', records = 4, updated = 1"
    tamper(address, f"UPDATE haltwise_threads SET {change} WHERE id = {grown}")
    tamper(address, f"DELETE FROM haltwise_threads WHERE id = {gone}")
    assert await names(store, error="X", target="desk") == ["2"]
    assert await names(store) == list("7654102")
    tamper(address, f"{'DELETE FROM' if address.endswith('.db') else 'TRUNCATE'} haltwise_threads")
    assert tamper(address, "SELECT * FROM haltwise_listing") == await store.threads() == []


@pytest.mark.parametrize("deleted", [False, True])
async def test_a_thread_that_changes_while_it_is_indexed_is_not_indexed_as_it_was(address, deleted):
    await fill(address, 4)
    store, other = connect(address), connect(address)
    write = store._database.index.store

    def change_first(batch):
        asyncio.run(other.delete("1") if deleted else put(other, "1", lines(error="Y")))
        return write(batch)

    store._database.index.store = change_first
    await store.threads()
    assert await names(other, error="Y") == ([] if deleted else ["1"])
    assert len(await other.threads()) == 4 - deleted


async def test_stores_that_add_the_index_together_and_while_runs_go_on_all_find_all(address):
    await fill(address, 40)
    found = []

    async def look(number):
        store = connect(address)
        await put(store, f"new {number}", lines("new"))
        found.append((await names(store, error="X"), len(await names(store, target="desk"))))

    async with anyio.create_task_group() as group:
        for number in range(6):
            group.start_soon(look, number)
    assert found == [(["0"], 39)] * 6
    assert len(await names(connect(address), target="new")) == 6
    assert backlog(address) < index.BATCH


KILLED = """
import asyncio, itertools, os, signal, sys
from haltwise.engine.stores import index
from tests.engine.stores import connect

index.BATCH = 4
for last in itertools.count(1):
    if os.fork():
        if not os.WIFSIGNALED(os.wait()[1]):
            sys.exit(print(last))
        continue
    store, changes = connect(sys.argv[1]), itertools.count(1)
    query = store._database.query

    def fatal(sql, *values):
        rows = query(sql, *values)
        if sql.startswith(("CREATE", "INSERT", "DELETE")) and next(changes) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

    store._database.query = fatal
    os._exit(not asyncio.run(store.threads()))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
async def test_processes_that_are_killed_as_they_build_the_index_lose_no_thread(address):
    await fill(address, 60)
    command = [sys.executable, "-c", KILLED, address]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert int(ran.stdout) > 9, ran.stderr
    assert backlog(address) < index.BATCH
    assert len(await connect(address).threads()) == 60
    assert await names(connect(address), denied="pay") == ["0"]


async def test_a_listing_does_not_wait_for_a_writer(tmp_path):
    store = connect(path := str(tmp_path / "threads.db"))
    await put(store, "t", lines())
    await store.threads()
    with stalled(path):
        assert await names(store) == ["t"]


async def test_a_damaged_record_keeps_no_thread_from_being_listed(tmp_path):
    await fill(path := str(tmp_path / "threads.db"), 2)
    tamper(path, """UPDATE haltwise_records SET lines = '"start"' || CAST(x'ff' AS TEXT)""")
    assert await statuses(connect(path)) == {"0": "paused", "1": "completed"}
    with pytest.raises(CheckpointError, match="damaged"):
        await connect(path).read("0")


async def test_a_role_with_only_the_tables_of_threads_lists_and_writes():
    with postgres_schema() as dsn:
        await fill(dsn, 9)
        [(name,)] = tamper(dsn, "SELECT current_schema()")
        tamper(dsn, f"CREATE ROLE {name}; GRANT USAGE ON SCHEMA {name} TO {name}")
        try:
            tamper(dsn, f"GRANT ALL ON ALL TABLES IN SCHEMA {name} TO {name}")
            async with connect(f"{dsn} options='-c search_path={name} -c role={name}'") as store:
                assert await names(store, error=True) == ["0"]
                await connect(dsn).threads()
                await put(store, "1", lines(error="Y"))
                for reader in (store, connect(dsn)):
                    assert await names(reader, error=True) == ["1", "0"]
                tamper(dsn, f"GRANT SELECT ON ALL TABLES IN SCHEMA {name} TO {name}")
                for number in range(9):
                    await put(store, str(number), lines("moved"))
                assert len(await names(store, target="moved")) == 9
        finally:
            tamper(dsn, f"DROP OWNED BY {name}; DROP ROLE {name}")


async def test_a_store_of_your_own_whose_threads_takes_no_filters_serves_runs():
    inner = MemoryCheckpointer()

    class Own(Checkpointer):
        claim, records, delete = inner.claim, inner.records, inner.delete

        async def threads(self):
            return [ThreadInfo("t", "completed", len(await self.records("t")), 0)]

    store, desk = Own(), agent("Hello.", "Again.")
    for prompt in ("Hi.", "Hi again."):
        await Runner.arun(desk, prompt, checkpointer=store, thread_id="t")
    assert len((await store.read("t")).prompts) == 2
    assert await statuses(store) == {"t": "completed"}


async def test_a_new_store_leaves_alone_one_that_is_further_along_its_search_path():
    with postgres_schema() as old, postgres_schema() as new:
        await put(connect(old), "a", lines())
        path = ",".join(tamper(each, "SELECT current_schema()")[0][0] for each in (new, old))
        async with connect(f"{new} options='-c search_path={path}'") as store:
            await put(store, "b", lines())
            assert list(await statuses(store)) == ["b"]
        await put(connect(old), "c", lines())
        assert list(await statuses(connect(old))) == ["c", "a"]
