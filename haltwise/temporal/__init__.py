"""Agents, graphs and swarms inside Temporal workflows. `docs/temporal.md` is the manual."""

from importlib.util import find_spec

if find_spec("temporalio") is None:
    raise ImportError(
        'haltwise.temporal needs temporalio. Install the extra: pip install ".[temporal]"',
        name="temporalio",
    )

from haltwise.temporal.client import answer, interrupts
from haltwise.temporal.plugin import HaltwisePlugin
from haltwise.temporal.registry import Limits
from haltwise.temporal.workflow_run import WorkflowRun

__all__ = ["HaltwisePlugin", "Limits", "WorkflowRun", "answer", "interrupts"]
