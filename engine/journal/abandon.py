"""Ending a paused or interrupted prompt, with no definition at hand.

The conversation goes on from the prompt's last pause, or else from before it. Table states go on
from its last move. A call that ran, and whose result is not in that conversation, is in doubt.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from haltwise.engine.content import content_items, messages_of
from haltwise.engine.doubts import Doubt
from haltwise.engine.items import RunItem, ToolCallItem, ToolResultItem, items_of
from haltwise.engine.journal import labels
from haltwise.engine.journal.calls import Calls
from haltwise.engine.journal.carry import FRESH, NO_PAST, Carry, Past, Path
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.outcomes import StoredValue
from haltwise.engine.journal.records import (
    Record,
    Shared,
    StoredStep,
    Summary,
    dump_charge,
    lost_requests,
    read,
    reading,
)
from haltwise.engine.journal.summaries import summary
from haltwise.engine.journal.thread import Thread
from haltwise.providers.items import AssistantMessage, Message, ToolResult
from haltwise.providers.phrases import PHRASES
from haltwise.states.run_table import split

_OF_KEYS = (labels.KEYS, labels.USED, labels.UNUSED)


def abandon(thread: Thread) -> list[Json]:
    """The records that end the thread's last prompt as "cancelled"."""
    prompt, before = thread.prompts[-1], thread.carry()
    records = read(prompt.records, shared := Shared())
    steps = [each for each in records if isinstance(each, StoredStep)]
    with reading():
        kind = prompt.outline["machines"][0]["kind"]
        calls = Calls(records, prompt.run_id, before.doubts)
        unended = (*calls.open.items(), *calls.waiting.values())
        visited = {path: kind for step in steps for path, kind in step.remembers}
        doubts = [each for at, call in unended for each in calls.could_be(at, call)]
        if kind == "graph":
            doubts += _of_graph(calls, steps, [*visited], paused=prompt.status == "paused")
        else:
            doubts += _unheard(calls, steps)
        closing = list(_closing(prompt.items, [*calls.doubts.values(), *doubts]))
        standing = replace(prompt, status="cancelled", interrupts=[], items=prompt.items + closing)
        if not any(isinstance(each, Summary) for each in records):
            standing = replace(standing, prompt=_asked(prompt.target, steps))
        carry = partial(_carry, records, standing.items)
        nodes = {at[1:]: carry(before.nodes.get(at[1:], FRESH), at, k) for at, k in visited.items()}
        after = Carry(nodes=nodes) if kind == "graph" else carry(before, (prompt.target,), kind)
        ending = summary(prompt.records, standing, before, after)
    lost = lost_requests(records, steps[-1].at)
    charges = [dump_charge("charge", each.id, each.charge, shared) for each in lost]
    return [*charges, ending | {"abandoned": True, "doubts": [each.dump() for each in doubts]}]


def unused_keys(thread: Thread) -> list[str]:
    """In an abandoned thread: the holders of the keys in the store whose calls never began."""
    is_used: dict[str, bool] = {}
    records = () if thread.fork else thread.prompts[-1].read()  # A fork may have used any of them.
    for step in (each for each in records if isinstance(each, StoredStep)):
        for label, keys in step.decided.items():
            for holder, *_ in keys if label.startswith(_OF_KEYS) else ():
                if label.startswith(labels.UNUSED):
                    is_used.pop(holder, None)
                elif not is_used.get(holder):
                    is_used[holder] = label.startswith(labels.USED)
    return [holder for holder, used in is_used.items() if not used]


def _unheard(calls: Calls, steps: Sequence[StoredStep]) -> Iterator[Doubt]:
    """Finished calls that came after the last pause, or are part of a call that has not ended."""
    moves = [move for step in steps for move in step.moves]
    running = {move.path for move in moves} - {move.path for move in moves if move.to == "done"}
    nested = {path for path in running if path[-1].endswith("]")}
    hosts = {*calls.open, *(effect_id for effect_id, _ in calls.waiting.values())}
    for effect_id, call in calls.finished.items():
        inside = any(call.path[:depth] in nested for depth in range(len(call.path) + 1))
        if inside or effect_id.partition(".")[0] in hosts or effect_id not in calls.summarised:
            yield from calls.could_be(effect_id, call)


def _of_graph(
    calls: Calls, steps: Sequence[StoredStep], remembering: Sequence[Path], *, paused: bool
) -> Iterator[Doubt]:
    """The next prompt begins the graph again, with only its nodes that remember as they were."""

    def is_remembered(call: Doubt) -> bool:
        return any(call.path[: len(path)] == path for path in remembering)

    yield from filter(is_remembered, _unheard(calls, steps))
    for call in _in_unfinished_nodes(calls, steps):
        if not paused or calls.waiting or calls.doubts:
            yield call
        elif not is_remembered(call):  # Nothing was cut off, so it is as if its node had failed.
            yield replace(call, within="/".join(call.path), only_key=True)


def _in_unfinished_nodes(calls: Calls, steps: Sequence[StoredStep]) -> Iterator[Doubt]:
    """Finished calls since the outermost graph's last move."""
    since: set[str] = set()
    for step in steps:
        since.add(step.id)
        if any(len(move.path) == 1 for move in step.moves):
            since.clear()
    for effect_id, call in calls.finished.items():
        if effect_id in since:
            hosts = (*calls.open.items(), *calls.waiting.values())
            host = next((each for at, each in hosts if effect_id.startswith(f"{at}.")), None)
            yield replace(call, within=host.key if host else None)


def _closing(items: Sequence[RunItem], doubts: Sequence[Doubt]) -> Iterator[ToolResultItem]:
    """A result for each call that has none."""
    unanswered: dict[tuple[str, str], list[ToolCallItem]] = {}
    for item in items:  # The branches of a `Map` have one agent, and may have the same ids.
        if isinstance(item, ToolCallItem):
            unanswered.setdefault((item.agent, item.call.id), []).append(item)
        elif isinstance(item, ToolResultItem) and unanswered.get((item.agent, item.call.id)):
            unanswered[item.agent, item.call.id].pop()
    for asked in chain.from_iterable(unanswered.values()):
        began = any(
            (doubt.name, doubt.arguments) == (asked.name, asked.call.arguments)
            or any(label.startswith(f"{asked.name}[") for label in doubt.path)
            for doubt in doubts
        )
        result = ToolResult(asked.call.id, PHRASES.unknown if began else PHRASES.not_run, True)
        yield ToolResultItem(asked.agent, asked.call, "unknown" if began else "not_run", result)


def _asked(target: str, steps: Sequence[StoredStep]) -> list[RunItem]:
    """The prompt, unless it is no text or a guardrail may have blocked it."""
    given = steps[0].outcome.load() if isinstance(steps[0].outcome, StoredValue) else None
    is_text = isinstance(given, str) or content_items(given)
    blocked = any(step.blocks for step in steps)
    return list(items_of(target, messages_of(given))) if is_text and not blocked else []


def _carry(
    records: Sequence[Record], items: Sequence[RunItem], before: Carry, path: Path, kind: str
) -> Carry:
    """That of the agent or swarm at `path`."""
    agent, states, active = before.agent, dict(before.states), set[str]()
    filtered, is_filtering = set[str](), False
    for record in records:
        if isinstance(record, Summary) and record.carries:
            filtered.clear()
        if not isinstance(record, StoredStep):
            continue
        for move in record.moves:
            if (move.path[:-1] if kind == "swarm" else move.path) != path:
                continue
            left = move.to == "done" or move.event == "accepted"
            states[move.machine] = split(move.source if left else move.to)[0]
            agent = move.path[-1] if kind == "swarm" else move.machine
            active.add(move.machine)
            if is_filtering and split(move.source)[1] == "guardrail_in":
                filtered.add(agent if kind == "swarm" else "")
            if split(move.to)[1] == "handoff":
                is_filtering = any(label.startswith(labels.FILTER) for label in record.decided)
            elif split(move.source)[1] != "handoff" or move.event == "failed":
                is_filtering = False
    results = [each for each in items if isinstance(each, ToolResultItem) and each.agent in active]
    # A handoff's filter chose from messages that no summary has, so its target gets none.
    dialogues = {
        name: NO_PAST if name in filtered else past._replace(messages=_closed(past, results))
        for name, past in before.dialogues.items()
    }
    return Carry(agent, states, dialogues)


def _closed(past: Past, results: Sequence[ToolResultItem]) -> list[Message]:
    """Its messages, with the results that its last reply lacks."""
    messages, at = past.messages, len(past.messages)
    while at and isinstance(messages[at - 1], ToolResult):
        at -= 1
    reply, owed = messages[at - 1] if at else None, []
    for call in reply.calls[len(messages) - at :] if isinstance(reply, AssistantMessage) else ():
        alike = [each for each in results if each.call.id == call.id]
        same = [each for each in alike if each.call == call] or alike
        result, *others = (each.result for each in same)
        # Two nodes with one agent can make the very same call, and no item says whose it is.
        is_sure = all(each == result for each in others)
        owed.append(result if is_sure else ToolResult(call.id, PHRASES.unknown, True))
    return [*messages, *owed]
