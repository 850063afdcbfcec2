import json
import shutil

import numpy as np
import pytest

import support
import ultra_infer as ui
from support.pictures import MINILM
from ultra_infer.sources.hub import HubFolder
from ultra_infer.tasks.readers import READERS

TEXTS = ["A cat.", "", "Ünïcode, 中文 and 🙂", "The river floods the lower town every spring. " * 60, "Two short words"]
ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"


def test_in_a_batch_each_text_is_as_if_alone_and_only_a_bad_one_fails(engine):
    with ui.load(MINILM, backend=engine) as task:
        *vectors, bad = task.batch_predict([*TEXTS, 7], errors="return")
        np.testing.assert_allclose(vectors, [task.predict(text) for text in TEXTS], atol=1e-5)
        assert isinstance(bad, ui.InputError) and task.count_tokens(TEXTS[3]) == 256


@pytest.mark.live
@pytest.mark.parametrize("source", [MINILM, ORIGINAL])
def test_the_vectors_are_those_of_sentence_transformers(engine, source):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(ORIGINAL).encode(TEXTS)
    with ui.load(source, backend=engine) as task:
        assert (np.array(task.batch_predict(TEXTS)) * expected).sum(1) == pytest.approx(1, abs=1e-4)


def test_a_text_is_the_same_beside_any_other_at_int8_and_close_to_fp32(engine):
    with ui.load(ORIGINAL, backend=engine) as exact, ui.load(ORIGINAL, backend=engine, precision="int8") as task:
        vectors = np.array(task.batch_predict(TEXTS))
        assert (exact.precision, task.precision, task.verification.status) == ("fp32", "int8", "agreed")
        assert (vectors * exact.batch_predict(TEXTS)).sum(1).mean() > 0.99
        assert (vectors * [task.predict(text) for text in TEXTS]).sum(1).min() > 0.999


def test_a_shortened_vector_is_the_start_of_the_whole_at_length_1():
    with ui.load(MINILM, options={"dimensions": 100, "prompts": {"query": "Q: "}}) as task:
        whole = task.predict("Q: A cat.", dimensions=384)
        np.testing.assert_allclose(
            task.predict("A cat.", prompt_name="query"), whole[:100] / np.linalg.norm(whole[:100]), atol=1e-6
        )
        with pytest.raises(ui.InputError, match="gives 384 dimensions"):
            task.predict("A cat.", dimensions=385)
        with pytest.raises(ui.InputError, match="no prompt 'querry'. Did you mean 'query'"):
            task.predict("A cat.", prompt_name="querry")
    with pytest.raises(ui.ConfigError, match="dimensions: the model gives only 384"):
        ui.load(MINILM, options={"dimensions": 385})


def test_a_classifier_is_refused():
    with pytest.raises(ui.UnsupportedError, match="classifier head"):
        ui.load("cross-encoder/ms-marco-MiniLM-L6-v2", task="embed")


def test_an_argument_that_names_a_file_is_its_text(tmp_path):
    (tmp_path / "Doc.TXT").write_bytes("\ufeffA cat.\r\nA dog.".encode())
    (tmp_path / "latin.txt").write_bytes("café".encode("latin-1"))
    printed = support.cli("run", MINILM, tmp_path / "Doc.TXT", "A cat.\nA dog.", "--json", "--backend", "ort").stdout
    from_file, from_text = (json.loads(line)["embedding"] for line in printed.splitlines())
    assert from_file == from_text
    reader = READERS["text"]
    for name, message in (("latin.txt", "not UTF-8"), ("missing.txt", "cannot read")):
        with pytest.raises(ui.InputError, match=message):
            reader.from_arguments([str(tmp_path / name)])
    assert [item.value for item in reader.from_arguments(["see notes.txt", "tests", "a.b"])] == [
        "see notes.txt",
        "tests",
        "a.b",
    ]


def hub_copy(folder, **changed_files):
    hub = HubFolder(ORIGINAL, None, ui.Cache())
    for name in (*hub.side_files, "model.safetensors"):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        shutil.copyfile(hub.path(name), folder / name)
    for stem, content in changed_files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"sentence_bert_config": {"query_length": 32}}, "query_length"),
        ({"sentence_bert_config": {"tokenizer_args": {"truncation_side": "left"}}}, "tokenizer_args.truncation_side"),
        ({"modules": [{"type": "own_code.Pooling", "path": "1_Pooling"}]}, "own_code.Pooling"),
        ({"config_sentence_transformers": {"default_prompt_name": "query"}}, "no prompt 'query'"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(files, name, tmp_path):
    with pytest.raises(ui.UltraInferError, match=name):
        ui.load(hub_copy(tmp_path, **files))


def test_a_job_that_was_begun_on_a_folders_onnx_file_goes_on_with_its_checkpoint(tmp_path):
    folder = hub_copy(tmp_path / "model")
    shutil.copyfile(HubFolder(MINILM, None, ui.Cache()).path("onnx/model.onnx"), folder / "model.onnx")
    (folder / "model.safetensors").rename(tmp_path / "aside")
    arguments = ("batch", folder, tmp_path / "rows.csv", "--output", tmp_path / "out.jsonl", "--backend", "ort")
    (tmp_path / "rows.csv").write_text("text\na cat\n")
    support.cli(*arguments, check=True)
    (tmp_path / "aside").rename(folder / "model.safetensors")
    (tmp_path / "rows.csv").write_text("text\na cat\na cat\n")
    support.cli(*arguments, check=True)
    first, second = (json.loads(line)["result"] for line in (tmp_path / "out.jsonl").read_text().splitlines())
    assert second["embedding"] == pytest.approx(first["embedding"], abs=1e-5)
    with ui.load(folder, task="tensor") as bare:  # A task that no family serves still gets the folder's own file.
        assert "ultra_infer.context" not in bare._graphs.signature("model").metadata


@pytest.mark.live
@pytest.mark.parametrize("source", ["sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"])
def test_other_real_models_give_the_vectors_of_sentence_transformers(engine, source):
    from sentence_transformers import SentenceTransformer

    with ui.load(source, backend=engine) as task:
        np.testing.assert_allclose(task.batch_predict(TEXTS), SentenceTransformer(source).encode(TEXTS), atol=2e-5)


@pytest.mark.live
@pytest.mark.parametrize("architecture", ["BertModel", "Qwen3ForCausalLM", "Qwen3Model"])
def test_modules_prompts_and_a_saved_cut_are_applied_and_exported(architecture, tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    from models import test_against_transformers as tiny
    from ultra_infer.conformance.families import _random_model

    sizes = {"vocab_size": 30522, "hidden_size": 48, "head_dim": 16}
    config = tiny.TEXT_ENCODER if architecture == "BertModel" else tiny.DECODER
    _random_model(architecture, config | sizes).save_pretrained(tmp_path / "bare")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(HubFolder(ORIGINAL, None, ui.Cache()).path(name), tmp_path / "bare" / name)
    poolings = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    chain = [
        modules.Transformer(str(tmp_path / "bare"), max_seq_length=64),
        modules.Pooling(48, poolings, include_prompt=False),
        modules.Dense(6 * 48, 40, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(40),
        modules.Normalize(),
        modules.Dense(40, 32, bias=False),
        modules.Normalize(),
    ]
    prompts = {"query": "Represent this query: ", "document": "passage: "}
    reference = SentenceTransformer(modules=chain, prompts=prompts, default_prompt_name="query", truncate_dim=24)
    reference.save(str(tmp_path / "saved"))
    if architecture == "Qwen3ForCausalLM":  # Qwen3-Embedding has this name over the weights of a Qwen3Model.
        saved = json.loads((tmp_path / "saved/config.json").read_text())
        (tmp_path / "saved/config.json").write_text(json.dumps(saved | {"architectures": [architecture]}))

    support.cli("export", tmp_path / "saved", "--output", tmp_path / "exported", check=True)
    for folder, engine in zip(("saved", "exported"), support.ENGINES, strict=True):
        with ui.load(tmp_path / folder, backend=engine) as task:
            for name in (None, "document"):
                expected = reference.encode(TEXTS, prompt_name=name)
                np.testing.assert_allclose(task.batch_predict(TEXTS, prompt_name=name), expected, atol=2e-5)
