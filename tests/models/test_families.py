"""Finding model families through their entry points, and what happens when a plugin is wrong."""

import ast
import importlib
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import support
import ultra_infer as ui
from support.decoders import tiny_llama
from ultra_infer.models import conversion, idefics3
from ultra_infer.models.families import installed_families
from ultra_infer.sources.folder import ModelFolder

GUIDE = (support.ROOT / "docs" / "families.md").read_text()
PROBE = """
import numpy as np
from ultra_infer import nn

def build(checkpoint):
    with checkpoint.graph() as root:
        x = root.graph.input("x", np.float32, ["batch", 2])
        y = nn.Linear(root / "layer", 2, 2, bias=False)(x)
        root.graph.output(y, "y", np.float32, ["batch", 2])

FAMILY = nn.Family("probe", {"Probe": nn.Architecture("tensor", build)})
"""
X = {"x": np.array([[1, 2]], np.float32)}


@pytest.fixture
def install_family(tmp_path, monkeypatch):
    """Installs source code as the package `NAME_plugin`, whose `FAMILY` has the entry point NAME."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    modules = set()

    def install(name, source, version="1"):
        module = f"{name}_plugin"
        metadata = site / f"{module}-0.dist-info"
        metadata.mkdir(exist_ok=True)
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: {version}\n")
        (metadata / "entry_points.txt").write_text(f"[ultra_infer.models]\n{name} = {module}:FAMILY\n")
        (site / f"{module}.py").write_text(source)
        modules.add(module)
        sys.modules.pop(module, None)
        importlib.invalidate_caches()
        installed_families.cache_clear()

    yield install
    for module in modules:
        sys.modules.pop(module, None)
    installed_families.cache_clear()


@pytest.fixture
def probe(tmp_path):
    """A checkpoint of the architecture Probe, which doubles its input."""
    folder = tmp_path / "probe"
    folder.mkdir()
    save_file({"layer.weight": 2 * np.eye(2, dtype=np.float32)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architectures": ["Probe"], "model_type": "probe"}))
    return folder


def graph_of(folder):
    return min(conversion.convert(ModelFolder(folder), None, ui.Cache()).values())


def built_in_modules():
    """Return each family's module, or all of those in its package if it has one of its own."""
    homes = {".".join(installed.entry_point.module.split(".")[:3]) for installed in installed_families().families}
    return {name for name in sys.modules if ".".join(name.split(".")[:3]) in homes}


def imported_by(module):
    """Yield the full name of everything that a module's source imports."""
    for node in ast.walk(ast.parse(Path(sys.modules[module].__file__).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_built_in_family_imports_only_what_a_plugin_may():
    allowed = {"ultra_infer", *built_in_modules(), *(f"ultra_infer.{name}" for name in ui.__all__)}
    for package in ("ultra_infer.nn", "ultra_infer.graph"):
        allowed |= {package, *(f"{package}.{name}" for name in importlib.import_module(package).__all__)}
    libraries = {"numpy", "pydantic", *sys.stdlib_module_names}
    for module in built_in_modules():
        for name in imported_by(module):
            is_its_own = name.split(".")[:3] == module.split(".")[:3]
            assert name in allowed or is_its_own or name.partition(".")[0] in libraries, f"{module} imports {name}"


def test_a_plugin_builds_its_architecture(install_family, probe):
    with pytest.raises(ui.UnsupportedError, match="Probe, which has no builder"):
        ui.load(probe)
    install_family("probe", PROBE)
    with ui.load(probe) as model:
        assert model.predict(X)["y"].tolist() == [[2, 4]]


@pytest.mark.parametrize(
    ("source", "reason"),
    [("import no_such_module", "No module named 'no_such_module'"), ("FAMILY = {}", "nn.Family, got dict")],
)
def test_a_broken_plugin_is_named_and_the_others_still_work(install_family, probe, caplog, source, reason):
    install_family("broken", source)
    with pytest.raises(ui.UnsupportedError, match=f"'broken' .broken_plugin:FAMILY.* failed to load.*{reason}"):
        ui.load(probe)
    install_family("probe", PROBE)
    caplog.clear()
    ui.load(probe).close()
    assert caplog.text.count("'broken'") == 1


def test_two_families_for_one_architecture_are_an_error_only_for_that_architecture(install_family, probe, tiny):
    install_family("first", PROBE)
    install_family("second", PROBE)
    with pytest.raises(ui.ConfigError, match="Probe is claimed by more than one .*first_plugin.* and .*second_plugin"):
        ui.load(probe)
    assert conversion.is_buildable(ModelFolder(tiny))


def test_an_exception_in_a_build_shows_its_traceback_and_caches_nothing(install_family, probe, empty_cache):
    install_family("probe", PROBE.replace('root.graph.output(y, "y"', 'root.graph.output(y, {}["typo"]'))
    done = support.cli("inspect", probe)
    assert done.returncode != 0
    assert "probe_plugin.py" in done.stderr and "in build" in done.stderr and "KeyError: 'typo'" in done.stderr
    assert not [path for path in (empty_cache / "models").iterdir() if path.is_dir()]


def test_a_new_version_or_an_edit_of_a_plugin_builds_again(install_family, probe):
    graphs = []
    for source, version in ((PROBE, "1"), (PROBE, "1"), (PROBE, "2"), (f"{PROBE}# edited", "2")):
        install_family("probe", source, version)
        graphs.append(graph_of(probe))
    assert graphs[0] == graphs[1] and len(set(graphs)) == 3


def test_a_plugin_that_adds_an_architecture_to_a_model_type_leaves_the_others_alone(install_family, tiny):
    before = graph_of(tiny)
    install_family("more_llamas", PROBE.replace('nn.Family("probe"', 'nn.Family("llama"'))
    assert graph_of(tiny) == before
    assert conversion.default_context({"model_type": "llama"}) == 2048


def test_the_model_type_chooses_a_decoders_layers(tmp_path):
    with pytest.raises(ui.ModelError, match="lacks the weight 'model.layers.0.self_attn.q_proj.bias'"):
        graph_of(tiny_llama(tmp_path, model_type="qwen2"))
    with pytest.raises(ui.UnsupportedError, match="model_type: unknown choice 'vit'.*llama, mistral, phi3, qwen2"):
        graph_of(tiny_llama(tmp_path, model_type="vit"))


def test_too_few_layer_types_are_refused(tmp_path):
    with pytest.raises(ui.UnsupportedError, match="layer_types must have an entry for each"):
        graph_of(tiny_llama(tmp_path, model_type="qwen2", layer_types=["full_attention"]))


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"model_type": "llama"}, 2048),
        ({"model_type": "mistral"}, 131072),
        ({"model_type": "qwen2"}, 32768),
        ({"model_type": "idefics3", "text_config": {"model_type": "qwen3"}}, 32768),
        ({"model_type": "gpt_neox"}, 2048),
        ({}, 2048),
    ],
)
def test_a_family_states_its_default_context(config, context):
    assert conversion.default_context(config) == context


def test_a_family_may_borrow_an_image_processor():
    assert conversion.default_image_processor({"model_type": "resnet"}) == "ConvNext"
    assert conversion.default_image_processor({"model_type": "vit"}) is None
    assert conversion.default_image_processor({}) is None


def test_a_folder_without_weights_still_finds_its_tiling(tmp_path):
    for config in ({"architectures": ["Idefics3ForConditionalGeneration"]}, {"model_type": "idefics3"}):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert conversion.tiling_of(ModelFolder(tmp_path)) is idefics3.Tiling
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(ui.UnsupportedError, match="how to cut a picture into tiles"):
        conversion.tiling_of(ModelFolder(tmp_path))


def test_the_family_in_the_guide_runs(install_family, tmp_path):
    install_family("perceptron", re.findall(r"```python\n(# perceptron\.py\n.*?)```", GUIDE, re.DOTALL)[0])
    random = np.random.default_rng(0)
    shapes = {"hidden.weight": (5, 2), "hidden.bias": (5,), "classifier.weight": (3, 5), "classifier.bias": (3,)}
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    config = {"architectures": ["Perceptron"], "input_size": 2, "hidden_size": 5, "num_labels": 3}
    (folder / "config.json").write_text(json.dumps(config))
    hidden = np.maximum(X["x"] @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
    with ui.load(folder, precision="fp32") as model:
        logits = model.predict(X)["logits"]
    np.testing.assert_allclose(logits, hidden @ weights["classifier.weight"].T + weights["classifier.bias"], atol=1e-5)
