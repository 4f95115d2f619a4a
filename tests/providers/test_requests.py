"""What the adapters send."""

import json
import re
from dataclasses import replace

import pytest

from haltwise.budgets.errors import UsageError
from haltwise.budgets.price import Price
from haltwise.providers.config import LLMConfig
from haltwise.providers.errors import LLMError
from haltwise.providers.history import History
from haltwise.providers.items import (
    AssistantMessage,
    Document,
    Image,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
)
from haltwise.providers.llm import LLMRequest, Schema, user_code
from haltwise.providers.phrases import Phrases
from tests.providers.canned import ADAPTERS, HELLO, HOME, Canned, said, streamed
from tests.providers.sdk_types import REQUESTS, conforms
from tests.providers.server import chat

pytestmark = pytest.mark.anyio
each_protocol = pytest.mark.parametrize("protocol", ADAPTERS)

CLOSED = {
    "type": "object",
    "properties": {"a": {"type": "integer"}},
    "required": ["a"],
    "additionalProperties": False,
}
OPEN = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1, "default": 1}}}
ADD, FIND, SUM = Schema("add", CLOSED, "Add."), Schema("find", OPEN), Schema("list[Sum]", CLOSED)
PNG = Image.from_bytes(b"png", "image/png")
PDF = Document.from_bytes(b"pdf", "application/pdf")
NOTE = Document.from_bytes("nöte".encode(), "text/plain")
CAP = {"chat": "max_completion_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}

CONVERSATION = [
    UserMessage((Text("Look"), PNG, Image("https://example.com/a.png"), PDF, NOTE)),
    AssistantMessage("On it.", (ToolCall("a", "add", '{"a": 1}'), ToolCall("b c", "find", '{"a'))),
    ToolResult("a", "1", media=(PNG, PDF)),
    ToolResult("b c", "Broken.", is_error=True),
    AssistantMessage(""),
    UserMessage("More"),
    AssistantMessage("", (ToolCall("d", "find", ""),)),
    ToolResult("d", ""),
    UserMessage("Last"),
]

THOUGHTS = {
    "chat": chat("Sum.", calls=[("add", {"a": 1})], reasoning_content="SECRET"),
    "responses": {
        "output": [
            {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "SECRET"},
            {"type": "message", "id": "msg", "content": [{"type": "output_text", "text": "Sum."}]},
            {"type": "function_call", "id": "fc", "call_id": "c", "name": "add", "arguments": "{}"},
        ]
    },
    "messages": {
        "content": [
            {"type": "thinking", "thinking": "", "signature": "SECRET"},
            {"type": "text", "text": "Sum."},
            {"type": "redacted_thinking", "data": "hidden"},
            {"type": "tool_use", "id": "c", "name": "add", "input": {}},
        ]
    },
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def official(protocol, reply=None, **options):
    return Canned(protocol, reply, vendor=HOME[protocol], **options)


def configured(cap=None, **settings):
    return replace(HELLO, config=LLMConfig(**settings), max_output_tokens=cap)


async def thoughtful_history(canned, **changes):
    reply = await canned.llm.acomplete(HELLO)
    message = AssistantMessage(reply.text, (replace(reply.calls[0], id="renamed"),), reply.native)
    return LLMRequest([UserMessage("Hi"), replace(message, **changes), ToolResult("renamed", "1")])


@each_protocol
@pytest.mark.parametrize("must_call", [False, True])
@pytest.mark.parametrize("output", [None, SUM, Schema("Loose", OPEN, "Loose.")])
async def test_a_full_request_has_the_official_sdks_type(protocol, output, must_call):
    # Anthropic's SDK follows a newer API version, which has dropped the sampling fields.
    sampling = {} if protocol == "messages" else {"temperature": 0, "top_p": 0.5}
    stop = None if protocol == "responses" else ("END",)
    config = LLMConfig(seed=1, stop=stop, parallel_tool_calls=False, **sampling)
    request = LLMRequest(CONVERSATION, "Be brief.", (ADD, FIND), output, config, 100, must_call)
    canned = official(protocol, **({"prompt_caching": must_call} if protocol == "messages" else {}))
    await canned.llm.acomplete(request)
    await streamed(canned.llm, request)
    for body in (sent.json for sent in canned.requests):
        assert conforms(body, REQUESTS[protocol])
        assert body[CAP[protocol]] == 100
        assert not conforms({**body, "unknown": 1}, REQUESTS[protocol])
        assert not conforms({**body, "tools": [{"name": 1}]}, REQUESTS[protocol])


@pytest.mark.parametrize("protocol", ["responses", "messages"])
async def test_a_request_with_reasoning_has_the_official_sdks_type(protocol):
    canned = official(protocol, THOUGHTS[protocol])
    assert conforms(await canned.body(await thoughtful_history(canned)), REQUESTS[protocol])


async def test_a_plain_request_holds_nothing_but_the_prompt():
    user = [{"role": "user", "content": "Hello"}]
    assert await official("chat").body(HELLO) == {"model": "m", "messages": user}
    assert await official("responses", model="gpt-4.1").body(HELLO) == {
        "model": "gpt-4.1",
        "store": False,
        "input": user,
    }
    assert (await official("responses").body(HELLO))["include"] == ["reasoning.encrypted_content"]
    assert await official("messages").body(HELLO) == {
        "model": "m",
        "max_tokens": 4096,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
    }


async def test_chat_sends_a_results_media_after_all_of_the_results():
    messages = (await official("chat").body(LLMRequest(CONVERSATION)))["messages"]
    assert [m["role"] for m in messages[:5]] == ["user", "assistant", "tool", "tool", "user"]
    assert messages[4]["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}},
        {
            "type": "file",
            "file": {
                "filename": "application.pdf",
                "file_data": "data:application/pdf;base64,cGRm",
            },
        },
    ]
    assert messages[0]["content"][-1] == {"type": "text", "text": "nöte"}
    assert messages[1]["tool_calls"][1]["function"]["arguments"] == "{}"


async def test_responses_sends_a_results_media_inside_it():
    items = (await official("responses").body(LLMRequest(CONVERSATION)))["input"]
    assert [part["type"] for part in items[4]["output"]] == [
        "input_text",
        "input_image",
        "input_file",
    ]
    assert items[3]["call_id"] == items[5]["call_id"] != "b c"


async def test_messages_sends_results_together_and_nothing_empty():
    request = LLMRequest([*CONVERSATION, UserMessage(" ")], phrases=Phrases(filler="Mm."))
    messages = (await official("messages").body(request))["messages"]
    first, second = messages[2]["content"]
    assert [part["type"] for part in first["content"]] == ["text", "image", "document"]
    assert (second["is_error"], second["tool_use_id"]) == (True, messages[1]["content"][2]["id"])
    assert messages[3]["content"] == messages[-1]["content"] == [{"type": "text", "text": "Mm."}]
    assert messages[6]["content"] == [{"type": "tool_result", "tool_use_id": "d"}]


@pytest.mark.parametrize(
    ("protocol", "vendor", "field"),
    [
        ("chat", "mistral", "document_url"),
        ("chat", "openrouter", "file_data"),
        ("responses", "openai", "file_url"),
        ("messages", "anthropic", "url"),
    ],
)
async def test_a_document_by_url_goes_in_the_vendors_own_field(protocol, vendor, field):
    request = LLMRequest([UserMessage((Document("https://example.com/a.pdf"),))])
    body = await Canned(protocol, vendor=vendor).body(request)
    assert f'"{field}": "https://example.com/a.pdf"' in json.dumps(body)


@pytest.mark.parametrize(
    ("protocol", "request_", "advice"),
    [
        ("chat", LLMRequest([UserMessage((Document("https://example.com/a"),))]), "from_file"),
        ("chat", LLMRequest([UserMessage((Document(None, "é", "text/plain"),))]), "from_bytes"),
        ("chat", configured(extra_body={"user": object()}), "not JSON"),
        ("responses", configured(stop=("END",)), "OpenAIChat"),
        ("messages", configured(extra_body={"n": 2}), "'n'"),
        ("chat", configured(extra_body={"best_of": 3}), "'best_of'"),
        ("chat", configured(extra_body={"model": "dearer"}), "'model'"),
        ("responses", configured(extra_body={"tools": []}), "'tools'"),
    ],
)
async def test_what_cannot_be_sent_is_refused_unsent_and_unbilled(protocol, request_, advice):
    canned = official(protocol)
    with pytest.raises(LLMError, match=advice) as caught:
        await canned.llm.acomplete(request_)
    assert (caught.value.kind, caught.value.billed, canned.requests) == ("bad_request", False, [])


async def test_mistral_gets_its_own_ids_fields_and_order_of_roles():
    request = LLMRequest(CONVERSATION, tools=(ADD,), config=LLMConfig(seed=3), must_call=True)
    canned = Canned("chat", vendor="mistral")
    await streamed(canned.llm, request)
    body = canned.requests[0].json
    assert "tool user" not in " ".join(message["role"] for message in body["messages"])
    ids = [call["id"] for message in body["messages"] for call in message.get("tool_calls", ())]
    assert ids == [m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"]
    assert [len(re.sub(r"\W|_", "", each)) for each in set(ids)] == [9, 9, 9]
    assert (body["tool_choice"], body["random_seed"], body.get("stream_options")) == (
        "any",
        3,
        None,
    )


async def test_another_models_calls_get_what_deepseek_and_gemini_demand():
    request = LLMRequest(CONVERSATION, tools=(ADD,), must_call=True)
    deepseek = await Canned("chat", vendor="deepseek").body(request)
    assert (deepseek["messages"][1]["reasoning_content"], deepseek.get("tool_choice")) == ("", None)
    call = (await Canned("chat", vendor="gemini").body(request))["messages"][1]["tool_calls"][0]
    assert call["extra_content"]["google"]["thought_signature"].startswith("skip_")


@pytest.mark.parametrize(
    ("vendor", "model", "field"),
    [
        ("azure", "m", "max_completion_tokens"),
        ("deepseek", "m", "max_tokens"),
        ("ollama", "m", "max_tokens"),
        (None, "m", "max_tokens"),
        (None, "gpt-5-mini", "max_completion_tokens"),
    ],
)
async def test_the_cap_goes_in_the_field_that_the_server_obeys(vendor, model, field):
    body = await Canned("chat", model=model, vendor=vendor).body(configured(50))
    assert {name: body[name] for name in body if name.startswith("max")} == {field: 50}


@each_protocol
@pytest.mark.parametrize("field", [*CAP.values(), "n_predict"])
@pytest.mark.parametrize(
    ("extra", "sent"), [(9999, 50), (None, 50), (-1, 50), ("99", 50), (20, 20)]
)
async def test_extra_body_can_lower_the_cap_and_never_raise_it(protocol, field, extra, sent):
    body = await official(protocol).body(configured(50, extra_body={field: extra}))
    assert {name: body[name] for name in body if re.match("max|n_", name)} == {CAP[protocol]: sent}


async def test_extra_body_adds_to_objects_and_removes_with_none():
    extra = {"text": {"verbosity": "low"}, "include": None, "store": True}
    body = await official("responses").body(replace(configured(extra_body=extra), output=SUM))
    assert (set(body["text"]), body["store"]) == ({"format", "verbosity"}, True)
    assert "include" not in body


@pytest.mark.parametrize(
    ("cap", "sent", "budget"),
    [
        (None, 12096, 8000),
        (8001, 8001, 8000),
        (8000, 8000, 4000),
        (1025, 1025, 1024),
        (1024, 1024, None),
    ],
)
async def test_a_thinking_budget_always_fits_under_the_cap(cap, sent, budget):
    thinking = {"type": "enabled", "budget_tokens": 8000}
    request = replace(
        configured(cap, extra_body={"thinking": thinking}), tools=(ADD,), must_call=True
    )
    body = await official("messages").body(request)
    assert (body["max_tokens"], body.get("thinking", {}).get("budget_tokens")) == (sent, budget)
    assert "tool_choice" not in body
    assert thinking["budget_tokens"] == 8000


async def test_prompt_caching_marks_the_instructions_and_the_history():
    request = replace(HELLO, instructions="Be brief.")
    assert "cache" not in json.dumps(await official("messages").body(request))
    body = await official("messages", prompt_caching=True).body(request)
    assert body["cache_control"] == body["system"][0]["cache_control"] == {"type": "ephemeral"}


async def test_anthropic_alone_caches_by_default_once_a_request_may_have_another_follow():
    request = replace(HELLO, tools=(ADD,))
    assert "cache_control" in await official("messages").body(request)
    assert "cache_control" not in await official("messages", prompt_caching=False).body(request)
    assert "cache_control" not in await Canned("messages").body(request)
    assert official("messages", price=Price(4, 20)).llm.price.cache_write == 5


async def test_the_agents_instructions_are_cached_apart_from_the_states():
    request = replace(HELLO, instructions="Be brief.\n\nVerify.", state_instructions="Verify.")
    claude = await official("messages").body(request)
    gpt = await official("responses", model="gpt-5.6").body(request)
    assert conforms(claude, REQUESTS["messages"]) and conforms(gpt, REQUESTS["responses"])
    marked = [part["text"] for part in claude["system"] if "cache_control" in part]
    assert marked == ["Be brief.", "Verify."]
    parts = gpt["input"][0]["content"]
    assert [part["text"] for part in parts if "prompt_cache_breakpoint" in part] == marked
    assert "instructions" not in gpt
    elsewhere = await Canned("responses", model="gpt-5.6").body(request)
    assert elsewhere["instructions"] == request.instructions


@each_protocol
async def test_a_state_that_takes_no_reply_demands_a_call_and_offers_no_output(protocol):
    body = await Canned(protocol).body(replace(HELLO, tools=(ADD,), output=SUM, must_call=True))
    assert body["tool_choice"] in ("required", {"type": "any"})
    assert len(body["tools"]) == 1


@pytest.mark.parametrize("protocol", ["chat", "responses"])
async def test_only_a_schema_that_qualifies_is_strict_and_none_is_changed(protocol):
    body = await official(protocol).body(replace(HELLO, tools=(ADD, FIND), output=SUM))
    tools = [tool.get("function", tool) for tool in body["tools"]]
    assert [(t["parameters"], t.get("strict", False)) for t in tools] == [
        (CLOSED, True),
        (OPEN, False),
    ]
    output = body["text"]["format"] if "text" in body else body["response_format"]["json_schema"]
    assert (output["name"], output["schema"], output["strict"]) == ("list_Sum_", CLOSED, True)


@pytest.mark.parametrize(
    ("protocol", "options", "tools", "output", "by_tool"),
    [
        ("chat", {"vendor": "openai"}, (ADD,), FIND, False),
        ("chat", {"vendor": "llamacpp"}, (), SUM, False),
        ("chat", {"vendor": "llamacpp"}, (ADD,), SUM, True),
        ("chat", {}, (ADD,), SUM, True),
        ("chat", {"vendor": "deepseek"}, (), SUM, True),
        ("responses", {"vendor": "llamacpp"}, (), SUM, True),
        ("messages", {"vendor": "anthropic"}, (ADD,), SUM, False),
        ("messages", {"vendor": "anthropic"}, (), FIND, True),
        ("messages", {"vendor": "anthropic", "model": "claude-sonnet-4-20250514"}, (), SUM, True),
        ("messages", {"vendor": "anthropic", "model": "claude-sonnet-4-5"}, (), SUM, False),
    ],
)
async def test_a_tool_carries_the_output_only_where_it_must(
    protocol, options, tools, output, by_tool
):
    request = replace(HELLO, tools=tools, output=output, phrases=Phrases(output_tool="answer"))
    body = await Canned(protocol, **options).body(request)
    assert ('"name": "answer"' in json.dumps(body)) == by_tool
    assert ("json_schema" in json.dumps(body)) != by_tool
    assert json.dumps(output.schema) in json.dumps(body)


@each_protocol
async def test_the_output_tools_arguments_become_the_whole_text(protocol):
    canned = Canned(protocol, said(protocol, "Here:", [("final_output", {"a": 1})]))
    response, shown = await streamed(canned.llm, replace(HELLO, tools=(ADD,), output=SUM))
    assert (json.loads(response.text), response.calls, response.stop) == ({"a": 1}, (), "end")
    assert shown == [response.text]


@each_protocol
async def test_an_output_beside_other_calls_gives_way_to_them(protocol):
    canned = Canned(protocol, said(protocol, "", [("final_output", {"a": 1}), ("add", {"a": 2})]))
    response = await canned.llm.acomplete(replace(HELLO, tools=(ADD,), output=SUM))
    assert (response.text, [call.name for call in response.calls]) == ("", ["add"])


async def test_a_tool_may_not_share_the_output_tools_name():
    request = replace(HELLO, tools=(Schema("final_output", CLOSED),), output=SUM)
    with pytest.raises(LLMError, match=r"Phrases\.output_tool"):
        await Canned("chat").llm.acomplete(request)


@each_protocol
async def test_reasoning_goes_to_its_origin_and_no_other(protocol):
    origin = Canned(protocol, THOUGHTS[protocol])
    request = await thoughtful_history(origin)
    for same in (origin, Canned(protocol)):
        sent = json.dumps(await same.body(request))
        assert (sent.count("SECRET"), sent.count("Sum."), sent.count("renamed")) == (1, 1, 2)
    others = [Canned(protocol, base_url="http://127.0.0.1:10"), Canned(protocol, model="other")]
    for other in others + [Canned(name) for name in ADAPTERS if name != protocol]:
        sent = json.dumps(await other.body(request))
        assert (sent.count("SECRET"), sent.count("Sum."), sent.count("renamed")) == (0, 1, 2)


@each_protocol
async def test_text_that_a_filter_removed_does_not_come_back_with_the_reasoning(protocol):
    canned = Canned(protocol, THOUGHTS[protocol])
    for text in ("", "****", "[removed]"):
        assert "Sum." not in json.dumps(
            await canned.body(await thoughtful_history(canned, text=text))
        )


async def test_reasoning_that_led_to_nothing_is_not_sent_back():
    canned = Canned("responses", {"output": THOUGHTS["responses"]["output"][:1]})
    reply = await canned.llm.acomplete(HELLO)
    history = [UserMessage("Hi"), AssistantMessage(native=reply.native), UserMessage("Well?")]
    assert "SECRET" not in json.dumps(await canned.body(LLMRequest(history)))


@each_protocol
async def test_lone_surrogates_are_sent_as_question_marks(protocol):
    bad = "a\ud800b"
    call = ToolCall(bad, "add", f'{{"a": "{bad}"}}')
    messages = [UserMessage(bad), AssistantMessage(bad, (call,)), ToolResult(bad, bad)]
    body = await Canned(protocol).body(LLMRequest(messages, bad, (Schema("add", CLOSED, bad),)))
    assert json.dumps(body).count("a?b") == 6


@pytest.mark.parametrize(("protocol", "vendor"), [*HOME.items(), ("chat", "mistral")])
async def test_each_message_and_schema_is_encoded_once_and_as_in_a_list(protocol, vendor):
    canned, plain = Canned(protocol, vendor=vendor), Canned(protocol, vendor=vendor)
    messages, memo, views = [], {}, []
    tool = Schema("add", dict(CLOSED))
    for end in (1, 4, 6, 8, 9):
        messages += CONVERSATION[len(messages) : end]
        views.append(History(messages, memo))
        expected = await plain.body(LLMRequest(CONVERSATION[:end], "Be brief.", (tool,)))
        assert await canned.body(LLMRequest(views[-1], "Be brief.", (tool,))) == expected
    assert await canned.body(LLMRequest(views[1])) == await plain.body(LLMRequest(messages[:4]))
    # Nothing that has been encoded is read again, so changing it now goes unseen.
    messages[0], tool.schema["title"] = None, "changed"
    assert await canned.body(LLMRequest(views[-1], "Be brief.", (tool,))) == expected


@each_protocol
async def test_a_request_that_two_threads_encode_at_once_has_each_message_once(protocol):
    canned, memo, others = Canned(protocol), {}, []

    class Overtaken(list):
        def __getitem__(self, at):
            if others:
                canned.llm._writer.write(others.pop(), False)
            return super().__getitem__(at)

    messages = Overtaken(CONVERSATION[:1])
    await canned.body(LLMRequest(History(messages, memo)))
    messages += CONVERSATION[1:]
    others.append(request := LLMRequest(History(messages, memo)))
    assert await canned.body(request) == await canned.body(LLMRequest(CONVERSATION))
    assert not others


@each_protocol
async def test_an_adapter_refuses_a_direct_call_from_a_tool(protocol):
    canned, token = Canned(protocol), user_code.set(object())
    try:
        for call in (canned.llm.acomplete(HELLO), streamed(canned.llm)):
            with pytest.raises(UsageError, match=r"Runner\.arun"):
                await call
    finally:
        user_code.reset(token)
    assert canned.requests == []


@each_protocol
@pytest.mark.parametrize(
    ("name", "sent"), [("functions.add", "functions_add"), ("", "_"), ("加" * 70, "_" * 64)]
)
async def test_a_call_to_an_impossible_name_goes_back_under_a_possible_one(protocol, name, sent):
    call = AssistantMessage("", (ToolCall("c", name),))
    request = LLMRequest([UserMessage("Hi"), call, ToolResult("c", "Not available.")])
    assert f'"name": "{sent}"' in json.dumps(await Canned(protocol).body(request))


async def test_thinking_blocks_are_not_joined_by_the_removal_of_blank_text():
    first, _, second, call = THOUGHTS["messages"]["content"]
    blank = {"type": "text", "text": "\n"}
    canned = Canned("messages", {"content": [first, blank, second, call]})
    body = await canned.body(await thoughtful_history(canned))
    assert [block["type"] for block in body["messages"][1]["content"]] == ["thinking", "tool_use"]


@pytest.mark.parametrize(
    ("model", "extra", "cap"),
    [
        ("claude-haiku-4-5", {}, 4096),
        ("claude-opus-5-6", {}, 16_384),
        ("claude-opus-4-8", {"thinking": {"type": "adaptive"}}, 16_384),
        ("claude-opus-5", {"thinking": {"type": "disabled"}}, 4096),
    ],
)
async def test_the_default_cap_leaves_room_for_claude_to_think(model, extra, cap):
    body = await official("messages", model=model).body(configured(extra_body=extra))
    assert body["max_tokens"] == cap


@pytest.mark.parametrize(("model", "asks"), [("support-prod", False), ("gpt-5-mini", True)])
async def test_azure_is_asked_for_reasoning_only_if_the_name_tells_that_there_is_some(model, asks):
    assert ("include" in await Canned("responses", model=model, vendor="azure").body(HELLO)) == asks


async def test_a_pdf_for_azures_chat_is_refused_with_the_way_that_works():
    with pytest.raises(LLMError, match="azure-responses:m"):
        await Canned("chat", vendor="azure").body(LLMRequest([UserMessage((PDF,))]))


async def test_a_gateway_keeps_its_chat_completions_for_every_model():
    for vendor in (None, "openrouter"):
        canned = Canned("chat", model="openai/gpt-6-sol", vendor=vendor)
        assert "messages" in await canned.body(replace(HELLO, tools=(ADD,)))


@each_protocol
async def test_a_request_is_written_the_same_whatever_the_adapter_sent_before(protocol):
    options = {"prompt_caching": None, "vendor": "anthropic"} if protocol == "messages" else {}
    first = replace(HELLO, instructions="Be kind.\n\nBe brief.")
    with_tools = replace(first, tools=(ADD,))
    requests = [
        first,
        replace(first, messages=CONVERSATION[4:6]),
        replace(first, instructions="Be rude."),
        replace(first, state_instructions="Be brief."),
        replace(first, max_output_tokens=77),
        replace(first, config=LLMConfig(temperature=0.5)),
        with_tools,
        replace(with_tools, must_call=True),
        replace(with_tools, output=SUM),
        replace(with_tools, output=FIND),
        replace(with_tools, output=FIND, phrases=Phrases(output_tool="finish")),
    ]
    used = Canned(protocol, **options)
    for request in requests * 2:
        assert await used.body(request) == await Canned(protocol, **options).body(request)
    await streamed(used.llm, first)
    assert used.requests[-1].json["stream"] is True


async def test_a_change_to_extra_body_reaches_the_next_request():
    canned, extra = Canned("chat"), {}
    request = replace(HELLO, config=LLMConfig(extra_body=extra))
    assert "user" not in await canned.body(request)
    for user in ("ann", "bob"):
        extra["user"] = user
        assert (await canned.body(request))["user"] == user
