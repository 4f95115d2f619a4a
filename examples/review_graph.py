"""A writer drafts a product note, and two reviewers check it at once until it passes.

python examples/review_graph.py "Write one sentence to announce the kettle."
"""

import sys

from pydantic import BaseModel

from haltwise import DONE, OK, Agent, Graph, Node, Parallel, Row, RunContext, Runner, ToolRetry

CATALOGUE = {
    "kettle": "1.7 litres, boils in three minutes, $42",
    "lamp": "dimmable, warm white, $65",
}
BANNED = ("best", "guarantee", "perfect", "free")


class Review(BaseModel):
    approved: bool
    advice: str = ""


def product_facts(product: str) -> str:
    """Look up the facts of a product."""
    if product.lower() not in CATALOGUE:
        raise ToolRetry(f"The products are: {', '.join(CATALOGUE)}.")
    return CATALOGUE[product.lower()]


def legal(draft: str) -> Review:
    used = [word for word in BANNED if word in draft.lower()]
    return Review(approved=not used, advice=f"Do not say: {', '.join(used)}." if used else "")


def assignment(ctx: RunContext) -> str:
    """Each visit starts afresh, so a second one is told the last draft and its reviews."""
    if "check" not in ctx.outputs:
        return ctx.outputs["brief"]
    advice = " ".join(each.advice for each in ctx.outputs["check"].values() if not each.approved)
    return f"{ctx.outputs['brief']}\nImprove this draft: {ctx.outputs['draft']}\n{advice}"


def approved(reviews: dict[str, Review]) -> bool:
    return all(each.approved for each in reviews.values())


def brief(request: str) -> str:
    return request.strip()


def publish(draft: str) -> str:
    return f"Published: {draft}"


def escalate(draft: str) -> str:
    return f"Sent to a human: {draft}"


writer = Agent(
    "writer",
    llm="local",
    instructions="Look up the product's facts, then write one plain sentence about it.",
    tools=[product_facts],
)
editor = Agent(
    "editor",
    llm="local",
    instructions="Approve the text if it is clear and polite. Otherwise give brief advice.",
    output_type=Review,
)

review = Graph(
    "review",
    nodes={
        "brief": brief,
        "draft": Node(writer, input=assignment),
        "check": Parallel(legal=legal, style=editor),
        "publish": Node(publish, input=lambda ctx: ctx.outputs["draft"]),
        "escalate": Node(escalate, input=lambda ctx: ctx.outputs["draft"]),
    },
    table=[
        Row("brief", OK, "draft"),
        Row("draft", OK, "check"),
        Row("check", OK, "publish", when=approved),
        Row("check", OK, "draft", limit=2),
        Row("check", OK, "escalate"),
        Row("publish", OK, DONE),
        Row("escalate", OK, DONE),
    ],
)

if __name__ == "__main__":
    prompt = " ".join(sys.argv[1:]) or "Write one sentence to announce the kettle."
    print(Runner.run_graph(review, prompt).final_output)
