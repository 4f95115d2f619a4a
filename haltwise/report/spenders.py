"""Who spent what: a tree of a prompt's nodes and nested agents, each with all that is under it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from haltwise.budgets.display import Sum
from haltwise.budgets.usage import LedgerEntry
from haltwise.engine.journal.codec import Json


@dataclass(slots=True)
class _Spender:
    """One node, branch, member or nested agent, over all of its visits, calls and items.

    Attributes:
        models: What it spent itself.
        items: What each item spent, if it is a `Map`.
    """

    total: Sum = field(default_factory=Sum)
    inner: defaultdict[str, _Spender] = field(default_factory=lambda: defaultdict(_Spender))
    models: defaultdict[str, Sum] = field(default_factory=lambda: defaultdict(Sum))
    items: defaultdict[str, Sum] = field(default_factory=lambda: defaultdict(Sum))


def rows(ledger: Iterable[LedgerEntry]) -> list[Json]:
    """The row of the whole run, if it made a request. Each row has its `rows` and its `items`."""
    top = _Spender()
    for entry in ledger:
        spender = top
        for depth, label in enumerate(entry.path):
            if depth > 1 and label.isdigit():
                spender.items[f"item {label}"].add(entry)
            else:
                spender = spender.inner[re.sub(r"\[\d+\]$", "", label)]
                spender.total.add(entry)
        spender.models[entry.model].add(entry)
    return [_tree(*each) for each in top.inner.items()]


def _tree(name: str, spender: _Spender) -> Json:
    row, inner = _row(name, spender.total), [_tree(*each) for each in spender.inner.items()]
    if inner or len(spender.models) > 1:
        own = spender.models.items()
        inner += [_row("its own requests", spent) | {"model": model} for model, spent in own]
    else:
        [row["model"]] = spender.models
    return row | {"rows": inner, "items": [_row(*each) for each in spender.items.items()]}


def _row(name: str, spent: Sum) -> Json:
    """`figures` are what `cells` sort by."""
    return {
        "name": name,
        "cells": [f"{spent.requests:,}", spent.used, spent.cost],
        "figures": [spent.requests, spent.tokens, float(spent.atto)],
    }
