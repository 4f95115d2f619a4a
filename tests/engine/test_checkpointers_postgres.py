"""What only the PostgreSQL store has to get right."""

import socket
import subprocess
import sys
import traceback

import anyio
import pytest

from haltwise import CheckpointError, PostgresCheckpointer, Runner, ThreadConflict, UsageError
from haltwise.testing import call
from tests.engine.kit import agent, tool
from tests.engine.stores import OUR_SESSIONS, postgres_schema, put, resume, tamper, thread

pytestmark = pytest.mark.anyio


@pytest.fixture
def dsn():
    with postgres_schema() as found:
        yield found


@pytest.fixture
def psycopg():
    return pytest.importorskip("psycopg")


def drop_connections(dsn):
    assert tamper(dsn, f"SELECT pg_terminate_backend(pid, 30000) {OUR_SESSIONS}")


def test_without_the_extra_haltwise_imports_and_the_store_says_what_to_install():
    code = "import sys; sys.modules['psycopg'] = None\nimport haltwise\n"
    code += "haltwise.PostgresCheckpointer('dbname=x')"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "UsageError: PostgresCheckpointer needs psycopg" in ran.stderr
    assert "[postgres]" in ran.stderr


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/shop",
        "postgresql://me@127.0.0.1:{port}/shop?password=hunter2",
        "host=127.0.0.1 port={port} user=me password=hunter2",
        "host=127.0.0.1 port={port} password=my hunter2",
        "postgresql://me:hunter2%zz@127.0.0.1:{port}/shop",
        "postgresql://me:my@hunter2@127.0.0.1:{port}/shop",
        "postgresql://me:my/hunter2@127.0.0.1:{port}/shop",
        "postgresql+psycopg://me:hunter2@127.0.0.1:{port}/shop",
    ],
)
async def test_no_password_reaches_an_error_or_a_repr(psycopg, form):
    with socket.socket() as closed, pytest.raises((UsageError, CheckpointError)) as caught:
        closed.bind(("127.0.0.1", 0))
        store = PostgresCheckpointer(form.format(port=closed.getsockname()[1]))
        assert "hunter2" not in repr(store)
        await store.threads()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


async def test_a_wrong_password_is_explained_without_it(dsn, psycopg):
    store = PostgresCheckpointer(psycopg.conninfo.make_conninfo(dsn, password="hunter2"))
    with pytest.raises(CheckpointError, match="password authentication failed") as caught:
        await store.claim("t")
    assert "hunter2" not in str(caught.value)


async def test_any_number_of_claims_take_one_connection(dsn):
    store = PostgresCheckpointer(dsn)
    for number in range(500):
        await store.claim(str(number))
    assert tamper(dsn, f"SELECT count(*) {OUR_SESSIONS}") == [(1,)]


async def test_stores_in_two_schemas_share_nothing(dsn):
    claim = await PostgresCheckpointer(dsn).claim("t")
    with postgres_schema() as other:
        await put(PostgresCheckpointer(other), "t", ["2"])
    await claim.append(0, ["1"], "running")
    assert await PostgresCheckpointer(dsn).records("t") == ["1"]


async def test_looking_creates_no_table_and_the_users_own_tables_are_no_obstacle(dsn):
    tamper(dsn, "CREATE TABLE orders (id integer)")
    store = PostgresCheckpointer(dsn)
    assert await store.threads() == []
    assert tamper(dsn, "SELECT to_regclass('haltwise_store')") == [(None,)]
    await put(store, "t", ["1"])
    assert await store.records("t") == ["1"]


async def test_commits_are_synchronous_whatever_the_sessions_default(dsn, psycopg):
    options = psycopg.conninfo.conninfo_to_dict(dsn)["options"] + " -c synchronous_commit=off"
    claim = await PostgresCheckpointer(psycopg.conninfo.make_conninfo(dsn, options=options)).claim(
        "t"
    )
    tamper(
        dsn,
        "ALTER TABLE haltwise_records ADD seen text DEFAULT current_setting('synchronous_commit')",
    )
    await claim.append(0, ["1"], "running")
    assert tamper(dsn, "SELECT seen FROM haltwise_records") == [("on",)]


async def test_a_lost_connection_is_a_lost_claim_even_after_the_store_connects_again(dsn):
    store = PostgresCheckpointer(dsn)
    old = await store.claim("t")
    await old.append(0, ["1"], "running")
    drop_connections(dsn)
    new = await store.claim("t")
    with pytest.raises(ThreadConflict, match="released or lost"):
        await old.append(1, ["old"], "running")
    await old.release()
    with pytest.raises(ThreadConflict):
        await PostgresCheckpointer(dsn).claim("t")
    await new.append(1, ["new"], "running")
    assert await store.records("t") == ["1", "new"]


async def test_a_run_that_loses_its_connection_starts_nothing_more_and_can_be_resumed(dsn):
    paid = []

    async def cut():
        drop_connections(dsn)

    target = agent(call("cut"), call("pay"), "Paid.", tools=[cut, tool("pay", log=paid)])
    saved = thread(PostgresCheckpointer(dsn))
    with pytest.raises(CheckpointError, match=r"connection to PostgreSQL .* was lost"):
        await Runner.arun(target, "Go.", **saved)
    [asked] = (await resume(target, **saved)).interrupts
    assert (paid, asked.kind, asked.tool) == ([], "unknown", "cut")


async def test_the_event_loop_goes_on_while_the_server_keeps_an_append_waiting(dsn, psycopg):
    store = PostgresCheckpointer(dsn)
    claim = await store.claim("t")
    with psycopg.connect(dsn) as other:
        other.execute("LOCK haltwise_records")
        async with anyio.create_task_group() as group:
            group.start_soon(claim.append, 0, ["1"], "running")
            while not tamper(dsn, f"SELECT 1 {OUR_SESSIONS} AND wait_event_type = 'Lock'"):
                await anyio.lowlevel.checkpoint()
            other.commit()
    assert await store.records("t") == ["1"]
