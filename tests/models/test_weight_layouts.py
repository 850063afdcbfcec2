"""Rotated int8 weights and those in blocks. The same model at fp32 gives the expected values."""

import json

import numpy as np
import pytest

import support
import ultra_infer as ui
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.resolving import resolve
from ultra_infer.graph import nodes_of, quantised_projection, row_projection
from ultra_infer.tasks.generate.benchmark import PASSAGE, kl_divergence

TOKENS = list(range(1000, 1040))


def layout_of(source, **settings):
    nodes = list(nodes_of(resolve(describe(source, settings)).graphs["decoder"].graph()))
    forms = {"rotated": row_projection, "blocks": quantised_projection}
    return {name for name, recognise in forms.items() if any(map(recognise, nodes))}


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({}, {"rotated"}),
        ({"weight_layout": "Accelerator"}, {"blocks"}),
        ({"device": "gpu"}, {"blocks"}),
        ({"backend": "tensorrt"}, {"blocks"}),
        ({"graphs": {"decoder": {"device": "gpu:1"}}}, {"blocks"}),
        ({"device": "gpu", "weight_layout": "cpu"}, {"rotated"}),
        ({"precision": "fp32"}, set()),
    ],
)
def test_weights_are_rotated_for_a_cpu_unless_the_deployment_says_otherwise(tiny, settings, layout):
    assert layout_of(tiny, **settings) == layout


def test_rotated_weights_run_on_every_backend_also_with_activations_in_floats(tiny, tmp_path):
    with ui.load(tiny, precision="fp32") as model:
        expected = model.logits(TOKENS)
    assert support.cli("export", tiny, "--output", tmp_path / "exported").returncode == 0
    stub = {"backend": "ascend", "backend_options": {"ascend": {"runtime": "stub"}}}
    for settings in [*({"backend": name} for name in (*support.ENGINES, "reference")), {"precision": "fp32"}, stub]:
        with ui.load(tmp_path / "exported", **settings) as model:
            assert kl_divergence(expected, model.logits(TOKENS)) < 0.05, settings


def test_a_real_model_stays_within_its_kl_when_it_decodes_token_by_token(engine):
    with ui.load(support.SMOLLM, precision="fp32") as model:
        tokens = model.tokenize(PASSAGE)[:100]
        expected = model.logits(tokens)
    with ui.load(support.SMOLLM, backend=engine) as model:
        decoder = model._shared.decoder
        with decoder.runtime().new_state() as state:
            steps = (decoder.signature.step_inputs([token], index, 0) for index, token in enumerate(tokens))
            logits = np.concatenate([state.step(inputs, [0], ["logits"])[0][0] for inputs in steps])
    assert kl_divergence(expected, logits) < 0.01


@pytest.mark.parametrize("layout", ["cpu", "accelerator"])
def test_int4_gives_what_its_stored_weights_say_on_each_engine(tiny, layout):
    with ui.load(tiny, precision="int4", weight_layout=layout, backend="reference") as model:
        expected = model.logits(TOKENS)
    for engine in support.ENGINES:
        with ui.load(tiny, precision="int4", weight_layout=layout, backend=engine) as model:
            assert kl_divergence(expected, model.logits(TOKENS)) < 0.03, engine


def test_a_job_goes_on_in_the_layout_that_it_was_begun_with(tiny, tmp_path):
    rows, output = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    settings = {"model": str(tiny), "options": {"max_new_tokens": 2}}
    for count, layout in ((1, {"weight_layout": "accelerator"}), (2, {})):
        (tmp_path / "chat.yaml").write_text(json.dumps(settings | layout))
        rows.write_text("".join(json.dumps({"prompt": f"Row {number}"}) + "\n" for number in range(count)))
        done = support.cli("batch", tmp_path / "chat.yaml", rows, "--output", output)
        assert done.returncode == 0, done.stderr
    assert len(output.read_text().splitlines()) == 2


def test_vit_at_int8_needs_no_calibration_and_keeps_its_labels(engine):
    photos = [support.photo(name) for name in ("chelsea", "coffee")]
    source = "google/vit-base-patch16-224"
    with ui.load(source) as full, ui.load(source, precision="int8", backend=engine) as int8:
        assert (full.precision, int8.precision) == ("fp32", "int8")
        for expected, got in zip(full.batch_predict(photos), int8.batch_predict(photos), strict=True):
            assert got.label_ids[0] == expected.label_ids[0]
            assert got.scores[0] == pytest.approx(expected.scores[0], abs=0.05)
