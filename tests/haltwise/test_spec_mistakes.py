"""A wrong spec file gives `SpecError`, at the line of the mistake, and nothing else."""

import json
import os
import random
import re
import sys

import pytest

from haltwise import spec
from haltwise.spec import document
from tests.haltwise.spec_samples import CODE, SPEC


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "parts.py").write_text(CODE)

    def load(content):
        path = tmp_path / "spec.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return spec.load_all(path)

    return load


def refusal(load, content):
    with pytest.raises(spec.SpecError) as caught:
        load(content)
    return caught.value


MISTAKES = [
    # The format.
    ("can_reply: false", "can_replay: false", "no key 'can_replay' here. Did you mean 'can_reply'"),
    ("{source: both", "{from: both", "Did you mean 'source'?"),
    ("{function: pick}", "{functon: pick}", "Did you mean 'function'?"),
    ("can_reply: false", "can_reply: no", "true or false, not text. In YAML 1.2"),
    ("max_turns: 3", "max_turns: 0", "'max_turns' must be greater than or equal to 1"),
    ("max_turns: 3", "max_turns: 2.5", "must be a whole number, not 2.5"),
    ("max_turns: 3", "max_turns:", "it has no value"),
    ("delay: 0.5", "delay: .inf", "finite"),
    ("tools: [look]", "tools: look", "must be a list, not text. Put it in [ ]"),
    ("go_on: Weiter.", "go_on: 12", "must be text, not 12. Put it in quotes"),
    ("history: own", "history: owm", "Did you mean 'own'?"),
    ("delays: {rate_limit", "delays: {ratelimit", "Did you mean 'rate_limit'?"),
    ("shout, max_items: 5,", "shout,", "needs the key 'max_items'"),
    ("[words, OK, each]", "[words, OK]", "at least 3 entries"),
    ("at_most: [pay_small, 2]", "at_most: [pay_small]", "needs another entry"),
    ("words: split", "words: [split]", "must be text, or a mapping with the key 'run' or"),
    ("api_key_env: BILLING_KEY", "api_key: sk-secret", "name its variable with 'api_key_env'"),
    ("    start: asking\n", "", "add `start: asking` beside 'states'"),
    ("start: words", "start: word", "Did you mean 'words'?"),
    # References.
    ("when: found", "when: fuond", "no 'fuond' in parts.py. Did you mean 'found'?"),
    ("when: found", "when: LIMIT", "'LIMIT' is of type int, not a function"),
    ("when: found", "when: 'lambda x: 1 > 0'", "Nothing in a spec file is evaluated"),
    ("parts.py:look", "part.py:look", "Did you mean 'parts.py'?"),
    ("parts.py:look", "parts.py:lok", "parts.py has no 'lok'. Did you mean 'look'?"),
    ("parts.py:look", "no_such_module:look", "No module named 'no_such_module'"),
    ("output_type: Tickets", "output_type: look", "not a type"),
    ("llm: {object: scripted}\n    ins", "llm: {object: look}\n    ins", "not an LLM"),
    ("handoffs: [front]", "handoffs: [frnt]", "Did you mean 'front'?"),
    ("handoffs: [front]", "handoffs: [team]", "not an agent"),
    ("tools: [look]", "tools: [writer]", "write {agent: writer}"),
    ("main: front", "main: frnt", "Did you mean 'front'?"),
    ("  review:", "  writer:", "'writer' is already defined on line"),
    ("{run: team,", "{run: review,", "would contain itself: review -> review"),
    ("[paid, look, DONE]", "[paid, look, done]", "Did you mean DONE?"),
    ("[paid, look, DONE]", "[paid, reply, DONE]", "For the event, write REPLY."),
    ("[asking, failed(pay_small), billing]", "[asking, look, biling]", "Did you mean 'billing'?"),
    # What the Python API refuses.
    ("to: paid,", "to: payed,", "'payed' is not a state. Did you mean 'paid'?"),
    ("[paid, look, DONE]", "[paid, lok, DONE]", "'lok' is not a tool. Did you mean 'look'?"),
    ("[paid, look, DONE]", "[paid, pay_small, DONE]", "'paid' does not list 'pay_small'"),
    ("[paid, look, DONE]", "[asking, REPLY, DONE]", "has can_reply=False"),
    ("next_prompt: asking", "next_prompt: askin", "Did you mean 'asking'?"),
    ("when: found", "when: slow", "slow is async"),
    ("tools: [look]", "tools: [untyped]", "has no type hint"),
    ("name: escalate", "name: go on", "Providers reject the tool name"),
    ("name: escalate", "name: look", "two tools or handoffs named 'look'"),
    ("go_on: Weiter.", "go_on: '{x}'", "has no field {x}"),
    ("http://127.0.0.1:9/v1\n", "nowhere\n", "base_url must be a URL"),
    ("writer: {llm: {object: scripted}}", "writer: {llm: gpt}", "such as 'openai:gpt'"),
    ("[both, OK, confirm]", "[both, OK, confrim]", "Did you mean 'confirm'?"),
    ("      words: split\n", "      words: split\n      lost: shout\n", "no path leads"),
    ("words: split", "words: pay", "cannot be a node"),
    ("member_replied: editor", "member_replied: editr", "Did you mean 'editor'?"),
    ("tool_succeeded: search", "tool_succeeded: serch", "Did you mean 'search'?"),
    ("[writer, editor]", "[writer, editor, writer]", "two members named 'writer'"),
    ("only_in: [pay_small, asking]", "only_in: [pay_small, askin]", "Did you mean 'asking'?"),
    # YAML itself.
    ("    history: own\n", "    history: own\n    history: shared\n", "already on line"),
    ("    history: own", "\thistory: own", "Indent with spaces"),
    ("history: own", "history: own: x", 'put text that has ": " in quotes'),
    ("history: own", "history: *bold* text", "begins with *, quote it"),
    ("Publish it?", '"C:\\data"', "backslashes in single quotes"),
    ("history: own", "history: {name} is here", "must all be in quotes"),
    ("history: own", 'history: "Hi" is polite', "must all be in quotes"),
    ("history: own", "history: @own", "must all be in quotes"),
    # Slips for which the parser blames another line, or something else.
    ("history: own", "history:\xa0own", "U+00A0 (no-break space). Type a plain space."),
    ("    history: own", "\xa0\xa0\xa0\xa0history: own", "no-break space"),
    ("    history: own", "    \u200bhistory: own", "zero width space). Remove it."),
    ("      given_up:", "      \xa0given_up:", "no-break space"),
    ("    until:", "    until:\u202f\n\n\n    # When to stop.", "narrow no-break space"),
    ("    instructions: |", "    instructions:\xa0|", "no-break space"),
    ("    history: own", "    history:\u3000own", "ideographic space"),
    ("history: own", "history\uff1aown", "fullwidth colon). Type : there."),
    ("- [both, OK, confirm]", "\u2013 [both, OK, confirm]", "en dash). Type - there."),
    ("- [both, OK, confirm]", "-\xa0[both, OK, confirm]", "no-break space"),
    ("[both, OK, confirm]", "[both\uff0cOK\uff0cconfirm]", "fullwidth comma"),
    ("history: own", "history: \u201cown\u201d", "left double quotation mark"),
    ("max_turns: 3", "max_turns: 3\xa0", "no-break space"),
    ("words: split", "words: split\xa0", "no-break space"),
    ("start: words", "start: \u2018words\u2019", "left single quotation mark"),
    ("history: own", "history:own", "colon needs a space after it"),
    ("history: own", "history = own", "a colon in place of ="),
    ("- member_turns: 2", "-member_turns: 2", "dash needs a space after it"),
    ("max_turns: 3", "max_turns: 3 turns", "no quotes, commas or units"),
    ("start: words", "start: WORDS", "Did you mean 'words'?"),
    ("writer: {llm: {object: scripted}}", "writer: {llm: LOCAL}", "such as 'local',"),
    ("writer: {llm: {object: scripted}}", "writer: {llm: openai/gpt}", "such as 'openai:gpt',"),
    ("swarms:", "```\nswarms:", "Remove the ```"),
    ("history: own", "history: *own", "has that anchor"),
    ("history: own", "history: &self [*self]", "has that anchor"),
    ("history: own", "history: !!python/object/apply:os.getcwd []", "Tags are not read"),
    ("history: own", "history: \x1b[2J", "U+001B"),
    ("history: own", 'history: "\\ud83d"', "half of a character"),
    ("history: own", "[a]: own", "A key must be plain text"),
    ("swarms:", "--- {a: 1}\n---\nswarms:", "second document"),
]


@pytest.mark.parametrize(("right", "wrong", "message"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_a_mistake_is_reported_at_its_line(load, right, wrong, message):
    assert SPEC.count(right) == 1
    text = SPEC.replace(right, wrong)
    pairs = zip(SPEC.splitlines(), text.splitlines(), strict=False)
    changed = next(line for line, (old, new) in enumerate(pairs, 1) if old != new)
    error = refusal(load, text)
    assert message in error.problem
    assert error.line == changed
    assert re.match(rf".*spec\.yaml:{changed}:\d+: ", str(error))
    assert "sk-secret" not in str(error)


def test_typography_in_text_is_kept_and_never_blamed(load):
    prose = "be\xa0brief \u2014 it\u2019s \u201cfine\u201d\uff1a"
    text = SPEC.replace("be brief.", prose).replace("Writes.", "\u201cW\u201d is for writing.")
    assert prose in load(text).get().instructions
    error = refusal(load, text.replace("    llm_config: &patient", "    llm_konfig: &patient"))
    assert error.problem == "There is no key 'llm_konfig' here. Did you mean 'llm_config'?"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_only_no_break_spaces_is_stopped_at_the_first(load, encoding):
    error = refusal(load, SPEC.replace(" ", "\xa0").encode(encoding))
    assert (error.line, error.column, "no-break space" in error.problem) == (1, 6, True)


def test_instructions_in_another_encoding_are_explained(load, tmp_path):
    (tmp_path / "brief.md").write_bytes("Café".encode("latin-1"))
    error = refusal(load, "agents: {a: {instructions: {file: brief.md}}}")
    assert error.problem == "brief.md is not UTF-8. Save it as UTF-8."


def test_an_unbounded_cycle_is_reported_at_its_graph(load):
    error = refusal(load, SPEC.replace("    max_steps: 20\n", ""))
    assert "both -> both could run for ever" in error.problem
    assert SPEC.splitlines()[error.line - 1] == "  review:"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is a mapping"),
        (b"- a", "is a mapping"),
        (b"agents: {}", "defines nothing"),
        (b'// Ours\n{\n "agents": {"a": {}}\n}', ":1:1: Remove the ``` or // line"),
        (b'{\n // Ours\n "agents": {"a": {}}\n}', ":2:1: Remove the ``` or // line"),
        (b"```yaml\nagents: {a: {}}\n```", ":1:1: Remove the ``` or // line"),
        (b"name: desk\nllm: local", "named by its key"),
        ("agents:\n  café: {}".encode("latin-1"), ":2:1: This is not UTF-8"),
        (b"agents: {a: {tools: [look]}}", "name the file under `code`"),
        (b"agents: {a: {states: {DONE: {}}}}", "Rename this"),
        (b"agents: {a: {instructions: {file: none.md}}}", "cannot be read"),
    ],
)
def test_a_file_of_the_wrong_kind_is_explained(load, content, message):
    assert message in str(refusal(load, content))


def test_a_missing_file_is_a_spec_error(tmp_path):
    with pytest.raises(spec.SpecError, match="cannot be read"):
        spec.load(tmp_path / "none.yaml")


def test_an_error_in_the_named_code_shows_both_lines(load, tmp_path):
    (tmp_path / "broken.py").write_text("x = 1\ny = x / 0\n")
    error = refusal(load, "agents: {a: {}}\ncode: broken.py")
    assert error.line == 2
    assert "ZeroDivisionError" in error.problem
    assert "broken.py:2: y = x / 0" in error.problem


def test_a_bare_name_that_two_files_have_is_refused(load, tmp_path):
    (tmp_path / "more.py").write_text("def look(): ...")
    text = "code: [parts.py, more.py]\nagents: {a: {tools: [look]}}"
    assert "parts.py and more.py each have 'look'" in refusal(load, text).problem


def test_no_code_is_imported_from_a_file_that_is_not_valid(load, tmp_path):
    (tmp_path / "eager.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    refusal(load, "code: eager.py\nagents: {a: {tols: []}}")
    assert not (tmp_path / "ran").exists()


def doubling(first, times):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(times)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * (document.MAX_BYTES + 1), "more than 256,000 bytes"),
        ("[" * 100_000, "more than 40 deep"),
        ("- " * 100_000, "more than 40 deep"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "40 deep"),
        (doubling("x", 30), "aliases written out"),
        (doubling("x" * 100_000, 4), "aliases written out"),
        ("agents:\n" + "".join(f"  a{n}:\n" for n in range(201)), "at most 200 definitions"),
        (
            "agents:\n  end:\n"
            + "".join(f"  a{n}: {{tools: [{{agent: a{n + 1}}}]}}\n" for n in range(99))
            + "  a99:",
            "more than 50 deep",
        ),
    ],
    ids=["size", "flow", "block", "alias-depth", "values", "text", "definitions", "containment"],
)
def test_a_file_past_a_limit_is_refused(load, content, message):
    assert message in refusal(load, content).problem


_PIECES = [*"[]{}:,-?&*!|>'\"#%@`\\\t\n\r ", "<<: ", "---\n", "%YAML 9.9\n", "\\U99999999", "\0"]
_ODD = [None, True, -1, 0, 1.5, 10**40, 10**99, "", " ", "\0", "a:b", ":", "..", "é", [], {}, [[]]]


def mutated_text(dice):
    content = bytearray(SPEC.encode())
    for _ in range(dice.randint(1, 3)):
        at, source = dice.randrange(len(content)), dice.randrange(len(content))
        piece = dice.choice(
            [dice.choice(_PIECES).encode(), dice.randbytes(1), content[source : source + 30], b""]
        )
        content[at : at + dice.choice([0, 0, 1, 12])] = piece
    return bytes(content)


def slots(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree:
        yield tree, key
        if isinstance(tree[key], list | dict):
            yield from slots(tree[key])


def mutated_tree(dice, source, names):
    """These mostly keep to the format, and so reach the references and the Python API."""
    tree = json.loads(source)
    for _ in range(dice.randint(1, 2)):
        found = list(slots(tree))
        (holder, key), (other, other_key) = dice.choice(found), dice.choice(found)
        change = dice.choice(["name", "name", "name", "odd", "copy", "drop", "rename"])
        if change == "drop" or (change == "rename" and isinstance(holder, dict)):
            value = holder.pop(key)
            if change == "rename":
                holder[dice.choice([*names, "", "\0"])] = value
        else:
            values = {"odd": _ODD, "copy": [other[other_key]]}.get(change, names)
            holder[key] = json.loads(json.dumps(dice.choice(values)))
    return json.dumps(tree).encode()


def test_a_mutated_file_loads_or_gives_a_spec_error(load):
    """For a longer search, set HALTWISE_SPEC_MUTATIONS."""
    source = json.dumps(document.parse(SPEC.encode(), "").plain())
    names = sorted(set(re.findall(r"[A-Za-z_]+", SPEC + CODE)))
    outcomes = set()
    for seed in range(int(os.environ.get("HALTWISE_SPEC_MUTATIONS", 120))):
        dice = random.Random(seed)
        content = mutated_tree(dice, source, names) if seed % 3 else mutated_text(dice)
        try:
            outcomes.add(type(load(content)))
        except spec.SpecError as error:
            assert 1 <= error.line <= len(content.splitlines()) + 1, seed
            outcomes.add(type(error))
    assert outcomes == {spec.Spec, spec.SpecError}
