import json
import shutil

import pytest

import support
import ultra_infer as ui
from models import test_against_transformers as tiny
from support import FLAN
from ultra_infer.sources.hub import HubFolder
from ultra_infer.tasks.generate.prompts import PromptReader

BRIEF = ui.GenerationConfig(max_new_tokens=24)
PROMPTS = [
    "Translate English to German: The house is wonderful.",
    "Translate English to French: I like green apples.",
    "Summarize: " + "The river floods the lower town every spring, and people move to the hills. " * 5,
    "Is the sky blue?",
]


def test_a_batch_of_mixed_lengths_is_as_if_each_were_alone_with_attention_fused(engine, caplog):
    with ui.load(FLAN, backend=engine, precision="fp32", verify=1) as model:
        model.predict(PROMPTS[0], ui.GenerationConfig(max_new_tokens=3))
        assert model.verification.status == "agreed"
    with ui.load(FLAN, backend=engine, precision="fp32") as model:
        alone = [model.predict(prompt, BRIEF) for prompt in PROMPTS]
        together = model.batch_predict(PROMPTS * 2, BRIEF)
        assert [one.tokens for one in together] == [one.tokens for one in alone] * 2
        assert alone[0].text.startswith("Das Haus ist") and alone[0].stats.prompt_tokens == len(
            model.tokenize(PROMPTS[0])
        )
    assert "does not fuse" not in caplog.text


def test_formats_streams_and_limits_hold_and_an_export_runs(tmp_path):
    support.cli("export", FLAN, "--output", tmp_path / "flan", check=True)
    with ui.load(tmp_path / "flan") as model:
        assert "".join(model.stream(PROMPTS[0], BRIEF)) == model.predict(PROMPTS[0], BRIEF).text
        assert model.predict(PROMPTS[3], ui.GenerationConfig(regex=" ?(yes|no)")).text in ("yes", "no")
        with pytest.raises(ui.InputError, match="the encoder reads 2048"):
            model.predict("word " * 3000)
        with pytest.raises(ui.UnsupportedError, match="no sessions"):
            model.session()


def test_a_repository_of_several_graphs_lists_them(tmp_path):
    (tmp_path / "onnx").mkdir()
    for stem in ("encoder_model", "decoder_model_merged"):
        support.save(support.DOUBLE, tmp_path / "onnx" / f"{stem}.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["WhisperForConditionalGeneration"]}))
    with pytest.raises(ui.ModelError, match="encoder_model.onnx, onnx/decoder_model_merged.onnx.*model.safetensors"):
        ui.load(tmp_path)


def test_a_prompts_files_are_read_or_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("Rivers.")
    (item,) = PromptReader().from_arguments(["Summarize:", str(tmp_path / "notes.txt"), "node.js", "example.com"])
    assert item.value == ["Summarize:", " Rivers.", " node.js", " example.com"]
    for name, message in (("cat.jgp", "Did you mean cat.jpg"), ("cat.PNGG", "cat.png"), ("lost.txt", "cannot read")):
        with pytest.raises(ui.InputError, match=message):
            PromptReader().from_arguments([name, "What is this?"])


def reference_tokens(source, prompt, **settings):
    import transformers

    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    input_ids = transformers.AutoTokenizer.from_pretrained(source)(prompt, return_tensors="pt").input_ids
    tokens = reference.generate(input_ids, num_beams=1, **settings)[0, 1:].tolist()
    return tokens[:-1] if tokens[-1] == reference.generation_config.eos_token_id else tokens


@pytest.mark.live
def test_greedy_tokens_are_those_of_transformers(engine):
    rules = {"max_new_tokens": 40, "min_new_tokens": 30, "no_repeat_ngram_size": 2}
    with ui.load(FLAN, backend=engine, precision="fp32") as model:
        for prompt, settings in zip(PROMPTS[1:], ({"max_new_tokens": 40}, rules, rules), strict=True):
            got = model.predict(prompt, ui.GenerationConfig(**settings)).tokens
            assert got == reference_tokens(FLAN, prompt, **settings)


@pytest.mark.live
def test_the_generation_settings_of_a_summariser_are_applied(engine, tmp_path, caplog):
    from ultra_infer.conformance.families import _random_model

    _random_model("BartForConditionalGeneration", tiny.BART | {"vocab_size": 50264}).save_pretrained(tmp_path)
    for name in ("tokenizer.json", "generation_config.json"):
        shutil.copyfile(HubFolder("facebook/bart-large-cnn", None, ui.Cache()).path(name), tmp_path / name)
    with ui.load(tmp_path, backend=engine, precision="fp32") as model:
        result = model.predict(PROMPTS[2])
    assert result.tokens == reference_tokens(tmp_path, PROMPTS[2]) and result.finish_reason == "length"
    assert "without its num_beams" in caplog.text
