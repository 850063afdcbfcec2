"""A deployment's `serve` key."""

from pydantic import Field

from ultra_infer.base.settings import StrictModel


class ServeSettings(StrictModel):
    max_wait_ms: float = Field(5, ge=0, le=10_000)
    """How long a request may wait for others to share its batch."""
    max_queue: int = Field(256, ge=1, le=100_000)
    """How many requests may wait. Any more are refused."""
    max_body_bytes: int = Field(2**26, ge=1, le=2**32)
    """The largest request body, after any decompression."""
    max_tensor_bytes: int = Field(2**26, ge=1, le=2**32)
    """The most memory that the input tensors of one request may take together."""
    max_pages: int = Field(100, ge=1, le=10_000)
    """The most pages of a document in one request."""
    max_document_pixels: int = Field(500_000_000, ge=1, le=2**40)
    """The most pixels that those pages may have together."""
    concurrency: int = Field(1, ge=1, le=64)
    """How many batches run at once. A language model runs batch_size generations at once instead."""
    timeout_s: float = Field(600, gt=0, le=86_400)
    """How long a request may run without progress, such as a token or a page, before its worker is restarted."""
