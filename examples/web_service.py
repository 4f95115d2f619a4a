"""A refund desk over HTTP: it streams events, pauses for approval, and goes on after a restart.

    pip install fastapi uvicorn
    uvicorn examples.web_service:app

    curl -N localhost:8000/threads/ada/messages --json '{"text": "Refund A-17"}'
    curl localhost:8000/threads/ada
    curl -N localhost:8000/threads/ada/resume --json '{"approve": ["<the interrupt id>"]}'

DESK_STORE is the SQLite file (desk.db). DESK_MODEL names a real model, such as
"openai:gpt-5-mini", in place of the scripted one. There is no authentication here: check who may
read a thread and who may approve before you expose it.
"""

import json
import os
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from haltwise import (
    Agent,
    Answer,
    Approve,
    LLMRequest,
    Reject,
    RunContext,
    Runner,
    RunStream,
    SQLiteCheckpointer,
    TextDeltaEvent,
    ThreadConflict,
    ToolCall,
    ToolEndEvent,
    ToolResult,
    UsageError,
    UserMessage,
    function_tool,
)
from haltwise.testing import ScriptedLLM, call


@function_tool(requires_approval=True, timeout=30)
def refund(ctx: RunContext, order: str) -> str:
    """Refund an order."""
    print(f"Refunding {order!r} with the key {ctx.idempotency_key}", flush=True)
    return f"{order} is refunded."


def script(request: LLMRequest) -> str | ToolCall:
    match request.messages[-1]:
        case ToolResult(content=content):
            return content
        case UserMessage(text=text) if text.startswith("Refund "):
            return call(refund, order=text.removeprefix("Refund "))
    return "Which order shall I refund?"


desk = Agent(
    "desk",
    llm=os.environ.get("DESK_MODEL") or ScriptedLLM(script),
    instructions="You run a refund desk.",
    tools=[refund],
)
store = SQLiteCheckpointer(os.environ.get("DESK_STORE", "desk.db"))
app = FastAPI()


class Prompt(BaseModel):
    text: str = Field(min_length=1, max_length=10_000)


class Decisions(BaseModel):
    """By interrupt id. With none, it finishes a run that a crash or restart cut off."""

    approve: list[str] = []
    reject: dict[str, str] = {}
    answer: dict[str, Any] = {}


def sse(event: str, **data: object) -> str:
    # JSON has no raw line break, so a model's text cannot end its event or forge another.
    return f"event: {event}\ndata: {json.dumps(data)}\n\n"


async def events(stream: RunStream[str]) -> AsyncIterator[str]:
    async for event in stream:
        if isinstance(event, TextDeltaEvent):
            yield sse("text", text=event.text)
        elif isinstance(event, ToolEndEvent):
            yield sse("tool", name=event.tool, status=event.status)
    # Only now is a pause in the store, and the thread free for whoever answers it.
    result = stream.result
    yield sse(
        result.status,
        output=result.final_output,
        interrupts=[asdict(each) for each in result.interrupts],
        error=result.error and type(result.error).__name__,
    )


class RunResponse(Response):
    """Opens the run before any header is sent, so that a conflict is a status code."""

    def __init__(self, stream: RunStream[str]) -> None:
        super().__init__()
        self.stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.stream as stream:
            headers = {"cache-control": "no-store"}
            try:
                await StreamingResponse(events(stream), 200, headers, "text/event-stream")(
                    scope, receive, send
                )
            finally:
                # A client that hangs up must not cut off a refund that it has approved.
                await stream.wait()


@app.post("/threads/{thread_id}/messages")
async def say(thread_id: str, prompt: Prompt) -> Response:
    return RunResponse(
        Runner.arun_task_streamed(
            desk, prompt.text, checkpointer=store, thread_id=thread_id, raise_on_error=False
        )
    )


@app.post("/threads/{thread_id}/resume")
async def resume(thread_id: str, decisions: Decisions) -> Response:
    await require_thread(thread_id)
    # A rejection comes last, so it wins over anything else that is said of its id.
    answers: dict[str, Approve | Answer | Reject] = {
        **{asked: Approve() for asked in decisions.approve},
        **{asked: Answer(value) for asked, value in decisions.answer.items()},
        **{asked: Reject(reason) for asked, reason in decisions.reject.items()},
    }
    return RunResponse(
        Runner.aresume_streamed(
            desk, answers=answers, checkpointer=store, thread_id=thread_id, raise_on_error=False
        )
    )


@app.get("/threads/{thread_id}")
async def show(thread_id: str) -> dict[str, Any]:
    await require_thread(thread_id)
    thread = await store.read(thread_id)
    last = thread.prompts[-1]
    return {"status": last.status, "output": last.output, "interrupts": thread.interrupts}


async def require_thread(thread_id: str) -> None:
    if not await store.records(thread_id):
        raise HTTPException(404, "There is no such thread.")


@app.exception_handler(ThreadConflict)
@app.exception_handler(UsageError)
async def refuse(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, 409 if isinstance(error, ThreadConflict) else 422)
