"""The machines of graphs, `Parallel` and `Map`."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, repeat
from typing import Any

from haltwise.budgets.errors import RunError, describe
from haltwise.budgets.ledger import TIME_LIMITS
from haltwise.engine.content import content_items, digest, messages_of
from haltwise.engine.copies import Copies, copied
from haltwise.engine.core.agent import AgentMachine
from haltwise.engine.core.asking import Input
from haltwise.engine.core.call import Call
from haltwise.engine.core.conversations import go_on
from haltwise.engine.core.dialogue import Dialogue
from haltwise.engine.core.episode import Episode
from haltwise.engine.core.frame import HARD, Frame
from haltwise.engine.core.machine import Machine, Refused
from haltwise.engine.core.memory import Counts
from haltwise.engine.core.nodes import FunctionRun, Question, UnstartedNode
from haltwise.engine.core.swarm import SwarmMachine
from haltwise.engine.effects import WITHHELD, Wait
from haltwise.engine.events import NodeEndEvent, NodeStartEvent
from haltwise.engine.items import RunItem
from haltwise.engine.journal import labels
from haltwise.engine.journal.carry import FRESH, Carry
from haltwise.engine.journal.codec import plain_copy
from haltwise.engine.policy.words import typed_text
from haltwise.engine.resolver import ENDS_THE_TREE
from haltwise.providers.items import Message
from haltwise.states.definition import Definition
from haltwise.states.errors import CallbackError, NodeError
from haltwise.states.graph import Graph
from haltwise.states.guardrail import Prompt
from haltwise.states.nodes import Fan, HumanInput, Map, Node
from haltwise.states.run_table import FAN
from haltwise.states.table import Edge


class NodeHost(Machine):
    """A machine whose children are nodes. In a `Map`, they all go on record as `item_name`."""

    nodes: Mapping[str, Node]
    item_name = ""

    def start_node(self, name: str, node: Node, value: Any, then: Callable[[Any], None]) -> None:
        if node.mapper:
            value = self._map(name, node, value)
        if self.sinks:
            self.emit(NodeStartEvent(self.path, name))
        child: Frame
        limited: object
        if node.function:
            child, limited = FunctionRun(self, name, node, value), node.timeout or node.budget
        else:
            child = self._frame(name, node, value)
            limited = isinstance(child, Machine) or node.timeout or node.budget
            if isinstance(child, Machine):
                mapped = self.mapped or node.mapper is not None
                child.run_as_node(mapped=mapped, remembers=node.remember, may_repeat=self._goes_on)
        if limited:
            child.limit(node.max_turns, node.budget, node.timeout)
            self.account(name, child.scope)
        self.adopt(child, partial(self._visited, then) if self.sinks else then)

    @property
    def catches(self) -> bool:
        """Whether it may go on if the node that it is starting fails."""
        raise NotImplementedError

    @property
    def _goes_on(self) -> bool:
        """Whether anything can run after that node fails: in this run, around it or in a thread."""
        above = self.node_calls is not None or self.episode.host or self.core.journal
        return self.catches or bool(above)

    def input_step(self) -> str | None:
        """The id of the step whose value is the next node's input, if one is."""
        return None

    def take_calls(self, node: Machine) -> None:
        """A node that ends with no output would make its calls again if it were visited again."""
        if not node.completed:
            cut_off = node.stopping == HARD or any(_cuts_off(each.error) for each in node.causes)
            self.doubt_calls(node, every=cut_off)
        elif self.node_calls is not None:
            self.node_calls += node.node_calls or ()

    def doubt_calls(self, node: Frame, *, every: bool = True) -> None:
        """Its output will not be used. Unless `every` call is in doubt, each leaves its key."""
        if isinstance(node, Call):
            node.doubt()
        for call in (node.node_calls or ()) if isinstance(node, Machine) else ():
            if every:
                call.doubt_within("/".join(node.path))
            else:
                call.leave_key("/".join(node.path))

    def _visited(self, then: Callable[[Any], None], child: Frame) -> None:
        full = NodeEndEvent(self.path, child.path[-1], child.output, child.error, child.completed)
        self.emit_guarded(full, replace(full, output=None), self.text_sinks)
        then(child)

    def _map(self, name: str, node: Node, value: Any) -> Any:
        """The journal keeps an input made of JSON values. A replay works any other out again."""
        made: list[Any] = []

        def compute() -> Any:
            assert node.mapper
            made.append(self.consult(f"the input of {name}", node.mapper, value, _read))
            return plain_copy(made[0]) if self.core.journal else None

        recorded = self.core.decide(labels.NODE_INPUT + name, compute, rare=True)
        if not made and recorded is None:
            compute()
        return made[0] if made else recorded

    def _frame(self, name: str, node: Node, value: Any) -> Frame:
        target = node.target
        if isinstance(target, Graph):
            return GraphMachine(self, name, target, value)
        if isinstance(target, Fan):
            return FanMachine(self, name, target, value)
        if isinstance(target, HumanInput):
            return Question(self, name, target, value)
        try:
            prompt = messages_of("" if value is WITHHELD else value)
        except ValueError as error:
            return UnstartedNode(
                self, name, f"cannot send its input to a model ({describe(error)})"
            )
        assert isinstance(target, Definition)
        if node.remember:
            return self._remembering(name, target, prompt)
        return go_on(self, name, target, prompt, FRESH)

    def _remembering(self, name: str, target: Definition, prompt: Sequence[Message]) -> Machine:
        episode = self.episode
        path = (*self.path, name)[len(episode.path) + 1 :]
        last: Machine | None = episode.remembered.get(path)
        carry = last.carried() if last else episode.carry.nodes.get(path, FRESH)
        machine = go_on(self, name, target, prompt, carry)
        episode.remember(path, machine)
        for member, dialogue in machine.dialogues.items():
            if last:
                dialogue.follow(last.dialogues[member])
            for message in () if prompt == episode.messages else prompt:
                dialogue.hide_with_prompt(message)
        if self.core.journal:
            self.core.journal.add("remembers", [machine.path, machine.kind])
            # By this, a deploy finds which of the stored messages to give a changed `PROMPT` row.
            known_as = partial(digest, typed_text(prompt))
            self.core.decide(labels.NODE_PROMPT + "/".join(path), known_as, rare=True)
        return machine


def _cuts_off(error: RunError) -> bool:
    return isinstance(error, ENDS_THE_TREE) or getattr(error, "budget", None) in TIME_LIMITS


def _read(value: Any) -> Any:
    return copied(value, "read")


class GraphMachine(NodeHost):
    """One visit to a graph. Each of its states is a node."""

    kind = "graph"
    definition: Graph
    outputs: dict[str, Any]

    def __init__(self, parent: Frame | Episode, label: str, graph: Graph, value: Any) -> None:
        super().__init__(parent, label, graph.compiled.positions["guardrail_in"], Counts())
        self.definition, self.nodes = graph, graph.steps
        self._given = self._input = value
        self.outputs, self.agent = {}, None
        self._error: RunError | None = None
        self._last_node: str | None = None
        self._last: Frame | None = None
        self.hold_text(graph)

    def given(self) -> Any:
        is_text = isinstance(self._given, str) or content_items(self._given)
        return Prompt.of(messages_of(self._given)) if is_text else self._given

    def admitted(self, passed: bool) -> None:
        if not self.stopping:
            self.fire("passed")

    def visit(self, edge: Edge, value: Any) -> None:
        if not (edge.row and edge.row.delay):
            self._start_node()
            return
        try:
            self.require(0, 0, edge.row.delay)
        except Refused as refused:
            refused.stop()
        else:
            self.episode.issue(self, Wait(self.core.now + edge.row.delay), self._start_node)

    def _start_node(self, _: object = None) -> None:
        if not self.stopping:
            self._last_node = name = self.position.place
            self.start_node(name, self.nodes[name], self._input, self._left)

    def _left(self, child: Frame) -> None:
        self._last = child
        if isinstance(child, Machine):
            self.items += child.items
            self.take_calls(child)
            if isinstance(child, (AgentMachine, SwarmMachine)):
                self.agent = child.agent
        if child.completed:
            self.outputs[self.position.place] = child.output
        if self.stopping:
            self.absorb(child.causes)
        elif not child.completed:
            self._catch(child)
        else:
            self._go_on(child)

    def _go_on(self, child: Frame) -> None:
        self._input, self._error, name = child.output, None, self.position.place
        try:
            if self.try_rows("ok", child.output) or self.stopping:
                return
        except CallbackError:
            self.doubt_calls(child)
            raise
        self.doubt_calls(child)
        problem = "no OK row matches its output, or those that do have reached their limit"
        stuck = f"The graph {self.definition.name} is stuck at {name}: {problem}."
        self.fail(NodeError(stuck, node=name))

    @property
    def catches(self) -> bool:
        return "error" in self.position.triggers

    def _catch(self, child: Frame) -> None:
        self._error, caught = child.error, False
        try:
            caught = self.try_rows("error", self._error)
        finally:
            if caught:
                self.episode.take_as_handled(child.causes)
            else:
                self.absorb(child.causes)

    def input_step(self) -> str | None:
        if self._last is None:
            return None if self.parent or self.episode.host else "0"
        last = self._last
        if isinstance(last, Call) and last.completed and last.entries == 1 and not last.unjournaled:
            return last.key
        return None

    def history(self) -> list[Message]:
        return [] if self.episode.blocked == "prompt" else list(self.episode.messages)

    def carried(self) -> Carry:
        return Carry(nodes={path: each.carried() for path, each in self.episode.remembered.items()})

    def every_dialogue(self) -> Iterable[Dialogue]:
        depth, nodes = len(self.path), self.episode.remembered.values()
        return [d for n in nodes if n.path[:depth] == self.path for d in n.dialogues.values()]

    def withdraw(self) -> None:
        super().withdraw()
        self.outputs = {}

    def answer_blocked(self) -> None:
        if self._last and self._last.completed:
            self.doubt_calls(self._last)

    def discard(self) -> None:
        self._last = None
        super().discard()

    def surroundings(self) -> tuple[str | None, Mapping[str, Any], RunError | None]:
        return self._last_node, Copies(self.outputs), self._error


class FanMachine(NodeHost):
    """One visit to a `Parallel` or `Map`. Each child at work has one of its places.

    One that waits for a human gives its place up, and waits for another once it has its answer.
    """

    kind, agent = "fan", None

    def __init__(self, host: NodeHost, label: str, fan: Fan, value: Any) -> None:
        super().__init__(host, label, FAN.positions["fan_out"], Counts())
        self._fan, self.nodes, self._input = fan, fan.nodes, value
        self.item_name = (host.item_name or label) if isinstance(fan, Map) else ""
        self._unstarted: Iterator[tuple[str, Node, Any]] = iter(())
        self._outputs: list[Any] = []
        self._made: dict[int, Sequence[RunItem]] = {}
        self._placeless: set[Frame] = set()
        self._answered: OrderedDict[Frame, list[Callable[[], None]]] = OrderedDict()

    def inputs(self) -> Sequence[Input]:
        return ()

    @property
    def catches(self) -> bool:
        return self._fan.on_error == "collect"

    def fan_out(self, edge: Edge, value: Any) -> None:
        fan, given, name = self._fan, self._input, self.path[-1]
        if not isinstance(fan, Map):
            self._outputs = [None] * len(fan.nodes)
            self._unstarted = zip(fan.nodes, fan.nodes.values(), repeat(given))
        elif not isinstance(given, list | tuple | range):
            problem = f"takes a list, and was given {type(given).__name__}. Give its Node an input="
            self.fail(NodeError(f"The Map {name} {problem}.", node=name))
        elif len(given) > fan.max_items:
            problem = f"was given {len(given)} items, more than max_items={fan.max_items}"
            self.fail(NodeError(f"The Map {name} {problem}. None was started.", node=name))
        else:
            self._outputs = [None] * len(given)
            self._unstarted = zip(map(str, count()), repeat(fan.node), given)
        self._fill()

    def _fill(self) -> None:
        while self._answered and self._has_room():
            child, waiting = self._answered.popitem(last=False)
            self._placeless.discard(child)
            for resume in waiting:
                self.core.soon.append((child, operator.call, resume))
        while self._has_room() and (visit := next(self._unstarted, None)):
            name, node, value = visit
            self.start_node(name, node, value, self._joined)
        if not (self.live or self.stopping):
            outputs, named = self._outputs, not isinstance(self._fan, Map)
            self.fire("joined", dict(zip(self.nodes, outputs, strict=True)) if named else outputs)

    def _has_room(self) -> bool:
        at_work = len(self.live) - len(self._placeless)
        return at_work < self._fan.max_concurrency and not self.stopping

    def idle(self) -> bool:
        if not self._placeless:
            return super().idle()
        return len(self._placeless) == len(self.live) and not self._answered

    def notice_pause_of(self, child: Frame, idle: bool) -> None:
        """With one place, the children keep their order."""
        crowded = 1 < self._fan.max_concurrency < len(self._outputs)
        if (
            idle
            and crowded
            and child not in self._placeless
            and self.core.decide("gives way", lambda: True, rare=True)
        ):
            self._placeless.add(child)
            self.core.soon.append((self, operator.call, self._fill))

    def delays(self, child: Frame, go_on: Callable[[], None]) -> bool:
        if child in self._placeless and (self._answered or not self._has_room()):
            self._answered.setdefault(child, []).append(go_on)
            return True
        self._placeless.discard(child)
        return False

    def _joined(self, child: Frame) -> None:
        if self._placeless:
            self._placeless.discard(child)
            self._answered.pop(child, None)
        at = child.rank - 1
        if isinstance(child, Machine):
            self._made[at] = child.items
            self.take_calls(child)
        if child.completed:
            self._outputs[at] = child.output
        elif self.catches and not self.stopping:
            self._outputs[at] = child.error
            self.episode.take_as_handled(child.causes)
        else:
            self.absorb(child.causes)
        self._fill()

    def snapshot(self) -> list[RunItem]:
        live = {
            child.rank - 1: child.snapshot() for child in self.live if isinstance(child, Machine)
        }
        made = {**self._made, **live}
        return [item for at in sorted(made) for item in made[at]]

    def finish(self) -> None:
        self.items = self.snapshot()
        super().finish()
