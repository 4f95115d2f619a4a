"""A stored thread, read with no definition at hand.

Ended prompts are read from their summaries. So a conversation outlives changes to its agents, and
only a prompt that is being resumed is ever replayed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from haltwise.budgets.config import Account, BudgetConfig
from haltwise.budgets.usage import LedgerEntry
from haltwise.engine.doubts import Doubt
from haltwise.engine.events import Status, TransitionEvent
from haltwise.engine.interrupts import Interrupt
from haltwise.engine.items import RunItem, messages_among
from haltwise.engine.journal.calls import Calls
from haltwise.engine.journal.carry import FRESH, Carry, Path, load_changes
from haltwise.engine.journal.codec import Json, load_error, load_value
from haltwise.engine.journal.decoding import decode
from haltwise.engine.journal.entries import Entries, Entry, KeptEntries
from haltwise.engine.journal.outcomes import load_interrupt
from haltwise.engine.journal.packing import Unpacker
from haltwise.engine.journal.records import (
    Begin,
    Charged,
    Record,
    StoredStep,
    damaged,
    read,
    reading,
    reply_in,
)
from haltwise.engine.journal.summaries import Standing
from haltwise.providers.items import Message
from haltwise.states.errors import CheckpointError, GuardrailStop, ThreadConflict

ThreadStatus = Status | Literal["running", "interrupted"]
ENDED = ("completed", "failed", "cancelled")
FORK_LOG = "haltwise-forks:"
"""What the id of the log that a thread shares with its forks begins with."""
_OF_THREAD = frozenset({"fork", "start", "retry", "screening"})
"""The kinds of record that do more than add to the last prompt."""
_MONEY = ("cost_budget", "cost")


class StoredReply(NamedTuple):
    """A user's message that decided a pause, with how many records and items came before it."""

    messages: Sequence[Message]
    prompt_id: str | None
    records: int
    items: int


@dataclass(slots=True)
class StoredPrompt(Standing):
    """One prompt of a thread, as of its last pause or its ending.

    Attributes:
        records: Its records as JSON. `read()` gives them types.
        line: The place of its first record among the thread's lines.
        abandoned: It was ended by `Checkpointer.abandon`.
        retries: How often it has been retried. Each took back its failure.
        carrying: Its summaries that say what the next prompt goes on from.
    """

    target: str
    outline: Any = field(repr=False)
    line: int = field(repr=False)
    retries: int = 0
    abandoned: bool = False
    records: list[Json] = field(default_factory=list, repr=False)
    carrying: list[Json] = field(default_factory=list, repr=False)

    def read(self) -> list[Record]:
        return read(self.records)

    @property
    def run_id(self) -> str:
        with reading():
            return str(self.records[0]["run"])

    @property
    def prompt_id(self) -> str | None:
        return self.records[0].get("prompt_id")

    @property
    def had_context(self) -> bool:
        return "context" in self.records[0]

    @property
    def is_old(self) -> bool:
        """Whether version 0.1 began it."""
        return "noted" not in self.records[0]

    @property
    def placed(self) -> Json:
        """Where a deploy or `start_in` put the thread as this prompt began."""
        placed: Json = self.records[0].get("placed", {})
        return placed

    @property
    def carried_nodes(self) -> set[Path]:
        """The paths of the nodes whose conversations its summaries keep."""
        return {tuple(at) for each in self.carrying for at, _ in each.get("nodes", ())}

    @property
    def seconds(self) -> float:
        """How long it has been running, less its pauses."""
        return max(each.get("at", 0) for each in self.records)  # type: ignore[no-any-return]

    @property
    def given(self) -> Any:
        """Its input, which it has from before its first summary. None if that was kept out."""
        stored = self.records[0].get("prompt")
        return load_value(stored, Any) if stored else None

    def replies(self) -> Iterator[StoredReply]:
        items = 0
        for number, record in enumerate(() if self.is_blocked else self.records):
            if record["t"] == "summary":
                kept, added = record["items"]
                items = kept + len(added)
            elif messages := reply_in(record):
                yield StoredReply(messages, record.get("prompt_id"), number, items)

    @property
    def limits(self) -> dict[str, Any]:
        """`max_turns` and the budgets that the prompt began with."""
        with reading():
            return {"max_turns": self.records[0]["max_turns"], **self.records[0]["budget"]}

    @property
    def transitions(self) -> list[TransitionEvent]:
        steps = (each for each in self.read() if isinstance(each, StoredStep))
        return [move.as_event(step.at) for step in steps for move in step.moves]

    @property
    def ledger(self) -> list[LedgerEntry]:
        return [each.charge.entry() for each in self.read() if isinstance(each, Charged)]

    @property
    def sent(self) -> list[Sequence[Message]]:
        """The user's messages: those of the prompt, and then each reply at a pause."""
        return [messages_among(self.prompt), *(each.messages for each in self.replies())]

    @property
    def is_blocked(self) -> bool:
        """Whether input guardrails have taken its messages out."""
        return not self.prompt and any(isinstance(each, GuardrailStop) for each in self.errors)

    @property
    def is_eventful(self) -> bool:
        """Whether it may have changed which calls are in doubt."""
        return not all(map(Calls.FIELDS.isdisjoint, self.records))

    def doubts_on_resume(
        self, records: Sequence[Record], before: Mapping[str, Doubt]
    ) -> Mapping[str, Doubt]:
        """The run hears what became of its own calls. Those of nested runs it may never."""
        has_nested = any("." in each.id for each in records if type(each) is Begin)
        if not (has_nested or self.is_eventful or self.is_old):
            return before
        calls = Calls(records, self.run_id, before)
        return calls.doubts | {call.key: call for at, call in calls.open.items() if "." in at}

    def take(self, record: Json) -> None:
        self.records.append(record)
        if record["t"] == "summary":
            self._take_summary(record)
        elif record["t"] != "ahead":
            self.status = "interrupted"

    def taken_back(self, keep: int) -> StoredPrompt:
        """As it stood after its first `keep` records."""
        if not 0 < keep < len(self.records):
            raise ValueError(f"a retry keeps {keep} records")
        again = StoredPrompt(self.target, self.outline, self.line, self.retries + 1)
        # The retry itself says what these requests cost.
        begun = {each["id"] for each in self.records[keep:] if each["t"] == "begin"}
        for record in self.records[:keep]:
            if not (record["t"] == "ahead" and record["id"] in begun):
                again.take(record)
        again.status = "interrupted"
        return again

    def _take_summary(self, summary: Json) -> None:
        unpack = Unpacker(self.records)
        keep, added = summary["items"]
        self.items[keep:] = map(unpack.item, added)
        if "prompt" in summary:
            self.prompt = [unpack.item(each) for each in summary["prompt"]]
        self.status, self.output = summary["status"], summary.get("output")
        self.errors = [load_error(each) for each in summary["errors"]]
        self.interrupts = [load_interrupt(each) for each in summary["interrupts"]]
        self.handled, self.abandoned = int(summary["handled"]), "abandoned" in summary
        self.turns, self.tool_calls = summary["spent"]
        if self.status not in (*ENDED, "paused"):
            raise ValueError(f"no status {self.status!r}")
        if "dialogues" in summary or self.status in ENDED:
            self.carrying.append(summary)


class Thread:
    """A conversation's prompts. Raises `CheckpointError` for damage or a newer format.

    Attributes:
        unheard: A prompt after the last was cut off before its input guardrails had passed it.
        fork: If it is a fork or has one: the record that names the log which they share.
        copied: How many of its prompts are copies of another thread's.
        forked_under: Until its next prompt, the outline of the thread that it was forked from, if
            its own prompts lack it. That says which of the forks' calls hold claims.
        length: How many lines it has.
    """

    fork: Json | None = None
    forked_under: Json | None = None
    copied = 0

    def __init__(self, lines: Sequence[str] = ()) -> None:
        self.prompts: list[StoredPrompt] = []
        self.outline: Any = None
        self.length, self.unheard = 0, False
        self._named: dict[str, int] = {}
        self._known = 0, FRESH
        """What so many ended prompts have led to."""
        self.extend(lines)

    def extend(self, lines: Sequence[str]) -> None:
        """Read the lines that have been added since."""
        with reading():
            for line, record in enumerate(decode(lines) if lines else (), self.length):
                if record["t"] in _OF_THREAD or not self.prompts:
                    self._take_own(record, line)
                else:
                    self._add(record)
        self.length += len(lines)

    def _take_own(self, record: Json, line: int) -> None:
        kind = record["t"]
        if kind == "fork":
            self.fork = {name: str(record[name]) for name in ("holder", "member")}
            self.copied = int(record.get("copied", 0))
            self.forked_under = record.get("outline")
        elif kind == "start":
            self.outline, self.forked_under = record.get("outline", self.outline), None
            self.prompts.append(StoredPrompt(record["target"], self.outline, line))
            self._add(record)
        elif not self.prompts:
            raise damaged("its records are out of order")
        elif kind == "retry":
            self.prompts[-1], self._known = self.prompts[-1].taken_back(record["keep"]), (0, FRESH)
            self.unheard = False
        else:
            self.unheard = True

    def _add(self, record: Json) -> None:
        self.unheard = False
        self.prompts[-1].take(record)
        if "prompt_id" in record:
            self._named[record["prompt_id"]] = len(self.prompts) - 1

    @property
    def items(self) -> list[RunItem]:
        return [item for each in self.prompts for item in (*each.prompt, *each.items)]

    @property
    def interrupts(self) -> list[Interrupt]:
        """What it is paused on, if it is."""
        paused = self.prompts and self.prompts[-1].status == "paused"
        return list(self.prompts[-1].interrupts) if paused else []

    def find(self, prompt_id: str | None) -> StoredPrompt | None:
        """The prompt that was sent with this `prompt_id`, or whose pause such a message decided."""
        return self.prompts[self._named[prompt_id]] if prompt_id in self._named else None

    def entries(self) -> list[Entry]:
        """Every call of a tool or node that had an effect, or may have."""
        return Entries.of(self.prompts).listed()

    def kept_entries(self, count: int) -> KeptEntries:
        """Those of its first `count` prompts, which have ended. Each prompt is read once."""
        # `ctx.calls` may ask from another thread, so whoever adds to them takes them out first.
        kept: KeptEntries = vars(self).pop("_entries", None) or KeptEntries()
        self._entries = kept = kept.extended(self.prompts, count)
        return kept

    def has_other_outline(self, outline: Json) -> bool:
        """Whether its last prompt began under another definition."""
        if self.outline is None or self.outline != outline:
            return self.outline is not None
        self.outline = outline  # The journal compares them too, which is then free.
        return False

    def to_go_on(self, target: str) -> Carry:
        """What a new prompt goes on from. The last one must have ended.

        No run then needs what this gave before, so that is changed and not copied.
        """
        if self.prompts and (last := self._last(target)).status not in ENDED:
            waiting = ", ".join(each.id for each in last.interrupts)
            problem = f"is paused on {waiting}. Answer with"
            way = " To let the new message decide, pass if_paused."
            if last.status == "interrupted":
                problem, way = "was cut off in mid-run. Finish it with", ""
            raise ThreadConflict(
                f"The thread {problem} Runner.aresume first, or end its prompt with store.abandon."
                f"{way}"
            )
        return self.carry(in_place=True)

    def to_resume(self, target: str) -> StoredPrompt:
        if not self.prompts:
            raise CheckpointError(
                "There is no such thread to resume. Check the thread_id and the store."
            )
        last = self._last(target)
        if self.unheard:
            raise CheckpointError(
                "The thread's last prompt was cut off before its input guardrails had passed it, "
                "so it was not stored and nothing ran. Send it again."
            )
        if last.abandoned:
            raise ThreadConflict("The thread's last prompt was abandoned. Send a new one.")
        return last

    def _last(self, target: str) -> StoredPrompt:
        if (last := self.prompts[-1]).target != target:
            raise CheckpointError(f"The thread belongs to {last.target!r}, not to {target!r}.")
        return last

    def carry(self, *, before_last: bool = False, in_place: bool = False) -> Carry:
        """Where the thread's last summary left it, or where its last prompt began."""
        if not self.prompts:
            return FRESH
        last = self.prompts[-1]
        with reading():
            carry = self._after(len(self.prompts) - before_last, in_place)
            return carry if last.carrying and not before_last else carry.placed(last.placed)

    def _after(self, count: int, in_place: bool) -> Carry:
        """What the first `count` prompts have led to. Each ended prompt is read once."""
        done, carry = self._known if self._known[0] <= count else (0, FRESH)
        if done == count:
            return carry
        if in_place:
            self._known = 0, FRESH  # A damaged summary may leave it half changed.
        else:
            carry = carry.unshared()
        for prompt in self.prompts[done:count]:
            carry = carry.placed(prompt.placed) if "nodes" in prompt.placed else carry
            for summary in prompt.carrying:
                carry = load_changes(Unpacker(prompt.records), carry, summary)
            if prompt.status in ENDED and prompt.is_eventful:
                doubts = Calls(prompt.read(), prompt.run_id, carry.doubts).doubts
                carry = replace(carry, doubts=doubts)
        if self.prompts[count - 1].status in ENDED:
            self._known = count, carry
        return carry


def dump_budget(budget: BudgetConfig | None) -> Json:
    """Amounts of money are text, so that they stay exact."""
    return asdict(budget, dict_factory=_present) if budget else {}


def _present(fields: list[tuple[str, Any]]) -> Json:
    return {k: str(v) if k in _MONEY else v for k, v in fields if v is not None and v != ()}


def load_budget(data: Json) -> BudgetConfig:
    accounts = [Account(**_exact(each)) for each in data.get("accounts", ())]
    return BudgetConfig(**_exact({**data, "accounts": accounts}))


def _exact(data: Json) -> Json:
    return {k: Decimal(v) if v and k in _MONEY else v for k, v in data.items()}
