"""What a run has come to: its result, and the summary of that in its journal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from haltwise.budgets.ledger import usage_of
from haltwise.engine.copies import copied
from haltwise.engine.core.episode import Episode
from haltwise.engine.core.machine import Machine
from haltwise.engine.events import Status
from haltwise.engine.items import RunItem, items_of
from haltwise.engine.journal.carry import Carry
from haltwise.engine.journal.summaries import Standing, summary
from haltwise.engine.journal.thread import StoredPrompt
from haltwise.engine.policy.words import typed_in
from haltwise.engine.resolver import ranked
from haltwise.engine.result import RunResult
from haltwise.providers.history import History


class Reporting(Episode):
    """An episode that knows its thread's earlier prompts, and can say how it stands.

    Attributes:
        summarised: What the thread's last summary says that a next prompt would go on from.
    """

    machine: Machine
    earlier: Sequence[StoredPrompt] = ()
    summarised: Carry

    @property
    def holder(self) -> str:
        """Two threads that go on from one dump have the same first run."""
        first = self.earlier[0].run_id if self.earlier else self.core.run_id
        return str(self.core.forks.holder if self.core.forks else f"{first}-{self.thread_id}")

    def typed(self) -> Sequence[str]:
        if self.host:
            return () if self.owner else self.core.root.typed()
        before = (sent for prompt in self.earlier for sent in prompt.sent)
        return [each for sent in (*before, self.messages, *self.replies) for each in typed_in(sent)]

    def result_as(self, status: Status | None) -> RunResult[Any]:
        machine = self.machine
        if not (status or machine.finished or self.asks or self.busy):
            raise RuntimeError(f"{self.target.name} is stuck in {machine.position.place!r}.")
        status, errors, items = status or machine.status, ranked(machine.causes), machine.snapshot()
        seen = set(map(id, errors))
        return RunResult(
            status=status,
            final_output=machine.output if status == "completed" else None,
            new_items=items,
            last_agent=machine.agent,
            state=machine.surroundings()[0],
            usage=usage_of([machine.scope]),
            interrupts=self.interrupts,
            error=errors[0] if errors else None,
            errors=errors + [error for error in ranked(self.handled) if id(error) not in seen],
            outputs=copied(dict(machine.outputs)) if status == "paused" else dict(machine.outputs),
            usage_by={name: usage_of(scopes) for name, scopes in machine.accounts.items()},
            stopped_by=machine.stopped_by,
            summary=machine.summary(),
            thread_id=self.thread_id,
            _target=self.target,
            _earlier=self.earlier,
            _prompt=() if self.blocked == "prompt" else self.messages,
            _messages=History(machine.history(), {}),
            _moves=self.moves[:],
            _charges=machine.scope.charges[:],
        )

    def _prompt_items(self) -> list[RunItem]:
        return [] if self.blocked == "prompt" else list(items_of(self.target.name, self.messages))

    def summarise(self, result: RunResult[Any]) -> None:
        """Add the summary of a pause or an ending to the journal, unless it has one already."""
        journal, machine = self.core.journal, self.machine
        if journal is None or journal.is_summarised:
            return
        standing = Standing(
            status=result.status,
            prompt=self._prompt_items(),
            items=result.new_items,
            output=result.final_output,
            errors=result.errors,
            interrupts=result.interrupts,
            handled=len(result.errors) - len(ranked(machine.causes)),
            turns=result.usage.turns,
            tool_calls=result.usage.tool_calls,
        )
        before, after = self.summarised, machine.carried()
        journal.summarised(summary(journal.records, standing, before, after))
        after = after.unshared() if result.status == "paused" else after
        self.summarised = (
            replace(after, nodes={**before.nodes, **after.nodes}) if after.nodes else after
        )
