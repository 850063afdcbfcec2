"""Rotary position embeddings (Su et al., 2021), with the ways of stretching them to longer contexts."""

import math
from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from ultra_infer.base.settings import StrictModel
from ultra_infer.ir.tensor import Array


class Rope(StrictModel):
    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat = 10000.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: Literal[1] = 1
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True


def tables(rope: Rope, head_size: int, context: int) -> tuple[Array, Array]:
    """The cosines and sines, [context, head_size / 2]. Dynamic scaling starts only past the context, so it is none."""
    speeds = rope.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    trained, gain = rope.original_max_position_embeddings or context, 1.0
    slowed: Array | float = 0.0  # For each frequency, how far it goes from its own speed to that over `factor`.
    if rope.rope_type == "linear":
        slowed = 1.0
    elif rope.rope_type == "llama3":
        turns = trained * speeds / (2 * math.pi)
        slowed = 1 - ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clip(0, 1)
    elif rope.rope_type == "yarn":
        low, high = (
            head_size * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(rope.rope_theta))
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        low, high = (math.floor(low), math.ceil(high)) if rope.truncate else (low, high)
        low, high = max(low, 0), min(high, head_size - 1)
        slowed = ((np.arange(head_size // 2) - low) / (high - low or 0.001)).clip(0, 1)
        gain = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
    speeds = speeds * (1 - slowed + slowed / rope.factor)
    angles = np.outer(np.arange(context, dtype=np.float32), speeds.astype(np.float32))  # As the models were trained.
    return np.cos(angles) * np.float32(gain), np.sin(angles) * np.float32(gain)
