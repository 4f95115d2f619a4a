"""`Node(remember=True)`."""

import pytest

from haltwise import (
    DONE,
    OK,
    Agent,
    Graph,
    Map,
    Node,
    Parallel,
    Row,
    State,
    Swarm,
    UsageError,
    UserMessage,
    function_tool,
)
from haltwise.providers.phrases import PHRASES
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import agent, chain, tool
from tests.engine.stores import thread
from tests.engine.test_summaries import no_secrets, sent

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]


def counter(name="c", **options):
    """It answers with all that it has been sent."""

    def reply(request):
        return "=" + "+".join(m.text for m in request.messages if isinstance(m, UserMessage))

    return Agent(name, llm=ScriptedLLM(reply), **options)


@pytest.mark.parametrize(
    "place",
    [
        lambda n: n,
        lambda n: chain("inner", c=n),
        lambda n: chain("inner", fan=Parallel(c=n), pick=lambda outputs: outputs["c"]),
    ],
)
@pytest.mark.parametrize("kind", [lambda a: a, lambda a: Swarm("s", members=[a])])
async def test_a_node_keeps_its_history_across_prompts_only_if_it_remembers(go, place, kind):
    for remember, last in ((True, "=a+b+c"), (False, "=c")):
        saved, graph = thread(), chain(c=place(Node(kind(counter()), remember=remember)))
        assert [(await go(graph, each, **saved)).final_output for each in "abc"][-1] == last


async def test_it_keeps_it_across_visits_and_while_other_prompts_pass_it_by(go):
    async def route(message: str) -> str:
        return message

    graph = Graph(
        "g",
        nodes={
            "route": route,
            "c": Node(counter(), remember=True, input=lambda c: c.outputs["route"]),
        },
        table=[
            Row("route", OK, DONE, when=lambda message: message == "skip"),
            Row("route", OK, "c"),
            Row("c", OK, "c", limit=1),
            Row("c", OK, DONE),
        ],
    )
    saved = thread()
    said = [(await go(graph, each, **saved)).final_output for each in ("a", "skip", "b")]
    assert said == ["=a+a", "skip", "=a+a+b+b"]
    assert (await go(graph, "c")).final_output == "=c+c"


def verifying(log=None):
    verify, pay = tool("verify"), tool("pay", log=log, requires_approval=True)
    calls = {"Verify.": call(verify), "Pay.": call(pay)}
    llm = ScriptedLLM(lambda request: calls.get(request.messages[-1].text, request.state))
    states = [State("new", tools=[verify]), State("known", tools=[pay])]
    return Agent("desk", llm=llm, states=states, table=[Row("new", verify, "known")])


async def test_it_keeps_its_state_and_its_active_agent(go):
    saved, desk = thread(), verifying()
    graph = chain(a=Node(agent(call("transfer_to_desk"), handoffs=[desk]), remember=True))
    said = [(await go(graph, each, **saved)).final_output for each in ("Hi.", "Verify.", "Hi.")]
    assert said == ["new", "known", "known"]


async def test_abandoning_keeps_its_state_and_a_history_that_a_provider_takes(go):
    saved, desk = thread(), verifying(log := [])
    graph = chain(desk=Node(desk, remember=True))
    await go(graph, "Verify.", **saved)
    await go(graph, "Pay.", **saved)
    await saved["checkpointer"].abandon("t")
    assert ((await go(graph, "Hi.", **saved)).final_output, log) == ("known", [])
    assert sent(desk).endswith("Pay.\n\nNot run.\nHi.")


async def test_after_abandoning_no_node_is_sent_the_result_of_anothers_call(go):
    numbers, calls = iter("12"), [call("pay"), call("number")]

    @function_tool
    async def number():
        return f"Number {next(numbers)}."

    model = ScriptedLLM(lambda request: calls if len(request.messages) == 1 else "Bye.")
    desk = Agent("desk", llm=model, tools=[tool("pay", requires_approval=True), number])
    both = Parallel(a=Node(desk, remember=True), b=Node(desk, remember=True))
    saved, graph = thread(), chain(both=both)
    assert (await go(graph, **saved)).status == "paused"
    await saved["checkpointer"].abandon("t")
    assert (await go(graph, **saved)).status == "completed"
    told = [[each.text for each in request.messages[2:4]] for request in model.requests[2:]]
    assert told == [[PHRASES.not_run, PHRASES.unknown]] * 2


@pytest.mark.parametrize("side", ["input_guardrails", "output_guardrails"])
@pytest.mark.parametrize("where", ["graph", "inner graph", "node", "later node"])
async def test_it_forgets_what_a_guardrail_blocked(go, side, where):
    def guards(place):
        return {side: [no_secrets]} if place == where else {}

    saved, target = thread(), counter(**guards("node"))
    inner = chain("inner", c=Node(target, remember=True), options=guards("inner graph"))
    graph = chain(inner=inner, later=counter("d", **guards("later node")), options=guards("graph"))
    ended = [(await go(graph, each, **saved)).status for each in ("a", "SECRET", "b")]
    said = [m.text for m in target.llm.requests[-1].messages]
    assert "=a+SECRET" not in said and said[:2] == ["a", "=a"]
    if side == "input_guardrails":
        assert (ended, "SECRET" in said) == (["completed", "failed", "completed"], False)


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda: Node(len, remember=True), "Only an agent or a swarm"),
        (lambda: Map(chain(c=Node(counter(), remember=True)), max_items=2), "Map"),
    ],
)
def test_what_cannot_remember_is_refused(build, says):
    with pytest.raises(UsageError, match=says):
        build()
