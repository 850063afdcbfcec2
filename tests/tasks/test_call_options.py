"""Options for one call, and a task on a stream of frames."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import support
import ultra_infer as ui
from support.pictures import red_finder
from support.videos import moving_box
from ultra_infer.tasks.call_options import parse_query

ROW = {"x": np.ones((1, 2), np.float32)}


class Scaled(ui.ModelTask):
    takes = "arrays"
    fixed_options = ("table",)

    class Options(ui.Options):
        factor: float = 1.0
        offset: int = 0
        table: int = 0
        url: str = ""
        file: Path | None = None

    def postprocess(self, outputs, item):
        if meeting := getattr(self, "meeting", None):
            meeting.wait(20)
        return float(outputs["y"][0, 0]) * self.options.factor + self.options.offset


class Counted(ui.Pipeline):
    takes = "image"

    class Options(ui.Options):
        threshold: float = 0.5

    def predict(self, image, unit="boxes"):
        return {unit: len(self.uses["finder"].predict(image, score_threshold=self.options.threshold).boxes)}


@pytest.fixture
def scaled(tmp_path):
    with ui.load(support.save(support.DOUBLE, tmp_path / "m.onnx"), task=Scaled, options={"offset": 100}) as task:
        yield task


@pytest.fixture(scope="module")
def finder_file(tmp_path_factory):
    return red_finder(tmp_path_factory.mktemp("finder") / "m.onnx", "yolov8")


@pytest.fixture(scope="module")
def finder(finder_file):
    with ui.load(finder_file, task="detect") as task:
        yield task


def test_a_calls_options_replace_only_those_and_only_for_that_call(scaled):
    assert scaled.predict(ROW, factor=3) == 106
    assert scaled.batch_predict([ROW, ROW], factor=5) == [110, 110]
    assert scaled.predict(ROW) == 102


def test_calls_at_the_same_time_keep_their_own_options(scaled):
    scaled.meeting = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda factor: scaled.predict(ROW, factor=factor), (2, 3))) == [104, 106]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"facter": 2}, "Did you mean 'factor'"),
        ({"factor": "x"}, "factor: should be"),
        ({"table": 1}, "when the model is loaded"),
    ],
)
def test_a_wrong_option_is_refused(scaled, options, message):
    with pytest.raises(ui.InputError, match=message):
        scaled.predict(ROW, **options)


@pytest.mark.parametrize("name", ["url", "file"])
def test_a_request_cannot_set_a_text_unless_the_task_lists_it(name):
    with pytest.raises(ui.InputError, match="a request cannot set"):
        parse_query(Scaled.Options, [(name, "x")], ())
    assert parse_query(Scaled.Options, [(name, "007"), ("factor", "2")], [name]) == {name: "007", "factor": 2}


def test_a_pipeline_keeps_its_own_keywords(finder_file, tmp_path):
    (tmp_path / "p.yaml").write_text(f"uses: {{finder: {{model: {finder_file}, task: detect}}}}")
    with ui.load(tmp_path / "p.yaml", task=Counted) as pipeline:
        assert pipeline.predict(moving_box(1)[0]) == {"boxes": 1}
        assert pipeline.predict(moving_box(1)[0], unit="bolts", threshold=0.95) == {"bolts": 0}
        assert [result for _, result in pipeline.predict_frames(moving_box(2), threshold=0.95)] == [{"boxes": 0}] * 2


def test_the_options_of_a_stream_do_not_reach_calls_between_its_frames(finder):
    for frame, result in finder.predict_frames(moving_box(3), score_threshold=0.95):
        assert (len(result.boxes), len(finder.predict(frame).boxes)) == (0, 1)


def test_an_endless_stream_is_read_only_a_little_ahead(finder):
    taken = itertools.count()
    frames = (moving_box(1)[0] for _ in taken)
    pairs = finder.predict_frames(frames)
    assert len(list(itertools.islice(pairs, 20))) == 20
    pairs.close()
    assert next(taken) <= 20 + 2 * finder.batch_size + 4
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ultra-infer-read")]


def test_the_frames_before_a_failure_still_get_their_results(finder):
    def failing():
        yield from moving_box(3)
        raise ui.InputError("it broke off")

    pairs = []
    with pytest.raises(ui.InputError, match="it broke off"):
        pairs.extend(finder.predict_frames(failing()))
    assert len(pairs) == 3
