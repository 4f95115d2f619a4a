"""Which of a prompt's result items belong to which reply.

Only its item says what became of a call that never began, and an item does not name its reply.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from haltwise.engine.interrupts import Approve
from haltwise.engine.items import RunItem, ToolResultItem
from haltwise.engine.journal.records import Record, StoredStep
from haltwise.engine.json_form import json_text
from haltwise.providers.llm import LLMResponse


class ResultItems:
    """The result items of one prompt that no reply has taken yet."""

    def __init__(self, items: Sequence[RunItem], records: Sequence[Record]) -> None:
        self._left = defaultdict[tuple[str, str], list[ToolResultItem]](list)
        for item in items:
            if isinstance(item, ToolResultItem):
                self._left[item.agent, item.name].append(item)
        outcomes = [each.outcome for each in records if isinstance(each, StoredStep)]
        replies = (each for each in outcomes if isinstance(each, LLMResponse))
        self._ids = Counter(call.id for reply in replies for call in reply.calls)
        approved = (each.arguments for each in outcomes if isinstance(each, Approve))
        # An approver's corrections, and what is stored of arguments that no guardrail has passed.
        self._stand_ins = {"{}", *(json_text(each) for each in approved if each is not None)}

    def take(self, agent: str, reply: LLMResponse | None) -> list[ToolResultItem]:
        """Call it for each reply in turn. The engine replaces an id that is empty or repeated."""
        taken = []
        for call in reply.calls if reply else ():
            left, texts = self._left[agent, call.name], {call.arguments, *self._stand_ins}
            found = [at for at, item in enumerate(left) if item.call.id == call.id]
            if not (found and self._ids[call.id] == 1):
                found += (at for at, item in enumerate(left) if item.call.arguments in texts)
            if found:
                taken.append(left.pop(min(found)))
        return taken
