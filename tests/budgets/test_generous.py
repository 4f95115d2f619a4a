"""A generous budget changes no result, and a refusal says what to do."""

import pytest

from haltwise import (
    Agent,
    BudgetConfig,
    BudgetExceeded,
    Document,
    Image,
    LLMConfig,
    LLMError,
    Map,
    OutputTruncated,
    Runner,
    Text,
)
from tests.budgets.test_ceilings import PRICE, Meter, worker
from tests.engine.kit import always, chain, kinds
from tests.providers.canned import Canned, said
from tests.providers.server import failure

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]

RICH = BudgetConfig(cost_budget=100)


@pytest.mark.parametrize(("width", "output"), [(1, 100_000), (16, 100_000), (150, 6000)])
async def test_long_replies_are_whole_and_their_branches_concurrent(go, width, output):
    llm = Meter(output=output, loops=False)
    each = Map(worker(llm), max_items=width, max_concurrency=width)
    result = await go(chain(n=each), ["Go."] * width, budget=RICH)
    assert (result.status, go.seconds) == ("completed", 1)


async def test_requests_that_are_charged_in_full_leave_room_for_their_retries(go):
    dropping = worker(always(LLMError("dropped", kind="connection"), price=PRICE), num_retries=9)
    result = await go(dropping, budget=BudgetConfig(token_budget=100_000))
    assert (type(result.error), len(result.ledger)) == (LLMError, 10)


async def test_a_reply_is_cut_by_the_budget_only_if_that_set_its_cap(go):
    endless = worker(Meter(output=10**6))
    assert kinds(await go(endless, budget=RICH)) == [OutputTruncated]
    cut = await go(endless, budget=BudgetConfig(token_budget=40_600))
    assert kinds(cut) == [BudgetExceeded]
    assert "room for 10,000 tokens. Raise token_budget" in str(cut.error)


@pytest.mark.parametrize(
    ("model", "extra"),
    [
        ("claude-haiku-4-5", {}),
        ("claude-opus-5-6", {}),
        ("claude-haiku-4-5", {"thinking": {"type": "enabled", "budget_tokens": 20_000}}),
        ("claude-haiku-4-5", {"max_tokens": 30_000}),
    ],
)
async def test_claude_is_sent_the_same_request_as_with_no_budget(model, extra):
    canned = Canned("messages", model=model, price=PRICE)
    agent = Agent("a", llm=canned.llm, llm_config=LLMConfig(extra_body=extra))
    for budget in (None, RICH):
        await Runner.arun(agent, "Hello", budget=budget)
    assert canned.requests[0].json == canned.requests[1].json


@pytest.mark.parametrize(("model", "cap"), [("gpt-4o", 16_384), ("gpt-6-sol", 128_000)])
async def test_a_known_model_is_capped_at_its_own_limit(model, cap):
    canned = Canned("responses", model=model, price=PRICE)
    await Runner.arun(Agent("a", llm=canned.llm), "Hello", budget=RICH)
    assert canned.requests[0].json["max_output_tokens"] == cap


@pytest.mark.parametrize(
    "words",
    [
        "`max_tokens` must be less than or equal to `8192`",
        "This model's maximum context length is 9000 tokens. However, you requested more.",
    ],
)
async def test_a_cap_that_a_server_rejects_is_lowered_and_the_limit_remembered(words):
    def serve(request):
        return failure(400, words) if request.json["max_tokens"] > 8192 else said("chat")(request)

    canned = Canned("chat", serve, price=PRICE)
    for _ in range(2):
        result = await Runner.arun(Agent("a", llm=canned.llm), "Hello", budget=RICH)
        assert (result.final_output, len(result.ledger)) == ("Hi.", 1)
    caps = [each.json["max_tokens"] for each in canned.requests]
    assert caps == [128_000, 65_536, 32_768, 16_384, 8192, 8192]


@pytest.mark.parametrize("where", ["text", "instructions", "document"])
async def test_one_long_request_does_not_lower_the_cap_of_later_short_ones(where):
    def serve(request):
        fits = len(request.body) // 4 + request.json["max_tokens"] <= 33_000
        return said("chat")(request) if fits else failure(400, code="context_length_exceeded")

    canned, long = Canned("chat", serve, price=PRICE), "word " * 20_000
    first = Agent("a", llm=canned.llm, instructions=long if where == "instructions" else None)
    prompt = {"text": long, "document": [Document.from_bytes(long.encode(), "text/plain")]}
    await Runner.arun(first, prompt.get(where, "Hello"), budget=RICH)
    assert canned.requests[-1].json["max_tokens"] == 4096
    await Runner.arun(Agent("b", llm=canned.llm), "Hello", budget=RICH)
    assert canned.requests[-1].json["max_tokens"] == 32_768


@pytest.mark.parametrize(("words", "cap"), [("bad role", None), ("max_tokens is too high", 9000)])
async def test_other_rejections_and_the_users_own_cap_are_not_sent_again(words, cap):
    canned = Canned("chat", failure(400, words), price=PRICE)
    with pytest.raises(LLMError, match=words):
        await Runner.arun(worker(canned.llm, max_output_tokens=cap), "Hello", budget=RICH)
    assert len(canned.requests) == 1


@pytest.mark.parametrize(
    ("budget", "words"),
    [
        (
            BudgetConfig(token_budget=1500),
            "needs up to 616 tokens for 600 tokens of input and the shortest reply, with 500 left. "
            "Raise token_budget, or send less of the history",
        ),
        (BudgetConfig(cost_budget=0.001), "needs up to $0.00166 for 600 tokens"),
        (BudgetConfig(cost_budget=0.0000004), "with $0.0000004 left"),
        (BudgetConfig(cost_budget=0.006), "with $0.0005 left. Raise cost_budget"),
    ],
)
async def test_a_refusal_says_what_was_needed_and_what_was_left(go, budget, words):
    assert words in str((await go(worker(Meter()), budget=budget)).error)


@pytest.mark.parametrize(
    ("part", "advice"),
    [
        (Text("x" * 9000), "shorten the prompt"),
        (Image(url="https://example.com/a.png"), "smaller images"),
        (Document(url="https://example.com/a.pdf"), "inline as a sound, unencrypted PDF"),
    ],
)
async def test_a_refusal_names_what_made_the_request_large(go, part, advice):
    result = await go(worker(always("Hi.")), [part], budget=BudgetConfig(token_budget=5000))
    assert advice in str(result.error)
