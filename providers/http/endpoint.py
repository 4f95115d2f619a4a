"""Which server an adapter talks to, and which keys may be sent there."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from haltwise.budgets.errors import UsageError
from haltwise.providers.http.vendors import COMPATIBLE, VENDORS, Vendor

_PORTS = {"http": 80, "https": 443}
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}
_OLLAMA_PORT = 11434


class Server(NamedTuple):
    """What connections lead to. If `direct`, it is on this machine, out of a proxy's reach."""

    scheme: str
    host: str
    direct: bool


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Endpoint:
    """An address at a server, and the keys for it.

    Attributes:
        url: Where requests go. Its path or query may hold a secret, so errors name the host.
        key_env: The variables whose key is meant for this server.
        needs_key: It is a hosted service, which refuses a request that has no key.
    """

    vendor: Vendor
    url: str
    server: Server
    key_env: tuple[str, ...]
    needs_key: bool

    @property
    def host(self) -> str:
        return self.server.host


def parse_url(url: str, source: str = "base_url") -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in _PORTS and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in parts.netloc:
        raise UsageError(f"{source} must be a URL such as 'https://example.com/v1'.").at(source)
    if "@" in parts.netloc:
        raise UsageError(f"{source} may not hold a user or password. Use api_key or http_client.")
    return parts


def locate(default: Vendor, named: Vendor | None, base_url: str | None, path: str) -> Endpoint:
    """The endpoint at `base_url`, or else where the environment or the table puts the vendor."""
    home = named or default
    base = parse_url(base_url) if base_url else _configured(home)
    if base is None:
        raise UsageError(f"{home.name} has no fixed address. Set {home.url_env} or pass base_url.")
    owner = next((vendor for vendor in VENDORS.values() if _owns(vendor, base)), None)
    guess = VENDORS["ollama"] if base.port == _OLLAMA_PORT else COMPATIBLE
    # Anything may listen on a local server's usual port.
    vendor = named or (owner if owner and owner.needs_key else guess)
    # A key from the environment goes only to its vendor's host, or to the address beside it.
    key_env = vendor.key_env if vendor is owner else ()
    if not base_url or _origin(base) == _origin(_configured(home)):
        key_env = tuple(dict.fromkeys((*key_env, *home.key_env)))
    prefix = base.path.rstrip("/")
    if not prefix and vendor.url_env and not path.startswith("/v1/"):
        prefix = vendor.path
    direct = base.hostname in _LOOPBACK and vendor is not COMPATIBLE and not vendor.needs_key
    return Endpoint(
        vendor,
        base._replace(path=prefix + path, fragment="").geturl(),
        Server(base.scheme, base.netloc.lower(), direct),
        key_env,
        needs_key=vendor is owner and vendor.needs_key,
    )


def _configured(vendor: Vendor) -> SplitResult | None:
    if vendor.url_env and (url := os.environ.get(vendor.url_env)):
        return parse_url(url, vendor.url_env)
    return urlsplit(vendor.base_url) if vendor.base_url else None


def _origin(url: SplitResult | None) -> object:
    return url and (url.scheme, url.hostname, url.port or _PORTS[url.scheme])


def _owns(vendor: Vendor, url: SplitResult) -> bool:
    if vendor.base_url and _origin(url) == _origin(urlsplit(vendor.base_url)):
        return True
    return url.scheme == "https" and (url.hostname or "").endswith(vendor.domains)
