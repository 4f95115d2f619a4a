"""A model in the part of the user. It gets the target's answers as its prompts, on its own thread.

It sees what a user would, and none of the target's calls, results or errors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from haltwise.budgets.errors import describe
from haltwise.engine.content import shown
from haltwise.engine.driver.launch import RunOptions, launch
from haltwise.engine.interrupts import Interrupt
from haltwise.evals.case import Exchange, PlayFailed
from haltwise.evals.pool import Meter
from haltwise.providers.items import AssistantMessage, Message, UserMessage
from haltwise.states.agent import Agent
from haltwise.states.definition import Definition

END = "[END]"
OPENING = (
    f"You are the user in a chat. Write only your own messages, and {END} once the chat is over. "
    "Begin with your request."
)
NO_ANSWER = "(No answer.)"


async def next_message(
    user: Agent[Any], heard: Any, meter: Meter, context: Any
) -> tuple[str, bool]:
    """What it wrote before any `END`, and whether it has ended the chat."""
    options = RunOptions(context=context, checkpointer=meter.store, thread_id="user")
    result = await meter.run(launch(Definition, user, heard, options))
    if result.status != "completed":
        raise PlayFailed("user", describe(result.error) if result.error else f"it {result.status}")
    said = "" if result.final_output is None else shown(result.final_output)
    message, end, _ = said.partition(END)
    return message.strip(), bool(end or not message.strip())


def opening(exchanges: Sequence[Exchange]) -> list[Message]:
    """The scripted messages, as if the model had written them."""
    messages: list[Message] = [UserMessage(OPENING)]
    for each in exchanges:
        messages += AssistantMessage(shown(each.prompt)), UserMessage(seen(each))
    return messages


def seen(exchange: Exchange) -> str:
    questions = "\n".join(filter(None, map(_question, exchange.result.interrupts)))
    return exchange.text.strip() or questions or NO_ANSWER


def _question(asked: Interrupt) -> str:
    """Empty for what is put to the staff, which the user would not see."""
    if asked.by_user:
        return f"Confirm {asked.tool} with {shown(asked.arguments)}?"
    return asked.question or ""
