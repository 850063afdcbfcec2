"""The result of `transcribe`, and its forms as text, JSON and subtitles."""

import html
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class SpeechSegment:
    """A stretch of speech. `start` and `end` are seconds from the recording's start."""

    start: float
    end: float
    text: str
    tokens: list[int]
    """The ids that the model generated for it, with those of its times."""
    seek: int
    """The frame of the spectrogram at which its window starts."""
    compression_ratio: float
    """How well its window's text compresses. Above 2.4, the text is repetitive."""
    avg_logprob: float
    """The mean log probability of the tokens of its window. Below -1, the text is doubtful."""
    no_speech_prob: float
    """The model's probability that its window has no speech."""
    temperature: float
    """This is above 0 where the window was decoded again to get out of a loop."""


@dataclass(frozen=True)
class Transcript:
    """The words of a recording."""

    text: str
    language: str | None
    """The code of the spoken language, such as 'en'. It is None if there was no speech to tell it from."""
    segments: list[SpeechSegment]
    duration: float
    """The recording's length in seconds."""

    def to_dict(self) -> dict[str, Any]:
        """Return all fields as plain values, ready for JSON."""
        return asdict(self)

    def to_srt(self) -> str:
        """Return the segments as SubRip subtitles. That format cannot escape markup, so it gets other brackets."""
        cues = []
        for number, segment in enumerate(self.segments, 1):
            text = _one_line(segment.text).translate(_SRT_LOOKALIKES)
            cues.append(f"{number}\n{_timing(segment, ',')}\n{text}\n\n")
        return "".join(cues)

    def to_vtt(self) -> str:
        """Return the segments as WebVTT subtitles."""
        cues = [
            f"{_timing(segment, '.')}\n{html.escape(_one_line(segment.text), quote=False)}\n\n"
            for segment in self.segments
        ]
        return "".join(["WEBVTT\n\n", *cues])

    def __str__(self) -> str:
        return self.text


_SRT_LOOKALIKES = str.maketrans("<>{}", "‹›()")


def _one_line(text: str) -> str:
    """Return the text without line breaks, since an empty line would end its cue."""
    return " ".join(text.split())


def _timing(segment: SpeechSegment, decimal_mark: str) -> str:
    return f"{_clock_time(segment.start, decimal_mark)} --> {_clock_time(segment.end, decimal_mark)}"


def _clock_time(seconds: float, decimal_mark: str) -> str:
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    minutes, whole_seconds = divmod(whole_seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}{decimal_mark}{milliseconds:03}"
