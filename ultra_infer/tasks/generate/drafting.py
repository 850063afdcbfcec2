"""Opening the draft model that a deployment names, and refusing one that cannot serve."""

from collections.abc import Mapping

from ultra_infer.base.settings import SettingError
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.generation.decoder import DecoderRuntime
from ultra_infer.generation.draft_model import DRAFT
from ultra_infer.media.tokenizer import Tokenizer
from ultra_infer.runtime.graph_set import GraphSet, parts_of
from ultra_infer.sources.folder import ModelFolder

_KEY = ("options", DRAFT)
_MOST_PADDING = 0.01
"""The share by which the output layers of two models with one vocabulary may differ in size."""


def check_tokenizers(model_folder: ModelFolder, draft_folder: ModelFolder) -> None:
    """Raise a SettingError unless each token has the same id in both models."""
    vocabulary = Tokenizer(model_folder).vocabulary()
    draft_vocabulary = Tokenizer(draft_folder).vocabulary()
    differing = {token for token, _ in vocabulary.items() ^ draft_vocabulary.items()}
    if differing:
        raise SettingError(
            _KEY,
            f"{draft_folder.name} has another vocabulary than {model_folder.name}: {len(differing):,} tokens differ, "
            f"such as {min(differing)!r}. Choose a smaller model of the same series.",
        )


def open_draft(graphs: GraphSet, options: Mapping[str, RuntimeOption]) -> DecoderRuntime | None:
    """Return the draft model's decoder, which is not loaded yet, or None if the deployment has none."""
    parts = parts_of(DRAFT, options)
    if not parts:
        return None
    if parts != [DRAFT]:
        raise SettingError(_KEY, "a draft model must be a decoder alone, and this one has several graphs")
    return DecoderRuntime(graphs, DRAFT, options[DRAFT], batch_size=1, kv_cache_mb=None)


def check_draft(decoder: DecoderRuntime, draft: DecoderRuntime) -> None:
    """Raise a SettingError if the graphs show that one cannot draft for the other."""
    if decoder.signature.state_spec.constants or draft.signature.state_spec.constants:
        raise SettingError(_KEY, "an encoder-decoder can neither have a draft model nor be one")
    size = decoder.signature.vocabulary_size
    draft_size = draft.signature.vocabulary_size
    if abs(size - draft_size) > _MOST_PADDING * size:
        raise SettingError(_KEY, f"the draft model has another vocabulary, of {draft_size:,} tokens and not {size:,}")
