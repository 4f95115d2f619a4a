"""`assert_terminates` and `fuzz`: many generated runs, and the shortest account of a bad one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, Unpack

from haltwise.budgets.config import require_count
from haltwise.budgets.errors import UsageError
from haltwise.states.agent import Agent
from haltwise.states.definition import Definition
from haltwise.states.errors import CallbackError
from haltwise.states.graph import Graph
from haltwise.states.names import as_tuple, suggest
from haltwise.states.row import Row
from haltwise.states.swarm import Swarm
from haltwise.testing.dice import Dice
from haltwise.testing.report import Failure, FuzzReport, transcript
from haltwise.testing.shrink import shrink
from haltwise.testing.simulation import Simulation
from haltwise.testing.steps import Step
from haltwise.testing.subject import Subject, SubjectOptions
from haltwise.testing.values import Strategy, examples
from haltwise.testing.watch import Broken, Waypoint
from haltwise.testing.world import Experience, World

FINISHES = "A cooperative model can finish"

_PROBES = 40
_MORE_TURNS = 5
"""A probe has this many times `max_turns`, so that a long way is not taken for a loop."""

_SIMPLEST = 6
_NOT_AGAIN = " It did not happen again on the same steps, so your code keeps some state."


def fuzz(
    target: Agent[Any] | Graph | Swarm,
    *,
    runs: int = 200,
    seed: int = 0,
    script: Sequence[Step] | None = None,
    must_finish: bool = True,
    **options: Unpack[SubjectOptions],
) -> FuzzReport:
    """Run `target` in generated worlds, on virtual time, and report the first check that fails.

    No model is called, and no tool, node, guardrail, hook or async instructions run unless in
    `real`. The pure functions do: `when`, verdicts, instructions, filters, selectors and inputs.

    Args:
        script: The steps of one run to make, in place of generated ones.
        must_finish: Fail if there is a state from which even a cooperative model can only run
            into a limit on its steps, or if your own functions raise and no run completes.
    """
    require_count("runs", runs, optional=False)
    require_count("seed", seed, 0, optional=False)
    subject = Subject(target, options)
    search = _Fuzzing(subject, runs, seed)
    failure = search.generate(runs) if script is None else search.follow(script)
    if failure is None and must_finish:
        failure = search.find_loop()
    if failure is None and must_finish and script is None:
        failure = search.find_callback_error()
    untaken = tuple(f"{each.name}: {row!r}" for each, row in search.untaken())
    endings = dict(search.endings.most_common())
    idle = tuple(name for name in subject.watched if name not in search.started)
    return FuzzReport(target.name, search.runs, seed, endings, untaken, failure, idle)


def assert_terminates(
    target: Agent[Any] | Graph | Swarm,
    *,
    runs: int = 200,
    seed: int = 0,
    script: Sequence[Step] | None = None,
    must_finish: bool = True,
    every_row: bool = False,
    **options: Unpack[SubjectOptions],
) -> FuzzReport:
    """As `fuzz`, but a failure raises `AssertionError`, with its transcript and script.

    Args:
        every_row: Fail too if some row was never taken.
    """
    __tracebackhide__ = True
    report = fuzz(target, runs=runs, seed=seed, script=script, must_finish=must_finish, **options)
    if report.failure:
        raise AssertionError(str(report)) from report.failure.cause
    if every_row and report.rows_never_taken:
        rows = str(report).partition("\n")[2]
        raise AssertionError(f"Some rows were never taken. Give results= or more runs.\n{rows}")
    return report


class _Fuzzing:
    """The generated runs of one call to `fuzz`.

    Half of them go on from a waypoint that few have reached, or that has a row not yet taken.
    Under policies, half go on from a foothold: a short way to the results of some set of tools.
    Hypothesis makes a pool of values for each strategy. Drawing from a pool is many times
    quicker than a Hypothesis example for each run. A list of examples is its own pool.
    """

    def __init__(self, subject: Subject, runs: int, seed: int) -> None:
        self._subject, self._seed, self._random = subject, seed, Random(seed)
        self._pool_size = min(24 + runs // 20, 1000) + 30 * min(len(subject.values.wanted), 8)
        self._pools = dict(subject.listed)
        self._dice = Dice(self._random.randrange, self._draw)
        self._experience = Experience()
        self._ways: dict[Waypoint, list[Step]] = {}
        self._footholds: dict[frozenset[str], list[list[Step]]] = {}
        self._visits: Counter[Waypoint] = Counter()
        self._escaped: set[Waypoint] = set()
        self._callback_failed: tuple[Simulation, CallbackError] | None = None
        self.runs = 0
        self.started: set[str] = set()
        self._rows: set[tuple[Definition, int]] = set()
        self.endings: Counter[str] = Counter()

    def _draw(self, strategy: Strategy, what: str) -> Any:
        if strategy not in self._pools:
            self._pools[strategy] = examples(strategy, self._pool_size, self._seed)
        if not self._pools[strategy]:
            raise UsageError(
                f"{what} cannot be generated: no attempt was valid. Give examples in results=, "
                "arguments= or prompts=."
            )
        return self._random.choice(self._pools[strategy])

    def generate(self, runs: int) -> Failure | None:
        failures = (self._go_on_from(self._way_for(number)) for number in range(runs))
        return next(filter(None, failures), None)

    def _way_for(self, number: int) -> list[Step]:
        """The steps of an earlier run that this one begins with, if any."""
        if number % 4 > 1 and self._footholds:
            ways = self._random.choice(list(self._footholds.values()))
            return min(self._random.choices(ways, k=3), key=len)
        if number % 2 == 0 or not self._ways:
            return []
        waypoints = self._with_rows_untaken() if number % 4 == 1 else []
        return self._ways[min(waypoints or self._visits, key=self._visits.__getitem__)]

    def _go_on_from(self, way: list[Step]) -> Failure | None:
        simulation, broken = self._explore(self._subject, way, cooperative=False)
        self._note(simulation, way)
        if broken is None:
            return None
        shortest, again = self._follow(self._shrunk(simulation.steps, broken))
        return _failure(shortest, again) if again else _failure(shortest, broken, _NOT_AGAIN)

    def untaken(self) -> list[tuple[Definition, Row]]:
        return [
            (each, row)
            for each in self._subject.target.reach
            for number, row in enumerate(getattr(each, "table", ()))
            if (each, number) not in self._rows
        ]

    def _with_rows_untaken(self) -> list[Waypoint]:
        waypoints = ((each, row.source) for each, row in self.untaken())
        return [waypoint for waypoint in waypoints if waypoint in self._ways]

    def follow(self, script: Sequence[Step]) -> Failure | None:
        names = self._subject.names
        for step in as_tuple("script", script, Step):
            if step.who not in names:
                raise UsageError(
                    f"{step!r} names no part of the target. {suggest(step.who, names)}"
                )
        simulation, broken = self._follow(script)
        self._note(simulation)
        return _failure(simulation, broken) if broken else None

    def _explore(
        self, subject: Subject, way: Sequence[Step], *, cooperative: bool
    ) -> tuple[Simulation, Broken | None]:
        world = World(self._subject, self._dice, self._experience, cooperative=cooperative)
        return _attempt(subject, lambda simulation: world.play(simulation, way))

    def _follow(self, script: Sequence[Step]) -> tuple[Simulation, Broken | None]:
        return _attempt(self._subject, lambda simulation: simulation.play(script))

    def _note(self, simulation: Simulation, way: Sequence[Step] = ()) -> None:
        self.runs += 1
        self._rows |= simulation.coverage.rows
        self._escaped |= simulation.coverage.escaped
        self.started |= simulation.coverage.started
        self.endings.update(
            type(result.error).__name__ if result.error else result.status
            for result in simulation.results
        )
        for result in () if simulation.failed_instructions else simulation.results:
            if isinstance(result.error, CallbackError):
                self._callback_failed = self._callback_failed or (simulation, result.error)
        so_far: frozenset[str] = frozenset()
        for tool, length in simulation.coverage.gave.items():
            if tool in self._subject.involved:
                so_far |= {tool}
                # Or else the ways that were taken first would crowd out all others.
                if not any(step is simulation.steps[length - 1] for step in way):
                    self._footholds.setdefault(so_far, []).append(simulation.steps[:length])
        for waypoint, length in simulation.coverage.reached.items():
            self._visits[waypoint] += 1
            if waypoint not in self._ways or length < len(self._ways[waypoint]):
                self._ways[waypoint] = simulation.steps[:length]

    def _shrunk(self, steps: list[Step], broken: Broken) -> list[Step]:
        def fails(candidate: Sequence[Step]) -> list[Step] | None:
            try:
                simulation, again = self._follow(candidate)
            except UsageError:  # An answer that was meant for another question.
                return None
            return simulation.steps if again and again.check == broken.check else None

        return shrink(list(steps), fails, self._simplest)

    def _simplest(self, who: str, does: str) -> list[Any]:
        strategy = self._experience.sources.get((who, does))
        pool = self._pools[strategy] if strategy is not None else []
        return sorted(pool, key=lambda value: len(ascii(value)))[:_SIMPLEST]

    def find_callback_error(self) -> Failure | None:
        """Runs that all stop in the user's own pure functions have tested nothing."""
        if self._callback_failed is None or self.endings["completed"]:
            return None
        simulation, error = self._callback_failed
        broken = Broken("some run completes", f"{error} If it reads ctx.context, give context=.")
        broken.__cause__ = error
        return _failure(simulation, broken)

    def find_loop(self) -> Failure | None:
        """Probe each waypoint that no run has finished from, with a cooperative model."""
        loose = None
        for waypoint, way in sorted(self._ways.items(), key=lambda each: -len(each[1])):
            stuck: list[Simulation] = []
            for _ in range(_PROBES):
                if waypoint in self._escaped:
                    break
                loose = loose or self._subject.with_more_turns(_MORE_TURNS)
                probe, _ = self._explore(loose, way, cooperative=True)
                self._escaped |= probe.coverage.escaped
                stuck += [probe] * (waypoint in probe.coverage.stuck)
            if waypoint not in self._escaped and len(stuck) > _PROBES // 2:
                return self._loop(waypoint, way, stuck[0])
        return None

    def _loop(self, waypoint: Waypoint, way: list[Step], probe: Simulation) -> Failure:
        def reaches(candidate: Sequence[Step]) -> list[Step] | None:
            simulation = self._follow(candidate)[0]
            length = simulation.coverage.reached.get(waypoint)
            return None if length is None else simulation.steps[:length]

        trail = probe.coverage.trail
        loop = ", ".join(dict.fromkeys(map(_name, trail[len(trail) // 2 :])))
        message = (
            f"From {_name(waypoint)}, none of {_PROBES} runs did: they go round {loop} until a "
            "limit stops them. Add a row that leads out. If one does, and needs a particular "
            "value, give that in results=."
        )
        steps = shrink(way, reaches, self._simplest)
        return Failure(FINISHES, message, transcript(probe.lines), tuple(steps))


def _attempt(
    subject: Subject, play: Callable[[Simulation], None]
) -> tuple[Simulation, Broken | None]:
    simulation = Simulation(subject)
    try:
        play(simulation)
        simulation.compare()
    except Broken as broken:
        return simulation, broken
    return simulation, None


def _failure(simulation: Simulation, broken: Broken, remark: str = "") -> Failure:
    lines, steps = transcript(simulation.lines), tuple(simulation.steps)
    return Failure(broken.check, f"{broken}{remark}", lines, steps, broken.__cause__)


def _name(waypoint: Waypoint) -> str:
    return ".".join(filter(None, (waypoint[0].name, waypoint[1])))
