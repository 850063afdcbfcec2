"""Checking the size of a request's body, and decompressing it within that limit."""

import zlib

from ultra_infer.serving.errors import RequestError

BODY_TIMEOUT_SECONDS = 30
"""The longest pause within a body."""
SLOWEST_BYTES_PER_SECOND = 4096

_MAX_COUNT_DIGITS = 29
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
"""With these window bits, zlib tells the two formats apart by their header."""


def parse_byte_count(text: str, header: str) -> int:
    """Return the count of bytes that a header's text states. `header` is its name, for the error."""
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_COUNT_DIGITS):
        raise RequestError(400, f"{header} must be a count of bytes, got {text!r:.60}")
    return int(text)


def check_body_size(size: int, limit: int) -> None:
    """Raise a 413 if a body of this size is over the limit."""
    if size > limit:
        message = f"the body is larger than the limit of {limit:,} bytes (serve.max_body_bytes)"
        raise RequestError(413, message, "too_large")


def decompress_body(body: bytes, encoding: str, limit: int) -> bytes:
    """Undo a body's Content-Encoding. The work stops one byte past `limit`, so a small body cannot fill the memory."""
    if encoding not in ("gzip", "deflate"):
        raise RequestError(415, f"Content-Encoding must be gzip or deflate, got {encoding!r:.60}")

    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        decompressed = decompressor.decompress(body, limit + 1)
    except zlib.error as error:
        raise RequestError(400, f"the body is not valid {encoding}: {error}") from None

    check_body_size(len(decompressed), limit)
    if not decompressor.eof or decompressor.unused_data:
        raise RequestError(400, f"the body is not one whole {encoding} stream")
    return decompressed
