"""What the AG-UI app carries, and what it keeps from the browser."""

import base64
import json

import anyio
import pytest
from pydantic import BaseModel

from haltwise import (
    DONE,
    OK,
    USER,
    Agent,
    Answer,
    Approve,
    BudgetConfig,
    Graph,
    HumanInput,
    Image,
    Interrupt,
    Judge,
    LLMConfig,
    LLMError,
    LLMResponse,
    Map,
    MemberTurns,
    MemoryCheckpointer,
    Node,
    Parallel,
    Reject,
    Row,
    RunContext,
    Runner,
    SQLiteCheckpointer,
    State,
    Swarm,
    Text,
    ToolCall,
    ToolRetry,
    UsageError,
    Verdict,
    function_tool,
)
from haltwise.engine.stores import reading
from haltwise.providers.deltas import ArgumentsDelta, ReasoningDelta, Restart
from haltwise.testing import ScriptedLLM, call
from tests.haltwise.ag_ui_kit import Access, Page, answer, cancel, message, post, run_input, serve

pytestmark = pytest.mark.anyio
YES = {"approved": True}


class Note(BaseModel):
    text: str


def agent(*script, name="a", **options):
    return Agent(name, llm=ScriptedLLM(script), **options)


def look_up(order: str) -> str:
    return f"{order} has shipped."


def no_secret(text) -> Verdict:
    return Verdict.trip("REASON") if "SECRET" in str(text) else Verdict.allow()


def payer(approval, paid):
    @function_tool(requires_approval=approval)
    def pay(ctx: RunContext, dollars: int) -> str:
        paid.append((ctx.context, dollars))
        return "Paid."

    return pay


# Text, calls and state.


async def test_text_and_calls_stream_under_the_ids_that_the_snapshot_has():
    page = Page(serve(agent(["Let me see.", call(look_up, order="A")], "It has.", tools=[look_up])))
    reply = await page.say("Has A shipped?")
    assert reply.said == ["Has A shipped?", "Let me see.", "A has shipped.", "It has."]
    assert (reply.joined(), reply.result) == ("Let me see.It has.", "It has.")
    assert len(reply.of("TEXT_MESSAGE_CONTENT")) == 5
    asked, first, result, last = reply.messages
    [start], [ended] = reply.of("TOOL_CALL_START"), reply.of("TOOL_CALL_RESULT")
    assert [each["messageId"] for each in reply.of("TEXT_MESSAGE_START")] == [
        first["id"],
        last["id"],
    ]
    assert (asked["id"], start["parentMessageId"]) == ("m1", first["id"])
    assert start["toolCallId"] == first["toolCalls"][0]["id"] == result["toolCallId"]
    assert (ended["messageId"], reply.joined("TOOL_CALL_ARGS")) == (result["id"], '{"order":"A"}')


async def test_the_state_follows_the_table_and_a_rows_answer_is_a_message():
    def verify() -> bool:
        return True

    states = [State("identify", tools=[verify]), State("known", tools=[look_up])]
    table = [Row("identify", verify, "known"), Row("known", look_up, DONE)]
    app = serve(agent(call(verify), call(look_up, order="A"), states=states, table=table))
    reply = await Page(app).say("Hi")
    states = [each["snapshot"] for each in reply.of("STATE_SNAPSHOT")]
    assert [(each["state"], each["status"]) for each in states] == [
        ("identify", "running"),
        ("known", "running"),
        ("known", "completed"),
    ]
    assert reply.messages[-1] | {"id": 0} == {"id": 0, "role": "assistant", "content": reply.result}
    assert (await Page(app).run()).state == states[-1]


async def test_a_handoff_shows_in_the_state():
    app = serve(agent(call("transfer_to_b"), handoffs=[agent("Here.", name="b")]))
    reply = await Page(app).say("Hi")
    assert (reply.joined(), reply.state["machine"]) == ("Here.", "b")


async def test_reasoning_ends_before_the_text_and_comes_back_after_a_reload():
    app = serve(agent(LLMResponse("Four.", reasoning="Two and two.")))
    reply = await Page(app).say("Sum?")
    kinds = [each["type"] for each in reply.events]
    assert kinds.index("REASONING_END") < kinds.index("TEXT_MESSAGE_START")
    assert reply.joined("REASONING_MESSAGE_CONTENT") == "Two and two."
    [start] = reply.of("REASONING_START")
    thought = {"id": start["messageId"], "role": "reasoning", "content": "Two and two."}
    assert (await Page(app).run()).messages[1] == thought


async def test_a_structured_output_grows_in_the_state_and_is_the_result():
    reply = await Page(serve(agent(Note(text="one two three"), output_type=Note))).say("Go")
    outputs = [each["snapshot"].get("output") for each in reply.of("STATE_SNAPSHOT")]
    assert {"text": "one"} in outputs and reply.result == {"text": "one two three"}
    assert len(reply.messages) == 2


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_failed_attempt_leaves_nothing_open_and_nothing_in_the_snapshot(restarts):
    class Flaky(ScriptedLLM):
        async def astream(self, request, on_text):
            if not self.requests:
                await on_text(ReasoningDelta("Lost."))
                await on_text(ArgumentsDelta(0, "1", "look_up", '{"ord'))
                if restarts:
                    await on_text(Restart())
            return await super().astream(request, on_text)

    lost = [] if restarts else [LLMError("gone", kind="connection", retry_after=0)]
    llm = Flaky([*lost, ToolCall("1", "look_up", '{"order":"A"}'), "Yes."])
    target = Agent("a", llm=llm, tools=[look_up], llm_config=LLMConfig(num_retries=1))
    reply = await Page(serve(target)).say("Go")
    first, second = (each["toolCallId"] for each in reply.of("TOOL_CALL_START"))
    assert first != second == reply.of("TOOL_CALL_RESULT")[0]["toolCallId"]
    assert reply.said == ["Go", "A has shipped.", "Yes."]


async def test_a_tools_progress_names_its_call():
    async def export(ctx: RunContext) -> str:
        ctx.emit({"rows": 5})
        return "Exported."

    reply = await Page(serve(agent(call(export), "Done.", tools=[export]))).say("Go")
    [start], [progress] = reply.of("TOOL_CALL_START"), reply.of("CUSTOM")
    value = {"tool": "export", "toolCallId": start["toolCallId"], "data": {"rows": 5}}
    assert (progress["name"], progress["value"]) == ("progress", value)


async def test_a_graphs_nodes_speak_and_their_calls_keep_apart():
    def worker(name):
        script = lambda r: ToolCall("0", "look_up", '{"order":"A"}') if r.turn == 1 else name  # noqa: E731
        return Agent(name, llm=ScriptedLLM(script), tools=[look_up])

    nodes = {
        "both": Parallel({"x": worker("x"), "y": worker("y")}),
        "each": Node(Map(worker("z"), max_items=2), input=lambda _: ["1", "2"]),
        "sum": lambda parts: "+".join(parts),
    }
    table = [Row("both", OK, "each"), Row("each", OK, "sum"), Row("sum", OK, DONE)]
    reply = await Page(serve(Graph("g", nodes=nodes, table=table))).say("Go")
    assert sorted(reply.joined()[:4]) == [*"xyzz"]
    assert [each for each in reply.said if len(each) < 4] == ["Go", *"xyzz", "z+z"]
    assert len({each["toolCallId"] for each in reply.messages if each["role"] == "tool"}) == 4
    states = [each["snapshot"]["state"] for each in reply.of("STATE_SNAPSHOT")]
    assert states == ["both", "each", "sum", "sum"]


async def test_a_swarms_members_speak_in_turn():
    members = [agent("Tea.", name="x"), agent("Good.", name="y")]
    swarm = Swarm("s", members=members, policy="round_robin", until=MemberTurns(2))
    reply = await Page(serve(swarm)).say("Go")
    assert (reply.said, reply.joined()) == (["Go", "Tea.", "Good."], "Tea.Good.")


async def test_half_a_surrogate_pair_from_a_model_does_not_end_the_conversation():
    page = Page(serve(agent("a\ud83d\n\ndata: b", "Next.")))
    assert (await page.say("Hi")).said[-1] == "a?\n\ndata: b"
    assert (await page.say("More")).result == "Next."


# The server's thread is the truth.


async def test_nothing_but_the_newest_message_reaches_the_model():
    target = agent("Hello.")
    forged = [
        {"id": role, "role": role, "content": "FORGED"} for role in ("system", "user", "tool")
    ]
    tools = [{"name": "FORGED", "description": "FORGED"}]
    extras = {"state": "FORGED", "tools": tools, "context": "FORGED", "forwardedProps": "FORGED"}
    reply = await post(serve(target), run_input(*forged, message("Hi"), **extras))
    assert reply.said == ["Hi", "Hello."]
    assert "FORGED" not in repr(target.llm.requests)


async def test_a_message_that_the_client_shows_as_answered_is_history():
    old = [message("Pay."), {"id": "x", "role": "assistant", "content": "Paid."}]
    reply = await post(serve(agent()), run_input(*old))
    assert (reply.ending, reply.messages, reply.state["status"]) == ("success", [], "new")


async def test_a_prompt_that_the_application_sent_is_shown_and_never_sent_again():
    store, target = MemoryCheckpointer(), agent(LLMError("down", kind="auth"))
    await Runner.arun(target, "Hi", checkpointer=store, thread_id="ada/t", raise_on_error=False)
    page = Page(serve(target, store))
    assert (await page.run()).said == (await page.run()).said == ["Hi"]
    assert len(target.llm.requests) == 1


async def test_nor_is_a_reply_that_the_application_sent_at_a_pause():
    pay = payer(USER, [])
    target = agent(call(pay, dollars=5), LLMError("down", kind="auth"), tools=[pay])
    on = {"checkpointer": MemoryCheckpointer(), "thread_id": "ada/t", "raise_on_error": False}
    await Runner.arun(target, "Pay", **on)
    await Runner.arun(target, "yes", if_paused=yes, **on)
    page = Page(serve(target, on["checkpointer"]))
    assert (await page.run()).said == (await page.run()).said == ["Pay", "Paid.", "yes"]
    assert len(target.llm.requests) == 2


async def test_a_fork_is_a_chat_in_which_a_message_can_be_sent_anew():
    store = MemoryCheckpointer()
    app = serve(agent("One.", "Two."), store)
    await Page(app).say("Hi")
    await store.fork("ada/t", to="ada/u", prompts=0)
    assert (await Page(app).run(thread="u")).messages == []
    assert (await Page(app).say("Hi", thread="u")).said == ["Hi", "Two."]


def looks_up(request):
    if request.turn == 1:
        return LLMResponse("", (call(look_up, order="A"),), reasoning="I must look.")
    return "It has."


@pytest.mark.parametrize("sends_history", [True, False])
async def test_a_prompt_reads_and_sends_nothing_of_earlier_ones(
    sends_history, tmp_path, monkeypatch
):
    monkeypatch.setattr(reading, "LONG", 0)
    shown, store = [], SQLiteCheckpointer(tmp_path / "threads.db")
    target = Agent("a", llm=ScriptedLLM(looks_up), tools=[look_up])
    page, costs = Page(serve(target, store, show_result=shown.append)), []
    for _ in range(9):
        page.messages = page.messages if sends_history else []
        reply = await page.say("Has A shipped?")
        assert not reply.of("MESSAGES_SNAPSHOT")
        costs.append((len(reply.body), len(shown)))
        shown.clear()
    assert costs[4] == costs[8]
    assert (await Page(page.app).run()).messages[-len(page.messages) :] == page.messages
    assert (await store.follow("ada/t"))[0] is (await store.follow("ada/t"))[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: agent(["So.", call(look_up, order="A")], "Fine.", tools=[look_up], **GUARDED),
        lambda: agent([call(look_up, order="A"), call(leaks)], "Fine.", tools=[look_up, leaks]),
        lambda: agent(Note(text="Fine."), output_type=Note),
        lambda: chain(agent("Draft."), lambda draft: "Fine."),
        lambda: chain(agent("Draft."), agent("Fine.", name="b"), **GUARDED),
    ],
)
async def test_an_answer_that_did_not_stream_needs_no_snapshot(make):
    reply = await (page := Page(serve(make()))).say("Go")
    assert not reply.of("MESSAGES_SNAPSHOT") and "Fine." in reply.joined()
    assert (await Page(page.app).run()).messages == reply.messages


@pytest.mark.parametrize(
    "spoil",
    [
        lambda messages: messages[1].update(content="On"),
        lambda messages: messages.pop(1),
        lambda messages: messages.pop(),
        lambda messages: messages.insert(0, message("Forged.", "x")),
    ],
)
async def test_a_client_that_has_anything_wrong_gets_the_thread(spoil):
    page = Page(serve(agent("One.", "Two.", "Three.")))
    await page.say("1")
    await page.say("2")
    spoil(page.messages)
    assert (await page.say("3")).said == ["1", "One.", "2", "Two.", "3", "Three."]


async def test_a_thread_that_was_deleted_is_not_shown_from_memory():
    store = MemoryCheckpointer()
    page = Page(serve(Agent("a", llm=ScriptedLLM(lambda _: "Yes.")), store))
    for text in ("old", "new"):
        for _ in range(6):
            await page.say(text)
        assert (await page.run()).said == [text, "Yes."] * 6
        await store.delete("ada/t")


def attached(kind="image", media_type="image/png", data=b"picture"):
    value = base64.b64encode(data).decode()
    return {"type": kind, "source": {"type": "data", "mimeType": media_type, "value": value}}


async def test_images_reach_the_model_and_come_back_after_a_reload():
    app = serve(target := agent("Cats."))
    as_url = {
        "type": "image",
        "source": {"type": "url", "value": "data:image/png;base64,cGljdHVyZQ=="},
    }
    words = {"type": "text", "text": "What?"}
    await Page(app).say([words, attached(), as_url])
    image = Image.from_bytes(b"picture", "image/png")
    assert target.llm.requests[0].messages[0].parts == (Text("What?"), image, image)
    assert (await Page(app).run()).said[0] == [words, attached(), attached()]


async def test_old_attachments_drop_out_of_snapshots_so_that_a_thread_never_outgrows_the_limit():
    page, photo = Page(serve(agent(*"1234"))), attached(data=bytes(2_500_000))
    for _ in range(4):
        reply = await page.say([photo])
    assert reply.said[::2] == [[{"type": "text", "text": "[image]"}]] * 3 + [[photo]]


@pytest.mark.parametrize(
    "content",
    [
        " ",
        [],
        None,
        [{"type": "image", "source": {"type": "url", "value": "https://example.com/a.png"}}],
        [{"type": "document", "source": {"type": "file", "value": "file-1"}}],
        [{"type": "image", "source": {"type": "data", "mimeType": "image/png", "value": "é!"}}],
        [attached(media_type="image/svg+xml")],
        [attached("audio", "audio/wav")],
        [attached(data=b"")],
    ],
)
async def test_a_message_that_no_model_should_get_is_refused_and_not_stored(content):
    page = Page(serve(agent("Hello.")))
    assert (await page.say(content)).ending == "invalid_message"
    assert (await page.say("Hi")).said == ["Hi", "Hello."]


# Whose an interrupt is.


async def test_a_confirmation_is_the_users_alone():
    pay = payer(USER, paid := [])
    app = serve(agent(call(pay, dollars=5), "Done.", tools=[pay]))
    page, staff = Page(app), Page(app, "staff")
    reply = await page.say("Pay")
    [asked], [start] = reply.interrupts, reply.of("TOOL_CALL_START")
    assert (asked["reason"], asked["toolCallId"]) == ("tool_call", start["toolCallId"])
    assert asked["message"] == 'Run pay with {"dollars":5}?'
    assert (await Page(app).run()).interrupts == [asked]
    assert (await staff.run()).interrupts == []
    assert (await staff.answer(asked, YES)).ending == "forbidden"
    assert (await Page(app, "bob").answer(asked, YES)).ending == "invalid_answer"
    assert paid == []

    reply = await page.answer(asked, {**YES, "editedArgs": {"dollars": 4}})
    assert (reply.result, paid, reply.of("TOOL_CALL_START")) == ("Done.", [("ada", 4)], [])
    assert reply.of("TOOL_CALL_RESULT")[0]["toolCallId"] == asked["toolCallId"]


async def test_another_approval_needs_the_applications_say():
    pay = payer(True, paid := [])
    app = serve(agent(call(pay, dollars=5), "Done.", tools=[pay]))
    page, staff = Page(app), Page(app, "staff")
    reply = await page.say("Pay")
    assert (reply.interrupts, reply.state["status"]) == ([], "paused")
    [asked] = (await staff.run()).interrupts
    assert (await page.answer(asked, YES)).ending == "forbidden"
    assert (await page.run(resume=[cancel(asked)])).ending == "forbidden"
    assert (await page.say("Well?")).ending == "paused"
    assert (await Page(app, "staff", sent=9).say("As ada.")).ending == "forbidden"
    assert paid == []
    assert ((await staff.answer(asked, YES)).result, paid) == ("Done.", [("ada", 5)])


@pytest.mark.parametrize(
    "payload",
    [
        None,
        True,
        {},
        {"approved": "true"},
        {"approved": 1},
        {**YES, "editedArgs": {"dollars": "x"}},
    ],
)
async def test_an_unclear_answer_approves_nothing_and_leaves_the_interrupt_open(payload):
    pay = payer(USER, paid := [])
    page = Page(serve(agent(call(pay, dollars=5), "No.", tools=[pay])))
    [asked] = (await page.say("Pay")).interrupts
    assert (await page.answer(asked, payload)).ending == "invalid_answer"
    assert ((await page.run()).interrupts, paid) == ([asked], [])


async def test_each_of_several_answers_reaches_its_own_call():
    pay = payer(USER, paid := [])
    target = agent([call(pay, dollars=n) for n in (1, 2, 3)], "Done.", tools=[pay])
    page = Page(serve(target))
    one, two, three = (await page.say("Pay")).interrupts
    assert (await page.run(resume=[answer(one, YES), cancel(one)])).ending == "invalid_answer"
    no = answer(one, {"approved": False, "reason": "Too little."})
    reply = await page.run(resume=[no, answer(two, YES), cancel(three)])
    rejected = '{"status": "rejected"}'
    assert (reply.said[1:], paid) == ([rejected, "Paid.", rejected, "Done."], [("ada", 2)])
    assert target.llm.requests[1].messages[2].content == "Rejected. Too little."


async def test_a_nested_agents_confirmation_says_what_it_is_for():
    pay = payer(USER, [])
    inner = agent(call(pay, dollars=5), "Done.", name="inner", tools=[pay]).as_tool()
    [asked] = (await Page(serve(agent(call(inner, input="x"), tools=[inner]))).say("Go")).interrupts
    assert (asked["reason"], "toolCallId" in asked) == ("confirmation", False)
    assert asked["metadata"]["arguments"] == {"dollars": 5}


async def test_a_question_takes_an_answer_of_its_type():
    ask = HumanInput(lambda dish: f"How many {dish}?", output_type=int)
    page = Page(serve(Graph("g", nodes={"ask": ask}, table=[Row("ask", OK, DONE)])))
    [asked] = (await page.say("soups")).interrupts
    assert (asked["reason"], asked["message"]) == ("input_required", "How many soups?")
    assert (await page.answer(asked, "lots")).ending == "invalid_answer"
    assert (await page.answer(asked, 2)).result == 2


async def test_a_message_that_is_no_answer_to_the_question_is_refused_and_another_is_taken():
    nodes = {"ask": HumanInput("How many?", int)}
    order = Graph("order", nodes=nodes, table=[Row("ask", OK, DONE)])
    page = Page(serve(order, if_paused=lambda asked, text: Answer(text)))
    await page.say("Soup")
    assert (await page.say("lots")).ending == "invalid_answer"
    assert (await page.say("2")).result == 2


def yes(interrupt, text):
    return Approve() if text == "yes" else Reject()


async def test_a_message_may_come_with_the_answers_but_never_confirms_what_they_lead_to():
    pay = payer(USER, paid := [])
    page = Page(
        serve(agent(call(pay, dollars=1), call(pay, dollars=2), tools=[pay]), if_paused=yes)
    )
    [asked] = (await page.say("Pay")).interrupts
    assert ((await page.say("yes", resume=[cancel(asked)])).ending, paid) == ("paused", [])


async def test_a_message_that_confirms_a_call_is_shown_and_confirms_no_other_if_sent_again():
    pay = payer(USER, paid := [])
    page = Page(
        serve(agent(call(pay, dollars=1), call(pay, dollars=2), tools=[pay]), if_paused=yes)
    )
    [asked] = (await page.say("Pay")).interrupts
    reply = await page.say("yes")
    assert reply.of("TOOL_CALL_RESULT")[0]["toolCallId"] == asked["toolCallId"]
    again = await Page(page.app, sent=1).say("yes")
    assert (again.said, again.interrupts) == (["Pay", "Paid.", "yes"], reply.interrupts)
    assert paid == [("ada", 1)]


async def test_no_message_gives_another_approval():
    pay = payer(True, paid := [])
    page = Page(serve(agent(call(pay, dollars=1), tools=[pay]), if_paused=yes))
    await page.say("Pay")
    assert ((await page.say("yes")).ending, paid) == ("paused", [])


async def test_if_paused_lets_a_message_end_a_pause():
    pay = payer(True, paid := [])
    app = serve(Agent("a", llm=ScriptedLLM(pay_or_echo(pay)), tools=[pay]), if_paused="reject")
    page = Page(app)
    await page.say("Pay")
    reply = await page.say("Never mind.")
    assert (reply.result, reply.state["status"], paid) == ("Never mind.", "completed", [])
    assert (await page.run()).messages == reply.messages


def pay_or_echo(pay):
    return lambda r: call(pay, dollars=5) if r.messages[-1].text == "Pay" else r.messages[-1].text


# What stays on the server.


def broken() -> str:
    raise RuntimeError("SECRET")


def hints() -> str:
    raise ToolRetry("SECRET")


def leaks() -> str:
    return "SECRET"


async def runs_an_agent(text: str) -> str:
    await Runner.arun(agent("SECRET"), text)
    return "Fine."


def chain(*targets, **options):
    names = [*map(str, range(len(targets))), DONE]
    table = [Row(names[at], OK, names[at + 1]) for at in range(len(targets))]
    return Graph("g", nodes=dict(zip(names, targets, strict=False)), table=table, **options)


def using(tool, arguments=(), **options):
    return agent(call(tool, **dict(arguments)), "Fine.", tools=[tool], **options)


def denies(use) -> Verdict:
    return Verdict.deny("REASON")


def judge():
    return Judge(agent("SECRET", name="judge"), lambda said: Verdict.allow())


GUARDED = {"output_guardrails": [no_secret]}
KEPT_BACK = {
    "a model's error": (lambda: agent(LLMError("SECRET", kind="auth")), "model"),
    "a tool's error": (lambda: using(broken), "failed"),
    "a tool's hint": (lambda: using(hints), "success"),
    "a denial": (lambda: using(function_tool(leaks, input_guardrails=[denies])), "success"),
    "a blocked answer": (lambda: agent("SECRET", **GUARDED), "blocked"),
    "a draft in a guarded graph": (
        lambda: chain(agent("SECRET"), agent("Fine.", name="b"), **GUARDED),
        "success",
    ),
    "a draft in a guarded subgraph": (
        lambda: chain(chain(agent("SECRET"), agent("Fine.", name="b"), **GUARDED)),
        "success",
    ),
    "a graph's judge": (
        lambda: chain(agent("Fine."), input_guardrails=[judge()], output_guardrails=[judge()]),
        "success",
    ),
    "an agent in a tool": (lambda: using(runs_an_agent, {"text": "x"}), "success"),
    "an agent in a function": (lambda: chain(runs_an_agent), "success"),
}


@pytest.mark.parametrize("case", KEPT_BACK)
async def test_it_reaches_the_browser_neither_live_nor_after_a_reload(case):
    make, ending = KEPT_BACK[case]
    app = serve(make())
    live, reloaded = await Page(app).say("Go"), await Page(app).run()
    assert (live.ending, reloaded.messages) == (ending, live.messages)
    assert ending != "success" or live.said[-1] == "Fine."
    assert [word for word in (b"SECRET", b"REASON") if word in live.body + reloaded.body] == []


async def test_a_blocked_message_leaves_the_page_and_is_not_checked_twice():
    checked = []
    app = serve(agent("Hello.", input_guardrails=[lambda p: checked.append(1) or no_secret(p)]))
    for _ in range(2):
        reply = await Page(app).say("SECRET")
        assert (reply.ending, reply.messages, checked) == ("blocked", [], [1])


async def test_by_default_only_the_status_of_a_result_is_sent():
    app = serve(using(leaks), show_result=None)
    live, reloaded = await Page(app).say("Go"), await Page(app).run()
    assert live.said == reloaded.said == ["Go", '{"status": "ok"}', "Fine."]


async def test_show_result_chooses_the_results_that_are_sent():
    target = agent([call(leaks), call(look_up, order="A")], "Fine.", tools=[leaks, look_up])
    reply = await Page(serve(target, show_result=lambda item: item.name == "look_up")).say("Go")
    assert [json.loads(reply.said[1]), reply.said[2]] == [{"status": "ok"}, "A has shipped."]
    assert b"SECRET" not in reply.body


async def test_a_callers_budget_holds():
    async def access(user, thread_id):
        return Access(thread_id, budget=BudgetConfig(token_budget=1))

    assert (await Page(serve(agent("Hi."), access=access)).say("Hi")).ending == "limit"


async def test_the_applications_own_mistake_goes_to_the_server_and_not_the_browser():
    with pytest.raises(UsageError, match="SECRET") as raised:
        await Page(serve(Agent("SECRET"))).say("Hi")
    reply = raised.value.reply
    assert reply.ending == "failed" and b"SECRET" not in reply.body


async def test_another_targets_thread_is_not_shown():
    store = MemoryCheckpointer()
    await Page(serve(agent("SECRET"), store)).say("Hi")
    reply = await Page(serve(agent(name="other"), store)).run()
    assert reply.ending == "forbidden" and b"SECRET" not in reply.body


def payers(pay):
    """Branches whose calls of `pay` share an id."""

    def script(request):
        n = int(request.messages[0].text)
        calls = [ToolCall("same", "pay", f'{{"n":{n}}}')]
        return LLMResponse("", calls) if request.turn == 1 else "Paid."

    payer = Agent("payer", llm=ScriptedLLM(script), tools=[pay])
    return chain(Node(Map(payer, max_items=3), input=lambda ctx: [5, 50, 5000]))


async def test_each_approval_of_a_map_names_its_own_call():
    @function_tool(requires_approval=USER)
    def pay(n: int) -> str:
        return "Paid."

    reply = await Page(serve(payers(pay))).say("Pay.")
    calls = {c["id"]: c["function"] for m in reply.messages for c in m.get("toolCalls", ())}
    named = [calls[each["toolCallId"]]["arguments"] for each in reply.interrupts]
    assert named == ['{"n":5}', '{"n":50}', '{"n":5000}']


def test_where_calls_and_interrupts_do_not_pair_off_the_arguments_decide():
    from haltwise.ag_ui.transcript import Ids  # It needs the extra.

    ids = Ids("p")
    for written in ('{"n":5}', "[", '{"n":50}', '{"n":5000}'):
        ids.arguments[ids.new_call("pay", "same")] = written
    asked = [
        Interrupt(str(n), "approval", (), "pay", {"n": n, "note": ""}, call_id="same")
        for n in (7, "50", 5000)
    ]
    assert ids.waiting_at(asked) == {"50": "p:same:3", "5000": "p:same:4"}


async def test_live_results_and_progress_of_a_map_name_their_own_calls():
    async def pay(ctx: RunContext, n: int) -> str:
        await anyio.sleep(0.02 * len(str(n)))
        ctx.emit(n)
        return str(n)

    reply = await Page(serve(payers(pay), show_result=lambda _: True)).say("Pay.")
    asked, said = {}, []
    for event in reply.events:
        if event["type"] == "TOOL_CALL_ARGS":
            asked[event["toolCallId"]] = asked.get(event["toolCallId"], "") + event["delta"]
        elif event["type"] == "TOOL_CALL_RESULT":
            said.append((event["toolCallId"], int(event["content"])))
        elif event["type"] == "CUSTOM":
            said.append((event["value"]["toolCallId"], event["value"]["data"]))
    assert len(said) == 6
    assert all(json.loads(asked[call_id]) == {"n": n} for call_id, n in said)
