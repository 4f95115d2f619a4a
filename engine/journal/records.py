"""The journal's records, and the one reader that gives them types.

`docs/journal-format.md` has the format.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from operator import itemgetter
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, final

from haltwise.budgets.ledger import Charge
from haltwise.budgets.money import to_atto, to_dollars
from haltwise.budgets.usage import TokenUsage
from haltwise.engine.content import messages_of
from haltwise.engine.doubts import Doubt
from haltwise.engine.effects import Suspended
from haltwise.engine.events import ToolDeniedEvent, TransitionEvent
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.journal.codec import Json, load_error, load_value
from haltwise.engine.journal.outcomes import NoVerdict, StoredOutcome, load_interrupt, read_outcome
from haltwise.providers.items import Message
from haltwise.states.errors import CheckpointError
from haltwise.states.guardrail import Verdict

FORMAT = 1

encode = json.JSONEncoder(separators=(",", ":")).encode
SCREENING = encode({"t": "screening"})
_NOTHING: Mapping[str, Any] = MappingProxyType({})


@final
@dataclass(slots=True)
class Begin:
    """An effect is about to start.

    Attributes:
        reserved: For a request: the record of what to charge if it is never settled.
        input: For a tool, node or hook: the digest of what it is given.
        key: Its idempotency key, where that is an earlier call's.
        given: A node's input: a value's record, or the id of the step that has it.
        shared: The name and values of each key that it shares with other tools.
        checks: For a tool's guardrail: the place of that call in its reply.
        again: It has the key of a call that finished, and is on record beside that.
        node: A node's name on the record, where a name of digits makes its path misleading.
    """

    id: str
    path: tuple[str, ...]
    name: str
    reserved: Json | None
    input: str | None = None
    key: str | None = None
    given: Json | str | None = None
    shared: Sequence[Sequence[Any]] = ()
    checks: int | None = None
    again: bool = False
    node: str | None = None


@final
@dataclass(slots=True)
class Charged:
    """A request has been settled.

    Attributes:
        alone: The request began ahead of held records, which a crash then lost with its `begin`.
    """

    id: str
    charge: Charge
    alone: bool = False


class StoredVerdict(NamedTuple):
    """What a judge said of one value.

    Attributes:
        path: That of its requests, less its agent's name.
        checks: For a tool's guardrail: the place of that call in its reply.
        verdict: None if it gave none, which blocks.
    """

    path: tuple[str, ...]
    name: str
    side: str
    checks: int | None
    verdict: Verdict | None


class StoredMove(NamedTuple):
    """A row that a step took: a `TransitionEvent` without its time."""

    path: tuple[str, ...]
    machine: str
    source: str
    event: str
    to: str
    guard: str | None
    row: int | None

    def as_event(self, at: float) -> TransitionEvent:
        path, machine, source, event, to, guard, row = self
        return TransitionEvent(path, machine, source, event, to, at, guard, row)


@final
@dataclass(slots=True)
class StoredStep:
    """One step of the core: a start, an effect's outcome or a stop, and what followed from it.

    Attributes:
        outcome: For a start, its prompt. For a stop, the error if there is one.
        asked: The interrupt that it answers.
        withheld: A guardrail kept its content out.
        shape: For a start that is withheld: what a replay takes for its prompt.
        unchecked: It has text that a guardrail covers and had not seen.
        private: It starts a run that may be another user's.
        up: For a stop: how many frames above `id` it is for.
        spent: In a nested run: the turns and tool calls that it spent.
        calls: What it says of calls that no `begin` record or outcome does.
        denied: The calls that it denied, for the report.
        ids: Those of the calls of the reply that it takes, if the engine replaced any.
        reply: The user's message that has decided the interrupt.
        remembers: The path and kind of each node that remembers, as a visit to it begins.
    """

    kind: Literal["start", "step", "stop"]
    id: str
    at: float
    outcome: StoredOutcome
    moves: list[StoredMove]
    decided: Mapping[str, Any]
    failed: Mapping[str, str]
    asked: str | None = None
    doubts: Sequence[Doubt] = ()
    settled: Sequence[str] = ()
    withheld: bool = False
    shape: Any = ""
    unchecked: bool = False
    private: bool = False
    up: int = 0
    hard: bool = False
    spent: Sequence[int] | None = None
    calls: Sequence[Json] = ()
    denied: Sequence[ToolDeniedEvent] = ()
    ids: Sequence[str] = ()
    reply: Sequence[Message] = ()
    judged: Sequence[StoredVerdict] = ()
    remembers: Sequence[tuple[tuple[str, ...], str]] = ()

    @property
    def blocks(self) -> bool:
        """It is the outcome of a guardrail that stopped the run."""
        said = self.outcome
        if any(not (each.verdict and each.verdict.allowed) for each in self.judged):
            return True
        return isinstance(said, NoVerdict) or (isinstance(said, Verdict) and not said.allowed)


@final
@dataclass(frozen=True, slots=True)
class Summary:
    """A pause or an ending. `Thread` reads its items.

    Attributes:
        carries: It has the dialogues and states that a next prompt would go on from.
        doubts: Those that abandoning the prompt left.
    """

    status: str
    output: Any
    errors: list[Exception]
    interrupts: list[Interrupt]
    carries: bool
    doubts: list[Doubt]


Record = Begin | Charged | StoredStep | Summary


def read(stored: Sequence[Json], shared: Shared | None = None) -> list[Record]:
    """One prompt's records, in order. With `shared`, a writer can go on from them."""
    shared = shared or Shared()
    with reading():
        records = [_READERS.get(data["t"], _step)(data, shared) for data in stored]
    return _each_request_once(records) if "ahead" in map(itemgetter("t"), stored) else records


def _each_request_once(records: list[Record]) -> list[Record]:
    """An `ahead` record counts only if the request's `begin` was never stored."""
    ahead: dict[tuple[str, tuple[str, ...]], int] = {}
    begun = set[int]()
    for at, record in enumerate(records):
        if isinstance(record, Charged) and record.alone:
            ahead[record.id, record.charge.path] = at
        elif isinstance(record, Begin) and (record.id, record.path) in ahead:
            begun.add(ahead.pop((record.id, record.path)))
    return [each for at, each in enumerate(records) if at not in begun]


def _summary(data: Json, _: Shared) -> Summary:
    doubts = [*map(Doubt.load, data.get("doubts", ()))]
    errors, asks = [*map(load_error, data["errors"])], [*map(load_interrupt, data["interrupts"])]
    return Summary(data["status"], data.get("output"), errors, asks, "dialogues" in data, doubts)


def _ahead(data: Json, _: Shared) -> Charged:
    return Charged(data["id"], _lost(data, *Shared().load(data["by"])), alone=True)


def _charged(data: Json, shared: Shared) -> Charged:
    return Charged(data["id"], _load_charge(data, *shared.load(data["by"])))


def _begin(data: Json, shared: Shared) -> Begin:
    path, name = shared.load(data["by"])
    if "used" in data:
        return Begin(data["id"], path, name, data)
    get = data.get
    noted = get("input"), get("key"), get("given"), get("shared", ()), get("checks")
    return Begin(data["id"], path, name, None, *noted, "again" in data, get("node"))


def _step(data: Json, shared: Shared) -> StoredStep:
    moves = [*map(shared.load_move, data.get("moves", ()))]
    decided, failed = data.get("decided", _NOTHING), data.get("failed", _NOTHING)
    usual = data["t"], data["id"], data["at"], read_outcome(data), moves, decided, failed
    if _RARE_NAMES.isdisjoint(data):
        return StoredStep(*usual)
    rare = {name: _RARE_FIELDS[name](data[name]) for name in _RARE_NAMES.intersection(data)}
    return StoredStep(*usual, **rare, reply=reply_in(data))


_READERS: Mapping[str, Callable[[Json, Shared], Record]] = {
    "summary": _summary,
    "ahead": _ahead,
    "charge": _charged,
    "begin": _begin,
}

_RARE_FIELDS: Mapping[str, Callable[[Any], Any]] = {
    **dict.fromkeys(
        ("asked", "settled", "up", "hard", "spent", "calls", "ids", "shape"), lambda same: same
    ),
    **dict.fromkeys(("withheld", "unchecked", "private"), lambda _: True),
    "doubts": lambda every: [*map(Doubt.load, every)],
    "denied": lambda every: [ToolDeniedEvent(tuple(path), *rest) for path, *rest in every],
    "judged": lambda every: [_verdict(*each) for each in every],
    "remembers": lambda every: [(tuple(path), kind) for path, kind in every],
}
"""How to read the fields that most steps lack."""
_RARE_NAMES = frozenset(_RARE_FIELDS)


def _verdict(path: list[str], name: str, side: str, checks: int | None, said: Any) -> StoredVerdict:
    return StoredVerdict(tuple(path), name, side, checks, said and Verdict(*said))


def reply_in(data: Json) -> list[Message]:
    if "asked" not in data or "prompt" not in data:
        return []
    return messages_of(loaded) if (loaded := load_value(data["prompt"], Any)) else []


def dump_charge(kind: str, effect_id: str, charge: Charge, shared: Shared) -> Json:
    """A `charge` record, or the `begin` or `ahead` record of a request with its reservation."""
    used = charge.used
    counts = [used.input_tokens, used.output_tokens]
    if used.cached_input_tokens or used.cache_write_tokens or used.reasoning_tokens:
        counts += [used.cached_input_tokens, used.cache_write_tokens]
    if used.reasoning_tokens:
        counts.append(used.reasoning_tokens)
    data: Json = {"t": kind, "id": effect_id, "by": shared.dump((charge.path, charge.model))}
    if kind == "charge":
        data["at"] = round(charge.at, 6)
    data["used"] = counts
    if charge.cost is not None:
        data["cost"] = f"{to_dollars(charge.cost):f}"
    if kind == "charge" and charge.estimated:
        data["estimated"] = True
    if charge.error:
        data["error"] = charge.error
    if charge.accounts:
        data["accounts"] = charge.accounts
    return data


def _load_charge(data: Json, path: tuple[str, ...], model: str) -> Charge:
    cost = to_atto(Decimal(data["cost"])) if "cost" in data else None
    used, error = TokenUsage(*data["used"]), data.get("error")
    accounts = tuple(map(str, data["accounts"])) if "accounts" in data else ()
    return Charge(path, model, data.get("at", 0), used, cost, "estimated" in data, error, accounts)


def _lost(data: Json, path: tuple[str, ...], model: str) -> Charge:
    return replace(_load_charge(data, path, model), estimated=True, error="lost")


def interrupts_in(records: Sequence[Record]) -> Iterator[Interrupt]:
    for record in records:
        if type(record) is StoredStep:
            if type(record.outcome) is Suspended:
                yield from record.outcome.interrupts
        elif type(record) is Summary:
            yield from record.interrupts


def lost_requests(records: Sequence[Record], at: float) -> list[Charged]:
    """What to charge for the requests that began and were never settled."""
    unsettled: dict[str, tuple[Json, tuple[str, ...], str]] = {}
    for record in records:
        if isinstance(record, Charged | StoredStep):  # One that was never sent has no charge.
            unsettled.pop(record.id, None)
        elif isinstance(record, Begin) and record.reserved:
            unsettled[record.id] = record.reserved, record.path, record.name
    with reading():
        return [Charged(key, replace(_lost(*each), at=at)) for key, each in unsettled.items()]


class Shared:
    """The moves and `by` pairs of one prompt. Each is written once, and then as its number."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._values: list[tuple[Any, ...]] = []

    def dump(self, value: tuple[Any, ...]) -> Any:
        if value in self._numbers:
            return self._numbers[value]
        self._numbers[value] = len(self._values)
        self._values.append(value)
        return value

    def load(self, stored: Any) -> tuple[Any, ...]:
        if isinstance(stored, int):
            return self._values[stored]
        value = (tuple(stored[0]), *stored[1:])
        self.dump(value)
        return value

    def load_move(self, stored: Any) -> StoredMove:
        move = self.load(stored)
        if type(move) is not StoredMove:
            move = StoredMove(*move)
            self._values[self._numbers[move]] = move
        return move


def damaged(problem: object) -> CheckpointError:
    return CheckpointError(f"The stored thread is damaged: {problem}. Nothing was changed.")


@contextmanager
def reading() -> Iterator[None]:
    """A record that is valid JSON of the wrong shape is damage too."""
    try:
        yield
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        AssertionError,
    ) as error:
        raise damaged(f"a record has the wrong shape ({type(error).__name__}: {error})") from error
