"""What a thread's next prompt goes on from, and how a summary stores what has changed of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from haltwise.budgets.usage import Bill
from haltwise.engine.doubts import Doubt
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.packing import Packer, Unpacker
from haltwise.providers.items import AssistantMessage, Message

Path = tuple[str, ...]


class Recap(NamedTuple):
    """A model's summary of the first `covers` messages of a dialogue."""

    covers: int
    text: str


class Past(NamedTuple):
    """What one model has been sent in a thread's earlier prompts.

    Attributes:
        handled: How many of its last answers came from error handlers, and not from a model.
        refused: The last prompt failed on its content.
        bill: That of its last request under a ceiling.
        call_ids: Those of the calls in its stored messages.
        new_ids: Those of the calls since.
    """

    messages: Sequence[Message] = ()
    handled: int = 0
    refused: bool = False
    bill: Bill | None = None
    recap: Recap | None = None
    call_ids: Set[str] = frozenset()
    new_ids: Set[str] = frozenset()


NO_PAST = Past()


@dataclass(frozen=True, slots=True)
class Carry:
    """What a conversation's next prompt goes on from.

    Attributes:
        agent: The active agent or member.
        states: Each agent's table state.
        dialogues: Under "" for an agent, or by swarm member.
        nodes: In a graph: that of each node that remembers, by its path below the graph.
        doubts: By their keys.
        started: The agent that `start_in` has put in its state, so that no `next_prompt` moves it.
    """

    agent: str | None = None
    states: Mapping[str, str | None] = field(default_factory=dict)
    dialogues: Mapping[str, Past] = field(default_factory=dict)
    nodes: Mapping[Path, Carry] = field(default_factory=dict)
    doubts: Mapping[str, Doubt] = field(default_factory=dict)
    started: str | None = None

    def placed(self, note: Json) -> Carry:
        """With what a deploy or `start_in` changed, as the prompt's `start` record has it."""
        if not note:
            return self
        agent = _name(note.get("agent", self.agent))
        states = {**self.states, **_states(note.get("states", {}))}
        nodes = dict(self.nodes)
        for path, each in note.get("nodes", ()):
            node = nodes.pop(tuple(each.get("was", path)), nodes.get(tuple(path), FRESH))
            nodes[tuple(path)] = node.placed(each)
        return replace(self, agent=agent, states=states, nodes=nodes, started=note.get("start_in"))

    def unshared(self) -> Carry:
        """A copy that `load_changes` can change, or that a live dialogue cannot."""
        dialogues = {
            name: past._replace(messages=list(past.messages), call_ids=set(past.call_ids))
            for name, past in self.dialogues.items()
        }
        nodes = {path: each.unshared() for path, each in self.nodes.items()}
        return replace(self, dialogues=dialogues, nodes=nodes)


FRESH = Carry()


def placed_at(note: Json, path: Path) -> Json:
    """The part of a `placed` note that is about the root, or about one node."""
    nodes = (each for at, each in note.get("nodes", ()) if tuple(at) == path)
    return next(nodes, {}) if path else note


def former_paths(note: Json) -> dict[Path, Path]:
    """Where each node was that a `placed` note has under another path."""
    return {tuple(at): tuple(each["was"]) for at, each in note.get("nodes", ()) if "was" in each}


def dump_changes(pack: Packer, before: Carry, after: Carry) -> Json:
    made: Json = {"agent": after.agent, "states": dict(after.states), "dialogues": {}}
    for name, past in after.dialogues.items():
        was = before.dialogues.get(name, NO_PAST)
        keep = _messages_kept(was.messages, past.messages)
        marks = [past.handled, past.refused] if past.handled or past.refused else []
        made["dialogues"][name] = [keep, [*map(pack.message, past.messages[keep:])], *marks]
        if past.bill:
            made.setdefault("bills", {})[name] = list(past.bill)
        if past.recap != was.recap:
            made.setdefault("recaps", {})[name] = past.recap
    for path, node in after.nodes.items():
        changes = dump_changes(pack, before.nodes.get(path, FRESH), node)
        made.setdefault("nodes", []).append([path, changes])
    return made


def load_changes(unpack: Unpacker, before: Carry, changes: Json) -> Carry:
    """The lists of `before` are changed in place, so that reading a thread takes linear time."""
    dialogues, nodes = dict(before.dialogues), dict(before.nodes)
    for name, (keep, added, *marks) in changes["dialogues"].items():
        was: Any = dialogues.get(name) or Past([], call_ids=set())
        messages, ids = was.messages, was.call_ids
        if rewritten := keep < len(messages):
            ids.clear()
        messages[keep:] = map(unpack.message, added)
        new = messages if rewritten else messages[keep:]
        ids.update([call.id for m in new if isinstance(m, AssistantMessage) for call in m.calls])
        handled, refused = marks or (0, False)
        bill = changes.get("bills", {}).get(name)
        recap = changes.get("recaps", {}).get(name, was.recap)
        recap = recap and Recap(int(recap[0]), str(recap[1]))
        dialogues[name] = Past(
            messages, int(handled), bool(refused), bill and Bill.load(bill), recap, ids
        )
    for path, each in changes.get("nodes", ()):
        nodes[tuple(path)] = load_changes(unpack, nodes.get(tuple(path), FRESH), each)
    agent, states = _name(changes["agent"]), _states(changes["states"])
    return Carry(agent, states, dialogues, nodes, before.doubts)


def _name(stored: object) -> str | None:
    if not isinstance(stored, str | None):
        raise TypeError("a name is not text")
    return stored


def _states(stored: Json) -> dict[str, str | None]:
    return {agent: _name(state) for agent, state in stored.items()}


def _messages_kept(old: Any, new: Any) -> int:
    """Messages have no order, so `<=` between lists of them tests for a prefix, with no copy."""
    with suppress(TypeError):
        if old <= new:
            return len(old)
    return common_start(old, new)


def common_start(old: Sequence[Any], new: Sequence[Any]) -> int:
    """How many entries they begin with alike. Mostly that is all of `old`."""
    if new[: len(old)] == old:
        return len(old)
    pairs = enumerate(zip(old, new, strict=False))
    return next((at for at, (a, b) in pairs if a is not b and a != b), min(len(old), len(new)))
