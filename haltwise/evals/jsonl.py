"""Cases from JSON Lines."""

from __future__ import annotations

import json
import re
from os import PathLike
from pathlib import Path
from typing import Any

from haltwise.budgets.errors import UsageError
from haltwise.evals import evaluators
from haltwise.evals.case import Case, Evaluator
from haltwise.providers.llm import LLM
from haltwise.spec.slips import lookalike
from haltwise.states.agent import Agent
from haltwise.states.names import composed, require_distinct, suggest

_AS_GIVEN = ("prompt", "messages", "max_messages", "name", "group", "context", "data")
_LISTS = ("contains", "said", "not_said", "path", "called", "not_called", "ends")
_KEYS = (*_AS_GIVEN, "user", "exact", *_LISTS, "was_denied", "judge")
_DENIAL_KEYS = ("tool", "policy", "argument")


def load_cases(
    file: str | PathLike[str],
    *,
    judge_llm: LLM | str | None = None,
    user_llm: LLM | str | None = None,
) -> list[Case]:
    """One case for each line that is not blank.

    `judge_llm` grades those with a "judge" rubric, and `user_llm` plays those with a "user".
    """
    try:
        text = Path(file).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}:{number}: This is not UTF-8. Save the file as UTF-8.") from None
    cases: dict[str, Case] = {}
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line, object_pairs_hook=_object)
            case = _case(fields, len(cases) + 1, judge_llm, user_llm)
            if cases.setdefault(composed(case.name), case) is not case:
                raise UsageError(f"An earlier case is named {case.name!r} too. Rename one.")
        except json.JSONDecodeError as error:
            raise UsageError(f"{file}:{number}:{error.colno}: {_cause(error)}") from None
        except RecursionError:
            raise UsageError(f"{file}:{number}: This is nested too deeply.") from None
        except ValueError as error:
            raise UsageError(f"{file}:{number}: {error}") from None
    if not cases:
        raise UsageError(f'{file} has no cases. Add a line such as {{"prompt": "Hello"}}.')
    return list(cases.values())


def _cause(error: json.JSONDecodeError) -> str:
    """What is wrong with a line. The parser says only what it had expected."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if advice := lookalike(rest[:1]):
        return advice
    if rest.startswith(("```", "//", "/*", "#")):
        return "JSON Lines has no comments or ``` lines. Remove this."
    if error.doc.lstrip().startswith("["):
        return "This is a list. Write one object on each line, with no [ ] around them."
    # Pythons differ in whether they point at such a comma or after it.
    if re.match(r",\s*([]}]|$)", rest) or (before.endswith(",") and rest[:1] in ("]", "}")):
        return "Remove the comma that nothing follows."
    if rest.startswith(("'", "True", "False", "None")):
        return "This is Python. JSON has double quotes, true, false and null."
    if "escape" in error.msg:
        return "Write a backslash in JSON as two."
    return f"{error.msg}. Write each case as one JSON object on one line."


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a key that is given twice, JSON would drop one, and with it a check."""
    require_distinct("An object", "keys", (key for key, _ in pairs))
    return dict(pairs)


def _case(
    fields: Any, number: int, judge_llm: LLM | str | None, user_llm: LLM | str | None
) -> Case:
    if not isinstance(fields, dict):
        raise UsageError('Each line is one object, such as {"prompt": "Hello"}.')
    for key, value in fields.items():
        if key not in _KEYS:
            raise UsageError(f"A case has no key {key!r}. {suggest(key, _KEYS)}")
        if key in ("name", "group", "user") and not isinstance(value, str):
            raise UsageError(f"{key} takes a string, not {json.dumps(value)}.")
    if all(fields.get(key) is None for key in ("prompt", "messages", "user")):
        raise UsageError('This case has no "prompt", "messages" or "user".')
    given = {key: fields[key] for key in _AS_GIVEN if key in fields}
    given["name"] = fields.get("name") or str(number)
    if "user" in fields:
        if user_llm is None:
            raise UsageError("This case needs a model as the user. Pass user_llm, or --user.")
        given["user"] = Agent("user", llm=user_llm, instructions=fields["user"])
    expect = [each for key, value in fields.items() for each in _expected(key, value, judge_llm)]
    return Case(expect=expect, **given)


def _expected(key: str, value: Any, judge_llm: LLM | str | None) -> list[Evaluator]:
    """The evaluators that one key stands for, if any."""
    values = value if isinstance(value, list) else [value]
    if key in _LISTS:
        if not all(isinstance(each, str) for each in values):
            raise UsageError(f"{key} takes a string or a list of them, not {json.dumps(value)}.")
        return [getattr(evaluators, key)(*values)]
    if key == "was_denied":
        return [_denial(each) for each in values or [value]]
    if key == "judge":
        if judge_llm is None:
            raise UsageError("This case needs a model as judge. Pass judge_llm, or --judge.")
        return [evaluators.judge(value, judge_llm)]
    return [evaluators.exact(value)] if key == "exact" else []


def _denial(given: Any) -> Evaluator:
    fields = given if isinstance(given, dict) else {"tool": given}
    for key in fields:
        if key not in _DENIAL_KEYS:
            raise UsageError(f"was_denied has no key {key!r}. {suggest(key, _DENIAL_KEYS)}")
    if "tool" not in fields or not all(isinstance(each, str) for each in fields.values()):
        raise UsageError(
            'was_denied takes a tool, such as "refund" or {"tool": "refund", "policy": "needs"}, '
            f"or a list of them, not {json.dumps(given)}."
        )
    return evaluators.was_denied(**fields)
