"""Where each service lives, and how it differs from the protocol that it speaks."""

from __future__ import annotations

from typing import Literal, NamedTuple

from haltwise.budgets.errors import UsageError

_REASONING = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")


class Vendor(NamedTuple):
    """One service. The defaults are what the most servers accept.

    Attributes:
        base_url: Where it lives, unless the variable `url_env` says otherwise.
        path: What follows a bare host in `url_env`.
        domains: Further domains that are the vendor's own.
        key_header: A header that takes the bare key, in place of the protocol's own.
        bearer_tokens: What an `api_key` function gives goes as a bearer token, not in that header.
        deployments: Its users name their own models, so an unknown name may be any model.
        reports_cost: Its usage has the request's cost in dollars.
        counts: The protocol in which it counts a request's tokens for free.
        cap: The Chat field for the output cap.
        schema: When it honours an output schema.
        chat_only_schema: Its other protocols ignore an output schema.
        hides_length: Its Responses protocol may call a reply complete that met its cap.
        strict: It takes `strict` on tools and schemas.
        force: The `tool_choice` that demands a call, if it has one.
        seed: The Chat field for the seed, if it has one.
        stream_usage: It takes `stream_options`.
        reasoning: The Chat reply fields that go back to it.
        reasoning_with_calls: A reply with calls must carry `reasoning_content`, even if empty.
        foreign_signature: What stands for a signature on a call that another model made.
        names_results: A Chat tool result must name its tool.
        call_ids: The call ids that it accepts. Others are mapped to nine letters and digits.
        user_after_tool: A user message may follow a tool result.
        documents: The Chat part for a document: "file", the same with a URL allowed,
            "document_url", or None if it takes none.
    """

    name: str
    base_url: str | None = None
    key_env: tuple[str, ...] = ()
    url_env: str | None = None
    path: str = "/v1"
    domains: tuple[str, ...] = ()
    needs_key: bool = True
    key_header: str | None = None
    bearer_tokens: bool = False
    deployments: bool = False
    reports_cost: bool = False
    counts: str | None = None
    cap: str = "max_tokens"
    schema: Literal["always", "without tools", "never"] = "without tools"
    chat_only_schema: bool = False
    hides_length: bool = False
    strict: bool = False
    force: str | None = "required"
    seed: str | None = "seed"
    stream_usage: bool = True
    reasoning: tuple[str, ...] = _REASONING
    reasoning_with_calls: bool = False
    foreign_signature: str | None = None
    names_results: bool = False
    call_ids: str = r"[A-Za-z0-9_.:-]{1,40}"
    user_after_tool: bool = True
    documents: Literal["file", "file_or_url", "document_url"] | None = "file"


def _self_hosted(name: str, port: int, prefix: str) -> Vendor:
    url = f"http://localhost:{port}/v1"
    return Vendor(name, url, (f"{prefix}_API_KEY",), f"{prefix}_BASE_URL", needs_key=False)


_OPENAI = Vendor(
    "openai",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    "OPENAI_BASE_URL",
    domains=(".api.openai.com",),
    counts="responses",
    cap="max_completion_tokens",
    schema="always",
    strict=True,
)

_TABLE = (
    _OPENAI,
    _OPENAI._replace(
        name="azure",
        base_url=None,
        key_env=("AZURE_OPENAI_API_KEY",),
        url_env="AZURE_OPENAI_ENDPOINT",
        path="/openai/v1",
        domains=(".openai.azure.com", ".services.ai.azure.com", ".cognitiveservices.azure.com"),
        key_header="api-key",
        bearer_tokens=True,
        deployments=True,
        counts=None,
        documents=None,
    ),
    Vendor(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY",),
        "ANTHROPIC_BASE_URL",
        path="",
        key_header="x-api-key",
        counts="messages",
        schema="always",
    ),
    Vendor(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        seed=None,
        foreign_signature="skip_thought_signature_validator",
        names_results=True,
    ),
    Vendor(
        "groq", "https://api.groq.com/openai/v1", ("GROQ_API_KEY",), schema="never", reasoning=()
    ),
    Vendor(
        "mistral",
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        force="any",
        seed="random_seed",
        stream_usage=False,
        reasoning=("thinking",),
        call_ids=r"[A-Za-z0-9]{9}",
        user_after_tool=False,
        documents="document_url",
    ),
    Vendor(
        "deepseek",
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        schema="never",
        force=None,
        reasoning_with_calls=True,
    ),
    Vendor(
        "openrouter",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        reports_cost=True,
        reasoning=("reasoning_details",),
        documents="file_or_url",
    ),
    _self_hosted("ollama", 11434, "OLLAMA"),
    _self_hosted("vllm", 8000, "VLLM"),
    _self_hosted("llamacpp", 8080, "LLAMA")._replace(chat_only_schema=True, hides_length=True),
)

VENDORS = {vendor.name: vendor for vendor in _TABLE}

COMPATIBLE = Vendor("compatible", needs_key=False, hides_length=True)
"""A server that the table does not know."""


def vendor_named(name: str, others: tuple[str, ...] = ()) -> Vendor:
    """The table's row, or an error that suggests a row or one of the caller's `others`."""
    if name in VENDORS:
        return VENDORS[name]
    from difflib import get_close_matches

    known = sorted([*VENDORS, *others])
    close = get_close_matches(name.lower(), known, 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Use one of {', '.join(known)}."
    raise UsageError(f"There is no provider {name!r}. {hint}")
