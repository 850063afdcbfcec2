"""Which tokens a speech model may say next (Radford et al., 2022, section 4.5)."""

import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.transcribe.vocabulary import SpeechVocabulary


class SpeechRules:
    """The `TokenRule` of one window. It also keeps the tokens, and how likely the model found them.

    With `timestamps`, a text stands between two times, and the times never go back.
    """

    def __init__(self, vocabulary: SpeechVocabulary, timestamps: bool) -> None:
        self._vocabulary = vocabulary
        self._timestamps = timestamps
        self._tokens: list[int] = []
        self._latest_timestamp: int | None = None
        self._logits = np.zeros(0, np.float32)
        self._log_total = 0.0
        self._logprob_sum = 0.0

    def apply(self, logits: Array) -> None:
        """Forbid the tokens that cannot come next."""
        vocabulary = self._vocabulary
        logits[vocabulary.suppressed] = -np.inf
        if not self._tokens:
            logits[vocabulary.suppressed_at_start] = -np.inf
        if self._timestamps:
            self._keep_times_in_order(logits)
            self._prefer_a_likely_time(logits)
        self._logits = logits
        self._log_total = log_sum_exp(logits)

    def accept(self, token: int) -> None:
        """Learn which token was picked."""
        self._logprob_sum += float(self._logits[token]) - self._log_total
        self._tokens.append(token)
        if token >= self._vocabulary.first_timestamp:
            self._latest_timestamp = token

    def mean_logprob(self, has_ended: bool) -> float:
        """Return the mean log probability of the tokens, with the end-of-text token if the model `has_ended` by it."""
        if not has_ended:
            return self._logprob_sum / max(len(self._tokens), 1)
        end_logprob = float(self._logits[self._vocabulary.end]) - self._log_total
        return (self._logprob_sum + end_logprob) / (len(self._tokens) + 1)

    def _keep_times_in_order(self, logits: Array) -> None:
        vocabulary = self._vocabulary
        first_timestamp = vocabulary.first_timestamp
        logits[vocabulary.no_timestamps] = -np.inf
        if self._latest_timestamp is None:
            logits[:first_timestamp] = -np.inf
            if vocabulary.latest_first_timestamp is not None:
                logits[first_timestamp + vocabulary.latest_first_timestamp + 1 :] = -np.inf
            return

        is_after_time = self._tokens[-1] >= first_timestamp
        has_closed_a_text = is_after_time and len(self._tokens) > 1 and self._tokens[-2] < first_timestamp
        if has_closed_a_text:  # The next text starts at that time or later, or else nothing follows.
            logits[: vocabulary.end] = -np.inf
            logits[first_timestamp : self._latest_timestamp] = -np.inf
        elif is_after_time:
            logits[first_timestamp:] = -np.inf
        else:
            logits[first_timestamp : self._latest_timestamp + 1] = -np.inf

    def _prefer_a_likely_time(self, logits: Array) -> None:
        """Force a time if all times together are more likely than any word, since they share their probability."""
        first_timestamp = self._vocabulary.first_timestamp
        if log_sum_exp(logits[first_timestamp:]) > logits[:first_timestamp].max():
            logits[:first_timestamp] = -np.inf


def log_sum_exp(logits: Array) -> float:
    """Return the logarithm of a softmax's denominator."""
    largest = float(logits.max(initial=-np.inf))
    if not np.isfinite(largest):
        return largest
    return largest + float(np.log(np.exp(logits - largest).sum()))
