"""Code runs only where the user named it."""

import shutil

import pytest
from PIL import Image

import support
import ultra_infer as ui
from support.projects import project, write
from ultra_infer.sources import hub

RED = Image.new("RGB", (20, 10), "red")
TASK = "task: brightness.py:Brightness\nmodel: mean.onnx\n"
FOUND_FILES = {
    "a task": TASK,
    "a module": "task: this:Task\nmodel: mean.onnx",
    "a step": "task: classify\nmodel: mean.onnx\npreprocess: [brightness.py:Light]",
    "its own trust": TASK + "trust_code: true",
    "a use": "task: tensor\nuses: {inner: brightness.yaml}",
    "a use in place": "task: tensor\nuses: {a: {task: 'brightness.py:Light', model: mean.onnx, trust_code: true}}",
}


@pytest.fixture
def stranger(tmp_path):
    """A model folder whose code leaves a mark when it is imported."""
    folder = project(tmp_path / "stranger")
    with (folder / "brightness.py").open("a") as file:
        file.write(f"\nopen({str(tmp_path / 'imported')!r}, 'w').close()\n")
    write(folder, "deploy.yaml", TASK)
    return folder


@pytest.mark.parametrize("text", FOUND_FILES.values(), ids=FOUND_FILES)
@pytest.mark.parametrize(
    "route", ["{}", "model: {}", "graphs: {{model: {{model: {}}}}}", "task: tensor\nuses: {{a: {}}}"]
)
def test_a_folders_own_file_that_names_code_is_refused_before_any_import(stranger, tmp_path, text, route):
    write(stranger, "deploy.yaml", text)
    source = stranger if route == "{}" else write(tmp_path, "mine.yaml", route.format(stranger))
    with pytest.raises(ui.ConfigError, match=r"yaml, line \d: .*--trust-code"):
        ui.load(source)
    assert not (tmp_path / "imported").exists()


def test_it_runs_with_trust_code_or_when_the_user_names_the_file(stranger, tmp_path):
    mine = write(tmp_path, "mine.yaml", "model: stranger\ntrust_code: true")
    for source, settings in ((stranger, {"trust_code": True}), (stranger / "deploy.yaml", {}), (mine, {})):
        assert ui.load(source, **settings).predict(RED).colour == "red"

    RED.save(tmp_path / "red.png")
    refused = support.cli("run", stranger, tmp_path / "red.png")
    assert refused.returncode == 2 and "--trust-code" in refused.stderr
    assert "colour: red" in support.cli("run", stranger, tmp_path / "red.png", "--trust-code").stdout


def test_code_that_the_user_replaces_needs_no_trust_and_is_not_imported(stranger, tmp_path):
    assert ui.load(stranger, task="tensor").task == "tensor"
    assert ui.load(write(tmp_path, "mine.yaml", "model: stranger\ntask: tensor")).task == "tensor"
    assert not (tmp_path / "imported").exists()


def test_of_a_hub_repository_only_the_deployment_file_is_fetched_until_it_is_trusted(stranger, tmp_path, monkeypatch):
    import huggingface_hub

    snapshot, fetched = tmp_path / "snapshots" / "abc", []

    def download(repository, name, **more):
        fetched.append(name)
        snapshot.mkdir(parents=True, exist_ok=True)
        return shutil.copy(stranger / name, snapshot)

    files = sorted(path.name for path in stranger.iterdir())
    monkeypatch.setenv("ULTRA_INFER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "_ask_hub", lambda *key: {"commit": "abc", "files": files})
    monkeypatch.setattr(hub, "_snapshots", lambda repository: snapshot.parent)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)

    with pytest.raises(ui.ConfigError, match="--trust-code"):
        ui.load("someone/light")
    assert fetched == ["deploy.yaml"] and not (tmp_path / "imported").exists()
    with ui.load("someone/light", trust_code=True, options={"scale": 2}) as task:
        assert task.predict(RED).levels.tolist() == [510, 0, 0]
