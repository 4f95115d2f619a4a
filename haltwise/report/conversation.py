"""A prompt's items as entries: each message and handoff, and each call with its own result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable

from haltwise.budgets import display
from haltwise.engine.content import shown
from haltwise.engine.items import (
    HandoffFailedItem,
    HandoffItem,
    MessageItem,
    ReasoningItem,
    RunItem,
    ToolCallItem,
    ToolResultItem,
)
from haltwise.engine.journal.codec import Json
from haltwise.providers.items import Message
from haltwise.report import wording
from haltwise.report.said import NEVER_RAN

_RESULTS = {
    "ok": ("tool", "returned"),
    "failed": ("bad", "failed"),
    "retry": ("denied", "asked the model to try again"),
    "rejected": ("denied", "was rejected by a human"),
    "denied": ("denied", "was denied"),
    "blocked": ("bad", "was blocked by a guardrail"),
    "unknown": ("pause", "was cut off, and may have had its effect"),
    **NEVER_RAN,
}


def entries(items: Iterable[RunItem], sent: Container[Message]) -> list[Json]:
    """A message in the user's role that is not among those `sent` is one that the engine wrote."""
    found: list[Json] = []
    unanswered: defaultdict[tuple[str, str, str], list[Json]] = defaultdict(list)
    for item in items:
        if isinstance(item, ToolCallItem):
            found.append(_call(item))
            unanswered[item.agent, item.name, item.call.id].append(found[-1])
        elif isinstance(item, ToolResultItem):
            if not (calls := unanswered[item.agent, item.name, item.call.id]):
                found.append(_call(item))
            (calls.pop() if calls else found[-1])["result"] = _result(item, sent)
        else:
            found.append(_entry(item, sent))
    return found


def _entry(
    item: MessageItem | ReasoningItem | HandoffItem | HandoffFailedItem, sent: Container[Message]
) -> Json:
    if isinstance(item, HandoffItem):
        return _said("guard", f"{item.agent} hands off to {item.target}", "")
    if isinstance(item, HandoffFailedItem):
        return _said("bad", f"{item.agent} failed to hand off to {item.target}", item.reason)
    if isinstance(item, ReasoningItem):
        return _said("reasoning", f"{item.agent} reasons", item.text)
    if item.role == "assistant":
        return _said("model", item.agent, wording.decoded(item.text))
    if item.message in sent:
        return _said("user", "user", wording.content(item.message))
    return _said("denied", f"haltwise tells {item.agent}", item.text)


def _call(item: ToolCallItem | ToolResultItem) -> Json:
    entry = _said("model", f"{item.agent} calls {item.name}", wording.decoded(item.call.arguments))
    return entry | {"result": _said("pause", f"{item.name} has no result yet", "")}


def _result(item: ToolResultItem, sent: Container[Message]) -> Json:
    kind, how = _RESULTS[item.status]
    if (why := item.denial) is not None:
        how += f" by {display.denial(why.policy, why.argument)}"
    entry = _said(kind, f"{item.name} {how}", wording.content(item.result))
    was_cut = not item.result.media and shown(item.output) != item.result.content
    if item.output is not None and was_cut:
        entry["whole"] = wording.value(item.output)
    if item.nested:
        entry["nested"] = entries(item.nested, sent)
    return entry


def _said(kind: str, who: str, text: str) -> Json:
    return {"kind": kind, "who": who, "text": text}
