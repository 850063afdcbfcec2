import json
import shutil
import time
from xml.etree import ElementTree

import pytest

import support
import ultra_infer as ui
from ultra_infer.conformance import run_contract, run_operators
from ultra_infer.conformance.isolated_process import CrashError, IsolatedProcess


@pytest.mark.parametrize(
    ("backend", "cases", "fault"),
    [
        ("ReusesOutput", "kept", "a reused output buffer"),
        ("SwapsOutputs", "order", "swapped outputs"),
        ("BindsByPosition", "by_name", "bound by position"),
        ("IgnoresStrides", "layout", "ignored strides"),
        ("Races", "eight", "a race"),
        ("WritesToInput", "written", "wrote to an input"),
        ("RoundsToHalf", "fp32", "silently reduced precision"),
        ("NarrowsIntegers", "large_int64", "int64 is silently computed in fewer bits"),
        ("WidensOutputs", "dtypes.float16", "expected the dtype float16"),
        ("PromotesScalars", "scalar", "a scalar is mishandled"),
        ("Leaks", "calls_leak", "a memory leak"),
        ("SharesItsSession", "apart", "shared state"),
        ("CachesByName", "replaced", "a stale cache entry"),
        ("BreaksAfterAFailure", "failed_run", "NoneType"),
        ("HidesFailures", "failed_call", "a call that must fail was accepted"),
        ("HidesFailures", "failed_step", "a step that must fail was accepted"),
        ("Crashes", "empty", "a crash"),
    ],
)
def test_the_contract_names_a_backends_fault(install, backend, cases, fault):
    results = run_contract(ui.RuntimeOption(backend=install(backend)), cases)
    assert any(result.outcome == "failed" and fault in result.detail for result in results), results


def test_what_a_backend_declines_is_reported_apart(install):
    results = run_contract(ui.RuntimeOption(backend=install("DeclinesDynamicShapes")), "shapes.a_[ds]")
    outcomes = {result.case.removeprefix("shapes."): result.outcome for result in results}
    assert outcomes["a_dynamic_batch_grows_and_shrinks"] == "unsupported"
    assert outcomes["a_scalar_stays_a_scalar"] == "passed"


def test_the_four_calls_cannot_be_declined(install):
    (result,) = run_contract(ui.RuntimeOption(backend=install("DeclinesEverything")), "infer_computes")
    assert result.outcome == "failed"


def test_a_crash_is_one_result_and_the_rest_still_run():
    outcomes = {r.case: r.outcome for r in run_operators(ui.RuntimeOption(backend="openvino", defects="ignore"), "Pad")}
    assert (outcomes["constant_pad_negative_pads"], outcomes["reflect_pad"]) == ("crashed", "right")


def test_a_hang_is_ended():
    with IsolatedProcess(0.5) as process, pytest.raises(CrashError, match="no answer"):
        process.call(time.sleep, 600)


def test_the_command_fails_on_a_wrong_case_and_writes_json_and_junit(tmp_path):
    flags = ["--backend", "OpenVINO", "--operators", "--only", "TopK", "--json", "--junit", tmp_path / "junit.xml"]
    assert json.loads(support.cli("conformance", *flags).stdout)["operators"]["counts"]["warned"] > 0
    done = support.cli("conformance", *flags, "--defects", "ignore")
    wrong = json.loads(done.stdout)["operators"]["counts"]["wrong"]
    assert done.returncode == 1
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == wrong > 0


@pytest.mark.live
def test_the_example_backend_installs_as_its_own_package_and_passes(tmp_path):
    source = shutil.copytree(support.ROOT / "examples" / "backend", tmp_path / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    installed = support.python("-m", "pip", "install", *offline, "--target", tmp_path / "site", source)
    assert installed.returncode == 0, installed.stderr
    (source / "ultra_infer_example.py").unlink()
    done = support.python("-m", "pytest", "-q", cwd=source, env={"PYTHONPATH": tmp_path / "site"})
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout
