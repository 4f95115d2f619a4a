"""Kinds of reply that no recording shows, written from the official SDKs' types."""

import json
import time
from dataclasses import replace
from email.utils import formatdate

import pytest

from haltwise.budgets.usage import TokenUsage
from haltwise.providers.errors import LLMError
from haltwise.providers.http.sse import EventReader
from haltwise.providers.items import AssistantMessage, ToolCall, ToolResult, UserMessage
from haltwise.providers.llm import LLMRequest, Schema
from tests.providers.canned import ADAPTERS, HELLO, Canned, said, streamed
from tests.providers.server import Reply, chat, delta, failure, sse

pytestmark = pytest.mark.anyio

USAGE = {"input_tokens": 10, "output_tokens": 5}
SPENT = {"error_code": "enforced_spend_limit_reached"}
START = {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}}
TEXT = [
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Ha"}},
]
SO_FAR = {
    "chat": [delta("Ha")],
    "responses": [{"type": "response.output_text.delta", "delta": "Ha"}],
    "messages": [START, *TEXT],
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def message(text, kind="output_text", **fields):
    part = {"type": kind, "refusal" if kind == "refusal" else "text": text}
    return {"type": "message", "content": [part], **fields}


def response(*items, reason=None):
    status = "incomplete" if reason else "completed"
    details = {"reason": reason} if reason else None
    body = {"status": status, "incomplete_details": details, "output": items, "usage": USAGE}
    return lambda sent: (
        sse({"type": f"response.{status}", "response": body}) if sent.json.get("stream") else body
    )


def stopped(reason):
    end = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 5}}
    events = sse(START, *TEXT, end, {"type": "message_stop"})
    body = said("messages", "Ha") | {"stop_reason": reason}
    return lambda sent: events if sent.json.get("stream") else body


def calling(*fragments):
    events = [{"choices": [{"delta": {"tool_calls": [fragment]}}]} for fragment in fragments]
    return sse(*events, {"choices": [{"delta": {}, "finish_reason": "stop"}]})


async def ask(protocol, reply, stream=True):
    llm = Canned(protocol, reply).llm
    return (await streamed(llm))[0] if stream else await llm.acomplete(HELLO)


async def error_for(protocol, reply, stream=True):
    with pytest.raises(LLMError) as caught:
        await ask(protocol, reply, stream)
    return caught.value


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("protocol", "reply", "stop"),
    [
        ("chat", chat(refusal="Ha"), "refusal"),
        ("chat", chat("Ha", finish="content_filter"), "refusal"),
        ("chat", chat("Ha", finish="content_filter: SAFETY"), "refusal"),
        ("chat", chat("Ha", calls=[("pay", {})], finish="length"), "length"),
        ("chat", chat("Ha", finish="model_length"), "length"),
        ("responses", response(message("Ha", "refusal")), "refusal"),
        ("responses", response(message("Ha"), reason="content_filter"), "refusal"),
        ("responses", response(message("Ha"), reason="max_output_tokens"), "length"),
        ("messages", stopped("refusal"), "refusal"),
        ("messages", stopped("max_tokens"), "length"),
        ("messages", stopped("model_context_window_exceeded"), "length"),
        ("messages", stopped("stop_sequence"), "end"),
    ],
)
async def test_refusals_and_length_stops_keep_their_text_and_usage(protocol, reply, stop, stream):
    answer = await ask(protocol, reply, stream)
    assert (answer.text, answer.stop, answer.usage) == ("Ha", stop, TokenUsage(10, 5))


@pytest.mark.parametrize(
    ("vendor", "cap", "stop"), [("llamacpp", 5, "length"), (None, 6, "end"), ("openai", 5, "end")]
)
async def test_a_reply_that_met_its_cap_is_truncated_where_a_server_hides_that(vendor, cap, stop):
    llm = Canned("responses", response(message("Ha")), vendor=vendor).llm
    assert (await llm.acomplete(replace(HELLO, max_output_tokens=cap))).stop == stop


@pytest.mark.parametrize("protocol", ADAPTERS)
@pytest.mark.parametrize(
    ("reply", "kind", "retryable", "billed"),
    [
        (failure(400, code="context_length_exceeded"), "context_overflow", False, False),
        (failure(400, "prompt is too long: 9 tokens > 8"), "context_overflow", False, False),
        (failure(400, code="tool_use_failed"), "bad_request", False, True),
        (failure(400, code="output_parse_failed"), "bad_request", False, True),
        (failure(400, code="json_validate_failed"), "bad_request", False, True),
        (failure(400, '{"failed_generation": "prompt is too long"}'), "bad_request", False, True),
        (Reply([{"error": {"code": 400, "message": "No."}}], 400), "bad_request", False, False),
        (failure(401), "auth", False, False),
        (failure(402), "quota", False, False),
        (failure(408), "timeout", True, False),
        (failure(409), "server", True, False),
        (failure(429), "rate_limit", True, False),
        (failure(429, code="insufficient_quota"), "quota", False, False),
        (failure(429, code="project_spend_limit_exceeded"), "quota", False, False),
        (Reply({"error": {"details": SPENT}}, 429), "quota", False, False),
        (failure(429, code="organization_usage_limit_exceeded"), "quota", False, False),
        (failure(400, "Your credit balance is too low to access the API."), "quota", False, False),
        (failure(400, "You have reached your specified API usage limits."), "quota", False, False),
        (failure(400, "API key not valid. Please pass a valid API key."), "auth", False, False),
        (failure(400, "Reduce the length of the messages."), "context_overflow", False, False),
        (failure(400, "exceeded max context length by 9 tokens"), "context_overflow", False, False),
        (failure(500), "server", True, True),
        (Reply(b"<html>\xff</html>", 502), "server", True, True),
        (failure(503), "overloaded", True, False),
        (Reply(b"x" * 100_000, 504), "timeout", True, True),
        (failure(529), "overloaded", True, False),
        (failure(500, headers={"x-should-retry": "false"}), "server", False, True),
        (failure(400, headers={"x-should-retry": "true"}), "bad_request", True, False),
        (failure(200, code=502), "server", True, True),
        (failure(200, code="429"), "rate_limit", True, True),
        (Reply(b"<html>Sign in</html>"), "protocol", False, True),
        (Reply({}), "protocol", False, True),
        (Reply(b"[" * 100_000), "protocol", False, True),
    ],
)
async def test_an_error_is_classified(protocol, reply, kind, retryable, billed):
    error = await error_for(protocol, reply)
    assert (error.kind, error.retryable, error.billed) == (kind, retryable, billed)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "3"}, 3),
        ({"retry-after": "3", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": formatdate(1090, usegmt=True)}, 90),
        ({"retry-after": formatdate(10, usegmt=True)}, 0),
        *[({"retry-after": junk}, None) for junk in ("soon", "nan", "inf", "-1", "")],
    ],
)
async def test_retry_after_is_read_in_each_of_its_forms(headers, seconds, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000)
    assert (await error_for("chat", failure(429, headers=headers))).retry_after == seconds


@pytest.mark.parametrize(
    ("protocol", "ending", "kind"),
    [
        *[(protocol, [], "connection") for protocol in ADAPTERS],
        *[(protocol, [b'data: {"cut'], "connection") for protocol in ADAPTERS],
        *[(protocol, ["{broken"], "protocol") for protocol in ADAPTERS],
        ("chat", [{"choices": [{"finish_reason": "error"}]}], "server"),
        ("chat", [{"choices": [{"finish_reason": "x: MALFORMED_FUNCTION_CALL"}]}], "bad_tool_call"),
        ("responses", ["[DONE]"], "connection"),
        ("responses", [{"type": "error", "code": "rate_limit_exceeded"}], "rate_limit"),
        (
            "responses",
            [{"type": "response.failed", "response": {"error": {"code": "server_error"}}}],
            "server",
        ),
        ("messages", [{"type": "error", "error": {"type": "overloaded_error"}}], "overloaded"),
    ],
)
async def test_a_stream_that_breaks_off_is_billed_with_no_usage(protocol, ending, kind):
    shown = []
    with pytest.raises(LLMError) as caught:
        await streamed(Canned(protocol, sse(*SO_FAR[protocol], *ending)).llm, shown=shown)
    error = caught.value
    assert (shown, error.kind, error.billed, error.usage) == (["Ha"], kind, True, None)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_failed_its_schema_runs_nothing_and_keeps_its_usage(stream):
    error = await error_for("messages", stopped("schema_enforcement_failed"), stream)
    assert (error.kind, error.retryable, error.usage) == ("bad_tool_call", True, TokenUsage(10, 5))


async def test_an_error_hides_the_key_and_terminal_codes_and_is_short():
    error = await error_for("chat", failure(401, "Bad key sk-test.\n\x1b[2J" + "x" * 5000))
    assert str(error).startswith("m at 127.0.0.1:9: HTTP 401: Bad key [key]. [2Jxx")
    assert len(str(error)) < 1100


async def test_usage_that_is_missing_partial_or_a_placeholder_is_unknown():
    assert (await ask("chat", chat("Hi.", usage=(0, 0)))).usage is None
    assert (await ask("chat", sse(delta("Hi."), "[DONE]"))).usage is None
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
    assert (await ask("messages", sse(START, *TEXT, end))).usage is None


async def test_cache_reads_and_writes_are_counted_within_the_input():
    details = {"cached_tokens": 3, "cache_write_tokens": 4}
    counts = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": details}
    cached = {"cache_read_input_tokens": 3, "cache_creation_input_tokens": 4}
    for protocol, body in {
        "chat": {"choices": [{"message": {}}], "usage": counts},
        "responses": {"output": [], "usage": USAGE | {"input_tokens_details": details}},
        "messages": {"content": [], "usage": USAGE | cached | {"input_tokens": 3}},
    }.items():
        assert (await ask(protocol, body)).usage == TokenUsage(10, 5, 3, 4)


@pytest.mark.parametrize("index", [{}, {"index": 0}])
async def test_calls_that_share_an_index_or_have_none_stay_apart(index):
    reply = calling(
        {**index, "id": "1", "function": {"name": "a", "arguments": '{"x":'}},
        {**index, "function": {"arguments": "1}"}},
        {**index, "id": "2", "function": {"name": "a", "arguments": {"x": 2}}},
    )
    answer = await ask("chat", reply)
    assert answer.calls == (ToolCall("1", "a", '{"x":1}'), ToolCall("2", "a", '{"x":2}'))
    assert answer.stop == "tool_calls"


async def test_interleaved_fragments_join_by_index_and_broken_arguments_stay_broken():
    reply = calling(
        {"index": 0, "id": "1", "function": {"name": "a", "arguments": '{"x":'}},
        {"index": 1, "id": "2", "function": {"name": "b", "arguments": '{"y'}},
        {"index": 0, "id": "1", "function": {"name": "a", "arguments": "1}"}},
    )
    calls = (await ask("chat", reply)).calls
    assert calls == (ToolCall("1", "a", '{"x":1}'), ToolCall("2", "b", '{"y'))


async def test_a_signature_on_a_call_goes_back_on_that_call():
    signed = {"google": {"thought_signature": "sig"}}
    first = {"id": "1", "function": {"name": "a"}, "extra_content": signed}
    canned = Canned("chat", calling(first, {"id": "2", "function": {"name": "b"}}), vendor="gemini")
    reply = await canned.llm.acomplete(HELLO)
    results = [ToolResult("1", ""), ToolResult("2", "")]
    history = [UserMessage("Hi"), AssistantMessage("", reply.calls, reply.native), *results]
    calls = (await canned.body(LLMRequest(history)))["messages"][1]["tool_calls"]
    assert [call.get("extra_content") for call in calls] == [signed, None]


async def test_mistrals_thinking_parts_go_back_as_parts():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    content = [thought, {"type": "text", "text": "4"}]
    canned = Canned("chat", chat(content), vendor="mistral")
    reply = await canned.llm.acomplete(HELLO)
    history = [UserMessage("Hi"), AssistantMessage(reply.text, (), reply.native), UserMessage("So")]
    assert (await canned.body(LLMRequest(history)))["messages"][1]["content"] == content


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (" <think>a </b></think>\n\nHi <think>b</think> ", "Hi <think>b</think> "),
        ("<think>never closed", ""),
        (" <thin", " <thin"),
        ("\n<b>Hi</b>", "\n<b>Hi</b>"),
        ("  ", "  "),
    ],
)
async def test_only_a_leading_think_tag_is_removed_however_it_is_split(content, text):
    for size in range(1, len(content) + 1):
        pieces = [delta(content[at : at + size]) for at in range(0, len(content), size)]
        answer, shown = await streamed(Canned("chat", sse(*pieces, "[DONE]")).llm)
        assert answer.text == "".join(shown) == text


@pytest.mark.parametrize(
    ("phases", "output", "text"),
    [
        (["commentary", "final_answer"], None, "final_answer"),
        (["final_answer", "commentary"], None, "final_answer"),
        (["commentary"], None, "commentary"),
        (["commentary"], Schema("Out", {"type": "object"}), ""),
    ],
)
async def test_commentary_is_text_only_where_nothing_else_is_said(phases, output, text):
    items = [message(phase, phase=phase) for phase in phases]
    events = []
    for item in items:
        events += [
            {"type": "response.output_item.added", "item": item},
            {"type": "response.output_text.delta", "delta": item["content"][0]["text"]},
            {"type": "response.output_item.done", "item": item},
        ]
    reply = sse(*events, {"type": "response.completed", "response": {"output": []}})
    request = replace(HELLO, output=output)
    answer, shown = await streamed(Canned("responses", reply).llm, request)
    whole = await Canned("responses", {"output": items}).llm.acomplete(request)
    assert answer.text == whole.text == "".join(shown) == text


@pytest.mark.parametrize("split", range(4))
async def test_a_byte_order_mark_is_ignored_at_the_start_only(split):
    mark, reply = "\ufeff".encode(), sse(delta("Not "), delta("\ufeffso"), "[DONE]")
    reply.chunks[:1] = filter(None, [mark[:split], mark[split:] + reply.chunks[0]])
    assert (await ask("chat", reply)).text == "Not \ufeffso"
    whole = Reply(mark + json.dumps(said("messages")).encode())
    assert (await ask("messages", whole)).text == "Hi."


async def test_a_streamed_tool_use_with_no_fragments_has_empty_arguments():
    block = {"type": "tool_use", "id": "t", "name": "now", "input": {}}
    begin = {"type": "content_block_start", "index": 0, "content_block": block}
    end = {"type": "message_delta", "delta": {"stop_reason": "tool_use"}}
    assert (await ask("messages", sse(START, begin, end))).calls == (ToolCall("t", "now", "{}"),)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_events_are_the_same_wherever_their_bytes_are_split(newline):
    lines = [b": hello", b"", b"event: a", b'data: {"a":', b"data:1}", b"", b"data:", b"", b"id: 1"]
    body = newline.join([*lines, 'data: "\u2028é"'.encode(), b"", b""])
    for first in range(len(body)):
        for second in range(first, min(first + 3, len(body))):
            reader, chunks = EventReader(), (body[:first], body[first:second], body[second:])
            events = [json.loads(e) for chunk in chunks if chunk for e in reader.feed(chunk)]
            assert events == [{"a": 1}, "\u2028é"]
