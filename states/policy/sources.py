"""Where the values of a tool's argument may come from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from haltwise.budgets.config import require_type
from haltwise.budgets.errors import UsageError
from haltwise.states.callback import Callback, name_of
from haltwise.states.pickling import Rebuilt
from haltwise.states.policy.fields import require_argument, require_field
from haltwise.states.policy.values import Path, parse_path

ToolRef = Callable[..., Any] | str
"""A tool, the function of a tool or node, or the name of either."""


class Source:
    """What gives the values that an argument may have. `a | b` is either."""

    __slots__ = ()

    @property
    def alternatives(self) -> tuple[Source, ...]:
        return (self,)

    def __or__(self, other: Source | None) -> Source:
        more = NOTHING if other is None else require_source("|", other)
        return Either(tuple(dict.fromkeys((*self.alternatives, *more.alternatives))))

    def __ror__(self, other: None) -> Source:
        return self | other


@dataclass(frozen=True, slots=True, repr=False)
class Either(Source):
    """A choice of sources, of which any will do."""

    options: tuple[Source, ...]

    @property
    def alternatives(self) -> tuple[Source, ...]:
        return self.options

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.options))


class Fixed(Source):
    """A source that has no settings. There is one of each name, even after pickling."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name: Final = name

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return "None" if self.name == "NOTHING" else self.name


USER: Final = Fixed("USER")
"""What stands whole in a message that the user typed."""
HUMAN: Final = Fixed("HUMAN")
"""Anything, once a human approves that call."""
ANYTHING: Final = Fixed("ANYTHING")
"""Any value. It says that the argument does not matter to `comes_from`."""
NOTHING: Final = Fixed("NOTHING")
"""What `| None` adds: None, and an empty list."""


@dataclass(frozen=True, eq=False, repr=False)
class FromContext(Rebuilt, Source):
    """The value, or the values, that a function of the `RunContext` gives."""

    fn: Callable[..., Any]
    callback: Callback = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["callback"] = Callback.of_context(self.fn, "from_context")

    def __repr__(self) -> str:
        return f"from_context({self.callback.name})"


@dataclass(frozen=True, eq=False, repr=False)
class FromCalls(Rebuilt, Source):
    """A part of the thread's earlier calls of `tool`, where their results count.

    Attributes:
        side: "result" or "argument".
        steps: `path`, unless that is the function `pick`.
        filters: `where`, with its paths read.
    """

    side: str
    tool: ToolRef
    path: str | Callable[[Any], Any]
    where: Mapping[str, Source] | None
    when: Callable[[Any], Any] | None
    last_call: bool

    steps: Path = field(init=False)
    pick: Callable[[Any], Any] | None = field(init=False)
    filters: tuple[tuple[Path, Source], ...] = field(init=False)

    def __post_init__(self) -> None:
        what, path = f"{self.side}_of", self.path
        if not (isinstance(self.tool, str) or callable(self.tool)):
            hint = " Use agent.as_tool()." if hasattr(self.tool, "as_tool") else ""
            raise UsageError(f"{what} takes a tool or its name, not {self.tool!r}.{hint}")
        require_type(f"{what}: where", self.where, Mapping)
        require_type(f"{what}: last_call", self.last_call, bool, optional=False)
        pick = path if callable(path) and self.side == "result" else None
        for role, fn in (("path", pick), ("when", self.when)):
            if fn is not None and Callback.of(fn, f"{what}: {role}", pure=True).takes_ctx:
                raise UsageError(
                    f"{what}: {role} gets only the result. Use where= with from_context."
                )
        whole = pick or (path == "" and self.side == "result")
        filters = [
            (parse_path(f"{what}: where", name), require_source(f"{what}: where", source))
            for name, source in (self.where or {}).items()
        ]
        if any(HUMAN in source.alternatives for _, source in filters):
            raise UsageError(
                f"{what}: a human approves calls, not records. Use {what}(...) | HUMAN."
            )
        steps = () if whole else parse_path(what, path)
        vars(self).update(steps=steps, pick=pick, filters=tuple(filters))
        if not isinstance(self.tool, str):
            self.require_fits(self.tool)

    @property
    def tool_name(self) -> str:
        return self.tool if isinstance(self.tool, str) else name_of(self.tool)

    @property
    def part(self) -> object:
        """The same for sources that give the same field."""
        return self.side, self.path

    def require_fits(self, tool: Callable[..., Any]) -> None:
        """Refuse a field or argument that the tool's annotations rule out."""
        require = require_field if self.side == "result" else require_argument
        require(repr(self), tool, self.steps)
        for path, _ in self.filters:
            require_field(repr(self), tool, path)

    def __repr__(self) -> str:
        parts = [self.tool_name]
        if self.path:
            parts.append(name_of(self.path) if callable(self.path) else repr(self.path))
        parts += [f"where={dict(self.where)!r}"] if self.where else []
        parts += [f"when={name_of(self.when)}"] if self.when else []
        parts += ["last_call=True"] if self.last_call else []
        return f"{self.side}_of({', '.join(parts)})"


def result_of(
    tool: ToolRef,
    path: str | Callable[[Any], Any] = "",
    *,
    where: Mapping[str, Source] | None = None,
    when: Callable[[Any], Any] | None = None,
    last_call: bool = False,
) -> Source:
    """That field of the tool's results. Lists on the way are flattened, and `*` flattens a dict.

    Args:
        path: Or a plain function from a result to its values.
        where: Keeps the records whose fields these sources give.
        when: Keeps the results for which this plain function is true.
        last_call: Only the tool's last call counts.
    """
    return FromCalls("result", tool, path, where, when, last_call)


def argument_of(
    tool: ToolRef, name: str, *, when: Callable[[Any], Any] | None = None, last_call: bool = False
) -> Source:
    """That argument of the calls whose results count. `when` gets the result."""
    return FromCalls("argument", tool, name, None, when, last_call)


def from_context(fn: Callable[..., Any]) -> Source:
    """What a plain function of the `RunContext` gives, such as the signed-in user's id."""
    return FromContext(fn)


def require_source(what: str, given: object) -> Source:
    if isinstance(given, Source):
        return given
    hint = "Use result_of(tool, field), argument_of, from_context, USER, HUMAN or ANYTHING."
    if callable(given):
        hint = f"Did you mean result_of({name_of(given)}, ...) or from_context({name_of(given)})?"
    elif isinstance(given, list | tuple | set) and given:
        hint = "Join sources with |. For fixed values, give the parameter a Literal type."
    raise UsageError(f"{what} takes a source, not {given!r}. {hint}")


def within(source: Source) -> Iterator[Source]:
    """Its alternatives, and those of every `where` under it."""
    for each in source.alternatives:
        yield each
        for _, inner in each.filters if isinstance(each, FromCalls) else ():
            yield from within(inner)
