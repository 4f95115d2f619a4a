"""Policies and their rules in spec files."""

import sys

import jsonschema
import pytest

import haltwise as hw
from haltwise import spec
from haltwise.spec import document
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import statuses

CODE = """
from dataclasses import dataclass

from haltwise import USER, RunContext, Verdict, function_tool


@dataclass
class Order:
    id: str
    owner: str
    open: bool


def verify(email: str) -> bool:
    return email != "eve"


def look(order_id: str) -> Order:
    return Order(order_id, {"A": "ann", "B": "bob"}[order_id[0]], order_id != "A0")


def refund(order_id: str, amount: float = 1, note: str | None = None) -> str:
    return "paid"


def swap(order_id: str, shop: str = "main") -> str:
    return "swapped"


def is_open(order):
    return order.open


def id_of(order):
    return order.id


def shop_of(ctx: RunContext):
    return ctx.context


def polite(use):
    return Verdict.allow()


def brief(use):
    return Verdict.allow()


guarded = function_tool(refund, needs={"order_id": USER}, input_guardrails=[polite, brief])
"""

SPEC = """
code: desk_code.py
tools:
  refund:
    function: refund
    needs:
      order_id:
        result_of: look
        path: id
        when: is_open
        where: {owner: {argument_of: verify, name: email, last_call: true}}
      amount: ANYTHING
      note: [null, USER]
    once_per: {key: order_id, name: settled}
    max_total: {amount: 0.3}
    formerly: pay_back
    input_guardrails: [polite]
agents:
  helper: {tools: [look]}
  desk:
    start: open
    states:
      open:
        tools:
          - verify
          - refund
          - function: swap
            needs:
              order_id: [{result_of: desk_code.py:look, path: {function: id_of}}, HUMAN]
              shop: {from_context: shop_of}
            once_per: [{key: [order_id], name: settled}, {key: []}]
          - {agent: helper, once_per: input, requires_approval: true}
          - look
      wary: {next_prompt: open}
    table:
      - [open, denied(swap), wary]
    rules:
      - comes_from: [refund, order_id, verify]
      - comes_from: [swap, shop, {from_context: shop_of}, USER]
      - {once: refund, per: order_id}
      - once: swap
      - {total: refund, of: amount, at_most: 0.3}
      - approved: helper
      - {guarded: refund, by: polite}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "desk_code.py").write_text(CODE)

    def load(text=SPEC):
        (tmp_path / "desk.yaml").write_text(text)
        return spec.load_all(tmp_path / "desk.yaml")

    return load


def run(desk, *calls):
    llm = ScriptedLLM([*calls, "Done."])
    return hw.Runner.run(desk, "It is broken.", llm=llm, context="main", max_turns=30)


def pay(order_id, amount=0.1, **more):
    return call("refund", order_id=order_id, amount=amount, **more)


LOOKS = [call("look", order_id=each) for each in ("A0", "A1", "A2", "A3", "B1")]


def test_a_files_policy_is_enforced(load):
    tries = [
        (pay("B1"), "needs order_id"),
        (pay("A0"), "needs order_id"),
        (pay("A1", note="lost"), "needs note"),
        (pay("A1", note="broken"), None),
        (pay("A1"), "once_per order_id"),
        (pay("A2", 0.2), None),
        (pay("A3"), "max_total amount"),
        (call("swap", order_id="A1"), "once_per order_id"),
    ]
    result = run(load().get(), LOOKS, call("verify", email="ann"), *(each for each, _ in tries))
    items = [each for each in result.new_items if isinstance(each, hw.ToolResultItem)][6:]
    found = [each.denial and f"{each.denial.policy} {each.denial.argument}" for each in items]
    assert found == [why for _, why in tries]
    assert result.state == "wary"


def test_a_source_may_be_a_function_the_context_or_a_human(load):
    desk = load().get()
    assert statuses(run(desk, LOOKS[1], call("swap", order_id="A1"))) == ["ok", "ok"]
    assert statuses(run(desk, LOOKS[1], call("swap", order_id="A1", shop="x"))) == ["ok", "denied"]
    assert run(desk, call("swap", order_id="A1")).interrupts[0].tool == "swap"


def test_the_options_are_those_of_python(load):
    tools = load().get().plan.tools
    assert tools["refund"].former_names == ("pay_back",)
    assert repr(tools["swap"].policy.keys) == "(Key('order_id', name='settled'), Key())"
    assert repr(tools["helper"].policy.keys) == "(Key('input'),)"
    both = load(SPEC.replace("{key: order_id, name: settled}", "[order_id, amount]")).get()
    assert repr(both.plan.tools["refund"].policy.keys) == "(Key('order_id', 'amount'),)"


def test_a_files_rules_are_proved(load):
    loaded = load()
    report = hw.check(loaded.get(), rules=loaded.rules["desk"])
    assert report.ok, report


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("        where: {owner: {argument_of: verify, name: email, last_call: true}}\n", ""),
        ("shop: {from_context: shop_of}", "shop: ANYTHING"),
        ("    once_per: {key: order_id, name: settled}\n", ""),
        (", {key: []}", ""),
        ("{amount: 0.3}", "{amount: 0.4}"),
        (", requires_approval: true", ""),
        ("    input_guardrails: [polite]\n", ""),
    ],
)
def test_each_rule_fails_without_its_policy(load, right, wrong):
    assert right in SPEC
    loaded = load(SPEC.replace(right, wrong))
    assert not hw.check(loaded.get(), rules=loaded.rules["desk"]).ok


def test_the_json_schema_takes_policies_and_refuses_their_mistakes():
    validator = jsonschema.Draft202012Validator(spec.json_schema())
    validator.validate(document.parse(SPEC.encode(), "").plain())
    for right, wrong in [("ANYTHING", "ANY"), ("name: email", "path: email"), (": 0.3", ": -1")]:
        assert not validator.is_valid(
            document.parse(SPEC.replace(right, wrong).encode(), "").plain()
        )


@pytest.mark.parametrize(
    ("right", "wrong", "problem"),
    [
        ("amount: ANYTHING", "amont: ANYTHING", "no argument 'amont'. Did you mean 'amount'?"),
        ("amount: ANYTHING", "amount: ANYTHNG", "Did you mean 'ANYTHING'?"),
        ("amount: ANYTHING", "amount: user", "Did you mean 'USER'?"),
        ("amount: ANYTHING", "amount: USER | HUMAN", "Alternatives are a list"),
        ("amount: ANYTHING", "amount: result_of(look)", "{result_of: TOOL, path: FIELD}"),
        ("amount: ANYTHING", "amount:", "it has no value"),
        ("amount: ANYTHING", "amount: {results_of: look}", "Did you mean 'result_of'?"),
        ("amount: ANYTHING", "amount: {result_of: look, field: id}", "Did you mean 'path'?"),
        ("amount: ANYTHING", "amount: {result_of: lok}", "Did you mean 'look'?"),
        ("amount: ANYTHING", "amount: {result_of: search}", "names no tool"),
        ("amount: ANYTHING", "amount: {argument_of: look}", "needs the key 'name'"),
        ("amount: ANYTHING", "amount: {from_context: is_opn}", "Did you mean 'is_open'?"),
        ("[null, USER]", "[None, USER]", "[USER, null]"),
        ("[null, USER]", "[null]", "a source besides null"),
        ("path: id\n", "path: ids\n", "no field 'ids'. Did you mean 'id'?"),
        ("{owner: {", "{ownr: {", "no field 'ownr'. Did you mean 'owner'?"),
        ("name: email", "name: mail", "no argument 'mail'. Did you mean 'email'?"),
        ("when: is_open", "when: is_opn", "Did you mean 'is_open'?"),
        ("{key: order_id,", "{key: order,", "Did you mean 'order_id'?"),
        ("name: settled}\n", "scope: world}\n", "must be 'thread'"),
        ("{key: []}]", "shop]", "either arguments or keys"),
        ("{amount: 0.3}", "{order_id: 0.3}", "is not a number"),
        ("{amount: 0.3}", "{amount: $5}", "must be a number"),
        ("formerly: pay_back", "formerly: pay back", "tool name 'pay back'"),
        ("denied(swap)", "denied(swop)", "Did you mean 'swap'?"),
        ("per: order_id}", "pre: order_id}", "Did you mean 'per'?"),
        ("per: order_id}", "per: order}", "Did you mean 'order_id'?"),
        ("of: amount, at_most: 0.3", "of: amount", "needs the key 'at_most'"),
        ("order_id, verify]", "order_id, verfy]", "Did you mean 'verify'?"),
        ("order_id, verify]", "order_id]", "at least 3 entries"),
        ("order_id, verify]", "order_id, ANYTHING]", "an origin is a tool"),
        ("approved: helper", "aproved: helper", "Did you mean 'approved'?"),
        ("by: polite", "by: polit", "Did you mean 'polite'?"),
    ],
)
def test_a_mistake_has_its_line_and_a_suggestion(load, right, wrong, problem):
    with pytest.raises(spec.SpecError) as caught:
        load(SPEC.replace(right, wrong, 1))
    assert problem in caught.value.problem
    assert caught.value.line == SPEC[: SPEC.index(right)].count("\n") + 1


def test_a_file_drops_nothing_that_guards_a_tool_in_python(load):
    options = "needs: {amount: HUMAN}, input_guardrails: [{function: brief, timeout: 1}]"
    text = f"code: desk_code.py\nagents:\n  a:\n    tools: [{{function: guarded, {options}}}]"
    [tool] = load(text).get().tools
    assert list(tool.needs) == ["order_id", "amount"]
    assert [(g.name, g.timeout) for g in tool.guardrails.input] == [("polite", 30), ("brief", 1)]
