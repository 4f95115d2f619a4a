"""The definitions that the docs draw. `python -m tests.states.diagram_docs` redraws them."""

from haltwise import DONE, OK, Agent, Graph, Node, Parallel, Row


def search(query: str) -> str:
    """Search the archive."""
    return f"Nothing on {query}."


def approved(reviews: dict[str, str]) -> bool:
    return all(review == "yes" for review in reviews.values())


def publish(draft: str) -> str:
    return f"Published: {draft}"


def escalate(reviews: dict[str, str]) -> str:
    return f"Sent to an editor: {reviews}"


agent = Agent("agent")
"""With `phases`, this is the run machine."""

review = Graph(
    "review",
    nodes={
        "draft": Agent("writer", tools=[search]),
        "check": Parallel(legal=Agent("lawyer"), style=Agent("editor")),
        "publish": Node(publish, input=lambda ctx: ctx.outputs["draft"]),
        "escalate": escalate,
    },
    table=[
        Row("draft", OK, "check"),
        Row("check", OK, "publish", when=approved),
        Row("check", OK, "draft", limit=2),
        Row("check", OK, "escalate"),
        Row("publish", OK, DONE),
        Row("escalate", OK, DONE),
    ],
)
