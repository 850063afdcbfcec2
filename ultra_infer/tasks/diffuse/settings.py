"""The settings of a diffusion deployment: its graphs' roles, its options, and what the model's own configs say."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from ultra_infer.base.errors import ModelError
from ultra_infer.base.settings import SettingError
from ultra_infer.media.tokenizer import Tokenizer
from ultra_infer.sources import diffusers, huggingface
from ultra_infer.tasks.diffuse.schedulers import KINDS, SchedulerConfig, SchedulerKind
from ultra_infer.tasks.options import Options
from ultra_infer.tasks.plan import Plan

TEXT_ENCODER = "text_encoder"
DENOISER = "denoiser"
DECODER = "decoder"

_Side = Annotated[int, Field(ge=1, le=4096)]


class DiffuseOptions(Options):
    """The `options` of a diffusion model."""

    scheduler: SchedulerKind | None = None
    """The default is the model's own."""
    steps: PositiveInt = 50
    seed: int | None = None
    """Without a seed, each picture is different."""
    guidance: float = 7.5
    """The scale of classifier-free guidance. 1 or less turns it off, which halves the work."""
    negative_prompt: str = ""
    """What guidance steers away from."""
    size: tuple[_Side, _Side] | None = None
    """The picture's height and width. The default is the model's own."""


@dataclass(frozen=True)
class TextConditioning:
    """How a prompt becomes the text encoder's input."""

    tokenizer: Tokenizer
    prompt_tokens: int
    """Every prompt is padded or truncated to this length, unless the graph fixes another."""
    pad_token_id: int


@dataclass(frozen=True)
class LatentSpace:
    """How the samples of a model with a decoder relate to its pictures."""

    vae_scale: int
    """How many pixels along a side one value of a sample stands for."""
    scaling_factor: float
    """A sample is divided by this before it is decoded."""


@dataclass(frozen=True)
class DiffusionModel:
    """What a pipeline's configs say about the graphs that a deployment has."""

    scheduler: SchedulerKind
    scheduler_config: SchedulerConfig
    sample_size: tuple[int, int] | None
    """The height and width of the samples that the denoiser was trained on."""
    text: TextConditioning | None
    """This is None without a text encoder."""
    latents: LatentSpace | None
    """This is None without a decoder."""


def describe_model(plan: Plan, options: DiffuseOptions) -> DiffusionModel:
    """Read the configs in the pipeline's folder."""
    config = diffusers.read_config(plan.folder) if plan.folder else None
    if config is None or not config.scheduler:
        raise ModelError(f"there is no {diffusers.SCHEDULER_FILE}. Set `model` to the pipeline's folder.")

    return DiffusionModel(
        scheduler=options.scheduler or _scheduler_named_in(config.scheduler),
        scheduler_config=_scheduler_config(plan, config.scheduler),
        sample_size=config.sample_size,
        text=_text_conditioning(plan, config) if plan.has_role(TEXT_ENCODER) else None,
        latents=LatentSpace(config.vae_scale, config.scaling_factor) if plan.has_role(DECODER) else None,
    )


def _scheduler_named_in(values: dict[str, Any]) -> SchedulerKind:
    """Return the model's own scheduler. If that is not implemented, a SettingError asks the user to choose one."""
    class_name = values.get("_class_name", "")
    if class_name not in KINDS:
        raise SettingError(
            ("options", "scheduler"),
            f"the model's own {class_name or None} is not implemented. Choose from: {', '.join(KINDS.values())}.",
        )
    return KINDS[class_name]


def _scheduler_config(plan: Plan, values: dict[str, Any]) -> SchedulerConfig:
    if plan.has_role(DECODER) and plan.has_role(TEXT_ENCODER):
        # Latents have no fixed range, and diffusers overrules old configs in the same way.
        values = values | {"clip_sample": False, "steps_offset": 1}
    return huggingface.parse_config(SchedulerConfig, values, "the scheduler's config")


def _text_conditioning(plan: Plan, config: diffusers.PipelineConfig) -> TextConditioning:
    tokenizer = Tokenizer(plan.tokenizer_folder(), diffusers.TOKENIZER_FILE)
    return TextConditioning(tokenizer, config.prompt_tokens, pad_token_id=tokenizer.id_of(config.pad_token) or 0)
