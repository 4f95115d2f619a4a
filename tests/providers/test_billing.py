"""Everything that a provider bills is on the ledger, and a ceiling that cannot hold is refused."""

from decimal import Decimal

import pytest

from haltwise import (
    DONE,
    OK,
    Agent,
    BudgetConfig,
    BudgetExceeded,
    FallbackLLM,
    Graph,
    LLMConfig,
    Node,
    Price,
    Row,
    Runner,
    State,
    TokenUsage,
    UsageError,
    check,
)
from haltwise.testing import ScriptedLLM
from tests.providers.canned import Canned, said

PLAIN = Price(4, 20)
COST, TOKENS = BudgetConfig(cost_budget=5), BudgetConfig(token_budget=100_000)
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CLAUDE = {"model": "claude-opus-5-6", "base_url": None}
WRITES = {
    "chat": {
        "prompt_tokens": 1000,
        "completion_tokens": 0,
        "prompt_tokens_details": {"cache_write_tokens": 1000},
    },
    "responses": {
        "input_tokens": 1000,
        "output_tokens": 0,
        "input_tokens_details": {"cache_write_tokens": 1000},
    },
    "messages": {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 1000},
}


def billing(protocol, usage, **options):
    whole = {"choices": [{"message": {"content": "Hi."}}]} if protocol == "chat" else said(protocol)
    return Canned(protocol, whole | {"usage": usage}, **options)


def run(llm, extra=None, budget=None):
    agent = Agent("a", llm=llm, llm_config=LLMConfig(extra_body=extra or {}))
    return Runner.run(agent, "Hello", budget=budget)


@pytest.mark.parametrize(
    ("protocol", "options", "extra", "per_million"),
    [
        ("messages", {"price": PLAIN, "prompt_caching": True}, {}, 5),
        ("messages", {"price": PLAIN}, {"cache_control": {"type": "ephemeral"}}, 5),
        ("messages", {"price": PLAIN, "prompt_caching": True}, HOUR, 8),
        ("messages", {"price": Price(4, 20, cache_write=7)}, HOUR, 7),
        ("messages", {"price": Price(1, 1, tiers=((500, PLAIN),)), "prompt_caching": True}, {}, 5),
        ("responses", {"price": PLAIN, "model": "gpt-6-sol"}, {}, 5),
        ("chat", {"price": PLAIN}, {}, 5),
    ],
)
def test_cache_writes_cost_what_providers_bill_for_them(protocol, options, extra, per_million):
    result = run(billing(protocol, WRITES[protocol], **options).llm, extra)
    assert result.usage.cost == Decimal(per_million) / 1000


def test_the_hours_cache_is_dearer_than_the_listed_one_and_marks_the_instructions_too():
    canned = billing("messages", WRITES["messages"], prompt_caching=True, **CLAUDE)
    agent = Agent("a", llm=canned.llm, instructions="Hm.", llm_config=LLMConfig(extra_body=HOUR))
    assert Runner.run(agent, "Hello").usage.cost == canned.llm.price.input * 2 / 1000
    assert canned.requests[0].json["system"][0]["cache_control"] == HOUR["cache_control"]


def test_a_model_that_writes_the_cache_reserves_at_the_rate_for_writes():
    assert Canned("messages", price=PLAIN, prompt_caching=True).llm.price.cache_write == 5
    assert Canned("responses", model="gpt-6-sol", price=PLAIN).llm.price.cache_write == 5
    assert Canned("messages", price=PLAIN).llm.price == PLAIN


def test_every_iteration_of_a_request_is_counted():
    last = {"input_tokens": 9, "output_tokens": 5, "cache_read_input_tokens": 100}
    compaction = {"input_tokens": 5000, "output_tokens": 300, "cache_creation_input_tokens": 40}
    (entry,) = run(billing("messages", last | {"iterations": [compaction, last]}).llm).ledger
    assert (entry.input_tokens, entry.output_tokens) == (5149, 305)
    assert (entry.cached_input_tokens, entry.cache_write_tokens) == (100, 40)


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": 45, "completion_tokens_details": {"reasoning_tokens": 40}},
        {"completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 40}},
        {"completion_tokens": 5, "total_tokens": 55},
    ],
    ids=["inside the completion", "beside it", "only in the total"],
)
def test_reasoning_is_counted_once_wherever_a_service_puts_it(usage):
    used = run(billing("chat", {"prompt_tokens": 10, **usage}).llm).usage
    assert (used.output_tokens, used.reasoning_tokens) == (45, 40)


@pytest.mark.parametrize("protocol", WRITES)
@pytest.mark.parametrize(
    ("vendor", "stated", "cost"),
    [
        ("openrouter", {"cost": 0.1}, "0.1"),
        (
            "openrouter",
            {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}},
            "0.3",
        ),
        ("openrouter", {"cost": 0, "is_byok": True}, "0.005"),
        ("openrouter", {"cost": -1}, "0.005"),
        ("openrouter", {"cost": True}, "0.005"),
        (None, {"cost": 0.1}, "0.005"),
    ],
)
def test_openrouters_own_cost_is_believed_where_it_is_whole(protocol, vendor, stated, cost):
    llm = billing(protocol, WRITES[protocol] | stated, vendor=vendor, price=PLAIN).llm
    assert run(llm).usage.cost == Decimal(cost)


def test_a_stated_cost_needs_no_price_and_must_be_an_amount():
    llm = ScriptedLLM(["Hi."], usage=TokenUsage(1, 1, cost=0.25), price=None)
    assert run(llm).usage.cost == Decimal("0.25")
    with pytest.raises(UsageError, match="cost"):
        TokenUsage(1, 1, cost=float("nan"))


@pytest.mark.parametrize("budget", [COST, TOKENS], ids=["cost", "tokens"])
@pytest.mark.parametrize(
    ("protocol", "model", "extra", "reason"),
    [
        ("chat", "grok-4.6", {}, "does not cover its reasoning"),
        ("chat", "x-ai/grok-9", {"reasoning_effort": "low"}, "does not cover its reasoning"),
        ("chat", "m", {"web_search_options": {}}, "web_search_options"),
        ("responses", "m", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("chat", "m", {"plugins": [{"id": "response-healing"}, {"id": "web"}]}, "'plugins' in"),
        ("chat", "m", {"plugins": [{"id": "file-parser"}]}, "plugins"),
        ("chat", "m", {"plugins": [{"id": "file-parser", "pdf": {"engine": "ocr"}}]}, "plugins"),
        ("chat", "m", {"plugins": ["web"]}, "plugins"),
        ("chat", "m", {"preset": "desk"}, "preset"),
        ("chat", "openai/gpt-4o:online", {}, "':online' in its name"),
        ("messages", "openai/gpt-oss-20b:free:online", {}, ":online"),
        ("chat", "openai/gpt-4o@preset/desk", {}, "@preset"),
        ("chat", "groq/compound-mini", {}, "compound"),
        ("responses", "o4-mini-deep-research", {}, "deep-research"),
        ("messages", "m", {"mcp_servers": [{}]}, "mcp_servers"),
        ("messages", "m", {"context_management": {"edits": [{"type": "compact_1"}]}}, "context_"),
    ],
)
def test_a_ceiling_that_cannot_hold_is_refused_unsent(protocol, model, extra, reason, budget):
    canned = Canned(protocol, model=model, price=PLAIN)
    with pytest.raises(UsageError, match=reason):
        run(canned.llm, extra, budget)
    assert canned.requests == []
    assert run(canned.llm, extra).final_output == "Hi."


@pytest.mark.parametrize(
    ("model", "extra"),
    [
        ("grok-4.20-non-reasoning", {}),
        ("m", {"plugins": [{"id": "response-healing"}, {"id": "web", "enabled": False}]}),
        ("m", {"plugins": [{"id": "file-parser", "pdf": {"engine": "native"}}]}),
        ("m", {"enable_search": False}),
        ("perplexity/sonar", {}),
        ("grok-4.3", {"reasoning_effort": "none"}),
        ("m", {"context_management": {"edits": [{"type": "clear_tool_uses_1"}]}}),
    ],
)
def test_a_ceiling_that_can_hold_is_not_refused(model, extra):
    assert run(Canned("chat", model=model, price=PLAIN).llm, extra, COST).final_output == "Hi."


@pytest.mark.parametrize("extra", [{"speed": "fast"}, {"service_tier": "priority"}, HOUR])
def test_a_setting_that_leaves_the_listed_price_needs_a_price_under_a_cost_ceiling(extra):
    listed = Canned("messages", **CLAUDE).llm
    with pytest.raises(UsageError, match=r"price=Price"):
        run(listed, extra, COST)
    given = Canned("messages", price=Price(8, 40, cache_write=16), **CLAUDE).llm
    assert run(listed, extra, TOKENS).final_output == run(given, extra, COST).final_output == "Hi."


@pytest.mark.parametrize(
    ("model", "extra", "reason"),
    [
        ("openai/gpt-4o-search-preview", {}, "per_request"),
        ("perplexity/sonar-pro", {}, "per_request"),
        ("m", {"modalities": ["text", "audio"]}, "modalities"),
        ("m", {"prompt_cache_options": {"ttl": "12h"}}, "prompt_cache_options"),
        ("m", {"service_tier": "ultrafast"}, "service_tier"),
    ],
)
def test_fees_and_rates_that_are_not_listed_stop_only_a_cost_ceiling(model, extra, reason):
    llm = Canned("chat", model=model).llm
    with pytest.raises(UsageError, match=reason):
        run(llm, extra, COST)
    assert run(llm, extra, TOKENS).final_output == "Hi."


def test_text_in_extra_body_is_reserved_for():
    canned = Canned("responses")
    with pytest.raises(BudgetExceeded):
        run(canned.llm, {"instructions": "é" * 50_000}, TOKENS)
    assert canned.requests == []


def test_it_is_refused_wherever_the_model_and_the_ceiling_stand():
    first, grok = ScriptedLLM(["Hi."]), Canned("chat", model="grok-4.6").llm
    inner = Agent("inner", llm=grok)
    with pytest.raises(UsageError, match=r"grok-4\.6"):
        run(FallbackLLM(first, grok), budget=TOKENS)
    with pytest.raises(UsageError, match=r"grok-4\.6"):
        Runner.run(Agent("a", llm=first, tools=[inner.as_tool(budget=TOKENS)]), "Hello")
    with pytest.raises(UsageError, match=r"grok-4\.6"):
        states = [State("one"), State("two", llm=grok)]
        Runner.run(Agent("a", llm=first, states=states), "Hello", budget=TOKENS)
    with pytest.raises(UsageError, match=r"grok-4\.6"):
        graph = Graph("g", nodes={"n": Node(inner, budget=TOKENS)}, table=[Row("n", OK, DONE)])
        Runner.run_graph(graph, "Hello")
    assert first.requests == []


def test_the_checker_gives_no_bound_where_the_cap_is_none():
    def bound(model):
        llm, config = Canned("chat", model=model, price=PLAIN).llm, LLMConfig(max_output_tokens=100)
        return check(Agent("a", llm=llm, llm_config=config), max_input_tokens=100).bound

    assert (bound("grok-4.6").tokens, bound("grok-4.6").cost) == (None, None)
    assert bound("gpt-4o").tokens == 10 * 200


def test_pro_mode_reserves_for_reading_its_input_several_times():
    llm = billing("responses", {"input_tokens": 4000, "output_tokens": 9}, model="gpt-6-sol").llm
    config = LLMConfig(max_output_tokens=16, extra_body={"reasoning": {"mode": "pro"}})
    assert Runner.run(Agent("a", llm=llm, llm_config=config), "Hello", budget=TOKENS).error is None


@pytest.mark.parametrize(
    ("model", "is_pro_mode"), [("openai/gpt-5.6-sol-pro", True), ("gpt-5.5-pro", False)]
)
def test_pro_mode_may_be_asked_for_by_a_models_name(model, is_pro_mode):
    agent = Agent("a", llm=Canned("chat", model=model).llm)
    result = Runner.run(agent, "Hi", budget=BudgetConfig(token_budget=3000), raise_on_error=False)
    assert isinstance(result.error, BudgetExceeded) == is_pro_mode


def test_pro_mode_reserves_as_much_where_a_chat_model_sends_its_tools_to_responses():
    def look() -> str: ...

    reply = said("responses") | {"usage": {"input_tokens": 4000, "output_tokens": 9}}
    canned = Canned("chat", reply, model="gpt-6-sol", vendor="openai")
    config = LLMConfig(max_output_tokens=16, extra_body={"reasoning": {"mode": "pro"}})
    agent = Agent("a", llm=canned.llm, llm_config=config, tools=[look])
    with pytest.raises(BudgetExceeded):
        Runner.run(agent, "Hello", budget=BudgetConfig(token_budget=3000))
    assert canned.requests == []
    assert Runner.run(agent, "Hello", budget=TOKENS).usage.input_tokens == 4000


def served_at(protocol, model, tier, **options):
    """A listed model whose reply to 1,000 tokens says that `tier` applied."""
    plain = {"input_tokens": 1000, "output_tokens": 0}
    usage = {"prompt_tokens": 1000, "completion_tokens": 0} if protocol == "chat" else plain
    canned = billing(protocol, usage | tier, model=model, base_url=None, **options)
    canned.reply |= tier
    return canned.llm


@pytest.mark.parametrize(
    ("protocol", "model", "tier", "multiple"),
    [
        ("chat", "gpt-6-sol", {"service_tier": "priority"}, 2),
        ("responses", "gpt-6-sol", {"service_tier": "priority"}, 2),
        ("responses", "gpt-6-sol", {"service_tier": "flex"}, Decimal("0.5")),
        ("responses", "gpt-6-sol", {"service_tier": "default"}, 1),
        ("responses", "gpt-6-sol", {"service_tier": ["odd"]}, 1),
        ("messages", "claude-opus-5-5", {"speed": "fast", "service_tier": "standard"}, 2),
    ],
)
def test_a_reply_is_charged_at_the_tier_that_it_names(protocol, model, tier, multiple):
    llm = served_at(protocol, model, tier)
    assert run(llm).usage.cost == llm.price.input * multiple / 1000
    assert run(served_at(protocol, model, tier, price=PLAIN)).usage.cost == Decimal("0.004")


def test_a_paused_turn_is_charged_and_is_no_answer():
    canned = Canned("messages", said("messages", "Searching.") | {"stop_reason": "pause_turn"})
    result = Runner.run(Agent("a", llm=canned.llm), "Hello", raise_on_error=False)
    assert (result.final_output, result.usage.total_tokens) == (None, 15)
    assert "extra_body" in str(result.error)


@pytest.mark.parametrize("protocol", ["chat", "messages"])
def test_a_gateways_zeros_do_not_make_a_request_free(protocol):
    zeros = dict.fromkeys(("input_tokens", "output_tokens", "prompt_tokens", "total_tokens"), 0)
    used = run(billing(protocol, zeros).llm).usage
    assert used.estimated and used.input_tokens > 0


def test_reasoning_beside_the_output_is_counted_on_responses_too():
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 55}
    used = run(billing("responses", usage).llm).usage
    assert (used.output_tokens, used.reasoning_tokens) == (45, 40)


def test_once_a_reply_names_a_dearer_tier_requests_are_reserved_at_it():
    llm = served_at("responses", "gpt-6-sol", {"service_tier": "priority"})
    budget = BudgetConfig(cost_budget=llm.price.cache_write * Decimal("0.0018"))
    assert run(served_at("responses", "gpt-6-sol", {}), budget=budget).error is None
    run(llm)
    assert llm.highest_price.input == 2 * llm.price.input
    with pytest.raises(BudgetExceeded, match="cannot pay for the next request"):
        run(llm, budget=budget)


def test_a_cheaper_tier_does_not_lower_a_reservation():
    llm = served_at("responses", "gpt-6-sol", {"service_tier": "flex"})
    run(llm)
    assert llm.highest_price == llm.price
