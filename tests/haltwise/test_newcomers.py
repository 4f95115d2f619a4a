"""Slips that are easy to make, and that must not cost money or pass in silence."""

import pytest
from pydantic import BaseModel, Field

from haltwise import (
    Agent,
    Approve,
    MaxTurnsExceeded,
    MemoryCheckpointer,
    Row,
    Runner,
    State,
    UsageError,
    function_tool,
)
from haltwise.testing import ScriptedLLM, assert_terminates, call


class Checked(BaseModel):
    ok: bool


def test_an_approval_sees_the_defaults_that_the_tool_will_get():
    @function_tool(requires_approval=lambda use: use.arguments.get("dollars", 0) > 50)
    def refund(order: str, dollars: int = 100, note: str = Field("none")) -> int:
        return dollars

    agent = Agent("desk", llm=ScriptedLLM([call(refund, order="A")]), tools=[refund])
    [asked] = Runner.run(agent, "Refund").interrupts
    assert asked.arguments == {"order": "A", "dollars": 100, "note": "none"}


def test_a_default_that_is_fresh_each_time_does_not_strand_a_paused_thread():
    numbers = iter(range(100))

    @function_tool(requires_approval=True)
    def pay(reference: int = Field(default_factory=lambda: next(numbers))) -> str:
        return "paid"

    agent = Agent("desk", llm=ScriptedLLM([call(pay), "Paid."]), tools=[pay])
    paused = Runner.run(agent, "Pay", checkpointer=MemoryCheckpointer())
    done = Runner.resume(paused, answers={paused.interrupts[0].id: Approve()})
    assert done.final_output == "Paid."


@pytest.mark.anyio
async def test_forgetting_the_context_on_resume_does_not_use_up_the_approval():
    @function_tool(requires_approval=True)
    def pay(ctx) -> str:
        return ctx.context["account"]

    agent = Agent("desk", llm=ScriptedLLM([call(pay), "Paid."]), tools=[pay])
    thread = {"checkpointer": MemoryCheckpointer(), "thread_id": "t"}
    await Runner.arun(agent, "Pay", context={"account": "a"}, **thread)
    [asked] = (await thread["checkpointer"].read("t")).interrupts
    with pytest.raises(UsageError, match="began with a context"):
        await Runner.aresume(agent, answers={asked.id: Approve()}, **thread)
    done = await Runner.aresume(
        agent, answers={asked.id: Approve()}, context={"account": "a"}, **thread
    )
    assert done.final_output == "Paid."
    assert (await thread["checkpointer"].read("t")).interrupts == []


def test_a_guard_that_every_result_would_pass_is_refused():
    def verify() -> Checked:
        return Checked(ok=False)

    with pytest.raises(UsageError, match="every Checked is true"):
        Agent(
            "desk",
            states=[State("start", tools=[verify]), State("verified")],
            table=[Row("start", verify, "verified", when=bool)],
        )


@pytest.mark.parametrize(
    ("reply", "hint"), [(call("missing"), "missing is not available"), ("{", "invalid output")]
)
def test_running_out_of_turns_says_what_kept_being_refused(reply, hint):
    agent = Agent("desk", llm=ScriptedLLM(lambda _: reply), output_type=Checked)
    with pytest.raises(MaxTurnsExceeded) as raised:
        Runner.run(agent, "Go")
    assert hint in raised.value.__notes__[0]


def test_a_script_takes_a_model_as_structured_output():
    agent = Agent("desk", llm=ScriptedLLM([Checked(ok=True)]), output_type=Checked)
    assert Runner.run(agent, "Go").final_output == Checked(ok=True)


def test_the_kit_does_not_pass_an_agent_whose_every_run_crashes():
    agent = Agent("desk", instructions=lambda ctx: ctx.context["name"])
    with pytest.raises(AssertionError, match="give context="):
        assert_terminates(agent, runs=20)
    assert_terminates(agent, runs=20, context={"name": "Desk"})
