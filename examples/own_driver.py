"""Drive a run from plain synchronous code, with no event loop, and keep it in a file.

    python examples/own_driver.py

`Run` decides what happens next, and this file does it: one effect at a time, with a stand-in for
your own model client. It enforces no `effect.timeout`, which would take threads.
"""

import os
import tempfile
import time
from pathlib import Path

from haltwise import (
    Agent,
    Approve,
    LLMRequest,
    LLMResponse,
    Run,
    TokenUsage,
    ToolResult,
    function_tool,
)
from haltwise.engine.effects import CallModel, Deadline, Effect, Raised, Returned, RunCode, Wait
from haltwise.engine.interrupts import Paused
from haltwise.testing import ScriptedLLM, call


@function_tool(requires_approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    print(f"Refunding {order}.")
    return f"{order} is refunded."


# The driver talks to the model, so the agent's `llm` only gives it a name and a price.
desk = Agent("desk", llm=ScriptedLLM([]), tools=[refund])


def complete(request: LLMRequest) -> LLMResponse:
    """Put your own blocking client here."""
    last, usage = request.messages[-1], TokenUsage(40, 10)
    if isinstance(last, ToolResult):
        return LLMResponse(last.content, usage=usage)
    return LLMResponse(calls=(call(refund, order="A-17"),), usage=usage, stop="tool_calls")


def perform(run: Run[str], effect: Effect) -> Returned | Raised:
    try:
        if isinstance(effect, CallModel):
            return Returned(complete(effect.request))
        if isinstance(effect, RunCode):
            return Returned(run.call(effect))
        assert isinstance(effect, Wait)
        time.sleep(max(0, effect.until - run.now))
        return Returned()
    except (Exception, Paused) as error:
        return Raised(error)


def save(run: Run[str], path: Path) -> None:
    """Replace the file in one step, so that a crash leaves the old journal or the new."""
    draft = path.with_suffix(".draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(run.dump())
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def drive(run: Run[str], path: Path) -> None:
    """Until it ends or pauses."""
    epoch = time.monotonic() - run.now
    while run.running:
        effects = run.effects()
        save(run, path)  # First, so that after a crash the journal knows what may have happened.
        for effect in effects:
            # With nothing to interrupt, the core's own check of the time at each step is enough.
            if not isinstance(effect, Deadline):
                run.feed(effect, perform(run, effect), at=time.monotonic() - epoch)
    save(run, path)


def main(path: Path) -> None:
    run = Run(desk, "Refund A-17, please.")
    drive(run, path)
    for asked in run.interrupts:
        print(f"Waiting for approval of {asked.tool} {asked.arguments}.")

    # Later, in any process.
    run = Run.load(desk, path.read_text(encoding="utf-8"))
    run.recover()
    run.answer({asked.id: Approve() for asked in run.interrupts})
    drive(run, path)
    print(run.result.final_output)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "run.jsonl"))
