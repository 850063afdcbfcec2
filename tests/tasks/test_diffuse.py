import json

import numpy as np
import pytest

import support
import ultra_infer as ui
from support.pictures import DDPM
from ultra_infer.tasks.diffuse.schedulers import KINDS, Schedule, SchedulerConfig

pytestmark = pytest.mark.live

PROMPT = "a red boat"


def distance(ours, theirs):
    return np.abs(np.asarray(ours, int) - np.asarray(theirs)).max()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prediction_type": "v_prediction", "timestep_spacing": "trailing", "beta_schedule": "scaled_linear"},
        {"prediction_type": "sample", "timestep_spacing": "linspace"},
        {"timestep_spacing": "leading", "steps_offset": 1, "beta_schedule": "squaredcos_cap_v2"},
    ],
    ids=["plain", "v", "sample", "offset"],
)
def test_each_scheduler_steps_as_in_diffusers(name, settings):
    import diffusers
    import torch

    theirs = getattr(diffusers, name)(**settings)
    theirs.set_timesteps(7)
    ours = Schedule(KINDS[name], SchedulerConfig(**settings), 7)
    first = torch.linspace(-2, 2, 12).reshape(1, 3, 2, 2)
    expected = first * theirs.init_noise_sigma
    sample = first.numpy() * ours.initial_noise_scale
    generator, twin = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    for timestep, level in zip(theirs.timesteps, ours.levels, strict=True):
        answer = torch.tanh(theirs.scale_model_input(expected, timestep) + timestep / 1000)
        expected = theirs.step(answer, timestep, expected, generator=generator).prev_sample
        answer = np.tanh(sample + level.timestep / 1000)
        sample = ours.step(level, sample, answer, lambda: torch.randn(first.shape, generator=twin).numpy())
    np.testing.assert_allclose(sample, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("scheduler", ["ddpm", "ddim"])
def test_the_real_model_makes_diffusers_picture(scheduler):
    import diffusers
    import torch

    parts = diffusers.UNet2DModel.from_pretrained(DDPM), diffusers.DDPMScheduler.from_pretrained(DDPM)
    pipeline = getattr(diffusers, f"{scheduler.upper()}Pipeline")(*parts)
    expected = pipeline(generator=torch.Generator().manual_seed(3), num_inference_steps=10).images[0]
    generator = torch.Generator().manual_seed(3)
    noise = np.concatenate([torch.randn(1, 3, 32, 32, generator=generator).numpy() for _ in range(11)])
    for engine in support.ENGINES:
        with ui.load(DDPM, backend=engine, options={"scheduler": scheduler}) as task:
            assert distance(task.predict(None, noise=noise, steps=10), expected) <= 2


@pytest.fixture(scope="module")
def stable(tmp_path_factory):
    import diffusers
    import torch
    import transformers

    torch.manual_seed(0)
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({word: i for i, word in enumerate(words)}, [], model_max_length=16)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        vocab_size=54, max_position_embeddings=16, bos_token_id=52, eos_token_id=53, **sizes
    )
    small = {"block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4}
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    unet = diffusers.UNet2DConditionModel(8, cross_attention_dim=32, attention_head_dim=2, **blocks, **small)
    vae = diffusers.AutoencoderKL(3, 3, ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, **small)
    scheduler = diffusers.EulerDiscreteScheduler(beta_schedule="scaled_linear", beta_end=0.012, steps_offset=1)
    text = transformers.CLIPTextModel(config)
    pipeline = diffusers.StableDiffusionPipeline(vae, text, tokenizer, unet, scheduler, None, None, None, False)
    folder = tmp_path_factory.mktemp("stable")
    pipeline.save_pretrained(folder)
    noise = torch.randn(1, 4, 8, 8)
    return (
        folder,
        noise.numpy(),
        pipeline(PROMPT, latents=noise, num_inference_steps=6, negative_prompt="fog").images[0],
    )


def test_a_text_conditioned_pipeline_makes_diffusers_picture(stable, engine):
    folder, noise, expected = stable
    with ui.load(folder, backend=engine, options={"steps": 6, "negative_prompt": "fog"}) as task:
        assert (
            distance(task.predict(PROMPT, noise=noise), expected)
            <= 2
            < distance(task.predict("sun", noise=noise), expected)
        )
        assert task.predict(PROMPT, seed=1) == task.predict(PROMPT, seed=1) != task.predict(PROMPT, seed=2)
        for wrong in ({"noise": noise[..., :4]}, {"steps": 0}, {"seed": "one"}):
            with pytest.raises(ui.InputError, match=next(iter(wrong))):
                task.predict(PROMPT, **wrong)


def test_parts_stand_in_for_the_denoiser(stable, tmp_path, engine):
    folder, noise, expected = stable
    flags = ["--parts", 3, "--graph", "denoiser", "--option", "negative_prompt=fog", "--json"]
    done = support.cli("export", folder, "--output", tmp_path / "out", *flags)
    assert len(json.loads(done.stdout)["graphs"]) == 5
    with ui.load(tmp_path / "out", backend=engine, residency="loop") as task:
        assert distance(task.predict(PROMPT, noise=noise, steps=6), expected) <= 2
