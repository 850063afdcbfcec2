"""The tests in this folder hold today's code to what a release did. They use only what is public.

Each `format-N` folder has the files that a release wrote, and under `expected/` what these tests saw when they ran on
that release. Every test runs once for each such folder. `make_samples.py` says how to add one.
The commit ebd436b wrote `format-1`.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from released.comparing import TOLERANCE, as_plain, differences

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
RECORDING = os.environ.get("RECORD_RELEASED_FORMAT")
"""The name of the folder whose expected values `make_samples.py` is recording."""

DELIBERATE_CHANGES = [
    # The release wrote each label over its line of text. The picture's size and format are still compared.
    (r"ocr|several-graphs", r"\S*/thumbnail/"),
    # That picture is six pixels wide. With no room for a label, its text goes on a page beside it.
    (r"test_run_prints_text_and_fills_a_folder\[ocr", r"/written/1/1/size/0 "),
    # The release refused any query, and a query now holds options.
    (r"test_each_post_route_answers_as_before\[classify", r"/predict with a query/"),
    # The release refused any form, and a form is now read.
    (r"test_each_post_route_answers_as_before", r"/predict a form/"),
    # The release said only "Not Found" or "Method Not Allowed", and the message now names the path.
    (r"test_the_servers_own_routes_answer_as_before", r"//v1/(absent|embeddings)/body/points to "),
]
"""The cases, and the places in their values, that are meant to differ from the release."""


def read_expected(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {}


def write_expected(path: Path, expected: dict) -> None:
    """Save the expected values with one line for each case, so that a diff shows which case was added."""
    lines = [f"{json.dumps(case)}: {json.dumps(expected[case])}" for case in sorted(expected)]
    path.parent.mkdir(exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@pytest.fixture(scope="module", params=[RECORDING] if RECORDING else [folder.name for folder in FORMATS])
def stored(request) -> Path:
    """The committed samples of one format. Tests must not write here."""
    return Path(__file__).parent / request.param


@pytest.fixture
def samples(stored, tmp_path, monkeypatch) -> Path:
    """A copy of the samples, which is also the working folder."""
    copy = shutil.copytree(stored, tmp_path / "samples", ignore=shutil.ignore_patterns("expected"))
    monkeypatch.chdir(copy)
    return copy


@pytest.fixture
def as_released(stored, request):
    """A function that asserts that a value is what this test got on the release. A test calls it once."""
    path = stored / "expected" / f"{request.path.stem.removeprefix('test_')}.json"
    case = request.node.name.replace(f"[{stored.name}]", "").replace(f"{stored.name}-", "")
    recorded_in = [folder for folder in FORMATS if case in read_expected(folder / "expected" / path.name)]
    if recorded_in and stored not in recorded_in and not RECORDING:
        pytest.skip("this case came with another format")

    def check(value, tolerance: float = TOLERANCE) -> None:
        today = json.loads(json.dumps(as_plain(value)))
        expected = read_expected(path)
        if case not in expected:
            assert RECORDING, f"{path.name} has nothing for {case}. Record it with the release: see make_samples.py."
            expected[case] = today
            write_expected(path, expected)
        found = differences(expected[case], today, tolerance)
        for cases, places in DELIBERATE_CHANGES:
            if re.search(cases, case):
                found = [difference for difference in found if not re.match(places, difference)]
        assert not found, "\n".join(found)

    return check
