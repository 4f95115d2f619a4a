"""A model's harmless habits cost no turn, and a malformed value is never taken for another."""

import json
from dataclasses import dataclass
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from haltwise import (
    Agent,
    Approve,
    FunctionTool,
    MemoryCheckpointer,
    Runner,
    UsageError,
    function_tool,
)
from haltwise.states.schema import Invalid, output_shape
from haltwise.testing import ScriptedLLM, call


class Slot(BaseModel):
    day: str
    hour: int = 9
    room: str | None = "main"


def book(slot: Slot, guests: list[Slot] = (), note: str | list[str] = "", seats: int = 2): ...


def parsed(tool, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return function_tool(tool).shape.parse(text)


MONDAY = Slot(day="Mon")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"slot": '{"day": "Mon"}'}, {"slot": MONDAY}),
        (json.dumps('{"slot": {"day": "Mon"}}'), {"slot": MONDAY}),
        ({"slot": {"day": "Mon", "hour": None}, "seats": None}, {"slot": MONDAY}),
        (
            {"slot": {"day": "Mon"}, "guests": json.dumps(['{"day": "Mon", "hour": null}'])},
            {"slot": MONDAY, "guests": [MONDAY]},
        ),
        (
            {"slot": '{"day": "[1]", "room": null}', "note": '["a"]'},
            {"slot": Slot(day="[1]", room=None), "note": '["a"]'},
        ),
    ],
    ids=["object", "whole", "null", "nested", "text stays text and None stays None"],
)
def test_valid_json_is_taken_out_of_its_wrapping(given, expected):
    assert parsed(book, given) == expected


@pytest.mark.parametrize(
    "given",
    [
        {"slot": "{'day': 'Mon'}"},
        {"slot": '{"day": "Mon",}'},
        {"slot": None},
        {"slot": {"day": None}},
        {"slot": {"day": "Mon"}, "unknown": None},
        {"slot": '{"day": "Mon", "hour": NaN}'},
    ],
    ids=json.dumps,
)
def test_nothing_else_is_repaired(given):
    with pytest.raises(Invalid):
        parsed(book, given)


@pytest.mark.parametrize(
    "fence", ["```json\n%s\n```", "```\n%s\n```\n", " ```JSON\r\n%s\r\n```", "~~~\n%s\n~~~"]
)
def test_an_output_in_a_fence_costs_no_turn(fence):
    llm = ScriptedLLM([fence % '{"day": "```"}'])
    assert Runner.run(Agent("a", llm=llm, output_type=Slot), "Go.").final_output.day == "```"


@pytest.mark.parametrize(
    "text", ["Here: ```json\n%s\n```", "```json\n%s", "```\n%s\n```\n```\n```"]
)
def test_only_a_fence_around_the_whole_output_counts(text):
    with pytest.raises(Invalid):
        output_shape(Slot, "output").parse(text % '{"day": "Mon"}')


# A JSON Schema in place of hints.

SEARCH = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "minLength": 1},
        "limit": {"type": "integer", "default": 10},
        "filter": {"$ref": "#/$defs/Filter"},
    },
    "required": ["query"],
    "$defs": {"Filter": {"type": "object", "properties": {"new": {"type": "boolean"}}}},
}


def search(ctx, query, limit, filter=None, admin=False):
    return [query, limit, filter, admin]


@pytest.mark.parametrize(
    "make",
    [lambda: function_tool(search, schema=SEARCH), lambda: FunctionTool(search, parameters=SEARCH)],
)
def test_a_json_schema_is_sent_as_written_and_enforced(make):
    tool = make()
    calls = [
        call(tool, query=""),
        call(tool, query="a", admin=True),
        call(tool, query="a", other=1),
        call(tool, query="3", limit="3", filter='{"new": "true"}'),
        call(tool, query="a", limit=None),
    ]
    llm = ScriptedLLM([*calls, "Done."])
    result = Runner.run(Agent("a", llm=llm, tools=[tool]), "Go.")
    assert llm.requests[0].tools[0].schema == SEARCH
    assert [item.output for item in result.new_items if hasattr(item, "output")] == [
        *[None] * 3,
        ["3", 3, {"new": True}, False],
        ["a", 10, None, False],
    ]


def test_a_function_of_any_keywords_takes_whatever_its_schema_allows():
    tool = function_tool(lambda **given: given, name="t", schema={"properties": {"a-b": {}}})
    assert parsed(tool, {"a-b": None, "given": 1}) == {"a-b": None, "given": 1}


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        ({"properties": {"query": {"type": "text"}}}, "broken schema at '.*query"),
        ({"type": "string"}, "schema of an object"),
        ({"properties": {"query": {}}}, "needs the argument 'limit'"),
        ({"properties": {"query": {}, "limit": {}, "page": {}}}, "'page' in its schema"),
        ({"properties": {"query": str}}, "not JSON"),
        (Slot, "as a dict"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(schema, says):
    with pytest.raises(UsageError, match=says):
        function_tool(search, schema=schema)


# Unions.


class Flight(BaseModel):
    number: str
    on: date


class Nothing(BaseModel):
    pass


@dataclass
class Sorry:
    reason: str = ""


class Unsure(TypedDict, total=False):
    reason: str


class Numbered(BaseModel):
    number: str


class Trip(BaseModel):
    legs: list[Flight | Nothing]


GOOD, BAD = {"number": "K1", "on": "2027-01-10"}, {"number": "K1", "on": "January 10"}
K1 = Flight(**GOOD)


def output(kind, value):
    return output_shape(kind, "output").parse(json.dumps(value))


@pytest.mark.parametrize("other", [Nothing, Sorry, Unsure, Numbered])
@pytest.mark.parametrize("bad", [BAD, {"flight": "K1"}, {**BAD, "seat": "1A"}], ids=json.dumps)
def test_a_malformed_member_does_not_pass_as_one_with_fewer_fields(other, bad):
    with pytest.raises(Invalid, match=r"Flight\.on"):
        output(Flight | other, {"value": bad})
    assert output(other | Flight, {"value": {**GOOD, "seat": "1A"}}) == K1


def test_nor_does_it_deep_in_an_output_or_in_arguments():
    def fly(flight: list[Flight] | Nothing): ...

    assert output(Trip, {"legs": [GOOD, {}]}) == Trip(legs=[K1, Nothing()])
    with pytest.raises(Invalid):
        output(Trip, {"legs": [GOOD, BAD]})
    with pytest.raises(Invalid):
        parsed(fly, {"flight": GOOD})


def test_nor_does_a_wrongly_wrapped_output_pass_as_all_defaults():
    assert output(Sorry, {"reason": "Full.", "tone": "sad"}) == Sorry("Full.")
    with pytest.raises(Invalid):
        output(Sorry, {"sorry": {"reason": "Full."}})


def test_members_that_keep_unknown_keys_or_have_a_tag_are_taken_as_they_are():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")

    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]
        barks: bool

    class Home(BaseModel):
        pet: Cat | Dog = Field(discriminator="kind")

    assert output(Flight | Open, {"value": {"a": 1}}) == Open(a=1)
    assert output(Flight | dict[str, int] | Nothing, {"value": {"a": 1}}) == {"a": 1}
    assert output(Home, {"pet": {"kind": "cat", "barks": None}}).pet == Cat(kind="cat")


# With a store.


def test_a_human_approves_the_unwrapped_arguments():
    @function_tool(requires_approval=True)
    def reserve(slot: Slot, seats: int = 2) -> int:
        return slot.hour

    llm = ScriptedLLM([call(reserve, slot='{"day": "Mon", "hour": null}', seats=None), "Done."])
    agent, thread = Agent("a", llm=llm, tools=[reserve]), stored()
    [asked] = Runner.run(agent, "Go.", **thread).interrupts
    assert asked.arguments == {"slot": MONDAY.model_dump(), "seats": 2}
    assert Runner.resume(agent, answers={asked.id: Approve()}, **thread).new_items[1].output == 9


def test_a_call_that_a_thread_holds_as_invalid_is_not_run_on_resuming(monkeypatch):
    tool = function_tool(book, requires_approval=True)
    llm = ScriptedLLM([call(tool, slot='{"day": "Mon"}'), call(tool, slot=MONDAY), "Done."])
    agent, thread = Agent("a", llm=llm, tools=[tool]), stored()
    with monkeypatch.context() as strict:
        strict.setattr("haltwise.states.schema.shape.unwrapped", lambda text, schema: None)
        [asked] = Runner.run(agent, "Go.", **thread).interrupts
    done = Runner.resume(agent, answers={asked.id: Approve()}, **thread)
    assert [item.status for item in done.new_items if hasattr(item, "status")] == ["invalid", "ok"]


def stored():
    return {"checkpointer": MemoryCheckpointer(), "thread_id": "t"}


def test_a_malformed_member_that_a_thread_holds_as_accepted_stays_accepted(monkeypatch):
    def fly(flight: Flight | Nothing) -> str:
        return repr(flight)

    def agent(*script):
        tool = function_tool(fly, requires_approval=True)
        return Agent("a", llm=ScriptedLLM(script), tools=[tool])

    malformed, thread = call(fly, flight=BAD), stored()
    with monkeypatch.context() as lenient:
        lenient.setattr("haltwise.states.schema.shape.can_mistake", lambda schema, closed: False)
        [asked] = Runner.run(agent(malformed), "Go.", **thread).interrupts
    later = agent(malformed, call(fly, flight=GOOD), "Done.")
    [asked] = Runner.resume(later, answers={asked.id: Approve()}, **thread).interrupts
    done = Runner.resume(later, answers={asked.id: Approve()}, **thread)
    statuses = [item.status for item in done.new_items if hasattr(item, "status")]
    assert statuses == ["ok", "invalid", "ok"]


@pytest.mark.parametrize("ref", ["#/$defs/a~1b", "#/$defs/a%20b", "#/$defs/list/anyOf/0"])
def test_a_wrapping_is_undone_behind_any_form_of_reference(ref):
    slot = {"type": "object", "properties": {"day": {"type": "string"}}}
    defined = {"a/b": slot, "a b": slot, "list": {"anyOf": [slot]}}
    schema = {"type": "object", "properties": {"slot": {"$ref": ref}}, "$defs": defined}
    tool = function_tool(lambda slot: None, name="book", schema=schema)
    assert tool.shape.parse(json.dumps({"slot": '{"day": "Mon"}'})) == {"slot": {"day": "Mon"}}
