"""No tool, handoff or text gets ahead of a verdict, and what is blocked is kept nowhere."""

import anyio
import pytest

from haltwise import (
    DONE,
    ERROR,
    OK,
    REPLY,
    Agent,
    Graph,
    Guardrail,
    GuardrailError,
    Handoff,
    Image,
    InputGuardrailTripwireTriggered,
    Map,
    MemberTurns,
    Node,
    OutputGuardrailTripwireTriggered,
    Parallel,
    Row,
    RunItemEvent,
    Runner,
    State,
    Swarm,
    ToolGuardrailTripwireTriggered,
    ToolUse,
    UsageError,
    Verdict,
    failed,
    function_tool,
)
from haltwise.testing import call
from tests.engine.kit import (
    Chunks,
    agent,
    allows,
    always,
    assert_valid,
    chain,
    everything_in,
    guard,
    kinds,
    node,
    statuses,
    tool,
    trips,
)

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]

BROKEN = {
    "raises": guard(KeyError("SECRET")),
    "hangs": allows(None),
    "returns None": guard(None),
    "returns True": guard(True),
}


@pytest.mark.parametrize("how", BROKEN)
@pytest.mark.parametrize("side", ["input_guardrails", "output_guardrails"])
@pytest.mark.parametrize("owner", ["agent", "tool", "graph", "swarm"])
async def test_a_guardrail_that_gives_no_verdict_blocks(go, how, side, owner):
    options = {side: [BROKEN[how]]}
    target = {
        "agent": agent("SECRET", **options),
        "tool": agent(call("t"), "Done.", tools=[tool("t", "SECRET", **options)]),
        "graph": chain(n=agent("SECRET"), options=options),
        "swarm": Swarm("s", members=[agent("SECRET")], **options),
    }[owner]
    result = await go(target)
    assert (kinds(result), result.final_output) == ([GuardrailError], None)
    assert go.seconds == (30 if how == "hangs" else 0)
    assert "SECRET" not in everything_in(result) + repr(go.events)
    assert_valid(result.to_input_list())


async def test_a_guardrails_timeout_can_be_set(go):
    result = await go(agent("Hi.", input_guardrails=[allows(3, timeout=2, name="slow")]))
    assert (result.error.guardrail, go.seconds) == ("slow", 2)
    assert "timeout of 2 s" in str(result.error)


@pytest.mark.parametrize("waits", [False, True])
async def test_a_guardrails_timeout_ends_with_it(go, waits):
    async def quick(prompt):
        if waits:
            await anyio.sleep(1)
        return Verdict.allow()

    guardrails, slow = [Guardrail(quick, timeout=2)], tool("slow", after=5)
    result = await go(agent(call("slow"), "Hi.", tools=[slow], input_guardrails=guardrails))
    assert (result.final_output, statuses(result)) == ("Hi.", ["ok"])


async def test_input_guardrails_finish_before_the_first_request(go):
    blocked = agent("Hi.", input_guardrails=[trips(5), allows(run_in_parallel=True)])
    result = await go(blocked)
    assert (result.error.reason, blocked.llm.requests) == ("no", [])


async def test_only_the_first_request_overlaps_a_parallel_guardrail(go):
    slow = allows(5, run_in_parallel=True)
    guarded = Agent("a", llm=always("Hi there.", 3), input_guardrails=[slow])
    assert ((await go(guarded)).final_output, go.seconds) == ("Hi there.", 5)
    assert go.text == "Hi there." * go.streamed
    acting = agent(call("t"), "Done.", tools=[tool("t", after=1)], input_guardrails=[slow])
    assert ((await go(acting)).final_output, go.seconds) == ("Done.", 6)


async def test_text_flows_on_once_a_parallel_guardrail_has_passed(go):
    llm = Chunks(["a", "b", "c", "d"], gap=2)
    result = await go(Agent("a", llm=llm, input_guardrails=[allows(5, run_in_parallel=True)]))
    assert (result.final_output, go.text) == ("abcd", "abcd" * go.streamed)


async def test_a_handoff_waits_for_a_parallel_guardrail(go):
    hooked, other = [], agent("Hi.", name="b")
    way = Handoff(other, on_handoff=node(log=hooked))
    slow = trips(5, run_in_parallel=True)
    await go(agent(call("transfer_to_b"), handoffs=[way], input_guardrails=[slow]))
    assert (hooked, other.llm.requests) == ([], [])


@pytest.mark.parametrize("model_takes", [0, None])
async def test_chunks_that_arrive_before_a_parallel_trip_are_never_seen(go, model_takes):
    llm = Chunks(["SECRET"] * 3, gap=1, after=model_takes)
    result = await go(Agent("a", llm=llm, input_guardrails=[trips(5, run_in_parallel=True)]))
    assert (llm.sent, kinds(result)) == (3, [InputGuardrailTripwireTriggered])
    assert "SECRET" not in repr(go.events) + everything_in(result)


async def test_a_hanging_request_is_closed_before_the_trip_is_raised(go):
    llm = Chunks([], after=None)
    guarded = Agent("a", llm=llm, input_guardrails=[trips(5, run_in_parallel=True)])
    with pytest.raises(InputGuardrailTripwireTriggered):
        await go(guarded, raise_on_error=True)
    assert (llm.requests, llm.open, go.seconds) == (1, 0, 5)


def answering(how, **options):
    """Something whose final output is SECRET."""
    talker = agent("SECRET")
    ends = {"states": [State("s", tools=[tool("t", "SECRET")])], "table": [Row("s", "t", DONE)]}
    nests = {"states": [State("s", tools=[talker.as_tool()])], "table": [Row("s", "a", DONE)]}
    other = Agent("b", llm=always("SECRET"))
    pair = {"members": [agent("First.", name="x"), talker], "policy": "round_robin"}
    return {
        "a reply": lambda: agent("SECRET", **options),
        "a tool's result": lambda: agent(call("t"), **ends, **options),
        "a nested agent": lambda: agent(call("a", input="x"), name="b", **nests, **options),
        "a handoff's target": lambda: agent(call("transfer_to_b"), handoffs=[other], **options),
        "an agent node": lambda: chain(n=talker, options=options),
        "a function node": lambda: chain(n=node("SECRET"), options=options),
        "a nested graph": lambda: chain(n=chain(m=talker), options=options),
        "a branch": lambda: chain(n=Parallel(a=talker, b=node()), options=options),
        "a member": lambda: Swarm("s", **pair, until=MemberTurns(2), **options),
        "a member's tool": lambda: Swarm("s", members=[agent(call("t"), **ends)], **options),
        "a graph's swarm": lambda: chain(n=Swarm("s", members=[talker]), options=options),
    }[how]()


SOURCES = [
    "a reply",
    "a tool's result",
    "a nested agent",
    "a handoff's target",
    "an agent node",
    "a function node",
    "a nested graph",
    "a branch",
    "a member",
    "a member's tool",
    "a graph's swarm",
]


@pytest.mark.parametrize("how", SOURCES)
async def test_a_blocked_answer_is_in_no_event_or_result(go, how):
    seen = []
    result = await go(answering(how, output_guardrails=[trips(1, log=seen)]))
    assert kinds(result) == [OutputGuardrailTripwireTriggered]
    assert "SECRET" in repr(seen)
    assert "SECRET" not in everything_in(result)
    assert "SECRET" not in repr(go.events)
    assert_valid(result.to_input_list())


@pytest.mark.parametrize("how", SOURCES)
async def test_an_answer_that_passes_is_streamed_once(go, how):
    result = await go(answering(how, output_guardrails=[allows(1)]))
    assert "SECRET" in repr(result.final_output)
    assert go.text.count("SECRET") == go.streamed


async def test_a_blocked_answer_is_not_left_in_a_node_that_passed_it_on_unseen(go):
    async def ask(value):
        return (await Runner.arun(agent("SECRET"), value)).final_output

    result = await go(chain(n=ask, options={"output_guardrails": [trips()]}))
    assert "SECRET" not in everything_in(result) + repr(go.events)


async def test_text_beside_calls_is_not_streamed_under_output_guardrails(go):
    guarded = agent(["Aside.", call("t")], "Done.", tools=[tool("t")], output_guardrails=[allows()])
    await go(guarded)
    assert go.text == "Done." * go.streamed
    assert "Aside." not in repr(go.events)


async def test_holding_text_can_be_turned_off(go):
    eager = [allows(hold_text=False)]
    await go(agent(["Aside. ", call("t")], "Done.", tools=[tool("t")], output_guardrails=eager))
    assert go.text == "Aside. Done." * go.streamed


@pytest.mark.parametrize("owner", ["agent", "target", "graph", "node", "swarm", "member", "item"])
@pytest.mark.parametrize("parallel", [False, True])
async def test_a_blocked_prompt_is_in_no_event_or_result(go, owner, parallel):
    options = {"input_guardrails": [trips(1, run_in_parallel=parallel)]}
    guarded = Agent("b", llm=always("Hi."), **options)
    each = Node(Map(guarded, max_items=1), input=lambda ctx: ["SECRET"])
    target = {
        "agent": guarded,
        "target": agent(call("transfer_to_b"), handoffs=[guarded]),
        "graph": chain(n=agent("Hi."), options=options),
        "node": chain(n=guarded),
        "swarm": Swarm("s", members=[agent("Hi.")], **options),
        "member": Swarm("s", members=[agent(call("transfer_to_b")), guarded]),
        "item": chain(n=each),
    }[owner]
    result = await go(target, "SECRET")
    assert kinds(result) == [InputGuardrailTripwireTriggered]
    assert "SECRET" not in everything_in(result) + repr(go.events)
    assert_valid(result.to_input_list())


async def test_a_guardrail_gets_the_prompts_text_its_messages_and_the_context(go):
    seen = []

    async def look(ctx, prompt):
        seen.append((ctx.context, str(prompt), prompt.messages[0].content[1]))
        return Verdict.allow()

    image = Image(url="https://example.com/a.png")
    await go(agent("Hi.", input_guardrails=[look]), ["Look.", image], context="mine")
    assert seen == [("mine", "Look.", image)]


async def test_both_agents_guardrails_apply_and_each_sees_the_prompt_once(go):
    log = {name: [] for name in ("a in", "a out", "b in", "b out")}

    def watched(name):
        sides = {"input_guardrails": "in", "output_guardrails": "out"}
        return {key: [allows(log=log[f"{name} {side}"])] for key, side in sides.items()}

    script = [call("transfer_to_b"), call("transfer_to_a"), call("transfer_to_b"), "Done."]
    back = agent(*script, name="b", handoffs=[lambda: entry], **watched("b"))
    entry = agent(*script, handoffs=[back], **watched("a"))
    await go(entry, "Help.")
    assert log == {"a in": ["Help."], "a out": ["Done."], "b in": ["Help."], "b out": ["Done."]}


async def test_a_reply_that_a_row_takes_onward_is_not_put_to_output_guardrails(go):
    seen = []
    table = {"states": [State("draft"), State("final")], "table": [Row("draft", REPLY, "final")]}
    await go(agent("Draft.", "Final.", output_guardrails=[allows(log=seen)], **table))
    assert (seen, go.text) == (["Final."], "Final." * go.streamed)


async def test_a_tools_input_guardrail_sees_the_call_and_keeps_it_from_running(go):
    seen, ran = [], []
    guarded = tool("t", log=ran, input_guardrails=[trips(log=seen)], requires_approval=True)
    result = await go(agent(call("t", n=3), tools=[guarded]))
    assert (seen, ran, result.interrupts) == ([ToolUse("t", {"n": 3})], [], [])
    assert (kinds(result), statuses(result)) == ([ToolGuardrailTripwireTriggered], ["blocked"])


async def test_a_tools_guardrails_that_pass_change_nothing(go):
    guarded = tool("t", input_guardrails=[allows(1)], output_guardrails=[allows(1)])
    result = await go(agent(call("t"), "Done.", tools=[guarded]))
    assert (statuses(result), go.seconds) == (["ok"], 2)


@pytest.mark.parametrize("how", ["as_tool", "a run in the tool"])
async def test_what_a_tools_output_guardrail_blocks_was_not_streamed_from_its_agent(go, how):
    inner, options = agent("SECRET"), {"name": "t", "output_guardrails": [trips()]}

    async def ask(input: str):
        return (await Runner.arun(inner, input)).final_output

    nested = inner.as_tool(**options) if how == "as_tool" else function_tool(ask, **options)
    result = await go(agent(call("t", input="x"), name="b", tools=[nested]))
    assert kinds(result) == [ToolGuardrailTripwireTriggered]
    assert "SECRET" not in everything_in(result)
    assert "SECRET" not in repr(go.events)


async def test_a_tool_that_finishes_while_the_run_is_stopping_still_meets_its_guardrail(go):
    tools = [tool("bad", KeyError()), tool("t", "SECRET", 2, output_guardrails=[trips(1)])]
    result = await go(agent([call("t"), call("bad")], tools=tools))
    assert type(result.error) is ToolGuardrailTripwireTriggered
    assert "SECRET" not in everything_in(result)


@pytest.mark.parametrize("catcher", ["retries", "row", "except", "error row", "collect", "handler"])
@pytest.mark.parametrize("verdict", [trips(), guard(KeyError())], ids=["trip", "crash"])
async def test_nothing_catches_a_nested_guardrail(go, catcher, verdict):
    inner, after = agent("Hi.", input_guardrails=[verdict]), []

    async def swallow(input: str):
        try:
            await Runner.arun(inner, input)
        except Exception:
            return "Caught."

    def outer(nested, **options):
        return agent(call("a", input="x"), "Done.", name="b", tools=[nested], **options)

    rows = [Row("n", OK, DONE), Row("n", ERROR, "next"), Row("next", OK, DONE)]
    target = {
        "retries": outer(inner.as_tool(max_retries=3)),
        "row": outer(inner.as_tool(), states=[State("s")], table=[Row("s", failed("a"), DONE)]),
        "except": outer(function_tool(swallow, name="a")),
        "error row": Graph("g", nodes={"n": inner, "next": node(log=after)}, table=rows),
        "collect": chain(n=Parallel(a=inner, on_error="collect"), next=node(log=after)),
        "handler": outer(inner.as_tool()),
    }[catcher]
    result = await go(target, error_handlers={"tool_error": node("Sorry.")})
    assert kinds(result) in ([InputGuardrailTripwireTriggered], [GuardrailError])
    assert (result.status, after, result.usage.turns <= 1) == ("failed", [], True)


@pytest.mark.parametrize("how", ["run", "adapter"])
async def test_a_guardrail_that_reaches_a_model_blocks(go, how):
    judge = agent("Fine.")

    async def impure(prompt):
        await (Runner.arun(judge, prompt) if how == "run" else judge.llm.acomplete(None))
        return Verdict.allow()

    result = await go(agent("Hi.", input_guardrails=[Guardrail(impure)]))
    assert (kinds(result), judge.llm.requests) == ([GuardrailError], [])
    assert isinstance(result.error.__cause__, UsageError)
    assert "must be pure" in str(result.error.__cause__)


async def test_text_beside_a_call_does_not_carry_arguments_that_have_not_passed(go):
    save = tool("save", input_guardrails=[guard(Verdict.deny("No."))])
    result = await go(agent(["One moment.", call(save, n=98765)], "Sorry.", tools=[save]))
    assert result.new_items[0].text == "One moment."
    assert "98765" not in repr(go.of(RunItemEvent)) + repr(result.new_items)
