"""What the core asks of a driver, and what a driver reports back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, Literal

from haltwise.budgets.accounts import Caps, Draw
from haltwise.budgets.config import INSTRUCTIONS_TIMEOUT
from haltwise.budgets.errors import UsageError, describe
from haltwise.budgets.ledger import Charge
from haltwise.budgets.usage import TokenUsage
from haltwise.engine.copies import UNCHANGING, copied
from haltwise.engine.interrupts import Interrupt
from haltwise.providers.deltas import Delta
from haltwise.providers.errors import LLMError, ModelError
from haltwise.providers.items import Message, ToolCall
from haltwise.providers.llm import LLM, LLMRequest, LLMResponse
from haltwise.states.callback import Callback
from haltwise.states.context import RunContext
from haltwise.states.guardrail import Guardrail
from haltwise.states.tool import Tool


@dataclass(slots=True)
class Returned:
    """An `LLMResponse`, a function's result, None for a `Wait`, or a human's decision."""

    value: Any = None


@dataclass(slots=True)
class Raised:
    """The exception with which a request or a function ended."""

    error: BaseException


@dataclass(slots=True)
class Suspended:
    """A tool unwound to wait for a human. The core makes this of whatever the tool then did."""

    interrupts: tuple[Interrupt, ...]


class Cut(Enum):
    """The ways in which an effect ends with no result."""

    TIMED_OUT = "timed_out"
    INTERRUPTED = "interrupted"
    """It was under way, and was cancelled because the core asked."""
    SKIPPED = "skipped"
    """It never began."""
    LOST = "lost"
    """It began, and whoever was performing it died."""
    RETRIED = "retried"
    """A request of a prompt that failed, and is being retried. No driver reports this."""


Outcome = Returned | Raised | Suspended | Cut

WITHHELD: Any = type("Withheld", (), {"__repr__": lambda _: "<withheld>"})()
"""In a replay: the value of an outcome that a guardrail kept out of the journal."""


class Effect:
    """A piece of work for a driver. Its `id` is the same in every replay.

    Attributes:
        frame: The part of the core that waits for it.
        timeout: Seconds after which the driver must give up and report `Cut.TIMED_OUT`.
        gated: It may begin only when the journal, up to its start, is stored.
        secret: The journal does not get its text.
        performed: A driver is given it.
        keeps_busy: The run neither pauses nor ends while it is pending.
        cancelled: The core wants it ended: the driver reports `Cut.INTERRUPTED` once it has.
    """

    id: str
    frame: Any
    name: str
    timeout: float | None = None
    gated = performed = keeps_busy = True
    started: bool
    cancelled: bool
    secret = False
    exact = False
    """Its value goes on to other code, so it must come back from the store unchanged."""

    def assign(self, id: str, frame: Any, closing: bool) -> None:
        """`frame` has issued it. A run that is `closing` begins no request or call."""
        self.id = id
        self.frame = frame
        self.started = self.cancelled = False
        if frame.screens:
            self.gated, self.secret = False, True
        elif closing and self.gated:
            self.performed = self.keeps_busy = False

    def note_started(self) -> None:
        self.started = True

    def note_cancelled(self) -> None:
        self.cancelled = True

    @property
    def path(self) -> tuple[str, ...]:
        path: tuple[str, ...] = self.frame.path
        return path

    @property
    def unwanted(self) -> bool:
        """Whether it must not begin after all. A stopping run still wants its verdicts."""
        stopping = self.frame.stopping and not isinstance(self, RunGuardrail | AskStore | Wait)
        return self.cancelled or bool(stopping)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r}, {self.name!r})"


class CallModel(Effect):
    """A `request` to send to `llm`. If `stream`, hand each text or other `Delta` to `on_text`."""

    llm: LLM
    request: LLMRequest
    stream: bool
    on_text: Callable[[Delta], None]
    reservation: Callable[[], Charge]
    lower_cap: Callable[[int], None]
    draws: Callable[[], tuple[list[Draw], Caps]]
    billed: Callable[[Outcome, Sequence[Draw]], list[int] | None]
    copy_to_send: Callable[[int], CallModel]
    waits_for: Literal["verdict", "accounts"] | None = None
    """What it has begun without, and cannot be sent without."""
    charge: Charge | None
    """What it was charged, once it is settled."""

    def wait_for(self, what: Literal["verdict", "accounts"] | None) -> None:
        self.waits_for = what

    def vet(self, outcome: Outcome) -> Outcome:
        """Whatever a model did becomes an `LLMResponse` or a `ModelError`."""
        if isinstance(outcome, Returned):
            if problem := _flaw(outcome.value):
                return Raised(LLMError(f"{self.name} returned {problem}.", kind="protocol"))
        elif isinstance(outcome, Raised) and not isinstance(outcome.error, ModelError):
            raised = outcome.error
            error = LLMError(
                f"{self.name} raised {describe(raised)}", billed=not isinstance(raised, UsageError)
            )
            return Raised(error.caused_by(raised))
        return outcome


_SEQUENCES = (tuple, list)


def _flaw(response: Any) -> str | None:
    if not isinstance(response, LLMResponse):
        return f"{type(response).__name__}, not an LLMResponse"
    if not (isinstance(response.text, str) or response.text is WITHHELD):
        return 'an LLMResponse whose text is not a string; give "" for none'
    if not isinstance(response.reasoning, str):
        return 'an LLMResponse whose reasoning is not a string; give "" for none'
    if not isinstance(response.usage, TokenUsage) and response.usage is not None:
        return "an LLMResponse whose usage is not a TokenUsage"
    for call in response.calls if isinstance(response.calls, _SEQUENCES) else (None,):
        if not (
            isinstance(call, ToolCall)
            and type(call.id) is type(call.name) is type(call.arguments) is str
        ):
            return "calls that are not ToolCalls of three strings; arguments are JSON text"
    return None


class RunCode(Effect):
    """A call of the user's function.

    Attributes:
        value: The one value that a node, guardrail or hook is given.
        returns: The type that its result is stored as.
        keeps_value: What it returns is data, which the run keeps.
        for_model: A model is sent all of that.
    """

    keeps_value, for_model = True, False

    def __init__(
        self, name: str, callback: Callback, value: Any = None, returns: Any = Any
    ) -> None:
        self.name = name
        self.callback = callback
        self.value = value
        self.returns = returns

    def bind(self, context: Callable[[], RunContext[Any]] | None = None) -> Callable[[], Any]:
        """The call with its arguments and `RunContext` filled in, ready for another thread."""
        callback, value = self.callback, self.value
        value = value if type(value) in UNCHANGING else copied(value)
        return partial(callback.fn, *callback.arguments(context or self.frame.context, value))

    def use(self, callback: Callback) -> None:
        """Call this instead, as the testing kit does with a fake."""
        self.callback = callback

    @property
    def idempotency_key(self) -> str:
        key: str = self.frame.idempotency_key
        return key


class RunTool(RunCode):
    """A call of a tool."""

    for_model = True

    def __init__(self, tool: Tool, arguments: Mapping[str, Any], exact: bool) -> None:
        self.tool = tool
        self.arguments = arguments
        self.callback = tool.callback
        if exact or tool.timeout:
            self.exact, self.timeout = exact, tool.timeout

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.tool.name

    @property
    def returns(self) -> Any:
        return self.tool.returns

    value = None

    def bind(self, context: Callable[[], RunContext[Any]] | None = None) -> Callable[[], Any]:
        fn = self.callback.fn
        if self.callback.takes_ctx:
            fn = partial(fn, (context or self.frame.context)())
        return partial(fn, **copied(self.arguments))


class RunNode(RunCode):
    """A call of a graph's function."""

    exact = True


class RunHook(RunCode):
    """A call of an `on_handoff`."""

    keeps_value = False


class RunGuardrail(RunCode):
    """A call of a guardrail."""

    gated = keeps_value = False

    def __init__(self, guardrail: Guardrail, value: Any) -> None:
        super().__init__(guardrail.name, guardrail.callback, value)
        self.guardrail, self.timeout = guardrail, guardrail.timeout


class RunHandler(RunCode):
    """A call of an error handler. It has a timeout of its own, as the run's time may be up."""

    timeout = 30
    exact = True


class RunInstructions(RunCode):
    """A call of an agent's async instructions."""

    timeout = INSTRUCTIONS_TIMEOUT
    secret = True

    def __init__(self, agent: str, callback: Callback) -> None:
        super().__init__(f"the instructions of {agent}", callback)


class AskStore(RunCode):
    """An effect that calls the run's store about keys. It is safe to repeat."""

    gated = False

    def __init__(
        self, name: str, code: Callable[[], Awaitable[Any]], timeout: float | None = None
    ) -> None:
        super().__init__(name, Callback(code, name, False, 0, True))
        self.timeout = timeout


class Wait(Effect):
    """A timer. Report `Returned()` once the run's clock reads `until`."""

    name, gated = "", False

    def __init__(self, until: float) -> None:
        self.until = until

    def note_started(self) -> None:
        """Nothing of it is ever under way, or lost in a crash."""


class Deadline(Wait):
    """A `Wait` in the background, for a time limit. It keeps no run from pausing or ending."""

    keeps_busy = False


@dataclass(frozen=True, slots=True)
class UserReply:
    """A user's message that decides interrupts.

    Attributes:
        beside: The others that it decides. `decide_rest` does so once it has passed.
    """

    messages: Sequence[Message]
    prompt_id: str | None = None
    beside: Sequence[Ask] = ()
    decide_rest: Callable[[], None] = lambda: None


Vet = Callable[[dict[str, Any]], None]


class Ask(Effect):
    """An `interrupt` to put to a human. Drivers leave it open, and the run pauses.

    Attributes:
        returns: The type of an answer.
        vet: Raises `UsageError` for corrected arguments that its call cannot take.
        written: Its call's arguments as JSON text, from before they were validated.
        reply: The user's message that has decided it, if one has.
    """

    interrupt: Interrupt
    reply: UserReply | None = None
    exact = True
    performed = keeps_busy = False

    def __init__(self, returns: Any, vet: Vet | None, written: str | None) -> None:
        self.returns, self.vet, self.written = returns, vet, written

    def put(self, interrupt: Interrupt) -> None:
        """This comes once it is issued, as an interrupt's id is made from its own."""
        self.interrupt, self.name = interrupt, interrupt.tool or ""

    def decide_by(self, reply: UserReply) -> None:
        self.reply = reply


class AwaitBudget(Effect):
    """A wait for requests in flight to settle. The core ends it itself, once `ready()`."""

    name, performed = "", False

    def __init__(self, ready: Callable[[], bool]) -> None:
        self.ready = ready
