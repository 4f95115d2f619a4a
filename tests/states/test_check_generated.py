"""The checker against the engine, on generated definitions.

For a longer search: HALTWISE_CHECK_MACHINES=5000 pytest --timeout=0 <this file>
"""

import os
from collections import Counter

import pytest

from haltwise import TransitionEvent, check
from haltwise.states.check.monitor import Monitor
from haltwise.states.run_table import split
from haltwise.testing.traces import observe, replay
from tests.states.machines import MAX_INPUT, World, generate

MACHINES = int(os.environ.get("HALTWISE_CHECK_MACHINES", "60"))
THREADS = 4


@pytest.fixture(scope="module")
def checked():
    def each(seed):
        case = generate(seed)
        report = check(case.target, rules=case.rules, max_input_tokens=MAX_INPUT, **case.limits)
        return seed, case, report

    return [each(seed) for seed in range(MACHINES)]


def contradictions(report, result, events, first):
    """The findings that this run shows to be false."""
    moves = [event for event in events if isinstance(event, TransitionEvent)]
    entered = {(m.machine, name) for m in moves for name in (m.source, split(m.source)[0])}
    for finding in report.errors:
        whole = finding.machine == finding.subject == report.target
        if finding.kind == "unreachable_state":
            wrong = (finding.machine, finding.subject) in entered
        else:
            cannot_finish = whole and finding.kind == "out_of_reach"
            wrong = cannot_finish and first and result.status == "completed"
        if wrong:
            yield finding


def test_no_run_passes_the_bound_breaks_a_proved_rule_or_belies_a_finding(checked):
    tally = Counter()
    for seed, case, report in checked:
        monitor = Monitor(case.target, case.rules)
        for thread in range(THREADS):
            monitor.reset()
            for at, (result, events, seconds) in enumerate(World(seed * 99 + thread).thread(case)):
                monitor.prompt()
                for event in events:
                    observe(monitor, event)
                assert report.bound.passed_by(result.usage, seconds) == [], seed
                assert list(contradictions(report, result, events, at == 0)) == [], seed
                tally["at the bound"] += result.usage.turns == report.bound.turns
            assert [rule for rule in monitor.broken if rule in report.proved] == [], seed
            tally["broken"] += len(monitor.broken)
        tally["proved"] += len(report.proved)
    # Or else the runs are too tame to show anything.
    assert min(tally.values()) > MACHINES


def test_every_counterexample_replays(checked):
    replayed = 0
    for seed, case, report in checked:
        for finding in report.findings:
            assert finding.kind != "unproved_rule", seed
            if finding.kind == "broken_rule":
                again = replay(case.target, finding.trace, rules=[finding.rule], **case.limits)
                assert again.broken == [finding.rule], seed
                replayed += 1
    assert replayed > MACHINES
