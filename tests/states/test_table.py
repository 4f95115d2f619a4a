"""The run table, and the unusual use of `transitions` that every table depends on."""

import logging
from concurrent.futures import ThreadPoolExecutor
from graphlib import TopologicalSorter

import pytest
from hypothesis import given

from haltwise import Agent, Row
from haltwise.states.run_table import RUN
from haltwise.states.table import ANY, Edge, Table
from tests.engine.generate import World, specs


class Cursor:
    def __init__(self, state="a", matching=True, paying=True):
        self.state, self.matching, self.paying, self.asked = state, matching, paying, []

    def matches(self, edge):
        self.asked.append("matches")
        return self.matching

    def affords(self, edge):
        self.asked.append("affords")
        return self.paying


def ring():
    edges = [Edge(source, "next", to) for source, to in ("ab", "bc", "ca")]
    return Table.of("ring", "abc", [*edges, Edge(ANY, "stop", "done")])


def fire(table, cursor, event="next"):
    return table.triggers[cursor.state][event](cursor)


def test_one_machine_serves_many_runs_at_once():
    table, cursors = ring(), [Cursor() for _ in range(5000)]
    for step in range(2):
        for number, cursor in enumerate(cursors):
            if number % 3 > step:
                fire(table, cursor)
    assert [cursor.state for cursor in cursors] == ["abc"[n % 3] for n in range(5000)]


def test_one_machine_serves_many_threads():
    table = ring()

    def walk(steps):
        cursor = Cursor()
        for step in range(1, steps + 1):
            assert (fire(table, cursor), cursor.state) == (True, "abc"[step % 3])
        return cursor.state

    with ThreadPoolExecutor(8) as pool:
        assert "".join(pool.map(walk, range(3000, 3009))) == "abc" * 3


def test_a_transition_logs_nothing_taken_or_not(caplog):
    table = ring()
    _ = table.triggers
    with caplog.at_level(logging.DEBUG):
        assert [fire(table, Cursor(paying=paying)) for paying in (True, False)] == [True, False]
    assert caplog.records == []


@pytest.mark.parametrize(
    ("matching", "paying", "state", "asked"),
    [
        (True, True, "b", ["matches", "affords"]),
        (False, True, "c", ["matches", "affords"]),
        (False, False, "a", ["matches", "affords"]),
    ],
)
def test_the_first_row_that_matches_and_is_paid_for_is_taken(matching, paying, state, asked):
    edges = [Edge("a", "next", "b", row=Row("a", "t", "b")), Edge("a", "next", "c")]
    cursor = Cursor(matching=matching, paying=paying)
    fire(Table.of("t", "abc", edges), cursor)
    assert (cursor.state, cursor.asked) == (state, asked)


def test_nothing_leaves_done():
    assert ring().triggers["done"] == {}


def assert_no_free_cycle(edges):
    free = TopologicalSorter()
    for edge in edges:
        if not edge.spends:
            free.add(edge.to, edge.source)
    free.prepare()


def test_every_cycle_of_the_run_table_spends_something():
    table = Agent("plain").compiled
    assert {edge.event for edge in table.edges} == {edge.event for edge in RUN}
    assert set(table.states) == {
        *("guardrail_in", "llm_step", "tool_exec", "paused", "handoff", "guardrail_out", "done")
    }
    assert_no_free_cycle(table.edges)


def test_only_a_turn_or_a_retry_leads_to_a_request():
    spent = {edge.event: edge.spends for edge in RUN if edge.to == "llm_step"}
    assert (spent.pop("retry"), spent.pop("reserve")) == (("retry",), ("tokens",))
    assert set(spent.values()) == {("turn",)}


@given(specs())
def test_every_cycle_of_every_table_spends_something_and_every_state_can_stop(spec):
    for definition in World(spec).target.reach:
        table = definition.compiled
        # A tool's row uses up a call of the reply in hand. EXHAUSTED needs its visit's turns spent.
        paid = ("returned:", "failed:", "exhausted")
        assert_no_free_cycle(edge for edge in table.edges if not edge.event.startswith(paid))
        assert {edge.source for edge in table.edges if edge.to == "done"} == set(table.states[:-1])
        assert all(edge.to in table.states for edge in table.edges)
