"""What the journal holds, what it never holds, and how a damaged one is refused."""

import json

import anyio
import pytest

from haltwise import (
    DONE,
    Agent,
    BudgetConfig,
    Guardrail,
    HumanInput,
    Map,
    MemberTurns,
    Node,
    OpenAIChat,
    Parallel,
    Row,
    Run,
    Runner,
    State,
    Swarm,
    Text,
    Verdict,
)
from haltwise.engine.content import digest_of
from haltwise.engine.effects import Returned
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import agent, allows, always, chain, everything_in, node, stream_of, tool
from tests.engine.stores import holding, lines_of, resume, thread, to_all

pytestmark = pytest.mark.anyio
SECRET = "tuba-4111"


def screen(after=1, **options):
    async def screen(value):
        await anyio.sleep(after)
        return Verdict.trip("No.") if SECRET in repr(value) else Verdict.allow()

    return Guardrail(screen, **options)


def crashes(value):
    raise ValueError(f"cannot check {value!r}")


def echo(**options):
    return Agent("echo", llm=ScriptedLLM(lambda request: request.messages[0].text), **options)


def host(child):
    async def host(value):
        return (await Runner.arun(child, value)).final_output

    return Node(host, idempotent=True)


def blocked_cases():
    """Each is a target and a prompt, from which a guardrail keeps the secret back."""
    front, back = {"input_guardrails": [screen()]}, {"output_guardrails": [screen()]}
    early = {"input_guardrails": [screen(run_in_parallel=True)]}
    leak = tool("leak", SECRET)
    final = {"states": [State("s", tools=[leak])], "table": [Row("s", leak, DONE)]}
    inner, other = agent(SECRET, name="inner"), Agent("other", llm=always("Hi."), **front)
    checked = {"input_guardrails": [allows()]}
    items = Map(echo(**front), max_items=3)
    fed = Parallel(x=node(), y=echo(**front))
    asked = Parallel(x=HumanInput(lambda value: f"Is {value} right?"), y=echo(**front))
    read = Node(echo(**front), input=lambda ctx: ctx.messages[-1])
    parsed = Node(echo(**front), input=lambda ctx: ctx.messages[-1].split(":")[1])
    words = Node(items, input=lambda ctx: ctx.messages[-1].split())
    return {
        "a prompt": (echo(**front), SECRET),
        "a prompt, and the reply that overlapped": (echo(**early), SECRET),
        "a prompt that two guardrails see": (echo(input_guardrails=[allows(), screen()]), SECRET),
        "a prompt whose guardrail crashes": (echo(input_guardrails=[crashes]), SECRET),
        "a prompt whose guardrail hangs": (echo(input_guardrails=[screen(99)]), SECRET),
        "a graph's input": (chain(a=node(), options=front), {"card": SECRET}),
        "the input of a graph's first agent": (chain(a=echo(**front)), SECRET),
        "an item of a Map": (chain(a=items), ["Hi.", SECRET]),
        "an item that is content": (chain(a=items), [Text(SECRET), Text("Hi.")]),
        "an item that is not begun": (
            chain(a=Map(echo(input_guardrails=[crashes]), max_items=3, max_concurrency=1)),
            ["Hi.", SECRET],
        ),
        "an item of an inner Map": (chain(a=Map(items, max_items=3)), [[], ["Hi.", SECRET]]),
        "an item of a list that the graph passed": (chain(a=items, options=checked), [SECRET]),
        "a prompt that a function waits to get": (chain(a=fed), SECRET),
        "the same, once the graph has passed it": (chain(a=fed, options=checked), SECRET),
        "a prompt that a question quotes": (chain(a=asked), SECRET),
        "that question, once the graph has passed it": (chain(a=asked, options=checked), SECRET),
        "content that an input= reads": (chain(a=read), [Text(SECRET), Text("Hi.")]),
        "what an input= read, once the graph passed it": (chain(a=read, options=checked), SECRET),
        "what an input= parsed": (chain(a=parsed), f"card:{SECRET}"),
        "an item that an input= made": (chain(a=words), f"Hi. {SECRET}"),
        "a swarm's prompt": (Swarm("s", members=[echo()], **front), SECRET),
        "a reply": (agent(SECRET, **back), "Go."),
        "a reply whose guardrail crashes": (agent(SECRET, output_guardrails=[crashes]), "Go."),
        "a tool's result": (agent(call("leak"), tools=[tool("leak", SECRET, **back)]), "Go."),
        "a result that is the answer": (agent(call(leak), **final, **back), "Go."),
        "the reply of an agent used as a tool": (
            agent(call("inner", input="Go."), tools=[inner.as_tool(**back)]),
            "Go.",
        ),
        "a node's output": (chain(a=node(SECRET), options=back), "Go."),
        "a reply that an outer guardrail blocks": (
            chain(a=agent(SECRET, output_guardrails=[allows(1)]), options=back),
            "Go.",
        ),
        "a swarm's reply": (
            Swarm("s", members=[agent(SECRET)], until=MemberTurns(1), **back),
            "Go.",
        ),
        "a reply in one of two branches": (
            chain(a=Parallel(x=agent(SECRET, **back), y=other, z=node(after=0.5))),
            "Go.",
        ),
        "a reply in a run that a node starts": (chain(a=host(agent(SECRET, **back))), "Go."),
    }


@pytest.mark.virtual_time
@pytest.mark.parametrize("case", blocked_cases())
async def test_blocked_text_never_reaches_the_store_and_the_thread_still_opens(go, case):
    (target, prompt), saved = blocked_cases()[case], thread()
    result = await go(target, prompt, **saved)
    assert "Guardrail" in type(result.error).__name__
    stored = "".join(await lines_of(saved))
    assert SECRET not in stored and (prompt != SECRET or digest_of(SECRET) not in stored)
    again = await resume(target, **saved)
    assert (type(again.error), again.usage) == (type(result.error), result.usage)
    assert again.to_input_list() == result.to_input_list()
    assert "withheld" not in everything_in(again)


@pytest.mark.virtual_time
async def test_a_node_that_began_beside_a_late_block_keeps_the_digest_that_marks_its_repeat(go):
    target, saved = blocked_cases()["a prompt that a function waits to get"][0], thread()
    await go(target, "Go.", **saved)
    run = Run.load(target, (await lines_of(saved))[0])  # A stored prompt holds nothing back.
    began = {effect.name: effect for effect in run.effects()}
    run.feed(began["screen"], Returned(Verdict.trip("No.")))
    assert "x" in began and digest_of("Go.") in run.dump()


@pytest.mark.parametrize("prompt", ["Go.", {"to": "Ada"}, [Text("Go."), Text("Now.")]])
async def test_a_guardrail_that_crashes_on_something_else_takes_no_prompt_from_a_resume(go, prompt):
    first = Node(echo(input_guardrails=[crashes]), input=lambda ctx: SECRET)
    target, saved = chain(a=first), thread()
    result = await go(target, prompt, **saved)
    assert SECRET not in "".join(await lines_of(saved))
    assert bool(result.to_input_list()) != isinstance(prompt, dict)
    assert (await resume(target, **saved)).to_input_list() == result.to_input_list()


@pytest.mark.virtual_time
@pytest.mark.parametrize("case", blocked_cases())
async def test_no_cut_turns_a_blocked_run_into_one_that_goes_on_without_the_text(go, case):
    (target, prompt), saved = blocked_cases()[case], thread()
    await go(target, prompt, **saved)
    lines = await lines_of(saved)
    for position in range(1, len(lines)):
        if any('"withheld"' in line for line in lines[:position]):
            result = await resume(blocked_cases()[case][0], **await holding(lines[:position]))
            assert result.status != "completed", position
            assert "withheld>" not in everything_in(result), position


@pytest.mark.virtual_time
@pytest.mark.parametrize("how", ["stream.cancel", "outside", "time_budget"])
async def test_a_reply_that_never_got_its_verdict_is_not_stored_but_its_usage_is(how):
    saved, target = thread(), agent(SECRET, output_guardrails=[screen(20)])
    budget = BudgetConfig(time_budget=5 if how == "time_budget" else None)
    with anyio.move_on_after(5 if how == "outside" else 60):
        async with stream_of(target, budget=budget, raise_on_error=False, **saved):
            await anyio.sleep(10)
    assert SECRET not in "".join(await lines_of(saved))
    [prompt] = (await saved["checkpointer"].read("t")).prompts
    assert [(each.total_tokens, each.estimated) for each in prompt.ledger] == [(15, False)]


@pytest.mark.virtual_time
async def test_usage_is_stored_while_the_verdict_is_awaited_and_the_answer_after_it():
    saved, seen = thread(), []

    async def look(value):
        seen.extend(await lines_of(saved))
        return Verdict.allow()

    await Runner.arun(agent(SECRET, output_guardrails=[look]), "Go.", **saved)
    assert [json.loads(line)["t"] for line in seen] == ["start", "begin", "charge"]
    assert SECRET in "".join(await lines_of(saved))


async def test_neither_the_context_nor_a_key_is_stored():
    saved = thread()
    model = OpenAIChat("m", base_url="http://127.0.0.1:9/v1", api_key=SECRET)
    target = Agent("a", llm=model, instructions=lambda ctx: f"Serve {ctx.context}.")
    await Runner.arun(target, "Go.", context=SECRET, llm=ScriptedLLM(["Hi."]), **saved)
    assert SECRET not in "".join(await lines_of(saved))


async def test_a_thread_is_read_with_no_definition():
    saved = thread()
    target = agent(call("pay", n=1), "Paid.", tools=[tool("pay", requires_approval=True)])
    paused = await Runner.arun(target, "Pay.", budget=BudgetConfig(turn_budget=4), **saved)
    assert (await saved["checkpointer"].read("t")).prompts[0].interrupts == paused.interrupts
    result = await resume(target, to_all(paused), **saved)
    [stored] = (await saved["checkpointer"].read("t")).prompts
    assert (stored.status, stored.output, stored.items) == ("completed", "Paid.", result.new_items)
    assert (stored.limits, stored.turns) == ({"max_turns": 10, "turn_budget": 4}, 2)
    assert [each.to for each in stored.transitions] == [each.to for each in result.transitions]
    assert [each.total_tokens for each in stored.ledger] == [15, 15]
