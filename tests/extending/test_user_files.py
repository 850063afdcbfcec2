"""The modules and the data files beside a user's code."""

import json
import shutil
import sys
import types

import pytest

import support
import ultra_infer as ui
from support.projects import write
from ultra_infer.deploy.description import describe
from ultra_infer.tools.batch.job import run_job
from ultra_infer.tools.export import export

TASK = """
import numpy as np

import ultra_infer as ui
{imports}


class Mine(ui.ModelTask):
    takes = "text"
{options}
    def preprocess(self, text):
        return {{"x": np.zeros((1, 2), np.float32)}}

    def postprocess(self, outputs, text):
        {body}
"""
PATH_OPTIONS = """
    class Options(ui.Options):
        class Inner(ui.Options):
            file: Path

        usual: Path = Path("a.txt")
        several: list[Path]
        inner: Inner
        aliased: Path = pydantic.Field(alias="vocab-file")
"""


def deployment(folder, body, imports="", options="", settings=""):
    write(folder, "mine.py", TASK.format(imports=imports, options=options, body=body))
    support.save(support.DOUBLE, folder / "m.onnx")
    return write(folder, "mine.yaml", f"task: mine.py:Mine\nmodel: m.onnx\n{settings}")


def test_each_folder_gets_its_own_helpers_also_in_a_method_and_after_an_edit(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", types.SimpleNamespace(WORD="the program's"))
    path_before, files = list(sys.path), []
    for name in ("x", "y"):
        write(tmp_path / name, "helpers.py", f"WORD = {name!r}")
        files.append(deployment(tmp_path / name, "import helpers; return helpers.WORD"))
    assert [task.predict("") for task in map(ui.load, files)] == ["x", "y"]

    write(tmp_path / "x", "helpers.py", "WORD = 'z'")
    assert ui.load(files[0]).predict("") == "z"
    assert sys.path == path_before and not list(tmp_path.rglob("__pycache__"))


def test_a_pipeline_that_imports_a_tasks_file_gets_the_same_classes(tmp_path):
    deployment(tmp_path, "return self")
    code = "import ultra_infer as ui\nfrom mine import Mine\nclass Pipe(ui.Pipeline):\n    takes = 'text'\n"
    write(tmp_path, "pipe.py", code + "    def predict(self, text): return isinstance(self.uses['a'], Mine)")
    assert ui.load(write(tmp_path, "pipe.yaml", "task: pipe.py:Pipe\nuses: {a: mine.yaml}")).predict("") is True


def test_export_copies_packages_and_late_imports_and_nothing_else(tmp_path):
    home = tmp_path / "home"
    write(home, "words/__init__.py", "from .short import A")
    write(home, "words/short.py", "from base import A")
    write(home, "plain/deep.py", "B = 'b'")
    write(home, "base.py", "A = 'a'")
    write(home, "unrelated.py", "")
    write(home, "onnx/notes.py", "")
    file = deployment(home, "import plain.deep; return words.A + plain.deep.B", "import onnx.helper\nimport words")
    export(describe(file, {}), tmp_path / "out")
    shutil.rmtree(home)

    copied = {path.relative_to(tmp_path / "out/code").as_posix() for path in (tmp_path / "out").rglob("*.py")}
    assert copied == {"mine.py", "base.py", "words/__init__.py", "words/short.py", "plain/deep.py"}
    assert ui.load(tmp_path / "out" / "deploy.yaml").predict("") == "ab"


def test_every_path_in_options_is_relative_to_the_file_is_exported_and_belongs_to_a_job(tmp_path, monkeypatch):
    home = tmp_path / "home"
    for name in "abcd":
        write(home, f"{name}.txt", name)
        write(tmp_path, f"{name}.txt", "the working folder's")
    monkeypatch.chdir(tmp_path)
    body = "o = self.options; return [p.read_text() for p in (o.usual, *o.several, o.inner.file, o.aliased)]"
    settings = "options: {several: [b.txt, c.txt], inner: {file: c.txt}, vocab-file: d.txt}"
    file = deployment(home, body, "import pydantic\nfrom pathlib import Path", PATH_OPTIONS, settings)

    job = (describe(file, {}), write(tmp_path, "rows.csv", "text\nhello"), tmp_path / "out.jsonl")
    run_job(*job)
    assert json.loads(job[2].read_text())["result"] == list("abccd")

    export(describe(file, {}), tmp_path / "out")
    write(home, "d.txt", "edited")
    with pytest.raises(ui.ConfigError, match="different file that an option names"):
        run_job(*job)
    shutil.rmtree(home)
    assert ui.load(tmp_path / "out", trust_code=True).predict("") == list("abccd")


def test_paths_keep_their_base_where_a_pipelines_folder_is_named_as_a_model(tmp_path, monkeypatch):
    deployment(tmp_path / "inner", "return 0")
    code = """
        from pathlib import Path
        import ultra_infer as ui
        class Pipe(ui.Pipeline):
            takes = "text"
            class Options(ui.Options):
                own: Path
                outer: Path
                flag: Path
            def predict(self, text): ...
    """
    write(tmp_path, "inner/pipe.py", code)
    write(tmp_path, "inner/deploy.yaml", "task: pipe.py:Pipe\nuses: {a: mine.yaml}\noptions: {own: v.txt}")
    file = write(tmp_path, "outer/d.yaml", "model: ../inner\ntrust_code: true\noptions: {outer: v.txt}")
    monkeypatch.chdir(tmp_path)
    folders = {name: path.parent.resolve() for name, path in ui.load(file, options={"flag": "v.txt"}).options}
    assert folders == {"own": tmp_path / "inner", "outer": tmp_path / "outer", "flag": tmp_path}
