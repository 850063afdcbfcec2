"""Every command works on a task and a pipeline of one's own, with no more code."""

import io
import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

import support
import ultra_infer as ui
from support.projects import two_colours, write
from support.servers import serving

KINDS = """
import numpy as np
from PIL import Image

import ultra_infer as ui


class Doubling(ui.ModelTask):
    def postprocess(self, outputs, item):
        return outputs["y"][0].tolist()


class Text(Doubling):
    takes = "text"

    def preprocess(self, text):
        return {"x": np.float32([[len(text), text.count(" ")]])}


class Json(Doubling):
    takes = "json"

    def preprocess(self, item):
        return {"x": np.float32([[item["Width"], item["height"]]])}


class Arrays(Doubling):
    takes = "arrays"


class Painter(Text):
    def postprocess(self, outputs, item):
        return Image.new("RGB", tuple(int(side) for side in outputs["y"][0]))


class Odd(Text):
    def postprocess(self, outputs, item):
        return {"kinds": {1, 2}}
"""


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    two_colours("red", "blue").save(folder / "a.png")
    two_colours("red", "blue", (26, 20)).save(folder / "bad.png")
    two_colours("lime", "red").save(folder / "c.png")
    return folder


@pytest.fixture
def kinds(tmp_path):
    write(tmp_path, "kinds.py", KINDS)
    support.save(support.DOUBLE, tmp_path / "double.onnx")
    names = ("Text", "Json", "Arrays", "Painter", "Odd")
    text = "task: kinds.py:{}\nmodel: double.onnx\nbackend: ort"
    return {name.lower(): write(tmp_path, f"{name.lower()}.yaml", text.format(name)) for name in names}


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def succeeds(*arguments, **more):
    done = support.cli(*arguments, **more)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_run_prints_and_saves_results_and_shows_the_traceback_of_a_failed_item(project, photos, tmp_path):
    done = support.cli("run", project / "halves.yaml", photos, "--json", "--output", tmp_path / "out")
    assert [line["colours"] for line in json_lines(done.stdout)] == [["red", "blue"], ["green", "red"]]
    assert done.returncode == 2 and "bad.png: Brightness.preprocess raised" in done.stderr and "1 / 0" in done.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.npz", "c.npz"]
    assert np.load(tmp_path / "out" / "c.npz")["levels"].tolist() == [0, 510, 0]

    printed = succeeds("run", project / "brightness.yaml", photos / "c.png", "--output", tmp_path / "one.json")
    assert "levels: float32[3]" in printed and "size: [40, 20]" in printed
    assert json.loads((tmp_path / "one.json").read_text())["size"] == [40, 20]


def test_run_uses_a_results_own_draw_and_save(project, photos, tmp_path):
    methods = """    size: tuple

    def draw(self, image):
        return image.resize((3, 2))

    def save(self, path):
        np.save(path, self.levels)
"""
    source = project / "brightness.py"
    source.write_text(source.read_text().replace("    size: tuple\n", methods))
    for output in ("drawn", "levels.npy"):
        succeeds(
            "run", project / "brightness.yaml", photos / "a.png", "--output", tmp_path / output, "--backend", "ort"
        )
    assert Image.open(tmp_path / "drawn" / "a.png").size == (3, 2) and np.load(tmp_path / "levels.npy").shape == (3,)

    before = (photos / "a.png").read_bytes()
    done = support.cli("run", project / "brightness.yaml", photos / "a.png", "--output", photos)
    assert "would overwrite the input" in done.stderr and (photos / "a.png").read_bytes() == before


def test_each_kind_of_item_is_read_from_arguments_and_rows(kinds, tmp_path):
    np.savez(tmp_path / "pair.npz", x=np.float32([[3, 1]]))
    write(tmp_path, "size.json", '{"Width": 3, "height": 1}')
    for kind, arguments, rows in (
        ("text", ["a b"], "Text\r\na b\r\n"),
        ("json", [tmp_path / "size.json", '{"Width": 3, "height": 1}'], "key;Width;height\nk;3;1\n"),
        ("arrays", [tmp_path / "pair.npz"], "file\npair.npz\n"),
    ):
        results = [line["result"] for line in json_lines(succeeds("run", kinds[kind], *arguments, "--json"))]
        assert results == [[6, 2]] * len(arguments)
        succeeds("batch", kinds[kind], write(tmp_path, "rows.csv", rows), "--output", tmp_path / f"{kind}.jsonl")
        assert json.loads((tmp_path / f"{kind}.jsonl").read_text())["result"] == [6, 2]


@pytest.mark.parametrize("ray", [[], pytest.param(["--ray", "local"], marks=pytest.mark.live)], ids=["here", "on Ray"])
def test_batch_records_a_failed_item_and_does_not_resume_with_other_code(project, photos, tmp_path, loopback_only, ray):
    command = ["batch", project / "halves.yaml", photos, "--output", tmp_path / "out.jsonl"]
    succeeds(*command, *ray, env=loopback_only)
    lines = {line["key"]: line for line in json_lines((tmp_path / "out.jsonl").read_text())}
    assert lines["c.png"]["result"] == {"colours": ["green", "red"], "levels": [0, 510, 0]}
    assert 'brightness.py", line' in lines["bad.png"]["error"] and len(lines) == 3

    assert json.loads(succeeds(*command, "--json"))["resumed"] == 3
    write(project, "palette.py", "NAMES = 'rgb'")
    assert "cannot be resumed" in support.cli(*command).stderr


def test_the_server_reads_each_kind_of_item_and_keeps_tracebacks_to_its_log(project, photos, kinds):
    np.savez(packed := io.BytesIO(), x=np.float32([[3, 1]]))
    np.savez_compressed(bomb := io.BytesIO(), x=np.zeros(2**27, np.uint8))
    log = []
    with serving(project / "halves.yaml", *kinds.values(), log=log) as server:

        def post(name, **request):
            return server.http.post(f"/v1/models/{name}/predict", **request)

        assert post("halves", content=(photos / "a.png").read_bytes()).json()["colours"] == ["red", "blue"]
        for name, request in (
            ("text", {"content": "é b".encode()}),
            ("text", {"json": {"text": "a b"}}),
            ("json", {"json": {"Width": 3, "height": 1}}),
            ("arrays", {"json": {"x": [[3, 1]]}}),
            ("arrays", {"content": packed.getvalue()}),
        ):
            assert post(name, **request).json() == [6, 2]
        assert Image.open(io.BytesIO(post("painter", content=b"a b").content)).size == (6, 2)

        for name, content in (
            ("halves", str(photos / "a.png").encode()),
            ("text", b"\xff"),
            ("json", b"{"),
            ("arrays", b'{"x": [[1], [2, 3]]}'),
            ("arrays", json.dumps(str(photos / "a.npz")).encode()),
            ("arrays", bomb.getvalue()),
        ):
            assert post(name, content=content).status_code == 400

        failed = post("halves", content=(photos / "bad.png").read_bytes())
        assert failed.status_code == 500 and "ZeroDivisionError" in failed.text and "brightness.py" not in failed.text
        assert "the result holds a set" in post("odd", content=b"a").text
        assert post("halves", content=(photos / "c.png").read_bytes()).status_code == 200
    assert "return 1 / 0" in log[0]


@pytest.mark.parametrize("name", ["brightness", "halves"])
def test_bench_inspect_and_prepare(project, name, empty_cache, photos):
    file = project / f"{name}.yaml"
    (row,) = json.loads(
        succeeds("bench", file, "--json", "--seconds", 0, "--backend", "openvino", "--precision", "fp32")
    )
    assert row["backend"] == "openvino" and row["latency_ms"] > 0 and row["error"] < 1e-5

    report = json.loads(succeeds("inspect", file, "--json", "--backend", "ort"))
    roles = {"brightness": ["model"], "halves": ["left/model", "right/model"]}[name]
    assert (report["task"], list(report["graphs"])) == (name.title(), roles)

    succeeds("prepare", file)
    succeeds("run", file, photos / "a.png", "--no-rebuild")


@pytest.mark.parametrize("name", ["brightness", "halves"])
def test_tune_writes_a_deployment_that_moves_with_its_code(project, photos, tmp_path, name):
    output = project / "tuned" / "fast.yaml"
    arguments = [photos / "a.png", photos / "c.png", "--output", output, "--backend", "openvino", "--seconds", 0]
    report = json.loads(succeeds("tune", project / f"{name}.yaml", *arguments, "--json"))
    assert report["chosen"]["error"] < 1e-5 and "field of the result" in report["gate"]

    moved = shutil.move(project, tmp_path / "elsewhere")
    with ui.load(moved / "tuned" / "fast.yaml") as task:
        result = task.result_as_json(task.predict(two_colours("red", "red")))
        assert (task.backend_name, result["levels"]) == ("openvino", [510, 0, 0])


def test_an_exported_pipeline_has_its_code_and_runs_elsewhere_once_trusted(project, photos, tmp_path):
    write(project, "halves.yaml", (project / "halves.yaml").read_text() + "backend: ort\n")
    succeeds("export", project / "halves.yaml", "--output", tmp_path / "out", "--parts", 2, "--graph", "right")
    shutil.rmtree(project)
    folder = shutil.move(tmp_path / "out", tmp_path / "moved")
    assert list(yaml.safe_load((folder / "uses/right/deploy.yaml").read_text())["graphs"]) == ["model.0", "model.1"]

    assert "--trust-code" in support.cli("run", folder, photos / "a.png").stderr
    line = json.loads(succeeds("run", folder, photos / "a.png", "--trust-code", "--backend", "openvino", "--json"))
    assert (line["colours"], line["backend"]) == (["red", "blue"], "openvino")
    outer = write(tmp_path, "outer.yaml", "model: moved\ntrust_code: true\nuses: {left: {options: {scale: 1}}}")
    assert ui.load(outer).predict(photos / "a.png")["levels"].tolist() == [255, 0, 0]


def test_trace_and_diff_get_what_the_users_code_gives_a_graph(project, photos, tmp_path, kinds):
    succeeds("trace", project / "halves.yaml", photos / "a.png", "--graph", "right", "--output", tmp_path / "trace")
    assert np.load(tmp_path / "trace" / "inputs.npz")["x"].mean((0, 2, 3)).tolist() == [0, 0, 255]
    assert "no divergence" in succeeds("diff", project / "brightness.yaml", photos / "a.png", "--backend", "openvino")
    assert "sum = 8.0" in succeeds("trace", kinds["json"], '{"Width": 3, "height": 1}')


def test_the_dumps_of_a_used_deployment_are_the_pipelines(project):
    with ui.load(project / "halves.yaml", uses={"left": {"dumps": ["mean"]}}) as task, task.dumping() as dumps:
        task.predict(two_colours("red", "blue"))
    assert {name: array.tolist() for name, array in dumps.items()} == {"left/model/mean": [[255, 0, 0]]}


def test_a_title_above_a_json_tasks_header_is_named(kinds, tmp_path):
    rows = write(tmp_path, "rows.csv", "Sizes,,\nkey,Width,height\nk,3,1\n")
    done = support.cli("batch", kinds["json"], rows, "--output", tmp_path / "out.jsonl")
    assert "line 2: the value 'Width' is in a column that has no name" in done.stderr
