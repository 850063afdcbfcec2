"""The DDPM, DDIM and Euler schedulers, as diffusers configures them.

A scheduler chooses the timesteps at which the denoiser runs, and makes the next sample from each of its outputs.

A sample here always has unit variance, which is how the denoiser takes it. It is the mixture
`sqrt(signal) * image + sqrt(1 - signal) * noise`, where `signal` is what the papers call alpha bar.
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

SchedulerKind: TypeAlias = Literal["ddpm", "ddim", "euler"]
KINDS: dict[str, SchedulerKind] = {"DDPMScheduler": "ddpm", "DDIMScheduler": "ddim", "EulerDiscreteScheduler": "euler"}
"""The supported schedulers, by the name of their class in diffusers."""

_Spacing: TypeAlias = Literal["leading", "linspace", "trailing"]
_DEFAULT_SPACINGS: dict[SchedulerKind, _Spacing] = {"ddpm": "leading", "ddim": "leading", "euler": "linspace"}

# The constants of the cosine schedule (Nichol and Dhariwal, 2021).
_COSINE_OFFSET = 0.008
_COSINE_MAX_BETA = 0.999


class SchedulerConfig(StrictModel):
    """The settings in a scheduler_config.json, with the names and meanings that diffusers gives them."""

    num_train_timesteps: int = Field(1000, ge=1, le=100_000)
    beta_start: PositiveFloat = 0.0001
    beta_end: PositiveFloat = 0.02
    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2"] = "linear"
    trained_betas: list[float] | None = None
    prediction_type: Literal["epsilon", "v_prediction", "sample"] = "epsilon"
    timestep_spacing: _Spacing | None = None
    steps_offset: int = 0
    clip_sample: bool = True
    clip_sample_range: PositiveFloat = 1.0
    set_alpha_to_one: bool = True
    variance_type: Literal["fixed_small", "fixed_small_log", "fixed_large"] = "fixed_small"

    # Only one value of each of these is supported, so a file with another is refused.
    thresholding: Literal[False] = False
    rescale_betas_zero_snr: Literal[False] = False
    use_karras_sigmas: Literal[False] = False
    use_exponential_sigmas: Literal[False] = False
    use_beta_sigmas: Literal[False] = False
    interpolation_type: Literal["linear"] = "linear"
    timestep_type: Literal["discrete"] = "discrete"
    final_sigmas_type: Literal["zero"] = "zero"

    # These are ignored. They belong to the features above that are off, or to another scheduler.
    dynamic_thresholding_ratio: Any = None
    sample_max_value: Any = None
    sigma_min: Any = None
    sigma_max: Any = None
    skip_prk_steps: Any = None


@dataclass(frozen=True)
class NoiseLevel:
    """One step of a schedule."""

    timestep: float
    """What the denoiser is told."""
    signal: float
    """The share of the sample's variance that is image, before this step."""
    next_signal: float
    """That share after this step."""


class Schedule:
    """The noise levels of one run of `steps` steps, and the arithmetic that takes a sample from each to the next."""

    def __init__(self, kind: SchedulerKind, config: SchedulerConfig, steps: int) -> None:
        self._kind = kind
        self._config = config
        spacing = config.timestep_spacing or _DEFAULT_SPACINGS[kind]
        _check_steps(config, spacing, steps)

        self.levels = _noise_levels(kind, config, _timesteps(config, spacing, steps))
        """The steps in order, from the noisiest."""
        self.initial_noise_scale = 1.0
        """The factor by which the initial noise is multiplied."""
        if kind == "euler" and spacing != "leading":
            self.initial_noise_scale = math.sqrt(1 - self.levels[0].signal)

    def step(self, level: NoiseLevel, sample: Array, output: Array, noise: Callable[[], Array]) -> Array:
        """Return the next sample, given the denoiser's output for this one. Only DDPM calls `noise`, for new noise."""
        image, predicted_noise = self._split_sample(level, sample, output)
        if self._config.clip_sample and self._kind != "euler":
            image = image.clip(-self._config.clip_sample_range, self._config.clip_sample_range)
        if self._kind == "ddpm":
            return self._ddpm_step(level, sample, image, noise)
        # This is DDIM's step. At unit variance, Euler's is the same.
        return math.sqrt(level.next_signal) * image + math.sqrt(1 - level.next_signal) * predicted_noise

    def _split_sample(self, level: NoiseLevel, sample: Array, output: Array) -> tuple[Array, Array]:
        """Return the clean image and the noise that the sample is mixed from, according to the denoiser."""
        image_weight = math.sqrt(level.signal)
        noise_weight = math.sqrt(1 - level.signal)
        if self._config.prediction_type == "epsilon":
            image = (sample - noise_weight * output) / image_weight
            noise = output
        elif self._config.prediction_type == "v_prediction":
            image = image_weight * sample - noise_weight * output
            noise = image_weight * output + noise_weight * sample
        else:
            image = output
            noise = (sample - image_weight * output) / noise_weight
        return image, noise

    def _ddpm_step(self, level: NoiseLevel, sample: Array, image: Array, noise: Callable[[], Array]) -> Array:
        """Draw the next sample from its distribution given this sample and the clean image (Ho et al., 2020)."""
        beta = 1 - level.signal / level.next_signal
        image_weight = math.sqrt(level.next_signal) * beta
        sample_weight = math.sqrt(1 - beta) * (1 - level.next_signal)
        mean = (image_weight * image + sample_weight * sample) / (1 - level.signal)
        if level.timestep <= 0:
            return mean

        if self._config.variance_type == "fixed_large":
            variance = beta
        else:
            variance = beta * (1 - level.next_signal) / (1 - level.signal)
        return mean + math.sqrt(variance) * noise()


def _check_steps(config: SchedulerConfig, spacing: _Spacing, steps: int) -> None:
    max_steps = config.num_train_timesteps
    if spacing == "leading":
        max_steps -= config.steps_offset
    is_integer = isinstance(steps, int | np.integer) and not isinstance(steps, bool)
    if not is_integer or not 1 <= steps <= max_steps:
        raise InputError(f"steps must be a whole number from 1 to {max_steps}, got {steps!r:.40}")


def _timesteps(config: SchedulerConfig, spacing: _Spacing, steps: int) -> Array:
    """Return `steps` timesteps within the range of training, from the noisiest. They need not be whole numbers."""
    train_steps = config.num_train_timesteps
    if spacing == "linspace":
        return np.linspace(0, train_steps - 1, steps)[::-1]
    if spacing == "leading":
        return np.arange(steps)[::-1] * (train_steps // steps) + config.steps_offset
    return np.round(np.arange(train_steps, 0, -train_steps / steps))[:steps] - 1


def _noise_levels(kind: SchedulerKind, config: SchedulerConfig, timesteps: Array) -> list[NoiseLevel]:
    """Return each timestep with the signal that a sample has before and after it."""
    train_steps = config.num_train_timesteps
    trained_signals = np.cumprod(1 - _betas(config).astype(np.float32)).astype(np.float64)
    if kind == "euler":
        # Euler may stop between two training steps. It interpolates sigma, the ratio of noise to image.
        trained_sigmas = np.sqrt(1 / trained_signals - 1)
        sigmas = np.interp(timesteps, np.arange(train_steps), trained_sigmas)
        signals = 1 / (1 + sigmas**2)
    else:
        timesteps = timesteps.round().astype(int)
        signals = trained_signals[timesteps]

    if kind == "ddim":
        # DDIM steps back by a fixed amount, whatever the spacing.
        next_timesteps = timesteps - train_steps // len(timesteps)
        final_signal = 1 if config.set_alpha_to_one else trained_signals[0]
        next_signals = np.where(next_timesteps < 0, final_signal, trained_signals[next_timesteps])
    else:
        next_signals = np.append(signals[1:], 1)

    rows = zip(timesteps.tolist(), signals.tolist(), next_signals.tolist(), strict=True)
    return [NoiseLevel(timestep, signal, next_signal) for timestep, signal, next_signal in rows]


def _betas(config: SchedulerConfig) -> Array:
    """Return the variance of the noise that each step of training added."""
    train_steps = config.num_train_timesteps
    if config.trained_betas:
        return np.array(config.trained_betas)
    if config.beta_schedule == "squaredcos_cap_v2":
        progress = np.arange(train_steps + 1) / train_steps
        signals = np.cos((progress + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * np.pi / 2) ** 2
        return np.asarray(np.minimum(1 - signals[1:] / signals[:-1], _COSINE_MAX_BETA))
    if config.beta_schedule == "scaled_linear":
        return np.linspace(config.beta_start**0.5, config.beta_end**0.5, train_steps) ** 2
    return np.linspace(config.beta_start, config.beta_end, train_steps)
