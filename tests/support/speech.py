"""Real speech: the LibriVox recordings of Debian's package pocketsphinx-testdata."""

import io
import os
import re
from pathlib import Path

import numpy as np
import pytest

from ultra_infer.media.audio import read_audio

WHISPER = "openai/whisper-tiny"
RATE = 16_000
FOLDER = Path(os.environ.get("POCKETSPHINX_TEST_DATA", "/usr/share/pocketsphinx/test/data")) / "librivox"


def recordings():
    """Each file, with its words as the package gives them."""
    if not FOLDER.is_dir():
        pytest.skip("install pocketsphinx-testdata, or set POCKETSPHINX_TEST_DATA")
    lines = re.findall(r"<s> (.*) </s> \((.*)\)", (FOLDER / "transcription").read_text())
    return {FOLDER / f"{stem}.wav": words for words, stem in lines}


def short_file():
    """A file of three seconds: 'He was not an ill-disposed young man.'"""
    return list(recordings())[1]


def samples(path):
    return read_audio(path).samples


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def passage(pause=0.0):
    """All files in a row, which take 25 seconds, each with a pause after it."""
    return np.concatenate([part for path in recordings() for part in (samples(path), silence(pause))])


def encoded(mono, container, codec, rate=44_100, layout="stereo", with_video=False):
    """The bytes of a file that FFmpeg has written."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        sound = output.add_stream(codec, rate=rate, layout=layout)
        if with_video:
            video = output.add_stream("mpeg4", rate=5, width=32, height=32)
            picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            output.mux([*video.encode(picture), *video.encode(None)])
        frame = av.AudioFrame.from_ndarray(mono[None], format="fltp", layout="mono")
        frame.sample_rate = RATE
        frame.pts = 0
        output.mux([*sound.encode(frame), *sound.encode(None)])
    return file.getvalue()
