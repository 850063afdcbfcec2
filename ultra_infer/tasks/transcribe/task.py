"""The `transcribe` task: how a speech model is recognised, loaded and given its recordings."""

import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ultra_infer.base.errors import InputError, ModelError
from ultra_infer.base.settings import SettingError, parse_settings
from ultra_infer.generation.decoder import DecoderRuntime
from ultra_infer.generation.decoder_signature import PREFILL_CHUNK
from ultra_infer.generation.source_encoder import SourceEncoder
from ultra_infer.ir.tensor import Array
from ultra_infer.media import audio
from ultra_infer.nn import DECODER, ENCODER
from ultra_infer.runtime.verifying.verdict import Verification, gravest
from ultra_infer.sources import huggingface, image_processor
from ultra_infer.tasks.conventions import Conventions
from ultra_infer.tasks.input_ranges import input_ranges
from ultra_infer.tasks.items import FileColumns, Item, ItemReader
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.readers import AudioReader
from ultra_infer.tasks.results import write_result
from ultra_infer.tasks.task import ItemError, Task
from ultra_infer.tasks.transcribe.measuring import TranscriptionBenchmark, TranscriptionTuning
from ultra_infer.tasks.transcribe.recording import RecordingTranscriber, SpeechModel, TranscribeOptions
from ultra_infer.tasks.transcribe.spectrogram import MelSpectrogram, SpectrogramReader, SpectrogramWindow
from ultra_infer.tasks.transcribe.transcript import SpeechSegment, Transcript
from ultra_infer.tasks.transcribe.vocabulary import SpeechVocabulary

_DEFAULT_RECORDINGS_AT_ONCE = 4
_USUAL_FEATURES = {"sampling_rate": 16_000, "hop_length": 160, "n_fft": 400}


class SpeechConventions(Conventions):
    """A speech model is an encoder and a decoder, with a tokenizer beside them."""

    roles = (ENCODER, DECODER)
    folder_marker = huggingface.TOKENIZER_FILE

    def decoder_role(self, roles: Collection[str]) -> str:
        return DECODER

    def check_roles(self, task: str, roles: Collection[str]) -> None:
        super().check_roles(task, roles)
        if DECODER not in roles:
            raise SettingError(("graphs",), "a decoder holds its cache, so it cannot run in parts")


class RecordingColumns(FileColumns):
    language: str | None = None
    prompt: str | None = None


class RecordingReader(AudioReader):
    """An item is a recording or a video. It is never held whole, and a row may give its language and its prompt."""

    suffixes = (*audio.SUFFIXES, *audio.VIDEO_SUFFIXES)
    columns = RecordingColumns

    def from_row(self, row: Mapping[str, Any], base: Path) -> Item:
        arguments = {name: row[name] for name in ("language", "prompt") if name in row}
        return replace(super().from_row(row, base), arguments=arguments)

    def decode(self, value: Any, options: object) -> Any:
        return value

    def example(self) -> audio.Audio:
        """Return a second of a tone that swells and fades as syllables do, so that it is not skipped as silence."""
        tone = super().example()
        seconds = np.arange(len(tone.samples), dtype=np.float32) / tone.rate
        return audio.Audio(tone.samples * np.sin(2 * np.pi * seconds) ** 2, tone.rate)


class Transcriber(Task[Any, Transcript]):
    """Turns speech into text. A recording is a path, a file's bytes, or `(samples, rate)`."""

    task = "transcribe"
    takes = "audio"
    api = "transcription"
    Options = TranscribeOptions
    request_text_options = ("language", "prompt")
    output_suffixes = (".txt", ".json", ".srt", ".vtt")
    conventions = SpeechConventions()
    tuning = TranscriptionTuning()
    benchmark = TranscriptionBenchmark()

    def __init__(self, plan: Plan) -> None:
        """Read and check the model's files. No engine is loaded yet."""
        super().__init__(plan.graphs, plan.batch_size or _DEFAULT_RECORDINGS_AT_ONCE)
        self._model = _open_model(plan, self.batch_size)
        try:
            self.options = self._checked_options(plan.parse_options(TranscribeOptions))
        except InputError as error:
            raise SettingError(("options",), str(error)) from None

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        task = cls(plan)
        model = task._model
        model.encoder.load(model.encoder_inputs(task._first_window(task.example())))
        model.decoder.runtime()
        return task

    @classmethod
    def item_reader(cls) -> ItemReader:
        return RecordingReader()

    def predict(self, recording: Any, /, *, cancel: threading.Event | None = None, **options: Any) -> Transcript:
        """Return a recording's words. `options`, such as `language="de"`, replace the deployment's for this call.

        Once another thread sets `cancel`, the call returns after its present window, with the words so far.
        """
        transcriber = RecordingTranscriber(self._model, recording, self._options_with(options))
        with self._graphs.loop(ENCODER):
            segments = list(transcriber.segments(cancel.is_set if cancel else lambda: False))
        text = "".join(segment.text for segment in segments).strip()
        return Transcript(text, transcriber.language, list(map(_stripped, segments)), transcriber.duration)

    def stream(self, recording: Any, /, **options: Any) -> Iterator[SpeechSegment]:
        """Do as `predict` does, but return an iterator that gives each segment as soon as its window is decoded."""
        transcriber = RecordingTranscriber(self._model, recording, self._options_with(options))
        return map(_stripped, transcriber.segments(lambda: False))

    def batch_predict(self, items: Iterable[Any], *, errors: str = "raise", **options: Any) -> list[Any]:
        """Return each recording's words. Up to `batch_size` of them share each step of the decoder."""
        recordings = [Item(recording, arguments=options) for recording in self._checked(items, errors)]
        return self._collect(self._transcribe_concurrently(recordings), errors)

    def predict_items(self, items: Sequence[Item]) -> list[Any]:
        return list(self._transcribe_concurrently(items))

    def example(self) -> Any:
        return self.item_reader().example()

    def raw_outputs(self, recording: Any, /) -> list[Array]:
        """Return the logits for the tokens that begin the first window's text."""
        with self._model.open_window(self._first_window(recording)) as sequence:
            return [sequence.logits(self._first_tokens())]

    def graph_inputs(self, recording: Any, /) -> dict[str, Mapping[str, Any]]:
        """Return the inputs of both graphs for the first window."""
        model = self._model
        signature = model.decoder.signature
        features = model.encoder_inputs(self._first_window(recording))
        tokens = self._first_tokens()
        step = signature.step_inputs(tokens, past=0, first_logit=0) | signature.empty_state_inputs(len(tokens))
        return {ENCODER: features, DECODER: step | model.encoder.encode(features)}

    def result_as_text(self, result: Transcript) -> str:
        return result.text or "(no speech)"

    def save(self, result: Transcript, item: Any, path: Path) -> None:
        """Write the text, JSON, or subtitles, by the suffix of `path`."""
        subtitles = {".srt": result.to_srt, ".vtt": result.to_vtt}.get(path.suffix.lower())
        if subtitles:
            path.write_text(subtitles(), "utf-8")
        else:
            write_result(result, path)

    @property
    def verification(self) -> Verification | None:
        """Of the verdicts on the two graphs, the one that needs the most attention."""
        return gravest([self._model.decoder.verification, super().verification])

    def close(self) -> None:
        """Free the graphs and all KV caches."""
        self._model.decoder.close()
        super().close()

    def _options_with(self, changes: Mapping[str, Any]) -> TranscribeOptions:
        given = {name: value for name, value in changes.items() if value is not None}
        try:
            return self._checked_options(parse_settings(TranscribeOptions, dict(self.options) | given))
        except SettingError as error:
            raise InputError(str(error)) from None

    def _checked_options(self, options: TranscribeOptions) -> TranscribeOptions:
        """Return the options with the model's own code for the language."""
        vocabulary = self._model.vocabulary
        if options.translate and not vocabulary.is_multilingual:
            raise InputError("this model knows only English, so it cannot translate")
        is_detected = (options.language or "auto").lower() == "auto"
        language = None if is_detected else vocabulary.checked_language(options.language)
        return options.model_copy(update={"language": language})

    def _first_window(self, recording: Any) -> SpectrogramWindow:
        with closing(SpectrogramReader(self._model.spectrogram, recording)) as reader:
            return reader.window(0)

    def _first_tokens(self) -> list[int]:
        """Return the tokens that begin a window's text, in the model's first language unless the options name one."""
        vocabulary = self._model.vocabulary
        language = self.options.language or min(vocabulary.languages, key=vocabulary.languages.__getitem__, default="")
        return vocabulary.task_tokens(language, self.options.translate, self.options.timestamps)

    def _transcribe_concurrently(self, items: Sequence[Item]) -> Generator[Transcript | Exception]:
        """Yield each recording's words or error, in order. Each runs in a thread, so that their steps are batched."""
        abandoned = threading.Event()

        def transcribe(item: Item) -> Transcript | Exception:
            try:
                return self.predict(item.value, cancel=abandoned, **item.arguments)
            except ItemError as error:
                return error

        if len(items) == 1 or self.batch_size == 1:  # The calling thread is the one that shows progress and dumps.
            yield from map(transcribe, items)
            return
        with ThreadPoolExecutor(self.batch_size, "ultra-infer-transcribe") as pool:
            try:
                yield from pool.map(transcribe, items)
            finally:
                abandoned.set()


def _stripped(segment: SpeechSegment) -> SpeechSegment:
    return replace(segment, text=segment.text.strip())


def _open_model(plan: Plan, batch_size: int) -> SpeechModel:
    """Join the two graphs with the tokenizer and the settings of the features."""
    graphs = plan.graphs
    decoder = DecoderRuntime(graphs, DECODER, plan.runtime_options[DECODER], batch_size, kv_cache_mb=None)
    encoder = SourceEncoder(graphs, decoder.signature.state_spec)
    features = encoder.signature.inputs[0]
    context = decoder.signature.context
    if context is None or features.shape is None or len(features.shape) != 3 or min(features.shape[1:]) < 1:
        raise ModelError(f"a speech model's encoder takes [batch, mel bins, frames], and this one takes {features}")

    _, mel_bins, frames = features.shape
    graphs.expect_shapes(ENCODER, input_ranges([features], {features.name: [1, mel_bins, frames]}))
    graphs.expect_shapes(DECODER, decoder.signature.shape_ranges(batch_size, PREFILL_CHUNK, context))
    stated = plan.config(image_processor.FILE)
    settings = {name: stated.get(name, usual) for name, usual in _USUAL_FEATURES.items()}
    vocabulary = SpeechVocabulary(plan.tokenizer_folder(), decoder.signature.vocabulary_size)
    return SpeechModel(MelSpectrogram(mel_bins, frames, **settings), encoder, decoder, vocabulary, context)
