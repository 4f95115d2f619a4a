"""Definitions that use every feature between them, and that the kit finds nothing wrong with."""

from typing import Literal

import pytest
from pydantic import BaseModel

from examples.refund_desk import desk, is_known, refund, verify
from haltwise import (
    DONE,
    ERROR,
    EXHAUSTED,
    OK,
    REPLY,
    Agent,
    BudgetConfig,
    FallbackLLM,
    Graph,
    Guardrail,
    Handoff,
    HandoffConfig,
    HumanInput,
    LLMConfig,
    Map,
    Node,
    Parallel,
    Price,
    Row,
    State,
    Swarm,
    SwarmConfig,
    TextMentioned,
    Verdict,
    at_most,
    before,
    failed,
    function_tool,
    rejected,
)
from haltwise.testing import ScriptedLLM, assert_terminates


def never(*_):
    pytest.fail("The kit ran real code.")


def model(**price):
    return ScriptedLLM(never, price=Price(**{"input": 2, "output": 8, **price}))


class Review(BaseModel):
    verdict: Literal["ship", "redo"]
    score: int


def polite(text) -> Verdict:
    never()


def on_topic(text) -> Verdict:
    never()


def no_secrets(value) -> Verdict:
    never()


def small(use) -> Verdict:
    never()


def look(query: str) -> str:
    never()


def count(query: str) -> int:
    never()


@function_tool(requires_approval=True, input_guardrails=[small], timeout=5, max_calls=2)
def pay(amount: float) -> str:
    never()


@function_tool(max_retries=1, output_guardrails=[no_secrets], idempotent=True, timeout=2)
def fetch(url: str) -> dict[str, int]:
    never()


def split(text: str) -> list[str]:
    never()


def measure(text: str) -> int:
    never()


def publish(value) -> str:
    never()


def noted(_):
    never()


plain = Agent("plain", llm=model(), tools=[look, count])
expert = Agent(
    "expert",
    llm=model(),
    tools=[fetch],
    input_guardrails=[on_topic],
    handoffs=[lambda: shop],
)
shop = Agent(
    "shop",
    llm=FallbackLLM(model(), model(input=5)),
    llm_config=LLMConfig(num_retries=1, timeout=20, max_output_tokens=200),
    instructions="Sell.",
    input_guardrails=[Guardrail(polite, run_in_parallel=True)],
    output_guardrails=[no_secrets],
    tools=[look],
    states=[
        State(
            "browse",
            tools=[count, fetch, plain.as_tool(max_turns=2, timeout=30)],
            handoffs=[Handoff(expert, on_handoff=noted, config=HandoffConfig("continue"))],
            max_turns=3,
        ),
        State("checkout", instructions="Charge.", tools=[pay], can_reply=False, max_turns=2),
        State("thanks", next_prompt="browse"),
    ],
    table=[
        Row("browse", count, "checkout", when=lambda found: found > 3),
        Row("browse", REPLY, "checkout", limit=1),
        Row("browse", EXHAUSTED, "thanks"),
        Row("checkout", pay, DONE),
        Row("checkout", failed(pay), "browse", limit=1),
        Row("checkout", rejected(pay), "thanks"),
        Row("checkout", EXHAUSTED, expert),
    ],
)
critic = Agent("critic", llm=model(), output_type=Review)
panel = Swarm(
    "panel",
    members=[Agent("ann", llm=model(), tools=[pay]), Agent("bob", llm=model(), tools=[look])],
    policy="round_robin",
    until=TextMentioned("AGREED"),
    config=SwarmConfig(max_handoffs=4, max_turns=12),
    output_guardrails=[no_secrets],
)
relay = Swarm(
    "relay",
    members=[Agent("cy", llm=model(), input_guardrails=[polite]), Agent("di", llm=model())],
    config=SwarmConfig(max_handoffs=3),
)
press = Graph(
    "press",
    input_guardrails=[polite, on_topic],
    output_guardrails=[no_secrets],
    nodes={
        "split": split,
        "sizes": Map(Node(measure, timeout=3, idempotent=True), max_items=4, on_error="collect"),
        "check": Parallel(
            critic=critic,
            plain=Node(plain, max_turns=3, budget=BudgetConfig(token_budget=9000)),
            relay=relay,
        ),
        "ask": HumanInput("Publish?", bool),
        "publish": Node(publish, timeout=10),
    },
    table=[
        Row("split", OK, "sizes"),
        Row("split", ERROR, "split", limit=2, delay=1),
        Row("sizes", OK, "check"),
        Row("check", OK, "ask", when=lambda out: out["critic"].verdict == "ship"),
        Row("check", OK, "check", limit=1),
        Row("check", OK, DONE),
        Row("ask", OK, "publish", when=bool),
        Row("ask", OK, DONE),
        Row("publish", OK, DONE),
    ],
)

TIGHT = BudgetConfig(
    cost_budget=0.06, token_budget=16_000, tool_call_budget=6, time_budget=90, repeat_budget=2
)


def sorry(error) -> str:
    never()


@pytest.mark.parametrize("target", [plain, shop, panel, relay, press], ids=repr)
@pytest.mark.parametrize(
    "options",
    [{}, {"budget": TIGHT, "error_handlers": {"max_turns": sorry, "llm_error": sorry}}],
    ids=["defaults", "budgets"],
)
def test_the_engine_keeps_every_promise(target, options):
    report = assert_terminates(target, runs=40, **options)
    assert len(report.endings) >= 3


def test_the_refund_desk_keeps_its_rules_and_takes_every_row():
    rules = [before(verify, refund, when=is_known), at_most(refund, 10)]
    report = assert_terminates(desk, rules=rules, once=[refund], every_row=True)
    assert (report.runs, report.rows_never_taken) == (200, ())


def test_deep_rows_are_reached_with_no_help():
    assert assert_terminates(shop, runs=400).rows_never_taken == ()
