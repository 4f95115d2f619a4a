"""What a listing needs of a thread's lines, most of which it never parses.

A damaged record is passed over, so that its thread can still be found and deleted.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple


class Skimmed(NamedTuple):
    """What some lines say. With no start or no summary, `target` or `interrupts` is None."""

    target: str | None
    errors: set[str]
    interrupts: set[str] | None
    denied: set[str]


def skim(lines: Iterable[str]) -> Skimmed:
    target, errors, interrupts, denied = None, set[str](), None, set[str]()
    for line in lines:
        if '"start"' in line or '"summary"' in line or '"denied"' in line:
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                record = json.loads(line)
                denied.update(str(call[2]) for call in record.get("denied", ()))
                if record["t"] == "start":
                    target = str(record["target"])
                elif record["t"] == "summary":
                    causes = record["errors"][: len(record["errors"]) - record["handled"]]
                    errors.update(str(each["type"]) for each in causes)
                    interrupts = {str(each["kind"]) for each in record["interrupts"]}
    return Skimmed(target, errors, interrupts, denied)
