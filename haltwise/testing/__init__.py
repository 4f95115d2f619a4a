"""Test agents with no real model. What needs Hypothesis is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from haltwise.testing.scripted import Reply, ScriptedLLM, call

if TYPE_CHECKING:
    from haltwise.testing.recording import Recorder, RecordingMismatch, Replayer
    from haltwise.testing.report import Failure, FuzzReport
    from haltwise.testing.search import assert_terminates, fuzz
    from haltwise.testing.stand_in import block_real_models
    from haltwise.testing.steps import Step

__all__ = [
    "Failure",
    "FuzzReport",
    "Recorder",
    "RecordingMismatch",
    "Replayer",
    "Reply",
    "ScriptedLLM",
    "Step",
    "assert_terminates",
    "block_real_models",
    "call",
    "fuzz",
]

_LATE = {
    "Failure": "report",
    "FuzzReport": "report",
    "Recorder": "recording",
    "RecordingMismatch": "recording",
    "Replayer": "recording",
    "Step": "steps",
    "assert_terminates": "search",
    "block_real_models": "stand_in",
    "fuzz": "search",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"{__name__}.{_LATE[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name != "hypothesis":
                raise
            raise ImportError(f'{name} needs Hypothesis: pip install "haltwise[testing]"') from None
