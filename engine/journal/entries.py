"""Each call of a tool or node as an entry, and reading a thread's entries from its records.

An entry follows from the `begin` record of its call and from that call's outcome. What has no such
records, as `as_tool` and a human's decision have not, a step notes under `calls`.
"""

from __future__ import annotations

import json
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from haltwise.engine.content import messages_of, readable
from haltwise.engine.effects import Cut, Raised, Suspended
from haltwise.engine.items import RunItem, ToolResultItem, items_of
from haltwise.engine.journal.calls import Calls
from haltwise.engine.journal.carry import Path
from haltwise.engine.journal.codec import Json, load_value
from haltwise.engine.journal.outcomes import StoredValue
from haltwise.engine.journal.records import Begin, Record, StoredMove, StoredStep, Summary, reading
from haltwise.engine.journal.unmarked import Unmarked
from haltwise.providers.items import ToolCall
from haltwise.providers.llm import LLMResponse
from haltwise.states.errors import ToolRetry
from haltwise.states.run_table import parse_event

if TYPE_CHECKING:
    from haltwise.engine.journal.thread import StoredPrompt

FORKS = "forks"
"""The owner of the calls that a thread's forks made. They hold claims, and are no source."""


class Stored(NamedTuple):
    """What only a definition can give a type: a value's record, or a call's arguments as text.

    Attributes:
        is_old: Version 0.1 wrote it, which marked no value as lossy.
    """

    value: Json | None = None
    text: str | None = None
    is_old: bool = False

    def load(self, kind: Any) -> Any:
        """As `kind` if it fits, whatever type it was stored as, and otherwise as JSON values."""
        return self.read(kind)[0]

    def read(self, kind: Any) -> tuple[Any, bool]:
        """As `load`, and whether that is faithful: the value as it was, and not just its JSON."""
        if self.value is None:
            return None, True
        typed, plain = "typed" in self.value, self.value.get("value")
        may_be_lossy = self.is_old and not typed and kind is not str
        lossy = "lossy" in self.value or (may_be_lossy and isinstance(plain, str | list | dict))
        if kind is not Any:
            with suppress(Exception):
                return load_value({**self.value, "typed": True}, kind), not lossy
        loaded = load_value({**self.value, "typed": False}, Any)
        return loaded, kind is Any and not (typed or lossy)

    def written(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self.text or "{}"))
        return {}


class Entry:
    """One call. Its `status` is that of an `EarlierCall`, or None once it has had no effect.

    Attributes:
        agent: The name of a tool's agent. A node has none.
        given: A tool's arguments, or a node's input.
        owner: The nested run that it is part of, if that may be another user's.
        path: Where it was made, if it was read from the journal.
        key: Its idempotency key, once it has started.
        accepted: A row with a `when` took its result.
        accepted_by: The fingerprint of that `when`, if the journal has it.
        shared: The name and values of each key that it shares with other tools.
        kept_in: What keeps it for the thread's later prompts, if anything does.
        typed: By field: the tool or node that last gave a `Stored` value its type, and that value.
    """

    key = accepted_by = ""
    kept_in: KeptEntries | None = None
    typed: Mapping[str, tuple[Any, Any]] = MappingProxyType({})
    accepted = _dropped = False
    shared: Sequence[Sequence[Any]] = ()

    def __init__(
        self, name: str, agent: str | None, given: Any, owner: str, path: Path = ()
    ) -> None:
        self.name = name
        self.agent = agent
        self.path = path
        self.given = given
        self.owner = owner
        self.status: Any = "running"
        self.output: Any = None

    def start(self, key: str) -> None:
        if self.kept_in:
            self.kept_in.spoil()
        self.key, self.status, self._dropped = key, "running", False

    def keep_in(self, kept: KeptEntries) -> None:
        self.kept_in = kept

    def drop(self) -> None:
        """It is off the record, however its call ends: a repeat may replace one under way."""
        self.end(None)
        self._dropped = True

    def know_as(self, key: str) -> None:
        self.key = key

    def end(self, status: str | None, output: Any = None) -> None:
        if self.kept_in:
            self.kept_in.spoil()
        if not self._dropped:
            self.status, self.output = status, output

    def accept(self, by: str = "") -> None:
        self.accepted, self.accepted_by = True, by

    def share(self, keys: Sequence[Sequence[Any]]) -> None:
        self.shared = keys

    def read_as(self, arguments: Mapping[str, Any]) -> None:
        self.given = arguments

    def note_typed(self, field: str, code: Any, value: Any) -> None:
        self.typed = {**self.typed, field: (code, value)}


def node_name(path: Path) -> str:
    """The items of a `Map` go by the name of the `Map`."""
    name = path[-1]
    return node_name(path[:-1]) if name.isdigit() and len(path) > 2 else name


def brought_in(items: Iterable[RunItem]) -> list[Entry]:
    """The calls in the history that a thread began with. They hold claims, and are no source."""
    found = []
    for item in items:
        if isinstance(item, ToolResultItem) and item.status == "ok":
            found.append(Entry(item.name, "", Stored(text=item.call.arguments), ""))
            found[-1].end("withheld")
    return found


class Entries:
    """The entries of some of a thread's prompts, read one prompt after another.

    Attributes:
        by_key: In the order of dispatch. A repeat takes the place of its call.
        mentioned: The keys that those prompts refer to. Some may be those of earlier prompts.
    """

    def __init__(self) -> None:
        self.by_key: dict[str, Entry] = {}
        self.mentioned: set[str] = set()

    def read(self, prompt: StoredPrompt) -> None:
        given, records = prompt.records[0].get("prompt", {}), prompt.read()
        history = items_of("", messages_of(load_value(given, Any))) if given.get("items") else ()
        for at, entry in enumerate(brought_in(history)):
            self.by_key[f"{prompt.run_id}-history-{at}"] = entry
        # Version 0.1 noted less, so its items must tell the rest.
        results = list(_results(prompt.items if prompt.is_old else ()))
        reader = _PromptReader(self, prompt, Unmarked(records if prompt.is_old else (), results))
        reader.read(records)
        reader.add_unrecorded(results)

    @classmethod
    def of(cls, prompts: Iterable[StoredPrompt]) -> Entries:
        found = cls()
        with reading():
            for prompt in prompts:
                found.read(prompt)
        return found

    def get(self, key: str) -> Entry | None:
        self.mentioned.add(key)
        return self.by_key.get(key)

    def listed(self) -> list[Entry]:
        """The calls that had an effect, or may have."""
        return [each for each in self.by_key.values() if each.status]


class KeptEntries:
    """The entries of a thread's first prompts, which have ended, kept for its later ones.

    Only the journal adds to them. If a run changes one, as when a human decides a doubt, they are
    all read again for the next prompt: that run's records may never reach the store.

    Attributes:
        listed: It only grows.
        indexes: What policies have worked out from them.
    """

    _is_spoiled = False
    _last: tuple[StoredPrompt, int] | None = None
    """The last of those prompts, and how many records it had. A retry takes a prompt back."""

    def __init__(self) -> None:
        self.listed: list[Entry] = []
        self.by_key: dict[str, Entry] = {}
        self.indexes: dict[object, Any] = {}
        self._count = 0

    def spoil(self) -> None:
        self._is_spoiled = True

    def bear_on(self, later: Entries) -> bool:
        """Whether `later` can only be read together with these."""
        return not self.by_key.keys().isdisjoint(later.mentioned)

    def extended(self, prompts: Sequence[StoredPrompt], count: int) -> KeptEntries:
        """Those of the first `count` prompts: itself with what is new, or else a new reading."""
        is_stale = self._is_spoiled or self._count > count
        if self._last and not is_stale:
            last = prompts[self._count - 1]
            is_stale = last is not self._last[0] or len(last.records) != self._last[1]
        if is_stale or self.bear_on(new := Entries.of(prompts[self._count : count])):
            return KeptEntries().extended(prompts, count)
        for entry in new.by_key.values():
            entry.keep_in(self)
        self.by_key |= new.by_key
        self.listed += new.listed()
        if count:
            self._count, self._last = count, (prompts[count - 1], len(prompts[count - 1].records))
        return self


class _CallsOfReply:
    """The calls that a model wrote at once, and the entries of those that have begun."""

    def __init__(self, calls: Sequence[ToolCall] = ()) -> None:
        self._unbegun = dict(enumerate(calls))
        self.begun: list[tuple[int, Entry]] = []

    def overtook(self, entry: Entry) -> list[Entry]:
        """It has begun. Gives those that come after it in the reply, and began before it."""
        own = entry.name, entry.given.text
        place = next((at for at, c in self._unbegun.items() if (c.name, c.arguments) == own), None)
        if place is None:
            return []
        del self._unbegun[place]
        at = bisect_right(self.begun, place, key=itemgetter(0))
        self.begun.insert(at, (place, entry))
        return [each for _, each in self.begun[at + 1 :]]


class _PromptReader:
    """The reading of one prompt's records into `entries`."""

    def __init__(self, entries: Entries, prompt: StoredPrompt, unmarked: Unmarked) -> None:
        self._by_key, self._get = entries.by_key, entries.get
        self._run_id, self._prompt, self._unmarked = prompt.run_id, prompt, unmarked
        self._calls = Calls((), self._run_id, {})
        self._open: dict[str, Entry] = {}
        self._repeats: set[str] = set()
        self._last: dict[tuple[Path, str], Entry] = {}
        self._values: dict[str, Json | None] = {}
        self._replies: defaultdict[Path, _CallsOfReply] = defaultdict(_CallsOfReply)
        self._private: list[str] = []
        self._made: list[Entry] = []

    def read(self, records: Sequence[Record]) -> None:
        for record in records:
            self._calls.take(record)
            if isinstance(record, Begin) and record.id in self._calls.open:
                self._began(record)
            elif isinstance(record, StoredStep):
                self._stepped(record)
            elif isinstance(record, Summary):
                self._summarised(record)

    def _add(self, at: str, key: str, name: str, path: Path, given: Stored) -> Entry:
        owner = next((f"{self._run_id}-{p}" for p in self._private[::-1] if at.startswith(p)), "")
        if given.text is None:
            entry = Entry(name, None, given, owner, path)
        else:
            entry = Entry(name, self._calls.agents.get(path, ""), given, owner, path)
        entry.start(key)
        self._by_key[key] = self._last[path, name] = entry
        self._made.append(entry)
        # Calls count in the order of their reply, however long the guardrails of each took.
        for each in (entry, *self._replies[path].overtook(entry)):
            self._by_key[each.key] = self._by_key.pop(each.key)
        return entry

    def _began(self, begin: Begin) -> None:
        call = self._calls.open[begin.id]
        name, earlier = begin.name, self._get(call.key)
        if call.arguments is not None:
            given = Stored(text=self._unmarked.arguments.get(begin.id, call.arguments))
        elif earlier and earlier.agent is not None:  # A human repeats it, and no reply holds it.
            given = earlier.given
        elif begin.name == begin.path[-1]:
            name, given = begin.node or node_name(begin.path), Stored(self._input_of(begin))
        else:
            return  # A hook.
        if begin.again and earlier:
            self._by_key[f"{self._run_id}-{begin.id}-before"], earlier = earlier, None
        if begin.id in self._unmarked.repeats:
            self._by_key.pop(f"{self._run_id}-{self._unmarked.repeats[begin.id]}", None)
        if earlier and earlier.status not in ("running", None):
            self._repeats.add(call.key)
        entry = self._open[begin.id] = self._add(begin.id, call.key, name, begin.path, given)
        entry.share(begin.shared or (earlier.shared if earlier else ()))

    def _input_of(self, begin: Begin) -> Json | None:
        """A node's. Only the first to get a value says what it is."""
        digest = begin.input or ""
        if isinstance(begin.given, str):
            self._values[digest] = self._values.get(begin.given)
        elif begin.given is not None:
            self._values[digest] = begin.given
        return self._values.get(digest)

    def _stepped(self, step: StoredStep) -> None:
        outcome = step.outcome
        if step.private:
            self._private.append(step.id.removesuffix("0"))
        if isinstance(outcome, LLMResponse):
            self._replies[self._calls.requests.get(step.id, ())] = _CallsOfReply(outcome.calls)
        elif isinstance(outcome, StoredValue):
            self._values[step.id] = outcome.data
        if step.kind == "step" and step.id in self._open:
            self._ended(self._open.pop(step.id), step)
        for note in step.calls:
            self._noted(step.id, note)
        for doubt in step.doubts:
            entry = self._get(doubt.key)
            if entry and entry.status == "ok" and not doubt.within:
                entry.end("withheld")
        for move in step.moves:
            kind, name = parse_event(move.event)
            if kind == "returned" and move.guard and (move.path, name) in self._last:
                self._last[move.path, name].accept(self._guard_of(move))

    def _guard_of(self, move: StoredMove) -> str:
        tables = (self._prompt.outline or {}).get("machines", ())
        rows = (r for each in tables if each["name"] == move.machine for r in each.get("rows", ()))
        return next((row.get("code", "") for row in rows if row["row"] == move.row), "")

    def _ended(self, entry: Entry, step: StoredStep) -> None:
        outcome = step.outcome
        retry = isinstance(outcome, Raised) and isinstance(outcome.error, ToolRetry)
        if step.id in self._unmarked.unsure:
            entry.end("unknown")
        elif outcome is Cut.SKIPPED or (retry and entry.agent is not None):
            entry.end("unknown" if entry.key in self._repeats else None)
        elif isinstance(outcome, StoredValue):
            entry.end("ok", Stored(outcome.data, is_old=self._prompt.is_old))
        elif isinstance(outcome, Raised):
            entry.end("failed")
        elif not isinstance(outcome, Suspended):
            entry.end("withheld" if step.withheld else "unknown")

    def _noted(self, at: str, note: Json) -> None:
        key = note["key"]
        known = self._get(key)
        if "name" in note:
            given = Stored(text=self._calls.arguments.get((note["name"], note["input"]), "{}"))
            entry = self._add(at, key, note["name"], tuple(note["path"]), given)
            entry.share(note.get("shared", ()))
        elif known:
            known.end(note["status"], Stored(note.get("output")))
            self._last[known.path, known.name] = known

    def _summarised(self, summary: Summary) -> None:
        if summary.status == "paused":  # A call that waited for a human comes after the others.
            for reply in self._replies.values():
                reply.begun.clear()
            return
        for entry in self._made:
            if entry.status == "running":
                entry.end("unknown")

    def add_unrecorded(self, results: Sequence[ToolResultItem]) -> None:
        """What version 0.1 may have called, and its calls of `as_tool`, which only items show."""
        for at, (path, call) in enumerate(self._unmarked.others):
            key = f"{self._run_id}-other-{at}"
            self._add("", key, call.name, path, Stored(text=call.arguments)).end("unknown")
        known = Counter((each.name, each.given.text) for each in self._made)
        for at, item in enumerate(each for each in results if each.nested):
            known[item.name, item.call.arguments] -= 1
            if known[item.name, item.call.arguments] < 0:
                entry = Entry(item.name, item.agent, Stored(text=item.call.arguments), "")
                entry.end(item.status, Stored({"value": readable(item.output)}))
                self._by_key[f"{self._run_id}-item-{at}"] = entry


def _results(items: Iterable[RunItem]) -> Iterator[ToolResultItem]:
    for item in items:
        if isinstance(item, ToolResultItem):
            yield from _results(item.nested)
            yield item
