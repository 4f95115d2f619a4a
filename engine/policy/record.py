"""The thread's record of calls. It is all that policies remember."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from haltwise.engine.copies import copied
from haltwise.engine.items import items_of
from haltwise.engine.journal.entries import FORKS, Entries, Entry, KeptEntries, Stored, brought_in
from haltwise.engine.journal.thread import Thread
from haltwise.engine.json_form import json_text
from haltwise.providers.items import Message
from haltwise.states.callback import Callback, value_type
from haltwise.states.context import EarlierCall
from haltwise.states.hints import signature_of
from haltwise.states.policy.catalog import Family
from haltwise.states.tool import FunctionTool, parameters_of


class Earlier(NamedTuple):
    """The calls that came before one run's own.

    Attributes:
        kept: Its first `length` entries are those of the thread's earlier prompts.
        own: Those of the run's prompt: in the history that it brings, or before it was resumed.
    """

    kept: KeptEntries
    length: int
    own: list[Entry]


class CallRecord:
    """The calls of tools and nodes in one tree of runs and its thread, in the order of dispatch.

    Args:
        resumes: The run is of the thread's last prompt, and not of a new one.

    Attributes:
        prompts: How many of the thread's come before the run's.
        added: The calls that the journal did not have.
        dropped: Those that turned out to have had no effect, or that a repeat has replaced.
        revision: How many of those had ended by then.
    """

    revision = 0
    _history: Sequence[Message] = ()

    def __init__(self, thread: Thread | None = None, *, resumes: bool = False) -> None:
        self.thread, self._resumes = thread, resumes
        self.prompts = len(thread.prompts) - resumes if thread else 0
        self._readings: list[Earlier] = []
        self.added: list[Entry] = []
        self.dropped: list[Entry] = []

    def begin_with(self, history: Sequence[Message]) -> None:
        """A new prompt's messages, which may hold calls."""
        self._history = history

    def read(self) -> Earlier:
        """Most runs never ask. `ctx.calls` may, from any thread: all get the first reading."""
        if not self._readings:
            self._readings.append(self._read())
        return self._readings[0]

    def _read(self) -> Earlier:
        thread = self.thread
        kept = thread.kept_entries(self.prompts) if thread else KeptEntries()
        if not (thread and self._resumes):
            return Earlier(kept, len(kept.listed), brought_in(items_of("", self._history)))
        own = Entries.of([thread.prompts[self.prompts]])
        if kept.bear_on(own):
            return Earlier(KeptEntries(), 0, thread.entries())
        return Earlier(kept, len(kept.listed), own.listed())

    @property
    def earlier(self) -> Iterator[Entry]:
        kept, length, own = self.read()
        return chain(islice(kept.listed, length), own)

    def find(self, key: str) -> Entry | None:
        kept, _, own = self.read()
        every = chain(reversed(self.added), reversed(own), [kept.by_key.get(key)])
        return next((each for each in every if each and each.key == key and each.status), None)

    def drop(self, entry: Entry | None) -> None:
        if entry and entry.status:
            self.revision += entry.status != "running"
            entry.drop()
            self.dropped.append(entry)

    def calls(
        self, families: Sequence[Family], owner: str, before: Entry | None
    ) -> list[EarlierCall]:
        found = []
        names = {name for each in families for name in each.names}
        for entry in chain(self.earlier, self.added):
            if entry is before:
                break
            if entry.name not in names:
                continue
            family = next((each for each in families if each.has(entry.agent, entry.name)), None)
            if family and entry.status and entry.owner in (owner, owner or FORKS):
                arguments, output = arguments_of(entry, family), output_of(entry, family)[0]
                found.append(
                    EarlierCall(entry.name, copied(arguments), copied(output), entry.status)
                )
        return found


class Inboxes:
    """The entries that each index has yet to take, in order. They last from prompt to prompt."""

    def __init__(self, record: CallRecord) -> None:
        self.record, self._added = record, 0
        self._open: list[tuple[frozenset[str] | None, list[Entry]]] = []
        self._by_name: dict[str, list[list[Entry]]] = {}

    def open(self, names: frozenset[str] | None) -> list[Entry]:
        """One for the calls that have these names, or for all. Its index empties it."""
        so_far = chain(self.record.earlier, self.record.added[: self._added])
        inbox = [each for each in so_far if names is None or each.name in names]
        self._open, self._by_name = [*self._open, (names, inbox)], {}
        return inbox

    def keep_only(self, inboxes: Sequence[list[Entry]]) -> None:
        kept = {*map(id, inboxes)}
        self._open, self._by_name = [each for each in self._open if id(each[1]) in kept], {}

    def fill(self) -> None:
        added = self.record.added
        self._deliver(added[self._added :])
        self._added = len(added)

    def follow(self, record: CallRecord) -> None:
        """Go on to a later run's record, which has the journal's entries for this run's calls."""
        for _, inbox in self._open:
            while inbox and not inbox[-1].kept_in:
                inbox.pop()
        (kept, length, own), start = record.read(), self.record.read().length
        self.record, self._added = record, 0
        self._deliver([*kept.listed[start:length], *own])

    def _deliver(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if (name := entry.name) not in self._by_name:
                wanted = (inbox for names, inbox in self._open if names is None or name in names)
                self._by_name[name] = list(wanted)
            for inbox in self._by_name[name]:
                inbox.append(entry)


def arguments_of(entry: Entry, family: Family) -> Mapping[str, Any]:
    """With defaults. Those of a stored call get the types that its tool has today."""
    arguments: Mapping[str, Any] = entry.given
    if entry.agent is None:
        arguments = _input_of(entry, _code_of(entry, family))
    elif type(entry.given) is Stored:
        arguments = _typed(entry, "given", family, _read_arguments)
    return arguments


def output_of(entry: Entry, family: Family) -> tuple[Any, bool]:
    """What rows would get of its result, and whether that is faithful. Only "ok" calls have one."""
    if entry.status != "ok":
        return None, True
    if type(entry.output) is not Stored:
        return entry.output, True
    output, is_faithful = _typed(entry, "output", family, _read_output)
    return output, is_faithful


def _typed(entry: Entry, field: str, family: Family, read: Callable[[Any, Stored], Any]) -> Any:
    """It is read once for each definition."""
    code, known = _code_of(entry, family), entry.typed.get(field)
    if known and known[0] is code:
        return known[1]
    entry.note_typed(field, code, value := read(code, getattr(entry, field)))
    return value


def _code_of(entry: Entry, family: Family) -> Any:
    member = family.member_for(entry.agent, entry.name)
    return member and member.code


def _input_of(entry: Entry, node: Any) -> Mapping[str, Any]:
    """A node's one value, under the name of its parameter."""
    function: Callback | None = getattr(node, "function", None)
    value = entry.given
    if isinstance(value, Stored):
        value = value.load(value_type(function) if function else Any)
    if function is None:
        return {"input": value}
    names = [*signature_of(function.fn).parameters][function.takes_ctx :]
    return dict.fromkeys(names[: function.arity], value)


def _read_arguments(tool: Any, given: Stored) -> Mapping[str, Any]:
    written = given.written()
    if not isinstance(tool, FunctionTool):
        return written
    renamed = as_renamed(written, parameters_of(tool))
    with suppress(Exception):
        return {**tool.defaults, **tool.shape.parse(given.text or "{}")}
    with suppress(Exception):
        return {**tool.defaults, **tool.shape.parse(json_text(renamed))}
    return {**tool.defaults, **renamed}


def as_renamed(written: Mapping[str, Any], parameters: Mapping[str, bool]) -> Mapping[str, Any]:
    """A call's arguments. If one name is gone and one is missing, a deploy has renamed it."""
    gone = written.keys() - parameters
    missing = {name for name, is_required in parameters.items() if is_required} - written.keys()
    if len(gone) == len(missing) == 1:
        return {(k if k not in gone else min(missing)): v for k, v in written.items()}
    return written


def _read_output(code: Any, stored: Stored) -> tuple[Any, bool]:
    kind = getattr(getattr(code, "agent", None), "output_type", None)
    output, is_faithful = stored.read(kind or getattr(code, "returns", Any))
    return code.value_of(output) if isinstance(code, FunctionTool) else output, is_faithful
