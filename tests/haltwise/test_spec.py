"""Spec files give the objects of the Python API."""

import importlib
import inspect
import json
import sys
from pathlib import Path

import jsonschema
import pytest

import haltwise as hw
from haltwise import spec
from haltwise.spec import document
from haltwise.states.outline import outline
from haltwise.testing import ScriptedLLM, call
from tests.haltwise.spec_samples import CODE, SPEC

ROOT = Path(__file__).parents[2]
SCHEMA = spec.json_schema()


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])


def write(folder, **files):
    for name, text in files.items():
        path = folder / ".".join(name.replace("__", "/", 1).rsplit("_", 1))
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return folder / "spec.yaml"


@pytest.fixture
def everything(tmp_path):
    return spec.load_all(write(tmp_path, spec_yaml=SPEC, parts_py=CODE))


def test_the_yaml_and_python_refund_desks_compile_to_the_same_table():
    loaded = spec.load(ROOT / "examples" / "refund_desk.yaml")
    written = sys.modules[loaded.input_guardrails[0].fn.__module__].desk

    def edges(agent):
        return [
            (e.source, e.event, e.to, e.spends, e.number, e.limit, e.row and e.row.when)
            for e in agent.compiled.edges
        ]

    def stages(agent):
        return [
            (s.instructions, s.schemas, s.output_type, s.llm.name, s.config)
            for s in agent.plan.stages.values()
        ]

    assert loaded is not written
    assert loaded.compiled.states == written.compiled.states
    assert edges(loaded) == edges(written)
    assert stages(loaded) == stages(written)
    assert outline(loaded) == outline(written)


def test_a_loaded_agent_enforces_its_table_and_keeps_its_rules():
    loaded = spec.load_all(ROOT / "examples" / "refund_desk.yaml")
    llm = ScriptedLLM([call("refund", order_id="A-17"), "Sorry."])
    result = hw.Runner.run(loaded.get(), "Refund A-17", llm=llm)
    assert (result.state, result.new_items[1].status) == ("identify", "unavailable")
    assert len(hw.check(loaded.get(), rules=loaded.rules["refunds"]).proved) == 3


def test_an_agents_options_arrive(everything):
    front = everything.get()
    assert (front.name, front.instructions) == ("front", "Café rules:\nbe brief.\n")
    assert front.llm_config == hw.LLMConfig(
        temperature=0,
        stop=("END",),
        extra_body={"user": {"id": 7}},
        retry_policy=hw.LLMRetryPolicy(3, kinds=("rate_limit",), delays={"rate_limit": 2}),
        history_window=hw.HistoryWindow(max_turns=8),
    )
    guards = (*front.guardrails.input, *front.guardrails.output)
    assert [(g.run_in_parallel, g.timeout, g.hold_text) for g in guards] == [
        (False, 30, True),
        (True, 1, True),
        (False, None, False),
    ]
    assert (front.max_concurrent_tools, front.phrases.go_on) == (2, "Weiter.")
    asking, paid, _ = front.plan.stages.values()
    assert list(asking.tools) == ["look", "pay_small", "ask_writer"]
    assert (asking.can_reply, asking.max_turns, paid.next_prompt) == (False, 3, "asking")
    assert paid.instructions[1].name == "greet"
    assert paid.output.parse('{"value": [{"topic": "x"}]}')[0].topic == "x"
    way = paid.handoffs["escalate"]
    assert (way.filter.name, way.hook.name, way.config.on_error) == ("recent", "noted", "continue")
    rows = {e.number: (e.event, e.to, e.handoff) for e in front.compiled.edges if e.row}
    assert [(event, to, way and way.agent.name) for event, to, way in rows.values()] == [
        ("returned:pay_small", "paid.tool_exec", None),
        ("failed:pay_small", "asking.handoff", "billing"),
        ("rejected:pay_small", "given_up.tool_exec", None),
        ("exhausted", "given_up.llm_step", None),
        ("reply", "given_up.handoff", "billing"),
        ("returned:look", "paid.guardrail_out", None),
    ]
    assert repr(everything.rules["front"]) == (
        "(at_most(pay_small, 2), only_in(pay_small, 'asking'))"
    )


def test_options_on_a_decorated_tool_add_to_its_own(everything):
    tools = everything.get().plan.tools
    pay, nested = tools["pay_small"], tools["ask_writer"]
    assert (pay.timeout, pay.max_calls, pay.approval.name) == (5, 2, "is_large")
    assert pay.shape.schema.name == "pay_small"
    assert pay.shape.schema.schema["properties"]["amount"]["description"] == "In cents."
    assert nested.agent is everything.get("writer")
    assert (nested.max_turns, nested.budget.token_budget) == (2, 9000)


def test_agents_can_hand_off_in_a_cycle(everything):
    front, billing = everything.get("front"), everything.get("billing")
    assert front.plan.team["billing"] is billing
    assert billing.plan.team["front"] is front


def test_models_and_merged_settings_arrive(everything):
    billing = everything.get("billing")
    chat, messages, _, _ = billing.llm.candidates
    kinds = [hw.OpenAIChat, hw.AnthropicMessages, hw.OpenAIResponses, hw.LocalLLM]
    assert list(map(type, billing.llm.candidates)) == kinds
    assert chat.price == hw.Price(1, 2.5, tiers=((1000, hw.Price(2, 5)),))
    assert messages.prompt_caching
    assert not billing.llm.falls_back_on(hw.LLMError("", kind="auth"))
    assert (billing.llm_config.temperature, billing.llm_config.stop) == (1, ("END",))


def test_a_graph_with_a_swarm_inside_runs(everything):
    review, team = everything.get("review"), everything.get("team")
    assert (team.history, team.config) == ("own", hw.SwarmConfig(4, 8))
    assert repr(team.until).count("&") == repr(team.until).count("|") == 2
    assert review.steps["both"].budget == hw.BudgetConfig(turn_budget=9)
    assert review.steps["both"].target.on_error == "collect"
    paused = hw.Runner.run_graph(review, "a b")
    assert paused.outputs["each"] == ["A", "B"]
    assert paused.outputs["both"] == {"draft": "Fine.", "talk": "Fine."}
    (asked,) = paused.interrupts
    assert asked.question == "Publish it?"
    assert hw.Runner.resume(paused, answers={asked.id: hw.Answer("yes")}).final_output is True


@pytest.mark.parametrize(
    ("api", "title", "elsewhere"),
    [
        *[(kind, None, {"name"}) for kind in (hw.Agent, hw.State, hw.Graph, hw.Swarm)],
        *[(kind, None, set()) for kind in (hw.Row, hw.Handoff, hw.HandoffConfig, hw.SwarmConfig)],
        *[(kind, None, set()) for kind in (hw.LLMConfig, hw.LLMRetryPolicy, hw.HistoryWindow)],
        *[(kind, None, set()) for kind in (hw.BudgetConfig, hw.Price, hw.Phrases)],
        (hw.Guardrail, None, {"fn"}),
        (hw.FunctionTool, None, {"fn", "parameters"}),
        (hw.FunctionTool, "AgentTool", {"fn", "parameters"}),
        (hw.Agent.as_tool, "AgentTool", {"self", "options"}),
        (hw.Node, "RunNode", {"target"}),
        (hw.Map, None, {"node"}),
        (hw.Parallel, None, {"branches", "named"}),
        (hw.HumanInput, None, {"question"}),
        (hw.LocalLLM, "Local", {"model"}),
        (hw.AnthropicMessages, None, {"model", "api_key", "http_client"}),
    ],
)
def test_each_option_of_the_python_api_has_a_key(api, title, elsewhere):
    keys = SCHEMA["$defs"][title or api.__name__]["properties"]
    assert set(inspect.signature(api).parameters) - set(keys) == elsewhere


def test_the_json_schema_has_the_apis_own_words_and_ranges():
    assert SCHEMA["$defs"]["BudgetConfig"]["properties"]["cost_budget"] == {
        "description": "US dollars.",
        "minimum": 0,
        "type": "number",
    }
    assert "base_url" in SCHEMA["$defs"]["AnthropicMessages"]["properties"]["vendor"]["description"]


def test_the_json_schema_agrees_with_the_loader():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    validator = jsonschema.Draft202012Validator(SCHEMA)
    validator.validate(document.parse(SPEC.encode(), "").plain())
    for right, wrong in [("max_items: 5", "max_items: 0"), ("can_reply", "can_answer")]:
        assert not validator.is_valid(
            document.parse(SPEC.replace(right, wrong).encode(), "").plain()
        )


def as_json(text, **style):
    return json.dumps(document.parse(text.encode(), "").plain(), **style).encode()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\n\n---\n{text.replace('  billing:', f'{chr(10)}  billing:')}\n\n".encode(),
        lambda text: f"%YAML 1.2\n---\n{text}...\n".encode(),
        lambda text: text.rstrip().encode(),
        lambda text: as_json(text),
        lambda text: as_json(text, indent="\t", ensure_ascii=False),
        lambda text: as_json(text, separators=(",", ":")),
    ],
    ids=["crlf", "bom", "utf-16", "blank", "marks", "no-end", "json", "json-tabs", "json-dense"],
)
def test_how_a_file_was_saved_changes_nothing(tmp_path, save):
    text = SPEC.replace("be brief.", "be brief 😀.")
    path = write(tmp_path, spec_yaml=text, parts_py=CODE)
    clean = spec.load_all(path)
    path.write_bytes(save(text))
    saved = spec.load_all(path)
    assert saved.get().instructions == "Café rules:\nbe brief 😀.\n"
    for name, definition in clean.definitions.items():
        assert outline(saved.get(name)) == outline(definition)


def test_sorting_the_keys_does_not_move_where_a_run_starts(tmp_path):
    path = write(tmp_path, spec_yaml="", parts_py=CODE)
    path.write_bytes(as_json(SPEC.replace("asking", "waiting"), sort_keys=True))
    loaded = spec.load_all(path)
    assert loaded.get("front").plan.first.name == "waiting"
    assert next(iter(loaded.get("review").steps)) == "words"


def test_scalars_follow_yaml_1_2():
    text = b"{on: no, y: off, a: 010, b: 0o10, c: 1:30, d: 2024-01-02, e: 1e3, f: ~, 1: !!str 2}"
    assert document.parse(text, "").plain() == {
        **{"on": "no", "y": "off", "a": 10, "b": 8, "c": "1:30", "d": "2024-01-02"},
        **{"e": 1000.0, "f": None, "1": "2"},
    }


def tool_file(answer):
    return f"def look() -> str:\n    return {answer!r}\n"


def test_references_are_found_from_the_file_even_where_names_clash(tmp_path, monkeypatch):
    text = "agents: {a: {tools: ['tools:look', {function: 'email.py:look', name: mail}]}}"
    write(tmp_path, tools_py=tool_file("here"))
    monkeypatch.chdir(tmp_path)
    for folder in ("one", "two"):
        write(
            tmp_path / folder, spec_yaml=text, tools_py=tool_file(folder), email_py=tool_file("@")
        )
        assert [tool() for tool in spec.load(f"{folder}/spec.yaml").tools] == [folder, "@"]
    assert hasattr(importlib.import_module("email"), "message_from_string")


def test_code_can_import_its_neighbours_and_is_the_module_that_import_gives(tmp_path):
    path = write(
        tmp_path,
        spec_yaml="agents: {a: {tools: [shop_pkg/api.py:look, 'shop_pkg.api:look']}}",
        shop_data_py=tool_file("stock"),
        shop_pkg__inner_py="from shop_data import look",
        shop_pkg__api_py="from .inner import look",
    )
    (tmp_path / "shop_pkg" / "__init__.py").touch()
    tools = spec.load(path).plan.tools
    assert tools["look"].fn is importlib.import_module("shop_pkg.api").look


def test_instructions_can_come_from_a_file(tmp_path):
    path = write(tmp_path, spec_yaml="agents: {a: {instructions: {file: brief.md}}}")
    (tmp_path / "brief.md").write_bytes("Café\r\nrules\r\n".encode("utf-8-sig"))
    assert spec.load(path).instructions == "Café\nrules"


def test_with_no_name_it_gives_the_definition_that_no_other_leads_to(tmp_path):
    path = write(tmp_path, spec_yaml="agents: {b: {}, a: {handoffs: [b]}}")
    assert spec.load(path).name == "a"
    path.write_text("agents: {b: {handoffs: [a, c]}, a: {handoffs: [b]}, c: {}}")
    with pytest.raises(hw.UsageError, match=r"Name one:\n.*spec.yaml:b\n.*spec.yaml:a$"):
        spec.load(path)
    with pytest.raises(hw.UsageError, match=r"no agent, graph or swarm 'cc'\. Did you mean 'c'"):
        spec.load(path, "cc")
