"""Errors for unknown keywords. Those of openai-agents, pydantic-ai and LangGraph name ours."""

from __future__ import annotations

import functools
import inspect
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from haltwise.budgets.errors import UsageError

T = TypeVar("T", bound=type)

_AGENT = ("Agent", "State")
_TOOL = ("function_tool", "FunctionTool", "as_tool")
_TEAM = ("Graph", "Swarm")
_RUN = ("Runner",)
_BUDGET = ("BudgetConfig",)
_CONFIG = ("LLMConfig",)
_ADAPTER = ("OpenAIChat", "OpenAIResponses", "AnthropicMessages")
_ANY = (*_AGENT, *_TOOL, *_TEAM, *_RUN, "Handoff", "Node")

_THREAD = "checkpointer= and thread_id= on the Runner call"
_LLM_CONFIG = "llm_config=LLMConfig(...) on the Agent"
_EXTRA_BODY = "extra_body={...}, in the provider's own terms"
_RETRIES = "max_turns=, as each retry costs a turn, or function_tool(max_retries=) for exceptions"
_WINDOW = "llm_config=LLMConfig(history_window=...)"
_GATED = "a State that lists it, which the agent enters only when it should be offered"

# fmt: off
_OURS: tuple[tuple[tuple[str, ...], str, str], ...] = (
    # Where, their keywords, and what to use. The first row that fits wins.
    ((*_AGENT, *_RUN), "model", 'llm=, such as llm="openai:gpt-5-mini"'),
    (_AGENT, "system_prompt prompt system_message state_modifier", "instructions="),
    (_AGENT, "result_type response_format output_schema", "output_type="),
    (_AGENT, "toolsets mcp_servers", "tools=, with server.tools() for an MCP server"),
    (_AGENT, "tool_use_behavior end_strategy", "Row(state, tool, DONE) in table="),
    (_AGENT, "tool_choice reset_tool_choice", "State(can_reply=False)"),
    (_AGENT, "handoff_description description", "Handoff(agent, description=...)"),
    (_AGENT, "retries tool_retries output_retries result_retries", _RETRIES),
    (_AGENT, "tool_timeout", "function_tool(timeout=...)"),
    (_AGENT, "prepare_tools", "states=, each with its own tools"),
    (_AGENT, "history_processors history_window pre_model_hook", _WINDOW),
    (_AGENT, "post_model_hook output_validators", "output_guardrails= on the Agent"),
    (("Agent",), "max_turns", "max_turns= on the Runner call or on a State"),
    (("State",), "input_guardrails output_guardrails", "that keyword on the Agent"),

    (_TOOL, "name_override tool_name name_or_callable", "name="),
    (_TOOL, "description_override tool_description", "description="),
    (_TOOL, "needs_approval", "requires_approval="),
    (_TOOL, "retries", "max_retries="),
    (_TOOL, "timeout_seconds", "timeout="),
    (_TOOL, "failure_error_function handle_tool_error", "max_retries=, or raise ToolRetry"),
    (_TOOL, "tool_input_guardrails args_validator", "input_guardrails="),
    (_TOOL, "tool_output_guardrails", "output_guardrails="),
    (_TOOL, "return_direct", "Row(state, tool, DONE) in the agent's table"),
    (_TOOL, "sequential", "Agent(max_concurrent_tools=1)"),
    (_TOOL, "takes_ctx", "a first parameter of type RunContext"),
    (_TOOL, "strict strict_mode", "nothing: a schema is sent as strict wherever it qualifies"),
    (_TOOL, "docstring_style docstring_format parse_docstring", "nothing: every style is read"),
    (_TOOL, "use_docstring_info", 'description="" to send no docstring'),
    (("function_tool",), "params_json_schema args_schema parameters input_schema", "schema="),
    (("FunctionTool",), "params_json_schema on_invoke_tool schema", "function_tool(fn, schema=)"),
    (("as_tool",), "custom_output_extractor", "output_type= on that agent"),
    (("as_tool",), "parameters schema input_builder", "a function_tool that calls Runner.arun"),
    ((*_TOOL, "Handoff"), "is_enabled prepare", _GATED),

    (("Handoff",), "agent agent_name", "the agent itself, as the first argument"),
    (("Handoff",), "tool_name_override tool_name", "name="),
    (("Handoff",), "tool_description_override tool_description", "description="),
    (("Handoff",), "input_json_schema", "input_type="),
    (("Handoff",), "on_invoke_handoff", "on_handoff="),
    (("Handoff",), "nest_handoff_history", "input_filter="),

    (("Graph",), "edges", "table=, with a Row for each edge"),
    (("Graph",), "entry_point start_node", "the order of nodes=, whose first is the entry"),
    (("Graph",), "input_schema output_schema input_type", "type hints on the nodes' functions"),
    (("Swarm",), "agents", "members="),
    (("Swarm",), "default_active_agent", "the order of members=, whose first starts"),
    (("Swarm",), "max_turns max_handoffs recursion_limit", "config=SwarmConfig(...)"),
    (("Node",), "retry_policy retry", "Row(node, ERROR, node, limit=..., delay=...)"),

    (_RUN, "deps", "context="),
    (_RUN, "input user_prompt", "the prompt as the second argument"),
    (_RUN, "starting_agent", "the agent as the first argument"),
    (_RUN, "message_history", "[*result.to_input_list(), message] as the prompt, or a thread"),
    (_RUN, "config configurable", "thread_id=, context= and max_turns="),
    (_RUN, "stream_mode stream", "Runner.arun_task_streamed, or on_event="),
    (_RUN, "output_type result_type instructions", "that setting on the Agent"),
    (_RUN, "toolsets", "tools= on the Agent"),
    (_RUN, "deferred_tool_results resume", "Runner.aresume(result, answers=...)"),
    (_RUN, "usage", "nothing: a run inside a tool is counted by itself"),

    (_BUDGET, "request_limit max_turns", "turn_budget="),
    (_BUDGET, "tool_calls_limit", "tool_call_budget="),
    (_BUDGET, "total_tokens_limit input_tokens_limit output_tokens_limit", "token_budget="),
    (_BUDGET, "cost_limit", "cost_budget="),

    (_CONFIG, "max_tokens max_completion_tokens", "max_output_tokens="),
    (_CONFIG, "stop_sequences", "stop="),
    (_CONFIG, "max_retries retries retry", "num_retries= or retry_policy="),
    (_CONFIG, "tool_choice", "State(can_reply=False)"),
    (_CONFIG, "include_usage", "nothing: usage is always asked for"),
    (_CONFIG, "reasoning reasoning_effort thinking verbosity extra_args", _EXTRA_BODY),
    (_CONFIG, "frequency_penalty presence_penalty logit_bias top_k", _EXTRA_BODY),
    (_CONFIG, "metadata store service_tier truncation", _EXTRA_BODY),
    ((*_CONFIG, *_ADAPTER), "extra_headers default_headers", "headers= on the model's adapter"),
    (_ADAPTER, "model_name", "the model's name as the first argument"),
    (_ADAPTER, "provider openai_client client", "base_url=, api_key= and http_client="),
    (_ADAPTER, "api_base azure_endpoint", "base_url="),
    (_ADAPTER, "azure_ad_token_provider", "api_key=, which takes a function"),
    (_ADAPTER, "settings temperature max_tokens timeout max_retries model_kwargs", _LLM_CONFIG),

    (_ANY, "model_settings temperature max_tokens", _LLM_CONFIG),
    (_ANY, "run_config", "llm=, budget= and max_turns= on the Runner call"),
    (_ANY, "usage_limits", "budget=BudgetConfig(...) and max_turns= on the Runner call"),
    (_ANY, "recursion_limit", "max_turns= on the Runner call, or max_steps= on a Graph"),
    (_ANY, "deps_type deps context_schema config_schema", "context= on the Runner call"),
    (_ANY, "state_schema state_type", "ctx.outputs in a graph, or context= on the Runner call"),
    (_ANY, "hooks callbacks event_stream_handler on_stream debug", "on_event= on the Runner call"),
    (_ANY, "instrument", "haltwise.otel.instrument()"),
    (_ANY, "session conversation_id previous_response_id checkpointer store", _THREAD),
    (_ANY, "interrupt_before interrupt_after", "requires_approval= on a tool, or HumanInput"),
)
# fmt: on


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    import difflib

    names = list(known)
    alike = [each for each in names if _folded(each) == _folded(name)]
    close = alike or difflib.get_close_matches(str(name), names, 1)
    if close:
        return f"Did you mean {close[0]!r}?"
    shown = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    return f"Known: {shown}." if names else "There are none."


def _folded(name: object) -> str:
    """Without its case, and with full-width letters and the like as plain ones."""
    return unicodedata.normalize("NFKC", str(name)).casefold()


def require_known(where: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword that the class or function `where` does not take."""
    for name in given:
        if name not in known:
            fitting = (ours for at, theirs, ours in _OURS if where in at and name in theirs.split())
            ours = next(fitting, None)
            advice = f"Use {ours}." if ours else suggest(name, sorted(known))
            raise UsageError(f"{where} has no option {name!r} here. {advice}")


def checks_keywords(kind: T) -> T:
    """Make a class refuse an unknown keyword with `require_known`."""
    init: Any = inspect.getattr_static(kind, "__init__")
    known = frozenset(inspect.signature(init).parameters) - {"self"}

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **options: Any) -> None:
        require_known(kind.__name__, options, known)
        init(self, *args, **options)

    kind.__init__ = checked  # type: ignore[misc]
    return kind
