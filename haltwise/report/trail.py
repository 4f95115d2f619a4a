"""Follows a prompt's moves through its outline, to the boxes and arrows that stand for them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from haltwise.budgets.display import Sum
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.records import StoredMove
from haltwise.states.diagram.figure import Figure
from haltwise.states.diagram.sketch import EdgeKey, Site, StateKey, team
from haltwise.states.run_table import place, split
from haltwise.states.table import ANY

Path = tuple[str, ...]

_ASIDE = re.compile(r"(judge|summary)\[\d+\]")


@dataclass(slots=True)
class Marks:
    """What one step passed through, where it left the run, and where it stopped a machine."""

    taken: list[Hashable] = field(default_factory=list)
    now: list[Hashable] = field(default_factory=list)
    stopped: list[Hashable] = field(default_factory=list)


class Visit(NamedTuple):
    """One run of a node or a nested agent, and what it has spent."""

    place: StateKey
    limits: Json
    spent: Sum


def aside_of(path: Path) -> str | None:
    """Gives "judge" or "summary", for the path of an agent that the engine itself asks."""
    found = len(path) > 2 and not path[-1].endswith("]") and _ASIDE.fullmatch(path[-2])
    return found[1] if found else None


class Trail:
    """The way that one prompt took through its diagrams.

    A run that a tool or function started is in no outline, so it shows at what started it. Nor
    is a node that was added while the prompt was paused, so that has no box.
    """

    def __init__(self, outline: Json, figures: Sequence[Figure]) -> None:
        self._outline, self._machines, self._figures = outline, outline["machines"], figures
        self._sites: dict[Path, Site] = {}
        self._last: dict[Path, StoredMove] = {}
        self._handing: dict[Path, tuple[Site, str | None]] = {}
        self._entered: Counter[Path] = Counter()
        self._visits: dict[Hashable, Visit] = {}
        self._states, self._team = cache(self._find_states), cache(self._find_team)

    def ids(self, marks: Marks) -> list[list[list[str]]]:
        """For each figure, the ids of what was taken, is current, and was stopped."""
        return [
            [
                list(dict.fromkeys(id for key in keys for id in figure.marks.get(key, ())))
                for keys in (marks.taken, marks.now, marks.stopped)
            ]
            for figure in self._figures
        ]

    def last(self, path: Path) -> StoredMove | None:
        """The latest move of the machine at `path`."""
        return self._last.get(path)

    def here(self, path: Path, *, stopped: bool = False) -> list[Hashable]:
        """The places that lead to `path`, and the one that the machine there is or stopped in."""
        places: list[Hashable] = [visit.place for visit in self.visits(path)]
        if (last := self._last.get(path)) and path in self._sites:
            places.append(StateKey(self._sites[path], last.source if stopped else last.to))
        return places

    @property
    def spending(self) -> list[Visit]:
        """The visits so far that have had a turn or made a request."""
        return [each for each in self._visits.values() if each.spent.turns or each.spent.requests]

    def visits(self, path: Path) -> list[Visit]:
        """The visits under way above and at `path`, outermost first."""
        return self._descend(path)[0]

    def follow(self, moves: Iterable[StoredMove], path: Path | None) -> Marks:
        """Take one step's moves. `path` is where its outcome came from."""
        marks = Marks([visit.place for visit in self.visits(path or ())])
        moved: dict[Path, StoredMove] = {}
        for move in moves:
            self._take(move, marks)
            self._last[move.path] = moved[move.path] = move
        for at, move in moved.items():
            if move.to != "done" or (len(at) == 1 and move.event != "stop"):
                marks.now += self.here(at)
        if path and not moved:
            marks.now = self.here(path)
        return marks

    def _take(self, move: StoredMove, marks: Marks) -> None:
        visits, entry = self._descend(move.path)
        marks.taken += [visit.place for visit in visits]
        for visit in visits if _begins_a_turn(move) else ():
            visit.spent.add_turn()
        self._entered[(*move.path, move.to)] += 1
        at = None if entry is None else self._team(entry).get(move.machine)
        if entry is None or at is None:
            return
        site = self._sites[move.path] = Site(entry, at)
        state = split(move.source)[0] if self._machines[at]["kind"] == "agent" else None
        marks.taken.append(StateKey(site, move.source))
        if move.row is None:
            sources = (move.source, place(state, ANY))
            marks.taken += [EdgeKey(site, (source, move.event)) for source in sources]
        else:
            marks.taken.append(EdgeKey(site, move.row))
        if move.event not in ("stop", "accepted"):  # The latter arrives in the target's table.
            marks.taken.append(StateKey(site, move.to))

        # Only the move after a handoff names its target.
        if move.event == "transfer":
            self._handing[move.path] = (site, state)
        elif move.event != "accepted":
            left = self._handing.pop(move.path, None)
            if left and self._last[move.path].event == "accepted":
                marks.taken.append(EdgeKey(left[0], (left[1], at)))

    def _descend(self, path: Path) -> tuple[list[Visit], int | None]:
        """The visits on the way down `path`, and the machine that runs at its end."""
        visits: list[Visit] = []
        key: Hashable = None
        entry: int | None = 0
        for depth, label in enumerate(path[1:], 1):
            if entry is None or (depth < len(path) - 1 and aside_of(path[: depth + 2])):
                return visits, None
            site, kind = Site(entry, entry), self._machines[entry]["kind"]
            if kind == "agent":
                site, name = self._sites.get(path[:depth], site), label.rpartition("[")[0]
                part = self._machines[site.machine].get("tools", {}).get(name, {})
            else:
                name = "item" if kind == "map" else label
                part = self._states(entry).get(name, {})
            key, entry = (key, label, self._entered[path[: depth + 1]]), part.get("runs")
            visit = Visit(StateKey(site, name, kind == "agent"), part.get("limits", {}), Sum())
            visits.append(self._visits.setdefault(key, visit))
        return visits, entry

    def _find_states(self, at: int) -> dict[str, Json]:
        return {state["name"]: state for state in self._machines[at]["states"]}

    def _find_team(self, entry: int) -> dict[str, int]:
        is_agent = self._machines[entry]["kind"] == "agent"
        found = team(self._outline, entry) if is_agent else [entry]
        return {self._machines[at]["name"]: at for at in found}


def _begins_a_turn(move: StoredMove) -> bool:
    is_turn = split(move.to)[1] == "llm_step" and move.event not in ("reserve", "retry")
    return is_turn and not aside_of(move.path)
