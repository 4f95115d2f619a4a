"""The provider in a simulation: it delivers a step's reply, and bills the accounts for it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from haltwise.budgets.config import DEFAULT_OUTPUT_CAP
from haltwise.budgets.usage import TokenUsage
from haltwise.engine.driver.accounts import Reservation, metered
from haltwise.engine.effects import CallModel, Outcome, Raised, Returned
from haltwise.engine.stores.memory import MemoryCheckpointer
from haltwise.providers.errors import LLMError
from haltwise.providers.items import AssistantMessage
from haltwise.providers.llm import LLM, LLMRequest, LLMResponse
from haltwise.providers.tokens import MESSAGE_ALLOWANCE, family_for, message_bound, preamble_bound
from haltwise.testing.driver import at_once
from haltwise.testing.scripted import ScriptedLLM
from haltwise.testing.stand_in import StandIn

_BYTES_A_TOKEN = 4


class SaysOk(StandIn):
    """A stand-in that says "OK.". Only a run that the user's real code starts ever calls it."""

    def __init__(self, own: LLM | None, _: object = None) -> None:
        super().__init__(own or ScriptedLLM([]), self._say_ok)

    def count_tokens(self, request: LLMRequest) -> None:
        """A model's own count may be a request to its provider."""

    @staticmethod
    async def _say_ok(*_: object) -> LLMResponse:
        return LLMResponse("OK.", usage=TokenUsage(1, 1))


class Store(MemoryCheckpointer):
    """A simulation's store. It settles at once, so that a request needs no event loop."""

    def settle_soon(self, holder: str, amounts: Sequence[int]) -> bool:
        at_once(self.settle(holder, amounts))
        return True


def input_tokens(effect: CallModel, modes: Collection[str]) -> int:
    request, family = effect.request, family_for(effect.llm, effect.request)
    memo = getattr(request.messages, "memo", {})  # So that a long run is read only once.
    done, size = memo.get((input_tokens, family), (0, 0))
    size += sum(message_bound(each, family) for each in request.messages[done:])
    memo[input_tokens, family] = len(request.messages), size
    size += preamble_bound(replace(request, messages=()), family, size)
    return int(size) // (1 if "is billed in full" in modes else _BYTES_A_TOKEN)


def deliver(
    effect: CallModel, said: LLMResponse | LLMError, tokens_in: int, modes: Collection[str]
) -> Outcome:
    """The request reserves on its accounts only now, so that none has to wait for another."""

    async def send(request: LLMRequest) -> LLMResponse:
        if isinstance(said, LLMError):
            raise said
        if effect.stream:
            effect.on_text(said.text)
        cap = request.max_output_tokens or DEFAULT_OUTPUT_CAP
        size = message_bound(AssistantMessage(said.text, said.calls)) - MESSAGE_ALLOWANCE
        output = cap if "is billed in full" in modes else min(cap, size // _BYTES_A_TOKEN + 1)
        usage = None if "gets no usage" in modes else TokenUsage(tokens_in, output)
        return replace(said, usage=usage)

    try:
        if not effect.frame.scope.accounts:
            return Returned(at_once(send(effect.request)))
        reservation = Reservation(effect)
        at_once(reservation.ask_during(_admit))
        return at_once(metered(effect, send, reservation))
    except LLMError as error:
        return Raised(error)


async def _admit() -> bool:
    """There is no journal to write to the store first."""
    return True
