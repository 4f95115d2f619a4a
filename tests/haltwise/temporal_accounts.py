"""What the tests of accounts on Temporal run."""

import asyncio

from haltwise import Agent, Key, LLMConfig, UserMessage, function_tool
from haltwise.budgets.usage import TokenUsage
from haltwise.providers.llm import LLM, LLMResponse
from haltwise.testing import ScriptedLLM, call

billed, paid = [], []


class Billing(LLM):
    """A model that bills 10 tokens of input, and as many of output as it may, up to 100."""

    name = "billing"

    def count_tokens(self, request):
        return 10

    async def acomplete(self, request):
        output = min(100, request.max_output_tokens)
        billed.append(10 + output)
        await asyncio.sleep(0.05)
        stop = "length" if output < 100 else "stop"
        return LLMResponse("Hello.", stop=stop, usage=TokenUsage(10, output))


class Overbilling(Billing):
    """A model that bills 1,000 tokens of output, whatever its cap."""

    async def acomplete(self, request):
        return LLMResponse("Hello.", usage=TokenUsage(10, 1000))


class Silent(Billing):
    """A model that reports no usage."""

    async def acomplete(self, request):
        return LLMResponse("Hello.")


@function_tool(once_per=Key("order", scope="store"))
def refund(order: str) -> str:
    paid.append(order)
    return "refunded"


def script(request):
    asked = isinstance(request.messages[-1], UserMessage)
    return call(refund, order="A-17") if asked else "Done."


talker = Agent("talker", llm=Billing())
greedy = Agent("greedy", llm=Overbilling())
silent = Agent("silent", llm=Silent())
hasty = Agent("hasty", llm=Billing(), llm_config=LLMConfig(timeout=0.2))
desk = Agent("desk", llm=ScriptedLLM(script), tools=[refund])
