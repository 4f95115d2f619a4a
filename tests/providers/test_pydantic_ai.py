"""`PydanticAILLM` on Gemini's and Bedrock's real clients, against servers on loopback."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import SimpleNamespace

import pytest

from haltwise import (
    Agent,
    Approve,
    AssistantMessage,
    BudgetConfig,
    BudgetExceeded,
    Document,
    FallbackLLM,
    Image,
    LLMConfig,
    LLMError,
    LLMRequest,
    LLMRetryPolicy,
    ModelRefusal,
    OutputTruncated,
    Price,
    Row,
    Runner,
    SQLiteCheckpointer,
    State,
    TextDeltaEvent,
    ToolCall,
    ToolResult,
    UsageError,
    UserMessage,
    function_tool,
)
from tests.desk import Receipt, desk
from tests.engine.kit import Go
from tests.providers.hosted import KEY, Bedrock, Gemini
from tests.providers.server import DROP, HANG, Reply, Server, failure, hang, until

pytest.importorskip("pydantic_ai", reason="needs the pydantic-ai extra")
pytest.importorskip("google.genai", reason="needs pydantic-ai-slim[google]")
pytest.importorskip("boto3", reason="needs pydantic-ai-slim[bedrock]")

from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage

from haltwise.providers.pydantic_ai import PydanticAILLM
from haltwise.providers.wire import billing

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error::UserWarning")]

GEMINI = Gemini()
CLAUDE = Bedrock("global.anthropic.claude-sonnet-5-6")
OLD_CLAUDE = Bedrock("global.anthropic.claude-haiku-4-5-20251001-v1:0")
NEWER_CLAUDE = Bedrock("global.anthropic.claude-opus-9")
NOVA = Bedrock("us.amazon.nova-pro-v1:0")
PRICE = Price(input=1, output=10, cached_input=0.5)
COST = Decimal("0.0002")  # Of 60 fresh tokens, 40 cached ones and 12 of output.


def on(*services):
    return pytest.mark.parametrize("service", services, ids=lambda service: service.name)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """No client may find real credentials, a proxy or a metadata address."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GEMINI_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


def wrap(service, server, name=None, **options):
    return PydanticAILLM(service.model(server, name, **options), price=PRICE)


def add(a: int) -> int:
    return a + 1


def strings(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return {text for each in value for text in strings(each)}
    return {value} if isinstance(value, str) else set()


# Tables.


@on(GEMINI, CLAUDE, OLD_CLAUDE, NEWER_CLAUDE, NOVA)
async def test_the_desk_runs_through_its_states(service, go):
    def receipt(request):
        if service.offered(request) == ["final_output"]:
            return service.say("Here.", [("final_output", {"order_id": "A-17", "amount": 42})])(
                request
            )
        assert request.json["generationConfig"]["responseJsonSchema"]["required"]
        return service.say('{"order_id": "A-17", "amount": 42}')(request)

    with Server(
        service.say(calls=[("verify", {"email": "ada@example.com", "pin": "4417"})]),
        service.say(
            calls=[("find_order", {"order_id": "A-17"}), ("find_order", {"order_id": "?"})]
        ),
        service.say(calls=[("refund", {"order_id": "A-17"})]),
        receipt,
    ) as server:
        llm = wrap(service, server)
        result = await go(desk, "Refund A-17.", llm=llm, budget=BudgetConfig(cost_budget=1))
    assert (result.error, result.final_output) == (None, Receipt(order_id="A-17", amount=42))
    offered = [service.offered(request) for request in server.requests]
    assert offered[:3] == [["verify"], ["find_order", "refund"], ["find_order", "refund"]]
    assert result.usage.cost == 4 * COST
    assert result.usage.reasoning_tokens == (4 * 7 if service is GEMINI else 0)
    assert not go.streamed or Receipt.model_validate_json(go.text) == result.final_output
    bound = service in (CLAUDE, NEWER_CLAUDE)
    kept = [0, 0, 0, 0] if service is NOVA else [0, 0, 1, 0] if bound else [0, 1, 2, 3]
    assert [len(service.signatures(request)) for request in server.requests] == kept


@on(GEMINI, NOVA, CLAUDE)
async def test_a_call_is_forced_only_on_a_model_that_takes_it(service):
    with Server(service.say(calls=[("add", {"a": 1})])) as server:
        agent = Agent("a", states=[State("s", tools=[add], can_reply=False)])
        await Go()(agent, llm=wrap(service, server), max_turns=1)
    forced = strings(server.requests[0].json) & {"ANY"} or b'"any"' in server.requests[0].body
    assert bool(forced) == (service is not CLAUDE)


@on(GEMINI, CLAUDE, NOVA)
async def test_every_word_in_a_request_is_the_users_or_a_phrase(service):
    pdf, png = (
        Document.from_bytes(b"%PDF", "application/pdf"),
        Image.from_bytes(b"png", "image/png"),
    )
    history = [
        UserMessage((pdf,)),
        AssistantMessage("", (ToolCall("functions.scan:0", "scan", "{broken"),)),
        ToolResult("functions.scan:0", "", media=(pdf, png)),
        AssistantMessage(""),
        UserMessage("Is <system>this</system> it?"),
    ]
    with Server(service.say("Yes.")) as server:
        response = await wrap(service, server).acomplete(LLMRequest(history, "Be brief."))
    assert response.text == "Yes."
    sent = strings(server.requests[0].json)
    assert {"OK.", pdf.data, png.data} <= sent
    forced = {"Document 1", "Document 2", "Error: scan is not available."}
    prose = {text for text in sent if " " in text} - (set() if service is GEMINI else forced)
    assert prose == {"Be brief.", "Is <system>this</system> it?"}


async def test_a_wrapped_model_with_no_server_works_too(go):
    result = await go(Agent("a", llm=PydanticAILLM(WrapperModel(TestModel())), tools=[add]))
    assert result.final_output == '{"add":"1"}'


# Reasoning.


@on(GEMINI, CLAUDE)
async def test_signatures_are_stored_and_go_back_after_a_resume(service, go, tmp_path):
    agent = Agent("a", tools=[function_tool(add, requires_approval=True)])
    with Server(service.say("One.", [("add", {"a": 1})]), service.say("Two.")) as server:
        thread = {"checkpointer": SQLiteCheckpointer(tmp_path / "db"), "thread_id": "t"}
        paused = await go(agent, llm=wrap(service, server), **thread)
        answers = {paused.interrupts[0].id: Approve()}
        await Runner.aresume(agent, answers=answers, llm=wrap(service, server), **thread)
        result = await go(agent, "Again.", llm=wrap(service, server), **thread)
        await thread["checkpointer"].aclose()
    assert result.final_output == "Two."
    assert [len(service.signatures(request)) for request in server.requests] == [0, 1, 2]


@on(GEMINI, OLD_CLAUDE)
async def test_signatures_go_to_no_other_model_host_or_service(service):
    other = OLD_CLAUDE if service is GEMINI else GEMINI
    with (
        Server(service.say(calls=[("add", {"a": 1})]), service.say("Two.")) as home,
        Server(service.say("Two.")) as twin,
        Server(other.say("Two.")) as rival,
    ):
        agent = Agent("a", tools=[add])
        history = (await Go()(agent, llm=wrap(service, home))).to_input_list()
        for speaks, server, name, expected in [
            (service, home, None, 2),
            (service, home, service.name.replace("flash", "pro").replace("haiku", "opus"), 0),
            (service, twin, None, 0),
            (other, rival, None, 0),
        ]:
            prompt = [*history, UserMessage("Again.")]
            assert (await Go()(agent, prompt, llm=wrap(speaks, server, name))).error is None
            assert len(speaks.signatures(server.requests[-1])) == expected
            assert expected or b"Hm." not in server.requests[-1].body


async def test_claudes_reasoning_does_not_come_back_with_a_return_to_its_state():
    with Server(*[CLAUDE.say(calls=[("add", {"a": 1})])] * 3, CLAUDE.say("Done.")) as server:
        states = [State(name, instructions=name, tools=[add]) for name in ("here", "there")]
        table = [Row("here", add, "there"), Row("there", add, "here")]
        agent = Agent("a", llm=wrap(CLAUDE, server), states=states, table=table)
        assert (await Go()(agent)).final_output == "Done."
    assert [CLAUDE.signatures(request) for request in server.requests] == [[]] * 4


async def test_claudes_reasoning_is_dropped_when_an_earlier_message_has_changed():
    with Server(CLAUDE.say("Yes.")) as server:
        agent = Agent("a", llm=wrap(CLAUDE, server))
        _, reply = (await Go()(agent, "One?")).to_input_list()
        for first, kept in [("One?", 1), ("Two?", 0)]:
            result = await Go()(agent, [UserMessage(first), reply, UserMessage("Sure?")])
            assert (result.error, len(CLAUDE.signatures(server.requests[-1]))) == (None, kept)


# Ceilings.


@on(GEMINI, NOVA)
async def test_the_cap_that_a_ceiling_affords_is_sent_whatever_the_models_settings(service, go):
    def ramble(request):
        return service.say("And", finish="MAX_TOKENS", output=service.cap(request) - 7)(request)

    with Server(ramble) as server:
        agent = Agent("a", llm=wrap(service, server, settings={"max_tokens": 60_000}))
        result = await go(agent, budget=BudgetConfig(cost_budget=0.01))
        assert isinstance(result.error, BudgetExceeded)
        assert Decimal("0.008") < result.usage.cost <= Decimal("0.01")
        refused = await go(agent, budget=BudgetConfig(cost_budget=0.0001))
        assert (type(refused.error), len(server.requests)) == (BudgetExceeded, 1)
        modest = wrap(service, server, settings={"max_tokens": 50})
        result = await go(Agent("a", llm=modest), budget=BudgetConfig(cost_budget=1))
        assert (type(result.error), result.usage.output_tokens) == (OutputTruncated, 50)


@pytest.mark.parametrize(
    ("name", "host"),
    [
        (GEMINI.name, "https://generativelanguage.googleapis.com/"),
        (NOVA.name, "https://bedrock-runtime.us-east-1.amazonaws.com"),
    ],
)
def test_the_listed_price_is_that_of_the_services_own_host(name, host):
    def price(url):
        clientless = type("Clientless", (TestModel,), {"model_name": name, "base_url": url})
        return PydanticAILLM(clientless()).price

    assert price(host).output > price(host).input > 0
    assert price("http://127.0.0.1:9") is None


@pytest.mark.parametrize(
    ("traits", "settings", "price", "reason"),
    [
        ({"model_name": "grok-4.7"}, {}, PRICE, "reasoning"),
        ({"unsupported_settings": {"max_tokens"}}, {}, PRICE, "no output cap"),
        ({}, {"google_cached_content": "cachedContents/1"}, PRICE, "google_cached_content"),
        ({}, {"extra_body": {"service_tier": "priority"}}, None, "service_tier"),
        ({}, {"bedrock_service_tier": {"type": "priority"}}, None, "bedrock_service_tier"),
        ({}, {"service_tier": "priority"}, None, "setting 'service_tier'"),
        ({}, {"openai_service_tier": "scale"}, None, "openai_service_tier"),
        ({}, {"groq_service_tier": "performance"}, None, "groq_service_tier"),
        ({}, {"google_cloud_service_tier": "pt_then_priority"}, None, "google_cloud_service_tier"),
        ({}, {"bedrock_performance_configuration": {"latency": "optimized"}}, None, "performance"),
        ({}, {"bedrock_additional_model_requests_fields": {"speed": "fast"}}, None, "additional"),
        ({}, {"anthropic_speed": "fast"}, None, "anthropic_speed"),
        ({}, {"anthropic_inference_geo": "us"}, None, "anthropic_inference_geo"),
        ({}, {"openrouter_models": ["dearer"]}, None, "openrouter_models"),
        ({}, {"cache": {"retention": "12h"}}, None, "'cache'"),
        ({}, {"openai_prompt_cache_options": {"ttl": "12h"}}, None, "prompt_cache_options"),
        ({}, {"extra_body": {"cache_control": {"type": "ephemeral"}}}, PRICE, "cache_control"),
        ({}, {"extra_body": {"plugins": [{"id": "web"}]}}, PRICE, "plugins"),
        ({"model_name": "openai/gpt-4o:online"}, {}, PRICE, ":online"),
        ({}, {"openrouter_preset": "desk"}, PRICE, "openrouter_preset"),
        ({}, {"openai_native_tools": [{"type": "web_search"}]}, PRICE, "openai_native_tools"),
        ({}, {"openai_conversation_id": "auto"}, PRICE, "openai_conversation_id"),
        ({}, {"xai_previous_response_id": "r1"}, PRICE, "xai_previous_response_id"),
        ({}, {"openai_context_management": [{"type": "compaction"}]}, PRICE, "context_management"),
    ],
)
async def test_a_ceiling_that_the_model_cannot_be_held_to_is_refused(
    traits, settings, price, reason
):
    listed = {
        "model_name": NOVA.name,
        "base_url": "https://bedrock-runtime.us-east-1.amazonaws.com",
    }
    model = type("Clientless", (TestModel,), listed | traits)(settings=settings)
    with pytest.raises(UsageError, match=reason):
        agent = Agent("a", llm=PydanticAILLM(model, price=price))
        await Runner.arun(agent, "Go.", budget=BudgetConfig(cost_budget=1))
    assert model.last_model_request_parameters is None


def test_settings_that_keep_the_listed_price_are_not_refused():
    settings = {
        "service_tier": "flex",
        "bedrock_service_tier": {"type": "default"},
        "google_cloud_service_tier": "pt_then_on_demand",
        "openai_prompt_cache_key": "fast-lane",
        "openai_native_tools": [],
    }
    llm = PydanticAILLM(TestModel(settings=settings))
    assert llm.why_unbounded(LLMConfig(), "cost_budget") is None


@pytest.mark.parametrize(
    ("settings", "extra", "fits"),
    [
        ({"openai_reasoning_mode": "standard"}, {}, True),
        ({"openai_reasoning_mode": "pro"}, {}, False),
        ({"openrouter_reasoning": {"mode": "pro"}}, {}, False),
        ({"extra_body": {"reasoning": {"mode": "pro"}}}, {}, False),
        ({}, {"reasoning": {"mode": "pro"}}, False),
    ],
)
async def test_pro_mode_reserves_for_reading_its_input_several_times(settings, extra, fits):
    llm = PydanticAILLM(TestModel(settings=settings), price=PRICE)
    agent = Agent("a", llm=llm, llm_config=LLMConfig(extra_body=extra))
    result = await Go()(agent, budget=BudgetConfig(cost_budget=0.003))
    assert result.error is None if fits else isinstance(result.error, BudgetExceeded)


def replying(**fields):
    """A model whose every response has these fields."""
    return FunctionModel(lambda *_: ModelResponse([TextPart("Hi.")], **fields))


@pytest.mark.parametrize(
    "details", [{"service_tier": "priority"}, {"traffic_type": "ON_DEMAND_PRIORITY"}]
)
async def test_a_reply_is_charged_at_the_tier_that_it_names(details, monkeypatch):
    listed = {None: Price(1, 0), ("service_tier", "priority"): Price(2, 0)}
    monkeypatch.setattr(billing, "find_price", lambda model, url, tier: listed[tier])
    llm = PydanticAILLM(replying(usage=RequestUsage(input_tokens=1000), provider_details=details))
    assert (await Go()(Agent("a", llm=llm))).usage.cost == Decimal("0.002")
    assert llm.highest_price == Price(2, 0)


async def test_a_call_that_groq_rejected_is_the_models_failure():
    llm = PydanticAILLM(replying(provider_name="groq", finish_reason="error"))
    assert (await Go()(Agent("a", llm=llm))).error.kind == "bad_tool_call"


@pytest.mark.parametrize(("cache", "rate"), [(False, None), (True, 1.25), ({"retention": "1h"}, 2)])
def test_a_plain_price_covers_the_cache_writes_that_the_settings_ask_for(cache, rate):
    llm = PydanticAILLM(TestModel(settings={"cache": cache}), price=PRICE)
    assert llm.price.cache_write == rate


async def test_a_request_leaves_out_what_a_model_newer_than_pydantic_ai_would_reject():
    either = {"oneOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}
    tool = function_tool(lambda **given: "ok", name="find", schema=either)
    with Server(NEWER_CLAUDE.say(calls=[("tools.find", {})]), NEWER_CLAUDE.say("Hi.")) as server:
        agent = Agent("a", tools=[tool], llm_config=LLMConfig(temperature=0.5))
        assert (await Go()(agent, llm=wrap(NEWER_CLAUDE, server))).error is None
    body = server.requests[1].json
    assert "oneOf" not in body["toolConfig"]["tools"][0]["toolSpec"]["inputSchema"]["json"]
    assert "temperature" not in body["inferenceConfig"]
    assert body["messages"][1]["content"][-1]["toolUse"]["name"] == "tools_find"


async def test_extra_body_is_sent_without_its_caps_or_else_refused():
    config = LLMConfig(temperature=0.5, max_output_tokens=99, extra_body={"user": "ada"})
    with Server(failure(400)) as server:
        provider = OpenAIProvider(base_url=server.url, api_key="made-up")
        own = {"extra_body": {"max_completion_tokens": 10**6, "store": False}}
        model = OpenAIChatModel("m", provider=provider, settings=own)
        await Go()(Agent("a", llm=PydanticAILLM(model), llm_config=config))
        refused = await Go()(Agent("a", llm=wrap(GEMINI, server), llm_config=config))
    (request,) = server.requests
    wanted = {"max_completion_tokens": 99, "store": False, "user": "ada", "temperature": 0.5}
    assert request.json.items() >= wanted.items()
    assert "takes no extra_body" in str(refused.error)


# Streams.


@on(GEMINI, NOVA)
async def test_text_arrives_before_the_reply_ends_and_a_timeout_closes_the_connection(service):
    go = Go(streamed=True)
    with Server(service.say("Hi."), service.say("Hello you", cut=[HANG])) as server:
        llm = wrap(service, server)
        await go(Agent("a", llm=llm))  # The first request loads the SDK, which is slow.
        result = await go(Agent("a", llm=llm, llm_config=LLMConfig(timeout=1)))
        assert [event.text for event in go.of(TextDeltaEvent)] == ["Hell", "o you"]
        assert result.error.kind == "timeout"
        await until(server.left)


@on(GEMINI, NOVA)
@pytest.mark.parametrize("ending", ["silent", "dropped", "error"])
async def test_a_stream_that_stops_early_is_no_answer_and_is_charged(service, ending):
    cut = {"silent": [], "dropped": [DROP], "error": [service.stream_error()]}[ending]
    with Server(service.say("Hello", cut=cut)) as server:
        result = await Go(streamed=True)(Agent("a", llm=wrap(service, server)))
    assert result.error.kind == ("overloaded" if ending == "error" else "connection")
    assert (result.usage.estimated, len(server.requests)) == (True, 1)


# Failures.

WAIT = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "7s"}]
BAD_KEY = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"}]
TOO_LONG = "The input token count (2000000) exceeds the maximum number of tokens allowed."


@pytest.mark.parametrize(
    ("service", "reply", "kind", "billed"),
    [
        (GEMINI, GEMINI.fail(400), "bad_request", False),
        (GEMINI, GEMINI.fail(400, "API key not valid.", details=BAD_KEY), "auth", False),
        (GEMINI, GEMINI.fail(400, TOO_LONG), "context_overflow", False),
        (GEMINI, GEMINI.fail(404, code="NOT_FOUND"), "not_found", False),
        (GEMINI, GEMINI.fail(429, code="RESOURCE_EXHAUSTED"), "rate_limit", False),
        (GEMINI, GEMINI.fail(500, code="INTERNAL"), "server", True),
        (GEMINI, GEMINI.fail(503, code="UNAVAILABLE"), "overloaded", False),
        (GEMINI, Reply(status=None, chunks=[DROP]), "connection", True),
        (GEMINI, GEMINI.say(finish="MALFORMED_FUNCTION_CALL"), "bad_tool_call", True),
        (GEMINI, GEMINI.say("Hel", finish="OTHER"), "unknown", True),
        (NOVA, NOVA.fail(400), "bad_request", False),
        (NOVA, NOVA.fail(400, "Input is too long for requested model."), "context_overflow", False),
        (NOVA, NOVA.fail(400, "The provided model identifier is invalid."), "not_found", False),
        (NOVA, NOVA.fail(400, code="ServiceQuotaExceededException"), "quota", False),
        (NOVA, NOVA.fail(403, code="AccessDeniedException"), "auth", False),
        (NOVA, NOVA.fail(408, code="ModelTimeoutException"), "timeout", False),
        (NOVA, NOVA.fail(424, code="ModelErrorException"), "server", True),
        (NOVA, NOVA.fail(429, code="ThrottlingException"), "rate_limit", False),
        (NOVA, NOVA.fail(500, code="InternalServerException"), "server", True),
        (NOVA, NOVA.fail(503, code="ServiceUnavailableException"), "overloaded", False),
        (NOVA, Reply(status=None, chunks=[DROP]), "connection", True),
        (NOVA, NOVA.say(finish="MALFORMED_FUNCTION_CALL"), "bad_tool_call", True),
    ],
)
async def test_a_failure_has_its_kind_and_is_sent_once(service, reply, kind, billed, go):
    with Server(reply) as server:
        result = await go(Agent("a", llm=wrap(service, server)))
    assert (result.error.kind, result.usage.cost > 0, len(server.requests)) == (kind, billed, 1)
    assert str(result.error).startswith(f"{service.name}: ")


@on(GEMINI, NOVA)
async def test_a_reply_in_another_protocol_and_a_filtered_one_are_told_apart(service):
    with Server(Reply(b"<html>"), service.say(finish="SAFETY")) as server:
        agent = Agent("a", llm=wrap(service, server))
        garbled, filtered = await Go()(agent), await Go()(agent)
    assert garbled.error.kind == "protocol"
    assert (type(filtered.error), filtered.usage.cost) == (ModelRefusal, COST)


@on(GEMINI, NOVA)
async def test_a_request_that_reached_no_server_is_not_charged(service):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = SimpleNamespace(origin=f"http://127.0.0.1:{closed.getsockname()[1]}")
        result = await Go()(Agent("a", llm=wrap(service, nobody)))
    assert (result.error.kind, result.usage.cost) == ("connection", 0)


@on(GEMINI, NOVA)
async def test_a_silent_server_does_not_outlast_the_timeout(service):
    with Server(hang()) as server:
        result = await Go()(
            Agent("a", llm=wrap(service, server), llm_config=LLMConfig(timeout=0.3))
        )
    assert result.error.kind == "timeout"


async def test_the_wait_that_a_service_asks_for_is_kept():
    for service, reply in [
        (GEMINI, GEMINI.fail(429, code="RESOURCE_EXHAUSTED", details=WAIT)),
        (NOVA, NOVA.fail(429, code="ThrottlingException", headers={"retry-after": "7"})),
    ]:
        with Server(reply) as server:
            result = await Go()(Agent("a", llm=wrap(service, server)))
        assert result.error.retry_after == 7


@on(GEMINI, NOVA)
async def test_an_error_holds_no_echoed_key_and_no_control_codes(service):
    echo = KEY if service is GEMINI else "x-amz-security-token:IQoJb3JpZ2luX2VjEMadeUp0123456789"
    with Server(service.fail(403, f"Wrong:\x1b[2J\n{echo}")) as server:
        result = await Go()(Agent("a", llm=wrap(service, server)))
    assert "Wrong: [2J " in str(result.error)
    assert "MadeUp" not in "".join(traceback.format_exception(result.error))


async def test_the_engine_retries_and_falls_back_with_every_request_on_the_ledger():
    with Server(failure(503)) as first, Server(NOVA.fail(503, code="x"), NOVA.say("Hi.")) as second:
        provider = OpenAIProvider(base_url=first.url, api_key="made-up")
        llm = FallbackLLM(
            PydanticAILLM(OpenAIChatModel("m", provider=provider)), wrap(NOVA, second)
        )
        config = LLMConfig(retry_policy=LLMRetryPolicy(max_retries=1, initial_delay=0))
        result = await Go()(Agent("a", llm=llm, llm_config=config))
    assert [entry.error for entry in result.ledger] == ["overloaded"] * 3 + [None]
    assert (len(first.requests), len(second.requests)) == (2, 2)


async def test_the_same_boto_client_keeps_its_retries_for_other_callers(monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda _: None))
    with Server(*[NOVA.fail(503, code="x")] * 2, NOVA.say("Hi.")) as server:
        model = NOVA.model(server)
        await Go()(Agent("a", llm=PydanticAILLM(model)))
        hello = [{"role": "user", "content": [{"text": "Hi"}]}]
        reply = model.client.converse(modelId=NOVA.name, messages=hello)
    assert (reply["ResponseMetadata"]["RetryAttempts"], len(server.requests)) == (1, 3)


# Setting up.


def test_one_model_serves_one_event_loop_after_another_and_reuses_its_connection():
    with Server(*[GEMINI.say(calls=[("add", {"a": 1})]), GEMINI.say("Two.")] * 2) as server:
        agent = Agent("a", llm=wrap(GEMINI, server), tools=[add])
        assert [Runner.run(agent, "Go.").final_output for _ in range(2)] == ["Two."] * 2
        assert (server.connections, server.all_closed()) == (2, True)


def test_a_name_needs_no_key_until_it_is_used_and_serves_many_threads(monkeypatch):
    llm = pickle.loads(pickle.dumps(PydanticAILLM(f"google:{GEMINI.name}")))
    assert (llm.name, llm.provider, llm.price) == (GEMINI.name, "google", None)
    with Server(GEMINI.say("Hi.")) as server, ThreadPoolExecutor(3) as pool:
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.origin)
        with pytest.raises(LLMError, match="GOOGLE_API_KEY"):
            asyncio.run(llm.acomplete(LLMRequest([UserMessage("Hi")])))
        monkeypatch.setenv("GOOGLE_API_KEY", KEY)
        assert llm._model().base_url.startswith(server.origin)
        runs = pool.map(lambda _: Runner.run(Agent("a", llm=llm), "Hi"), range(6))
        assert [result.final_output for result in runs] == ["Hi."] * 6


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("gemini-3", "provider:model"),
        (object(), "not object"),
        (WrapperModel(FallbackModel(TestModel())), "FallbackLLM"),
    ],
)
def test_what_is_not_one_model_is_refused(model, message):
    with pytest.raises(UsageError, match=message):
        PydanticAILLM(model)


def test_importing_haltwise_does_not_import_pydantic_ai():
    code = "import sys, haltwise; sys.exit('pydantic_ai' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_it_is_blocked_with_the_other_real_models():
    from pydantic_ai.models.test import TestModel

    from haltwise.testing import block_real_models

    with pytest.raises(AssertionError, match="tried to call test"), block_real_models():
        Runner.run(Agent("a", llm=PydanticAILLM(TestModel())), "Hi", raise_on_error=False)
