"""A trace: what the model, the tools and the user's functions do, to bring a run somewhere."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

from haltwise.budgets.escapes import printable

OF_A_MODEL = ("calls", "reply", "invalid", "error")
"""The kinds of step that end a request."""

# fmt: off
_WORDING = {
    "prompt":  "the thread gets its next prompt",
    "calls":   "the model calls {value}",
    "reply":   "the model replies",
    "invalid": "the model gives an invalid reply",
    "error":   "the model's request fails",
    "tool":    "{name} {value}",
    "starts":  "{value} starts",
    "node":    "the node {value}",
    "hook":    "the code of the handoff to {name} {value}",
    "when":    "{name} {value}",
    "row":     "{value}",
    "denied":  "an output guardrail denies the answer",
    "handoff": "{name} takes over",
    "until":   "the swarm's `until` holds",
    "member":  "the turn passes to {name}",
    "waits":   "{name} is still under way",
    "spent":   "{name} has spent its max_turns",
    "starves": "it needs a turn, and has none left",
    "expires": "it is stopped here, by a limit or an error in your code",
    "cancel":  "the run is stopped here",
}
_VALUES = {
    "ok": "returns", "failed": "raises", "retry": "raises ToolRetry", "rejected": "is rejected",
    "blocked": "returns, and a guardrail blocks the result", "denied": "is denied",
    "withheld": "returns, and a guardrail withholds the result", True: "is true", False: "is false",
}
# fmt: on


class TraceStep(NamedTuple):
    """One thing that happens in the machine at `path`.

    kind                    name                  value
    calls                   the state             the names called; none for an unlisted tool
    reply, invalid, error   the state
    spent                   the state
    tool                    the tool              "ok", "failed", "retry", "rejected", "blocked",
                                                  "denied" (it did not start) or "withheld"
    starts                  the tool or function whose start breaks the rule
    node                                          "ok" or "failed"
    hook                    the handoff's target  "ok" or "failed"
    when                    the guard             True, False or "failed"
    row                     the machine           the row that fires, as text
    handoff, member, waits  the agent, or the child that is left under way
    prompt, denied, until, starves, expires, cancel

    Two kinds are for a replay, and are not printed. `begin` starts a child machine, and its value
    is "tool", the number of a `Map`'s items, or None. `rest` lets a machine get as far as its next
    wait, which is for its input guardrails if it is "unstarted".

    `arguments` has those that matter to the rule. For `calls` it has a mapping for each name, up to
    the last that has any. For `starts` it has that of the call.
    """

    kind: str
    name: str = ""
    value: Any = None
    path: tuple[str, ...] = ()
    arguments: tuple[Mapping[str, Any], ...] = ()

    @property
    def calls(self) -> list[tuple[str, Mapping[str, Any]]]:
        """The names and arguments of a `calls` or `starts` step."""
        names = self.value if self.kind == "calls" else [self.name]
        return [(name, given or {}) for name, given in zip_longest(names, self.arguments)]

    def __str__(self) -> str:
        if self.kind in ("calls", "starts"):
            value = ", ".join(starmap(_written, self.calls)) or "a tool that is not listed"
        else:
            value = _VALUES.get(self.value, self.value)
        text = _WORDING.get(self.kind, self.kind).format(name=self.name, value=value)
        state = f" [{self.name}]" if self.name and self.kind in OF_A_MODEL else ""
        return f"{'/'.join(self.path)}{state}: {text}"


def _written(name: str, arguments: Mapping[str, Any]) -> str:
    given = ", ".join(f"{argument}={value!r}" for argument, value in arguments.items())
    return f"{name}({given})" if given else name


@dataclass(frozen=True, slots=True)
class Trace:
    """A run as steps, which `str()` numbers and `haltwise.testing.traces.replay` carries out."""

    steps: tuple[TraceStep, ...] = ()

    def __iter__(self) -> Iterator[TraceStep]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __str__(self) -> str:
        shown = (step for step in self.steps if step.kind in _WORDING)
        return "\n".join(f"{at}. {printable(str(step))}" for at, step in enumerate(shown, 1))

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "kind": step.kind,
                "path": list(step.path),
                "name": step.name,
                "value": list(step.value) if step.kind == "calls" else step.value,
                "arguments": [dict(each) for each in step.arguments],
                "text": str(step),
            }
            for step in self.steps
        ]
