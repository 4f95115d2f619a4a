"""All that a browser is ever told of an error: a code, and a fixed sentence."""

from __future__ import annotations

from ag_ui.core import RunErrorEvent

from haltwise.budgets.errors import LimitError
from haltwise.providers.errors import ModelError
from haltwise.states.errors import GuardrailStop

MESSAGES = {
    "busy": "The last message is still being answered.",
    "paused": "This conversation is waiting for a decision.",
    "forbidden": "You may not do that in this conversation.",
    "invalid_message": "A message takes text, and images, PDFs and text files sent inline.",
    "invalid_answer": "That answer does not fit what was asked.",
    "blocked": "That was not allowed.",
    "limit": "A limit was reached.",
    "model": "The model gave no answer.",
    "failed": "Something went wrong.",
}


class Refusal(Exception):
    """A message or an answer that is not taken. Its `code` is one of `MESSAGES`."""

    def __init__(self, code: str) -> None:
        self.code = code


def code_of(error: Exception) -> str:
    codes = {GuardrailStop: "blocked", LimitError: "limit", ModelError: "model"}
    return next((code for kind, code in codes.items() if isinstance(error, kind)), "failed")


def run_error(code: str) -> RunErrorEvent:
    return RunErrorEvent(code=code, message=MESSAGES[code])
