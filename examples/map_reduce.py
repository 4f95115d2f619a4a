"""Summarise each support ticket at once, and then all the summaries in one digest.

python examples/map_reduce.py "T-1 T-2 T-3"
"""

import re
import sys

from haltwise import DONE, OK, Agent, BudgetConfig, Graph, Map, Node, Row, Runner, State, ToolRetry

TICKETS = {
    "T-1": "A customer's kettle arrived with a cracked lid.",
    "T-2": "A customer was charged twice for a lamp.",
    "T-3": "A customer's desk mat came a week late, and nobody answered their emails.",
}


def read_ticket(ticket_id: str) -> str:
    """Read a support ticket."""
    if ticket_id not in TICKETS:
        raise ToolRetry("There is no such ticket.")
    return TICKETS[ticket_id]


def split(request: str) -> list[str]:
    named = re.findall(r"T-\d+", request) or TICKETS
    return [f"What does {ticket} say happened?" for ticket in named]


def gather(summaries: list[object]) -> str:
    """A ticket that failed has its error in its place."""
    lines = (each if isinstance(each, str) else "(not read)" for each in summaries)
    return "Summarise these support tickets.\n" + "\n".join(f"- {line}" for line in lines)


reader = Agent(
    "reader",
    llm="local",
    instructions="Answer in one sentence.",
    states=[State("unread", tools=[read_ticket], can_reply=False), State("read")],
    table=[Row("unread", read_ticket, "read")],
)
reporter = Agent(
    "reporter", llm="local", instructions="You write short digests for a support team."
)

digest = Graph(
    "digest",
    nodes={
        "split": split,
        "read": Map(Node(reader, max_turns=3), max_items=20, max_concurrency=4, on_error="collect"),
        "gather": gather,
        "report": reporter,
    },
    table=[
        Row("split", OK, "read"),
        Row("read", OK, "gather"),
        Row("gather", OK, "report"),
        Row("report", OK, DONE),
    ],
)

if __name__ == "__main__":
    budget = BudgetConfig(token_budget=50_000)
    result = Runner.run_graph(digest, " ".join(sys.argv[1:]) or "T-1 T-2 T-3", budget=budget)
    print(result.final_output)
    for name, usage in result.usage_by.items():
        print(f"{name}: {usage.total_tokens} tokens")
