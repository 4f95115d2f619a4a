"""LLM agents as explicit finite-state machines.

Each name is imported when it is first used. It is listed twice: for type checkers, and in `_NAMES`.
tests/haltwise/test_imports.py holds the two lists together.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from haltwise.budgets.accounts import AccountInfo as AccountInfo
    from haltwise.budgets.config import Account as Account
    from haltwise.budgets.config import BudgetConfig as BudgetConfig
    from haltwise.budgets.errors import BudgetExceeded as BudgetExceeded
    from haltwise.budgets.errors import HaltwiseError as HaltwiseError
    from haltwise.budgets.errors import MaxHandoffsExceeded as MaxHandoffsExceeded
    from haltwise.budgets.errors import MaxTurnsExceeded as MaxTurnsExceeded
    from haltwise.budgets.errors import RunError as RunError
    from haltwise.budgets.errors import UsageError as UsageError
    from haltwise.budgets.price import Price as Price
    from haltwise.budgets.usage import LedgerEntry as LedgerEntry
    from haltwise.budgets.usage import TokenUsage as TokenUsage
    from haltwise.budgets.usage import Usage as Usage
    from haltwise.engine.checkpointer import Checkpointer as Checkpointer
    from haltwise.engine.events import Event as Event
    from haltwise.engine.events import InterruptEvent as InterruptEvent
    from haltwise.engine.events import MachineEndEvent as MachineEndEvent
    from haltwise.engine.events import MachineStartEvent as MachineStartEvent
    from haltwise.engine.events import NodeEndEvent as NodeEndEvent
    from haltwise.engine.events import NodeStartEvent as NodeStartEvent
    from haltwise.engine.events import PartialOutputEvent as PartialOutputEvent
    from haltwise.engine.events import ReasoningDeltaEvent as ReasoningDeltaEvent
    from haltwise.engine.events import RequestEvent as RequestEvent
    from haltwise.engine.events import RetryEvent as RetryEvent
    from haltwise.engine.events import RunItemEvent as RunItemEvent
    from haltwise.engine.events import SwarmHandoffEvent as SwarmHandoffEvent
    from haltwise.engine.events import SwarmTurnEndEvent as SwarmTurnEndEvent
    from haltwise.engine.events import SwarmTurnInterruptEvent as SwarmTurnInterruptEvent
    from haltwise.engine.events import SwarmTurnStartEvent as SwarmTurnStartEvent
    from haltwise.engine.events import TextDeltaEvent as TextDeltaEvent
    from haltwise.engine.events import ToolArgumentsDeltaEvent as ToolArgumentsDeltaEvent
    from haltwise.engine.events import ToolDeniedEvent as ToolDeniedEvent
    from haltwise.engine.events import ToolEndEvent as ToolEndEvent
    from haltwise.engine.events import ToolProgressEvent as ToolProgressEvent
    from haltwise.engine.events import ToolStartEvent as ToolStartEvent
    from haltwise.engine.events import TransitionEvent as TransitionEvent
    from haltwise.engine.interrupts import Answer as Answer
    from haltwise.engine.interrupts import Approve as Approve
    from haltwise.engine.interrupts import Interrupt as Interrupt
    from haltwise.engine.interrupts import Reject as Reject
    from haltwise.engine.items import HandoffFailedItem as HandoffFailedItem
    from haltwise.engine.items import HandoffItem as HandoffItem
    from haltwise.engine.items import MessageItem as MessageItem
    from haltwise.engine.items import ReasoningItem as ReasoningItem
    from haltwise.engine.items import RunItem as RunItem
    from haltwise.engine.items import ToolCallItem as ToolCallItem
    from haltwise.engine.items import ToolResultItem as ToolResultItem
    from haltwise.engine.journal.codec import dump_messages as dump_messages
    from haltwise.engine.journal.codec import load_messages as load_messages
    from haltwise.engine.listing import ThreadInfo as ThreadInfo
    from haltwise.engine.result import RunResult as RunResult
    from haltwise.engine.run import Run as Run
    from haltwise.engine.runner import Runner as Runner
    from haltwise.engine.stores.memory import MemoryCheckpointer as MemoryCheckpointer
    from haltwise.engine.stores.postgres import PostgresCheckpointer as PostgresCheckpointer
    from haltwise.engine.stores.sqlite import SQLiteCheckpointer as SQLiteCheckpointer
    from haltwise.engine.stream import RunStream as RunStream
    from haltwise.providers.config import LLMConfig as LLMConfig
    from haltwise.providers.config import LLMRetryPolicy as LLMRetryPolicy
    from haltwise.providers.errors import LLMError as LLMError
    from haltwise.providers.errors import ModelRefusal as ModelRefusal
    from haltwise.providers.errors import OutputTruncated as OutputTruncated
    from haltwise.providers.fallback import FallbackLLM as FallbackLLM
    from haltwise.providers.items import AssistantMessage as AssistantMessage
    from haltwise.providers.items import Document as Document
    from haltwise.providers.items import Image as Image
    from haltwise.providers.items import LLMInputContentItem as LLMInputContentItem
    from haltwise.providers.items import Message as Message
    from haltwise.providers.items import Text as Text
    from haltwise.providers.items import ToolCall as ToolCall
    from haltwise.providers.items import ToolResult as ToolResult
    from haltwise.providers.items import UserMessage as UserMessage
    from haltwise.providers.llm import LLM as LLM
    from haltwise.providers.llm import LLMRequest as LLMRequest
    from haltwise.providers.llm import LLMResponse as LLMResponse
    from haltwise.providers.local import LocalLLM as LocalLLM
    from haltwise.providers.phrases import Phrases as Phrases
    from haltwise.providers.window import HistoryWindow as HistoryWindow
    from haltwise.providers.wire.chat import OpenAIChat as OpenAIChat
    from haltwise.providers.wire.messages import AnthropicMessages as AnthropicMessages
    from haltwise.providers.wire.responses import OpenAIResponses as OpenAIResponses
    from haltwise.states.agent import Agent as Agent
    from haltwise.states.agent import Handoff as Handoff
    from haltwise.states.agent import HandoffConfig as HandoffConfig
    from haltwise.states.agent import State as State
    from haltwise.states.check import check as check
    from haltwise.states.check.report import Argument as Argument
    from haltwise.states.check.report import Bound as Bound
    from haltwise.states.check.report import Finding as Finding
    from haltwise.states.check.report import Report as Report
    from haltwise.states.check.rules import Rule as Rule
    from haltwise.states.check.rules import approved as approved
    from haltwise.states.check.rules import at_most as at_most
    from haltwise.states.check.rules import before as before
    from haltwise.states.check.rules import comes_from as comes_from
    from haltwise.states.check.rules import guarded as guarded
    from haltwise.states.check.rules import never_after as never_after
    from haltwise.states.check.rules import once as once
    from haltwise.states.check.rules import only_after as only_after
    from haltwise.states.check.rules import only_in as only_in
    from haltwise.states.check.rules import total as total
    from haltwise.states.check.trace import Trace as Trace
    from haltwise.states.context import EarlierCall as EarlierCall
    from haltwise.states.context import RunContext as RunContext
    from haltwise.states.diagram import draw as draw
    from haltwise.states.errors import CallbackError as CallbackError
    from haltwise.states.errors import CheckpointError as CheckpointError
    from haltwise.states.errors import GuardrailError as GuardrailError
    from haltwise.states.errors import HandoffError as HandoffError
    from haltwise.states.errors import (
        InputGuardrailTripwireTriggered as InputGuardrailTripwireTriggered,
    )
    from haltwise.states.errors import NodeError as NodeError
    from haltwise.states.errors import OutcomeUnknown as OutcomeUnknown
    from haltwise.states.errors import (
        OutputGuardrailTripwireTriggered as OutputGuardrailTripwireTriggered,
    )
    from haltwise.states.errors import RunCancelled as RunCancelled
    from haltwise.states.errors import ThreadConflict as ThreadConflict
    from haltwise.states.errors import ToolError as ToolError
    from haltwise.states.errors import (
        ToolGuardrailTripwireTriggered as ToolGuardrailTripwireTriggered,
    )
    from haltwise.states.errors import ToolRetry as ToolRetry
    from haltwise.states.graph import Graph as Graph
    from haltwise.states.guardrail import Guardrail as Guardrail
    from haltwise.states.guardrail import Judge as Judge
    from haltwise.states.guardrail import Prompt as Prompt
    from haltwise.states.guardrail import Verdict as Verdict
    from haltwise.states.nodes import HumanInput as HumanInput
    from haltwise.states.nodes import Map as Map
    from haltwise.states.nodes import Node as Node
    from haltwise.states.nodes import Parallel as Parallel
    from haltwise.states.policy.policy import Denial as Denial
    from haltwise.states.policy.policy import Key as Key
    from haltwise.states.policy.sources import ANYTHING as ANYTHING
    from haltwise.states.policy.sources import HUMAN as HUMAN
    from haltwise.states.policy.sources import USER as USER
    from haltwise.states.policy.sources import Source as Source
    from haltwise.states.policy.sources import argument_of as argument_of
    from haltwise.states.policy.sources import from_context as from_context
    from haltwise.states.policy.sources import result_of as result_of
    from haltwise.states.row import DONE as DONE
    from haltwise.states.row import ERROR as ERROR
    from haltwise.states.row import EXHAUSTED as EXHAUSTED
    from haltwise.states.row import OK as OK
    from haltwise.states.row import PROMPT as PROMPT
    from haltwise.states.row import REPLY as REPLY
    from haltwise.states.row import Row as Row
    from haltwise.states.row import denied as denied
    from haltwise.states.row import failed as failed
    from haltwise.states.row import rejected as rejected
    from haltwise.states.swarm import Swarm as Swarm
    from haltwise.states.swarm import SwarmConfig as SwarmConfig
    from haltwise.states.tool import FunctionTool as FunctionTool
    from haltwise.states.tool import ToolUse as ToolUse
    from haltwise.states.tool import function_tool as function_tool
    from haltwise.states.until import MemberReplied as MemberReplied
    from haltwise.states.until import MemberTurns as MemberTurns
    from haltwise.states.until import Predicate as Predicate
    from haltwise.states.until import SwarmTurn as SwarmTurn
    from haltwise.states.until import TextMentioned as TextMentioned
    from haltwise.states.until import ToolSucceeded as ToolSucceeded
else:
    _NAMES = {
        "budgets.accounts": "AccountInfo",
        "budgets.config": "Account BudgetConfig",
        "budgets.errors": """
            BudgetExceeded HaltwiseError MaxHandoffsExceeded MaxTurnsExceeded RunError UsageError
        """,
        "budgets.price": "Price",
        "budgets.usage": "LedgerEntry TokenUsage Usage",
        "engine.checkpointer": "Checkpointer",
        "engine.events": """
            Event InterruptEvent MachineEndEvent MachineStartEvent NodeEndEvent NodeStartEvent
            PartialOutputEvent ReasoningDeltaEvent RequestEvent RetryEvent RunItemEvent
            SwarmHandoffEvent SwarmTurnEndEvent SwarmTurnInterruptEvent SwarmTurnStartEvent
            TextDeltaEvent ToolArgumentsDeltaEvent ToolDeniedEvent ToolEndEvent ToolProgressEvent
            ToolStartEvent TransitionEvent
        """,
        "engine.interrupts": "Answer Approve Interrupt Reject",
        "engine.items": """
            HandoffFailedItem HandoffItem MessageItem ReasoningItem RunItem ToolCallItem
            ToolResultItem
        """,
        "engine.journal.codec": "dump_messages load_messages",
        "engine.listing": "ThreadInfo",
        "engine.result": "RunResult",
        "engine.run": "Run",
        "engine.runner": "Runner",
        "engine.stores.memory": "MemoryCheckpointer",
        "engine.stores.postgres": "PostgresCheckpointer",
        "engine.stores.sqlite": "SQLiteCheckpointer",
        "engine.stream": "RunStream",
        "providers.config": "LLMConfig LLMRetryPolicy",
        "providers.errors": "LLMError ModelRefusal OutputTruncated",
        "providers.fallback": "FallbackLLM",
        "providers.items": """
            AssistantMessage Document Image LLMInputContentItem Message Text ToolCall ToolResult
            UserMessage
        """,
        "providers.llm": "LLM LLMRequest LLMResponse",
        "providers.local": "LocalLLM",
        "providers.phrases": "Phrases",
        "providers.window": "HistoryWindow",
        "providers.wire.chat": "OpenAIChat",
        "providers.wire.messages": "AnthropicMessages",
        "providers.wire.responses": "OpenAIResponses",
        "states.agent": "Agent Handoff HandoffConfig State",
        "states.check": "check",
        "states.check.report": "Argument Bound Finding Report",
        "states.check.rules": """
            Rule approved at_most before comes_from guarded never_after once only_after only_in
            total
        """,
        "states.check.trace": "Trace",
        "states.context": "EarlierCall RunContext",
        "states.diagram": "draw",
        "states.errors": """
            CallbackError CheckpointError GuardrailError HandoffError
            InputGuardrailTripwireTriggered NodeError OutcomeUnknown
            OutputGuardrailTripwireTriggered RunCancelled ThreadConflict ToolError
            ToolGuardrailTripwireTriggered ToolRetry
        """,
        "states.graph": "Graph",
        "states.guardrail": "Guardrail Judge Prompt Verdict",
        "states.nodes": "HumanInput Map Node Parallel",
        "states.policy.policy": "Denial Key",
        "states.policy.sources": "ANYTHING HUMAN USER Source argument_of from_context result_of",
        "states.row": "DONE ERROR EXHAUSTED OK PROMPT REPLY Row denied failed rejected",
        "states.swarm": "Swarm SwarmConfig",
        "states.tool": "FunctionTool ToolUse function_tool",
        "states.until": "MemberReplied MemberTurns Predicate SwarmTurn TextMentioned ToolSucceeded",
    }
    _HOMES = {name: f"haltwise.{home}" for home, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'haltwise' has no attribute {name!r}")
        # Temporal's sandbox shares a module with its worker only if it comes through this hook.
        globals()[name] = value = getattr(__import__(_HOMES[name], fromlist=[name]), name)
        if name in ("Agent", "Graph", "Swarm"):
            value._repr_svg_ = _as_svg
        return value

    def _as_svg(definition: object) -> str:
        """How a notebook shows a definition. It is added here, because diagrams import those."""
        return __getattr__("draw")(definition, "svg")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
