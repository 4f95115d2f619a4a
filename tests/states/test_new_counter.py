"""A counter that is added as docs/architecture.md says is enforced and checked."""

from dataclasses import dataclass
from itertools import product

import pytest

from haltwise import EXHAUSTED, BudgetExceeded, Row, Runner, State, check, function_tool
from haltwise.states import plan, run_table
from haltwise.states.counters import Admission, Var, use
from haltwise.testing import ScriptedLLM, call
from haltwise.testing.traces import replay
from tests.states.check_samples import agent

TURNS = 6


def over():
    return BudgetExceeded("It has been counted twice.", budget="new")


@dataclass(frozen=True, eq=False)
class Limited(State):
    most: int = 0


@pytest.fixture
def count(monkeypatch):
    """Let these events happen `most` times in each visit to a state that has that option."""

    def add(events, error):
        usual = run_table.counted

        def counted(name, stage, edge):
            most = edge.event in events and getattr(stage.declared, "most", 0)
            new = [use(Var("new", None, "visit"), most, error=error)] if most else []
            return (*usual(name, stage, edge), *new)

        monkeypatch.setattr(run_table, "counted", counted)

    return add


def desk(max_turns):
    states = [Limited("first", 2, can_reply=False, max_turns=max_turns), State("last", max_turns=1)]
    return agent(states=states, table=[Row("first", EXHAUSTED, "last")] if max_turns else [])


def most_turns(target):
    runs = (
        Runner.run(target, "go", llm=ScriptedLLM(replies), max_turns=TURNS, raise_on_error=False)
        for replies in product(["", call("unlisted")], repeat=TURNS)
    )
    return max(run.usage.turns for run in runs)


@pytest.mark.parametrize(
    ("events", "error", "max_turns", "turns"),
    [
        (("invalid", "calls"), over, None, 3),
        (("invalid", "results"), over, None, 3),
        (("invalid", "results"), None, 50, 4),
        (("invalid",), over, None, TURNS),
        (("calls",), over, None, TURNS),
        (("calls",), over, 4, 5),
    ],
)
def test_the_bound_is_that_of_the_longest_run(count, events, error, max_turns, turns):
    count(events, error)
    target = desk(max_turns)
    assert most_turns(target) == check(target, max_turns=TURNS).bound.turns == turns


def test_a_row_that_only_invalid_replies_reach_has_a_trace_that_replays(count):
    count(("invalid",), None)
    target = desk(50)
    (finding,) = (each for each in check(target).findings if each.subject == "last")
    assert str(finding.trace).count("the model gives an invalid reply") == 3
    assert replay(target, finding.trace).results[0].state == "last"


@pytest.mark.parametrize(("lifetime", "bound"), [("prompt", 2), ("visit", None)])
def test_a_limit_in_admission_bounds_the_calls_if_it_lasts_the_prompt(monkeypatch, lifetime, bound):
    op = use(Var("new", None, lifetime), 2)
    monkeypatch.setattr(plan, "admission", lambda _: Admission((op.test(),), (op,), ()))
    starts = []

    @function_tool
    def ping() -> str:
        starts.append(1)
        return "pong"

    target = agent(tools=[ping])
    Runner.run(target, "go", llm=ScriptedLLM([*[call("ping")] * 4, "done"]))
    assert len(starts) == 2
    assert check(target).bound.tool_calls == bound


@pytest.mark.parametrize("event", ["accepted", "leave", "retry", "ask", "stop"])
def test_a_counter_is_refused_where_the_checker_would_not_follow_it(count, event):
    count((event,), over)
    with pytest.raises(NotImplementedError, match=f"no counter on the event '{event}'"):
        check(desk(None))


@pytest.mark.parametrize("on", ["an edge", "a tool"])
def test_a_counter_cannot_outlast_the_prompt_as_the_engine_would_forget_it(monkeypatch, on):
    op = use(Var("new", None, "thread"), 1)
    if on == "a tool":
        monkeypatch.setattr(plan, "admission", lambda _: Admission((op.test(),), (op,), ()))
    else:
        monkeypatch.setattr(run_table, "counted", lambda *_: (op,))
    with pytest.raises(NotImplementedError, match="'new' cannot outlast a prompt"):
        check(agent(tools=[function_tool(lambda: "pong", name="ping")]))
