"""The script's replies in the three wire protocols."""

import json
from collections.abc import Iterator
from typing import Any

from benchmarks.script import INPUT_TOKENS, MODEL, OUTPUT_TOKENS

Reply = str | tuple[str, dict[str, int]]
Json = dict[str, Any]

_TOTAL = INPUT_TOKENS + OUTPUT_TOKENS
_USAGE = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
_CHAT = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
_CHAT_USAGE = {
    "prompt_tokens": INPUT_TOKENS,
    "completion_tokens": OUTPUT_TOKENS,
    "total_tokens": _TOTAL,
}


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def chat(reply: Reply) -> Json:
    if isinstance(reply, str):
        message, finish = {"content": reply}, "stop"
    else:
        function = {"name": "step", "arguments": json.dumps(reply[1])}
        call = {"id": reply[0], "type": "function", "function": function}
        message, finish = {"content": None, "tool_calls": [call]}, "tool_calls"
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
    return {**_CHAT, "object": "chat.completion", "choices": [choice], "usage": _CHAT_USAGE}


def chat_stream(pieces: list[str]) -> Iterator[str]:
    def data(**fields: Any) -> str:
        return f"data: {json.dumps({**_CHAT, 'object': 'chat.completion.chunk', **fields})}\n\n"

    def delta(fields: Json, finish: str | None = None) -> str:
        return data(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])

    yield delta({"role": "assistant", "content": ""})
    for piece in pieces:
        yield delta({"content": piece})
    yield delta({}, "stop")
    yield data(choices=[], usage=_CHAT_USAGE)
    yield "data: [DONE]\n\n"


def responses(reply: Reply) -> Json:
    if isinstance(reply, str):
        content = [{"type": "output_text", "text": reply, "annotations": []}]
        item = {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
    else:
        item = {"type": "function_call", "id": f"fc_{reply[0]}", "call_id": reply[0]}
        item |= {"name": "step", "arguments": json.dumps(reply[1])}
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": MODEL,
        "status": "completed",
        "output": [{**item, "status": "completed"}],
        "usage": {**_USAGE, "total_tokens": _TOTAL},
    }


def responses_stream(pieces: list[str]) -> Iterator[str]:
    whole = responses("".join(pieces))
    item = whole["output"][0]
    part = item["content"][0]
    where = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    started = {"status": "in_progress"}
    yield _event("response.created", response={**whole, **started, "output": [], "usage": None})
    yield _event(
        "response.output_item.added", output_index=0, item={**item, **started, "content": []}
    )
    yield _event("response.content_part.added", **where, part={**part, "text": ""})
    for piece in pieces:
        yield _event("response.output_text.delta", **where, delta=piece)
    yield _event("response.output_text.done", **where, text=part["text"])
    yield _event("response.content_part.done", **where, part=part)
    yield _event("response.output_item.done", output_index=0, item=item)
    yield _event("response.completed", response=whole)


def messages(reply: Reply) -> Json:
    if isinstance(reply, str):
        block, stop = {"type": "text", "text": reply}, "end_turn"
    else:
        block = {"type": "tool_use", "id": reply[0], "name": "step", "input": reply[1]}
        stop = "tool_use"
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": [block],
        "stop_reason": stop,
        "usage": _USAGE,
    }


def messages_stream(pieces: list[str]) -> Iterator[str]:
    yield _event("message_start", message={**messages(""), "content": [], "stop_reason": None})
    yield _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for piece in pieces:
        yield _event("content_block_delta", index=0, delta={"type": "text_delta", "text": piece})
    yield _event("content_block_stop", index=0)
    yield _event("message_delta", delta={"stop_reason": "end_turn"}, usage=_USAGE)
    yield _event("message_stop")


PROTOCOLS = {
    "completions": (chat, chat_stream),
    "responses": (responses, responses_stream),
    "messages": (messages, messages_stream),
}
"""The whole and the streamed form, by the last segment of the request's path."""
