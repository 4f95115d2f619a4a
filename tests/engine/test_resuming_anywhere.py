"""Generated runs, cut at every position of their journals and resumed by new definitions."""

import json
from collections import Counter
from itertools import takewhile

from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tests.engine.chats import after_a_chat, decide, seeds
from tests.engine.generate import AgentSpec, World, budgets, delays, grown, mark, specs
from tests.engine.kit import Go, assert_valid, on_virtual_time
from tests.engine.stores import holding, lines_of, resume, thread

# Each example is as many runs as its journal has records.
LONGEST = 60
fewer = settings(max_examples=settings().max_examples // 3)


async def see_through(world, result, saved):
    while result.status == "paused":
        result = await decide(world, result.interrupts[-1], saved)
    return result


async def uncut(spec, waits, earlier, budget=None):
    """Also gives the lines of the earlier prompts, and those of its own."""
    world, saved = World(spec, waits), await after_a_chat(spec, earlier, forks=False) or thread()
    limits = {"max_turns": 6} if isinstance(spec, AgentSpec) else {}
    result = await Go()(world.target, mark("prompt"), budget=budget, **limits, **saved)
    result, lines = await see_through(world, result, saved), await lines_of(saved)
    start = max(at for at, line in enumerate(lines) if line.startswith('{"t":"start"'))
    assume(len(lines) - start <= LONGEST)
    return world, result, lines[:start], lines[start:]


async def resumed(spec, waits, lines):
    world, saved = World(spec, waits), await holding(lines)
    result = await see_through(world, await resume(world.target, **saved), saved)
    assert (await lines_of(saved))[: len(lines)] == lines
    return world, result, saved


def outcome(result):
    errors = [(type(error), str(error)) for error in result.errors]
    return result.status, repr(result.final_output), result.state, errors, result.to_input_list()


def effects(world, keys=True):
    """What was sent to each model, and which call each tool or node was run for."""
    return [
        (name, tuple(data.messages), data.max_output_tokens)
        if kind == "request"
        else (name, (keys and data[0].idempotency_key) if kind == "start" else data)
        for _, kind, name, data in world.entries("request", "start", "check")
    ]


def checks_of_the_prompt(lines):
    """How many records lead up to the last verdict before any agent moved on from a request."""
    records = [*map(json.loads, lines)]
    judges = {name for name, (path, _) in performers(records).items() if "judge[" in "".join(path)}
    requests = {each["id"] for each in records if each["t"] == "charge"} - judges
    early = takewhile(lambda each: "moves" not in each or each["id"] not in requests, records)
    verdicts = (at for at, each in enumerate(early) if "verdict" in each or "judged" in each)
    return max(verdicts, default=-1) + 1


def performers(records):
    """The path and name of each effect that began, by its id."""
    named, found = [], {}
    for each in (each for each in records if each["t"] != "ahead"):
        by = each.get("by")
        named += [name for name in ([by] if by else each.get("moves", ())) if type(name) is list]
        if each["t"] == "begin":
            found[each["id"]] = by if type(by) is list else named[by]
    return found


class Prefix:
    """What the first records of a journal say, read apart from the engine's own reader."""

    def __init__(self, lines, position):
        records = [json.loads(line) for line in lines[:position]]
        # Content is withheld once a verdict is in, so that guardrail had been in flight.
        self.awaits_a_block = any("withheld" in each for each in records) and any(
            '"t":"begin"' in line for line in lines[position:]
        )
        begun = {each["id"]: each for each in records if each["t"] == "begin"}
        # A request that began beside held records is noted ahead of them too.
        begun = {each["id"]: each for each in records if each["t"] == "ahead"} | begun
        ended = {each["id"]: each for each in records if each["t"] == "step"}
        charged = {each["id"] for each in records if each["t"] == "charge"}
        self.in_flight = begun.keys() - ended.keys()
        self.unsettled = {name for name in self.in_flight - charged if "used" in begun[name]}
        self.requests_in_flight = sum("used" in begun[name] for name in self.in_flight)
        skipped = {name for name, each in ended.items() if each.get("cut") == "skipped"}
        by = performers(records)
        instructions = {name for name in by if by[name][1].startswith("the instructions")}
        self.performed = len(begun.keys() - skipped - instructions)
        # No store has their text, so a resume takes the time to get it again.
        asking = (name for name in by if name in instructions or "used" in begun[name])
        last = {tuple(by[name][0]): name for name in asking}
        self.lacks_instructions = not instructions.isdisjoint(last.values())
        self.finished = {
            f"{records[0]['run']}-{name}"
            for name, each in ended.items()
            if each.keys() & {"value", "raised", "withheld"}
        }
        self.cut_off = {f"{records[0]['run']}-{name}" for name in self.in_flight}


@fewer
@given(
    specs(approvals=True),
    delays(1),
    st.none() | budgets(),
    st.none() | seeds,
)
@example(grown(178754, 2, faults=True), [1], None, None)  # A request ends before a judge's verdict.
@example(grown(93349, 2, faults=True), [1], None, None)  # A guardrail crashes on an `input=`.
@example(grown(502057, 2, faults=True), [1], None, None)  # An agent tool's guardrail hangs.
@example(grown(153, 2, faults=True), [1], None, None)  # Several gates have a withheld prompt.
def test_resuming_equals_never_having_stopped_and_no_finished_effect_runs_again(
    spec, waits, budget, earlier
):
    async def main():
        whole, expected, before, lines = await uncut(spec, waits, earlier, budget)
        withheld = "withheld" in json.loads(lines[0])
        kept = mark("prompt") in str(expected.to_input_list())
        if withheld and not kept:
            assert mark("prompt") not in str([*map(json.loads, lines)])
        for position in range(1, len(lines) + 1):
            prefix = Prefix(lines, position)
            world, result, saved = await resumed(spec, waits, before + lines[:position])
            assert_valid(result.to_input_list())
            assert_no_effect_repeats_unasked(world, prefix)
            lost = [entry for entry in result.ledger if entry.error == "lost"]
            assert len(lost) == len(prefix.unsettled) and all(each.estimated for each in lost)
            # A prompt that is on record holds nothing back for its guardrails, as it did in the
            # uncut run. Branches then start sooner, and another may win the race for a limit.
            raced = expected.errors and position < checks_of_the_prompt(lines)
            if not (
                prefix.in_flight or prefix.awaits_a_block or prefix.lacks_instructions or raced
            ):
                # A withheld prompt that was not itself blocked is stored only by the summary.
                unstored = withheld and position < len(lines) and kept
                compared = slice(-1 if unstored else None)
                assert outcome(result)[compared] == outcome(expected)[compared], position
                assert result.new_items == expected.new_items or expected.errors
                assert result.usage == expected.usage, position
                # A request that was waiting for room asks again, so later calls get other numbers.
                keys = not (budget and '"quote":[null' in "".join(await lines_of(saved)))
                rest = effects(whole, keys)[prefix.performed :]
                assert Counter(effects(world, keys)) == Counter(rest)
            idle = World(spec, waits)
            again = await resume(idle.target, **saved)
            assert (outcome(again), again.usage) == (outcome(result), result.usage), position
            assert not idle.log

    on_virtual_time(main, backend="asyncio")


def assert_no_effect_repeats_unasked(world, prefix):
    decided = set()
    for _, kind, name, data in world.entries("start", "decided"):
        if kind == "decided":
            decided.add(name if name in world.specs else data.path)
            continue
        ctx, spec = data[0], world.specs[name]
        idempotent = getattr(spec, "idempotent", False) or getattr(spec, "code", spec).child
        # A second visit to a node that failed repeats the calls inside it, under their keys.
        assert ctx.idempotency_key not in prefix.finished or len(ctx.path) > 1
        if ctx.idempotency_key in prefix.cut_off and not idempotent:
            assert decided & {name, ctx.path}


@fewer
@given(specs(faults=False, approvals=True), delays(1), st.none() | seeds)
def test_a_run_that_meets_no_limit_ends_the_same_whatever_was_in_flight(spec, waits, earlier):
    async def main():
        whole, expected, before, lines = await uncut(spec, waits, earlier)
        assume(not expected.errors)
        asked = len(whole.entries("request"))
        for position in range(1, len(lines) + 1):
            prefix = Prefix(lines, position)
            _, result, _ = await resumed(spec, waits, before + lines[:position])
            # A lost request may be what uses up a node's tokens or time.
            if {getattr(error, "budget", "") for error in result.errors} & {
                "token_budget",
                "timeout",
            }:
                continue
            assert outcome(result) == outcome(expected), position
            assert result.usage.requests == asked + prefix.requests_in_flight, position
            assert (result.usage.turns, result.usage.tool_calls) == (
                expected.usage.turns,
                expected.usage.tool_calls,
            )

    on_virtual_time(main, backend="asyncio")
