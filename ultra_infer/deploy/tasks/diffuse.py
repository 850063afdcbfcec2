"""A diffusion pipeline, from the configs that diffusers writes."""

from dataclasses import replace

from ultra_infer.base.errors import ModelError
from ultra_infer.base.settings import SettingError
from ultra_infer.deploy.plan import Plan
from ultra_infer.media.tokenizer import Tokenizer
from ultra_infer.sources.huggingface import parse_config
from ultra_infer.tasks.diffuse.schedulers import KINDS, SchedulerConfig
from ultra_infer.tasks.diffuse.task import DECODER, DENOISER, TEXT_ENCODER, DiffuseOptions, Diffuser, Pipeline

_SCHEDULER_FILES = ("scheduler/scheduler_config.json", "scheduler_config.json")


def build(plan: Plan) -> Diffuser:
    plan.expect_roles(DENOISER, optional=[TEXT_ENCODER, DECODER])
    plan.refuse("preprocess", "labels")
    options, values = plan.options(DiffuseOptions), plan.config(*_SCHEDULER_FILES)
    if not values:
        raise ModelError(f"there is no {_SCHEDULER_FILES[0]}. Set `model` to the pipeline's folder.")
    if (kind := options.scheduler or KINDS.get(values.get("_class_name", ""))) is None:
        problem = f"the model's own {values.get('_class_name')} is not implemented"
        raise SettingError(("options", "scheduler"), f"{problem}. Choose from: {', '.join(KINDS.values())}.")
    if plan.has(DECODER):  # Latents have no fixed range, and diffusers overrules old configs in the same way.
        values |= {"clip_sample": False, "steps_offset": 1} if plan.has(TEXT_ENCODER) else {}
    size = plan.config("unet/config.json", "config.json").get("sample_size")
    config = parse_config(SchedulerConfig, values, "the scheduler's config")
    pipeline = Pipeline(kind, config, (size, size) if isinstance(size, int) else size)
    if plan.has(DECODER):
        vae = plan.config("vae/config.json", "vae_decoder/config.json")
        shrink = 2 ** (len(vae.get("block_out_channels", range(4))) - 1)
        pipeline = replace(pipeline, shrink=shrink, scaling=vae.get("scaling_factor", 0.18215))
    if plan.has(TEXT_ENCODER):
        tokenizer = Tokenizer(plan.required_folder(), "tokenizer/tokenizer.json")
        words = plan.config("tokenizer/tokenizer_config.json") | plan.config("tokenizer/special_tokens_map.json")
        pad = words.get("pad_token") or "<|endoftext|>"
        pad_token = tokenizer.id_of(pad["content"] if isinstance(pad, dict) else pad) or 0
        length = plan.config("text_encoder/config.json").get("max_position_embeddings", 77)
        pipeline = replace(pipeline, tokenizer=tokenizer, prompt_length=length, pad_token=pad_token)
    task = Diffuser(plan.open(), pipeline, options, plan.has(DECODER))
    task.load()
    return task
