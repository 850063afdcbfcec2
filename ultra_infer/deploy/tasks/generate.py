"""A text generator, from a checkpoint that we build or from a decoder that Optimum has exported."""

from typing import Any

from ultra_infer.core.settings import SettingError
from ultra_infer.deploy.plan import Plan
from ultra_infer.models.decoder import DECODER, DEFAULT_CONTEXTS
from ultra_infer.runtime.task import MAIN
from ultra_infer.text.chat import ChatTemplate
from ultra_infer.text.config import with_defaults
from ultra_infer.text.constraint import Grammars
from ultra_infer.text.decoder import Decoder
from ultra_infer.text.generator import GenerateOptions, TextGenerator
from ultra_infer.text.images import VISION, ImageEncoder
from ultra_infer.text.prompts import Prompter
from ultra_infer.text.session import Shared
from ultra_infer.text.tokenizer import Tokenizer

_SEQUENCES = 8


def build(plan: Plan) -> TextGenerator:
    role = MAIN if MAIN in plan.graphs else DECODER
    plan.expect_roles(role, optional=[VISION])
    plan.refuse("preprocess", "labels")
    if role not in plan.graphs:
        raise SettingError(("graphs",), "a decoder holds its cache, so it cannot run in parts")
    options, folder, graphs = plan.options(GenerateOptions), plan.required_folder(), plan.open()
    config, generation = plan.config("config.json"), plan.config("generation_config.json")
    text = config.get("text_config") or config
    decoder = Decoder(graphs, role, plan.graphs[role], plan.settings.batch_size or _SEQUENCES)
    own = {role, *decoder.inputs, *(info.name for info in decoder.graph.outputs)}
    if inside := [name for name in plan.settings.dumps if name.removeprefix(f"{role}/") in own]:
        raise SettingError(
            ("dumps",), f"{inside[0]!r} stays inside the decoder's engine. `ultra-infer trace` saves it."
        )
    tokenizer, images = Tokenizer(folder), None
    if plan.has(VISION):
        images = ImageEncoder(graphs, folder, options.image_size, options.image_splitting, options.channel_order)
    template = ChatTemplate(folder, takes_images=images is not None)
    ends = _end_markers(generation.get("eos_token_id", text.get("eos_token_id")), template, tokenizer)
    context = (
        text.get("max_position_embeddings")
        or text.get("n_positions")
        or DEFAULT_CONTEXTS.get(text.get("model_type", ""), 2048)
    )
    prompter = Prompter(tokenizer, template, images, decoder.vocabulary, context)
    grammars = Grammars(tokenizer, decoder.vocabulary, ends)
    return TextGenerator(graphs, Shared(decoder, prompter, grammars, with_defaults(options, generation), ends))


def _end_markers(stated: Any, template: ChatTemplate, tokenizer: Tokenizer) -> set[int]:
    own = tokenizer.id_of(template.tokens.get("eos_token") or "")
    return {token for token in (*(stated if isinstance(stated, list) else [stated]), own) if isinstance(token, int)}
