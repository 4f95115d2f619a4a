"""The adapters under the engine."""

import json
import subprocess
import sys
from decimal import Decimal

import anyio
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel
from trio.testing import MockClock

from haltwise import (
    Agent,
    BudgetConfig,
    FallbackLLM,
    Guardrail,
    Handoff,
    InputGuardrailTripwireTriggered,
    LLMConfig,
    LLMError,
    LLMRetryPolicy,
    MemoryCheckpointer,
    OpenAIChat,
    Price,
    RetryEvent,
    Runner,
    TextDeltaEvent,
    Verdict,
    function_tool,
)
from tests.providers.canned import ADAPTERS, Canned, said
from tests.providers.server import DROP, HANG, WAIT, Server, chat, delta, failure, hang, sse, until

pytestmark = pytest.mark.anyio

AT_ONCE = LLMConfig(retry_policy=LLMRetryPolicy(initial_delay=0))

# The protocols' own words: field names, types, roles and settings.
GRAMMAR = set(
    """
    model messages input instructions system tools max_tokens store include role content type text
    reasoning.encrypted_content user assistant tool function name description parameters strict
    input_schema tool_calls tool_call_id id call_id arguments output function_call message tool_use
    function_call_output tool_result tool_use_id object properties required additionalProperties
    string
    """.split()  # noqa: SIM905
)


class Total(BaseModel):
    total: int


async def add(a: int) -> int:
    return a + 1


async def test_a_call_that_the_provider_rejects_does_not_leave_the_prompt_out():
    canned = Canned("chat", failure(400, code="tool_use_failed"), vendor="groq")
    agent = Agent("a", llm=canned.llm, tools=[add])
    thread = {"checkpointer": MemoryCheckpointer(), "thread_id": "t", "raise_on_error": False}
    assert (await Runner.arun(agent, "Add to 41.", **thread)).error.about_reply
    canned.reply = said("chat")
    await Runner.arun(agent, "Try again.", **thread)
    assert canned.requests[-1].json["messages"][0]["content"] == "Add to 41."


def in_turn(*replies):
    waiting = list(replies)

    def answer(request):
        reply = waiting.pop(0)
        return reply(request) if callable(reply) else reply

    return answer


def thinking(protocol, secret, tool):
    if protocol == "chat":
        return chat(calls=[(tool, {})], reasoning_content=secret)
    body = said(protocol, "", [(tool, {})])
    if protocol == "messages":
        return body | {"content": [{"type": "thinking", "signature": secret}, *body["content"]]}
    thought = {"type": "reasoning", "id": "rs", "encrypted_content": secret}
    return body | {"output": [thought, *body["output"]]}


def strings(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return {text for inner in value for text in strings(inner)}
    return {value} if isinstance(value, str) else set()


async def watch(agent, events, **options):
    async with Runner.arun_task_streamed(agent, "Hi", **options) as stream:
        async for event in stream:
            events.append(event)
    return stream.result


def texts(events):
    return [event.text for event in events if isinstance(event, TextDeltaEvent)]


@pytest.mark.parametrize("first", ADAPTERS)
@pytest.mark.parametrize("second", ADAPTERS)
async def test_reasoning_across_a_handoff_and_back_goes_only_to_its_origin(first, second):
    one = Canned(first, in_turn(thinking(first, "OF-ONE", "transfer_to_b"), said(first)))
    two = Canned(
        second, thinking(second, "OF-TWO", "transfer_to_a"), base_url="http://127.0.0.1:10"
    )
    b = Agent("b", llm=two.llm, handoffs=[Handoff(lambda: a, name="transfer_to_a")])
    a = Agent("a", llm=one.llm, handoffs=[b])
    assert (await Runner.arun(a, "Hi")).final_output == "Hi."
    assert b"OF-" not in two.requests[0].body
    assert b"OF-ONE" in one.requests[1].body
    assert b"OF-TWO" not in one.requests[1].body


words = st.text(min_size=1).filter(str.strip)


@given(st.sampled_from(list(ADAPTERS)), words, st.none() | words, st.none() | words, words, words)
def test_a_request_holds_nothing_that_the_user_did_not_write(
    protocol, prompt, instructions, description, argument, result
):
    @function_tool(description=description)
    async def look(query: str) -> str:
        return result

    calling = said(protocol, "", [("look", {"query": argument})])
    canned = Canned(protocol, in_turn(calling, said(protocol)))
    agent = Agent("agent_name", llm=canned.llm, instructions=instructions, tools=[look])
    Runner.run(agent, prompt, context={"secret": "context"})
    users = {"m", "look", "query", prompt, instructions, description, result}
    models = {"call_0", "c0", "t0", argument, json.dumps({"query": argument})}
    sent = strings([request.json for request in canned.requests])
    assert sent - GRAMMAR - users - models == set()
    assert {prompt, instructions or prompt, result} <= sent


@pytest.mark.parametrize("protocol", ADAPTERS)
@pytest.mark.parametrize("streamed", [False, True])
async def test_structured_output_follows_a_tool_round_trip(protocol, streamed):
    calls = [("add", {"a": 1}), ("final_output", {"total": 2})]
    canned = Canned(protocol, in_turn(*[said(protocol, "", [call]) for call in calls]))
    agent = Agent("a", llm=canned.llm, tools=[add], output_type=Total)
    result = await (watch(agent, []) if streamed else Runner.arun(agent, "Hi"))
    assert (result.final_output, result.usage.total_tokens) == (Total(total=2), 30)


async def test_text_is_not_repeated_when_a_stream_drops_with_retries_on():
    events = []
    with Server(sse(delta("One "), delta("two "), DROP), chat("One two three.")) as server:
        agent = Agent("a", llm=OpenAIChat("m", base_url=server.url), llm_config=AT_ONCE)
        with pytest.raises(LLMError) as caught:
            await watch(agent, events)
    assert (texts(events), len(server.requests)) == (["One ", "two "], 1)
    assert [(e.error, e.estimated) for e in caught.value.result.ledger] == [("connection", True)]


async def test_a_stream_that_drops_before_any_text_is_tried_again():
    events = []
    with Server(sse(delta(""), DROP), chat("One.")) as server:
        agent = Agent("a", llm=OpenAIChat("m", base_url=server.url), llm_config=AT_ONCE)
        result = await watch(agent, events)
    assert (texts(events), result.usage.requests, result.usage.turns) == (["One."], 2, 1)


def test_retry_after_is_waited_out_and_the_rejection_costs_nothing():
    def answer(request):
        times.append(anyio.current_time())
        return chat("Hi.")(request) if times[1:] else failure(429, headers={"retry-after": "37"})

    times, events = [], []
    agent = Agent("a", llm=Canned("chat", answer).llm, llm_config=LLMConfig(num_retries=1))
    options = {"clock": MockClock(autojump_threshold=0)}
    result = trio.run(watch, agent, events, **options)
    assert times[1] - times[0] == pytest.approx(37)
    assert [event.delay for event in events if isinstance(event, RetryEvent)] == [37]
    assert [entry.total_tokens for entry in result.ledger] == [0, 15]


async def test_a_hung_request_is_closed_when_a_guardrail_trips():
    async def trips(prompt):
        await until(server.asked)
        return Verdict.trip("no")

    with Server(hang()) as server:
        guardrails = [Guardrail(trips, run_in_parallel=True)]
        agent = Agent("a", llm=OpenAIChat("m", base_url=server.url), input_guardrails=guardrails)
        with pytest.raises(InputGuardrailTripwireTriggered):
            await Runner.arun(agent, "Hi")
        # This blocks the loop, so the connection must have been closed already.
        assert server.left.wait(WAIT)


async def test_a_hung_stream_is_closed_when_the_consumer_leaves():
    with Server(sse(delta("One "), HANG)) as server:
        agent = Agent("a", llm=OpenAIChat("m", base_url=server.url))
        before = {task.id for task in anyio.get_running_tasks()}
        async with Runner.arun_task_streamed(agent, "Hi") as stream:
            async for event in stream:
                if isinstance(event, TextDeltaEvent):
                    break
        assert server.left.wait(WAIT)
        assert {task.id for task in anyio.get_running_tasks()} <= before


async def test_a_timeout_closes_the_request_and_falls_back_at_the_next_models_price():
    with Server(hang()) as slow:
        first = OpenAIChat("slow", base_url=slow.url, price=Price(0, 0))
        llm = FallbackLLM(first, Canned("messages", price=Price(1, 2)).llm)
        result = await Runner.arun(Agent("a", llm=llm, llm_config=LLMConfig(timeout=0.5)), "Hi")
        assert slow.all_closed()
    assert [(entry.model, entry.error) for entry in result.ledger] == [
        ("slow", "timeout"),
        ("m", None),
    ]
    assert result.usage.cost == Decimal("0.00002")


async def test_a_budgets_cap_reaches_the_server_whatever_extra_body_says():
    canned = Canned("chat")
    agent = Agent("a", llm=canned.llm, llm_config=LLMConfig(extra_body={"max_tokens": 10**6}))
    await Runner.arun(agent, "Hi", budget=BudgetConfig(token_budget=2000))
    assert 0 < canned.requests[0].json["max_tokens"] < 2000


def test_blocking_runs_in_a_row_and_inside_a_tool_print_nothing():
    program = """
import sys
from haltwise import Agent, OpenAIChat, Runner

llm = OpenAIChat("m", base_url=sys.argv[1])

def ask() -> str:
    return Runner.run(Agent("inner", llm=llm), "Hi").final_output

for _ in range(2):
    assert Runner.run(Agent("outer", llm=llm, tools=[ask]), "Hi").final_output == "Outer."
"""
    with Server(*[chat(calls=[("ask", {})]), chat("Inner."), chat("Outer.")] * 2) as server:
        command = [sys.executable, "-W", "error", "-c", program, server.url]
        ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")
