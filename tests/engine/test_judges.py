"""`Judge`: a guardrail that asks a model."""

import json
import random

import pytest
from pydantic import BaseModel

from haltwise import (
    Agent,
    Answer,
    Approve,
    BudgetConfig,
    BudgetExceeded,
    Guardrail,
    GuardrailError,
    HumanInput,
    Image,
    InputGuardrailTripwireTriggered,
    Judge,
    LLMError,
    LLMResponse,
    Map,
    OutputGuardrailTripwireTriggered,
    Parallel,
    Price,
    Run,
    Runner,
    Swarm,
    TokenUsage,
    UsageError,
    UserMessage,
    Verdict,
)
from haltwise.engine.effects import CallModel, Returned, Wait
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import act, agent, allows, chain, everything_in, kinds, statuses, tool, trips
from tests.engine.stores import holding, lines_of, resume, thread

pytestmark = [pytest.mark.anyio, pytest.mark.virtual_time]


class Opinion(BaseModel):
    bad: bool
    why: str


def judge(word="SECRET", outcome=Verdict.trip, after=0, reply=None, name="critic", **options):
    """It objects to `word`, and quotes all that it is given."""

    def opinion(request):
        text = request.messages[0].text
        return act(reply or Opinion(bad=word in text, why=text), after)

    critic = Agent(name, llm=ScriptedLLM(opinion), instructions="Judge.", output_type=Opinion)
    return Judge(critic, lambda said: outcome("No.") if said.bad else Verdict.allow(), **options)


def asked(guardrail):
    return guardrail.agent.llm.requests


async def test_it_is_on_the_ledger_and_uses_no_turn(go):
    both = judge()
    result = await go(agent("Hi.", input_guardrails=[both], output_guardrails=[both]), max_turns=1)
    assert (result.final_output, result.usage.turns, result.usage.requests) == ("Hi.", 1, 3)
    assert [item.text for item in result.new_items] == ["Hi."]
    assert go.text == ("Hi." if go.streamed else "")


async def test_it_gets_the_text_as_one_user_message_apart_from_its_instructions(go):
    critic, image = judge(), Image("https://example.com/a.png")
    history = (await go(agent("Earlier."), "First.")).to_input_list()
    await go(agent("Hi.", input_guardrails=[critic]), [*history, "Second.", image])
    [request] = asked(critic)
    [message] = request.messages
    assert (request.instructions, request.tools) == ("Judge.", ())
    assert message.text == "user: First.\nassistant: Earlier.\nuser: Second."
    assert message.parts[-1] == image
    assert isinstance(message, UserMessage)


@pytest.mark.parametrize("side", ["input", "output", "tool input", "tool output"])
@pytest.mark.parametrize(
    "wrap", [lambda a: a, lambda a: chain(a=a), lambda a: Swarm("s", members=[a])]
)
async def test_what_it_blocks_is_nowhere_though_it_quotes_it(go, side, wrap):
    def on(name):
        return [judge("4417")] if side == name else []

    said = {name: "4417" if name == side else "1" for name in ("input", "output", "tool output")}
    guards = {"input_guardrails": on("tool input"), "output_guardrails": on("tool output")}
    look = tool("look", said["tool output"], **guards)
    script = [call(look, n=4417 if side == "tool input" else 1), said["output"]]
    target = agent(
        *script, tools=[look], input_guardrails=on("input"), output_guardrails=on("output")
    )
    saved = thread()
    result = await go(wrap(target), said["input"], **saved)
    assert (result.error.guardrail, result.error.reason) == ("critic", "No.")
    assert "4417" not in everything_in(result) + repr(go.events).replace("at=", "")
    stored = [json.loads(line) for line in await lines_of(saved)]
    kept = [{**each, "at": 0, "run": "", "input": "", "interrupts": ""} for each in stored]
    # A resume needs the arguments that a model wrote, as for any guardrail of a tool.
    assert str(kept).count("4417") == (side == "tool input")


async def test_it_can_deny_a_call_or_an_answer_and_the_run_goes_on(go):
    log, critic = [], judge("7", Verdict.deny)
    pay = tool("pay", log=log, input_guardrails=[critic])
    target = agent(call(pay, n=7), "It is 7.", "Sorry.", tools=[pay], output_guardrails=[critic])
    result = await go(target, **thread())
    assert (result.final_output, statuses(result), log) == ("Sorry.", ["denied"], [])
    assert json.loads(asked(critic)[0].messages[0].text) == {"tool": "pay", "arguments": {"n": 7}}


async def test_it_is_not_sent_what_a_function_blocks(go):
    critic = judge()
    result = await go(agent("Hi.", input_guardrails=[critic, trips(after=1)]))
    assert (kinds(result), asked(critic)) == ([InputGuardrailTripwireTriggered], [])


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"reply": LLMError("It read SECRET.", kind="bad_request")}, "bad_request"),
        ({"reply": "SECRET is no JSON"}, "MaxTurnsExceeded"),
        ({"after": None, "timeout": 3}, "timeout of 3"),
        ({"outcome": lambda why: 1 / 0}, "ZeroDivisionError"),
        ({"outcome": str}, "no verdict"),
    ],
)
async def test_its_failure_blocks(go, options, says):
    saved, target = thread(), agent("Hi.", input_guardrails=[judge(**options)])
    result = await go(target, "SECRET", error_handlers={"llm_error": lambda _: "Hi."}, **saved)
    assert (kinds(result), target.llm.requests) == ([GuardrailError], [])
    assert says in str(result.error)
    assert "SECRET" not in everything_in(result) + "".join(await lines_of(saved))


async def test_it_is_asked_again_after_an_invalid_output(go):
    critic = Agent("critic", llm=ScriptedLLM(["Hm.", '{"value": true}']), output_type=bool)
    guardrail = Judge(critic, lambda fine: Verdict(fine))
    assert (await go(agent("Hi.", input_guardrails=[guardrail]))).final_output == "Hi."


async def test_a_ceiling_that_cannot_pay_for_it_blocks_and_says_so(go):
    target = agent("SECRET", output_guardrails=[judge()])
    target.llm.usage = TokenUsage(900, 600)
    result = await go(target, budget=BudgetConfig(token_budget=2400))
    assert (kinds(result), result.usage.requests) == ([BudgetExceeded], 1)
    assert "SECRET" not in everything_in(result) + go.text


@pytest.mark.parametrize("wrapped", [False, True])
async def test_in_parallel_it_overlaps_the_first_request_and_gates_its_calls(go, wrapped):
    log, critic = [], judge(after=5, run_in_parallel=not wrapped)
    guardrail = Guardrail(critic, run_in_parallel=True) if wrapped else critic
    pay = tool("pay", log=log)
    llm = ScriptedLLM(lambda request: act(["Paying.", call(pay)], 4))
    target = agent(llm=llm, tools=[pay], input_guardrails=[guardrail])
    result = await go(target, "SECRET", **thread())
    assert (kinds(result), log, go.text) == ([InputGuardrailTripwireTriggered], [], "")
    assert (go.seconds, result.usage.requests) == (5, 2)


async def test_its_trip_outranks_a_failure_that_came_first(go):
    critic = judge(after=5, run_in_parallel=True)
    result = await go(agent(LLMError("Down."), input_guardrails=[critic]), "SECRET")
    assert kinds(result) == [InputGuardrailTripwireTriggered, LLMError]


async def test_under_a_tight_ceiling_it_does_not_wait_for_a_branch_that_waits_for_it(go):
    look = tool("look", after=1)
    judged = agent("Fine.", name="a", output_guardrails=[judge(after=2, reply="x", max_turns=3)])
    other = agent(call(look), "Seen.", name="b", tools=[look])
    budget = BudgetConfig(token_budget=9000)
    await go(chain(both=Parallel(a=judged, b=other)), budget=budget, **thread())
    assert go.seconds < 10


def crowd(sides, nested=False, pause=False):
    """Forty judged writers, of whose requests a budget of $0.50 has room for a few at a time."""
    times = random.Random(1)
    llm = ScriptedLLM(
        lambda _: act("Fine.", times.uniform(0.5, 2)),
        price=Price(input=2.5, output=10),
        usage=TokenUsage(200, 20),
    )
    critic = Judge(Agent("critic", llm=llm), lambda _: Verdict.allow())
    writer = Agent("writer", llm=llm, **{f"{s}_guardrails": [allows(), critic] for s in sides})

    async def write(text: str) -> str:
        return (await Runner.arun(writer, text)).final_output

    each = Map(write if nested else writer, max_items=40)
    return llm, chain(each=each, **({"ask": HumanInput("Send?")} if pause else {}))


@pytest.mark.parametrize("sides", [["output"], ["input"], ["input", "output"]])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("stored", [False, True])
async def test_it_waits_for_room_with_a_store_as_it_does_without(go, stored, nested, sides):
    llm, graph = crowd(sides, nested)
    budget = BudgetConfig(cost_budget=0.5)
    result = await go(graph, ["Write."] * 40, budget=budget, **(thread() if stored else {}))
    assert result.final_output == ["Fine."] * 40
    assert result.usage.requests == len(llm.requests) == 40 * (1 + len(sides))
    assert not result.usage.estimated


@pytest.mark.parametrize("nested", [False, True])
async def test_a_thread_whose_requests_gave_way_to_it_can_be_resumed(go, nested):
    saved, (llm, graph) = thread(), crowd(["output"], nested, pause=True)
    paused = await go(graph, ["Write."] * 40, budget=BudgetConfig(cost_budget=0.5), **saved)
    lines = await lines_of(saved)
    assert any("gave way" in line for line in lines)
    result = await resume(graph, {paused.interrupts[0].id: Answer("Yes.")}, **saved)
    assert (result.status, result.usage.requests, len(llm.requests)) == ("completed", 80, 80)
    for end in [at + 1 for at, line in enumerate(lines) if "gave way" in line][::7]:
        result = await resume(graph, **await holding(lines[:end]))
        assert set(kinds(result)) <= {BudgetExceeded}  # Lost requests are charged in full.


def test_it_waits_for_room_under_a_driver_of_the_users_own():
    llm, graph = crowd(["output"])
    run, under_way = Run(graph, ["Write."] * 40, budget=BudgetConfig(cost_budget=0.5)), []
    while run.running:
        under_way += [each for each in run.effects() if not isinstance(each, Wait)]
        effect = under_way.pop(0)
        reply = LLMResponse("Fine.", usage=llm.usage)
        run.feed(effect, Returned(reply if isinstance(effect, CallModel) else Verdict.allow()))
    assert (run.result.status, run.result.usage.requests) == ("completed", 80)


def paying(guardrails):
    pay = tool("pay", requires_approval=True, input_guardrails=guardrails)
    return agent(call(pay), "Paid.", tools=[pay], input_guardrails=guardrails)


async def test_it_is_not_asked_again_after_a_resume(go):
    saved, critic = thread(), judge()
    [waiting] = (await go(paying([critic]), **saved)).interrupts
    result = await resume(paying([critic]), {waiting.id: Approve()}, **saved)
    assert (result.final_output, len(asked(critic)), result.usage.requests) == ("Paid.", 2, 4)


async def critic(value):
    return Verdict.allow()


@pytest.mark.parametrize("before", [[], [critic], [judge()], [judge(timeout=None)]])
@pytest.mark.parametrize("after", [[], [critic], [judge()]])
async def test_a_deploy_may_add_remove_or_replace_it_during_a_pause(go, before, after):
    saved = thread()
    [waiting] = (await go(paying(before), **saved)).interrupts
    assert (await resume(paying(after), {waiting.id: Approve()}, **saved)).final_output == "Paid."


async def test_its_request_stays_charged_if_a_crash_loses_the_answer_that_it_held(go):
    saved, target = thread(), agent("Fine.", output_guardrails=[judge()])
    await go(target, **saved)
    lines = await lines_of(saved)
    cut = await holding(lines[: [json.loads(each)["t"] for each in lines].index("ahead") + 1])
    result = await resume(target, **cut)
    lost = [entry.path[-1] for entry in result.ledger if entry.error == "lost"]
    assert (result.final_output, lost) == ("Fine.", ["critic"])
    assert (await cut["checkpointer"].read("t")).prompts[0].ledger == result.ledger


async def test_a_missing_model_is_refused_before_any_request(go):
    target = agent("Hi.", output_guardrails=[Judge(Agent("critic"), Verdict)])
    with pytest.raises(UsageError, match="'critic' has no model"):
        await go(target)
    assert kinds(await go(agent("SECRET", output_guardrails=[judge()]))) == [
        OutputGuardrailTripwireTriggered
    ]


@pytest.mark.parametrize(
    ("given", "says"),
    [
        (Agent("a", tools=[tool("look")]), "cannot have tools"),
        (Agent("a", handoffs=[Agent("b")]), "cannot have handoffs"),
        ("openai:gpt-5-mini", "takes an Agent"),
    ],
)
def test_an_agent_that_could_act_is_refused(given, says):
    with pytest.raises(UsageError, match=says):
        Judge(given, Verdict)
