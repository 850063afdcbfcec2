"""Decoding one window of a recording, as a client of the scheduler."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.decoder import DecoderRuntime
from ultra_infer.generation.generation_job import GenerationJob
from ultra_infer.generation.jobs import Job
from ultra_infer.generation.prefix_cache import CacheOwner
from ultra_infer.generation.prompts import Prompt
from ultra_infer.generation.sampling import Sampler, check_best_score
from ultra_infer.generation.token_picker import TokenPicker
from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.transcribe.rules import SpeechRules, log_sum_exp
from ultra_infer.tasks.transcribe.vocabulary import SpeechVocabulary

_CANDIDATES = 50
"""How many of the best tokens a temperature above 0 chooses from."""


@dataclass(frozen=True)
class FirstImpression:
    """What the model makes of a window before it is told anything."""

    no_speech_prob: float
    language: str


@dataclass(frozen=True)
class WindowText:
    """The tokens that the model generated for a window, without its end-of-text token."""

    tokens: list[int]
    has_ended: bool
    """Whether the model ended the text, and did not run out of room."""
    mean_logprob: float
    temperature: float


class WindowDecoder:
    """One sequence in the decoder's state, whose constants are what the encoder has made of a window."""

    def __init__(self, decoder: DecoderRuntime, vocabulary: SpeechVocabulary, constants: Mapping[str, Array]) -> None:
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._owner = CacheOwner(is_shared=False, constants=constants)

    def first_impression(self) -> FirstImpression:
        """Read the start token alone. Its logits say which language is spoken, if any."""
        vocabulary = self._vocabulary
        (logits,) = self.logits([vocabulary.start])
        check_best_score(logits.max())
        no_speech_prob = math.exp(logits[vocabulary.no_speech] - log_sum_exp(logits))
        languages = vocabulary.languages
        language = vocabulary.only_language() or max(languages, key=lambda code: logits[languages[code]])
        return FirstImpression(no_speech_prob, language)

    def logits(self, tokens: Sequence[int]) -> Array:
        """Return the logits that follow each of these tokens."""
        job = Job(Prompt(list(tokens)), self._owner, None, max_reuse=0)
        job.logits_from = 0
        self._run(job)
        return np.concatenate(job.logits, dtype=np.float32)

    def decode(self, prompt: Sequence[int], timestamps: bool, temperature: float, max_tokens: int) -> WindowText:
        """Generate the window's text. The seed is fixed, so a recording always gives the same words."""
        vocabulary = self._vocabulary
        config = GenerationConfig(temperature=temperature, top_k=_CANDIDATES, top_p=1, min_p=0, seed=0)
        rules = SpeechRules(vocabulary, timestamps)
        vocabulary_size = self._decoder.signature.vocabulary_size
        picker = TokenPicker(Sampler(config), vocabulary_size, [vocabulary.end], None, None, [rules])
        job = GenerationJob(Prompt(list(prompt)), self._owner, None, len(prompt), picker, max_tokens)
        self._run(job)

        tokens = job.tokens[len(prompt) :]
        has_ended = tokens[-1] == vocabulary.end
        return WindowText(tokens[:-1] if has_ended else tokens, has_ended, rules.mean_logprob(has_ended), temperature)

    def close(self) -> None:
        """Free the sequence's KV cache and its constants."""
        self._owner.leave()
        self._decoder.free_unwanted_caches()

    def _run(self, job: Job) -> None:
        scheduler = self._decoder.scheduler()
        try:
            scheduler.submit(job)
            while not job.has_ended:
                scheduler.wait_for(job)
                if isinstance(job, GenerationJob):
                    job.unread.clear()
        finally:
            job.cancel()
        if job.error is not None:
            raise job.error
