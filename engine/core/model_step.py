"""One turn's request: send, settle, and retry or fall back."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from haltwise.budgets.accounts import Draw
from haltwise.budgets.config import DEFAULT_OUTPUT_CAP, MAX_LOST_REQUESTS
from haltwise.budgets.errors import BudgetExceeded
from haltwise.budgets.ledger import Charge, Limit
from haltwise.budgets.price import Price, cost_of
from haltwise.budgets.usage import Bill, TokenUsage
from haltwise.engine.core.counting import CountTokens
from haltwise.engine.core.relay import Relay
from haltwise.engine.core.reserving import Reserving
from haltwise.engine.effects import AwaitBudget, Cut, Outcome, Raised, Returned, Wait
from haltwise.engine.events import RequestEvent, RetryEvent
from haltwise.engine.journal import labels
from haltwise.providers.deltas import Delta
from haltwise.providers.errors import LLMError, ModelError, ModelRefusal, OutputTruncated
from haltwise.providers.llm import LLM, LLMRequest, LLMResponse
from haltwise.states.errors import CheckpointError

if TYPE_CHECKING:
    from haltwise.engine.core.agent import AgentMachine

_NOTHING = TokenUsage(0, 0)


class ModelStep(Reserving):
    """One attempt at a turn's request. It is its own effect, and ends in a reply or another.

    A replay builds no request and touches no money: the journal has the charges.

    Args:
        llm_index: Which of the model's candidates it goes to.
        retries: How often that candidate has been retried.
        lost: How many of this turn's attempts were lost.
    """

    _machine: AgentMachine
    _error: LLMError
    _plan: Any
    _stored_usage: TokenUsage | None = None
    relay: Relay | None = None

    def __init__(
        self, machine: AgentMachine, model: LLM, llm_index: int = 0, retries: int = 0, lost: int = 0
    ) -> None:
        self._machine = machine
        self._model = model
        self._llm_index = llm_index
        self._retries = retries
        self._lost = lost
        self.llm = model.candidates[llm_index]
        self.stream = machine.episode.streaming
        self.settled = False
        self._price: Price | None = None
        self._highest = self.charge = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.llm.name

    def send(self, _: object = None) -> None:
        machine = self._machine
        stage, core = machine.stage, machine.core
        if machine.stopping:
            return
        if (stage.prepares or core.replays_unusual) and machine.prepares(self.send):
            return
        if stage.config.timeout is not None:
            self.timeout = stage.config.timeout - (self._count_seconds or 0)
        # The user's instructions may raise, so a replay must know whether they did.
        if core.takes_rare_decisions:
            core.decide("instructions", self._build, rare=True)
        elif not core.replaying:
            self._build()
        if not machine.scope.capped:
            self.issue()
        elif core.decide("count", self._needs_count, rare=True):
            self._count()
        elif not (self._try_to_reserve() or machine.stopping):
            waiter = AwaitBudget(self._has_room)
            core.await_budget(machine, waiter, self.send)
            if machine.screens and core.journal:
                core.journal.note_waiting_judge(waiter)
                core.post(self._clear_the_way)

    def issue(self) -> None:
        machine = self._machine
        if self.stream:
            machine.count_attempt()
            held = machine.early is not None
            self.relay = Relay(machine, machine.stage, machine.plan.guarded_tools, held)
        if machine.early:
            self.gated = machine.early.hold is None
        machine.episode.issue(machine, self, self._ended)

    def _build(self) -> None:
        machine = self._machine
        self.request = machine.request()
        try:
            self._price = self._highest = self.llm.price
            if machine.scope.capped:
                self._highest = self.llm.highest_price
                self._counted = self.llm.count_tokens(self.request)
                self._can_count = self._counted is None and self.llm.can_count(self.request)
                if not self.request.max_output_tokens:
                    self._most_output = self.llm.output_limit(self.request)
        except Exception as error:
            raise machine.blamed(self.llm.name, error) from error

    def restore(self) -> None:
        """After a replay: make this pending request one that can be sent."""
        self._build()
        if self._quote.cap and not self.settled:
            self.reserve()

    # Asking the provider for a count, before a request is refused.

    def _count(self) -> None:
        """Its time comes out of the request's timeout."""
        machine, began = self._machine, self._machine.core.now

        def request() -> LLMRequest:
            return getattr(self, "request", None) or machine.request()  # A replay built none.

        def ended(outcome: Outcome) -> None:
            count.take(outcome)
            if outcome is not Cut.LOST:
                self._count_seconds = min(machine.core.now - began, count.timeout or 0)
            self.send()

        count = CountTokens(machine.dialogue.bound, self.llm, request, self.timeout)
        machine.episode.issue(machine, count, ended)

    def on_text(self, delta: Delta) -> None:
        if self.relay and not self.cancelled:
            self.relay.take(delta)

    def release_text(self) -> None:
        """The input guardrails that this request overlapped have passed."""
        if self.relay and not self.cancelled:
            self.relay.release()

    # Settling.

    def settle(self, used: TokenUsage | None, error: str | None, sent: bool = True) -> Limit | None:
        """Close the reservation, and charge `used`, or else the reservation itself."""
        if self.settled:
            return None
        self.settled = True
        machine, held = self._machine, self._held
        scope, core = machine.scope, machine.core
        if held is not None:
            scope.release(held)
            if core.journal:
                core.journal.note_settled(self)
        if not sent:
            return None
        if used is None:
            charge = replace(self.reservation(), at=core.now, error=error)
        else:
            cost = 0 if used is _NOTHING else cost_of(used, self._price)
            accounts = scope.account_names
            charge = Charge(
                machine.path, self.llm.name, core.now, used, cost, False, error, accounts
            )
        scope.record(charge)
        self.charge = charge
        if core.journal:
            core.journal.charged(self.id, charge)
        if machine.sinks:
            machine.emit(RequestEvent(machine.path, charge.entry()))
        return scope.overbilled(held, charge) if held else None

    def settle_as(self, charge: Charge) -> None:
        """Settle it with the journal's charge, which the scopes above its run have had already."""
        self.settle(None, None, sent=False)
        self._machine.scope.record(charge, below=self._machine.episode.scope)
        self._stored_usage = None if charge.estimated else charge.used

    def drop(self) -> None:
        """It will never be reported. If it began, the journal needs a charge, even of nothing."""
        self.settle(_NOTHING if self.waits_for else None, "cancelled", sent=self.started)

    def _charge(self, used: TokenUsage | None, error: str | None, sent: bool = True) -> None:
        core = self._machine.core
        over = None if core.replaying else self.settle(used, error, sent)
        if core.journal:
            over = core.journal.recorded(labels.OVERBILLED, over)
        if over:
            why = "is at risk: the provider billed more than was reserved"
            self._machine.exceed(Limit(*over), why)

    def _ended(self, outcome: Outcome) -> None:
        machine = self._machine
        if isinstance(outcome, Returned):
            response = outcome.value
            used = self._stored_usage if machine.core.replaying else self._usage_of(response)
            self._charge(used, None)
            if used and machine.scope.capped:
                self._keep_bill(used)
            if response.stop in ("refusal", "length"):
                self._cut_short(response, used)
            else:
                machine.replied(response, self)
        elif isinstance(outcome, Raised):
            self._failed(cast(ModelError, outcome.error))
        elif outcome is Cut.TIMED_OUT:
            self._failed(
                LLMError(f"{self.name} gave no reply in {self.timeout} s.", kind="timeout")
            )
        else:
            why = "lost" if outcome is Cut.LOST else "cancelled"
            self._charge(None, why, sent=outcome is not Cut.SKIPPED)
            if outcome is Cut.RETRIED:
                ModelStep(machine, self._model).send()
            elif not machine.stopping:
                self.send_again()

    def send_again(self) -> None:
        machine = self._machine
        gave_way = machine.core.decide("gave way", lambda: self._gave_way or None, rare=True)
        lost = self._lost if gave_way else self._lost + 1
        if machine.core.decide(labels.LOST, lambda: lost > MAX_LOST_REQUESTS or None, rare=True):
            message = f"The request to {self.name} was lost to a crash or a cancel {lost} times."
            machine.fail(LLMError(message, kind="timeout", retryable=False))
        else:
            ModelStep(machine, self._model, self._llm_index, self._retries, lost).send()

    def _usage_of(self, ending: LLMResponse | ModelError) -> TokenUsage | None:
        """What it is charged for. With None, that is its reservation."""
        if isinstance(ending, LLMResponse):
            # Some services state zeros for a real reply, which a ceiling must not take on trust.
            used, least = ending.usage, 1 if self._machine.scope.capped else 0
            return used if used and used.input_tokens >= least and used.output_tokens >= 0 else None
        if isinstance(ending, LLMError):
            return ending.usage or (None if ending.billed else _NOTHING)
        return None

    def _cut_short(self, response: LLMResponse, used: TokenUsage | None) -> None:
        machine = self._machine
        if response.stop == "refusal":
            machine.refuse_content(for_size=False, said="refusal")
            machine.fail(ModelRefusal(f"{self.name} declined to answer."))
        elif (limit := self._quote.limit) and not self._stopped_below_its_cap(used):
            machine.exceed(
                limit,
                f"ran out in the middle of a reply, which had room for {self._quote.cap:,} tokens. "
                f"Raise {limit.name}, or set LLMConfig.max_output_tokens to what a reply needs",
            )
        else:
            hint = "Raise LLMConfig.max_output_tokens, or ask for less."
            machine.fail(
                OutputTruncated(f"The reply of {self.name} stopped at its output cap. {hint}")
            )

    def _keep_bill(self, used: TokenUsage) -> None:
        bound = self._machine.dialogue.bound

        def bill() -> Bill:
            return bound.bill_for(self.llm, self.request, used.input_tokens, used.output_tokens)

        if stored := self._machine.core.decide("bill", bill, rare=True):
            bound.keep(stored if type(stored) is Bill else Bill.load(stored))

    def _stopped_below_its_cap(self, used: TokenUsage | None) -> bool:
        """Whether it met the model's own limit, which may be below a cap that was raised."""
        cap = self._quote.cap or 0
        return used is not None and cap > DEFAULT_OUTPUT_CAP and used.output_tokens < cap

    def _failed(self, error: ModelError) -> None:
        machine = self._machine
        if not isinstance(error, LLMError):
            self._charge(None, type(error).__name__)
            machine.fail(error)
            return
        if error.account is not None:
            self._refused_by_account(error, error.account)
            return
        self._charge(self._usage_of(error), error.kind)
        self._error = error
        if machine.stopping or not self._try_to_retry():
            if error.kind in ("bad_request", "context_overflow") and not error.about_reply:
                machine.refuse_content(for_size=error.kind == "context_overflow", said=str(error))
            machine.fail(error)

    # Accounts.

    def billed(self, outcome: Outcome, draws: Sequence[Draw]) -> list[int] | None:
        vetted: Any = self.vet(outcome)
        used = self._usage_of(vetted.value if isinstance(vetted, Returned) else vetted.error)
        if used is None:
            return None
        cost = 0 if used is _NOTHING else cost_of(used, self._price) or 0
        tokens = used.input_tokens + used.output_tokens
        return [cost if draw.unit == "cost" else tokens for draw in draws]

    def _refused_by_account(self, error: LLMError, account: str) -> None:
        machine = self._machine
        self._charge(self._usage_of(error), None, sent=error.billed)
        if not account:
            machine.fail(CheckpointError(str(error)).caused_by(error.__cause__))
            return
        spent = BudgetExceeded(str(error), budget="accounts").on_account(account, error.renewal)
        machine.fail(spent, owner=machine.scope.owner_of(account) or machine.core.root.machine)

    # Retrying.

    def _try_to_retry(self) -> bool:
        self._plan = self._machine.core.decide("retry", lambda: self._next(self._error))
        return self._machine.fire("retry", self)

    def can_retry(self) -> bool:
        """Whether the retry policy or a fallback has another attempt. Raises `Refused`."""
        return self._plan is not None and self._machine.require(0, 0, self._plan[2])

    def retry(self) -> None:
        machine, (llm_index, retries, delay) = self._machine, self._plan
        llm_index = min(llm_index, len(self._model.candidates) - 1)
        again = ModelStep(machine, self._model, llm_index, retries, self._lost)
        machine.episode.take_as_handled([machine.cause(self._error)])
        machine.emit(RetryEvent(machine.path, self._error, delay, again.name))
        if delay:
            machine.episode.issue(machine, Wait(machine.core.now + delay), again.send)
        else:
            again.send()

    def _next(self, error: LLMError) -> Any:
        """Which candidate to try, after how many retries of it and what delay; or None."""
        if self.relay and self.relay.delivered:
            return None  # Another attempt would say the same words twice.
        machine = self._machine
        chance = zlib.crc32(f"{machine.core.run_id}{self.id}".encode()) / 2**32
        retry = machine.stage.config.next_retry(error, self._retries, chance)
        last = self._llm_index + 1 >= len(self._model.candidates)
        falls_back = not last and machine.attempt("falls_back_on", self._model.falls_back_on, error)
        if retry and not (falls_back and machine.scope.lacks(machine.core.now + retry[1], 0, 0)):
            return self._llm_index, *retry
        return (self._llm_index + 1, 0, 0) if falls_back else None
