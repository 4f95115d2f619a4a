"""The rules over data. Each counterexample is replayed on the engine."""

from dataclasses import dataclass
from decimal import Decimal
from functools import partial

import pytest
from pydantic import BaseModel

from haltwise import (
    ANYTHING,
    DONE,
    HUMAN,
    USER,
    Agent,
    Guardrail,
    Key,
    Row,
    Runner,
    State,
    Swarm,
    UsageError,
    Verdict,
    approved,
    argument_of,
    check,
    comes_from,
    failed,
    from_context,
    function_tool,
    guarded,
    once,
    result_of,
    total,
)
from haltwise.testing import ScriptedLLM
from haltwise.testing.traces import script
from tests.states.check_samples import agent, holds, line, trace_of


@dataclass
class Customer:
    email: str
    orders: list[str]


@dataclass
class Order:
    id: str
    email: str


class Flight(BaseModel):
    number: str
    date: str


def verify(email: str, pin: str) -> Customer | None: ...
def find_orders(email: str | None, status: str = "") -> list[Order]: ...
def related(order_id: str) -> list[Order]: ...
def refund(order_id: str, amount: Decimal) -> str: ...
def book(flights: list[Flight]) -> str: ...
def is_known(customer): ...
def signed_in(ctx): ...


OWN = result_of(verify, "orders")
EMAIL = result_of(verify, "email")
FOUND = result_of(find_orders, "id")
OWNED = comes_from(refund, "order_id", verify)


def needing(fn, **needs):
    return function_tool(fn, needs=needs)


def desk(*tools):
    return agent(tools=[verify, *tools])


def message(target, rule):
    (finding,) = [each for each in check(target, rules=[rule]).errors if each.rule]
    return finding.message


def calls(trace):
    return [call for step in trace if step.kind == "calls" for call in step.calls]


def test_a_desk_with_a_policy_is_proved():
    safe = function_tool(
        refund, needs={"order_id": OWN}, once_per="order_id", max_total={"amount": 500}
    )
    target = Agent(
        "refunds",
        states=[State("identify", tools=[verify]), State("verified", tools=[safe])],
        table=[Row("identify", verify, "verified", when=is_known), Row("verified", safe, DONE)],
    )
    rules = [comes_from(safe, "order_id", verify), once(safe, per="order_id")]
    report = check(target, rules=[*rules, total(safe, of="amount", at_most=500)])
    assert report.ok
    assert report.bound.totals["refund.amount"] == 500
    assert [repr(rule) for rule in report.proved] == [
        "comes_from(refund, 'order_id', verify)",
        "once(refund, per='order_id')",
        "total(refund, of='amount', at_most=500)",
    ]
    assumed = " ".join(report.assumptions)
    assert "verify checks what it is given" in assumed
    assert "A call of refund that raises ToolRetry has had no effect" in assumed
    assert "A call of refund that is in doubt counts once" in assumed


# comes_from


@pytest.mark.parametrize(
    ("source", "origins", "proved"),
    [
        (OWN, [verify], True),
        (OWN, ["verify"], True),
        (OWN | None, [verify], True),
        (OWN | USER, [verify], False),
        (OWN | USER, [verify, USER], True),
        (OWN | HUMAN, [verify], False),
        (OWN | HUMAN | USER, [verify, HUMAN | USER], True),
        (OWN | ANYTHING, [verify], False),
        (OWN, [USER], False),
        (argument_of(verify, "email"), [verify], True),
        (from_context(signed_in), [verify], False),
        (from_context(signed_in), [from_context(signed_in)], True),
        (from_context(signed_in), [from_context(lambda ctx: 1)], False),
    ],
)
def test_every_alternative_must_be_listed(source, origins, proved):
    report = check(
        desk(needing(refund, order_id=source)), rules=[comes_from(refund, "order_id", *origins)]
    )
    assert report.ok == proved


@pytest.mark.parametrize(
    ("needs", "source", "why"),
    [
        ({"email": EMAIL, "status": ANYTHING}, FOUND, None),
        ({"email": EMAIL, "status": EMAIL | None}, FOUND, None),
        ({}, FOUND, "chooses find_orders.email freely"),
        ({"email": EMAIL}, FOUND, "chooses find_orders.status freely"),
        ({"email": EMAIL, "status": USER}, FOUND, "find_orders.status may come from USER"),
        ({"email": ANYTHING, "status": ANYTHING}, FOUND, "no argument ties"),
        ({"email": EMAIL | ANYTHING, "status": ANYTHING}, FOUND, "no argument ties"),
        ({"email": EMAIL | None, "status": ANYTHING}, FOUND, "find_orders.email may be None"),
        ({}, result_of(find_orders, "id", where={"email": EMAIL}), None),
        ({}, result_of(find_orders, "id", where={"id": USER, "email": EMAIL}), None),
        ({}, result_of(find_orders, "id", where={"email": EMAIL | None}), "may be None"),
        ({}, result_of(find_orders, "id", where={"email": ANYTHING}), "may be ANYTHING"),
        ({"email": EMAIL | None}, argument_of(find_orders, "email"), None),
        ({"email": EMAIL, "status": ANYTHING}, argument_of(find_orders, "status"), "ANYTHING"),
    ],
)
def test_the_way_back_passes_through_a_tool_or_a_where(needs, source, why):
    target = desk(needing(find_orders, **needs), needing(refund, order_id=source))
    assert why in message(target, OWNED) if why else holds(target, OWNED)


def test_what_a_tool_on_the_way_returns_is_an_assumption():
    finder = needing(find_orders, email=EMAIL, status=ANYTHING)
    report = check(desk(finder, needing(refund, order_id=FOUND | None)), rules=[OWNED])
    assert "find_orders returns only what belongs to the email that it was given." in (
        report.assumptions
    )
    assert "None or an empty list as refund.order_id does no harm." in report.assumptions


def test_a_counterexample_shows_where_the_value_gets_in():
    trace = trace_of(desk(find_orders, needing(refund, order_id=FOUND)), OWNED)
    assert calls(trace) == [
        ("find_orders", {"email": "email-1"}),
        ("refund", {"order_id": "order_id-2"}),
    ]
    assert str(trace).endswith("desk: refund(order_id='order_id-2') starts")


def test_a_counterexample_may_call_a_tool_with_a_key_twice():
    needs = {"email": argument_of(find_orders, "status") | EMAIL, "status": ANYTHING}
    finder = function_tool(find_orders, needs=needs, once_per="email")
    trace = trace_of(desk(finder, needing(refund, order_id=FOUND)), OWNED)
    assert [name for name, _ in calls(trace)].count("find_orders") == 2


def test_a_second_tool_from_the_function_of_a_source_is_a_source_too():
    finder = needing(find_orders, email=EMAIL, status=ANYTHING)
    target = desk(finder, function_tool(find_orders, name="peek"), needing(refund, order_id=FOUND))
    assert "peek.email freely" in message(target, OWNED)


def test_a_circle_of_sources_lets_nothing_new_in():
    either = OWN | result_of(related, "id")
    assert holds(desk(needing(related, order_id=either), needing(refund, order_id=either)), OWNED)
    leaky = needing(related, order_id=result_of(related, "id") | USER)
    assert "USER" in message(desk(leaky, needing(refund, order_id=either)), OWNED)


def test_a_circle_with_no_way_in_proves_nothing():
    circle = result_of(related, "id")
    target = desk(needing(related, order_id=circle), needing(refund, order_id=circle))
    assert "neither proved nor broken" in message(target, OWNED)


def test_a_gap_is_found_behind_a_circle_that_another_way_had_closed():
    def lookup(order_id: str) -> list[Order]: ...

    leaky = needing(related, order_id=result_of(lookup, "id") | USER)
    kept = result_of(find_orders, "id", where={"id": result_of(related, "id"), "email": EMAIL})
    tools = leaky, needing(lookup, order_id=result_of(related, "id")), find_orders
    target = desk(*tools, needing(refund, order_id=kept | result_of(lookup, "id")))
    assert "USER" in message(target, OWNED)


def test_no_way_back_passes_through_what_a_model_writes():
    helper = agent("helper").as_tool(needs={"input": EMAIL})
    target = desk(helper, needing(refund, order_id=result_of(helper)))
    assert "a model writes the result of helper" in message(target, OWNED)


def test_a_need_on_a_field_covers_that_field_only():
    def on(path):
        return desk(function_tool(book, needs={path: OWN}))

    assert holds(on("flights.number"), comes_from(book, "flights.number", verify))
    assert holds(on("flights"), comes_from(book, "flights.number", verify))
    trace = trace_of(on("flights.number"), comes_from(book, "flights", verify))
    assert calls(trace)[-1] == ("book", {"flights": [{"date": "date-1", "number": "number-1"}]})
    both = function_tool(book, needs={"flights.number": OWN, "flights.date": OWN})
    assert holds(desk(both), comes_from(book, "flights", verify))


# The whole tree.


def never(call):
    return Verdict.allow()


SAFE = function_tool(
    refund,
    needs={"order_id": OWN},
    once_per="order_id",
    max_total={"amount": 500},
    requires_approval=True,
    input_guardrails=[never],
)
ALL = [
    comes_from(SAFE, "order_id", verify),
    once(SAFE, per="order_id"),
    total(SAFE, of="amount", at_most=500),
    approved(SAFE),
    guarded(SAFE, by=never),
]
TREES = {
    "handoff": lambda other: agent(tools=[verify, SAFE], handoffs=[other]),
    "as_tool": lambda other: desk(SAFE, other.as_tool()),
    "swarm": lambda other: Swarm("team", members=[desk(SAFE), other]),
    "graph": lambda other: line(first=desk(SAFE), second=other),
}


@pytest.mark.parametrize("rule", ALL, ids=repr)
@pytest.mark.parametrize("tree", TREES)
def test_a_rule_covers_every_tool_made_from_the_function(tree, rule):
    assert holds(TREES[tree](agent("other", tools=[SAFE])), rule)
    for bare in (refund, function_tool(refund, name="pay_back")):
        trace = trace_of(TREES[tree](agent("other", tools=[bare])), rule)
        assert "other" in str(trace) or "second" in str(trace)


@pytest.mark.parametrize("kind", ["comes_from", "once", "approved", "guarded"])
def test_a_node_made_from_the_function_has_no_policy(kind):
    def cancel(order_id: str) -> str: ...

    options = {"requires_approval": True, "input_guardrails": [never]}
    tool = function_tool(cancel, needs={"order_id": OWN}, once_per="order_id", **options)
    rule = {
        "comes_from": comes_from(tool, "order_id", verify),
        "once": once(tool, per="order_id"),
        "approved": approved(tool),
        "guarded": guarded(tool, by=never),
    }[kind]
    assert holds(line(ask=desk(tool)), rule)
    assert not holds(line(ask=desk(tool), act=cancel), rule)


@pytest.mark.parametrize("rule", ALL, ids=repr)
def test_a_tool_that_no_run_can_start_breaks_nothing(rule):
    lost = agent(states=[State("a", tools=[verify]), State("b", tools=[refund])])
    assert check(lost, rules=[rule]).proved == (rule,)


# once


@pytest.mark.parametrize(
    ("key", "per", "proved"),
    [
        ("order_id", "order_id", True),
        ("order_id", ("order_id", "amount"), True),
        (Key(), "order_id", True),
        (Key(), (), True),
        ([Key("amount"), Key("order_id")], Key("order_id"), True),
        (("order_id", "amount"), ("amount", "order_id"), True),
        (("order_id", "amount"), "order_id", False),
        ("amount", "order_id", False),
        ("order_id", (), False),
        (None, "order_id", False),
    ],
)
def test_a_key_may_have_fewer_arguments_than_the_rule_but_no_others(key, per, proved):
    assert holds(desk(function_tool(refund, once_per=key)), once(refund, per=per)) == proved


def test_a_key_on_a_field_holds_for_the_record_but_not_the_other_way():
    assert holds(desk(function_tool(book, once_per="flights.number")), once(book, per="flights"))
    assert not holds(desk(function_tool(book, once_per="flights")), once(book, "flights.number"))


def test_a_counterexample_gets_past_the_real_policy():
    paid = []

    @function_tool(once_per=("order_id", "amount"), max_total={"amount": 100})
    def pay(order_id: str, amount: int) -> str:
        paid.append((order_id, amount))
        return "paid"

    target = agent(tools=[pay])
    trace = trace_of(target, once(pay, per="order_id"))
    Runner.run(target, "Pay", llm=ScriptedLLM([*script(trace), "Done."]))
    assert sorted(paid) == [("order_id-1", 1), ("order_id-1", 2)]


def pay_out(bank: str, order_id: str, amount: int) -> str: ...


def at_two_banks(**options):
    return [function_tool(partial(pay_out, bank), name=bank, **options) for bank in "ab"]


def test_tools_that_count_apart_must_share_a_key():
    rule = once(pay_out, per="order_id")
    assert not holds(desk(*at_two_banks(once_per="order_id")), rule)
    assert holds(desk(*at_two_banks(once_per=Key("order_id", name="paid"))), rule)


def test_a_table_can_keep_a_call_to_once_if_a_failure_leaves_too():
    def table(*rows):
        return agent(states=[State("open", tools=[refund]), State("closed")], table=rows)

    leaves, fails = Row("open", refund, "closed"), Row("open", failed(refund), "closed")
    assert holds(table(leaves, fails), once(refund))
    assert "refund raises" in str(trace_of(table(leaves), once(refund)))


def test_the_next_prompt_of_a_graph_can_repeat_a_call():
    def cancel(order_id: str) -> str: ...

    trace = trace_of(line(act=cancel), once(cancel, per="order_id"))
    assert [step.kind for step in trace] == ["node", "row", "prompt", "starts", "node"]


# total


def test_a_total_needs_a_limit_that_is_no_higher():
    target = desk(function_tool(refund, max_total={"amount": 500.5}))
    assert holds(target, total(refund, of="amount", at_most=500.5))
    trace = trace_of(target, total(refund, of="amount", at_most=500))
    assert calls(trace) == [("refund", {"amount": 500.5})]


def test_tools_of_one_function_share_a_total():
    tools = [function_tool(refund, name=f"up_to_{n}", max_total={"amount": n}) for n in (5, 9)]
    assert holds(desk(*tools), total(refund, of="amount", at_most=9))
    assert not holds(desk(*tools), total(refund, of="amount", at_most=8))


def test_totals_that_are_kept_apart_add_up():
    target = desk(*at_two_banks(max_total={"amount": 300}))
    assert holds(target, total(pay_out, of="amount", at_most=600))
    trace = trace_of(target, total(pay_out, of="amount", at_most=599))
    assert calls(trace) == [("a", {"amount": 300}), ("b", {"amount": 300})]


def test_a_name_has_no_total_if_one_of_its_tools_has_none():
    report = check(TREES["handoff"](agent("other", tools=[refund])))
    assert report.bound.totals == {"refund.amount": None}
    assert "refund.amount: no bound" in str(report)


# approved and guarded


@pytest.mark.parametrize(
    ("options", "proved"),
    [
        ({"requires_approval": True}, True),
        ({"needs": {"amount": HUMAN}}, True),
        ({"needs": {"amount": USER | HUMAN}}, False),
        ({"requires_approval": lambda call: call.arguments["amount"] > 100}, False),
        ({}, False),
    ],
)
def test_only_an_approval_that_nothing_waives_counts(options, proved):
    assert holds(desk(function_tool(refund, **options)), approved(refund)) == proved


def test_approving_an_agent_does_not_approve_its_calls():
    helper = agent("helper", tools=[refund]).as_tool(requires_approval=True)
    assert holds(desk(helper), approved(helper))
    assert not holds(desk(helper), approved(refund))


def test_a_guardrail_must_see_the_call_before_it_runs():
    rule = guarded(refund, by=Guardrail(never))
    assert holds(desk(function_tool(refund, input_guardrails=[Guardrail(never, timeout=1)])), rule)
    assert not holds(desk(function_tool(refund, input_guardrails=[lambda call: never(call)])), rule)
    late = desk(function_tool(refund, output_guardrails=[never]))
    assert "never sees only the result of refund" in message(late, rule)


# Refusals.


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: comes_from(refund, "order", verify), "no argument 'order'.*'order_id'"),
        (lambda: comes_from(refund, "order_id", "verfy"), "no tool 'verfy'.*'verify'"),
        (lambda: comes_from(refund, "order_id"), "one or more origins"),
        (lambda: comes_from(refund, "order_id", ANYTHING), "an origin is a tool"),
        (lambda: comes_from(refund, "order_id", OWN), "an origin is a tool"),
        (lambda: comes_from(refund, "order_id", [verify]), "separate argument"),
        (lambda: comes_from(book, "flights.numbr", verify), "no field 'numbr'.*'number'"),
        (lambda: once(refund, per="orderid"), "no argument 'orderid'.*'order_id'"),
        (lambda: total(refund, of="order_id", at_most=1), "not a number"),
        (lambda: total(refund, of="amount", at_most=-1), "at_most"),
        (lambda: total(refund, of="amount", at_most=None), "at_most"),
        (lambda: guarded(refund, by="never"), "a guardrail or its function"),
    ],
)
def test_a_mistake_in_a_rule_is_refused(make, words):
    with pytest.raises(UsageError, match=words):
        check(desk(refund, book), rules=[make()])


def test_a_name_that_fits_two_functions_is_refused():
    other = agent("other", tools=[function_tool(related, name="refund")])
    with pytest.raises(UsageError, match="fits two functions"):
        check(TREES["handoff"](other), rules=[once("refund", per="order_id")])


TEXT = {"type": "string"}
PAIR = {"email": TEXT, "order": TEXT}


@pytest.mark.parametrize(
    ("schema", "free"),
    [
        (
            {"properties": PAIR, "anyOf": [{"required": ["email"]}, {"required": ["order"]}]},
            "order",
        ),
        (
            {"properties": PAIR, "oneOf": [{"required": ["email"]}, {"required": ["order"]}]},
            "order",
        ),
        ({"properties": {"email": TEXT}, "allOf": [{"properties": {"order": TEXT}}]}, "order"),
        ({"properties": {"email": TEXT}, "patternProperties": {"^order": TEXT}}, "*"),
    ],
)
def test_an_argument_is_free_wherever_a_schema_declares_it(schema, free):
    def sign_in() -> str: ...

    def search(**given) -> str: ...

    def cancel(order: str) -> str: ...

    finder = function_tool(search, schema=schema, needs={"email": result_of(sign_in)})
    taker = function_tool(cancel, needs={"order": result_of(finder)})
    rule = comes_from(cancel, "order", sign_in)
    report = check(Agent("shop", tools=[sign_in, finder, taker]), rules=[rule])
    assert [name for name, each in report.arguments.items() if each.free] == [f"search.{free}"]
    assert [(each.kind, each.rule) for each in report.errors] == [("broken_rule", rule)]


def test_a_need_may_be_on_a_field_that_stands_beside_alternatives():
    def send(to) -> str: ...

    either = [{"type": "object", "properties": {name: TEXT}} for name in ("street", "box")]
    to = {"type": "object", "properties": {"name": TEXT}, "oneOf": either}
    tool = function_tool(send, schema={"properties": {"to": to}}, needs={"to.name": USER})
    arguments = check(Agent("post", tools=[tool])).arguments
    assert {name: each.free for name, each in arguments.items()} == {
        "send.to.name": False,
        "send.to.street": True,
        "send.to.box": True,
    }
