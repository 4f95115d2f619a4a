"""The page: diagrams as inert templates, all else as JSON that the script sets as text."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterator
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from haltwise.budgets.display import Sum
from haltwise.budgets.errors import UsageError
from haltwise.budgets.escapes import visible
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.records import reading
from haltwise.engine.journal.thread import StoredPrompt, Thread
from haltwise.report import conversation, ending, meters, spenders, wording
from haltwise.report.timeline import Timeline
from haltwise.report.trail import Trail
from haltwise.states.diagram import svg
from haltwise.states.diagram.figure import Figure
from haltwise.states.diagram.sketch import sketch
from haltwise.withdrawn import without_blocked

MAX_PHASED_STATES = 100
"""Past this many states in all, the page has no view of the phases."""


def render(thread: Thread, thread_id: str) -> str:
    """The report on `await checkpointer.read(thread_id)`. It needs no definition.

    Raises `CheckpointError` if the thread is damaged.
    """
    if not isinstance(thread, Thread) or not (thread.prompts or thread.fork):
        raise UsageError("A report needs a stored thread: await checkpointer.read(thread_id).")
    if not thread.prompts:
        raise UsageError(f"The fork {thread_id!r} has no prompt yet, so it has no report.")
    figures: list[Figure] = []
    views: dict[int, list[int]] = {}
    prompts = []
    with reading():
        for prompt in map(without_blocked, thread.prompts):
            # Prompts share one outline until the definition changes.
            if id(prompt.outline) not in views:
                drawn = _figures(prompt.outline)
                views[id(prompt.outline)] = [len(figures) + at for at in range(len(drawn))]
                figures += drawn
            prompts.append(_prompt(prompt, views[id(prompt.outline)], figures))
    style, script = _asset("report.css"), _asset("report.js")
    return Template(_asset("report.html")).substitute(
        thread_id=escape(visible(thread_id)),
        notes=escape(visible(" · ".join(_notes(thread, thread_id)))),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
        figures="".join(f"<template>{svg.write(figure)}</template>" for figure in figures),
        data=json.dumps(_visible(prompts), separators=(",", ":")).replace("<", r"\u003c"),
    )


def _notes(thread: Thread, thread_id: str) -> Iterator[str]:
    if len(thread.prompts) > 1:
        spent = Sum.of(entry for prompt in thread.prompts for entry in prompt.ledger)
        yield f"{len(thread.prompts):,} prompts, {spent}"
    if thread.fork:
        origin = thread.fork["holder"].partition("-")[2]
        others = "its forks" if origin == thread_id else f"{origin}, which it is a fork of"
        yield f"policies count its calls with those of {others}"


def _figures(outline: Json) -> list[Figure]:
    states = sum(len(machine["states"]) for machine in outline["machines"])
    levels = (False, True) if states <= MAX_PHASED_STATES else (False,)
    return [sketch(outline, phases=phases) for phases in levels]


def _prompt(prompt: StoredPrompt, views: list[int], figures: list[Figure]) -> Json:
    trail = Trail(prompt.outline, [figures[at] for at in views])
    timeline = Timeline(prompt, trail)
    machines, ledger, visits = prompt.outline["machines"], timeline.ledger, trail.spending
    sent = [message for each in prompt.sent for message in each]
    return {
        "target": f"{machines[0]['kind']} {prompt.target}",
        "status": prompt.status,
        "brief": wording.line(timeline.steps.all[0]["parts"][0][1]),
        "views": views,
        # A plain agent has no states of its own to show.
        "phases": len(machines) == 1 and "name" not in machines[0]["states"][0],
        "ending": ending.describe(prompt, timeline),
        "meters": [*meters.of_run(prompt, ledger), *meters.of_accounts(prompt, ledger, visits)],
        "inner": meters.of_visits(visits),
        "spenders": spenders.rows(ledger),
        "steps": timeline.steps.all,
        "conversation": conversation.entries([*prompt.prompt, *prompt.items], sent),
    }


def _visible(data: Any) -> Any:
    """No text reaches the page with a character that a browser would act on."""
    if isinstance(data, dict):
        return {key: each if key == "marks" else _visible(each) for key, each in data.items()}
    if isinstance(data, list | tuple):
        return [*map(_visible, data)]
    return visible(data) if isinstance(data, str) else data


def _asset(name: str) -> str:
    return (files("haltwise.report") / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
