"""Following an argument's sources back, for `comes_from`.

A source gives only what earlier calls gave, so a circle of sources lets nothing new in. The way
back may therefore take for granted what it is in the middle of showing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from haltwise.states.agent import AgentTool
from haltwise.states.check.arguments import is_under, needs_on, parts_of, takes
from haltwise.states.check.index import Code, Index
from haltwise.states.policy.catalog import Member
from haltwise.states.policy.sources import (
    ANYTHING,
    HUMAN,
    NOTHING,
    USER,
    FromCalls,
    FromContext,
    Source,
)
from haltwise.states.policy.values import Path


class Gap(NamedTuple):
    """How a value gets in that leads back to no origin.

    Attributes:
        calls: Those that pass it on, first to last, each with the argument that takes it, if any.
    """

    why: str
    calls: tuple[tuple[Member, Path | None], ...] = ()

    def then(self, use: Member, path: Path | None) -> Gap:
        return Gap(self.why, (*self.calls, (use, path)))


class WayBack:
    """A search from arguments to the origins of one rule.

    Attributes:
        assumed: What the last search took on trust.
        reached: It came to an origin.
    """

    def __init__(self, index: Index, origins: Sequence[Any]) -> None:
        self._index, self._origins = index, origins
        named = [each for each in origins if not isinstance(each, Source)]
        self._trusted = frozenset[Code]().union(*map(index.covered_by, named))
        self._trusted = self._trusted.union(
            *(index.counted_by(u) for u in index.uses_of(self._trusted))
        )
        self._gaps: dict[tuple[Member, Path, bool], Gap] = {}

    def gap(self, use: Member, path: Path) -> Gap | None:
        """A gap is certain once found. A search that finds a new one may have relied on it."""
        while True:
            known = len(self._gaps)
            self._met: set[tuple[Member, Path, bool]] = set()
            self.assumed: dict[str, None] = {}
            self.reached = False
            found = self._argument(use, path, may_be_none=True)
            if found or len(self._gaps) == known:
                return found

    def _argument(self, use: Member, path: Path, may_be_none: bool) -> Gap | None:
        key = (use, path, may_be_none)
        if key not in self._met and key not in self._gaps:
            self._met.add(key)
            parts = [each for each in parts_of(use) if is_under(each, path)] or [path]
            if gap := _first(self._part(use, each, may_be_none) for each in parts):
                self._gaps[key] = gap
        return self._gaps.get(key)

    def _part(self, use: Member, path: Path, may_be_none: bool) -> Gap | None:
        name = ".".join((use.name, *path))
        if not takes(use, path) and path != ("*",):
            return Gap(f"{use.name} has no argument {path[0]!r} to hold to that").then(use, None)
        gap = _unless_any(
            (self._source(need.source, use, name, may_be_none) for need in needs_on(use, path)),
            lambda: Gap(f"the model chooses {name} freely"),
        )
        return gap and gap.then(use, path)

    def _source(self, source: Source, use: Member, name: str, may_be_none: bool) -> Gap | None:
        """`use` has the need, and `name` is what must come from `source`."""
        for each in source.alternatives:
            if isinstance(each, FromCalls):
                members = self._index.uses_of(self._index.family(each.tool, use.agent))
                if gap := _first(self._calls(each, member, use) for member in members):
                    return gap
            elif each is ANYTHING:
                return Gap(f"{name} may be ANYTHING")
            elif each is NOTHING:
                if not may_be_none:
                    return Gap(f"{name} may be None, which leads back to nothing")
                self.assumed[f"None or an empty list as {name} does no harm."] = None
            elif any(_is_same(each, origin) for origin in self._origins):
                self._arrive(_TRUST.get(each))
            else:
                return Gap(f"{name} may come from {each!r}, which the rule does not list")
        return None

    def _calls(self, source: FromCalls, giver: Member, taker: Member) -> Gap | None:
        if giver.code in self._trusted:
            self._arrive(
                f"{giver.name} checks what it is given: whatever it returns, other than None or "
                "False, may be used unless a guard refuses it."
            )
            return None
        if source.side == "argument":
            return self._argument(giver, source.steps, may_be_none=True)
        if isinstance(giver.tool, AgentTool):
            return Gap(f"a model writes the result of {giver.name}").then(giver, None)
        gaps = []
        for path, inner in source.filters:
            field = f"{'.'.join(path)!r} in a result of {giver.name}"
            if not (gap := self._source(inner, taker, field, may_be_none=False)):
                self.assumed[f"The field {field} tells whose the whole record is."] = None
                return None
            gaps.append(gap.then(giver, None))
        gap = self._through(giver)
        return gap and (gaps[0] if gaps else gap)

    def _through(self, use: Member) -> Gap | None:
        """Every argument must lead back or be ANYTHING, and one must always lead back."""
        if not use.tool:
            return Gap(f"the rule does not list the node {use.name}").then(use, None)
        parts = [path for path in parts_of(use) if not _is_waived(use, path)]
        if gap := _first(self._argument(use, path, may_be_none=True) for path in parts):
            return gap
        gap = _unless_any(
            (self._argument(use, path, may_be_none=False) for path in parts),
            lambda: Gap(f"no argument ties the result of {use.name} to an origin").then(use, None),
        )
        if not gap:
            names = ", ".join(".".join(path) for path in parts)
            trust = f"{use.name} returns only what belongs to the {names} that it was given."
            self.assumed[trust] = None
        return gap

    def _arrive(self, trust: str | None) -> None:
        self.reached = True
        if trust:
            self.assumed[trust] = None


_TRUST: dict[Source, str] = {
    USER: "The user may use whatever they type, even if it is somebody else's.",
    HUMAN: "A human who approves a call has checked its arguments.",
}


def _is_waived(use: Member, path: Path) -> bool:
    needs = needs_on(use, path)
    return bool(needs) and all(ANYTHING in need.source.alternatives for need in needs)


def _is_same(source: Source, origin: object) -> bool:
    if isinstance(source, FromContext) and isinstance(origin, FromContext):
        return source.fn == origin.fn
    return source is origin


def _first(gaps: Iterable[Gap | None]) -> Gap | None:
    return next(filter(None, gaps), None)


def _unless_any(gaps: Iterable[Gap | None], if_empty: Callable[[], Gap]) -> Gap | None:
    """The first gap, unless one of the ways has none."""
    first = None
    for gap in gaps:
        if not gap:
            return None
        first = first or gap
    return first or if_empty()
