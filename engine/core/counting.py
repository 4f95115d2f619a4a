"""What happens to a request that does not fit: its provider counts it, or it is refused."""

from __future__ import annotations

import json
from collections.abc import Callable

from haltwise.budgets.usage import Bill
from haltwise.engine.core.input_bound import InputBound
from haltwise.engine.effects import Outcome, Returned, RunCode
from haltwise.providers.families import family_of
from haltwise.providers.llm import LLM, LLMRequest
from haltwise.providers.tokens import media_bound, media_in
from haltwise.states.callback import Callback

MAX_SECONDS = 20.0


class CountTokens(RunCode):
    """An effect that asks a provider how many tokens a request holds.

    Drivers perform it as any async function. The count is kept as a `Bill`, so it holds only for
    the request that was counted, even if a resume builds another.
    """

    gated = False

    def __init__(
        self, bound: InputBound, llm: LLM, request: Callable[[], LLMRequest], timeout: float | None
    ) -> None:
        # No tool can have this name, so the journal never takes it for one's call.
        super().__init__("count of tokens", Callback.of(self._count, "A count"))
        self._bound, self._llm, self._request = bound, llm, request
        self.timeout = min(MAX_SECONDS, timeout / 2) if timeout else MAX_SECONDS

    async def _count(self, _: object) -> str | None:
        request = self._request()
        tokens = await self._llm.acount_tokens(request)
        if type(tokens) is not int or tokens < 1:
            return None
        return json.dumps(self._bound.bill_for(self._llm, request, tokens, 0))

    def take(self, outcome: Outcome) -> None:
        """If it failed, the bound stays as it was."""
        if isinstance(outcome, Returned) and isinstance(outcome.value, str):
            self._bound.keep(Bill.load(json.loads(outcome.value)))


def refusal(llm: LLM, request: LLMRequest, tokens: int, needed: str, left: str, limit: str) -> str:
    """What follows "cannot pay for the next request"."""
    family = family_of(llm.name)
    files = [
        media_bound(each, family) for message in request.messages for each in media_in(message)
    ]
    if files and tokens >= max(files) >= family.context:
        change = "give its document inline as a sound, unencrypted PDF, whose pages can be counted"
    elif 2 * sum(files) > tokens:
        change = "send smaller images or fewer pages, inline and not by URL"
    elif len(request.messages) > 1:
        change = "send less of the history, with LLMConfig(history_window=...)"
    else:
        change = "shorten the prompt, the instructions or the tools"
    return (
        f", which needs up to {needed} for {tokens:,} tokens of input and the shortest reply, "
        f"with {left} left. Raise {limit}, or {change}"
    )
