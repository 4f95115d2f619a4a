"""Guardrails and their verdicts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from haltwise.budgets.config import require_amount, require_count
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import checks_keywords
from haltwise.providers.items import AssistantMessage, Document, Message, ToolResult, plain_text
from haltwise.states.callback import Callback, value_type
from haltwise.states.hints import alternatives
from haltwise.states.names import as_tuple


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a guardrail says. If it `denies`, the run goes on without what was not allowed."""

    allowed: bool
    reason: str | None = None
    denies: bool = False

    @classmethod
    def allow(cls) -> Verdict:
        return cls(True)

    @classmethod
    def trip(cls, reason: str) -> Verdict:
        """Block. The reason goes into the error and the store, so do not quote what was blocked."""
        return cls(False, reason)

    @classmethod
    def deny(cls, reason: str) -> Verdict:
        """Refuse a call, its result or a model's answer, and tell the model `reason`.

        Where there is no model to tell, as for a prompt, this is a trip.
        """
        return cls(False, reason, True)


class Prompt(str):
    """What an input guardrail gets: all the text that the prompt sends, with its `messages` too."""

    __slots__ = ("messages",)
    messages: Sequence[Message]

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Prompt:
        prompt = cls("\n".join(text for message in messages for text in _texts(message) if text))
        prompt.messages = messages
        return prompt

    @classmethod
    def typed(cls, messages: Sequence[Message]) -> Prompt:
        """Without the text of their attachments."""
        prompt = cls("\n".join([each.text for each in messages]))
        prompt.messages = messages
        return prompt

    @property
    def text(self) -> str:
        return str(self)


def _texts(message: Message) -> Iterator[str | None]:
    yield message.text
    parts: Sequence[object] = ()
    if isinstance(message, AssistantMessage):
        yield from (call.arguments for call in message.calls)
    elif isinstance(message, ToolResult):
        parts = message.media
    elif not isinstance(message.content, str):
        parts = message.content
    for part in parts:
        if isinstance(part, Document):
            yield from (part.name, plain_text(part))


GuardrailFunction = Callable[..., Verdict | Awaitable[Verdict]]


@checks_keywords
@dataclass(frozen=True, slots=True)
class Judge:
    """A guardrail that asks a model. Its other options are those of `Guardrail`.

    Attributes:
        agent: It gets what is checked as one user message.
        verdict: A plain function from that agent's output to a `Verdict`.
        max_turns: How often the agent may reply before it has given a valid output.
    """

    agent: Any
    verdict: Callable[..., Verdict]
    _: KW_ONLY
    run_in_parallel: bool = False
    timeout: float | None = 120
    hold_text: bool = True
    max_turns: int = 2

    def __post_init__(self) -> None:
        require_plain_agent("A Judge", self.agent)
        require_count("A Judge's max_turns", self.max_turns, optional=False)
        Guardrail.of(self)


def require_plain_agent(role: str, agent: Any) -> None:
    """The engine itself asks this agent, so all that it may do is reply."""
    if not hasattr(agent, "as_tool"):
        raise UsageError(f"{role} takes an Agent, not {agent!r:.80}.")
    for option in ("tools", "handoffs", "states", "input_guardrails", "output_guardrails"):
        if getattr(agent, option):
            raise UsageError(f"{role} only replies, so {agent.name!r} cannot have {option}.")
    if agent.llm_config and agent.llm_config.history_window:
        raise UsageError(f"{role} gets one message, so {agent.name!r} takes no history_window.")


@dataclass(frozen=True, slots=True)
class Guardrail:
    """A `Judge`, or a function of the prompt, output or call to a `Verdict`, with its options.

    Attributes:
        run_in_parallel: For an agent's input: let the first model request overlap it.
        timeout: Seconds. One that takes longer blocks.
        hold_text: For output: False streams text before the verdict, blocked or not.
        callback: The function, or the judge's `verdict`.
    """

    fn: GuardrailFunction | Judge
    run_in_parallel: bool = False
    timeout: float | None = 30
    _: KW_ONLY
    hold_text: bool = True
    callback: Callback = field(init=False, repr=False, compare=False)
    judge: Judge | None = field(init=False, repr=False, compare=False)
    name: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_amount("A guardrail's timeout", self.timeout)
        if isinstance(self.fn, Judge):
            judge, callback = self.fn, Callback.of(self.fn.verdict, "A Judge's verdict", pure=True)
        else:
            judge, callback = None, Callback.of(self.fn, "A guardrail")
        if callback.takes_ctx and not callback.arity:
            raise UsageError(f"The guardrail {callback.name} must take (value) or (ctx, value).")
        object.__setattr__(self, "callback", callback)
        object.__setattr__(self, "judge", judge)
        object.__setattr__(self, "name", judge.agent.name if judge else callback.name)

    @classmethod
    def of(cls, given: Guardrail | Judge | GuardrailFunction) -> Guardrail:
        if isinstance(given, Judge):
            return cls(given, given.run_in_parallel, given.timeout, hold_text=given.hold_text)
        return given if isinstance(given, Guardrail) else cls(given)

    @property
    def takes_text(self) -> bool:
        """False if its annotation says that it takes only other types."""
        if self.judge:
            return True
        kinds = alternatives(value_type(self.callback))
        return any(
            kind is Any or not isinstance(kind, type) or issubclass(str, kind) for kind in kinds
        )


Guardrails = Sequence[Guardrail | Judge | GuardrailFunction]


@dataclass(frozen=True, slots=True)
class GuardrailSides:
    """The guardrails of a tool, agent, graph or swarm."""

    input: tuple[Guardrail, ...]
    output: tuple[Guardrail, ...]

    @classmethod
    def of(cls, owner: Any) -> GuardrailSides:
        """Freeze the owner's `input_guardrails` and `output_guardrails`, and wrap them."""
        sides = []
        for side in ("input_guardrails", "output_guardrails"):
            given = as_tuple(side, getattr(owner, side))
            object.__setattr__(owner, side, given)
            sides.append(tuple(map(Guardrail.of, given)))
        return cls(*sides)

    @property
    def judges(self) -> list[Any]:
        """The agents of its judges."""
        return [each.judge.agent for each in (*self.input, *self.output) if each.judge]
