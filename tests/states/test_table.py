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
    def __init__(self, table, allowed=None):
        self.position, self.allowed, self.heard = table.positions["a"], allowed, []

    def matches(self, edge, value):
        return self.affords(edge.to, value)

    def affords(self, budget, value):
        self.heard.append(f"{budget}?")
        return self.allowed is None or budget in self.allowed

    def entered(self, source, edge, value):
        assert (source.place, self.position.place) == (edge.source, edge.to)
        self.heard.append((edge.to, value))

    def fire(self, event="next", value=None):
        return self.position.triggers[event](self, value)


def table_of(*edges):
    return Table("t", dict.fromkeys("abc", "visit"), edges)


def ring():
    edges = [Edge(source, "next", to, ("turn",)) for source, to in ("ab", "bc", "ca")]
    return table_of(*edges, Edge(ANY, "stop", "done"))


def test_one_machine_serves_many_runs_at_once():
    table = ring()
    cursors = [Cursor(table) for _ in range(5000)]
    for step in range(2):
        for number, cursor in enumerate(cursors):
            if number % 3 > step:
                cursor.fire()
    assert [cursor.position.place for cursor in cursors] == ["abc"[n % 3] for n in range(5000)]


def test_one_machine_serves_many_threads():
    table = ring()

    def walk(steps):
        cursor = Cursor(table)
        for step in range(1, steps + 1):
            assert (cursor.fire(), cursor.position.place) == (True, "abc"[step % 3])
        return cursor.position.place

    with ThreadPoolExecutor(8) as pool:
        assert "".join(pool.map(walk, range(3000, 3009))) == "abc" * 3


def test_a_transition_logs_nothing_above_debug_and_never_its_value(caplog):
    with caplog.at_level(logging.DEBUG):
        assert [Cursor(ring(), paid).fire(value="SECRET") for paid in ("turn", "")] == [True, False]
    assert {record.levelno for record in caplog.records} == {logging.DEBUG}
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(
    ("allowed", "place", "heard"),
    [("bc", "b", ["b?", ("b", 7)]), ("c", "c", ["b?", "c?", ("c", 7)]), ("", "a", ["b?", "c?"])],
)
def test_the_first_row_that_is_allowed_is_entered(allowed, place, heard):
    first = Edge("a", "next", "b", row=Row("a", "t", "b", when=bool))
    cursor = Cursor(table_of(first, Edge("a", "next", "c", ("c",))), allowed)
    cursor.fire(value=7)
    assert (cursor.position.place, cursor.heard) == (place, heard)


def test_nothing_leaves_done():
    assert ring().positions["done"].triggers == {}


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
