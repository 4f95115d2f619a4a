"""All that has happened on a thread that some table could have a row for, in order.

It is read from the journal with no definition. Only the agents of one holder count. A judge, a
summariser, a tool's agent and a node that does not remember each begin afresh, at other paths.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from haltwise.engine.content import digest, readable
from haltwise.engine.deploy.holders import machine_at, tables_at
from haltwise.engine.deploy.items import ResultItems
from haltwise.engine.effects import Raised
from haltwise.engine.items import ToolResultItem
from haltwise.engine.journal import labels
from haltwise.engine.journal.calls import Calls
from haltwise.engine.journal.carry import FRESH, Path, former_paths, placed_at
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.entries import Stored
from haltwise.engine.journal.outcomes import StoredValue
from haltwise.engine.journal.records import Begin, Record, StoredMove, StoredStep, reading
from haltwise.engine.journal.thread import StoredPrompt, Thread
from haltwise.engine.policy.words import typed_text
from haltwise.providers.llm import LLMResponse
from haltwise.states.errors import ToolRetry
from haltwise.states.guardrail import Prompt
from haltwise.states.run_table import NEXT_PROMPT, PROMPT_EVENT, parse_event, split, tool_event

_BY_STATUS = {"ok": "returned", "failed": "failed", "rejected": "rejected", "denied": "denied"}
_ON_TO_THE_MODEL = ("passed", "results", "exhausted", PROMPT_EVENT)


@dataclass(slots=True)
class Happening:
    """One thing that happened to one agent.

    Attributes:
        kind: That of a row's event. Or "called", for a call whose ending no row could take;
            "arrived" or "handed_to", as it becomes active; "unheard", for a message that a
            guardrail went on to block; `NEXT_PROMPT`; or "start_in".
        prompt: The number of its prompt, from 0.
        visit: The number of its holder's run. A node may have several in one prompt.
        state: The one that the agent was in.
        begun: How many of the history's `keys` there were.
        sent: How many of its prompt's `sent` there were.
        ran: It is a call that started.
        value: What the store has of the event's value, or None.
        move: The row that took it.
    """

    kind: str
    agent: str
    prompt: int
    visit: int
    state: str | None
    begun: int
    sent: int
    tool: str = ""
    arguments: str = ""
    ran: bool = False
    value: Any = None
    move: StoredMove | None = None

    @property
    def event(self) -> str:
        return tool_event(self.kind, self.tool) if self.tool else self.kind

    def turn_out(self, kind: str) -> None:
        """Later records show it to be of another kind."""
        self.kind = kind

    def end(self, kind: str, value: Any) -> None:
        self.kind, self.value = kind, value

    def take_row(self, move: StoredMove) -> None:
        self.move = move


class ThreadHistory:
    """The happenings of the holder that was at `path` in a thread's last prompt.

    Attributes:
        tables: For each prompt, the outline of each agent as it was then.
        states: The state in which each agent was left.
        keys: Those of all calls, in the order in which they began.
        verdicts: Those that earlier walks had to work out.
    """

    def __init__(self, thread: Thread, path: Path) -> None:
        self.thread, self._last_path = thread, path
        self.happenings: list[Happening] = []
        self.tables: list[dict[str, Json]] = []
        self.states: dict[str, str | None] = {}
        self.keys: list[str] = []
        self.verdicts: Json = {}
        self._by_key: dict[str, Happening] = {}
        self._active, self._started_in, self._visit = "", None, 0
        with reading():
            for number, at in enumerate(_paths(thread, path)):
                self._number = number
                self._read(thread.prompts[number], at)

    def table_at(self, event: Happening) -> Json | None:
        return self.tables[event.prompt].get(event.agent)

    def _read(self, prompt: StoredPrompt, path: Path | None) -> None:
        records = prompt.read()
        self._begin(prompt, path, records)
        calls, running = Calls((), prompt.run_id, {}), dict[str, Happening]()
        for record in records:
            calls.take(record)
            if isinstance(record, Begin) and (call := calls.open.get(record.id)):
                self.keys.append(call.key)
                if call.arguments is not None and self._is_own(call.path):
                    running[record.id] = self._started(call.key, call.name, call.arguments)
            elif isinstance(record, StoredStep):
                if record.kind == "step" and record.id in running:
                    _ended(running.pop(record.id), record)
                self._stepped(record, calls)
        self._pass(len(self._batch))
        if not (path or prompt.prompt):
            self._block()

    def _begin(self, prompt: StoredPrompt, path: Path | None, records: Sequence[Record]) -> None:
        self.tables.append({} if path is None else tables_at(prompt.outline, path))
        self._prompt, self._path = prompt, (prompt.target, *(path or ()))
        self._kind = None if path is None else _kind_at(prompt, path, records)
        self._in_visit, self._sent = False, 1
        self._unscreened: Happening | None = None
        self._replies: dict[Path, LLMResponse | None] = {}
        self._digests: list[str | None] = []
        self._batch: list[ToolResultItem] = []
        self._overtaken = defaultdict[tuple[str, str], list[Happening]](list)
        self._items = ResultItems(prompt.items, records)
        note = {} if path is None else placed_at(prompt.placed, path)
        if note or not path:  # A node's `start_in` waits for its next visit.
            self.states |= note.get("states", {})
            self.verdicts |= note.get("verdicts", {})
            self._started_in = note.get("start_in")
        if "start_in" in note:
            self._active = note["start_in"]
            self._add("start_in")

    def _is_own(self, path: Sequence[str]) -> bool:
        """Whether that is where the holder's agents run."""
        own = tuple(path[:-1] if self._kind == "swarm" else path)
        return self._kind is not None and own == self._path

    def _add(self, kind: str, **fields: Any) -> Happening:
        where = self._number, self._visit, self.states.get(self._active), len(self.keys), self._sent
        self.happenings.append(Happening(kind, self._active, *where, **fields))
        return self.happenings[-1]

    def _stepped(self, step: StoredStep, calls: Calls) -> None:
        # The items of a run that a tool or a node's code started are not among the prompt's.
        if (at := calls.requests.get(step.id)) and "." not in step.id:
            self._replies[at] = step.outcome if isinstance(step.outcome, LLMResponse) else None
        self._sent += bool(step.reply)
        label = labels.NODE_PROMPT + "/".join(self._path[1:])
        for n in range(sum(path == self._path for path, _ in step.remembers)):
            self._digests.append(step.decided.get(f"{label}#{n + 1}" if n else label))
        if step.blocks:
            self._block()
        # A call's ending comes before the row that it takes, and the next call's start after that.
        for note in step.calls:
            if "name" not in note:
                self._told(note)
        for move in step.moves if self._kind else ():
            if move.path == self._path and not self._in_visit:
                self._begin_visit()
            if self._is_own(move.path):
                self._moved(move)
            elif move.event == "calls" and not any(each.endswith("]") for each in move.path):
                self._items.take(move.machine, self._replies.get(move.path))  # Another node's.
            if move.path == self._path and move.to == "done":
                self._in_visit = False
                self._unscreened = None if self._path[1:] else self._unscreened
        for note in step.calls:
            if "name" in note:
                self.keys.append(note["key"])
                if self._is_own(note["path"]):
                    arguments = calls.arguments.get((note["name"], note["input"]), "")
                    self._started(note["key"], note["name"], arguments)
        for doubt in step.doubts:
            call = None if doubt.within else self._by_key.get(doubt.key)
            if call and not call.move and call.kind != "denied":
                call.turn_out("called")

    # Visits and messages.

    def _begin_visit(self) -> None:
        self._visit += 1
        self._in_visit, self._handed_on = True, False
        self._due, self._started_in = self.states.keys() - {self._started_in}, None
        self._waiting, self._met, self._hears = set[str](), set[str](), False
        if len(self._path) > 1:
            self._message = self._node_messages.get(self._digests.pop(0) if self._digests else None)
        else:
            self._message = typed_text(self._prompt.sent[0]) if self._prompt.prompt else None

    @cached_property
    def _node_messages(self) -> dict[str | None, Prompt]:
        """By digest: all that a node may have been given, unless a guardrail kept it out."""
        node = self.thread.carry().nodes.get(self._last_path, FRESH)
        said = ([message] for past in node.dialogues.values() for message in past.messages)
        texts = map(typed_text, chain(said, (each.sent[0] for each in self.thread.prompts)))
        return {digest(text): text for text in texts}

    def _hear(self, move: StoredMove) -> None:
        """Each agent does as it first arrives in a visit, once nothing holds it up."""
        self._hears, taken = False, move if move.event == PROMPT_EVENT else None
        heard = self._add(PROMPT_EVENT, value=self._message, move=taken)
        is_guarded = any("guardrail_in" in each for each in self.tables[-1].values())
        self._unscreened = heard if is_guarded and move.event == "passed" else None

    def _block(self) -> None:
        """A guardrail with `run_in_parallel` has its say while the first request is under way."""
        if self._unscreened:
            self._unscreened.turn_out("unheard")

    # Calls.

    def _started(self, key: str, name: str, arguments: str) -> Happening:
        def is_it(item: ToolResultItem) -> bool:
            same = self._prompt.is_old or item.call.arguments == arguments
            return item.name == name and same and item.status != "rejected"

        if late := self._overtaken[name, arguments]:
            self._by_key[key] = late.pop(0)
            return self._by_key[key]
        item = self._reach(is_it, overtaking=True)
        call = self._by_key[key] = self._add("called", tool=name, arguments=arguments, ran=True)
        if item and item.status == "denied":  # By an output guardrail.
            call.end("denied", item)
        return call

    def _told(self, note: Json) -> None:
        """An agent's tool has ended, or a human has said how a call in doubt did."""
        call, kind = self._by_key.get(note["key"]), _BY_STATUS.get(note["status"])
        if call is None or kind is None:
            return
        if (call.prompt, call.kind) != (self._number, "called"):
            call = self._add(kind, tool=call.tool, arguments=call.arguments)
            self._by_key[note["key"]] = call
        call.end(kind, Stored(note["output"]) if "output" in note else None)

    # Only a prompt's items say what became of a call that has no `begin` record.

    def _reach(
        self, is_it: Callable[[ToolResultItem], bool], *, overtaking: bool = False
    ) -> ToolResultItem | None:
        """Go on to one of the calls of the reply in hand, if it has such a call."""
        at = next((at for at, item in enumerate(self._batch) if is_it(item)), None)
        if at is None:
            return None
        self._pass(at, overtaking=overtaking)
        return self._batch.pop(0)

    def _pass(self, count: int, *, overtaking: bool = False) -> None:
        """A call that a guardrail or an approval holds up keeps its place in the reply."""
        passed, self._batch = self._batch[:count], self._batch[count:]
        for item in passed:
            if self._has_no_begin(item):
                self._add_item(item)
            elif overtaking and item.status in ("ok", "failed"):
                held = self._add("called", tool=item.name, arguments=item.call.arguments, ran=True)
                self._overtaken[held.tool, held.arguments].append(held)

    def _has_no_begin(self, item: ToolResultItem) -> bool:
        """Version 0.1 noted nothing of an agent's tool."""
        return item.status in ("rejected", "denied") or (self._prompt.is_old and bool(item.nested))

    def _add_item(self, item: ToolResultItem) -> Happening:
        kind = _BY_STATUS.get(item.status, "called")
        ran = kind not in ("rejected", "denied")
        value: Any = None if ran else item
        if kind == "returned":
            value = Stored({"value": readable(item.output)})
        return self._add(kind, tool=item.name, arguments=item.call.arguments, ran=ran, value=value)

    # Moves.

    def _moved(self, move: StoredMove) -> None:
        (kind, tool), (state, phase) = parse_event(move.event), split(move.source)
        if phase == "guardrail_in":
            self._arrived(move.machine, state)
        if tool:
            self._call_taken(kind, tool).take_row(move)
        elif kind not in ("ask", "answer"):
            self._pass(len(self._batch))
        if kind in ("calls", "reply", "invalid", "handled"):
            self._unscreened = None
        if self._hears and kind in _ON_TO_THE_MODEL and phase != "guardrail_out":
            self._hear(move)
        reply = self._replies.get(move.path)
        if kind == "calls":
            self._overtaken.clear()
            self._batch += self._items.take(move.machine, reply)
        elif kind == NEXT_PROMPT:
            self._waiting.discard(move.machine)
            self._add(kind)
        elif kind in ("reply", "exhausted"):
            text = reply.text if reply and kind == "reply" else None
            self._add(kind, value=text, move=None if move.row is None else move)
        self._handed_on = kind in ("accepted", "leave")
        if move.to != "done" and kind != "accepted":
            self.states[move.machine] = split(move.to)[0]

    def _call_taken(self, kind: str, tool: str) -> Happening:
        last = self.happenings[-1]
        is_last = last.ran or last.kind == kind == "returned"
        if is_last and last.tool == tool and last.kind in (kind, "called") and not last.move:
            last.turn_out(kind)
            return last
        item = self._reach(
            lambda each: (
                (each.name, _BY_STATUS.get(each.status)) == (tool, kind)
                and self._has_no_begin(each)
            )
        )
        return self._add_item(item) if item else self._add(kind, tool=tool)

    def _arrived(self, agent: str, state: str | None) -> None:
        """`next_prompt` has its turn as an agent first arrives, unless a doubt made it wait."""
        self._active, left_in = agent, self.states.get(agent, state)
        self.states[agent], self._hears = state, agent not in self._met
        self._met.add(agent)
        self._add("handed_to" if self._handed_on else "arrived")
        if agent in self._due:
            self._due.remove(agent)
            then = stage_in(self.tables[-1].get(agent), left_in).get("next_prompt", left_in)
            if state == left_in != then:
                self._waiting.add(agent)
            else:
                self._add(NEXT_PROMPT)
        elif agent in self._waiting and state != left_in:
            self._waiting.remove(agent)
            self._add(NEXT_PROMPT)


def _paths(thread: Thread, path: Path) -> list[Path | None]:
    """Where the holder was in each prompt, or None while another node had its name."""
    found: list[Path | None] = []
    at: Path | None = path
    for prompt in reversed(thread.prompts):
        found.append(at)
        was = former_paths(prompt.placed)
        at = None if at is None or at in was.values() else was.get(at, at)
    return found[::-1]


def _kind_at(prompt: StoredPrompt, path: Path, records: Sequence[Record]) -> str | None:
    """That of the holder, "agent" or "swarm". None if nothing there went on to a later prompt."""
    visits = (each for step in records if isinstance(step, StoredStep) for each in step.remembers)
    if kind := next((kind for at, kind in visits if at[1:] == path), None):
        return kind
    # A node that was given `remember` during a pause has kept the visits before that too.
    number = machine_at(prompt.outline, path) if path in prompt.carried_nodes or not path else None
    return None if number is None else str(prompt.outline["machines"][number]["kind"])


def _ended(call: Happening, step: StoredStep) -> None:
    outcome = step.outcome
    if isinstance(outcome, StoredValue):
        call.end("returned", Stored(outcome.data))
    elif isinstance(outcome, Raised) and not isinstance(outcome.error, ToolRetry):
        call.end("failed", outcome.error)


def stage_in(table: Json | None, state: str | None) -> Json:
    """One state of an agent's outline, or nothing."""
    stages = table["states"] if table else ()
    return next((each for each in stages if each.get("name") == state), {})
