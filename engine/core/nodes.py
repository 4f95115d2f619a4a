"""The nodes that are no machines: a function, a question to a human, and one that cannot start."""

from __future__ import annotations

import re
from functools import cached_property
from typing import TYPE_CHECKING, Any

from haltwise.budgets.errors import RunError
from haltwise.budgets.ledger import Scope
from haltwise.engine.content import digest_of, readable
from haltwise.engine.copies import copied
from haltwise.engine.core.asking import ask
from haltwise.engine.core.call import Call
from haltwise.engine.core.frame import Frame
from haltwise.engine.doubts import Doubt
from haltwise.engine.effects import Cut, Effect, Outcome, Returned, RunNode
from haltwise.engine.interrupts import Answer, Interrupt
from haltwise.engine.journal import labels
from haltwise.engine.journal.codec import Json, plain_copy
from haltwise.engine.journal.entries import Entry, node_name
from haltwise.states.errors import NodeError
from haltwise.states.nodes import HumanInput, Node

if TYPE_CHECKING:
    from haltwise.engine.core.graph import NodeHost


class FunctionRun(Call):
    """One visit to a node that is a function."""

    machine: NodeHost

    def __init__(self, host: NodeHost, name: str, node: Node, value: Any) -> None:
        Call.__init__(self, host, name)
        self.name = name
        self.machine = host
        self._node = node
        self._input = value

    @property
    def idempotent(self) -> bool:
        return self._node.idempotent

    @property
    def returns(self) -> Any:
        return self._node.returns

    @property
    def what(self) -> str:
        return f"The node {'/'.join(self.path[1:])}"

    def wrap(self, message: str) -> RunError:
        return NodeError(f"{self.what} {message}", node=self.name)

    def input_digest(self) -> str:
        return self._digest

    @cached_property
    def _digest(self) -> str:
        return digest_of(self._input)

    def is_repeat_of(self, doubt: Doubt) -> bool:
        """The same function of the same graph, whichever item or visit it is for."""
        if doubt.arguments is not None:
            return False
        retried = doubt.path == self.path and doubt.key.startswith(self.core.run_id)
        if retried and not self.idempotent:
            return True  # Its `input=` may give something else each time.
        if doubt.input not in (None, self._digest):
            return False
        other = self.machine.nodes.get(doubt.name, self._node if doubt.name.isdigit() else None)
        same_code = other is not None and other.target == self._node.target
        return same_code and _unnumbered(doubt.path[:-1]) == _unnumbered(self.path[:-1])

    def start(self) -> None:
        name = self.machine.item_name or self.name
        self.put_on_record(Entry(name, None, self._input, self.episode.owner))
        Call.start(self)

    def proceed(self) -> None:
        if self.core.replaying and self._was_refused_by_old_version():
            self.fail(self.unknown("was cut off before"))
        else:
            self.enter()

    def _was_refused_by_old_version(self) -> bool:
        """Version 0.1 asked nobody about a second visit to a node that had been cut off."""
        is_old = self.core.root.is_old and self.path in self.episode.cut_off
        return is_old and not (self.idempotent or self.repeats)

    def begin_fields(self, effect: Effect) -> Json:
        """`ctx.calls` needs its input, which is mostly a value that the journal has already."""
        fields, journal = super().begin_fields(effect), self.core.journal
        if fields and journal and journal.is_new_input(self._digest):
            if not self._node.mapper and (known := self.machine.input_step()):
                fields["given"] = known
            else:
                guarded = self._node.mapper or self.machine.mapped
                fields["given"] = {"value": (plain_copy if guarded else readable)(self._input)}
        if fields and self.entry and self.entry.name != node_name(self.path):
            fields["node"] = self.entry.name
        return fields

    def cut_off(self, how: Cut) -> None:
        self.episode.note_cut_off(self.path)
        super().cut_off(how)

    def make_effect(self) -> RunNode:
        assert self._node.function
        return RunNode(self.name, self._node.function, self._input, self._node.returns)

    def guest_scope(self) -> Scope:
        """Most functions start no run, so they get a scope only when they do."""
        if self.scope.owner is not self:
            self.limit(self._node.max_turns, None)
            self.machine.account(self.name, self.scope)
        return self.scope

    def returned(self, value: Any) -> None:
        if self.causes:
            self.doubt()  # It came after the node's own limit.
        else:
            self.output, self.completed = value, True
            self.finish()


def _unnumbered(path: tuple[str, ...]) -> list[str]:
    """Without the numbers of a `Map`'s items and of tool calls."""
    return [re.sub(r"^\d+$|\[\d+\]$", "", label) for label in path]


class Question(Frame):
    """One visit to a `HumanInput`."""

    def __init__(self, host: NodeHost, name: str, node: HumanInput, value: Any) -> None:
        super().__init__(host, name)
        self._node, self._input = node, value

    def start(self) -> None:
        node, name = self._node, self.path[-1]
        text = str(node.question)
        if node.wording:
            text = self.decide(labels.QUESTION + name, node.wording, copied(self._input), str)
        asked = Interrupt("", "question", self.path, question=text)
        ask(self, asked, self._answered, node.output_type)

    def _answered(self, outcome: Outcome) -> None:
        if isinstance(outcome, Returned) and isinstance(outcome.value, Answer):
            self.complete(outcome.value.value)
        elif isinstance(outcome, Returned):
            name = self.path[-1]
            self.fail(
                NodeError(f"The question {name} was rejected. {outcome.value.reason}", node=name)
            )


class UnstartedNode(Frame):
    """A node that cannot start. It fails like any other, so an `ERROR` row can take it."""

    def __init__(self, host: NodeHost, name: str, problem: str) -> None:
        super().__init__(host, name)
        self._problem = problem

    def start(self) -> None:
        self.fail(NodeError(f"The node {self.path[-1]} {self._problem}.", node=self.path[-1]))
