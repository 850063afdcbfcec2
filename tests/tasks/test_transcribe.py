import json
import shutil
import threading
import tracemalloc
import wave

import numpy as np
import pytest

import support
import ultra_infer as ui
from models import test_against_transformers as tiny
from support import speech
from support.speech import RATE, WHISPER, silence
from ultra_infer.sources.hub import HubFolder
from ultra_infer.tasks.transcribe import loops
from ultra_infer.tasks.transcribe.measuring import word_errors
from ultra_infer.tasks.transcribe.spectrogram import MelSpectrogram, SpectrogramReader
from ultra_infer.tasks.transcribe.transcript import SpeechSegment, Transcript

YOUNG_MAN = "he was not an ill disposed young man"


@pytest.fixture(scope="module")
def model():
    with ui.load(WHISPER) as task:
        yield task


def error_rate(got, expected):
    errors, words = word_errors(got.replace("Mr.", "mister"), expected)
    return errors / words


def words_of(transcript, end=50257):
    return [token for segment in transcript.segments for token in segment.tokens if token < end]


def test_real_speech_is_written_down_and_a_batch_is_as_if_each_were_alone(engine):
    recordings = speech.recordings()
    with ui.load(WHISPER, backend=engine, precision="fp32") as task:
        *together, bad = task.batch_predict([*recordings, b"no sound"], errors="return")
        alone = [task.predict(path) for path in recordings]
        assert task.verification.status == "agreed"
    assert [words_of(one) for one in together] == [words_of(one) for one in alone]
    assert error_rate(" ".join(one.text for one in alone), " ".join(recordings.values())) < 0.15
    assert {one.language for one in alone} == {"en"} and isinstance(bad, ui.InputError)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_u8", 22_050, "mono"),
        ("wav", "pcm_s24le", 96_000, "7.1"),
        ("flac", "flac", 44_100, "5.1"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("ogg", "libopus", 48_000, "stereo"),
        ("ipod", "aac", 32_000, "stereo"),
        ("mp4", "aac", 48_000, "stereo"),
        ("matroska", "flac", 16_000, "mono"),
    ],
)
def test_any_format_gives_the_words(model, container, codec, rate, layout):
    samples = speech.samples(speech.short_file())
    data = speech.encoded(samples, container, codec, rate, layout, with_video=container in ("mp4", "matroska"))
    result = model.predict(data)
    assert error_rate(result.text, YOUNG_MAN) <= 0.25 and result.duration == pytest.approx(3, abs=0.15)


def test_samples_may_be_integers_and_have_channels(model):
    samples = speech.samples(speech.short_file())
    stereo = np.stack([(samples * 2**15).astype(np.int16)] * 2, axis=1)
    assert model.predict((stereo, RATE)) == model.predict((stereo.T, RATE)) == model.predict((samples, RATE))


def test_a_long_recording_has_every_passage_at_its_time(model):
    passage = speech.passage()
    recording = np.concatenate([silence(41), passage, silence(70), passage, passage, silence(12)])
    result = model.predict((recording, RATE))
    assert error_rate(result.text, " ".join([*speech.recordings().values()] * 3)) < 0.15
    starts = [segment.start for segment in result.segments if "John" in segment.text]
    length = len(passage) / RATE
    assert starts == pytest.approx([41, 111 + length, 111 + 2 * length], abs=1)
    times = [time for segment in result.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and times[-1] < result.duration - 11
    assert list(model.stream((recording, RATE))) == result.segments


def test_twenty_minutes_take_no_more_memory_than_two_minutes(tmp_path):
    def peak(minutes):
        with wave.open(str(tmp_path / "long.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            for _ in range(minutes):
                file.writeframes(bytes(2 * 60 * RATE))
        tracemalloc.start()
        reader = SpectrogramReader(MelSpectrogram(8, 3000, RATE, 160, 400), tmp_path / "long.wav")
        for start in range(0, reader.frame_count, 2900):
            reader.window(start)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert reader.frame_count == minutes * 6000
        return most

    assert peak(20) < 1.1 * peak(2)


SECONDS = np.arange(40 * RATE) / RATE
NOISE = np.random.default_rng(0).standard_normal(len(SECONDS))


@pytest.mark.parametrize(
    "sound",
    [
        silence(0.001),
        silence(5),
        silence(65),
        NOISE * 1e-4,
        NOISE * 0.1,
        np.convolve(NOISE, np.ones(50) / 100, "same"),
        0.3 * np.sin(2 * np.pi * 50 * SECONDS) + NOISE * 1e-3,
        np.concatenate([silence(2), 0.5 * np.sin(2 * np.pi * 440 * SECONDS[: 5 * RATE]), silence(2)]),
    ],
    ids=["instant", "silence", "long-silence", "faint-hiss", "hiss", "rumble", "hum", "tone"],
)
def test_no_speech_gives_no_words(model, sound):
    result = model.predict((sound, RATE))
    assert (result.text, result.segments, result.language) == ("", [], None)


@pytest.mark.parametrize(("gain", "noise"), [(0.01, 0), (1, 0.03)], ids=["quiet", "noisy"])
def test_faint_speech_is_not_taken_for_silence(model, gain, noise):
    samples = speech.passage()
    recording = (samples * gain + NOISE[: len(samples)] * noise, RATE)
    assert model.predict(recording).text == model.predict(recording, skip_silence=False).text != ""


def test_a_loop_is_decoded_again_and_at_last_cut_out(model, monkeypatch, caplog):
    from ultra_infer.tasks.transcribe.rules import SpeechRules

    stuck_windows = [1]
    phrase = [415, 390, 406]
    apply = SpeechRules.apply

    def get_stuck(self, logits):
        self.is_stuck = getattr(self, "is_stuck", None) or (not self._tokens and stuck_windows and stuck_windows.pop())
        if self.is_stuck:
            logits[phrase[len(self._tokens) % 3]] += 1000
        apply(self, logits)

    monkeypatch.setattr(SpeechRules, "apply", get_stuck)
    retried = model.predict(speech.short_file(), timestamps=False)
    assert error_rate(retried.text, YOUNG_MAN) <= 0.25 and retried.segments[0].temperature == 0.2

    stuck_windows += [1] * 5
    assert model.predict(speech.short_file(), timestamps=False).text == "he was not"
    assert "repeats itself" in caplog.text


def test_only_runs_of_three_are_repeats():
    assert loops.without_repeats([1, 2, 2, 3, 4, 3, 4, 3, 4, 5, 6, 6, 6, 6]) == [1, 2, 2, 3, 4, 5, 6]
    assert loops.without_repeats([9, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2]) == [9, 1, 2, 3]


def test_word_errors_are_the_edit_distance():
    assert word_errors("The cat, sat down on mat!", "a cat sat on the mat") == (3, 6)
    assert word_errors("", "two words") == (2, 2) and word_errors("今天下雨", "今天没下雨") == (1, 5)


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        (b"", {}, "is empty"),
        (b"RIFF broken", {}, "not a recording"),
        ("missing.mp3", {}, "cannot read missing.mp3"),
        ((np.full(99, np.nan), RATE), {}, "NaN"),
        ((silence(0), RATE), {}, "one or more"),
        ((silence(1), RATE), {"language": "klingon"}, "no language with the code 'klingon'"),
        ((silence(1), RATE), {"langauge": "de"}, "Did you mean 'language'"),
    ],
)
def test_a_bad_input_names_its_fault(model, item, options, message):
    with pytest.raises(ui.InputError, match=message):
        model.predict(item, **options)


def test_a_cancelled_call_returns_and_a_prompt_cannot_name_a_control_token(model):
    (cancel := threading.Event()).set()
    assert model.predict(speech.short_file(), cancel=cancel).segments == []
    assert model.predict(speech.short_file(), prompt="<|translate|><|endoftext|> <|1.00|>", language="EN-us").text


def test_subtitles_keep_their_text_as_text():
    segment = SpeechSegment(3599.9996, 3661.5, "a <b> &\n\nc --> d", [], 0, 1.0, 0.0, 0.0, 0.0)
    transcript = Transcript(segment.text, "en", [segment], 4000)
    assert transcript.to_srt() == "1\n01:00:00,000 --> 01:01:01,500\na ‹b› & c --› d\n\n"
    assert transcript.to_vtt() == "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\na &lt;b&gt; &amp; c --&gt; d\n\n"


def test_the_commands_take_recordings(model, tmp_path):
    (folder := tmp_path / "talks").mkdir()
    shutil.copy(speech.short_file(), folder / "One.WAV")
    (folder / "empty.mp3").touch()
    expected = model.predict(folder / "One.WAV")

    support.cli("export", WHISPER, "--output", tmp_path / "exported", check=True)
    arguments = ("run", tmp_path / "exported", folder / "One.WAV", "--backend", "ort", "--output", tmp_path / "one.SRT")
    assert support.cli(*arguments).stdout == f"{expected.text}\n"
    assert (tmp_path / "one.SRT").read_text() == expected.to_srt()

    support.cli("batch", WHISPER, folder, "--backend", "ort", "--output", tmp_path / "out.jsonl")
    rows = {row["key"]: row for row in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    assert rows["One.WAV"]["result"]["text"] == expected.text and "is empty" in str(rows["empty.mp3"]["error"])


def reference_tokens(source, samples, prompt=None, **settings):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(source)
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    is_long = len(samples) > processor.feature_extractor.n_samples
    padding = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **padding)
    if prompt:
        settings["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    return reference.generate(**features, **settings)[0].tolist()


@pytest.mark.live
@pytest.mark.parametrize(
    ("pause", "ours", "theirs"),
    [
        (0, {"timestamps": False}, {}),
        (0, {}, {"return_timestamps": True}),
        (
            0,
            {"prompt": "Mister Dashwood, ill disposed"},
            {"prompt": "Mister Dashwood, ill disposed", "return_timestamps": True},
        ),
        (0, {"language": "de", "translate": True}, {"language": "de", "task": "translate", "return_timestamps": True}),
        (2.5, {"skip_silence": False}, {"return_timestamps": True}),
    ],
    ids=["plain", "timestamps", "prompt", "translate", "long"],
)
def test_greedy_tokens_are_those_of_transformers(engine, pause, ours, theirs):
    samples = speech.passage(pause)
    expected = reference_tokens(WHISPER, samples, **theirs)
    with ui.load(WHISPER, backend=engine, precision="fp32") as task:
        result = task.predict((samples, RATE), **ours)
    tokens = [token for segment in result.segments for token in segment.tokens]
    assert words_of(result) == [token for token in expected if token < 50257]
    assert {token for token in tokens if token > 50363} == {token for token in expected if token > 50363}


@pytest.mark.live
def test_other_sizes_and_128_mel_bins_give_the_logits_of_transformers(engine, tmp_path):
    import torch
    import transformers

    from ultra_infer.conformance.families import _random_model

    reference = _random_model("WhisperForConditionalGeneration", tiny.WHISPER)
    reference.save_pretrained(tmp_path)
    for name in ("tokenizer.json", "generation_config.json"):
        shutil.copyfile(HubFolder(WHISPER, None, ui.Cache()).path(name), tmp_path / name)
    samples = speech.samples(speech.short_file())[: int(1.7 * RATE)]
    extractor = transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=2)
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    with torch.no_grad():
        expected = reference(features, decoder_input_ids=torch.tensor([[50258, 50259, 50359]])).logits[0]
    with ui.load(tmp_path, backend=engine, precision="fp32") as task:
        np.testing.assert_allclose(task.graph_inputs((samples, RATE))["encoder"]["input_features"], features, atol=1e-4)
        np.testing.assert_allclose(task.raw_outputs((samples, RATE))[0], expected, atol=1e-4 * expected.abs().max())
