"""Tools."""

from __future__ import annotations

import hashlib
import inspect
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from decimal import Decimal
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload
from weakref import WeakValueDictionary

from haltwise.budgets.config import require_amount, require_count
from haltwise.budgets.errors import UsageError
from haltwise.budgets.keywords import checks_keywords, require_known
from haltwise.providers.llm import Schema
from haltwise.states.callback import Callback, name_of, return_type
from haltwise.states.guardrail import Guardrails, GuardrailSides
from haltwise.states.hints import layers
from haltwise.states.pickling import Rebuilt
from haltwise.states.policy.policy import OncePer, Policy
from haltwise.states.policy.sources import USER, Source
from haltwise.states.schema import Shape
from haltwise.states.schema.notes import docstring_of
from haltwise.states.schema.parameters import Parameters

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Owner = TypeVar("Owner")

Approval = bool | Source | Callable[..., bool | Source]

_MAX_NAME = 64


@dataclass(frozen=True, slots=True)
class ToolUse:
    """What input guardrails and `requires_approval` get: validated arguments, with defaults."""

    tool: str
    arguments: Mapping[str, Any]


class No(str):
    """The word for false or nothing, from a tool that can give only text. It counts as False."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return False


class ToolOptions(TypedDict, total=False):
    """The keywords that every kind of tool takes."""

    name: str
    description: str | None
    max_retries: int | None
    max_result_tokens: int | None
    max_calls: int | None
    timeout: float | None
    requires_approval: Approval
    idempotent: bool
    input_guardrails: Guardrails
    output_guardrails: Guardrails
    needs: Mapping[str, Source] | None
    once_per: OncePer | None
    max_total: Mapping[str, int | float | Decimal] | None
    formerly: str | Sequence[str] | None


class FunctionOptions(ToolOptions, total=False):
    """The keywords of `function_tool`."""

    schema: Mapping[str, Any] | None


@checks_keywords
@dataclass(frozen=True, eq=False, repr=False)
class FunctionTool(Rebuilt, Generic[P, R]):
    """A function that a model may call. It can still be called as the function.

    Attributes:
        description: The docstring by default. `""` sends none.
        max_retries: How many failures go back to the model before the next disables the tool.
            With None, a failure ends the run unless a `failed(tool)` row takes it.
        max_result_tokens: Bounds what the model gets, counting a byte as a token.
        max_calls: Starts for each prompt.
        timeout: Seconds.
        requires_approval: True, `USER` for a confirmation by the chat's own user, or a function of
            the `ToolUse` that gives one of those or False.
        idempotent: Running it twice does no harm, so it may run again after a crash or pause.
        needs: For an argument, or a path into one: where its values must come from.
        once_per: The argument, arguments or `Key` that a thread may use each value of once.
        max_total: For an argument: the most that its values may add up to on a thread.
        formerly: The name, or names, under which older calls of it are on record.
        parameters: A JSON Schema or a `Shape`, to use in place of the function's type hints.
        is_method: It is as its class holds it. Each instance gives a tool of its own.
    """

    fn: Callable[P, R]
    _: KW_ONLY
    name: str = ""
    description: str | None = None
    max_retries: int | None = None
    max_result_tokens: int | None = None
    max_calls: int | None = None
    timeout: float | None = None
    requires_approval: Approval = False
    idempotent: bool = False
    input_guardrails: Guardrails = ()
    output_guardrails: Guardrails = ()
    needs: Mapping[str, Source] | None = None
    once_per: OncePer | None = None
    max_total: Mapping[str, int | float | Decimal] | None = None
    formerly: str | Sequence[str] | None = None
    parameters: Mapping[str, Any] | Shape | None = None

    policy: Policy | None = field(init=False)
    former_names: tuple[str, ...] = field(init=False)
    shape: Shape = field(init=False)
    callback: Callback = field(init=False)
    approval: Callback | None = field(init=False)
    guardrails: GuardrailSides = field(init=False)
    returns: Any = field(init=False)
    defaults: Mapping[str, Any] = field(init=False)
    is_method: bool = field(init=False)

    def __post_init__(self) -> None:
        fn = self.fn.__func__ if isinstance(self.fn, staticmethod | classmethod) else self.fn
        if not callable(fn) or isinstance(fn, type):
            hint = " Use agent.as_tool()." if hasattr(fn, "as_tool") else ""
            raise UsageError(f"A tool must be a function, not {fn!r}.{hint}")
        self._inherit(fn)
        written = self.name or name_of(fn)
        name = require_tool_name(written)
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise UsageError(f"The tool {name!r} is a generator. Return its result instead.")
        require_count("max_retries", self.max_retries, 0)
        require_count("max_result_tokens", self.max_result_tokens)
        require_count("max_calls", self.max_calls)
        require_amount("timeout", self.timeout)
        parameters = Parameters(fn, name)
        given, silent = self.parameters, self.description == ""
        shape = given if isinstance(given, Shape) else parameters.shape(given, silent)
        text = shape.schema.description if self.description is None else self.description
        text = introduced(written, name, text)
        shape = replace(shape, schema=Schema(name, shape.schema.schema, text))
        asks: Any = self.requires_approval
        if isinstance(asks, Source) and asks is not USER:
            raise UsageError(f"requires_approval takes True, USER or a function, not {asks!r}.")
        vars(self).update(
            fn=self.fn if isinstance(self.fn, classmethod) else fn,
            name=name,
            description=text or "",
            shape=shape,
            callback=parameters.callback(fn),
            approval=None
            if isinstance(asks, bool) or asks is USER
            else Callback.of(asks, "requires_approval", pure=True),
            guardrails=GuardrailSides.of(self),
            returns=return_type(fn),
            defaults=parameters.defaults(shape.schema),
            is_method=parameters.is_method,
            __name__=name,
            __doc__=docstring_of(fn),
            __wrapped__=fn,
            _bound=WeakValueDictionary(),
        )
        formerly = [self.formerly] if isinstance(self.formerly, str) else self.formerly or ()
        vars(self).update(policy=Policy.of(self), former_names=(*map(require_tool_name, formerly),))

    def _inherit(self, fn: Callable[..., Any]) -> None:
        """A partial or a decorator around a tool keeps that tool's approval and other options."""
        if inner := next((each for each in layers(fn) if isinstance(each, FunctionTool)), None):
            for option in fields(FunctionTool):
                if option.init and option.kw_only and getattr(self, option.name) == option.default:
                    vars(self)[option.name] = getattr(inner, option.name)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: FunctionTool[Concatenate[Owner, Q], R], instance: Owner, owner: type | None = None
    ) -> FunctionTool[Q, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method: the tool of this instance. It is the same one for as long as it is used."""
        fn: Any = self.fn
        receiver = owner if isinstance(fn, classmethod) else instance
        if receiver is None or not self.is_method:
            return self
        tools = vars(self)["_bound"]
        bound = tools.get(id(receiver))
        if bound is None:
            method = MethodType(vars(self)["__wrapped__"], receiver)
            # The types that the method's hints name may be out of reach by now.
            bound = tools[id(receiver)] = replace(self, fn=method, parameters=self.shape)
            vars(bound).update(parameters=self.parameters, returns=self.returns)
        return bound

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    def value_of(self, output: Any) -> Any:
        """What rows and results get of an output. Guardrails and the model get all of it."""
        return output

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


Tool = FunctionTool[..., Any]
ToolLike = Callable[..., Any]


@overload
def function_tool(
    fn: Callable[P, R], /, **options: Unpack[FunctionOptions]
) -> FunctionTool[P, R]: ...
@overload
def function_tool(
    **options: Unpack[FunctionOptions],
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def function_tool(fn: ToolLike | None = None, /, **options: Unpack[FunctionOptions]) -> Any:
    """Make a `FunctionTool`, as a decorator with or without options, or as a plain call.

    `schema` is a JSON Schema in place of type hints. Given a tool, this makes a changed copy.
    """
    require_known("function_tool", options, FunctionOptions.__optional_keys__)
    if fn is None:
        return lambda fn: function_tool(fn, **options)
    given = {"parameters" if name == "schema" else name: each for name, each in options.items()}
    make: Any = replace if isinstance(fn, FunctionTool) else FunctionTool
    return make(fn, **given)


def parameters_of(tool: Tool) -> dict[str, bool]:
    """The names of the arguments that a model may give, each with whether it is required."""
    schema = tool.shape.schema.schema
    return {name: name in schema.get("required", ()) for name in schema.get("properties", ())}


def tool_name(tool: ToolLike | str) -> str:
    """The name that a model calls it by."""
    if isinstance(tool, FunctionTool):
        return tool.name
    name = tool if isinstance(tool, str) else name_of(tool)
    return name if name.isascii() and len(name) <= _MAX_NAME else distinct_tool_name(name)


def require_tool_name(name: object) -> str:
    """The name that a model calls it by. Letters of any script will do, and any length."""
    if not isinstance(name, str) or not f"_{name}".replace("-", "_").isidentifier() or not name:
        raise UsageError(
            f"Providers reject the tool name {name!r}. Pass name=, with only letters, digits, "
            "underscores and hyphens."
        ).at(str(name))
    return tool_name(name)


def introduced(written: str, name: str, description: str | None) -> str | None:
    """A tool's description, led by the name that the user wrote if `name` has lost some of it."""
    text = description or ""
    shown = all(word in name for word in re.findall(r"[^\W_]+", written))
    return (text if shown or text.startswith(written) else f"{written}\n{text}".strip()) or None


def safe_tool_name(text: str) -> str:
    """What providers accept of `text`. Stored threads hold these names, so they never change."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:_MAX_NAME]


def distinct_tool_name(text: str) -> str:
    """As `safe_tool_name`, with a digest that keeps different texts apart."""
    text = unicodedata.normalize("NFKD", text)  # Python does as much to the name of a function.
    letters = "".join(each for each in text if not unicodedata.combining(each))
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return f"{safe_tool_name(letters)[: _MAX_NAME - 9].strip('_') or 'tool'}_{digest}"
