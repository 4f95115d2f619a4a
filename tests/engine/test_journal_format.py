"""Every release must open the threads in `fixtures/format-1.sql` and go on with them.

That file was written by `write_threads` at haltwise 0.1.0. Never write it again, and never change
the definitions here in a way that it does not fit. A new format gets a file of its own.
"""

import json
import re
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel

from haltwise import (
    DONE,
    OK,
    Agent,
    Answer,
    BudgetConfig,
    Graph,
    HumanInput,
    InputGuardrailTripwireTriggered,
    LLMConfig,
    LLMError,
    Map,
    MemberTurns,
    MemoryCheckpointer,
    Node,
    Parallel,
    Price,
    Row,
    Runner,
    SQLiteCheckpointer,
    State,
    Swarm,
    ToolResult,
    Verdict,
    function_tool,
)
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import kinds, results
from tests.engine.stores import cut_in, lines_of, put, resume, statuses, to_all

pytestmark = pytest.mark.anyio
FIXTURE = Path(__file__).parent / "fixtures" / "format-1.sql"
MANUAL = Path(__file__).parents[2] / "docs" / "journal-format.md"


class Receipt(BaseModel):
    order: str
    amount: Decimal


RECEIPT = Receipt(order="A-17", amount=Decimal("12.50"))


class Shop:
    """The stored threads' definitions. `done` lists the tools and nodes that run."""

    def __init__(self):
        self.done = done = []

        async def no_cards(prompt):
            return Verdict.trip("A card.") if "4111" in repr(prompt) else Verdict.allow()

        async def verify(name: str) -> bool:
            done.append("verify")
            return True

        @function_tool(requires_approval=True)
        async def refund(order: str) -> Receipt:
            done.append("refund")
            return RECEIPT

        def script(request):
            if request.state == "identify":
                return call(verify, name="Ada")
            if isinstance(request.messages[-1], ToolResult) and request.state == "refunded":
                return "Refunded."
            return call(refund, order="A-17")

        self.desk = desk = Agent(
            "desk",
            llm=ScriptedLLM(script, price=Price(input=1, output=2)),
            input_guardrails=[no_cards],
            states=[
                State("identify", tools=[verify]),
                State("verified", tools=[refund]),
                State("refunded", next_prompt="verified"),
            ],
            table=[
                Row("identify", verify, "verified", when=bool),
                Row("verified", refund, "refunded"),
            ],
        )
        self.front = Agent(
            "front",
            llm=ScriptedLLM([LLMError("Busy.", kind="overloaded"), call("transfer_to_desk")]),
            llm_config=LLMConfig(num_retries=1),
            handoffs=[desk],
        )
        greeter = Agent("greeter", llm=ScriptedLLM(lambda _: "Hello."))
        self.team = Swarm(
            "team", members=[greeter, desk], policy="round_robin", until=MemberTurns(2)
        )

        async def price(order: str) -> Receipt:
            done.append("price")
            return Receipt(order=order, amount=Decimal("12.50"))

        async def host(value):
            return (await Runner.arun(desk, "Refund A-17.")).final_output

        both = Parallel(ask=HumanInput("Sure?", output_type=bool), host=Node(host, idempotent=True))
        self.flow = Graph(
            "flow",
            nodes={"prices": Map(price, max_items=2), "both": both},
            table=[Row("prices", OK, "both"), Row("both", OK, DONE)],
        )


async def write_threads(store):
    def on(name):
        return {"checkpointer": store, "thread_id": name, "raise_on_error": False}

    budget = BudgetConfig(cost_budget=1, token_budget=100_000, time_budget=3600, repeat_budget=2)
    await Runner.arun(Shop().desk, "Refund A-17.", max_turns=3, budget=budget, **on("paused"))
    paused = await Runner.arun(Shop().front, "Refund A-17.", **on("ended"))
    await resume(paused, to_all(paused))
    await Runner.arun(Shop().desk, "My card is 4111.", **on("blocked"))
    await Runner.arun_swarm(Shop().team, "Refund A-17.", **on("swarm"))
    await Runner.arun_graph(Shop().flow, ["A-17", "B-2"], **on("graph"))
    await put(
        store, "crashed", await lines_of(await cut_in(on("ended"), "refund")), status="running"
    )


@pytest.fixture
def store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript(FIXTURE.read_text(encoding="utf-8"))
    return SQLiteCheckpointer(tmp_path / "old.db")


@pytest.fixture
def shop():
    return Shop()


async def approve(target, store, name):
    """With the ids that were stored, as someone who had been sent them then would."""
    waiting = (await store.read(name)).prompts[-1]
    answers = to_all(waiting) | {e.id: Answer(True) for e in waiting.interrupts if e.question}
    return await resume(target, answers, checkpointer=store, thread_id=name)


async def test_the_threads_are_listed(store):
    assert await statuses(store) == {
        "paused": "paused",
        "ended": "completed",
        "blocked": "failed",
        "swarm": "paused",
        "graph": "paused",
        "crashed": "interrupted",
    }


async def test_a_paused_agent_goes_on_with_its_limits_and_spending(store, shop):
    result = await approve(shop.desk, store, "paused")
    assert (result.final_output, result.state, shop.done) == ("Refunded.", "refunded", ["refund"])
    assert (result.usage.turns, result.usage.cost) == (3, Decimal("0.00006"))
    assert (await store.read("paused")).prompts[0].limits["max_turns"] == 3


async def test_an_ended_thread_gives_its_typed_result_and_takes_a_new_prompt(store, shop):
    saved = {"checkpointer": store, "thread_id": "ended"}
    result = await resume(shop.front, **saved)
    assert (results(result)[-1].output, kinds(result), shop.done) == (RECEIPT, [LLMError], [])
    more = await Runner.arun(shop.front, "Again.", **saved)
    assert (more.last_agent, more.state, more.status) == (shop.desk, "verified", "paused")
    assert more.to_input_list()[:8] == result.to_input_list()


async def test_a_blocked_thread_keeps_its_error(store, shop):
    result = await resume(shop.desk, checkpointer=store, thread_id="blocked")
    assert kinds(result) == [InputGuardrailTripwireTriggered]


async def test_a_paused_swarm_goes_on(store, shop):
    assert ((await approve(shop.team, store, "swarm")).final_output, shop.done) == (
        "Refunded.",
        ["refund"],
    )


async def test_a_paused_graph_goes_on_with_the_run_inside_its_node(store, shop):
    result = await approve(shop.flow, store, "graph")
    assert (result.final_output, shop.done) == ({"ask": True, "host": "Refunded."}, ["refund"])
    assert result.outputs["prices"][0] == RECEIPT


async def test_a_payment_that_was_cut_off_waits_for_a_decision(store, shop):
    paused = await resume(shop.front, checkpointer=store, thread_id="crashed")
    assert [(each.kind, each.tool) for each in paused.interrupts] == [("unknown", "refund")]
    assert ((await resume(paused, to_all(paused, Answer(RECEIPT)))).final_output, shop.done) == (
        "Refunded.",
        [],
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_manual_names_every_field_that_is_written_today():
    store = MemoryCheckpointer()
    await write_threads(store)
    lines = [line for name in await statuses(store) for line in await store.records(name)]
    named = set(re.findall(r"`(\w+)`", MANUAL.read_text(encoding="utf-8")))
    assert {field for line in lines for field in json.loads(line)} - named == set()
