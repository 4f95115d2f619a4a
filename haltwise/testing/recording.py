"""Record a run's model requests to a file, and answer from that file later.

The file is JSON Lines. A request is known by a running hash of its messages, so each line holds
only the messages that no earlier line has, and concurrent requests may come in any order.
"""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from haltwise.budgets.errors import UsageError
from haltwise.budgets.usage import TokenUsage
from haltwise.engine.content import digest
from haltwise.engine.journal.codec import Json, dump_error, dump_message, load_error, load_message
from haltwise.providers.errors import LLMError, ModelError
from haltwise.providers.items import AssistantMessage
from haltwise.providers.llm import LLM, LLMRequest, LLMResponse, OnText
from haltwise.states.names import as_tuple
from haltwise.testing.stand_in import NoStandIn, StandIn

_HEADER = {"haltwise_recording": 1}
_SECRET_NAME = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)$")
_SHORTEST_SECRET = 12
_SAMPLING = ("temperature", "top_p", "seed", "stop", "max_output_tokens", "parallel_tool_calls")
_EXCERPT = 80


class RecordingMismatch(NoStandIn):
    """The error for a request that the recording does not have."""


class Recorder:
    """An `llm=` option that calls the real models, and writes each exchange to `path`.

    Adapters' keys, addresses and headers, and the text of errors, are never written. The strings
    in `redact`, and the values of environment variables named like secrets, become "[redacted]".
    """

    def __init__(self, path: str | os.PathLike[str], *, redact: Sequence[str] = ()) -> None:
        self._file, self._scrub = Path(path), _Scrubber(redact)
        self._written: set[str] = set()

    def __call__(self, own: LLM | None) -> LLM:
        return StandIn(own, self._respond)

    async def _respond(
        self, model: LLM, request: LLMRequest, on_text: OnText | None
    ) -> LLMResponse:
        try:
            said = await (model.astream(request, on_text) if on_text else model.acomplete(request))
        except BaseException as error:
            # A request that is cancelled has most often passed its timeout.
            failure = LLMError("", kind="unknown" if isinstance(error, Exception) else "timeout")
            data = dump_error(error if isinstance(error, ModelError) else failure)
            self._write(model, request, {"error": {**data, "message": f"{model.name} failed."}})
            raise
        reply = dump_message(AssistantMessage(said.text, tuple(said.calls), said.native))
        usage = said.usage and astuple(said.usage)
        outcome = {"reply": self._scrub(reply), "usage": usage, "stop": said.stop}
        if said.reasoning:
            outcome["reasoning"] = self._scrub(said.reasoning)
        self._write(model, request, outcome)
        return said

    def _write(self, model: LLM, request: LLMRequest, outcome: Json) -> None:
        file, written = self._file, self._written
        if not written:  # An older recording stays until there is something to replace it with.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{json.dumps(_HEADER)}\n")
        setting, links = _describe(model, request, self._scrub)
        line: Json = {"setting": digest(json.dumps(setting)), "history": links[-1][1]}
        if line["setting"] not in written:
            line["where"] = setting
        line["messages"] = [link for link in links if link[1] not in written]
        written.update((line["setting"], *(link[1] for link in line["messages"])))
        with file.open("a") as stream:
            stream.write(f"{json.dumps(line | outcome)}\n")


class Replayer:
    """An `llm=` option that answers from a recording, each exchange once, and calls no model.

    A request that is not in it fails with `RecordingMismatch`, which says what differs.
    """

    def __init__(self, path: str | os.PathLike[str], *, redact: Sequence[str] = ()) -> None:
        self._file, self._scrub = Path(path), _Scrubber(redact)
        self._settings: dict[str, Json] = {}
        self._histories: set[str] = set()
        self._following: dict[str, Json] = {}
        self._replies: dict[str, dict[str, deque[LLMResponse | Exception]]] = {}
        try:
            header, *lines = map(json.loads, self._file.read_bytes().splitlines())
            if header != _HEADER:
                raise ValueError("it is not a recording that this version can read")
            for line in lines:
                self._add(line)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{self._file} cannot be replayed ({type(error).__name__}: {error}). "
                "Make it by running once with llm=Recorder(path)."
            ) from None

    def _add(self, line: Json) -> None:
        if line["setting"] not in self._settings:
            self._settings[line["setting"]] = dict(line["where"])
        for before, history, message in line["messages"]:
            self._histories.add(history)
            self._following.setdefault(before, message)
        said: LLMResponse | Exception
        if "error" in line:
            said = load_error(line["error"])
        else:
            reply: Any = load_message(line["reply"])
            usage = line["usage"] and TokenUsage(*line["usage"])
            stop, reasoning = line["stop"], line.get("reasoning", "")
            said = LLMResponse(reply.text, reply.calls, usage, stop, reply.native, reasoning)
        by_setting = self._replies.setdefault(line["history"], {})
        by_setting.setdefault(line["setting"], deque()).append(said)

    def __call__(self, own: LLM | None) -> LLM:
        return StandIn(own, self._respond)

    async def _respond(
        self, model: LLM, request: LLMRequest, on_text: OnText | None
    ) -> LLMResponse:
        setting, links = _describe(model, request, self._scrub)
        if not (left := self._replies.get(links[-1][1], {}).get(digest(json.dumps(setting)))):
            raise RecordingMismatch(
                f"A request does not match the recording {self._file}: "
                f"{next(self._differences(setting, links))}. If that is as it should be, record it "
                "again with llm=Recorder(path)."
            )
        if isinstance(said := left.popleft(), Exception):
            raise said
        if on_text and said.text and said.stop != "refusal":
            await on_text(said.text)
        return said

    def _differences(self, setting: Json, links: list[Link]) -> Iterator[str]:
        for number, (before, history, message) in enumerate(links, 1):
            if history not in self._histories and before in self._following:
                yield _contrast(f"message {number}", self._following[before], message)
        nearest = [
            [
                _contrast(name, was.get(name), now)
                for name, now in setting.items()
                if was.get(name) != now
            ]
            for was in (self._settings[key] for key in self._replies.get(links[-1][1], ()))
        ]
        if not nearest:
            yield f"no recorded request ends with these {len(links)} messages"
        fewest = min(nearest, key=len)
        yield "; ".join(fewest) or "it is made more often than it was recorded"


Link = tuple[str, str, Json]
"""The hash of the messages before one, the hash with it, and that message."""


def _describe(model: LLM, request: LLMRequest, scrub: _Scrubber) -> tuple[Json, list[Link]]:
    config, output = request.config, request.output
    setting = {
        "model": model.name,
        "instructions": request.instructions,
        "tools": [[tool.name, tool.description, tool.schema] for tool in request.tools],
        "output type": output and output.schema,
        "must_call": request.must_call,
        **{name: getattr(config, name) for name in _SAMPLING},
        # Some gateways take their keys in the body.
        "extra_body": digest(json.dumps(scrub(dict(config.extra_body)), sort_keys=True)),
    }
    links, before = [], ""
    for message in scrub([dump_message(each) for each in request.messages]):
        links.append((before, before := digest(before + json.dumps(message)), message))
    return scrub(setting), links or [("", "", {})]


class _Scrubber:
    """A function that replaces the secrets in JSON values."""

    def __init__(self, redact: Sequence[str]) -> None:
        found = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
        secrets = {value for value in map(str.strip, found) if len(value) >= _SHORTEST_SECRET}
        secrets.update(filter(None, as_tuple("redact", redact, str)))
        # A call's arguments and a tool's result are JSON inside a string.
        secrets.update([to_json(secret).decode()[1:-1] for secret in secrets])
        self._secrets = sorted(secrets, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(name): self(part) for name, part in value.items()}
        if isinstance(value, list | tuple):
            return [self(part) for part in value]
        for secret in self._secrets if isinstance(value, str) else ():
            value = value.replace(secret, "[redacted]")
        return value


def _contrast(what: str, was: Any, now: Any) -> str:
    old, new = json.dumps(was), json.dumps(now)
    alike = sum(1 for _ in takewhile(bool, map(str.__eq__, old, new)))
    start = max(0, alike - _EXCERPT // 2)
    old, new = (
        "..." * bool(start)
        + text[start : start + _EXCERPT]
        + "..." * (len(text) > start + _EXCERPT)
        for text in (old, new)
    )
    return f"{what} was {old} and is now {new}"
