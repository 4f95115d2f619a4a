"""A wrong call to `Runner` is refused before anything runs, and says what to change."""

from decimal import Decimal

import pytest

from haltwise import (
    OK,
    Agent,
    BudgetConfig,
    LLMConfig,
    Node,
    Row,
    Runner,
    Swarm,
    ToolResult,
    ToolSucceeded,
    UsageError,
    UserMessage,
)
from tests.engine.kit import agent, allows, chain, node, tool

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"max_turns": 0}, "max_turns must be a whole number of at least 1"),
        ({"max_turns": None}, "max_turns"),
        ({"max_turns": float("inf")}, "max_turns"),
        ({"budget": 0.05}, "BudgetConfig"),
        ({"budgit": None}, "Did you mean 'budget'"),
        ({"error_handlers": {"max_turn": print}}, "Did you mean 'max_turns'"),
        ({"error_handlers": {"input_guardrail": print}}, "no key"),
        ({"error_handlers": {"max_turns": "Sorry."}}, "must be a function"),
        ({"error_handlers": [print]}, "error_handlers"),
        ({"llm": 5}, "llm"),
        ({"llm": lambda own: "local"}, "llm"),
        ({"on_event": []}, "on_event takes a function"),
        ({"thread_id": "t"}, "needs a checkpointer"),
        ({"checkpointer": "threads.db"}, "takes a Checkpointer"),
        ({"prompt": None}, "A prompt is a string"),
        ({"prompt": [{"role": "user", "content": "Hi."}]}, "A prompt is a string"),
        ({"prompt": [UserMessage("Hi."), ToolResult("1", "Orphan.")]}, "No provider would accept"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_wrong_option_is_refused(go, options, says):
    talker = agent("Hi.")
    with pytest.raises(UsageError, match=says):
        await go(talker, **options)
    assert talker.llm.requests == []


async def test_a_prompt_may_be_a_list_of_strings(go):
    talker = agent("Hi.")
    await go(talker, ["One.", "Two."])
    assert talker.llm.requests[0].messages[0].text == "One.\nTwo."


def twins():
    return [agent(name=name, handoffs=[agent(name="twin")]) for name in "xy"]


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda: agent(handoffs=[Agent("b")]), "'b' has no model"),
        (lambda: agent(handoffs=[lambda: "b"]), "not an agent"),
        (lambda: agent(handoffs=twins()), "two agents named 'twin'"),
        (lambda: Swarm("s", members=twins()), "two agents named 'twin'"),
        (lambda: agent(tools=[tool("transfer_to_b")], handoffs=[lambda: agent(name="b")]), "two"),
        (lambda: Swarm("s", members=[agent()], until=ToolSucceeded("t")), "no member has 't'"),
    ],
)
async def test_what_only_the_whole_tree_shows_is_refused_before_the_first_request(go, build, says):
    with pytest.raises(UsageError, match=says):
        await go(build())
    assert go.events == []


async def test_each_form_takes_its_own_kind_of_target():
    with pytest.raises(UsageError, match="arun_graph a Graph"):
        await Runner.arun(chain(n=node()), "Go.")
    with pytest.raises(UsageError, match="no option 'max_turns'"):
        await Runner.arun_graph(chain(n=node()), "Go.", max_turns=3)


@pytest.mark.parametrize(
    "build",
    [
        lambda seconds: BudgetConfig(time_budget=seconds),
        lambda seconds: LLMConfig(timeout=seconds),
        lambda seconds: tool("t", timeout=seconds),
        lambda seconds: allows(timeout=seconds),
        lambda seconds: Node(node(), timeout=seconds),
        lambda seconds: Row("a", OK, "b", delay=seconds),
    ],
)
def test_seconds_that_no_clock_can_add_are_refused(build):
    with pytest.raises(UsageError, match="int or float"):
        build(Decimal(9))
