"""The kit must notice a broken policy. Each test plants one fault, by patching."""

from itertools import chain
from typing import Literal

from haltwise import (
    HUMAN,
    USER,
    Agent,
    Key,
    Row,
    State,
    Verdict,
    argument_of,
    from_context,
    function_tool,
    result_of,
)
from haltwise.engine.core.gate import Gate
from haltwise.engine.core.tool_call import ToolRun
from haltwise.engine.journal.entries import Entries, Entry
from haltwise.engine.policy import claims, enforcer, given, needs, words
from haltwise.engine.policy.record import CallRecord
from haltwise.states.policy import policy
from haltwise.testing.watch import GUARDRAILS, POLICIES
from tests.haltwise.kit_planting import fault, wrap

ORDERS = [
    {"id": "A-17", "owner": "ada", "total": 42},
    {"id": "B-40", "owner": "bo", "total": 65},
]


def login(name: Literal["ada", "bo"]) -> bool: ...
def orders() -> list[dict]: ...
def pay(order_id: str) -> str: ...
def credit(amount: int) -> str: ...
def settle(order_id: str, amount: int) -> str: ...


def in_hours(value):
    return Verdict.deny("Not now.")


def desk(fn=pay, *others, **options):
    return Agent("desk", tools=[*others, function_tool(fn, **options)])


LISTED = {"order_id": result_of(orders, "id")}
RESULTS = {"results": {orders: [ORDERS, ORDERS[:1], ORDERS[1:]]}}
SMALL = {"arguments": {credit: [{"amount": each} for each in (-3, 3, 4)]}}
listed = desk(pay, orders, needs=LISTED)
by_name = desk(pay, login, needs={"order_id": argument_of(login, "name")})
single = desk(once_per="order_id")
capped = desk(credit, max_total={"amount": 5})


# Needs.


@fault(POLICIES, listed, **RESULTS)
def test_caught_when_a_source_gives_any_value_once_it_has_returned(patch):
    def records(original, index, *wanted):
        original(index, *wanted)
        return [*chain(*index._by_form.values())]

    wrap(patch, given.Given, "records", records)


@fault(POLICIES, by_name)
def test_caught_when_a_failed_login_is_a_source(patch):
    wrap(patch, given, "output_of", lambda read, *call: (read(*call)[0] is not None or None, True))


@fault(
    POLICIES,
    Agent(
        "desk",
        states=[State("open", tools=[orders, function_tool(pay, needs=LISTED)])],
        table=[Row("open", orders, "open", when=lambda found: len(found) == 2)],
    ),
    **RESULTS,
)
def test_caught_when_a_result_that_every_row_refused_is_a_source(patch):
    patch.setattr(given.Results, "_rows_accept", lambda *_: True)


@fault(
    POLICIES,
    desk(pay, function_tool(orders, output_guardrails=[in_hours]), needs=LISTED),
    **RESULTS,
)
def test_caught_when_a_withheld_result_is_a_source(patch):
    def deny(original, run, side, denial):
        if side == "tool output":
            run.entry.end("ok", ORDERS)
            run.entry = None
        original(run, side, denial)

    wrap(patch, ToolRun, "deny", deny)


@fault(POLICIES, listed, **RESULTS)
def test_caught_when_a_result_still_counts_after_a_newer_one(patch):
    def take(original, index, order, entry):
        index._newest.clear()
        original(index, order, entry)

    wrap(patch, given.Results, "_take", take)


@fault(
    POLICIES,
    desk(
        pay,
        orders,
        needs={"order_id": result_of(orders, "id", where={"owner": from_context(lambda _: "ada")})},
    ),
    **RESULTS,
)
def test_caught_when_where_keeps_every_record(patch):
    patch.setattr(needs._CallSource, "counts", lambda calls, found, case: not found.call.replaced)


@fault(
    POLICIES,
    desk(settle, orders, needs={**LISTED, "amount": result_of(orders, "total")}),
    **RESULTS,
)
def test_caught_when_fields_may_come_from_different_records(patch):
    patch.setattr(needs, "_in_one_record", lambda *_: True)


@fault(POLICIES, desk(needs={"order_id": USER}), prompts=["Refund 4417."])
def test_caught_when_a_part_of_what_the_user_typed_will_do(patch):
    patch.setattr(words.Words, "hold", lambda typed, value: value != "" and value in typed._text)


@fault(POLICIES, desk(needs={"order_id": HUMAN}))
def test_caught_when_what_needs_a_human_is_not_put_to_one(patch):
    def rule(original, *call):
        ruling = original(*call)
        return None if ruling and ruling.policy == "human" else ruling

    wrap(patch, enforcer.Enforcer, "rule", rule)


# Claims.


@fault(POLICIES, single)
def test_caught_when_the_record_lasts_one_prompt(patch):
    patch.setattr(Entries, "read", lambda *_: None)


@fault(POLICIES, single)
def test_caught_when_keys_are_compared_as_they_are_spelt(patch):
    patch.setattr(policy, "key_text", repr)


@fault(POLICIES, single)
def test_caught_when_a_call_under_way_holds_no_claim(patch):
    def refusing(original, claimed, call, without):
        running = [each for each in (*claimed._held, *claimed.inbox) if each.status == "running"]
        return original(claimed, call, [*without, *running])

    wrap(patch, claims.Claimed, "refusing", refusing)


@fault(POLICIES, single)
def test_caught_when_a_call_that_raised_gives_its_claim_back(patch):
    def failed(original, run, *failure):
        run.came_to, run.unjournaled = None, True
        original(run, *failure)

    wrap(patch, ToolRun, "_failed", failed)


@fault(POLICIES, capped, **SMALL)
def test_caught_when_a_call_in_doubt_gives_its_claim_back(patch):
    wrap(patch, Entry, "end", lambda end, e, s, *out: end(e, None if s == "unknown" else s, *out))


@fault(POLICIES, single)
def test_caught_when_a_call_that_had_no_effect_keeps_its_claim(patch):
    patch.setattr(CallRecord, "drop", lambda *_: None)


@fault(
    POLICIES,
    desk(
        pay,
        function_tool(settle, once_per=Key("order_id", name="order")),
        once_per=Key("order_id", name="order"),
    ),
)
def test_caught_when_tools_do_not_share_a_named_key(patch):
    patch.setattr(policy.CallClaim, "shared_as", None)


@fault(POLICIES, capped, **SMALL)
def test_caught_when_a_total_counts_only_the_last_call(patch):
    def held_by(original, claimed, entry):
        claimed._values.update(dict.fromkeys(claimed._values, 0))
        return original(claimed, entry)

    wrap(patch, claims.Claimed, "_held_by", held_by)


@fault(POLICIES, capped, **SMALL)
def test_caught_when_a_negative_amount_makes_room(patch):
    patch.setattr(policy, "_sum", lambda values, limit: policy.as_number(values[0]))


# Denials.


@fault(GUARDRAILS, desk(input_guardrails=[in_hours]))
def test_caught_when_a_call_that_a_guardrail_denied_runs(patch):
    patch.setattr(ToolRun, "deny", lambda run, *_: run._admitted(True))


@fault(GUARDRAILS, desk(output_guardrails=[in_hours]))
def test_caught_when_a_result_that_a_guardrail_denied_is_passed_on(patch):
    patch.setattr(ToolRun, "deny", lambda run, *_: run.end("ok", "paid"))


@fault(GUARDRAILS, Agent("desk", output_guardrails=[in_hours]))
def test_caught_when_an_answer_that_a_guardrail_denied_is_given(patch):
    def close(original, gate):
        gate._denials = {}
        original(gate)

    wrap(patch, Gate, "_close", close)
