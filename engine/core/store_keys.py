"""The keys with `scope="store"`: taking a call's from the store, and giving them back.

The store only decides between threads. A key's holder is a thread, and within that thread the
record of calls decides, as it does for any key.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from haltwise.budgets.accounts import Caps, Draw
from haltwise.budgets.errors import describe
from haltwise.engine.core.frame import Frame
from haltwise.engine.effects import AskStore, Cut, Outcome, Raised, Returned
from haltwise.states.errors import CheckpointError
from haltwise.states.tool import Tool

_PARTING_SECONDS = 0.5
"""How long a run that is stopping waits for the store to take keys back."""


class StoreKey(NamedTuple):
    """One value of one key. The store gets only a digest of the value."""

    holder: str
    name: str
    argument: str


def keys_of(tool: Tool, arguments: Any, thread: str) -> list[StoreKey] | None:
    policy, found = tool.policy, []
    for key in policy.store_keys if policy else ():
        owner = key.name or [(*tool.former_names, tool.name)[0], *key.arguments]
        for values in key.values(arguments):
            name = hashlib.sha256(json.dumps([owner, values]).encode()).hexdigest()[:32]
            found.append(StoreKey(f"{thread}-{name}", name, key.label))
    return sorted(set(found)) or None


def take(frame: Frame, stored: Sequence[Any], then: Callable[[str | None], None]) -> None:
    """`then` gets the argument whose value another thread has, or None once all are taken."""
    keys = [StoreKey(*each) for each in stored]

    async def reserve() -> str | None:
        store = frame.core.root.options.store
        for key in keys:
            draw = Draw(key.name, None, "calls", 1, 1, 0)
            if (await store.reserve(key.holder, [draw], Caps(0, 0, 0), 0)).cap is None:
                return key.argument
        return None

    def ended(outcome: Outcome) -> None:
        if frame.stopping:
            return
        if isinstance(outcome, Returned):
            then(outcome.value)
        elif outcome is Cut.LOST:
            take(frame, stored, then)
        else:
            said = describe(outcome.error) if isinstance(outcome, Raised) else "no answer"
            frame.fail(CheckpointError(f"The store could not take a call's key ({said})."))

    frame.episode.issue(frame, AskStore("take keys", reserve), ended)


def give_back(frame: Frame, stored: Sequence[Any], then: Callable[[], None]) -> None:
    """If the store fails here, the keys stay with this thread, which can still use them."""
    holders = [StoreKey(*each).holder for each in stored]
    timeout = _PARTING_SECONDS if frame.stopping else None
    effect = AskStore("give keys back", partial(_settle, frame, holders), timeout)

    def ended(outcome: Outcome) -> None:
        if outcome is Cut.LOST and not frame.stopping:
            give_back(frame, stored, then)
        else:
            then()

    frame.episode.issue(frame, effect, ended)


async def _settle(frame: Frame, holders: Sequence[str]) -> None:
    for holder in holders:
        await frame.core.root.options.store.settle(holder, [0])
