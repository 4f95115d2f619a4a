"""`assert_terminates` and `fuzz`, as a user meets them."""

import datetime
import enum
import json
import re
import subprocess
import sys
import uuid
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

from haltwise import (
    DONE,
    ERROR,
    OK,
    REPLY,
    Agent,
    BudgetConfig,
    Graph,
    HumanInput,
    LLMRequest,
    Map,
    Node,
    Predicate,
    Row,
    RunContext,
    Runner,
    State,
    Swarm,
    ToolResultItem,
    UsageError,
    UserMessage,
    Verdict,
    at_most,
    before,
    function_tool,
)
from haltwise.testing import ScriptedLLM, Step, assert_terminates, call, fuzz, strategies
from tests.desk import (
    Receipt,
    desk,
    find_order,
    no_card_numbers,
    refund,
    verify,
)
from tests.haltwise.test_kit_targets import Review, count, look, never, plain, shop
from tests.providers.canned import Canned


def charge(amount: int) -> str:
    never()


def pasted(failure):
    names = {}
    exec(failure.script, names)
    return names["script"]


def outputs(result, name):
    items = (item for item in result.new_items if isinstance(item, ToolResultItem))
    return [item.output for item in items if item.name == name and item.status == "ok"]


def results_seen(target, name, runs=40, **options):
    seen = []
    assert_terminates(
        target, runs=runs, invariants=[lambda r: seen.extend(outputs(r, name))], **options
    )
    return seen


# Rules, invariants and scripts.

careless = Agent("careless", tools=[verify, find_order, refund])


def test_a_broken_rule_shrinks_to_the_one_call_that_breaks_it():
    with pytest.raises(AssertionError) as raised:
        assert_terminates(careless, rules=[before(verify, refund)])
    assert str(raised.value).splitlines()[1:] == [
        "Broken: The rule before(verify, refund). The run below breaks it.",
        "",
        "    run starts",
        "    careless says [call('refund', order_id='')]",
        "",
        "To see it again, add script=script to the same call:",
        "",
        "from haltwise.testing import Step, call",
        "",
        "script = [",
        "    Step('run', 'starts'),",
        "    Step('careless', 'says', [call('refund', order_id='')]),",
        "]",
    ]


def test_a_pasted_script_fails_until_the_table_is_mended():
    rules = [before(verify, refund)]
    script = pasted(fuzz(Agent("refunds", tools=[verify, refund]), rules=rules).failure)
    with pytest.raises(AssertionError, match="before"):
        assert_terminates(Agent("refunds", tools=[verify, refund]), rules=rules, script=script)
    assert assert_terminates(desk, rules=rules, script=script).runs == 1


def test_a_script_quotes_typed_results_as_json_and_gives_them_back_typed():
    def small_refunds(result):
        assert all(receipt.amount < 100 for receipt in outputs(result, "refund"))

    options = {
        "invariants": [small_refunds],
        "results": {refund: [Receipt(order_id="A", amount=500)]},
    }
    failure = fuzz(desk, **options).failure
    assert isinstance(failure.cause, AssertionError)
    assert "Step('refund', 'returns', {'order_id': 'A', 'amount': 500.0})" in failure.script
    again = fuzz(desk, script=pasted(failure), **options).failure
    assert (again.check, type(again.cause)) == ("The invariant small_refunds", AssertionError)


def test_a_script_with_broken_arguments_can_be_pasted():
    def no_mistakes(result):
        return all(getattr(item, "status", "") != "invalid" for item in result.new_items)

    failure = fuzz(plain, invariants=[no_mistakes], runs=1000).failure
    assert pasted(failure) == list(failure.steps)


def test_a_rule_holds_across_the_prompts_of_a_thread():
    forgetful = Agent(
        "forgetful",
        states=[
            State("first", tools=[look], next_prompt="later"),
            State("later", tools=[charge]),
        ],
    )
    failure = fuzz(forgetful, rules=[before(look, charge)]).failure
    assert [step.does for step in failure.steps].count("starts") == 2


def test_a_script_drives_time_humans_and_the_order_of_completion():
    seen = []
    script = [
        Step("run", "starts", "Hello"),
        Step("plain", "says", [call(look, query="a"), call(look, query="b")]),
        Step("run", "waits", 3600),
        Step("look", "returns", "second", nth=1),
        Step("look", "returns", "first"),
        Step("plain", "says", "Bye."),
    ]
    assert_terminates(plain, script=script, invariants=[seen.append])
    assert (outputs(seen[0], "look"), seen[0].final_output) == (["first", "second"], "Bye.")
    assert seen[0].transitions[-1].at == 3600


def test_the_same_seed_gives_the_same_runs_and_another_gives_others():
    first, again, other = (fuzz(plain, runs=40, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert first.endings != other.endings


def test_the_report_is_json_and_safe_for_a_terminal():
    evil = Agent("a\x1b[2Jb", tools=[charge])
    report = fuzz(evil, rules=[at_most(charge, 0)])
    data = json.loads(json.dumps(report.to_json()))
    assert (data["ok"], data["failure"]["check"]) == (False, "The rule at_most(charge, 0)")
    assert data["failure"]["script"] == report.failure.script
    assert not report and "\x1b" not in str(report)


# Loops that the user's table gets wrong.


def test_a_cycle_with_no_way_out_fails_by_default():
    circular = Agent(
        "circular",
        states=[
            State("greet", tools=[look]),
            State("search", tools=[look], can_reply=False),
            State("tally", tools=[count], can_reply=False),
        ],
        table=[
            Row("greet", look, "search"),
            Row("search", look, "tally"),
            Row("tally", count, "search"),
        ],
    )
    failure = fuzz(circular, runs=40).failure
    assert re.search(r"go round circular\.(search|tally), circular\.", failure.message)
    assert fuzz(circular, script=pasted(failure)).failure.check == failure.check
    assert fuzz(circular, runs=40, must_finish=False).ok


def test_a_way_out_whose_guard_never_holds_is_a_loop_too():
    def passed(review: Review):
        return review.verdict == "shipped"  # The type says "ship".

    rewriting = Graph(
        "rewriting",
        nodes={"review": Agent("critic", output_type=Review)},
        table=[Row("review", OK, DONE, when=passed), Row("review", OK, "review")],
        max_steps=5,
    )
    with pytest.raises(AssertionError, match="A cooperative model can finish"):
        assert_terminates(rewriting, runs=30)


def test_a_swarm_that_waits_for_a_value_passes_once_that_is_given():
    def signed(turns):
        return turns[-1].text[::-1] == "DENGIS"

    ann, bob = Agent("ann"), Agent("bob")
    board = Swarm("board", members=[ann, bob], policy="round_robin", until=Predicate(signed))
    with pytest.raises(AssertionError, match="give that in results="):
        assert_terminates(board, runs=20)
    assert_terminates(board, runs=20, results={bob: ["No.", "SIGNED"]})


def test_a_long_way_that_needs_luck_is_not_a_loop():
    names = [f"s{at}" for at in range(9)]
    chain = Agent(
        "chain",
        states=[*(State(name, tools=[verify], can_reply=False) for name in names), State("end")],
        table=[
            Row(a, verify, b, when=bool) for a, b in zip(names, [*names[1:], "end"], strict=True)
        ],
    )
    assert fuzz(chain, runs=30).ok


def test_a_cycle_that_repeats_a_payment_breaks_once():
    def bill(order: str) -> str:
        never()

    def notify(receipt: str) -> str:
        never()

    def checkout(retry_from):
        table = [
            Row("bill", OK, "notify"),
            Row("bill", ERROR, "bill", limit=2),
            Row("notify", OK, DONE),
            Row("notify", ERROR, retry_from, limit=2),
        ]
        return Graph("checkout", nodes={"bill": bill, "notify": notify}, table=table)

    failure = fuzz(checkout("bill"), once=[bill]).failure
    assert [(step.who, step.does) for step in failure.steps[1:]] == [
        ("bill", "returns"),
        ("notify", "raises"),
        ("bill", "returns"),
    ]
    assert fuzz(checkout("notify"), once=["bill"]).ok


def test_rows_never_taken_are_reported_and_can_fail_the_test():
    report = assert_terminates(desk, runs=30, results={verify: [False]})
    assert report.rows_never_taken == (
        "refunds: Row('identify', verify, 'verified', when=is_known)",
        "refunds: Row('verified', refund, 'refunded')",
    )
    with pytest.raises(AssertionError, match="never taken: refunds: Row"):
        assert_terminates(desk, runs=30, results={verify: [False]}, every_row=True)


def test_the_constants_in_guards_are_generated():
    word = "open sesame"
    cave = Agent(
        "cave",
        states=[State("door", tools=[count]), State("in")],
        table=[
            Row("door", REPLY, "in", when=lambda text: text == word),
            Row("door", count, "in", when=lambda found: found == 31337),
        ],
    )
    assert_terminates(cave, every_row=True)


# Where results come from.


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Tree:
    children: list["Tree"]


class Everything(BaseModel):
    id: uuid.UUID
    day: datetime.date
    at: datetime.datetime
    price: Decimal
    colour: Colour
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}-\d$")]
    share: Annotated[float, Field(gt=0, lt=1)]
    even: Annotated[int, Field(ge=10, multiple_of=2)]
    pair: tuple[int, str]
    tags: Annotated[set[Literal["a", "b"]], Field(min_length=1)]
    counts: dict[str, int]
    tree: Tree | None
    extra: Any = None


def test_results_are_valid_values_of_the_return_type():
    def load() -> Everything:
        never()

    seen = results_seen(Agent("a", tools=[load]), "load", runs=20)
    assert all(type(each) is Everything for each in seen)
    assert len({each.id for each in seen}) > 2


def taking(schema):
    def tag(**given) -> str:
        never()

    whole = {
        "properties": {"x": schema, "y": {"anyOf": [{"const": 7}, {"type": "null"}]}},
        "required": ["x"],
        "definitions": {"a/b c": {"$anchor": "it", "const": 7}},
    }
    return function_tool(tag, schema=whole)


@pytest.mark.parametrize("ref", ["#/properties/y/anyOf/0", "#/definitions/a~1b%20c"])
def test_a_reference_in_a_schema_is_followed_as_a_json_pointer(ref):
    made = find(strategies.calls(taking({"$ref": ref})), lambda _: True)
    assert json.loads(made.arguments) == {"x": 7}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/properties/y/anyOf/0"},
        {"$ref": "#it"},
        {"anyOf": [True, {"type": "string"}]},
        {"type": "string", "pattern": r"^\p{L}+$"},
        {"type": "integer", "minimum": 3, "maximum": 1},
        {"type": "number", "minimum": 3, "maximum": 1},
        {"type": "array", "minItems": 3, "maxItems": 1},
    ],
    ids=json.dumps,
)
def test_any_valid_schema_gets_generated_calls(schema):
    assert assert_terminates(Agent("a", tools=[taking(schema)]), runs=20).endings["completed"]


def test_a_result_fits_a_pattern_that_python_cannot_read():
    def name() -> Annotated[str, Field(pattern=r"^\p{L}+$")]:
        never()

    seen = results_seen(Agent("a", tools=[name]), "name", runs=20)
    assert seen and all(each.isalnum() for each in seen)


class Handle:
    pass


class Picky(BaseModel):
    text: str

    @field_validator("text")
    @classmethod
    def exact(cls, text):
        if text.encode().hex() != "7468652066697273742070726f6d7074":
            raise ValueError
        return text


@pytest.mark.parametrize("kind", [Handle, Picky])
def test_a_type_that_cannot_be_generated_asks_for_examples(kind):
    def load(text: str) -> kind:
        never()

    graph = Graph("g", nodes={"load": load}, table=[Row("load", OK, DONE)])
    with pytest.raises(UsageError, match=r"The result of load.*Give examples in results="):
        fuzz(graph)


def test_given_results_need_no_json_form():
    def load(handle: Handle) -> Handle:
        never()

    graph, handle = Graph("g", nodes={"load": load}, table=[Row("load", OK, DONE)]), Handle()
    report = assert_terminates(
        graph,
        runs=40,
        prompts=[handle],
        results={load: [handle]},
        invariants=[lambda result: result.final_output in (None, handle)],
    )
    assert report.endings["completed"]


def test_results_may_be_examples_exceptions_a_strategy_or_a_fake():
    assert set(results_seen(plain, "look", results={look: ["x", KeyError("y")]})) == {"x"}
    assert set(results_seen(plain, "count", results={"count": st.integers(7, 8)})) == {7, 8}
    fake = {"results": {look: lambda query: query * 2}, "arguments": {look: [{"query": "ab"}]}}
    assert set(results_seen(plain, "look", **fake)) == {"abab"}


def test_an_example_of_another_type_is_not_given_as_a_humans_answer():
    assert set(results_seen(plain, "look", runs=200, results={look: ["x", None]})) == {"x", None}


def test_every_example_of_a_long_list_is_tried():
    examples = [f"example {number}" for number in range(20)]
    prompts, queries = set(), set()

    def fake(query):
        queries.add(query)
        return "found"

    def keep_prompt(result):
        prompts.update(each.text for each in result.to_input_list()[:1])

    counts = results_seen(plain, "count", runs=200, results={count: list(range(20))})
    assert_terminates(
        plain,
        prompts=examples,
        arguments={look: [{"query": each} for each in examples]},
        results={look: fake},
        invariants=[keep_prompt],
    )
    assert (set(counts), prompts, queries) == (set(range(20)), set(examples), set(examples))


def test_given_answers_reach_structured_output_and_human_input():
    judge, ask = Agent("judge", output_type=int), HumanInput("Sure?", Literal["yes", "no"])
    graph = Graph(
        "g",
        nodes={"judge": judge, "ask": ask},
        table=[Row("judge", OK, "ask"), Row("ask", OK, DONE)],
    )
    seen = []
    assert_terminates(graph, runs=30, results={judge: [7], "ask": ["no"]}, invariants=[seen.append])
    assert {tuple(r.outputs.values()) for r in seen if r.status == "completed"} == {(7, "no")}


def test_a_given_verdict_decides_its_guardrail():
    report = fuzz(desk, runs=30, results={no_card_numbers: [Verdict.trip("No.")]})
    assert report.ok and "completed" not in report.endings


def test_only_the_chosen_code_really_runs():
    seen = results_seen(
        desk,
        "verify",
        real=[verify, no_card_numbers],
        prompts=["Hello"],
        arguments={verify: [{"email": "ada@example.com", "pin": "4417"}]},
    )
    assert set(seen) == {True}
    report = fuzz(desk, runs=20, real=[no_card_numbers], prompts=["4111 1111 1111 1111"])
    assert "completed" not in report.endings


@pytest.mark.anyio
async def test_real_async_tools_get_a_fresh_context_even_in_an_async_test():
    async def add(ctx: RunContext[list[int]], amount: int) -> int:
        ctx.context.append(amount)
        return len(ctx.context)

    def at_most_two(ctx, result):
        return len(ctx.context) <= 2

    agent = Agent("a", tools=[add])
    failure = fuzz(agent, real=[add], context_factory=list, invariants=[at_most_two]).failure
    assert [step.does for step in failure.steps].count("runs") == 3


def test_a_real_tool_that_asks_is_answered():
    @function_tool(idempotent=True)
    def confirm(ctx: RunContext) -> str:
        return f"got {ctx.ask('Sure?')}"

    seen = results_seen(Agent("a", tools=[confirm]), "confirm", real=[confirm])
    assert any(str(each).startswith("got ") for each in seen)


def test_a_run_that_real_code_starts_reaches_no_real_model():
    provider = Canned("chat")
    paid = provider.llm
    inner = Agent("inner", llm=paid)

    def delegate() -> str:
        return Runner.run(inner, "Hi").final_output

    def insist() -> str:
        return str(Runner.run(inner, "Hi", llm=paid, raise_on_error=False).error)

    agent = Agent("a", tools=[delegate, insist])
    errors = []
    seen = results_seen(agent, "delegate", runs=25, real=[delegate], results={insist: ["x"]})
    assert set(seen) == {"OK."}
    script = [Step("a", "says", call(insist)), Step("insist", "runs")]
    fuzz(agent, script=script, real=[insist], invariants=[lambda r: errors.extend(r.errors)])
    assert "Real models are blocked here" in str(errors) and not provider.requests


def test_untyped_nodes_are_given_lists_where_a_map_needs_them():
    graph = Graph(
        "g",
        nodes={"split": lambda text: never(), "each": Map(Node(lambda x: never()), max_items=4)},
        table=[Row("split", OK, "each"), Row("each", OK, DONE)],
    )
    assert_terminates(graph, runs=60, every_row=True)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"result": {}}, "Did you mean 'results'"),
        ({"results": {"verfy": [True]}}, "Did you mean 'verify'"),
        ({"results": {verify: True}}, "a list of one or more examples"),
        ({"results": {verify: []}}, "a list of one or more examples"),
        ({"results": {desk: [KeyError("x")]}}, "an answer of refunds is KeyError"),
        ({"arguments": {verify: [{"pin": Handle()}]}}, "a call to verify is .* no model could"),
        ({"real": [charge]}, "no part of 'refunds'"),
        ({"real": verify}, "takes a list"),
        ({"real": [desk]}, "own functions"),
        ({"prompts": "Hello"}, "a list of one or more examples"),
        ({"runs": 0}, "at least 1"),
        ({"max_turns": 0}, "at least 1"),
        ({"rules": [at_most("refnud", 1)]}, "Did you mean 'refund'"),
        ({"context": 1, "context_factory": list}, "not both"),
        ({"script": [Step("verfy", "returns", True)]}, "Did you mean 'verify'"),
        ({"script": [Step("no_card_numbers", "runs")]}, "needs real="),
    ],
)
def test_a_wrong_option_says_what_to_change(options, problem):
    with pytest.raises(UsageError, match=problem):
        fuzz(desk, **options)


@pytest.mark.parametrize(
    "step", [("a", "return"), ("run", "waits", -1), ("a", "fails", "gremlins"), ("a", "says", 3)]
)
def test_a_wrong_step_is_refused(step):
    with pytest.raises(UsageError):
        Step(*step)


def test_a_cost_budget_needs_a_price_as_in_a_real_run():
    with pytest.raises(UsageError, match="price"):
        fuzz(Agent("a", llm=ScriptedLLM([])), budget=BudgetConfig(cost_budget=1))


# The public strategies.


@given(strategies.runs(shop, max_turns=4))
def test_generated_runs_are_a_strategy(result):
    assert result.status != "paused" and result.usage.turns <= 4


@settings(max_examples=25)
@given(strategies.hostile_llms())
def test_hostile_models_drive_the_real_runner(llm):
    result = Runner.run(desk, "Hello", llm=llm, max_turns=4, raise_on_error=False)
    assert 1 <= result.usage.turns == len(llm.requests) <= 4


@given(strategies.calls(refund), strategies.results(refund), strategies.verdicts())
def test_calls_results_and_verdicts_fit_their_types(made, result, verdict):
    assert set(refund.shape.parse(made.arguments)) == {"order_id"}
    assert (type(result), type(verdict)) == (Receipt, Verdict)


def test_replies_are_of_every_hostile_kind():
    kinds = set()

    @settings(max_examples=300)
    @given(strategies.replies(LLMRequest([UserMessage("Hi")], tools=(refund.shape.schema,))))
    def collect(reply):
        kinds.add(getattr(reply, "stop", type(reply).__name__))

    collect()
    assert kinds == {"str", "list", "LLMError", "length", "refusal"}


def test_scripted_models_need_no_hypothesis_and_the_rest_says_that_it_does():
    code = """
import sys
sys.modules["hypothesis"] = None
from haltwise.testing import Recorder, ScriptedLLM, Step, block_real_models, call
try:
    from haltwise.testing import assert_terminates
except ImportError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "haltwise[testing]" in done.stdout
