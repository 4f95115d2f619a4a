"""The run table is the machine: no row of it can be removed or redirected unnoticed.

Each row has a run that takes it. A change must make that run raise, or make it do something else
in the world. The transitions that it reports would prove nothing: a mere log would change too.
"""

from collections import Counter
from copy import copy
from dataclasses import replace
from itertools import count

import pytest
import transitions

from haltwise import (
    DONE,
    REPLY,
    Agent,
    Answer,
    BudgetConfig,
    Handoff,
    HandoffConfig,
    LLMConfig,
    LLMError,
    Row,
    State,
    Swarm,
    Verdict,
)
from haltwise.engine.core.agent import AgentMachine
from haltwise.engine.core.machine import IllegalEvent, Machine
from haltwise.states import run_table
from haltwise.states.run_table import PHASES, RUN, split
from haltwise.states.table import ANY
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import Go, act, guard, node, on_virtual_time, tool
from tests.engine.stores import resume, thread, to_all


class Scene:
    """Runs whose models, tools and guardrails note in `log` each time that they are called."""

    def __init__(self):
        self.log, self.go = [], Go()

    def agent(self, *script, name="a", verdicts=(), **options):
        replies, verdicts = list(script), list(verdicts)

        def reply(request):
            self.log.append((name, [each.text for each in request.messages]))
            return replies.pop(0) if replies else "Off script."

        async def judge(answer):
            self.log.append(("judged", answer))
            return verdicts.pop(0) if verdicts else Verdict.allow()

        options |= {"input_guardrails": [guard(Verdict.allow(), log=self.log)]}
        return Agent(name, llm=ScriptedLLM(reply), output_guardrails=[judge], **options)

    def payer(self, **options):
        return self.agent(call("pay"), "Done.", tools=[tool("pay", log=self.log, **options)])

    async def plain(self):
        return await self.go(self.payer())

    async def under_a_ceiling(self):
        return await self.go(self.payer(), budget=BudgetConfig(token_budget=100_000))

    async def retried(self):
        down = LLMError("Down.", kind="server", retryable=True)
        return await self.go(self.agent(down, "Done.", llm_config=LLMConfig(num_retries=1)))

    async def empty_reply(self):
        return await self.go(self.agent("", "Done."))

    async def denied_answer(self):
        return await self.go(self.agent("Rude.", "Done.", verdicts=[Verdict.deny("Be kind.")]))

    async def approved(self):
        paused = await self.go(self.payer(requires_approval=True))
        self.log.append(paused.status)
        return await resume(paused, to_all(paused))

    async def in_doubt(self):
        table = [Row("open", "pay", "paid"), Row("open", REPLY, DONE)]
        states = [State("open", tools=[tool("pay", after=None, log=self.log)]), State("paid")]
        target, saved = self.agent(call("pay"), "Done.", states=states, table=table), thread()
        await self.go(target, budget=BudgetConfig(time_budget=5), **saved)
        paused = await self.go(target, **saved)
        return await resume(paused, to_all(paused, Answer("ok")))

    def handing(self, **options):
        target = self.agent("Done.", name="b")
        return self.agent(call("transfer_to_b"), "Stayed.", handoffs=[Handoff(target, **options)])

    async def handoff(self):
        return await self.go(self.handing())

    async def failed_handoff(self):
        async def hook():
            await act(ValueError("No."))

        return await self.go(self.handing(on_handoff=hook, config=HandoffConfig("continue")))

    async def swarm(self):
        members = [self.agent(call("transfer_to_b")), self.agent("Done.", name="b")]
        return await self.go(Swarm("s", members=members))

    async def stopped(self):
        return await self.go(self.payer(), max_turns=1)

    async def handled(self):
        handlers = {"max_turns": node("Sorry.")}
        return await self.go(self.payer(), max_turns=1, error_handlers=handlers)


TAKEN_BY = {
    "guardrail_in passed": Scene.plain,
    "guardrail_in in_doubt": Scene.in_doubt,
    "llm_step reserve": Scene.under_a_ceiling,
    "llm_step retry": Scene.retried,
    "llm_step invalid": Scene.empty_reply,
    "llm_step calls": Scene.plain,
    "llm_step reply": Scene.plain,
    "tool_exec results": Scene.plain,
    "tool_exec ask": Scene.approved,
    "paused answer": Scene.approved,
    "tool_exec transfer": Scene.handoff,
    "handoff accepted": Scene.handoff,
    "handoff failed": Scene.failed_handoff,
    "handoff leave": Scene.swarm,
    "guardrail_out denied": Scene.denied_answer,
    "guardrail_out passed": Scene.plain,
    "* handled": Scene.handled,
    "* stop": Scene.stopped,
}


def name_of(row):
    return f"{row.source} {row.event}"


def play(row):
    """The result of the run that takes `row`, and all that a user would notice of that run."""
    scene = Scene()
    result = on_virtual_time(TAKEN_BY[name_of(row)], scene)
    errors = [type(each) for each in result.errors]
    return result, (scene.log, result.status, result.final_output, errors, result.usage.turns)


def change(monkeypatch, row, *instead):
    """For the agents that are built from here on."""
    rows = (new for each in RUN for new in (instead if each is row else (each,)))
    monkeypatch.setattr(run_table, "RUN", tuple(rows))


@pytest.fixture(autouse=True)
def finite(monkeypatch):
    """A redirected row can close a cycle that spends nothing, which a run follows for ever."""
    entered, moves = Machine.entered, count()

    def counted(*arguments):
        if next(moves) > 200:
            raise RuntimeError("The run goes round in a circle.")
        entered(*arguments)

    monkeypatch.setattr(Machine, "entered", counted)


each_row = pytest.mark.parametrize("row", RUN, ids=name_of)


@each_row
def test_each_row_has_a_run_that_takes_it_and_always_goes_the_same_way(row):
    result, noticed = play(row)
    taken = [each for each in result.transitions if each.event == row.event]
    assert any(row.source in (ANY, split(each.source)[1]) for each in taken)
    assert play(row)[1] == noticed


@each_row
def test_without_its_row_an_event_raises_and_names_the_state(row, monkeypatch):
    change(monkeypatch, row)
    state = r"\w+" if row.source == ANY else row.source
    with pytest.raises(IllegalEvent, match=f"{state}' .* no row for the event '{row.event}'"):
        play(row)


@pytest.mark.parametrize(
    ("row", "to"),
    [
        pytest.param(row, to, id=f"{name_of(row)} to {to}")
        for row in RUN
        for to in (*PHASES, "done")
        if to != row.to
    ],
)
def test_a_row_that_is_redirected_makes_its_run_raise_or_go_another_way(row, to, monkeypatch):
    _, usual = play(row)
    change(monkeypatch, row, replace(row, to=to))
    try:
        _, noticed = play(row)
    except Exception as error:
        noticed = error
    assert noticed != usual


@each_row
def test_every_move_is_made_by_the_library(row, monkeypatch):
    trigger, made = transitions.Event.trigger, []

    def watched(event, *arguments):
        made.append(event.name)
        return trigger(event, *arguments)

    monkeypatch.setattr(transitions.Event, "trigger", watched)
    result, _ = play(row)
    assert Counter(made) >= Counter(each.event for each in result.transitions)
    assert row.event in made


@each_row
def test_a_condition_changes_no_field(row, monkeypatch):
    asked = []

    def watch(condition):
        def watched(machine, what, value):
            parts = (machine, machine.memory, machine.counts, machine.scope, machine.episode, value)
            before = [*map(fields, parts)]
            try:
                return condition(machine, what, value)
            finally:
                asked.append(before == [*map(fields, parts)])

        return watched

    for name in ("matches", "affords"):
        monkeypatch.setattr(AgentMachine, name, watch(getattr(AgentMachine, name)))
    play(row)
    assert asked and all(asked)


def fields(part):
    names = [*getattr(part, "__dict__", ()), *getattr(part, "__slots__", ())]
    values = {name: getattr(part, name, None) for name in names}
    return {k: copy(v) if isinstance(v, dict | list | set) else id(v) for k, v in values.items()}


def test_a_row_cannot_name_a_budget_that_nothing_charges(monkeypatch):
    change(monkeypatch, RUN[0], replace(RUN[0], spends=("luck",)))
    with pytest.raises(NotImplementedError, match="no budget 'luck'"):
        play(RUN[0])


def test_the_table_says_where_the_next_prompt_begins():
    async def second_state(scene, has_edge):
        states = [State("one", next_prompt="two"), State("two")]
        target, saved = scene.agent("Hi.", "Hi.", states=states), thread()
        if not has_edge:
            del target.plan.table.rows["one.tool_exec"]["next_prompt"]
        await scene.go(target, **saved)
        return (await scene.go(target, **saved)).state

    assert [on_virtual_time(second_state, Scene(), each) for each in (True, False)] == [
        "two",
        "one",
    ]
