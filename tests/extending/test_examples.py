"""The task and the pipeline under examples/, run as their docstrings say."""

import json

import pytest
from PIL import Image

import support
from support.servers import serving

EXAMPLES = support.ROOT / "examples"


def test_the_task_tells_a_cat_from_a_cup_of_coffee(cat, tmp_path):
    support.photo("coffee").save(coffee := tmp_path / "coffee.png")
    done = support.cli("run", EXAMPLES / "task" / "pets.yaml", cat, coffee, "--json", "--output", tmp_path / "drawn")
    assert [json.loads(line)["animal"] for line in done.stdout.splitlines()] == ["cat", None]
    assert Image.open(tmp_path / "drawn" / "cat.png").size == Image.open(cat).size


@pytest.mark.live
def test_the_served_pipeline_finds_a_cat_and_names_its_breed(cat):
    with serving(EXAMPLES / "pipeline" / "closeups.yaml") as server:
        objects = server.http.post("/v1/models/closeups/predict", content=cat.read_bytes()).json()["objects"]
    assert objects[0]["kind"] == "cat" and "cat" in objects[0]["name"]
