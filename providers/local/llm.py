"""`LocalLLM`: a real model on this machine, with no key to get and nothing to compile."""

from __future__ import annotations

import os
from dataclasses import replace

from haltwise.budgets.config import require_count
from haltwise.budgets.price import Price
from haltwise.providers.deltas import OnDelta
from haltwise.providers.errors import unsendable
from haltwise.providers.items import Message, UserMessage, plain_text
from haltwise.providers.llm import Adapter, LLMRequest, LLMResponse
from haltwise.providers.local import process
from haltwise.providers.local.forced import complete_forced, needs_forcing
from haltwise.providers.local.markers import without_markers
from haltwise.providers.local.process import LocalServer
from haltwise.providers.local.spec import ServerSpec, parse_source

_FREE = Price(input=0, output=0)


class LocalLLM(Adapter):
    """A model that llama.cpp serves from a child process. It needs the `local` extra.

    Nothing is downloaded or loaded before the first request. Objects that differ at most in
    `max_output_tokens` share one server, which ends with this process.

    Args:
        model: A GGUF file, a safetensors folder, or a hub repository as "owner/name".
            By default, IBM's Granite 4.0 350M.
        file: Picks one of a repository's GGUF files: its name, a part of that such as "Q4_K_M",
            or a glob. "owner/name:Q4_K_M" says the same.
        revision: The repository's branch, tag or commit.
        context_size: Tokens of input and output together.
        max_output_tokens: The cap on a reply where the `LLMConfig` sets none.
        threads: CPU threads. By default llama.cpp chooses.
        cache_dir: Where models are kept. By default, `haltwise` under `HF_HOME`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        file: str | None = None,
        revision: str | None = None,
        context_size: int = 8192,
        max_output_tokens: int = 1024,
        threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        require_count("context_size", context_size, 256, optional=False)
        require_count("max_output_tokens", max_output_tokens, optional=False)
        require_count("threads", threads)
        cache = None if cache_dir is None else os.path.realpath(os.path.expanduser(cache_dir))
        self._spec = ServerSpec(parse_source(model, file, revision), context_size, threads, cache)
        self._max_output_tokens = max_output_tokens

    def __repr__(self) -> str:
        return f"LocalLLM({self._spec.source.name!r})"

    @property
    def name(self) -> str:
        return f"local:{os.path.basename(self._spec.source.name)}"

    @property
    def provider(self) -> str:
        return "llamacpp"

    @property
    def price(self) -> Price:
        return _FREE

    def output_limit(self, request: LLMRequest) -> int:
        return self._max_output_tokens

    async def astart(self) -> LocalServer:
        """Download and load the model now, outside any run's timeouts, and say where it is."""
        return await process.start(self._spec)

    def close(self) -> None:
        """Stop the server, for all who share it, and free its memory. A request starts it again."""
        process.stop(self._spec)

    async def _ask(self, request: LLMRequest, on_delta: OnDelta | None) -> LLMResponse:
        from haltwise.providers.wire.chat import OpenAIChat

        # llama.cpp answers an image with a 500, which would be charged and sent again.
        if not all(map(_is_text, request.messages)):
            raise unsendable(f"{self.name} reads text only. Use another model for images and PDFs.")
        request = replace(request, messages=[*map(without_markers, request.messages)])
        server, request = await self.astart(), self._capped(request)
        # Naming the vendor is also what keeps the environment's proxies out of the way.
        chat = OpenAIChat(
            self.name, base_url=server.base_url, api_key=server.api_key, vendor="llamacpp"
        )
        if needs_forcing(request):
            return await complete_forced(chat, request, on_delta)
        return await (chat.astream(request, on_delta) if on_delta else chat.acomplete(request))

    def _capped(self, request: LLMRequest) -> LLMRequest:
        if request.config.max_output_tokens is not None:
            return request
        # What a budget affords may lower the default, and never raises it.
        cap = min(self._max_output_tokens, request.max_output_tokens or self._max_output_tokens)
        return replace(request, max_output_tokens=cap)


def _is_text(message: Message) -> bool:
    parts = message.parts if isinstance(message, UserMessage) else getattr(message, "media", ())
    return all(plain_text(part) is not None for part in parts)
