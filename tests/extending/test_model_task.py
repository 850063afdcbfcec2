"""`ui.ModelTask` in the library."""

import enum
import io
import pickle
import re
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import support
import ultra_infer as ui
from support.projects import MEAN_COLOUR, write

DOUBLE = "g (float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }"


def plain(colour, width=20):
    return Image.new("RGB", (width, 10), colour)


def rows_of_each_run(task, call):
    rows = []
    with task.observing(lambda role, inputs, outputs: rows.append(len(next(iter(inputs.values()))))):
        results = call()
    return rows, results


class Pair(ui.ModelTask):
    takes = "json"

    def preprocess(self, item):
        return {"x": np.float32([item])}

    def postprocess(self, outputs, item):
        return outputs["y"].tolist()


def test_a_task_in_a_file_beside_its_deployment_gets_its_options(project, engine):
    with ui.load(project / "brightness.yaml", backend=engine) as task:
        result = task.predict(plain((10, 200, 30)))
        assert (result.colour, result.levels.tolist()) == ("green", [20, 400, 60])
        assert (task.task, task.backend_name, task.options.scale) == ("Brightness", engine, 2)
        assert pickle.loads(pickle.dumps(task)).predict(plain("blue")).colour == "blue"
    with pytest.raises(ui.InferenceError):
        task.predict(plain("red"))


def test_any_image_comes_as_upright_rgb(project):
    exif = Image.Exif()
    exif[0x0112] = 6
    plain("red").save(sideways := io.BytesIO(), "JPEG", exif=exif)
    blue_in_bgr = np.full((4, 6, 3), (255, 0, 0), np.uint8)
    with ui.load(project / "brightness.yaml") as task:
        results = task.batch_predict([sideways.getvalue(), blue_in_bgr, plain("lime").convert("P")])
    assert [(one.colour, one.size) for one in results] == [("red", (10, 20)), ("blue", (6, 4)), ("green", (20, 10))]


def test_an_exception_fails_only_its_item_and_shows_the_users_traceback(project):
    items = [plain("red"), plain("red", 13), plain("red", 14), plain("red", 15), b"no image", plain("blue")]
    with ui.load(project / "brightness.yaml") as task:
        first, in_preprocess, in_postprocess, refused, unreadable, last = task.batch_predict(items, errors="return")
        with pytest.raises(ui.InferenceError) as raised:
            task.predict(items[1])
    assert (first.colour, last.colour) == ("red", "blue")
    assert str(in_preprocess).startswith("item 1: Brightness.preprocess raised ZeroDivisionError: division by zero\n")
    assert re.search(r'brightness.py", line \d+, in preprocess\n +return 1 / 0', str(in_preprocess))
    assert "model_task.py" not in str(in_preprocess) and "KeyError: 'fourteen'" in str(in_postprocess)
    assert (type(refused), str(refused)) == (ui.InputError, "item 3: fifteen is too odd")
    assert type(unreadable) is ui.InputError and type(raised.value.__cause__) is ZeroDivisionError


@pytest.mark.parametrize(
    ("graph", "settings", "rows"),
    [
        (DOUBLE, {}, [5]),
        (DOUBLE, {"batch_size": 2}, [2, 2, 1]),
        (DOUBLE, {"shapes": {"x": {"min": [2, 2], "max": [3, 2]}}}, [3, 2]),
        (DOUBLE.replace("[n,", "[1,"), {"batch_size": 4}, [1] * 5),
        (DOUBLE.replace("[n,", "[4,"), {}, [4, 4]),
    ],
    ids=["dynamic", "batch_size", "shapes", "fixed at one", "fixed at four"],
)
def test_items_run_in_the_batches_that_the_model_takes(tmp_path, graph, settings, rows):
    with ui.load(support.save(graph, tmp_path / "m.onnx"), task=Pair, **settings) as task:
        seen, results = rows_of_each_run(task, lambda: task.batch_predict([[n, 1] for n in range(5)]))
        assert (seen, results) == (rows, [[[2 * n, 2]] for n in range(5)])
        assert task.predict([7, 8]) == [[14, 16]]


def test_outputs_without_a_row_for_each_item_are_not_shared_out(tmp_path):
    flattens = "g (float[n, 2] x) => (float[m] y) <int64[1] all = {-1}> { y = Reshape(x, all) }"
    with ui.load(support.save(flattens, tmp_path / "m.onnx"), task=Pair) as task:
        assert task.batch_predict([[1, 2], [3, 4]]) == [[1, 2], [3, 4]]


def test_a_first_axis_that_is_not_a_batch_axis_is_not_joined(tmp_path):
    class Running(Pair):
        def preprocess(self, item):
            return {"x": np.float32(item)}

    sums = "g (float[n] x) => (float[n] y) <int64 axis = {0}> { y = CumSum(x, axis) }"
    with ui.load(support.save(sums, tmp_path / "m.onnx"), task=Running) as task:
        assert task.batch_predict([[1, 2], [3, 4]]) == [[1, 3], [3, 7]]


def test_a_buffer_that_preprocess_reuses_does_not_mix_items_up(tmp_path):
    class Thrifty(Pair):
        def setup(self):
            self.buffer = np.zeros((1, 2), np.float32)

        def preprocess(self, item):
            self.buffer[0] = item
            return {"x": self.buffer}

    with ui.load(support.save(DOUBLE, tmp_path / "m.onnx"), task=Thrifty) as task:
        assert task.batch_predict([[1, 2], [3, 4]]) == [[[2, 4]], [[6, 8]]]


def test_a_predict_of_ones_own_is_what_a_batch_runs(tmp_path):
    class Twice(Pair):
        def predict(self, item):
            return super().predict(super().predict(item)[0])

    with ui.load(support.save(DOUBLE, tmp_path / "m.onnx"), task=Twice) as task:
        assert task.batch_predict([[1, 2]]) == [task.predict([1, 2])] == [[[4, 8]]]


def test_without_its_own_preprocess_an_image_task_uses_the_deployments_steps(tmp_path):
    class Named(ui.ModelTask):
        takes = "image"

        def postprocess(self, outputs, item):
            return self.labels[outputs["mean"].argmax()], outputs["mean"].max()

    steps = [{"resize": {"size": [8, 8]}}, {"normalize": {}}]
    model = support.save(MEAN_COLOUR, tmp_path / "m.onnx")
    with ui.load(model, task=Named, preprocess=steps, labels=["r", "g", "b"]) as task:
        assert task.predict(plain("blue")) == ("b", pytest.approx(1))


def test_steps_come_before_a_tasks_own_preprocess_and_cannot_be_silently_ignored(project):
    with ui.load(project / "brightness.yaml", preprocess=[f"{project}/steps.py:Invert"]) as task:
        assert task.predict(plain("yellow")).colour == "blue"
    with pytest.raises(ui.ConfigError, match="cannot normalize"):
        ui.load(project / "brightness.yaml", preprocess=[{"normalize": {}}])


def test_a_recording_comes_as_mono_samples_at_the_tasks_rate(tmp_path):
    class Peak(ui.ModelTask):
        takes = "audio"

        class Options(ui.Options):
            sample_rate: int | None = None

        def preprocess(self, item):
            return {"x": item.samples[None]}

        def postprocess(self, outputs, item):
            samples, rate = item
            pitch = np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
            return rate, round(pitch), round(float(outputs["y"][0]), 2)

    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(22050) / 22050)
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((2, 2, 22050, 0, "NONE", ""))
        file.writeframes(np.int16(np.stack([tone, tone * 0], 1) * 32768).tobytes())
    peak = "g (float[n, t] x) => (float[n] y) { y = ReduceMax<axes = [1], keepdims = 0>(x) }"
    model = support.save(peak, tmp_path / "m.onnx")

    with ui.load(model, task=Peak) as task:
        assert task.predict(tmp_path / "tone.wav") == (22050, 440, 0.25)
    with ui.load(model, task=Peak, options={"sample_rate": 16000}) as task:
        assert task.predict((tmp_path / "tone.wav").read_bytes()) == (16000, 440, 0.25)
        assert task.predict((tone, 22050)) == (16000, 440, 0.5)
        playlist = f"ffconcat version 1.0\nfile '{tmp_path / 'tone.wav'}'\n".encode()
        for bad in (b"", b"RIFF no sound", playlist, (tone[:0], 8000), (tone, 0), 7, tmp_path / "absent.wav"):
            with pytest.raises(ui.InputError):
                task.predict(bad)


def test_options_keep_their_spelling_and_their_paths_are_relative_to_the_file(tmp_path, monkeypatch):
    class Tagged(Pair):
        class Options(ui.Options):
            tag: str
            codes: list[str]
            count: int
            table: Path

    support.save(DOUBLE, write(tmp_path, "deep/m.onnx", ""))
    file = write(
        tmp_path, "deep/d.yaml", "model: m.onnx\noptions: {tag: 1.50, codes: [007, true], count: 007, table: t.txt}"
    )
    monkeypatch.chdir(tmp_path)
    with ui.load(file.relative_to(tmp_path), task=Tagged) as task:
        assert dict(task.options) == {
            "tag": "1.50",
            "codes": ["007", "true"],
            "count": 7,
            "table": tmp_path / "deep/t.txt",
        }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("task: clasify", "unknown task 'clasify'. Did you mean 'classify'?"),
        ("task: brightness.py", "name the class too"),
        ("task: brightness.py:Brightnes", "has no 'Brightnes'. Did you mean 'Brightness'?"),
        ("task: brigthness.py:Brightness", "brigthness.py: No such file"),
        ("task: brightness.py:Light", "Light is not a task"),
        ("task: no_such.package:Task", "no module 'no_such.package' is installed"),
        ("task: broken.py:Task", "importing broken.py raised SyntaxError"),
        ("task: needy.py:Task", "import absent_library"),
        ("task: vague.py:Untold", "Untold must say what it takes"),
        ("task: vague.py:Misspelt", "Did you mean 'image'?"),
        ("task: vague.py:Idle", "Idle must define predict"),
        ("preprocess: [steps.py:Invret]", "Did you mean 'Invert'?"),
        ("preprocess: [sharpen]", "unknown step 'sharpen'"),
    ],
)
def test_a_wrong_name_or_class_is_reported_with_its_line(project, line, message):
    write(project, "broken.py", "class Task(")
    write(project, "needy.py", "import absent_library")
    classes = "class Untold(ui.ModelTask): pass\nclass Misspelt(ui.ModelTask): takes = 'imgae'\n"
    write(project, "vague.py", f"import ultra_infer as ui\n{classes}class Idle(ui.Pipeline): takes = 'text'")
    with pytest.raises(ui.ConfigError, match=r"wrong.yaml, line 2: (task|preprocess\[0\]): ") as raised:
        ui.load(write(project, "wrong.yaml", f"model: mean.onnx\n{line}"))
    assert message in str(raised.value)


def test_a_wrong_option_is_reported_with_its_line(project):
    file = write(project, "wrong.yaml", "task: brightness.py:Brightness\nmodel: mean.onnx\noptions:\n  scael: 2")
    with pytest.raises(ui.ConfigError, match="line 4: options.scael: unknown key. Did you mean 'scale'?"):
        ui.load(file)


def test_an_exception_in_setup_shows_its_traceback(tmp_path):
    class Unready(Pair):
        def setup(self):
            raise OSError("no table")

    with pytest.raises(ui.ConfigError, match=r'(?s)raised OSError: no table.*raise OSError\("no table"\)'):
        ui.load(support.save(DOUBLE, tmp_path / "m.onnx"), task=Unready)


def test_files_of_one_name_do_not_clash_and_an_edit_is_seen(project, tmp_path):
    other = support.projects.project(tmp_path / "other")
    write(other, "palette.py", "NAMES = ['rouge', 'vert', 'bleu']")
    tasks = [ui.load(folder / "brightness.yaml") for folder in (project, other, project)]
    assert [task.predict(plain("red")).colour for task in tasks] == ["red", "rouge", "red"]

    source = project / "brightness.py"
    source.write_text(source.read_text().replace("NAMES[levels.argmax()]", "NAMES[levels.argmax()].upper()"))
    assert ui.load(project / "brightness.yaml").predict(plain("red")).colour == "RED"


def test_an_axis_that_counts_hits_is_not_taken_for_the_batch_when_their_lengths_agree(tmp_path):
    hits = "g (float[n, 2] x) => (float[k] y) { z = Cast<to = 9>(x)  all = Constant<value_ints = [-1]>() "
    hits += "flat = Reshape(z, all)  y = Compress(x, flat) }"
    with ui.load(support.save(hits, tmp_path / "m.onnx"), task=Pair, backend="ort") as task:
        assert task.batch_predict([[5, 7], [0, 0]]) == [[5, 7], []]


def test_a_batch_axis_without_a_shared_name_is_found_by_inference(tmp_path):
    unnamed = "g (float[?, 2] x) => (float[rows, 2] y) { y = Add(x, x) }"
    with ui.load(support.save(unnamed, tmp_path / "m.onnx"), task=Pair) as task:
        assert rows_of_each_run(task, lambda: task.batch_predict([[1, 2], [3, 4]])) == ([2], [[[2, 4]], [[6, 8]]])


def test_a_task_of_several_graphs_fails_only_the_item_that_it_raises_on(tmp_path):
    (example,) = re.findall(r"```python\n([^`]*class Scorer[^`]*)```", (support.ROOT / "docs/extending.md").read_text())
    write(tmp_path, "scorer.py", "import numpy as np\nimport ultra_infer as ui\n" + example)
    support.save(DOUBLE, tmp_path / "m.onnx")
    file = write(
        tmp_path, "d.yaml", "task: scorer.py:Scorer\ngraphs: {encoder: {model: m.onnx}, head: {model: m.onnx}}"
    )
    items = [{"x": np.zeros((0, 2), np.float32)}, {"x": np.float32([[1, 2]])}]
    bad, good = ui.load(file).batch_predict(items, errors="return")
    assert "Scorer.predict raised ValueError" in str(bad) and good == {"score": 8}


def test_an_exception_in_example_shows_its_traceback(tmp_path):
    class Unsure(Pair):
        def example(self):
            return [][0]

    with pytest.raises(ui.ConfigError, match="Unsure.example raised IndexError"):
        ui.load(support.save(DOUBLE, tmp_path / "m.onnx"), task=Unsure).warm_up()


def test_a_result_may_have_fields_called_draw_and_save_and_enums_as_keys(tmp_path):
    @dataclass
    class Odds:
        draw: float
        save: dict

    task = ui.load(support.save(DOUBLE, tmp_path / "m.onnx"), task=Pair)
    result = Odds(0.5, {enum.Enum("Side", {"HOME": "home"}).HOME: 1})
    task.save(result, None, path := tmp_path / f"out{task.output_suffix(result)}")
    assert path.read_text() == '{"draw": 0.5, "save": {"home": 1}}\n'
