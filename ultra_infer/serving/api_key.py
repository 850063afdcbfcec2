"""The key that the server can require of its clients.

The command line imports this module for its help text, so it must not import the server's optional packages.
"""

from ultra_infer.base.errors import ConfigError

API_KEY_VARIABLE = "ULTRA_INFER_API_KEY"


def validate_api_key(key: str | None) -> str | None:
    """Return the key without surrounding whitespace, or None if the server is to require no key.

    An empty key is refused. It is most likely a secret that failed to arrive, and must not leave the server open.
    """
    if key is None:
        return None
    stripped = key.strip()
    if not stripped or not key.isascii() or not stripped.isprintable():
        raise ConfigError(f"the API key (--api-key or {API_KEY_VARIABLE}) is empty, or is not printable ASCII")
    return stripped
