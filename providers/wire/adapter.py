"""What the three adapters share: their settings, their price, and sending one request."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import aclosing
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from haltwise.budgets.errors import UsageError
from haltwise.budgets.price import Price
from haltwise.providers.deltas import OnDelta
from haltwise.providers.errors import LLMError, unsendable
from haltwise.providers.families import family_of
from haltwise.providers.http.credentials import (
    ApiKey,
    checked_headers,
    checked_key,
    key_from,
    key_in_environment,
    without_secrets,
)
from haltwise.providers.http.endpoint import Endpoint, locate, parse_url
from haltwise.providers.http.failures import in_one_line
from haltwise.providers.http.transport import pool_for
from haltwise.providers.http.vendors import VENDORS, vendor_named
from haltwise.providers.llm import LLMRequest, LLMResponse
from haltwise.providers.wire.billing import CACHE_WRITE, BilledAdapter
from haltwise.providers.wire.extra_body import rejected_field
from haltwise.providers.wire.reading import read_count, read_reply
from haltwise.providers.wire.writer import Writer

if TYPE_CHECKING:
    import httpx2

MAX_SILENCE = 600.0
"""Seconds that a server may send nothing, unless `LLMConfig.timeout` is longer."""

_COUNT_MARGIN = 50
"""One token in this many is added to a provider's count, which Anthropic calls an estimate."""

_DERIVED = ("price", "_endpoint", "_writer", "_responses_writer", "_tier_price", "_last_headers")
"""What an adapter works out from its settings, its environment and its replies."""


class HTTPAdapter(BilledAdapter):
    """A model behind one of the three HTTP protocols. A subclass names the protocol's `Writer`."""

    _writer_type: ClassVar[type[Writer]]
    _default_vendor: ClassVar[str] = "openai"
    _last_headers: tuple[str | None, dict[str, str]] = (None, {})

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        headers: Mapping[str, str] | None = None,
        price: Price | None = None,
        http_client: httpx2.AsyncClient | None = None,
        vendor: str | None = None,
    ) -> None:
        """Name a model and its server. The environment is read at first use, not here.

        Args:
            base_url: As the vendor's own SDK takes it.
            api_key: The key, or a function that is called for each request. By default the
                vendor's variable, if `base_url` is that vendor's.
            headers: Sent with every request, in place of the adapter's own of the same name.
            price: By default the one that genai-prices lists for this model and host.
            http_client: Used for every request, and never closed.
            vendor: The service, such as "vllm", where `base_url` does not tell it.
        """
        if not isinstance(model, str) or not model.strip():
            raise UsageError(f"{type(self).__name__} needs a model's name, not {model!r}.")
        for name, value, kind in (
            ("base_url", base_url, str),
            ("api_key", None if callable(api_key) else api_key, str),
            ("price", price, Price),
            ("vendor", vendor, str),
        ):
            if value is not None and not isinstance(value, kind):
                raise UsageError(f"{name} takes a {kind.__name__}, not a {type(value).__name__}.")
        if http_client is not None and not hasattr(http_client, "aclose"):
            raise UsageError("http_client takes an httpx2.AsyncClient.")
        if base_url is not None:
            parse_url(base_url)
        self.model = model
        self._base_url = base_url
        self._api_key = api_key
        self._extra_headers = checked_headers(headers)
        self._price = price
        self._client = http_client
        self._vendor_name = vendor_named(vendor).name if vendor else None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    def __getstate__(self) -> dict[str, Any]:
        """The settings alone, so that another process reads its own environment and prices."""
        if self._client is not None:
            raise UsageError(
                f"{self!r} cannot be pickled, because its http_client holds open connections. "
                "Use headers= and api_key= in its place, or make the adapter in each process."
            )
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    @property
    def name(self) -> str:
        return self.model

    @property
    def provider(self) -> str:
        return self._endpoint.vendor.name if self.url else super().provider

    @property
    def url(self) -> str | None:
        try:
            return self._endpoint.url
        except UsageError:
            return None  # A definition can be checked where its address is not set.

    # The bill.

    @cached_property
    def price(self) -> Price | None:
        return super().price

    def _cache_writes(self) -> Decimal | None:
        return CACHE_WRITE if family_of(self.model).writes_cache else None

    def output_limit(self, request: LLMRequest) -> int:
        return self._writer.output_limit(request) if self.url else super().output_limit(request)

    def can_count(self, request: LLMRequest) -> bool:
        writer = self._writer_for(request) if self.url else None
        return writer is not None and writer.vendor.counts == writer.protocol

    async def acount_tokens(self, request: LLMRequest) -> int | None:
        writer = self._writer_for(request)
        url = urlsplit(writer.endpoint.url)
        url = url._replace(path=url.path + writer.count_path)
        try:
            headers, body = await self._headers(writer), writer.write(request, False, to_count=True)
            pool = await pool_for(writer.endpoint, self._client)
            response = await pool.post(url.geturl(), headers, body[0], MAX_SILENCE)
            async with aclosing(response):
                count = await read_count(response)
        except LLMError:
            return None
        return count and count + count // _COUNT_MARGIN

    # Sending.

    def _locate(self, path: str) -> Endpoint:
        named = VENDORS[self._vendor_name] if self._vendor_name else None
        return locate(VENDORS[self._default_vendor], named, self._base_url, path)

    @cached_property
    def _endpoint(self) -> Endpoint:
        return self._locate(self._writer_type.path)

    @cached_property
    def _writer(self) -> Writer:
        return self._writer_type(self.model, self._endpoint)

    def _writer_for(self, request: LLMRequest) -> Writer:
        return self._writer

    async def _ask(self, request: LLMRequest, on_delta: OnDelta | None) -> LLMResponse:
        try:
            writer = self._writer_for(request)
        except UsageError as error:
            raise unsendable(f"{self.name}: {error}") from None
        reply, config = None, request.config
        headers: dict[str, str] = {}
        try:
            headers = await self._headers(writer)
            body, origin, output_tool = writer.write(request, on_delta is not None)
            pool = await pool_for(writer.endpoint, self._client)
            silence = max(MAX_SILENCE, config.timeout or 0)
            response = await pool.post(writer.endpoint.url, headers, body, silence)
            del body  # A long history need not stay in memory twice while the model answers.
            try:
                reply = writer.reply_type(request, writer.vendor, on_delta is not None)
                answer = await read_reply(response, reply, on_delta, origin, output_tool)
            finally:
                await response.aclose()
        except LLMError as error:
            if error.usage and reply:
                error.note_usage(self._costed(error.usage, reply.tier, config))
            words = in_one_line(without_secrets(str(error), headers))
            if error.status and (field := rejected_field(error, config.extra_body)):
                error.blame_setting(field)
                words += f" (Check {field!r} in extra_body.)"
            error.reword(f"{self.name} at {writer.endpoint.host}: {words}")
            raise
        return self._with_cost(answer, reply.tier, config)

    async def _headers(self, writer: Writer) -> dict[str, str]:
        """Those of the last request, unless the key has changed."""
        key, endpoint = self._api_key, writer.endpoint
        if key is None:
            key = key_in_environment(endpoint.key_env)
        elif not isinstance(key, str):
            key = await key_from(key)
        last_key, headers = self._last_headers
        if key != last_key:
            sent = checked_key(key)
            if not sent and endpoint.needs_key and not self._signed_in(endpoint):
                problem = f"it needs an API key. Set {endpoint.key_env[0]} or pass api_key."
                raise LLMError(problem, kind="auth")
            headers = writer.headers(sent, callable(self._api_key)) | self._extra_headers
            self._last_headers = key, headers
        return headers

    def _signed_in(self, endpoint: Endpoint) -> bool:
        """Whether the user's own headers or client carry the credentials."""
        client = self._client
        given = {*self._extra_headers, *(client.headers if client else ())}
        return bool(
            (client and client.auth) or given & {"authorization", endpoint.vendor.key_header}
        )
