"""examples/family, used as a user would: with pip, with pytest and with the command."""

import json
import shutil

import pytest

import support

pytestmark = pytest.mark.live


def test_the_example_family_installs_passes_its_test_and_runs_from_the_command_line(tmp_path):
    source = shutil.copytree(support.ROOT / "examples" / "family", tmp_path / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    installed = support.python("-m", "pip", "install", *offline, "--target", tmp_path / "site", source)
    assert installed.returncode == 0, installed.stderr
    (source / "ultra_infer_olmo2.py").unlink()
    with_plugin = {"PYTHONPATH": tmp_path / "site"}

    tested = support.python("-m", "pytest", "-q", "--basetemp", tmp_path / "tests", cwd=source, env=with_plugin)
    assert tested.returncode == 0 and "2 passed" in tested.stdout, tested.stdout

    checkpoint = min((tmp_path / "tests").glob("*/checkpoint"))
    command = ["run", checkpoint, "5 6 7", "--json", "--option", "max_new_tokens=4", "--option", "ignore_eos=true"]
    answered = support.cli(*command, env=with_plugin)
    assert answered.returncode == 0, answered.stderr
    assert len(json.loads(answered.stdout)["text"].split()) == 4

    refused = support.cli(*command)
    assert refused.returncode == 2 and "Olmo2ForCausalLM" in refused.stderr
