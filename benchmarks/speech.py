"""Whisper base beside faster-whisper, on the LibriVox recordings of Debian's package pocketsphinx-testdata."""

import os
import re
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from harness import THREADS, alone, faster, race, report

WHISPER = "openai/whisper-base"
RATE = 16_000
FOLDER = Path(os.environ.get("POCKETSPHINX_TEST_DATA", "/usr/share/pocketsphinx/test/data")) / "librivox"
NOISE_LEVELS = (0, 0.01, 0.02, 0.03)
"""The standard deviations of white noise that is added. The speech itself has about 0.06."""


def recordings():
    """Return the samples of each file, with its words."""
    from ultra_infer.media.audio import read_audio

    lines = re.findall(r"<s> (.*) </s> \((.*)\)", (FOLDER / "transcription").read_text())
    return [(read_audio(FOLDER / f"{stem}.wav").samples, words) for words, stem in lines]


def long_recording():
    """Return all files four times over, each time with more noise, and their words. That takes 109 seconds."""
    pause = np.zeros(RATE // 2, np.float32)
    passage = np.concatenate([part for samples, _ in recordings() for part in (samples, pause)])
    noise = np.random.default_rng(0).standard_normal(len(passage), np.float32)
    words = " ".join(words for _, words in recordings())
    return np.concatenate([passage + level * noise for level in NOISE_LEVELS]), " ".join([words] * len(NOISE_LEVELS))


def convert(folder):
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(WHISPER, copy_files=["tokenizer.json"]).convert(folder, quantization="int8", force=True)


def ours(precision, backend=None):
    import ultra_infer as ui

    task = ui.load(WHISPER, precision=precision, backend=backend, threads=THREADS)
    return lambda samples: task.predict((samples, RATE)).text


def theirs(folder, **settings):
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=THREADS)
    return lambda samples: "".join(segment.text for segment in model.transcribe(samples, **settings)[0])


def work_on(make, clips):
    transcribe = make()
    return lambda: [transcribe(samples) for samples, _ in clips]


def word_errors_of(make, clips):
    from ultra_infer.tasks.transcribe.measuring import word_errors

    texts = [text.replace("Mr.", "mister") for text in work_on(make, clips)()]
    return sum(word_errors(text, words)[0] for text, (_, words) in zip(texts, clips, strict=True))


def main():
    short_clips = recordings()
    long_clips = [long_recording()]
    with tempfile.TemporaryDirectory() as folder:
        alone(convert, folder)
        # Greedy and told the language, faster-whisper does the least work that it can. Ours detects the language.
        least = {"beam_size": 1, "language": "en", "condition_on_previous_text": False}
        makers = {
            "int8": partial(ours, "int8"),
            "fp32": partial(ours, "fp32"),
            "int8 on openvino": partial(ours, "int8", "openvino"),
            "faster-whisper, greedy": partial(theirs, folder, **least),
            "faster-whisper's defaults": partial(theirs, folder),
        }
        for work, clips in (("five short files", short_clips), ("109 s with rising noise", long_clips)):
            times = race({name: partial(work_on, make, clips) for name, make in makers.items()}, rounds=3)
            errors = {name: alone(word_errors_of, make, clips) for name, make in makers.items()}
            seconds = sum(len(samples) for samples, _ in clips) / RATE
            name = f"Whisper base at int8, {work}"
            detail = f"{seconds / statistics.median(times['int8']):.0f} times real time"
            faster(name, times, "int8", "faster-whisper, greedy", 1, detail)
            for other in ("faster-whisper's defaults", "fp32", "int8 on openvino"):
                faster(name, times, "int8", other)
            word_count = sum(len(words.split()) for _, words in clips)
            others = "; ".join(f"{other} {count}" for other, count in errors.items() if other != "int8")
            target = f"<= {errors['faster-whisper, greedy']}"
            report(name, "word errors", [errors["int8"]], target, f"of {word_count} words; {others}")
