"""The `generate` task: how a language model is recognised, loaded and given its prompts."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ultra_infer.base.settings import SettingError
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.draft_model import DRAFT
from ultra_infer.generation.images import VISION
from ultra_infer.generation.results import Generation
from ultra_infer.nn import DECODER, ENCODER
from ultra_infer.sources import huggingface, sentence_transformers
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.conventions import MAIN, Conventions, check_roles
from ultra_infer.tasks.generate.benchmark import GenerationBenchmark
from ultra_infer.tasks.generate.drafting import check_tokenizers, open_draft
from ultra_infer.tasks.generate.generator import GenerateOptions, TextGenerator
from ultra_infer.tasks.generate.prompts import PromptReader
from ultra_infer.tasks.generate.tuning import GenerationTuning
from ultra_infer.tasks.items import Item, ItemReader
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.task import without_item_numbers

_DEFAULT_SEQUENCES = 8
_OPTIONAL_PARTS = ("tool_calls", "reasoning", "logprobs")


class LanguageModelConventions(Conventions):
    folder_marker = huggingface.TOKENIZER_FILE
    graph_options = (DRAFT,)

    def recognises_folder(self, folder: ModelFolder) -> bool:
        has_language_head = huggingface.has_head(folder, "ForCausalLM", "LMHeadModel")
        return has_language_head and not sentence_transformers.is_model(folder)

    def check_folders(self, folders: Mapping[str, ModelFolder]) -> None:
        if MAIN in folders and DRAFT in folders:
            check_tokenizers(folders[MAIN], folders[DRAFT])

    def decoder_role(self, roles: Collection[str]) -> str:
        """Return `decoder` for a checkpoint that we build, and `model` for a file that Optimum has exported."""
        return MAIN if MAIN in roles else DECODER

    def check_roles(self, task: str, roles: Collection[str]) -> None:
        decoder = self.decoder_role(roles)
        check_roles(task, roles, required=[decoder], optional=[VISION, ENCODER, DRAFT])
        if decoder not in roles:
            raise SettingError(("graphs",), "a decoder holds its cache, so it cannot run in parts")


class GenerateTask(TextGenerator):
    """A text generator, with what the loader and the commands need to know of it."""

    task = "generate"
    api = "chat"
    Options = GenerateOptions
    measurement_keys = ("stats",)
    conventions = LanguageModelConventions()
    tuning = GenerationTuning()
    benchmark = GenerationBenchmark()

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Build the generator. Its decoder is compiled at first use, or by `load`."""
        role = LanguageModelConventions().decoder_role(plan.runtime_options)
        options = plan.parse_options(GenerateOptions)
        batch_size = plan.batch_size or _DEFAULT_SEQUENCES
        folder = plan.tokenizer_folder()
        draft = open_draft(plan.graphs, plan.runtime_options)
        return cls(plan.graphs, role, plan.runtime_options[role], folder, options, batch_size, plan.dumps, draft)

    @classmethod
    def item_reader(cls) -> ItemReader:
        return PromptReader()

    def predict_items(self, items: Sequence[Item]) -> list[Any]:
        configs = [GenerationConfig(**item.arguments) for item in items]
        return without_item_numbers(self.batch_predict([item.value for item in items], configs, errors="return"))

    def result_as_json(self, result: Generation) -> Any:
        """Leave out the parts that the answer does not have, so that a resumed batch job's rows keep their keys."""
        fields = super().result_as_json(result)
        return {key: value for key, value in fields.items() if value or key not in _OPTIONAL_PARTS}

    def save(self, result: Generation, item: Any, path: Path) -> None:
        """Write the text, whatever the file is called."""
        path.write_text(result.text, "utf-8")

    def output_suffix(self, result: Generation) -> str:
        return ".txt"
