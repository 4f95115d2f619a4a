"""Where a run stopped: the innermost machines and functions that no row or handler went on from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from haltwise.engine.effects import Cut, Raised
from haltwise.engine.journal import labels
from haltwise.engine.journal.records import Begin, StoredMove, StoredStep
from haltwise.report.said import Said
from haltwise.report.steps import Steps
from haltwise.report.trail import Path


class Stops:
    """The places at which a prompt has stopped so far, and their steps.

    Attributes:
        causes: The number of the step of each place that stopped for a cause of its own.
        all: Those places, and the ones that were stopped along with them.
    """

    def __init__(self, steps: Steps) -> None:
        self.causes: dict[Path, int] = {}
        self.all: dict[Path, None] = {}
        self._steps, self._cancelled = steps, False
        self._under: defaultdict[Path, set[Path]] = defaultdict(set)

    def take(self, step: StoredStep, begun: Begin | None, number: int | None) -> None:
        """Mark what a record stopped. `number` is that of its own step, if it has one."""
        steps = self._steps
        self._cancelled |= step.kind == "stop" and step.id == "0" and step.outcome is None
        is_first = not (self.all or self._cancelled)
        failure = number if number is not None and steps.all[number]["kind"] == "bad" else None
        own = begun.path if begun else None
        is_function = begun and begun.name == begun.path[-1] and not steps.trail.last(begun.path)
        if own and is_function and isinstance(step.outcome, Raised | Cut) and self._add(own):
            assert number is not None
            steps.mark_stopped(number, own)
            if failure is not None or is_first:
                self.causes[own] = number
        # A branch that has just paid for its request is not the one that the budget refused.
        paid = {each.path for each in step.moves if each.event == "reserve"}
        judged = {each.path[:-1] for each in step.judged}
        for path in sorted(self._follow(step.moves), key=lambda p: (p != own, p in paid)):
            place = "/".join(path[1:] or path)
            if failure is not None and (own in (path, None) or path in judged):
                at = self.causes[path] = failure
            elif is_first or (has_a_cause(step) and path not in paid):
                at = self.causes[path] = self._say(path, Said("bad", f"{place} stopped"))
            else:
                at = self._say(path, Said("pause", f"{place} was stopped with the rest of the run"))
            steps.mark_stopped(at, path)
            is_first = False

    def _say(self, path: Path, words: Said) -> int:
        return self._steps.add(words, {"where": self._steps.where(path)})

    def _follow(self, moves: Iterable[StoredMove]) -> list[Path]:
        """Gives the machines that these moves leave stopped, with no stop inside them."""
        innermost = []
        for move in moves:
            if move.event == "stop" and self._add(move.path):
                innermost.append(move.path)
            elif move.event not in ("stop", "ask", "answer"):
                for path in tuple(self._under[move.path]):
                    self._forget(path)
        return [path for path in innermost if path in self.all]

    def _add(self, path: Path) -> bool:
        """False if it stops because something inside it has."""
        if self._under[path]:
            return False
        self.all[path] = None
        for depth in range(1, len(path) + 1):
            self._under[path[:depth]].add(path)
        return True

    def _forget(self, path: Path) -> None:
        del self.all[path]
        self.causes.pop(path, None)
        for depth in range(1, len(path) + 1):
            self._under[path[:depth]].discard(path)


def has_a_cause(step: StoredStep) -> bool:
    """Whether a budget refused something in this step, or a function such as a `when` raised."""
    decided = {label.partition("#")[0] for label in step.decided}
    no_room = any(k.startswith(labels.QUOTE) and v[0] == 0 for k, v in step.decided.items())
    return no_room or bool(
        step.failed or decided & {labels.LIMIT, labels.REPEATS, labels.OVERBILLED}
    )
