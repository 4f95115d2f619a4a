"""A help desk whose members pass a question to the one who has the tool for it.

python examples/swarm.py "Where is my parcel for order A-17?"
"""

import sys

from haltwise import Agent, Runner, State, Swarm, SwarmConfig, ToolRetry

PARCELS = {"A-17": "out for delivery in Leeds", "B-40": "delivered on Monday"}
INVOICES = {"A-17": "$42.00, paid", "B-40": "$65.00, due on Friday"}


def look_up(records: dict[str, str], order_id: str) -> str:
    if order_id not in records:
        raise ToolRetry("There is no such order.")
    return records[order_id]


def track_parcel(order_id: str) -> str:
    """Find where an order's parcel is."""
    return look_up(PARCELS, order_id)


def read_invoice(order_id: str) -> str:
    """Find what an order costs, and whether it is paid."""
    return look_up(INVOICES, order_id)


triage = Agent(
    "triage",
    llm="local",
    instructions="Transfer questions about parcels to shipping, and about payment to billing.",
    states=[State("route", can_reply=False)],
)
shipping = Agent(
    "shipping", llm="local", instructions="Track the parcel, then answer.", tools=[track_parcel]
)
billing = Agent(
    "billing", llm="local", instructions="Read the invoice, then answer.", tools=[read_invoice]
)

# No member declares a handoff, so each can reach all the others. A reply ends the swarm.
help_desk = Swarm(
    "help_desk",
    members=[triage, shipping, billing],
    config=SwarmConfig(max_handoffs=4, max_turns=12),
)

if __name__ == "__main__":
    prompt = " ".join(sys.argv[1:]) or "Where is my parcel for order A-17?"
    result = Runner.run_swarm(help_desk, prompt)
    print(f"{result.state}: {result.final_output}")
