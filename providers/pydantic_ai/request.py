"""Writing an `LLMRequest` in pydantic-ai's terms, in the forms to which it adds no text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from haltwise.providers.config import LLMConfig
from haltwise.providers.errors import LLMError
from haltwise.providers.families import family_of
from haltwise.providers.llm import LLMRequest, Schema
from haltwise.providers.pydantic_ai.boto import boto_client
from haltwise.providers.pydantic_ai.history import TranslatedHistory
from haltwise.providers.wire import sendable
from haltwise.providers.wire.extra_body import extend, output_cap
from haltwise.providers.wire.origin import Origin
from haltwise.providers.wire.schemas import offered_schemas, sendable_schema
from haltwise.providers.wire.values import Json


def translate(request: LLMRequest, model: Model) -> tuple[Json, Origin, str | None]:
    """The keywords for `pydantic_ai.direct`, then what `Writer.write` gives beside a body."""
    tools, output, output_tool = offered_schemas(
        request, lambda _, beside_tools: not beside_tools and _takes_schema(model)
    )
    wants_call = bool(tools) and (request.must_call or output_tool is not None)
    force = wants_call and family_of(model.model_name).forced_call
    settings = _settings(request, model)
    if not tools and boto_client(model) and (tools := _tools_of_history(request)):
        settings["tool_choice"] = "none"
    instructions = [ai.InstructionPart(request.instructions)] if request.instructions else []
    parameters = ModelRequestParameters(
        function_tools=[_tool(tool) for tool in tools],
        allow_text_output=not force,
        instruction_parts=instructions,
    )
    if output:
        parameters.output_mode = "native"
        parameters.output_object = OutputObjectDefinition(
            output.schema, name=output.name, description=output.description, strict=False
        )
    history = TranslatedHistory(model, request, tools)
    options = {"model_settings": settings, "model_request_parameters": parameters}
    return {"messages": history.messages, **options}, history.origin, output_tool


def extra_body(settings: Mapping[str, Any], config: LLMConfig) -> Json:
    """The fields of the model's own `extra_body`, and over them the config's."""
    own = settings.get("extra_body")
    return {**(own if isinstance(own, Mapping) else {}), **config.extra_body}


def _takes_schema(model: Model) -> bool:
    """Claude and Bedrock take only a strict schema, which pydantic-ai would make by changing it."""
    profile = model.profile
    return (
        profile.get("supports_json_schema_output", False)
        and not profile.get("native_output_requires_schema_in_instructions", False)
        and not ("claude" in model.model_name.lower() or boto_client(model))
    )


def _tool(schema: Schema) -> ToolDefinition:
    return ToolDefinition(
        name=schema.name,
        description=schema.description,
        parameters_json_schema=sendable_schema(schema).schema,
        strict=False,
    )


def _tools_of_history(request: LLMRequest) -> tuple[Schema, ...]:
    """Bedrock rejects a history with calls unless the request has tools, so these stand in."""
    calls = (call for message in request.messages for call in getattr(message, "calls", ()))
    return tuple(
        Schema(name, {"type": "object"}, request.phrases.unavailable.format(name=name))
        for name in dict.fromkeys(sendable.name(call.name) for call in calls)
    )


def _settings(request: LLMRequest, model: Model) -> Json:
    """These go over the model's own `settings`, which can lower the output cap but not raise it."""
    config, own = request.config, cast(Json, model.settings or {})
    if config.extra_body and "extra_body" in model.unsupported_settings:
        problem = "it takes no extra_body. Use the pydantic-ai model's own settings=."
        raise LLMError(problem, kind="bad_request", setting=next(iter(config.extra_body)))
    body: Json = {}
    extend(body, extra_body(own, config))
    family = family_of(model.model_name)
    cap = min(filter(None, (output_cap(request), own.get("max_tokens"))), default=None)
    samples = family.sampling != "never"
    settings = {
        "max_tokens": cap and min(cap, family.max_output or cap),
        "temperature": config.temperature if samples else None,
        "top_p": config.top_p if samples else None,
        "seed": config.seed,
        "stop_sequences": config.stop and list(config.stop),
        "parallel_tool_calls": config.parallel_tool_calls,
        "extra_body": body if body or "extra_body" in own else None,
        "max_retries": 0,
    }
    unsupported = model.unsupported_settings
    return {k: v for k, v in settings.items() if v is not None and k not in unsupported}
