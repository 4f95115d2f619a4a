"""What may be shown of a stored prompt. The CLI, the report and AG-UI all read one through this.

A run withdraws what a guardrail blocked before it stores its items. Version 0.1 did not, and its
items cannot be mended as they are read, since claims and doubts are worked out from them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from haltwise.engine.items import MessageItem, RunItem, ToolCallItem, ToolResultItem, results_in
from haltwise.engine.journal.thread import StoredPrompt
from haltwise.states.errors import GuardrailStop, InputGuardrailTripwireTriggered


def without_blocked(prompt: StoredPrompt) -> StoredPrompt:
    """The prompt itself, or a copy without what version 0.1 kept of it after a block."""
    if not (prompt.is_old and any(isinstance(each, GuardrailStop) for each in prompt.errors)):
        return prompt
    whole = any(isinstance(each, InputGuardrailTripwireTriggered) for each in prompt.errors)
    items = [*_withdrawn(prompt.items, whole)]
    return replace(prompt, prompt=[] if whole else prompt.prompt, items=items)


def _withdrawn(items: Sequence[RunItem], all_arguments: bool) -> Iterator[RunItem]:
    """Model text and nested agents' items go, as do the arguments that no guardrail passed."""
    unpassed = {each.call for each in results_in(items) if each.status in ("blocked", "not_run")}
    for item in items:
        if isinstance(item, ToolResultItem):
            item = replace(item, nested=())
        if isinstance(item, ToolCallItem | ToolResultItem) and (
            all_arguments or item.call in unpassed
        ):
            item = replace(item, call=replace(item.call, arguments="{}"))
        if not (isinstance(item, MessageItem) and item.role == "assistant"):
            yield item
