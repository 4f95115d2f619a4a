"""Taking out of records, before they are stored, the content that a guardrail has not passed."""

from __future__ import annotations

from typing import Any

from haltwise.engine.journal import labels
from haltwise.engine.journal.codec import Json, load_value


def withhold(record: Json) -> None:
    """Take out the record's own content, and all in it that may quote that."""
    if record.get("t") == "start" and "prompt" in record:
        prompt = load_value(record["prompt"], Any)
        if isinstance(prompt, list):
            record["shape"] = _shape(prompt)
    for name in ("reply", "reasoning", "value", "typed", "item", "items", "answer", "prompt"):
        if name in record:
            del record[name]
            record["withheld"] = True
    record.pop("lossy", None)
    for note in record.get("calls", ()):
        if note.pop("output", None):
            note["status"] = "withheld"
    if "rejected" in record:
        record.update(rejected="", withheld=True)
    if record.get("raised", {}).get("type") == "ToolRetry":
        record.update(raised={**record["raised"], "message": ""}, withheld=True)
    withhold_quotes(record)


def withhold_quotes(record: Json) -> None:
    """Take out what was made from withheld content: a node's input, a question, an output."""
    if "input" in record:
        record["input"] = ""  # A short value can be guessed from its digest.
        record.pop("given", None)
    decided = record.get("decided", {})
    for label in [*decided]:
        if label.startswith((labels.NODE_INPUT, labels.QUESTION)):
            decided[label] = _shape(decided[label])
        elif label.startswith((labels.NODE_PROMPT, labels.OUTPUT)):
            del decided[label]


def _shape(value: Any) -> Any:
    """Only its lists are left, so that a replay gives each `Map` as many items."""
    return [*map(_shape, value)] if isinstance(value, list) else ""
