"""The kit on judges, `PROMPT` rows, confirmations, summaries, retries and nodes that remember."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from pydantic import BaseModel

from haltwise import (
    DONE,
    HUMAN,
    OK,
    PROMPT,
    REPLY,
    USER,
    Agent,
    Approve,
    BudgetConfig,
    Graph,
    HistoryWindow,
    Judge,
    LLMConfig,
    MemoryCheckpointer,
    Node,
    Row,
    Runner,
    State,
    Verdict,
    approved,
    function_tool,
    guarded,
)
from haltwise.engine.core import answers, aside
from haltwise.engine.core.agent import AgentMachine
from haltwise.engine.core.asking import ask
from haltwise.engine.core.batch import Batch
from haltwise.engine.core.dialogue import Dialogue
from haltwise.engine.core.frame import Frame
from haltwise.engine.core.gate import Gate
from haltwise.engine.core.machine import Machine
from haltwise.engine.core.permit import Permit
from haltwise.engine.core.requester import Requester
from haltwise.engine.effects import Raised, Returned
from haltwise.engine.run import Run
from haltwise.testing import (
    Recorder,
    Replayer,
    ScriptedLLM,
    Step,
    assert_terminates,
    call,
    fuzz,
    strategies,
)
from haltwise.testing.watch import (
    AUTHORITY,
    FULL_RESULT,
    GUARDRAILS,
    HALTS,
    NO_HIDDEN_TOKENS,
    POLICIES,
    REMEMBERS,
    RESUMING,
)
from tests.haltwise.kit_planting import fault, wrap
from tests.haltwise.test_kit_targets import look, model, never, polite, small

STORED, STARTS = Step("run", "is stored"), Step("run", "starts")


class Opinion(BaseModel):
    topic: str


def is_about_orders(opinion):
    return Verdict.allow() if opinion.topic == "orders" else Verdict.trip("Off topic.")


def is_kind(said):
    return Verdict.allow() if said == "kind" else Verdict.deny("Be kind.")


def pay(amount: int) -> str:
    never()


async def looked_up(ctx):
    never()


def till(**options):
    return Agent("till", llm=model(), tools=[function_tool(pay, **options)])


# A model of theirs fails the test if it is reached.
topic = Judge(Agent("topic", llm=model(), output_type=Opinion), is_about_orders)
tone = Judge(Agent("tone", llm=model()), is_kind)
WINDOW = LLMConfig(history_window=HistoryWindow(max_turns=2, summarize=Agent("recap", llm=model())))

support = Agent(
    "support",
    llm=model(),
    llm_config=WINDOW,
    instructions=looked_up,
    input_guardrails=[polite, topic],
    output_guardrails=[tone],
    states=[
        State("greet", tools=[look]),
        State("sell", tools=[function_tool(pay, requires_approval=USER, input_guardrails=[tone])]),
    ],
    table=[
        Row("greet", PROMPT, "sell", when=lambda text: "buy" in text),
        Row("sell", pay, "greet"),
    ],
)
chat = Graph(
    "chat",
    nodes={"support": Node(support, remember=True)},
    table=[Row("support", OK, "support", limit=1), Row("support", OK, DONE)],
    output_guardrails=[topic],
)


@pytest.mark.parametrize("target", [support, chat], ids=repr)
@pytest.mark.parametrize("budget", [None, BudgetConfig(token_budget=9000, time_budget=90)])
def test_the_engine_keeps_every_promise(target, budget):
    report = assert_terminates(target, rules=[guarded(pay, tone)], runs=25, budget=budget)
    assert len(report.endings) >= 5


def test_runs_get_past_judges_and_take_prompt_rows_with_no_help():
    report = assert_terminates(support, rules=[guarded(pay, tone)], runs=60, seed=3, every_row=True)
    assert report.endings["completed"] and report.tools_never_started == ()


@settings(max_examples=10)
@given(strategies.runs(support, max_turns=3))
def test_generated_runs_are_a_strategy(result):
    assert result.usage.turns <= 3


@settings(max_examples=10)
@given(strategies.hostile_llms())
def test_a_hostile_model_stands_in_for_a_judge_too(llm):
    Runner.run(Agent("a", input_guardrails=[topic]), "Hi", llm=llm, raise_on_error=False)
    assert llm.requests[0].agent == "topic"


@pytest.mark.parametrize("key", [topic, topic.agent, "topic"])
def test_given_answers_decide_a_judge(key):
    agent = Agent("a", input_guardrails=[topic])
    report = assert_terminates(agent, runs=20, results={key: [Opinion(topic="cats")]})
    assert report.endings["InputGuardrailTripwireTriggered"] and "completed" not in report.endings


def test_a_confirmation_is_no_approval():
    assert not fuzz(till(requires_approval=USER), rules=[approved(pay)]).ok


ASKS, PAID = Step("till", "says", [call(pay, amount=9)]), Step("pay", "returns", "Paid.")
BYE = Step("till", "says", "Bye.")


@pytest.mark.parametrize(
    ("approver", "steps", "endings", "paid"),
    [
        (USER, [Step("pay", "is confirmed", "Go on.")], ["completed"], ['{"amount":9}']),
        (True, [Step("pay", "is confirmed", "Go on.")], ["cancelled"], []),
        (True, [Step("pay", "is approved", {"amount": 3})], ["completed"], ['{"amount":3}']),
        (USER, [Step("run", "is superseded"), STARTS], ["cancelled", "completed"], []),
    ],
)
def test_a_script_decides_a_pause(approver, steps, endings, paid):
    seen, script = [], [STORED, ASKS, *steps, PAID, BYE]
    assert_terminates(till(requires_approval=approver), script=script, invariants=[seen.append])
    items = (item for result in seen for item in result.new_items)
    assert [each.status for each in seen] == endings
    assert [i.call.arguments for i in items if getattr(i, "status", "") == "ok"] == paid


def test_a_script_retries_a_prompt():
    script = [STORED, ASKS, PAID, Step("till", "fails", "auth"), Step("run", "is retried"), BYE]
    assert assert_terminates(till(), script=script).endings == {"LLMError": 1, "completed": 1}


def test_a_retry_does_not_fit_if_a_judge_was_still_under_way():
    agent = Agent("a", input_guardrails=[replace(tone, run_in_parallel=True)])
    steps = [Step("a", "fails", "auth"), Step("tone", "says", "kind"), Step("run", "is retried")]
    assert assert_terminates(agent, script=[STORED, *steps]).endings == {"LLMError": 1}


def test_async_instructions_run_only_if_they_are_real():
    ran = []

    async def of_today(ctx):
        ran.append(ctx.state)
        return "Be brief."

    agent = Agent("a", instructions=of_today)
    assert assert_terminates(agent, runs=10).endings["completed"] and not ran
    assert assert_terminates(agent, runs=10, real=[of_today]).endings["completed"] and ran


def test_instructions_that_a_step_makes_fail_are_not_blamed_on_their_code():
    agent = Agent("a", instructions=looked_up)
    report = assert_terminates(agent, runs=10, results={looked_up: [KeyError("tenant")]})
    assert report.endings["CallbackError"] and "completed" not in report.endings


def test_a_recording_replays_a_judge_a_summary_and_a_confirmation(tmp_path):
    def pay(amount: int) -> str:
        return "Done."

    def converse(make, llm):
        recap, judge = Agent("recap", llm=make("So far.")), Agent("tone", llm=make("kind"))
        agent = Agent(
            "till",
            llm=make("Hello.", "Yes?", call(pay, amount=9), "Paid."),
            llm_config=LLMConfig(history_window=HistoryWindow(max_turns=1, summarize=recap)),
            tools=[function_tool(pay, requires_approval=USER)],
            input_guardrails=[Judge(judge, is_kind)],
        )
        options = {"checkpointer": MemoryCheckpointer(), "thread_id": "t", "llm": llm}
        said = ("Hi", "One thing", "Pay 9", "Yes")
        results = [Runner.run(agent, s, if_paused=lambda *_: Approve(), **options) for s in said]
        return [(each.final_output, [e.path[-1] for e in each.ledger]) for each in results]

    path = tmp_path / "chat.jsonl"
    recorded = converse(lambda *replies: ScriptedLLM(replies * 9), Recorder(path))
    assert recorded[-1][0] == "Paid." and {"recap", "tone"} < set(recorded[-1][1])
    assert converse(lambda *_: ScriptedLLM(never), Replayer(path)) == recorded


# Faults in judges.

screened = Agent("screened", input_guardrails=[topic])


@fault(GUARDRAILS, screened)
def test_caught_when_a_judges_verdict_is_not_heeded(patch):
    patch.setattr(aside._JudgeMachine, "_verdict_on", lambda *_: Returned(Verdict.allow()))


@fault(GUARDRAILS, till(input_guardrails=[topic]))
def test_caught_when_a_judge_that_fails_allows(patch):
    def verdict(original, gate, place, outcome):
        original(gate, place, Returned(Verdict.allow()) if isinstance(outcome, Raised) else outcome)

    wrap(patch, Gate, "_verdict", verdict)


@fault(FULL_RESULT, screened)
def test_caught_when_a_judge_spends_the_runs_turns(patch):
    patch.setattr(aside.AsideMachine, "pay_for", AgentMachine.pay_for)


@fault(HALTS, screened)
def test_caught_when_a_judge_is_asked_without_end(patch):
    wrap(patch, aside.AsideMachine, "__init__", lambda init, *given: init(*given[:-1], 99))


@fault(GUARDRAILS, Agent("screened", output_guardrails=[tone]))
def test_caught_when_a_judges_text_is_streamed(patch):
    patch.setattr(aside.Aside, "listen", lambda frame, sinks, _: Frame.listen(frame, sinks, sinks))
    patch.setattr(aside.Aside, "holds_text", False)


# Faults in PROMPT rows.

routed = Agent(
    "routed",
    input_guardrails=[polite],
    states=[State("first"), State("second")],
    table=[Row("first", PROMPT, "second"), Row("second", REPLY, "first", limit=1)],
)


@fault(AUTHORITY, routed)
def test_caught_when_a_prompt_is_no_event(patch):
    patch.setattr(AgentMachine, "_hears_prompt", lambda machine: False)


@fault(GUARDRAILS, routed)
def test_caught_when_a_prompt_takes_its_row_ahead_of_the_guardrails(patch):
    def guardrail_in(machine, *_):
        machine._prompt_is_due = True
        machine.begin_prompt("passed")

    patch.setattr(AgentMachine, "guardrail_in", guardrail_in)


# Faults at a pause.

confirming = Agent(
    "till", input_guardrails=[polite], tools=[function_tool(pay, requires_approval=USER)]
)


@fault(GUARDRAILS, confirming)
def test_caught_when_no_confirmation_is_asked_for(patch):
    patch.setattr(Permit, "_who_must_approve", lambda call: False)


@fault(GUARDRAILS, till(requires_approval=True))
def test_caught_when_a_message_gives_another_humans_approval(patch):
    patch.setattr(answers, "_may", lambda *_: True)


@fault(POLICIES, till(needs={"amount": HUMAN}))
def test_caught_when_a_message_meets_a_need_for_a_human(patch):
    patch.setattr(answers, "_may", lambda *_: True)


@fault(GUARDRAILS, confirming)
def test_caught_when_a_confirming_message_skips_the_guardrails(patch):
    patch.setattr(f"{ask.__module__}._checks", lambda *_: iter(()))


@fault(GUARDRAILS, confirming)
def test_caught_when_a_superseded_prompt_goes_on(patch):
    patch.setattr(Run, "close_with", Run.answer)


@fault(GUARDRAILS, till(requires_approval=True))
def test_caught_when_a_correction_is_ignored(patch):
    wrap(patch, Batch, "_correct", lambda correct, batch, run, _: correct(batch, run, run.call))


@fault(GUARDRAILS, till(requires_approval=True, input_guardrails=[small]))
def test_caught_when_a_correction_skips_the_guardrails(patch):
    wrap(patch, Permit, "_screen", lambda s, run: run.proceed() if run.approved_by else s(run))


@fault(POLICIES, till(requires_approval=True, max_total={"amount": 5}))
def test_caught_when_a_correction_skips_the_policy(patch):
    wrap(patch, Permit, "_rule", lambda rule, run, e: None if run.approved_by else rule(run, e))


# Faults in what a request holds.

summarising = Agent("summarising", llm_config=WINDOW, tools=[look])


@fault(REMEMBERS, summarising)
def test_caught_when_a_summary_is_not_sent(patch):
    wrap(patch, Dialogue, "summarised", lambda keep, dialogue, end, _: keep(dialogue, end, ""))


@fault(REMEMBERS, summarising)
def test_caught_when_a_summariser_that_fails_loses_messages(patch):
    def summarised(original, machine, end, then, frame):
        machine.dialogue.summarised(end, "")
        original(machine, end, then, frame)

    wrap(patch, Requester, "_summarised", summarised)


def twice(agent):
    rows = [Row("a", OK, "a", limit=1), Row("a", OK, DONE)]
    return Graph("twice", nodes={"a": Node(agent, remember=True)}, table=rows)


@fault(REMEMBERS, twice(Agent("a")))
def test_caught_when_a_node_forgets_its_history(patch):
    wrap(patch, Dialogue, "carried", lambda past, dialogue: past(dialogue)._replace(messages=[]))


@fault(AUTHORITY, twice(Agent("a", states=[State("new", next_prompt="known"), State("known")])))
def test_caught_when_a_node_forgets_its_state(patch):
    wrap(patch, Machine, "carried", lambda carry, machine: replace(carry(machine), states={}))


@fault(NO_HIDDEN_TOKENS, Agent("a", instructions=looked_up, tools=[look]))
def test_caught_when_async_instructions_are_asked_for_only_once(patch):
    patch.setattr(Requester, "lacks_instructions", property(lambda machine: not machine._awaited))


@fault(RESUMING, till())
def test_caught_when_a_retry_sends_the_message_twice(patch):
    def retry(original, run, finished):
        run.machine.dialogue.extend(run.messages)
        original(run, finished)

    wrap(patch, Run, "retry", retry)
