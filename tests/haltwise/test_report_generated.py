"""The report over conversations with random nestings of agents, graphs and swarms, with faults."""

import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.engine.journal.records import StoredStep
from haltwise.engine.journal.thread import Thread
from haltwise.report import render
from tests.engine.chats import Chat, seeds
from tests.engine.generate import World, budgets, delays, mark, specs
from tests.engine.kit import Go, on_virtual_time
from tests.engine.stores import thread


@settings(max_examples=settings().max_examples // 2)
@given(specs(approvals=True), delays(), st.none() | budgets(), seeds)
def test_a_report_agrees_with_its_thread(spec, waits, budget, seed):
    chat = Chat(World(spec, waits), seed, thread())

    async def main():
        await chat.play(1 + seed % 2)
        await Go(streamed=False)(chat.world.target, mark("last"), budget=budget, **chat.saved)
        return await chat.saved["checkpointer"].records(chat.saved["thread_id"])

    lines = on_virtual_time(main, backend="asyncio")
    if (cut_off := Thread(lines[: 1 + seed % len(lines)])).prompts:
        assert "</html>" in render(cut_off, "t")
    stored = Thread(lines)
    page = render(stored, "t")
    shown = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    drawn = re.findall(r"<template>(.*?)</template>", page, re.DOTALL)
    for prompt, data in zip(stored.prompts, shown, strict=True):
        assert_ending(prompt, data)
        assert_steps(prompt, data["steps"])
        tokens = sum(entry.total_tokens for entry in prompt.ledger)
        assert f"{tokens:,} tokens" in data["steps"][-1]["spent"]
        assert sum(row["figures"][1] for row in data["spenders"]) == tokens
        assert all(meter["share"] <= 1 for meter in data["inner"] if "turn" in meter["limit"])
        for at, view in enumerate(data["views"]):
            marked = {id for step in data["steps"] for ids in step["marks"][at] for id in ids}
            assert marked and marked <= set(re.findall(r'data-id="(\w+)"', drawn[view]))


def assert_ending(prompt, data):
    ending, failed = data["ending"], prompt.status == "failed"
    assert data["status"] == prompt.status
    assert failed + len(ending["outranked"]) + len(ending["handled"]) == len(prompt.errors)
    assert bool(ending["stopped"]) == failed


def assert_steps(prompt, steps):
    records = [each for each in prompt.read() if isinstance(each, StoredStep)]
    verdicts = [step for step in steps if step["title"].startswith("Judge ")]
    assert len(verdicts) == sum(len(each.judged) for each in records)
    assert sum(len(step["moves"]) for step in steps) == len(prompt.transitions)
    of_a_call = re.compile(r"was denied|waits for (approval|the user)|approved|confirmed")
    assert all("from" in step for step in steps if of_a_call.search(step["title"]))
