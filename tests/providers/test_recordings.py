"""Replies that real services sent, replayed through the adapters."""

import json
import os
import random
from pathlib import Path

import pytest

from haltwise.providers.errors import LLMError
from haltwise.providers.http.vendors import VENDORS
from haltwise.providers.items import AssistantMessage, ToolCall, ToolResult, UserMessage
from haltwise.providers.llm import LLMRequest
from tests.providers.canned import ADAPTERS, HELLO, Canned, streamed
from tests.providers.server import Reply, Server

WIRE = Path(__file__).parents[3] / "shared" / "wire"
NAMES = sorted(f"{path.parent.name}/{path.stem}" for path in WIRE.glob("*/*.json"))

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(
        not NAMES and not os.environ.get("CI"), reason="the recordings are not beside the checkout"
    ),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def load(name):
    return json.loads((WIRE / f"{name}.json").read_text(encoding="utf-8"))


def replaying(recording, chunks=None):
    chunks = chunks or [recording["body"].encode()]
    reply = Reply(status=recording["status"], headers=recording["headers"], chunks=chunks)
    vendor = recording["vendor"] if recording["vendor"] in VENDORS else None
    return Canned(recording["protocol"], reply, vendor=vendor)


def cut(body, points):
    return [body[start:end] for start, end in zip([0, *points], [*points, None], strict=True)]


async def assert_gives_what_is_expected(llm, recording):
    expect = recording["expect"]
    try:
        if recording["stream"]:
            response, shown = await streamed(llm)
            assert "".join(shown) == response.text
        else:
            response = await llm.acomplete(HELLO)
    except LLMError as error:
        assert {"error": error.kind, "retryable": error.retryable} == expect
        return
    assert {
        "text": response.text,
        "tool_calls": [
            {"id": call.id, "name": call.name, "arguments": json.loads(call.arguments)}
            for call in response.calls
        ],
        "stop": response.stop,
        "input_tokens": response.usage and response.usage.input_tokens,
        "output_tokens": response.usage and response.usage.output_tokens,
        "cached_input_tokens": response.usage.cached_input_tokens if response.usage else 0,
    } == {**expect, "cached_input_tokens": expect.get("cached_input_tokens") or 0}


def test_the_recordings_are_there():
    assert len(NAMES) > 200


@pytest.mark.parametrize("name", NAMES)
async def test_a_recording_gives_what_is_expected_however_its_bytes_are_split(name):
    recording, chance = load(name), random.Random(name)
    body = recording["body"].encode()
    splits = [[body]]
    if recording["stream"]:
        splits += [cut(body, range(1, min(len(body), 3000)))]
        body = body.replace(b"\n", chance.choice([b"\n", b"\r\n", b"\r"]))
    for count in (2, min(len(body) // 9, 500)):
        splits.append(cut(body, sorted(chance.sample(range(1, len(body)), count))))
    for chunks in splits:
        await assert_gives_what_is_expected(replaying(recording, chunks).llm, recording)


async def test_every_recording_gives_the_same_over_a_socket():
    with Server() as server:
        for recording in map(load, NAMES):
            body, headers = recording["body"].encode(), recording["headers"]
            server.replies = [Reply(body, recording["status"], headers)]
            llm = ADAPTERS[recording["protocol"]]("m", base_url=server.origin)
            await assert_gives_what_is_expected(llm, recording)
        assert server.connections == 1


async def sent_back(name):
    """The request that follows the recorded reply."""
    canned = replaying(load(name))
    response, _ = await streamed(canned.llm)
    calls = tuple(ToolCall(c.id or "made", c.name, c.arguments) for c in response.calls)
    results = [ToolResult(call.id, "ok") for call in calls] or [UserMessage("More")]
    reply = AssistantMessage(response.text, calls, response.native)
    await streamed(canned.llm, LLMRequest([UserMessage("Hello"), reply, *results]))
    return canned.requests[-1].json


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("messages/anthropic-tool_with_thinking", "content"),
        ("chat/snowflake-thinking", "reasoning_details"),
        ("chat/deepseek-deferred_capability_with_thinking", "reasoning_content"),
        ("chat/crusoe-tool_calling", "reasoning"),
    ],
)
async def test_reasoning_goes_back_as_it_did_in_a_request_that_was_accepted(name, key):
    accepted = next(m for m in load(f"{name}-1")["request"]["messages"] if m["role"] == "assistant")
    ours = (await sent_back(f"{name}-0"))["messages"][1]
    assert ours[key] == accepted[key]


async def test_streamed_responses_items_go_back_as_in_a_request_that_was_accepted():
    name = "responses/openai-phase_streamed_on_part_start"
    ours, accepted = (await sent_back(f"{name}-0-sse"))["input"], load(f"{name}-1-sse")["request"]
    events = load(f"{name}-0-sse")["body"].splitlines()
    done = next(json.loads(e[5:]) for e in events if e.startswith("data") and "item.done" in e)
    assert ours[1] == done["item"]
    assert ours[1]["id"] == accepted["input"][1]["id"]
    # The recorded request has had its punctuation made ASCII.
    assert ours[2] | {"content": None} == accepted["input"][2] | {"content": None}
    assert ours[3] == accepted["input"][3]


async def test_streamed_reasoning_fragments_are_joined_under_their_signature():
    name = "chat/openrouter-streaming_reasoning-0-sse"
    body = await sent_back(name)
    (block,) = body["messages"][1]["reasoning_details"]
    assert block["text"] == "This is a simple arithmetic question. 2+2 equals 4."
    assert f'"signature":"{block["signature"]}"' in load(name)["body"]
    assert len(block["signature"]) > 100


async def test_a_signature_on_a_gemini_message_goes_back():
    name = "chat/gemini-compatible_api_with_tool_calls_without_id-0"
    recorded = json.loads(load(name)["body"])["choices"][0]["message"]["extra_content"]
    assert (await sent_back(name))["messages"][1]["extra_content"] == recorded
