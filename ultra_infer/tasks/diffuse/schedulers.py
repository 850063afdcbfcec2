"""From a noisy sample and the denoiser's answer to the next sample: DDPM, DDIM and Euler, as diffusers configures them.

A sample here always has unit variance, which is how the denoiser takes it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from pydantic import Field, PositiveFloat

from ultra_infer.base.errors import InputError
from ultra_infer.base.settings import StrictModel
from ultra_infer.ir.tensor import Array

Kind: TypeAlias = Literal["ddpm", "ddim", "euler"]
KINDS: dict[str, Kind] = {"DDPMScheduler": "ddpm", "DDIMScheduler": "ddim", "EulerDiscreteScheduler": "euler"}


class SchedulerConfig(StrictModel):
    num_train_timesteps: int = Field(1000, ge=1, le=100_000)
    beta_start: PositiveFloat = 0.0001
    beta_end: PositiveFloat = 0.02
    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2"] = "linear"
    trained_betas: list[float] | None = None
    prediction_type: Literal["epsilon", "v_prediction", "sample"] = "epsilon"
    timestep_spacing: Literal["leading", "linspace", "trailing"] | None = None
    steps_offset: int = 0
    clip_sample: bool = True
    clip_sample_range: PositiveFloat = 1.0
    set_alpha_to_one: bool = True
    variance_type: Literal["fixed_small", "fixed_small_log", "fixed_large"] = "fixed_small"
    thresholding: Literal[False] = False
    rescale_betas_zero_snr: Literal[False] = False
    use_karras_sigmas: Literal[False] = False
    use_exponential_sigmas: Literal[False] = False
    use_beta_sigmas: Literal[False] = False
    interpolation_type: Literal["linear"] = "linear"
    timestep_type: Literal["discrete"] = "discrete"
    final_sigmas_type: Literal["zero"] = "zero"
    # These belong to the settings above that are off, or to another scheduler.
    dynamic_thresholding_ratio: Any = None
    sample_max_value: Any = None
    sigma_min: Any = None
    sigma_max: Any = None
    skip_prk_steps: Any = None

    def signal(self) -> Array:
        """The share of a sample's variance that is picture, at each training step."""
        count = self.num_train_timesteps
        if self.trained_betas:
            betas = np.array(self.trained_betas)
        elif self.beta_schedule == "squaredcos_cap_v2":
            left = np.cos((np.arange(count + 1) / count + 0.008) / 1.008 * np.pi / 2) ** 2
            betas = np.minimum(1 - left[1:] / left[:-1], 0.999)
        else:
            power = 2 if self.beta_schedule == "scaled_linear" else 1
            betas = np.linspace(self.beta_start ** (1 / power), self.beta_end ** (1 / power), count) ** power
        return np.cumprod(1 - betas.astype(np.float32)).astype(np.float64)


@dataclass(frozen=True)
class Level:
    timestep: float
    signal: float
    next_signal: float


class Schedule:
    def __init__(self, kind: Kind, config: SchedulerConfig, steps: int) -> None:
        count, self._kind, self._config = config.num_train_timesteps, kind, config
        spacing = config.timestep_spacing or ("linspace" if kind == "euler" else "leading")
        most = count - (config.steps_offset if spacing == "leading" else 0)
        if isinstance(steps, bool) or not isinstance(steps, int | np.integer) or not 1 <= steps <= most:
            raise InputError(f"steps must be a whole number from 1 to {most}, got {steps!r:.40}")
        times = {
            "linspace": np.linspace(0, count - 1, steps)[::-1],
            "leading": np.arange(steps)[::-1] * (count // steps) + config.steps_offset,
            "trailing": np.round(np.arange(count, 0, -count / steps))[:steps] - 1,
        }[spacing]
        trained = config.signal()
        if kind == "euler":
            signal = 1 / (1 + np.interp(times, np.arange(count), np.sqrt(1 / trained - 1)) ** 2)
        else:
            signal = trained[times := times.round().astype(int)]
        following = np.append(signal[1:], 1)
        if kind == "ddim":  # It steps back by a fixed amount, whatever the spacing.
            earlier = times - count // steps
            following = np.where(earlier < 0, 1 if config.set_alpha_to_one else trained[0], trained[earlier])
        self.levels = [
            Level(*values) for values in zip(times.tolist(), signal.tolist(), following.tolist(), strict=True)
        ]
        self.start = math.sqrt(1 - signal[0]) if kind == "euler" and spacing != "leading" else 1.0
        """What the first noise is multiplied by."""

    def step(self, level: Level, sample: Array, answer: Array, noise: Callable[[], Array]) -> Array:
        config, now, then = self._config, level.signal, level.next_signal
        picture_share, noise_share = math.sqrt(now), math.sqrt(1 - now)
        if config.prediction_type == "epsilon":
            picture, seen = (sample - noise_share * answer) / picture_share, answer
        elif config.prediction_type == "v_prediction":
            picture, seen = picture_share * sample - noise_share * answer, picture_share * answer + noise_share * sample
        else:
            picture, seen = answer, (sample - picture_share * answer) / noise_share
        if config.clip_sample and self._kind != "euler":
            picture = picture.clip(-config.clip_sample_range, config.clip_sample_range)
        if self._kind != "ddpm":  # At unit variance, Euler's step is DDIM's.
            return math.sqrt(then) * picture + math.sqrt(1 - then) * seen
        beta = 1 - now / then
        mean = (math.sqrt(then) * beta * picture + math.sqrt(1 - beta) * (1 - then) * sample) / (1 - now)
        variance = beta if config.variance_type == "fixed_large" else beta * (1 - then) / (1 - now)
        return mean + math.sqrt(variance) * noise() if level.timestep > 0 else mean
