"""Keys that expire, headers, and adapters that cross to another process."""

import pickle
import threading
from functools import partial
from itertools import count

import httpx2
import pytest

from haltwise import (
    Agent,
    LLMConfig,
    LLMError,
    LocalLLM,
    OpenAIChat,
    Price,
    Runner,
    UsageError,
    function_tool,
)
from haltwise.providers.fallback import FallbackLLM
from haltwise.testing import ScriptedLLM
from tests.providers.canned import ADAPTERS, HELLO, HOME, Canned, said
from tests.providers.server import Server, chat, failure

pytestmark = pytest.mark.anyio
each_protocol = pytest.mark.parametrize("protocol", ADAPTERS)


def fixed_key():
    return "from-a-function"


@each_protocol
@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_key_function_is_asked_before_each_request(protocol, kind):
    numbers = count()

    def sync():
        assert threading.current_thread() is not threading.main_thread()
        return f"token-{next(numbers)}"

    async def waits():
        return f"token-{next(numbers)}"

    with Server(said(protocol)) as server:
        key = sync if kind == "sync" else waits
        llm = ADAPTERS[protocol]("m", base_url=server.origin, api_key=key)
        for _ in range(2):
            await llm.acomplete(HELLO)
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Bearer token-0", "Bearer token-1"]


async def test_azure_gets_a_key_in_its_own_header_and_a_token_as_a_bearer():
    for key, header in (("k", "api-key"), (fixed_key, "authorization")):
        canned = Canned("chat", vendor="azure", api_key=key)
        await canned.llm.acomplete(HELLO)
        assert canned.requests[0].headers.keys() & {"api-key", "authorization"} == {header}


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda: {}["secret"], "raised KeyError"),
        (lambda: b"secret", "returned a bytes"),
        (lambda: "secret\nx: y", "no header can carry"),
    ],
)
async def test_a_key_function_that_fails_is_an_unbilled_error_with_no_secret(function, problem):
    canned = Canned("chat", api_key=function)
    with pytest.raises(LLMError, match=problem) as caught:
        await canned.llm.acomplete(HELLO)
    assert (caught.value.kind, caught.value.billed, canned.requests) == ("auth", False, [])
    assert "secret" not in str(caught.value)


@each_protocol
async def test_headers_are_added_and_replace_the_adapters_own(protocol):
    with Server(said(protocol)) as server:
        headers = {"X-Team": "blue", "User-Agent": "desk"}
        await ADAPTERS[protocol]("m", base_url=server.origin, headers=headers).acomplete(HELLO)
    assert {"x-team": "blue", "user-agent": "desk"}.items() <= server.requests[0].headers.items()


@each_protocol
async def test_credentials_in_headers_need_no_key(protocol):
    canned = Canned(protocol, base_url=None, api_key="", headers={"Authorization": "Bearer mine"})
    await canned.llm.acomplete(HELLO)
    assert canned.requests[0].headers["authorization"] == "Bearer mine"


async def test_an_error_that_echoes_a_token_or_a_header_shows_neither():
    echo = failure(401, "Neither from-a-function nor gate-pass will do.")
    canned = Canned("chat", echo, api_key=fixed_key, headers={"x-gate": "Bearer gate-pass"})
    with pytest.raises(LLMError, match=r"Neither \[key\] nor \[key\] will do"):
        await canned.llm.acomplete(HELLO)


@pytest.mark.parametrize(
    "headers",
    [["secret"], {"x": "secret\r\ny: z"}, {"x: secret": ""}, {"x": 1}, {"Content-Length": "1"}],
)
def test_a_header_that_cannot_be_sent_is_refused_at_once_and_not_shown(headers):
    with pytest.raises(UsageError, match="header") as caught:
        OpenAIChat("m", headers=headers)
    assert "secret" not in str(caught.value)


@each_protocol
async def test_a_used_adapter_sends_the_same_after_pickling(protocol):
    with Server(said(protocol)) as server:
        options = {"api_key": fixed_key, "headers": {"x-team": "blue"}, "price": Price(1, 2)}
        llm = ADAPTERS[protocol]("m", base_url=server.origin, vendor=HOME[protocol], **options)
        await llm.acomplete(HELLO)
        copied, local = pickle.loads(pickle.dumps(FallbackLLM(llm, LocalLLM()))).candidates
        await copied.acomplete(HELLO)
    assert server.requests[0] == server.requests[1]
    assert (copied.price, local.name) == (llm.price, LocalLLM().name)


async def test_a_pickled_adapter_reads_the_environment_that_it_arrives_in(monkeypatch):
    with Server(chat("here")) as here, Server(chat("there")) as there:
        monkeypatch.setenv("OPENAI_API_KEY", "first-key")
        monkeypatch.setenv("OPENAI_BASE_URL", here.url)
        llm = OpenAIChat("m")
        await llm.acomplete(HELLO)
        pickled = pickle.dumps(llm)
        monkeypatch.setenv("OPENAI_BASE_URL", there.url)
        assert (await pickle.loads(pickled).acomplete(HELLO)).text == "there"
    assert b"first-key" not in pickled


async def test_a_key_that_changes_in_the_environment_goes_with_the_next_request(monkeypatch):
    with Server(chat("Hi.")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        llm = OpenAIChat("m")
        for key in ("first", "first", "second"):
            monkeypatch.setenv("OPENAI_API_KEY", key)
            await llm.acomplete(HELLO)
            assert server.requests[-1].headers["authorization"] == f"Bearer {key}"


def test_an_adapter_with_a_client_says_why_it_cannot_be_pickled():
    with pytest.raises(UsageError, match="http_client"):
        pickle.dumps(OpenAIChat("m", http_client=httpx2.AsyncClient()))


class Shop:
    def __init__(self, api_key=None):
        self._api_key = api_key

    def sign_in(self, password: str, token: str = "") -> str:
        return "in"


KEYED = {
    "key": {"llm": OpenAIChat("m", api_key="made-up")},
    "key function": {"llm": OpenAIChat("m", api_key=partial(str, "made-up"))},
    "header": {"llm": OpenAIChat("m", headers={"x-gate": "made-up"})},
    "fallback": {"llm": FallbackLLM("local", OpenAIChat("m", api_key="made-up"))},
    "handoff": {"handoffs": [Agent("b", llm=OpenAIChat("m", api_key="made-up"))]},
    "nested": {"tools": [Agent("b", llm=OpenAIChat("m", api_key="made-up")).as_tool()]},
    "body": {"llm_config": LLMConfig(extra_body={"to": [{"authorization_token": "made-up"}]})},
    "a tool's object": {"tools": [function_tool(Shop("made-up").sign_in)]},
}


@pytest.mark.parametrize("options", KEYED.values(), ids=KEYED)
def test_a_key_goes_with_a_pickled_agent_and_never_with_its_result(options):
    agent = Agent("a", **options)
    pickled = pickle.dumps(Runner.run(agent, "Hello", llm=ScriptedLLM(["Hi."])))
    assert b"made-up" in pickle.dumps(agent) and b"made-up" not in pickled
    assert pickle.loads(pickled).last_agent.name == "a"


def test_a_result_keeps_an_agent_that_holds_no_key():
    agent = Agent("a", llm=OpenAIChat("m"), tools=[function_tool(Shop().sign_in)])
    result = pickle.loads(pickle.dumps(Runner.run(agent, "Hello", llm=ScriptedLLM(["Hi."]))))
    assert (result.last_agent.llm.name, len(result.last_agent.tools)) == ("m", 1)
