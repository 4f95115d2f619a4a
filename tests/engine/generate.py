"""Random nestings of agents, graphs and swarms, for property tests on the real `Runner`.

`specs()` draws plain data. `World(spec, delays)` builds `world.target` from it, with models, tools,
nodes and guardrails that write to `world.log`. What each of them does depends only on its input,
so a second `World` of the same spec can resume the first one's thread. `delays` sets the order of
completion, and needs virtual time.

Every string that the parts make up is wrapped by `mark`, which tells it from the engine's own.
"""

import zlib
from dataclasses import dataclass, fields, replace
from itertools import count
from random import Random
from typing import Any, NamedTuple

import anyio
from hypothesis import strategies as st

from haltwise import (
    DONE,
    ERROR,
    EXHAUSTED,
    LLM,
    OK,
    PROMPT,
    REPLY,
    USER,
    Agent,
    BudgetConfig,
    Graph,
    Guardrail,
    HistoryWindow,
    Judge,
    LLMConfig,
    LLMError,
    LLMResponse,
    Map,
    MemberTurns,
    Node,
    Parallel,
    Phrases,
    Price,
    Row,
    RunContext,
    RunError,
    State,
    Swarm,
    SwarmConfig,
    TokenUsage,
    ToolRetry,
    Verdict,
    failed,
    function_tool,
)
from haltwise.testing import call
from tests.engine.kit import Go
from tests.states.rows import with_no_hidden_row

TIMEOUT = 50
"""Seconds after which a part that hangs is cut off."""


@dataclass(frozen=True)
class GuardSpec:
    """With a script for its model, it is a `Judge`."""

    does: str = "allow"
    parallel: bool = False
    script: tuple[str, ...] = ()


@dataclass(frozen=True)
class Guards:
    input: tuple[GuardSpec, ...] = ()
    output: tuple[GuardSpec, ...] = ()


@dataclass(frozen=True)
class CodeSpec:
    """A tool's or node's code. It runs `child` first, and may catch that run's error."""

    does: str = "return"
    child: Any = None
    catches: bool = False


@dataclass(frozen=True)
class ToolSpec:
    """`code` may be an agent, which is then nested with `as_tool`."""

    code: Any
    max_retries: int | None = None
    max_calls: int | None = None
    idempotent: bool = False
    approval: Any = False
    guards: Guards = Guards()


@dataclass(frozen=True)
class StateSpec:
    """A row is an event's kind, a tool's number, a destination's number and a limit."""

    tools: frozenset[int]
    can_reply: bool
    max_turns: int | None
    rows: tuple[tuple[str, int, int, int | None], ...]


@dataclass(frozen=True)
class AgentSpec:
    """A step of `script` is a word, or numbers of things to call. The script repeats.

    `window` is a number of turns, and the one step of its summariser.
    """

    script: tuple[Any, ...]
    tools: tuple[ToolSpec, ...] = ()
    states: tuple[StateSpec, ...] = ()
    handoff: Any = None
    guards: Guards = Guards()
    price: tuple[float, float] = (1, 2)
    retries: int = 0
    window: tuple[int, str] | None = None
    awaits_instructions: bool = False


@dataclass(frozen=True)
class FanSpec:
    """A `Parallel` of `branches` or, with `items`, a `Map` of the first."""

    branches: tuple[Any, ...]
    items: int | None
    collect: bool
    concurrency: int


@dataclass(frozen=True)
class NodeSpec:
    target: Any
    on_error: str | None = None
    loops: bool = False
    max_turns: int | None = None
    timeout: float | None = None
    tokens: int | None = None
    remember: bool = False


@dataclass(frozen=True)
class GraphSpec:
    nodes: tuple[NodeSpec, ...]
    guards: Guards = Guards()


@dataclass(frozen=True)
class SwarmSpec:
    members: tuple[AgentSpec, ...]
    policy: str
    turns: int | None
    config: SwarmConfig
    history: str
    guards: Guards = Guards()


def specs(depth=2, *, faults=True, approvals=False):
    """Without `faults` no part fails, though limits may be reached. `approvals` adds pauses.

    Each is grown from a seed. Drawn piece by piece, most runs end at their first request.
    """
    return st.integers(0, 2**64).map(lambda seed: _Dice(seed, faults, approvals).runnable(depth))


def grown(seed, depth, *, faults=False):
    """One of `specs(depth, faults=False)`, or with `faults`, one that has approvals too."""
    return _Dice(seed, faults, faults).runnable(depth)


class Case(NamedTuple):
    """`earlier` is the seed of the conversation that its prompt goes on with, if it has one."""

    spec: Any
    delays: list[int]
    budget: BudgetConfig | None
    backend: str
    streamed: bool
    earlier: int | None


def cases(stress=None, *, least=0, approvals=False):
    """All that one run needs, from one seed, so that no two examples share a spec.

    `stress` makes trees rich in "guards", "states", "branches" or "failures". `least` is as for
    `delays`.
    """

    def grow(seed):
        dice = _Dice(seed, True, approvals, stress)
        spec = dice.runnable(2)
        if stress == "branches" or (stress == "failures" and dice.chance() < 0.7):
            fan = FanSpec((spec, *dice.some(1, 3, dice.part, 1)), None, dice.chance() < 0.3, 8)
            spec = GraphSpec((NodeSpec(fan),))
        waits = list(dice.some(1, 7, dice.number, least, dice.pick(least, 5, 5, 5)))
        budget = dice.ceiling() if stress == "branches" else dice.maybe(0.4, dice.budget())
        how = dice.pick("trio", "asyncio"), dice.pick(False, True), dice.maybe(0.3, seed)
        return Case(spec, waits, budget, *how)

    return st.integers(0, 2**64).map(grow)


def delays(least=0):
    """With `least` above 0, no two parts finish at the same instant."""
    return st.lists(st.integers(least, 5), min_size=1, max_size=7)


def budgets():
    return st.integers(0, 2**64).map(lambda seed: _Dice(seed).budget())


class _Dice:
    def __init__(self, seed, faults=False, approvals=False, stress=None):
        random = Random(seed)
        self.chance, self.number = random.random, random.randint
        self.pick = lambda *options: random.choice(options)
        self.approvals, self.stress = approvals, stress
        # Each kind of fault has its own rate in each tree, so that rare ones meet.
        kinds = ("guard", "code", "model")
        self.rates = {kind: self.pick(0, 0.05, 0.3) if faults else 0 for kind in kinds}
        if stress == "guards":
            self.rates = {"guard": self.pick(0.1, 0.3, 0.6), "code": 0.05, "model": 0}
        elif stress == "failures":
            self.rates |= {"guard": self.pick(0, 0, 0.2), "code": 0.6}
        elif stress == "states":
            self.rates = dict.fromkeys(kinds, 0.02)

    def mostly(self, kind, usual, *faults):
        return self.pick(*faults) if self.chance() < self.rates[kind] else usual

    def maybe(self, odds, *options):
        return self.pick(*options) if self.chance() < odds else None

    def some(self, least, most, make, *args):
        return tuple(make(*args) for _ in range(self.number(least, most)))

    def budget(self):
        return BudgetConfig(
            cost_budget=self.maybe(0.3, 0.002, 0.005, 0.01, 0.05),
            token_budget=self.maybe(0.3, self.number(1000, 12000)),
            turn_budget=self.maybe(0.2, self.number(1, 10)),
            tool_call_budget=self.maybe(0.2, self.number(0, 10)),
            time_budget=self.maybe(0.3, 0.5, 3.5, 7.5, 20.5),
            repeat_budget=self.maybe(0.2, 1, 2),
        )

    def ceiling(self):
        tokens, cost = self.number(1000, 9000), self.pick(0.002, 0.005, 0.01, 0.03)
        return BudgetConfig(*self.pick((cost, None), (None, tokens), (cost, tokens)))

    def guard(self):
        does = self.mostly("guard", "allow", "trip", "trip", "crash", "hang")
        scripts = {"crash": [("text",), ("rejected",), ("blank",)], "hang": [("hang",)]}
        script = self.maybe(0.35, *scripts.get(does, [("text",), ("text",), ("blank", "text")]))
        return GuardSpec(does, self.pick(True, False), script or ())

    def guards(self):
        if self.chance() < 0.6:
            return Guards()
        if self.stress == "guards" and self.chance() < 0.6:
            return Guards((), (self.guard(),))
        return Guards(self.some(0, 2, self.guard), self.some(0, 1, self.guard))

    def runnable(self, depth):
        return self.pick(self.agent, self.agent, self.graph, self.graph, self.swarm)(depth)

    def code(self, depth):
        child = self.runnable(depth - 1) if depth and self.chance() < 0.5 else None
        does = self.mostly("code", "return", "raise", "raise", "hint", "hang")
        return CodeSpec(does, child, self.pick(True, False))

    def tool(self, depth):
        return ToolSpec(
            self.agent(depth - 1) if depth and self.chance() < 0.3 else self.code(depth),
            self.maybe(0.5, 0, 1, 2),
            self.maybe(0.2, 1, 2),
            self.pick(True, False),
            self.approvals and self.chance() < 0.25 and self.pick(True, USER, USER),
            self.guards(),
        )

    def row(self):
        kind = self.pick("returned", "returned", "returned", "failed", "reply", "exhausted")
        return kind, self.number(0, 5), self.number(0, 5), self.maybe(0.6, 1, 2)

    def state(self):
        tools = frozenset(self.some(1, 3, self.number, 0, 2))
        rows = self.some(0, 3, self.row)
        if self.stress == "states":
            rows = (("returned", self.number(0, 5), self.number(0, 1), None), *rows)
        if self.chance() < 0.3:
            rows += (("prompt", *self.row()[1:]),)
        return StateSpec(tools, self.chance() < 0.9, self.maybe(0.25, 1, 2, 3), rows)

    def step(self, calls=0.85):
        usual = self.some(1, 3, self.number, 0, 11) if self.chance() < calls else "text"
        return self.mostly("model", usual, "rejected", "dropped", "refusal", "long", "junk", "mute")

    def agent(self, depth, hands_off=True):
        more = self.stress == "states"
        return AgentSpec(
            (*self.some(2 * more, 2 + more, self.step), self.step(calls=0.05)),
            self.some(1 + more, 3, self.tool, depth),
            self.some(1 + more, 3, self.state) if self.chance() < 0.4 + more else (),
            self.agent(depth - 1) if depth and hands_off and self.chance() < 0.4 else None,
            self.guards(),
            self.pick((1, 2), (0.15, 0.6), (2.5, 10), (0, 0), (3, 0)),
            self.number(0, 1),
            self.maybe(0.25, (self.number(1, 3), self.mostly("model", "text", "dropped", "long"))),
            self.chance() < 0.2,
        )

    def part(self, depth):
        if not depth:
            return self.pick(self.agent, self.code)(0)
        if self.chance() < 0.5:
            return self.code(depth) if self.chance() < 0.4 else self.runnable(depth - 1)
        branches = self.some(2, 3, self.part, depth - 1)
        items = self.maybe(0.35, 0, 2, 3, 3)
        return FanSpec(branches, items, self.pick(True, False), self.pick(8, 8, 2, 1))

    def node(self, depth):
        return NodeSpec(
            self.part(depth),
            self.pick(None, "retry", "skip"),
            self.chance() < 0.2,
            self.maybe(0.2, 1, 3, 5),
            self.maybe(0.15, 2.25, 9.25),
            self.maybe(0.15, self.number(800, 5000)),
            self.pick(True, False),
        )

    def graph(self, depth):
        return GraphSpec(self.some(1, 3, self.node, depth), self.guards())

    def swarm(self, depth):
        return SwarmSpec(
            self.some(2, 3, self.agent, max(0, depth - 1), False),
            self.pick("handoff", "round_robin", "selector"),
            self.maybe(0.6, 2, 3, 4),
            SwarmConfig(self.pick(6, 6, 1, 0), self.pick(20, 20, 3)),
            self.pick("shared", "own"),
            self.guards(),
        )


class Entry(NamedTuple):
    """`kind` is "request", "start" (of a tool or node), "end", "raised", "check" or "verdict".

    A judge's "check" is its request.
    """

    at: float
    kind: str
    name: str
    data: Any


def mark(*words):
    return f"\u2039{' '.join(map(str, words))}\u203a"


def tag(*values):
    return f"{zlib.crc32(repr(values).encode()):08x}"


PHRASES = Phrases(
    **{each.name: mark(each.name) for each in fields(Phrases) if each.name != "output_tool"}
    | {"speaker": mark("{name}") + "{text}", "summary": mark("summary") + "{text}"}
)


class World:
    """
    Attributes:
        specs: The spec of each part, by its name.
        gates: For each part, the input guardrails that must pass before it may act.
        listed: For each agent and state, the tools that it lists.
        tokens, cost: What the models billed, by their own count. `cost` is in 10^-8 dollars.
        outage: The number of a request that fails, whatever its script says.
    """

    outage = None
    _mapped = False

    def __init__(self, spec, delays=(0,)):
        self.log, self.specs, self.gates, self.listed = [], {}, {}, {}
        self.tokens = self.cost = 0
        self._delays, self._numbers = delays, count()
        self.target = self._build(spec, ())

    def entries(self, *kinds):
        return [entry for entry in self.log if entry.kind in kinds]

    def turns(self):
        """The requests that are no judge's or summariser's."""
        return [entry for entry in self.entries("request") if entry.name.startswith("agent")]

    def note(self, kind, name, data=None):
        self.log.append(Entry(anyio.current_time(), kind, name, data))

    async def wait(self, name, *key):
        seconds = self._delays[zlib.crc32(name.encode()) % len(self._delays)]
        if seconds:
            await anyio.sleep(seconds + int(tag(name, *key), 16) / 2**32 / 100)

    def fail(self, name, error):
        self.note("raised", name, error)
        raise error

    def _name(self, kind, spec, gates):
        name = f"{kind}{next(self._numbers)}"
        self.specs[name], self.gates[name] = spec, gates
        return name

    def _build(self, spec, gates):
        build = {AgentSpec: self._agent, GraphSpec: self._graph, SwarmSpec: self._swarm}
        return build[type(spec)](spec, gates)

    def _guards(self, guards, gates):
        """The options that declare them, and the gates of whatever stands behind them."""
        inputs, outputs = self._side(guards.input), self._side(guards.output)
        options = {"input_guardrails": inputs, "output_guardrails": outputs}
        return options, (*gates, *(each.name for each in inputs))

    def _side(self, specs):
        """A judge's gates are the functions beside it that do not run in parallel."""
        made = [self._guard(each) for each in specs]
        first = [each.name for each in made if not (each.judge or each.run_in_parallel)]
        self.gates |= {each.name: first for each in made if each.judge}
        return made

    def _guard(self, spec):
        name = self._name("guard", spec, ())

        def verdict(_):
            self.note("verdict", name)
            if spec.does == "crash":
                raise RuntimeError(name)
            return Verdict.allow() if spec.does == "allow" else Verdict.trip(name)

        async def check(ctx, value):
            self.note("check", name, ctx.path)
            await (anyio.sleep_forever() if spec.does == "hang" else self.wait(name, ctx.path))
            return verdict(value)

        check.__name__ = name
        code = Judge(self._aside(name, spec.script), verdict) if spec.script else check
        return Guardrail(code, run_in_parallel=spec.parallel, timeout=TIMEOUT)

    def _aside(self, name, script):
        llm = _Model(self, name, AgentSpec(script), [])
        config = LLMConfig(max_output_tokens=100, num_retries=0)
        return Agent(name, llm=llm, llm_config=config, instructions=mark(name), phrases=PHRASES)

    def _window(self, turns, step):
        scribe = self._aside(self._name("scribe", None, ()), (step,))
        return HistoryWindow(max_turns=turns, summarize=scribe)

    def _code(self, name, spec, gates):
        child = spec.child and self._build(spec.child, gates)

        async def run(ctx, value, asked_in=None):
            self.note("start", name, (ctx, asked_in))
            await self.wait(name, ctx.path, value)
            if child:
                try:
                    await Go()(child, mark(tag(name, value)), raise_on_error=True, on_event=None)
                except RunError:
                    if not spec.catches:
                        raise
            if spec.does == "hang":
                await anyio.sleep_forever()
            if spec.does == "raise":
                self.fail(name, RuntimeError(f"private to {name}"))
            if spec.does == "hint":
                raise ToolRetry(mark("hint"))
            self.note("end", name, ctx)
            return mark("result", name, tag(value))

        return run

    def _tool(self, spec, gates):
        options, gates = self._guards(spec.guards, gates)
        name = self._name("tool", spec, gates)
        options |= {
            "name": name,
            "max_retries": spec.max_retries,
            "max_calls": spec.max_calls,
            "requires_approval": spec.approval,
            "idempotent": spec.idempotent,
        }
        if isinstance(spec.code, AgentSpec):
            return self._agent(spec.code, gates).as_tool(**options)
        run = self._code(name, spec.code, gates)

        async def code(ctx: RunContext, input: str):
            return await run(ctx, input, input.split()[1])

        # Code that starts a run is entered again after a pause in that run.
        options["idempotent"] |= spec.code.child is not None
        hangs = spec.code.does == "hang"
        return function_tool(code, timeout=TIMEOUT if hangs else None, **options)

    def _agent(self, spec, gates):
        options, gates = self._guards(spec.guards, gates)
        name = self._name("agent", spec, gates)
        tools = [self._tool(each, gates) for each in spec.tools]
        other = spec.handoff and self._agent(spec.handoff, gates)
        names = [f"s{number}" for number in range(len(spec.states))]
        places = [*names, DONE, *([other] if other else [])]
        states, rows = [], []
        self.listed[name] = {} if names else {None: [each.name for each in tools]}
        for source, state in zip(names, spec.states, strict=True):
            own = [each for number, each in enumerate(tools) if number in state.tools]
            self.listed[name][source] = [each.name for each in own]
            limits = {"can_reply": state.can_reply, "max_turns": state.max_turns}
            states.append(State(source, instructions=mark(source), tools=own, **limits))
            for kind, number, to, limit in state.rows:
                chosen = own[number % len(own)] if own else None
                on = {
                    "returned": chosen,
                    "failed": chosen and failed(chosen),
                    "reply": state.can_reply and REPLY,
                    "exhausted": state.max_turns and EXHAUSTED,
                    "prompt": PROMPT,
                }[kind]
                if on:
                    rows.append(Row(source, on, places[to % len(places)], limit=limit))

        async def instructions(ctx):
            await self.wait(name, ctx.path)
            return mark(name)

        window = spec.window and self._window(*spec.window)
        config = LLMConfig(max_output_tokens=300, num_retries=spec.retries, history_window=window)
        return Agent(
            name,
            llm=_Model(self, name, spec, [each.name for each in tools]),
            llm_config=config,
            instructions=instructions if spec.awaits_instructions else mark(name),
            tools=[] if states else tools,
            handoffs=[other] if other else [],
            states=states,
            table=with_no_hidden_row(rows),
            phrases=PHRASES,
            **options,
        )

    def _node(self, spec, gates, **options):
        if isinstance(spec, CodeSpec):
            run = self._code(self._name("node", spec, gates), spec, gates)
            if spec.does == "hang":
                options["timeout"] = options.get("timeout") or TIMEOUT
            return Node(run, idempotent=spec.child is not None, **options)
        if not isinstance(spec, FanSpec):
            return Node(self._build(spec, gates), **options)
        how = {"on_error": "collect" if spec.collect else "stop"}
        how["max_concurrency"] = spec.concurrency
        if spec.items is None:
            branches = {mark(n): self._node(each, gates) for n, each in enumerate(spec.branches)}
            return Node(Parallel(branches, **how), **options)

        def items(ctx):
            return [mark("item", number, tag(ctx.path)) for number in range(spec.items)]

        outer, self._mapped = self._mapped, True
        fan = Map(self._node(spec.branches[0], gates), max_items=3, **how)
        self._mapped = outer
        return Node(fan, input=items, **options)

    def _graph(self, spec, gates):
        options, gates = self._guards(spec.guards, gates)
        name = self._name("graph", spec, gates)
        names = [f"n{number}" for number in range(len(spec.nodes))]
        nodes, rows = {}, []
        for source, to, each in zip(names, [*names[1:], DONE], spec.nodes, strict=True):
            budget = each.tokens and BudgetConfig(token_budget=each.tokens)
            limits = {"max_turns": each.max_turns, "timeout": each.timeout, "budget": budget}
            can_remember = isinstance(each.target, AgentSpec | SwarmSpec) and not self._mapped
            remember = each.remember and can_remember
            nodes[source] = self._node(each.target, gates, remember=remember, **limits)
            if each.loops:
                rows.append(Row(source, OK, names[0], limit=1))
            rows.append(Row(source, OK, to))
            if each.on_error == "retry":
                rows.append(Row(source, ERROR, source, limit=1, delay=1))
            elif each.on_error:
                rows.append(Row(source, ERROR, to))
        return Graph(name, nodes=nodes, table=rows, **options)

    def _swarm(self, spec, gates):
        options, gates = self._guards(spec.guards, gates)
        members = [self._agent(each, gates) for each in spec.members]

        def selector(turns):
            return members[len(turns) ** 2 // 2 % len(members)]

        return Swarm(
            self._name("swarm", spec, gates),
            members=members,
            policy=selector if spec.policy == "selector" else spec.policy,
            until=spec.turns and MemberTurns(spec.turns),
            config=spec.config,
            history=spec.history,
            **options,
        )


class _Model(LLM):
    """Bills as a request arrives, so one that is cancelled or dropped has been paid for."""

    def __init__(self, world, name, spec, tools):
        self._world, self._name, self._spec, self._tools = world, name, spec, tools

    @property
    def name(self):
        return self._name

    @property
    def price(self):
        return Price(*self._spec.price)

    async def acomplete(self, request):
        world, name, script = self._world, self._name, self._spec.script
        step = script[(request.turn - 1) % len(script)]
        key = tag(request.messages[0], len(request.messages))
        world.note("request", name, request)
        if name.startswith("agent") and len(world.turns()) == world.outage:
            world.fail(name, LLMError(f"{name} is down", kind="auth"))
        said = (getattr(each, "text", None) or each.content for each in request.messages[:1])
        wanted = 10_000 if step == "long" else 40
        used = TokenUsage(
            400 + sum(map(len, said)) + 20 * len(request.messages),
            min(wanted, request.max_output_tokens),
        )
        if step != "rejected":
            per_input, per_output = (round(rate * 100) for rate in self._spec.price)
            world.tokens += used.input_tokens + used.output_tokens
            world.cost += per_input * used.input_tokens + per_output * used.output_tokens
        await (anyio.sleep_forever() if step == "hang" else world.wait(name, key))
        if step in ("rejected", "dropped"):
            kind = "overloaded" if step == "rejected" else "connection"
            world.fail(name, LLMError(f"{name} {step}", kind=kind))
        if used.output_tokens < wanted:
            return LLMResponse(mark("half"), usage=used, stop="length")
        if step == "refusal":
            return LLMResponse(usage=used, stop="refusal")
        if step == "blank":
            return LLMResponse(usage=used)
        if step in ("text", "mute"):
            return LLMResponse(mark("answer", name, key), usage=used if step == "text" else None)
        if step == "junk":
            calls = [replace(call(self._tools[0]), arguments='{"input": '), call("nothing")]
        else:
            # It calls tools that its state does not list as readily as those that it does.
            ways = [each.name for each in request.tools if each.name.startswith("transfer_to")]
            names = [*self._tools, *ways]
            calls = [
                call(names[number % len(names)], input=mark("in", request.state, at, key))
                for at, number in enumerate(step)
            ]
        return LLMResponse(mark("aside", name), tuple(calls), used, "tool_calls")
