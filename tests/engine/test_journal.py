"""What the journal holds, what it never holds, and how a damaged one is refused."""

import json
import random
import sys

import anyio
import pytest

from haltwise import (
    DONE,
    Agent,
    Answer,
    Approve,
    BudgetConfig,
    CheckpointError,
    Guardrail,
    HumanInput,
    MemberTurns,
    Node,
    OpenAIChat,
    Parallel,
    Row,
    Runner,
    State,
    Swarm,
    Verdict,
    function_tool,
)
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import Go, agent, allows, always, chain, everything_in, node, stream_of, tool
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
    return {
        "a prompt": (echo(**front), SECRET),
        "a prompt, and the reply that overlapped": (echo(**early), SECRET),
        "a prompt that two guardrails see": (echo(input_guardrails=[allows(), screen()]), SECRET),
        "a prompt whose guardrail crashes": (echo(input_guardrails=[crashes]), SECRET),
        "a prompt whose guardrail hangs": (echo(input_guardrails=[screen(99)]), SECRET),
        "a graph's input": (chain(a=node(), options=front), {"card": SECRET}),
        "the input of a graph's first agent": (chain(a=echo(**front)), SECRET),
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
    assert SECRET not in "".join(await lines_of(saved))
    again = await resume(target, **saved)
    assert (type(again.error), again.usage) == (type(result.error), result.usage)
    assert "withheld" not in everything_in(again)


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


# Damage.


def sample(log):
    """A target whose journal has most kinds of record."""
    tools = [
        tool("look", {"rows": [1, 2]}, log=log, output_guardrails=[allows()]),
        tool("broken", OSError("Down."), log=log, max_retries=1),
        tool("pay", log=log, requires_approval=True),
        agent("Inner.", name="inner").as_tool(),
    ]
    calls = [call("look"), call("broken"), call("inner", input="Go."), call("pay", n=1)]
    table = [Row("open", "look", "open", when=bool)]
    clerk = agent(calls, "Paid.", name="clerk", states=[State("open", tools=tools)], table=table)

    @function_tool(idempotent=True)
    async def nest():
        return (await Runner.arun(clerk, "Go.")).final_output

    front = agent(call(nest), "Done.", name="front", tools=[nest], input_guardrails=[allows()])
    team = Swarm(
        "team",
        members=[agent("One.", name="one"), clerk],
        policy="round_robin",
        until=MemberTurns(2),
    )
    both = Parallel(front=front, ask=HumanInput("Sure?", output_type=bool), plain=node(log=log))
    return [clerk, front, team, chain(first=Node(node(), input=lambda _: [1]), both=both)]


def answers_to(result):
    return {e.id: Answer(True) if e.kind == "question" else Approve() for e in result.interrupts}


async def sound_journals():
    """For each target: a paused thread, an ended one, and one paused in its second prompt."""
    found = []
    for number, target in enumerate(sample([])):
        saved, budget = thread(), BudgetConfig(token_budget=10**6, time_budget=600, repeat_budget=3)
        for _ in range(2):
            paused = await Go()(target, budget=budget, **saved)
            found.append((number, await lines_of(saved), answers_to(paused)))
            assert (await resume(target, answers_to(paused), **saved)).status == "completed"
        found.append((number, await lines_of(saved), {}))
    return found


JUNK = [
    None,
    True,
    -1,
    0,
    1,
    3,
    10**30,
    1e308,
    "",
    "0",
    "1",
    "x",
    "1.2.3",
    [],
    [0],
    [[]],
    {},
    {"t": 1},
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list) and key != "outline":
            yield from places(value[key])


def spoil(lines, chance):
    records, at = [json.loads(line) for line in lines], chance.randrange(len(lines))
    how = chance.choice(["drop", "repeat", "swap", "tear", "remove", "graft", *["junk"] * 4])
    holder, key = chance.choice(list(places(records[at])))
    if how == "drop":
        del records[at]
    elif how == "repeat":
        records.insert(chance.randrange(len(lines)), records[at])
    elif how == "swap":
        records[at - 1], records[at] = records[at], records[at - 1]
    elif how == "tear":
        return [*lines[:at], lines[at][: chance.randrange(len(lines[at]))], *lines[at + 1 :]]
    elif how == "remove":
        del holder[key]
    elif how == "graft":
        source, name = chance.choice(list(places(json.loads(chance.choice(lines)))))
        holder[name if isinstance(holder, dict) and isinstance(name, str) else key] = source[name]
    else:
        holder[key] = chance.choice(JUNK)
    kept = chance.choice([len(records), chance.randint(at + 1, len(lines))])
    return [json.dumps(record) for record in records[:kept]]


async def use_damaged(journals, targets, seed):
    """Read, resume and continue a spoiled thread. Gives how many of those were refused."""
    chance = random.Random(seed)
    number, sound, answers = chance.choice(journals)
    lines, target, refused = spoil(sound, chance), targets[number], 0

    async def read(saved):
        for prompt in (await saved["checkpointer"].read("t")).prompts:
            repr((prompt, prompt.limits, prompt.transitions, prompt.ledger))

    async def go_on(saved):
        everything_in(await resume(target, chance.choice([answers, {}]), **saved))

    async def prompt(saved):
        everything_in(await Go()(target, **saved))

    for use in (read, go_on, prompt):
        saved = await holding(lines)
        try:
            with anyio.fail_after(10**6):
                await use(saved)
        except CheckpointError:
            refused += 1
            assert await lines_of(saved) == lines, "a refused thread was written to"
    return refused


@pytest.mark.virtual_time
@pytest.mark.parametrize("anyio_backend", ["asyncio"], indirect=True)
async def test_a_spoiled_journal_raises_nothing_but_checkpoint_error():
    journals, targets = await sound_journals(), sample([])
    refused = [await use_damaged(journals, targets, seed) for seed in range(300)]
    assert refused.count(3) > 30


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "format 2.*Upgrade haltwise"),
        ('"t":"charge"', '"t":"exec"', "damaged"),
        ('{"t":"step"', '{"t":step', "damaged"),
        ('"assistant":""', '"assistant":' + "[" * 100_000, "damaged"),
        ('"type":"OSError"', '"type":"antigravity.fly","ours":true', "damaged"),
    ],
    ids=["newer", "unknown kind", "not JSON", "deep", "a type to import"],
)
async def test_a_newer_or_damaged_thread_imports_runs_and_overwrites_nothing(old, new, message):
    saved, log = thread(), []
    paused = await Runner.arun(sample([])[0], "Go.", **saved)
    lines = [line.replace(old, new) for line in await lines_of(saved)]
    assert lines != await lines_of(saved)
    saved, target = await holding(lines), sample(log)[0]
    with pytest.raises(CheckpointError, match=message):
        await resume(target, to_all(paused), **saved)
    assert (log, target.llm.requests, await lines_of(saved)) == ([], [], lines)
    assert "antigravity" not in sys.modules
