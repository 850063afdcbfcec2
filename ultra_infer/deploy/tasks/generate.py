"""A text generator, from a checkpoint that we build or from a decoder that Optimum has exported."""

from typing import Any

from ultra_infer.core.errors import ModelError
from ultra_infer.core.option import RuntimeOption
from ultra_infer.deploy.plan import Plan
from ultra_infer.models.decoder import DECODER, DEFAULT_CONTEXTS
from ultra_infer.models.folder import ModelFolder
from ultra_infer.runtime.task import MAIN
from ultra_infer.text.chat import ChatTemplate
from ultra_infer.text.config import with_defaults
from ultra_infer.text.constraint import Grammars
from ultra_infer.text.decoder import Decoder
from ultra_infer.text.generator import VISION, GenerateOptions, TextGenerator
from ultra_infer.text.images import ImageEncoder
from ultra_infer.text.prompts import Prompter
from ultra_infer.text.session import Shared
from ultra_infer.text.tokenizer import Tokenizer


def build(plan: Plan) -> TextGenerator:
    role = MAIN if MAIN in plan.graphs else DECODER
    plan.expect_roles(role, *[VISION] * (VISION in plan.graphs))
    plan.refuse("preprocess", "labels")
    options, folder = plan.options(GenerateOptions), plan.folder or _folder_of(plan.graphs[role])
    config, generation = (
        folder.json(name) if name in folder else {} for name in ("config.json", "generation_config.json")
    )
    text = config.get("text_config") or config
    decoder, tokenizer, images = Decoder(plan.graphs[role]), Tokenizer(folder), None
    if VISION in plan.graphs:
        images = ImageEncoder(
            plan.graphs[VISION], folder, options.image_size, options.image_splitting, options.channel_order
        )
    template = ChatTemplate(folder, takes_images=images is not None)
    ends = _end_markers(generation.get("eos_token_id", text.get("eos_token_id")), template, tokenizer)
    context = (
        text.get("max_position_embeddings")
        or text.get("n_positions")
        or DEFAULT_CONTEXTS.get(text.get("model_type", ""), 2048)
    )
    prompter = Prompter(tokenizer, template, images, decoder.vocabulary, context)
    grammars = Grammars(tokenizer, decoder.vocabulary, ends)
    return TextGenerator(Shared(decoder, prompter, grammars, with_defaults(options, generation), ends))


def _folder_of(option: RuntimeOption) -> ModelFolder:
    """An exported graph lies beside its tokenizer, or in a folder below it."""
    for parent in option.graph().file().parents[:2]:
        if (parent / "tokenizer.json").is_file():
            return ModelFolder(parent)
    raise ModelError(f"there is no tokenizer.json beside {option.model!s}")


def _end_markers(stated: Any, template: ChatTemplate, tokenizer: Tokenizer) -> set[int]:
    own = tokenizer.id_of(template.tokens.get("eos_token") or "")
    return {token for token in (*(stated if isinstance(stated, list) else [stated]), own) if isinstance(token, int)}
