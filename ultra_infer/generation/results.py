"""What a generation gives."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class GpuMemory:
    """Bytes in use on the device, by all processes."""

    before_load: int | None
    after_load: int
    peak: int


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that the cache held already."""
    generated_tokens: int
    load_seconds: float
    first_token_seconds: float
    """Without loading."""
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    """After the first token, and without the caller's own time between tokens."""
    sampling_seconds: float
    """On the host."""
    rss_bytes: int
    gpu: GpuMemory | None


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]
    """Without the end marker."""
    finish_reason: FinishReason
    stats: Stats

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return self.text
