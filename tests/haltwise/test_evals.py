"""Running cases, grading them, and holding one budget over all of it."""

import json
import random
from decimal import Decimal
from types import SimpleNamespace

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from haltwise import (
    DONE,
    OK,
    Agent,
    Approve,
    BudgetConfig,
    Graph,
    GuardrailError,
    InputGuardrailTripwireTriggered,
    LLMConfig,
    LLMError,
    MemoryCheckpointer,
    Price,
    Reject,
    Row,
    Runner,
    State,
    Swarm,
    TokenUsage,
    UsageError,
    Verdict,
    function_tool,
)
from haltwise.evals import (
    Case,
    EvalReport,
    Grade,
    Rate,
    Trial,
    called,
    contains,
    ends,
    evaluate,
    exact,
    judge,
    not_called,
    path,
)
from haltwise.testing import ScriptedLLM, call
from tests.engine.generate import World, delays, specs
from tests.engine.kit import act, agent, always, chain, node, on_virtual_time, tool

pytestmark = pytest.mark.anyio

YES, NO = '{"reason": "kind", "passed": true}', '{"reason": "rude", "passed": false}'
BILL = {"usage": TokenUsage(900, 100), "price": Price(input=10, output=10)}  # A cent a request.
CAP = LLMConfig(max_output_tokens=100)


def echo(**options):
    return Agent("echo", llm=ScriptedLLM(lambda request: request.messages[0].text), **options)


def desk(*script):
    return agent(
        *script,
        states=[
            State("identify", tools=[tool("verify")]),
            State("verified", tools=[tool("look"), tool("refund")]),
            State("refunded"),
        ],
        table=[Row("identify", "verify", "verified"), Row("verified", "refund", "refunded")],
    )


def many(count):
    return [Case(f"case {n}") for n in range(count)]


def outcomes(report):
    return [trial.outcome for trial in report.trials]


async def verdicts(target, *expect, prompt="Go."):
    """Each evaluator's own verdict on one run."""
    (trial,) = (await evaluate(target, [Case(prompt, expect)])).trials
    return [grade.passed for _, grade in trial.grades[-len(expect) :]]


# Evaluators.


async def test_exact_ignores_only_surrounding_space_and_how_accents_are_encoded():
    expect = exact("café"), exact("Café"), exact("caf")
    assert await verdicts(echo(), *expect, prompt=" cafe\u0301\n") == [True, False, False]


async def test_exact_compares_a_typed_output_with_its_json_form():
    class Receipt(BaseModel):
        amount: float

    expect = exact({"amount": 42}), exact(Receipt(amount=42)), exact({"amount": 41})
    target = agent('{"amount": 42.0}', output_type=Receipt)
    assert await verdicts(target, *expect) == [True, True, False]


async def test_exact_tells_true_from_one():
    target = agent('{"value": [1, false]}', output_type=list[int | bool])
    expect = exact([1, False]), exact([True, False]), exact([1, 0])
    assert await verdicts(target, *expect) == [True, False, False]


async def test_a_function_is_called_under_whatever_name_its_tool_has():
    def refund() -> str:
        return "refunded"

    target = agent(call("pay_back"), "Done.", tools=[function_tool(refund, name="pay_back")])
    assert await verdicts(target, not_called(refund), called(refund)) == [False, True]


def test_a_rate_is_exact_where_floats_would_fall_short():
    passes = {"a": 1, "b": 7}
    trials = [
        Trial(Case("Go.", name=name), repeat, "passed" if repeat < passes[name] else "failed")
        for name in passes
        for repeat in range(10)
    ]
    assert Rate.of(trials).rate == 0.4


async def test_a_failed_run_does_not_pass_for_one_whose_output_is_none():
    assert await verdicts(agent(LLMError("down")), exact(None), contains("null")) == [False, False]


async def test_contains_needs_every_text_in_any_case():
    expect = contains("ÉTÉ", "sun"), contains("sun", "rain")
    assert await verdicts(echo(), *expect, prompt="Sun in e\u0301té") == [True, False]


async def test_path_and_tools_follow_what_ran_and_not_what_the_model_asked_for():
    hasty = desk(call("refund"), call("verify"), call("look"), "Refunded!")
    assert (
        await verdicts(
            hasty,
            path("identify", "verified"),
            called("verify", "look"),
            not_called("refund"),
            path("identify", "verified", "refunded"),
            called("look", "verify"),
            called("look", "look"),
            not_called("refund", "look"),
        )
        == [True] * 3 + [False] * 4
    )


async def test_a_path_names_the_agents_of_a_handoff_a_graphs_nodes_and_a_swarms_members():
    billing = agent("Paid.", "Paid.", name="billing")
    triage = agent(call("transfer_to_billing"), name="triage", handoffs=[billing])
    assert await verdicts(triage, path("triage", "billing")) == [True]
    assert await verdicts(Swarm("s", members=[triage, billing]), path("triage", "billing")) == [
        True
    ]
    loop = Graph(
        "g",
        nodes={"draft": node(), "check": desk("Fine.")},
        table=[
            Row("draft", OK, "check"),
            Row("check", OK, "draft", limit=1),
            Row("check", OK, DONE),
        ],
    )
    assert await verdicts(loop, path("draft", "check", "draft", "check")) == [True]


async def test_tools_count_inside_runs_that_a_tool_starts():
    pay = tool("pay")

    async def delegate() -> str:
        return (await Runner.arun(agent(call(pay), "Paid.", tools=[pay]), "Pay.")).final_output

    outer = agent(call(delegate), "Done.", tools=[delegate])
    assert await verdicts(outer, not_called(pay), called("delegate", pay)) == [False, True]


async def test_a_function_may_be_sync_or_async_and_fails_the_trial_unless_it_says_yes():
    async def explains(run):
        return Grade(run.text == run.case.data, "differs")

    def crashes(run):
        raise KeyError("x")

    case = Case("a", [lambda run: True, explains, crashes, lambda run: "yes"], data="b")
    (trial,) = (await evaluate(echo(), [case])).trials
    assert trial.outcome == "failed"
    assert trial.reasons == [
        "explains: differs",
        "crashes: raised KeyError: 'x'",
        "<lambda>: gave str. Return True, False or a Grade.",
    ]


async def test_a_judge_gets_the_rubric_and_the_exchange_and_keeps_its_own_model():
    model = ScriptedLLM(lambda request: YES if "Gladly" in request.messages[0].text else NO)
    stand_in = ScriptedLLM(["Gladly.", "Go away."])
    expect = [judge("It is polite.", model)]
    report = await evaluate(echo(), many(2), expect=expect, llm=stand_in, concurrency=1)
    assert [trial.reasons for trial in report.trials] == [[], ["judge('It is polite.'): rude"]]
    assert model.requests[0].instructions.endswith("It is polite.")
    assert json.loads(model.requests[0].messages[0].text) == {
        "prompt": "case 0",
        "answer": "Gladly.",
    }
    assert (report.usage.requests, report.judging.requests) == (4, 2)


async def test_a_judge_that_fails_or_has_no_answer_to_read_passes_nothing():
    model = ScriptedLLM([LLMError("down")])
    assert await verdicts(agent(LLMError("down")), judge("Good.", model)) == [False]
    assert not model.requests
    assert await verdicts(echo(), judge("Good.", model)) == [False]


# Cases are separate.


async def test_a_trip_is_the_outcome_of_its_own_case_alone():
    async def polite(prompt):
        return Verdict.trip("rude") if "rude" in prompt else Verdict.allow()

    cases = [
        Case("rude"),
        Case("rude", [ends(InputGuardrailTripwireTriggered)]),
        Case("rude", [ends(GuardrailError, "completed")]),
        Case("kind", [ends("InputGuardrailTripwireTriggered")]),
        Case("kind"),
    ]
    budget = BudgetConfig(token_budget=100_000)
    report = await evaluate(echo(input_guardrails=[polite]), cases, budget=budget, concurrency=5)
    assert outcomes(report) == ["failed", "passed", "failed", "failed", "passed"]
    assert "ended as InputGuardrailTripwireTriggered" in report.trials[0].reasons[0]


@pytest.mark.parametrize(
    ("answer", "status", "tools"),
    [
        (None, "paused", ()),
        (lambda _: Approve(), "completed", ("pay",)),
        (lambda _: Reject(), "completed", ()),
    ],
)
async def test_a_pause_ends_the_run_unless_someone_stands_in_for_the_human(answer, status, tools):
    payer = agent(call("pay"), "Done.", tools=[tool("pay", requires_approval=True)])
    (trial,) = (await evaluate(payer, many(1), answer=answer)).trials
    assert (trial.sample.result.status, trial.sample.tools) == (status, tools)
    assert (trial.outcome, trial.usage.turns) == (("passed", 2) if answer else ("failed", 1))


async def test_each_repeat_gets_its_own_copy_of_a_cases_context():
    async def pay(ctx):
        ctx.context.append("paid")

    case = Case("Pay.", [lambda run: run.context == ["paid"]], context=[])
    report = await evaluate(agent(call(pay), "Done.", tools=[pay]), [case], repeats=3)
    assert outcomes(report) == ["passed"] * 3
    assert case.context == []


@pytest.mark.virtual_time
async def test_no_more_than_concurrency_run_at_once_and_trials_keep_their_order():
    delays, heard = iter([9, 1, 1, 1, 1, 1]), []
    slow = Agent("slow", llm=ScriptedLLM(lambda _: act("Done.", next(delays))))
    began = anyio.current_time()
    report = await evaluate(slow, many(3), repeats=2, concurrency=2, on_trial=heard.append)
    assert [(t.case.name, t.repeat) for t in report.trials] == [
        (name, repeat) for repeat in (1, 2) for name in "123"
    ]
    assert len(heard) == 6
    assert heard[-1].seconds == anyio.current_time() - began == 9
    assert report.latency == {"p50": 1, "p95": 9, "max": 9}
    began = anyio.current_time()
    await evaluate(Agent("a", llm=always("Done.", 1)), many(7), concurrency=3)
    assert anyio.current_time() - began == 3


# The budget.


@pytest.mark.virtual_time
@pytest.mark.parametrize("concurrency", [1, 3, 40])
@pytest.mark.parametrize(
    "budget", [BudgetConfig(cost_budget=0.305), BudgetConfig(token_budget=30_500)]
)
async def test_runs_and_judges_together_stay_within_one_budget(budget, concurrency):
    dice = random.Random(concurrency)

    def worker(request):
        return act(call("work") if request.turn == 1 else "Done.", dice.random())

    model, grader = ScriptedLLM(worker, **BILL), always(YES, 0.5, **BILL)
    target = Agent("a", llm=model, llm_config=CAP, tools=[tool("work")])
    expect, heard = [judge("Good.", grader, llm_config=CAP)], []
    report = await evaluate(
        target,
        many(40),
        expect=expect,
        budget=budget,
        concurrency=concurrency,
        on_trial=heard.append,
    )
    sent = len(model.requests) + len(grader.requests)
    assert 28 <= sent <= 30
    assert (report.usage.cost, report.usage.total_tokens) == (Decimal(sent) / 100, sent * 1000)
    assert report.stopped_by == ("cost_budget" if budget.cost_budget else "token_budget")
    assert report.total.passed == report.total.runs == len(grader.requests)
    assert report.total.unrun == 40 - report.total.runs
    assert len(heard) == 40
    assert not report.ok


@pytest.mark.virtual_time
async def test_a_run_that_does_not_fit_beside_the_others_waits_and_is_not_dropped():
    model = always("Done.", 1, usage=TokenUsage(10, 5))
    began = anyio.current_time()
    budget = BudgetConfig(token_budget=6000)  # One reservation, with the default output cap.
    report = await evaluate(Agent("a", llm=model), many(8), budget=budget, concurrency=8)
    assert (report.ok, report.stopped_by, anyio.current_time() - began) == (True, None, 8)


@pytest.mark.parametrize("sync", [False, True])
async def test_a_run_that_your_own_evaluator_starts_is_on_the_budget(sync):
    grader = agent("Fine.")

    def blocking(run):
        return Runner.run(grader, run.text, raise_on_error=False).final_output == "Fine."

    async def awaiting(run):
        return (await Runner.arun(grader, run.text)).final_output == "Fine."

    expect, budget = [blocking if sync else awaiting], BudgetConfig(turn_budget=5)
    report = await evaluate(echo(), many(4), expect=expect, budget=budget, concurrency=1)
    assert outcomes(report) == ["passed", "passed", "unrun", "unrun"]
    assert (report.usage.turns, report.judging.turns) == (5, 2)


async def test_an_evaluator_cannot_reach_a_model_around_the_ledger():
    model = ScriptedLLM(["x"])

    async def direct(run):
        return bool(await model.acomplete(None))

    async def stored(run):
        return bool(
            await Runner.arun(Agent("a", llm=model), "x", checkpointer=MemoryCheckpointer())
        )

    assert await verdicts(echo(), direct, stored) == [False, False]
    assert not model.requests


async def test_the_sets_limit_inside_a_nested_run_leaves_the_case_unrun_even_if_it_is_caught():
    async def careless(prompt):
        await Runner.arun(agent("Hi."), prompt, raise_on_error=False)
        return "carried on"

    budget = BudgetConfig(turn_budget=1)
    report = await evaluate(chain(only=careless), many(2), budget=budget, concurrency=1)
    assert outcomes(report) == ["passed", "unrun"]


async def test_a_cases_own_limits_fail_it_and_repeats_are_not_counted_across_cases():
    looping = Agent("a", llm=always(call("work")), tools=[tool("work")])
    for limits in ({"max_turns": 2}, {"case_budget": BudgetConfig(turn_budget=2)}):
        report = await evaluate(looping, many(2), budget=BudgetConfig(turn_budget=9), **limits)
        assert (outcomes(report), report.usage.turns) == (["failed"] * 2, 4)
    report = await evaluate(looping, many(3), budget=BudgetConfig(repeat_budget=1))
    assert [trial.usage.tool_calls for trial in report.trials] == [2, 2, 2]


@pytest.mark.virtual_time
async def test_the_sets_time_runs_out_at_once_and_the_request_in_flight_is_charged():
    began, budget = anyio.current_time(), BudgetConfig(time_budget=5)
    report = await evaluate(Agent("a", llm=always("Hi.", 2)), many(5), budget=budget, concurrency=1)
    assert outcomes(report) == ["passed"] * 2 + ["unrun"] * 3
    assert (anyio.current_time() - began, report.stopped_by) == (5, "time_budget")
    assert (report.usage.requests, report.usage.estimated) == (3, True)


@given(specs(approvals=True), delays(), st.integers(500, 20_000), st.integers(1, 6))
def test_an_eval_of_any_machine_ends_within_its_budget(spec, waits, tokens, concurrency):
    async def main():
        target, budget = World(spec, waits).target, BudgetConfig(token_budget=tokens)
        with anyio.fail_after(10**6):
            return await evaluate(target, many(6), budget=budget, concurrency=concurrency)

    report = on_virtual_time(main)
    assert report.usage.total_tokens <= tokens
    assert bool(report.total.unrun) == (report.stopped_by == "token_budget")


# Mistakes.


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ([], {}, "at least one case"),
        (["Hello"], {}, "takes Case objects"),
        ([Case("a", name="x"), Case("b", name="x")], {}, "two cases named 'x'"),
        ([Case("a"), Case({"q": 1})], {}, "The case '2': A prompt is a string"),
        ([Case("a"), Case("b", [not_called("refnud")])], {}, "Did you mean 'refund'"),
        (many(1), {"repeats": 0}, "repeats must be"),
        (many(1), {"concurrency": 0}, "concurrency must be"),
        (many(1), {"budget": 5}, "takes a BudgetConfig"),
        (many(1), {"expect": ["Hello"]}, "expect takes evaluators"),
        (
            [Case("a"), Case("b", [judge("Good.", always(YES))])],
            {"budget": BudgetConfig(cost_budget=1)},
            "needs the price of .* 'judge'",
        ),
    ],
)
async def test_a_mistake_is_refused_before_any_request(cases, options, message):
    model = always("Hi.", **BILL)
    with pytest.raises(UsageError, match=message):
        await evaluate(desk(), cases, llm=model, **options)
    assert not model.requests


@pytest.mark.parametrize(
    "make", [contains, path, called, not_called, ends, lambda: contains(""), lambda: ends("done")]
)
def test_an_evaluator_that_could_not_fail_is_refused(make):
    with pytest.raises(UsageError):
        make()


async def test_an_eval_inside_a_run_is_refused():
    @function_tool
    async def nested() -> str:
        return str(await evaluate(echo(), many(1)))

    result = await Runner.arun(agent(call(nested), tools=[nested]), "Go.", raise_on_error=False)
    assert "cannot be part of a run" in str(result.error)


async def test_a_failing_callback_rises_as_it_is():
    async def crash(trial):
        raise KeyError("x")

    with pytest.raises(KeyError):
        await evaluate(echo(), many(3), on_trial=crash)


# The report.


def trials(*passes_by_case):
    return [
        Trial(Case("p", name=str(name)), repeat, "passed" if passed else "failed")
        for name, passes in enumerate(passes_by_case)
        for repeat, passed in enumerate(passes, 1)
    ]


def test_the_interval_is_wilsons_and_repeats_do_not_narrow_it():
    once, often = (Rate.of(trials(*[[1] * n] * 8, *[[0] * n] * 2)) for n in (1, 50))
    assert once.interval == often.interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert Rate.of(trials(*[[0]] * 20)).interval == (0, pytest.approx(0.1611, abs=1e-4))


def test_a_case_weighs_the_same_however_many_of_its_repeats_ran():
    assert Rate.of(trials([1, 1, 1], [0])).rate == 0.5


def test_the_interval_covers_the_true_rate_when_repeats_of_a_case_mostly_agree():
    dice, covered = random.Random(0), 0
    for _ in range(300):
        chances = [dice.betavariate(0.14, 0.06) for _ in range(20)]  # Their mean is 0.7.
        low, high = Rate.of(
            trials(*([dice.random() < p for _ in range(5)] for p in chances))
        ).interval
        covered += low <= 0.7 <= high
    assert covered >= 0.95 * 300


def test_a_report_with_nothing_graded_has_no_rate_and_is_not_ok():
    report = EvalReport("a", [Trial(Case("p", name="1"), 1, "unrun")], "cost_budget")
    assert (report.total.rate, report.latency, bool(report)) == (None, {}, False)
    assert "cost_budget left 1 unrun" in str(report)
    assert not EvalReport("a", []).ok


@pytest.mark.virtual_time
async def test_the_table_and_the_json_give_the_same_figures_and_no_text_steers_a_terminal():
    cases = [
        Case("a", [contains("hi")], group="easy"),
        Case("b", [exact("Bye")], name="b\x1b[2J", group="hard"),
        Case("c", group="hard"),
    ]
    target, budget = Agent("a", llm=always("Hi\x07", 2, **BILL)), BudgetConfig(turn_budget=2)
    report = await evaluate(target, cases, budget=budget, concurrency=1)
    assert str(report).splitlines() == [
        "a      cases  passed  unrun  rate    95% interval",
        "easy   1      1/1     0      100.0%  20.7% to 100.0%",
        "hard   1      0/1     1      0.0%    0.0% to 79.3%",
        "total  2      1/2     1      50.0%   9.5% to 90.5%",
        "",
        "Spent: $0.02 and 2,000 tokens in 2 requests",
        "Latency: p50 2.00 s, p95 2.00 s, max 2.00 s",
        "turn_budget left 1 unrun, which no rate counts.",
        r"Failed b\x1b[2J: exact('Bye'): got 'Hi\x07'",
    ]
    data = json.loads(json.dumps(report.to_json()))
    assert (data["total"]["rate"], data["groups"]["hard"]["unrun"]) == (0.5, 1)
    assert (data["usage"]["cost"], data["latency"]["p95"]) == ("0.02", 2)
    assert [trial["outcome"] for trial in data["trials"]] == ["passed", "failed", "unrun"]
    assert data["trials"][1]["output"] == "Hi\x07"


async def test_exact_compares_any_output_in_its_json_form():
    nodes = {"make": lambda _: SimpleNamespace(total=5, raw=b"\xff")}
    maker = Graph("maker", nodes=nodes, table=[Row("make", OK, DONE)])
    cases = [Case("Go.", [exact({"total": total, "raw": "\\xff"})]) for total in (5, 6)]
    assert outcomes(await evaluate(maker, cases)) == ["passed", "failed"]
