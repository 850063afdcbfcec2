"""Drafts change only the speed. Plain decoding at fp32 gives the expected tokens."""

import json
import shutil

import numpy as np
import pytest

import support
import ultra_infer as ui
from support.decoders import tiny_llama
from support.servers import deployment
from ultra_infer import GenerationConfig as Config
from ultra_infer.generation.draft_model import DraftModel
from ultra_infer.generation.generation_job import GenerationJob
from ultra_infer.generation.prompt_lookup import PromptLookup
from ultra_infer.generation.step_costs import StepCosts

PROMPT = list(range(1000, 1020))
PLAIN = {"max_new_tokens": 60, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def costs(monkeypatch):
    """A scripted clock: what each drafted token adds to a step, and what a guess of the draft model takes."""
    scripted = {"token": 0.1, "guess": 0.1}
    record = StepCosts.record
    monkeypatch.setattr(
        StepCosts, "record", lambda self, length, _: record(self, length, 1 + scripted["token"] * length)
    )
    monkeypatch.setattr(DraftModel, "seconds_per_guess", property(lambda self: scripted["guess"]))
    return scripted


@pytest.fixture
def drafts(monkeypatch):
    """The length of the draft in each step from now on."""
    lengths = []
    take_logits = GenerationJob.take_logits

    def recorded(self, rows, draft):
        lengths.append(len(draft))
        take_logits(self, rows, draft)

    monkeypatch.setattr(GenerationJob, "take_logits", recorded)
    return lengths


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A model with the vocabulary of `tiny`, and other answers."""
    return tiny_llama(tmp_path_factory.mktemp("stranger"), hidden_act="relu", rope_theta=5.0, rms_norm_eps=1.0)


def load(source, draft, **settings):
    return ui.load(source, precision="fp32", options={"draft": str(draft), **PLAIN}, **settings)


def answer(model, tokens=PROMPT, **config):
    return model.stream_continuation(tokens, Config(**config)).finish().tokens


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"temperature": 1.2, "seed": 3, "top_k": 0, "min_p": 0},
        {"temperature": 0.7, "seed": 4, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"regex": "[a-m]{40}", "ignore_eos": False},
        {"sampler": lambda ids, logits: int(ids[-1]), "top_k": 3},
    ],
)
def test_an_answer_is_the_same_with_a_good_draft_model_a_bad_one_or_none(tiny, stranger, engine, config, costs):
    for draft in (tiny, stranger):
        with load(tiny, draft, backend=engine) as model:
            assert answer(model, **config) == answer(model, speculate=False, **config)


@pytest.mark.parametrize("config", [{}, {"temperature": 0.6, "seed": 1}])
def test_a_draft_model_that_agrees_saves_most_steps_also_when_sampling(tiny, config, costs, drafts):
    with load(tiny, tiny) as model:
        assert len(answer(model, **config)) == 60
    assert len(drafts) <= 20
    assert drafts[0] == 0, "the first token waited for a draft"


def test_drafts_stop_where_they_fail_or_cost_too_much(tiny, stranger, costs, drafts):
    no_repeats = {"repetition_penalty": 100.0, "max_new_tokens": 200}
    with load(tiny, stranger) as model:
        answer(model, **no_repeats)
    assert np.count_nonzero(drafts[100:]) < 35

    drafts.clear()
    costs["guess"] = 1.5
    with load(tiny, tiny) as model:
        answer(model, **no_repeats)
    assert not any(drafts)


def test_speculate_limits_a_draft_and_false_switches_it_off(tiny, costs, drafts):
    with load(tiny, tiny) as model:
        answer(model, speculate=2)
        assert max(drafts) == 2
        drafts.clear()
        answer(model, speculate=False)
        assert not any(drafts)


def test_an_answer_goes_on_past_the_draft_models_context(tiny, tmp_path, engine, costs):
    with load(tiny, tiny_llama(tmp_path, max_position_embeddings=40), backend=engine) as model:
        assert answer(model) == answer(model, speculate=False)


def test_a_long_prompt_a_session_and_a_batch_are_drafted_for(tiny, costs, drafts):
    long_prompt = list(range(1000, 1600))
    with load(tiny, tiny) as model:
        assert answer(model, long_prompt) == answer(model, long_prompt, speculate=False)
        assert any(drafts)
        texts = ["One", "Two and three", "Four"]
        expected = [model.predict(text, Config(speculate=False)).tokens for text in texts]
        assert [result.tokens for result in model.batch_predict(texts)] == expected
        with model.session() as drafted, model.session() as plain:
            for turn in (PROMPT, [5, 6, 7]):
                assert drafted.generate([turn]).tokens == plain.generate([turn], Config(speculate=False)).tokens


def test_a_draft_model_is_found_beside_its_yaml_and_exported_with_it(tiny, tmp_path, costs, drafts):
    shutil.copytree(tiny, tmp_path / "small")
    file = deployment(tmp_path, "chat", model=str(tiny), precision="fp32", options={"draft": "small", **PLAIN})
    done = support.cli("export", file, "--output", tmp_path / "exported")
    assert done.returncode == 0, done.stderr
    shutil.rmtree(tmp_path / "small")
    with ui.load(tmp_path / "exported") as model:
        assert answer(model) == answer(model, speculate=False)
    assert any(drafts)


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, tmp_path):
    tokenizer = json.loads((tiny_llama(tmp_path) / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ui.ConfigError, match=r"options.draft: .* another vocabulary .* 2 tokens differ, such as 'a'"):
        load(tiny, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"draft": 7}}, "give a hub id, a folder or a model file"),
        ({"options": {"draft": ""}}, "give a hub id, a folder or a model file"),
        ({"options": {"draft": "one"}, "graphs": {"draft": {"model": "two"}}}, "Remove one of them"),
    ],
)
def test_a_mistake_in_naming_the_draft_model_is_explained(tiny, settings, message):
    with pytest.raises(ui.ConfigError, match=message):
        ui.load(tiny, **settings)


def test_a_quotation_is_guessed_and_taken_up_again_after_a_changed_word():
    source = list(range(100, 140))
    lookup = PromptLookup()

    def guessed(answer_so_far):
        return [guess.token for guess in lookup.guess([*source, 1, 2, *answer_so_far], 3)]

    assert guessed([]) == []
    assert guessed(source[:2]) == source[2:5]
    assert guessed(source[:10]) == source[10:13]
    assert guessed([*source[:10], 999, source[11]]) == source[12:15]


def test_the_cost_of_a_draft_follows_measurements_and_ignores_one_slow_step():
    costs = StepCosts()
    for length, seconds in [(0, 2), (4, 60), (4, 6), (4, 6)]:
        costs.record(length, seconds)
    assert costs.up_to(6)[4:] == pytest.approx([3, 3.5, 4])
