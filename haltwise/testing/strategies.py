"""Hypothesis strategies, for property tests of your own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from hypothesis import note
from hypothesis import strategies as st
from pydantic_core import to_json

from haltwise.budgets.price import Price
from haltwise.engine.result import RunResult
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMRequest, Schema
from haltwise.states.agent import Agent
from haltwise.states.callback import return_type
from haltwise.states.graph import Graph
from haltwise.states.guardrail import Verdict
from haltwise.states.swarm import Swarm
from haltwise.states.tool import FunctionTool, ToolLike, tool_name
from haltwise.testing.dice import Dice
from haltwise.testing.memory import ModelMemory
from haltwise.testing.report import transcript
from haltwise.testing.scripted import Reply, ScriptedLLM
from haltwise.testing.simulation import Simulation
from haltwise.testing.steps import model_outcome
from haltwise.testing.subject import Subject, SubjectOptions
from haltwise.testing.values import Values, typed
from haltwise.testing.world import HABITS, Experience, Model, World

__all__ = ["calls", "hostile_llms", "replies", "results", "runs", "verdicts"]

_VALUES = Values()


def calls(tool: ToolLike) -> st.SearchStrategy[ToolCall]:
    """Calls to `tool`, with arguments that fit its schema."""
    made = tool if isinstance(tool, FunctionTool) else FunctionTool(tool)
    arguments = _VALUES.of_schema(made.shape.schema.schema)
    return arguments.map(lambda value: ToolCall("", made.name, to_json(value).decode()))


def results(fn: ToolLike) -> st.SearchStrategy[Any]:
    """Values of the type that a tool or function is declared to return. It is never called."""
    kind = fn.returns if isinstance(fn, FunctionTool) else return_type(fn)
    return _VALUES.of_type(kind, f"The result of {tool_name(fn)}").map(partial(typed, kind=kind))


def verdicts() -> st.SearchStrategy[Verdict]:
    return (
        st.just(Verdict.allow()) | _VALUES.text.map(Verdict.trip) | _VALUES.text.map(Verdict.deny)
    )


@st.composite
def replies(draw: st.DrawFn, request: LLMRequest) -> Reply:
    """What a hostile model may do with `request`, as a reply for `ScriptedLLM`."""
    return _reply(_model(draw, (60,)), request)


@st.composite
def hostile_llms(draw: st.DrawFn, *, price: Price | None = None) -> ScriptedLLM:
    """Models for real `Runner` calls, where your tools do run. Each draws its replies as asked."""
    return ScriptedLLM(partial(_reply, _model(draw(st.data()).draw)), price=price)


def runs(
    target: Agent[Any] | Graph | Swarm, **options: Unpack[SubjectOptions]
) -> st.SearchStrategy[RunResult[Any]]:
    """The results of runs such as `fuzz` makes, with the same options and the same checks."""
    subject = Subject(target, options)

    @st.composite
    def results_of_runs(draw: st.DrawFn) -> RunResult[Any]:
        simulation = Simulation(subject)
        try:
            # A new `Experience`, as Hypothesis needs each example to stand alone.
            World(subject, _dice(draw), Experience()).play(simulation)
            simulation.compare()
        finally:
            note("\n".join(transcript(simulation.lines)))
        return simulation.results[-1]

    return results_of_runs()


def _dice(draw: Callable[..., Any]) -> Dice:
    return Dice(lambda count: draw(st.integers(0, count - 1)), lambda strategy, _: draw(strategy))


def _model(draw: Callable[..., Any], rates: tuple[int, ...] = (0, 15, 40)) -> Model:
    def answer(request: LLMRequest) -> str:
        if request.output is None:
            return str(draw(_VALUES.text))
        return to_json(draw(_VALUES.of_schema(request.output.schema))).decode()

    def arguments(tool: Schema) -> Any:
        return memory.arguments(draw(_VALUES.of_schema(tool.schema)), tool, (), {})

    dice = _dice(draw)
    memory = ModelMemory(dice, [])
    habit, mischief = dice.one_of(HABITS), dice.one_of(rates)
    return Model(dice, habit, mischief, memory, arguments, answer)


def _reply(model: Model, request: LLMRequest) -> Reply:
    handoffs = [tool.name for tool in request.tools if tool.name.startswith("transfer_to_")]
    step = model.step(request, handoffs)
    return step.value if step.does == "says" else model_outcome(step, "The provider failed.")
