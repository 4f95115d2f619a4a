"""A frame: one node in the tree of a run. This is how frames nest, stop and end."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from haltwise.budgets.config import BudgetConfig
from haltwise.budgets.errors import RunError, UsageError, describe
from haltwise.budgets.ledger import TIME_LIMITS, Limit, Scope, usage_of
from haltwise.engine.effects import Ask, Deadline, Effect, Outcome, RunGuardrail
from haltwise.engine.events import Event
from haltwise.engine.items import RunItem
from haltwise.engine.resolver import ENDS_THE_TREE, Cause, ranked
from haltwise.providers.phrases import PHRASES, Phrases
from haltwise.states.callback import Callback
from haltwise.states.context import EarlierCall, RunContext
from haltwise.states.errors import CallbackError, GuardrailStop
from haltwise.states.policy.policy import Denial
from haltwise.states.policy.sources import ToolRef
from haltwise.states.schema import Invalid

if TYPE_CHECKING:
    from haltwise.engine.core.episode import Episode
    from haltwise.engine.core.step import Core

T = TypeVar("T")
SOFT, HARD = 1, 2


class Sink(Protocol):
    """Where a listener's events wait."""

    def append(self, event: Event, /) -> None: ...
    def __len__(self) -> int: ...


Sinks = tuple[Sink, ...]


class Frame:
    """A machine or a call. It ends when it completes, or is stopping with nothing `live`.

    Attributes:
        live: The effects and child frames under way, each with what to call when it ends.
        stopping: 0, or SOFT (guardrails and tools under way may finish), or HARD.
        causes: The errors that are stopping it.
        sinks: Where its events go.
        text_sinks: Those that may see text that no output guardrail has passed yet.
        hosting: It is a call whose code has started runs or asked questions.
        holds_text: Its output guardrails keep back the text that is written under it.
        screens: It is a judge, whose effects begin ahead of held records and store no text.
    """

    # CPython keeps up to 29 attributes of an object inline, and more in a dict of 1.5 KB. So frames
    # leave on their class whatever most of them never set. One that is both there and set is slow.
    # So is `super()` in 3.11, which is why `Call` and `FunctionRun` name their base classes.
    hosting = holds_text = screens = is_call = False
    causes: Sequence[Cause] = ()
    items: Sequence[RunItem] = ()
    _deadline: Deadline | None = None

    parent: Frame | None
    episode: Episode
    core: Core
    path: tuple[str, ...]
    scope: Scope
    sinks: Sinks
    text_sinks: Sinks

    def __init__(self, parent: Frame | Episode, label: str | None = None) -> None:
        if isinstance(parent, Frame):
            self.parent, self.episode = parent, parent.episode
        else:
            self.parent, self.episode = None, parent
        self.core = parent.core
        self.path = parent.path if label is None else (*parent.path, label)
        self.scope = parent.scope
        self.sinks = parent.sinks
        self.text_sinks = parent.text_sinks
        self.live: dict[Any, Callable[[Any], None]] = {}
        self.finished = self.completed = False
        self.output: Any = None
        self.rank = self.spawned = self.stopping = 0

    # Nesting.

    def start(self) -> None:
        raise NotImplementedError

    def next_rank(self) -> int:
        """The place of its next gate or nested run, in the order that breaks ties."""
        self.spawned += 1
        return self.spawned

    def rank_under(self, host: Frame) -> None:
        self.rank = host.next_rank()

    def adopt(self, child: Frame, then: Callable[[Any], None]) -> None:
        """Start `child`. `then(child)` is called when it has ended."""
        self.spawned = child.rank = self.spawned + 1
        self.live[child] = then
        self.core.soon.append((child, _open, child))
        if self.stopping:
            child.stop(False)

    def limit(
        self, max_turns: int | None, budget: BudgetConfig | None, timeout: float | None = None
    ) -> None:
        """Give this frame a scope of its own on the ledger."""
        self.scope = scope = Scope(self.scope, self, self.core.now, max_turns, budget, timeout)
        if scope.deadline < math.inf:
            self._deadline = Deadline(scope.deadline)
            self.episode.issue(self, self._deadline, self.time_out)

    def time_out(self, _: object) -> None:
        self.exceed(Limit(0, self.scope.time_limit))

    def under_way(self) -> Iterator[Frame]:
        """This frame and those below it."""
        yield self
        for each in self.live:
            if isinstance(each, Frame):
                yield from each.under_way()

    def lineage(self) -> Iterator[Frame]:
        """This frame and those above it, through the tools that started runs."""
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.parent or frame.episode.host

    # Stopping.

    def order(self) -> tuple[int, ...]:
        return tuple(reversed([frame.rank for frame in self.lineage()]))

    def cause(self, error: RunError, *place: int) -> Cause:
        return Cause(error, (*self.order(), *place))

    def fail(
        self, error: RunError, *place: int, owner: Frame | None = None, hard: bool = False
    ) -> None:
        """Stop, and with this frame everything under `owner`, which alone may be handled."""
        self.causes = [*self.causes, self.cause(error, *place)]
        top = self.core.root.machine if isinstance(error, ENDS_THE_TREE) else owner or self
        if top.episode is self.episode:
            top.stop(hard)
            return
        self.episode.machine.stop(hard)
        host: Any = next(frame for frame in self.lineage() if frame.episode is top.episode)
        if isinstance(error, GuardrailStop) and self.episode.owner:
            said = f"The guardrail {error.guardrail} stopped a run that a tool started."
            error = type(error)(said, guardrail=error.guardrail)
        self.core.post(lambda: self.core.stop(top, error, hard=hard, via=host.key))

    def exceed(self, limit: Limit, why: str = "") -> None:
        scope: Any = self.scope
        for _ in range(limit.depth):
            scope = scope.parent
        owner, hard = scope.owner or self.core.root.machine, limit.name in TIME_LIMITS
        self.fail(scope.error(limit.name, "/".join(owner.path), why), owner=owner, hard=hard)

    def halt(self, error: RunError | None, hard: bool) -> None:
        if error:
            self.causes = [*self.causes, self.cause(error)]
        self.stop(hard)

    def absorb(self, causes: Sequence[Cause]) -> None:
        """A child's errors rise unwrapped."""
        self.causes = [*self.causes, *causes]
        self.stop(False)

    def stop(self, hard: bool) -> None:
        level = HARD if hard else SOFT
        if self.finished or self.stopping >= level:
            return
        self.stopping = level
        for each in list(self.live):
            if isinstance(each, Frame):
                each.stop(hard)
            elif isinstance(each, Effect) and (hard or not isinstance(each, RunGuardrail)):
                self.core.interrupt(each, hard=hard)
        self.core.soon.append((self, _nothing, None))  # It winds up even with nothing under way.

    @property
    def error(self) -> RunError | None:
        return ranked(self.causes)[0] if self.causes else None

    # Ending.

    def wind_up(self) -> None:
        """It is stopping, and nothing is under way any more."""
        self.finish()

    def complete(self, output: Any) -> None:
        self.output, self.completed = output, True
        self.finish()

    def finish(self) -> None:
        self.finished = True
        if self._deadline is not None:
            self.core.withdraw(self._deadline)
        if self.parent is not None:
            self.core.soon.append((self.parent, _reap, self))

    def discard(self) -> None:
        """Its run has ended, and nobody has a use for it: let go of what points back at it."""
        self.scope.discard()

    def clear(self) -> None:
        """As `discard`, for a frame of a paused run. Nearly all that it holds points back at it."""
        vars(self).clear()

    def takes_denial(self, side: str) -> bool:
        """Whether it can go on after a `Verdict.deny`. If not, that is a trip."""
        return False

    def deny(self, side: str, denial: Denial) -> None:
        raise NotImplementedError

    def forget_input(self) -> None:
        """Its input guardrails have not passed that, so no later visit may be sent it."""

    # What only a `Call` has.

    def rejoin_record(self) -> None:
        """A replay has ended, and this is still under way."""

    def conclude(self, effect: Effect, outcome: Outcome) -> Outcome:
        return outcome

    def begin_fields(self, effect: Effect) -> dict[str, Any]:
        """What the journal notes of an effect as it begins, besides whose it is."""
        return {}

    # Waiting for humans.

    def idle(self) -> bool:
        """Whether something is under way here, and all of it is waiting for a human."""
        return bool(self.live) and all(
            each.idle() if isinstance(each, Frame) else isinstance(each, Ask) for each in self.live
        )

    def notice_pause(self, idle: bool) -> None:
        """Called after each step that may have changed whether it is `idle`."""

    def notice_pause_of(self, child: Frame, idle: bool) -> None:
        """The same, for one of its children."""

    def delays(self, child: Frame, go_on: Callable[[], None]) -> bool:
        """A human has answered under `child`. If it must wait its turn, `go_on` is called then."""
        return False

    # The user's code, and events.

    def surroundings(self) -> tuple[str | None, Mapping[str, Any], RunError | None]:
        """The `state`, `outputs` and `error` that code under this frame sees."""
        episode = self.episode
        above = self.parent or (None if episode.options.private else episode.host)
        return above.surroundings() if above else (None, {}, None)

    @property
    def phrases(self) -> Phrases:
        return self.parent.phrases if self.parent else PHRASES

    @property
    def idempotency_key(self) -> str:
        return ""

    def context(self, parent: object = None) -> RunContext[Any]:
        state, outputs, error = self.surroundings()
        self.core.note_context()
        return RunContext(
            self.episode.options.context,
            state,
            usage_of([self.core.root.machine.scope]),
            self.idempotency_key,
            outputs,
            error,
            self.path,
            self.core.root.thread_id if not self.episode.owner else None,
            getattr(self, "question", None),
            self,
            parent,
        )

    def progress(self, data: Any, driver: Any) -> None:
        raise UsageError("ctx.emit works only in a tool or a graph's function.")

    def earlier_calls(self, tools: Sequence[ToolRef]) -> list[EarlierCall]:
        """`ctx.calls`. It may come from the code's own thread, and changes nothing."""
        episode, near = self.episode, getattr(self.parent if self.is_call else self, "agent", None)
        families = episode.catalog.families(tools, near)
        return self.core.record.calls(families, episode.owner, getattr(self, "entry", None))

    def consult(
        self, what: object, callback: Callback, value: Any, shape: Callable[[Any], Any]
    ) -> Any:
        """Call one of the user's pure functions."""

        def call() -> Any:
            result = callback.fn(*callback.arguments(self.context, value))
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError("it returned a coroutine, and must decide at once")
            return shape(result)

        return self.attempt(what, call)

    def attempt(self, what: object, call: Callable[..., T], *arguments: Any) -> T:
        """Call what may reach the user's code. A failure stops this frame and names `what`."""
        try:
            return call(*arguments)
        except (CallbackError, Invalid):
            raise
        except Exception as error:
            raise self.blamed(what, error) from error

    def blamed(self, what: object, error: BaseException) -> CallbackError:
        return CallbackError(f"{'/'.join(self.path)}: {what} raised {describe(error)}")

    def decide(self, what: str, callback: Callback, value: Any, shape: Callable[[Any], Any]) -> Any:
        """As `consult`, with the JSON value that `shape` gives kept in the journal."""
        return self.core.decide(what, lambda: self.consult(what, callback, value, shape))

    def listen(self, sinks: Sinks, text_sinks: Sinks) -> None:
        """A run that is resumed in memory has new listeners."""
        self.sinks = sinks
        self.hear_text(text_sinks)
        for each in self.live:
            if isinstance(each, Frame):
                each.listen(sinks, self.text_sinks)

    def hear_text(self, sinks: Sinks) -> None:
        self.text_sinks = () if self.holds_text else sinks

    @property
    def guarded(self) -> bool:
        """Whether an output guardrail here or further out covers the text that is written here."""
        return any(frame.holds_text for frame in self.lineage())

    def emit(self, event: Event, sinks: Sinks | None = None) -> None:
        if not self.core.replaying:
            for sink in self.sinks if sinks is None else sinks:
                sink.append(event)

    def emit_guarded(self, full: Event, bare: Event, trusted: Sinks) -> None:
        """Give `bare` to the listeners that may not see its text yet."""
        for sink in self.sinks:
            self.emit(full if any(sink is each for each in trusted) else bare, (sink,))


def _open(child: Frame) -> None:
    if not child.stopping:
        child.start()


def _reap(child: Any) -> None:
    child.parent.live.pop(child)(child)


def _nothing(_: object) -> None:
    pass
