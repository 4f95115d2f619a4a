"""Reading the JSON that a model wrote, so that a replay reads it the same way."""

from __future__ import annotations

import contextlib
from typing import Any

from haltwise.engine.core.frame import Frame
from haltwise.engine.journal import labels
from haltwise.engine.journal.codec import dump_value, load_value
from haltwise.states.schema import Mistaken, Shape


def read_json(frame: Frame, shape: Shape, text: str) -> tuple[Any, str]:
    """As `Shape.read`. A replay unwraps or finds a mistake only where the journal did."""
    try:
        value, bare = shape.read(text)
        if bare is text or frame.core.decide("unwrapped", lambda: True, rare=True):
            return value, bare
    except Mistaken:
        if frame.core.decide("mistaken", lambda: True, rare=True):
            raise
    return shape.validate(text), text


def read_output(frame: Frame, shape: Shape, kind: Any, text: str) -> Any:
    """Where a default is fresh each time, such as an id, the journal keeps the first."""
    value, text = frame.attempt("output_type", read_json, frame, shape, text)
    if not frame.core.journal:
        return value

    def keep() -> Any:
        with contextlib.suppress(ValueError):
            return None if shape.parse(text) == value else dump_value(value, kind, True)
        return None

    stored = frame.core.decide(labels.OUTPUT, keep, rare=True)
    return load_value(stored, kind) if stored and frame.core.replaying else value
