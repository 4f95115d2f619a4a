"""The conditions that end a swarm. They combine with `|` and `&`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from haltwise.budgets.config import require_count, require_type
from haltwise.budgets.errors import UsageError
from haltwise.states.callback import Callback
from haltwise.states.tool import ToolLike, tool_name

if TYPE_CHECKING:
    from haltwise.states.agent import Agent


@dataclass(frozen=True, slots=True)
class SwarmTurn:
    """One member's turn, which ended in a reply or in a handoff.

    Attributes:
        output: Its reply, typed. None if it handed off.
        text: What the other members see of it.
        tools: The tools that returned in it.
    """

    member: str
    output: Any
    text: str
    tools: tuple[str, ...] = ()
    handed_to: str | None = None


class Until:
    """A swarm's condition to stop, checked after each turn. Once met, it stays met."""

    __slots__ = ()

    def __or__(self, other: Until) -> Until:
        return Combined(any, self, other)

    def __and__(self, other: Until) -> Until:
        return Combined(all, self, other)

    def holds(self, turns: Sequence[SwarmTurn]) -> bool:
        raise NotImplementedError

    def leaves(self) -> Iterator[Until]:
        yield self

    def fired(self, met: Sequence[Until]) -> Until | None:
        """The part of this condition that ends the swarm, given the leaves that have held."""
        return self if self in met else None


@dataclass(frozen=True, slots=True, repr=False)
class Combined(Until):
    """A pair of conditions, joined by `&` or `|`."""

    rule: Callable[[Any], bool]
    left: Until
    right: Until

    def __post_init__(self) -> None:
        if not isinstance(self.right, Until):
            raise UsageError(f"{self.right!r} is not a condition. Wrap a function in Predicate().")

    def leaves(self) -> Iterator[Until]:
        yield from self.left.leaves()
        yield from self.right.leaves()

    def fired(self, met: Sequence[Until]) -> Until | None:
        left, right = self.left.fired(met), self.right.fired(met)
        if self.rule is any:
            return left or right
        return left & right if left and right else None

    def __repr__(self) -> str:
        return f"({self.left!r} {'|' if self.rule is any else '&'} {self.right!r})"


@dataclass(frozen=True, slots=True)
class MemberReplied(Until):
    """The condition that `member` has replied."""

    member: Agent[Any] | str

    def __post_init__(self) -> None:
        object.__setattr__(self, "member", getattr(self.member, "name", self.member))

    def holds(self, turns: Sequence[SwarmTurn]) -> bool:
        return turns[-1].member == self.member and turns[-1].handed_to is None


@dataclass(frozen=True, slots=True)
class TextMentioned(Until):
    """The condition that a member's text contains `text`. The user's prompt does not count."""

    text: str

    def __post_init__(self) -> None:
        require_type("TextMentioned", self.text, str, optional=False)

    def holds(self, turns: Sequence[SwarmTurn]) -> bool:
        return self.text in turns[-1].text


@dataclass(frozen=True, slots=True)
class ToolSucceeded(Until):
    """The condition that a call of `tool` has succeeded."""

    tool: ToolLike | str

    def __post_init__(self) -> None:
        object.__setattr__(self, "tool", tool_name(self.tool))

    def holds(self, turns: Sequence[SwarmTurn]) -> bool:
        return self.tool in turns[-1].tools


@dataclass(frozen=True, slots=True)
class MemberTurns(Until):
    """The condition that members have taken `count` turns in all."""

    count: int

    def __post_init__(self) -> None:
        require_count("MemberTurns", self.count, optional=False)

    def holds(self, turns: Sequence[SwarmTurn]) -> bool:
        return len(turns) >= self.count


@dataclass(frozen=True, slots=True, repr=False)
class Predicate(Until):
    """A plain function of the `SwarmTurn`s so far. The engine calls it and records its verdict."""

    fn: Callable[..., bool]
    callback: Callback = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "callback", Callback.of(self.fn, "A predicate", pure=True))

    def __repr__(self) -> str:
        return f"Predicate({self.callback.name})"


@dataclass(frozen=True, slots=True, repr=False)
class Described(Until):
    """What a pickled result has for a condition that could not be pickled."""

    text: str

    def __repr__(self) -> str:
        return self.text
