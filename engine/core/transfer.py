"""A handoff under way: its filter of the history, and then its hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from haltwise.budgets.errors import RunError
from haltwise.engine.content import digest_of
from haltwise.engine.core.call import Call
from haltwise.engine.core.frame import Frame
from haltwise.engine.effects import RunHook
from haltwise.engine.journal import labels
from haltwise.engine.journal.codec import dump_message, load_message
from haltwise.providers.history import keep_whole_exchanges
from haltwise.providers.items import Message
from haltwise.states.agent import Handoff
from haltwise.states.callback import Callback
from haltwise.states.errors import CallbackError, HandoffError


class Transfer(Call):
    """One handoff. It completes with the messages that the target sees, or None for all.

    Args:
        at: The place of the model's call in its reply, unless a row decided this handoff.
        history: Gives the messages for the filter to choose from.
    """

    _kept: list[Message] | None = None

    def __init__(
        self,
        machine: Frame,
        handoff: Handoff,
        payload: Any,
        at: int | None,
        history: Callable[[Transfer], list[Message]],
    ) -> None:
        super().__init__(machine)
        self.handoff, self.payload, self.at, self._history = handoff, payload, at, history
        self.name, self.machine = handoff.schema.name, machine

    @property
    def what(self) -> str:
        return f"The on_handoff of {self.name}"

    def wrap(self, message: str) -> RunError:
        return HandoffError(f"{self.what} {message}")

    def start(self) -> None:
        try:
            if self.handoff.filter:
                self._kept = self._filtered(self.handoff.filter, self._history(self))
        except CallbackError as error:
            self.fail(HandoffError(str(error)).caused_by(error.__cause__))
            return
        if self.handoff.hook:
            super().start()
        else:
            self.returned(None)

    def _filtered(self, keep: Callback, messages: list[Message]) -> list[Message]:
        """What the user's filter keeps, less any reply or result that it parted from the other."""
        places = {id(message): at for at, message in enumerate(messages)}

        def record(kept: Any) -> list[Any]:
            whole = keep_whole_exchanges(list(kept))
            return [places[id(m)] if id(m) in places else dump_message(m) for m in whole]

        chosen = self.decide(labels.FILTER + self.name, keep, list(messages), record)
        return [messages[m] if isinstance(m, int) else load_message(m) for m in chosen]

    def input_digest(self) -> str:
        return digest_of(self.payload)

    def make_effect(self) -> RunHook:
        assert self.handoff.hook
        return RunHook(self.name, self.handoff.hook, self.payload)

    def returned(self, value: Any) -> None:
        self.complete(self._kept)
