"""The generated world: it looks at a run, and chooses what happens to it next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, get_args

from pydantic_core import to_json, to_jsonable_python

from haltwise.budgets.errors import UsageError
from haltwise.engine.core.aside import Judging
from haltwise.engine.effects import CallModel, Effect, RunCode, RunGuardrail, RunHook, RunTool
from haltwise.engine.interrupts import Interrupt
from haltwise.providers.errors import ErrorKind
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMRequest, Schema
from haltwise.states.agent import Agent
from haltwise.states.contents import all_tools
from haltwise.states.guardrail import Verdict
from haltwise.states.policy.sources import FromCalls, Source
from haltwise.states.policy.values import Path
from haltwise.testing.dice import Dice
from haltwise.testing.judges import allows, judging_of, verdict_on
from haltwise.testing.memory import Fields, ModelMemory
from haltwise.testing.permits import attempt
from haltwise.testing.simulation import Simulation
from haltwise.testing.steps import MODES, RUN, Step, name_in_script
from haltwise.testing.subject import Subject
from haltwise.testing.values import Strategy, is_a, quotable

HABITS = (
    "helpful",
    "helpful",
    "helpful",
    "many calls",
    "many calls",
    "endless",
    "ping-pong",
    "pushy",
)
_BROKEN = ('{"a": ', "", "[]", "null", '{"no_such_argument": 1}', '{"a": NaN}')
_RATES = (0, 0, 5, 15, 40)
_BAD_ASIDES: tuple[tuple[str, Any], ...] = (
    ("says", ""),
    ("says", '{"value": '),
    ("says", [ToolCall("", "no_such_tool")]),
    ("is cut off", "It is"),
    ("refuses", None),
    ("fails", "server"),
)
_DRAWN = {"starts": "The prompt", "call": "A call to {}"}
_TRIES = 20
"""How many answers a judge's model may draw, for one that its `verdict` allows."""

_LONG_THREAD = 3
"""Fewer threads go on after this many prompts, since each one costs more than the last."""


@dataclass
class Model:
    """A generated model. It replies by its `habit`, and goes wrong in `mischief` percent of turns.

    Attributes:
        arguments: Gives those of a call to a tool.
        answer: Gives a final answer to a request.
        unlisted: Names to call, whether or not they are offered.
        favourites: Tools to call more often than the others.
    """

    dice: Dice
    habit: str
    mischief: int
    memory: ModelMemory
    arguments: Callable[[Schema], Any]
    answer: Callable[[LLMRequest], str]
    unlisted: Sequence[Schema] = ()
    favourites: Collection[str] = ()
    _last: list[ToolCall] | None = None

    def step(self, request: LLMRequest, handoffs: Collection[str] = ()) -> Step:
        dice, who = self.dice, request.agent
        self.memory.read(request.messages)
        if not dice.chance(self.mischief):
            return Step(who, "says", self._calls(request, handoffs) or self.answer(request))
        calls = self._calls(request, handoffs)
        match dice.pick(9):
            case 0:
                return Step(who, "says", dice.one_of(("", "Done.", '{"value": ')))
            case 1 | 2:
                absent = dice.one_of([*self.unlisted, Schema("no_such_tool", {"type": "object"})])
                calls.insert(dice.pick(len(calls) + 1), self._call(absent))
            case 3 if calls:
                calls[0] = replace(calls[0], arguments=dice.one_of(_BROKEN))
            case 4 if calls:
                return Step(who, "says", ["Done.", *[replace(c, id="same") for c in calls * 2]])
            case 5:
                return Step(who, "is cut off", calls or self.answer(request))
            case 6:
                return Step(who, "refuses")
            case _:
                return Step(who, "fails", dice.one_of(("server",) * 8 + get_args(ErrorKind)))
        return Step(who, "says", calls)

    def _calls(self, request: LLMRequest, handoffs: Collection[str]) -> list[ToolCall]:
        dice, offered = self.dice, list(request.tools)
        if self.habit == "ping-pong":
            offered = [each for each in offered if each.name in handoffs] or offered
        offered += [each for each in offered if each.name in self.favourites]
        relentless = self.habit in ("endless", "ping-pong") or request.must_call
        if not offered or not (relentless or dice.chance(75)):
            return []
        if self.habit == "endless" and self._last and dice.chance(60):
            return list(self._last)
        count = 1 + dice.pick(5) if self.habit == "many calls" else 1
        self._last = [self._call(dice.one_of(offered)) for _ in range(count)]
        if self.habit == "pushy" and self.unlisted:  # It acts as if its first call had gone well.
            self._last.append(self._call(dice.one_of(self.unlisted)))
        return list(self._last)

    def _call(self, tool: Schema) -> ToolCall:
        text = to_json(self.arguments(tool)).decode()
        self.memory.made(tool.name, text)
        return ToolCall("", tool.name, text)


@dataclass(slots=True)
class Experience:
    """What generated runs pass on to later ones.

    Attributes:
        sources: The strategies that values came from, by who or what they were for.
        seen: The records that models have been shown.
        allowing: By name of a judge: the last answer that its `verdict` allowed.
    """

    sources: dict[tuple[str, str], Strategy] = field(default_factory=dict)
    seen: list[Fields] = field(default_factory=list)
    allowing: dict[str, str] = field(default_factory=dict)


class World:
    """The chooser of one run's steps.

    Each has its own rates of faults, so that some runs go deep and others go badly wrong.
    """

    _agent: Agent[Any]
    _beside_a_fault: Sequence[Effect] = ()

    def __init__(
        self, subject: Subject, dice: Dice, experience: Experience, *, cooperative: bool = False
    ) -> None:
        self._subject, self._dice, self._cooperative = subject, dice, cooperative
        mischief, self._trouble, self._slowness = (
            0 if cooperative else dice.one_of(_RATES) for _ in range(3)
        )
        habit = "helpful" if cooperative else dice.one_of(HABITS)
        unlisted = [tool.shape.schema for tool in all_tools(subject.target)]
        memory = ModelMemory(dice, experience.seen)
        self._model = Model(
            dice, habit, mischief, memory, self._arguments, self._answer, unlisted, subject.involved
        )
        self._experience = experience

    def play(self, simulation: Simulation, way: Sequence[Step] = ()) -> None:
        """Take a new run along `way`, and then to its end."""
        dice = self._dice
        stored, goes_on = (60, 65) if self._subject.is_about_threads else (20, 35)
        for mode, percent in zip(MODES, (stored, 12, 35, 5), strict=True):
            if self._upset(percent):
                simulation.perform(Step(RUN, mode))
        for step in way:
            if step.does != "is streamed":  # It leads the same way, and costs a second run.
                simulation.perform(step)
        if not simulation.started:
            simulation.perform(self._prompt())
        while True:
            while not simulation.ended:
                simulation.perform(self._next(simulation))
            percent = goes_on if len(simulation.results) < _LONG_THREAD else goes_on // 2
            if self._cooperative or not simulation.stored:
                return
            if simulation.can_retry and dice.chance(40):
                simulation.perform(Step(RUN, "is retried"))
            elif dice.chance(percent):
                simulation.perform(self._prompt())
            else:
                return

    def _upset(self, percent: int) -> bool:
        """A chance of something that never happens in a cooperative world."""
        return not self._cooperative and self._dice.chance(percent)

    def _prompt(self) -> Step:
        subject = self._subject
        if subject.keywords and self._dice.chance(40):
            return Step(RUN, "starts", self._dice.one_of(subject.keywords))
        return self._drawn(RUN, "starts", subject.prompt_strategy(), subject.target.input_type)

    def _next(self, simulation: Simulation) -> Step:
        dice, effects, asks = self._dice, list(simulation.under_way), simulation.run.interrupts
        # A call that is cut off must keep its claims, so that happens more often.
        if self._upset(self._trouble // 5 + 6 * any(map(_has_claims, effects))):
            return Step(RUN, "is cancelled")
        if simulation.can_crash and self._upset(8):
            return Step(RUN, "crashes")
        if simulation.is_paused and self._upset(10):
            return Step(RUN, "is superseded")
        if asks and (not simulation.run.running or dice.chance(10)):
            return _placed(self._decide(ask := dice.one_of(asks), simulation), ask, asks)
        timer = simulation.next_timer()
        if not effects:
            return Step(RUN, "waits", timer)
        if dice.chance(self._slowness):
            lengths = (1, 60) if timer is None else (round(timer / 2, 3), timer, timer, 1)
            return Step(RUN, "waits", dice.one_of(lengths))
        effect = dice.one_of(effects)
        if isinstance(effect, CallModel):
            step = self._reply(effect, simulation)
        else:
            assert isinstance(effect, RunCode)
            # Faults that overlap are what a resolver is for, so they come in bursts.
            trouble = 70 if effect in self._beside_a_fault else self._trouble
            step = self._run(effect, max(trouble, 20) if trouble and effects[1:] else trouble)
        if step.does in ("raises", "trips", "fails", "refuses") and not self._cooperative:
            self._beside_a_fault = effects
        return _placed(step, effect, simulation.fitting(step))

    def _reply(self, effect: CallModel, simulation: Simulation) -> Step:
        request, agent = effect.request, simulation.agent_at(effect.path)
        assert agent
        self._agent = agent
        if not self._subject.aside_at(effect.path):
            handoffs = [each.name for each in request.tools if each.name not in agent.plan.tools]
            return self._model.step(request, handoffs)
        if self._dice.chance(self._trouble):
            return Step(request.agent, *self._dice.one_of(_BAD_ASIDES))
        judging, passes = judging_of(effect), self._cooperative or self._dice.chance(85)
        answer = self._allowing(judging, request) if judging and passes else self._answer(request)
        return Step(request.agent, "says", answer)

    def _allowing(self, judging: Judging, request: LLMRequest) -> str:
        """Most values pass a real judge, and runs go deep only if they do here."""
        known, name = self._experience.allowing, request.agent
        drawn = (self._answer(request) for _ in range(_TRIES))
        for answer in chain([known[name]] if name in known else [], drawn):
            if allows(verdict_on(judging, answer)):
                known[name] = answer
                break
        return answer

    def _run(self, effect: RunCode, trouble: int) -> Step:
        dice, subject, who = self._dice, self._subject, name_in_script(effect)
        guardrail = isinstance(effect, RunGuardrail)
        if dice.chance(trouble):
            if guardrail:
                return Step(who, dice.one_of(("trips", "trips", "raises", "returns")))
            hints = isinstance(effect, RunTool) and dice.chance(25)
            return Step(who, "hints" if hints else "raises")
        if subject.code(effect.callback.fn):
            return Step(who, "runs")
        strategy = subject.given_results(effect.callback.fn)
        if strategy is None and (guardrail or isinstance(effect, RunHook)):
            denies = isinstance(effect, RunGuardrail) and subject.can_deny(effect.guardrail)
            if denies and self._upset(20):
                return Step(who, "denies")
            return Step(who, "allows" if guardrail else "returns")
        if strategy is None:
            return self._generated(effect, who)
        step = self._drawn(who, "returns", strategy, effect.returns)
        if guardrail and isinstance(step.value, Verdict):
            refusal = "denies" if step.value.denies else "trips"
            return Step(who, "allows" if step.value.allowed else refusal)
        return Step(who, "raises", step.value) if isinstance(step.value, Exception) else step

    def _generated(self, effect: RunCode, who: str) -> Step:
        """A `where` keeps no record unless some have values from earlier in the thread."""
        value = self._draw(who, "returns", self._subject.results_of(effect, f"The result of {who}"))
        reads = self._subject.reads.get(effect.name, ())
        if wants := _wants(each for source in reads for each in source.filters):
            echoed = self._model.memory.echo(value, wants)
            value = echoed if is_a(effect.returns, echoed) else value
        return Step(who, "returns", value)

    def _decide(self, ask: Interrupt, simulation: Simulation) -> Step:
        dice, subject, who = self._dice, self._subject, name_in_script(ask)
        if self._upset(25):
            return Step(who, "is rejected")
        if simulation.is_paused and self._upset(50 if ask.by_user else 15):
            return self._drawn(who, "is confirmed", subject.values.text, str)
        if ask.kind == "approval" and self._upset(25):
            return Step(who, "is approved", self._correction(simulation.agent_at(ask.path), who))
        part, kind = simulation.asked_of(ask)
        strategy = subject.given_results(part)
        # Where code gives the results, their type may be one that cannot be generated.
        rerun = ask.kind == "unknown" and (part is None or subject.code(part) or dice.chance(50))
        if ask.kind == "approval" or rerun:
            return Step(who, "is approved")
        if strategy is None:
            strategy = subject.of_type(kind, f"The answer to {who}")
        step = self._drawn(who, "is answered", strategy, kind)
        # Code may return what its type does not allow, and a human may not answer with that.
        is_unfit = ask.kind == "unknown" and not is_a(kind, step.value)
        return Step(who, "is rejected") if is_unfit or isinstance(step.value, Exception) else step

    def _correction(self, agent: Agent[Any] | None, tool: str) -> Any:
        """Arguments such as a model makes, or None if the tool would not take them."""
        if agent is None or tool not in agent.plan.tools:
            return None
        self._agent, shape = agent, agent.plan.tools[tool].shape
        arguments = self._arguments(shape.schema)
        return None if attempt(shape.parse, to_json(arguments).decode()) is None else arguments

    def _draw(self, who: str, does: str, strategy: Strategy) -> Any:
        self._experience.sources[who, does] = strategy
        return self._dice.draw(strategy, _DRAWN.get(does, "The result of {}").format(who))

    def _drawn(self, who: str, does: str, strategy: Strategy, kind: Any) -> Step:
        """The user's own examples and strategies give a `kind`, which a script quotes as JSON."""
        value = self._draw(who, does, strategy)
        return Step(who, does, value if isinstance(value, Verdict) else quotable(value, kind))

    def _arguments(self, schema: Schema) -> Any:
        subject, name, tool = self._subject, schema.name, self._agent.plan.tools.get(schema.name)
        given = subject.given_arguments(tool)
        strategy = subject.of_schema(schema.schema) if given is None else given
        fresh = self._draw(name, "call", strategy)
        if given is not None:
            return _as_sent(fresh, f"arguments: a call to {name}")
        needs = tool.policy.needs if tool and tool.policy else ()
        wants = _wants((each.path, each.source) for each in needs)
        return self._model.memory.arguments(fresh, schema, subject.known.get(name, ()), wants)

    def _answer(self, request: LLMRequest) -> str:
        subject, output = self._subject, request.output
        strategy = given = subject.given_results(self._agent)
        if strategy is None:
            strategy = subject.of_schema(output.schema) if output else subject.values.text
        if not output:
            self._experience.sources[request.agent, "says"] = strategy
        value = self._dice.draw(strategy, f"An answer of {request.agent}")
        value = _as_sent(value, f"results: an answer of {request.agent}")
        if given is not None and output and output.schema.get("required") == ["value"]:
            # A type that is not an object travels inside one.
            value = value if isinstance(value, dict) and "value" in value else {"value": value}
        return value if isinstance(value, str) else to_json(value).decode()


def _as_sent(value: Any, what: str) -> Any:
    try:
        return to_jsonable_python(value, by_alias=True)
    except ValueError:
        raise UsageError(
            f"{what} is {value!r:.80}, which no model could send. Give text or JSON values."
        ) from None


def _has_claims(effect: Effect) -> bool:
    policy = effect.tool.policy if isinstance(effect, RunTool) else None
    return policy is not None and policy.has_claims


def _wants(needs: Iterable[tuple[Path, Source]]) -> dict[str, list[str]]:
    """For each argument or field, the names of the fields that its values must come from."""
    return {
        path[-1]: [
            name
            for each in source.alternatives
            if isinstance(each, FromCalls)
            for name in each.steps
        ]
        for path, source in needs
    }


def _placed(step: Step, actor: Effect | Interrupt, among: Sequence[Effect | Interrupt]) -> Step:
    nth = [each for each in among if name_in_script(each) == step.who].index(actor)
    return replace(step, nth=nth) if nth else step
