"""What a request may cost at most, and holding that on the ledger before it is sent."""

from __future__ import annotations

from copy import copy

from haltwise.budgets.accounts import Balance, Caps, Draw, draws_on, grant
from haltwise.budgets.config import DEFAULT_OUTPUT_CAP, MIN_OUTPUT_CAP
from haltwise.budgets.frozen import with_field
from haltwise.budgets.ledger import Charge, Limit, Quote, Scope
from haltwise.budgets.price import Price
from haltwise.budgets.usage import TokenUsage
from haltwise.engine.core.counting import refusal
from haltwise.engine.core.machine import Refused
from haltwise.engine.core.requester import Requester
from haltwise.engine.effects import CallModel, Cut
from haltwise.engine.journal import labels
from haltwise.providers.tokens import preamble_bound

_UNSPENT = Balance(0, 0, 0)


class Reserving(CallModel):
    """The part of a request that reserves what it may cost.

    Attributes:
        settled: Its reservation is closed.
    """

    settled: bool
    _machine: Requester
    _highest: Price | None
    _counted: int | None = None
    _count_seconds: float | None = None
    _can_count = _gave_way = False
    _most_output = 0
    _held: Charge | None = None
    _quote = Quote(None)

    def _input_bound(self) -> int:
        if self._counted is None:
            bound, request = self._machine.dialogue.bound, self.request
            capped = self._machine.scope.capped
            self._counted = bound.of(self.llm, request) if capped else bound.from_bytes(request)
        return self._counted

    def _needs_count(self) -> bool | None:
        asked = self._count_seconds is not None
        if asked or not self._can_count or self._ask_ledger().cap != 0:
            return None
        return self._machine.scope.quote(1, MIN_OUTPUT_CAP, self._highest).cap != 0 or None

    def _ask_ledger(self) -> Quote:
        journal = self._machine.core.journal
        if journal and journal.has_waiting_judge() and not self._machine.screens:
            return Quote(None)
        cap = self.request.max_output_tokens or min(DEFAULT_OUTPUT_CAP, self._most_output)
        return self._machine.scope.quote(self._input_bound(), cap, self._highest, self._most_output)

    def _has_room(self) -> bool:
        return not hasattr(self, "request") or self._ask_ledger().cap is not None

    def _clear_the_way(self) -> None:
        """This judge must wait only for requests that will end without its verdict.

        So those that the journal may hold back give up their reservations. No request but a
        judge's reserves while a judge waits.
        """
        core = self._machine.core
        assert core.journal
        for other in reversed([*core.journal.reserving]):
            if isinstance(other, Reserving) and core.journal.has_waiting_judge():
                other._give_way()

    def _give_way(self) -> None:
        core = self._machine.core
        if self.gated and (self.waits_for == "verdict" or not self.started) and not self.cancelled:
            self._gave_way = True
            core.cancel(self)
            core.step(self, Cut.SKIPPED, core.now)

    def _try_to_reserve(self) -> bool:
        cap, limit = self._machine.core.decide(labels.QUOTE, self._ask_ledger)
        self._quote = Quote(cap, limit and Limit(*limit))
        return self._machine.fire("reserve", self)

    def can_reserve(self) -> bool:
        """False if it must wait for requests in flight. Raises `Refused`."""
        if self._quote.cap == 0:
            raise Refused(self._unaffordable)
        return self._quote.cap is not None

    def _unaffordable(self) -> None:
        machine = self._machine
        limit = self._quote.limit
        assert limit

        def explain() -> str:
            tokens = self._input_bound()
            needed, left = machine.scope.shortfall(limit, tokens, self._highest)
            return refusal(self.llm, self.request, tokens, needed, left, limit.name)

        if cause := machine.core.decide("too dear", self._too_dear, rare=True):
            machine.refuse_content(for_size=True, said="too dear" if cause == "messages" else "")
        why = machine.core.decide("shortfall", explain, rare=True)
        machine.exceed(limit, f"cannot pay for the next request{why or ''}")

    def _too_dear(self) -> str | None:
        """What the same budget would refuse in the next prompt too: its "messages", or "all"."""
        unspent = Scope(None, None, 0, None, self._machine.episode.machine.scope.budget)

        def fits(tokens: int) -> bool:
            return unspent.quote(tokens, MIN_OUTPUT_CAP, self._highest).cap != 0

        if fits(self._input_bound()):
            return None
        return "messages" if fits(2 * preamble_bound(self.request)) else "all"

    def reserve(self) -> None:
        if not self._machine.core.replaying:
            assert self._quote.cap
            self.request = with_field(self.request, "max_output_tokens", self._quote.cap)
            self._held = self._at_most(self._quote.cap)
            self._machine.scope.hold(self._held)
            if journal := self._machine.core.journal:
                journal.note_reserved(self)

    def reservation(self) -> Charge:
        """The most that it can be billed. No account grants more than it would if unspent."""
        if self._held and self._machine.scope.accounts:
            draws, caps = self.draws()
            return self._at_most(grant(draws, [_UNSPENT] * len(draws), caps).cap or 0)
        return self._held or self._at_most(self.request.max_output_tokens or DEFAULT_OUTPUT_CAP)

    def _at_most(self, cap: int) -> Charge:
        machine, price, tokens = self._machine, self._highest, self._input_bound()
        cost = None
        if price:
            fixed, rate = price.worst(tokens)
            cost = fixed + rate * cap
        used, accounts = TokenUsage(tokens, cap), machine.scope.account_names
        return Charge(machine.path, self.name, machine.core.now, used, cost, True, None, accounts)

    # Accounts. Its driver reserves on them, since that takes the store.

    def draws(self) -> tuple[list[Draw], Caps]:
        tokens, price, most = self._input_bound(), self._highest, self.request.max_output_tokens
        assert most
        usual = self._machine.stage.config.max_output_tokens or DEFAULT_OUTPUT_CAP
        cost = price.worst(tokens) if price else None
        draws = draws_on(self._machine.scope.accounts, tokens, cost)
        return draws, Caps(min(MIN_OUTPUT_CAP, most), min(usual, most), most)

    def lower_cap(self, cap: int) -> None:
        """The accounts have granted this much, so no estimate of it may be for more."""
        if cap == self.request.max_output_tokens:
            return
        scope, held = self._machine.scope, self._held
        self.request, self._held = with_field(self.request, "max_output_tokens", cap), None
        if held and not self.settled:
            scope.release(held)
            self._held = self._at_most(cap)
            scope.hold(self._held)

    def copy_to_send(self, cap: int) -> Reserving:
        """A copy with this cap, which a driver can send and leave the ledger as it is."""
        own = copy(self)
        own._held = None
        own.lower_cap(cap)
        return own
