"""From a thread's stored lines to JSON records, refusing damage and newer formats."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, StrictInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from haltwise.engine.journal.codec import Json
from haltwise.engine.journal.records import FORMAT, damaged
from haltwise.states.errors import CheckpointError

_CHARGES = ("begin", "charge", "ahead")
_Count = Annotated[int, Field(ge=0, le=2**63, strict=True)]


class _ReplyShape(TypedDict):
    """The shape of a stored reply."""

    assistant: str
    calls: NotRequired[list[tuple[str, str, str]]]
    native: NotRequired[tuple[str, Any]]


class _InterruptShape(TypedDict):
    """The shape of a stored interrupt."""

    id: str
    kind: Literal["approval", "question", "unknown"]
    path: list[str]
    tool: str | None
    arguments: dict[str, Any] | None
    question: str | None
    call_id: NotRequired[str | None]
    by_user: NotRequired[bool]


class _DoubtShape(TypedDict):
    """The shape of a stored doubt."""

    key: str
    name: str
    path: list[str]
    arguments: NotRequired[str]


class _Decided(TypedDict, total=False):
    """The shape of the decisions that are read with no definition at hand."""

    sent: tuple[StrictInt, StrictInt]


class _Envelope(TypedDict, total=False):
    """What every reader relies on. The rest of a record is checked as it is read."""

    t: Literal[
        "start", "step", "stop", "begin", "charge", "summary", "screening", "ahead", "retry", "fork"
    ]
    format: Annotated[int, Field(ge=FORMAT, le=FORMAT, strict=True)]
    id: str
    at: Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
    by: StrictInt | tuple[list[str], str]
    max_turns: _Count | None
    keep: _Count
    reply: _ReplyShape
    prompt: dict[str, Any] | list[Any]
    interrupts: list[_InterruptShape]
    suspended: list[_InterruptShape]
    doubts: list[_DoubtShape]
    moves: list[Any]
    decided: _Decided
    failed: dict[str, str]
    spent: tuple[StrictInt, StrictInt]
    used: Annotated[list[_Count], Field(min_length=2, max_length=5)]
    cost: Annotated[str, Field(pattern=r"^\d{1,20}(\.\d{1,18})?(E-\d{1,2})?$")]


@cache
def _validator() -> TypeAdapter[list[_Envelope]]:
    return TypeAdapter(list[_Envelope])


def decode(lines: Sequence[str]) -> list[Json]:
    try:
        records: list[Json] = json.loads(f"[{','.join(lines)}]")
    except (ValueError, RecursionError) as error:
        raise damaged(f"it is not JSON ({error})") from None
    try:
        _validator().validate_python(records)
    except ValidationError as error:
        raise _refusal(error) from None
    for record in records:
        if not ("by" in record and "id" in record) and record.get("t") in _CHARGES:
            raise damaged("a record does not say whose it is")
    if len(records) != len(lines):
        raise damaged("its records are out of order")
    return records


def _refusal(error: ValidationError) -> CheckpointError:
    problems = error.errors()
    for problem in problems:
        if problem["loc"][1:] == ("format",):
            return CheckpointError(
                f"The thread is stored in format {problem['input']!r}, and this haltwise reads "
                f"format {FORMAT}. Upgrade haltwise."
            )
    return damaged(f"record {'.'.join(map(str, problems[0]['loc']))}: {problems[0]['msg']}")
