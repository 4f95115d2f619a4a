"""What the crash tests run in other processes, and how they start those.

Each is forked from one clean server that has imported everything, so fifty take a few seconds.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import signal

from haltwise import (
    DONE,
    OK,
    Agent,
    Answer,
    Approve,
    Checkpointer,
    Graph,
    HumanInput,
    Row,
    RunContext,
    Runner,
    ThreadConflict,
    function_tool,
)
from haltwise.testing import ScriptedLLM, call
from tests.engine.stores import connect, put

ROUNDS = 4


@contextlib.contextmanager
def process(main, *arguments):
    """Runs `main(pipe, *arguments)`. Gives the process and the pipe, and kills it at the end."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "psycopg", "anyio._backends._asyncio"])
    ours, theirs = context.Pipe()
    child = context.Process(target=main, args=(theirs, *arguments))
    child.start()
    theirs.close()
    with ours:
        try:
            yield child, ours
        finally:
            child.kill()
            child.join()


def note(bank, *words):
    """One line in one write, which a kill cannot tear."""
    with open(bank, "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def noted(bank, kind):
    with open(bank) as file:
        return [words[1:] for words in map(str.split, file) if words[0] == kind]


class Witnessed(Checkpointer):
    """A store that tells the test of each append that it has acknowledged."""

    def __init__(self, store, pipe):
        self._store, self._pipe = store, pipe

    async def claim(self, thread_id):
        claim = await self._store.claim(thread_id)
        append = claim.append

        async def witnessed(position, records, status):
            await append(position, records, status)
            self._pipe.send((thread_id, position, list(records)))

        claim.append = witnessed
        return claim

    records = threads = delete = None


def shop(bank):
    """Each round looks something up and makes two payments at once, one of them approved."""

    async def transfer(ctx: RunContext, invoice: str):
        await asyncio.sleep(0.001)
        note(bank, "paid", ctx.context, invoice)
        await asyncio.sleep(0.001)
        return "paid"

    @function_tool(idempotent=True)
    async def look(ctx: RunContext, invoice: str):
        note(bank, "looked", ctx.context, invoice, ctx.idempotency_key)

    def script(request):
        turn = request.turn
        if turn > ROUNDS:
            return "All paid."
        return [call(name, invoice=f"{name}{turn}") for name in ("look", "small", "large")]

    small = function_tool(transfer, name="small")
    large = function_tool(transfer, name="large", requires_approval=True)
    return Agent("shop", llm=ScriptedLLM(script), tools=[look, small, large])


async def settle(store, through, bank, name):
    """Finish a thread from wherever it is, as an operator who can ask the bank would."""
    target, options = shop(bank), {"checkpointer": through, "thread_id": name, "context": name}
    if await store.records(name):
        result = await Runner.aresume(target, **options)
    else:
        result = await Runner.arun(target, "Pay.", **options)
    while result.interrupts:
        paid, answers = noted(bank, "paid"), {}
        for each in result.interrupts:
            went_through = each.kind == "unknown" and [name, each.arguments["invoice"]] in paid
            answers[each.id] = Answer("paid") if went_through else Approve()
            note(bank, each.kind, name, each.arguments["invoice"], went_through)
        result = await Runner.aresume(result, answers=answers)
    return result


def pay_for_ever(pipe, address, bank):
    async def main():
        store = connect(address)
        ended = sum(each.status == "completed" for each in await store.threads())
        for number in itertools.count(ended):
            await settle(store, Witnessed(store, pipe), bank, f"t{number}")

    asyncio.run(main())


def die_after_paying(pipe, address, bank):
    Runner.run(payer(bank, dies=True), "Pay.", checkpointer=connect(address), thread_id="t")


def payer(bank, *, dies=False, asks=False):
    @function_tool(requires_approval=asks)
    async def pay():
        note(bank, "paid")
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)

    script = ScriptedLLM(lambda request: call(pay) if request.turn == 1 else "Paid.")
    return Agent("payer", llm=script, tools=[pay])


def resume_on_cue(pipe, address, build, answers):
    store = connect(address)
    asyncio.run(store.threads())
    pipe.send("ready")
    pipe.recv()
    try:
        result = Runner.resume(build(), answers=answers, checkpointer=store, thread_id="t")
        pipe.send((result.status, result.final_output, result.interrupts))
    except ThreadConflict:
        pipe.send(("conflict", None, []))


def review(bank):
    """A graph around a graph that drafts and asks, up to three times."""

    def draft(value):
        note(bank, "drafted", value)
        return value + 1

    table = [Row("draft", OK, "ask"), Row("ask", OK, "draft", limit=2), Row("ask", OK, DONE)]
    inner = Graph("inner", nodes={"draft": draft, "ask": HumanInput(str)}, table=table)
    table = [Row("first", OK, "inner"), Row("inner", OK, DONE)]
    return Graph("outer", nodes={"first": draft, "inner": inner}, table=table)


def hold(pipe, address, fork=None):
    """Claim a thread, and append what the test sends. A forked child may stay, or come and go."""

    async def child(store, claim):
        refused = []
        for attempt in (claim.append(1, ["child"], "running"), store.claim("t")):
            try:
                await attempt
            except ThreadConflict:
                refused.append(True)
        await claim.release()
        await put(store, "child", [str(len(refused))])

    store = connect(address)
    claim = asyncio.run(store.claim("t"))
    asyncio.run(claim.append(0, ["0"], "running"))
    if fork and not (forked := os.fork()):
        asyncio.run(child(store, claim))
        if fork == "stays":
            pipe.send("holding")
            with contextlib.suppress(EOFError):
                asyncio.run(put(store, "child", [pipe.recv()]))
                pipe.send("stored")
                pipe.recv()
        asyncio.run(store.aclose())
        os._exit(0)
    if fork == "stays":
        signal.pause()
    if fork:
        os.waitpid(forked, 0)
    pipe.send("holding")
    asyncio.run(claim.append(1, [pipe.recv()], "running"))
    pipe.send("stored")
    signal.pause()
