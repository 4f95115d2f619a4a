"""What a report takes on trust. Each way in which a run can break a proof or a bound is here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from haltwise.budgets.config import MAX_LOST_REQUESTS, Account
from haltwise.states.agent import Agent, AgentTool
from haltwise.states.check.denials import can_deny
from haltwise.states.check.findings import listed
from haltwise.states.check.index import Code, Index, function_of, name_in_rule
from haltwise.states.check.report import Bound
from haltwise.states.check.rules import Automaton, Rule
from haltwise.states.definition import Definition

Proved = Sequence[tuple[Rule, Automaton]]

_NO_OTHER_WAITS = (
    "Stores, listeners and error handlers take no time, no call runs twice, and nobody is asked "
    "about a call in doubt."
)


def assumptions(
    index: Index,
    proved: Proved,
    of_sources: Iterable[str],
    bound: Bound,
    max_input_tokens: int | None,
    accounts: Sequence[Account],
) -> tuple[str, ...]:
    return (
        *of_sources,
        *_of_claims(index, proved, bound),
        *_of_code(index),
        *_of_guardrails(index),
        *(_of_proofs(index, proved) if proved else ()),
        *_of_repeats(index),
        *(_of_bound(bound, max_input_tokens) if index.agents else ()),
        *([_NO_OTHER_WAITS] if bound.seconds else ()),
        *_of_judges(index),
        *_of_accounts(accounts),
    )


def _of_claims(index: Index, proved: Proved, bound: Bound) -> Iterator[str]:
    counting = [automaton.covers for rule, automaton in proved if rule.kind in ("once", "total")]
    if not (counting or bound.totals):
        return
    counted = frozenset[Code]().union(*counting)
    names = listed(use.name for use in index.uses if use.code in counted or use.totals)
    yield f"A call of {names} that raises ToolRetry has had no effect."
    yield (
        f"A call of {names} that is in doubt counts once. Its repeat, under the same idempotency "
        "key or approved by a human, adds nothing, and a human rejects it only if it had no effect."
    )
    yield (
        "Keys and totals are for one thread. Another thread, or a run with none, starts afresh, "
        'except on keys with scope="store".'
    )


def _of_guardrails(index: Index) -> Iterator[str]:
    guardrails = [
        *(
            each
            for tool in index.tools
            for each in (*tool.guardrails.input, *tool.guardrails.output)
        ),
        *(each for agent in index.agents for each in agent.guardrails.output),
    ]
    if names := [each.name for each in guardrails if not can_deny([each])]:
        yield (
            f"No Verdict.deny comes from {listed(names)}, whose source returns only Verdict.allow "
            "and Verdict.trip."
        )


def _of_judges(index: Index) -> Iterator[str]:
    sides = [each.guardrails for each in index.target.reach] + [
        tool.guardrails for tool in index.tools
    ]
    if any(each.judges for each in sides):
        yield (
            "No judge reads a human's answer about a call in doubt, the result of its repeat, or "
            "the answer of an error handler that was called while output guardrails ran."
        )
        yield (
            f"No more than {MAX_LOST_REQUESTS} crashes cut off one look of a judge. Each can cost "
            "a request, and only budgets bound more of them."
        )


def _of_code(index: Index) -> Iterator[str]:
    handoffs = [handoff for agent in index.agents for handoff in agent.plan.handoffs]
    names = [
        *(tool.name for tool in index.tools if not isinstance(tool, AgentTool)),
        *(use.name for use in index.uses if not use.tool),
        *(handoff.hook.name for handoff in handoffs if handoff.hook),
    ]
    if names:
        yield (
            f"The code of {listed(names)} starts no run and calls no tool by itself. "
            "If it starts a run, only the limits bound that, and no rule covers it."
        )


def _of_proofs(index: Index, proved: Proved) -> Iterator[str]:
    yield (
        "The thread has only ever run under this definition. No proof covers the calls that it "
        "made under an older table or policy, or what those have led to."
    )
    yield "No prompt is given start_in, which puts an agent in a state without any row."
    if index.starts_afresh and not all(rule.is_over_data for rule, _ in proved):
        yield (
            "A graph's rules about order are about one prompt. The thread's next prompt starts "
            "them afresh."
        )
    yield (
        "A fork is a thread of its own, which begins with the prompts that it copied. Only keys "
        "and totals count its calls together with those of the thread that it came from."
    )
    yield (
        "What a human says of a call in doubt is true: an Answer in place of a result counts as "
        "that call's return, with all that leads to it, and a Reject means that it had no effect."
    )
    yield (
        "A call that runs again, after a crash or a pause or because a human approved the repeat, "
        "is still one call."
    )
    if any(rule.kind == "never_after" for rule, _ in proved):
        yield (
            "For never_after, a call that raises, or is cut off and handled as a failure, has "
            "stopped and has had no effect."
        )
    yield "No guard, guardrail, hook or error handler calls a function that a rule names."
    yield from _of_names(index, proved)


def _of_names(index: Index, proved: Proved) -> Iterator[str]:
    """What a reader could take a rule to cover, and it does not."""
    for rule, automaton in proved:
        names = set(map(name_in_rule, automaton.covers))
        functions = [*map(function_of, automaton.covers)]
        others = [
            str(use)
            for use in index.uses
            if use.code not in automaton.covers
            and (name_in_rule(use.code) in names or function_of(use.code) in functions)
        ]
        if others:
            yield (
                f"{rule!r} need not cover {listed(others)}, which only share a name or some code "
                "with what it names."
            )
        if agents := [a.name for a in _run_directly(index.target) if a in functions]:
            yield (
                f"{rule!r} is about {listed(agents)} as a tool only, and not as a node, a member "
                "or the target of a handoff."
            )


def _run_directly(target: Definition) -> Iterator[Definition]:
    """The definitions that run other than as a tool."""
    yield target
    for each in target.reach:
        if isinstance(each, Agent):
            yield from (handoff.agent for handoff in each.plan.handoffs)
        else:
            yield from each.parts()


def _of_repeats(index: Index) -> Iterator[str]:
    if names := [tool.name for tool in index.tools if isinstance(tool, AgentTool)]:
        yield (
            f"No human approves a repeat of {listed(names)} after it was cut off. An as_tool agent "
            "that runs again starts afresh, in its first state and with new turns."
        )


def _of_bound(bound: Bound, max_input_tokens: int | None) -> Iterator[str]:
    yield "Each run and resume gets the max_turns and budget that check was given, or lower ones."
    yield (
        "No Runner(llm=...) changes the requests, tokens, cost or seconds. They count each agent's "
        "own model, with its fallbacks and prices, or else one model with no fallbacks."
    )
    yield (
        "No request is lost to a crash or a cancel. Resumes send each turn's request again up to "
        f"{MAX_LOST_REQUESTS} times, which bound.resumed counts."
    )
    yield "No prompt is retried. Each Runner.retry sends requests again, which only budgets bound."
    if max_input_tokens:
        yield (
            f"No request is charged for more than {max_input_tokens:,} input tokens, even one that "
            "is cut off and charged by an estimate."
        )
    if bound.tokens or bound.cost:
        yield "Providers keep to the output cap, and bill no more input than was reserved."


def _of_accounts(accounts: Sequence[Account]) -> Iterator[str]:
    for name in dict.fromkeys(each.name for each in accounts if each.per):
        yield (
            f"The account {name!r} does not renew during a prompt. If it does, the prompt can "
            "spend its ceiling again."
        )
