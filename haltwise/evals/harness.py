"""Running the cases and grading them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from haltwise.budgets.config import BudgetConfig, require_count, require_type
from haltwise.budgets.errors import UsageError, describe
from haltwise.engine.core.answers import IfPaused
from haltwise.engine.driver.launch import RunOptions, launch
from haltwise.engine.driver.tasks import task_group
from haltwise.engine.interrupts import Decision, Interrupt
from haltwise.engine.options import Options, Override
from haltwise.engine.run import Run
from haltwise.engine.stores.memory import MemoryCheckpointer
from haltwise.evals.case import Case, Evaluator, Expectations, Grade, PlayFailed, as_evaluators
from haltwise.evals.conversation import Conversation, Setup
from haltwise.evals.grading import checked, graded
from haltwise.evals.pool import Meter, Pool
from haltwise.evals.report import EvalReport, Trial
from haltwise.states.definition import Definition
from haltwise.states.names import as_tuple, composed, require_distinct


async def evaluate(
    target: Definition,
    cases: Iterable[Case],
    *,
    expect: Expectations = (),
    repeats: int = 1,
    concurrency: int = 4,
    budget: BudgetConfig | None = None,
    case_budget: BudgetConfig | None = None,
    max_turns: int | None = None,
    llm: Override | None = None,
    context: Any = None,
    answer: Callable[[Interrupt], Decision | None] | None = None,
    if_paused: IfPaused = "raise",
    on_trial: Callable[[Trial], object] | None = None,
) -> EvalReport:
    """Play each case `repeats` times on an agent, graph or swarm, and grade each trial.

    Args:
        expect: Evaluators for every case, besides its own.
        budget: For the whole set, with its judges and the models that play users.
        case_budget: For the target in each trial. A run that passes it fails.
        max_turns: For each message.
        llm: Stands in for the target's models, and not for a judge's or a user's.
        context: For the cases that have none. It is shared, and not copied.
        answer: Stands in for the human. What it gives None for stays open.
        if_paused: As for `Runner`. With it, the user's next message decides a confirmation.
        on_trial: A sync or async function that gets each trial as it ends, unrun ones too.
    """
    pool = Pool(budget)
    require_count("repeats", repeats, optional=False)
    require_count("concurrency", concurrency, optional=False)
    require_type("case_budget", case_budget, BudgetConfig)
    each_run = _for_each_run(case_budget, budget)
    options = RunOptions(context=context, budget=each_run, llm=llm, if_paused=if_paused)
    harness = _Harness(Setup(target, max_turns, options, answer), pool, on_trial)
    ready = harness.prepare(as_tuple("cases", list(cases), Case), as_evaluators(expect))
    # Each case has its first trial before any has its second, in case the budget runs out.
    trials = [Trial(case, repeat + 1, "unrun") for repeat in range(repeats) for case in ready]
    untried = iter(range(len(trials)))
    async with pool.serving(), task_group() as workers:
        for _ in range(min(concurrency, len(trials))):
            workers.start_soon(harness.work, trials, untried)
    cut_short = any(trial.outcome == "unrun" for trial in trials)
    return EvalReport(target.name, trials, pool.stopped_by if cut_short else None)


@dataclass(frozen=True, slots=True)
class _Harness:
    """One eval's settings, and the workers that play and grade its trials."""

    setup: Setup
    pool: Pool
    on_trial: Callable[[Trial], object] | None

    def prepare(self, cases: tuple[Case, ...], shared: tuple[Evaluator, ...]) -> list[Case]:
        """Each case with a name and all of its evaluators. Mistakes show before any is paid for."""
        if not cases:
            raise UsageError("An eval needs at least one case.")
        target, ceilings = self.setup.target, (self.pool.priced, self.pool.capped)
        options = launch(Definition, target, "", self.setup.options, self.setup.max_turns).options
        options = replace(options, store=MemoryCheckpointer())
        options.preflight(target, *ceilings)
        ready = []
        spellings: dict[str, str] = {}
        for number, case in enumerate(cases, 1):
            name = case.name or str(number)
            try:
                for prompt in case.script:
                    Run.prepare(target, prompt, options)
                _copy_of_context(case)
                if case.user:
                    Options.of().preflight(case.user, *ceilings)
                expect = checked([*as_evaluators(case.expect), *shared], target, self.pool)
            except UsageError as error:
                raise UsageError(f"The case {name!r}: {error}") from None
            group = spellings.setdefault(composed(str(case.group)), case.group)
            ready.append(replace(case, name=name, group=group, expect=expect))
        require_distinct("The eval", "cases", (composed(str(case.name)) for case in ready))
        return ready

    async def work(self, trials: list[Trial], untried: Iterator[int]) -> None:
        for at in untried:
            if not self.pool.is_spent():
                trials[at] = await self._attempt(trials[at])
            if self.on_trial and inspect.isawaitable(told := self.on_trial(trials[at])):
                await told

    async def _attempt(self, trial: Trial) -> Trial:
        case, options, pool = trial.case, self.setup.options, self.pool
        runs, users, judges = Meter(pool, options["budget"]), Meter(pool), Meter(pool)
        context = options["context"] if case.context is None else _copy_of_context(case)
        conversation = Conversation(self.setup, case, context, runs)
        with pool.in_time():
            problem = None
            try:
                await conversation.play(users)
            except PlayFailed as error:
                problem = error.culprit, Grade(False, error.reason)
            trial = replace(trial, sample=conversation.sample, seconds=conversation.seconds)
            was_paid_for = not (runs.cut_short or users.cut_short)
            if was_paid_for and problem:
                trial = replace(trial, outcome="failed", grades=(problem,))
            elif was_paid_for:
                trial = await graded(trial, judges)
        return replace(trial, usage=runs.usage, simulating=users.usage, judging=judges.usage)


def _copy_of_context(case: Case) -> Any:
    try:
        return deepcopy(case.context)
    except Exception as error:  # The object's own code may raise anything.
        raise UsageError(
            f"Its context cannot be copied for each trial ({describe(error)}). To share one "
            "object among the trials, pass it to evaluate as context=."
        ) from None


def _for_each_run(own: BudgetConfig | None, whole: BudgetConfig | None) -> BudgetConfig:
    """One case's calls do not repeat another's, so the set's `repeat_budget` is each run's."""
    limits = [each.repeat_budget for each in (own, whole) if each]
    least = min((limit for limit in limits if limit is not None), default=None)
    return replace(own or BudgetConfig(), repeat_budget=least)
