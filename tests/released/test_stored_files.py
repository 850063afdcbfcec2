"""Files that a release wrote or read still work: deployments, exported folders, traces, batch jobs and the cache.

A later release adds its own samples with `make_samples.py`. The older ones stay, and must keep passing.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import yaml

import ultra_infer as ui
from released.comparing import read_output
from released.running import INPUTS, files_under, item_for, json_of, output_of, run_command, sine_fingerprint
from ultra_infer import debug

INT8_TOLERANCE = 0.03
"""CPUs with and without VNNI round differently."""


def names_of(pattern: str) -> list[str]:
    """Return the samples that match the pattern in any format's folder, as paths relative to that folder."""
    formats = Path(__file__).parent.glob("format-*")
    return sorted({path.relative_to(folder).as_posix() for folder in formats for path in folder.glob(pattern)})


def skip_if_absent(sample: str) -> None:
    if not Path(sample).exists():
        pytest.skip("this sample came with another format")


def answer_of(source, **overrides) -> dict:
    """Load a deployment, and return what it says of itself and its answer for its task's sample input."""
    with ui.load(source, **overrides) as model:
        item = item_for(model.task)
        if model.task == "generate" and "vision" in str(source):
            item = [Path(INPUTS["classify"]), item]
        result = model.predict(item)
        answer = {"task": model.task, "batch_size": model.batch_size, "precision": model.precision, "result": result}
        if model.task == "ocr":
            answer["drawn"] = result.draw(item)
    return answer


EXPORTS = names_of("exports/*")
JOBS = names_of("jobs/*/")


@pytest.mark.parametrize("deployment", names_of("deployments/*.yaml") + names_of("tuned/*.yaml"))
def test_a_deployment_file_gives_the_same_answer(samples, as_released, deployment):
    skip_if_absent(deployment)
    answer = answer_of(deployment) | {"name": json_of("inspect", deployment, "--backend", "ort")["name"]}
    if "int8" in deployment:
        as_released(answer, INT8_TOLERANCE)
    else:
        as_released(answer)


@pytest.mark.parametrize("name", ["every-key", "hpi-config", "several-graphs"])
def test_a_deployments_runtime_settings_take_effect(samples, as_released, name):
    with ui.load(f"deployments/{name}.yaml") as model, model.dumping() as dumps:
        model.predict(item_for(model.task))
        as_released({"backend": model.backend_name, "device": model.device, "dumps": dumps})


@pytest.mark.parametrize("source", ["deployments/ocr.yaml", "exports/ocr"])
def test_a_stored_font_is_drawn_with(samples, source):
    skip_if_absent(source)
    assert answer_of(source)["drawn"] != answer_of(source, options={"font": None})["drawn"]


@pytest.mark.parametrize("export", EXPORTS)
def test_an_exported_folder_gives_the_same_answer(samples, as_released, export):
    skip_if_absent(export)
    # A folder must need nothing beside itself.
    Path("models").rename("moved-models")
    Path("deployments").rename("moved-deployments")
    as_released(answer_of(export))


@pytest.mark.parametrize("export", EXPORTS)
def test_an_exported_folder_serves_as_another_files_model(samples, as_released, export):
    skip_if_absent(export)
    outer = Path("elsewhere", f"{Path(export).name}.yaml")
    outer.parent.mkdir()
    settings = {"model": f"../{export}", "backend": "ort"}
    # The first release needs these two files to be named again.
    if Path(export, "font.ttf").exists():
        settings["options"] = {"font": f"../{export}/font.ttf"}
    if Path(export, "host.safetensors").exists():
        settings["host_tensors"] = f"../{export}/host.safetensors"
    outer.write_text(yaml.safe_dump(settings))
    as_released(answer_of(outer))


@pytest.mark.parametrize("export", EXPORTS)
def test_an_exported_folder_can_be_exported_again(samples, as_released, export):
    skip_if_absent(export)
    again = Path("again", Path(export).name)
    output_of("export", export, "--output", again)
    settings = yaml.safe_load((again / "deploy.yaml").read_text())
    for graph in settings["graphs"].values():
        assert len(graph.pop("sha256")) == 64  # How ONNX lays out a file may change.
    as_released({"files": dict.fromkeys(files_under(again)), "settings": settings, "answer": answer_of(again)})


def test_a_changed_graph_in_an_exported_folder_is_refused(samples):
    Path("exports/tensor/model.onnx").write_bytes(Path("models/negation.onnx").read_bytes())
    with pytest.raises(ui.UltraInferError, match=r"(?i)sha-?256"):
        ui.load("exports/tensor")


def test_a_loaded_export_pickles_as_its_configuration(samples, as_released):
    with ui.load("exports/classify", options={"top_k": 1}) as model, pickle.loads(pickle.dumps(model)) as copy:
        as_released(copy.predict(INPUTS["classify"]))


def test_a_trace_opens_whole(samples):
    trace = debug.Trace.load("trace")
    index = json.loads(Path("trace/index.json").read_text())
    loaded = trace.to_dict()
    stored_tensors = index.pop("tensors")
    assert index.items() <= loaded.items()
    for stored_tensor, tensor in zip(stored_tensors, loaded["tensors"], strict=True):
        assert stored_tensor.items() <= tensor.items()
        np.testing.assert_array_equal(trace.array(tensor["name"]), np.load(Path("trace", tensor["file"])))


@pytest.mark.parametrize("item", ["trace/inputs.npz", INPUTS["classify"]])
def test_a_stored_trace_agrees_with_a_fresh_one(samples, item):
    output_of("trace", "deployments/classify.yaml", item, "--backend", "reference", "--output", "fresh")
    assert files_under(Path("fresh")) == files_under(Path("trace"))
    report = json_of("diff", "trace", "--against", "fresh")
    assert report["first_divergence"] is None
    assert len(report["layers"]) == len(debug.Trace.load("trace").tensors)
    assert debug.Trace.load("fresh").model == debug.Trace.load("trace").model


def test_a_stored_trace_shows_where_a_fresh_one_diverges(samples, as_released):
    output_of("trace", "deployments/classify.yaml", INPUTS["classify"], "--backend", "ort", "--output", "fresh")
    changed = Path("fresh", debug.Trace.load("fresh").tensors[2].file)
    np.save(changed, np.load(changed) * 2)
    finished = run_command("diff", "trace", "fresh", "--json")
    as_released({"status": finished.status, "first_divergence": json.loads(finished.stdout)["first_divergence"]})


def command_of(job: str) -> list[str]:
    """Return the command that began a job. Skip the test if this CPU would build another graph for it."""
    skip_if_absent(job)
    is_decoder = json.loads(Path(job, "results.jsonl.job").read_text())["task"] == "generate"
    if is_decoder and json.loads(Path("jobs/machine.json").read_text())["sine_fingerprint"] != sine_fingerprint():
        pytest.skip("NumPy rounds the rotary tables differently here than where the job was begun")
    return json.loads(Path(job, "command.json").read_text())


@pytest.mark.parametrize("job", JOBS)
def test_an_interrupted_job_resumes(samples, as_released, job):
    command = command_of(job)
    results = Path(job, "results.jsonl")
    whole_lines = results.read_text().splitlines(keepends=True)[:-1]

    summary = json_of(*command)

    lines = results.read_text().splitlines(keepends=True)
    assert lines[: len(whole_lines)] == whole_lines
    assert summary["resumed"] == len(whole_lines) < len(lines) == summary["inputs"]
    rows = [json.loads(line) for line in lines]
    assert len({row["key"] for row in rows}) == len(rows)
    # The new lines have the fields of the old ones, in their order.
    fields = {(tuple(row), tuple(row["result"])) for row in rows if "result" in row}
    assert len(fields) == 1
    side_files = Path(job, "results.jsonl.files")
    written = {name: read_output(side_files / name) for name in files_under(side_files)}
    as_released({"summary": summary, "added": rows[len(whole_lines) :], "files": written})

    assert json_of(*command)["resumed"] == len(lines)
    assert results.read_text() == "".join(lines)


@pytest.mark.parametrize(
    ("job", "change"),
    [
        ("jobs/classify", ["--option", "top_k=1"]),
        ("jobs/embed", ["--option", "pooling=max"]),
        ("jobs/llama", ["--precision", "int8"]),
    ],
    ids=["classify", "embed", "llama"],
)
def test_an_interrupted_job_refuses_other_settings(samples, job, change):
    before = Path(job, "results.jsonl").read_bytes()
    finished = run_command(*command_of(job), *change)
    assert finished.status == 2
    assert "cannot be resumed" in finished.stderr
    assert Path(job, "results.jsonl").read_bytes() == before


def test_an_interrupted_job_resumes_on_another_backend(samples):
    assert json_of(*command_of("jobs/tensor"), "--backend", "openvino")["resumed"] == 2


def test_a_model_that_the_release_converted_is_found_in_the_cache(samples, as_released, monkeypatch):
    monkeypatch.setenv("ULTRA_INFER_CACHE", str(samples / "cache"))
    as_released(answer_of("models/resnet", backend="reference", rebuild=False))
