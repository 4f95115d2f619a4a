"""Tools, guards and small builders for the checker's tests."""

from haltwise import DONE, OK, Agent, Graph, Row, check
from haltwise.testing import ScriptedLLM
from haltwise.testing.traces import replay

LLM = ScriptedLLM([])


def never_called(*_):
    raise AssertionError("The checker called the user's code.")


def verify() -> bool:
    never_called()


def refund() -> str:
    never_called()


def close() -> str:
    never_called()


def is_known(value):
    never_called()


def step(value):
    never_called()


def agent(name="desk", **options):
    return Agent(name, **{"llm": LLM, **options})


def line(name="line", **nodes):
    """A graph that visits each node once."""
    rows = [Row(a, OK, b) for a, b in zip(nodes, [*list(nodes)[1:], DONE], strict=True)]
    return Graph(name, nodes=nodes, table=rows)


def holds(target, rule, **limits):
    """The verdict. A counterexample has been replayed on the engine."""
    return trace_of(target, rule, **limits) is None


def trace_of(target, rule, **limits):
    report = check(target, rules=[rule], **limits)
    if report.proved == (rule,):
        return None
    (finding,) = [each for each in report.findings if each.rule is rule]
    assert finding.kind == "broken_rule"
    assert not report.ok
    assert replay(target, finding.trace, rules=[rule], **limits).broken == [rule]
    return finding.trace
