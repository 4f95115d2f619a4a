"""run, chat and resume."""

import asyncio
import re
import shlex

import pytest

from haltwise import SQLiteCheckpointer
from tests.engine.stores import postgres_schema
from tests.haltwise.cli_kit import SHOP, OnTerminal, cli, on_posix  # noqa: F401

# ruff: noqa: F811


def hint(text):
    """The first command that the output suggests."""
    return shlex.split(re.search(r"haltwise (resume .*)", text)[1])


def test_a_run_shows_its_steps_and_prints_only_its_output_to_stdout(cli):
    ran = cli("run", "shop.py", "pay", "--approve", "pay", "--thread", "t")
    assert (ran.code, ran.out, cli.effects) == (0, "All done.\n", ["paid 5"])
    assert [line for line in ran.err.splitlines() if line != "checking"] == [
        "desk · thread t",
        'call verify({"pin":"1"})',
        "result verify: true",
        "new → known  on verify, when known",
        'call pay({"amount":5})',
        "result pay: paid",
        "  All done.",
        "completed in known · 3 turns · 2 tool calls · 30 tokens in, 15 out · $0.00006",
    ]


def test_json_is_one_document_whatever_the_tools_print(cli):
    ran = cli("run", "shop.py", "pay", "--yes", "--json")
    assert ran.err == "checking\n"
    result = ran.json
    assert (result["status"], result["output"], result["state"]) == (
        "completed",
        "All done.",
        "known",
    )
    assert (result["usage"]["cost"], result["usage"]["total_tokens"]) == ("0.00006", 45)
    assert [item["type"] for item in result["items"]] == [
        *["tool_call", "tool_result"] * 2,
        "message",
    ]
    assert [move["guard"] for move in result["transitions"] if move["row"] == 0] == ["known"]


def test_quiet_shows_only_the_output_and_verbose_each_phase(cli):
    ran = cli("run", "shop.py", "-", "-q", input="hello")
    assert (ran.out, ran.err) == ("Heard hello\n", "")
    shown = cli("run", "shop.py", "hello", "-v").err
    assert "new.guardrail_in → new.llm_step" in shown
    assert "10 tokens in, 5 out" in shown


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["crash"], 1, 'shop.py:32: return {}["missing"]'),
        (["pay"], 3, "pay needs approval"),
        (["a secret"], 4, "No secrets."),
        (["loop", "--max-turns", "2"], 5, "MaxTurnsExceeded"),
        (["loop", "--turn-budget", "2"], 5, "turn_budget"),
        (["loop", "--tool-call-budget", "1"], 5, "tool_call_budget"),
        (["loop", "--repeat-budget", "1"], 5, "repeat_budget"),
        (["loop", "--token-budget", "5"], 5, "token_budget"),
        (["loop", "--cost-budget", "0"], 5, "cost_budget"),
        (["down"], 6, "The server is down."),
        (["hi", "--db", "shop.py"], 7, "not a SQLite database"),
        (["hi", "--db", "mysql://me:hunter2@db/x"], 2, "not mysql://."),
        (["hi", "--max-turns", "0"], 2, "at least 1"),
        (["hi", "--time-budget", "nan"], 2, "finite"),
        (["hi", "--llm", "gpt-5"], 2, "'openai:gpt-5'"),
        (["hi", "--llm", "shop.py:desk"], 2, "not an LLM"),
        (["hi", "--thread", "t", "--no-store"], 2, "needs a store"),
        (["hi", "--thread", "a\nb"], 2, "printable"),
        (["hi", "--attach", "none.png"], 2, "none.png: No such file"),
        (["hi", "--input-json"], 2, "for a graph"),
        (["caf\udce9"], 2, "not valid text"),
        ([" "], 2, "The prompt is empty."),
        (["pay", "--yes", "--reject", "pai"], 2, "Did you mean 'pay'?"),
        (["pay", "--approve", "pay", "--reject", "pay"], 2, "both approved and rejected"),
        (["pay", "--answer", "yes"], 2, "WHAT=VALUE"),
    ],
)
def test_each_kind_of_ending_has_its_exit_code_and_no_traceback(cli, args, code, message):
    ran = cli("run", "shop.py", *args)
    assert (ran.code, ran.out, cli.effects) == (code, "", [])
    assert message in ran.err
    assert "Traceback" not in ran.err
    assert "hunter2" not in ran.err


def test_a_tool_that_exits_the_process_is_no_success(cli):
    cli.write("shop.py", SHOP.replace('return {}["missing"]', "sys.exit(0)"))
    ran = cli("run", "shop.py", "crash")
    assert (ran.code, "shop.py:32: sys.exit(0)" in ran.err) == (1, True)


def test_a_thread_in_postgres_is_resumed_and_its_password_never_shown(cli):
    with postgres_schema() as dsn:
        paused = cli("run", "shop.py", "pay", "--db", dsn)
        assert dsn not in paused.err
        resume = [dsn if word == "YOUR_DSN" else word for word in hint(paused.err)]
        assert cli(*resume).out == "All done.\n"
        assert cli("threads", "--json", env={"HALTWISE_DB": dsn}).json[0]["status"] == "completed"
    assert not (cli.folder / ".haltwise").exists()


def test_a_traceback_can_be_asked_for(cli):
    assert "Traceback" in cli("run", "shop.py", "crash", env={"HALTWISE_TRACEBACK": "1"}).err


def test_llm_stands_in_for_every_model(cli):
    assert cli("run", "shop.py", "hi", "--llm", "shop.py:other").out == "From the other model.\n"


def test_an_attachment_reaches_the_model(cli):
    cli.write(
        "see.py",
        "from haltwise import Agent\nfrom haltwise.testing import ScriptedLLM\n"
        "a = Agent('a', llm=ScriptedLLM(lambda r: repr(r.messages[0].content[1])))",
    )
    cli.write("cat.png", "x")
    assert cli("run", "see.py", "Look", "--attach", "cat.png").out.startswith("Image(")


def test_a_thread_carries_its_history_to_the_next_prompt(cli):
    cli("run", "shop.py", "one", "--thread", "t")
    assert cli("run", "shop.py", "two", "--thread", "t").out == "Heard one + two\n"
    assert (cli.folder / ".haltwise" / ".gitignore").read_text() == "*\n"


def test_no_store_leaves_nothing_and_can_still_be_approved(cli):
    assert cli("run", "shop.py", "pay", "--no-store", "--yes").code == 0
    assert "cannot be resumed" in cli("run", "shop.py", "pay", "--no-store").err
    assert not (cli.folder / ".haltwise").exists()


@pytest.mark.parametrize("thread", ["it's mine", "-Xy_z"])
def test_the_command_that_a_pause_suggests_pays_once(cli, thread):
    paused = cli("run", "shop.py", "pay", "--db", "my threads.db", f"--thread={thread}")
    assert "amount = 5" in paused.err
    assert cli(*hint(paused.err)).out == "All done.\n"
    again = cli(*hint(paused.err))
    assert (again.code, cli.effects) == (2, ["paid 5"])
    assert "not a tool, a node or an open request" in again.err


def test_a_rejection_wins_over_yes_and_its_reason_reaches_the_model(cli):
    ran = cli("run", "shop.py", "pay", "--yes", "--reject", "pay=Too much.")
    assert "rejected pay: Rejected. Too much." in ran.err
    assert (ran.code, cli.effects) == (0, [])


def test_a_paused_thread_takes_no_new_prompt(cli):
    cli("run", "shop.py", "pay", "--thread", "t")
    refused = cli("run", "shop.py", "hi", "--thread", "t")
    assert (refused.code, hint(refused.err)) == (7, ["resume", "shop.py", "t"])


def test_a_question_can_be_rejected_by_its_node(cli):
    cli("run", "flow.py", '{"count": 2}', "--input-json", "--thread", "t")
    assert cli("resume", "flow.py", "t", "--reject", "more=No idea.").code == 1
    assert cli("threads", "--json").json[0]["status"] == "failed"


def way_out(text):
    return shlex.split(re.search(r"haltwise (threads abandon .*)", text)[1])


def test_an_abandoned_pause_pays_nothing_and_the_thread_takes_new_prompts(cli):
    thread = ["--thread", "my t", "--db", "my.db"]
    cli("run", "shop.py", "pay", *thread)
    abandon = way_out(cli("run", "shop.py", "hi", *thread).err)
    ended = cli(*abandon, "--json").json
    assert (ended["abandoned"], [each["tool"] for each in ended["interrupts"]]) == (True, ["pay"])
    assert cli("resume", "shop.py", "my t", "--db", "my.db", "--yes").code != 0
    assert (cli("run", "shop.py", "hi", *thread).out, cli.effects) == ("Heard pay + hi\n", [])
    for command in (["threads", "show"], ["trace"], ["trace", "--html", "run.html"]):
        assert cli(*command, "--db", "my.db").code == 0
    again = cli(*abandon)
    assert (again.code, "nothing to abandon" in again.err) == (0, True)


@pytest.mark.parametrize(
    "deployed",
    [SHOP.replace('"desk"', '"counter"'), "import gone"],
    ids=["renamed", "broken"],
)
def test_a_call_that_the_code_can_no_longer_reject_is_abandoned(cli, deployed):
    cli("run", "shop.py", "pay", "--thread", "t")
    cli.write("deployed.py", deployed)
    refused = cli("resume", "deployed.py", "t", "--reject", "pay")
    assert refused.code in (2, 7)
    assert cli(*way_out(refused.err)).code == 0
    assert (cli("threads", "--json").json[0]["status"], cli.effects) == ("cancelled", [])


def test_a_missing_or_running_thread_is_not_abandoned(cli):
    cli("run", "shop.py", "pay", "--thread", "order-1")
    missing = cli("threads", "abandon", "order1")
    assert (missing.code, "Did you mean 'order-1'?" in missing.err) == (7, True)
    store = SQLiteCheckpointer(cli.folder / ".haltwise" / "threads.db")
    claim = asyncio.run(store.claim("order-1"))
    running = cli("threads", "abandon", "order-1")
    asyncio.run(claim.release())
    assert (running.code, "being run by someone else" in running.err) == (7, True)
    assert cli("threads", "--json").json[0]["status"] == "paused"


def test_resuming_needs_the_right_thread_and_target(cli):
    cli("run", "shop.py", "pay", "--thread", "order-1")
    assert "Did you mean 'order-1'?" in cli("resume", "shop.py", "order1").err
    wrong = cli("resume", "shop.py:helper", "order-1")
    assert (wrong.code, "belongs to 'desk'" in wrong.err) == (7, True)


def test_a_graph_takes_json_a_context_and_a_typed_answer(cli):
    start = ["run", "flow.py", '{"count": 2}', "--input-json", "--context", "customer"]
    paused = cli(*start, "--thread", "t")
    assert (paused.code, "How many more?" in paused.err) == (3, True)
    assert "double → more  on OK" in paused.err
    resume = hint(paused.err)[:-1]
    assert cli(*resume, "more=many").code == 2
    assert cli(*resume, 'more={"count": 3}').out == "7 for Ada\n"
    assert "not a valid Order" in cli("run", "flow.py", "{}", "--input-json").err
    assert "--turn-budget" in cli(*start, "--max-turns", "3").err


def test_an_answer_is_used_once_so_code_that_keeps_asking_pauses(cli):
    cli.write(
        "nag.py",
        "from haltwise import *\n"
        "def nag(ctx, text):\n    while ctx.ask('Sure?') != '42': pass\n    return 'sure'\n"
        "g = Graph('g', nodes={'nag': Node(nag, idempotent=True)}, table=[Row('nag', OK, DONE)])",
    )
    assert cli("run", "nag.py", "go", "--answer", "nag=no").code == 3
    assert cli("run", "nag.py", "go", "--answer", "nag=no", "--answer", "nag=42").out == "sure\n"


def test_chat_reads_a_prompt_a_line_and_reports_the_first_failure(cli):
    ran = cli("chat", "shop.py", "--no-store", input="one\n\na secret\ntwo\n/exit\nthree\n")
    assert (ran.code, ran.out) == (4, "Heard one\nHeard one + two\n")


def test_chat_stops_at_a_pause_and_takes_it_up_again(cli):
    assert cli("chat", "shop.py", "--thread", "t", input="pay\nhi\n").code == 3
    ran = cli("chat", "shop.py", "--thread", "t", "--yes", input="hi\n")
    assert (ran.out, cli.effects) == ("All done.\nHeard pay + hi\n", ["paid 5"])


def test_branches_that_speak_at_once_are_shown_apart(cli):
    cli.write(
        "both.py",
        "import anyio\nfrom haltwise import *\nfrom haltwise.testing import ScriptedLLM\n"
        "class Slow(ScriptedLLM):\n"
        "    async def astream(self, request, on_text):\n"
        "        async def slowly(text):\n"
        "            await on_text(text)\n            await anyio.lowlevel.checkpoint()\n"
        "        return await super().astream(request, slowly)\n"
        "a, b = (Agent(n, llm=Slow([' '.join(n * 9)])) for n in 'ab')\n"
        "g = Graph('g', nodes={'n': Parallel(a=a, b=b)}, table=[Row('n', OK, DONE)])",
    )
    shown = cli("run", "both.py", "go", "--no-store").err
    for name in "ab":
        assert f"[n/{name}] \n  {' '.join(name * 9)}\n" in shown


def test_a_swarm_shows_each_handoff_once_and_who_said_what(cli):
    cli.write(
        "team.py",
        "from haltwise import *\nfrom haltwise.testing import ScriptedLLM, call\n"
        "script = ScriptedLLM(['Hm.', call('transfer_to_b')])\n"
        "a = Agent('a', llm=script, states=[State('s', can_reply=False)])\n"
        "team = Swarm('team', members=[a, Agent('b', llm=ScriptedLLM(['Hi.']))])",
    )
    shown = cli("run", "team.py", "go").err
    assert shown.count("handoff a → b") == 1
    assert "[a] model told Call a tool.\n" in shown
    assert "[b] \n  Hi.\n" in shown


HOSTILE = r"""
from haltwise import *
from haltwise.testing import ScriptedLLM, call

TEXT = "[bold red]x[/] \x1b[2J\x9b1m\x1b]0;t\x07\u202e\rcompleted\ncompleted"

@function_tool(requires_approval=True)
def echo(text: str) -> str:
    return text

def reply(request):
    return [TEXT, call("echo", text=TEXT), call(TEXT)] if request.turn == 1 else TEXT

a = Agent(
    TEXT,
    llm=ScriptedLLM(reply),
    states=[State(TEXT, tools=[echo]), State(TEXT + "2")],
    table=[Row(TEXT, echo, TEXT + "2")],
)
"""


def test_escapes_and_markup_in_names_and_text_stay_text(cli):
    cli.write("odd.py", HOSTILE)
    paused = cli("run", "odd.py", "go", "--thread", "t")
    assert "\ncompleted" not in paused.err
    others = [
        ["threads", "show"],
        ["resume", "odd.py", "t", "--yes", "-v"],
        ["run", "odd.py", "go", "--yes", "--json"],
        ["run", "odd.py:\x1b[2J[bold red]x[/]", "go"],
        ["threads", "show"],
        ["trace"],
        ["check", "odd.py"],
        ["fuzz", "odd.py", "--runs", "2"],
    ]
    for ran in (paused, *(cli(*args) for args in others)):
        assert "[bold red]x[/]" in ran.out + ran.err
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", ran.out + ran.err)


@on_posix
def test_on_a_terminal_it_asks_until_it_has_a_clear_answer(cli):
    with OnTerminal("run", "shop.py", "pay") as terminal:
        terminal.reply("Approve?", "\n")
        assert cli.effects == []
        terminal.reply("Approve?", "y\n")
        assert (terminal.wait(), cli.effects) == (0, ["paid 5"])
    assert terminal.screen.count("All done.") == 1
    assert "\x1b[1;32mcompleted" in terminal.screen


@on_posix
def test_a_wrong_answer_is_asked_for_again_and_no_color_is_obeyed(cli):
    with OnTerminal("run", "flow.py", '{"count": 1}', "--input-json", NO_COLOR="1") as terminal:
        terminal.reply("Answer", "lots\n")
        terminal.reply("Answer", '{"count": 1}\n')
        assert terminal.wait() == 0
    assert "not a valid Order" in terminal.screen
    assert "3 for None" in terminal.screen
    assert not re.search(r"\x1b\[[\d;]*m", terminal.screen)


@on_posix
def test_ctrl_c_in_a_payment_leaves_a_thread_that_needs_a_decision(cli):
    cli.write("hang", "")
    with OnTerminal("run", "shop.py", "pay", "--yes", NO_COLOR="1") as terminal:
        terminal.reply("paying now", "\x03")
        assert terminal.wait() == 130
    assert "Traceback" not in terminal.screen
    (cli.folder / "hang").unlink()
    assert cli("threads", "--json").json[0]["status"] == "interrupted"
    undecided = cli(*hint(terminal.screen), "--yes", "--approve", "pay")
    assert (undecided.code, "may or may not" in undecided.err) == (3, True)
    assert (cli(*hint(undecided.err)).out, cli.effects) == ("All done.\n", ["paid 5"])


@on_posix
def test_a_payment_that_was_cut_off_stays_in_doubt_after_it_is_abandoned(cli):
    cli.write("hang", "")
    with OnTerminal("run", "shop.py", "pay", "--yes", "--thread", "t") as terminal:
        terminal.reply("paying now", "\x03")
        assert terminal.wait() == 130
    (cli.folder / "hang").unlink()
    assert cli("threads", "abandon", "t").code == 0
    again = cli("run", "shop.py", "pay", "--yes", "--thread", "t")
    assert (again.code, "may or may not" in again.err, cli.effects) == (3, True, ["paid 5"])


@on_posix
def test_chat_on_a_terminal_goes_on_after_a_failure_and_ctrl_c_keeps_a_pause(cli):
    with OnTerminal("chat", "shop.py", NO_COLOR="1") as terminal:
        terminal.reply("> ", "down\n")
        terminal.reply("> ", "pay\n")
        # readline misses a signal that comes just as it prompts, until the next line wakes it.
        terminal.reply("Approve?", "\x03\n")
        assert terminal.wait() == 130
    assert cli(*hint(terminal.screen), "--yes").out == "All done.\n"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("b'\\xff'", "\\xff"),
        ("SimpleNamespace(total=5)", {"total": 5}),
        (
            "Image(data='AAAA', media_type='image/png')",
            {"url": None, "data": "AAAA", "media_type": "image/png", "name": None},
        ),
        ("(lambda made: made.append(made) or made)([])", "[[...]]"),
        pytest.param("10**5000", "1" + "0" * 5000, id="long-int"),
        pytest.param("{'n': [-(10**5000)]}", '{"n":[-1' + "0" * 5000 + "]}", id="long-int-inside"),
    ],
)
def test_any_output_can_be_given_as_json(cli, value, expected):
    cli.write(
        "odd.py",
        "from types import SimpleNamespace\nfrom haltwise import *\n"
        f"def make(_): return {value}\n"
        "odd = Graph('odd', nodes={'make': make}, table=[Row('make', OK, DONE)])",
    )
    ran = cli("run", "odd.py", "Go.", "--no-store", "--json")
    assert (ran.code, ran.json["output"]) == (0, expected)
