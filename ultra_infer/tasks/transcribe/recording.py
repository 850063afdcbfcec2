"""Transcribing one recording, window by window."""

import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field

from ultra_infer.base.progress import progress
from ultra_infer.generation.decoder import DecoderRuntime
from ultra_infer.generation.source_encoder import SourceEncoder
from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.options import Options
from ultra_infer.tasks.transcribe import loops
from ultra_infer.tasks.transcribe.activity import active_frames
from ultra_infer.tasks.transcribe.segments import TimedTokens, split_window
from ultra_infer.tasks.transcribe.spectrogram import MelSpectrogram, SpectrogramReader, SpectrogramWindow
from ultra_infer.tasks.transcribe.transcript import SpeechSegment
from ultra_infer.tasks.transcribe.vocabulary import SpeechVocabulary
from ultra_infer.tasks.transcribe.window_decoder import WindowDecoder, WindowText

logger = logging.getLogger(__name__)

_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8)

# The model takes a window for silence if it finds both that likely, and its own words unlikely.
_NO_SPEECH_PROB = 0.6
_DOUBTFUL_LOGPROB = -1.0

_LONG_PAUSE_SECONDS = 3.0
"""A window that begins with more silence than this is moved, since the model's first time must be an early one."""
_MARGIN_SECONDS = 0.5
"""How far speech may reach beyond the frames that are clearly active."""

_MAX_TOKENS_PER_SECOND = 25
_SPARE_TOKENS = 64
"""No speech needs more tokens than these two allow, so a loop on a short recording ends early."""


class TranscribeOptions(Options):
    """The `options` of a speech model. A call may replace any of them."""

    language: str | None = None
    """The code of the spoken language, such as 'de'. By default it is detected where the speech begins."""
    translate: bool = False
    """Whether the text is an English translation of the speech."""
    timestamps: bool = True
    """Whether the model marks times. Without them, each window of 30 seconds is one segment."""
    prompt: str = ""
    """A text that the speech seems to follow. It can teach the model names and a style of writing."""
    temperature: float = Field(0.0, ge=0, le=2)
    """At 0, the best token is always taken."""
    skip_silence: bool = True
    """Whether to pass over the stretches that have no speech, in which the model would invent words."""
    break_loops: bool = True
    """Whether a window whose text repeats itself without end is decoded again, at a higher temperature."""


@dataclass(frozen=True)
class SpeechModel:
    """The parts of a speech model that all recordings share."""

    spectrogram: MelSpectrogram
    encoder: SourceEncoder
    decoder: DecoderRuntime
    vocabulary: SpeechVocabulary
    context: int
    """The most tokens that the decoder holds."""

    def encoder_inputs(self, window: SpectrogramWindow) -> dict[str, Array]:
        """Return the inputs of the encoder's graph."""
        return {self.encoder.signature.inputs[0].name: window.features}

    def open_window(self, window: SpectrogramWindow) -> closing[WindowDecoder]:
        """Run the encoder, and return the window's sequence for a `with` block."""
        return closing(WindowDecoder(self.decoder, self.vocabulary, self.encoder.encode(self.encoder_inputs(window))))


class RecordingTranscriber:
    """Reads a recording through once, and is then asked for its `segments`."""

    def __init__(self, model: SpeechModel, source: object, options: TranscribeOptions) -> None:
        self._model = model
        self._options = options
        self._frame_seconds = model.spectrogram.frame_seconds
        self._prompt = model.vocabulary.prompt_tokens(options.prompt, most=model.context // 2 - 1)
        self._reader = SpectrogramReader(model.spectrogram, source)
        self.duration = self._seconds(self._reader.frame_count)
        self.language = options.language or model.vocabulary.only_language()
        """The spoken language, once it is known."""

    def segments(self, is_cancelled: Callable[[], bool]) -> Generator[SpeechSegment]:
        """Yield the segments in order. Each text has the space that the model puts before it."""
        frame_count = self._reader.frame_count
        start = 0
        with closing(self._reader), progress("Transcribing", frame_count) as advance:
            while start < frame_count and not is_cancelled():
                segments, frames_done = self._transcribe_window(start)
                yield from segments
                advance(min(frames_done, frame_count - start))
                start += frames_done

    def _transcribe_window(self, start: int) -> tuple[list[SpeechSegment], int]:
        """Return the segments of the window that begins at this frame, and how many of its frames are done with."""
        window = self._reader.window(start)
        frame_count = window.log_power.shape[1]
        is_active = active_frames(window.log_power) if self._options.skip_silence else np.ones(frame_count, bool)
        silent_frames = self._frames_to_skip(is_active)
        if silent_frames:
            return [], silent_frames

        with self._model.open_window(window) as sequence:
            impression = sequence.first_impression()
            language = self.language or impression.language
            text = self._decode(sequence, language, is_active, start)
        has_no_speech = impression.no_speech_prob > _NO_SPEECH_PROB and text.mean_logprob < _DOUBTFUL_LOGPROB
        if self._options.skip_silence and has_no_speech:
            return [], frame_count

        self.language = language
        parts, frames_done = split_window(text.tokens, self._model.vocabulary.first_timestamp, frame_count)
        spoken = [part for part in parts if self._is_spoken(part, is_active)]
        return [
            self._segment(part, start, frame_count, text, impression.no_speech_prob) for part in spoken
        ], frames_done

    def _frames_to_skip(self, is_active: Array) -> int:
        """Return how far to move a window that begins with a long silence, or 0 to transcribe it."""
        margin = self._frames(_MARGIN_SECONDS)
        if not is_active.any():
            is_last = len(is_active) < self._model.spectrogram.window_frames
            # A word that the window's end cuts off has no silence after it, so it is not seen here.
            return len(is_active) if is_last else max(len(is_active) - 2 * margin, len(is_active) // 2, 1)
        first_active = int(is_active.argmax())
        return first_active - margin if first_active > self._frames(_LONG_PAUSE_SECONDS) else 0

    def _decode(self, sequence: WindowDecoder, language: str, is_active: Array, start: int) -> WindowText:
        """Return a window's text. If it is a loop at every temperature, that is cut out of the first attempt."""
        options = self._options
        vocabulary = self._model.vocabulary
        prompt = [*self._prompt, *vocabulary.task_tokens(language, options.translate, options.timestamps)]
        max_tokens = self._model.context - len(prompt)
        if not options.break_loops:
            return sequence.decode(prompt, options.timestamps, options.temperature, max_tokens)

        seconds = self._seconds(int(np.ptp(np.flatnonzero(is_active)))) + 2 * _MARGIN_SECONDS
        max_tokens = min(max_tokens, _SPARE_TOKENS + math.ceil(seconds * _MAX_TOKENS_PER_SECOND))
        attempts = []
        for temperature in [options.temperature, *(more for more in _RETRY_TEMPERATURES if more > options.temperature)]:
            attempts.append(sequence.decode(prompt, options.timestamps, temperature, max_tokens))
            if not loops.is_loop(vocabulary.text_of(attempts[-1].tokens), attempts[-1].has_ended, seconds):
                return attempts[-1]

        logger.warning("the model repeats itself after %.0f seconds, so the repeats are left out", self._seconds(start))
        words = [token for token in attempts[0].tokens if token < vocabulary.end]
        return replace(attempts[0], tokens=loops.without_repeats(words))

    def _is_spoken(self, part: TimedTokens, is_active: Array) -> bool:
        """Return whether a segment has words, and the recording has some sound near it."""
        margin = self._frames(_MARGIN_SECONDS)
        has_sound = is_active[max(part.start - margin, 0) : part.end + margin].any()
        return bool(has_sound and self._model.vocabulary.text_of(part.tokens).strip())

    def _segment(
        self, part: TimedTokens, window_start: int, frame_count: int, text: WindowText, no_speech_prob: float
    ) -> SpeechSegment:
        return SpeechSegment(
            start=self._seconds(window_start + min(part.start, frame_count)),
            end=self._seconds(window_start + min(part.end, frame_count)),
            text=self._model.vocabulary.text_of(part.tokens),
            tokens=part.tokens,
            seek=window_start,
            compression_ratio=loops.compression_ratio(self._model.vocabulary.text_of(text.tokens)),
            avg_logprob=text.mean_logprob,
            no_speech_prob=no_speech_prob,
            temperature=text.temperature,
        )

    def _seconds(self, frames: int) -> float:
        return round(frames * self._frame_seconds, 3)

    def _frames(self, seconds: float) -> int:
        return round(seconds / self._frame_seconds)
