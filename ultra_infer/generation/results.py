"""The result of a generation, and its statistics."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class GpuMemory:
    """The bytes in use on the device, by all processes."""

    before_load: int | None
    after_load: int
    peak: int
    """The most that was seen after loading or at the end of any generation."""


@dataclass(frozen=True)
class Stats:
    """The token counts, times and memory use of one generation."""

    prompt_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens the KV cache held already."""
    generated_tokens: int
    load_seconds: float
    """How long the decoder took to load, whether or not that was for this generation."""
    first_token_seconds: float
    """The time to the first token, without loading."""
    prefill_tokens_per_second: float
    """The prompt's tokens that were not cached, over the time to the first token."""
    decode_tokens_per_second: float
    """The rate after the first token, without the time that the caller takes between tokens."""
    sampling_seconds: float
    """The time spent on sampling on the host."""
    rss_bytes: int
    """The resident memory of the process at the end."""
    gpu: GpuMemory | None
    """None if the backend does not report a device's memory."""


@dataclass(frozen=True)
class Generation:
    """A language model's answer."""

    text: str
    tokens: list[int]
    """The ids of the generated tokens, without the end-of-sequence token."""
    finish_reason: FinishReason
    """`stop` for an end-of-sequence token, a stop string or a complete schema, and `length` for a token limit."""
    stats: Stats

    def to_dict(self) -> dict[str, Any]:
        """Return all fields as plain values, ready for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        return self.text
