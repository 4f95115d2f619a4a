"""The contract between the engine and a model."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from haltwise.budgets.config import DEFAULT_OUTPUT_CAP, MAX_OUTPUT_CAP
from haltwise.budgets.errors import UsageError
from haltwise.budgets.frozen import quick_init
from haltwise.budgets.price import Price
from haltwise.budgets.usage import TokenUsage
from haltwise.providers.config import DEFAULT_CONFIG, LLMConfig
from haltwise.providers.deltas import OnDelta, ReasoningDelta
from haltwise.providers.deltas import OnText as OnText
from haltwise.providers.errors import LLMError
from haltwise.providers.items import Media, Message, Native, ToolCall
from haltwise.providers.phrases import PHRASES, Phrases

Stop = Literal["end", "tool_calls", "length", "refusal"]
Ceiling = Literal["token_budget", "cost_budget"]

_ABOUT_THE_CAP = r"(?i)max\w*[ _]?(\w+ )?tokens|request too large"

user_code: ContextVar[Any] = ContextVar("haltwise.user_code", default=None)
"""Set by a driver while a tool, node or guardrail runs: how a nested run finds its parent."""

remembers_tiers: ContextVar[bool] = ContextVar("haltwise.remembers_tiers", default=True)
"""Unset by a driver that works each reservation out again in a replay, and must get the same."""


@dataclass(frozen=True, slots=True)
class Schema:
    """A tool's parameters, or the shape of a structured output. Always a JSON object schema."""

    name: str
    schema: dict[str, Any]
    description: str | None = None
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Where adapters keep what they derive from the schema, so that they derive it once."""


@quick_init
@dataclass(frozen=True, slots=True)
class LLMRequest:
    """One request. `turn`, `agent` and `state` are for the `LLM`, and are never sent on.

    Attributes:
        max_output_tokens: The cap to send: the config's, or what a budget affords.
        must_call: The state takes no reply. The engine enforces that whatever the provider does.
        turn: This agent run's steps, counted from 1.
        state_instructions: The end of `instructions`, if a state added it to the agent's own.
    """

    messages: Sequence[Message]
    instructions: str | None = None
    tools: tuple[Schema, ...] = ()
    output: Schema | None = None
    config: LLMConfig = DEFAULT_CONFIG
    max_output_tokens: int | None = None
    must_call: bool = False
    turn: int = 1
    agent: str = ""
    state: str | None = None
    phrases: Phrases = field(default=PHRASES, repr=False)
    state_instructions: str = field(default="", repr=False)

    @property
    def instruction_parts(self) -> list[str]:
        """The agent's instructions and the state's, so that a cache can keep the first."""
        whole, own = self.instructions or "", self.state_instructions
        first = whole.removesuffix(f"\n\n{own}") if own else whole
        parts = [whole] if first == whole else [first, own]
        return [part for part in parts if part.strip()]


@quick_init
@dataclass(frozen=True, slots=True)
class LLMResponse:
    """One reply. Without `usage`, the request is charged at its reservation.

    With `stop="refusal"`, `text` is the model's explanation, if it gave one. `reasoning` is what
    the model showed of it, for people to read: only `native` is sent back.
    """

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    usage: TokenUsage | None = None
    stop: Stop = "end"
    native: Native | None = None
    reasoning: str = ""


class LLM(ABC):
    """A model. Implement `acomplete`, and raise `LLMError` when a request fails.

    An `LLM` sends one request per call and never retries: the engine does that, on the ledger.
    """

    @abstractmethod
    async def acomplete(self, request: LLMRequest) -> LLMResponse: ...

    async def astream(self, request: LLMRequest, on_text: OnText) -> LLMResponse:
        """As `acomplete`, but await `on_text` with each piece of the reply's text as it comes.

        To stream reasoning and arguments too, give them to `OnDelta.of(on_text)`.
        """
        response = await self.acomplete(request)
        if response.reasoning:
            await OnDelta.of(on_text)(ReasoningDelta(response.reasoning))
        if response.text:
            await on_text(response.text)
        return response

    @property
    def name(self) -> str:
        """How the ledger, logs and errors name this model."""
        return type(self).__name__

    @property
    def provider(self) -> str:
        """Who serves it, for telemetry."""
        return "custom"

    @property
    def url(self) -> str | None:
        """Where its requests go, for telemetry, which records only the host and port."""
        return None

    @property
    def price(self) -> Price | None:
        """What its tokens cost, if known. A `cost_budget` needs it."""
        return None

    @property
    def highest_price(self) -> Price | None:
        """The price that a request is reserved at, if it may be billed above `price`."""
        return self.price

    def output_limit(self, request: LLMRequest) -> int:
        """The most that it writes for a request with no cap. A budget never sets a higher one."""
        return MAX_OUTPUT_CAP

    def count_tokens(self, request: LLMRequest) -> int | None:
        """An upper bound on the input that will be billed, or None to have it estimated."""
        return None

    def can_count(self, request: LLMRequest) -> bool:
        """Whether `acount_tokens` is worth asking before a budget refuses `request`."""
        return False

    async def acount_tokens(self, request: LLMRequest) -> int | None:
        """As `count_tokens`, from the provider, which must not bill for it."""
        return None

    def why_unbounded(self, config: LLMConfig, ceiling: Ceiling) -> str | None:
        """Why a request under `config` could be billed more than `ceiling` reserves for it.

        None means that it cannot. Given a reason, a run under that ceiling is refused before its
        first request, and `check` reports no bound.
        """
        return None

    @property
    def candidates(self) -> tuple[LLM, ...]:
        """The models that the engine tries in order, each at its own price."""
        return (self,)

    def falls_back_on(self, error: LLMError) -> bool:
        """Whether `error` sends the request on to the next of `candidates`."""
        return True


class Adapter(LLM):
    """A real model, to which haltwise itself sends the requests."""

    _tier_price: Price | None = None
    _highest_cap: int | None = None

    @property
    def highest_price(self) -> Price | None:
        return self._tier_price or self.price

    def _note_tier(self, price: Price | None) -> None:
        """A reply was served at `price`. That may be the account's default, so the next may be."""
        known = self.highest_price
        if price and known and price.worst(1) > known.worst(1) and remembers_tiers.get():
            self._tier_price = price

    @abstractmethod
    async def _ask(self, request: LLMRequest, on_delta: OnDelta | None) -> LLMResponse:
        """Send one request, and stream its reply if there is an `on_delta`."""

    async def acomplete(self, request: LLMRequest) -> LLMResponse:
        refuse_inside_user_code(self)
        return await self._send(request, None)

    async def astream(self, request: LLMRequest, on_text: OnText) -> LLMResponse:
        refuse_inside_user_code(self)
        return await self._send(request, OnDelta.of(on_text))

    def _send(self, request: LLMRequest, on_delta: OnDelta | None) -> Awaitable[LLMResponse]:
        cap = request.max_output_tokens
        if cap and cap > DEFAULT_OUTPUT_CAP and not request.config.max_output_tokens:
            return self._ask_within_limit(request, on_delta, min(cap, self._highest_cap or cap))
        return self._ask(request, on_delta)

    async def _ask_within_limit(
        self, request: LLMRequest, on_delta: OnDelta | None, cap: int
    ) -> LLMResponse:
        """Send a request whose cap a budget chose, which may be above the server's own limit.

        A rejection is free, so the cap goes down by powers of two, all under the one reservation.
        """
        limit = None
        while True:
            try:
                response = await self._ask(replace(request, max_output_tokens=cap), on_delta)
            except LLMError as error:
                too_high = error.kind == "context_overflow" or re.search(_ABOUT_THE_CAP, str(error))
                if error.billed or error.usage or not too_high or cap <= DEFAULT_OUTPUT_CAP:
                    raise
                limit = cap = 1 << ((cap - 1).bit_length() - 1)
                continue
            # For a long request, a cap may be too high that a short one leaves room for.
            if limit and _is_shorter(request, limit):
                self._highest_cap = limit
            return response


def _is_shorter(request: LLMRequest, characters: int) -> bool:
    """Whether all that it sends is less than `characters`. A file may be of any length."""
    sent = [request.instructions, request.tools, request.output, *request.messages]
    parts = (getattr(each, "parts", None) or getattr(each, "media", ()) for each in sent)
    has_files = any(isinstance(part, Media) for each in parts for part in each)
    return not has_files and len(repr(sent)) < characters


class ImpureCode(UsageError):
    """The user's code reached for a model where no budget or journal would cover it."""


def refuse_inside_user_code(llm: LLM) -> None:
    """Adapters call this first, because a request from a tool would escape the budgets."""
    if user_code.get() is not None:
        raise ImpureCode(
            f"{llm.name} was called directly inside a tool, node or guardrail, where no budget "
            "covers it. From a tool or node, use Runner.arun(agent, ...). Guardrails must be pure."
        )
