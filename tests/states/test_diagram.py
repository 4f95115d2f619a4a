import html
import itertools
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import (
    DONE,
    OK,
    PROMPT,
    USER,
    Agent,
    Graph,
    HistoryWindow,
    Judge,
    LLMConfig,
    Node,
    Row,
    State,
    UsageError,
    Verdict,
    draw,
    function_tool,
)
from haltwise.states.diagram import FORMATS
from haltwise.states.diagram.layout import MAX_SPAN, Link, Size, arrange
from haltwise.states.diagram.sketch import sketch
from haltwise.states.outline import outline
from haltwise.states.run_table import RUN
from tests.states.diagram_samples import (
    SAMPLES,
    chain,
    crew,
    desk,
    look,
    panel,
    pipeline,
    plain,
    review,
    same,
    support,
)

each_sample = pytest.mark.parametrize("target", SAMPLES.values(), ids=SAMPLES)
each_level = pytest.mark.parametrize("phases", [False, True], ids=["states", "phases"])


def root(target, phases=False):
    return sketch(outline(target), phases=phases).root


def walk(box):
    yield box
    for each in box.boxes:
        yield from walk(each)


def name(box):
    return " ".join(box.title) or box.shape


def child(room, title):
    return next(box for box in room.boxes if name(box) == title)


def arrows(room):
    names = {box.id: name(box) for box in room.boxes}
    return sorted((names[a.source], " ".join(a.label), names[a.target]) for a in room.arrows)


def words(target, phases):
    boxes = list(walk(root(target, phases)))
    labels = [line for box in boxes for arrow in box.arrows for line in arrow.label]
    return {*labels, *(line for box in boxes for line in (*box.title, *box.notes))}


def svg_texts(source):
    return [each.text for each in ElementTree.fromstring(source).findall(".//{*}text")]


def test_an_agent_is_drawn_as_its_own_states_with_guards_tools_and_guardrails():
    room = root(desk)
    assert arrows(room) == [
        ("identify", "reply", "end"),
        ("identify", "verify when is_known", "verified"),
        ("input guardrails", "", "identify"),
        ("refunded", "reply", "end"),
        ("start", "", "input guardrails"),
        ("verified", "refund", "refunded"),
        ("verified", "reply", "end"),
    ]
    assert child(room, "input guardrails").notes == ["no_card_numbers"]
    assert child(room, "verified").notes == ["find_order()", "refund(), timeout=10"]
    assert child(room, "refunded").notes == ["output: Receipt", "next prompt: verified"]


def test_every_kind_of_row_is_one_arrow_and_a_state_that_cannot_reply_has_no_reply():
    assert arrows(child(root(support), "support")) == [
        ("input guardrails", "", "research"),
        ("output guardrails", "", "end"),
        ("research", "EXHAUSTED", "wrap_up"),
        ("research", "librarian()", "librarian"),
        ("research", "look", "settle"),
        ("settle", "pay", "output guardrails"),
        ("settle", "rejected(pay) limit=1", "research"),
        ("settle", "reply", "output guardrails"),
        ("start", "", "input guardrails"),
        ("wrap_up", "REPLY when is_vague limit=2", "wrap_up"),
        ("wrap_up", "reply", "output guardrails"),
    ]


def test_handoffs_join_agents_and_say_from_which_state():
    assert {
        ("support", "in settle failed(pay)", "billing"),
        ("support", "in settle transfer_to_billing", "billing"),
        ("billing", "transfer_to_support", "support"),
    } < set(arrows(root(support)))


def test_rows_that_compete_are_numbered_in_the_order_that_they_are_tried():
    assert [each[1:] for each in arrows(root(review)) if each[0] == "check"] == [
        ("1: OK when approved", "publish"),
        ("2: OK limit=2", "draft"),
        ("3: OK", "escalate"),
    ]


def test_nested_machines_are_clusters_with_their_limits():
    edit = child(root(pipeline), "edit")
    assert edit.notes == ["graph review", "timeout=60, token_budget=50000"]
    assert list(map(name, child(edit, "check").boxes)) == ["start", "legal", "style", "end"]
    assert child(root(pipeline), "each").notes == ["Map", "max_items=20"]


def test_a_swarm_shows_who_can_follow_whom_and_what_ends_it():
    def passes(swarm):
        return {(a, b) for a, label, b in arrows(root(swarm)) if not label and a != "start"}

    assert passes(panel) == {("author", "critic"), ("critic", "judge"), ("judge", "author")}
    assert passes(crew) == set(itertools.permutations("abc", 2))
    assert "until TextMentioned(text='AGREED')" in root(panel).notes


def test_the_phases_are_the_run_table_with_what_each_edge_spends():
    names = {"*": "any phase", "done": "end"}
    table = [
        (
            names.get(edge.source, edge.source),
            f"{edge.event} spends {edge.spends[0]}" if edge.spends else edge.event,
            names.get(edge.to, edge.to),
        )
        for edge in RUN
    ]
    expected = sorted([("start", "", "guardrail_in"), *table])
    assert arrows(root(plain, phases=True)) == expected
    assert arrows(child(root(desk, phases=True), "verified")) == expected


def test_a_machine_that_many_nodes_run_is_opened_once():
    inner = same
    for depth in range(50):
        rows = [Row("a", OK, "b"), Row("b", OK, DONE)]
        inner = Graph(f"g{depth}", nodes={"a": inner, "b": inner}, table=rows)
    assert len(list(walk(root(inner)))) == 50 * 4 + 1
    assert "as drawn at a" in svg_texts(draw(inner, "svg"))


@each_level
def test_an_agent_that_its_own_tool_leads_back_to_is_drawn(phases):
    boss = Agent("boss", tools=[Agent("aide", handoffs=[lambda: boss]).as_tool()])
    assert "transfer_to_boss" in svg_texts(draw(boss, "svg", phases=phases))


@pytest.mark.parametrize("format", FORMATS)
def test_nesting_past_the_limit_is_left_shut(format):
    agent = Agent("a")
    for _ in range(1200):
        agent = Agent("a", tools=[agent.as_tool()])
    assert "nested too deeply to draw" in draw(agent, format)


@each_sample
@each_level
def test_an_svg_has_every_word_as_text_and_nothing_active(target, phases):
    source = draw(target, "svg", phases=phases)
    assert words(target, phases) <= set(svg_texts(source))
    tags = {each.tag.partition("}")[2] for each in ElementTree.fromstring(source).iter()}
    assert tags <= {"svg", "g", "rect", "polygon", "circle", "path", "text"}


@each_sample
@each_level
def test_mermaid_has_every_word_and_its_labels_hold_only_inert_signs(target, phases):
    source = draw(target, phases=phases)
    labels = re.findall(r'"([^"]*)"', source)
    syntax = re.sub(r'"[^"]*"', "", source)
    assert not re.sub(r"flowchart TB|subgraph|direction TB|end|n\d+|[-.=>|(){}\[\]\s]", "", syntax)
    bare = [re.sub(r"</?b>|<br>", "\n", label) for label in labels]
    assert not re.search(r"[<>&#*`$%\\\[\]]", re.sub(r"#\d+;", "", "".join(bare)))
    shown = html.unescape("\n".join(bare).replace("#", "&#"))
    assert "$$" not in shown and ":fa-" not in shown
    assert not [word for word in words(target, phases) if word not in shown.replace("\u200b", "")]


@pytest.mark.skipif(
    not (shutil.which("dot") or os.environ.get("CI")), reason="needs Graphviz's dot on the PATH"
)
@each_sample
@each_level
def test_graphviz_takes_the_dot_with_no_warning_and_shows_every_word(target, phases):
    source = draw(target, "dot", phases=phases)
    done = subprocess.run(["dot", "-Tsvg"], input=source, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, "")
    assert words(target, phases) <= {text.strip() for text in svg_texts(done.stdout)}


@pytest.mark.parametrize("format", FORMATS)
def test_no_format_holds_a_character_that_a_terminal_acts_on(format):
    assert draw(SAMPLES["hostile"], format).replace("\n", "").isprintable()


def test_a_notebook_shows_a_definition_as_its_svg():
    assert [each._repr_svg_() for each in (desk, review, panel)] == [
        draw(each, "svg") for each in (desk, review, panel)
    ]


def test_a_notebook_shows_the_diagram_without_importing_draw():
    code = "from haltwise import Agent; print(Agent('desk')._repr_svg_(), end='')"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8")
    assert shown.stdout == draw(Agent("desk"), "svg"), shown.stderr


def test_a_wrong_format_or_target_is_named():
    with pytest.raises(UsageError, match=r"'svgz' is not a diagram format\. Did you mean 'svg'"):
        draw(desk, "svgz")
    with pytest.raises(UsageError, match="agent, graph or swarm, not str"):
        draw("desk")


def test_an_svg_grows_in_proportion_to_its_table():
    small, large = (len(draw(chain(states), "svg")) for states in (100, 1000))
    assert large < 11 * small


sizes = st.builds(Size, st.integers(16, 200), st.integers(16, 90))


@st.composite
def clusters(draw):
    boxes = draw(st.lists(sizes, min_size=3, max_size=2 * MAX_SPAN))
    last = len(boxes) - 1
    pairs = draw(st.lists(st.tuples(st.integers(0, last - 1), st.integers(1, last)), max_size=20))
    if draw(st.booleans()):
        pairs += itertools.pairwise(range(len(boxes)))
    beside = [draw(st.sampled_from([0, 80])) for _ in boxes]
    return boxes, beside, [Link(a, b, draw(sizes), draw(sizes)) for a, b in pairs if a != b]


def edges_of(slot):
    (width, height), slack = slot.size, 0.01
    left, top = slot.x - width / 2, slot.y - height / 2
    return left + slack, top + slack, left + width + slot.beside - slack, top + height - slack


def overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(clusters())
def test_no_box_or_label_is_overlapped_and_each_link_joins_its_ends(cluster):
    size, boxes, routes = arrange(*cluster)
    slots = [*boxes, *(slot for route in routes for slot in (route.label, route.stub) if slot)]
    areas = {slot: edges_of(slot) for slot in slots}
    assert not any(overlap(a, b) for a, b in itertools.combinations(areas.values(), 2))
    for left, top, right, bottom in areas.values():
        assert 0 <= left < right <= size.width and 0 <= top < bottom <= size.height
    for link, (points, label, stub) in zip(cluster[2], routes, strict=True):
        for (x, y), end in (
            (points[0], boxes[link.source]),
            (points[-1], stub or boxes[link.target]),
        ):
            assert abs(x - end.x) <= end.size.width / 2
            assert abs(y - end.y) == pytest.approx(end.size.height / 2)
        for (x0, y0), (x1, y1) in itertools.pairwise(points):
            swept = min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)
            assert not any(overlap(swept, areas[slot]) for slot in slots if slot is not label)


def test_the_features_of_a_conversation_are_drawn():
    judge = Judge(Agent("polite"), lambda said: Verdict.allow())
    config = LLMConfig(history_window=HistoryWindow(max_turns=4, summarize=Agent("scribe")))
    tool = function_tool(look, requires_approval=USER, output_guardrails=[judge])
    chat = Agent(
        "chat",
        input_guardrails=[judge],
        states=[State("greet"), State("serve", tools=[tool], llm_config=config)],
        table=[Row("greet", PROMPT, "serve", when=bool)],
    )
    graph = Graph("g", nodes={"n": Node(chat, remember=True)}, table=[Row("n", OK, DONE)])
    drawn = draw(graph).replace("<br>", " ")
    assert "<b>input guardrails</b> judge polite" in drawn
    assert "look(), the user confirms, output guardrails: judge polite" in drawn
    assert drawn.count("PROMPT when bool") == 1
    assert "summaries by scribe" in drawn
    assert "remembers" in drawn
    assert "spends prompt, turn" in draw(graph, phases=True)
