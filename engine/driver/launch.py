"""What a call to `Runner` asks for, checked before anything runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import MISSING, dataclass, field, replace
from typing import Any, TypedDict

from haltwise.budgets.config import BudgetConfig, require_count, require_type
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import require_known
from haltwise.budgets.ledger import Scope
from haltwise.engine.checkpointer import Checkpointer, require_thread_id
from haltwise.engine.core.answers import IfPaused
from haltwise.engine.events import Event
from haltwise.engine.interrupts import Decision
from haltwise.engine.options import Options, Override
from haltwise.engine.parent import Parent
from haltwise.engine.result import RunResult
from haltwise.engine.run import Run
from haltwise.providers.llm import user_code
from haltwise.states.agent import Agent
from haltwise.states.callback import is_async
from haltwise.states.context import RunContext
from haltwise.states.definition import Definition
from haltwise.states.errors import ThreadConflict

Answers = Mapping[str, Decision]


class ResumeOptions(TypedDict, total=False):
    """The options of every call.

    Attributes:
        context: The user's own object, as `ctx.context`. It never reaches a model or a store.
        thread_id: With a checkpointer and no id, one is made up: see `result.thread_id`.
        on_event: A sync or async function that gets every event.
        error_handlers: Functions of the error that may supply an answer, or None to decline.
        llm: Stands in for every model under the run, or maps each to its stand-in.
        parent: The `RunContext` of the tool or node that this run is part of, or None for a
            separate run. By default it is the one that this code is running under.
    """

    context: Any
    checkpointer: Checkpointer | None
    thread_id: str | None
    on_event: Callable[[Event], object] | None
    error_handlers: Mapping[str, Callable[..., Any]] | None
    raise_on_error: bool
    llm: Override | None
    parent: RunContext[Any] | None


class RunOptions(ResumeOptions, total=False):
    """The options of a new prompt.

    Attributes:
        start_in: The state to begin in, wherever the thread was. It may be "agent.state".
        prompt_id: Your own name for it. A thread refuses a second prompt of that name.
        if_paused: What the prompt does to a paused thread: "raise", "reject", or a plain function
            of each `Interrupt` and the message that gives its decision.
    """

    budget: BudgetConfig | None
    start_in: str | None
    prompt_id: str | None
    if_paused: IfPaused


@dataclass(slots=True)
class Launch:
    """One call to `Runner`. With `answers`, even none, it is a resume or a retry.

    Attributes:
        paused: With no store: the paused run, until a resume takes it.
    """

    target: Definition
    prompt: Any
    options: Options
    given: ResumeOptions
    answers: Answers | None = None
    paused: list[Run[Any]] = field(default_factory=list)
    retries: bool = False
    if_paused: IfPaused = "raise"
    checkpointer: Checkpointer | None = field(init=False)
    thread_id: str | None = field(init=False)
    on_event: Callable[..., object] | None = field(init=False)
    parent: Parent | None = field(init=False)

    def __post_init__(self) -> None:
        given = self.given
        self.checkpointer, self.thread_id = given.get("checkpointer"), given.get("thread_id")
        self.on_event = given.get("on_event")
        if self.checkpointer is None:
            if self.thread_id is not None:
                raise UsageError(
                    "thread_id needs a checkpointer, such as SQLiteCheckpointer(path)."
                )
        elif not isinstance(self.checkpointer, Checkpointer):
            raise UsageError(
                f"checkpointer takes a Checkpointer, not {type(self.checkpointer).__name__}."
            )
        elif self.thread_id is None and self.answers is None:
            self.thread_id = os.urandom(8).hex()
        else:
            require_thread_id(self.thread_id)
        if self.on_event is not None and not callable(self.on_event):
            raise UsageError(f"on_event takes a function, not {self.on_event!r}.")
        self.find_parent()

    def find_parent(self) -> None:
        """This is done as `Runner` is called, since `gather` then moves the run to a new task."""
        if "parent" not in self.given:
            self.parent = parent = user_code.get()
            if parent is not None and not parent.is_here():
                self.options = replace(self.options, private=True)
        elif (ctx := self.given["parent"]) is None:
            self.parent = parent = None
        else:
            self.parent = parent = getattr(ctx, "_parent", None)
            if parent is None:
                raise UsageError("parent takes the RunContext that a tool or node got, or None.")
        if parent and parent.in_other_process:
            raise UsageError(
                f"A run in another process cannot be held to the limits of {parent.name}'s run. "
                "Give it parent=None and a budget of its own."
            )

    def find_parent_again(self) -> None:
        """It may have been made outside a tool, and be awaited or entered inside one."""
        if self.parent is None and user_code.get() is not None:
            self.find_parent()

    def spend_from(self, pool: Scope, store: Checkpointer) -> None:
        """Make it an outermost run that spends from `pool`, and keeps its accounts in `store`."""
        self.options = replace(self.options, pool=pool, private=False, store=store)
        self.parent = None

    def to_go_on(self, run: Run[Any]) -> Launch:
        """What a resume or a retry of its `run` starts from."""
        again = copy(self)
        again.paused = [] if self.checkpointer else [run]
        return again

    def take_paused(self, answers: Answers) -> Run[Any]:
        """Only one resume gets it, and not one whose answers do not fit."""
        try:
            run = self.paused.pop()
        except IndexError:
            raise ThreadConflict(
                "This pause has been resumed already. Use the newer result."
            ) from None
        try:
            run.check(answers)
        except BaseException:
            self.paused.append(run)
            raise
        return run

    def quiet(self) -> ResumeOptions:
        """Its options for a run that the caller does not hear of."""
        return {"checkpointer": self.checkpointer, "thread_id": self.thread_id, "parent": None}

    def deliver(self, result: RunResult[Any]) -> RunResult[Any]:
        """Return the result, or raise its error."""
        if result.error and self.given.get("raise_on_error", True):
            raise result.error.with_result(result)
        return result


def launch(
    kind: type, target: Definition, prompt: Any, given: RunOptions, max_turns: int | None = None
) -> Launch:
    """A new prompt. With `Definition` as `kind`, any target will do."""
    if given:
        require_known("Runner", given, RunOptions.__optional_keys__)
    if prompt is MISSING:
        raise UsageError("Runner takes an agent and a prompt, as its first two arguments.")
    if not isinstance(target, kind):
        raise UsageError(
            f"Expected {kind.__name__}, not {target!r}. Runner.arun takes an Agent, arun_graph a "
            "Graph and arun_swarm a Swarm."
        )
    if kind is Agent:
        require_count("max_turns", max_turns, optional=False)
    get: Any = given.get
    options = Options.of(
        get("context"),
        max_turns,
        get("budget"),
        get("error_handlers"),
        get("llm"),
        get("start_in"),
        get("checkpointer"),
        get("prompt_id"),
    )
    require_type("prompt_id", options.prompt_id, str)
    if_paused = get("if_paused", "raise")
    if if_paused not in ("raise", "reject") and (not callable(if_paused) or is_async(if_paused)):
        raise UsageError(f'if_paused is "raise", "reject" or a plain function, not {if_paused!r}.')
    return Launch(target, prompt, options, given, if_paused=if_paused)


def relaunch(
    target: Definition | RunResult[Any],
    answers: Answers | None,
    given: ResumeOptions,
    *,
    retries: bool = False,
) -> Launch:
    """A resume or a retry. A result brings the store and the options that it began with."""
    require_known("Runner", given, ResumeOptions.__optional_keys__)
    if not isinstance(answers, Mapping | None):
        raise UsageError(
            "answers maps interrupt ids to Approve(), Reject(reason) or Answer(value)."
        )
    get: Any = given.get
    store = get("checkpointer")
    options = Options.of(get("context"), None, None, get("error_handlers"), get("llm"), None, store)
    if not isinstance(target, RunResult):
        if not isinstance(target, Definition) or store is None:
            what = "Retry a failed result" if retries else "Resume a paused result"
            raise UsageError(
                f"{what}, or an agent, graph or swarm with checkpointer and thread_id."
            )
        return Launch(target, None, options, given, answers or {}, retries=retries)
    first: Launch | None = target._resume
    needs, done = ("failed", "retried") if retries else ("paused", "resumed")
    if target.status != needs:
        raise UsageError(f"Only a {needs} result can be {done}, and this one is {target.status}.")
    if retries and target.thread_id is None:
        raise UsageError(
            "Only a stored prompt can be retried. Give the run a checkpointer, such as "
            "MemoryCheckpointer()."
        )
    if first is None:
        raise UsageError(
            f"This result is a copy, which cannot be {done}. Pass the agent, graph or swarm, "
            "with checkpointer and thread_id."
        )
    if store and not first.checkpointer:
        raise UsageError("This run began with no checkpointer, so it can go on only in memory.")
    names = {"context": "context", "error_handlers": "handlers", "llm": "override"}
    changed = {name: getattr(options, name) for key, name in names.items() if key in given}
    store = store or first.checkpointer
    given = given | {"checkpointer": store, "thread_id": first.thread_id}
    options = replace(first.options, store=store or first.options.store, **changed)
    return Launch(first.target, None, options, given, answers or {}, first.paused, retries)
