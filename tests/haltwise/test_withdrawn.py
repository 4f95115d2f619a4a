"""What a guardrail blocked in a thread of version 0.1 is shown nowhere.

That release wrote `fixtures/released-blocked-*.jsonl`. In each, a guardrail trips on "4111".
"""

import asyncio
from pathlib import Path

import pytest

from haltwise import Agent, MemoryCheckpointer, SQLiteCheckpointer
from haltwise.engine.journal.thread import Thread
from haltwise.report import render
from haltwise.testing import ScriptedLLM
from tests.engine.stores import put
from tests.haltwise.cli_kit import cli  # noqa: F401

TESTS = Path(__file__).parents[1]
BLOCKED = sorted(TESTS.glob("*/fixtures/released-blocked-*.jsonl"))


@pytest.fixture(params=BLOCKED, ids=lambda path: path.stem)
def lines(request):
    found = request.param.read_text().splitlines()
    assert "4111" in str(Thread(found).items)
    return found


def test_the_commands_do_not_show_it(cli, lines):  # noqa: F811
    asyncio.run(put(SQLiteCheckpointer("old.db"), "t", lines, status="failed"))
    for command in (["threads", "show"], ["trace"]):
        for flags in ([], ["--json"]):
            ran = cli(*command, "--db", "old.db", *flags)
            assert (ran.code, "A card." in ran.out, "4111" in ran.out) == (0, True, False)


def test_the_report_does_not_show_it(lines):
    page = render(Thread(lines), "t")
    assert "A card." in page and "4111" not in page


@pytest.mark.anyio
async def test_a_chat_page_is_not_sent_it(lines):
    from tests.haltwise.ag_ui_kit import Page, serve

    store, target = MemoryCheckpointer(), Agent("a", llm=ScriptedLLM([]))
    await put(store, "ada/t", lines, status="failed")
    reply = await Page(serve(target, store)).run()
    assert reply.of("MESSAGES_SNAPSHOT") and b"4111" not in reply.body


def test_the_prompt_and_the_calls_that_passed_are_still_shown(cli):  # noqa: F811
    lines = (TESTS / "engine/fixtures/released-blocked-call.jsonl").read_text().splitlines()
    asyncio.run(put(SQLiteCheckpointer("old.db"), "t", lines, status="failed"))
    assert cli("threads", "show", "--db", "old.db").out.splitlines()[1:7] == [
        "user",
        "  Go.",
        'call send({"text":"hello"})',
        "result send: sent",
        "call send({})",
        "blocked send: [blocked]",
    ]
