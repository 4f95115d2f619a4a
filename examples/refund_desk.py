"""A refund desk that cannot refund before it has verified the customer.

haltwise run examples/refund_desk.py "I am ada@example.com, PIN 4417. Refund order A-17."
"""

import re

from pydantic import BaseModel

from haltwise import (
    Agent,
    Row,
    RunContext,
    State,
    ToolRetry,
    Verdict,
    before,
    function_tool,
)

PINS = {"ada@example.com": "4417", "bo@example.com": "9021", "cy@example.com": "3388"}
ORDERS = {
    "A-17": ("ada@example.com", "kettle", 42.0),
    "A-18": ("ada@example.com", "mug", 9.5),
    "B-40": ("bo@example.com", "lamp", 65.0),
    "C-02": ("cy@example.com", "desk mat", 18.0),
}
REFUNDS: dict[str, str] = {}
"""The payments made: the order for each idempotency key."""


class Receipt(BaseModel):
    order_id: str
    amount: float


def verify(email: str, pin: str) -> bool:
    """Check a customer's email address and PIN."""
    return PINS.get(email.lower()) == pin


def find_order(order_id: str) -> str:
    """Look an order up."""
    if order_id not in ORDERS:
        raise ToolRetry("There is no such order.")
    _, item, amount = ORDERS[order_id]
    return f"{order_id}: {item}, ${amount:.2f}"


@function_tool(idempotent=True, timeout=10)
def refund(ctx: RunContext, order_id: str) -> Receipt:
    """Refund an order."""
    find_order(order_id)
    REFUNDS[ctx.idempotency_key] = order_id
    return Receipt(order_id=order_id, amount=ORDERS[order_id][2])


def is_known(verified: bool) -> bool:
    return verified


def no_card_numbers(prompt: str) -> Verdict:
    if re.search(r"(\d[ -]?){13,19}", prompt):
        return Verdict.trip("Do not send card numbers.")
    return Verdict.allow()


desk = Agent(
    "refunds",
    llm="local",
    instructions="You run a refund desk.",
    input_guardrails=[no_card_numbers],
    states=[
        State("identify", instructions="First verify the customer.", tools=[verify]),
        State(
            "verified", instructions="Refund the order that they name.", tools=[find_order, refund]
        ),
        State("refunded", output_type=Receipt, next_prompt="verified"),
    ],
    table=[
        Row("identify", verify, "verified", when=is_known),
        Row("verified", refund, "refunded"),
    ],
)

rules = [before(verify, refund, when=is_known)]
"""What `haltwise check` proves, and `haltwise fuzz` tests."""
