"""threads check and --start-in."""

from pathlib import Path

import pytest

from tests.haltwise.cli_kit import SHOP, cli  # noqa: F401

# ruff: noqa: F811

MENDED = SHOP.replace("    return ok\n", "    return not ok\n")


@pytest.fixture
def threads(cli):
    assert cli("run", "shop.py", "pay", "--yes", "--thread", "paid").code == 0
    assert cli("run", "shop.py", "hello", "--thread", "idle").code == 0
    assert cli("run", "shop.py:helper", "hello", "--thread", "of another").code == 0


def test_an_unchanged_target_moves_nothing(cli, threads):
    ran = cli("threads", "check", "shop.py")
    assert (ran.code, ran.out) == (0, "")
    assert ran.err == "2 threads of desk: 0 would be moved, and 0 refused.\n"


def test_it_lists_what_would_move_and_changes_nothing(cli, threads):
    Path("mended.py").write_text(MENDED)
    before = cli("threads", "--json").json
    ran = cli("threads", "check", "mended.py")
    assert (ran.code, ran.out) == (0, "paid  moved  desk: known -> new\n")
    [moved] = cli("threads", "check", "mended.py", "--json").json["threads"]
    assert (moved["thread_id"], moved["states"]) == ("paid", {"desk": ["known", "new"]})
    assert cli("threads", "--json").json == before


def test_a_refusal_is_listed_and_start_in_lifts_it(cli, threads):
    Path("mended.py").write_text(MENDED.replace("table=[", 'table=[Row("known", pay, "new"), '))
    ran = cli("threads", "check", "mended.py")
    assert (ran.code, ran.out.split()[:2]) == (1, ["paid", "refused"])
    assert "pay(amount=5)" in ran.out
    again = ("run", "mended.py", "hello", "--thread", "paid")
    assert cli(*again).code == 7
    assert cli(*again, "--start-in", "known", "--json").json["state"] == "known"
    assert cli("threads", "check", "mended.py").code == 0


def test_it_names_the_node_of_a_graph(cli):
    graph = """
from haltwise import DONE, OK, Graph, Node
flow = Graph("flow", nodes={"chat": Node(desk, remember=True)}, table=[Row("chat", OK, DONE)])
"""
    Path("old.py").write_text(SHOP + graph)
    Path("new.py").write_text(MENDED + graph.replace("chat", "talk"))
    assert cli("run", "old.py:flow", "pay", "--yes", "--thread", "paid").code == 0
    ran = cli("threads", "check", "new.py:flow")
    assert (ran.code, ran.out) == (0, "paid  moved  talk/desk: known -> new, chat is now talk\n")


def test_a_paused_prompt_that_could_not_be_resumed_is_listed(cli):
    assert cli("run", "shop.py", "pay", "--thread", "waiting").code == 3
    assert cli("threads", "check", "shop.py").code == 0
    Path("changed.py").write_text(SHOP.replace('verify, "known", when', 'verify, "new", when'))
    ran = cli("threads", "check", "changed.py")
    assert (ran.code, ran.out.split()[:2]) == (1, ["waiting", "refused"])
    assert "abandon" in ran.out


UNCLAIMED = SHOP.replace("requires_approval=True", "idempotent=True")
CLAIMED = SHOP.replace("requires_approval=True", 'once_per="amount"')
UNREADABLE = CLAIMED.replace('"amount"', '"order"').replace(
    "amount: int", "amount: int, order: str"
)


@pytest.mark.parametrize("copied", ["0", "1"])
@pytest.mark.parametrize("first", [UNCLAIMED, CLAIMED], ids=["key-added-later", "key-from-start"])
def test_a_fork_is_listed_if_the_claims_of_another_would_be_lost(cli, first, copied):
    cli.write("first.py", first)
    cli.write("claimed.py", CLAIMED)
    cli.write("unreadable.py", UNREADABLE)
    assert cli("run", "first.py", "hello", "--thread", "payer").code == 0
    assert cli("run", "claimed.py", "pay", "--thread", "payer").code == 0
    assert cli("threads", "fork", "payer", "--to", "fork", "--prompts", copied).code == 0
    assert cli("threads", "delete", "payer").code == 0
    fitting = cli("threads", "check", "claimed.py", "--json")
    assert (fitting.code, fitting.json) == (0, {"checked": 1, "threads": []})
    assert cli("threads", "check", "claimed.py:helper", "--json").json["checked"] == 0

    before = cli("threads", "--json").json
    ran = cli("threads", "check", "unreadable.py", "--json")
    assert cli("threads", "--json").json == before
    [fork] = ran.json["threads"]
    assert (ran.code, fork["thread_id"], fork["outcome"]) == (1, "fork", "refused")
    assert "pay(amount=5) holds claims" in fork["why"]
    refused = cli("run", "unreadable.py", "hello", "--thread", "fork")
    assert (refused.code, fork["why"] in refused.err) == (7, True)
