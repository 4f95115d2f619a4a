"""What a prompt spent against each of its limits."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial
from typing import Any

from haltwise.budgets import display
from haltwise.budgets.display import Sum
from haltwise.budgets.money import to_dollars
from haltwise.budgets.usage import LedgerEntry
from haltwise.engine.items import RunItem, call_identity, results_in
from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.thread import StoredPrompt, load_budget
from haltwise.report.trail import Visit
from haltwise.states.diagram.sketch import StateKey

_SHOW: dict[str, Callable[[Any], str]] = {
    "cost_budget": partial(display.dollars, cents=True),
    "time_budget": display.seconds,
}
_COUNTED_IN_MOVES = {"max_steps": ("Node visits", "step"), "max_handoffs": ("Handoffs", "handoff")}


def of_run(prompt: StoredPrompt, ledger: Iterable[LedgerEntry]) -> list[Json]:
    """One for each limit of the run, and for the usual measures even where they have none."""
    root, total = prompt.outline["machines"][0], Sum.of(ledger)
    limits = {name: limit for name, limit in prompt.limits.items() if limit is not None}
    for name, own in root.get("limits", {}).items():
        limits[name] = min(own, limits.get(name, own))
    # Only a pause or an ending records these counts.
    counted = prompt.status != "interrupted"
    turns, calls = (prompt.turns, prompt.tool_calls) if counted else (None, None)
    took = prompt.seconds

    meter = partial(_meter, limits)
    turn_limits = [name for name in ("max_turns", "turn_budget") if name in limits]
    found = [meter("Turns", name, turns) for name in turn_limits or ["max_turns"]]
    found += [
        meter("Tool calls", "tool_call_budget", calls),
        meter("Tokens", "token_budget", total.tokens, total.used),
        meter("Cost", "cost_budget", to_dollars(total.atto), total.cost),
        meter("Time", "time_budget", took),
    ]
    if "repeat_budget" in limits:
        found.append(meter("Repeats", "repeat_budget", _repeats(prompt.items) if counted else None))
    for name, (label, budget) in _COUNTED_IN_MOVES.items():
        if name in limits:
            found.append(meter(label, name, _moves_spending(prompt, root, budget)))
    return found


def of_accounts(
    prompt: StoredPrompt, ledger: Iterable[LedgerEntry], visits: Iterable[Visit]
) -> list[Json]:
    """What the prompt drew on each account. They have no gauge, as other runs draw on them too."""
    own = load_budget({"accounts": prompt.limits.get("accounts", ())}).accounts
    named = [(each.name, display.ceiling(each)) for each in own]
    named += (tuple(each) for visit in visits for each in visit.limits.get("accounts", ()))
    ceilings: dict[str, list[str]] = defaultdict(list)
    for name, ceiling in dict.fromkeys(named):
        ceilings[name].append(ceiling)
    sums = {name: Sum() for name in ceilings}
    for entry in ledger:
        for name in entry.accounts:
            sums.setdefault(name, Sum()).add(entry)
    return [
        {
            "label": f"Account {name}",
            "used": f"{spent.used}, {spent.cost}",
            "limit": " · ".join([*ceilings[name], "shared with other runs"]),
            "share": None,
        }
        for name, spent in sums.items()
    ]


def of_visits(visits: Iterable[Visit]) -> list[Json]:
    """For each node's or nested agent's limit on turns, tokens or cost: its fullest visit."""
    fullest: dict[tuple[StateKey, str], Json] = {}
    for place, limits, spent in visits:
        used = {
            "max_turns": spent.turns,
            "turn_budget": spent.turns,
            "token_budget": spent.tokens,
            "cost_budget": to_dollars(spent.atto),
        }
        for name in filter(limits.__contains__, used):
            meter = _meter(limits, place.state, name, used[name])
            if meter["share"] >= fullest.get((place, name), meter)["share"]:
                fullest[place, name] = meter
    return list(fullest.values())


def _meter(limits: Json, label: str, name: str, used: Any, text: str = "") -> Json:
    show = _SHOW.get(name, "{:,}".format)
    limit = Decimal(str(limits[name])) if name in limits else None
    share = None
    if limit is not None and used is not None:
        share = float(Decimal(used) / limit) if limit else 1
    return {
        "label": label,
        "used": text or ("not on record" if used is None else show(used)),
        "limit": "no overall limit" if limit is None else f"of {show(limit)} · {name}",
        "share": share,
    }


def _moves_spending(prompt: StoredPrompt, root: Json, budget: str) -> int:
    rows = {row["row"] for row in root.get("rows", ()) if budget in row.get("spends", ())}
    links = {(source, event) for source, event, _, spends in root["links"] if budget in spends}
    return sum(
        len(move.path) == 1 and (move.row in rows or (move.source, move.event) in links)
        for move in prompt.transitions
    )


def _repeats(items: Iterable[RunItem]) -> int:
    ran = (item for item in results_in(items) if item.status != "not_run")
    same = Counter((call_identity(item.call), item.result.content) for item in ran)
    return max(same.values(), default=1) - 1
