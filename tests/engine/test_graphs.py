"""Graphs, `Parallel` and `Map`."""

import gc

import pytest

from haltwise import (
    DONE,
    ERROR,
    OK,
    Agent,
    Answer,
    BudgetConfig,
    BudgetExceeded,
    CallbackError,
    Graph,
    HumanInput,
    Image,
    LLMError,
    MachineEndEvent,
    MachineStartEvent,
    Map,
    MaxTurnsExceeded,
    Node,
    NodeEndEvent,
    NodeError,
    NodeStartEvent,
    OutcomeUnknown,
    Parallel,
    Price,
    Reject,
    Row,
    Runner,
    Swarm,
    ToolResult,
    TransitionEvent,
)
from haltwise.testing import call
from tests.engine.kit import act, agent, always, assert_valid, chain, kinds, node, tool

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]


async def double(n):
    return n * 2


def looping(after=0):
    return Agent("a", llm=always(call("t"), after), tools=[tool("t")])


def rescued(first, **options):
    rows = [Row("n", OK, DONE), Row("n", ERROR, "rescue", **options), Row("rescue", OK, DONE)]
    return Graph("g", nodes={"n": first, "rescue": node("Rescued.")}, table=rows)


async def test_each_node_gets_the_last_ones_output_and_the_last_gives_the_graphs(go):
    reader = agent("Read.")
    graph = chain(a=double, b=chain(inner=double), c=reader, d=Swarm("s", members=[agent("End.")]))
    result = await go(graph, 2)
    assert result.outputs == {"a": 4, "b": 8, "c": "Read.", "d": "End."}
    assert (result.final_output, result.state, result.last_agent.name) == ("End.", "d", "a")
    assert reader.llm.requests[0].messages[0].text == "8"


async def test_a_graphs_history_is_its_prompt_and_answer_and_media_reach_its_entry(go):
    looking, image = agent("A cat."), Image(url="https://example.com/a.png")
    result = await go(chain(n=looking), ["Look.", image])
    assert looking.llm.requests[0].messages[0].content[1] == image
    assert [message.text for message in result.to_input_list()] == ["Look.", "A cat."]


async def test_a_node_can_map_its_input_from_earlier_outputs(go):
    async def look(ctx, value):
        return value, ctx.state, dict(ctx.outputs), ctx.context

    last = Node(look, input=lambda ctx: ctx.outputs["a"])
    result = await go(chain(a=double, b=double, c=last), 1, context="mine")
    assert result.final_output == (2, "c", {"a": 2, "b": 4}, "mine")


async def test_a_tool_under_a_graph_sees_its_outputs(go):
    async def look(ctx):
        return dict(ctx.outputs)

    result = await go(chain(a=double, b=agent(call(look), "Done.", tools=[look])), 1)
    assert result.new_items[1].output == {"a": 2}


@pytest.mark.parametrize("inside", [False, True])
async def test_an_input_function_that_raises_is_an_error_that_names_the_node(go, inside):
    broken = Node(double, input=lambda ctx: ctx.outputs["missing"])
    result = await go(
        chain(n=Parallel(a=node(after=1), odd=broken)) if inside else chain(odd=broken)
    )
    assert kinds(result) == [CallbackError]
    assert "odd" in str(result.error)


@pytest.mark.parametrize(
    "value", [object(), [ToolResult("1", "Orphan.")]], ids=["object", "orphan"]
)
async def test_an_input_that_no_model_can_be_sent_fails_the_node(go, value):
    result = await go(chain(a=node(value), b=agent("Hi.")))
    assert (kinds(result), result.error.node) == ([NodeError], "b")


@pytest.mark.parametrize(
    ("passes_at", "drafts", "ending"), [(1, 1, "publish"), (3, 3, "publish"), (4, 3, "escalate")]
)
async def test_a_loop_goes_round_up_to_its_limit_and_then_the_next_row_wins(
    go, passes_at, drafts, ending
):
    writer = agent("Draft.")
    graph = Graph(
        "review",
        nodes={"draft": writer, "publish": node(), "escalate": node()},
        table=[
            Row("draft", OK, "publish", when=lambda ctx, _: ctx.usage.turns >= passes_at),
            Row("draft", OK, "draft", limit=2),
            Row("draft", OK, "escalate"),
            Row("publish", OK, DONE),
            Row("escalate", OK, DONE),
        ],
    )
    result = await go(graph)
    assert (result.state, result.usage_by["draft"].turns) == (ending, drafts)
    assert [len(request.messages) for request in writer.llm.requests] == [1] * drafts


async def test_each_visit_to_a_nested_graph_has_its_limits_afresh(go):
    def twice(part):
        rows = [Row("n", OK, "n", limit=1), Row("n", OK, DONE)]
        return Graph("g", nodes={"n": part}, table=rows)

    assert (await go(twice(twice(double)), 1)).final_output == 16


async def test_max_steps_bounds_a_cycle_with_no_limit(go):
    rows, ran = [Row("n", OK, DONE, when=lambda _: False), Row("n", OK, "n")], []
    result = await go(Graph("g", nodes={"n": node(log=ran)}, table=rows, max_steps=5))
    assert (result.error.budget, len(ran)) == ("max_steps", 5)


async def test_no_matching_row_is_an_error(go):
    result = await go(Graph("g", nodes={"n": node()}, table=[Row("n", OK, DONE, when=lambda _: 0)]))
    assert (kinds(result), result.final_output, result.error.node) == ([NodeError], None, "n")


async def test_a_retry_is_an_error_row_with_a_limit_and_a_delay(go):
    ran = []
    rows = [Row("n", OK, DONE), Row("n", ERROR, "n", limit=2, delay=5)]
    graph = Graph("g", nodes={"n": node(KeyError(), log=ran)}, table=rows)
    result = await go(graph, "In.")
    assert (ran, go.seconds, kinds(result)) == (["In."] * 3, 10, [NodeError] * 3)
    result = await go(graph, budget=BudgetConfig(time_budget=7))
    assert (BudgetExceeded in kinds(result), go.seconds) == (True, 5)


async def test_a_delay_ends_when_the_run_is_stopping(go):
    ran = []
    rows = [Row("n", OK, DONE), Row("n", ERROR, "n", limit=1, delay=500)]
    waiting = Graph("g", nodes={"n": node(KeyError(), log=ran)}, table=rows)
    await go(chain(fan=Parallel(a=waiting, b=node(OSError(), 1))))
    assert (len(ran), go.seconds) == (1, 1)


async def test_an_error_row_gets_the_error_and_so_does_the_next_node(go):
    async def explain(ctx, value):
        return ctx.error.kind, value

    rows = [
        Row("n", OK, DONE),
        Row("n", ERROR, "x", when=lambda e: e.retryable),
        Row("x", OK, DONE),
    ]
    for kind, output in [("server", ("server", "Go.")), ("auth", None)]:
        nodes = {"n": agent(LLMError("down", kind=kind)), "x": explain}
        result = await go(Graph("g", nodes=nodes, table=rows))
        assert (result.final_output, kinds(result)) == (output, [LLMError])


async def test_a_when_that_raises_on_an_error_keeps_that_error_too(go):
    result = await go(rescued(node(KeyError()), when=lambda error: 1 / 0))
    assert set(kinds(result)) == {NodeError, CallbackError}


@pytest.mark.parametrize(
    ("first", "error"),
    [
        (looping(), MaxTurnsExceeded),
        (Node(looping(), max_turns=2), MaxTurnsExceeded),
        (Node(looping(), budget=BudgetConfig(token_budget=1)), BudgetExceeded),
        (Node(looping(None), timeout=2), BudgetExceeded),
        (Node(node(after=None), timeout=2), BudgetExceeded),
        (Node(Parallel(a=looping(), b=looping()), max_turns=3), MaxTurnsExceeded),
        (Node(chain(n=looping(1)), timeout=2), BudgetExceeded),
    ],
)
async def test_an_error_row_can_take_a_nodes_own_limit(go, first, error):
    result = await go(rescued(first))
    assert (result.final_output, set(kinds(result))) == ("Rescued.", {error})


@pytest.mark.parametrize(
    "budget",
    [BudgetConfig(turn_budget=2), BudgetConfig(token_budget=1), BudgetConfig(time_budget=2.5)],
)
@pytest.mark.parametrize("catcher", ["row", "collect", "row over an equal limit"])
async def test_nothing_inside_a_run_can_take_the_runs_budget(go, budget, catcher):
    graph = {
        "row": rescued(looping(1)),
        "collect": chain(n=Parallel(a=looping(1), on_error="collect")),
        "row over an equal limit": rescued(Node(looping(1), budget=budget)),
    }[catcher]
    result = await go(graph, budget=budget)
    assert (result.status, set(kinds(result)), result.state) == ("failed", {BudgetExceeded}, "n")


async def test_a_payment_that_a_nodes_timeout_cuts_off_is_not_retried(go):
    ran = []
    paying = Node(agent(call("pay"), tools=[tool("pay", after=None, log=ran)]), timeout=2)
    rows = [Row("n", OK, DONE), Row("n", ERROR, "n", limit=3)]
    result = await go(Graph("g", nodes={"n": paying}, table=rows))
    assert (type(result.error), ran) == (OutcomeUnknown, ["pay"])


async def test_a_nodes_timeout_ends_with_its_visit(go):
    result = await go(chain(a=Node(node(after=1), timeout=2), b=node("Slow.", 10)))
    assert (result.final_output, go.seconds) == ("Slow.", 11)


async def test_parallel_gives_its_input_to_each_branch_and_a_dict_in_order(go):
    fan = Parallel(slow=node("Slow.", 3), talk=Agent("a", llm=always("Hi.", 2)), twice=double)
    result = await go(chain(n=fan), 4)
    assert list(result.final_output.items()) == [("slow", "Slow."), ("talk", "Hi."), ("twice", 8)]
    assert go.seconds == 3


async def test_one_failed_branch_fails_the_graph_and_the_join_never_fires(go):
    after = []
    fan = Parallel(good=agent("Hi."), bad=node(KeyError(), 1), late=node(after=2))
    result = await go(chain(n=fan, then=node(log=after)))
    assert (result.status, result.final_output, after) == ("failed", None, [])
    assert (result.error.node, [item.text for item in result.new_items]) == ("bad", ["Hi."])


async def test_collected_failures_are_values_and_a_model_sees_only_their_type(go):
    reader = agent("Read.")
    fan = Parallel(good=node(), bad=node(KeyError("SECRET")), on_error="collect")
    result = await go(chain(n=fan, then=reader))
    assert (result.status, result.outputs["n"]) == (
        "completed",
        {"good": "ok", "bad": result.errors[0]},
    )
    assert reader.llm.requests[0].messages[0].text == '{"good":"ok","bad":{"error":"NodeError"}}'


async def test_a_map_over_no_items_gives_an_empty_list_once(go):
    after = []
    result = await go(chain(n=Map(double, max_items=3), then=node(log=after)), [])
    assert (result.status, after) == ("completed", [[]])


@pytest.mark.parametrize(("at_once", "seconds"), [(10**20, 3), (16, 3), (2, 3), (1, 6)])
async def test_a_map_keeps_the_order_of_its_items_within_its_concurrency(go, at_once, seconds):
    async def wait(n):
        return await act(n, n)

    result = await go(chain(n=Map(wait, max_items=3, max_concurrency=at_once)), [3, 2, 1])
    assert (result.final_output, go.seconds) == ([3, 2, 1], seconds)


@pytest.mark.parametrize(("items", "cause"), [([1, 2, 3], "max_items=2"), ("ab", "takes a list")])
async def test_a_map_refuses_too_many_items_or_no_list_before_any_starts(go, items, cause):
    ran = []
    result = await go(chain(n=Map(node(log=ran), max_items=2)), items)
    assert (kinds(result), cause in str(result.error), ran) == ([NodeError], True, [])


async def test_a_map_starts_no_more_items_after_a_failure(go):
    ran = []
    await go(chain(n=Map(node(KeyError(), 1, ran), max_items=9, max_concurrency=2)), list(range(9)))
    assert sorted(ran) == [0, 1]


async def test_a_large_map_holds_live_machines_only_up_to_its_concurrency():
    live = most = 0

    def count(event):
        nonlocal live, most
        live += isinstance(event, MachineStartEvent) - isinstance(event, MachineEndEvent)
        most = max(most, live)

    graph = chain(n=Map(chain(n=double), max_items=2000, max_concurrency=4))
    result = await Runner.arun_graph(graph, list(range(2000)), on_event=count)
    assert (result.final_output, most) == (list(range(0, 4000, 2)), 2 + 4)


def test_a_map_lets_go_of_each_items_machines():
    async def census(item):
        gc.collect()
        return sum(type(each).__name__.endswith("Machine") for each in gc.get_objects())

    each = Node(Map(chain(n=agent("Hi.")), max_items=200), input=lambda: [1] * 200)
    outputs = Runner.run_graph(chain(before=census, n=each, after=census), None).outputs
    assert outputs["after"] - outputs["before"] < 20


async def test_events_carry_the_path_of_their_machine(go):
    await go(chain("top", n=Parallel(left=Map(agent("Hi."), max_items=1))), ["x"])
    paths = [("top",), ("top", "n"), ("top", "n", "left"), ("top", "n", "left", "0")]
    assert [event.path for event in go.of(MachineStartEvent)] == paths
    assert [(*event.path, event.node) for event in go.of(NodeStartEvent)] == paths[1:]
    assert [event.output for event in go.of(NodeEndEvent)] == ["Hi.", ["Hi."], {"left": ["Hi."]}]
    own = [event.to for event in go.of(TransitionEvent) if event.path == ("top",)]
    assert own == ["n", "guardrail_out", "done"]


async def test_usage_and_cost_are_given_for_each_node(go):
    priced = Agent("a", llm=always("Hi.", price=Price(1, 2)))
    result = await go(chain(one=priced, two=Parallel(a=priced, b=priced)))
    by_node = {name: (u.total_tokens, str(u.cost)) for name, u in result.usage_by.items()}
    assert by_node == {"one": (15, "0.00002"), "two": (30, "0.00004")}
    assert_valid(result.to_input_list())


async def test_graphs_nest_as_deeply_as_they_can_be_built(go):
    deep = node(after=None)
    for _ in range(50):
        deep = chain(n=deep)
    assert kinds(await go(deep, budget=BudgetConfig(time_budget=1))) == [BudgetExceeded]


async def test_a_human_input_node_gives_the_answer_or_fails(go):
    graph = chain(ask=HumanInput(lambda n: f"Is it {n}?", output_type=int), then=double)
    for decision, output in [(Answer(4), 8), (Reject("No."), None)]:
        paused = await go(graph, 3)
        (asked,) = paused.interrupts
        result = await Runner.aresume(paused, answers={asked.id: decision}, raise_on_error=False)
        assert (asked.question, result.final_output) == ("Is it 3?", output)
