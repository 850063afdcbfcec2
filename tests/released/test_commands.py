"""Each command prints and writes what it did in a release, for every task. Added JSON keys are fine.

The expected values are recorded from each release by `make_samples.py`. Times and sizes count only by their types.
"""

import json
from pathlib import Path

import pytest
import yaml

from released.comparing import read_output, types_of
from released.running import INPUTS, TASKS, deployment_of, files_under, json_of, output_of, run_command

ON_ORT = ("--backend", "ort")
OUTPUT_SUFFIXES = {"tensor": ".npz", "chain": ".npz", "embed": ".npz", "generate": ".txt", "classify": ".bmp"}
"""Any other task's is .png."""
SEVERAL_INPUTS = {
    "tensor": ["inputs/arrays"],
    "chain": [INPUTS["chain"], INPUTS["chain"]],
    "classify": ["inputs/photos/0.png", "inputs/photos/more"],
    "detect": ["inputs/photos/1.png", "inputs/photos/2.png"],
    "segment": [INPUTS["segment"], INPUTS["segment"]],
    "ocr": [INPUTS["ocr"], INPUTS["segment"]],
    "embed": ["two rivers", "a town"],
    "generate": ["name", "a river"],
    "diffuse": ["a red kite", "a boat"],
}

pytestmark = pytest.mark.usefixtures("samples")
every_task = pytest.mark.parametrize("task", TASKS)


def written_under(folder: str) -> list:
    return [[name, read_output(Path(folder, name))] for name in files_under(Path(folder))]


@every_task
def test_run_prints_json_and_writes_a_file(as_released, task):
    Path("out").mkdir()
    output = f"out/result{OUTPUT_SUFFIXES.get(task, '.png')}"
    printed = json_of("run", deployment_of(task), INPUTS[task], *ON_ORT, "--output", output)
    as_released({"printed": printed, "written": written_under("out")})


@every_task
def test_run_prints_text_and_fills_a_folder(as_released, task):
    Path("out").mkdir()
    printed = output_of("run", deployment_of(task), *SEVERAL_INPUTS[task], *ON_ORT, "--output", "out")
    as_released({"printed": printed, "written": written_under("out")})


@every_task
def test_run_prints_text_for_one_input(as_released, task):
    finished = run_command("run", deployment_of(task), INPUTS[task], *ON_ORT)
    as_released({"status": finished.status, "printed": finished.stdout})


@every_task
def test_run_without_an_input(as_released, task):
    finished = run_command("run", deployment_of(task), *ON_ORT, "--output", "out")
    as_released({"status": finished.status, "printed": finished.stdout, "written": written_under("out")})


@pytest.mark.parametrize("task", ["tensor", "classify", "embed", "diffuse"])
def test_run_refuses_an_output_of_the_wrong_kind(task):
    assert run_command("run", deployment_of(task), INPUTS[task], *ON_ORT, "--output", "out.xyz").status == 2
    assert not Path("out.xyz").exists()


def test_run_goes_on_after_a_bad_input(as_released):
    Path("broken.png").write_text("no picture")
    finished = run_command("run", deployment_of("classify"), "broken.png", INPUTS["classify"], *ON_ORT, "--json")
    assert "broken.png" in finished.stderr
    as_released({"status": finished.status, "printed": json.loads(finished.stdout)})


def test_run_takes_a_picture_in_a_prompt(as_released):
    as_released(json_of("run", "exports/vision-language", INPUTS["classify"], "what is", "this", *ON_ORT))


def test_chat_answers_each_line(as_released):
    as_released(output_of("chat", deployment_of("generate"), *ON_ORT, stdin="hello\n/reset\nagain\n/exit\n"))


@pytest.mark.parametrize("task", ["tensor", "classify", "diffuse", "generate"])
def test_bench_keeps_its_keys(as_released, task):
    rows = json_of("bench", deployment_of(task), *ON_ORT, "--precision", "fp32", "--seconds", 0)
    as_released([types_of(row) | {"backend": row["backend"], "precision": row["precision"]} for row in rows])


@every_task
def test_inspect_reports_the_same(as_released, task):
    report = json_of("inspect", deployment_of(task), *ON_ORT)
    for graph in [report, *report["graphs"].values()]:
        for key in graph.keys() & {"path", "size_bytes"}:
            graph[key] = types_of(graph[key])
    as_released(report)


@every_task
def test_prepare_reports_the_same(as_released, monkeypatch, samples, task):
    monkeypatch.setenv("ULTRA_INFER_CACHE", str(samples / "new-cache"))
    as_released(json_of("prepare", deployment_of(task), *ON_ORT))
    output_of("run", deployment_of(task), INPUTS[task], *ON_ORT, "--no-rebuild", "--output", "out")


@every_task
def test_export_writes_the_same_files(as_released, task):
    report = json_of("export", deployment_of(task), "--output", "out")
    settings = yaml.safe_load(Path("out/deploy.yaml").read_text())
    for graph in settings["graphs"].values():
        graph["sha256"] = types_of(graph["sha256"])
    report["graphs"] = types_of(report["graphs"])
    as_released({"printed": report, "settings": settings, "files": dict.fromkeys(files_under(Path("out")))})


@every_task
def test_tune_keeps_its_keys_and_its_gate(as_released, task):
    fixed = [*ON_ORT, "--precision", "fp32"]
    report = json_of("tune", deployment_of(task), INPUTS[task], *fixed, "--seconds", 0, "--output", "out/tuned.yaml")
    # Which other candidates there are depends on the machine.
    report["candidates"] = types_of(report["candidates"][0])
    report["chosen"] = types_of(report["chosen"])
    report["notes"] = types_of(report["notes"][0])
    report["gate"] = types_of(report["gate"])
    as_released({"printed": report, "written": yaml.safe_load(Path("out/tuned.yaml").read_text())})


@every_task
def test_trace_takes_the_tasks_input(as_released, task):
    report = json_of("trace", deployment_of(task), INPUTS[task], *ON_ORT)
    last_tensor = report.pop("tensors")[-1]
    as_released({"printed": types_of(report), "last tensor": last_tensor})


def test_diff_keeps_its_keys(as_released):
    as_released(types_of(json_of("diff", deployment_of("classify"), INPUTS["classify"], *ON_ORT)))
