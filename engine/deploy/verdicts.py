"""What today's guards say of yesterday's events.

A guard that has not changed is never asked again: what it said then stands. One that has is given
the stored value. If that cannot be done, the verdict of the guard that it replaces stands.
"""

from __future__ import annotations

import builtins
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from haltwise.engine.core.memory import Counts
from haltwise.engine.deploy.history import Happening, ThreadHistory
from haltwise.engine.deploy.holders import Holder, tables_at
from haltwise.engine.items import ToolResultItem
from haltwise.engine.journal.codec import Json, StoredError
from haltwise.engine.journal.entries import Entry, Stored
from haltwise.engine.policy.record import CallRecord
from haltwise.engine.policy.words import typed_in
from haltwise.states.agent import AgentTool
from haltwise.states.callback import value_type
from haltwise.states.context import EarlierCall, RunContext
from haltwise.states.counters import Op, row_limit
from haltwise.states.definition import Definition
from haltwise.states.outline import outline
from haltwise.states.plan import Plan, Stage
from haltwise.states.policy.catalog import Catalog
from haltwise.states.policy.sources import ToolRef
from haltwise.states.run_table import parse_event, split
from haltwise.states.table import Edge
from haltwise.states.tool import Tool


class GuardVerdict(NamedTuple):
    """What one guard said of an event. Version 0.1 stored no fingerprint, so `code` may be None."""

    name: str
    code: str | None
    verdict: bool


class Verdicts:
    """The guards' part in one walk.

    Attributes:
        new: The verdicts that this walk had to work out, which the next must agree with.
    """

    def __init__(
        self,
        target: Definition,
        holder: Holder,
        history: ThreadHistory,
        context: Any,
        thread_id: str | None,
    ) -> None:
        self.target, self.history, self._path = target, history, (target.name, *holder.path)
        self._context, self._thread_id = context, thread_id
        self._today = tables_at(outline(target), holder.path)
        self._counts = defaultdict[int, Counts](Counts)
        self._said: list[GuardVerdict] = []
        self.new: dict[str, bool] = {}

    def turn_to(self, number: int) -> bool:
        """Take the next event in hand. False if the rows of the time show that none saw it."""
        self._number, self._said, self._asked = number, [], Counter[str]()
        self._event = event = self.history.happenings[number]
        table, move = self.history.table_at(event) or {}, event.move
        counts = self._counts[event.visit]

        def limit(row: Json) -> tuple[Op, ...]:
            return row_limit(event.agent, row["row"], row.get("limit"))

        rows = {  # A row may have several edges.
            row["row"]: row
            for row in table.get("rows", ())
            if row["event"] == event.event and split(row["source"])[0] == event.state
            if not counts.refusing(limit(row))
        }
        for row in rows.values():
            taken = move is not None and move.row == row["row"]
            if "when" in row:
                self._said.append(GuardVerdict(row["when"], row.get("code"), taken))
            if taken:
                counts.apply(limit(row))
                return True
            if "when" not in row and not move:
                return False
        if move:  # The prompt was resumed under other rows than those that it began with.
            self._said = []
        return True

    def of(self, plan: Plan, stage: Stage, edge: Edge) -> bool:
        """Whether the guard of `edge` passes the event in hand."""
        assert edge.row and edge.row.guard
        rows = [row for row in self._today[plan.agent.name]["rows"] if row["event"] == edge.event]
        code = next(row["code"] for row in rows if row["row"] == edge.number)
        if same := next((each for each in self._said if each.code == code), None):
            self._said.remove(same)
            return same.verdict
        kept = {row.get("code") for row in rows}
        gone = [each for each in self._said if each.code not in kept]
        replaced = min(gone, key=lambda each: each.name != edge.guard, default=None)
        if replaced:
            self._said.remove(replaced)
        self._asked[code] += 1
        key = f"{self._number} {code} {self._asked[code]}"
        if key in self.history.verdicts:
            return bool(self.history.verdicts[key])
        # With no fingerprint, a guard of the same name may well be the same guard.
        alike = replaced is not None and replaced[:2] == (edge.guard, None)
        verdict = self._ask(plan, stage, edge, only_if_exact=alike and not self._has_fingerprints)
        self.new[key] = bool(replaced and replaced.verdict) if verdict is None else verdict
        return self.new[key]

    @cached_property
    def _has_fingerprints(self) -> bool:
        tables = self.history.tables[-1].values()
        return any("code" in row for table in tables for row in table.get("rows", ()))

    def _ask(self, plan: Plan, stage: Stage, edge: Edge, *, only_if_exact: bool) -> bool | None:
        """None if it cannot be asked."""
        assert edge.row and edge.row.guard
        guard, event = edge.row.guard, self._event
        found = self._value(plan, stage, edge) if guard.arity else (None, True)
        had_context = self.history.thread.prompts[event.prompt].had_context
        if found is None or (guard.takes_ctx and had_context and self._context is None):
            return None
        value, exact = found[0], found[1] and not guard.takes_ctx
        if only_if_exact and not exact:
            return None
        ctx = RunContext(
            self._context,
            stage.name,
            path=event.move.path if event.move else self._path,
            thread_id=self._thread_id,
            _frame=_Then(self, event, plan),
        )
        try:
            passes = bool(guard.fn(*guard.arguments(lambda: ctx, value)))
        except (AttributeError, TypeError):
            return False if exact else None
        except Exception:
            return False  # Its row would not have been taken.
        return None if passes and guard.arity and not self._is_faithful(plan, edge) else passes

    def _is_faithful(self, plan: Plan, edge: Edge) -> bool:
        """JSON may pass a guard that the value itself would fail: `{"ok": false}` is true."""
        stored = self._event.value
        return not isinstance(stored, Stored) or stored.read(_kind(plan, edge))[1]

    def _value(self, plan: Plan, stage: Stage, edge: Edge) -> tuple[Any, bool] | None:
        """The event's value, and whether it is sure to be as it was. None if it is lost."""
        event, stored = self._event, self._event.value
        if event.kind == "exhausted":
            return None, True
        if isinstance(stored, Stored) and stored.value is not None:
            tool = plan.tools[parse_event(edge.event)[1]]
            kind = _returns(tool)
            value = stored.load(_kind(plan, edge))
            plain = isinstance(value, int | float | None) or (kind is str and type(value) is str)
            return tool.value_of(value), plain or "typed" in stored.value
        if isinstance(stored, ToolResultItem):
            return _reason(plan, stored)
        if isinstance(stored, StoredError):
            return _built_in(stored)
        if event.kind == "reply" and stored is not None and stage.output:
            with suppress(Exception):
                return stage.output.read(stored)[0], True
            return None
        return None if stored is None else (stored, True)

    @cached_property
    def entries(self) -> list[Entry]:
        return self.history.thread.entries()


def _returns(tool: Tool) -> Any:
    return tool.agent.output_type or str if isinstance(tool, AgentTool) else tool.returns


def _kind(plan: Plan, edge: Edge) -> Any:
    """The type as which the guard of `edge` gets a stored result."""
    assert edge.row and edge.row.guard
    kind = _returns(plan.tools[parse_event(edge.event)[1]])
    return value_type(edge.row.guard) if kind is Any else kind


def _reason(plan: Plan, item: ToolResultItem) -> tuple[str, bool] | None:
    """Why a call was denied. Why it was rejected is known only from what the model was told."""
    if item.status == "denied":
        return None if item.denial is None else (item.denial, True)
    phrase, text = plan.agent.phrases.rejected, item.result.content
    before, has_reason, after = (each.strip() for each in phrase.partition("{reason}"))
    if not (has_reason and before in text):
        return None
    return text[text.index(before) + len(before) :].removesuffix(after).strip(), True


def _built_in(error: StoredError) -> tuple[Exception, bool] | None:
    """A store never names code, so only Python's own exceptions can be made again."""
    kind = getattr(builtins, error.stored_type, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with suppress(TypeError):
            return kind(str(error)), False
    return None


@dataclass(slots=True)
class _Then:
    """The thread as it was at an event, for `ctx.messages` and `ctx.calls`."""

    walk: Verdicts
    event: Happening
    plan: Plan

    @property
    def episode(self) -> _Then:
        return self

    def typed(self) -> Sequence[str]:
        *before, own = self.walk.history.thread.prompts[: self.event.prompt + 1]
        sent = [*(sent for each in before for sent in each.sent), *own.sent[: self.event.sent]]
        return [text for each in sent for text in typed_in(each)]

    def earlier_calls(self, tools: Sequence[ToolRef]) -> list[EarlierCall]:
        keys = {"", *self.walk.history.keys[: self.event.begun]}
        record = CallRecord()
        record.added.extend(each for each in self.walk.entries if each.key in keys)
        return record.calls(Catalog.of(self.walk.target).families(tools, self.plan.agent), "", None)
