"""What is taken from a client: its newest message and its answers."""

from __future__ import annotations

import base64
import re
from typing import Annotated, Any, NotRequired

from ag_ui import core as ui
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, TypeAdapter
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from haltwise.ag_ui.errors import Refusal
from haltwise.engine.interrupts import Answer, Approve, Decision, Interrupt, Reject
from haltwise.providers.items import Document, Image, Part, Text, UserMessage

_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.S)
_IMAGE_TYPES = re.compile(r"image/(png|jpeg|gif|webp)")
_DOCUMENT_TYPES = re.compile(r"application/(pdf|json)|text/[a-z-]{1,20}")
_PARTS = TypeAdapter[list[ui.ContentPart]](Annotated[list[ui.ContentPart], Field(fail_fast=True)])


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it is not printable")
    return text


Id = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_printable)]
_ID = TypeAdapter[str](Id)


class _Wire(BaseModel):
    """A part of a request's body, whose keys are in camel case."""

    model_config = ConfigDict(alias_generator=to_camel)


class ClientMessage(TypedDict):
    """A message that the client holds. Only the content of a new one is ever taken."""

    id: str
    role: str
    content: NotRequired[Any]
    toolCalls: NotRequired[Any]
    toolCallId: NotRequired[Any]


class RunInput(_Wire):
    """The part of the protocol's `RunAgentInput` that is used. No other part can spoil it."""

    thread_id: Id
    run_id: Id
    messages: list[ClientMessage] = Field(fail_fast=True)
    resume: Annotated[list[ui.ResumeEntry], Field(fail_fast=True)] | None = None
    forwarded_props: Any = None

    @property
    def newest(self) -> ClientMessage | None:
        """The user's last message."""
        return next((each for each in reversed(self.messages) if each["role"] == "user"), None)

    @property
    def awaits_reply(self) -> bool:
        """Whether the user spoke last. If not, their last message is history."""
        roles = (each["role"] for each in reversed(self.messages))
        return next((each for each in roles if each in ("user", "assistant")), None) == "user"

    def asks_to(self, action: str) -> bool:
        return isinstance(self.forwarded_props, dict) and self.forwarded_props.get(action) is True


def prompt_of(message: ClientMessage) -> str | UserMessage:
    """Raises `Refusal`."""
    content = message.get("content")
    try:
        _ID.validate_python(message["id"])
        given = [ui.TextPart(text=content)] if isinstance(content, str) else content
        parts = tuple(map(_part, _PARTS.validate_python(given)))
    except ValueError:
        raise Refusal("invalid_message") from None
    if all(isinstance(each, Text) and not each.text.strip() for each in parts):
        raise Refusal("invalid_message")
    prompt = UserMessage(parts)
    return prompt.text if all(isinstance(each, Text) for each in parts) else prompt


def _part(part: ui.ContentPart) -> Part:
    """Only inline data: a URL or a file's handle would be opened with the server's rights."""
    if isinstance(part, ui.TextPart):
        return Text(part.text)
    if isinstance(source := part.source, ui.DataSource):
        media_type, data = source.mime_type, source.value
    elif held := _DATA_URL.fullmatch(source.value):
        media_type, data = held.groups()
    else:
        raise ValueError("it is not inline")
    if not base64.b64decode(data, validate=True):
        raise ValueError("it is empty")
    if _IMAGE_TYPES.fullmatch(media_type):
        return Image(data=data, media_type=media_type)
    if _DOCUMENT_TYPES.fullmatch(media_type):
        return Document(data=data, media_type=media_type)
    raise ValueError("no model takes its type")


class _Approval(_Wire):
    """The payload that the protocol recommends for a tool call."""

    approved: StrictBool
    reason: str | None = None
    edited_args: dict[str, Any] | None = None


def response_schema(interrupt: Interrupt) -> dict[str, Any] | None:
    """What `decision_of` takes. A question takes any value that its asker does."""
    if interrupt.kind == "question":
        return None
    fields: dict[str, Any] = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
    if interrupt.kind == "unknown":
        either = [{"required": ["approved"]}, {"required": ["result"]}]
        return {"type": "object", "properties": {**fields, "result": {}}, "oneOf": either}
    fields["editedArgs"] = {"type": "object"}
    return {"type": "object", "properties": fields, "required": ["approved"]}


def decision_of(entry: ui.ResumeEntry, interrupt: Interrupt) -> Decision:
    """Raises `Refusal`."""
    payload, unknown = entry.payload, interrupt.kind == "unknown"
    if entry.status == "cancelled":
        if unknown:  # `Reject` says that the call had no effect, which closing a dialog does not.
            raise Refusal("invalid_answer")
        return Reject()
    if interrupt.kind == "question":
        return Answer(payload)
    if unknown and isinstance(payload, dict) and "result" in payload:
        if "approved" in payload:
            raise Refusal("invalid_answer")
        return Answer(payload["result"])
    try:
        said = _Approval.model_validate(payload)
    except ValueError:
        raise Refusal("invalid_answer") from None
    if not said.approved:
        return Reject(said.reason or "")
    return Approve() if said.edited_args is None else Approve(arguments=said.edited_args)
