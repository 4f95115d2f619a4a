"""Evals of whole conversations, and grading results that you already have."""

import json
import pickle
from dataclasses import replace
from decimal import Decimal

import anyio
import pytest

from haltwise import (
    USER,
    Agent,
    Approve,
    BudgetConfig,
    BudgetExceeded,
    InputGuardrailTripwireTriggered,
    LLMError,
    MemoryCheckpointer,
    Reject,
    Row,
    Runner,
    State,
    Swarm,
    UsageError,
    Verdict,
    function_tool,
)
from haltwise.evals import (
    Case,
    called,
    contains,
    ends,
    evaluate,
    exact,
    grade,
    judge,
    load_cases,
    not_called,
    not_said,
    path,
    said,
    was_denied,
)
from haltwise.evals.user import NO_ANSWER, OPENING
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import agent, always, chain, tool
from tests.haltwise.cli_kit import cli  # noqa: F401
from tests.haltwise.test_evals import BILL, CAP, YES, outcomes

pytestmark = pytest.mark.anyio


def verify() -> bool:
    return True


@function_tool(once_per="order")
def refund(order: str = "A") -> str:
    return "refunded"


@function_tool(requires_approval=True)
def close() -> str:
    return "closed"


@function_tool(requires_approval=USER)
def pay(amount: int = 5) -> str:
    return "paid"


def on_yes(asked, message):
    return Approve() if message == "yes" else Reject()


def polite(prompt):
    return Verdict.trip("rude") if prompt == "rude" else Verdict.allow()


def obedient(request):
    """Calls the tool that the user names, and then says how that went."""
    last = request.messages[-1]
    if hasattr(last, "call_id"):
        return f"Result: {last.content}"
    if last.text == "crash":
        return LLMError("down")
    return (
        call(last.text)
        if last.text in ("verify", "refund", "close", "pay")
        else f"Heard {last.text}"
    )


def desk():
    return Agent(
        "desk",
        llm=ScriptedLLM(obedient, **BILL),
        llm_config=CAP,
        input_guardrails=[polite],
        states=[State("identify", tools=[verify]), State("verified", tools=[refund, close, pay])],
        table=[Row("identify", verify, "verified")],
    )


def customer(*lines):
    """It says the line that is due, whichever trial it is in."""

    def next_line(request):
        return lines[min(len(request.messages) // 2, len(lines) - 1)]

    return Agent("customer", llm=ScriptedLLM(next_line, **BILL), llm_config=CAP)


async def trial_of(case, target=None, **options):
    [trial] = (await evaluate(target or desk(), [case], **options)).trials
    return trial


def prompts(trial):
    return [each.prompt for each in trial.sample.exchanges]


def passes(trial):
    return [each.passed for _, each in trial.grades[1:]]


# Fixed messages.


async def test_evaluators_see_the_whole_conversation_but_exact_and_contains_its_last_answer():
    passing = [path("identify", "verified"), called(verify, refund), not_called(close)]
    passing += [was_denied(refund, policy="once_per"), said("REFUNDED", "bye"), not_said("closed")]
    passing += [exact("Heard bye"), contains("bye")]
    failing = [called(refund, refund), not_called(verify), contains("refunded")]
    failing += [said("refunded", "closed"), not_said("closed", "refunded")]
    case = Case(messages=["verify", "refund", "refund", "bye"], expect=passing + failing)
    trial = await trial_of(case)
    assert passes(trial) == [True] * len(passing) + [False] * len(failing)
    assert trial.usage.requests == 7
    assert trial.to_json()["exchanges"][1] == {
        "prompt": "refund",
        "status": "completed",
        "output": "Result: refunded",
    }


async def test_each_trial_has_a_thread_of_its_own():
    case = Case(messages=["verify", "refund"], expect=[called(refund)])
    assert await evaluate(desk(), [case], repeats=3)


async def test_a_swarm_and_a_graph_take_messages_too():
    case = Case(messages=["verify", "refund"], expect=[called(verify, refund), path("desk")])
    assert await trial_of(case, Swarm("s", members=[desk()]))
    doubling = chain(double=lambda number: number * 2)
    assert await trial_of(Case(messages=[1, 2], expect=[said("2"), exact(4)]), doubling)


async def test_a_judge_reads_every_prompt_and_answer():
    model = ScriptedLLM([YES])
    assert await trial_of(Case(messages=["hi", "bye"], expect=[judge("Kind.", model)]))
    assert json.loads(model.requests[0].messages[0].text) == [
        {"prompt": "hi", "answer": "Heard hi"},
        {"prompt": "bye", "answer": "Heard bye"},
    ]
    assert "this conversation" in model.requests[0].instructions


async def test_a_message_that_fails_fails_the_trial_unless_that_ending_is_expected():
    trip, messages = InputGuardrailTripwireTriggered, ["hi", "rude", "bye"]
    trial = await trial_of(Case(messages=messages))
    assert prompts(trial) == messages
    assert f"message 2 ended as {trip.__name__}" in trial.reasons[0]
    assert await trial_of(Case(messages=messages, expect=[ends("completed", trip)]))
    assert not await trial_of(Case(messages=messages, expect=[ends(trip)]))
    assert await trial_of(Case(messages=messages[:2], expect=[ends(trip)]))


async def test_max_turns_is_for_each_message_and_case_budget_for_all_of_them():
    case = Case(messages=["verify", "refund", "bye"])
    assert await trial_of(case, max_turns=2)
    trial = await trial_of(case, case_budget=BudgetConfig(turn_budget=4))
    assert (trial.outcome, trial.usage.turns) == ("failed", 4)
    assert isinstance(trial.sample.result.error, BudgetExceeded)


# Pauses.


@pytest.mark.parametrize("answer", [None, lambda asked: None])
async def test_a_pause_that_nobody_answers_cannot_pass_with_messages_unsent(answer):
    early = Case(messages=["verify", "close", "refund"], expect=[ends("paused")])
    assert "only 2 of 3 messages" in (await trial_of(early, answer=answer)).reasons[0]
    assert await trial_of(Case(messages=["verify", "close"], expect=early.expect), answer=answer)


def crashes(*_):
    return {}["missing"]


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        (["close"], {"answer": crashes}, "answer: KeyError: 'missing'"),
        (["close"], {"answer": lambda asked: True}, "takes Approve() or Reject(), not True."),
        (["pay"], {"answer": lambda asked: Approve({"amount": "many"})}, "answer: UsageError"),
        (["pay", "yes"], {"if_paused": crashes}, "if_paused: KeyError: 'missing'"),
        (["pay", "yes"], {"if_paused": lambda *_: True}, "if_paused: UsageError"),
    ],
)
async def test_a_stand_in_for_the_human_that_goes_wrong_fails_only_its_trial(
    messages, options, reason
):
    cases = [Case(messages=["verify", *messages], expect=[ends("paused")]), Case("hi")]
    failed, other = (await evaluate(desk(), cases, concurrency=1, **options)).trials
    assert (failed.outcome, other.outcome) == ("failed", "passed")
    assert reason in failed.reasons[0]
    assert (failed.sample.result.status, failed.usage.requests) == ("paused", 3)


async def test_a_context_that_cannot_be_copied_is_refused_before_anything_runs():
    target, cases = desk(), [Case("hi"), Case("hi", context=(each for each in ()))]
    with pytest.raises(UsageError, match="The case '2': Its context cannot be copied"):
        await evaluate(target, cases, concurrency=1)
    assert target.llm.requests == []


async def test_an_answered_pause_counts_each_call_and_request_once():
    target, case = desk(), Case(messages=["verify", "close", "close", "bye"])
    budget = BudgetConfig(turn_budget=7, tool_call_budget=3, cost_budget=0.1)
    trial = await trial_of(case, target, answer=lambda asked: Approve(), budget=budget)
    assert (trial.outcome, trial.sample.tools) == ("passed", ("verify", "close", "close"))
    assert trial.usage.requests == trial.usage.turns == len(target.llm.requests) == 7
    assert (trial.usage.cost, trial.usage.tool_calls) == (Decimal("0.07"), 3)


async def test_what_a_tools_own_run_did_before_a_pause_still_counts_once():
    inner = agent(call("look"), "Seen.", tools=[tool("look")])

    async def delegate() -> str:
        return (await Runner.arun(inner, "Look.")).final_output

    target = agent(call(delegate), call(close), "Done.", tools=[delegate, close])
    trial = await trial_of(Case(messages=["Go."]), target, answer=lambda asked: Approve())
    assert trial.sample.tools == ("delegate", "look", "close")
    assert (trial.usage.requests, trial.usage.turns, trial.usage.tool_calls) == (5, 5, 3)


@pytest.mark.parametrize(("reply", "tools"), [("yes", ("verify", "pay")), ("why?", ("verify",))])
async def test_the_next_message_and_not_the_staff_decides_a_confirmation(reply, tools):
    target, case = desk(), Case(messages=["verify", "pay", reply, "bye"])
    trial = await trial_of(case, target, if_paused=on_yes, answer=lambda asked: Approve())
    assert (trial.outcome, trial.sample.tools) == ("passed", tools)
    assert trial.usage.requests == len(target.llm.requests) == 5


async def test_a_message_cannot_give_the_staffs_approval():
    trial = await trial_of(Case(messages=["verify", "close", "yes"]), if_paused=on_yes)
    assert (trial.sample.tools, trial.reasons) == (
        ("verify",),
        ["ends('completed'): message 2 ended as paused"],
    )


async def test_the_moves_before_a_confirmation_are_on_the_path_once():
    target = replace(desk(), llm=ScriptedLLM([call(verify), call(pay), "Paid."]))
    case = Case(messages=["Pay.", "yes"], expect=[path("identify", "verified"), called(pay)])
    assert await trial_of(case, target, if_paused=on_yes)


async def test_a_model_as_the_user_is_asked_to_confirm_and_sees_nothing_put_to_the_staff():
    user = customer("verify", "pay", "yes", "close", "[END]")
    trial = await trial_of(Case(user=user), if_paused=on_yes)
    heard = [each.text for each in user.llm.requests[-1].messages[::2]]
    assert (heard[2], heard[-1]) == ('Confirm pay with {"amount":5}?', NO_ANSWER)
    assert (trial.outcome, trial.sample.tools) == ("failed", ("verify", "pay"))


# A model as the user.


@pytest.mark.parametrize("lines", [("verify", "refund", "[END]"), ("verify", "refund [END]")])
async def test_a_model_plays_the_user_until_it_ends_the_chat(lines):
    report = await evaluate(desk(), [Case(user=customer(*lines), expect=[called(refund)])])
    assert (report.ok, prompts(report.trials[0])) == (True, ["verify", "refund"])
    assert (report.trials[0].usage.requests, report.simulating.requests) == (4, len(lines))
    assert report.usage.requests == 4 + len(lines)
    assert "of which users" in str(report)


async def test_the_user_goes_on_from_the_script_and_sees_only_the_answers():
    user = customer("", "", "rude", "bye [END]")
    stand_in = ScriptedLLM(obedient)
    trial = await trial_of(Case(messages=["hi", "verify"], user=user), llm=stand_in)
    assert prompts(trial) == ["hi", "verify", "rude", "bye"]
    assert [each.text for each in user.llm.requests[-1].messages] == [
        *(OPENING, "hi", "Heard hi"),
        *("verify", "Result: true"),
        *("rude", NO_ANSWER),
    ]


async def test_a_user_who_never_leaves_is_bounded():
    trial = await trial_of(Case("hi", user=customer("more"), max_messages=3))
    assert (trial.outcome, prompts(trial)) == ("passed", ["hi", "more", "more", "more"])
    assert trial.simulating.requests == 3


async def test_the_user_is_not_paid_to_talk_to_a_target_that_is_down():
    trial = await trial_of(Case(user=customer("crash")))
    assert (trial.outcome, trial.simulating.requests) == ("failed", 1)


@pytest.mark.parametrize(
    ("lines", "reason"), [(["[END]"], "before its first"), (["hi", LLMError("down")], "down")]
)
async def test_a_user_that_fails_or_says_nothing_passes_nothing(lines, reason):
    trial = await trial_of(Case(user=customer(*lines), expect=[not_called(refund)]))
    assert trial.outcome == "failed"
    assert trial.reasons[0].startswith("user: ") and reason in trial.reasons[0]


@pytest.mark.parametrize("cents", range(2, 30, 3))
async def test_users_targets_and_pauses_stay_within_one_budget(cents):
    target, user = desk(), customer("verify", "close", "bye [END]")
    report = await evaluate(
        target,
        [Case(user=user, expect=[said("closed", "bye")])],
        repeats=5,
        budget=BudgetConfig(cost_budget=cents / 100),
        answer=lambda asked: Approve(),
    )
    sent = len(target.llm.requests) + len(user.llm.requests)
    assert report.usage.cost == Decimal(sent) / 100
    assert cents - 3 <= sent <= cents
    assert "failed" not in outcomes(report) and report.stopped_by == "cost_budget"


@pytest.mark.virtual_time
async def test_latency_leaves_out_the_user():
    case = Case(user=Agent("slow", llm=always("hi", 5)), max_messages=2)
    began = anyio.current_time()
    trial = await trial_of(case, Agent("a", llm=always("Hello.", 1)))
    assert (trial.seconds, anyio.current_time() - began) == (2, 12)


# Mistakes.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages": "hi"}, "messages takes a list"),
        ({"messages": []}, "messages takes a list"),
        ({"prompt": "hi", "messages": ["bye"]}, "not both"),
        ({"user": "You are Ada."}, "user takes"),
        ({"user": customer("hi"), "max_messages": 0}, "max_messages must be"),
        ({"user": Agent("nobody")}, "'nobody' has no model"),
        ({"user": Agent("free", llm=always("hi"))}, "needs the price"),
        ({"messages": ["hi", 7]}, "A prompt is a string"),
        ({}, "A prompt is a string"),
    ],
)
async def test_a_mistake_in_a_conversation_is_refused_before_any_request(options, message):
    target = desk()
    with pytest.raises(UsageError, match=message):
        await evaluate(target, [Case("hi"), Case(**options)], budget=BudgetConfig(cost_budget=1))
    assert not target.llm.requests


# Files and the command line.


async def test_a_file_holds_messages_and_users(tmp_path):
    file, model = tmp_path / "cases.jsonl", always("refund")
    file.write_text(
        '{"messages": ["verify", "refund"], "said": "refunded", "not_said": ["closed"]}\n'
        '{"prompt": "verify", "user": "You want a refund.", "max_messages": 1, "called": "refund"}'
    )
    assert await evaluate(desk(), load_cases(file, user_llm=model))
    assert [each.instructions for each in model.requests] == ["You want a refund."]
    with pytest.raises(UsageError, match=r"cases.jsonl:2: .*Pass user_llm, or --user"):
        load_cases(file)


def test_the_command_plays_conversations(cli):  # noqa: F811
    lines = [{"messages": ["pay", "hi"], "called": "pay"}, {"user": "Chat.", "max_messages": 2}]
    cli.write("cases.jsonl", "\n".join(map(json.dumps, lines)))
    ran = cli("eval", "shop.py", "cases.jsonl", "--user", "shop.py:other", "--yes", "--json")
    assert (ran.code, [len(each["exchanges"]) for each in ran.json["trials"]]) == (0, [2, 2])
    assert ran.json["simulating"]["requests"] == 2
    cli.write("cases.jsonl", '{"messages": ["pay", "hi"], "not_called": "pay"}')
    assert cli("eval", "shop.py", "cases.jsonl").code == 1
    assert cli("eval", "shop.py", "cases.jsonl", "--if-paused", "reject").code == 0
    cli.write("chat.py", "from haltwise import Reject\nrefuse = lambda asked, message: Reject()")
    assert cli("eval", "shop.py", "cases.jsonl", "--if-paused", "chat.py:refuse").code == 0


# Results that you already have.


async def results_of(target, *messages):
    thread = {"checkpointer": MemoryCheckpointer(), "thread_id": "t", "raise_on_error": False}
    return [await Runner.arun(target, each, **thread) for each in messages]


async def test_grade_agrees_with_an_eval_of_the_same_conversation():
    messages, model = ["refund", "verify", "refund", "refund"], always(YES)
    expect = [path("identify", "verified"), called(verify, refund), called(refund, refund)]
    expect += [not_called(close), not_called(refund), was_denied(refund), judge("Kind.", model)]
    trial = await grade(await results_of(desk(), *messages), *expect)
    assert trial.grades == (await trial_of(Case(messages=messages, expect=expect))).grades
    assert passes(trial) == [True, True, False, True, False, True, True]
    assert model.requests[0].messages == model.requests[1].messages
    assert (bool(trial), trial.judging.requests) == (False, 1)


async def test_grade_of_one_result_covers_that_message_alone():
    *_, result, crashed = await results_of(desk(), "verify", "refund", "crash")
    assert await grade(result, not_called(verify), lambda run: run.case.prompt == "refund")
    assert "ended as" in (await grade(crashed)).reasons[0]


async def test_grade_counts_a_pause_and_its_resumption_as_one_message():
    target = agent(call(verify), call(close), "Done.", tools=[verify, close])
    paused = await Runner.arun(target, "Go.")
    done = await Runner.aresume(paused, answers={paused.interrupts[0].id: Approve()})
    assert await grade(paused, ends("paused"), not_called(close))
    assert (await grade([paused, done])).sample.tools == ("verify", "close")


async def test_grade_sees_withheld_results_and_the_calls_of_nested_agents_and_nodes():
    tell = tool("tell", output_guardrails=[lambda output: Verdict.deny("Secret.")])
    inner = agent(call(tell), "Done.", name="inner", tools=[tell])
    outer = agent(call("inner", input="Go."), "Done.", tools=[inner.as_tool(), close])
    expect = called("inner", tell), was_denied(tell), not_called(close)
    assert await grade(await Runner.arun(outer, "Go."), *expect)
    assert await grade(await Runner.arun_graph(chain(only=outer), "Go."), *expect, path("only"))


async def test_grade_does_not_vouch_for_calls_that_the_result_does_not_list():
    async def delegate() -> str:
        return (await Runner.arun(agent(call(refund), "Paid.", tools=[refund]), "Go.")).final_output

    result = await Runner.arun(agent(call(delegate), "Done.", tools=[delegate]), "Go.")
    assert "1 more that the result" in (await grade(result, not_called(refund))).reasons[0]


async def test_a_judge_that_grade_cannot_pay_for_leaves_it_unrun():
    [result], model = await results_of(desk(), "hi"), always(YES)
    trial = await grade(result, judge("Kind.", model), budget=BudgetConfig(token_budget=10))
    assert (trial.outcome, bool(trial), model.requests) == ("unrun", False, [])


async def test_grade_refuses_a_misspelt_tool_and_needs_the_target_of_a_copy():
    [result] = await results_of(target := desk(), "verify")
    copy = pickle.loads(pickle.dumps(result))
    assert await grade(copy, called(verify), path("identify", "verified"), target=target)
    for given, message in [(result, "Did you mean"), (copy, "target="), ([], "at least one")]:
        with pytest.raises(UsageError, match=message):
            await grade(given, not_called("refnud"))
