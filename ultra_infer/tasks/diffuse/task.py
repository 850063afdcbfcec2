"""The `diffuse` task: encode a prompt, denoise a random sample step by step, and decode it into a picture.

Only the denoiser is required. Without a text encoder there is no prompt, and without a decoder the sample is the
picture itself.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from PIL import Image

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.base.progress import progress
from ultra_infer.ir.tensor import Array
from ultra_infer.models.recipes import DiffusersPipeline
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.sources import diffusers
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.conventions import Conventions
from ultra_infer.tasks.diffuse.graphs import Denoiser, PromptEncoder
from ultra_infer.tasks.diffuse.noise import noise_samples
from ultra_infer.tasks.diffuse.requests import DiffusionReader
from ultra_infer.tasks.diffuse.schedulers import Schedule
from ultra_infer.tasks.diffuse.settings import (
    DECODER,
    DENOISER,
    TEXT_ENCODER,
    DiffuseOptions,
    DiffusionModel,
    describe_model,
)
from ultra_infer.tasks.input_ranges import input_ranges
from ultra_infer.tasks.items import Item, ItemReader
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.results import PICTURE_SUFFIXES
from ultra_infer.tasks.task import ItemError, Task
from ultra_infer.tasks.tuning import Metric, Tally, Tuning


class DiffuserConventions(Conventions):
    """Recognises a diffusers pipeline, and finds its graphs if it has been exported already."""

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
    """`tune` judges a configuration by the picture that it makes from a fixed seed."""

    metric = Metric(
        description="the mean change of a pixel, out of 1",
        limit=0.01,
        unit="pictures",
        compare=_compare_pixels,
        min_units=4,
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
    fixed_options = ("scheduler", "guidance", "size")
    request_text_options = ("negative_prompt",)
    output_suffixes = PICTURE_SUFFIXES
    conventions = DiffuserConventions()
    tuning = DiffuserTuning()

    def __init__(self, graphs: GraphSet, model: DiffusionModel, options: DiffuseOptions) -> None:
        super().__init__(graphs)
        self._model = model
        self.options = options
        self._denoiser = Denoiser(graphs, model, options)
        self._prompt_encoder = PromptEncoder(graphs, model.text) if model.text else None

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        options = plan.parse_options(DiffuseOptions)
        task = cls(plan.graphs, describe_model(plan, options), options)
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
        """Load the graphs."""
        self._expect_shapes()
        self._graphs.load()

    def predict(
        self,
        prompt: str | None = None,
        /,
        *,
        seed: int | None = None,
        noise: Any = None,
        steps: int | None = None,
        **options: Any,
    ) -> Image.Image:
        """Return a picture. `seed`, `steps` and `negative_prompt` win over the options of those names.

        `noise` replaces the random numbers. It is the first sample, or an array of [1 + steps, ...] that also has the
        noise which DDPM adds at each step.
        """
        if seed is None:
            seed = self.options.seed
        if steps is None:
            steps = self.options.steps

        with self.using_options(options):
            pixels = self._generate(prompt, steps, seed, noise)
        if not np.isfinite(pixels).all():
            raise InferenceError(f"the model gave NaN on {self.backend_name} in {self.precision}")
        return _to_picture(pixels)

    def example(self) -> str | None:
        return "a lighthouse at dusk" if self._prompt_encoder else None

    def raw_outputs(self, prompt: str | None, /) -> list[Array]:
        """Return the pixels of a short run from a fixed seed, before they are rounded."""
        return [self._generate(prompt, steps=2, seed=0)]

    def warm_up(self) -> None:
        """Run every graph once, which takes only one step."""
        self._generate(self.example(), steps=1, seed=0)

    @property
    def _uses_guidance(self) -> bool:
        return bool(self.options.guidance > 1)

    def _expect_shapes(self) -> None:
        """State the shapes of the graphs' inputs, which are the same for every picture."""
        if self._prompt_encoder is None:
            self._denoiser.expect_shapes(prompts=1, state_axes=())
        else:
            self._prompt_encoder.expect_shapes()
            self._denoiser.expect_shapes(2 if self._uses_guidance else 1, self._prompt_encoder.state_axes)

        if self._model.latents is not None:
            latents = self._graphs.signature(DECODER).inputs[0]
            axes_by_name = {latents.name: [1, *self._denoiser.sample_shape]}
            self._graphs.expect_shapes(DECODER, input_ranges([latents], axes_by_name))

    def _generate(self, prompt: str | None, steps: int, seed: int | None, noise: Any = None) -> Array:
        """Return a picture as [channels, height, width], with values of about -1 to 1."""
        schedule = Schedule(self._model.scheduler, self._model.scheduler_config, steps)
        noises = noise_samples(self._denoiser.sample_shape, steps, seed, noise)
        text_states = self._encode_prompt(prompt)

        sample = next(noises) * schedule.initial_noise_scale
        with self._graphs.loop(DENOISER), progress("Denoising", steps) as advance:
            for level in schedule.levels:
                prediction = self._denoiser.predict(sample, level.timestep, text_states)
                sample = schedule.step(level, sample, prediction, lambda: next(noises))
                advance(1)
        return self._decode(sample)

    def _encode_prompt(self, prompt: str | None) -> Array | None:
        """Return the prompt's states, or None if the model takes none. With guidance, the negative prompt's lead."""
        if prompt is not None and not isinstance(prompt, str):
            raise InputError(f"a prompt is a text or None, got {type(prompt).__name__}")
        if self._prompt_encoder is None:
            if prompt:
                raise InputError("this model has no text encoder, so it takes no prompt")
            return None

        prompts = [prompt or ""]
        if self._uses_guidance:
            prompts.insert(0, self.options.negative_prompt)
        return self._prompt_encoder.encode(prompts)

    def _decode(self, sample: Array) -> Array:
        """Return the pixels that the last sample stands for."""
        if self._model.latents is None:
            return sample
        input_name = self._graphs.signature(DECODER).inputs[0].name
        latents = sample[None] / self._model.latents.scaling_factor
        pictures = self._graphs.run(DECODER, {input_name: latents})[0]
        return np.asarray(pictures[0])


def _to_picture(pixels: Array) -> Image.Image:
    """Convert [channels, height, width] with values from -1 to 1 to a picture, which is grey if it has one channel."""
    brightness = (pixels / 2 + 0.5).clip(0, 1)
    channels = np.rint(brightness * 255).astype(np.uint8)
    if len(channels) == 1:
        return Image.fromarray(channels[0])
    return Image.fromarray(channels.transpose(1, 2, 0))
