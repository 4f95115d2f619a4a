"""The calls of one reply: which may run, in what order, and exactly one result for each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from haltwise.budgets.errors import describe
from haltwise.budgets.ledger import Limit
from haltwise.engine.content import result_content, truncate
from haltwise.engine.core.arguments import claims_the_same
from haltwise.engine.core.machine import Refused
from haltwise.engine.core.permit import Approver
from haltwise.engine.core.reading import read_json
from haltwise.engine.core.tool_call import DoubtedCall, ToolRun
from haltwise.engine.doubts import Doubt
from haltwise.engine.effects import WITHHELD
from haltwise.engine.events import ToolDeniedEvent, ToolEndEvent
from haltwise.engine.items import ToolResultItem, ToolStatus, call_identity
from haltwise.engine.journal import labels
from haltwise.providers.items import AssistantMessage, Media, Message, ToolCall, ToolResult
from haltwise.states.agent import Handoff
from haltwise.states.counters import admission
from haltwise.states.policy.sources import FromContext, within
from haltwise.states.run_table import NEXT_PROMPT, tool_event
from haltwise.states.schema import Invalid
from haltwise.states.tool import Tool

if TYPE_CHECKING:
    from haltwise.engine.core.agent import AgentMachine

_EVENTS = {"ok": "returned", "failed": "failed", "rejected": "rejected", "denied": "denied"}


class Batch:
    """One reply's calls. They are dispatched in order, and enter the history in that order."""

    _earlier: Sequence[ToolResultItem] = ()
    """The results of calls in doubt that a human has settled, which the model must hear too."""

    def __init__(self, machine: AgentMachine, calls: tuple[ToolCall, ...]) -> None:
        self._machine = machine
        self.calls = calls
        self._asked = machine.stage
        self._paid = self._next = self._committed = self._open = 0
        self._alone = False
        self._last: ToolRun | None = None
        self._results: list[ToolResultItem | None] = [None] * len(calls)
        tools = machine.stage.tools
        self._listed = [call for call in calls if call.name in tools]

    # The budget. All of a reply's calls are paid for at once, so it is never half carried out.

    def can_pay(self) -> bool:
        """Raises `Refused`."""
        machine = self._machine
        if machine.scope.counts_repeats:
            self._mind_repeats()
        return machine.require(0, len(self._listed))

    def _mind_repeats(self) -> None:
        machine, calls = self._machine, Counter[Any](map(call_identity, self._listed))
        if limit := machine.core.decide(
            labels.REPEATS, partial(machine.scope.lacks_repeats, calls), rare=True
        ):
            why = "allows no more repeats of an identical call"
            raise Refused(partial(machine.exceed, Limit(*limit), why))

    def pay(self) -> None:
        self._paid = len(self._listed)
        self._machine.scope.spend(0, self._paid)

    # Dispatch.

    def advance(self) -> None:
        machine, calls = self._machine, self.calls
        while self._committed < self._next and (item := self._results[self._committed]):
            self._committed += 1
            machine.add_result(item)
        while self._next < len(calls):
            at, stage = self._next, machine.stage
            call = calls[at]
            name = call.name
            moving = name in stage.moving
            if machine.stopping or (self._open and (moving or self._is_full())):
                return
            tool = stage.tools.get(name) if name in self._asked.offered else None
            if tool and name in stage.limited and not machine.usable(name):
                if self._open:  # One of those may yet give its use back.
                    return
                tool = None
            if tool is None:
                self._next += 1
                if name not in self._asked.handoffs:
                    self._unavailable(at)
            elif (stage.moving and self._settle_doubt(call)) or (
                (tool.policy or machine.core.replays_unusual) and self._waits(tool, call)
            ):
                return
            else:
                self._next += 1
                self._dispatch(at, call, tool, moving)
        if self._open or machine.stopping:
            return
        if (calls and self._committed == len(calls)) or not self._goes_elsewhere():
            self.close()
            if calls:
                machine.next_turn("results")
            else:
                machine.begin_prompt("results")

    def _is_full(self) -> bool:
        return self._alone or self._open >= self._machine.agent.max_concurrent_tools

    def _dispatch(
        self,
        at: int,
        call: ToolCall,
        tool: Tool,
        moving: bool,
        approver: Approver | None = None,
    ) -> None:
        machine = self._machine
        try:
            arguments, bare = read_json(machine, tool.shape, call.arguments.strip() or "{}")
        except Invalid as problem:
            self.put(at, "invalid", machine.phrases.bad_arguments.format(problem=problem))
            return
        except Exception as error:  # One of the user's validators.
            blamed = ToolRun(machine, at, call, tool, {}, "{}").blame(error)
            machine.fail(blamed, machine.spawned + 1)
            return
        if call.name in machine.stage.limited:
            machine.counts.apply(machine.stage.limited[call.name].on_start)
        self._open += 1
        self._alone = moving
        machine.adopt(ToolRun(machine, at, call, tool, arguments, bare, approver), self._ended)

    def _settle_doubt(self, but: ToolCall | None) -> bool:
        """Whether a call in doubt must first tell the table which way it went."""
        machine = self._machine
        return self._settle(machine.moving_doubt(machine.plan, machine.stage, but))

    def _settle(self, doubt: Doubt | None) -> bool:
        if doubt and not self._open:
            self._open, self._alone = 1, True
            self._machine.adopt(DoubtedCall(self._machine, doubt), self._ended)
        return doubt is not None

    def _waits(self, tool: Tool, call: ToolCall) -> bool:
        """Whether its policy cannot be judged yet."""
        core, tools = self._machine.core, self._machine.stage.once_named

        def holds_its_key(doubt: Doubt) -> bool:
            other = None if doubt.within else tools.get(doubt.name)
            return other is not None and claims_the_same(tool, call, other, doubt)

        if self._open and core.decide(f"waits {call.id}", partial(self._reads, tool), rare=True):
            return True
        if not (core.doubts or core.takes_rare_decisions):
            return False
        return self._settle(core.recall(f"claimed {call.id}", holds_its_key))

    def _reads(self, tool: Tool) -> bool | None:
        """Whether a call under way may give it values. Any code may run a source in its turn."""
        machine, policy = self._machine, tool.policy
        assert policy
        sources = [machine.episode.catalog.family(s.tool, machine.agent) for s in policy.reads]
        every = (each for need in policy.needs for each in within(need.source))
        reads_context = any(isinstance(each, FromContext) for each in every)
        for run in machine.live if sources or reads_context else ():
            if isinstance(run, ToolRun):
                apart = run.tool is tool or run.tool.requires_approval or run.tool.policy
                if run.agent or not apart or any(run.name in each.names for each in sources):
                    return True
        return None

    def _goes_elsewhere(self) -> bool:
        """The tools are done. The first handoff that is still allowed wins."""
        machine = self._machine
        ways = [at for at in range(self._committed, len(self.calls)) if not self._results[at]]
        if (ways or not self.calls) and machine.stage.moving and self._settle_doubt(None):
            return True
        for at in ways:
            name = self.calls[at].name
            handoff = self._asked.handoffs[name]
            if handoff not in machine.stage.offered:
                self._unavailable(at)
            elif self._transfer(at, handoff):
                return True
        return not self.calls and machine.try_rows(NEXT_PROMPT, None)

    def _transfer(self, at: int, handoff: Handoff) -> bool:
        machine, text = self._machine, self.calls[at].arguments.strip() or "{}"
        try:
            shape = handoff.payload
            payload = shape and machine.attempt("input_type", read_json, machine, shape, text)[0]
        except Invalid as problem:
            self.put(at, "invalid", machine.phrases.bad_arguments.format(problem=problem))
            return False
        self.put(at, "ok", machine.phrases.handed_off)
        self.skip_rest()
        machine.fire("transfer", (handoff, payload, at))
        return True

    # Results.

    def _ended(self, run: ToolRun) -> None:
        machine = self._machine
        if run.causes:
            machine.absorb(run.causes)
        if machine.is_paused:
            machine.notice_pause(False)
        self._open -= 1
        self._alone = False
        self._last = run
        if run.correction is not None and not machine.stopping:
            self._correct(run, replace(run.call, arguments=run.correction))
            return
        item = self._describe(run)
        if machine.sinks and (run.began or item.status == "ok"):
            machine.emit(ToolEndEvent(machine.path, run.name, run.call.id, item.status))
        if item.denial is not None:
            why = item.denial.policy, item.denial.argument, run.began
            event = ToolDeniedEvent(machine.path, item.agent, run.name, run.call.id, *why)
            machine.emit(event)
            if machine.core.journal:
                machine.core.journal.add("denied", astuple(event))
        if run.at >= 0:
            self._record(run, item)
        elif item.status in ("ok", "failed"):
            self._earlier = [*self._earlier, item]
        if run.failure or run.name in machine.stage.moving:
            self._move(run, item.status)
        else:
            self.advance()

    def _correct(self, run: ToolRun, call: ToolCall) -> None:
        """Its approver has given it other arguments, which must pass all that a model's do."""
        machine, name = self._machine, run.name
        if run.at >= 0 and self._settle_doubt(call):  # It was let by only as that call's repeat.
            self._record(run, self._describe(run))
            return
        machine.core.decide(labels.UNWRITTEN, lambda: [name, call.arguments])
        if name in machine.stage.limited:
            machine.counts.give_back(machine.stage.limited[name].on_start)
        if name in machine.plan.guarded_tools:
            machine.hide_call(call)
        self._dispatch(run.at, call, run.tool, name in machine.stage.moving, run.approved_by)
        self.advance()

    def _record(self, run: ToolRun, item: ToolResultItem) -> None:
        machine = self._machine
        self._results[run.at] = item
        self._paid -= run.began
        if run.name in self._asked.limited:
            rule = self._asked.limited[run.name]
            if not run.began:
                machine.counts.give_back(rule.on_start)
            if item.status == "failed":
                machine.counts.apply(rule.on_failure)
        if item.status == "ok" and (run.hosting or run.agent):
            machine.episode.note_relayed(item.result, run)
        if run.causes and run.arguments_blocked:
            machine.hide_call(run.call)
        if machine.scope.counts_repeats:
            result = item.result
            machine.scope.note_result(call_identity(run.call), (result.content, result.media))

    def _move(self, run: ToolRun, status: ToolStatus) -> None:
        """A row fires even while the run is stopping: the thread goes on from the true state."""
        machine, moved = self._machine, False
        has_rows = status in _EVENTS and run.name in machine.stage.moving
        try:
            if has_rows:
                event = tool_event(_EVENTS[status], run.name)
                moved = machine.try_rows(event, run.value)
        except Exception:
            if status == "ok":  # A `when` raised, so the table does not know.
                run.doubt()
            raise
        finally:
            if run.failure and (moved or admission(run.tool).survives_failure):
                machine.episode.take_as_handled(run.failure)
            elif run.failure:
                machine.absorb(run.failure)
        if not moved:
            if status == "ok":
                run.table_knows()
            self.advance()

    def row_taken(self, *, guarded: bool) -> None:
        """The call that ended last has moved the table."""
        if last := self._last:
            last.table_knows()
            if guarded and last.entry and last.status == "ok":
                last.entry.accept()

    def _describe(self, run: ToolRun) -> ToolResultItem:
        machine, status, output = self._machine, run.status, None
        media: tuple[Media, ...] = ()
        if status == "ok":
            try:
                output = None if run.output is WITHHELD else run.output
                text, media = result_content(output)
            except ValueError as error:
                # It has had its effect, so this is no failure for a row or a retry to take.
                problem = f"returned what a model cannot be sent ({describe(error)})."
                run.doubt()
                machine.fail(run.wrap(f"{problem} Return text or JSON values."), run.rank)
                status, text, output = "unknown", machine.phrases.unknown, None
        elif status == "retry":
            text = run.output
        elif status == "blocked" and not run.causes:  # It ran, and its guardrail was cut off.
            text = machine.phrases.unknown
        elif status == "denied":
            phrase = (
                machine.phrases.withheld if run.came_to == "withheld" else machine.phrases.denied
            )
            text = phrase.format(reason=run.output).strip()
        elif status == "rejected":
            text = machine.phrases.rejected.format(reason=run.output).strip()
        else:
            text = getattr(machine.phrases, "tool_failed" if status == "failed" else status)
        if run.tool.max_result_tokens is not None:
            text = truncate(text, run.tool.max_result_tokens, machine.phrases.cut)
        if run.is_corrected and machine.shows(run.call) and not run.arguments_blocked:
            text = machine.phrases.corrected.format(arguments=run.call.arguments, result=text)
        result = ToolResult(run.call.id, text, status != "ok", media)
        value = None if output is None else run.value
        denial = run.output if status == "denied" else None
        return ToolResultItem(
            machine.agent.name, run.call, status, result, value, run.items, denial, run.began
        )

    def put(self, at: int, status: ToolStatus, text: str) -> None:
        call = self.calls[at]
        result = ToolResult(call.id, text, status != "ok")
        self._results[at] = ToolResultItem(self._machine.agent.name, call, status, result)

    def _unavailable(self, at: int) -> None:
        name = self.calls[at].name[:64]
        self.put(at, "unavailable", self._machine.phrases.unavailable.format(name=name))

    def skip_rest(self) -> None:
        self._next = len(self.calls)
        for at in range(self._committed, len(self.calls)):
            if self._results[at] is None:
                self.put(at, "not_run", self._machine.phrases.not_run)

    def finished(self) -> list[ToolResultItem]:
        """The results that wait for an earlier call's."""
        return [item for item in self._results[self._committed :] if item]

    def untold(self) -> Iterator[Message]:
        """What `close` would add to the dialogue of the calls that have ended."""
        yield from (item.result for item in self.finished())
        for item in self._earlier:
            yield from (AssistantMessage("", (item.call,)), item.result)

    def offer_last(self) -> ToolResultItem | None:
        """A row has made the last result the answer. It waits for the verdict."""
        self.skip_rest()
        run, results = self._last, filter(None, (*self._results, *self._earlier))
        item = next((each for each in results if run and each.call is run.call), None)
        if run and item:
            self._machine.episode.note_relayed(item.result, run)
        return item

    def replace(self, item: ToolResultItem, instead: ToolResultItem) -> None:
        self._results = [instead if each is item else each for each in self._results]
        self._earlier = [instead if each is item else each for each in self._earlier]

    def close(self) -> None:
        """Give every call its result, and the budget back the calls that never started."""
        if self._committed < len(self.calls):
            self.skip_rest()
            for item in self.finished():
                self._machine.add_result(item)
            self._committed = len(self.calls)
        if self._earlier:
            self._tell_of_earlier()
        if self._machine.heard:
            self._machine.say_what_it_heard()
        if self._paid:
            self._machine.scope.spend(0, -self._paid)
            self._paid = 0

    def _tell_of_earlier(self) -> None:
        """No reply holds these calls, so each gets one."""
        earlier, self._earlier = self._earlier, ()
        for item in earlier:
            self._machine.say(AssistantMessage("", (item.call,)))
            self._machine.add_result(item)
