"""Who may use the server: its API key, the web pages that may call it, and whether models may be changed."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from ultra_infer.base.errors import ConfigError
from ultra_infer.serving.errors import RequestError

_ANY_ORIGIN = "*"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class AccessPolicy:
    """The rules of one server."""

    api_key: str | None = None
    cors_origins: tuple[str, ...] = ()
    is_on_loopback: bool = False
    allows_model_control: bool = False

    def check_api_key(self, authorization: str) -> None:
        """Raise a 401 if the server has an API key, and this Authorization header does not carry it."""
        if self.api_key is None:
            return
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self.api_key.encode()):
            message = "the API key is missing or wrong. Send 'Authorization: Bearer KEY'."
            raise RequestError(401, message, "invalid_api_key")

    def check_origin(self, origin: str | None) -> None:
        """Raise a 403 for another site's page, where only the loopback address protects the server.

        A browser lets any page post to this machine, and names that page's site in the header Origin.
        """
        if origin is None or self.api_key is not None or not self.is_on_loopback:
            return
        if origin in self.cors_origins or _ANY_ORIGIN in self.cors_origins or _is_local_origin(origin):
            return
        message = f"pages from {origin!r:.200} may not use this server. Allow them with --cors, or set an API key."
        raise RequestError(403, message, "origin_not_allowed")

    def check_model_control(self) -> None:
        """Raise a 403 unless clients may list, load and unload the models."""
        if not self.allows_model_control:
            message = "the repository routes are switched off. Start the server with --model-control."
            raise RequestError(403, message, "model_control_off")


def parse_origin(text: str) -> str:
    """Return a value of --cors as a browser would write it."""
    origin = text.strip().lower().removesuffix("/")
    scheme, _, host = origin.partition("://")
    if origin != _ANY_ORIGIN and (not scheme or not host or any(mark in host for mark in "/?#*, ")):
        raise ConfigError(f"--cors takes one origin, such as https://app.example.com, or *; got {text!r}")
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))


def is_loopback(host: str) -> bool:
    """Tell whether a name or an address can only be this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        name = host.lower()
        return name == "localhost" or name.endswith(".localhost")


def _is_local_origin(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False
