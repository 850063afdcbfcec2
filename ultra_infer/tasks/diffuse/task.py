"""A text encoder, a loop over the denoiser, and a decoder. Only the denoiser is required."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from PIL import Image
from pydantic import Field, PositiveInt

from ultra_infer.base.errors import InferenceError, InputError, ModelError
from ultra_infer.base.progress import progress
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.media.tokenizer import Tokenizer, checked_text
from ultra_infer.models.recipes import DiffusersPipeline
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.sources import diffusers, huggingface
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.conventions import Conventions
from ultra_infer.tasks.diffuse.requests import DiffusionReader
from ultra_infer.tasks.diffuse.schedulers import KINDS, Kind, Schedule, SchedulerConfig
from ultra_infer.tasks.items import Item, ItemReader
from ultra_infer.tasks.options import Options
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.results import PICTURE_SUFFIXES
from ultra_infer.tasks.task import ItemError, Task
from ultra_infer.tasks.tuning import Metric, Tally, Tuning

logger = logging.getLogger(__name__)

TEXT_ENCODER, DENOISER, DECODER = "text_encoder", "denoiser", "decoder"
_Side = Annotated[int, Field(ge=1, le=4096)]


class DiffuseOptions(Options):
    scheduler: Kind | None = None
    """Without it, the model's own."""
    steps: PositiveInt = 50
    seed: int | None = None
    guidance: float = 7.5
    """1 or less leaves guidance out, which halves the work."""
    negative_prompt: str = ""
    size: tuple[_Side, _Side] | None = None
    """The picture's height and width."""


@dataclass(frozen=True)
class DiffusionModel:
    """What the model's configs say."""

    scheduler: Kind
    config: SchedulerConfig
    sample_size: tuple[int, int] | None
    shrink: int = 1
    """A picture's side over a sample's."""
    scaling: float = 1.0
    tokenizer: Tokenizer | None = None
    prompt_length: int = 77
    pad_token: int = 0


def _describe_model(plan: Plan, options: DiffuseOptions) -> DiffusionModel:
    """Gather what the pipeline's configs say about the graphs that the deployment has."""
    config = diffusers.read_config(plan.folder) if plan.folder else None
    if config is None or not config.scheduler:
        raise ModelError(f"there is no {diffusers.SCHEDULER_FILE}. Set `model` to the pipeline's folder.")

    scheduler_class = config.scheduler.get("_class_name", "")
    kind = options.scheduler or KINDS.get(scheduler_class)
    if kind is None:
        raise SettingError(
            ("options", "scheduler"),
            f"the model's own {scheduler_class or None} is not implemented. Choose from: {', '.join(KINDS.values())}.",
        )

    scheduler_values = config.scheduler
    if plan.has_role(DECODER) and plan.has_role(TEXT_ENCODER):
        # Latents have no fixed range, and diffusers overrules old configs in the same way.
        scheduler_values = scheduler_values | {"clip_sample": False, "steps_offset": 1}
    scheduler_config = huggingface.parse_config(SchedulerConfig, scheduler_values, "the scheduler's config")

    model = DiffusionModel(kind, scheduler_config, config.sample_size)
    if plan.has_role(DECODER):
        model = replace(model, shrink=config.vae_scale, scaling=config.scaling_factor)
    if plan.has_role(TEXT_ENCODER):
        tokenizer = Tokenizer(plan.tokenizer_folder(), diffusers.TOKENIZER_FILE)
        pad_token = tokenizer.id_of(config.pad_token) or 0
        model = replace(model, tokenizer=tokenizer, prompt_length=config.prompt_tokens, pad_token=pad_token)
    return model


class DiffuserConventions(Conventions):
    roles = (DENOISER,)
    optional_roles = (TEXT_ENCODER, DECODER)
    export_recipe = DiffusersPipeline()

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return diffusers.is_pipeline(folder)

    def graph_files(self, folder: ModelFolder) -> dict[str, str]:
        if diffusers.UNET_GRAPH not in folder:
            return {}
        files = {
            TEXT_ENCODER: diffusers.TEXT_ENCODER_GRAPH,
            DENOISER: diffusers.UNET_GRAPH,
            DECODER: diffusers.VAE_DECODER_GRAPH,
        }
        return {role: name for role, name in files.items() if name in folder}


def _compare_pixels(got: Array, expected: Array) -> Tally:
    return float(np.abs(got - expected).mean()) / 255, 1


class DiffuserTuning(Tuning):
    metric = Metric(
        description="the mean change of a pixel, out of 1",
        limit=0.01,
        unit="pictures",
        compare=_compare_pixels,
        enough=4,
    )
    batch_size = "unused"

    def answer(self, task: "Diffuser", item: Any, hint: None) -> Array:
        return np.asarray(task.predict(item, seed=0), np.int16)


class Diffuser(Task[str | None, Image.Image]):
    """Makes a picture by denoising, with or without a prompt."""

    task = "diffuse"
    takes = "text"
    gives = "image"
    Options = DiffuseOptions
    output_suffixes = PICTURE_SUFFIXES
    conventions = DiffuserConventions()
    tuning = DiffuserTuning()

    def __init__(self, graphs: GraphSet, pipeline: DiffusionModel, options: DiffuseOptions, decodes: bool) -> None:
        super().__init__(graphs)
        self._pipeline, self._options, self._decodes = pipeline, options, decodes
        self._inputs = [info for info in graphs.signature(DENOISER).inputs if info.name not in graphs.host_tensors]
        ranks = sorted(len(info.shape or ()) for info in self._inputs)
        if ranks[1:] != ([3, 4] if pipeline.tokenizer else [4]) or ranks[0] > 1:
            wanted = "a sample, a timestep and the text's states" if pipeline.tokenizer else "a sample and a timestep"
            raise ModelError(f"the denoiser must take {wanted}, got {', '.join(map(str, self._inputs))}")
        self._rows, channels, *sides = next(info.shape for info in self._inputs if info.shape and len(info.shape) == 4)
        if options.size and any(side % pipeline.shrink for side in options.size):
            raise SettingError(("options", "size"), f"each side must be a multiple of {pipeline.shrink}")
        size = [side // pipeline.shrink for side in options.size] if options.size else pipeline.sample_size or sides
        if (
            channels < 1
            or min(size) < 1
            or any(stated not in (-1, one) for stated, one in zip(sides, size, strict=True))
        ):
            raise SettingError(("options", "size"), f"set one that gives samples of {[channels, *sides]}")
        self._shape = (channels, *size)
        length = (graphs.signature(TEXT_ENCODER).inputs[0].shape or (-1,))[-1] if pipeline.tokenizer else -1
        self._length = length if length > 0 else pipeline.prompt_length
        self._tokenizer = pipeline.tokenizer and pipeline.tokenizer.truncating(self._length)

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        options = plan.parse_options(DiffuseOptions)
        task = cls(plan.graphs, _describe_model(plan, options), options, plan.has_role(DECODER))
        task.load()
        return task

    @classmethod
    def item_reader(cls) -> ItemReader:
        return DiffusionReader()

    @property
    def items_at_once(self) -> int:
        return 1  # A picture takes long, so each is reported as soon as it is made.

    def predict_items(self, items: Sequence[Item]) -> list[Any]:
        outcomes: list[Any] = []
        for item in items:
            try:
                outcomes.append(self.predict(item.value, **item.arguments))
            except ItemError as error:
                outcomes.append(error)
        return outcomes

    def load(self) -> None:
        self._graphs.load()

    def predict(
        self, prompt: str | None = None, /, *, seed: int | None = None, noise: Any = None, steps: int | None = None
    ) -> Image.Image:
        """`noise` is the first sample, or [1 + steps, ...] with what DDPM adds at each step too."""
        pixels = self._make(prompt, seed, noise, self._options.steps if steps is None else steps)
        if not np.isfinite(pixels).all():
            raise InferenceError(f"the model gave NaN on {self.backend_name} in {self.precision}")
        levels = np.rint((pixels / 2 + 0.5).clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0)
        return Image.fromarray(levels[..., 0] if len(pixels) == 1 else levels)

    def example(self) -> str | None:
        return "a lighthouse at dusk" if self._tokenizer else None

    def raw_outputs(self, prompt: str | None, /) -> list[Array]:
        return [self._make(prompt, 0, None, 2)]

    def warm_up(self) -> None:
        self._make(self.example(), 0, None, 1)

    def _make(self, prompt: str | None, seed: int | None, noise: Any, steps: int) -> Array:
        schedule = Schedule(self._pipeline.scheduler, self._pipeline.config, steps)
        noises = self._noises(self._options.seed if seed is None else seed, noise, steps)
        states, sample = self._encode(prompt), next(noises) * schedule.start
        with self._graphs.loop(DENOISER), progress("Denoising", steps) as advance:
            for level in schedule.levels:
                sample = schedule.step(level, sample, self._guided(sample, level.timestep, states), noises.__next__)
                advance(1)
        if not self._decodes:
            return sample
        name = self._graphs.signature(DECODER).inputs[0].name
        pixels: Array = self._graphs.run(DECODER, {name: sample[None] / self._pipeline.scaling})[0][0]
        return pixels

    def _noises(self, seed: int | None, noise: Any, steps: int) -> Iterator[Array]:
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int | np.integer)):
            raise InputError(f"a seed is a whole number, got {seed!r:.40}")
        given = np.empty((0, *self._shape)) if noise is None else np.asarray(noise)
        given = given[None] if given.ndim == 3 else given
        fits = given.shape[1:] == self._shape and (noise is None or len(given) in (1, steps, steps + 1))
        if not (fits and dtype_kind(given.dtype) == "float" and np.isfinite(given).all()):
            raise InputError(
                f"noise must be finite floats of shape {list(self._shape)}, or {steps + 1} of those; "
                f"got {given.dtype}{list(np.shape(noise))}"
            )
        # Supplied noise alone gives the same picture each time.
        random = np.random.default_rng(int(seed) % 2**64 if seed is not None else 0 if len(given) else None)
        drawn = (random.standard_normal(self._shape, np.float32) for _ in itertools.count())
        return itertools.chain(given.astype(np.float32), drawn)

    def _encode(self, prompt: str | None) -> Array | None:
        """With guidance, the negative prompt's states come first."""
        if prompt is not None and not isinstance(prompt, str):
            raise InputError(f"a prompt is a text or None, got {type(prompt).__name__}")
        if not self._tokenizer:
            if prompt:
                raise InputError("this model has no text encoder, so it takes no prompt")
            return None
        texts = [self._options.negative_prompt] * (self._options.guidance > 1) + [prompt or ""]
        name, rows = self._graphs.signature(TEXT_ENCODER).inputs[0].name, []
        with self._graphs.loop(TEXT_ENCODER):
            for encoded in (self._tokenizer.encode(checked_text(text[: 100 * self._length])) for text in texts):
                if encoded.overflowing:
                    logger.warning("the prompt is cut to the model's %d tokens", self._length)
                ids = [*encoded.ids, *[self._pipeline.pad_token] * (self._length - len(encoded.ids))]
                rows.append(self._graphs.run(TEXT_ENCODER, {name: np.array([ids])})[0])
        return np.concatenate(rows)

    def _guided(self, sample: Array, timestep: float, states: Array | None) -> Array:
        groups = [states] if states is None or self._rows != 1 else list(states[:, None])
        answers = np.concatenate([self._graphs.run(DENOISER, self._feed(sample, timestep, one))[0] for one in groups])
        answers = answers.astype(np.float32, copy=False)
        if answers.shape[1:] != sample.shape:
            raise ModelError(f"the denoiser gives {list(answers.shape[1:])} for a sample of {list(sample.shape)}")
        guided: Array = answers[0] + self._options.guidance * (answers[-1] - answers[0])
        return guided

    def _feed(self, sample: Array, timestep: float, states: Array | None) -> Mapping[str, Any]:
        rows, feed = 1 if states is None else len(states), dict[str, Any]()
        for info in self._inputs:
            if len(shape := info.shape or ()) > 1:
                feed[info.name] = states if len(shape) == 3 else np.broadcast_to(sample, (rows, *sample.shape))
                continue
            if dtype_kind(info.dtype) != "float" and timestep != math.floor(timestep):
                raise ModelError(f"the denoiser takes whole timesteps, and this schedule has {timestep:g}. Use ddim.")
            feed[info.name] = np.full([rows if size < 0 else size for size in shape], timestep, info.dtype)
        return feed
