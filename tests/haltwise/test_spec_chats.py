"""Judges, confirmations, summaries, `PROMPT` rows and nodes that remember, in a spec file."""

import sys

import jsonschema
import pytest
from ruamel.yaml import YAML

from haltwise import USER, MemoryCheckpointer, Runner, spec
from haltwise.testing import ScriptedLLM, call

CODE = """
from haltwise import Agent, Judge, Verdict

def on_topic(said):
    return Verdict.allow() if said == "yes" else Verdict.trip("Off topic.")

def pay() -> str:
    return "paid"

slow = Judge(Agent("slow"), on_topic, timeout=500, run_in_parallel=True)
"""

SPEC = """
code: chat_code.py
agents:
  referee:
  scribe:
  clerk:
    input_guardrails: [{judge: referee, verdict: on_topic, max_turns: 3}]
    llm_config: {history_window: {max_turns: 4, summarize: scribe}}
    start: new
    states:
      new:
      known: {tools: [{function: pay, requires_approval: user}]}
    table: [[new, PROMPT, known]]
graphs:
  chat:
    nodes: {talk: {run: clerk, remember: true}}
    table: [[talk, OK, DONE]]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "chat_code.py").write_text(CODE)

    def load(text=SPEC):
        (tmp_path / "chat.yaml").write_text(text)
        return spec.load_all(tmp_path / "chat.yaml")

    return load


def test_a_files_chat_is_judged_remembers_and_asks_its_user(load):
    def script(request):
        said = request.messages[-1].text
        if request.agent == "referee":
            return "no" if "poem" in said else "yes"
        return call("pay") if len(request.messages) == 3 else "Hello."

    chat = load().get()  # Its judge and summariser are no choices of their own.
    saved = {"checkpointer": MemoryCheckpointer(), "thread_id": "t", "raise_on_error": False}
    hello, poem, pay = (
        Runner.run_graph(chat, prompt, llm=ScriptedLLM(script), **saved)
        for prompt in ("Hi.", "A poem.", "Pay.")
    )
    assert (hello.final_output, poem.error.reason) == ("Hello.", "Off topic.")
    assert pay.interrupts[0].by_user


def test_the_options_are_those_of_python(load):
    made = load().definitions
    assert made["clerk"].llm_config.history_window.summarize is made["scribe"]
    [guardrail] = made["clerk"].guardrails.input
    assert (guardrail.judge.agent, guardrail.judge.max_turns) == (made["referee"], 3)
    assert made["clerk"].states[1].tools[0].requires_approval is USER


def test_a_judge_from_python_keeps_its_options(load):
    text = "code: chat_code.py\nagents: {a: {input_guardrails: [slow]}}"
    [guardrail] = load(text).get().guardrails.input
    assert (guardrail.timeout, guardrail.run_in_parallel) == (500, True)


def test_the_json_schema_takes_them():
    jsonschema.validate(YAML(typ="safe").load(SPEC), spec.json_schema())


@pytest.mark.parametrize(
    ("right", "wrong", "problem"),
    [
        ("judge: referee", "judge: refree", "Did you mean 'referee'?"),
        ("judge: referee", "judge: clerk", "would contain itself"),
        (", verdict: on_topic", "", "needs the key 'verdict'"),
        ("summarize: scribe", "summarize: pay", "not an agent"),
        ("approval: user", "approval: usr", "Did you mean 'user'?"),
        ("approval: user", "approval: yes", "true"),
        ("PROMPT", "prompt", "write PROMPT"),
        ("run: clerk", "run: pay", "Only an agent or a swarm can remember"),
    ],
)
def test_a_mistake_has_its_line(load, right, wrong, problem):
    with pytest.raises(spec.SpecError) as caught:
        load(SPEC.replace(right, wrong))
    assert problem in caught.value.problem
    assert caught.value.line == SPEC[: SPEC.index(right)].count("\n") + 1
