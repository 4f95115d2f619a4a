"""Deciding whether a call may start."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from haltwise.engine.journal.entries import Entry
from haltwise.engine.policy.claims import Claimed
from haltwise.engine.policy.needs import Needs, Sources
from haltwise.engine.policy.record import CallRecord, Inboxes
from haltwise.engine.policy.words import Typed
from haltwise.states.policy.catalog import Catalog
from haltwise.states.tool import Tool

_MAX_KEPT = 8
"""Sets of indexes for one thread: its target's, and those of runs that its tools start."""


class Ruling(NamedTuple):
    """Why a call may not start as it is.

    Attributes:
        policy: The option that it fails, or "human" if an approval would do.
        phrase: The field of `Phrases` that tells the model why.
    """

    policy: str
    argument: str
    phrase: str = ""


class _Indexes:
    """What the policies of one definition know of a record. A thread keeps it between prompts."""

    _revision: int
    """That of the record when the sources were last read from its start."""

    def __init__(self, record: CallRecord, catalog: Catalog, owner: str) -> None:
        self._catalog, self._owner = catalog, owner
        self._inboxes = Inboxes(record)
        self._claimed: dict[Tool, Claimed] = {}
        self._dropped = len(record.dropped)
        self._forget_sources()

    @classmethod
    def of(cls, record: CallRecord, catalog: Catalog, owner: str) -> _Indexes:
        if owner:  # No later run is this owner's.
            return cls(record, catalog, owner)
        kept, target = record.read().kept.indexes, catalog.targets[0]
        if "policies" not in kept or kept["policies"][0] is not target:
            kept["policies"] = target, {}
        by_targets: dict[object, _Indexes] = kept["policies"][1]
        found = by_targets.pop(catalog.targets, None) or cls(record, catalog, owner)
        found._follow(record)
        if len(by_targets) >= _MAX_KEPT:
            del by_targets[next(iter(by_targets))]
        by_targets[catalog.targets] = found
        return found

    def _follow(self, record: CallRecord) -> None:
        """Take out all that the last run put in, and go on from what the journal has of it."""
        last = self._inboxes.record
        if last is record:
            return
        for claimed in self._claimed.values():
            claimed.give_back((*last.read().own, *last.added))
        self._inboxes.follow(record)
        is_sound = self._revision == last.revision and self._sources.follow()
        self._dropped = self._revision = 0
        if not is_sound:
            self._forget_sources()

    def _forget_sources(self) -> None:
        self._inboxes.keep_only([each.inbox for each in self._claimed.values()])
        self._sources = Sources(self._inboxes, self._catalog, self._owner)
        self._needs: dict[tuple[Tool, Any], Needs] = {}
        self._revision = self._inboxes.record.revision

    def catch_up(self) -> None:
        record = self._inboxes.record
        self._inboxes.fill()
        if self._dropped < len(record.dropped):
            # One that has a status has started again, in its own place.
            gone = [each for each in record.dropped[self._dropped :] if not each.status]
            self._dropped = len(record.dropped)
            for claimed in self._claimed.values():
                claimed.give_back(gone)
        if self._revision != record.revision:  # What that call replaced counts again.
            self._forget_sources()

    def needs(self, tool: Tool, agent: Any) -> Needs:
        needs = self._needs.get((tool, agent))
        if needs is None:
            assert tool.policy
            needs = self._needs[tool, agent] = Needs(tool.policy.needs, self._sources, agent)
        return needs

    def claimed(self, tool: Tool) -> Claimed:
        claimed = self._claimed.get(tool)
        if claimed is None:
            claimed = self._claimed[tool] = Claimed(tool, self._catalog, self._inboxes)
        return claimed


class Enforcer:
    """The policies of one run, over its thread's record.

    Args:
        root: The outermost run, whose `messages` and `replies` the user typed.
        owner: Whose calls it may learn from. Claims are everyone's.
    """

    def __init__(self, record: CallRecord, catalog: Catalog, root: Any, owner: str) -> None:
        self._indexes = _Indexes.of(record, catalog, owner)
        self._typed = None if owner else Typed(record, root)

    def rule(self, tool: Tool, call: Entry, site: Any, without: Sequence[Entry]) -> Ruling | None:
        """`site` is the machine that makes the call. The claims of `without` are not in its way."""
        policy, indexes, ruling = tool.policy, self._indexes, None
        assert policy
        indexes.catch_up()
        if policy.needs and (
            unmet := indexes.needs(tool, site.agent).unmet(call.given, site, self._typed)
        ):
            if not unmet.human_may_waive:
                return Ruling("needs", unmet.argument, "not_permitted")
            ruling = Ruling("human", unmet.argument)
        if policy.has_claims and (claim := indexes.claimed(tool).refusing(call, without)):
            phrase = "used" if claim.policy == "once_per" else "over_total"
            phrase = "no_value" if claim.amount is None else phrase
            return Ruling(claim.policy, claim.argument, phrase)
        return ruling

    def holds_keys_alone(self, tool: Tool, call: Entry) -> bool:
        """Whether no other call of this thread has one of its `once_per` values."""
        self._indexes.catch_up()
        claim = self._indexes.claimed(tool).refusing(call, [call])
        return claim is None or claim.policy != "once_per"
