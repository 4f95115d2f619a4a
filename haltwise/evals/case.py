"""A case, and what its evaluators are given and give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import groupby, pairwise
from typing import Any

from haltwise.budgets.config import require_count, require_type
from haltwise.budgets.errors import UsageError
from haltwise.engine.content import shown
from haltwise.engine.events import ToolDeniedEvent
from haltwise.engine.items import RunItem
from haltwise.engine.result import RunResult
from haltwise.states.agent import Agent
from haltwise.states.callback import name_of
from haltwise.states.definition import Definition
from haltwise.states.names import as_tuple
from haltwise.states.run_table import split


@dataclass(frozen=True, slots=True)
class Grade:
    """An evaluator's verdict on one sample."""

    passed: bool
    reason: str = ""


class PlayFailed(Exception):
    """The error of a trial that could not be played to its end. `culprit` names what went wrong."""

    def __init__(self, culprit: str, reason: str) -> None:
        self.culprit, self.reason = culprit, reason


@dataclass(frozen=True, slots=True)
class Exchange:
    """One message from the user, and the result that it led to."""

    prompt: Any
    result: RunResult[Any]

    @property
    def text(self) -> str:
        """The output, as JSON if it is typed. Empty unless the run completed."""
        return shown(self.result.final_output) if self.result.status == "completed" else ""


@dataclass(frozen=True, slots=True)
class Sample:
    """One play of a case, as an evaluator sees it.

    Attributes:
        target: The agent, graph or swarm that ran.
        context: The context, as the tools left it.
        calls: The names of the agent and the tool, for each call that started, at any depth.
        denials: Each call that was denied, at any depth, in order.
        unseen_calls: How many more calls started, in runs that a result does not list.
    """

    case: Case
    target: Definition
    context: Any
    exchanges: tuple[Exchange, ...]
    calls: tuple[tuple[str, str], ...]
    denials: tuple[ToolDeniedEvent, ...]
    unseen_calls: int = 0

    @property
    def result(self) -> RunResult[Any]:
        """The last message's."""
        return self.exchanges[-1].result

    @property
    def text(self) -> str:
        """The last message's."""
        return self.exchanges[-1].text

    @property
    def tools(self) -> tuple[str, ...]:
        return tuple(tool for _, tool in self.calls)

    @property
    def path(self) -> tuple[str, ...]:
        """The states, nodes or members that the target went through.

        An agent with no states goes by its name, and staying in one place counts once.
        """
        results = without_resumed([each.result for each in self.exchanges])
        moves = [move for each in results for move in each.transitions if len(move.path) == 1]
        if isinstance(self.target, Agent):
            places = [split(move.source)[0] or move.machine for move in moves]
        else:
            places = [move.to for move in moves if move.to not in ("guardrail_out", "done")]
        return tuple(place for place, _ in groupby(places))


def without_resumed(results: Sequence[RunResult[Any]]) -> list[RunResult[Any]]:
    """Leaves out each pause that the next result went on from, since that one holds all of it."""
    kept = [
        each
        for each, following in pairwise(results)
        if each.status != "paused" or len(up_to_prompt(each)) != len(up_to_prompt(following))
    ]
    return [*kept, results[-1]]


def up_to_prompt(result: RunResult[Any]) -> list[RunItem]:
    return result.conversation_history[: -len(result.new_items) or None]


@dataclass(frozen=True, slots=True)
class Evaluator:
    """A sync or async function of the `Sample` that gives a bool or a `Grade`, and its name.

    Attributes:
        preflight: Refuses, before anything is spent, a target that it could not grade. It is also
            told whether there is a cost budget.
        decides_ending: It says how the runs must end, which is otherwise by completing.
    """

    name: str
    fn: Callable[[Sample], Any]
    preflight: Callable[[Definition, bool], None] | None = None
    decides_ending: bool = False


Expectations = Sequence[Evaluator | Callable[[Sample], Any]]


def as_evaluators(given: Expectations) -> tuple[Evaluator, ...]:
    made = []
    for each in as_tuple("expect", given):
        if not (isinstance(each, Evaluator) or callable(each)):
            raise UsageError(f"expect takes evaluators such as contains(...), not {each!r}.")
        made.append(each if isinstance(each, Evaluator) else Evaluator(name_of(each), each))
    return tuple(made)


@dataclass(frozen=True, slots=True)
class Case:
    """A prompt or a conversation, and what the target must do with it to pass.

    Attributes:
        messages: In place of `prompt`: what the user says, in order, on one thread.
        user: An agent that plays the user, once any `prompt` or `messages` have been sent.
        max_messages: The most that `user` may send.
        name: Its number by default.
        group: Cases of one group get a pass rate of their own.
        context: Each trial gets a deep copy as `ctx.context`.
        data: Anything that your own evaluators need.
    """

    prompt: Any = None
    expect: Expectations = ()
    _: KW_ONLY
    messages: Sequence[Any] | None = None
    user: Agent[Any] | None = None
    max_messages: int = 10
    name: str = ""
    group: str = ""
    context: Any = None
    data: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "expect", as_evaluators(self.expect))
        require_type("user", self.user, Agent)
        require_count("max_messages", self.max_messages, optional=False)
        if self.messages is None:
            return
        if not (isinstance(self.messages, list | tuple) and self.messages):
            raise UsageError(f"messages takes a list of one or more, not {self.messages!r:.80}.")
        if self.prompt is not None:
            raise UsageError("A case has a prompt or messages, not both. Put the prompt first.")

    @property
    def script(self) -> Sequence[Any]:
        """The messages that are written beforehand."""
        return self.messages or ([] if self.user and self.prompt is None else [self.prompt])
