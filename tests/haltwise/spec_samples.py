"""A spec file that uses every form, and the code that it names."""

CODE = '''
from pydantic import BaseModel

from haltwise import Agent, Guardrail, RunContext, Verdict, function_tool
from haltwise.testing import ScriptedLLM


class Ticket(BaseModel):
    topic: str


Tickets = list[Ticket]
LIMIT = 3
scripted = ScriptedLLM(lambda request: "Fine.")
outside = Agent("outside", llm=scripted)


def look(query: str) -> str:
    """Look it up."""
    return query


@function_tool(timeout=5)
def pay(amount: int) -> str:
    """Pay.

    Args:
        amount: In cents.
    """
    return "paid"


def is_large(use):
    return use.arguments["amount"] > 100


def allow(value):
    return Verdict.allow()


quick = Guardrail(allow, timeout=1)


def found(value):
    return bool(value)


async def slow(value):
    return True


def untyped(query):
    return query


def greet(ctx: RunContext):
    return "Hello."


def recent(messages):
    return messages[-2:]


def noted(ticket):
    pass


def split(text):
    return text.split()


def shout(text):
    return text.upper()


def pick(turns):
    return "writer"
'''

SPEC = """\
code: [parts.py]
main: front
tools:
  pay_small: {function: pay, max_calls: 2, requires_approval: {function: is_large}}
  ask_writer: {agent: writer, description: Writes., max_turns: 2, budget: {token_budget: 9000}}
agents:
  front:
    llm: {object: scripted}
    instructions: |
      Café rules:
      be brief.
    llm_config: &patient
      temperature: 0
      stop: [END]
      extra_body: {user: {id: 7}}
      retry_policy: {max_retries: 3, kinds: [rate_limit], delays: {rate_limit: 2}}
      history_window: {max_turns: 8}
    input_guardrails: [allow, {function: quick, run_in_parallel: true}]
    output_guardrails: [{function: allow, timeout: null, hold_text: false}]
    tools: [look]
    handoffs: [outside]
    max_concurrent_tools: 2
    phrases: {go_on: Weiter.}
    start: asking
    states:
      asking:
        tools: [parts.py:look, pay_small, ask_writer]
        can_reply: false
        max_turns: 3
      paid:
        instructions: {function: greet}
        output_type: Tickets
        next_prompt: asking
        handoffs:
          - target: billing
            name: escalate
            input_type: Ticket
            input_filter: recent
            on_handoff: noted
            config: {on_error: continue}
      given_up:
    table:
      - {source: asking, on: pay_small, to: paid, when: found, limit: 1}
      - [asking, failed(pay_small), billing]
      - [asking, rejected(pay_small), given_up]
      - [asking, EXHAUSTED, given_up]
      - {source: given_up, on: REPLY, to: {target: billing, input_filter: recent}}
      - [paid, look, DONE]
    rules:
      - at_most: [pay_small, 2]
      - only_in: [pay_small, asking]
  billing:
    llm:
      fallback:
        - openai_chat: small
          base_url: http://127.0.0.1:9/v1
          api_key_env: BILLING_KEY
          price: {input: 1, output: 2.5, tiers: [{above: 1000, price: {input: 2, output: 5}}]}
        - {anthropic_messages: large, base_url: "http://127.0.0.1:9", prompt_caching: true}
        - {openai_responses: other, base_url: "http://127.0.0.1:9/v1", vendor: vllm}
        - {local: null, context_size: 4096}
      on: [connection]
    llm_config: {<<: *patient, temperature: 1}
    handoffs: [front]
  writer: {llm: {object: scripted}}
  editor: {llm: {object: scripted}, tools: [{function: look, name: search, idempotent: true}]}
graphs:
  review:
    max_steps: 20
    start: words
    nodes:
      words: split
      each: {map: shout, max_items: 5, max_concurrency: 2}
      both:
        parallel: {draft: writer, talk: {run: team, timeout: 60}}
        on_error: collect
        budget: {turn_budget: 9}
      confirm: {ask: Publish it?, output_type: bool, input: greet}
    table:
      - [words, OK, each]
      - [each, OK, both]
      - {source: both, on: ERROR, to: both, delay: 0.5}
      - [both, OK, confirm]
      - [confirm, OK, DONE]
swarms:
  team:
    members: [writer, editor]
    policy: {function: pick}
    history: own
    config: {max_handoffs: 4, max_turns: 8}
    until:
      any:
        - all: [{member_replied: editor}, {text_mentioned: OK}, {tool_succeeded: search}]
        - member_turns: 2
        - predicate: found
"""
