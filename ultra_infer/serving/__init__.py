"""The HTTP server. docs/serving.md describes its routes."""

from ultra_infer.base.errors import ConfigError

API_KEY_VARIABLE = "ULTRA_INFER_API_KEY"


def checked_key(key: str | None) -> str | None:
    """An empty key is most likely a secret that failed to arrive, and must not leave the server open."""
    if key is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise ConfigError(f"the API key (--api-key or {API_KEY_VARIABLE}) is empty, or is not printable ASCII")
    return key and key.strip()
