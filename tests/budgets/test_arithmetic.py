"""Prices, money and the ledger, without a run."""

from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltwise import BudgetConfig, Price, TokenUsage, UsageError
from haltwise.budgets.ledger import Charge, Scope
from haltwise.budgets.money import to_atto, to_dollars

rates = st.decimals(0, 100, places=3)
flat = st.builds(Price, rates, rates, st.none() | rates, st.none() | rates, rates)
prices = st.builds(
    Price, rates, rates, tiers=st.lists(st.tuples(st.integers(0, 900), flat), max_size=2).map(tuple)
)


def cost(price, *used):
    return to_dollars(price.charge(TokenUsage(*used)))


def test_a_price_is_dollars_per_million_tokens():
    assert cost(Price(input=2.5, output=10), 1_000_000, 100_000) == Decimal("3.5")


def test_cache_reads_and_writes_have_their_own_rates_or_else_the_inputs():
    used = (1_000_000, 0, 600_000, 100_000)
    assert cost(Price(10, 0, cached_input=1, cache_write=20), *used) == Decimal("5.6")
    assert cost(Price(10, 0), *used) == 10


def test_a_long_request_is_billed_wholly_at_its_tier():
    price = Price(1, 1, per_request=1, tiers=((200, Price(3, 3)), (100, Price(2, 2))))
    costs = [cost(price, tokens, 0) for tokens in (100, 101, 201)]
    assert costs == [Decimal("1.0001"), Decimal("0.000202"), Decimal("0.000603")]


@given(st.decimals(0, 10**9, places=12))
def test_money_survives_the_round_trip_exactly(dollars):
    assert Fraction(to_dollars(to_atto(dollars))) == Fraction(dollars)


def test_a_float_counts_as_it_is_written():
    assert to_atto(0.1) + to_atto(0.2) == to_atto(0.3)


@st.composite
def within(draw, tokens, cap):
    sent = draw(st.integers(0, tokens))
    read = draw(st.integers(0, sent))
    return TokenUsage(sent, draw(st.integers(0, cap)), read, draw(st.integers(0, sent - read)))


@given(prices | flat, within(1000, 50))
def test_no_request_costs_more_than_its_worst_case(price, used):
    fixed, rate = price.worst(1000)
    assert price.charge(used) <= fixed + rate * 50


@given(st.data())
def test_no_order_of_reserving_and_settling_passes_any_ceiling_in_a_tree(data):
    draw = data.draw
    budgets = st.builds(
        BudgetConfig,
        token_budget=st.none() | st.integers(0, 6000),
        cost_budget=st.none() | st.decimals(0, "0.3", places=3),
    )
    scopes, flying = [Scope(None, None, 0, budget=draw(budgets))], []
    for _ in range(3):
        scopes.append(Scope(draw(st.sampled_from(scopes)), None, 0, budget=draw(budgets)))

    def settle(scope, price, held):
        used = draw(within(held.used.input_tokens, held.used.output_tokens))
        scope.release(held)
        scope.record(replace(held, used=used, cost=price.charge(used)))

    for _ in range(12):
        if flying and draw(st.booleans()):
            settle(*flying.pop(draw(st.integers(0, len(flying) - 1))))
        scope, price = draw(st.sampled_from(scopes)), draw(prices)
        tokens = draw(st.integers(1, 1000))
        cap = scope.quote(tokens, 500, price).cap
        assert cap is not None or flying, "it waits for nothing"
        if cap:
            fixed, rate = price.worst(tokens)
            held = Charge((), "m", 0, TokenUsage(tokens, cap), fixed + rate * cap, True)
            scope.hold(held)
            flying.append((scope, price, held))
    for each in flying:
        settle(*each)
    for scope in scopes:
        budget = scope.budget
        assert scope.open_reservations == 0
        assert budget.token_budget is None or scope.tokens <= budget.token_budget
        assert budget.cost_budget is None or to_dollars(scope.cost) <= budget.cost_budget


COUNTS = ["token_budget", "turn_budget", "tool_call_budget", "repeat_budget"]


@pytest.mark.parametrize("field", [*COUNTS, "cost_budget", "time_budget"])
@pytest.mark.parametrize("bad", [-1, True, "5", float("nan"), float("inf")])
def test_a_budget_that_is_no_finite_amount_is_refused_by_name(field, bad):
    with pytest.raises(UsageError, match=field):
        BudgetConfig(**{field: bad})


@pytest.mark.parametrize("field", ["input", "output"])
@pytest.mark.parametrize("bad", [-1, "5", float("nan"), None])
def test_a_price_that_is_no_finite_amount_is_refused_by_name(field, bad):
    with pytest.raises(UsageError, match=f"Price.*{field}"):
        Price(**{"input": 1, "output": 1, field: bad})
