"""The parts of a language model that all its sessions share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from ultra_infer.base.errors import ConfigError
from ultra_infer.generation.config import GenerationConfig, with_defaults
from ultra_infer.generation.constraint import Constraint, GrammarCompiler
from ultra_infer.generation.decoder import DecoderRuntime
from ultra_infer.generation.grammars import grammar_for
from ultra_infer.generation.markers import Markers
from ultra_infer.generation.prompts import Prompt, Prompter
from ultra_infer.generation.sampling import Sampler, check_logit_bias
from ultra_infer.generation.source_encoder import TextSourceEncoder
from ultra_infer.generation.speculation import DEFAULT_DRAFT_LENGTH, Drafter
from ultra_infer.generation.token_picker import ForcedTokens, TokenPicker
from ultra_infer.generation.token_rules import MinimumLength, NoRepeatedNgram, TokenRule


@dataclass(frozen=True)
class SharedLanguageModel:
    """All that generating needs, apart from a sequence's own tokens and KV cache."""

    decoder: DecoderRuntime
    prompter: Prompter
    grammar_compiler: GrammarCompiler
    stated_config: GenerationConfig
    """The deployment's options, filled in from the checkpoint."""
    eos_tokens: Collection[int]
    """The end-of-sequence tokens, any of which ends an answer."""
    forced_tokens: ForcedTokens = field(default_factory=ForcedTokens)
    encoder: TextSourceEncoder | None = None
    """What reads the prompt of an encoder-decoder."""

    def complete_config(self, config: GenerationConfig | None) -> GenerationConfig:
        """Return a caller's config, with this model's defaults in the fields that it leaves unset."""
        if config is None:
            return with_defaults(self.stated_config)
        if not isinstance(config, GenerationConfig):
            raise ConfigError(f"config must be a GenerationConfig, got {type(config).__name__}")
        return with_defaults(config.over(self.stated_config))

    def constraint_for(self, prompt: Prompt, config: GenerationConfig) -> Constraint | None:
        """Return what limits the tokens of one answer to this prompt, if anything does."""
        if prompt.continues_text and config.tools and config.tools != self.stated_config.tools:
            raise ConfigError("tools need a chat template, and this prompt gets none. Use predict on a chat model.")
        grammar = grammar_for(config, prompt.layout, Markers(prompt.layout.markers, self.prompter.tokenizer))
        return None if grammar is None else self.grammar_compiler.compile(grammar)

    def token_picker(self, prompt: Prompt, config: GenerationConfig, tokens: Sequence[int]) -> TokenPicker:
        """Check a complete config, and return the picker for one answer. `tokens` are all that come before it."""
        vocabulary_size = self.prompter.vocabulary_size
        constraint = self.constraint_for(prompt, config)
        check_logit_bias(config.logit_bias or {}, vocabulary_size)
        sampler = Sampler(config)
        sampler.accept(tokens)
        eos_tokens = self.eos_tokens if constraint or not config.ignore_eos else ()
        rules = [] if constraint else _rules_for(config, eos_tokens, tokens)  # They could leave a grammar no token.
        forced = self.forced_tokens if eos_tokens else replace(self.forced_tokens, last=None)
        is_for_backend = not rules and forced == ForcedTokens() and self._samples_on_backend(config)
        device_sampler = self.decoder.device_sampler() if is_for_backend else None
        drafter = self._drafter(config.speculate)
        return TokenPicker(sampler, vocabulary_size, eos_tokens, constraint, device_sampler, rules, forced, drafter)

    def _drafter(self, speculate: bool | int | None) -> Drafter | None:
        """Return the drafter that the setting `speculate` asks for, if any."""
        if not speculate:
            return None
        max_length = DEFAULT_DRAFT_LENGTH if speculate is True else speculate
        return Drafter(max_length, self.decoder.step_costs, self.decoder.draft_model())

    def _samples_on_backend(self, config: GenerationConfig) -> bool:
        """Return whether the backend should sample. That is the default wherever it keeps the logits on a device."""
        host_needs_logits = config.speculate or config.sampler or config.logprobs is not None
        if host_needs_logits:
            return False
        if config.sample_on is None:
            return self.decoder.runtime().loaded_backend.shared_memory is not None
        return config.sample_on == "backend"


def _rules_for(config: GenerationConfig, eos_tokens: Collection[int], tokens: Sequence[int]) -> list[TokenRule]:
    rules: list[TokenRule] = []
    if config.min_new_tokens:
        rules.append(MinimumLength(config.min_new_tokens, eos_tokens))
    if config.no_repeat_ngram_size:
        rules.append(NoRepeatedNgram(config.no_repeat_ngram_size, tokens))
    return rules
