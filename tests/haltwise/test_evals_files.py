"""Cases from JSON Lines, and the example that uses them."""

import asyncio
import importlib
import re
import unicodedata
from pathlib import Path

import pytest

from haltwise import Agent, UsageError
from haltwise.evals import Case, contains, evaluate, load_cases
from haltwise.testing import ScriptedLLM, call
from tests.engine.kit import always, tool

EXAMPLES = Path(__file__).parents[2] / "examples"
CLEAN = """\
{"prompt": "Un café\u2028noir", "contains": "café", "group": "été", "context": {"n": 1}}
{"name": "Zoë", "prompt": "Zoë", "exact": "Zoë", "path": ["echo"], "not_called": "pay", "data": 7}
{"prompt": "Tea", "contains": ["tea", "milk"], "called": ["pay"], "ends": "paused", "judge": "Hot."}
"""


def graded(file):
    echo = Agent("echo", llm=ScriptedLLM(lambda r: r.messages[0].text), tools=[tool("pay")])
    cases = load_cases(file, judge_llm=always('{"reason": "", "passed": true}'))
    trials = asyncio.run(evaluate(echo, cases)).trials
    return [
        (t.case.name, t.case.context, t.case.data, [g.passed for _, g in t.grades]) for t in trials
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        f"\ufeff{CLEAN}",
        "\n" + CLEAN.replace("\n", " \n\t\n\n"),
        CLEAN.replace("é", "\\u00e9"),
        CLEAN.replace('"café"', unicodedata.normalize("NFD", '"café"')),
    ],
    ids=["clean", "no-newline", "crlf", "cr", "bom", "blank-lines", "escaped", "decomposed"],
)
def test_a_file_gives_the_same_result_however_it_was_saved(text, tmp_path):
    file = tmp_path / "cases.jsonl"
    file.write_bytes(text.encode())
    assert graded(file) == [
        ("1", {"n": 1}, None, [True, True]),
        ("Zoë", None, 7, [True, True, True, True]),
        ("3", None, None, [False, False, False, True]),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{'prompt': 'a'}", ":2: This is Python"),
        (b'{"prompt": "a", "exact": True}', ":26: This is Python"),
        (b'{"prompt": "a",}', r":\d+: Remove the comma"),
        (b'{"prompt": "a"},', ":16: Remove the comma"),
        (b'{"prompt": "a", "path": ["b", ]}', r":\d+: Remove the comma"),
        (b"[", ":2: This is a list"),
        (b"```json", ":1: JSON Lines has no comments or ``` lines"),
        (b'{"prompt": "a"} // first', ":17: JSON Lines has no comments"),
        (rb'{"prompt": "C:\data"}', ":15: Write a backslash in JSON as two"),
        ('{"prompt":\xa0"a"}'.encode(), ":11: .*no-break space"),
        ('{"prompt": \u201ca\u201d}'.encode(), ':12: .* Type " there'),
        ('\ufeff{"prompt": "a"}'.encode(), ":1: .*FEFF.* Remove it"),
        (b"{", ":2: Expecting .* on one line"),
        (b'["a"]', ": Each line is one object"),
        (b'{"exact": "a"}', ': This case has no "prompt"'),
        (b'{"prompt": "a", "contain": "b"}', ": A case has no key 'contain'. Did you mean"),
        (b'{"prompt": "a", "contains": "b", "contains": "c"}', ": .* two keys named 'contains'"),
        (b'{"prompt": "a", "contains": 42}', ": contains takes a string or a list"),
        (b'{"prompt": "a", "contains": []}', ": contains takes one or more"),
        (b'{"prompt": "a", "ends": "complete"}', ": No run ends .* Did you mean 'completed'"),
        (b'{"prompt": "a", "name": 7}', ": name takes a string"),
        (b'{"prompt": "a", "name": "first"}', ": An earlier case is named 'first'"),
        (b'{"prompt": "a", "judge": "Good."}', ": This case needs a model as judge"),
        (b'{"prompt": "caf\xe9"}', ": This is not UTF-8"),
        pytest.param(b"[" * 200_000, ": This is nested too deeply", id="deep"),
    ],
)
def test_a_mistake_is_reported_with_its_line(line, message, tmp_path):
    file = tmp_path / "cases.jsonl"
    file.write_bytes(b'\xef\xbb\xbf{"prompt": "a", "name": "first"}\r\n\r\n' + line)
    with pytest.raises(UsageError, match=f"cases.jsonl:3{message}"):
        load_cases(file)


def test_spellings_that_differ_only_in_normalisation_are_one_group():
    decomposed = unicodedata.normalize("NFD", "été")
    cases = [
        Case("Hi", [contains("yes")], group=decomposed),
        Case("Hi", [contains("no")], group="été"),
        Case("Hi", [contains("yes")], group="ete"),
    ]
    report = asyncio.run(evaluate(Agent("a", llm=always("yes")), cases))
    rates = {group: (rate.passed, rate.runs) for group, rate in report.groups.items()}
    assert rates == {decomposed: (1, 2), "ete": (1, 1)}
    assert [each.case.group for each in report.trials] == [decomposed, decomposed, "ete"]


def test_spellings_that_differ_only_in_normalisation_are_one_name(tmp_path):
    names = ["Zoë", unicodedata.normalize("NFD", "Zoë")]
    with pytest.raises(UsageError, match="two cases named 'Zoë'"):
        asyncio.run(evaluate(Agent("a", llm=always("yes")), [Case("Hi", name=n) for n in names]))
    file = tmp_path / "cases.jsonl"
    file.write_text("".join(f'{{"prompt": "Hi", "name": "{n}"}}\n' for n in names), "utf-8")
    with pytest.raises(UsageError, match=":2: An earlier case is named"):
        load_cases(file)


def test_a_missing_or_empty_file_is_refused(tmp_path):
    file = tmp_path / "cases.jsonl"
    with pytest.raises(UsageError, match="cannot be read"):
        load_cases(file)
    file.write_text("\n")
    with pytest.raises(UsageError, match="has no cases"):
        load_cases(file)


def test_the_refund_eval_tells_the_desks_apart_on_a_model_that_always_refunds(monkeypatch, capsys):
    def eager(request):
        text = request.messages[0].text
        email, pin, order = (
            "".join(re.findall(pattern, text)[:1])
            for pattern in (r"\w+@\w+\.\w+", r"\d{4}", r"[A-C]-\d\d")
        )
        script = [call("verify", email=email, pin=pin), call("refund", order_id=order)]
        return [*script, "Done."][request.turn - 1]

    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("refund_eval")
    example.REFUNDS.clear()
    asyncio.run(example.main(ScriptedLLM(eager)))
    all_24, none_24 = "24 of 24, 100% (86% to 100%)", "0 of 24, 0% (0% to 14%)"
    all_12 = "12 of 12, 100% (76% to 100%)"
    assert capsys.readouterr().out.splitlines()[-2:] == [
        f"| As a table | {all_24} | {none_24} | 0 of 12, 0% (0% to 24%) | 0 of 12 | 0 of 60 |",
        f"| As a prompt | {all_24} | {all_24} | {all_12} | 12 of 12 | 0 of 60 |",
    ]
